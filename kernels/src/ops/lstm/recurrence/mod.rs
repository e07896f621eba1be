//! The part of one LSTM layer that must go step by step, and its gradient.
//!
//! The rest of a layer is ordinary matmuls over all steps at once, which the caller makes.

mod cpu;
mod cuda;

use hotloop_hl::{Result, Stream, ensure};

use super::{Sizes, check};
use crate::cuda::Compiler;
use crate::ops::widened::in_f32;
use crate::{Call, CpuPlan, CudaPlan, DType, Op, View, Views};

/// From the input's `[steps, batch, 4 hidden]` projection, the recurrent matrix, two biases, and the first
/// `[batch, hidden]` hidden and cell states: all `steps + 1` hidden states, the last cell state, and a reserve of bytes
/// that only [`RecurrenceGradient`] can read. All are dense from offset 0.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Recurrence {
    steps: usize,
    batch: usize,
    hidden: usize,
    dtype: DType,
    /// Whether the reserve is kept.
    training: bool,
    on_gpu: bool,
}

/// From a [`Recurrence`]'s matrix and reserve, and the gradients of each step's output and of the last hidden and cell
/// states: the projection's gradient, f32 rows whose sum is either bias's gradient, and those of the first states.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RecurrenceGradient(pub Recurrence);

impl Recurrence {
    /// The operation for each layer of a stack on `stream`'s device, or none if that has no kernel for this case.
    /// The gradient needs `training`.
    pub fn on(stream: &Stream, sizes: Sizes, dtype: DType, training: bool) -> Result<Option<Recurrence>> {
        let (Sizes { steps, batch, hidden, .. }, gpu) = (sizes, stream.gpu());
        let op = Recurrence { steps, batch, hidden, dtype, training, on_gpu: gpu.is_some() };
        Ok((sizes.has_work(dtype)? && gpu.is_none_or(|gpu| cuda::fits(&op, gpu.target()))).then_some(op))
    }

    /// The views of the projection, the matrix, a state and the reserve.
    fn views(&self) -> Result<[View; 4]> {
        let Recurrence { steps, batch, hidden, dtype, .. } = *self;
        let reserve = if self.on_gpu { cuda::reserve(self) } else { cpu::reserve(self) };
        Ok([
            View::dense(dtype, &[steps, batch, 4 * hidden])?,
            View::dense(dtype, &[4 * hidden, hidden])?,
            View::dense(dtype, &[batch, hidden])?,
            View::dense(DType::U8, &[if self.training { reserve } else { 0 }])?,
        ])
    }

    fn flops(&self) -> u64 {
        (8 * (self.hidden * self.hidden) as u64).saturating_mul((self.steps * self.batch) as u64)
    }

    fn on_cpu(&self, call: &Call, plan: fn(Recurrence) -> CpuPlan) -> Result<CpuPlan> {
        ensure!(!self.on_gpu, "the operation was made for a GPU");
        in_f32(call, plan(*self))
    }
}

// SAFETY: every view is checked against the sizes that the plans use, and they write their whole outputs.
unsafe impl Op for Recurrence {
    fn name(&self) -> &str {
        "lstm"
    }

    fn outputs(&self, inputs: &[View]) -> Result<Views> {
        let [projected, matrix, state, reserve] = self.views()?;
        let bias = View::dense(self.dtype, &[4 * self.hidden])?;
        check(inputs, [&projected, &matrix, &bias, &bias, &state, &state])?;
        let history = View::dense(self.dtype, &[self.steps + 1, self.batch, self.hidden])?;
        Ok([history, state, reserve].into_iter().collect())
    }

    fn flops(&self, _: &Call) -> u64 {
        Recurrence::flops(self)
    }

    fn prepare_cpu(&self, call: &Call) -> Result<CpuPlan> {
        self.on_cpu(call, cpu::forward)
    }

    fn prepare_cuda(&self, _: &Call, compiler: &Compiler) -> Result<CudaPlan> {
        cuda::plan(self, false, compiler)
    }
}

// SAFETY: as above.
unsafe impl Op for RecurrenceGradient {
    fn name(&self) -> &str {
        "lstm_gradient"
    }

    fn outputs(&self, inputs: &[View]) -> Result<Views> {
        let Recurrence { steps, batch, hidden, dtype, training, on_gpu } = self.0;
        ensure!(training, "the forward pass kept no reserve");
        let [projected, matrix, state, reserve] = self.0.views()?;
        check(inputs, [&matrix, &reserve, &View::dense(dtype, &[steps, batch, hidden])?, &state, &state])?;
        let rows = if on_gpu { batch.div_ceil(cuda::TILE) } else { batch };
        Ok([projected, View::dense(DType::F32, &[rows, 4 * hidden])?, state.clone(), state]
            .into_iter()
            .collect())
    }

    fn flops(&self, _: &Call) -> u64 {
        self.0.flops()
    }

    fn prepare_cpu(&self, call: &Call) -> Result<CpuPlan> {
        self.0.on_cpu(call, cpu::backward)
    }

    fn prepare_cuda(&self, _: &Call, compiler: &Compiler) -> Result<CudaPlan> {
        cuda::plan(&self.0, true, compiler)
    }
}
