//! Checking the lengths of padded sequences, on the device that holds them.

use hotloop_hl::cuda::Grid;
use hotloop_hl::{Result, ensure, error};

use crate::cpu::{slice, slice_mut};
use crate::cuda::{Compiler, Source, one_kernel};
use crate::op::exactly;
use crate::{Call, CpuPlan, CudaPlan, DType, Op, View, Views};

/// The values are the sequence, its length, and the number of steps.
const BAD_LENGTH: &str = "length {1} of sequence {0} is outside 0..={2}";

/// From `[batch]` i64 lengths, the same clamped to `0..=steps`. The first one outside that is reported.
#[derive(Clone, Debug, PartialEq)]
pub struct CheckLengths {
    /// The operation that the lengths are for, which errors name.
    pub name: &'static str,
    /// The length that the sequences are padded to.
    pub steps: usize,
}

// SAFETY: the plans read one dense vector, and write another of its length.
unsafe impl Op for CheckLengths {
    fn name(&self) -> &str {
        self.name
    }

    fn outputs(&self, inputs: &[View]) -> Result<Views> {
        let [lengths] = exactly(inputs)?;
        ensure!(
            lengths.dtype() == DType::I64 && lengths.is_dense(),
            "lengths must be dense i64, not {lengths:?}"
        );
        ensure!(i64::try_from(self.steps).is_ok(), "{} steps are too many", self.steps);
        Ok(Views::from_elem(View::dense(DType::I64, &lengths.dims::<1>()?)?, 1))
    }

    fn can_fault(&self) -> bool {
        true
    }

    fn prepare_cpu(&self, call: &Call) -> Result<CpuPlan> {
        let (batch, steps) = (call.inputs()[0].len(), self.steps as i64);
        Ok(CpuPlan::new(0, move |frame| {
            // SAFETY: both hold `batch` lengths.
            let (from, to) =
                unsafe { (slice::<i64>(frame.inputs[0], batch), slice_mut(frame.outputs[0], batch)) };
            to.iter_mut().zip(from).for_each(|(to, &from)| *to = from.clamp(0, steps));
            match (0..batch).find(|&at| from[at] != to[at]) {
                Some(at) => Err(error!(Data, "{BAD_LENGTH}").filled(&[at as i64, from[at], steps])),
                None => Ok(()),
            }
        }))
    }

    fn prepare_cuda(&self, call: &Call, compiler: &Compiler) -> Result<CudaPlan> {
        let kernel = compiler.kernel(&Source::new().text(include_str!("lengths.cu")), "check_lengths")?;
        let (batch, steps) = (call.inputs()[0].len(), self.steps);
        let (fault, one_block) = (compiler.fault(call, BAD_LENGTH)?, Grid::linear(1, 256)?);
        // SAFETY: the arguments match the kernel, and describe the call's views.
        Ok(unsafe { one_kernel(kernel, one_block, move |args| args.size(batch).size(steps).words(fault)) })
    }
}
