//! The types that a file may give a tensor, and how each is read.

use std::borrow::Cow;
use std::path::Path;

use hotloop_hl::error;
use safetensors::Dtype;

use crate::{DType, Result, bf16, f16};

/// The types that are read and written as they are.
pub(super) const TYPES: [(DType, Dtype); 9] = [
    (DType::Bool, Dtype::BOOL),
    (DType::U8, Dtype::U8),
    (DType::I8, Dtype::I8),
    (DType::U16, Dtype::U16),
    (DType::I32, Dtype::I32),
    (DType::I64, Dtype::I64),
    (DType::F16, Dtype::F16),
    (DType::Bf16, Dtype::BF16),
    (DType::F32, Dtype::F32),
];

/// The error is a finite value that would become infinite.
fn f64_to_f32(bytes: &[u8]) -> Result<Vec<u8>, f64> {
    let values = bytes.as_chunks().0.iter().map(|&value| f64::from_le_bytes(value));
    match values.clone().find(|&value| value.is_finite() && !(value as f32).is_finite()) {
        Some(value) => Err(value),
        None => Ok(values.flat_map(|value| (value as f32).to_le_bytes()).collect()),
    }
}

/// bf16 holds every fp8 value exactly.
fn fp8_to_bf16(codes: &[u8], value: fn(u8) -> f32) -> Vec<u8> {
    let table: [_; 256] = std::array::from_fn(|code| bf16::from_f32(value(code as u8)).to_le_bytes());
    codes.iter().flat_map(|&code| table[usize::from(code)]).collect()
}

/// E4M3 lines up with an f16 whose bias is larger by 8. It has no infinity, and one NaN of each sign.
fn e4m3(code: u8) -> f32 {
    let (sign, rest) = (u16::from(code & 0x80), u16::from(code & 0x7F));
    if rest == 0x7F { f32::NAN } else { f16::from_bits(sign << 8 | rest << 7).to_f32() * 256.0 }
}

/// E5M2 is the upper byte of an f16.
fn e5m2(code: u8) -> f32 {
    f16::from_bits(u16::from(code) << 8).to_f32()
}

/// The type of one tensor in a file, and the `dtype` that it is read as.
pub(super) struct StoredType<'a> {
    path: &'a Path,
    name: &'a str,
    stored: Dtype,
    pub dtype: DType,
}

impl<'a> StoredType<'a> {
    pub fn new(path: &'a Path, name: &'a str, stored: Dtype) -> Result<Self> {
        let dtype = match (TYPES.iter().find(|(_, own)| *own == stored), stored) {
            (Some((dtype, _)), _) => *dtype,
            (None, Dtype::F64) => DType::F32,
            (None, Dtype::F8_E4M3 | Dtype::F8_E5M2) => DType::Bf16,
            (None, _) => {
                return Err(error!(
                    Data,
                    "{}: {name} has the type {stored}, which Hotloop does not read",
                    path.display()
                ));
            }
        };
        Ok(StoredType { path, name, stored, dtype })
    }

    /// Whole elements of the file, as `dtype`.
    pub fn convert<'b>(&self, bytes: &'b [u8]) -> Result<Cow<'b, [u8]>> {
        let too_large = |value| {
            error!(
                Data,
                "{}: {} holds {value:e}, which is too large for an f32",
                self.path.display(),
                self.name
            )
        };
        Ok(match self.stored {
            Dtype::F64 => f64_to_f32(bytes).map_err(too_large)?.into(),
            Dtype::F8_E4M3 => fp8_to_bf16(bytes, e4m3).into(),
            Dtype::F8_E5M2 => fp8_to_bf16(bytes, e5m2).into(),
            _ => bytes.into(),
        })
    }
}
