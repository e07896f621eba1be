//! Fused attention and its gradients. Like FlashAttention, they never store the whole matrix of scores.
//!
//! The forward pass keeps one statistic for each query, the logarithm of its softmax's denominator, from
//! which the backward pass makes the weights again.

mod cpu;
mod cuda;
mod graph;
mod problem;

use hotloop_hl::{Result, Stream, ensure, error};

use crate::cuda::Compiler;
use crate::op::expect_like;
use crate::{Call, CpuPlan, CudaPlan, DType, Op, View, Views};

/// How results lie in memory: `[batch, position, head, size]`.
pub const ORDER: [usize; 4] = [0, 2, 1, 3];

/// The statistic of a query that attends to nothing. It makes each of that query's weights zero.
const UNATTENDED: f32 = 1e30;

/// From `[batch, heads, positions, size]` queries, keys and values, and perhaps a dense bool `[batch, keys]`
/// mask: the result, laid out in [`ORDER`], and f32 `[batch, heads, queries]` statistics. Nothing is empty.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Attention {
    /// Whether query `i` attends only to keys 0 to `i`.
    pub causal: bool,
    /// What the scores are multiplied by.
    pub scale: f32,
}

/// From the result, the statistics, the result's gradient (laid out as the result) and then the inputs of
/// an [`Attention`]: the gradients of the queries, the keys and the values, each laid out in [`ORDER`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AttentionBackward {
    /// The operation whose gradients these are.
    pub forward: Attention,
    /// Gives the three as one dense `[batch, position, 3, head, size]` output.
    pub packed: bool,
    /// Whether the sums keep one order.
    pub deterministic: bool,
}

/// The inputs of the backward pass that come before those of the forward pass.
const SAVED: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Sizes {
    dtype: DType,
    batch: usize,
    heads: usize,
    key_heads: usize,
    queries: usize,
    keys: usize,
    size: usize,
    padded: bool,
}

impl Sizes {
    /// Checks the inputs of a forward pass.
    fn of(inputs: &[View]) -> Result<Sizes> {
        let ([q, k, v] | [q, k, v, _]) = inputs else {
            return Err(error!(Invalid, "expected 3 or 4 inputs, found {}", inputs.len()));
        };
        let (&[batch, heads, queries, size], &[_, key_heads, keys, _]) = (q.shape(), k.shape()) else {
            let (q, k) = (q.shape(), k.shape());
            return Err(error!(
                Invalid,
                "expected [batch, heads, positions, size], found shapes {q:?} and {k:?}"
            ));
        };
        let dtype = q.dtype();
        ensure!(
            dtype.is_float() && [k.dtype(), v.dtype()] == [dtype; 2],
            "needs one float type, not {dtype}, {} and {}",
            k.dtype(),
            v.dtype()
        );
        ensure!(k.shape() == v.shape(), "keys {:?} and values {:?} differ in shape", k.shape(), v.shape());
        ensure!(
            k.shape() == [batch, key_heads, keys, size],
            "queries {:?} and keys {:?} differ in batch or size",
            q.shape(),
            k.shape()
        );
        ensure!(
            heads.is_multiple_of(key_heads),
            "{heads} query heads cannot share {key_heads} key heads evenly"
        );
        if let Some(mask) = inputs.get(3) {
            ensure!(
                mask.dtype() == DType::Bool && mask.shape() == [batch, keys],
                "the padding mask must be bool[{batch}, {keys}], not {}{:?}",
                mask.dtype(),
                mask.shape()
            );
        }
        Ok(Sizes { dtype, batch, heads, key_heads, queries, keys, size, padded: inputs.len() == 4 })
    }

    /// The query heads that share a key head, in grouped-query attention (GQA).
    fn group(self) -> usize {
        self.heads / self.key_heads
    }

    /// The arithmetic of `products` matmuls over the scores that count.
    fn flops(self, causal: bool, products: u128) -> u64 {
        let (queries, keys) = (self.queries as u128, self.keys as u128);
        let side = queries.min(keys);
        let scores = if causal { side * (side + 1) / 2 + (queries - side) * keys } else { queries * keys };
        (2 * products * scores * (self.batch * self.heads * self.size) as u128).try_into().unwrap_or(u64::MAX)
    }
}

impl Attention {
    /// On a GPU, the size of a head is a multiple of this.
    pub const HEAD_UNIT: usize = cuda::ALIGNED;

    /// Checks the shapes and types of queries, keys, values and a mask, which here may be empty or have gaps.
    pub fn check(inputs: &[View]) -> Result<()> {
        Sizes::of(inputs).map(drop)
    }

    /// Whether a GPU can read these queries, keys or values where they lie.
    pub fn reads_on_gpu(view: &View) -> bool {
        let mut outer = view.shape().iter().zip(view.strides()).take(3).filter(|(size, _)| **size > 1);
        view.strides().get(3) == Some(&1)
            && view.offset().is_multiple_of(cuda::ALIGNED)
            && outer.all(|(_, &stride)| stride > 0 && stride.is_multiple_of(cuda::ALIGNED))
    }

    /// The reason, if `stream`'s GPU cannot run this on `inputs`, or cannot run `backward` after it. Only
    /// making the plans tells, so this makes them, and they are kept for the calls.
    pub fn try_on_gpu(
        self,
        inputs: &[View],
        backward: Option<AttentionBackward>,
        stream: &Stream,
    ) -> Result<()> {
        let outputs = self.outputs(inputs)?;
        cuda::Launches::forward(self, inputs, &outputs, stream)?;
        if let Some(backward) = backward {
            let inputs = [&outputs[..], &outputs[..1], inputs].concat();
            cuda::Launches::backward(backward, &inputs, &backward.outputs(&inputs)?, stream)?;
        }
        Ok(())
    }
}

// SAFETY: the plans read the inputs by their strides, and write each row of both outputs.
unsafe impl Op for Attention {
    fn name(&self) -> &str {
        "attention"
    }

    fn outputs(&self, inputs: &[View]) -> Result<Views> {
        let dtype = Sizes::of(inputs)?.dtype;
        ensure!(!inputs.iter().any(View::is_empty), "an input is empty");
        ensure!(inputs.get(3).is_none_or(View::is_dense), "the padding mask has gaps");
        let shape = inputs[0].shape();
        Ok([View::in_order(dtype, shape, &ORDER)?, View::dense(DType::F32, &shape[..3])?].into())
    }

    fn flops(&self, call: &Call) -> u64 {
        Sizes::of(call.inputs()).map_or(0, |sizes| sizes.flops(self.causal, 2))
    }

    fn prepare_cpu(&self, call: &Call) -> Result<CpuPlan> {
        cpu::forward(*self, call)
    }

    fn prepare_cuda(&self, call: &Call, compiler: &Compiler) -> Result<CudaPlan> {
        cuda::forward(*self, call, compiler)
    }
}

impl AttentionBackward {
    /// For each of the three gradients: which output holds it, and its `[batch, heads, positions, size]` view.
    fn gradients(self, outputs: &[View]) -> Result<[(usize, View); 3]> {
        let place = |part: usize| -> Result<(usize, View)> {
            if !self.packed {
                return Ok((part, outputs[part].clone()));
            }
            let (whole, axes) = (&outputs[0], [0, 3, 1, 4]);
            let (shape, strides) =
                (axes.map(|axis| whole.shape()[axis]), axes.map(|axis| whole.strides()[axis]));
            Ok((0, View::strided(whole.dtype(), &shape, &strides, part * whole.strides()[2])?))
        };
        Ok([place(0)?, place(1)?, place(2)?])
    }
}

// SAFETY: the saved inputs are checked against the forward pass's outputs, and the plans write each row of
// the three gradients, which together fill the outputs.
unsafe impl Op for AttentionBackward {
    fn name(&self) -> &str {
        "attention_backward"
    }

    fn outputs(&self, inputs: &[View]) -> Result<Views> {
        let (saved, inputs) = inputs.split_at(SAVED.min(inputs.len()));
        let expected = self.forward.outputs(inputs)?;
        for (view, expected) in saved.iter().zip([&expected[0], &expected[1], &expected[0]]) {
            expect_like(view, expected)?;
        }
        let Sizes { dtype, batch, heads, queries, size, .. } = Sizes::of(inputs)?;
        if !self.packed {
            return inputs[..3].iter().map(|view| View::in_order(dtype, view.shape(), &ORDER)).collect();
        }
        ensure!(inputs[0].shape() == inputs[1].shape(), "packed queries and keys have one shape");
        Ok(Views::from_elem(View::dense(dtype, &[batch, queries, 3, heads, size])?, 1))
    }

    fn flops(&self, call: &Call) -> u64 {
        Sizes::of(&call.inputs()[SAVED..]).map_or(0, |sizes| sizes.flops(self.forward.causal, 5))
    }

    fn prepare_cpu(&self, call: &Call) -> Result<CpuPlan> {
        cpu::backward(*self, call)
    }

    fn prepare_cuda(&self, call: &Call, compiler: &Compiler) -> Result<CudaPlan> {
        cuda::backward(*self, call, compiler)
    }
}
