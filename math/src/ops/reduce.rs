//! Reductions. Sums and means of floats are f32 whatever the input is, and sums of integers are i64.

use hotloop_hl::Result;
use hotloop_kernels::ops::elementwise::{Builder, Combine, Term};
use hotloop_kernels::ops::indices::CheckIndices;
use hotloop_kernels::{DType, View};

use super::arithmetic::weighted;
use crate::autograd::Role;
use crate::dispatch::apply_n;
use crate::formula::{Formula, map, reduce};
use crate::{Axes, Axis, Tensor};

/// `x - largest`, but 0 where both are one infinity.
pub(super) fn shifted<'a>(x: Term<'a>, largest: Term<'a>) -> Term<'a> {
    x.eq(largest).select(0.0, x - largest)
}

/// The softmax of `x`, from its [statistics](Tensor::softmax_statistics). It is 0 at -inf.
pub(super) fn softmax_of<'a>(x: Term<'a>, largest: Term<'a>, total: Term<'a>) -> Term<'a> {
    x.eq(f64::NEG_INFINITY).select(0.0, shifted(x, largest).exp() / total)
}

impl Tensor {
    #[track_caller]
    pub(super) fn reduced(
        &self,
        name: &'static str,
        combine: Combine,
        axes: &[usize],
        dtype: DType,
    ) -> Result<Tensor> {
        reduce(name, [self], dtype, (combine, axes), |[x]| x)
    }

    /// Over `axes`, which are not empty and keep size 1: the largest element, and the f32 sum of the exponentials
    /// after [subtracting](shifted) that.
    #[track_caller]
    pub(super) fn softmax_statistics(&self, name: &'static str, axes: &[usize]) -> Result<[Tensor; 2]> {
        let largest = self.reduced(name, Combine::Max, axes, self.dtype())?;
        let total = reduce(name, [self, &largest], DType::F32, (Combine::Sum, axes), |[x, largest]| {
            shifted(x, largest).exp()
        })?;
        Ok([largest, total])
    }

    /// An f32 scalar that is 0 if every element `is_good`. Else it is NaN, and the stream's error is `message` with
    /// the first bad row-major position for `{1}`. A recorded step makes the check only if the scalar is used.
    #[track_caller]
    pub(super) fn verdict(
        &self,
        name: &'static str,
        message: &'static str,
        is_good: impl for<'a> FnOnce(Term<'a>) -> Term<'a>,
    ) -> Result<Tensor> {
        if self.is_empty() {
            return Tensor::full_on(self.device(), &[], 0.into(), DType::F32);
        }
        let builder = Builder::new();
        let mut formula = Formula::new(name, &builder, self.shape(), self.device());
        let (value, position) = (formula.input(self)?, formula.ramp(View::dense(DType::U8, self.shape())?));
        let (bad, axes) = (is_good(value).select(i64::MAX, position), Vec::from_iter(0..self.rank()));
        let first = formula.reduce(bad, DType::I64, Combine::Min, &axes)?;
        let check = CheckIndices { name, message, bound: 0, inclusive: false, ignore: Some(i64::MAX) };
        let [_, is_bad] = apply_n(check, &[&first.reshape([1])?])?;
        map(name, [&is_bad], DType::F32, |[is_bad]| is_bad.select(f64::NAN, 0.0))
    }

    /// The sum over `axes`, which keep size 1, stored as `dtype`.
    #[track_caller]
    pub(crate) fn sum_as(&self, axes: &[usize], dtype: DType) -> Result<Tensor> {
        let sum = self.reduced("sum", Combine::Sum, axes, dtype)?.with_gradient(&[self], |back, _| {
            back.gradient.cast(back.inputs[0].dtype())?.broadcast_to(back.inputs[0].shape())
        });
        Ok(sum.in_role(if axes.is_empty() {
            Role::Linear
        } else {
            Role::Sum { over_first_axis: axes.contains(&0) }
        }))
    }

    /// The sum over `axes`, which keep size 1.
    #[track_caller]
    pub fn sum_keepdim(&self, axes: impl Axes) -> Result<Tensor> {
        let axes = axes.resolve_all(self.shape()).map_err(self.blame("sum"))?;
        self.sum_as(&axes, if self.dtype().is_float() { DType::F32 } else { DType::I64 })
    }

    /// The mean over `axes`, which keep size 1.
    #[track_caller]
    pub fn mean_keepdim(&self, axes: impl Axes) -> Result<Tensor> {
        let axes = axes.resolve_all(self.shape()).map_err(self.blame("mean"))?;
        let count: usize = axes.iter().map(|&axis| self.shape()[axis]).product();
        let mean =
            self.reduced("mean", Combine::Mean, &axes, DType::F32)?.with_gradient(&[self], move |back, _| {
                let share = map("mean", [back.gradient], back.inputs[0].dtype(), |[g]| g / count as f64)?;
                share.broadcast_to(back.inputs[0].shape())
            });
        Ok(mean.in_role(if axes.is_empty() { Role::Linear } else { Role::Mean(count) }))
    }

    /// The f32 mean of the squared distances from the mean, over `axes`, which keep size 1. It divides by the
    /// number of elements, as NumPy does, and not by one less.
    #[track_caller]
    pub fn variance_keepdim(&self, axes: impl Axes) -> Result<Tensor> {
        let axes = axes.resolve_all(self.shape()).map_err(self.blame("variance"))?;
        // A power of two, which changes no digit. With it a square overflows only if the variance does.
        let count: usize = axes.iter().map(|&axis| self.shape()[axis]).product();
        let factor = (count.isqrt() + 1).next_power_of_two() as f64;
        let shrunk = self.cast(DType::F32)?.mul(1.0 / factor)?;
        // Distances from the first element have a mean that f32 holds well, however far from 0 the elements lie.
        let first = |part: Tensor, &axis: &usize| part.slice(axis, ..part.shape()[axis].min(1));
        let moved = shrunk.sub(axes.iter().try_fold(shrunk.detach(), first)?)?;
        // Centre first: E[x^2] - E[x]^2 cancels to noise once the mean is large.
        moved.sub(moved.mean_keepdim(&axes[..])?)?.square()?.mean_keepdim(&axes[..])?.mul(factor * factor)
    }

    /// The f32 logarithm of the sum of the exponentials over `axes`, which keep size 1. It never overflows.
    #[track_caller]
    pub fn log_sum_exp_keepdim(&self, axes: impl Axes) -> Result<Tensor> {
        const NAME: &str = "log_sum_exp";
        let axes = axes.resolve_all(self.shape()).map_err(self.blame(NAME))?;
        if self.is_empty() {
            return self.cast(DType::F32)?.sum_keepdim(&axes[..])?.ln();
        }
        let [largest, total] = self.softmax_statistics(NAME, &axes)?;
        let result = map(NAME, [&largest, &total], DType::F32, |[largest, total]| largest + total.ln())?;
        // Not exp(x - result): beside a large maximum, the result has no digits left for the logarithm.
        Ok(result.with_gradient(&[self], move |back, _| {
            let operands = [back.gradient, &back.inputs[0], &largest, &total];
            map(NAME, operands, back.inputs[0].dtype(), |[g, x, largest, total]| {
                weighted(softmax_of(x, largest, total), g)
            })
        }))
    }

    /// The largest element over `axes`, which keep size 1; NaN if there is one. Ties share the gradient.
    #[track_caller]
    pub fn max_keepdim(&self, axes: impl Axes) -> Result<Tensor> {
        self.extreme("max", Combine::Max, axes)
    }

    /// The smallest element over `axes`, which keep size 1; NaN if there is one. Ties share the gradient.
    #[track_caller]
    pub fn min_keepdim(&self, axes: impl Axes) -> Result<Tensor> {
        self.extreme("min", Combine::Min, axes)
    }

    #[track_caller]
    fn extreme(&self, name: &'static str, combine: Combine, axes: impl Axes) -> Result<Tensor> {
        let axes = axes.resolve_all(self.shape()).map_err(self.blame(name))?;
        Ok(self.reduced(name, combine, &axes, self.dtype())?.with_gradient(&[self], move |back, _| {
            let input = &back.inputs[0];
            let ties = input.eq(back.output)?.sum_as(&axes, DType::F32)?;
            map(name, [input, back.output, back.gradient, &ties], input.dtype(), |[x, y, g, ties]| {
                x.eq(y).select(g / ties, 0.0)
            })
        }))
    }

    /// The i64 position of the first largest element along `axis`, or of the first NaN. The axis is removed.
    #[track_caller]
    pub fn argmax(&self, axis: impl Axis) -> Result<Tensor> {
        self.first_extreme("argmax", Combine::Max, axis)
    }

    /// The i64 position of the first smallest element along `axis`, or of the first NaN. The axis is removed.
    #[track_caller]
    pub fn argmin(&self, axis: impl Axis) -> Result<Tensor> {
        self.first_extreme("argmin", Combine::Min, axis)
    }

    #[track_caller]
    fn first_extreme(&self, name: &'static str, combine: Combine, axis: impl Axis) -> Result<Tensor> {
        let axis = axis.resolve(self.shape()).map_err(self.blame(name))?;
        let (builder, best) = (Builder::new(), self.reduced(name, combine, &[axis], self.dtype())?);
        let mut formula = Formula::new(name, &builder, self.shape(), self.device());
        let (value, best, position) = (formula.input(self)?, formula.input(&best)?, formula.position(axis)?);
        let candidate = value.eq(best).max(value.ne(value)).select(position, i64::MAX);
        formula.reduce(candidate, DType::I64, Combine::Min, &[axis])?.squeeze(axis)
    }
}

/// The forms of a reduction that remove its axes.
macro_rules! removing_axes {
    ($($what:literal: $all:ident, $over:ident from $keepdim:ident;)+) => {
        impl Tensor {$(
            #[doc = concat!("The ", $what, " of all elements, as a scalar.")]
            #[track_caller]
            pub fn $all(&self) -> Result<Tensor> {
                self.$over(..)
            }

            #[doc = concat!("The ", $what, " over `axes`, which are removed.")]
            #[track_caller]
            pub fn $over(&self, axes: impl Axes) -> Result<Tensor> {
                let axes = axes.resolve_all(self.shape()).map_err(self.blame(stringify!($all)))?;
                self.$keepdim(&axes[..])?.squeeze(&axes[..])
            }
        )+}
    };
}

removing_axes! {
    "sum": sum, sum_over from sum_keepdim;
    "product": prod, prod_over from prod_keepdim;
    "mean": mean, mean_over from mean_keepdim;
    "variance": variance, variance_over from variance_keepdim;
    "logarithm of the sum of the exponentials": log_sum_exp, log_sum_exp_over from log_sum_exp_keepdim;
    "largest": max, max_over from max_keepdim;
    "smallest": min, min_over from min_keepdim;
}
