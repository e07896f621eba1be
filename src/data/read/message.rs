//! The parts that the readers' errors and warnings are made of.

use std::fmt::Display;

use hotloop_hl::error;

use crate::Error;

/// An error in the data at `place`, which begins with the file's name.
pub fn bad(place: impl Display, problem: impl Display) -> Error {
    error!(Data, "{place}: {problem}")
}

/// Returns a [`bad`] error whose problem is a format string.
macro_rules! refuse {
    ($place:expr, $($problem:tt)+) => {
        return Err($crate::data::read::message::bad($place, format_args!($($problem)+)))
    };
}
pub(super) use refuse;

/// A piece of a file as a message shows it: in quotes, on one line, and short.
pub fn quoted(text: &str) -> String {
    match text.char_indices().nth(40) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}

/// The first few of these names, for a message.
pub fn listed(names: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let mut names = names.into_iter();
    let first = Vec::from_iter(names.by_ref().take(8).map(|name| quoted(name.as_ref()))).join(", ");
    match (names.count(), first.is_empty()) {
        (0, true) => "nothing".into(),
        (0, false) => first,
        (more, _) => format!("{first} and {more} more"),
    }
}
