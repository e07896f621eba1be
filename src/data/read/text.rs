//! Text as any system saves it, brought to one form: UTF-8 with no byte-order mark, and `\n` at the line ends.

use std::borrow::Cow;

use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};
use encoding_rs::{CoderResult, Encoding};
use hotloop_hl::error;

use super::file::Input;
use super::message::refuse;
use crate::Result;

/// The detector is slow, so it sees only this many bytes, from just before the first that is not ASCII.
const SAMPLE: usize = 4096;
/// A Western domain as the detector's prior. Without one, a lone "£" or "naïve" passes for another code page.
const WESTERN: &[u8] = b"fr";

/// The encoding of text that has no byte-order mark.
pub fn guess(bytes: &[u8]) -> &'static Encoding {
    let mut detector = EncodingDetector::new(Iso2022JpDetection::Deny);
    let sample = &bytes[Encoding::ascii_valid_up_to(bytes).saturating_sub(16)..];
    detector.feed(&sample[..sample.len().min(SAMPLE)], false);
    detector.guess(Some(WESTERN), Utf8Detection::Allow)
}

/// The text of `input`. If it needs no change, it is borrowed from the end of the input's bytes.
pub fn decode(input: &Input, limit: usize) -> Result<Cow<'_, str>> {
    let (name, bytes) = (&input.name, &*input.bytes);
    if let Some(text) = str::from_utf8(bytes).ok().filter(|text| !text.contains('\r')) {
        return Ok(text.strip_prefix('\u{FEFF}').unwrap_or(text).into());
    } else if bytes.len() > limit {
        let problem = "is not UTF-8 with \\n line ends, and too large to convert in memory";
        return Err(error!(OutOfMemory, "{name}: the text {problem}"));
    }
    // A byte-order mark overrides the guess.
    let mut decoder = guess(bytes).new_decoder();
    let (mut text, mut rest, mut is_damaged) = (String::new(), bytes, false);
    // `Encoding::decode` would abort if there is no memory. The margin is room for the next character.
    loop {
        let no_room = |_| error!(OutOfMemory, "{name}: the text does not fit in memory");
        text.try_reserve_exact(rest.len() + 16).map_err(no_room)?;
        let (result, read, replaced) = decoder.decode_to_string(rest, &mut text, true);
        (rest, is_damaged) = (&rest[read..], is_damaged || replaced);
        if result == CoderResult::InputEmpty {
            break;
        }
    }
    let place = || format!("{name}, {}", end_of(text.split('\u{FFFD}').next().unwrap_or_default()));
    match (decoder.encoding().name(), is_damaged) {
        ("UTF-16LE" | "UTF-16BE", true) => refuse!(place(), "the UTF-16 text is damaged or cut"),
        ("UTF-16LE" | "UTF-16BE" | "UTF-8", false) => {}
        ("UTF-8", true) => log::warn!("{}: reading bytes that are not UTF-8 as U+FFFD", place()),
        (guess, _) => {
            let place = end_of(bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid()));
            log::warn!("{name}, {place}: this is not UTF-8; reading the file as {guess}, which is a guess");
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
