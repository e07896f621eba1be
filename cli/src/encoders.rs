//! The benchmarks' transformer encoders: ViT-B/16 and BERT-base.

use hotloop::{
    Attention, Conv2d, ConvOptions, DType, Dropout, Embedding, LayerNorm, Linear, Params, Result, Tensor,
};

use crate::model::Forward;

pub const IMAGE: usize = 224;
pub const CLASSES: usize = 1000;
pub const VOCABULARY: usize = 30_522;
const PATCH: usize = 16;
const LAYERS: usize = 12;
const WIDTH: usize = 768;
const HEADS: usize = 12;

/// The two layers with a GELU between them.
fn mlp(params: Params) -> Result<Forward> {
    let expand = Linear::new(params.at("fc1"), WIDTH, 4 * WIDTH)?;
    let contract = Linear::new(params.at("fc2"), 4 * WIDTH, WIDTH)?;
    Ok(Box::new(move |x| contract.forward(&expand.forward(x)?.gelu()?)))
}

fn norms(params: &Params) -> Result<[LayerNorm; 2]> {
    Ok([LayerNorm::new(params.at("norm1"), WIDTH)?, LayerNorm::new(params.at("norm2"), WIDTH)?])
}

/// With a norm before each branch, and one layer for Q, K and V.
fn vit_block(params: Params) -> Result<Forward> {
    let qkv = Linear::new(params.at("qkv"), WIDTH, 3 * WIDTH)?;
    let (out, mlp, norms) =
        (Linear::new(params.at("out"), WIDTH, WIDTH)?, mlp(params.at("mlp"))?, norms(&params)?);
    Ok(Box::new(move |x| {
        let _scope = params.scope();
        let packed = qkv.forward(&norms[0].forward(x)?)?.unflatten(-1, [3, HEADS, WIDTH / HEADS])?;
        let x = x.add(out.forward(&Attention::new().forward_packed(&packed)?.flatten(2)?)?)?;
        x.add(mlp(&norms[1].forward(&x)?)?)
    }))
}

pub fn vit(params: &Params) -> Result<Forward> {
    let patches = Conv2d::new(params.at("patches"), 3, WIDTH, PATCH, ConvOptions::new().stride(PATCH))?;
    let table = |name, rows: usize| params.param(name, || Tensor::normal([1, rows, WIDTH], 0.0, 0.02));
    let (class, positions) = (table("class", 1)?, table("positions", 1 + (IMAGE / PATCH).pow(2))?);
    let blocks =
        (0..LAYERS).map(|index| vit_block(params.at("blocks").at(index))).collect::<Result<Vec<_>>>()?;
    let (norm, head) =
        (LayerNorm::new(params.at("norm"), WIDTH)?, Linear::new(params.at("head"), WIDTH, CLASSES)?);
    Ok(Box::new(move |images| {
        let class = class.value()?.broadcast_to([images.size(0)?, 1, WIDTH])?;
        let x = Tensor::concat(&[class, patches.forward(images)?.flatten(2)?.transpose(1, 2)?], 1)?;
        let x = blocks.iter().try_fold(x.add(positions.value()?)?, |x, block| block(&x))?;
        head.forward(&norm.forward(&x)?.index(1, 0)?)
    }))
}

/// With dropout on each branch, and a norm after it.
struct BertBlock {
    params: Params,
    attention: [Linear; 4],
    mlp: Forward,
    norms: [LayerNorm; 2],
}

impl BertBlock {
    fn new(params: Params) -> Result<BertBlock> {
        let square = |name| Linear::new(params.at(name), WIDTH, WIDTH);
        let attention = [square("q")?, square("k")?, square("v")?, square("out")?];
        Ok(BertBlock { attention, mlp: mlp(params.at("mlp"))?, norms: norms(&params)?, params })
    }

    fn forward(&self, x: &Tensor, attention: &Attention, dropout: Dropout) -> Result<Tensor> {
        let (_scope, [q, k, v, out]) = (self.params.scope(), &self.attention);
        let heads =
            |linear: &Linear| linear.forward(x)?.unflatten(-1, [HEADS, WIDTH / HEADS])?.transpose(1, 2);
        let mixed = attention.forward(&heads(q)?, &heads(k)?, &heads(v)?)?.transpose(1, 2)?.flatten(2)?;
        let x = self.norms[0].forward(&x.add(dropout.forward(&out.forward(&mixed)?)?)?)?;
        self.norms[1].forward(&x.add(dropout.forward(&(self.mlp)(&x)?)?)?)
    }
}

/// With a pooler and two classes. Token 0 is the padding.
pub fn bert(params: &Params) -> Result<Forward> {
    let table = |name, rows| Embedding::new(params.at(name), rows, WIDTH);
    let (tokens, positions, segments) =
        (table("tokens", VOCABULARY)?, table("positions", 512)?, table("segments", 2)?);
    let (norm, dropout) = (LayerNorm::new(params.at("norm"), WIDTH)?, Dropout::new(0.1)?);
    let blocks =
        (0..LAYERS).map(|index| BertBlock::new(params.at("blocks").at(index))).collect::<Result<Vec<_>>>()?;
    let (pooler, head) =
        (Linear::new(params.at("pooler"), WIDTH, WIDTH)?, Linear::new(params.at("head"), WIDTH, 2)?);
    Ok(Box::new(move |ids| {
        let x = tokens.forward(ids)?.add(segments.forward(&Tensor::zeros(ids.shape(), DType::I64)?)?)?;
        let x = x.add(positions.weight().value()?.slice(0, ..ids.size(1)?)?)?;
        let (x, attention) = (dropout.forward(&norm.forward(&x)?)?, Attention::new().padding(&ids.ne(0)?));
        let x = blocks.iter().try_fold(x, |x, block| block.forward(&x, &attention, dropout))?;
        head.forward(&dropout.forward(&pooler.forward(&x.index(1, 0)?)?.tanh()?)?)
    }))
}
