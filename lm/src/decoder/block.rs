//! One block: attention and an MLP, each added to its input.

use hotloop::{Dropout, Params, Result, Rotary, Tensor};

use super::Sequences;
use super::attention::SelfAttention;
use super::parts::{Norm, Parts, Projection};
use crate::config::{Activation, Family};

struct Mlp {
    params: Params,
    /// What the activation is applied to.
    first: Projection,
    /// What a gated unit, such as SwiGLU, multiplies that by.
    up: Option<Projection>,
    down: Projection,
    activation: Activation,
}

impl Mlp {
    fn new(parts: &mut Parts, path: &str) -> Result<Mlp> {
        let (config, params) = (parts.config, parts.rest.at(path));
        let (width, hidden) = (config.width, config.hidden);
        let mut layer = |name: &str, inputs, outputs| {
            parts.projection(&format!("{path}.{name}"), inputs, outputs, config.biases.mlp)
        };
        let (first, up, down) = match config.family {
            Family::Gpt2 => (layer("c_fc", width, hidden)?, None, "c_proj"),
            _ => (layer("gate_proj", width, hidden)?, Some(layer("up_proj", width, hidden)?), "down_proj"),
        };
        Ok(Mlp { params, first, up, down: layer(down, hidden, width)?, activation: config.activation })
    }

    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let _scope = self.params.scope();
        let active = self.activation.apply(&self.first.forward(x)?)?;
        match &self.up {
            Some(up) => self.down.forward(&active.mul(up.forward(x)?)?),
            None => self.down.forward(&active),
        }
    }
}

/// The norms around a branch.
struct Residual {
    before: Norm,
    after: Option<Norm>,
    dropout: Dropout,
}

impl Residual {
    fn new(parts: &mut Parts, path: &str, (before, after): (&str, Option<&str>)) -> Result<Residual> {
        let config = parts.config;
        let mut norm = |name: &str| parts.norm(&format!("{path}.{name}"), config.width);
        let dropout = Dropout::new(config.dropouts.residual)?;
        Ok(Residual { before: norm(before)?, after: after.map(norm).transpose()?, dropout })
    }

    fn around(&self, x: &Tensor, branch: impl FnOnce(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
        let change = branch(&self.before.forward(x)?)?;
        let change = self.after.as_ref().map_or(Ok(change.clone()), |norm| norm.forward(&change))?;
        x.add(self.dropout.forward(&change)?)
    }
}

pub struct Block {
    params: Params,
    attention: (Residual, SelfAttention),
    mlp: (Residual, Mlp),
}

impl Block {
    pub fn new(parts: &mut Parts, path: &str, layer: usize, rotary: Option<Rotary>) -> Result<Block> {
        let (name, first, second) = match parts.config.family {
            Family::Gpt2 => ("attn", ("ln_1", None), ("ln_2", None)),
            Family::Gemma2 | Family::Gemma3 => (
                "self_attn",
                ("input_layernorm", Some("post_attention_layernorm")),
                ("pre_feedforward_layernorm", Some("post_feedforward_layernorm")),
            ),
            _ => ("self_attn", ("input_layernorm", None), ("post_attention_layernorm", None)),
        };
        let attention = format!("{path}.{name}");
        Ok(Block {
            params: parts.rest.at(path),
            attention: (
                Residual::new(parts, path, first)?,
                SelfAttention::new(parts, &attention, layer, rotary)?,
            ),
            mlp: (Residual::new(parts, path, second)?, Mlp::new(parts, &format!("{path}.mlp"))?),
        })
    }

    pub fn forward(&self, x: &Tensor, sequences: &Sequences) -> Result<Tensor> {
        let _scope = self.params.scope();
        let x = self.attention.0.around(x, |normed| self.attention.1.forward(normed, sequences))?;
        self.mlp.0.around(&x, |normed| self.mlp.1.forward(normed))
    }
}
