//! NumPy's `.npy` format: a mark, a version, the header's length, a Python dictionary, and the values.

use super::array::{Array, Family, Type};
use super::message::{bad, quoted, refuse};
use crate::Result;

/// The most that version 1 can state. Only arrays of records need more.
const LONGEST_HEADER: usize = 65_535;

pub fn parse<'a>(name: &'a str, bytes: &'a [u8]) -> Result<Array<'a>> {
    let (len, rest) = match *bytes.get(6..).unwrap_or_default() {
        [1, _, a, b, ref rest @ ..] => (usize::from(u16::from_le_bytes([a, b])), rest),
        [2 | 3, _, a, b, c, d, ref rest @ ..] => (u32::from_le_bytes([a, b, c, d]) as usize, rest),
        [version @ (0 | 4..), ..] => {
            refuse!(name, "this is .npy version {version}, but only 1 to 3 are known")
        }
        _ => refuse!(name, "the file ends inside its header"),
    };
    let Some((header, values)) = rest.split_at_checked(len) else {
        refuse!(name, "the file ends inside its header, which claims {len} bytes");
    };
    let header = String::from_utf8_lossy(&header[..len.min(LONGEST_HEADER)]).replace('"', "'");
    let header = String::from_iter(header.split_whitespace());
    let damaged = |key: &str| bad(name, format_args!("the header is damaged: it has no valid '{key}'"));
    let field =
        |key: &str| header.split_once(&format!("'{key}':")).map(|found| found.1).ok_or_else(|| damaged(key));
    let enclosed = |key: &str, open: char, close: char| -> Result<&str> {
        let inside = field(key)?.strip_prefix(open).and_then(|rest| rest.split_once(close));
        Ok(inside.ok_or_else(|| damaged(key))?.0)
    };

    if field("descr")?.starts_with('[') {
        refuse!(name, "this is an array of records; save its inputs and labels as plain arrays");
    }
    let stored = parse_type(enclosed("descr", '\'', '\'')?).map_err(|problem| bad(name, problem))?;
    // Python 2 wrote an L after large numbers.
    let sizes =
        enclosed("shape", '(', ')')?.split_terminator(',').map(|size| size.trim_end_matches('L').parse());
    let shape = sizes.collect::<Result<_, _>>().map_err(|_| damaged("shape"))?;
    let array = Array::new(name, stored, shape, values)?;
    match field("fortran_order")? {
        order if order.starts_with("False") => Ok(array),
        order if order.starts_with("True") => array.transposed(),
        _ => Err(damaged("fortran_order")),
    }
}

fn parse_type(text: &str) -> Result<Type, String> {
    let mut letters = text.trim_start_matches(['<', '>', '|', '=']).chars();
    let (family, size) =
        match (letters.next(), letters.as_str().parse::<u32>().map_or(0, |size| size as usize)) {
            (Some('b'), 1) => (Family::Bool, 1),
            (Some('u'), size @ (1 | 2 | 4 | 8)) => (Family::Unsigned, size),
            (Some('i'), size @ (1 | 2 | 4 | 8)) => (Family::Signed, size),
            (Some('f'), size @ (2 | 4 | 8)) => (Family::Float, size),
            // The file does not say whose long double it holds. NumPy, too, takes it for this machine's.
            (Some('f'), 16) if cfg!(target_arch = "x86_64") => (Family::Float, 16),
            (Some('S'), size @ 1..) => (Family::Bytes, size),
            (Some('U'), letters @ 1..) => (Family::Unicode, letters.saturating_mul(4)),
            (Some('O'), _) => {
                return Err(
                    "the array holds pickled Python objects; save it as .astype(float) or .astype(str)"
                        .into(),
                );
            }
            (Some('c'), _) => {
                return Err("the array holds complex numbers; save their parts as real ones".into());
            }
            (Some('M' | 'm'), _) => return Err("the array holds dates or times; save them as numbers".into()),
            _ => return Err(format!("the array's type {} is not a number or a word", quoted(text))),
        };
    Ok(Type { family, size, big_endian: text.starts_with('>') })
}
