//! Choosing among the installed copies of a library, and saying why none will do.

use std::ffi::{CStr, OsStr, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::fit::Machine;
use super::{Library, Loaded, Version, search};
use crate::{Error, ErrorKind, Result, error};

/// Why a library cannot be used.
#[derive(Clone)]
pub(crate) struct Refusal {
    pub error: Error,
    /// The first file that was found and turned down, with its version if it told one.
    pub found: Option<(PathBuf, Option<Version>)>,
}

impl Library {
    pub(super) fn open(self) -> Result<Loaded, Refusal> {
        if self == Library::Driver {
            return open_driver(self.entry().files[0].0);
        }
        if matches!(self, Library::Cudnn | Library::CusparseLt) {
            // They would open copies of their own choosing, and a race between threads would decide which we use.
            let _ = [Library::Nvrtc, Library::CublasLt].map(Library::load);
        }
        let machine = Machine::this();
        match self.open_for(&machine) {
            Err(refusal) if machine.cards.len() > 1 && refusal.error.kind() != ErrorKind::OutOfMemory => {
                self.open_for(&Machine { takes_some: true, ..machine })
            }
            opened => opened,
        }
    }

    fn open_for(self, machine: &Machine) -> Result<Loaded, Refusal> {
        let entry = self.entry();
        let names = Vec::from_iter(entry.files.iter().map(|file| file.0));
        let partner = self.partner();
        let mut folders = search::folders(&names);
        folders.sort_by_key(|folder| partner.is_none_or(|partner| partner.path.parent() != Some(folder)));

        let (mut reasons, mut found) = (Vec::new(), None);
        for path in search::files(&folders, &names).chain(search::files(&folders, entry.outdated.as_slice()))
        {
            let major = entry.files.iter().find(|file| path.ends_with(file.0)).map_or(0, |file| file.1);
            if let Some(objection) = machine.objection_to_file(&path, major) {
                reasons.push(format!("{} {objection}", path.display()));
                found.get_or_insert((path, None));
                continue;
            }
            let (version, reason) = match self.open_file(&path) {
                Ok(loaded) => match loaded.objection(partner).or_else(|| machine.objection_to(&loaded)) {
                    None => return Ok(loaded),
                    Some(objection) => (loaded.version.ok(), objection),
                },
                // Going on to another copy would let free memory choose the version.
                Err(cause) if cause.kind() == ErrorKind::OutOfMemory => {
                    let error = error!(OutOfMemory, "the host has no room to load {}: {cause}", entry.name);
                    return Err(Refusal { error, found: Some((path, None)) });
                }
                Err(cause) => (None, format!("cannot be loaded: {cause}")),
            };
            reasons.push(format!("{} {reason}", path.display()));
            found.get_or_insert((path, version));
        }

        let verdict = if reasons.is_empty() { "was not found".to_owned() } else { reasons.join(", and ") };
        let folders: Vec<_> = folders.iter().map(|folder| folder.display().to_string()).collect();
        let error = error!(
            Unavailable,
            "{} is needed for {} but {verdict}; install it with `{}`. Looked for {} in {}",
            entry.name,
            entry.needed_for,
            self.install_command(),
            names.join(", "),
            if folders.is_empty() { "no folder".to_owned() } else { folders.join(", ") }
        );
        Err(Refusal { error, found })
    }

    /// The library that this one must match: the loader binds cuBLAS to the cuBLASLt that is open.
    fn partner(self) -> Option<&'static Loaded> {
        (self == Library::Cublas).then(|| Library::CublasLt.load().ok()).flatten()
    }

    fn open_file(self, path: &Path) -> Result<Loaded> {
        let open = |path: &Path| {
            // SAFETY: this runs the initialisers of a library that the user installed under NVIDIA's name.
            unsafe { libloading::Library::new(path) }.map_err(|failure| {
                let cause = std::error::Error::source(&failure)
                    .map_or_else(|| failure.to_string(), ToString::to_string);
                // The loader has the same words for a lack of memory as for a folder that may not hold programs.
                let len = path.metadata().map_or(0, |file| file.len() as usize);
                let is_full = std::hint::black_box(&mut Vec::<u8>::new()).try_reserve(len).is_err();
                Error::new(if is_full { ErrorKind::OutOfMemory } else { ErrorKind::Unavailable }, cause)
            })
        };
        let entry = self.entry();
        // The library asks the loader for its siblings by name. Opening them first makes it get
        // those of its own folder, and not those of another installation.
        let siblings = search::siblings(path, entry.siblings);
        let _siblings = siblings.iter().map(|sibling| open(sibling)).collect::<Result<_, _>>()?;
        let (handle, path) = (open(path)?, path.to_owned());
        let mut loaded = Loaded { library: self, path, version: Err(None), handle, _siblings };
        loaded.version = entry.version.ask(&loaded);
        log::debug!("opened {}", loaded.path.display());
        Ok(loaded)
    }
}

/// The driver belongs to the system, whose loader knows where it is. Its version is checked when it starts.
fn open_driver(name: &str) -> Result<Loaded, Refusal> {
    let mut loaded = Library::Driver.open_file(Path::new(name)).map_err(|cause| Refusal {
        error: error!(Unavailable, "the NVIDIA driver is not installed or cannot be loaded ({cause})"),
        found: None,
    })?;
    if let Some(path) = loaded.file_of_version_function() {
        loaded.path = path;
    }
    Ok(loaded)
}

impl Loaded {
    /// What is wrong with this copy, if anything. One that does not tell its version gets a chance.
    fn objection(&self, partner: Option<&Loaded>) -> Option<String> {
        let (version, minimum) = (self.version.ok()?, self.library.minimum());
        if version < minimum {
            return Some(format!("is version {version}, older than the minimum of {minimum}"));
        }
        let (partner, other) = (partner?, partner?.version.ok()?);
        ((other.major, other.minor) != (version.major, version.minor)).then(|| {
            format!("is version {version}, which does not match {other} of {}", partner.path.display())
        })
    }

    fn file_of_version_function(&self) -> Option<PathBuf> {
        // SAFETY: the symbol is only used as an address, `Dl_info` is plain data, and the name that
        // `dladdr` gives lives as long as the library.
        unsafe {
            let address = self.symbol::<*const c_void>(self.library.entry().version.symbol())?;
            let mut info = std::mem::zeroed::<libc::Dl_info>();
            let found = libc::dladdr(address, &mut info) != 0 && !info.dli_fname.is_null();
            found.then(|| OsStr::from_bytes(CStr::from_ptr(info.dli_fname).to_bytes()).into())
        }
    }
}
