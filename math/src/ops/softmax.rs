//! Softmax and its logarithm.

use hotloop_hl::Result;
use hotloop_kernels::DType;
use hotloop_kernels::ops::softmax::Softmax;

use super::reduce::softmax_of;
use crate::dispatch::apply_n;
use crate::formula::map;
use crate::{Axis, Tensor};

impl Tensor {
    /// exp(x) over the sum of those along `axis`. Where all are -inf the result is zeros, not NaN. Elements
    /// that are +inf share all the weight.
    #[track_caller]
    pub fn softmax(&self, axis: impl Axis) -> Result<Tensor> {
        let axis = axis.resolve(self.shape()).map_err(self.blame("softmax"))?;
        Ok(self.along_rows(axis, Softmax { log: false })?.with_gradient(&[self], move |back, _| {
            let (g, y) = (back.gradient, back.output);
            let total = map("softmax", [g, y], DType::F32, |[g, y]| g * y)?.sum_keepdim(axis)?;
            if y.dtype() == DType::F32 {
                return map("softmax", [g, y, &total], y.dtype(), |[g, y, total]| y * (g - total));
            }
            // Rounded weights do not add up to 1. Taking them to would give a weight that rounds to 1 no gradient.
            map("softmax", [g, y, &total, &y.sum_keepdim(axis)?], y.dtype(), |[g, y, total, weights]| {
                y * (g * weights - total)
            })
        }))
    }

    /// The logarithm of [`softmax`](Tensor::softmax), without its loss of precision.
    #[track_caller]
    pub fn log_softmax(&self, axis: impl Axis) -> Result<Tensor> {
        let axis = axis.resolve(self.shape()).map_err(self.blame("log_softmax"))?;
        Ok(self.along_rows(axis, Softmax { log: true })?.with_gradient(&[self], move |back, _| {
            const NAME: &str = "log_softmax";
            let (g, x, y) = (back.gradient, &back.inputs[0], back.output);
            let sum = g.sum_keepdim(axis)?;
            if y.dtype() == DType::F32 || y.is_empty() {
                return map(NAME, [g, y, &sum], y.dtype(), |[g, y, sum]| g - y.exp() * sum);
            }
            // The exponential would magnify the rounding of a 16-bit logarithm.
            let [largest, total] = x.softmax_statistics(NAME, &[axis])?;
            map(NAME, [g, x, &largest, &total, &sum], y.dtype(), |[g, x, largest, total, sum]| {
                g - softmax_of(x, largest, total) * sum
            })
        }))
    }

    /// Applies an operation on the rows of a dense matrix, whose result has the same shape, along `axis`.
    #[track_caller]
    pub(crate) fn along_rows(&self, axis: usize, op: impl hotloop_kernels::Op) -> Result<Tensor> {
        let moved = self.detach().transpose(axis, -1)?;
        let [result] = apply_n(op, &[&moved.as_rows()?])?;
        result.reshape(moved.shape())?.transpose(axis, -1)
    }

    /// A dense matrix whose rows are this tensor's last axis.
    #[track_caller]
    pub(crate) fn as_rows(&self) -> Result<Tensor> {
        let width = self.size(-1)?;
        self.contiguous()?.reshape([self.shape()[..self.rank() - 1].iter().product(), width])
    }
}
