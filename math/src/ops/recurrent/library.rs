//! Layers in cuDNN. It wants lengths on the host, where a recording would freeze them, so it only ever runs forwards through
//! whole sequences. Lengths and the reverse direction are put on top of that.

use hotloop_hl::{Result, Worker};
use hotloop_kernels::DType;
use hotloop_kernels::ops::elementwise::Builder;
use hotloop_kernels::ops::recurrent::{Stack, StackGradient};

use super::{Cell, Lengths, Sweep, Weights, cast_all, dense, dense_gradients, describe};
use crate::autograd::attach;
use crate::dispatch::apply_n;
use crate::formula::Formula;
use crate::{Modes, Tensor};

/// The output and both last `[layers, batch, hidden]` states; none where cuDNN cannot run these layers.
pub(super) fn stack(
    kind: Cell,
    input: &Tensor,
    layers: &[Weights],
    state @ [hidden, cell]: [&Tensor; 2],
) -> Result<Option<[Tensor; 3]>> {
    let ((sizes, training), stream) =
        (describe(kind, input, layers, state)?, Worker::stream_on(input.device())?);
    let Some(op) = Stack::on(&stream, sizes, input.dtype(), training, Modes::current().tf32)? else {
        return Ok(None);
    };
    let parts =
        [0..2, 2..4].into_iter().flat_map(|part| layers.iter().flat_map(move |own| &own[part.clone()]));
    let weights = Tensor::concat(&parts.map(|part| part.flatten(0)).collect::<Result<Vec<_>>>()?, 0)?;
    let (dtype, has_cell) = (op.dtype(), kind == Cell::Lstm);
    let cell =
        if has_cell { dense(cell, dtype)? } else { Tensor::full_on(input.device(), &[0], 0.into(), dtype)? };
    let inputs = [dense(input, dtype)?, dense(&weights, dtype)?, dense(hidden, dtype)?, cell];
    let [output, hidden, cell, reserve] = apply_n(op, &inputs.each_ref())?;
    let mut results = [output, hidden, cell];
    attach(&mut results, &inputs.each_ref(), move |back| {
        let gradients = dense_gradients(back.gradients, back.outputs)?;
        let operands = back.inputs.iter().chain(&back.outputs[..1]).chain(&gradients).chain([&reserve]);
        let [_, found @ ..] =
            apply_n::<5>(StackGradient { of: op, weights: back.needed[1] }, &Vec::from_iter(operands))?;
        Ok(found.map(Some).into())
    });
    cast_all([&results[0], &results[1], &results[1 + usize::from(has_cell)]], input.dtype()).map(Some)
}

impl Sweep<'_> {
    /// None where cuDNN cannot run it.
    pub(super) fn in_library(&self) -> Result<Option<[Tensor; 3]>> {
        let (mut input, mut weights) = (self.in_running_order(self.input)?, self.weights.clone());
        if let (Cell::Lstm, Some(lengths)) = (self.cell, self.lengths) {
            [input, weights[0]] = lengths.holding_cells(&input, &weights[0])?;
        }
        let first = [self.state[0].unsqueeze(0)?, self.state[1].unsqueeze(0)?];
        let Some([output, mut hidden, cell]) = stack(self.cell, &input, &[weights], first.each_ref())? else {
            return Ok(None);
        };
        if let Some(lengths) = self.lengths {
            hidden = lengths.counts.eq(0)?.select(&first[0], lengths.last_of(&output)?)?;
        }
        let cell = if self.cell == Cell::Lstm { &cell } else { &hidden };
        Ok(Some([self.in_running_order(&output)?, hidden.squeeze(0)?, cell.squeeze(0)?]))
    }

    /// Sequences in the order in which their steps run, with the padding last; or back from that.
    fn in_running_order(&self, values: &Tensor) -> Result<Tensor> {
        match (self.is_reversed, self.lengths) {
            (false, _) => Ok(values.clone()),
            (true, None) => values.flip(0),
            (true, Some(lengths)) => lengths.flip(values),
        }
    }
}

impl Lengths {
    /// Each sequence's last step, as `[1, batch, width]`.
    fn last_of(&self, values: &Tensor) -> Result<Tensor> {
        let builder = Builder::new();
        let mut formula = Formula::new("last", &builder, self.within.shape(), values.device());
        let is_last = (formula.position(0)? + 1).eq(formula.input(&self.counts)?);
        formula.run(is_last, DType::Bool)?.select(values, 0.0)?.sum_as(&[0], values.dtype())
    }

    /// Reverses each sequence within its length.
    fn flip(&self, values: &Tensor) -> Result<Tensor> {
        let (builder, [steps, batch, width]) = (Builder::new(), values.dims()?);
        let mut formula = Formula::new("flip", &builder, self.within.shape(), values.device());
        let (time, len) = (formula.position(0)?, formula.input(&self.counts)?);
        let source = time.lt(len).select(len - 1 - time, time) * batch as i64 + formula.position(1)?;
        let sources = formula.run(source, DType::I64)?.squeeze(2)?;
        let flip = move |values: &Tensor| values.reshape([steps * batch, width])?.gather_rows(&sources);
        Ok(flip(&values.detach())?.with_gradient(&[values], move |back, _| flip(back.gradient)))
    }

    /// An LSTM's input and its matrix with an extra feature, which past a sequence's length shuts the input and output gates
    /// and opens the forget gate. That holds the cell exactly, and no gradient passes a saturated gate.
    fn holding_cells(&self, input: &Tensor, matrix: &Tensor) -> Result<[Tensor; 2]> {
        /// Tensor cores want widths that are multiples of this.
        const TILE: usize = 8;
        let ([steps, batch, width], dtype, gates) = (input.dims()?, input.dtype(), matrix.size(0)?);
        // The feature and its weight. Their product is at the end of the type's range, so that it outweighs the rest of
        // a gate's sum wherever that is not about to overflow.
        let (signal, extra) = (if dtype == DType::F16 { 255.0 } else { 2f64.powi(63) }, TILE - width % TILE);
        let (builder, shape) = (Builder::new(), [4, gates / 4, extra]);
        let mut formula = Formula::new("lstm", &builder, &shape, input.device());
        let (gate, column) = (formula.position(0)?, formula.position(2)?);
        let weight = gate.eq(1).select(signal, gate.eq(2).select(0.0, -signal));
        let columns = formula.run(column.eq(0).select(weight, 0.0), dtype)?.reshape([gates, extra])?;
        let feature = self.within.select(0.0, signal)?.cast(dtype)?.broadcast_to([steps, batch, extra])?;
        Ok([Tensor::concat(&[input, &feature], 2)?, Tensor::concat(&[matrix, &columns], 1)?])
    }
}
