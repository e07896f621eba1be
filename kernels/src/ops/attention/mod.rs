//! Fused attention and its gradients. Like FlashAttention, they never store the whole matrix of scores.
//!
//! The forward pass keeps two statistics for each query: its largest score, and the logarithm of its softmax's
//! denominator after that is subtracted. From these the backward pass makes the weights again.

mod cpu;
mod cuda;
mod problem;

use hotloop_hl::{Result, ensure};
pub use problem::{Attention, AttentionKernel, Extras};
use problem::{ORDER, SAVED, Sizes};

use crate::cuda::Compiler;
use crate::op::{expect_dense, expect_like};
use crate::{Call, CpuPlan, CudaPlan, DType, Op, View, Views};
pub use problem::AttentionBackward;

impl Attention {
    /// A GPU's tensor cores take heads whose size is a multiple of this.
    pub const HEAD_UNIT: usize = cuda::ALIGNED;

    /// Checks the shapes and types of the inputs, which here may be empty, have gaps, and be any integers.
    pub fn check(&self, inputs: &[View]) -> Result<()> {
        Sizes::of(self, inputs).map(drop)
    }

    /// Whether a GPU's tensor cores can read these queries, keys or values where they lie.
    pub fn reads_on_gpu(view: &View) -> bool {
        cuda::is_aligned(view)
    }

    /// The layout of a result or a gradient of `shape`: `[batch, position, head, size]`.
    pub fn layout(dtype: DType, shape: &[usize]) -> Result<View> {
        View::in_order(dtype, shape, &ORDER)
    }
}

// SAFETY: the plans read the inputs by their strides, and write each row of both outputs.
unsafe impl Op for Attention {
    fn name(&self) -> &str {
        "attention"
    }

    fn outputs(&self, inputs: &[View]) -> Result<Views> {
        let Sizes { dtype, batch, heads, queries, keys, .. } = Sizes::of(self, inputs)?;
        ensure!(!inputs.iter().any(View::is_empty), "an input is empty");
        let Extras { padding, documents, offsets, generator, .. } = self.extras.filled(&inputs[3..]);
        padding.iter().try_for_each(|view| expect_dense(view, DType::Bool, &[batch, keys]))?;
        [documents, offsets]
            .iter()
            .flatten()
            .try_for_each(|view| expect_dense(view, DType::I64, view.shape()))?;
        generator.iter().try_for_each(|view| expect_dense(view, DType::I64, &[2]))?;
        let statistics = View::dense(DType::F32, &[batch, heads, queries, 2])?;
        Ok([Self::layout(dtype, inputs[0].shape())?, statistics].into())
    }

    fn flops(&self, call: &Call) -> u64 {
        Sizes::of(self, call.inputs()).map_or(0, |sizes| sizes.flops(self, 2))
    }

    fn prepare_cpu(&self, call: &Call) -> Result<CpuPlan> {
        cpu::forward::plan(*self, call)
    }

    fn prepare_cuda(&self, call: &Call, compiler: &Compiler) -> Result<CudaPlan> {
        cuda::forward(self, call, compiler)
    }
}

// SAFETY: the saved inputs are checked against the forward pass's outputs, and the plans write each row of
// the gradients, which together fill the outputs.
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
        let Sizes { dtype, batch, heads, queries, keys, size, .. } = Sizes::of(&self.forward, inputs)?;
        let mut outputs = if self.packed {
            ensure!(inputs[0].shape() == inputs[1].shape(), "packed queries and keys have one shape");
            Views::from_elem(View::dense(dtype, &[batch, queries, 3, heads, size])?, 1)
        } else {
            inputs[..3].iter().map(|view| Attention::layout(dtype, view.shape())).collect::<Result<_>>()?
        };
        if self.of_bias {
            let bias = self.forward.extras.filled(&inputs[3..]).bias.filter(|bias| bias.shape()[3] == keys);
            let bias =
                bias.ok_or_else(|| hotloop_hl::error!(Invalid, "no bias has an element for each key"))?;
            outputs.push(View::dense(DType::F32, bias.shape())?);
        }
        Ok(outputs)
    }

    fn flops(&self, call: &Call) -> u64 {
        Sizes::of(&self.forward, &call.inputs()[SAVED..]).map_or(0, |sizes| sizes.flops(&self.forward, 5))
    }

    fn prepare_cpu(&self, call: &Call) -> Result<CpuPlan> {
        cpu::backward::plan(*self, call)
    }

    fn prepare_cuda(&self, call: &Call, compiler: &Compiler) -> Result<CudaPlan> {
        cuda::backward(self, call, compiler)
    }
}
