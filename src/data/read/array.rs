//! An array as IDX and NumPy files store it: any type and byte order, still in the file's bytes.

use std::borrow::Cow;
use std::fmt;

use super::message::{bad, refuse};
use crate::data::with_room;
use crate::{DType, Device, Result, Tensor, f16};

const MOST_AXES: usize = 8;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Family {
    Bool,
    Unsigned,
    Signed,
    Float,
    /// Words in UTF-8, filled up with zeros.
    Bytes,
    /// Words in UTF-32, filled up with zeros.
    Unicode,
}

#[derive(Clone, Copy)]
pub struct Type {
    pub family: Family,
    /// The bytes of a value: above 0, and for a number at most 16.
    pub size: usize,
    pub big_endian: bool,
}

pub struct Array<'a> {
    pub name: &'a str,
    pub stored: Type,
    pub shape: Vec<usize>,
    /// Exactly the shape's values, in row-major order.
    pub bytes: Cow<'a, [u8]>,
}

impl Type {
    pub fn is_integer(self) -> bool {
        matches!(self.family, Family::Bool | Family::Unsigned | Family::Signed)
    }

    pub fn is_word(self) -> bool {
        matches!(self.family, Family::Bytes | Family::Unicode)
    }

    #[inline]
    fn bits(self, value: &[u8]) -> u128 {
        let push = |bits: u128, &byte: &u8| bits << 8 | u128::from(byte);
        if self.big_endian { value.iter().fold(0, push) } else { value.iter().rfold(0, push) }
    }

    /// The value of an integer type.
    #[inline]
    pub fn integer(self, value: &[u8]) -> i128 {
        let (bits, spare) = (self.bits(value) as i128, 128 - 8 * self.size);
        match self.family {
            Family::Signed => bits << spare >> spare,
            Family::Bool => i128::from(bits != 0),
            _ => bits,
        }
    }

    /// The value of any type but words.
    #[inline]
    pub fn number(self, value: &[u8]) -> f64 {
        match (self.family, self.size) {
            (Family::Float, 2) => f16::from_bits(self.bits(value) as u16).to_f64(),
            (Family::Float, 4) => f32::from_bits(self.bits(value) as u32).into(),
            (Family::Float, 8) => f64::from_bits(self.bits(value) as u64),
            (Family::Float, _) => {
                // The x87's long double: a sign, 15 bits of exponent, and 64 of a fraction with its leading one.
                let bits = self.bits(value);
                let size =
                    bits as u64 as f64 / 2f64.powi(63) * 2f64.powi(((bits >> 64) as i32 & 0x7FFF) - 16383);
                if bits >> 79 & 1 == 1 { -size } else { size }
            }
            (Family::Unsigned, _) => self.bits(value) as u64 as f64,
            _ => self.integer(value) as i64 as f64,
        }
    }

    /// The value of a type of words.
    pub fn word(self, value: &[u8]) -> String {
        let word = if self.family == Family::Bytes {
            str::from_utf8(value)
                .map_or_else(|_| value.iter().copied().map(char::from).collect(), String::from)
        } else {
            let letter = |code| char::from_u32(self.bits(code) as u32).unwrap_or(char::REPLACEMENT_CHARACTER);
            value.chunks(4).map(letter).collect()
        };
        word.trim_end_matches('\0').into()
    }
}

impl<'a> Array<'a> {
    /// Checks a header's claim against the `bytes` that follow it. This allocates nothing.
    pub fn new(name: &'a str, stored: Type, shape: Vec<usize>, bytes: &'a [u8]) -> Result<Array<'a>> {
        let claimed = shape.iter().fold(stored.size, |bytes, &size| bytes.saturating_mul(size));
        let problem = if shape.len() > MOST_AXES {
            format!("the header claims {} axes, but at most {MOST_AXES} are read", shape.len())
        } else if claimed > bytes.len() {
            let found = bytes.len() / stored.size;
            format!("the header claims shape {shape:?}, but the file ends after {found} of its values")
        } else if claimed < bytes.len() {
            format!("the file goes on past the shape {shape:?} of its header")
        } else {
            return Ok(Array { name, stored, shape, bytes: bytes.into() });
        };
        Err(bad(name, problem))
    }

    /// Puts values that are stored in column-major order into row-major order.
    pub fn transposed(self) -> Result<Array<'a>> {
        if self.shape.len() < 2 || self.bytes.is_empty() {
            return Ok(self);
        }
        let (size, mut bytes) = (self.stored.size, with_room(self.bytes.len())?);
        for position in 0..self.values().len() {
            let take_axis =
                |(rest, offset): (usize, usize), len: &usize| (rest / len, offset * len + rest % len);
            let (_, offset) = self.shape.iter().rfold((position, 0), take_axis);
            bytes.extend_from_slice(&self.bytes[offset * size..][..size]);
        }
        Ok(Array { bytes: bytes.into(), ..self })
    }

    /// The bytes of each value.
    pub fn values(&self) -> std::slice::ChunksExact<'_, u8> {
        self.bytes.chunks_exact(self.stored.size)
    }

    /// The place of the value that comes `position` values after the first, for a message.
    pub fn place(&self, mut position: usize) -> String {
        let mut index = self.shape.clone();
        for size in index.iter_mut().rev() {
            (*size, position) = (position % *size, position / *size);
        }
        format!("{}, index {index:?}", self.name)
    }

    /// The narrowest of a tensor's types that holds the values, or f32 for wider floats.
    pub fn dtype(&self) -> Result<DType> {
        Ok(match (self.stored.family, self.stored.size) {
            (Family::Bytes | Family::Unicode, _) => refuse!(self.name, "expected numbers, found words"),
            (Family::Bool, _) => DType::Bool,
            (Family::Unsigned, 1) => DType::U8,
            (Family::Unsigned, 2) => DType::U16,
            (Family::Signed, 1) => DType::I8,
            (Family::Signed, 2 | 4) => DType::I32,
            (Family::Signed | Family::Unsigned, _) => DType::I64,
            (Family::Float, 2) => DType::F16,
            (Family::Float, _) => DType::F32,
        })
    }

    /// The values in little-endian bytes of their [`dtype`](Self::dtype): the stored ones, if they are that.
    pub fn converted(&self) -> Result<Cow<'_, [u8]>> {
        let (stored, dtype) = (self.stored, self.dtype()?);
        let may_not_fit =
            stored.family == Family::Bool || (stored.family, stored.size) == (Family::Unsigned, 8);
        if stored.size == dtype.size() && (stored.size == 1 || !stored.big_endian) && !may_not_fit {
            return Ok(Cow::Borrowed(&self.bytes));
        }
        let mut bytes = with_room(self.values().len() * dtype.size())?;
        for (position, value) in self.values().enumerate() {
            let bits = match dtype {
                DType::F32 => (stored.number(value) as f32).to_bits().into(),
                _ => i64::try_from(stored.integer(value))
                    .map_err(|_| bad(self.place(position), "the value is too large for an i64"))?,
            };
            bytes.extend_from_slice(&bits.to_le_bytes()[..dtype.size()]);
        }
        Ok(bytes.into())
    }

    /// The array as a tensor on the CPU.
    pub fn tensor(&self) -> Result<Tensor> {
        Tensor::from_bytes(&self.converted()?, self.dtype()?, &self.shape, Device::CPU)
            .map_err(|cause| crate::Error::new(cause.kind(), format!("{}: {}", self.name, cause.message())))
    }
}

impl fmt::Display for Array<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bits = self.stored.size.saturating_mul(8);
        match self.stored.family {
            Family::Bool => f.write_str("bool"),
            Family::Unsigned => write!(f, "u{bits}"),
            Family::Signed => write!(f, "i{bits}"),
            Family::Float => write!(f, "f{bits}"),
            Family::Bytes | Family::Unicode => f.write_str("words"),
        }?;
        write!(f, "{:?}", self.shape)
    }
}
