//! Softmax and cross-entropy over the rows of a matrix.
//!
//! Both subtract the row's maximum first, so large logits lose nothing. Logits of +inf share all the weight.

mod cpu;
mod cuda;

use hotloop_hl::{Result, ensure};

use crate::cuda::Compiler;
use crate::op::{exactly, expect_dense};
use crate::{Call, CpuPlan, CudaPlan, DType, Op, View, Views};

/// The values are the row, the label, and the number of classes.
const BAD_LABEL: &str = "label {1} in row {0} is outside 0..{2}";

/// The softmax of each row of a dense matrix of floats. A row that is all -inf gives zeros.
#[derive(Clone, Debug, PartialEq)]
pub struct Softmax {
    /// Gives the logarithm instead.
    pub log: bool,
}

/// Checks `[rows]` i64 labels. The outputs are the `[rows]` i64 targets for [`CrossEntropy`], and the f32 number
/// of those that are not ignored. The first label out of range is reported.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Targets {
    /// The number of classes.
    pub classes: usize,
    /// Rows with this label have no loss and no gradient.
    pub ignore: Option<i64>,
}

/// The target of an ignored row, and of one whose label is out of range.
const IGNORED: i64 = -1;
const BAD: i64 = -2;

/// From dense `[rows, classes]` logits and their [`Targets`], each row's f32 loss: NaN for a bad label.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CrossEntropy {
    /// The share of each target that is spread evenly over all classes.
    pub smoothing: f32,
    /// Whether a third input holds each loss's f32 gradient, and a second output gets the logits'.
    pub gradient: bool,
}

fn check_rows(view: &View) -> Result<[usize; 2]> {
    ensure!(view.dtype().is_float(), "needs floats, not {}", view.dtype());
    ensure!(view.is_dense(), "{view:?} has gaps");
    view.dims()
}

// SAFETY: the plans read and write whole rows of dense matrices of one shape.
unsafe impl Op for Softmax {
    fn name(&self) -> &str {
        if self.log { "log_softmax" } else { "softmax" }
    }

    fn outputs(&self, inputs: &[View]) -> Result<Views> {
        let [input] = exactly(inputs)?;
        Ok(Views::from_elem(View::dense(input.dtype(), &check_rows(input)?)?, 1))
    }

    fn prepare_cpu(&self, call: &Call) -> Result<CpuPlan> {
        cpu::softmax(self.log, &call.inputs()[0])
    }

    fn prepare_cuda(&self, call: &Call, compiler: &Compiler) -> Result<CudaPlan> {
        cuda::softmax(self.log, &call.inputs()[0], compiler)
    }
}

// SAFETY: the plans read each label, and write each target and the count.
unsafe impl Op for Targets {
    fn name(&self) -> &str {
        "cross_entropy"
    }

    fn outputs(&self, inputs: &[View]) -> Result<Views> {
        let [labels] = exactly(inputs)?;
        expect_dense(labels, DType::I64, &[labels.len()])?;
        Ok([View::dense(DType::I64, labels.shape())?, View::dense(DType::F32, &[])?].into())
    }

    fn can_fault(&self) -> bool {
        true
    }

    fn prepare_cpu(&self, call: &Call) -> Result<CpuPlan> {
        Ok(cpu::targets(*self, call.inputs()[0].len()))
    }

    fn prepare_cuda(&self, call: &Call, compiler: &Compiler) -> Result<CudaPlan> {
        cuda::targets(*self, call, compiler)
    }
}

// SAFETY: the plans check each target before they read its logit, and write whole rows.
unsafe impl Op for CrossEntropy {
    fn name(&self) -> &str {
        "cross_entropy"
    }

    fn outputs(&self, inputs: &[View]) -> Result<Views> {
        let expected = 2 + usize::from(self.gradient);
        ensure!(inputs.len() == expected, "expected {expected} inputs, found {}", inputs.len());
        let [rows, classes] = check_rows(&inputs[0])?;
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
        cpu::cross_entropy(*self, call.inputs())
    }

    fn prepare_cuda(&self, call: &Call, compiler: &Compiler) -> Result<CudaPlan> {
        cuda::cross_entropy(*self, call.inputs(), compiler)
    }
}
