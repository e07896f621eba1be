//! Weights that stay on the disk until a tensor is asked for: one file, or the shards of an index.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use hotloop_hl::{ensure, error};
use serde_json::Value;

use super::FORMAT;
use super::file::{self, Entry, Reader};
use crate::{DType, Error, Result, Tensor, Worker};

const WHOLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

/// Safetensors files of which only the headers are in memory, for weights that are too large for the host.
///
/// ```
/// use hotloop::{DType, Tensor, WeightFiles};
///
/// # let folder = tempfile::tempdir().unwrap();
/// # let folder = folder.path();
/// let shapes = [("first".to_owned(), vec![2, 3]), ("second".to_owned(), vec![4])];
/// WeightFiles::write(folder.join("model.safetensors"), DType::Bf16, &shapes, |_, shape| {
///     Tensor::ones(shape, DType::F32)
/// })?;
/// let files = WeightFiles::open(folder)?;
/// assert_eq!(files.shape("first"), Some(&[2, 3][..]));
/// assert_eq!(files.read("second")?.sum()?.item::<f32>()?, 4.0);
/// # Ok::<(), hotloop::Error>(())
/// ```
#[derive(derive_more::Debug)]
#[debug("{} tensors in {source}", places.len())]
pub struct WeightFiles {
    source: String,
    pub(super) shards: Vec<Reader>,
    /// The shard that has each tensor.
    places: BTreeMap<String, usize>,
}

/// The file that stands for a model's folder.
fn entry_point(folder: &Path) -> Result<PathBuf> {
    if let Some(found) = [WHOLE, INDEX].map(|name| folder.join(name)).into_iter().find(|path| path.exists()) {
        return Ok(found);
    }
    let is_pickled =
        ["pytorch_model.bin", "pytorch_model.bin.index.json"].iter().any(|name| folder.join(name).exists());
    let advice =
        if is_pickled { "; pytorch_model.bin is a pickle, so save the model as safetensors" } else { "" };
    Err(error!(Data, "{}: this folder has neither {WHOLE} nor {INDEX}{advice}", folder.display()))
}

/// The file of each tensor.
fn read_index(path: &Path) -> Result<BTreeMap<String, PathBuf>> {
    let bytes = std::fs::read(path).map_err(|cause| Error::io(path, &cause))?;
    let wrong = |why: &dyn std::fmt::Display| {
        error!(Data, "{}: this is not an index of weights: {why}", path.display())
    };
    let index: Value = serde_json::from_slice(bytes.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(&bytes))
        .map_err(|cause| wrong(&cause))?;
    let files = index["weight_map"].as_object().ok_or_else(|| wrong(&"it has no weight_map"))?;
    let beside = |(name, file): (&String, &Value)| {
        let file = file.as_str().filter(|file| Path::new(file).file_name().is_some_and(|own| own == *file));
        let file = file.ok_or_else(|| wrong(&format_args!("{name} is not in a file beside it")))?;
        Ok((name.clone(), path.with_file_name(file)))
    };
    files.iter().map(beside).collect()
}

impl WeightFiles {
    /// Opens a safetensors file, an index of shards such as `model.safetensors.index.json`, or a folder that holds
    /// that or `model.safetensors`. A file that Hotloop wrote is read through once, for its checksum.
    pub fn open(path: impl AsRef<Path>) -> Result<WeightFiles> {
        let files = WeightFiles::headers(path.as_ref())?;
        for shard in &files.shards {
            shard.verify()?;
            FORMAT.describes(&shard.path, &shard.metadata)?;
        }
        Ok(files)
    }

    pub(super) fn headers(path: &Path) -> Result<WeightFiles> {
        let source = path.display().to_string();
        let path = if path.is_dir() { entry_point(path)? } else { path.to_owned() };
        let index =
            path.extension().is_some_and(|end| end == "json").then(|| read_index(&path)).transpose()?;
        let paths = index.as_ref().map_or(BTreeSet::from([&path]), |index| index.values().collect());
        let shards = paths.into_iter().map(|path| Reader::open(path)).collect::<Result<Vec<_>>>()?;
        let mut places = BTreeMap::new();
        for (place, shard) in shards.iter().enumerate() {
            for name in shard.tensors.keys() {
                if let Some(earlier) = places.insert(name.clone(), place) {
                    let [earlier, later] = [&shards[earlier], shard].map(|shard| shard.path.display());
                    return Err(error!(Data, "{name} is in both {earlier} and {later}"));
                }
            }
        }
        if let Some((name, file)) = index.iter().flatten().find(|(name, _)| !places.contains_key(*name)) {
            return Err(error!(
                Data,
                "{}: {name} is missing, though the index places it here",
                file.display()
            ));
        }
        Ok(WeightFiles { source, shards, places })
    }

    /// The path that was opened, for messages.
    pub fn source(&self) -> &str {
        &self.source
    }

    /// The tensors' names, in order.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.places.keys().map(String::as_str)
    }

    /// The shape of the tensor called `name`, if there is one.
    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        Some(&self.shards[*self.places.get(name)?].tensors[name].shape)
    }

    /// Whether the tensor called `name` is stored as fp8 codes, which are read as bf16.
    pub fn is_fp8(&self, name: &str) -> bool {
        use safetensors::Dtype::{F8_E4M3, F8_E5M2};
        self.places
            .get(name)
            .is_some_and(|&place| matches!(self.shards[place].tensors[name].dtype, F8_E4M3 | F8_E5M2))
    }

    /// Reads one tensor onto the worker's device. Types become those of [`Weights::read`](crate::Weights::read).
    pub fn read(&self, name: &str) -> Result<Tensor> {
        let place =
            self.places.get(name).ok_or_else(|| error!(Data, "{}: {name} is missing", self.source))?;
        self.shards[*place].tensor(name, Worker::device(), &mut |_| ())
    }

    /// Writes one file with tensors of these names and shapes, as `dtype`. `make` is asked for one at a time. A
    /// failure leaves any older file whole.
    pub fn write(
        path: impl AsRef<Path>,
        dtype: DType,
        shapes: &[(String, Vec<usize>)],
        mut make: impl FnMut(&str, &[usize]) -> Result<Tensor>,
    ) -> Result<()> {
        let mut end = 0;
        let entries = Vec::from_iter(shapes.iter().cloned().map(|(name, shape)| {
            let start = end;
            end += shape.iter().product::<usize>() * dtype.size();
            Entry { name, dtype, shape, bytes: start..end }
        }));
        super::write(path.as_ref(), None, &entries, |sink| {
            shapes.iter().try_for_each(|(name, shape)| {
                let tensor = make(name, shape)?.detach().cast(dtype)?;
                ensure!(
                    tensor.shape() == shape,
                    "cannot save {name}: it has shape {:?}, not {shape:?}",
                    tensor.shape()
                );
                file::write_tensors(&[tensor], sink)
            })
        })
    }
}
