//! Softmax and cross-entropy over the rows of a matrix.
//!
//! Both subtract the row's maximum first, so large logits lose nothing.

mod cpu;
mod cuda;

use hotloop_hl::{Result, ensure};

use crate::cuda::Compiler;
use crate::op::exactly;
use crate::{Call, CpuPlan, CudaPlan, DType, Op, View, Views};

/// The values are the row, the label, and the number of classes.
const BAD_LABEL: &str = "label {1} in row {0} is outside 0..{2}";

/// The softmax of each row of a dense matrix of floats. A row that is all -inf gives zeros.
#[derive(Clone, Debug)]
pub struct Softmax {
    /// Gives the logarithm instead.
    pub log: bool,
}

/// From dense `[rows, classes]` logits and `[rows]` i64 labels, four f32 outputs: each row's loss;
/// `[rows, 2]` statistics (the maximum, and the log of the sum of exponentials after subtracting it);
/// the mean loss; and the number of rows that it averages over.
///
/// The mean of no rows is 0. A label out of range is reported, and its loss is NaN.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct CrossEntropy {
    /// Rows with this label have no loss, and are not counted.
    pub ignore: Option<i64>,
    /// The share of each target that is spread evenly over all classes.
    pub smoothing: f32,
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

// SAFETY: the plans check each label before they read its logit, and write all four outputs.
unsafe impl Op for CrossEntropy {
    fn name(&self) -> &str {
        "cross_entropy"
    }

    fn outputs(&self, inputs: &[View]) -> Result<Views> {
        let [logits, labels] = exactly(inputs)?;
        let [rows, classes] = check_rows(logits)?;
        ensure!(classes > 0, "there are no classes");
        ensure!(
            labels.dtype() == DType::I64 && labels.is_dense(),
            "labels must be dense i64, not {labels:?}"
        );
        ensure!(labels.shape() == [rows], "{rows} rows have labels of shape {:?}", labels.shape());
        ensure!((0.0..=1.0).contains(&self.smoothing), "smoothing is {}, outside 0 to 1", self.smoothing);
        [&[rows][..], &[rows, 2], &[], &[]].into_iter().map(|shape| View::dense(DType::F32, shape)).collect()
    }

    fn prepare_cpu(&self, call: &Call) -> Result<CpuPlan> {
        cpu::cross_entropy(*self, &call.inputs()[0])
    }

    fn prepare_cuda(&self, call: &Call, compiler: &Compiler) -> Result<CudaPlan> {
        cuda::cross_entropy(*self, call, compiler)
    }
}
