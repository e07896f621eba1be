//! Folding an adapter into its base model.

use std::collections::HashMap;
use std::path::Path;

use hotloop::{DType, Result};

use crate::adapter::{Adapter, MATRICES};
use crate::decoder::{self, paths};
use crate::published::{self, Published, is_transposed};
use crate::{Config, Folder};

/// Writes a model whose weights are those of `model` with the `adapter`'s changes, as `dtype`, into a folder that holds
/// no model's files yet. The weights pass through memory a tensor at a time.
///
/// The sums are made in f32. bf16 takes half the room, and rounds away changes below about 1/500 of a weight.
pub fn merge(model: &Folder, adapter: &Folder, out: impl AsRef<Path>, dtype: DType) -> Result<()> {
    let (out, config, adapter) = (out.as_ref(), Config::read(model)?, Adapter::open(adapter)?);
    Folder::check_vacant(out)?;
    let stored = Published::open(model, &config)?;
    let parameters = decoder::shapes(&config)?;
    parameters.iter().try_for_each(|(name, shape)| stored.find(name, shape).map(drop))?;
    stored.check_all_used(parameters.iter().map(|(name, _)| name.as_str()))?;
    // The adapted layers, by the stored names of their weights.
    let mut layers = HashMap::new();
    for path in adapter.paths().filter(|path| path.starts_with(paths(config.family)[1])) {
        let weight = format!("{path}.weight");
        let name = stored
            .stored_name(&weight)
            .filter(|name| stored.files.shape(name).is_some_and(|shape| shape.len() == 2));
        layers.extend(name.map(|name| (name.to_owned(), path)));
    }
    let used = Vec::from_iter(layers.values().flat_map(|path| MATRICES.map(|name| format!("{path}.{name}"))));
    adapter.check_all_used(used.iter().map(String::as_str))?;

    let shapes = Vec::from_iter(stored.tensors().map(|(name, shape)| (name.to_owned(), shape.to_vec())));
    published::write(out, &config, Some(model), dtype, &shapes, |name, shape| {
        let weight = stored.values(name)?;
        let Some(path) = layers.get(name) else { return Ok(weight) };
        let (rank, is_transposed) = (adapter.config.rank, is_transposed(config.family, path, shape));
        let [outputs, inputs] = if is_transposed { [shape[1], shape[0]] } else { [shape[0], shape[1]] };
        let a = adapter.read(&format!("{path}.{}", MATRICES[0]), &[rank, inputs])?;
        let change = adapter.read(&format!("{path}.{}", MATRICES[1]), &[outputs, rank])?.matmul(&a)?;
        let change = if is_transposed { change.t()? } else { change };
        weight.cast(DType::F32)?.scaled_add(1.0, &change, adapter.config.scale())
    })
}
