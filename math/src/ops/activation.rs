//! Functions of one element: activations, elementary functions and dropout.

use std::convert::identity;
use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use hotloop_hl::Result;
use hotloop_kernels::elementwise::{Builder, IntoTerm, Term};
use hotloop_kernels::matmul::Activation;

use super::arithmetic::float_of;
use super::operand::{Scalar, Side, map_sides};
use crate::autograd::Role;
use crate::formula::{Draw, Formula, map};
use crate::tensor::require;
use crate::{Backward, Tensor};

fn input<'a>(back: &'a Backward) -> &'a Tensor {
    &back.inputs[0]
}

fn output<'a>(back: &'a Backward) -> &'a Tensor {
    back.output
}

/// The standard normal density at 0.
const NORMAL_PEAK: f64 = FRAC_1_SQRT_2 * FRAC_2_SQRT_PI / 2.0;

fn normal_cdf(x: Term<'_>) -> Term<'_> {
    (x * FRAC_1_SQRT_2).erf() * 0.5 + 0.5
}

fn softplus(x: Term<'_>) -> Term<'_> {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}

/// The slope of x times `gate`, a sigmoid whose argument has the slope `steepness`.
fn gated_slope<'a>(x: Term<'a>, gate: Term<'a>, steepness: impl IntoTerm<'a>) -> Term<'a> {
    gate + x * gate * (1.0 - gate) * steepness
}

/// Each entry is a method: its result's type, its value, and its gradient from either its input or its output.
macro_rules! functions {
    ($($(#[$doc:meta])* $name:ident -> $dtype:ident: |$x:ident| $value:expr, from $saved:ident |$g:ident, $s:ident| $slope:expr;)+) => {
        impl Tensor {$(
            $(#[$doc])*
            #[track_caller]
            pub fn $name(&self) -> Result<Tensor> {
                let result = map(stringify!($name), [self], $dtype(self.dtype()), |[$x]| $value)?;
                Ok(result.with_gradient(&[self], |back, _| {
                    map(stringify!($name), [back.gradient, $saved(back)], back.gradient.dtype(), |[$g, $s]| $slope)
                }))
            }
        )+}
    };
}

functions! {
    /// The absolute value.
    abs -> identity: |x| x.abs(), from input |g, x| g * (x.gt(0.0) - x.lt(0.0));
    /// The square.
    square -> identity: |x| x * x, from input |g, x| g * x * 2.0;
    /// The square root.
    sqrt -> float_of: |x| x.sqrt(), from output |g, y| g / (y * 2.0);
    /// One over the square root.
    rsqrt -> float_of: |x| 1.0 / x.sqrt(), from output |g, y| g * y * y * y * -0.5;
    /// e to the power of the value.
    exp -> float_of: |x| x.exp(), from output |g, y| g * y;
    /// The natural logarithm.
    ln -> float_of: |x| x.ln(), from input |g, x| g / x;
    /// ln(1 + x), precise for a small x.
    ln_1p -> float_of: |x| x.ln_1p(), from input |g, x| g / (x + 1.0);
    /// The largest whole number that is not larger, as a float. Its gradient is 0.
    floor -> float_of: |x| x.floor(), from output |g, _y| g * 0.0;
    /// The sine.
    sin -> float_of: |x| x.sin(), from input |g, x| g * x.cos();
    /// The cosine.
    cos -> float_of: |x| x.cos(), from input |g, x| -(g * x.sin());
    /// The hyperbolic tangent.
    tanh -> float_of: |x| x.tanh(), from output |g, y| g * (1.0 - y * y);
    /// 1 / (1 + e^-x).
    sigmoid -> float_of: |x| x.sigmoid(), from output |g, y| g * y * (1.0 - y);
    /// ln(1 + e^x), in a form that never overflows.
    softplus -> float_of: |x| softplus(x), from input |g, x| g * x.sigmoid();
    /// x times its sigmoid.
    silu -> float_of: |x| x * x.sigmoid(), from input |g, x| g * gated_slope(x, x.sigmoid(), 1.0);
    /// GELU: x times the standard normal distribution function of x.
    gelu -> float_of: |x| x * normal_cdf(x), from input |g, x| g * (normal_cdf(x) + x * (x * x * -0.5).exp() * NORMAL_PEAK);
    /// GELU in its tanh form, as GPT-2 uses it.
    gelu_tanh -> float_of: |x| Activation::GeluTanh.of(x), from input |g, x| {
        let steepness = x * x * (3.0 * Activation::GELU_CUBIC * Activation::GELU_SCALE) + Activation::GELU_SCALE;
        g * gated_slope(x, Activation::gelu_gate(x), steepness)
    };
    /// max(x, 0).
    // From the output, so that the input need not be kept and a product can apply it as its epilogue.
    relu -> identity: |x| Activation::Relu.of(x), from output |g, y| y.gt(0.0).select(g, 0.0);
}

impl Tensor {
    /// The value with its sign changed.
    #[track_caller]
    pub fn neg(&self) -> Result<Tensor> {
        let result = map("neg", [self], self.dtype(), |[x]| -x)?;
        Ok(result.with_gradient(&[self], |back, _| back.gradient.neg()).in_role(Role::Linear))
    }

    /// One over the value.
    #[track_caller]
    pub fn recip(&self) -> Result<Tensor> {
        let result =
            map("recip", [self], float_of(self.dtype()), |[x]| 1.0 / x)?.with_gradient(&[self], |back, _| {
                map("recip", [back.gradient, back.output], back.gradient.dtype(), |[g, y]| -(g * y * y))
            });
        Ok(result.divided_by(Some(self)))
    }

    /// x where that is above 0, and `slope` times x elsewhere.
    #[track_caller]
    pub fn leaky_relu(&self, slope: f64) -> Result<Tensor> {
        let result = map("leaky_relu", [self], float_of(self.dtype()), |[x]| x.gt(0.0).select(x, x * slope))?;
        Ok(result.with_gradient(&[self], move |back, _| {
            map("leaky_relu", [back.gradient, input(back)], back.gradient.dtype(), |[g, x]| {
                x.gt(0.0).select(g, g * slope)
            })
        }))
    }

    /// As [`leaky_relu`](Tensor::leaky_relu), with a slope that is broadcast and can be learned.
    #[track_caller]
    pub fn prelu(&self, slope: &Tensor) -> Result<Tensor> {
        let dtype = float_of(self.dtype().promote(slope.dtype()));
        let result = map("prelu", [self, slope], dtype, |[x, slope]| x.gt(0.0).select(x, x * slope))?;
        Ok(result.with_gradient(&[self, slope], move |back, index| {
            map("prelu", [back.gradient, input(back), &back.inputs[1]], dtype, |[g, x, slope]| match index {
                0 => x.gt(0.0).select(g, g * slope),
                _ => g * x.min(0.0),
            })
        }))
    }

    /// Each element moved into the range from `low` to `high`. Those inside it get the gradient.
    #[track_caller]
    pub fn clamp(&self, low: impl Into<Scalar>, high: impl Into<Scalar>) -> Result<Tensor> {
        let (low, high) = (Side::Scalar(low.into()), Side::Scalar(high.into()));
        let dtype = high.promote(low.promote(self.dtype()));
        let result = map_sides("clamp", self, [low, high], dtype, |x, [low, high]| x.max(low).min(high))?;
        let result = result.with_gradient(&[self], |back, _| {
            map("clamp", [back.gradient, input(back), back.output], back.gradient.dtype(), |[g, x, y]| {
                x.eq(y).select(g, 0.0)
            })
        });
        Ok(result.floor_of(self))
    }

    /// Zeroes each element with the given probability, and scales the others to keep the mean.
    ///
    /// This ignores the training mode, which the `Dropout` layer follows.
    #[track_caller]
    pub fn dropout(&self, probability: f64) -> Result<Tensor> {
        require!(
            self,
            "dropout",
            (0.0..=1.0).contains(&probability),
            "the probability is {probability}, outside 0 to 1"
        );
        if probability == 0.0 {
            return Ok(self.clone());
        }
        // The mask is never stored: the gradient draws the same numbers again.
        let draw = Draw::new(self.len());
        Ok(self
            .masked(&draw, probability)?
            .with_gradient(&[self], move |back, _| back.gradient.masked(&draw, probability)))
    }

    #[track_caller]
    fn masked(&self, draw: &Draw, probability: f64) -> Result<Tensor> {
        let builder = Builder::new();
        let mut formula = Formula::new("dropout", &builder, self.shape(), self.device());
        let scaled = formula.input(self)? * (1.0 / (1.0 - probability));
        let kept = formula.uniform(draw)?.gt(probability);
        formula.run(kept.select(scaled, 0.0), float_of(self.dtype()))
    }
}
