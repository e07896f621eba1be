//! Arithmetic, comparisons and selection. Operands broadcast as in NumPy, and types follow `DType::promote`.

use hotloop_hl::Result;
use hotloop_kernels::DType;
use hotloop_kernels::ops::elementwise::{Builder, Elementwise, Term};

use super::operand::{Operand, Side, map_sides};
use crate::autograd::{Role, no_gradient};
use crate::dispatch::apply_n;
use crate::formula::{map, order_to_follow};
use crate::tensor::require;
use crate::{Backward, Tensor};

/// The type of a result that is a float whatever its operands are.
pub(super) fn float_of(dtype: DType) -> DType {
    if dtype.is_float() { dtype } else { DType::F32 }
}

/// `weight` times `value`, where a weight of 0 counts for nothing even against an infinity.
pub(super) fn weighted<'a>(weight: Term<'a>, value: Term<'a>) -> Term<'a> {
    weight.select(weight * value, 0.0)
}

/// The gradient of one input, from the output's gradient and the two operands.
type Slope = for<'a> fn(Term<'a>, Term<'a>, Term<'a>) -> Term<'a>;

impl Tensor {
    /// One kernel that computes `expression` over `inputs`, broadcast together, and stores it as `dtype`.
    ///
    /// It has no gradient until [`with_gradient`](Tensor::with_gradient) gives it one.
    ///
    /// ```
    /// # use hotloop_math::{DType, Tensor};
    /// let x = Tensor::from_slice(&[3.0f32, 5.0], [2])?;
    /// let y = Tensor::from_slice(&[4.0f32, 12.0], [2])?;
    /// let length = Tensor::map([&x, &y], DType::F32, |[x, y]| (x * x + y * y).sqrt())?;
    /// assert_eq!(length.to_vec::<f32>()?, [5.0, 13.0]);
    /// # Ok::<(), hotloop_hl::Error>(())
    /// ```
    #[track_caller]
    pub fn map<const N: usize>(
        inputs: [&Tensor; N],
        dtype: DType,
        expression: impl for<'a> FnOnce([Term<'a>; N]) -> Term<'a>,
    ) -> Result<Tensor> {
        Ok(map("map", inputs, dtype, expression)?.with_gradient(&inputs, |_, _| Err(no_gradient("map"))))
    }

    /// The elements converted to `dtype`. A float becomes an integer by rounding toward zero.
    #[track_caller]
    pub fn cast(&self, dtype: DType) -> Result<Tensor> {
        if dtype == self.dtype() {
            return Ok(self.clone());
        }
        let result = map("cast", [self], dtype, |[x]| x)?;
        Ok(result
            .with_gradient(&[self], |back, _| Ok(back.gradient.clone()))
            .in_role(Role::Linear)
            .noted_as(self))
    }

    /// The elements as a sum of two in the float type `dtype`, which together have about twice its bits. The first is what
    /// [`cast`](Tensor::cast) gives, and has all the gradient. The second is 0 where the first is not finite.
    #[track_caller]
    pub fn high_and_low(&self, dtype: DType) -> Result<[Tensor; 2]> {
        const NAME: &str = "high_and_low";
        let own = self.dtype();
        require!(self, NAME, own.is_float() && dtype.is_float(), "needs floats, not {own} and {dtype}");
        let builder = Builder::new();
        let x = builder.input(0, own);
        let high = x.cast(dtype);
        let low = high.abs().lt(f64::INFINITY).select(x - high, 0.0);
        let op = Elementwise::new(NAME, self.shape(), &builder, &[(high, dtype), (low, dtype)]);
        let [high, low] = apply_n(op.in_order(order_to_follow(&self.view).unwrap_or_default()), &[self])?;
        Ok([high.with_gradient(&[self], |back, _| Ok(back.gradient.clone())).in_role(Role::Linear), low])
    }

    /// `rule` is given the second operand too, whether that is a tensor or a number.
    #[track_caller]
    #[inline]
    fn binary(
        &self,
        name: &'static str,
        other: Side<'_>,
        dtype: DType,
        expression: impl for<'a> FnOnce(Term<'a>, Term<'a>) -> Term<'a>,
        rule: impl Fn(&Backward, usize, Side<'_>) -> Result<Tensor> + Send + Sync + 'static,
    ) -> Result<Tensor> {
        let result = map_sides(name, self, [other], dtype, |a, [b]| expression(a, b))?;
        let (inputs, scalar) = ([self, other.tensor().unwrap_or(self)], other.scalar());
        Ok(result.with_gradient(&inputs[..2 - usize::from(scalar.is_some())], move |back, index| {
            rule(back, index, scalar.map_or_else(|| Side::Tensor(&back.inputs[1]), Side::Scalar))
        }))
    }

    /// The sum.
    #[track_caller]
    pub fn add(&self, other: impl Operand) -> Result<Tensor> {
        let other = other.side();
        self.binary(
            "add",
            other,
            other.promote(self.dtype()),
            |a, b| a + b,
            |back, _, _| Ok(back.gradient.clone()),
        )
        .map(|sum| sum.in_role(Role::Linear))
    }

    /// The difference.
    #[track_caller]
    pub fn sub(&self, other: impl Operand) -> Result<Tensor> {
        let other = other.side();
        let rule = |back: &Backward, index, _: Side| {
            if index == 0 { Ok(back.gradient.clone()) } else { back.gradient.neg() }
        };
        Ok(self.binary("sub", other, other.promote(self.dtype()), |a, b| a - b, rule)?.in_role(Role::Linear))
    }

    /// `scale` times this tensor plus `other_scale` times `other`, in one pass and with one rounding.
    #[track_caller]
    pub fn scaled_add(&self, scale: f64, other: &Tensor, other_scale: f64) -> Result<Tensor> {
        let dtype = float_of(self.dtype().promote(other.dtype()));
        let sum = map("scaled_add", [self, other], dtype, |[a, b]| a * scale + b * other_scale)?;
        Ok(sum
            .with_gradient(&[self, other], move |back, index| back.gradient.mul([scale, other_scale][index]))
            .in_role(Role::Linear))
    }

    /// The product, element by element.
    #[track_caller]
    pub fn mul(&self, other: impl Operand) -> Result<Tensor> {
        let other = other.side();
        self.binary(
            "mul",
            other,
            other.promote(self.dtype()),
            |a, b| a * b,
            |back, index, second| {
                let factor = if index == 0 { second } else { Side::Tensor(&back.inputs[0]) };
                map_sides("mul", back.gradient, [factor], back.gradient.dtype(), |g, [factor]| g * factor)
            },
        )
        .map(|product| product.in_role(Role::Product).noted_as(self).noted_as(other.tensor().unwrap_or(self)))
    }

    /// The quotient, as a float.
    #[track_caller]
    pub fn div(&self, other: impl Operand) -> Result<Tensor> {
        let other = other.side();
        self.binary(
            "div",
            other,
            float_of(other.promote(self.dtype())),
            |a, b| a / b,
            |back, index, second| match index {
                0 => map_sides("div", back.gradient, [second], back.gradient.dtype(), |g, [b]| g / b),
                _ => slope("div", back, second, |g, a, b| -weighted(a / b, g / b)),
            },
        )
        .map(|quotient| {
            quotient
                .in_role(other.scalar().map_or(Role::Quotient, |number| Role::Divided(number.to_f64())))
                .divided_by(other.tensor())
        })
    }

    /// Each element to the power of `exponent`, as a float.
    #[track_caller]
    pub fn pow(&self, exponent: impl Operand) -> Result<Tensor> {
        let other = exponent.side();
        self.binary(
            "pow",
            other,
            float_of(other.promote(self.dtype())),
            |a, b| a.pow(b),
            |back, index, second| match index {
                0 => slope("pow", back, second, |g, a, b| {
                    // From 2^24 on every f32 is even, so b - 1 has been rounded and a negative base has lost its sign.
                    let lost_sign = a.lt(0.0) * (b - 1.0).abs().ge(f64::from(1 << f32::MANTISSA_DIGITS));
                    b.select(weighted(g * a.pow(b - 1.0), lost_sign.select(-b, b)), 0.0)
                }),
                _ => slope("pow", back, second, |g, a, b| {
                    a.eq(0.0).select(0.0, weighted(a.pow(b), g * a.ln()))
                }),
            },
        )
    }

    /// The larger of the two, or NaN if either is. At a tie they share the gradient.
    #[track_caller]
    pub fn maximum(&self, other: impl Operand) -> Result<Tensor> {
        let dtype = other.side().promote(self.dtype());
        let other = other.side().converted(|low| low.lower_bound_of(dtype)).map_err(self.blame("maximum"))?;
        self.binary(
            "maximum",
            other,
            dtype,
            |a, b| a.max(b),
            |back, index, second| {
                slope("maximum", back, second, if index == 0 { to_larger } else { to_smaller })
            },
        )
        .map(|larger| larger.floor_of(self))
    }

    /// The smaller of the two, or NaN if either is. At a tie they share the gradient.
    #[track_caller]
    pub fn minimum(&self, other: impl Operand) -> Result<Tensor> {
        let dtype = other.side().promote(self.dtype());
        let other =
            other.side().converted(|high| high.upper_bound_of(dtype)).map_err(self.blame("minimum"))?;
        self.binary(
            "minimum",
            other,
            dtype,
            |a, b| a.min(b),
            |back, index, second| {
                slope("minimum", back, second, if index == 0 { to_smaller } else { to_larger })
            },
        )
    }

    /// With this tensor as the condition: `then` where it is not zero, and `otherwise` elsewhere.
    #[track_caller]
    pub fn select(&self, then: impl Operand, otherwise: impl Operand) -> Result<Tensor> {
        let sides = [then.side(), otherwise.side()];
        let tensors: Vec<&Tensor> = sides.iter().filter_map(|side| side.tensor()).collect();
        let dtype =
            sides[1].promote(sides[0].promote(tensors.first().map_or(DType::Bool, |tensor| tensor.dtype())));
        let [then, otherwise] =
            sides.map(|side| side.converted(|value| value.element_of(dtype)).map_err(self.blame("select")));
        let result = map_sides("select", self, [then?, otherwise?], dtype, |test, [a, b]| test.select(a, b))?;
        let (condition, first_is_then) = (self.detach(), sides[0].tensor().is_some());
        let result = result.with_gradient(&tensors, move |back, index| {
            map("select", [back.gradient, &condition], back.gradient.dtype(), |[g, test]| {
                if index == 0 && first_is_then { test.select(g, 0.0) } else { test.select(0.0, g) }
            })
        });
        Ok(result.in_role(Role::Linear).reading_data())
    }
}

fn slope(name: &'static str, back: &Backward, second: Side<'_>, slope: Slope) -> Result<Tensor> {
    let operands = [Side::Tensor(&back.inputs[0]), second];
    map_sides(name, back.gradient, operands, back.gradient.dtype(), |g, [a, b]| slope(g, a, b))
}

fn to_larger<'a>(g: Term<'a>, a: Term<'a>, b: Term<'a>) -> Term<'a> {
    a.eq(b).select(g * 0.5, a.lt(b).select(0.0, g))
}

fn to_smaller<'a>(g: Term<'a>, a: Term<'a>, b: Term<'a>) -> Term<'a> {
    to_larger(g, b, a)
}

macro_rules! comparisons {
    ($($name:ident $meaning:literal,)+) => {
        impl Tensor {$(
            #[doc = concat!("Whether each element is ", $meaning, " the other operand's.")]
            #[track_caller]
            pub fn $name(&self, other: impl Operand) -> Result<Tensor> {
                let other = other.side().converted(|value| Ok(value.rounded_to(self.dtype())))?;
                map_sides(stringify!($name), self, [other], DType::Bool, |a, [b]| a.$name(b))
            }
        )+}
    };
}

comparisons! {
    eq "equal to",
    ne "different from",
    lt "less than",
    le "at most",
    gt "greater than",
    ge "at least",
}
