//! What a sparse layer is made of. Its weights are dense tensors with zeros, packed anew at each use.

use hotloop_hl::Result;
use hotloop_kernels::DType;
use hotloop_kernels::ops::sparse::{Algorithm, Mask, Pruning};

use super::cores::{Epilogue, Packed, Request};
use super::{batched, plain};
use crate::Tensor;
use crate::dispatch::apply_n;

/// The heaviest mask of `weight` that is 2:4 along both axes, whatever the float type.
///
/// `older` holds another mask and a boolean scalar. Unless that is true, the other mask is returned.
#[track_caller]
pub fn mask(weight: &Tensor, older: Option<[&Tensor; 2]>) -> Result<Tensor> {
    let mut inputs = vec![batched("prune", weight)?];
    if let Some([older, due]) = older {
        inputs.extend([batched("prune", older)?, plain(due, DType::Bool)?]);
    }
    let [mask] = apply_n(Mask { pruning: Pruning::Tile, pairs: false }, &Vec::from_iter(&inputs))?;
    mask.reshape(weight.shape())
}

/// `[n, k]` times the transpose of `weight`, or with `transposed` times `weight`; none if no sparse cores can.
#[track_caller]
fn matmul(rows: &Tensor, weight: &Tensor, transposed: bool, bias: Option<&Tensor>) -> Result<Option<Tensor>> {
    let Some(packed) = Packed::new(&weight.unsqueeze(0)?, None, transposed)? else { return Ok(None) };
    let request = Request { output: weight.dtype(), transposed: false, algorithm: Algorithm::default() };
    let epilogue = Epilogue { bias: bias.cloned(), ..Epilogue::default() };
    let result = packed.matmul(&rows.cast(weight.dtype())?.unsqueeze(0)?, &epilogue, request)?;
    result.ok().map(|result| result.squeeze(0)).transpose()
}

/// As [`Tensor::linear`], with the output and the input's gradient on sparse cores where there are any.
///
/// `weight` must be zero outside a [`mask`]; nothing checks that. Its gradient is dense.
#[track_caller]
pub fn linear(input: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
    let fits = weight.rank() == 2
        && input.shape().last() == weight.shape().last()
        && bias.is_none_or(|bias| bias.shape() == &weight.shape()[..1]);
    let is_narrow = matches!(weight.dtype(), DType::Bf16 | DType::F16) && input.dtype() == weight.dtype();
    if !fits || !is_narrow || input.is_empty() {
        return input.linear(weight, bias);
    }
    let ([m, k], outer) = (weight.dims()?, &input.shape()[..input.rank() - 1]);
    let rows = input.reshape([input.len() / k, k])?;
    let Some(output) = matmul(&rows, weight, false, bias)? else { return input.linear(weight, bias) };
    let inputs = Vec::from_iter([&rows, weight].into_iter().chain(bias));
    let output = output.with_gradient(&inputs, |back, index| match index {
        0 => match matmul(back.gradient, &back.inputs[1], true, None)? {
            Some(gradient) => Ok(gradient),
            None => back.gradient.matmul(&back.inputs[1]),
        },
        1 => back.gradient.t()?.matmul(&back.inputs[0]),
        _ => Ok(back.gradient.clone()),
    });
    output.reshape([outer, &[m]].concat())
}
