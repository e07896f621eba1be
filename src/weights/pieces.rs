//! Tensors that lie in pieces in several files, as sharded ranks write them. Each file has a vector under the tensor's name,
//! and those join in the order of the files to its elements, in the order in which they lay in memory.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};

use hotloop_hl::error;
use hotloop_math::collective::ShardLayout;
use serde::{Deserialize, Serialize};

use super::file::Reader;
use super::stored::StoredType;
use crate::{DType, Device, Result, Tensor, View};

/// What it takes to join the pieces.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Index {
    pub files: usize,
    tensors: BTreeMap<String, Whole>,
}

#[derive(Serialize, Deserialize)]
struct Whole {
    shape: Vec<usize>,
    /// The axes, from the outermost in memory.
    order: Vec<usize>,
}

/// One rank's tensors, on their way to files.
#[derive(Default)]
pub(crate) struct Collected {
    pub whole: Vec<(String, Tensor)>,
    pub shards: Vec<(String, Tensor)>,
    pub index: Index,
}

impl Collected {
    /// Adds `tensor`, which is a shard if it has a `layout`.
    pub fn push(&mut self, name: String, tensor: Tensor, layout: Option<&ShardLayout>) {
        let Some(whole) = layout.map(ShardLayout::whole) else { return self.whole.push((name, tensor)) };
        self.index
            .tensors
            .insert(name.clone(), Whole { shape: whole.shape().to_vec(), order: whole.order().to_vec() });
        self.shards.push((name, tensor));
    }
}

/// Zeros that take no memory.
pub(crate) fn stand_in(dtype: DType, shape: &[usize]) -> Result<Tensor> {
    Tensor::from_bytes(&vec![0; dtype.size()], dtype, [], Device::CPU)?.broadcast_to(shape)
}

/// The files, of which only the headers are in memory.
#[derive(Default)]
pub(crate) struct Pieces {
    files: Vec<Reader>,
    /// How each tensor lay in memory.
    views: BTreeMap<String, View>,
}

impl Pieces {
    /// Opens the files at `paths`, and checks that they hold what the `index` in the file `source` says.
    pub fn open(source: &Path, index: &Index, paths: impl Iterator<Item = PathBuf>) -> Result<Pieces> {
        let (files, mut views) =
            (paths.map(|path| Reader::open(&path)).collect::<Result<Vec<_>>>()?, BTreeMap::new());
        for (name, Whole { shape, order }) in &index.tensors {
            let misfit = || error!(Data, "{}: the shards of {name} do not fit together", source.display());
            let infos = files.iter().map(|file| file.tensors.get(name)).collect::<Option<Vec<_>>>();
            let infos =
                infos.filter(|all| all.iter().all(|own| own.shape.len() == 1 && own.dtype == all[0].dtype));
            let infos = infos.filter(|all| !all.is_empty()).ok_or_else(misfit)?;
            let dtype = StoredType::new(source, name, infos[0].dtype)?.dtype;
            let view = View::in_order(dtype, shape, order).map_err(|_| misfit())?;
            if view.len() != infos.iter().map(|own| own.shape[0]).sum::<usize>() {
                return Err(misfit());
            }
            views.insert(name.clone(), view);
        }
        Ok(Pieces { files, views })
    }

    /// Reads every file through, for its checksum. `accepts` says whether the metadata is that of the file with this number.
    pub fn verify(&self, accepts: impl Fn(usize, &BTreeMap<String, String>) -> bool) -> Result<()> {
        for (number, file) in self.files.iter().enumerate() {
            if !(file.is_checked() && accepts(number, &file.metadata)) {
                return Err(error!(
                    Data,
                    "{}: this file is damaged, or is of another checkpoint",
                    file.path.display()
                ));
            }
            file.verify()?;
        }
        Ok(())
    }

    /// A [`stand_in`] for each tensor.
    pub fn stand_ins(&self) -> Result<Vec<(String, Tensor)>> {
        self.views
            .iter()
            .map(|(name, view)| Ok((name.clone(), stand_in(view.dtype(), view.shape())?)))
            .collect()
    }

    /// The tensor called `name` on the host, or with a `layout` this rank's shard of it. None if there is no such tensor.
    pub fn read(&self, name: &str, layout: Option<&ShardLayout>) -> Result<Option<Tensor>> {
        let Some(view) = self.views.get(name) else { return Ok(None) };
        if let Some(layout) = layout.filter(|own| own.whole().has_layout_of(view)) {
            return self.elements(name, layout.range()).map(Some);
        }
        let order = view.order();
        let stored = Vec::from_iter(order.iter().map(|&axis| view.shape()[axis]));
        let mut places = vec![0; order.len()];
        order.iter().enumerate().for_each(|(place, &axis)| places[axis] = place);
        let whole = self.elements(name, 0..view.len())?.reshape(stored)?.permute(&places[..])?;
        layout.into_iter().try_fold(whole, |whole, layout| layout.own(&whole)).map(Some)
    }

    /// It reads only the pieces that hold any of `range`.
    fn elements(&self, name: &str, range: Range<usize>) -> Result<Tensor> {
        let (mut parts, mut end) = (vec![stand_in(self.views[name].dtype(), &[0])?], 0);
        for file in &self.files {
            let start = end;
            end += file.tensors[name].shape[0];
            if start.max(range.start) < end.min(range.end) {
                let piece = file.tensor(name, Device::CPU, &mut |_| ())?;
                parts.push(piece.slice(0, range.start.saturating_sub(start)..end.min(range.end) - start)?);
            }
        }
        if let [_, only] = &parts[..] { Ok(only.clone()) } else { Tensor::concat(&parts, 0) }
    }
}
