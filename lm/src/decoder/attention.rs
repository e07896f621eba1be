//! Causal self-attention, with its projections and positions.

use hotloop::{Attention, Params, Result, Rotary, Tensor};

use super::Sequences;
use super::parts::{Norm, Parts, Projection};
use crate::config::{Family, LayerConfig};

enum Inputs {
    /// GPT-2's one matrix for queries, keys and values.
    Joined(Projection),
    Apart(Box<[Projection; 3]>),
}

pub struct SelfAttention {
    params: Params,
    layer: usize,
    inputs: Inputs,
    /// Of each head's queries and keys.
    norms: Option<[Norm; 2]>,
    rotary: Option<Rotary>,
    output: Projection,
    attention: Attention,
    head_size: usize,
}

impl SelfAttention {
    /// `rotary` turns by the layer's frequencies.
    pub fn new(parts: &mut Parts, path: &str, layer: usize, rotary: Option<Rotary>) -> Result<SelfAttention> {
        let (config, at) = (parts.config, |name: &str| format!("{path}.{name}"));
        let (width, head_size, biases) = (config.width, config.head_size, config.biases);
        let [queries, keys] = [config.heads, config.key_heads].map(|heads| heads.saturating_mul(head_size));
        let mut input = |name, outputs| parts.projection(&at(name), width, outputs, biases.qkv);
        let (inputs, output) = match config.family {
            Family::Gpt2 => (Inputs::Joined(input("c_attn", width.saturating_mul(3))?), "c_proj"),
            _ => {
                let apart = [input("q_proj", queries)?, input("k_proj", keys)?, input("v_proj", keys)?];
                (Inputs::Apart(Box::new(apart)), "o_proj")
            }
        };
        let output = parts.projection(&at(output), queries, width, biases.output)?;
        let norms = match config.family {
            Family::Qwen3 | Family::Gemma3 => {
                Some([parts.norm(&at("q_norm"), head_size)?, parts.norm(&at("k_norm"), head_size)?])
            }
            _ => None,
        };
        let LayerConfig { scale, window, .. } = config.layers[layer];
        let mut attention = Attention::new().causal(true).scale(scale).dropout(config.dropouts.attention);
        if let Some(window) = window {
            attention = attention.window(window);
        }
        if let Some(cap) = config.score_cap {
            attention = attention.soft_cap(cap);
        }
        let params = parts.rest.at(path);
        Ok(SelfAttention { params, layer, inputs, norms, rotary, output, attention, head_size })
    }

    pub fn forward(&self, x: &Tensor, sequences: &Sequences) -> Result<Tensor> {
        let _scope = self.params.scope();
        let [q, k, v] = match &self.inputs {
            Inputs::Joined(joined) => joined.forward(x)?.chunk(-1)?,
            Inputs::Apart(apart) => [apart[0].forward(x)?, apart[1].forward(x)?, apart[2].forward(x)?],
        };
        let heads = |all: &Tensor| all.unflatten(-1, [all.size(-1)? / self.head_size, self.head_size]);
        let placed = |all: &Tensor, index: usize| {
            let own = heads(all)?;
            let own = self.norms.as_ref().map_or(Ok(own.clone()), |norms| norms[index].forward(&own))?;
            let turn = |rotary: &Rotary| rotary.forward(&own, &sequences.positions().unsqueeze(-1)?);
            self.rotary.as_ref().map_or(Ok(own.clone()), turn)?.transpose(1, 2)
        };
        let (q, mut k, mut v) = (placed(&q, 0)?, placed(&k, 1)?, heads(&v)?.transpose(1, 2)?);

        let mut attention = self.attention.clone();
        match sequences {
            Sequences::Whole { .. } => {}
            Sequences::Packed { documents, .. } => attention = attention.documents(documents),
            Sequences::Prompts { cache, .. } => cache[self.layer].fill([&k, &v])?,
            Sequences::Next { positions, cache } => {
                [k, v] = cache[self.layer].append([&k, &v], positions)?;
                attention = attention.offset(&positions.flatten(0)?);
            }
        }
        self.output.forward(&attention.forward(&q, &k, &v)?.transpose(1, 2)?.flatten(2)?)
    }
}
