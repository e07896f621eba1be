//! The IDX format of MNIST: two zero bytes, a type, a rank, that many big-endian sizes, and big-endian values.

use super::array::{Array, Family, Type};
use super::message::{bad, refuse};
use crate::Result;

pub fn parse<'a>(name: &'a str, bytes: &'a [u8]) -> Result<Array<'a>> {
    let cut = || bad(name, "the file ends inside its header");
    let (&[_, _, code, rank], rest) = bytes.split_first_chunk().ok_or_else(cut)?;
    let (sizes, values) = rest.split_at_checked(4 * usize::from(rank)).ok_or_else(cut)?;
    let (family, size) = match code {
        0x08 => (Family::Unsigned, 1),
        0x09 => (Family::Signed, 1),
        0x0B => (Family::Signed, 2),
        0x0C => (Family::Signed, 4),
        0x0D => (Family::Float, 4),
        0x0E => (Family::Float, 8),
        _ => refuse!(name, "IDX has no type {code:#04X}"),
    };
    let shape = sizes.as_chunks().0.iter().map(|&size| u32::from_be_bytes(size) as usize).collect();
    Array::new(name, Type { family, size, big_endian: true }, shape, values)
}
