//! The second operand of an elementwise operation: a tensor or a plain number.

use std::fmt;

use hotloop_hl::{Result, ensure, error};
use hotloop_kernels::ops::elementwise::{Builder, Term};
use hotloop_kernels::{DType, bf16, f16};

use crate::Tensor;
use crate::formula::{Formula, common_shape};
use crate::sealed::Sealed;

/// A Rust number or `bool`, used as an element.
///
/// It never widens a tensor's type, but a float makes the result of an integer tensor f32. Where it is compared with
/// 16-bit floats it is first rounded to their type, so that it equals a tensor that was filled with it. In arithmetic
/// it is an f32.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Scalar(Number);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Number {
    Float(f64),
    Int(i64),
    /// A count above `i64::MAX`.
    Large(u64),
}

impl Scalar {
    pub(crate) fn term(self, builder: &Builder) -> Term<'_> {
        match self.0 {
            Number::Float(value) => builder.number(value),
            Number::Int(value) => builder.number(value),
            Number::Large(_) => builder.number(i64::MAX),
        }
    }

    pub(super) fn to_f64(self) -> f64 {
        match self.0 {
            Number::Float(value) => value,
            Number::Int(value) => value as f64,
            Number::Large(value) => value as f64,
        }
    }

    /// The number to compare elements of `dtype` with. Floats round it; integers meet a whole one exactly, not in f32.
    pub(super) fn rounded_to(self, dtype: DType) -> Scalar {
        let value = self.to_f64() as f32;
        match (dtype, self.0) {
            (DType::Bf16, _) => bf16::from_f32(value).to_f32().into(),
            (DType::F16, _) => f16::from_f32(value).to_f32().into(),
            (DType::F32, _) => value.into(),
            (_, Number::Float(whole)) if dtype.is_integer() && whole == whole as i64 as f64 => {
                (whole as i64).into()
            }
            _ => self,
        }
    }

    /// The number as an element of `dtype`. For integers it is rounded toward zero, and must then fit.
    pub(super) fn element_of(self, dtype: DType) -> Result<Scalar> {
        let Some([least, most]) = limits(dtype) else { return Ok(self.rounded_to(dtype)) };
        let whole = match self.0 {
            Number::Float(value) if value.is_nan() => i128::MAX,
            Number::Float(value) => value as i128,
            Number::Int(value) => value.into(),
            Number::Large(value) => value.into(),
        };
        ensure!((least.into()..=most.into()).contains(&whole), "{self} does not fit {dtype}");
        Ok((whole as i64).into())
    }

    /// As [`element_of`](Self::element_of), for a bound from below, which may also lie under all of `dtype`.
    pub(super) fn lower_bound_of(self, dtype: DType) -> Result<Scalar> {
        match (self.0, limits(dtype)) {
            (Number::Int(value), Some([least, _])) => Scalar::from(value.max(least)).element_of(dtype),
            _ => self.element_of(dtype),
        }
    }

    /// As [`element_of`](Self::element_of), for a bound from above, which may also lie over all of `dtype`.
    pub(super) fn upper_bound_of(self, dtype: DType) -> Result<Scalar> {
        match (self.0, limits(dtype)) {
            (Number::Int(value), Some([_, most])) => Scalar::from(value.min(most)).element_of(dtype),
            (Number::Large(_), Some([_, most])) => Ok(most.into()),
            _ => self.element_of(dtype),
        }
    }

    /// The type of a result with an operand of `dtype`.
    fn promote(self, dtype: DType) -> DType {
        match self.0 {
            Number::Float(_) if !dtype.is_float() => DType::F32,
            Number::Int(_) | Number::Large(_) if dtype == DType::Bool => DType::I64,
            _ => dtype,
        }
    }
}

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Number::Float(value) => write!(f, "{value:?}"),
            Number::Int(value) => write!(f, "{value}"),
            Number::Large(value) => write!(f, "{value}"),
        }
    }
}

/// The least and the most that an integer type holds.
fn limits(dtype: DType) -> Option<[i64; 2]> {
    match dtype {
        DType::U8 => Some([0, u8::MAX.into()]),
        DType::I8 => Some([i8::MIN.into(), i8::MAX.into()]),
        DType::U16 => Some([0, u16::MAX.into()]),
        DType::I32 => Some([i32::MIN.into(), i32::MAX.into()]),
        DType::I64 => Some([i64::MIN, i64::MAX]),
        _ => None,
    }
}

/// A tensor, a reference to one, a Rust number or a [`Scalar`].
pub trait Operand: Sealed {
    #[doc(hidden)]
    fn side(&self) -> Side<'_>;
}

/// An operand, as one of its two kinds.
#[doc(hidden)]
#[derive(Clone, Copy)]
pub enum Side<'a> {
    Tensor(&'a Tensor),
    Scalar(Scalar),
}

impl Operand for Tensor {
    fn side(&self) -> Side<'_> {
        Side::Tensor(self)
    }
}

impl Operand for &Tensor {
    fn side(&self) -> Side<'_> {
        Side::Tensor(self)
    }
}

impl Operand for Scalar {
    fn side(&self) -> Side<'_> {
        Side::Scalar(*self)
    }
}

macro_rules! scalars {
    ($($type:ty => $convert:expr),+) => {$(
        impl From<$type> for Scalar {
            fn from(value: $type) -> Scalar {
                Scalar($convert(value))
            }
        }

        impl Operand for $type {
            fn side(&self) -> Side<'_> {
                Side::Scalar((*self).into())
            }
        }
    )+};
}

fn float(value: impl Into<f64>) -> Number {
    Number::Float(value.into())
}

fn int(value: impl Into<i64>) -> Number {
    Number::Int(value.into())
}

fn count(value: u64) -> Number {
    value.try_into().map_or(Number::Large(value), Number::Int)
}

scalars!(f32 => float, f64 => float, bool => int, i32 => int, i64 => int);
scalars!(u64 => count, usize => |value| count(value as u64));

impl<'a> Side<'a> {
    pub(crate) fn tensor(self) -> Option<&'a Tensor> {
        if let Side::Tensor(tensor) = self { Some(tensor) } else { None }
    }

    pub(crate) fn scalar(self) -> Option<Scalar> {
        if let Side::Scalar(scalar) = self { Some(scalar) } else { None }
    }

    /// This operand, passed through `convert` if it is a number.
    pub(super) fn converted(self, convert: impl FnOnce(Scalar) -> Result<Scalar>) -> Result<Side<'a>> {
        self.scalar().map_or(Ok(self), |scalar| convert(scalar).map(Side::Scalar))
    }

    /// The type of a result with this operand and one of `dtype`.
    #[inline]
    pub(crate) fn promote(self, dtype: DType) -> DType {
        match self {
            Side::Tensor(tensor) => dtype.promote(tensor.dtype()),
            Side::Scalar(scalar) => scalar.promote(dtype),
        }
    }
}

/// Runs `expression` over `first` and `others`, broadcast together. The result has no gradient.
#[track_caller]
#[inline]
pub(crate) fn map_sides<const N: usize>(
    name: &'static str,
    first: &Tensor,
    others: [Side<'_>; N],
    dtype: DType,
    expression: impl for<'a> FnOnce(Term<'a>, [Term<'a>; N]) -> Term<'a>,
) -> Result<Tensor> {
    let mut tensors = smallvec::SmallVec::<[&Tensor; 3]>::from_slice(&[first]);
    others.iter().filter_map(|side| side.tensor()).for_each(|tensor| tensors.push(tensor));
    let shape = common_shape(tensors.iter().map(|tensor| &tensor.view)).map_err(first.blame(name))?;
    let builder = Builder::new();
    let mut formula = Formula::new(name, &builder, &shape, first.device());
    let own = formula.input(first)?;
    let mut terms = [own; N];
    for (term, side) in terms.iter_mut().zip(others) {
        *term = match side {
            Side::Tensor(tensor) => formula.input(tensor)?,
            Side::Scalar(scalar) if dtype.is_float() => builder.number(scalar.to_f64()),
            Side::Scalar(large @ Scalar(Number::Large(_))) if dtype.is_integer() => {
                return Err(first.blame(name)(error!(Invalid, "{large} does not fit {dtype}")));
            }
            Side::Scalar(scalar) => scalar.term(&builder),
        };
    }
    formula.run(expression(own, terms), dtype)
}
