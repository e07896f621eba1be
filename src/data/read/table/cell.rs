//! What a cell among a table's inputs stands for: a number, a gap or a category.

use super::super::classes::{MAYBE_MISSING, MISSING, word_key};
use super::super::number::Reading;

fn is_among(cell: &str, words: &[&str]) -> bool {
    words.iter().any(|word| cell.eq_ignore_ascii_case(word))
}

/// A number, or a truth value as 1 or 0.
#[inline]
pub fn input_reading(cell: &str) -> Option<Reading> {
    Reading::of(cell).or_else(|| {
        let truth = ["false", "true", "no", "yes"].iter().position(|word| cell.eq_ignore_ascii_case(word))?;
        Some(Reading::Plain((truth % 2) as f64))
    })
}

/// Whether the value is missing, in a column of any kind.
pub fn is_gap(cell: &str) -> bool {
    cell.is_empty() || is_among(cell, MISSING) || is_among(cell, &["na", "#num!", "#null!", "\\n"])
}

/// Whether it is missing if the column holds numbers. Among words, this is one more category.
pub fn may_be_gap(cell: &str) -> bool {
    is_among(cell, MAYBE_MISSING) || is_among(cell, &[".", "--", "n.a.", "\u{2013}", "\u{2014}"])
}

/// What all spellings of a category have in common. It is empty for a gap.
pub fn category(cell: &str) -> String {
    match Reading::of(cell) {
        Some(Reading::Plain(number) | Reading::Only(_, number)) => number.to_string(),
        _ if is_gap(cell) => String::new(),
        _ => word_key(cell),
    }
}
