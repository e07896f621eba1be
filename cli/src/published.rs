//! The benchmarks' Llama models, with random weights, and timing how fast one samples.

use std::time::Instant;

use hotloop::{BaseStorage, Params, Result};
use hotloop_lm::{Config, LoraConfig, Model, Sampler, Sampling};
use serde_json::json;

/// The tokens of a training sequence.
pub const CONTEXT: usize = 2048;
/// The tokens of a prompt, and those that are sampled after it.
const SAMPLED: usize = 256;

#[derive(Clone, Copy)]
pub enum Llama {
    /// Llama-3.2-1B.
    Small,
    /// Llama-3.1-8B.
    Large,
}

impl Llama {
    pub fn config(self) -> Result<Config> {
        let (layers, width, hidden, is_tied) = match self {
            Llama::Small => (16, 2048, 8192, true),
            Llama::Large => (32, 4096, 14336, false),
        };
        let config = json!({
            "model_type": "llama",
            "vocab_size": 128_256,
            "num_hidden_layers": layers,
            "hidden_size": width,
            "intermediate_size": hidden,
            "num_attention_heads": 32,
            "num_key_value_heads": 8,
            "max_position_embeddings": 8192,
            "rope_theta": 500_000,
            "rms_norm_eps": 1e-5,
            "tie_word_embeddings": is_tied,
        });
        Config::parse(&config.to_string())
    }

    /// With a `base`, only LoRA of rank 16 trains.
    pub fn build(self, params: &Params, base: Option<BaseStorage>) -> Result<Model> {
        let model = Model::random(self.config()?);
        base.into_iter().fold(model, |model, base| model.base(base).lora(LoraConfig::new(16))).build(params)
    }

    /// A function that samples after a prompt, and returns when each token came.
    pub fn sampler(
        self,
        params: &Params,
        base: BaseStorage,
    ) -> Result<impl FnMut() -> Result<Vec<Instant>> + use<>> {
        let model = Model::random(self.config()?).base(base).build(params)?;
        let mut sampler = Sampler::new(&model, Sampling::default().temperature(1.0).max_tokens(SAMPLED))?;
        let prompt = [Vec::from_iter(0..SAMPLED as u32)];
        Ok(move || {
            let mut times = Vec::new();
            sampler.stream(&prompt, |_, _| {
                times.push(Instant::now());
                Ok(())
            })?;
            Ok(times)
        })
    }
}
