//! Scaled dot-product attention.

use hotloop_hl::Result;
use hotloop_kernels::DType;
use hotloop_kernels::elementwise::Builder;

use crate::Tensor;
use crate::formula::Formula;
use crate::tensor::require;

/// Scaled dot-product attention: `softmax(q kᵀ * scale) v` in each head.
///
/// A query that may attend to no key gives zeros, and passes no gradient.
///
/// ```
/// use hotloop_math::{Attention, Tensor};
///
/// let qkv = Tensor::normal([2, 10, 3, 4, 16], 0.0, 1.0)?; // [batch, position, 3, head, size]
/// let mixed = Attention::new().causal(true).apply_packed(&qkv)?;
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

    /// Attends only to the keys where `mask`, a bool `[batch, keys]` tensor, is true. The keys and values
    /// that it hides must still be finite.
    #[must_use]
    pub fn padding(self, mask: &Tensor) -> Self {
        Self { padding: Some(mask.clone()), ..self }
    }

    /// Attends with `[batch, heads, positions, size]` tensors of one float type. The result has `q`'s shape.
    ///
    /// `k` and `v` have one shape. They may have fewer heads than `q`: each then serves a run of
    /// neighbouring query heads. The result and the gradients lie in memory as `[batch, position, head, size]`.
    #[track_caller]
    pub fn apply(&self, q: &Tensor, k: &Tensor, v: &Tensor) -> Result<Tensor> {
        self.check(q, k, v)?;
        self.in_basic_operations(q, k, v)
    }

    /// Attends with the queries, keys and values in one `[batch, position, 3, head, size]` tensor, as a
    /// linear layer gives them. The result is `[batch, position, head, size]`.
    #[track_caller]
    pub fn apply_packed(&self, qkv: &Tensor) -> Result<Tensor> {
        require!(
            qkv,
            "attention",
            matches!(qkv.shape(), [_, _, 3, _, _]),
            "expected [batch, position, 3, head, size], found shape {:?}",
            qkv.shape()
        );
        let [q, k, v] = [0, 1, 2].map(|part| qkv.index(2, part)?.transpose(1, 2));
        self.apply(&q?, &k?, &v?)?.transpose(1, 2)
    }

    #[track_caller]
    fn check(&self, q: &Tensor, k: &Tensor, v: &Tensor) -> Result<()> {
        let fits = match (q.shape(), k.shape()) {
            (&[batch, heads, _, size], &[own_batch, own_heads, _, own_size]) => {
                (batch, size) == (own_batch, own_size)
                    && heads.is_multiple_of(own_heads)
                    && k.shape() == v.shape()
            }
            _ => false,
        };
        require!(q, "attention", fits, "{q:?}, {k:?} and {v:?} do not fit [batch, heads, positions, size]");
        Ok(())
    }

    #[track_caller]
    fn in_basic_operations(&self, q: &Tensor, k: &Tensor, v: &Tensor) -> Result<Tensor> {
        let ([batch, heads, queries, size], [_, key_heads, keys, _]) = (q.dims()?, k.dims()?);
        let (dtype, shape) = (q.dtype(), [batch, heads, queries, keys]);
        // The queries of a group are the rows of one product, so that no key is repeated.
        let rows = heads / key_heads.max(1) * queries;
        let q = q.cast(DType::F32)?.reshape([batch, key_heads, rows, size])?;
        let scale = self.scale.unwrap_or(1.0 / (size.max(1) as f64).sqrt());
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
        mixed.laid_out_as(&hotloop_kernels::View::in_order(dtype, mixed.shape(), &[0, 2, 1, 3])?)
    }
}
