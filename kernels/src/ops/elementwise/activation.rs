//! The activations that a matmul's epilogue is searched for, so they are written once.

use super::{Builder, Elementwise, Term};

/// An activation that libraries know.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Activation {
    /// max(x, 0).
    Relu,
    /// GELU in its tanh form.
    GeluTanh,
}

impl Activation {
    /// The function as an expression.
    pub fn of(self, x: Term<'_>) -> Term<'_> {
        match self {
            Activation::Relu => x.max(0.0),
            Activation::GeluTanh => Self::gated(x, Self::gelu_gate(x)),
        }
    }

    /// `x` times a `gate` that falls to 0 with it. That is 0 at -inf, where the plain product is NaN.
    pub fn gated<'a>(x: Term<'a>, gate: Term<'a>) -> Term<'a> {
        x.max(f64::from(f32::MIN)) * gate
    }

    /// (1 + tanh(sqrt(2 / pi) (x + 0.044715 x^3))) / 2, written as the equal and cheaper sigmoid.
    pub fn gelu_gate(x: Term<'_>) -> Term<'_> {
        (x * (x * x * (Self::GELU_SCALE * Self::GELU_CUBIC) + Self::GELU_SCALE)).sigmoid()
    }

    /// Whether `op` is this function of its one input, and nothing else.
    pub fn is(self, op: &Elementwise) -> bool {
        let (builder, dtype) = (Builder::new(), op.results[0].1);
        op.is_plainly(&builder, self.of(builder.input(0, dtype)), dtype)
    }

    /// 2 sqrt(2 / pi).
    pub const GELU_SCALE: f64 = std::f64::consts::SQRT_2 * std::f64::consts::FRAC_2_SQRT_PI;
    /// The weight of x^3 in GELU's tanh form.
    pub const GELU_CUBIC: f64 = 0.044715;
}
