//! A Llama-style model whose RMS norm, rotary positions (RoPE) and SwiGLU are written in basic tensor operations.
//! It shows what the step compiler makes of code that has no kernels of its own.

use hotloop::{Attention, DType, Embedding, Linear, Param, Params, Result, Tensor};

use crate::model::Forward;

pub const VOCABULARY: usize = 32_000;
pub const CONTEXT: usize = 512;
const LAYERS: usize = 6;
const WIDTH: usize = 768;
const HEADS: usize = 12;
const HEAD: usize = WIDTH / HEADS;
const HIDDEN: usize = 2048;

fn rms_norm(x: &Tensor, weight: &Param) -> Result<Tensor> {
    let wide = x.cast(DType::F32)?;
    let scale = wide.square()?.mean_keepdim(-1)?.add(1e-5)?.rsqrt()?;
    wide.mul(scale)?.mul(weight.master()?)?.cast(x.dtype())
}

/// RoPE: rotates `[batch, position, head, size]` by the angles whose cosines and sines are `[position, 1, size]`.
fn rotate(x: &Tensor, [cos, sin]: &[Tensor; 2]) -> Result<Tensor> {
    let partner = Tensor::concat(&[x.slice(-1, HEAD / 2..)?.neg()?, x.slice(-1, ..HEAD / 2)?], -1)?;
    x.mul(cos)?.add(partner.mul(sin)?)?.cast(x.dtype())
}

struct Block {
    params: Params,
    norms: [Param; 2],
    attention: [Linear; 4],
    gate: Linear,
    up: Linear,
    down: Linear,
}

fn norm_weight(params: Params) -> Result<Param> {
    params.param("weight", || Tensor::ones([WIDTH], DType::F32))
}

impl Block {
    fn new(params: Params) -> Result<Block> {
        let linear = |name, inputs, outputs| Linear::without_bias(params.at(name), inputs, outputs);
        let square = |name| linear(name, WIDTH, WIDTH);
        Ok(Block {
            norms: [norm_weight(params.at("attention_norm"))?, norm_weight(params.at("mlp_norm"))?],
            attention: [square("q")?, square("k")?, square("v")?, square("out")?],
            gate: linear("gate", WIDTH, HIDDEN)?,
            up: linear("up", WIDTH, HIDDEN)?,
            down: linear("down", HIDDEN, WIDTH)?,
            params,
        })
    }

    fn forward(&self, x: &Tensor, rope: &[Tensor; 2]) -> Result<Tensor> {
        let (_scope, [q, k, v, out]) = (self.params.scope(), &self.attention);
        let normed = rms_norm(x, &self.norms[0])?;
        let heads = |linear: &Linear| linear.forward(&normed)?.reshape([x.size(0)?, CONTEXT, HEADS, HEAD]);
        let [q, k, v] = [rotate(&heads(q)?, rope)?, rotate(&heads(k)?, rope)?, heads(v)?];
        let mixed = Attention::new().causal(true).forward(
            &q.transpose(1, 2)?,
            &k.transpose(1, 2)?,
            &v.transpose(1, 2)?,
        )?;
        let x = x.add(out.forward(&mixed.transpose(1, 2)?.flatten(2)?)?)?;

        let normed = rms_norm(&x, &self.norms[1])?;
        let gate = self.gate.forward(&normed)?;
        x.add(self.down.forward(&gate.mul(gate.sigmoid()?)?.mul(self.up.forward(&normed)?)?)?)
    }
}

pub fn build(params: &Params) -> Result<Forward> {
    let tokens = Embedding::new(params.at("tokens"), VOCABULARY, WIDTH)?;
    let blocks =
        (0..LAYERS).map(|index| Block::new(params.at("blocks").at(index))).collect::<Result<Vec<_>>>()?;
    let (norm, head) =
        (norm_weight(params.at("norm"))?, Linear::without_bias(params.at("head"), WIDTH, VOCABULARY)?);
    let rates = Tensor::arange(HEAD / 2, DType::F32)?.mul(-2.0 * 10_000f64.ln() / HEAD as f64)?.exp()?;
    let angles = Tensor::arange(CONTEXT, DType::F32)?
        .reshape([CONTEXT, 1, 1])?
        .mul(Tensor::concat(&[&rates, &rates], 0)?)?;
    let rope = [angles.cos()?, angles.sin()?];
    Ok(Box::new(move |ids| {
        let x = blocks.iter().try_fold(tokens.forward(ids)?, |x, block| block.forward(&x, &rope))?;
        head.forward(&rms_norm(&x, &norm)?)
    }))
}
