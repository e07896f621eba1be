//! Layer norm and RMS norm over the rows of a matrix. Statistics are f32.

mod cpu;
mod cuda;

use hotloop_hl::{Result, ensure};

use crate::cuda::Compiler;
use crate::op::{exactly, expect_dense};
use crate::ops::elementwise::{IntoTerm, Term};
use crate::{Call, CpuPlan, CudaPlan, DType, Op, View, Views};

/// From dense `[rows, width]` floats, an f32 `[width]` weight and an f32 `[width]` bias: the normalised rows,
/// and three f32 `[rows, 1]` statistics: the mean that was subtracted, the residue that was subtracted next, and the
/// factor after that. The residue is what rounding left out of the mean, and may be 0 where that is negligible.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RowNorm {
    /// Whether the mean is subtracted: layer norm, and not RMS norm.
    pub centred: bool,
    /// Added to the mean square before its root is taken.
    pub epsilon: f32,
}

/// Rows whose variance plus epsilon is below this, or overflows, are measured again in f64.
const SMALLEST_VARIANCE: f32 = 1e-30;

impl RowNorm {
    /// While the squared mean is at most this many times the variance, its residue is negligible.
    pub const LARGEST_MEAN: f32 = 4096.0;

    /// Whether rows of `dtype` can vary by so little that the mean's residue counts.
    pub fn needs_residue(centred: bool, dtype: DType) -> bool {
        centred && dtype == DType::F32
    }

    /// A power of two to multiply `count` deviations by, so that their squares overflow as late as possible. What
    /// then underflows is negligible beside `epsilon`. None if that is too small to leave room for deviations of 1e25.
    pub fn shrink(epsilon: f32, count: usize) -> Option<f64> {
        let least = (count.max(1) as f64 * f64::from(f32::MIN_POSITIVE) / f64::from(epsilon)).sqrt();
        (least < 1e-7).then(|| least.max(1e-20).log2().ceil().exp2())
    }

    /// The factor for deviations that have the mean square `variance` once they are multiplied by `shrink`.
    pub fn scale<'a>(variance: Term<'a>, shrink: impl IntoTerm<'a>, epsilon: f32) -> Term<'a> {
        // Squares that overflow even so give NaN. A factor of 0 would give zeros, and nothing would show it.
        let shrink = variance.lt(f64::INFINITY).select(shrink, f64::NAN);
        shrink / (variance + shrink * f64::from(epsilon) * shrink).sqrt()
    }
}

/// From [`RowNorm`]'s input, weight, statistics and output gradient: the gradient of its input.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RowNormBackward {
    /// As in the forward operation.
    pub centred: bool,
}

/// The view of a result with the input's shape and type.
fn check_rows(input: &View, weight: &View) -> Result<View> {
    ensure!(input.dtype().is_float() && input.is_dense(), "needs dense floats, not {input:?}");
    expect_dense(weight, DType::F32, &[input.dims::<2>()?[1]])?;
    View::dense(input.dtype(), input.shape())
}

// SAFETY: the plans read and write whole rows of the checked views.
unsafe impl Op for RowNorm {
    fn name(&self) -> &str {
        if self.centred { "layer_norm" } else { "rms_norm" }
    }

    fn outputs(&self, inputs: &[View]) -> Result<Views> {
        let [input, weight, bias] = exactly(inputs)?;
        let output = check_rows(input, weight)?;
        expect_dense(bias, DType::F32, weight.shape())?;
        let statistic = View::dense(DType::F32, &[input.shape()[0], 1])?;
        Ok([output, statistic.clone(), statistic.clone(), statistic].into_iter().collect())
    }

    fn prepare_cpu(&self, call: &Call) -> Result<CpuPlan> {
        cpu::forward(*self, &call.inputs()[0])
    }

    fn prepare_cuda(&self, call: &Call, compiler: &Compiler) -> Result<CudaPlan> {
        cuda::plan("forward", self.centred, self.epsilon, call, compiler)
    }
}

// SAFETY: as above.
unsafe impl Op for RowNormBackward {
    fn name(&self) -> &str {
        if self.centred { "layer_norm_backward" } else { "rms_norm_backward" }
    }

    fn outputs(&self, inputs: &[View]) -> Result<Views> {
        let [input, weight, means, residues, scales, gradient] = exactly(inputs)?;
        let output = check_rows(input, weight)?;
        expect_dense(means, DType::F32, &[input.shape()[0], 1])?;
        expect_dense(residues, DType::F32, means.shape())?;
        expect_dense(scales, DType::F32, means.shape())?;
        expect_dense(gradient, input.dtype(), input.shape())?;
        Ok(Views::from_elem(output, 1))
    }

    fn prepare_cpu(&self, call: &Call) -> Result<CpuPlan> {
        cpu::backward(self.centred, &call.inputs()[0])
    }

    fn prepare_cuda(&self, call: &Call, compiler: &Compiler) -> Result<CudaPlan> {
        cuda::plan("backward", self.centred, 0.0, call, compiler)
    }
}
