//! The one decoder behind every architecture, under the names that `transformers` gives its parameters.

mod attention;
mod block;
mod cache;
mod parts;

use std::collections::HashMap;

use block::Block;
pub use cache::LayerCache;
use hotloop::{
    DType, Dropout, Embedding, Linear, Param, Params, Precision, Result, Rotary, Tensor, bf16, checkpoint,
};
use parts::Norm;
pub use parts::Parts;

use crate::config::{Config, Family};

pub const HEAD: &str = "lm_head";

/// What the rows of a pass are. `positions` broadcast to the tokens' `[batch, len]`.
pub enum Sequences<'a> {
    /// Each row is one sequence.
    Whole { positions: Tensor },
    /// Each run of equal `documents` is one.
    Packed { positions: Tensor, documents: Tensor },
    /// Each row is one sequence, with which the cache starts.
    Prompts { positions: Tensor, cache: &'a [LayerCache] },
    /// Each row is the token that follows a sequence in the cache.
    Next { positions: Tensor, cache: &'a [LayerCache] },
}

impl Sequences<'_> {
    fn positions(&self) -> &Tensor {
        let (Sequences::Whole { positions }
        | Sequences::Packed { positions, .. }
        | Sequences::Prompts { positions, .. }
        | Sequences::Next { positions, .. }) = self;
        positions
    }
}

/// The paths of the tokens' embedding, of the blocks and of the last norm.
pub fn paths(family: Family) -> [&'static str; 3] {
    match family {
        Family::Gpt2 => ["transformer.wte", "transformer.h", "transformer.ln_f"],
        _ => ["model.embed_tokens", "model.layers", "model.norm"],
    }
}

/// The names and shapes of the parameters that `config` gives a model, a tied one once. It takes no memory for them.
pub fn shapes(config: &Config) -> Result<Vec<(String, Vec<usize>)>> {
    let params = Params::new(Precision::F32).starting_from(|_, shape| Tensor::zeros(shape, DType::F32));
    let mut parts = Parts { outline: Some(HashMap::new()), ..Parts::new(config, params.clone(), params) };
    Decoder::new(&mut parts, false)?;
    let outline = parts.outline.unwrap_or_default();
    let shaped = |(name, param): (String, Param)| {
        let (path, _) = name.rsplit_once('.').expect("a layer's path and a parameter's name");
        // A bias is as long as its weight's first axis.
        let shape = outline[path][..param.shape().len()].to_vec();
        (name, shape)
    };
    Ok(parts.weights.into_iter().map(shaped).collect())
}

pub struct Decoder {
    tokens: Embedding,
    /// What the tokens' vectors are multiplied by.
    gain: Option<f64>,
    positions: Option<Embedding>,
    dropout: Dropout,
    blocks: Vec<Block>,
    /// Whether the backward pass computes each block's activations again.
    recompute: bool,
    norm: Norm,
    head: Linear,
    logit_cap: Option<f64>,
}

impl Decoder {
    pub fn new(parts: &mut Parts, recompute: bool) -> Result<Decoder> {
        let (config, [embedding, layers, norm]) = (parts.config, paths(parts.config.family));
        let tokens = parts.embedding(embedding, config.vocabulary)?;
        let is_learned = config.family == Family::Gpt2;
        let positions = is_learned.then(|| parts.embedding("transformer.wpe", config.context)).transpose()?;
        // Layers with equal frequencies share one tensor, so that a step finds their angles once.
        let (mut blocks, mut rotaries) = (Vec::new(), Vec::<(&[f32], Rotary)>::new());
        for (index, layer) in config.layers.iter().enumerate() {
            let own = layer.frequencies.as_deref();
            if let Some(own) = own.filter(|own| rotaries.iter().all(|(known, _)| known != own)) {
                rotaries.push((own, Rotary::with_frequencies(&Tensor::from_slice(own, [own.len()])?)));
            }
            let rotary =
                rotaries.iter().find(|(known, _)| Some(*known) == own).map(|(_, rotary)| rotary.clone());
            blocks.push(Block::new(parts, &format!("{layers}.{index}"), index, rotary)?);
        }
        // Gemma was trained with its gain rounded to the activations' type.
        let gain = (config.width as f64).sqrt();
        let gain =
            if parts.rest.precision().dtype() == DType::Bf16 { bf16::from_f64(gain).to_f64() } else { gain };
        Ok(Decoder {
            gain: config.family.is_gemma().then_some(gain),
            positions,
            dropout: Dropout::new(config.dropouts.embedding)?,
            blocks,
            recompute,
            norm: parts.norm(norm, config.width)?,
            head: parts.head(HEAD, &tokens)?,
            logit_cap: config.logit_cap,
            tokens,
        })
    }

    /// From `[batch, len]` tokens, the `[batch, len, width]` states after the last norm.
    pub fn hidden(&self, tokens: &Tensor, sequences: &Sequences) -> Result<Tensor> {
        let mut x = self.tokens.forward(tokens)?;
        if let Some(gain) = self.gain {
            x = x.mul(gain)?;
        }
        if let Some(table) = &self.positions {
            x = x.add(table.forward(sequences.positions())?)?;
        }
        x = self.dropout.forward(&x)?;
        for block in &self.blocks {
            let forward = || block.forward(&x, sequences);
            x = if self.recompute { checkpoint(forward) } else { forward() }?;
        }
        self.norm.forward(&x)
    }

    pub fn logits(&self, hidden: &Tensor) -> Result<Tensor> {
        let logits = self.head.forward(hidden)?;
        self.logit_cap.map_or(Ok(logits.clone()), |cap| logits.div(cap)?.tanh()?.mul(cap))
    }
}
