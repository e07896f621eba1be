//! Finding and opening NVIDIA's libraries at run time.
//!
//! Nothing is linked, so one binary runs with or without them. Each is opened by its full path when
//! first needed, and called through a table made by [`entry_points!`](crate::entry_points).

mod catalog;
mod search;
mod table;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

pub use catalog::Library;
use parking_lot::Mutex;
pub use table::CallError;

use crate::{Result, error};

/// A library that is open, and stays so until the process ends.
#[derive(Debug)]
pub struct Loaded {
    library: Library,
    path: PathBuf,
    handle: libloading::Library,
}

impl Library {
    /// Opens the library, or says where it was looked for and how to install it.
    pub fn load(self) -> Result<&'static Loaded> {
        static OPENED: Mutex<BTreeMap<Library, Result<&'static Loaded>>> = Mutex::new(BTreeMap::new());
        if let Some(known) = OPENED.lock().get(&self) {
            return known.clone();
        }
        // Outside the lock, since choosing a version asks the driver, which may itself need opening.
        let opened = self.open();
        OPENED
            .lock()
            .entry(self)
            .or_insert_with(|| opened.map(|loaded| &*Box::leak(Box::new(loaded))))
            .clone()
    }

    fn open(self) -> Result<Loaded> {
        let entry = self.entry();
        if self == Library::Driver {
            // The driver belongs to the system, whose loader knows where it is.
            return self.open_file(Path::new(entry.files[0].0)).map_err(|cause| {
                error!(Unavailable, "the NVIDIA driver is not installed or cannot be loaded ({cause})")
            });
        }
        // A driver runs libraries of its own major version and older ones.
        let cuda_major = crate::cuda::driver_version().map_or(u32::MAX, |version| version / 1000);
        let names: Vec<&str> =
            entry.files.iter().filter(|file| file.1 <= cuda_major).map(|file| file.0).collect();
        let folders = search::folders();
        let mut failures = String::new();
        for path in folders.iter().flat_map(|folder| names.iter().map(move |name| folder.join(name))) {
            if path.is_file() {
                match self.open_file(&path) {
                    Ok(loaded) => return Ok(loaded),
                    Err(cause) => failures += &format!("; {cause}"),
                }
            }
        }
        let folders: Vec<_> = folders.iter().map(|folder| folder.display().to_string()).collect();
        Err(error!(
            Unavailable,
            "{} is needed for {} but was not found; install it with `{}`. Looked for {} in {}{failures}",
            entry.name,
            entry.needed_for,
            entry.install_command(cuda_major),
            names.join(", "),
            if folders.is_empty() { "no folder".to_owned() } else { folders.join(", ") }
        ))
    }

    fn open_file(self, path: &Path) -> Result<Loaded, String> {
        let open = |path: &Path| {
            // SAFETY: this runs the initialisers of a library that the user installed under NVIDIA's name.
            unsafe { libloading::Library::new(path) }.map_err(|failure| {
                std::error::Error::source(&failure).map_or_else(|| failure.to_string(), ToString::to_string)
            })
        };
        // The library asks the loader for its siblings by name. Opening them first makes it get
        // those of its own folder, and not those of another installation.
        for sibling in search::siblings(path, self.entry().siblings) {
            std::mem::forget(open(&sibling)?);
        }
        let handle = open(path)?;
        log::debug!("opened {}", path.display());
        Ok(Loaded { library: self, path: path.to_owned(), handle })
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
    pub unsafe fn symbol<F: Copy>(&self, name: &str) -> Option<F> {
        // SAFETY: the caller's promise; the library is never closed, so the pointer stays valid.
        unsafe { self.handle.get::<F>(name) }.ok().map(|symbol| *symbol)
    }

    /// The text that the library's `const char *function(int)` gives for `code`.
    ///
    /// # Safety
    /// `function`, if present, has that signature and returns null or a static string.
    pub unsafe fn status_text(&self, function: &str, code: i32) -> Option<String> {
        // SAFETY: the caller's promise.
        unsafe {
            let text = self.symbol::<unsafe extern "C" fn(i32) -> *const std::ffi::c_char>(function)?(code);
            (!text.is_null()).then(|| std::ffi::CStr::from_ptr(text).to_string_lossy().into_owned())
        }
    }
}
