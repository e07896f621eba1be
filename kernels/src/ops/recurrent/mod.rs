//! LSTM and GRU layers, and their gradients: one layer's [`Recurrence`] in Hotloop's own kernels, or a whole
//! [`Stack`] over sequences of one length in cuDNN's.
//!
//! Sequences are `[steps, batch, width]`, and states `[layers, batch, hidden]`. A stack's weights are one vector:
//! each layer's `[gates hidden, width]` input matrix and `[gates hidden, hidden]` recurrent matrix, and after all
//! those each layer's two biases.

mod cuda;
mod cudnn;
mod recurrence;

use hotloop_hl::{Result, Stream, ensure, error};

pub use self::recurrence::{Recurrence, RecurrenceGradient};
use crate::cuda::Compiler;
use crate::op::{exactly, expect_like};
use crate::{Call, CpuPlan, CudaPlan, DType, Op, View, Views};

/// The arithmetic of one step, as PyTorch has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Cell {
    /// With the gates input, forget, cell and output.
    Lstm,
    /// With the gates reset, update and new.
    Gru,
}

impl Cell {
    /// How many gates each unit has.
    pub fn gates(self) -> usize {
        if self == Cell::Lstm { 4 } else { 3 }
    }

    /// The name in errors and profiles.
    pub fn name(self) -> &'static str {
        if self == Cell::Lstm { "lstm" } else { "gru" }
    }

    fn gradient_name(self) -> &'static str {
        if self == Cell::Lstm { "lstm_gradient" } else { "gru_gradient" }
    }
}

/// The sizes of a stack and of its input.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Sizes {
    /// The kind of every layer.
    pub cell: Cell,
    /// The length of every sequence.
    pub steps: usize,
    /// The number of sequences.
    pub batch: usize,
    /// The width of the first layer's input.
    pub inputs: usize,
    /// The width of every layer's output.
    pub hidden: usize,
    /// The number of layers.
    pub layers: usize,
}

impl Sizes {
    /// Whether there is anything for a kernel to do. Sizes that are too large are an error.
    fn has_work(self, dtype: DType) -> Result<bool> {
        let Sizes { steps, batch, inputs, hidden, layers, .. } = self;
        if [steps, batch, inputs, hidden, layers].contains(&0) || !dtype.is_float() {
            return Ok(false);
        }
        // These bound every size and offset that the plans work out.
        View::dense(DType::F32, &[layers, steps, batch, hidden.max(inputs), 512])?;
        View::dense(DType::F32, &[layers, hidden, hidden.max(inputs), 64])?;
        Ok(true)
    }

    /// The width of a layer's input.
    fn width(self, layer: usize) -> usize {
        if layer == 0 { self.inputs } else { self.hidden }
    }

    /// The gates of all a layer's units.
    fn gates(self) -> usize {
        self.cell.gates() * self.hidden
    }

    /// The elements of the matrices of the first `layers` layers.
    fn matrices(self, layers: usize) -> usize {
        (0..layers).map(|layer| self.gates() * (self.width(layer) + self.hidden)).sum()
    }

    /// Where a layer's input matrix, recurrent matrix and two biases begin among the weights.
    fn offsets(self, layer: usize) -> [usize; 4] {
        let (gates, matrix) = (self.gates(), self.matrices(layer));
        let bias = self.matrices(self.layers) + 2 * gates * layer;
        [matrix, matrix + gates * self.width(layer), bias, bias + gates]
    }

    fn weights(self) -> usize {
        self.matrices(self.layers) + 2 * self.gates() * self.layers
    }

    fn flops(self) -> u64 {
        (2 * self.matrices(self.layers) as u64).saturating_mul((self.steps * self.batch) as u64)
    }
}

/// From the input, the weights and the first hidden and cell states: the last layer's output, the last hidden
/// and cell states, and a reserve of bytes that only [`StackGradient`] can read. All are dense from offset 0.
/// A GRU's cell states are empty vectors.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stack {
    sizes: Sizes,
    dtype: DType,
    /// Whether the reserve is kept.
    training: bool,
    reserve: usize,
    /// None until one is chosen.
    method: Option<cudnn::Method>,
}

/// From a [`Stack`]'s four inputs, its output, the gradients of its first three outputs and its reserve, which
/// is used up: the gradients of its four inputs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct StackGradient {
    /// The forward operation.
    pub of: Stack,
    /// Whether the weights' gradient is wanted. If not, that output is empty.
    pub weights: bool,
}

impl Stack {
    /// The operation for `stream`'s device, or none if that is no GPU or cuDNN cannot take the case.
    /// The gradient needs `training`.
    pub fn on(
        stream: &Stream,
        sizes: Sizes,
        dtype: DType,
        training: bool,
        tf32: bool,
    ) -> Result<Option<Stack>> {
        if stream.gpu().is_none() || !sizes.has_work(dtype)? {
            return Ok(None);
        }
        cuda::choose(Stack { sizes, dtype, training, reserve: 0, method: None }, stream, tf32)
    }

    /// The type of the operands: the one that was asked for, or f32 where that is faster.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The views of an input, the weights, a hidden and a cell state, and an output.
    fn views(&self) -> Result<[View; 5]> {
        let Sizes { steps, batch, inputs, hidden, layers, .. } = self.sizes;
        let state = [layers, batch, hidden];
        let view = |shape: &[usize]| View::dense(self.dtype, shape);
        Ok([
            view(&[steps, batch, inputs])?,
            view(&[self.sizes.weights()])?,
            view(&state)?,
            view(if self.sizes.cell == Cell::Lstm { &state } else { &[0] })?,
            view(&[steps, batch, hidden])?,
        ])
    }

    fn reserve_view(&self) -> Result<View> {
        View::dense(DType::U8, &[self.reserve])
    }
}

fn check<const N: usize>(inputs: &[View], expected: [&View; N]) -> Result<()> {
    exactly::<N>(inputs)?.iter().zip(expected).try_for_each(|(view, expected)| expect_like(view, expected))
}

// SAFETY: every view is checked against the sizes that the plans use. cuDNN may leave gaps in the reserve,
// which nothing else interprets.
unsafe impl Op for Stack {
    fn name(&self) -> &str {
        self.sizes.cell.name()
    }

    fn outputs(&self, inputs: &[View]) -> Result<Views> {
        let [input, weights, state, cell, output] = self.views()?;
        check(inputs, [&input, &weights, &state, &cell])?;
        Ok([output, state, cell, self.reserve_view()?].into_iter().collect())
    }

    fn flops(&self, _: &Call) -> u64 {
        self.sizes.flops()
    }

    fn prepare_cpu(&self, _: &Call) -> Result<CpuPlan> {
        Err(error!(Invalid, "the operation was made for a GPU"))
    }

    fn prepare_cuda(&self, _: &Call, compiler: &Compiler) -> Result<CudaPlan> {
        cuda::forward(self, compiler)
    }
}

// SAFETY: as above.
unsafe impl Op for StackGradient {
    fn name(&self) -> &str {
        self.of.sizes.cell.gradient_name()
    }

    fn outputs(&self, inputs: &[View]) -> Result<Views> {
        ensure!(self.of.training, "the forward pass kept no reserve");
        let ([input, weights, state, cell, output], reserve) = (self.of.views()?, self.of.reserve_view()?);
        check(inputs, [&input, &weights, &state, &cell, &output, &output, &state, &cell, &reserve])?;
        let weights = if self.weights { weights } else { View::dense(self.of.dtype, &[0])? };
        Ok([input, weights, state, cell].into_iter().collect())
    }

    fn updates(&self) -> usize {
        1
    }

    fn flops(&self, _: &Call) -> u64 {
        self.of.sizes.flops().saturating_mul(1 + u64::from(self.weights))
    }

    fn prepare_cpu(&self, call: &Call) -> Result<CpuPlan> {
        self.of.prepare_cpu(call)
    }

    fn prepare_cuda(&self, _: &Call, compiler: &Compiler) -> Result<CudaPlan> {
        cuda::backward(self, compiler)
    }
}
