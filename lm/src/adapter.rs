//! LoRA adapters, and their files as `peft` has them.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use hotloop::{DType, Param, Result, Tensor, WeightFiles};
use serde_json::{Value, json};

use crate::config::{Config, Family};
use crate::error::listed;
use crate::folder::{self, Folder};
use crate::json::Settings;

pub const CONFIG: &str = "adapter_config.json";
pub const WEIGHTS: &str = "adapter_model.safetensors";
/// The parameters of one adapted layer.
pub const MATRICES: [&str; 2] = ["lora_A.weight", "lora_B.weight"];
/// What `peft` puts before the model's own names.
const PREFIX: &str = "base_model.model.";

/// Keys that no result depends on. Those that choose layers are among them, since the tensors show the choice.
const INERT: &[&str] = &[
    "auto_mapping",
    "base_model_name_or_path",
    "ensure_weight_tying",
    "eva_config",
    "exclude_modules",
    "fan_in_fan_out",
    "inference_mode",
    "layers_pattern",
    "layers_to_transform",
    "megatron_core",
    "peft_version",
    "qalora_group_size",
    "revision",
    "runtime_config",
    "target_modules",
    "task_type",
];

/// The settings of LoRA on every projection of every block.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct LoraConfig {
    pub(crate) rank: usize,
    alpha: f64,
    pub(crate) dropout: f64,
    /// Whether alpha is divided by the root of the rank, as rsLoRA does.
    is_stabilized: bool,
}

impl LoraConfig {
    /// With an alpha of 32, at which one learning rate suits all ranks, and no dropout.
    pub fn new(rank: usize) -> LoraConfig {
        LoraConfig { rank, alpha: 32.0, dropout: 0.0, is_stabilized: false }
    }

    /// Scales each layer's change by `alpha` over the rank.
    pub fn alpha(self, alpha: f64) -> LoraConfig {
        LoraConfig { alpha, ..self }
    }

    /// Sets the probability of dropout on each change's input.
    pub fn dropout(self, dropout: f64) -> LoraConfig {
        LoraConfig { dropout, ..self }
    }

    pub(crate) fn scale(&self) -> f64 {
        self.alpha / if self.is_stabilized { (self.rank as f64).sqrt() } else { self.rank as f64 }
    }

    fn read(settings: &Settings) -> Result<LoraConfig> {
        if settings.required::<String>("peft_type")? != "LORA" {
            return Err(settings.unsupported("peft_type", "; it has LORA"));
        }
        if settings.or("bias", "none".to_owned())? != "none" {
            return Err(settings.unsupported("bias", ""));
        }
        // The other ways to start, such as PiSSA, also change the base.
        let start = settings.or("init_lora_weights", Value::Bool(true))?;
        if !(start.is_boolean() || ["gaussian", "eva", "orthogonal"].iter().any(|plain| start == *plain)) {
            return Err(settings.unsupported("init_lora_weights", ""));
        }
        let config = LoraConfig {
            rank: settings.positive("r", Some(8))?,
            alpha: settings.or("lora_alpha", 8.0)?,
            dropout: settings.or("lora_dropout", 0.0)?,
            is_stabilized: settings.or("use_rslora", false)?,
        };
        match settings.unasked().into_iter().find(|key| !INERT.contains(key)) {
            Some(key) => Err(settings.unsupported(key, "")),
            None => Ok(config),
        }
    }
}

impl std::fmt::Display for LoraConfig {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "rank {}, scale {} and dropout {}", self.rank, self.scale(), self.dropout)
    }
}

/// A new adapter, or a stored one.
#[derive(Clone)]
pub(crate) struct Adapter {
    pub config: LoraConfig,
    files: Option<Arc<WeightFiles>>,
}

impl Adapter {
    pub fn new(config: LoraConfig) -> Result<Adapter> {
        ensure!(config.alpha.is_finite(), "LoRA's alpha is {}", config.alpha);
        Ok(Adapter { config, files: None })
    }

    pub fn open(folder: &Folder) -> Result<Adapter> {
        if !folder.path().join(CONFIG).exists() {
            return Err(error!(Data, "{}: this is not an adapter: it has no {CONFIG}", folder.name()));
        }
        let config = LoraConfig::read(&Settings::read(&folder.path().join(CONFIG))?)?;
        let files = WeightFiles::open(folder.path().join(WEIGHTS))?;
        if files.names().next().is_none() {
            return Err(error!(Data, "{}: the adapter has no tensors", files.source()));
        }
        Ok(Adapter { config, files: Some(Arc::new(files)) })
    }

    pub fn is_stored(&self) -> bool {
        self.files.is_some()
    }

    /// Whether the projection at `path` has a change.
    pub fn adapts(&self, path: &str) -> bool {
        self.files
            .as_ref()
            .is_none_or(|files| files.shape(&format!("{PREFIX}{path}.{}", MATRICES[0])).is_some())
    }

    /// The paths of the layers that a stored adapter changes.
    pub fn paths(&self) -> impl Iterator<Item = &str> {
        let names = self.files.iter().flat_map(|files| files.names());
        names.filter_map(|name| name.strip_prefix(PREFIX)?.strip_suffix(MATRICES[0])?.strip_suffix('.'))
    }

    /// The stored value of the parameter `name`, which has `shape`.
    pub fn read(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        let files =
            self.files.as_ref().ok_or_else(|| error!(Invalid, "a new adapter has no stored {name}"))?;
        let tensor = files.read(&format!("{PREFIX}{name}"))?;
        if tensor.shape() != shape {
            let problem = format!("{name} has shape {:?}, not {shape:?}", tensor.shape());
            return Err(error!(Data, "{}: the adapter does not fit the model: {problem}", files.source()));
        }
        tensor.cast(DType::F32)
    }

    /// Fails if a stored tensor is not among the `parameters`.
    pub fn check_all_used<'a>(&self, parameters: impl Iterator<Item = &'a str>) -> Result<()> {
        let Some(files) = &self.files else { return Ok(()) };
        let used = BTreeSet::from_iter(parameters.map(|name| format!("{PREFIX}{name}")));
        let extra = Vec::from_iter(files.names().filter(|name| !used.contains(*name)));
        if !extra.is_empty() {
            let problem = format!("the projections of its blocks have no place for {}", listed(extra));
            return Err(error!(Data, "{}: the adapter does not fit the model: {problem}", files.source()));
        }
        Ok(())
    }

    /// Writes a folder that `peft` loads over the `base` model.
    pub fn write(
        &self,
        out: &Path,
        parameters: &[(String, Param)],
        model: &Config,
        base: Option<&Folder>,
    ) -> Result<()> {
        folder::create(out, base)?;
        let shapes = Vec::from_iter(
            parameters.iter().map(|(name, own)| (format!("{PREFIX}{name}"), own.shape().to_vec())),
        );
        let values = parameters.iter().map(|(_, own)| own.master()).collect::<Result<Vec<_>>>()?;
        let mut values = values.into_iter();
        let next =
            |name: &str, _: &[usize]| values.next().ok_or_else(|| error!(Invalid, "{name} has no value"));
        WeightFiles::write(out.join(WEIGHTS), DType::F32, &shapes, next)?;

        // `peft` takes a last name for that layer in every block. A stored adapter may have fewer.
        let paths =
            parameters.iter().filter_map(|(name, _)| name.strip_suffix(MATRICES[0])?.strip_suffix('.'));
        let targets = BTreeSet::from_iter(paths.map(|path| match self.is_stored() {
            true => path,
            false => path.rsplit('.').next().unwrap_or(path),
        }));
        let LoraConfig { rank, alpha, dropout, is_stabilized } = self.config;
        let config = json!({
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base.map(Folder::name),
            "r": rank,
            "lora_alpha": if alpha.fract() == 0.0 { json!(alpha as i64) } else { json!(alpha) },
            "lora_dropout": dropout,
            "use_rslora": is_stabilized,
            "target_modules": targets,
            "fan_in_fan_out": model.family == Family::Gpt2,
            "bias": "none",
            "inference_mode": true,
        });
        folder::write_json(&out.join(CONFIG), &config)
    }
}
