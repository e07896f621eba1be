//! Files that are mapped into memory, so that only the pages in use are read.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use crate::{Error, Result, error};

/// The bytes of a file, mapped for reading.
///
/// They change if a program writes to the file, and the system ends a process that touches a page past the end of a
/// file that was cut. So a reader calls [`check`](Self::check) before and after it reads. Removing the file, or
/// renaming another over it, does no harm.
#[derive(Debug, derive_more::Deref)]
pub struct MappedFile {
    #[deref(forward)]
    bytes: memmap2::Mmap,
    file: File,
    path: PathBuf,
    version: (u64, SystemTime),
}

fn version(file: &File) -> io::Result<(u64, SystemTime)> {
    let about = file.metadata()?;
    Ok((about.len(), about.modified()?))
}

impl MappedFile {
    /// Maps all of `file`, which messages call `path`.
    pub fn new(file: File, path: &Path) -> io::Result<MappedFile> {
        let version = version(&file)?;
        // SAFETY: nothing in Hotloop writes to a file that it maps. What other programs do cannot be prevented,
        // only noticed.
        let bytes = unsafe { memmap2::Mmap::map(&file) }?;
        Ok(MappedFile { bytes, file, path: path.to_owned(), version })
    }

    /// Fails if the file has been written to since it was mapped.
    pub fn check(&self) -> Result<()> {
        if version(&self.file).map_err(|cause| Error::io(&self.path, &cause))? != self.version {
            return Err(error!(Data, "{}: the file has changed while it was in use", self.path.display()));
        }
        Ok(())
    }
}
