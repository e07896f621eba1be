//! Reading and writing safetensors files, a chunk at a time.
//!
//! The `safetensors` crate checks the headers that are read. Its writer orders metadata by hash and needs every
//! tensor on the host at once, so headers are written here: equal tensors give equal bytes.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};
use std::fmt;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, SeekFrom, Write};
use std::path::Path;

use flate2::Crc;
use hotloop_hl::{ensure, error};
use safetensors::Dtype;
use safetensors::tensor::Metadata;
use serde::de::{self, Deserialize, Deserializer, IgnoredAny, MapAccess, Visitor};
use serde_json::{Value, json};

use crate::{DType, Device, Error, Result, Tensor, durable};

/// How each header that is written here begins. Eight hexadecimal digits follow: the CRC-32 of the whole file,
/// with zeros in their place.
const OPENING: &str = r#"{"__metadata__":{"hotloop_crc32":""#;
const METADATA: &str = "__metadata__";
const BLANK: &str = "00000000";
/// The limit of the format's own reader.
const LONGEST_HEADER: u64 = 100_000_000;
/// The most bytes that are handled at once.
pub(crate) const CHUNK: usize = 1 << 20;

const TYPES: [(DType, Dtype); 9] = [
    (DType::Bool, Dtype::BOOL),
    (DType::U8, Dtype::U8),
    (DType::I8, Dtype::I8),
    (DType::U16, Dtype::U16),
    (DType::I32, Dtype::I32),
    (DType::I64, Dtype::I64),
    (DType::F16, Dtype::F16),
    (DType::Bf16, Dtype::BF16),
    (DType::F32, Dtype::F32),
];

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
    /// The one that is written. All from 1 on are read.
    pub version: u32,
    /// What messages call such a file.
    pub what: &'static str,
}

impl Format {
    /// Whether the file says that it has this format. A later version of it is an error.
    pub fn describes(&self, path: &Path, contents: &Contents) -> Result<bool> {
        let Format { key, version, what } = *self;
        match contents.metadata.get(key) {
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

/// Turns little-endian f64 into f32, in place. The error is a finite value that would become infinite.
fn f64_to_f32(bytes: &mut Vec<u8>) -> Result<(), f64> {
    for index in 0..bytes.len() / 8 {
        let value = f64::from_le_bytes(bytes.as_chunks().0[index]);
        if value.is_finite() && !(value as f32).is_finite() {
            return Err(value);
        }
        bytes.as_chunks_mut().0[index] = (value as f32).to_le_bytes();
    }
    bytes.truncate(bytes.len() / 2);
    Ok(())
}

/// Reads a file. A damaged one is an error of kind `Data`.
pub(crate) fn read(path: &Path) -> Result<Contents> {
    let failed = |cause: io::Error| Error::io(path, &cause);
    let broken =
        |why: String| error!(Data, "{}: this is not a whole safetensors file: {why}", path.display());
    let file = File::open(path).map_err(failed)?;
    let (len, mut file) = (file.metadata().map_err(failed)?.len(), BufReader::new(file));
    let mut next = |count: u64, bytes: &mut Vec<u8>| {
        bytes.clear();
        let no_room = |_| error!(OutOfMemory, "{}: the host has no room for {count} bytes", path.display());
        bytes.try_reserve_exact(count as usize).map_err(no_room)?;
        let found = file.by_ref().take(count).read_to_end(bytes).map_err(failed)?;
        if (found as u64) < count { Err(broken(format!("it ends after {len} bytes"))) } else { Ok(()) }
    };

    let (mut bytes, mut crc) = (Vec::new(), Crc::new());
    next(8, &mut bytes)?;
    crc.update(&bytes);
    let header_len = u64::from_le_bytes(bytes.as_chunks().0[0]);
    if header_len > len.saturating_sub(8).min(LONGEST_HEADER) {
        return Err(broken(match bytes[..] {
            [b'P', b'K', 3, 4, ..] => "it is a zip archive, as torch.save and numpy.savez write".into(),
            [0x1F, 0x8B, 8, ..] => "it is compressed with gzip".into(),
            _ => format!("it has {len} bytes, and claims a header of {header_len}"),
        }));
    }
    next(header_len, &mut bytes)?;
    let header: Metadata = serde_json::from_slice(&bytes)
        .and_then(|Unique| serde_json::from_slice(&bytes))
        .map_err(|cause| broken(format!("its header is wrong: {cause}")))?;
    let claimed = (header.data_len() as u64).saturating_add(8 + header_len);
    if claimed != len {
        return Err(broken(format!("it has {len} bytes, and its header describes {claimed}")));
    }
    let digits = bytes.strip_prefix(OPENING.as_bytes()).and_then(|rest| rest.get(..BLANK.len()));
    let stored = digits.map(<[u8]>::to_vec);
    if stored.is_some() {
        bytes[OPENING.len()..][..BLANK.len()].copy_from_slice(BLANK.as_bytes());
    }
    crc.update(&bytes);

    let mut infos = Vec::from_iter(header.tensors());
    infos.sort_by_key(|(_, info)| info.data_offsets);
    let mut tensors = BTreeMap::new();
    for (name, info) in infos {
        next((info.data_offsets.1 - info.data_offsets.0) as u64, &mut bytes)?;
        crc.update(&bytes);
        let dtype = match TYPES.iter().find(|(_, stored)| *stored == info.dtype) {
            Some((dtype, _)) => *dtype,
            None if info.dtype == Dtype::F64 => {
                f64_to_f32(&mut bytes).map_err(|value| {
                    error!(Data, "{}: {name} holds {value:e}, which is too large for an f32", path.display())
                })?;
                DType::F32
            }
            None => {
                let (path, dtype) = (path.display(), info.dtype);
                return Err(error!(Data, "{path}: {name} has the type {dtype}, which Hotloop does not read"));
            }
        };
        let tensor = Tensor::from_bytes(&bytes, dtype, &info.shape, Device::CPU).map_err(|cause| {
            let is_memory = cause.kind() == crate::ErrorKind::OutOfMemory;
            if is_memory { cause } else { broken(format!("{name}: {}", cause.message())) }
        })?;
        tensors.insert(name, tensor);
    }
    if stored.as_ref().is_some_and(|stored| stored != format!("{:08x}", crc.sum()).as_bytes()) {
        let why = "its checksum is wrong, so it has changed since it was written";
        return Err(error!(Data, "{}: this file is damaged: {why}", path.display()));
    }
    let metadata = header.metadata().clone().into_iter().flatten().collect();
    Ok(Contents { tensors, metadata, is_checked: stored.is_some() })
}

/// One tensor's place in a file's data.
pub(crate) struct Entry {
    pub name: String,
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub bytes: std::ops::Range<usize>,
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
