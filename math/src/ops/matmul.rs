//! Matmuls.

use hotloop_hl::Result;
use hotloop_kernels::ops::matmul::Matmul;
use hotloop_kernels::{DType, Dims, View};

use crate::autograd::Form;
use crate::dispatch::apply_n;
use crate::formula::common_shape;
use crate::tensor::require;
use crate::{Modes, Tensor};

impl Tensor {
    /// The matmul over the last two axes; the axes before them broadcast. As in NumPy, a vector
    /// on the left is a row, and on the right a column. Sums are f32.
    #[track_caller]
    pub fn matmul(&self, other: &Tensor) -> Result<Tensor> {
        let (left, right) = (self.shape(), other.shape());
        require!(
            self,
            "matmul",
            !left.is_empty() && !right.is_empty(),
            "cannot multiply {left:?} by {right:?}: one is a scalar"
        );
        let (k, other_k) = (left[left.len() - 1], right[right.len().saturating_sub(2)]);
        require!(self, "matmul", k == other_k, "cannot multiply {left:?} by {right:?}: {k} != {other_k}");
        match (left.len(), right.len()) {
            (_, 1) => return self.matmul(&other.unsqueeze(1)?)?.squeeze(-1),
            (_, 2) => return self.times_matrix(other, None),
            (1, _) => return self.unsqueeze(0)?.matmul(other)?.squeeze(-2),
            _ => {}
        }
        let batches = [self, other].map(|side| {
            let outer = side.rank() - 2;
            View::strided(side.dtype(), &side.shape()[..outer], &side.strides()[..outer], 0)
                .map(|view| side.with_view(view))
        });
        let [left_batch, right_batch] = batches;
        let batch = common_shape([&left_batch?.view, &right_batch?.view]).map_err(self.blame("matmul"))?;
        let (m, n, count) = (left[left.len() - 2], right[right.len() - 1], batch.iter().product());
        let a = self.broadcast_to([&batch[..], &[m, k]].concat())?.reshape([count, m, k])?;
        let b = other.broadcast_to([&batch[..], &[k, n]].concat())?.reshape([count, k, n])?;
        batched_matmul(&a, &b, None)?.reshape([&batch[..], &[m, n]].concat())
    }

    /// `self` times the transpose of an `[outputs, inputs]` weight, plus an `[outputs]` bias: a linear layer.
    #[track_caller]
    pub fn linear(&self, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
        let fits = weight.rank() == 2 && self.shape().last() == weight.shape().last();
        require!(
            self,
            "linear",
            fits,
            "an input of shape {:?} does not fit a weight of shape {:?}",
            self.shape(),
            weight.shape()
        );
        let bias_shape = bias.map_or(&weight.shape()[..1], Tensor::shape);
        require!(
            self,
            "linear",
            bias_shape == &weight.shape()[..1],
            "a bias of shape {bias_shape:?} does not fit a weight of shape {:?}",
            weight.shape()
        );
        self.times_matrix(&weight.t()?, bias)
    }

    /// The f32 product of two packed matrices that have elements, with no gradient.
    #[track_caller]
    pub(crate) fn matmul_in_f32(&self, other: &Tensor) -> Result<Tensor> {
        let dtype = self.dtype().promote(other.dtype());
        let operands = [&self.cast(dtype)?.unsqueeze(0)?, &other.cast(dtype)?.unsqueeze(0)?];
        let [product] = apply_n(Matmul::adding(DType::F32, 0, Modes::current().tf32), &operands)?;
        product.squeeze(0)
    }

    /// All of this tensor's rows by one matrix, as a single matmul.
    #[track_caller]
    fn times_matrix(&self, matrix: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
        let [k, n] = matrix.dims()?;
        let mut shape = Dims::from_slice(&self.shape()[..self.rank() - 1]);
        let rows = self.reshape([1, shape.iter().product(), k])?;
        shape.push(n);
        batched_matmul(&rows, &matrix.unsqueeze(0)?, bias)?.reshape(shape)
    }
}

/// `[batch, m, k]` by `[batch, k, n]`.
#[track_caller]
fn batched_matmul(a: &Tensor, b: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
    let dtype = a.dtype().promote(b.dtype());
    require!(a, "matmul", dtype.is_float(), "needs floats, not {dtype}");
    let mut inputs = Vec::new();
    for operand in [a, b] {
        let operand = operand.cast(dtype)?;
        inputs.push(if Matmul::accepts(&operand.view) { operand } else { operand.contiguous()? });
    }
    if let Some(bias) = bias {
        inputs.push(bias.laid_out_as(&View::dense(dtype, bias.shape())?)?);
    }
    let inputs: Vec<&Tensor> = inputs.iter().collect();

    let ([batch, m, k], n) = (a.dims()?, b.shape()[2]);
    let Modes { tf32, fp8, .. } = Modes::current();
    let result = if k == 0 {
        let zeros = Tensor::full_on(a.device(), &[batch, m, n], 0.into(), dtype)?;
        inputs.get(2).map_or(Ok(zeros.clone()), |bias| zeros.add(bias.detach()))?
    } else {
        let op = Matmul::adding(dtype, inputs.len() - 2, tf32).allowing_fp8(fp8);
        let [result] = apply_n(op, &inputs)?;
        result
    };
    let result = result.with_gradient(&inputs, move |back, index| {
        let _modes = Modes::current().with_fp8(fp8).enter();
        let (gradient, a, b) = (back.gradient, &back.inputs[0], &back.inputs[1]);
        // Each gradient is laid out as its operand is, so that a weight's needs no transposing.
        let is_transposed = |operand: &Tensor| operand.strides()[1] == 1 && operand.strides()[2] != 1;
        match index {
            0 if is_transposed(a) => batched_matmul(b, &gradient.t()?, None)?.t(),
            0 => batched_matmul(gradient, &b.t()?, None),
            1 if is_transposed(b) => batched_matmul(&gradient.t()?, a, None)?.t(),
            1 => batched_matmul(&a.t()?, gradient, None),
            _ => Ok(gradient.clone()),
        }
    });
    Ok(result.in_form(Form::Matmul))
}
