//! Deciding whether an update goes ahead.

use hotloop_hl::cuda::Grid;
use hotloop_hl::{Error, Result, error};

use crate::cpu::{slice, slice_mut};
use crate::cuda::{Compiler, Source, THREADS, one_kernel};
use crate::op::{exactly, expect_dense};
use crate::{Call, CpuPlan, CudaPlan, DType, Op, View, Views};

/// Why an update is skipped. The later one of two is reported, and for each the first parameter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// A parameter's new weights or state would not be finite.
    Overflow = 1,
    /// A parameter's gradient is not finite.
    Gradient,
    /// The parts of the batch differ in size, and the loss does not show its weight.
    UnevenParts,
    /// A part's weight is negative or not finite.
    Weight,
}

/// For each [`Refusal`], and then for the loss. The values are the step, counted from 1, and the parameter.
const MESSAGES: [&str; 5] = [
    "the weights or state of {name} would not be finite after step {0}, so the update was skipped",
    "the gradient of {name} is not finite at step {0}, so the update was skipped",
    "the parts of the batch differ in size at step {0}, and the loss does not show what it averages over, so the \
     update was skipped; take a mean, or say how much each part counts with `Gradients::with_weight`",
    "the weight of a loss is negative or not finite at step {0}, so the update was skipped",
    "the loss is not finite at step {0}, so the update was skipped",
];

impl Refusal {
    /// A verdict is the largest of these numbers, or 0.
    pub fn verdict(self, position: usize) -> i64 {
        (self as i64) << 32 | i64::from(!(position as u32))
    }
}

/// Decides which parameters are updated, and counts the update.
///
/// The inputs are the f32 loss and `[n]` used flags; then, changed in place, the i64 step, each parameter's `[n]`
/// i64 count, and the i64 [verdict](Refusal::verdict), which goes back to 0. The output is `[n]` flags: used, and
/// not skipped. All are skipped while the stream holds an error, as it does after a verdict or a loss that is not
/// finite.
#[derive(Clone, Debug, PartialEq)]
pub struct BeginUpdate {
    /// The parameters' names, from [`Error::name_list`].
    pub names: std::sync::Arc<str>,
}

impl BeginUpdate {
    fn message(&self, index: usize) -> String {
        [MESSAGES[index], if MESSAGES[index].contains("{name}") { &self.names } else { "" }].concat()
    }

    fn error(&self, index: usize, values: [i64; 2]) -> Error {
        error!(Data, "{}", self.message(index)).filled(&values)
    }
}

// SAFETY: the plans touch three scalars and three vectors of the checked length.
unsafe impl Op for BeginUpdate {
    fn name(&self) -> &str {
        "update"
    }

    fn outputs(&self, inputs: &[View]) -> Result<Views> {
        let [loss, used, step, counts, verdict] = exactly(inputs)?;
        expect_dense(loss, DType::F32, &[])?;
        expect_dense(used, DType::Bool, &[used.len()])?;
        expect_dense(step, DType::I64, &[])?;
        expect_dense(counts, DType::I64, used.shape())?;
        expect_dense(verdict, DType::I64, &[])?;
        Ok(Views::from_elem(View::dense(DType::Bool, used.shape())?, 1))
    }

    fn updates(&self) -> usize {
        3
    }

    fn can_fault(&self) -> bool {
        true
    }

    fn prepare_cpu(&self, call: &Call) -> Result<CpuPlan> {
        let (op, len) = (self.clone(), call.outputs()[0].len());
        // SAFETY: the shape rule has checked each type and length.
        Ok(CpuPlan::new(0, move |frame| unsafe {
            let (loss, used) = (slice::<f32>(frame.inputs[0], 1)[0], slice::<u8>(frame.inputs[1], len));
            let [step, verdict] = [2, 4].map(|input| &mut slice_mut::<i64>(frame.inputs[input], 1)[0]);
            let verdict = std::mem::take(verdict);
            let reason = if loss.is_finite() { verdict >> 32 } else { MESSAGES.len() as i64 } as usize;
            let proceed = reason == 0 && !frame.faulted;
            let (counts, active) =
                (slice_mut::<i64>(frame.inputs[3], len), slice_mut::<u8>(frame.outputs[0], len));
            for ((&used, count), active) in used.iter().zip(counts).zip(active) {
                *active = u8::from(proceed && used != 0);
                *count += i64::from(*active);
            }
            *step += i64::from(proceed);
            let values = [*step + 1, i64::from(!(verdict as u32))];
            reason.checked_sub(1).map_or(Ok(()), |index| Err(op.error(index, values)))
        }))
    }

    fn prepare_cuda(&self, call: &Call, compiler: &Compiler) -> Result<CudaPlan> {
        let source = Source::new().constant("REASONS", MESSAGES.len()).text(include_str!("begin.cu"));
        let kernel = compiler.pdl_kernel(&source, "begin_update")?;
        let faults = (0..MESSAGES.len()).map(|index| compiler.fault(call, &self.message(index)));
        let faults = faults.collect::<Result<Vec<_>>>()?.concat();
        let (len, grid) = (call.outputs()[0].len(), Grid::linear(1, THREADS as u32)?);
        // SAFETY: the arguments match the kernel, and describe the call's views.
        Ok(unsafe { one_kernel(kernel, grid, move |args| args.size(len).words(faults.iter().copied())) })
    }
}
