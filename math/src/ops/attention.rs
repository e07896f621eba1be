//! Scaled dot-product attention: fused where the device can, and else in basic operations.

use hotloop_hl::{Error, Result, Worker};
use hotloop_kernels::ops::attention::{Attention as Fused, AttentionBackward, ORDER};
use hotloop_kernels::ops::elementwise::Builder;
use hotloop_kernels::{DType, View};
use parking_lot::Mutex;

use crate::autograd::attach;
use crate::dispatch::{apply, apply_n};
use crate::formula::Formula;
use crate::tensor::require;
use crate::{Modes, Tensor};

/// Scaled dot-product attention: `softmax(q kᵀ * scale) v` in each head.
///
/// A query that may attend to no key gives zeros, and passes no gradient.
///
/// The matrix of scores is never stored on a CPU, nor on a GPU in bf16 and f16 with cuDNN, which takes about
/// a second to plan each new shape. Other cases store it in f32, after a warning that gives the reason.
///
/// ```
/// # use hotloop_math::{Attention, Tensor};
/// let qkv = Tensor::normal([2, 10, 3, 4, 16], 0.0, 1.0)?; // [batch, position, 3, head, size]
/// let mixed = Attention::new().causal(true).forward_packed(&qkv)?;
/// assert_eq!(mixed.shape(), [2, 10, 4, 16]);
/// # Ok::<(), hotloop_hl::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Attention {
    causal: bool,
    scale: Option<f64>,
    padding: Option<Tensor>,
}

impl Attention {
    /// Attention of every query to every key.
    pub fn new() -> Self {
        Self::default()
    }

    /// Lets query `i` attend only to keys 0 to `i`, however many keys there are, as PyTorch's `is_causal` does.
    #[must_use]
    pub fn causal(self, causal: bool) -> Self {
        Self { causal, ..self }
    }

    /// Sets what the scores are multiplied by: at first, 1 over the square root of a head's size.
    #[must_use]
    pub fn scale(self, scale: f64) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// Attends only to the keys where `mask`, a bool `[batch, keys]` tensor, is true. As in PyTorch, a key
    /// or value that it hides and that is not finite can still give NaN.
    #[must_use]
    pub fn padding(self, mask: &Tensor) -> Self {
        Self { padding: Some(mask.clone()), ..self }
    }

    /// Attends with `[batch, heads, positions, size]` tensors of one float type. The result has `q`'s shape.
    ///
    /// `k` and `v` have one shape. With fewer heads than `q`, this is grouped-query attention (GQA): each serves a
    /// run of neighbouring query heads. The result, and the fused gradients, lie in memory as
    /// `[batch, position, head, size]`.
    #[track_caller]
    pub fn forward(&self, q: &Tensor, k: &Tensor, v: &Tensor) -> Result<Tensor> {
        self.attend([q, k, v], None)
    }

    /// Attends with the queries, keys and values in one `[batch, position, 3, head, size]` tensor, as a
    /// linear layer gives them. The result is `[batch, position, head, size]`.
    #[track_caller]
    pub fn forward_packed(&self, qkv: &Tensor) -> Result<Tensor> {
        require!(
            qkv,
            "attention",
            matches!(qkv.shape(), [_, _, 3, _, _]),
            "expected [batch, position, 3, head, size], found shape {:?}",
            qkv.shape()
        );
        let [q, k, v] = [0, 1, 2].map(|part| qkv.index(2, part)?.transpose(1, 2));
        self.attend([&q?, &k?, &v?], Some(qkv))?.transpose(1, 2)
    }

    /// If the three are views of `packed`, the fused gradient goes straight to that.
    #[track_caller]
    fn attend(&self, qkv: [&Tensor; 3], packed: Option<&Tensor>) -> Result<Tensor> {
        let ([q, k, v], device) = (qkv, qkv[0].device());
        let operands = || qkv.into_iter().chain(&self.padding);
        Fused::check(&Vec::from_iter(operands().map(|operand| operand.view.clone())))
            .map_err(q.blame("attention"))?;
        for other in operands().map(Tensor::device) {
            require!(
                q,
                "attention",
                other == device,
                "the operands are on different devices, {device} and {other}"
            );
        }
        let scale = self.scale.unwrap_or(1.0 / (q.shape()[3].max(1) as f64).sqrt());
        require!(q, "attention", (scale as f32).is_finite(), "the scale is {scale}");
        if q.is_empty() || k.is_empty() {
            return self.in_basic_operations(q, k, v, scale);
        }

        let size = q.shape()[3];
        if device.is_cuda() && q.dtype() != DType::F32 && !size.is_multiple_of(Fused::HEAD_UNIT) {
            // Zeros at the end of each head change no score.
            let padded = |heads: &Tensor| {
                let zeros = heads.slice(3, ..1)?.full_like(0)?;
                let shape = [&heads.shape()[..3], &[size.next_multiple_of(Fused::HEAD_UNIT) - size]].concat();
                Tensor::concat(&[heads, &zeros.broadcast_to(shape)?], 3)
            };
            let output = self.clone().scale(scale).forward(&padded(q)?, &padded(k)?, &padded(v)?)?;
            return output.slice(3, ..size)?.laid_out_as(&by_position(q.dtype(), q.shape())?);
        }

        // The layouts to read. Nothing is copied into them until the fused form is certain.
        let mut views = Vec::new();
        for tensor in qkv {
            let in_place = !device.is_cuda() || Fused::reads_on_gpu(&tensor.view);
            views.push(if in_place {
                tensor.view.clone()
            } else {
                by_position(tensor.dtype(), tensor.shape())?
            });
        }
        if let Some(mask) = &self.padding {
            views.push(View::dense(DType::Bool, mask.shape())?);
        }
        let (forward, modes) = (Fused { causal: self.causal, scale: scale as f32 }, Modes::current());
        let backward =
            AttentionBackward { forward, packed: packed.is_some(), deterministic: modes.deterministic };
        if device.is_cuda() {
            let is_tracked = modes.gradients && qkv.iter().any(|tensor| tensor.is_tracked());
            let stream = Worker::stream_on(device)?;
            if let Err(reason) = forward.try_on_gpu(&views, is_tracked.then_some(backward), &stream) {
                // f32 has no fused form to fall back from.
                if q.dtype() != DType::F32 {
                    stream.allow_fallback(&reason).map_err(q.blame("attention"))?;
                }
                warn_once(&reason, q, k);
                return self.in_basic_operations(q, k, v, scale);
            }
        }
        let mut inputs = Vec::new();
        for (operand, view) in operands().map(Tensor::detach).zip(&views) {
            inputs.push(if operand.view == *view { operand } else { operand.laid_out_as(view)? });
        }

        if let Some(mask) = self.padding.as_ref().filter(|_| device.is_cuda() && q.dtype() == DType::F16) {
            // An f16 bias cannot outweigh every score. Hidden keys become copies of the first real one, which it can.
            let ([batch, heads, keys, size], first) = (k.dims()?, mask.cast(DType::U8)?.argmax(1)?);
            let real = inputs[1]
                .gather(2, &first.reshape([batch, 1, 1, 1])?.broadcast_to([batch, heads, 1, size])?)?;
            let safe = mask.reshape([batch, 1, keys, 1])?.select(&inputs[1], real)?;
            inputs[1] = safe.laid_out_as(&by_position(k.dtype(), k.shape())?)?;
        }

        let [mut output, stats] = apply_n(forward, &Vec::from_iter(&inputs))?;
        let sources = packed.as_ref().map_or(&qkv[..], std::slice::from_ref);
        attach(std::slice::from_mut(&mut output), sources, move |back| {
            let (output, Some(gradient)) = (&back.outputs[0], &back.gradients[0]) else {
                return Ok(Vec::new());
            };
            let gradient = gradient.laid_out_as(&output.view)?;
            let deterministic = backward.deterministic || Modes::current().deterministic;
            let operands = Vec::from_iter([output, &stats, &gradient].into_iter().chain(&inputs));
            Ok(apply(AttentionBackward { deterministic, ..backward }, &operands)?
                .into_iter()
                .map(Some)
                .collect())
        });
        Ok(output)
    }

    #[track_caller]
    fn in_basic_operations(&self, q: &Tensor, k: &Tensor, v: &Tensor, scale: f64) -> Result<Tensor> {
        let ([batch, heads, queries, size], [_, key_heads, keys, _]) = (q.dims()?, k.dims()?);
        let (dtype, shape) = (q.dtype(), [batch, heads, queries, keys]);
        // The queries of a group are the rows of one product, so that no key is repeated.
        let rows = heads / key_heads.max(1) * queries;
        let q = q.cast(DType::F32)?.reshape([batch, key_heads, rows, size])?;
        let mut scores = q.matmul(&k.cast(DType::F32)?.t()?)?.mul(scale)?.reshape(shape)?;
        if self.causal {
            let builder = Builder::new();
            let mut formula = Formula::new("causal", &builder, &shape[2..], q.device());
            let allowed = formula.position(0)?.ge(formula.position(1)?);
            scores = formula.run(allowed, DType::Bool)?.select(&scores, f64::NEG_INFINITY)?;
        }
        if let Some(mask) = &self.padding {
            scores = mask.reshape([batch, 1, 1, keys])?.select(&scores, f64::NEG_INFINITY)?;
        }
        let weights = scores.softmax(-1)?.reshape([batch, key_heads, rows, keys])?;
        let mixed = weights.matmul(&v.cast(DType::F32)?)?.reshape([batch, heads, queries, size])?;
        mixed.laid_out_as(&by_position(dtype, mixed.shape())?)
    }
}

fn by_position(dtype: DType, shape: &[usize]) -> Result<View> {
    View::in_order(dtype, shape, &ORDER)
}

/// Says, once for each reason, that attention is not fused, and what that costs.
fn warn_once(reason: &Error, q: &Tensor, k: &Tensor) {
    static GIVEN: Mutex<Vec<String>> = Mutex::new(Vec::new());
    let (reason, mut given) = (reason.message(), GIVEN.lock());
    if !given.iter().any(|earlier| earlier == reason) {
        given.push(reason.to_owned());
        let mib = (q.len() / q.shape()[3]) as f64 * k.shape()[2] as f64 * 4.0 / f64::from(1 << 20);
        log::warn!(
            "attention of {q:?} is not fused: {reason}. Its scores take {mib:.1} MiB; each layer keeps that \
             much for its gradient, and needs a few times as much while it runs"
        );
    }
}

#[cfg(test)]
mod tests {
    use hotloop_hl::Device;

    use super::*;

    /// Only a GPU ever falls back, so this is what checks the basic form where there is none.
    #[test]
    fn the_basic_form_agrees_with_the_fused_one() -> Result<()> {
        let _worker = Worker::on(Device::CPU).bind()?;
        let input = |heads, positions| Tensor::normal([2, heads, positions, 8], 0.0, 1.0)?.tracked();
        let (q, k, v) = (input(4, 5)?, input(2, 3)?, input(2, 3)?);
        let mask = Tensor::from_slice(&[0.0f32, 1.0, 1.0, 0.0, 0.0, 0.0], [2, 3])?.cast(DType::Bool)?;
        let attention = Attention::new().causal(true).scale(0.5).padding(&mask);
        let results = |output: Tensor| -> Result<Vec<f32>> {
            let gradients = output.mul(&output.add(1.0)?)?.sum()?.backward()?;
            let all = [&output, gradients.of(&q)?, gradients.of(&k)?, gradients.of(&v)?];
            Ok(all.map(Tensor::to_vec).into_iter().collect::<Result<Vec<Vec<f32>>>>()?.concat())
        };
        let fused = results(attention.forward(&q, &k, &v)?)?;
        let basic = results(attention.in_basic_operations(&q, &k, &v, 0.5)?)?;
        assert!(fused.iter().zip(&basic).all(|(a, b)| (a - b).abs() < 1e-4), "{fused:?} and {basic:?}");
        Ok(())
    }
}
