//! Making errors.

/// An error of a kind, from a format string.
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        hotloop::Error::new(hotloop::ErrorKind::$kind, format!($($message)+))
    };
}

/// Returns an error of the kind `Invalid` unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err(error!(Invalid, $($message)+));
        }
    };
}

/// The first few of `names`, for a message.
pub fn listed(names: impl IntoIterator<Item = impl ToString>) -> String {
    let mut names = names.into_iter().map(|name| name.to_string());
    let first = Vec::from_iter(names.by_ref().take(8)).join(", ");
    match names.count() {
        0 => first,
        more => format!("{first} and {more} more"),
    }
}
