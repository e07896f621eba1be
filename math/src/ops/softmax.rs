//! Softmax and its logarithm.

use hotloop_hl::Result;
use hotloop_kernels::DType;
use hotloop_kernels::ops::elementwise::{Combine, Term};

use super::reduce::{shifted, softmax_of};
use crate::formula::map;
use crate::stages::Stages;
use crate::tensor::require;
use crate::{Axis, Tensor};

fn log_softmax_of<'a>(x: Term<'a>, largest: Term<'a>, total: Term<'a>) -> Term<'a> {
    x.eq(f64::NEG_INFINITY).select(x, shifted(x, largest) - total.ln())
}

impl Tensor {
    /// exp(x) over the sum of those along `axis`. Where all are -inf the result is zeros, not NaN. Elements
    /// that are +inf share all the weight.
    #[track_caller]
    pub fn softmax(&self, axis: impl Axis) -> Result<Tensor> {
        let axis = axis.resolve(self.shape()).map_err(self.blame("softmax"))?;
        Ok(self.with_statistics("softmax", axis, softmax_of)?.with_gradient(&[self], move |back, _| {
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
        Ok(self.with_statistics("log_softmax", axis, log_softmax_of)?.with_gradient(
            &[self],
            move |back, _| {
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
            },
        ))
    }

    /// `result` of each element, and of the largest and the sum of exponentials along `axis`.
    #[track_caller]
    fn with_statistics(
        &self,
        name: &'static str,
        axis: usize,
        result: for<'a> fn(Term<'a>, Term<'a>, Term<'a>) -> Term<'a>,
    ) -> Result<Tensor> {
        require!(self, name, self.dtype().is_float(), "needs floats, not {}", self.dtype());
        if self.is_empty() {
            return Ok(self.detach());
        }
        let moved = self.detach().transpose(axis, -1)?;
        let mut stages = Stages::new(name, &moved, self.rank() - 1);
        let x = stages.input(&moved);
        let largest = stages.reduce(Combine::Max, |at| at.get(x))?;
        let total = stages.reduce(Combine::Sum, |at| shifted(at.get(x), at.get(largest)).exp())?;
        let result = stages.map(self.dtype(), |at| result(at.get(x), at.get(largest), at.get(total)))?;
        stages.run(&[result])?.remove(0).transpose(axis, -1)
    }

    /// A dense matrix whose rows are this tensor's last axis.
    #[track_caller]
    pub(crate) fn as_rows(&self) -> Result<Tensor> {
        let width = self.size(-1)?;
        self.contiguous()?.reshape([self.shape()[..self.rank() - 1].iter().product(), width])
    }
}
