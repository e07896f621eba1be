//! Products and vector norms along axes.

use hotloop_hl::Result;

use crate::tensor::require;
use crate::{Axes, DType, Tensor};

impl Tensor {
    /// The product over `axes`, which keep size 1: f32 for floats, and i64 otherwise.
    #[track_caller]
    pub fn prod_keepdim(&self, axes: impl Axes) -> Result<Tensor> {
        let axes = axes.resolve_all(self.shape()).map_err(self.blame("prod"))?;
        let mut product = self.cast(if self.dtype().is_float() { DType::F32 } else { DType::I64 })?;
        // By halves and with no division, so that the gradient is right beside zeros.
        for &axis in &axes {
            let len = product.shape()[axis];
            product = product.pad(axis, [0, len.next_power_of_two() - len], 1)?;
            while product.shape()[axis] > 1 {
                let [first, second] = product.chunk(axis)?;
                product = first.mul(second)?;
            }
        }
        Ok(product)
    }

    /// The f32 p-norm over `axes`, which keep size 1. `order` is p: 2 gives the length, infinity the largest magnitude, and
    /// 0 the number of nonzeros. Where the norm is 0, so is its gradient.
    #[track_caller]
    pub fn vector_norm_keepdim(&self, order: f64, axes: impl Axes) -> Result<Tensor> {
        let axes = axes.resolve_all(self.shape()).map_err(self.blame("vector_norm"))?;
        require!(self, "vector_norm", !order.is_nan(), "the order is NaN");
        let (x, axes) = (self.cast(DType::F32)?, &axes[..]);
        match order {
            0.0 => x.ne(0.0)?.cast(DType::F32)?.sum_keepdim(axes),
            1.0 => x.abs()?.sum_keepdim(axes),
            f64::INFINITY => x.abs()?.max_keepdim(axes),
            f64::NEG_INFINITY => x.abs()?.min_keepdim(axes),
            _ => {
                let own = x.detach();
                let norm = match order {
                    2.0 => own.square()?.sum_keepdim(axes)?.sqrt()?,
                    _ => own.abs()?.pow(order)?.sum_keepdim(axes)?.pow(1.0 / order)?,
                };
                Ok(norm.with_gradient(&[&x], move |back, _| {
                    Tensor::map([&back.inputs[0], back.output, back.gradient], DType::F32, |[x, norm, g]| {
                        let slope = match order {
                            2.0 => x / norm,
                            _ => (x.abs() / norm).pow(order - 1.0) * (x.gt(0.0) - x.lt(0.0)),
                        };
                        x.eq(0.0).max(norm.eq(0.0)).select(0.0, g * slope)
                    })
                }))
            }
        }
    }
}
