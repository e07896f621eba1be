//! Files of tokens: llm.c's, nanoGPT's raw u16, `.npy` arrays of integers, and text.

use std::borrow::Cow;

use super::file::{Bytes, Input};
use super::kind::{Kind, LLM_C_MARKS};
use super::message::refuse;
use super::text;
use crate::{DType, Result};

/// llm.c's files begin with 256 i32: a mark, a version, and the number of tokens.
const HEADER: usize = 1024;
/// The bytes from which it can be told that a `.bin` file holds something else than u16 tokens.
const TELLING: usize = 64;

/// The bytes, the offset from which they are little-endian tokens, and the tokens' type.
pub fn parse(input: Input, limit: usize) -> Result<(Bytes, usize, DType)> {
    let (name, bytes) = (&input.name, &*input.bytes);
    let (tokens, dtype) = match input.kind {
        Kind::LlmC => llm_c(name, bytes)?,
        Kind::Npy => npy(&input)?,
        Kind::Empty | Kind::Npz | Kind::Foreign(..) | Kind::Inferred(_, Some(_)) => {
            return Err(input.is_not("text or tokens"));
        }
        _ if input.extension() == "bin" => raw(&input)?,
        Kind::Text | Kind::Markup(_) => match text::decode(&input, limit)? {
            Cow::Borrowed(text) => (text.as_bytes().into(), DType::U8),
            Cow::Owned(text) => (text.into_bytes().into(), DType::U8),
        },
        Kind::Binary => {
            refuse!(name, "this is binary data, not text; if it is raw u16 tokens, end its name in .bin")
        }
        Kind::Idx | Kind::Likely(..) | Kind::Inferred(_, None) => return Err(input.is_not("text or tokens")),
    };
    input.misnamed().inspect(|remark| log::warn!("{name}: {remark}"));
    Ok(match tokens {
        Cow::Owned(tokens) => (Bytes::Owned(tokens), 0, dtype),
        Cow::Borrowed(tokens) => {
            let start = bytes.len() - tokens.len();
            (input.bytes, start, dtype)
        }
    })
}

/// Tokens that are borrowed reach to the end of the file.
type Found<'a> = Result<(Cow<'a, [u8]>, DType)>;

fn llm_c<'a>(name: &str, bytes: &'a [u8]) -> Found<'a> {
    let Some((header, tokens)) = bytes.split_at_checked(HEADER) else {
        refuse!(name, "the file ends inside its llm.c header");
    };
    let fields = header.as_chunks().0;
    let (version, dtype) = if fields[0] == LLM_C_MARKS[0] { (1, DType::U16) } else { (7, DType::I32) };
    if u32::from_le_bytes(fields[1]) != version {
        refuse!(name, "the llm.c header's version is not {version}");
    }
    let (claimed, found) = (u32::from_le_bytes(fields[2]), tokens.len());
    if u64::from(claimed) * dtype.size() as u64 != found as u64 {
        refuse!(name, "the header claims {claimed} tokens, but {found} bytes follow it");
    }
    Ok((tokens.into(), dtype))
}

fn npy(input: &Input) -> Found<'_> {
    let array = input.array()?;
    if array.shape.len() != 1 || !array.stored.is_integer() || array.dtype()? == DType::Bool {
        refuse!(&input.name, "expected one row of integer tokens, found {array}");
    }
    let stored = &input.bytes[input.bytes.len() - array.bytes.len()..];
    // A u32 or u64 with its top bit set is outside every vocabulary either way, so these can stay mapped.
    Ok(match (array.stored.size, array.stored.big_endian) {
        (4, false) => (stored.into(), DType::I32),
        (8, false) => (stored.into(), DType::I64),
        _ => match array.converted()? {
            Cow::Borrowed(_) => (stored.into(), array.dtype()?),
            Cow::Owned(converted) => (converted.into(), array.dtype()?),
        },
    })
}

fn raw(input: &Input) -> Found<'_> {
    let (name, bytes) = (&input.name, &*input.bytes);
    let head = &bytes[..bytes.len().min(4096)];
    let words = head.as_chunks::<4>().0;
    let is_text = match input.kind {
        // Tokens can pass for text in an old code page, but not for UTF-8, whose last letter may be cut here.
        Kind::Text | Kind::Markup(_) => {
            str::from_utf8(head).err().is_none_or(|cause| cause.error_len().is_none())
        }
        _ => false,
    };
    if head.len() >= TELLING && is_text {
        refuse!(name, "this is {}, not u16 tokens; to train on it, end its name in .txt", input.kind)
    } else if input.kind == Kind::Idx && input.array().is_ok() && head.len() >= TELLING {
        Err(input.is_not("u16 tokens"))
    } else if head.len() >= TELLING
        && words.iter().all(|word| word[2] < 4 && word[3] == 0)
        && words.iter().any(|word| word[0] > 3)
    {
        refuse!(name, "these look like 32-bit or 64-bit tokens, not u16; save them with numpy.save")
    } else if !bytes.len().is_multiple_of(2) {
        refuse!(name, "{} bytes are not a whole number of u16 tokens", bytes.len())
    } else {
        Ok((bytes.into(), DType::U16))
    }
}
