//! Text as any system saves it, brought to one form: UTF-8 with no byte-order mark, and `\n` at the line ends.

use std::borrow::Cow;

use encoding_rs::{DecoderResult, Encoding, UTF_8, WINDOWS_1252};
use hotloop_hl::error;

use super::file::Input;
use super::message::bad;
use crate::Result;

/// The text of `input`. If it needs no change, it is borrowed from the end of the input's bytes.
///
/// Bytes that are not UTF-8 are read as Windows-1252, with a warning. That keeps different words different
/// even if the file's code page is another.
pub fn decode(input: &Input, limit: usize) -> Result<Cow<'_, str>> {
    let (encoding, mark) = Encoding::for_bom(&input.bytes).unwrap_or((UTF_8, 0));
    let (name, bytes) = (&input.name, &input.bytes[mark..]);
    let clean = (encoding == UTF_8).then(|| str::from_utf8(bytes));
    match clean {
        Some(Ok(text)) if !text.contains('\r') => return Ok(text.into()),
        _ if bytes.len() > limit => {
            let problem = "is not UTF-8 with \\n line ends, and too large to convert in memory";
            return Err(error!(OutOfMemory, "{name}: the text {problem}"));
        }
        _ => {}
    }
    let mut text = String::new();
    let room = |text: &mut String, more: usize| {
        text.try_reserve(more).map_err(|_| error!(OutOfMemory, "{name}: the text does not fit in memory"))
    };
    if let Some(clean) = clean {
        if let Err(cause) = clean {
            let (before, rest) = bytes.split_at(cause.valid_up_to());
            let place = end_of(&String::from_utf8_lossy(before));
            log::warn!(
                "{name}, {place}: the byte {:#04X} is not UTF-8; reading such bytes as Windows-1252",
                rest[0]
            );
        }
        room(&mut text, bytes.len())?;
        let every_byte = Vec::from_iter(0..=u8::MAX);
        let letters = Vec::from_iter(WINDOWS_1252.decode_without_bom_handling(&every_byte).0.chars());
        for chunk in bytes.utf8_chunks() {
            room(&mut text, chunk.valid().len() + char::MAX.len_utf8() * chunk.invalid().len())?;
            text.push_str(chunk.valid());
            text.extend(chunk.invalid().iter().map(|&byte| letters[usize::from(byte)]));
        }
    } else {
        let mut decoder = encoding.new_decoder_without_bom_handling();
        room(
            &mut text,
            decoder.max_utf8_buffer_length_without_replacement(bytes.len()).unwrap_or(usize::MAX),
        )?;
        if decoder.decode_to_string_without_replacement(bytes, &mut text, true).0 != DecoderResult::InputEmpty
        {
            return Err(bad(format_args!("{name}, {}", end_of(&text)), "the UTF-16 text is damaged or cut"));
        }
    }
    Ok(with_plain_line_ends(text).into())
}

/// In place, since the text may take most of the memory.
fn with_plain_line_ends(text: String) -> String {
    let (mut bytes, mut last) = (text.into_bytes(), 0);
    bytes.retain_mut(|byte| {
        let pair = [std::mem::replace(&mut last, *byte), *byte];
        if *byte == b'\r' {
            *byte = b'\n';
        }
        pair != *b"\r\n"
    });
    String::from_utf8(bytes).expect("only ASCII has changed")
}

/// The line and column that follow `text`.
fn end_of(text: &str) -> String {
    let column = text.chars().rev().take_while(|letter| !matches!(letter, '\n' | '\r')).count() + 1;
    format!("line {}, column {column}", text.matches(['\n', '\r']).count() - text.matches("\r\n").count() + 1)
}
