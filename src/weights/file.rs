//! Reading and writing safetensors files, a chunk at a time.
//!
//! The `safetensors` crate checks the headers that are read. Its writer orders metadata by hash and needs every
//! tensor on the host at once, so headers are written here: equal tensors give equal bytes.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};
use std::fmt;
use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use flate2::Crc;
use hotloop_hl::{Buffer, ensure, error};
use parking_lot::Mutex;
use safetensors::tensor::{Metadata, TensorInfo};
use serde::de::{self, Deserialize, Deserializer, IgnoredAny, MapAccess, Visitor};
use serde_json::{Value, json};

use super::stored::{StoredType, TYPES};
use crate::{DType, Device, Error, Result, Tensor, View, Worker, durable};

/// How each header that is written here begins. Eight hexadecimal digits follow: the CRC-32 of the whole file,
/// with zeros in their place.
const OPENING: &str = r#"{"__metadata__":{"hotloop_crc32":""#;
const METADATA: &str = "__metadata__";
const BLANK: &str = "00000000";
/// The limit of the format's own reader.
const LONGEST_HEADER: u64 = 100_000_000;
/// The most bytes that are handled at once.
pub(crate) const CHUNK: usize = 1 << 20;

/// What a file holds, with its tensors on the CPU.
pub(crate) struct Contents {
    pub tensors: BTreeMap<String, Tensor>,
    pub metadata: BTreeMap<String, String>,
    /// Whether the file has a checksum, which then is right.
    pub is_checked: bool,
}

/// One of Hotloop's uses of safetensors. Every version keeps the checksum and the key as they are, so that a newer
/// file is not taken for a damaged one.
pub(crate) struct Format {
    /// The entry of the metadata that holds the version.
    pub key: &'static str,
    /// The latest. All from 1 on are read.
    pub version: u32,
    /// What messages call such a file.
    pub what: &'static str,
}

impl Format {
    /// Whether the file says that it has this format. A later version of it is an error.
    pub fn describes(&self, path: &Path, metadata: &BTreeMap<String, String>) -> Result<bool> {
        let Format { key, version, what } = *self;
        match metadata.get(key) {
            Some(found) if !found.parse().is_ok_and(|found| (1..=version).contains(&found)) => {
                let reason = format!(
                    "this {what} has format {found}, and this Hotloop reads only up to format {version}"
                );
                Err(error!(Unavailable, "{}: {reason}", path.display()))
            }
            found => Ok(found.is_some()),
        }
    }
}

/// A header in which no name comes twice. The `safetensors` crate would keep the last of them.
struct Unique;

impl<'de> Deserialize<'de> for Unique {
    fn deserialize<D: Deserializer<'de>>(header: D) -> Result<Unique, D::Error> {
        header.deserialize_map(Unique)
    }
}

impl<'de> Visitor<'de> for Unique {
    type Value = Unique;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Unique, A::Error> {
        let mut seen = HashSet::new();
        while let Some(name) = entries.next_key::<String>()? {
            if seen.contains(&name) {
                return Err(de::Error::custom(format_args!("it has {name:?} twice")));
            } else if name == METADATA {
                entries.next_value::<Option<Unique>>()?;
            } else {
                entries.next_value::<IgnoredAny>()?;
            }
            seen.insert(name);
        }
        Ok(Unique)
    }
}

/// What a file that begins with `head` is, if it is clearly not weights.
fn foreign(head: &[u8]) -> Option<String> {
    match head {
        [b'P', b'K', 3, 4, ..] => Some("a zip archive, as torch.save and numpy.savez write".into()),
        [0x80, 2, 0x8A, ..] => Some("a pickle, as early versions of torch.save wrote".into()),
        [0x1F, 0x8B, 8, ..] => Some("compressed with gzip".into()),
        [b'G', b'G', b'U', b'F', ..] => Some("a GGUF file".into()),
        _ => crate::data::kind_in_words(head),
    }
}

/// A file whose header has been read and checked. A damaged one is an error of kind `Data`.
pub(super) struct Reader {
    pub path: PathBuf,
    pub tensors: BTreeMap<String, TensorInfo>,
    pub metadata: BTreeMap<String, String>,
    file: Mutex<File>,
    /// Where the tensors lie in the file.
    data: Range<u64>,
    /// The checksum that the file states, and that of its header alone.
    checksum: Option<(Vec<u8>, Crc)>,
}

/// Replaces `bytes` by those of `range`, which the file at `path` is known to have had.
fn read_range(path: &Path, mut file: &File, range: Range<u64>, bytes: &mut Vec<u8>) -> Result<()> {
    let (count, shown) = (range.end - range.start, path.display());
    bytes.clear();
    let no_room = |_| error!(OutOfMemory, "{shown}: the host has no room for {count} bytes");
    bytes.try_reserve_exact(count as usize).map_err(no_room)?;
    let found = file.seek(SeekFrom::Start(range.start)).and_then(|_| file.take(count).read_to_end(bytes));
    if (found.map_err(|cause| Error::io(path, &cause))? as u64) < count {
        return Err(error!(Data, "{shown}: the file has been cut while it was in use"));
    }
    Ok(())
}

impl Reader {
    pub fn open(path: &Path) -> Result<Reader> {
        let failed = |cause: io::Error| Error::io(path, &cause);
        let broken =
            |why: String| error!(Data, "{}: this is not a whole safetensors file: {why}", path.display());
        let file = File::open(path).map_err(failed)?;
        let (len, mut bytes) = (file.metadata().map_err(failed)?.len(), Vec::new());
        read_range(path, &file, 0..len.min(4096), &mut bytes)?;
        let header_len = bytes.first_chunk().map(|&first| u64::from_le_bytes(first));
        let Some(start) = header_len.filter(|&own| own <= (len - 8).min(LONGEST_HEADER)).map(|own| own + 8)
        else {
            return Err(match (foreign(&bytes), header_len) {
                (Some(kind), _) => {
                    error!(Data, "{}: this is not a safetensors file: it is {kind}", path.display())
                }
                (None, Some(claim)) => broken(format!("it has {len} bytes, and claims a header of {claim}")),
                (None, None) => broken(format!("it ends after {len} bytes")),
            });
        };
        read_range(path, &file, 0..start, &mut bytes)?;
        let header: Metadata = serde_json::from_slice(&bytes[8..])
            .and_then(|Unique| serde_json::from_slice(&bytes[8..]))
            .map_err(|cause| broken(format!("its header is wrong: {cause}")))?;
        let claimed = (header.data_len() as u64).saturating_add(start);
        if claimed != len {
            return Err(broken(format!("it has {len} bytes, and its header describes {claimed}")));
        }
        let digits = bytes[8..].strip_prefix(OPENING.as_bytes()).and_then(|rest| rest.get(..BLANK.len()));
        let checksum = digits.map(<[u8]>::to_vec).map(|stated| {
            let mut crc = Crc::new();
            bytes[8 + OPENING.len()..][..BLANK.len()].copy_from_slice(BLANK.as_bytes());
            crc.update(&bytes);
            (stated, crc)
        });
        Ok(Reader {
            path: path.to_owned(),
            tensors: header.tensors().into_iter().map(|(name, info)| (name, info.clone())).collect(),
            metadata: header.metadata().clone().into_iter().flatten().collect(),
            file: Mutex::new(file),
            data: start..len,
            checksum,
        })
    }

    /// Whether the file states a checksum.
    pub fn is_checked(&self) -> bool {
        self.checksum.is_some()
    }

    fn range_of(&self, info: &TensorInfo) -> Range<u64> {
        self.data.start + info.data_offsets.0 as u64..self.data.start + info.data_offsets.1 as u64
    }

    /// Gives the bytes of `range` to `sink`, through a buffer that stays in the processor's cache.
    fn stream(&self, range: Range<u64>, sink: &mut Sink) -> Result<()> {
        let (file, mut bytes) = (self.file.lock(), Vec::new());
        range.clone().step_by(CHUNK).try_for_each(|start| {
            read_range(&self.path, &file, start..range.end.min(start + CHUNK as u64), &mut bytes)?;
            sink(&bytes)
        })
    }

    /// One of [`tensors`](Self::tensors), on `device`. `seen` gets its bytes as the file has them.
    pub fn tensor(&self, name: &str, device: Device, seen: &mut dyn FnMut(&[u8])) -> Result<Tensor> {
        let (info, stream) = (&self.tensors[name], Worker::stream_on(device)?);
        let stored = StoredType::new(&self.path, name, info.dtype)?;
        let view = View::dense(stored.dtype, &info.shape).map_err(|cause| {
            error!(
                Data,
                "{}: this is not a whole safetensors file: {name}: {}",
                self.path.display(),
                cause.message()
            )
        })?;
        let (buffer, mut filled) = (Buffer::zeroed(&stream, view.byte_end())?, 0);
        self.stream(self.range_of(info), &mut |chunk| {
            seen(chunk);
            let elements = stored.convert(chunk)?;
            stream.write(&elements, &buffer, filled).map(|()| filled += elements.len())
        })?;
        Tensor::from_buffer(Arc::new(buffer), view)
    }

    /// The checksum so far, at the start of the tensors.
    fn after_header(&self) -> Crc {
        let mut crc = Crc::new();
        self.checksum.iter().for_each(|(_, header)| crc.combine(header));
        crc
    }

    /// Fails if the file states another checksum than `whole`.
    fn compare(&self, whole: &Crc) -> Result<()> {
        if self
            .checksum
            .as_ref()
            .is_some_and(|(stated, _)| stated != format!("{:08x}", whole.sum()).as_bytes())
        {
            let why = "its checksum is wrong, so it has changed since it was written";
            return Err(error!(Data, "{}: this file is damaged: {why}", self.path.display()));
        }
        Ok(())
    }

    /// Checks the checksum, if the file has one, and keeps nothing.
    pub fn verify(&self) -> Result<()> {
        let (mut crc, checked) =
            (self.after_header(), self.checksum.as_ref().map_or(0..0, |_| self.data.clone()));
        self.stream(checked, &mut |chunk| {
            crc.update(chunk);
            Ok(())
        })?;
        self.compare(&crc)
    }

    /// Reads all tensors, and checks the checksum on the way.
    pub fn contents(&self) -> Result<Contents> {
        let mut infos = Vec::from_iter(&self.tensors);
        infos.sort_by_key(|(_, info)| info.data_offsets);
        let (mut tensors, mut crc) = (BTreeMap::new(), self.after_header());
        for (name, _) in infos {
            tensors.insert(name.clone(), self.tensor(name, Device::CPU, &mut |chunk| crc.update(chunk))?);
        }
        self.compare(&crc)?;
        Ok(Contents { tensors, metadata: self.metadata.clone(), is_checked: self.is_checked() })
    }
}

/// Reads a whole file.
pub(crate) fn read(path: &Path) -> Result<Contents> {
    Reader::open(path)?.contents()
}

/// One tensor's place in a file's data.
pub(crate) struct Entry {
    pub name: String,
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub bytes: Range<usize>,
}

/// Takes the data of a file, in order, in chunks that split no element.
pub(crate) type Sink<'a> = dyn FnMut(&[u8]) -> Result<()> + 'a;

/// Puts `tensors` in the order of a file, where wider types come first so that all are aligned.
pub(crate) fn lay_out(mut tensors: Vec<(String, Tensor)>) -> (Vec<Entry>, Vec<Tensor>) {
    tensors.sort_by_cached_key(|(name, tensor)| (Reverse(tensor.dtype().size()), name.clone()));
    let mut end = 0;
    let place = |(name, tensor): (String, Tensor)| {
        let (start, dtype) = (end, tensor.dtype());
        end += tensor.len() * dtype.size();
        (Entry { name, dtype, shape: tensor.shape().to_vec(), bytes: start..end }, tensor)
    };
    tensors.into_iter().map(place).unzip()
}

/// Reads `tensors` from their devices into `sink`.
pub(crate) fn write_tensors(tensors: &[Tensor], sink: &mut Sink) -> Result<()> {
    for tensor in tensors {
        let (len, flat) = (tensor.len(), tensor.reshape([tensor.len()])?);
        for start in (0..len).step_by(CHUNK) {
            sink(&flat.slice(0, start..len.min(start + CHUNK))?.to_bytes()?)?;
        }
    }
    Ok(())
}

/// Replaces the file at `path`, or leaves it alone on a failure. `data` gives the bytes of `entries`.
pub(crate) fn write(
    path: &Path,
    metadata: &[(&str, &str)],
    entries: &[Entry],
    data: impl FnOnce(&mut Sink) -> Result<()>,
) -> Result<()> {
    let mut header = format!("{OPENING}{BLANK}\"");
    for &(key, value) in metadata {
        header += &format!(",{}:{}", Value::from(key), Value::from(value));
    }
    header.push('}');
    let mut seen = HashSet::from([METADATA]);
    for Entry { name, dtype, shape, bytes } in entries {
        ensure!(
            seen.insert(name),
            "{}: cannot save {name}, since the file has that name already",
            path.display()
        );
        let stored = TYPES.iter().find(|(own, _)| own == dtype).map(|(_, stored)| stored);
        let stored = stored.ok_or_else(|| error!(Invalid, "cannot save {name}, whose type is {dtype}"))?;
        let info = json!({"dtype": stored, "shape": shape, "data_offsets": [bytes.start, bytes.end]});
        header += &format!(",{}:{info}", Value::from(name.as_str()));
    }
    header.push('}');
    header += &" ".repeat(header.len().next_multiple_of(8) - header.len());
    ensure!(
        header.len() as u64 <= LONGEST_HEADER,
        "{}: the names and metadata are too long to save",
        path.display()
    );

    let failed = |cause: io::Error| Error::io(path, &cause);
    durable::replace(path, |file| {
        let (mut file, mut crc) = (BufWriter::new(file), Crc::new());
        let mut sink = |bytes: &[u8]| {
            crc.update(bytes);
            file.write_all(bytes).map_err(failed)
        };
        sink(&(header.len() as u64).to_le_bytes())?;
        sink(header.as_bytes())?;
        data(&mut sink)?;
        file.seek(SeekFrom::Start(8 + OPENING.len() as u64)).map_err(failed)?;
        write!(file, "{:08x}", crc.sum()).and_then(|()| file.flush()).map_err(failed)
    })
}
