//! Cross-entropy over the rows of a matrix.
//!
//! The row's maximum is subtracted first, so large logits lose nothing. Logits of +inf share all the weight.

mod cpu;
mod cuda;

use hotloop_hl::{Result, ensure};

use crate::cuda::Compiler;
use crate::op::expect_dense;
use crate::{Call, CpuPlan, CudaPlan, DType, Op, View, Views};

/// From dense `[rows, classes]` logits and their [checked](crate::ops::indices::CheckIndices) labels, each row's f32 loss: NaN for a bad label.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CrossEntropy {
    /// The share of each target that is spread evenly over all classes.
    pub smoothing: f32,
    /// Whether a third input holds each loss's f32 gradient, and a second output gets the logits'.
    pub gradient: bool,
}

// SAFETY: the plans check each target before they read its logit, and write whole rows.
unsafe impl Op for CrossEntropy {
    fn name(&self) -> &str {
        "cross_entropy"
    }

    fn outputs(&self, inputs: &[View]) -> Result<Views> {
        let expected = 2 + usize::from(self.gradient);
        ensure!(inputs.len() == expected, "expected {expected} inputs, found {}", inputs.len());
        ensure!(inputs[0].dtype().is_float(), "needs floats, not {}", inputs[0].dtype());
        ensure!(inputs[0].is_dense(), "{:?} has gaps", inputs[0]);
        let [rows, classes] = inputs[0].dims()?;
        ensure!(classes > 0, "there are no classes");
        ensure!((0.0..=1.0).contains(&self.smoothing), "smoothing is {}, outside 0 to 1", self.smoothing);
        expect_dense(&inputs[1], DType::I64, &[rows])?;
        let mut outputs = Views::from_elem(View::dense(DType::F32, &[rows])?, 1);
        if let Some(shares) = inputs.get(2) {
            ensure!(
                shares.dtype() == DType::F32 && shares.shape() == [rows],
                "{shares:?} is not f32[{rows}]"
            );
            outputs.push(View::dense(inputs[0].dtype(), &[rows, classes])?);
        }
        Ok(outputs)
    }

    fn prepare_cpu(&self, call: &Call) -> Result<CpuPlan> {
        cpu::plan(*self, call.inputs())
    }

    fn prepare_cuda(&self, call: &Call, compiler: &Compiler) -> Result<CudaPlan> {
        cuda::plan(*self, call.inputs(), compiler)
    }
}
