//! Attention on a GPU: cuts a call into pieces for cuDNN, and runs what that needs before and after.

use std::sync::Arc;

use hotloop_hl::cuda::{Args, Grid, Kernel, Launcher};
use hotloop_hl::{Result, Stream, ensure};

use super::graph::Compiled;
use super::problem::{Pass, Problem, SLOTS, STRIDED, Slot, bias_stride, needs_lengths};
use super::{Attention, AttentionBackward, SAVED, Sizes, UNATTENDED};
use crate::cuda::{Compiler, Source, THREADS, grid_of, launch, without_gpu};
use crate::cudnn::Handle;
use crate::op::Scratch;
use crate::{Call, CudaPlan, DType, Frame, View};

/// The elements in the 16 bytes that cuDNN reads at once.
pub(super) const ALIGNED: usize = 8;

/// cuDNN puts the batch on one grid axis of at most 65,535 blocks, and the heads on another.
const LARGEST_BATCH: usize = 1 << 15;
const MOST_HEADS: usize = 65_535;

/// The buffer that a tensor lies in.
#[derive(Clone, Copy)]
enum Base {
    Input(usize),
    Output(usize),
    Workspace,
}

/// A buffer, and the bytes from its address in the frame.
#[derive(Clone, Copy)]
struct Place(Base, usize);

impl Place {
    fn address(self, frame: &Frame) -> usize {
        match self.0 {
            Base::Input(index) => frame.inputs[index] + self.1,
            Base::Output(index) => frame.outputs[index] + self.1,
            Base::Workspace => frame.workspace + self.1,
        }
    }
}

/// The sizes of the largest piece that one launch takes.
///
/// The deterministic backward pass keeps 2 bytes for each score of its piece. Those may take 32 times the
/// bytes of all queries, within fixed bounds, so that memory grows in line with the length until a piece is
/// one head.
fn largest_piece(sizes: Sizes, pass: Pass) -> Sizes {
    let Sizes { batch, heads, key_heads, queries, keys, size, .. } = sizes;
    let budget = (batch * heads * queries * size).saturating_mul(2 * 32).clamp(64 << 20, 512 << 20);
    let per_head = queries.next_multiple_of(128).saturating_mul(2 * keys.next_multiple_of(128));
    let room = if pass == Pass::DeterministicBackward { (budget / per_head).max(1) } else { usize::MAX };
    let divisor = |of: usize, most: usize| (1..=most).rfind(|part| of.is_multiple_of(*part)).unwrap_or(1);
    if room >= heads {
        let pieces = batch.div_ceil(room / heads);
        Sizes { batch: batch.div_ceil(pieces).min(LARGEST_BATCH), ..sizes }
    } else if room >= sizes.group() {
        let key_heads = divisor(key_heads, room / sizes.group());
        Sizes { batch: 1, heads: key_heads * sizes.group(), key_heads, ..sizes }
    } else {
        Sizes { batch: 1, heads: divisor(sizes.group(), room), key_heads: 1, ..sizes }
    }
}

/// A view's strides, with ones that cuDNN accepts on the axes of size 1, where any would do.
fn strides_of(view: &View) -> Result<[usize; 4]> {
    ensure!(Attention::reads_on_gpu(view), "{view:?} is not in aligned rows");
    let (mut strides, mut extent) = ([1; 4], view.shape()[3]);
    for axis in [1, 2, 0] {
        strides[axis] = if view.shape()[axis] == 1 { extent } else { view.strides()[axis] };
        extent = extent.max(strides[axis] * view.shape()[axis]);
    }
    Ok(strides)
}

struct Piece {
    plan: Arc<Compiled>,
    places: [Place; SLOTS],
    /// The queries of all its heads.
    rows: usize,
}

/// cuDNN's part of a call.
pub(super) struct Launches {
    handle: Arc<Handle>,
    pass: Pass,
    sizes: Sizes,
    pieces: Vec<Piece>,
    /// Where a group's heads are cut into several parts: how many. Each has key and value gradients of its own.
    parts: usize,
    /// Offsets in the workspace.
    partial_gradients: [usize; 2],
    bias: usize,
    firsts: usize,
    lengths: [usize; 2],
    aligned_stats: usize,
    inner_workspace: usize,
    workspace: usize,
}

impl Launches {
    pub fn forward(op: Attention, inputs: &[View], outputs: &[View], stream: &Stream) -> Result<Launches> {
        let [q, k, v] = [0, 1, 2].map(|index| (Place(Base::Input(index), 0), &inputs[index]));
        let tensors = [q, k, v, (Place(Base::Output(0), 0), &outputs[0])];
        Self::new(op, Pass::Forward, Sizes::of(inputs)?, &tensors, Base::Output(1), stream)
    }

    pub fn backward(
        op: AttentionBackward,
        inputs: &[View],
        outputs: &[View],
        stream: &Stream,
    ) -> Result<Launches> {
        let gradients = op.gradients(outputs)?;
        let read =
            [SAVED, SAVED + 1, SAVED + 2, 0, 2].map(|index| (Place(Base::Input(index), 0), &inputs[index]));
        let written =
            gradients.each_ref().map(|(index, view)| (Place(Base::Output(*index), view.byte_offset()), view));
        let pass = if op.deterministic { Pass::DeterministicBackward } else { Pass::Backward };
        let (sizes, tensors) = (Sizes::of(&inputs[SAVED..])?, [&read[..], &written].concat());
        Self::new(op.forward, pass, sizes, &tensors, Base::Input(1), stream)
    }

    /// `tensors` are those of the first slots.
    fn new(
        op: Attention,
        pass: Pass,
        sizes: Sizes,
        tensors: &[(Place, &View)],
        stats: Base,
        stream: &Stream,
    ) -> Result<Launches> {
        let Sizes { dtype, batch, heads, key_heads, queries, keys, size, .. } = sizes;
        ensure!(dtype != DType::F32, "cuDNN fuses only bf16 and f16, not {dtype}");
        ensure!(
            size.is_multiple_of(ALIGNED),
            "cuDNN needs heads whose size is a multiple of {ALIGNED}, not {size}"
        );
        ensure!(heads <= MOST_HEADS, "cuDNN takes at most {MOST_HEADS} heads, not {heads}");
        let (handle, largest) = (Handle::of(stream)?, largest_piece(sizes, pass));
        let parts = sizes.group().div_ceil(largest.heads);

        let mut scratch = Scratch::default();
        let (rows, key_bytes) =
            (largest.batch * largest.heads * queries, 2 * batch * key_heads * keys * size);
        let mut take = |wanted: bool, bytes: usize| scratch.take(if wanted { bytes } else { 0 });
        let partial_gradients = [(); 2].map(|()| take(parts > 1, parts * key_bytes));
        let (bias, firsts) =
            (take(sizes.padded, 2 * batch * bias_stride(keys)), take(sizes.padded, 8 * batch));
        let [means, aligned_stats] = [(); 2].map(|()| take(pass != Pass::Forward, 4 * rows));
        let has_lengths = pass != Pass::Forward && needs_lengths(sizes, op.causal);
        let lengths = [(); 2].map(|()| take(has_lengths, 4 * batch));
        let sums = take(pass == Pass::Backward, 4 * rows * size);

        let mut strides = [[0; 4]; STRIDED];
        for (strides, (_, view)) in strides.iter_mut().zip(tensors) {
            *strides = strides_of(view)?;
        }
        let mut pieces = Vec::new();
        for item in (0..batch).step_by(largest.batch) {
            let own = Sizes { batch: largest.batch.min(batch - item), ..largest };
            let problem = Problem {
                device: stream.device(),
                pass,
                sizes: own,
                causal: op.causal,
                scale: op.scale.to_bits(),
                strides,
            };
            let plan = problem.plan(&handle)?;
            for head in (0..heads).step_by(largest.heads) {
                let mut places = [Place(Base::Workspace, 0); SLOTS];
                for (slot, &(mut place, view)) in tensors.iter().enumerate() {
                    if parts > 1 && slot >= Slot::KGradient as usize {
                        let (start, part) = (
                            partial_gradients[slot - Slot::KGradient as usize],
                            head / largest.heads % parts,
                        );
                        place = Place(Base::Workspace, start + part * key_bytes);
                    }
                    let own_head = head / (heads / view.shape()[1]);
                    places[slot] =
                        Place(place.0, place.1 + 2 * (item * strides[slot][0] + own_head * strides[slot][1]));
                }
                places[Slot::Stats as usize] = Place(stats, 4 * (item * heads + head) * queries);
                places[Slot::Bias as usize].1 = bias + 2 * item * bias_stride(keys);
                places[Slot::Means as usize].1 = means;
                places[Slot::QueryLengths as usize].1 = lengths[0];
                places[Slot::KeyLengths as usize].1 = lengths[1];
                places[Slot::Sums as usize].1 = sums;
                pieces.push(Piece { plan: plan.clone(), places, rows: own.batch * own.heads * queries });
            }
        }
        let inner_workspace =
            scratch.take(pieces.iter().map(|piece| piece.plan.workspace()).max().unwrap_or(0));
        let workspace = scratch.len;
        Ok(Launches {
            handle,
            pass,
            sizes,
            pieces,
            parts,
            partial_gradients,
            bias,
            firsts,
            lengths,
            aligned_stats,
            inner_workspace,
            workspace,
        })
    }

    /// # Safety
    /// The frame is that of the call which this was made for, and `padding_bias` is that kernel.
    unsafe fn run(&self, stream: &Launcher, frame: &Frame, padding_bias: Option<Kernel>) -> Result<()> {
        let (sizes, scratch) = (self.sizes, |offset: usize| frame.workspace + offset);
        if let Some(kernel) = padding_bias {
            let mut args = Args::new();
            args.address(frame.inputs[frame.inputs.len() - 1]).size(sizes.keys).size(bias_stride(sizes.keys));
            args.address(scratch(self.bias)).address(scratch(self.firsts));
            // SAFETY: the arguments match the kernel, and describe the mask and parts of the workspace.
            unsafe { stream.launch(kernel, Grid::linear(sizes.batch, THREADS as u32)?, &args) }?;
        }
        for piece in &self.pieces {
            let mut slots = piece.places.map(|place| place.address(frame));
            let stats = slots[Slot::Stats as usize];
            // SAFETY: the places are those of the piece's problem, and the scratch fits the largest piece.
            unsafe {
                // Only a backward pass, which reads the statistics, is cut finely enough for this.
                if !stats.is_multiple_of(16) {
                    slots[Slot::Stats as usize] = scratch(self.aligned_stats);
                    stream.copy(stats, scratch(self.aligned_stats), 4 * piece.rows)?;
                }
                if self.pass == Pass::Backward {
                    stream.fill_bytes(slots[Slot::Sums as usize], 4 * piece.rows * sizes.size, 0)?;
                }
                piece.plan.launch(&self.handle, stream, &slots, scratch(self.inner_workspace))?;
            }
        }
        Ok(())
    }
}

/// One of the kernels of `attention.cu`, if it is `wanted`.
fn kernel(wanted: bool, name: &str, dtype: DType, compiler: &Compiler) -> Result<Option<Kernel>> {
    let source =
        || Source::new().element("T", dtype).constant("THREADS", THREADS).text(include_str!("attention.cu"));
    wanted.then(|| compiler.kernel(&source(), name)).transpose()
}

pub(super) fn forward(op: Attention, call: &Call, compiler: &Compiler) -> Result<CudaPlan> {
    let Sizes { dtype, batch, heads, queries, keys, size, padded, .. } = Sizes::of(call.inputs())?;
    let (bias, clear) = (
        kernel(padded, "padding_bias", dtype, compiler)?,
        kernel(padded, "clear_unattended", dtype, compiler)?,
    );
    let Some(stream) = compiler.stream() else { return Ok(without_gpu()) };
    let launches = Launches::forward(op, call.inputs(), call.outputs(), stream)?;
    Ok(CudaPlan::new(launches.workspace, move |stream, frame| {
        // SAFETY: the frame is the call's.
        unsafe { launches.run(stream, frame, bias) }?;
        let Some(clear) = clear else { return Ok(()) };
        let mut args = Args::new();
        args.address(frame.workspace + launches.firsts);
        args.size(batch).size(heads).size(queries).size(keys).size(size).size(op.causal.into());
        args.float(UNATTENDED).address(frame.outputs[0]).address(frame.outputs[1]);
        // SAFETY: the arguments match the kernel, and describe the outputs.
        unsafe { stream.launch(clear, grid_of(batch * heads * queries)?, &args) }
    }))
}

pub(super) fn backward(op: AttentionBackward, call: &Call, compiler: &Compiler) -> Result<CudaPlan> {
    let Some(stream) = compiler.stream() else { return Ok(without_gpu()) };
    let launches = Launches::backward(op, call.inputs(), call.outputs(), stream)?;
    let (Sizes { dtype, batch, queries, keys, padded, .. }, len) =
        (launches.sizes, call.inputs()[SAVED + 1].len());
    let (bias, add) = (
        kernel(padded, "padding_bias", dtype, compiler)?,
        kernel(launches.parts > 1, "add_parts", dtype, compiler)?,
    );
    let fill = kernel(needs_lengths(launches.sizes, op.forward.causal), "fill_lengths", dtype, compiler)?;
    Ok(CudaPlan::new(launches.workspace, move |stream, frame| {
        if let Some(fill) = fill {
            let lengths = launches.lengths.map(|offset| frame.workspace + offset);
            // SAFETY: the arguments match the kernel, and describe parts of the workspace.
            unsafe { launch(stream, fill, grid_of(batch)?, &[&[batch, queries, keys], &lengths]) }?;
        }
        // SAFETY: the frame is the call's.
        unsafe { launches.run(stream, frame, bias) }?;
        let Some(add) = add else { return Ok(()) };
        for (parts, &total) in launches.partial_gradients.iter().zip(&frame.outputs[1..]) {
            let mut args = Args::new();
            args.address(frame.workspace + parts).size(launches.parts).size(len).address(total);
            // SAFETY: grouped heads are never packed, so each gradient is an output, laid out as its parts.
            unsafe { stream.launch(add, grid_of(len)?, &args) }?;
        }
        Ok(())
    }))
}
