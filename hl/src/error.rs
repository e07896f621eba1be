//! The error type that every Hotloop crate returns.

use std::fmt;
use std::panic::Location;

use crate::Device;

/// The result of anything in Hotloop that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The broad cause of an [`Error`], for programs that react to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument, shape, type or order of calls that cannot work.
    Invalid,
    /// Bad values in a tensor or a file, such as a label out of range.
    Data,
    /// A device or the host has too little memory. The worker stays usable.
    OutOfMemory,
    /// A device, library or feature that this machine lacks.
    Unavailable,
    /// The driver, a library or a kernel failed.
    Device,
    /// A file could not be read or written.
    Io,
    /// Another rank of the job failed, left or fell silent.
    Peer,
}

/// A failure, with the operation, the device and the line of user code behind it where known.
#[derive(Clone, derive_more::Debug)]
// `main` and `unwrap` print errors with `Debug`, so it is the readable text too.
#[debug("{self}")]
pub struct Error(Box<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    message: String,
    operation: Option<String>,
    device: Option<Device>,
    caller: Option<&'static Location<'static>>,
}

impl Error {
    /// An error of the given kind. The message is lower case and has no full stop.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Box::new(Details { kind, message: message.into(), operation: None, device: None, caller: None }))
    }

    /// A failure to read or write `path`.
    pub fn io(path: &std::path::Path, cause: &std::io::Error) -> Self {
        Self::new(ErrorKind::Io, format!("{}: {cause}", path.display()))
    }

    /// The broad cause.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The text without the operation, device and caller.
    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// Names the operation that failed, unless one is named already.
    #[cold]
    pub fn during(mut self, operation: &str) -> Self {
        self.0.operation.get_or_insert_with(|| operation.to_owned());
        self
    }

    /// Names the device, unless one is named already.
    #[cold]
    pub fn on(mut self, device: Device) -> Self {
        self.0.device.get_or_insert(device);
        self
    }

    /// Names the line of user code, unless one is named already. A line of Hotloop's own is not such a line.
    #[cold]
    pub fn at(mut self, caller: &'static Location<'static>) -> Self {
        if !is_own_source(caller.file()) {
            self.0.caller.get_or_insert(caller);
        }
        self
    }

    /// What follows a kernel's message whose `{name}` stands for the one of `names` at its second value.
    #[doc(hidden)]
    pub fn name_list<'a>(names: impl Iterator<Item = &'a str>) -> String {
        names.map(|name| format!("\0{name:?}")).collect()
    }

    /// Puts `values` in place of `{0}`, `{1}` and so on, in a message that a kernel raises.
    #[cold]
    #[doc(hidden)]
    pub fn filled(mut self, values: &[i64]) -> Self {
        let mut parts = self.0.message.split('\0');
        let mut message = parts.next().unwrap_or_default().to_owned();
        for (index, value) in values.iter().enumerate() {
            message = message.replace(&format!("{{{index}}}"), &value.to_string());
        }
        let name = values.get(1).and_then(|&position| parts.nth(position as usize));
        self.0.message = message.replace("{name}", name.unwrap_or_default());
        self
    }
}

/// Whether `file` is in one of Hotloop's crates. They lie beside this one: as `hl` and `math` in the workspace, or as
/// `hotloop-hl-0.1.0` and `hotloop-math-0.1.0` in a registry.
fn is_own_source(file: &str) -> bool {
    let around = file!().strip_suffix("error.rs").and_then(|folder| folder.rsplit_once("hl"));
    let Some((before, after)) = around else { return false };
    let root = before.strip_suffix('-').map_or(format!("{before}src/"), |name| format!("{name}{after}"));
    let others =
        ["hl", "kernels", "math", "lm", "cli", "capi", "python"].map(|name| format!("{before}{name}{after}"));
    others.iter().chain([&root]).any(|folder| file.starts_with(folder))
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Details { message, operation, device, caller, .. } = &*self.0;
        if let Some(operation) = operation {
            write!(f, "{operation}: ")?;
        }
        f.write_str(message)?;
        match (device, caller) {
            (Some(device), Some(caller)) => write!(f, " ({device}, {}:{})", caller.file(), caller.line()),
            (Some(device), None) => write!(f, " ({device})"),
            (None, Some(caller)) => write!(f, " ({}:{})", caller.file(), caller.line()),
            (None, None) => Ok(()),
        }
    }
}

impl std::error::Error for Error {}

/// The message of a panic that was caught.
pub fn panic_text(panic: Box<dyn std::any::Any + Send>) -> String {
    let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
    text.unwrap_or("no message").to_owned()
}

/// Makes an [`Error`] from an [`ErrorKind`] variant and a format string.
#[macro_export]
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::Error::new($crate::ErrorKind::$kind, ::std::format!($($message)+))
    };
}

/// Returns an [`ErrorKind::Invalid`] error with the formatted message unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return ::std::result::Result::Err($crate::error!(Invalid, $($message)+));
        }
    };
}

/// A byte count in the largest binary unit that it fills.
#[doc(hidden)]
pub fn readable(bytes: usize) -> String {
    const UNITS: [&str; 6] = ["KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
    match bytes.checked_ilog2().unwrap_or(0) as usize / 10 {
        0 => format!("{bytes} B"),
        power => format!("{:.1} {}", bytes as f64 / (1u64 << (10 * power)) as f64, UNITS[power - 1]),
    }
}

/// A limit that allows for `bytes`, in GiB as the command takes it: rounded up to three digits.
#[doc(hidden)]
pub fn readable_limit(bytes: usize) -> String {
    let gib = bytes.max(1) as f64 / f64::from(1 << 30);
    let decimals = (2 - gib.log10().floor() as i32).max(0);
    format!("{:.*} GiB", decimals as usize, (gib * 10f64.powi(decimals)).ceil() / 10f64.powi(decimals))
}
