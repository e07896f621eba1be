//! A sweep as one [`Recurrence`] between matmuls over all steps, and its gradient.

use hotloop_hl::Result;
use hotloop_kernels::ops::recurrent::{Recurrence, RecurrenceGradient};

use super::{Sweep, dense, dense_gradients};
use crate::Tensor;
use crate::autograd::attach;
use crate::dispatch::apply_n;

impl Sweep<'_> {
    pub(super) fn persistent(&self, mut op: Recurrence) -> Result<[Tensor; 3]> {
        (op.is_reversed, op.has_lengths) = (self.is_reversed, self.lengths.is_some());
        let ([w_ih, w_hh, b_ih, b_hh], [hidden, cell]) = (self.weights, self.state);
        let (dtype, [steps, batch, _], [gates, units]) =
            (self.input.dtype(), self.input.dims()?, w_hh.dims()?);
        let operands = [&self.input.linear(w_ih, None)?, w_hh, b_ih, b_hh, hidden, cell];
        let inputs = operands.iter().map(|operand| dense(operand, dtype)).collect::<Result<Vec<_>>>()?;
        let lengths = self.lengths.map(|lengths| lengths.counts.reshape([batch])).transpose()?;
        let [history, cell, reserve] = apply_n(op, &Vec::from_iter(inputs.iter().chain(&lengths)))?;

        let (early, late) = (history.slice(0, ..steps)?, history.slice(0, 1..)?);
        let (before, after, last) = if self.is_reversed { (late, early, 0) } else { (early, late, steps) };
        let mut results = [after, history.index(0, last)?, cell];
        attach(&mut results, &Vec::from_iter(&inputs), move |back| {
            let gradients = dense_gradients(back.gradients, back.outputs)?;
            let operands = [&back.inputs[1], &reserve].into_iter().chain(&gradients).chain(&lengths);
            let [of_gates, of_biases, of_hidden, of_cell] =
                apply_n(RecurrenceGradient(op), &Vec::from_iter(operands))?;
            let recurrent = of_gates.size(0)? - 1;
            let of_matrix = back.needed[1].then(|| {
                let of_gates = of_gates.index(0, recurrent)?.reshape([steps * batch, gates])?;
                of_gates.t()?.matmul(&before.reshape([steps * batch, units])?)
            });
            let of_biases =
                (back.needed[2] || back.needed[3]).then(|| of_biases.sum_as(&[0], dtype)?.squeeze(0));
            let of_biases = of_biases.transpose()?;
            let of_bias = |side: usize| of_biases.as_ref().map(|both| both.index(0, side)).transpose();
            Ok(vec![
                Some(of_gates.index(0, 0)?),
                of_matrix.transpose()?,
                of_bias(0)?,
                of_bias(recurrent)?,
                Some(of_hidden),
                Some(of_cell),
            ])
        });
        Ok(results)
    }
}
