//! The boundary: status codes, the thread's error text, and the checks of pointer arguments.

use std::any::type_name;
use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::ffi::{CString, c_char, c_int};
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};

use hotloop_hl::{Error, ErrorKind, Result, error};
use parking_lot::Mutex;

use crate::arguments::c_text;
use crate::sink;

/// How a call ended. After a failure, hotloop_last_error gives the details.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    /// Success.
    Ok = 0,
    /// An argument, or an order of calls, that cannot work.
    Invalid = 1,
    /// Bad values in a tensor or a file.
    Data = 2,
    /// Too little memory. The worker stays usable.
    OutOfMemory = 3,
    /// A device, library or feature that this machine lacks.
    Unavailable = 4,
    /// The driver, a library or a kernel failed.
    Device = 5,
    /// A file could not be read or written.
    Io = 6,
    /// A bug in Hotloop.
    Internal = 7,
    /// Another rank of the group failed, left or fell silent.
    Peer = 8,
}

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
    static FAILURES: Cell<u64> = const { Cell::new(0) };
}

/// The text of the calling thread's latest failure, or "". It begins with the function's name, and is valid
/// until the thread's next failure.
#[unsafe(no_mangle)]
pub extern "C" fn hotloop_last_error() -> *const c_char {
    LAST_ERROR.try_with(|text| text.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// Runs the body of an exported function, which is a closure within it.
pub fn call<B: FnOnce() -> Result<()>>(body: B) -> Status {
    call_for::<B>(body)
}

/// As [`call`], where it is the closure `B` that lies within the exported function. A failure names that function.
pub fn call_for<B>(body: impl FnOnce() -> Result<()>) -> Status {
    sink::install();
    let (status, text) = match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => return Status::Ok,
        Ok(Err(error)) => (status_of(error.kind()), error.to_string()),
        Err(panic) => (Status::Internal, format!("Hotloop has a bug: {}", hotloop_hl::panic_text(panic))),
    };
    fail(status, type_name::<B>(), &text)
}

/// As [`call`], for a function with one result. Its place is checked before anything is done.
pub fn answer<T, B: FnOnce() -> Result<T>>(place: Option<&mut MaybeUninit<T>>, body: B) -> Status {
    call_for::<B>(|| {
        place_for(place)?.write(body()?);
        Ok(())
    })
}

/// Calls a function of the program's, and makes an error of its status and of the failure that it passes on.
pub fn call_back(function: impl FnOnce() -> c_int) -> Result<()> {
    let (before, status) = (FAILURES.get(), function());
    if status == 0 {
        return Ok(());
    }
    let kind =
        KINDS.iter().find(|(_, own)| *own as c_int == status).map_or(ErrorKind::Invalid, |(kind, _)| *kind);
    let text = LAST_ERROR.try_with(|text| text.borrow().to_string_lossy().into_owned());
    let text = text.ok().filter(|_| FAILURES.get() != before);
    Err(Error::new(kind, text.unwrap_or_else(|| format!("the program's function returned {status}"))))
}

pub fn place_for<T>(place: Option<T>) -> Result<T> {
    place.ok_or_else(|| error!(Invalid, "the place for the result is null"))
}

/// `closure` is the path of a closure's type, such as `hotloop::apply::hotloop_apply::{{closure}}`.
#[cold]
fn fail(status: Status, closure: &str, text: &str) -> Status {
    let function = closure.rsplit("::").find(|name| name.starts_with("hotloop_")).unwrap_or("hotloop");
    FAILURES.set(FAILURES.get() + 1);
    // A thread that is exiting may have lost its place for the text already.
    let _ = LAST_ERROR.try_with(|last| last.replace(c_text(&format!("{function}: {text}"))));
    status
}

const KINDS: [(ErrorKind, Status); 7] = [
    (ErrorKind::Invalid, Status::Invalid),
    (ErrorKind::Data, Status::Data),
    (ErrorKind::OutOfMemory, Status::OutOfMemory),
    (ErrorKind::Unavailable, Status::Unavailable),
    (ErrorKind::Device, Status::Device),
    (ErrorKind::Io, Status::Io),
    (ErrorKind::Peer, Status::Peer),
];

fn status_of(kind: ErrorKind) -> Status {
    KINDS.iter().find(|(own, _)| *own == kind).map_or(Status::Internal, |(_, status)| *status)
}

/// A copy of `text` that lives as long as the process. Equal texts share one.
pub fn lasting(text: &str) -> *const c_char {
    static TEXTS: Mutex<BTreeSet<CString>> = Mutex::new(BTreeSet::new());
    let (text, mut texts) = (c_text(text), TEXTS.lock());
    texts.insert(text.clone());
    texts.get(&text).map_or(c"".as_ptr(), |kept| kept.as_ptr())
}

#[cfg(test)]
mod tests {
    use std::ffi::CStr;

    use super::*;

    #[test]
    fn a_panic_becomes_a_status_with_its_text() {
        fn hotloop_panic() -> Status {
            call(|| panic!("on purpose {}", 1))
        }
        assert_eq!(hotloop_panic(), Status::Internal);
        // SAFETY: the text is valid until this thread's next failure.
        let text = unsafe { CStr::from_ptr(hotloop_last_error()) };
        assert_eq!(text, c"hotloop_panic: Hotloop has a bug: on purpose 1");
    }
}
