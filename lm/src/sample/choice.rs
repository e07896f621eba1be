//! Choosing a token from its logits: greedily, or with a temperature, top-k and top-p.
//!
//! Nothing is sorted. Top-k and top-p each keep the logits above some threshold, which a few passes of counting find.

use hotloop::{DType, Result, Tensor};
use serde_json::{Value, json};

use crate::Folder;
use crate::error::listed;
use crate::json::Settings;

/// Thresholds are sought this far below the largest logit. What lies lower has a probability under 1e-13.
const DEPTH: f64 = 32.0;
/// Each pass tries this many thresholds, and the next looks between two of them. The last are 2e-6 apart.
const WAYS: usize = 16;
const PASSES: i32 = 6;

/// The keys of `generation_config.json` that are applied, that the caller sets, or that change no token.
const KNOWN: &[&str] = &[
    "bos_token_id",
    "cache_implementation",
    "do_sample",
    "eos_token_id",
    "max_length",
    "max_new_tokens",
    "pad_token_id",
    "temperature",
    "top_k",
    "top_p",
    "transformers_version",
    "use_cache",
];
/// Any other is off at 0.
const NEUTRAL_AT_1: &[&str] = &[
    "encoder_repetition_penalty",
    "length_penalty",
    "num_beam_groups",
    "num_beams",
    "num_return_sequences",
    "repetition_penalty",
    "typical_p",
];

/// How a [`Sampler`](crate::Sampler) chooses tokens, and when it stops. At first it is greedy, for 256 tokens.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Sampling {
    pub(super) max_tokens: usize,
    temperature: f64,
    top_k: usize,
    top_p: f64,
    pub(super) seed: u64,
    pub(super) stop_tokens: Vec<u32>,
}

impl Default for Sampling {
    fn default() -> Sampling {
        Sampling { max_tokens: 256, temperature: 0.0, top_k: 0, top_p: 1.0, seed: 0, stop_tokens: Vec::new() }
    }
}

impl Sampling {
    /// With the stop tokens of a model's `generation_config.json` or `config.json`. If the former has `do_sample`, its
    /// temperature, top-k and top-p are taken too. A warning names any other setting of it that would change the text.
    pub fn of(folder: &Folder) -> Result<Sampling> {
        let settings = Settings::read_if_there(&folder.path().join("generation_config.json"))?;
        let mut sampling = Sampling::default().stop_at(settings.ids("eos_token_id")?);
        if sampling.stop_tokens.is_empty() {
            sampling.stop_tokens =
                Settings::read_if_there(&folder.path().join("config.json"))?.ids("eos_token_id")?;
        }
        if settings.or("do_sample", false)? {
            sampling.temperature = settings.or("temperature", 1.0)?;
            (sampling.top_k, sampling.top_p) = (settings.or("top_k", 0)?, settings.or("top_p", 1.0)?);
        }
        let changes_text = |(key, value): &(&String, &Value)| {
            let neutral = if NEUTRAL_AT_1.contains(&key.as_str()) { 1.0 } else { 0.0 };
            let is_off = value.is_null()
                || **value == false
                || value.as_f64() == Some(neutral)
                || **value == json!([]);
            !(is_off || key.starts_with('_') || KNOWN.contains(&key.as_str()))
        };
        let ignored = Vec::from_iter(settings.values.iter().filter(changes_text).map(|(key, _)| key));
        if !ignored.is_empty() {
            log::warn!("{}: sampling does not apply {}", settings.place, listed(ignored));
        }
        Ok(sampling)
    }

    /// Sets the most new tokens of each sequence.
    pub fn max_tokens(self, max_tokens: usize) -> Sampling {
        Sampling { max_tokens, ..self }
    }

    /// Divides the logits by this. At 0 the likeliest token is taken.
    pub fn temperature(self, temperature: f64) -> Sampling {
        Sampling { temperature, ..self }
    }

    /// Draws only among the `top_k` likeliest tokens and their equals. 0 is for all.
    pub fn top_k(self, top_k: usize) -> Sampling {
        Sampling { top_k, ..self }
    }

    /// After top-k, draws only among the fewest likeliest tokens whose probabilities reach `top_p`, and their equals.
    ///
    /// Top-k and top-p find their threshold without sorting, and also keep logits within 2e-6 of it.
    pub fn top_p(self, top_p: f64) -> Sampling {
        Sampling { top_p, ..self }
    }

    /// Seeds the sampler's own generator.
    pub fn seed(self, seed: u64) -> Sampling {
        Sampling { seed, ..self }
    }

    /// Adds tokens that end a sequence.
    pub fn stop_at(mut self, tokens: impl IntoIterator<Item = u32>) -> Sampling {
        self.stop_tokens.extend(tokens);
        self
    }

    /// Whether the likeliest token is always taken.
    pub fn is_greedy(&self) -> bool {
        !(self.temperature as f32).is_normal()
    }

    pub(super) fn check(&self) -> Result<()> {
        let Sampling { temperature, top_p, .. } = *self;
        ensure!(
            temperature >= 0.0 && temperature.is_finite(),
            "the temperature is {temperature}; it must be finite and not negative"
        );
        ensure!(top_p > 0.0 && top_p <= 1.0, "top-p is {top_p}; it must be above 0, and at most 1");
        Ok(())
    }

    /// One i64 token for each row of `[batch, vocabulary]` logits, drawn by the worker's generator.
    pub fn choose(&self, logits: &Tensor) -> Result<Tensor> {
        self.check()?;
        let [_, vocabulary] = logits.dims()?;
        if self.is_greedy() {
            return logits.argmax(-1);
        }
        let logits = logits.cast(DType::F32)?;
        let mut logits = logits.sub(logits.max_keepdim(-1)?)?.div(self.temperature)?;
        if (1..vocabulary).contains(&self.top_k) {
            logits = keep_best(&logits, &logits.full_like(1)?, self.top_k as f64)?;
        }
        if self.top_p < 1.0 {
            logits = keep_best(&logits, &logits.softmax(-1)?, self.top_p.max(f32::MIN_POSITIVE.into()))?;
        }
        logits.sample_categorical(-1)
    }
}

/// Keeps the largest of each row's `logits`, which reach up to 0, until their `weights` add up to `wanted`.
fn keep_best(logits: &Tensor, weights: &Tensor, wanted: f64) -> Result<Tensor> {
    let ways = Tensor::arange(WAYS, DType::F32)?.add(1.0)?.unsqueeze(1)?;
    let (each, weights) = (logits.unsqueeze(1)?, weights.unsqueeze(1)?);
    // The highest threshold that is known to keep enough.
    let mut low = Tensor::full([logits.size(0)?, 1, 1], -DEPTH, DType::F32)?;
    for pass in 1..=PASSES {
        let gap = DEPTH / (WAYS as f64).powi(pass);
        let kept = Tensor::map([&each, &weights, &low, &ways], DType::F32, |[logit, weight, low, way]| {
            logit.ge(low + way * gap).select(weight, 0.0)
        })?;
        let enough = kept.sum_keepdim(2)?.ge(wanted)?.cast(DType::F32)?.sum_keepdim(1)?;
        low = low.scaled_add(1.0, &enough, gap)?;
    }
    // So written, a NaN stays, and the draw reports it.
    logits.lt(low.squeeze(1)?)?.select(f64::NEG_INFINITY, logits)
}
