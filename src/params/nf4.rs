//! 4-bit NormalFloat (NF4), from "QLoRA: Efficient Finetuning of Quantized LLMs" (Dettmers et al., 2023).
//!
//! Each block of 64 neighbouring weights is divided by its largest magnitude, and each weight becomes the nearest of 16
//! levels. Byte `i` of a block holds its weights `i` and `i + 32`, so that both halves are read with a stride of 1.

use hotloop_hl::Result;
use hotloop_math::{DType, Tensor, Term};

const BLOCK: usize = 64;

/// Quantiles of the normal distribution, scaled to reach -1 and 1, with an exact 0.
const LEVELS: [f32; 16] = [
    -1.0,
    -0.6961928,
    -0.52507305,
    -0.3949175,
    -0.28444138,
    -0.18477343,
    -0.091050036,
    0.0,
    0.0795803,
    0.1609302,
    0.2461123,
    0.33791524,
    0.44070983,
    0.562617,
    0.72295684,
    1.0,
];

/// The `[blocks, 1, 32]` bytes and the `[blocks, 1, 1]` scales. Zeros fill the last block.
#[track_caller]
pub(super) fn quantize(weights: &Tensor) -> Result<(Tensor, Tensor)> {
    let (len, blocks) = (weights.len(), weights.len().div_ceil(BLOCK));
    let halves =
        weights.reshape([len])?.pad(0, [0, blocks * BLOCK - len], 0)?.reshape([blocks, 2, BLOCK / 2])?;
    let scales = halves.abs()?.max_keepdim([1, 2])?.cast(DType::F32)?;
    let [low, high] = halves.chunk(1)?;
    let codes = Tensor::map([&low, &high, &scales], DType::U8, |[low, high, scale]| {
        nearest(low / scale) + nearest(high / scale) * 16.0
    })?;
    Ok((codes, scales))
}

/// How many of the midpoints between levels lie below `value`. In a block of zeros that is NaN, and any level serves.
fn nearest(value: Term) -> Term {
    let above = |level: usize| value.gt(f64::from(LEVELS[level - 1].midpoint(LEVELS[level])));
    (2..LEVELS.len()).fold(above(1), |count, level| count + above(level))
}

/// The level of `code`, which is among the `count` from `first` on, by bisection.
fn level(code: Term, first: usize, count: usize) -> Term {
    let (half, is_low) = (count / 2, code.lt((first + count / 2) as f64));
    match half {
        1 => is_low.select(f64::from(LEVELS[first]), f64::from(LEVELS[first + 1])),
        _ => is_low.select(level(code, first, half), level(code, first + half, half)),
    }
}

/// The weights of `shape` that [`quantize`] made these of.
#[track_caller]
pub(super) fn dequantize(codes: &Tensor, scales: &Tensor, shape: &[usize], dtype: DType) -> Result<Tensor> {
    let is_high = Tensor::from_bytes(&[0, 1], DType::Bool, [2, 1], codes.device())?;
    let weights = Tensor::map([codes, &is_high, scales], dtype, |[byte, is_high, scale]| {
        let byte = byte.cast(DType::F32);
        let high = (byte * 0.0625).floor();
        level(is_high.select(high, byte - high * 16.0), 0, LEVELS.len()) * scale
    })?;
    weights.flatten(0)?.slice(0, ..shape.iter().product::<usize>())?.reshape(shape)
}
