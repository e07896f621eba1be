//! The part of one layer and direction that must go step by step, and its gradient.
//!
//! The rest of a layer is ordinary matmuls over all steps at once, which the caller makes.
//!
//! Both cells take one form. Each unit has four sums, and a cell state that stays in f32. An LSTM's sums are its gates. A
//! GRU's are its reset and update gates, and then its new gate's recurrent side and its input's side, which the reset gate
//! comes between. A GRU's cell state is its hidden state.

mod cpu;
mod cuda;

use hotloop_hl::{Result, Stream, ensure};

use super::{Cell, Sizes};
use crate::cuda::Compiler;
use crate::op::expect_like;
use crate::ops::widened::in_f32;
use crate::{Call, CpuPlan, CudaPlan, DType, Op, View, Views};

/// From the input's `[steps, batch, gates hidden]` projection, the recurrent matrix, two biases, and the first
/// `[batch, hidden]` hidden and cell states: all `steps + 1` hidden states in the order of time, the last cell state, and a
/// reserve of bytes that only [`RecurrenceGradient`] can read. All are dense from offset 0.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Recurrence {
    /// Whether it runs from the last step to the first.
    pub is_reversed: bool,
    /// Whether it and its gradient take `[batch]` i64 lengths as one more input. Steps past a sequence's length leave its
    /// states as they are.
    pub has_lengths: bool,
    cell: Cell,
    steps: usize,
    batch: usize,
    hidden: usize,
    dtype: DType,
    /// Whether the reserve is kept.
    training: bool,
    on_gpu: bool,
}

/// From a [`Recurrence`]'s matrix and reserve, and the gradients of each step's output and of the last hidden and cell
/// states: the gradients of the gates, f32 rows whose sum is that of the biases, and those of the first states.
///
/// The first two are `[sides, steps, batch, gates hidden]` and `[rows, sides, gates hidden]`. The first side is the
/// input's and the last the recurrent one, which for an LSTM are the same.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RecurrenceGradient(pub Recurrence);

impl Recurrence {
    /// The operation for each layer of a stack on `stream`'s device, or none if that has no kernel for this case.
    /// The gradient needs `training`.
    pub fn on(stream: &Stream, sizes: Sizes, dtype: DType, training: bool) -> Result<Option<Recurrence>> {
        let (Sizes { cell, steps, batch, hidden, .. }, gpu) = (sizes, stream.gpu());
        let (is_reversed, has_lengths, on_gpu) = (false, false, gpu.is_some());
        let op = Recurrence { is_reversed, has_lengths, cell, steps, batch, hidden, dtype, training, on_gpu };
        Ok((sizes.has_work(dtype)? && gpu.is_none_or(|gpu| cuda::fits(&op, gpu.target()))).then_some(op))
    }

    /// The gates of all units.
    fn width(&self) -> usize {
        self.cell.gates() * self.hidden
    }

    fn sides(&self) -> usize {
        if self.cell == Cell::Lstm { 1 } else { 2 }
    }

    /// The views of the matrix, a state and the reserve.
    fn views(&self) -> Result<[View; 3]> {
        let reserve = if self.on_gpu { cuda::reserve(self) } else { cpu::reserve(self) };
        Ok([
            View::dense(self.dtype, &[self.width(), self.hidden])?,
            View::dense(self.dtype, &[self.batch, self.hidden])?,
            View::dense(DType::U8, &[if self.training { reserve } else { 0 }])?,
        ])
    }

    /// Checks that the inputs are `expected`, and then the lengths.
    fn check<const N: usize>(&self, inputs: &[View], expected: [&View; N]) -> Result<()> {
        let (others, lengths) = inputs.split_at(inputs.len().saturating_sub(self.has_lengths.into()));
        let each = View::dense(DType::I64, &[self.batch])?;
        super::check(others, expected).and(lengths.iter().try_for_each(|view| expect_like(view, &each)))
    }

    fn flops(&self) -> u64 {
        (2 * (self.width() * self.hidden) as u64).saturating_mul((self.steps * self.batch) as u64)
    }

    fn on_cpu(&self, call: &Call, plan: fn(Recurrence) -> CpuPlan) -> Result<CpuPlan> {
        ensure!(!self.on_gpu, "the operation was made for a GPU");
        in_f32(call, plan(*self))
    }
}

// SAFETY: every view is checked against the sizes that the plans use, and they write their whole outputs.
unsafe impl Op for Recurrence {
    fn name(&self) -> &str {
        self.cell.name()
    }

    fn outputs(&self, inputs: &[View]) -> Result<Views> {
        let [matrix, state, reserve] = self.views()?;
        let projected = View::dense(self.dtype, &[self.steps, self.batch, self.width()])?;
        let bias = View::dense(self.dtype, &[self.width()])?;
        self.check(inputs, [&projected, &matrix, &bias, &bias, &state, &state])?;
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
        self.0.cell.gradient_name()
    }

    fn outputs(&self, inputs: &[View]) -> Result<Views> {
        let op @ Recurrence { steps, batch, hidden, dtype, .. } = self.0;
        ensure!(op.training, "the forward pass kept no reserve");
        let [matrix, state, reserve] = op.views()?;
        op.check(inputs, [&matrix, &reserve, &View::dense(dtype, &[steps, batch, hidden])?, &state, &state])?;
        let rows = if op.on_gpu { batch.div_ceil(cuda::TILE) } else { batch };
        let gates = View::dense(dtype, &[op.sides(), steps, batch, op.width()])?;
        let biases = View::dense(DType::F32, &[rows, op.sides(), op.width()])?;
        Ok([gates, biases, state.clone(), state].into_iter().collect())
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
