//! The IDX format of MNIST: two zero bytes, a type, a rank, that many big-endian sizes, and big-endian values.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use flate2::bufread::MultiGzDecoder;
use hotloop_hl::error;

use super::{Dataset, Split};
use crate::{DType, Device, Error, Result, Tensor};

/// Reads an IDX file, gzipped or not, into a tensor on the CPU. 16-bit integers become i32, and f64 becomes f32.
pub fn read_idx(path: impl AsRef<Path>) -> Result<Tensor> {
    let path = path.as_ref();
    let mut file = BufReader::new(File::open(path).map_err(|cause| Error::io(path, &cause))?);
    let gzipped = file.fill_buf().map_err(|cause| Error::io(path, &cause))?.starts_with(&[0x1F, 0x8B]);
    if gzipped { parse(MultiGzDecoder::new(file), path) } else { parse(file, path) }
}

pub(super) fn parse(mut file: impl Read, path: &Path) -> Result<Tensor> {
    let bad = |problem: String| error!(Data, "{}: {problem}", path.display());
    // Memory grows with what is really there, so a header that claims too much costs nothing.
    let mut take = |len: usize| -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        file.by_ref().take(len as u64).read_to_end(&mut bytes).map_err(|cause| Error::io(path, &cause))?;
        Ok(bytes)
    };
    let [0, 0, code @ (0x08 | 0x09 | 0x0B..=0x0E), rank] = take(4)?[..] else {
        return Err(bad("this is not an IDX file: it does not begin with two zero bytes and a type".into()));
    };
    let (stored, dtype) = match code {
        0x08 => (1, DType::U8),
        0x09 => (1, DType::I8),
        0x0B => (2, DType::I32),
        0x0C => (4, DType::I32),
        0x0D => (4, DType::F32),
        _ => (8, DType::F32),
    };
    let shape: Vec<usize> = take(4 * usize::from(rank))?
        .as_chunks()
        .0
        .iter()
        .map(|&size| u32::from_be_bytes(size) as usize)
        .collect();
    if shape.len() != usize::from(rank) {
        return Err(bad("the file ends inside its header".into()));
    }
    let expected = shape.iter().fold(stored, |bytes: usize, &size| bytes.saturating_mul(size));
    let mut bytes = take(expected)?;
    if bytes.len() < expected {
        return Err(bad(format!(
            "the header claims shape {shape:?}, but the file ends after {} of its values",
            bytes.len() / stored
        )));
    }
    // Reading on to the end also checks a gzip file's checksum.
    if !take(1)?.is_empty() {
        return Err(bad(format!("the file goes on past the shape {shape:?} of its header")));
    }
    match stored {
        2 => {
            bytes = bytes
                .as_chunks()
                .0
                .iter()
                .flat_map(|&value| i32::from(i16::from_be_bytes(value)).to_le_bytes())
                .collect()
        }
        4 => bytes.chunks_exact_mut(4).for_each(<[u8]>::reverse),
        8 => {
            bytes = bytes
                .as_chunks()
                .0
                .iter()
                .flat_map(|&value| (f64::from_be_bytes(value) as f32).to_le_bytes())
                .collect()
        }
        _ => {}
    }
    Tensor::from_bytes(&bytes, dtype, shape, Device::CPU)
        .map_err(|cause| Error::new(cause.kind(), format!("{}: {}", path.display(), cause.message())))
}

/// The file whose name has one of `parts` and `content` among its words.
fn find<'a>(files: &'a [PathBuf], parts: &[&str], content: &str) -> Result<Option<&'a Path>> {
    let name = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let mut found = files.iter().filter(|path| {
        let name = name(path);
        let has = |word: &str| name.split(['-', '_', '.', ' ']).any(|own| own == word);
        !name.starts_with('.') && has(content) && parts.iter().any(|part| has(part))
    });
    let Some(first) = found.next() else { return Ok(None) };
    // A file that lies beside the archive it came from is the same file.
    match found.find(|other| name(other) != name(first) + ".gz") {
        Some(other) => Err(error!(
            Data,
            "both {} and {} could be the {} {content}",
            first.display(),
            other.display(),
            parts[0]
        )),
        None => Ok(Some(first)),
    }
}

fn load_part(folder: &Path, files: &[PathBuf], parts: &[&str]) -> Result<Option<Dataset>> {
    let (images_path, labels_path) = match (find(files, parts, "images")?, find(files, parts, "labels")?) {
        (None, None) => return Ok(None),
        (Some(images), Some(labels)) => (images, labels),
        (images, _) => {
            let missing = if images.is_some() { "labels-idx1" } else { "images-idx3" };
            return Err(error!(Io, "{}: the file {}-{missing}-ubyte is missing", folder.display(), parts[0]));
        }
    };
    let (images, labels) = (read_idx(images_path)?, read_idx(labels_path)?);
    if labels.rank() != 1 || !labels.dtype().is_integer() || images.shape().first() != labels.shape().first()
    {
        let (images_path, labels_path) = (images_path.display(), labels_path.display());
        let found = format!("{}{:?}", labels.dtype(), labels.shape());
        return Err(error!(
            Data,
            "{labels_path}: expected one integer label for each of {:?} in {images_path}, found {found}",
            images.shape()
        ));
    }
    Ok(Some(Dataset::new(&images, &labels)?.divided_by(if images.dtype() == DType::U8 {
        255.0
    } else {
        1.0
    })))
}

pub(super) fn load_folder(folder: &Path) -> Result<Split> {
    if folder.is_file() {
        return Err(error!(
            Invalid,
            "{}: this is a file; give the folder that holds the IDX images and labels",
            folder.display()
        ));
    }
    let entries = std::fs::read_dir(folder).map_err(|cause| Error::io(folder, &cause))?;
    let mut files: Vec<PathBuf> =
        entries.flatten().map(|entry| entry.path()).filter(|path| path.is_file()).collect();
    files.sort();
    let train = load_part(folder, &files, &["train"])?.ok_or_else(|| {
        error!(
            Io,
            "{}: the files train-images-idx3-ubyte and train-labels-idx1-ubyte are missing",
            folder.display()
        )
    })?;
    match load_part(folder, &files, &["t10k", "test"])? {
        None => train.hold_out(),
        Some(test) if test.sample_shape() == train.sample_shape() => Ok(Split { train, test }),
        Some(test) => Err(error!(
            Data,
            "{}: training images have shape {:?}, but test images {:?}",
            folder.display(),
            train.sample_shape(),
            test.sample_shape()
        )),
    }
}
