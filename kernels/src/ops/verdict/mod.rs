//! Raising the stream's error for a bad element that a reduction has found, with no wait on the host.

use hotloop_hl::cuda::Grid;
use hotloop_hl::{Result, ensure, error};

use crate::cpu::{slice, slice_mut};
use crate::cuda::{Compiler, Source, one_kernel};
use crate::op::exactly;
use crate::{Call, CpuPlan, CudaPlan, DType, Op, View, Views};

/// From the i64 position of the first bad element, or [`Verdict::NONE`]: an f32 scalar that is 0 if there is none,
/// and NaN if one is reported. Adding that to a result makes the result depend on the check.
#[derive(Clone, Debug, PartialEq)]
pub struct Verdict {
    /// The operation whose argument is checked, which the error names.
    pub name: &'static str,
    /// What is wrong, with `{0}` for the position.
    pub message: &'static str,
}

impl Verdict {
    /// The position that says that no element is bad.
    pub const NONE: i64 = i64::MAX;
}

// SAFETY: the plans read one i64, and write one f32.
unsafe impl Op for Verdict {
    fn name(&self) -> &str {
        self.name
    }

    fn outputs(&self, inputs: &[View]) -> Result<Views> {
        let [position] = exactly(inputs)?;
        ensure!(position.dtype() == DType::I64 && position.len() == 1, "{position:?} is not one i64");
        Ok(Views::from_elem(View::dense(DType::F32, &[])?, 1))
    }

    fn can_fault(&self) -> bool {
        true
    }

    fn prepare_cpu(&self, _: &Call) -> Result<CpuPlan> {
        let message = self.message;
        Ok(CpuPlan::new(0, move |frame| {
            // SAFETY: these are the input and the output.
            let (position, out) =
                unsafe { (slice::<i64>(frame.inputs[0], 1)[0], slice_mut::<f32>(frame.outputs[0], 1)) };
            let is_good = position == Self::NONE;
            out[0] = if is_good { 0.0 } else { f32::NAN };
            if is_good { Ok(()) } else { Err(error!(Data, "{message}").filled(&[position])) }
        }))
    }

    fn prepare_cuda(&self, call: &Call, compiler: &Compiler) -> Result<CudaPlan> {
        let source = Source::new().constant("NONE", Self::NONE).text(include_str!("verdict.cu"));
        let (kernel, fault) = (compiler.kernel(&source, "verdict")?, compiler.fault(call, self.message)?);
        // SAFETY: the arguments match the kernel, and describe the call's views.
        Ok(unsafe { one_kernel(kernel, Grid::linear(1, 1)?, move |args| args.words(fault)) })
    }
}
