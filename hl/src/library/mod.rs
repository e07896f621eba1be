//! Finding and opening NVIDIA's libraries at run time.
//!
//! Nothing is linked, so one binary runs with or without them. Each is opened by its full path when
//! first needed, and called through a table made by [`entry_points!`](crate::entry_points).

mod bindings;
mod catalog;
mod fit;
mod open;
mod search;
mod table;
mod version;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

pub use catalog::Library;
use open::Refusal;
use parking_lot::Mutex;
pub use table::CallError;
pub use version::Version;

use crate::{ErrorKind, Result};

/// A library that is open, and stays so until the process ends.
#[derive(Debug)]
pub struct Loaded {
    library: Library,
    path: PathBuf,
    /// On failure, the status of the call that should have told it; none if that function is missing.
    version: Result<Version, Option<i32>>,
    handle: libloading::Library,
    /// Closed with a copy that is turned down, so that the next copy does not bind to them.
    _siblings: Vec<libloading::Library>,
}

impl Library {
    /// Opens the first copy that is recent enough, or says where it was looked for and how to install it.
    pub fn load(self) -> Result<&'static Loaded> {
        self.load_or_refusal().map_err(|refusal| refusal.error)
    }

    pub(crate) fn load_or_refusal(self) -> Result<&'static Loaded, Refusal> {
        static OPENED: Mutex<BTreeMap<Library, Result<&'static Loaded, Refusal>>> =
            Mutex::new(BTreeMap::new());
        if let Some(known) = OPENED.lock().get(&self) {
            return known.clone();
        }
        // Outside the lock, since choosing a version asks the driver, which may itself need opening.
        let opened = match self.open() {
            Err(refusal) if refusal.error.kind() == ErrorKind::OutOfMemory => return Err(refusal),
            opened => opened,
        };
        OPENED
            .lock()
            .entry(self)
            .or_insert_with(|| opened.map(|loaded| &*Box::leak(Box::new(loaded))))
            .clone()
    }
}

impl Loaded {
    /// Which library this is.
    pub fn library(&self) -> Library {
        self.library
    }

    /// The file that was opened.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The function called `name`, if this version of the library has it.
    ///
    /// # Safety
    /// `F` is the function's true pointer type.
    #[doc(hidden)]
    pub unsafe fn symbol<F: Copy>(&self, name: &str) -> Option<F> {
        // SAFETY: the caller's promise; the library is never closed, so the pointer stays valid.
        unsafe { self.handle.get::<F>(name) }.ok().map(|symbol| *symbol)
    }

    /// The text that the library's `const char *function(int)` gives for `code`.
    ///
    /// # Safety
    /// `function`, if present, has that signature and returns null or a static string.
    #[doc(hidden)]
    pub unsafe fn status_text(&self, function: &str, code: i32) -> Option<String> {
        // SAFETY: the caller's promise.
        unsafe {
            let text = self.symbol::<unsafe extern "C" fn(i32) -> *const std::ffi::c_char>(function)?(code);
            (!text.is_null()).then(|| std::ffi::CStr::from_ptr(text).to_string_lossy().into_owned())
        }
    }
}
