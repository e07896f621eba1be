//! GPT-2's config.

use hotloop::Result;

use super::{Activation, Biases, Config, Dropouts, Family, LayerConfig, depth, probability};
use crate::json::Settings;

pub(super) fn read(settings: &Settings) -> Result<Config> {
    let (width, heads): (usize, usize) =
        (settings.positive("n_embd", Some(768))?, settings.positive("n_head", Some(12))?);
    if !width.is_multiple_of(heads) {
        return Err(settings.wrong("n_head", format_args!("it must divide the width of {width}")));
    }
    let head_size = width / heads;
    let scale =
        if settings.or("scale_attn_weights", true)? { (head_size as f64).sqrt().recip() } else { 1.0 };
    let by_depth = settings.or("scale_attn_by_inverse_layer_idx", false)?;
    let layer = |number: usize| LayerConfig {
        scale: if by_depth { scale / number as f64 } else { scale },
        window: None,
        frequencies: None,
    };
    Ok(Config {
        vocabulary: settings.positive("vocab_size", Some(50257))?,
        context: settings.positive("n_positions", Some(1024))?,
        width,
        family: Family::Gpt2,
        layers: (1..=depth(settings, "n_layer", Some(12))?).map(layer).collect(),
        heads,
        key_heads: heads,
        head_size,
        hidden: settings.positive("n_inner", Some(width.saturating_mul(4)))?,
        activation: Activation::read(settings, "activation_function", "gelu_new")?,
        epsilon: settings.positive("layer_norm_epsilon", Some(1e-5))?,
        biases: Biases { qkv: true, output: true, mlp: true },
        dropouts: Dropouts {
            embedding: probability(settings, "embd_pdrop", 0.1)?,
            attention: probability(settings, "attn_pdrop", 0.1)?,
            residual: probability(settings, "resid_pdrop", 0.1)?,
        },
        is_tied: settings.or("tie_word_embeddings", true)?,
        score_cap: None,
        logit_cap: None,
        json: settings.values.clone(),
    })
}
