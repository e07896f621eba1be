//! The benchmarks' ConvNeXt-T, as timm has it.

use hotloop::{Conv2d, ConvOptions, DType, LayerNorm, Linear, Params, Result, Tensor};

use crate::model::Forward;

/// The channels and the blocks of each stage.
const STAGES: [(usize, usize); 4] = [(96, 3), (192, 3), (384, 9), (768, 3)];

fn layer_norm(params: Params, channels: usize) -> Result<LayerNorm> {
    Ok(LayerNorm::new(params, channels)?.epsilon(1e-6))
}

/// A layer norm over each pixel's channels.
fn pixel_norm(params: Params, channels: usize) -> Result<Forward> {
    let norm = layer_norm(params, channels)?;
    Ok(Box::new(move |x| norm.forward(&x.permute([0, 2, 3, 1])?)?.permute([0, 3, 1, 2])))
}

/// A convolution whose stride is its kernel.
fn patches(params: Params, inputs: usize, outputs: usize, size: usize) -> Result<Forward> {
    let conv = Conv2d::new(params, inputs, outputs, size, ConvOptions::new().stride(size))?;
    Ok(Box::new(move |x| conv.forward(x)))
}

fn block(params: Params, channels: usize) -> Result<Forward> {
    let depthwise = ConvOptions::new().padding(3).groups(channels);
    let conv = Conv2d::new(params.at("conv_dw"), channels, channels, 7, depthwise)?;
    let norm = layer_norm(params.at("norm"), channels)?;
    let expand = Linear::new(params.at("fc1"), channels, 4 * channels)?;
    let contract = Linear::new(params.at("fc2"), 4 * channels, channels)?;
    let scale = params.param("gamma", || Tensor::ones([channels], DType::F32)?.mul(1e-6))?;
    Ok(Box::new(move |x| {
        let _scope = params.scope();
        let normed = norm.forward(&conv.forward(x)?.permute([0, 2, 3, 1])?)?;
        let branch = contract.forward(&expand.forward(&normed)?.gelu()?)?.mul(scale.value()?)?;
        x.add(branch.permute([0, 3, 1, 2])?)
    }))
}

pub fn build(params: &Params, classes: usize) -> Result<Forward> {
    let mut inputs = STAGES[0].0;
    let stem = params.at("stem");
    let mut layers = vec![patches(stem.at(0), 3, inputs, 4)?, pixel_norm(stem.at(1), inputs)?];
    for (index, (channels, depth)) in STAGES.into_iter().enumerate() {
        let stage = params.at("stages").at(index);
        if channels != inputs {
            layers.push(pixel_norm(stage.at("downsample").at(0), inputs)?);
            layers.push(patches(stage.at("downsample").at(1), inputs, channels, 2)?);
        }
        for index in 0..depth {
            layers.push(block(stage.at("blocks").at(index), channels)?);
        }
        inputs = channels;
    }
    let (norm, head) =
        (layer_norm(params.at("norm"), inputs)?, Linear::new(params.at("head"), inputs, classes)?);
    Ok(Box::new(move |images| {
        let x = layers.iter().try_fold(images.clone(), |x, layer| layer(&x))?;
        head.forward(&norm.forward(&x.global_avg_pool2d()?)?)
    }))
}
