//! Named tensors from a safetensors file, and loading them into a model.

use std::collections::BTreeMap;
use std::path::Path;

use hotloop_hl::error;
use safetensors::{Dtype, SafeTensors};

use crate::{DType, Device, Error, Param, Params, Result, Tensor};

/// Tensors on the CPU, by name.
#[derive(Clone, Debug)]
pub struct Weights {
    source: String,
    tensors: BTreeMap<String, Tensor>,
}

impl Weights {
    /// Reads a safetensors file. f64 tensors become f32.
    pub fn read(path: impl AsRef<Path>) -> Result<Weights> {
        let (path, source) = (path.as_ref(), path.as_ref().display().to_string());
        let bytes = std::fs::read(path).map_err(|cause| Error::io(path, &cause))?;
        let file = SafeTensors::deserialize(&bytes)
            .map_err(|cause| error!(Data, "{source}: this is not a whole safetensors file: {cause}"))?;
        let mut tensors = BTreeMap::new();
        for (name, view) in file.iter() {
            let mut data = std::borrow::Cow::Borrowed(view.data());
            let dtype = match view.dtype() {
                Dtype::BOOL => DType::Bool,
                Dtype::U8 => DType::U8,
                Dtype::I8 => DType::I8,
                Dtype::U16 => DType::U16,
                Dtype::I32 => DType::I32,
                Dtype::I64 => DType::I64,
                Dtype::F16 => DType::F16,
                Dtype::BF16 => DType::BF16,
                Dtype::F32 => DType::F32,
                Dtype::F64 => {
                    data = data
                        .as_chunks()
                        .0
                        .iter()
                        .flat_map(|&value| (f64::from_le_bytes(value) as f32).to_le_bytes())
                        .collect();
                    DType::F32
                }
                other => {
                    return Err(error!(
                        Data,
                        "{source}: {name} has the type {other:?}, which Hotloop does not read"
                    ));
                }
            };
            tensors.insert(name.to_owned(), Tensor::from_bytes(&data, dtype, view.shape(), Device::CPU)?);
        }
        Ok(Weights { source, tensors })
    }

    /// Where the tensors came from, for messages.
    pub fn source(&self) -> &str {
        &self.source
    }

    /// The tensor called `name`.
    pub fn get(&self, name: &str) -> Option<&Tensor> {
        self.tensors.get(name)
    }

    /// The tensors, in the order of their names.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &Tensor)> {
        self.tensors.iter().map(|(name, tensor)| (name.as_str(), tensor))
    }

    /// Renames, changes or leaves out each tensor, to fit another program's weights to a model.
    pub fn map(
        &self,
        mut change: impl FnMut(&str, &Tensor) -> Result<Option<(String, Tensor)>>,
    ) -> Result<Weights> {
        let tensors = self
            .iter()
            .filter_map(|(name, tensor)| change(name, tensor).transpose())
            .collect::<Result<_>>()?;
        Ok(Weights { source: self.source.clone(), tensors })
    }
}

impl Params {
    /// Copies `weights` into the parameters and buffers below this path, whose names they have without it.
    ///
    /// Types are converted. A tied parameter needs only one of its names. If any tensor is missing, extra or
    /// of the wrong shape, the error lists them all, and nothing changes.
    pub fn load(&self, weights: &Weights) -> Result<()> {
        let (named, buffers, prefix) = (self.named(), self.buffers(), self.full_name("").len());
        let (mut problems, mut unused) = (Vec::new(), weights.tensors.clone());
        let mut take = |names: &[&str], shape: &[usize]| -> Result<Option<Tensor>> {
            let found: Vec<_> =
                names.iter().filter_map(|name| unused.remove_entry(&name[prefix..])).collect();
            let Some((name, tensor)) = found.first() else {
                problems.push(format!("{} is missing", &names[0][prefix..]));
                return Ok(None);
            };
            for (other, own) in &found {
                if own.shape() != shape {
                    problems.push(format!("{other} has shape {:?}, not {shape:?}", own.shape()));
                } else if other != name
                    && tensor.shape() == shape
                    && own.ne(tensor)?.sum()?.item::<i64>()? > 0
                {
                    problems.push(format!("{name} and {other} are tied, but differ"));
                }
            }
            Ok(Some(tensor.clone()))
        };
        let names_of = |param: &Param| {
            Vec::from_iter(
                named.iter().filter(|(_, own)| own.name() == param.name()).map(|(name, _)| name.as_str()),
            )
        };
        let params = self
            .all()
            .into_iter()
            .map(|param| Ok((take(&names_of(&param), param.shape())?, param)))
            .collect::<Result<Vec<_>>>()?;
        let states = buffers
            .iter()
            .map(|(name, state)| Ok((take(&[name], state.shape())?, state)))
            .collect::<Result<Vec<_>>>()?;
        problems.extend(unused.keys().map(|name| format!("{name} is not in the model")));
        if !problems.is_empty() {
            return Err(error!(
                Data,
                "{}: the weights do not fit the model: {}",
                weights.source,
                problems.join("; ")
            ));
        }

        for (tensor, param) in &params {
            tensor
                .iter()
                .try_for_each(|tensor| param.assign(&tensor.to_device(param.master_state().device())?))?;
        }
        states.iter().try_for_each(|(tensor, state)| {
            tensor.iter().try_for_each(|tensor| state.assign(&tensor.to_device(state.device())?))
        })
    }
}
