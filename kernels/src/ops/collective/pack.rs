//! Packing many gradients into one bucket, in one pass.

use hotloop_hl::cuda::Args;
use hotloop_hl::{Result, ensure};

use crate::cpu::convert::Floats;
use crate::cpu::{simd, slice};
use crate::cuda::{Compiler, THREADS};
use crate::ops::update::table::{CPU_PIECE, pieces_of_each, tables};
use crate::{Call, CpuPlan, CudaPlan, DType, Op, View, Views};

/// The elements that one block takes.
const PIECE: usize = THREADS * 4 * 4;

/// Gives one vector with a slot for each of several tensors: its elements times a factor, in the order in
/// which they lie in memory, and then zeros.
///
/// The inputs are the f32 factor, and the tensors that are present: floats that are [one run](View::is_one_run).
/// A factor of 0 gives zeros whatever they hold.
#[derive(Clone, Debug, PartialEq)]
pub struct Pack {
    /// For each slot, the tensor's number of elements and whether it is present.
    pub parts: Vec<(usize, bool)>,
    /// The vector's float type.
    pub dtype: DType,
}

#[derive(Clone, Copy)]
struct Slot {
    start: usize,
    len: usize,
    /// The input that fills it. An absent tensor has the factor's, and gives no element.
    input: usize,
    given: usize,
}

impl Pack {
    /// Each slot starts at a multiple of this many elements, which is a line of a GPU's cache.
    pub const SLOT_UNIT: usize = 32;

    /// The element at which each slot starts.
    pub fn starts(&self) -> Vec<usize> {
        self.slots().iter().map(|slot| slot.start).collect()
    }

    fn slots(&self) -> Vec<Slot> {
        let (mut end, mut inputs) = (0usize, 0);
        let slot = |&(given, is_present): &(usize, bool)| {
            let (start, len) = (end, given.div_ceil(Self::SLOT_UNIT).saturating_mul(Self::SLOT_UNIT));
            (end, inputs) = (end.saturating_add(len), inputs + usize::from(is_present));
            let (input, given) = if is_present { (inputs, given) } else { (0, 0) };
            Slot { start, len, input, given }
        };
        self.parts.iter().map(slot).collect()
    }
}

// SAFETY: the slots tile the output, and each reads no more than its input's one run.
unsafe impl Op for Pack {
    fn name(&self) -> &str {
        "pack_gradients"
    }

    fn outputs(&self, inputs: &[View]) -> Result<Views> {
        let (slots, expected) = (self.slots(), 1 + self.parts.iter().filter(|part| part.1).count());
        ensure!(inputs.len() == expected, "expected {expected} inputs, found {}", inputs.len());
        ensure!(inputs[0].dtype() == DType::F32 && inputs[0].len() == 1, "the factor is {:?}", inputs[0]);
        ensure!(self.dtype.is_float(), "a bucket holds floats, not {}", self.dtype);
        for slot in slots.iter().filter(|slot| slot.input > 0) {
            let view = &inputs[slot.input];
            let fits = view.dtype().is_float() && view.is_one_run() && view.len() == slot.given;
            ensure!(fits, "expected {} floats with no gaps, found {view:?}", slot.given);
        }
        let len = slots.last().map_or(0, |last| last.start.saturating_add(last.len));
        Ok(Views::from_elem(View::dense(self.dtype, &[len])?, 1))
    }

    fn prepare_cpu(&self, call: &Call) -> Result<CpuPlan> {
        let (slots, dtypes) = (self.slots(), Vec::from_iter(call.inputs().iter().map(View::dtype)));
        let (pieces, dtype) = (pieces_of_each(slots.iter().map(|slot| slot.len)), self.dtype);
        Ok(CpuPlan::new(0, move |frame| {
            frame.for_ranges(pieces.len(), 8, |range| {
                let (mut spare, mut values) = ([0.0; CPU_PIECE], [0.0; CPU_PIECE]);
                simd!(for (slot, part) in &pieces[range] {
                    let Slot { start, input, given, .. } = slots[*slot];
                    // SAFETY: the shape rule has checked each type and length, and no other task has this piece.
                    unsafe {
                        let factor = slice::<f32>(frame.inputs[0], 1)[0];
                        let given =
                            if factor == 0.0 { 0 } else { given.min(part.end).saturating_sub(part.start) };
                        if given > 0 {
                            let from = Floats::new(dtypes[input], frame.inputs[input]);
                            let from = from.read(part.start, &mut spare[..given]);
                            values.iter_mut().zip(from).for_each(|(value, from)| *value = from * factor);
                        }
                        values[given..part.len()].fill(0.0);
                        Floats::new(dtype, frame.outputs[0]).write(start + part.start, &values[..part.len()]);
                    }
                });
            });
            Ok(())
        }))
    }

    fn prepare_cuda(&self, call: &Call, compiler: &Compiler) -> Result<CudaPlan> {
        let slots = self.slots();
        let tensors = Vec::from_iter(slots.iter().map(|slot| (slot.len, call.inputs()[slot.input].dtype())));
        let (tables, capacity, source) = tables(&tensors, PIECE)?;
        let (source, size) = (source.element("T", self.dtype), self.dtype.size());
        let kernel = compiler.kernel(&source.text(include_str!("pack.cu")), "pack")?;
        Ok(CudaPlan::new(0, move |stream, frame| {
            let entry = |index: usize| {
                let Slot { start, input, given, .. } = slots[index];
                [frame.inputs[input], given, frame.outputs[0] + size * start]
            };
            tables.iter().try_for_each(|table| {
                let mut args = Args::new();
                args.words(table.words(capacity, entry)).address(frame.inputs[0]);
                // SAFETY: the arguments match the kernel, and describe the frame's views.
                unsafe { stream.launch(kernel, table.grid, &args) }
            })
        }))
    }
}
