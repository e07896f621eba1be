//! Functions of one element: activations, elementary functions and dropout.

use std::convert::identity;
use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, FRAC_PI_2};

use hotloop_hl::Result;
use hotloop_kernels::ops::elementwise::{Activation, Builder, Term};

use super::arithmetic::{float_of, weighted};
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

/// e^x - 1. Near 0 it comes from tanh(x / 2), where nothing cancels.
fn exp_m1(x: Term<'_>) -> Term<'_> {
    let half = (x * 0.5).tanh();
    x.abs().lt(1.0).select(half * 2.0 / (1.0 - half), x.exp() - 1.0)
}

/// The angle is mirrored to below 45° and halved twice, after which five terms of Taylor's series fill an f32.
fn atan(x: Term<'_>) -> Term<'_> {
    let mirrored = x.abs().min(1.0 / x.abs());
    let small = (0..2).fold(mirrored, |tangent, _| tangent / ((tangent * tangent + 1.0).sqrt() + 1.0));
    let (square, terms) = (small * small, [1.0 / 5.0, -1.0 / 3.0, 1.0]);
    let angle =
        terms.into_iter().fold(square / 9.0 - 1.0 / 7.0, |sum, term: f64| sum * square + term) * small * 4.0;
    let angle = x.abs().gt(1.0).select(FRAC_PI_2 - angle, angle);
    x.lt(0.0).select(-angle, angle)
}

/// The root of 1 - x², with all its digits near ±1.
fn cosine_of(sine: Term<'_>) -> Term<'_> {
    ((1.0 - sine) * (sine + 1.0)).sqrt()
}

/// The slope of x times `gate`, a sigmoid. `lever` is x times the slope of the sigmoid's argument.
fn gated_slope<'a>(gate: Term<'a>, lever: Term<'a>) -> Term<'a> {
    gate + weighted(gate * (1.0 - gate), lever)
}

/// The slope of the sigmoid. It is even, and on the negative side no digit is lost to a value near 1.
fn sigmoid_slope(x: Term<'_>) -> Term<'_> {
    let small = (-x.abs()).sigmoid();
    small * (1.0 - small)
}

/// Each entry is a method: its result's type, its value, and its gradient from either its input or its output.
/// The output is rounded, so it serves only where it can neither saturate nor overflow.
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
    rsqrt -> float_of: |x| 1.0 / x.sqrt(), from input |g, x| {
        let y = 1.0 / x.sqrt();
        g * -0.5 * y * y * y
    };
    /// e to the power of the value.
    exp -> float_of: |x| x.exp(), from input |g, x| g * x.exp();
    /// e^x - 1, precise for a small x.
    exp_m1 -> float_of: |x| exp_m1(x), from input |g, x| g * x.exp();
    /// The error function.
    erf -> float_of: |x| x.erf(), from input |g, x| g * (-(x * x)).exp() * FRAC_2_SQRT_PI;
    /// The natural logarithm.
    ln -> float_of: |x| x.ln(), from input |g, x| g / x;
    /// ln(1 + x), precise for a small x.
    ln_1p -> float_of: |x| x.ln_1p(), from input |g, x| g / (x + 1.0);
    /// The largest whole number that is not larger, as a float. Its gradient is 0.
    floor -> float_of: |x| x.floor(), from output |g, _y| g.select(0.0, 0.0);
    /// The sine.
    sin -> float_of: |x| x.sin(), from input |g, x| g * x.cos();
    /// The cosine.
    cos -> float_of: |x| x.cos(), from input |g, x| -(g * x.sin());
    /// The inverse sine, from -π/2 to π/2.
    asin -> float_of: |x| atan(x / cosine_of(x)), from input |g, x| g / cosine_of(x);
    /// The inverse cosine, from 0 to π.
    acos -> float_of: |x| atan(((1.0 - x) / (x + 1.0)).sqrt()) * 2.0, from input |g, x| -(g / cosine_of(x));
    /// The inverse tangent, from -π/2 to π/2.
    atan -> float_of: |x| atan(x), from input |g, x| g / (x * x + 1.0);
    /// The hyperbolic tangent.
    tanh -> float_of: |x| x.tanh(), from input |g, x| g * (sigmoid_slope(x * 2.0) * 4.0);
    /// 1 / (1 + e^-x).
    sigmoid -> float_of: |x| x.sigmoid(), from input |g, x| g * sigmoid_slope(x);
    /// ln(1 + e^x), in a form that never overflows.
    softplus -> float_of: |x| softplus(x), from input |g, x| g * x.sigmoid();
    /// x times its sigmoid.
    silu -> float_of: |x| Activation::gated(x, x.sigmoid()), from input |g, x| g * gated_slope(x.sigmoid(), x);
    /// GELU: x times the standard normal distribution function of x.
    gelu -> float_of: |x| Activation::gated(x, normal_cdf(x)), from input |g, x| {
        g * (normal_cdf(x) + weighted((x * x * -0.5).exp(), x) * NORMAL_PEAK)
    };
    /// GELU in its tanh form, as GPT-2 uses it.
    gelu_tanh -> float_of: |x| Activation::GeluTanh.of(x), from input |g, x| {
        let steepness = x * x * (3.0 * Activation::GELU_CUBIC * Activation::GELU_SCALE) + Activation::GELU_SCALE;
        g * gated_slope(Activation::gelu_gate(x), x * steepness)
    };
    /// max(x, 0).
    // From the output, so that the input need not be kept and a matmul can apply it as its epilogue.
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
                map("recip", [back.gradient, input(back)], back.gradient.dtype(), |[g, x]| -(g / x / x))
            });
        Ok(result.divided_by(Some(self)))
    }

    /// x where that is above 0, and `slope` times x elsewhere.
    #[track_caller]
    pub fn leaky_relu(&self, slope: f64) -> Result<Tensor> {
        require!(
            self,
            "leaky_relu",
            (slope as f32).is_finite(),
            "the slope is {slope:?}; it must be a finite f32"
        );
        let result = map("leaky_relu", [self], float_of(self.dtype()), |[x]| {
            if slope == 0.0 { x.max(0.0) } else { x.gt(0.0).select(x, x * slope) }
        })?;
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
    ///
    /// It is an error if a bound is NaN, or `low` is above `high`.
    #[track_caller]
    pub fn clamp(&self, low: impl Into<Scalar>, high: impl Into<Scalar>) -> Result<Tensor> {
        let (low, high): (Scalar, Scalar) = (low.into(), high.into());
        require!(self, "clamp", low.to_f64() <= high.to_f64(), "there is no range from {low} to {high}");
        let dtype = Side::Scalar(high).promote(Side::Scalar(low).promote(self.dtype()));
        let low = low.lower_bound_of(dtype).map_err(self.blame("clamp"))?;
        let high = high.upper_bound_of(dtype).map_err(self.blame("clamp"))?;
        let bounds = [low, high].map(Side::Scalar);
        let result = map_sides("clamp", self, bounds, dtype, |x, [low, high]| x.max(low).min(high))?;
        let result = result.with_gradient(&[self], move |back, _| {
            let operands = [Side::Tensor(input(back)), Side::Scalar(low), Side::Scalar(high)];
            map_sides("clamp", back.gradient, operands, back.gradient.dtype(), |g, [x, low, high]| {
                (x.ge(low) * x.le(high)).select(g, 0.0)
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
