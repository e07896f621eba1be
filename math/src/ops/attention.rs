//! Scaled dot-product attention, fused on every device.

use hotloop_hl::Result;
use hotloop_kernels::DType;
use hotloop_kernels::ops::attention::{Attention as Fused, AttentionBackward, AttentionKernel, Extras};

use crate::autograd::attach;
use crate::dispatch::{apply, apply_n};
use crate::formula::Draw;
use crate::tensor::require;
use crate::{Modes, Tensor};

const NAME: &str = "attention";

/// Scaled dot-product attention: `softmax(q kᵀ * scale) v` in each head.
///
/// The options combine freely. A score is scaled, soft-capped, biased and masked, in that order. A query that may attend
/// to no key gives zeros, and passes no gradient. As in PyTorch, a hidden key or value that is not finite can still give NaN.
///
/// The matrix of scores is never stored, so memory grows in line with the length.
///
/// ```
/// # use hotloop_math::{Attention, Tensor};
/// let qkv = Tensor::normal([1, 5, 3, 4, 16], 0.0, 1.0)?; // [batch, position, 3, head, size]
/// let ids = Tensor::from_slice(&[0i64, 0, 0, 1, 1], [1, 5])?; // Two documents in one row.
/// let mixed = Attention::new().causal(true).documents(&ids).forward_packed(&qkv)?;
/// assert_eq!(mixed.shape(), [1, 5, 4, 16]);
/// # Ok::<(), hotloop_hl::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Attention {
    causal: bool,
    window: Option<usize>,
    scale: Option<f64>,
    soft_cap: Option<f64>,
    dropout: f64,
    tensors: Extras<Tensor>,
    kernel: AttentionKernel,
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

    /// Puts query `i` at position `offset + i` among the keys, for the causal mask, the window and the documents.
    /// `offset` holds one integer, or one for each batch entry. With a KV cache it is the number of earlier tokens, and
    /// one recording serves every position. The rest of the cache must be finite: start it as zeros.
    #[must_use]
    pub fn offset(mut self, offset: &Tensor) -> Self {
        self.tensors.offsets = Some(offset.detach());
        self
    }

    /// A sliding window: a query attends only to keys that are fewer than `len` positions from its own. With a causal
    /// mask those are `len` keys, itself included.
    #[must_use]
    pub fn window(self, len: usize) -> Self {
        Self { window: Some(len), ..self }
    }

    /// Packed documents: `ids` are `[batch, keys]` integers, each run of equal ones is a document, and no query attends
    /// outside its own. One recording serves every packing, and the scores between documents cost nothing.
    #[must_use]
    pub fn documents(mut self, ids: &Tensor) -> Self {
        self.tensors.documents = Some(ids.detach());
        self
    }

    /// Attends only to the keys where `mask`, a bool `[batch, keys]` tensor, is true.
    #[must_use]
    pub fn padding(mut self, mask: &Tensor) -> Self {
        self.tensors.padding = Some(mask.detach());
        self
    }

    /// Counts only the scores where `mask` is true: bools that broadcast to `[batch, heads, queries, keys]`. It saves no
    /// work, as the other kinds of mask do.
    #[must_use]
    pub fn mask(mut self, mask: &Tensor) -> Self {
        self.tensors.mask = Some(mask.detach());
        self
    }

    /// Adds `bias`, floats that broadcast to `[batch, heads, queries, keys]`, to the scores. It gets a gradient. -inf, or
    /// anything below -1e30, hides a key.
    #[must_use]
    pub fn bias(mut self, bias: &Tensor) -> Self {
        self.tensors.bias = Some(bias.clone());
        self
    }

    /// Sets what the scores are multiplied by: at first, 1 over the square root of a head's size.
    #[must_use]
    pub fn scale(self, scale: f64) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// Soft-capping: each scaled score becomes `cap * tanh(score / cap)`.
    #[must_use]
    pub fn soft_cap(self, cap: f64) -> Self {
        Self { soft_cap: Some(cap), ..self }
    }

    /// In [training](Modes::training), zeroes each weight with this probability, rounded to 65,536ths, and scales the
    /// others to keep the mean. All devices drop the same weights from the same seed.
    #[must_use]
    pub fn dropout(self, probability: f64) -> Self {
        Self { dropout: probability, ..self }
    }

    /// Keeps a GPU from using any kernel that is faster than `kernel`, to test or time that one.
    #[doc(hidden)]
    #[must_use]
    pub fn kernel(self, kernel: AttentionKernel) -> Self {
        Self { kernel, ..self }
    }

    /// Attends with `[batch, heads, positions, size]` tensors of one float type. The result has `q`'s shape.
    ///
    /// `k` and `v` have one shape. With fewer heads than `q`, this is grouped-query attention (GQA): each serves a
    /// run of neighbouring query heads. The result and the gradients lie in memory as `[batch, position, head, size]`.
    #[track_caller]
    pub fn forward(&self, q: &Tensor, k: &Tensor, v: &Tensor) -> Result<Tensor> {
        self.attend([q, k, v], None)
    }

    /// Attends with the queries, keys and values in one `[batch, position, 3, head, size]` tensor, as a
    /// linear layer gives them. The result is `[batch, position, head, size]`.
    #[track_caller]
    pub fn forward_packed(&self, qkv: &Tensor) -> Result<Tensor> {
        let shape = qkv.shape();
        let fits = matches!(shape, [_, _, 3, _, _]);
        require!(qkv, NAME, fits, "expected [batch, position, 3, head, size], found shape {shape:?}");
        let [q, k, v] = [0, 1, 2].map(|part| qkv.index(2, part)?.transpose(1, 2));
        self.attend([&q?, &k?, &v?], Some(qkv))?.transpose(1, 2)
    }

    /// Checks the settings and the operands. Returns the operation with no dropout yet, and its further inputs.
    #[track_caller]
    fn checked(&self, qkv: [&Tensor; 3]) -> Result<(Fused, Extras<Tensor>)> {
        let (q, dropout, mut extras) = (qkv[0], self.dropout, self.tensors.clone());
        let scale =
            self.scale.unwrap_or(1.0 / (q.shape().last().map_or(1, |&size| size.max(1)) as f64).sqrt());
        require!(q, NAME, (scale as f32).is_finite(), "the scale is {scale}");
        require!(
            q,
            NAME,
            self.window != Some(0),
            "the window is 0; it must hold at least the query's own position"
        );
        require!(
            q,
            NAME,
            (0.0..=1.0).contains(&dropout),
            "the dropout's probability is {dropout}, outside 0 to 1"
        );
        if let Some(cap) = self.soft_cap {
            require!(
                q,
                NAME,
                cap > 0.0 && (cap as f32).is_normal(),
                "the soft cap is {cap:?}; it must be a finite f32 above 0"
            );
        }
        for own in [&mut extras.mask, &mut extras.bias].into_iter().flatten() {
            *own = own.reshape([&[1; 4][own.rank().min(4)..], own.shape()].concat())?;
        }
        if let Some(bias) =
            extras.bias.as_mut().filter(|bias| bias.dtype().is_float() && bias.dtype() != q.dtype())
        {
            *bias = bias.cast(DType::F32)?;
        }
        let op = Fused {
            causal: self.causal,
            reach: self.window.map(|len| len - 1),
            scale: scale as f32,
            soft_cap: self.soft_cap.map(|cap| cap as f32),
            dropped: 0,
            extras: extras.filled(std::iter::repeat(())),
            kernel: self.kernel,
        };
        let operands = || qkv.into_iter().chain(extras.iter());
        op.check(&Vec::from_iter(operands().map(|operand| operand.view.clone()))).map_err(q.blame(NAME))?;
        for (device, other) in operands().map(|other| (q.device(), other.device())) {
            require!(q, NAME, other == device, "the operands are on different devices, {device} and {other}");
        }
        Ok((op, extras))
    }

    /// If the three are views of `packed`, their gradient goes straight to that.
    #[track_caller]
    fn attend(&self, qkv: [&Tensor; 3], packed: Option<&Tensor>) -> Result<Tensor> {
        let ([q, k, v], (mut op, mut extras)) = (qkv, self.checked(qkv)?);
        let ([batch, heads, queries, size], keys, bias) = (q.dims()?, k.shape()[2], extras.bias.clone());
        let sources = Vec::from_iter(
            packed.as_ref().map_or(&qkv[..], std::slice::from_ref).iter().copied().chain(&bias),
        );
        let layout = Fused::layout(q.dtype(), q.shape())?;
        if q.is_empty() || k.is_empty() {
            let zeros = q.detach().full_like(0)?.laid_out_as(&layout)?;
            return Ok(zeros.with_gradient(&sources, |back, index| back.inputs[index].full_like(0)));
        }

        // Tensor cores read aligned rows. Zeros at the end of each head change no score.
        let aligns = q.device().is_cuda() && q.dtype() != DType::F32;
        if aligns && !size.is_multiple_of(Fused::HEAD_UNIT) {
            let padded =
                |heads: &Tensor| heads.pad(3, [0, size.next_multiple_of(Fused::HEAD_UNIT) - size], 0);
            let output =
                self.clone().scale(op.scale.into()).forward(&padded(q)?, &padded(k)?, &padded(v)?)?;
            return output.slice(3, ..size)?.laid_out_as(&layout);
        }
        let mut inputs = Vec::from(qkv.map(Tensor::detach));
        for heads in inputs.iter_mut().filter(|heads| aligns && !Fused::reads_on_gpu(&heads.view)) {
            *heads = heads.laid_out_as(&Fused::layout(heads.dtype(), heads.shape())?)?;
        }
        for integers in [&mut extras.documents, &mut extras.offsets].into_iter().flatten() {
            *integers = integers.cast(DType::I64)?.contiguous()?;
        }
        extras.padding = extras.padding.map(|mask| mask.contiguous()).transpose()?;
        op.dropped = if Modes::current().training { (self.dropout * 65536.0).round() as u32 } else { 0 };
        if op.dropped > 0 {
            let draw = Draw::new(Fused::draws([batch, heads, queries, keys]));
            (extras.generator, op.extras.generator) = (Some(draw.to_tensor(q.device())?), Some(()));
        }
        inputs.extend(extras.iter().map(Tensor::detach));

        let [mut output, stats] = apply_n(op, &Vec::from_iter(&inputs))?;
        let (packed, has_bias) = (packed.is_some(), bias.is_some());
        attach(std::slice::from_mut(&mut output), &sources, move |back| {
            let (output, Some(gradient)) = (&back.outputs[0], &back.gradients[0]) else {
                return Ok(Vec::new());
            };
            let bias = back.inputs.last().filter(|_| has_bias && back.needed.last() == Some(&true));
            let of_bias = bias.is_some_and(|bias| bias.shape()[3] == keys);
            let gradient = gradient.laid_out_as(&output.view)?;
            let operands = Vec::from_iter([output, &stats, &gradient].into_iter().chain(&inputs));
            let mut gradients = apply(AttentionBackward { forward: op, packed, of_bias }, &operands)?;
            // What moves all of a query's scores alike changes nothing.
            gradients.extend(bias.filter(|_| !of_bias).map(|bias| bias.full_like(0)).transpose()?);
            Ok(gradients.into_iter().map(Some).collect())
        });
        Ok(output)
    }
}
