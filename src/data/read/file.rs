//! A file's bytes in memory, unpacked and within a limit. Every reader starts from these, never from a path.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use flate2::bufread::MultiGzDecoder;
use hotloop_hl::{MappedFile, error};

use super::array::Array;
use super::kind::Kind;
use super::message::{bad, refuse};
use super::{idx, npy};
use crate::{Device, Error, Result};

/// The size above which a file of tokens is mapped.
pub const LARGE: usize = 64 << 20;

/// Half of the memory that is free now, or 16 GiB if the system does not say.
pub fn default_limit() -> usize {
    Device::CPU.memory().ok().and_then(|memory| memory.free).map_or(16 << 30, |free| free / 2)
}

#[derive(derive_more::Deref)]
#[deref(forward)]
pub enum Bytes {
    Owned(Vec<u8>),
    Mapped(MappedFile),
}

pub struct Input {
    /// What messages call it.
    pub name: String,
    pub bytes: Bytes,
    pub kind: Kind,
}

impl Input {
    /// Reads a whole file, which may be a pipe.
    pub fn read(path: &Path, limit: usize) -> Result<Input> {
        Input::open(path, limit, false)
    }

    /// As [`read`](Self::read), but a large file is mapped, and the limit then counts only if it is gzipped.
    pub fn map(path: &Path, limit: usize) -> Result<Input> {
        Input::open(path, limit, true)
    }

    fn open(path: &Path, limit: usize, map: bool) -> Result<Input> {
        let (name, failed) = (path.display().to_string(), |cause: io::Error| Error::io(path, &cause));
        let file = File::open(path).map_err(failed)?;
        let about = file.metadata().map_err(failed)?;
        let len = usize::try_from(about.len()).unwrap_or(usize::MAX);
        let bytes = if about.is_dir() {
            refuse!(&name, "this is a folder, not a file");
        } else if map && len > LARGE {
            Bytes::Mapped(MappedFile::new(file, path).map_err(failed)?)
        } else if len > limit {
            return Err(too_large(&name, limit));
        } else {
            Bytes::Owned(read_all(&name, file, crate::data::with_room(len)?, limit, failed)?)
        };
        Input::new(name, bytes, limit)
    }

    /// Unpacks the bytes if they are gzipped, and finds out what they hold.
    pub fn new(name: String, mut bytes: Bytes, limit: usize) -> Result<Input> {
        // A download can add a second layer.
        for _ in 0..2 {
            if is_gzip(&bytes) {
                let damaged = |cause| bad(&name, format_args!("the gzip file is damaged or cut: {cause}"));
                bytes =
                    Bytes::Owned(read_all(&name, MultiGzDecoder::new(&*bytes), Vec::new(), limit, damaged)?);
            }
        }
        Ok(Input { kind: Kind::of(&bytes), name, bytes })
    }

    /// The array in an IDX or `.npy` file.
    pub fn array(&self) -> Result<Array<'_>> {
        match self.kind {
            Kind::Idx => idx::parse(&self.name, &self.bytes),
            Kind::Npy => npy::parse(&self.name, &self.bytes),
            _ => Err(self.is_not("an IDX or .npy file")),
        }
    }

    /// The name's last extension, in lower case and without `.gz`.
    pub fn extension(&self) -> String {
        extension(&self.name)
    }

    /// The error for a file whose kind is not among those that are `wanted`.
    pub fn is_not(&self, wanted: &str) -> Error {
        self.kind.is_not(&self.name, wanted)
    }

    /// What to say of a file whose name stands for another format.
    pub fn misnamed(&self) -> Option<String> {
        let promised = match &*self.extension() {
            "csv" | "tsv" | "txt" => Kind::Text,
            "npy" => Kind::Npy,
            "npz" | "zip" => Kind::Npz,
            "idx" => Kind::Idx,
            "xls" | "xlsx" | "parquet" => Kind::Binary,
            _ => self.kind,
        };
        (promised != self.kind).then(|| format!("despite its name, the file is {}", self.kind))
    }
}

pub fn is_gzip(bytes: &[u8]) -> bool {
    matches!(bytes, [0x1F, 0x8B, 8, 0..0x20, ..])
}

pub fn extension(name: &str) -> String {
    let name = name.to_lowercase();
    Path::new(name.trim_end_matches(".gz")).extension().unwrap_or_default().to_string_lossy().into()
}

/// Appends all that `source` gives. Memory grows with what is really there, never with what a header claims.
pub fn read_all(
    name: &str,
    source: impl Read,
    mut bytes: Vec<u8>,
    limit: usize,
    failed: impl FnOnce(io::Error) -> Error,
) -> Result<Vec<u8>> {
    match source.take((limit as u64).saturating_add(1)).read_to_end(&mut bytes) {
        Ok(len) if len > limit => Err(too_large(name, limit)),
        Ok(_) => Ok(bytes),
        Err(cause) if cause.kind() == io::ErrorKind::OutOfMemory => {
            Err(error!(OutOfMemory, "{name}: the file does not fit in memory"))
        }
        Err(cause) => Err(failed(cause)),
    }
}

fn too_large(name: &str, limit: usize) -> Error {
    error!(OutOfMemory, "{name}: the file holds more than the {limit} bytes that may be read into memory")
}
