//! What a model's `config.json` says of its arithmetic. Defaults are those of `transformers`.

pub(crate) mod fp8;
mod gpt2;
mod llama;
mod rope;

use hotloop::{Result, Tensor};
pub(crate) use rope::Rope;

use crate::Folder;
use crate::error::listed;
use crate::json::Settings;

/// Keys that no result depends on, or that are read elsewhere.
const INERT: &[&str] = &[
    "attn_implementation",
    "bos_token_id",
    "cache_implementation",
    "dtype",
    "eos_token_id",
    "gradient_checkpointing",
    "hidden_act",
    "id2label",
    "initializer_range",
    "is_llama_config",
    "label2id",
    "max_window_layers",
    "n_ctx",
    "pad_token_id",
    "pretraining_tp",
    "reorder_and_upcast_attn",
    "sliding_window",
    "sliding_window_pattern",
    "sliding_window_size",
    "task_specific_params",
    "torch_dtype",
    "transformers.js_config",
    "transformers_version",
    "unk_token_id",
    "use_cache",
];

/// The architectures, by their `model_type`, with the class that `transformers` has for each.
const FAMILIES: [(&str, &str, Family); 7] = [
    ("llama", "LlamaForCausalLM", Family::Llama),
    ("mistral", "MistralForCausalLM", Family::Mistral),
    ("qwen2", "Qwen2ForCausalLM", Family::Qwen2),
    ("qwen3", "Qwen3ForCausalLM", Family::Qwen3),
    ("gemma2", "Gemma2ForCausalLM", Family::Gemma2),
    ("gemma3_text", "Gemma3ForCausalLM", Family::Gemma3),
    ("gpt2", "GPT2LMHeadModel", Family::Gpt2),
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Family {
    Llama,
    Mistral,
    Qwen2,
    Qwen3,
    Gemma2,
    Gemma3,
    Gpt2,
}

impl Family {
    /// Gemma scales its embeddings, adds 1 to its norms' weights, and has a norm after each branch too.
    pub fn is_gemma(self) -> bool {
        matches!(self, Family::Gemma2 | Family::Gemma3)
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Activation {
    Silu,
    Gelu,
    GeluTanh,
    Relu,
}

impl Activation {
    fn read(settings: &Settings, key: &str, default: &str) -> Result<Activation> {
        match &*settings.or(key, default.to_owned())? {
            "silu" | "swish" => Ok(Activation::Silu),
            "gelu" => Ok(Activation::Gelu),
            "gelu_new" | "gelu_fast" | "gelu_pytorch_tanh" => Ok(Activation::GeluTanh),
            "relu" => Ok(Activation::Relu),
            _ => Err(settings.unsupported(key, "")),
        }
    }

    pub fn apply(self, x: &Tensor) -> Result<Tensor> {
        match self {
            Activation::Silu => x.silu(),
            Activation::Gelu => x.gelu(),
            Activation::GeluTanh => x.gelu_tanh(),
            Activation::Relu => x.relu(),
        }
    }
}

/// What may differ from one layer's attention to the next.
#[derive(Clone, Debug)]
pub(crate) struct LayerConfig {
    /// What the scores are multiplied by.
    pub scale: f64,
    pub window: Option<usize>,
    /// RoPE's angle for each pair of elements, per position. With none, positions are learned.
    pub frequencies: Option<Vec<f32>>,
}

/// Which projections have a bias.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Biases {
    pub qkv: bool,
    pub output: bool,
    pub mlp: bool,
}

/// The probabilities of dropout in training.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Dropouts {
    pub embedding: f64,
    pub attention: f64,
    pub residual: f64,
}

/// A decoder's architecture and sizes: Llama 2 or 3, Mistral, Qwen2 or 3, Gemma 2 or 3, or GPT-2.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// How many different tokens there are.
    pub vocabulary: usize,
    /// The longest sequence.
    pub context: usize,
    /// The size of each position's vector.
    pub width: usize,
    pub(crate) family: Family,
    pub(crate) layers: Vec<LayerConfig>,
    pub(crate) heads: usize,
    pub(crate) key_heads: usize,
    pub(crate) head_size: usize,
    /// The inner width of each MLP.
    pub(crate) hidden: usize,
    pub(crate) activation: Activation,
    pub(crate) epsilon: f64,
    pub(crate) biases: Biases,
    pub(crate) dropouts: Dropouts,
    /// Whether the LM head is the embedding.
    pub(crate) is_tied: bool,
    pub(crate) score_cap: Option<f64>,
    pub(crate) logit_cap: Option<f64>,
    /// As it was read, to be saved with the weights.
    pub(crate) json: serde_json::Map<String, serde_json::Value>,
}

fn probability(settings: &Settings, key: &str, default: f64) -> Result<f64> {
    let value = settings.or(key, default)?;
    if (0.0..1.0).contains(&value) {
        Ok(value)
    } else {
        Err(settings.wrong(key, "it must be at least 0, and below 1"))
    }
}

/// A number of layers, within what a list of them can hold.
fn depth(settings: &Settings, key: &str, default: Option<usize>) -> Result<usize> {
    let layers = settings.positive(key, default)?;
    if layers <= 10_000 { Ok(layers) } else { Err(settings.wrong(key, "the most is 10000")) }
}

impl Config {
    /// Reads the folder's `config.json`. An architecture or a setting that is not implemented is an error that names it.
    /// A key that is not used gives a warning.
    pub fn read(folder: &Folder) -> Result<Config> {
        let config = folder.path().join("config.json");
        if !config.exists() && folder.path().join(crate::adapter::CONFIG).exists() {
            return Err(error!(
                Data,
                "{}: this is an adapter, not a model; give it beside its base model",
                folder.name()
            ));
        }
        let settings = Settings::read(&config)?;
        let config = Config::of(&settings)?;
        let is_known =
            |key: &&str| INERT.contains(key) || key.starts_with('_') || key.starts_with("summary_");
        let unknown = Vec::from_iter(settings.unasked().into_iter().filter(|key| !is_known(key)));
        if !unknown.is_empty() {
            log::warn!("{}: this architecture has no use for {}", settings.place, listed(unknown));
        }
        Ok(config)
    }

    /// As [`read`](Self::read), from the text of such a file.
    pub fn parse(json: &str) -> Result<Config> {
        Config::of(&Settings::parse("the config".to_owned(), json)?)
    }

    /// The keys of `config.json` with their values as JSON, but for those that only tell how it was saved. Give each to
    /// [`Builder::setting`](hotloop::run::Builder::setting), so that a run cannot resume over another model.
    pub fn settings(&self) -> impl Iterator<Item = (&str, String)> {
        let is_remark = |key: &str| {
            key.starts_with('_')
                || ["dtype", "torch_dtype", "transformers_version", "use_cache"].contains(&key)
        };
        self.json
            .iter()
            .filter(move |(key, _)| !is_remark(key))
            .map(|(key, value)| (key.as_str(), value.to_string()))
    }

    pub(crate) fn of(settings: &Settings) -> Result<Config> {
        let kind: String = settings.required("model_type")?;
        let Some(&(_, class, family)) = FAMILIES.iter().find(|(name, ..)| *name == kind) else {
            return Err(settings
                .unsupported("model_type", &format!("; it has {}", listed(FAMILIES.map(|own| own.0)))));
        };
        let classes: Vec<String> = settings.or("architectures", Vec::new())?;
        if classes.iter().any(|own| !own.eq_ignore_ascii_case(class)) {
            return Err(settings.unsupported("architectures", &format!("; it has {class}")));
        }
        fp8::Fp8Scales::read(settings)?;
        let refused = [
            "use_bidirectional_attention",
            "add_cross_attention",
            "rope_interleaved",
            "per_layer_config",
            "pruned_heads",
        ];
        if let Some(key) = refused.into_iter().find(|key| settings.is_set(key)) {
            return Err(settings.unsupported(key, ""));
        }
        if !settings.or("is_causal", true)? {
            return Err(settings.unsupported("is_causal", ""));
        }
        if family == Family::Gpt2 { gpt2::read(settings) } else { llama::read(settings, family) }
    }

    /// The weights of the matrices that each token passes through, the LM head's included. A forward pass takes two
    /// operations for each, beside those of attention.
    pub fn matmul_weights(&self) -> usize {
        let size = std::num::Saturating::<usize>;
        let attention = size(2) * (size(self.heads) + size(self.key_heads)) * size(self.head_size);
        let mlp = size(self.hidden) * size(if self.family == Family::Gpt2 { 2 } else { 3 });
        (size(self.width) * (size(self.layers.len()) * (attention + mlp) + size(self.vocabulary))).0
    }
}
