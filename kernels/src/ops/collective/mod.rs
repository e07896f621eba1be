//! The operations of data-parallel training: a collective, packing gradients into a bucket for one, and
//! passing one rank's fault on to the others.

mod faults;
mod pack;

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

pub use faults::OwnFault;
use hotloop_hl::collective::{Collective, Communicator, Message, Number};
use hotloop_hl::{Access, Result, Stream, ensure, error};
pub use pack::Pack;

use crate::cuda::{Compiler, without_gpu};
use crate::op::exactly;
use crate::{Call, CpuPlan, CudaPlan, DType, Frame, Op, View, Views};

/// A collective of one dense input. An all-reduce and a broadcast change it in place. An all-gather gives the
/// ranks' inputs along a new first axis, a reduce-scatter this rank's part of the first axis, and an all-to-all
/// that part of each rank's input, joined.
#[derive(Clone, Debug)]
pub struct Communicate {
    /// The ranks.
    pub ranks: Communicator,
    /// What they do.
    pub collective: Collective,
    /// What they send.
    pub payload: Payload,
}

/// What a collective carries. The step compiler orders a sharded step's collectives by this alone, since it is the same on
/// all ranks, whatever their shapes.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Payload {
    /// Anything that is none of the others.
    #[default]
    Other,
    /// The shards of weights that a forward pass reads. Unlike other collectives, this all-gather may be merged with an
    /// equal one, or repeated.
    Weights {
        /// The number of the sharded tensor.
        tensor: u64,
        /// Equal for gathers of the same contents within one recording.
        version: usize,
        /// Whether a backward pass reads them too.
        is_read_again: bool,
    },
    /// A bucket of the gradients of these sharded tensors.
    ShardedGradients(Vec<u64>),
    /// A bucket of gradients that every rank gets whole.
    WholeGradients,
    /// What the ranks' gradients in the buckets that follow are multiplied by.
    Factors,
}

impl Payload {
    /// Tells apart the tensors of ranks whose calls have one size, but would mix their shards.
    fn tag(&self) -> u64 {
        let tensors = match self {
            Payload::Weights { tensor, .. } => std::slice::from_ref(tensor),
            Payload::ShardedGradients(tensors) => tensors,
            Payload::Other | Payload::WholeGradients | Payload::Factors => return 0,
        };
        BuildHasherDefault::<DefaultHasher>::new().hash_one(tensors)
    }
}

impl Communicate {
    /// What ranks combine the elements of `dtype` as, if they can do that without converting them.
    pub fn number(dtype: DType) -> Option<Number> {
        match dtype {
            DType::F32 => Some(Number::F32),
            DType::F16 => Some(Number::F16),
            DType::Bf16 => Some(Number::Bf16),
            DType::U8 => Some(Number::U8),
            DType::I8 => Some(Number::I8),
            DType::I32 => Some(Number::I32),
            DType::I64 => Some(Number::I64),
            DType::Bool | DType::U16 => None,
        }
    }

    fn message(&self, len: usize, frame: &Frame) -> Message {
        let (from, tag) = (frame.inputs[0], self.payload.tag());
        Message {
            collective: self.collective,
            from,
            len,
            to: frame.outputs.first().copied().unwrap_or(from),
            tag,
        }
    }

    /// For ranks whose collectives need the calling thread, and so have no plan: meets them, and queues the work.
    ///
    /// # Safety
    /// The frame's addresses hold the views of `call`, in buffers that `access` names.
    pub(crate) unsafe fn exchange(
        &self,
        call: &Call,
        stream: &Stream,
        access: Access<'_>,
        frame: &Frame,
    ) -> Result<()> {
        let message = self.message(call.inputs()[0].byte_end(), frame);
        // SAFETY: the caller's promise, and the shape rule.
        unsafe { self.ranks.queue(stream, access, message) }.map_err(|error| call.blame(error))
    }
}

// Each call gets what the other ranks give to it.
impl PartialEq for Communicate {
    fn eq(&self, _: &Communicate) -> bool {
        false
    }
}

// SAFETY: the input is one run of bytes, and the result has the size that the collective writes.
unsafe impl Op for Communicate {
    fn name(&self) -> &str {
        self.collective.name()
    }

    fn outputs(&self, inputs: &[View]) -> Result<Views> {
        let ([input], ranks) = (exactly(inputs)?, self.ranks.ranks());
        ensure!(input.is_dense() && input.offset() == 0, "expected a dense input, found {input:?}");
        if let Collective::AllReduce(number, _) | Collective::ReduceScatter(number, _) = self.collective {
            ensure!(
                Self::number(input.dtype()) == Some(number),
                "{input:?} does not hold {number:?} elements"
            );
        }
        let shape = match (self.collective, input.shape()) {
            (Collective::AllGather, shape) => [&[ranks], shape].concat(),
            (Collective::ReduceScatter(..), [rows, rest @ ..]) if rows.is_multiple_of(ranks) => {
                [&[rows / ranks], rest].concat()
            }
            (Collective::AllToAll, shape @ [rows, ..]) if rows.is_multiple_of(ranks) => shape.to_vec(),
            (Collective::ReduceScatter(..) | Collective::AllToAll, shape) => {
                return Err(error!(
                    Invalid,
                    "the first axis of {shape:?} does not divide among {ranks} ranks"
                ));
            }
            _ => return self.collective.result_len(input.byte_end(), ranks).map(|_| Views::new()),
        };
        Ok(Views::from_elem(View::dense(input.dtype(), &shape)?, 1))
    }

    fn updates(&self) -> usize {
        usize::from(matches!(self.collective, Collective::AllReduce(..) | Collective::Broadcast(_)))
    }

    fn has_effects(&self) -> bool {
        true
    }

    fn can_fault(&self) -> bool {
        true
    }

    fn prepare_cpu(&self, _: &Call) -> Result<CpuPlan> {
        Err(error!(Invalid, "{:?} cannot use a tensor on a CPU", self.ranks))
    }

    fn prepare_cuda(&self, call: &Call, compiler: &Compiler) -> Result<CudaPlan> {
        let Some(stream) = compiler.stream() else {
            hotloop_hl::collective::compile_for(compiler.target().architecture)?;
            return Ok(without_gpu());
        };
        let (own, ranks, len) = (self.clone(), &self.ranks, call.inputs()[0].byte_end());
        ensure!(stream.device() == ranks.device(), "{ranks:?} cannot use a tensor on {}", stream.device());
        let fault = stream.fault_record()?;
        // SAFETY: the frame holds the views. The plan runs only for this stream, and a program paces its replays.
        Ok(CudaPlan::new(0, move |stream, frame| unsafe {
            own.ranks.launch(stream, fault, own.message(len, frame))
        }))
    }
}
