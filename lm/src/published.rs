//! A model's weights as `transformers` stores them: their names and layouts, and the files that go with them.

use std::collections::HashSet;
use std::path::Path;

use hotloop::{DType, Result, Tensor, WeightFiles};

use crate::config::fp8::{self, Fp8Scales};
use crate::config::{Config, Family};
use crate::decoder::{HEAD, paths};
use crate::error::listed;
use crate::folder::{self, COMPANIONS, Folder};
use crate::json::Settings;

/// Whether the parameter is a matrix of GPT-2's blocks, which are stored as `[inputs, outputs]`.
pub fn is_transposed(family: Family, name: &str, shape: &[usize]) -> bool {
    family == Family::Gpt2 && shape.len() == 2 && name.starts_with(paths(family)[1])
}

/// Whether the tensor is a table that follows from the config, which older versions of `transformers` stored.
fn is_derived(name: &str, shape: &[usize]) -> bool {
    let is_mask = name.ends_with(".attn.bias") && shape.len() == 4 || name.ends_with(".attn.masked_bias");
    is_mask || name.ends_with(".rotary_emb.inv_freq")
}

/// The stored weights of a model, by the names of its parameters.
pub struct Published {
    pub files: WeightFiles,
    family: Family,
    scales: Option<Fp8Scales>,
    /// The two names of a tied embedding.
    tied: Option<[String; 2]>,
}

impl Published {
    pub fn open(folder: &Folder, config: &Config) -> Result<Published> {
        let names = [paths(config.family)[0], HEAD].map(|path| format!("{path}.weight"));
        Ok(Published {
            files: WeightFiles::open(folder.path())?,
            family: config.family,
            scales: Fp8Scales::read(&Settings::new("config.json".to_owned(), config.json.clone()))?,
            tied: config.is_tied.then_some(names),
        })
    }

    /// The stored name of a parameter. A model that was saved with no head lacks the first part of each.
    pub fn stored_name<'a>(&'a self, name: &'a str) -> Option<&'a str> {
        let twin = self.tied.as_ref().filter(|[embedding, _]| embedding == name).map(|[_, head]| &**head);
        let short = name.strip_prefix("model.").or(name.strip_prefix("transformer."));
        [Some(name), short, twin].into_iter().flatten().find(|name| self.files.shape(name).is_some())
    }

    /// The floats that are `stored` under this name, times any scales that they have.
    pub fn values(&self, stored: &str) -> Result<Tensor> {
        let tensor = self.files.read(stored)?;
        if !tensor.dtype().is_float() {
            return Err(self.misfit(format!("{stored} holds {}, not floats", tensor.dtype())));
        }
        let (Some(layout), source) = (self.scales, self.files.source()) else { return Ok(tensor) };
        let names = fp8::SUFFIXES.map(|suffix| format!("{stored}{suffix}"));
        let name = match &Vec::from_iter(names.iter().filter(|name| self.files.shape(name).is_some()))[..] {
            [] if !self.files.is_fp8(stored) => return Ok(tensor),
            [name] => *name,
            _ => {
                return Err(error!(
                    Data,
                    "{source}: {stored} needs its scales in one of {}",
                    names.join(" and ")
                ));
            }
        };
        let scales = self.files.read(name)?;
        let weights =
            scales.dtype().is_float().then(|| layout.apply(&tensor, &scales)).transpose()?.flatten();
        weights.ok_or_else(|| error!(Data, "{source}: {name}, {scales:?}, does not fit {stored}, {tensor:?}"))
    }

    /// The stored name of the parameter `name`, if that tensor has the parameter's `shape`.
    pub fn find<'a>(&'a self, name: &'a str, shape: &[usize]) -> Result<&'a str> {
        let stored = self.stored_name(name).ok_or_else(|| self.misfit(format!("{name} is missing")))?;
        let wanted = if is_transposed(self.family, name, shape) { &[shape[1], shape[0]] } else { shape };
        match self.files.shape(stored).filter(|found| *found != wanted) {
            Some(found) => Err(self.misfit(format!("{stored} has shape {found:?}, not {wanted:?}"))),
            None => Ok(stored),
        }
    }

    fn misfit(&self, problem: String) -> hotloop::Error {
        error!(Data, "{}: the weights do not fit config.json: {problem}", self.files.source())
    }

    /// The value of the parameter `name`, which has `shape`.
    pub fn read(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        let tensor = self.values(self.find(name, shape)?)?;
        if is_transposed(self.family, name, shape) { tensor.t()?.contiguous() } else { Ok(tensor) }
    }

    /// Fails if a stored tensor is not among the `parameters`.
    pub fn check_all_used<'a>(&self, parameters: impl Iterator<Item = &'a str>) -> Result<()> {
        let mut used = HashSet::<String>::from_iter(
            parameters.filter_map(|name| Some(self.stored_name(name)?.to_owned())),
        );
        let source = self.files.source();
        if let Some([embedding, head]) = &self.tied
            && let (Some(embedding), Some(_)) = (self.stored_name(embedding), self.files.shape(head))
            && used.insert(head.clone())
        {
            let [first, second] = [self.files.read(embedding)?, self.files.read(head)?];
            if first.shape() != second.shape() || first.ne(&second)?.sum()?.item::<i64>()? > 0 {
                return Err(error!(
                    Data,
                    "{source}: {embedding} and {head} differ, but tie_word_embeddings is true"
                ));
            }
        }
        let extra = Vec::from_iter(self.tensors().map(|(name, _)| name).filter(|name| !used.contains(*name)));
        if !extra.is_empty() {
            return Err(self.misfit(format!("it has no place for {}", listed(extra))));
        }
        Ok(())
    }

    /// The stored names and shapes, but for derived tables and scales.
    pub fn tensors(&self) -> impl Iterator<Item = (&str, &[usize])> {
        let all = self.files.names().filter_map(|name| Some((name, self.files.shape(name)?)));
        all.filter(|(name, shape)| {
            !(is_derived(name, shape) || self.scales.is_some() && Fp8Scales::is_scale(name))
        })
    }
}

/// Writes a folder that `transformers` loads. The tokenizer's files are copied from `source`.
pub fn write(
    out: &Path,
    config: &Config,
    source: Option<&Folder>,
    dtype: DType,
    shapes: &[(String, Vec<usize>)],
    make: impl FnMut(&str, &[usize]) -> Result<Tensor>,
) -> Result<()> {
    let type_name = match dtype {
        DType::F32 => "float32",
        DType::Bf16 => "bfloat16",
        DType::F16 => "float16",
        _ => return Err(error!(Invalid, "a model's weights are floats, not {dtype}")),
    };
    folder::create(out, source)?;
    WeightFiles::write(out.join(folder::WHOLE), dtype, shapes, make)?;
    for name in COMPANIONS {
        if let Some(path) = source.map(|source| source.path().join(name)).filter(|path| path.exists()) {
            let bytes = std::fs::read(&path).map_err(|cause| hotloop::Error::io(&path, &cause))?;
            folder::replace(&out.join(name), &mut &bytes[..])?;
        }
    }
    let mut json = config.json.clone();
    json.shift_remove(fp8::KEY);
    json.entry("torch_dtype").and_modify(|old| *old = type_name.into());
    json.insert("dtype".to_owned(), type_name.into());
    folder::write_json(&out.join("config.json"), &json.into())
}
