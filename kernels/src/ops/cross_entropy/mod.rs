//! Cross-entropy over the rows of a matrix.
//!
//! The row's maximum is subtracted first, so large logits lose nothing. Logits of +inf share all the weight.

mod cpu;
mod cuda;

use hotloop_hl::{Result, ensure};

use crate::cuda::Compiler;
use crate::op::{exactly, expect_dense};
use crate::{Call, CpuPlan, CudaPlan, DType, Frame, Op, View, Views};

/// From dense `[rows, classes]` logits and their [checked](crate::ops::indices::CheckIndices) labels, each row's f32 loss: NaN for a bad label.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CrossEntropy {
    /// The share of each target that is spread evenly over all classes.
    pub smoothing: f32,
    /// Whether a third input holds each loss's f32 gradient, and a second output gets the logits'.
    pub gradient: bool,
}

/// A [`CrossEntropy`] that writes its gradient over the logits, which are its last input.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct InPlace(pub CrossEntropy);

/// Those of the gradient and its shares are 0 if there is none.
struct Addresses {
    logits: usize,
    labels: usize,
    shares: usize,
    losses: usize,
    gradient: usize,
}

impl Addresses {
    fn apart(&Frame { inputs, outputs, .. }: &Frame) -> Addresses {
        let [shares, gradient] = [inputs.get(2), outputs.get(1)].map(|own| own.copied().unwrap_or(0));
        Addresses { logits: inputs[0], labels: inputs[1], shares, losses: outputs[0], gradient }
    }

    fn in_place(&Frame { inputs, outputs, .. }: &Frame) -> Addresses {
        Addresses {
            logits: inputs[2],
            labels: inputs[0],
            shares: inputs[1],
            losses: outputs[0],
            gradient: inputs[2],
        }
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
        cpu::plan(*self, call.inputs(), Addresses::apart)
    }

    fn prepare_cuda(&self, call: &Call, compiler: &Compiler) -> Result<CudaPlan> {
        cuda::plan(*self, call.inputs(), Addresses::apart, compiler)
    }
}

fn logits_first(inputs: &[View]) -> Result<[View; 3]> {
    exactly(inputs).map(|[labels, shares, logits]| [logits, labels, shares].map(View::clone))
}

// SAFETY: as above. A plan has read all that it needs of a row's other logits before it writes over one.
unsafe impl Op for InPlace {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn outputs(&self, inputs: &[View]) -> Result<Views> {
        Ok(self.0.outputs(&logits_first(inputs)?)?.into_iter().take(1).collect())
    }

    fn updates(&self) -> usize {
        1
    }

    fn prepare_cpu(&self, call: &Call) -> Result<CpuPlan> {
        cpu::plan(self.0, &logits_first(call.inputs())?, Addresses::in_place)
    }

    fn prepare_cuda(&self, call: &Call, compiler: &Compiler) -> Result<CudaPlan> {
        cuda::plan(self.0, &logits_first(call.inputs())?, Addresses::in_place, compiler)
    }
}
