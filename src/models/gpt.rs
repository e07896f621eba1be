//! GPT-2's architecture, under the names of its published weights.

use hotloop_hl::{ensure, error};

use crate::{Attention, Embedding, LayerNorm, Linear, Params, Result, Tensor, Weights, checkpoint};

/// The sizes of a [`Gpt`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GptConfig {
    /// How many different tokens there are.
    pub vocabulary: usize,
    /// The longest sequence.
    pub context: usize,
    /// The number of blocks.
    pub layers: usize,
    /// The size of each position's vector.
    pub width: usize,
    /// The attention heads, which divide the width.
    pub heads: usize,
    /// Whether each block's activations are computed again in the backward pass, to save memory.
    pub checkpoint: bool,
}

impl GptConfig {
    /// 11 million parameters, for text as bytes.
    pub const MINI: GptConfig =
        GptConfig { vocabulary: 256, context: 256, layers: 6, width: 384, heads: 6, checkpoint: false };
    /// GPT-2 with 124 million parameters. Its 50,257 tokens are padded to a multiple of 128, for speed.
    pub const GPT2: GptConfig =
        GptConfig { vocabulary: 50304, context: 1024, layers: 12, width: 768, heads: 12, checkpoint: false };

    /// These sizes, with the vocabulary of a GPT's stored `weights`.
    pub fn with_vocabulary_of(self, weights: &Weights) -> Result<GptConfig> {
        let weights = Gpt::renamed(weights)?;
        let table = weights
            .get("wte.weight")
            .or_else(|| weights.get("lm_head.weight"))
            .filter(|table| table.rank() == 2);
        let table = table.ok_or_else(|| {
            error!(
                Data,
                "{}: there is no matrix wte.weight, so these are not a GPT's weights",
                weights.source()
            )
        })?;
        Ok(GptConfig { vocabulary: table.shape()[0], ..self })
    }
}

/// A decoder with learned positions, layer norm before each branch, tanh GELU, and a head tied to the tokens.
#[derive(Clone, Debug)]
pub struct Gpt {
    config: GptConfig,
    params: Params,
    tokens: Embedding,
    positions: Embedding,
    blocks: Vec<Block>,
    norm: LayerNorm,
    head: Linear,
}

#[derive(Clone, Debug)]
struct Block {
    params: Params,
    attention_norm: LayerNorm,
    qkv: Linear,
    attention_out: Linear,
    mlp_norm: LayerNorm,
    expand: Linear,
    contract: Linear,
}

impl Block {
    fn new(params: Params, width: usize) -> Result<Block> {
        Ok(Block {
            attention_norm: LayerNorm::new(params.at("ln_1"), width)?,
            qkv: Linear::new(params.at("attn.c_attn"), width, 3 * width)?,
            attention_out: Linear::new(params.at("attn.c_proj"), width, width)?,
            mlp_norm: LayerNorm::new(params.at("ln_2"), width)?,
            expand: Linear::new(params.at("mlp.c_fc"), width, 4 * width)?,
            contract: Linear::new(params.at("mlp.c_proj"), 4 * width, width)?,
            params,
        })
    }

    fn forward(&self, x: &Tensor, heads: usize) -> Result<Tensor> {
        let (_scope, size) = (self.params.scope(), x.size(-1)? / heads);
        let qkv = self.qkv.forward(&self.attention_norm.forward(x)?)?.unflatten(-1, [3, heads, size])?;
        let attended = {
            let _scope = self.params.at("attn").scope();
            Attention::new().causal(true).forward_packed(&qkv)?.flatten(2)?
        };
        let x = x.add(self.attention_out.forward(&attended)?)?;
        x.add(self.contract.forward(&self.expand.forward(&self.mlp_norm.forward(&x)?)?.gelu_tanh()?)?)
    }
}

/// Whether this is what Hugging Face keeps for a block's causal mask. A learned bias may have the same name.
fn is_mask(name: &str, tensor: &Tensor) -> Result<bool> {
    let in_block = name.strip_prefix("h.").and_then(|rest| rest.split_once('.'));
    Ok(match (in_block, tensor.shape()) {
        (Some((_, "attn.masked_bias")), []) => true,
        (Some((_, "attn.bias")), [1, 1, _, _]) => tensor.ne(0)?.ne(tensor.eq(1)?)?.sum()?.item::<i64>()? == 0,
        _ => false,
    })
}

impl Gpt {
    /// A model whose matrices are drawn from a normal distribution of width 0.02, and whose biases are 0.
    #[track_caller]
    pub fn new(params: Params, config: GptConfig) -> Result<Gpt> {
        let GptConfig { vocabulary, context, layers, width, heads, .. } = config;
        crate::check("gpt", || {
            ensure!(heads > 0 && width % heads == 0, "{heads} heads do not divide a width of {width}");
            let earlier = params.all().len();
            let tokens = Embedding::new(params.at("wte"), vocabulary, width)?;
            let model = Gpt {
                positions: Embedding::new(params.at("wpe"), context, width)?,
                blocks: (0..layers)
                    .map(|index| Block::new(params.at("h").at(index), width))
                    .collect::<Result<_>>()?,
                norm: LayerNorm::new(params.at("ln_f"), width)?,
                head: Linear::tied(params.at("lm_head"), tokens.weight())?,
                tokens,
                config,
                params,
            };
            for param in model.params.all().into_iter().skip(earlier) {
                if param.shape().len() == 2 {
                    param.assign(&Tensor::normal(param.shape(), 0.0, 0.02)?)?;
                } else if param.name().ends_with("bias") {
                    param.assign(&param.master()?.full_like(0)?)?;
                }
            }
            Ok(model)
        })
    }

    /// The model's sizes.
    pub fn config(&self) -> GptConfig {
        self.config
    }

    /// The two layers of each block's MLP, which are those worth making sparse.
    pub fn feed_forward(&self) -> impl Iterator<Item = &Linear> {
        self.blocks.iter().flat_map(|block| [&block.expand, &block.contract])
    }

    /// Loads weights as Hugging Face publishes GPT-2's, or with matrices as `[outputs, inputs]`.
    #[track_caller]
    pub fn load(&self, weights: &Weights) -> Result<()> {
        self.params.load(&Self::renamed(weights)?)
    }

    /// Hugging Face's files may have a prefix, hold each block's causal mask, and store its matrices transposed.
    fn renamed(weights: &Weights) -> Result<Weights> {
        let is_wide = |(name, tensor): (&str, &Tensor)| {
            name.ends_with("c_attn.weight") && tensor.shape().first() < tensor.shape().last()
        };
        let transposed = weights.iter().any(is_wide);
        weights.map(|name, tensor| {
            let name = name.strip_prefix("transformer.").unwrap_or(name);
            if is_mask(name, tensor)? {
                return Ok(None);
            }
            let tensor = if transposed && name.starts_with("h.") && tensor.rank() == 2 {
                tensor.t()?
            } else {
                tensor.clone()
            };
            Ok(Some((name.to_owned(), tensor)))
        })
    }

    /// From `[batch, len]` tokens, the `[batch, len, vocabulary]` logits of each one's successor.
    #[track_caller]
    pub fn forward(&self, tokens: &Tensor) -> Result<Tensor> {
        let ([_, len], GptConfig { context, heads, .. }) = (tokens.dims()?, self.config);
        crate::check("gpt", || {
            ensure!(len <= context, "{len} tokens are more than the context of {context}");
            let mut x =
                self.tokens.forward(tokens)?.add(self.positions.weight().value()?.slice(0, ..len)?)?;
            for block in &self.blocks {
                x = if self.config.checkpoint {
                    checkpoint(|| block.forward(&x, heads))
                } else {
                    block.forward(&x, heads)
                }?;
            }
            self.head.forward(&self.norm.forward(&x)?)
        })
    }
}
