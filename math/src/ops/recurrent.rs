//! The LSTM: its fused forms with their gradients, its form in basic operations, and lengths on top of each.

use hotloop_hl::{Result, Worker};
use hotloop_kernels::ops::elementwise::Builder;
use hotloop_kernels::ops::lstm::{self, LstmGradient, Recurrence, RecurrenceGradient, Sizes};
use hotloop_kernels::{DType, View};

use crate::autograd::attach;
use crate::dispatch::apply_n;
use crate::formula::Formula;
use crate::tensor::require;
use crate::{Modes, Scope, Tensor};

/// One layer's `weight_ih`, `weight_hh`, `bias_ih` and `bias_hh`, shaped as in PyTorch.
pub type Weights = [Tensor; 4];

/// Runs layers over `[steps, batch, width]`, from a hidden and a cell state. Gives the output and both last states.
type Stack = fn(&Tensor, &[Weights], [&Tensor; 2]) -> Result<[Tensor; 3]>;

/// Runs LSTM layers over `[batch, steps, width]`. Gives the last layer's `[batch, steps, hidden]` output, and the
/// last hidden and cell states. States are `[layers, batch, hidden]`, and start as zeros unless given.
///
/// With `lengths`, a sequence's output is zero past its length, and its last state is the one there.
#[track_caller]
pub fn lstm(
    input: &Tensor,
    layers: &[Weights],
    state: Option<[&Tensor; 2]>,
    lengths: Option<&Tensor>,
) -> Result<[Tensor; 3]> {
    run(fused, input, layers, state, lengths)
}

/// What [`lstm()`] means, and its path where a device has no fused form.
#[track_caller]
pub fn lstm_in_basic_operations(
    input: &Tensor,
    layers: &[Weights],
    state: Option<[&Tensor; 2]>,
    lengths: Option<&Tensor>,
) -> Result<[Tensor; 3]> {
    run(basic, input, layers, state, lengths)
}

#[track_caller]
fn run(
    stack: Stack,
    input: &Tensor,
    layers: &[Weights],
    state: Option<[&Tensor; 2]>,
    lengths: Option<&Tensor>,
) -> Result<[Tensor; 3]> {
    let _caller = Scope::on_behalf_of_caller();
    let (dtype, shape) = (input.dtype(), check(input, layers, state)?);
    let [hidden, cell] = match state {
        Some([hidden, cell]) => [hidden.cast(dtype)?, cell.cast(dtype)?],
        None => {
            let zeros = Tensor::full_on(input.device(), &shape, 0.into(), dtype)?;
            [zeros.clone(), zeros]
        }
    };
    let lengths = lengths.map(|lengths| input.check_lengths("lstm", lengths)).transpose()?;
    let input = input.transpose(0, 1)?;
    let results = match lengths {
        None => stack(&input, layers, [&hidden, &cell]),
        Some((lengths, within)) => {
            with_lengths(stack, input.clone(), layers, [&hidden, &cell], &lengths, &within)
        }
    };
    let [output, hidden, cell] = results.map_err(input.blame("lstm"))?;
    Ok([output.transpose(0, 1)?, hidden, cell])
}

/// Checks the operands, and returns the shape of a state.
#[track_caller]
fn check(input: &Tensor, layers: &[Weights], state: Option<[&Tensor; 2]>) -> Result<[usize; 3]> {
    require!(input, "lstm", input.dtype().is_float(), "needs floats, not {}", input.dtype());
    require!(input, "lstm", input.rank() == 3, "an input is [batch, steps, width], not {:?}", input.shape());
    require!(input, "lstm", !layers.is_empty(), "there are no layers");
    let hidden = layers[0][1].size(-1)?;
    for (index, weights) in layers.iter().enumerate() {
        let (gates, width) = (hidden.saturating_mul(4), if index == 0 { input.shape()[2] } else { hidden });
        for (weight, shape) in weights.iter().zip([&[gates, width][..], &[gates, hidden], &[gates], &[gates]])
        {
            require!(
                input,
                "lstm",
                weight.shape() == shape && weight.dtype() == input.dtype(),
                "an input of shape {:?} needs {}{shape:?} in layer {index}, which has {}{:?}",
                input.shape(),
                input.dtype(),
                weight.dtype(),
                weight.shape()
            );
        }
    }
    let shape = [layers.len(), input.shape()[0], hidden];
    for part in state.into_iter().flatten() {
        let found = part.shape();
        require!(
            input,
            "lstm",
            found == shape,
            "a state is [layers, batch, hidden]: {shape:?}, not {found:?}"
        );
    }
    Ok(shape)
}

/// cuDNN wants lengths on the host, where a recording would freeze them. So every sequence runs to the end, and
/// past its length an extra input feature shuts the input and output gates and opens the forget gate. That holds
/// the cell and zeroes the output exactly, and no gradient passes a saturated gate.
fn with_lengths(
    stack: Stack,
    mut values: Tensor,
    layers: &[Weights],
    [hidden, cell]: [&Tensor; 2],
    lengths: &Tensor,
    within: &Tensor,
) -> Result<[Tensor; 3]> {
    /// Tensor cores want widths that are multiples of this.
    const TILE: usize = 8;
    let ([steps, batch, _], units) = (values.dims()?, hidden.shape()[2]);
    let (device, dtype) = (values.device(), values.dtype());
    // The feature and its weight. Their product is at the end of the type's range, so that it outweighs the rest of
    // a gate's sum wherever that is not about to overflow.
    let signal = if dtype == DType::F16 { 255.0 } else { 2f64.powi(63) };
    let (lengths, within) = (lengths.transpose(0, 1)?, within.transpose(0, 1)?);
    let is_last = {
        let builder = Builder::new();
        let mut formula = Formula::new("lstm", &builder, within.shape(), device);
        let is_last = (formula.position(0)? + 1).eq(formula.input(&lengths)?);
        formula.run(is_last, DType::Bool)?
    };
    // Padding may hold anything, even NaN.
    values = within.select(&values, 0.0)?;
    let (feature, is_empty) = (within.select(0.0, signal)?.cast(dtype)?, lengths.eq(0)?);

    let (mut hiddens, mut cells) = (Vec::new(), Vec::new());
    for (index, weights) in layers.iter().enumerate() {
        let extra = TILE - values.shape()[2] % TILE;
        let (builder, shape) = (Builder::new(), [4, units, extra]);
        let mut formula = Formula::new("lstm", &builder, &shape, device);
        let (gate, column) = (formula.position(0)?, formula.position(2)?);
        let weight = gate.eq(1).select(signal, gate.eq(2).select(0.0, -signal));
        let columns = formula.run(column.eq(0).select(weight, 0.0), dtype)?.reshape([4 * units, extra])?;

        let mut widened = weights.clone();
        widened[0] = Tensor::concat(&[&weights[0], &columns], 1)?;
        let input = Tensor::concat(&[&values, &feature.broadcast_to([steps, batch, extra])?], 2)?;
        let first = [hidden.slice(0, index..=index)?, cell.slice(0, index..=index)?];
        let [output, _, last_cell] = stack(&input, &[widened], first.each_ref())?;
        let last_hidden = is_last.select(&output, 0.0)?.sum_as(&[0], dtype)?;
        hiddens.push(is_empty.select(&first[0], &last_hidden)?);
        cells.push(last_cell);
        values = output;
    }
    Ok([values, Tensor::concat(&hiddens, 0)?, Tensor::concat(&cells, 0)?])
}

fn dense(tensor: &Tensor, dtype: DType) -> Result<Tensor> {
    tensor.laid_out_as(&View::dense(dtype, tensor.shape())?)
}

fn fused(input: &Tensor, layers: &[Weights], [hidden, cell]: [&Tensor; 2]) -> Result<[Tensor; 3]> {
    let ([steps, batch, inputs], modes) = (input.dims()?, Modes::current());
    let sizes = Sizes { steps, batch, inputs, hidden: hidden.shape()[2], layers: layers.len() };
    let stream = Worker::stream_on(input.device())?;
    let training =
        modes.gradients && layers.iter().flatten().chain([input, hidden, cell]).any(Tensor::is_tracked);
    if let Some(op) = Recurrence::on(&stream, sizes, input.dtype(), training)? {
        return by_layer(op, input, layers, [hidden, cell]);
    }
    match lstm::Lstm::on(&stream, sizes, input.dtype(), training, modes.tf32)? {
        Some(op) => whole_stack(op, input, layers, [hidden, cell]),
        None => basic(input, layers, [hidden, cell]),
    }
}

/// The gradient of each of `outputs` as a dense tensor, which is zeros where there is none.
fn dense_gradients(gradients: &[Option<Tensor>], outputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let each = |(gradient, output): (&Option<Tensor>, &Tensor)| match gradient {
        Some(gradient) => dense(gradient, output.dtype()),
        None => output.full_like(0),
    };
    gradients.iter().zip(outputs).map(each).collect()
}

fn by_layer(
    op: Recurrence,
    input: &Tensor,
    layers: &[Weights],
    [hidden, cell]: [&Tensor; 2],
) -> Result<[Tensor; 3]> {
    let (mut values, mut hiddens, mut cells) =
        (dense(input, input.dtype())?, hidden.unstack(0)?, cell.unstack(0)?);
    for (([w_ih, w_hh, b_ih, b_hh], h), c) in layers.iter().zip(&mut hiddens).zip(&mut cells) {
        [values, *h, *c] = recur(op, [&values.linear(w_ih, None)?, w_hh, b_ih, b_hh, h, c])?;
    }
    Ok([values, Tensor::stack(&hiddens, 0)?, Tensor::stack(&cells, 0)?])
}

/// One layer's output and last states, from the operands of a [`Recurrence`].
fn recur(op: Recurrence, operands: [&Tensor; 6]) -> Result<[Tensor; 3]> {
    let (dtype, [steps, batch, gates]) = (operands[0].dtype(), operands[0].dims()?);
    let inputs = operands.iter().map(|operand| dense(operand, dtype)).collect::<Result<Vec<_>>>()?;
    let inputs = Vec::from_iter(&inputs);
    let [history, cell, reserve] = apply_n(op, &inputs)?;
    let mut results = [history.slice(0, 1..)?, history.index(0, steps)?, cell];
    attach(&mut results, &inputs, move |back| {
        let gradients = dense_gradients(back.gradients, back.outputs)?;
        let operands = Vec::from_iter([&back.inputs[1], &reserve].into_iter().chain(&gradients));
        let [of_gates, of_biases, of_hidden, of_cell] = apply_n(RecurrenceGradient(op), &operands)?;
        let of_matrix = back.needed[1].then(|| {
            let before = history.slice(0, ..steps)?.reshape([steps * batch, gates / 4])?;
            of_gates.reshape([steps * batch, gates])?.transpose(0, 1)?.matmul(&before)
        });
        let of_bias =
            (back.needed[2] || back.needed[3]).then(|| of_biases.sum_as(&[0], dtype)?.reshape([gates]));
        let of_bias = of_bias.transpose()?;
        Ok(vec![
            Some(of_gates),
            of_matrix.transpose()?,
            of_bias.clone(),
            of_bias,
            Some(of_hidden),
            Some(of_cell),
        ])
    });
    Ok(results)
}

fn whole_stack(
    op: lstm::Lstm,
    input: &Tensor,
    layers: &[Weights],
    [hidden, cell]: [&Tensor; 2],
) -> Result<[Tensor; 3]> {
    let parts =
        [0..2, 2..4].into_iter().flat_map(|kind| layers.iter().flat_map(move |own| &own[kind.clone()]));
    let weights = Tensor::concat(&parts.map(|part| part.flatten(0)).collect::<Result<Vec<_>>>()?, 0)?;
    let dtype = op.dtype();
    let inputs = [dense(input, dtype)?, dense(&weights, dtype)?, dense(hidden, dtype)?, dense(cell, dtype)?];
    let [output, hidden, cell, reserve] = apply_n(op, &inputs.each_ref())?;
    let mut results = [output, hidden, cell];
    attach(&mut results, &inputs.each_ref(), move |back| {
        let gradients = dense_gradients(back.gradients, back.outputs)?;
        let operands = back.inputs.iter().chain(&back.outputs[..1]).chain(&gradients).chain([&reserve]);
        let [_, found @ ..] =
            apply_n::<5>(LstmGradient { of: op, weights: back.needed[1] }, &Vec::from_iter(operands))?;
        Ok(found.map(Some).into())
    });
    cast_all(&results, input.dtype())
}

/// In f32 whatever the type is, because a weight's gradient is a sum over all steps.
fn basic(input: &Tensor, layers: &[Weights], [hidden, cell]: [&Tensor; 2]) -> Result<[Tensor; 3]> {
    let ([_, batch, units], mut values) = (hidden.dims()?, input.cast(DType::F32)?);
    let (mut hiddens, mut cells) = (hidden.cast(DType::F32)?.unstack(0)?, cell.cast(DType::F32)?.unstack(0)?);
    for ((weights, h), c) in layers.iter().zip(&mut hiddens).zip(&mut cells) {
        let [w_ih, w_hh, b_ih, b_hh] = cast_all(weights, DType::F32)?;
        let (projected, mut outputs) = (values.linear(&w_ih, Some(&b_ih.add(&b_hh)?))?, Vec::new());
        for step in projected.unstack(0)? {
            let gates = h.linear(&w_hh, None)?.add(&step)?.reshape([batch, 4, units])?.unstack(1)?;
            *c = gates[1].sigmoid()?.mul(&*c)?.add(gates[0].sigmoid()?.mul(gates[2].tanh()?)?)?;
            *h = gates[3].sigmoid()?.mul(c.tanh()?)?;
            outputs.push(h.clone());
        }
        values = if outputs.is_empty() { projected.slice(2, ..units)? } else { Tensor::stack(&outputs, 0)? };
    }
    cast_all(&[values, Tensor::stack(&hiddens, 0)?, Tensor::stack(&cells, 0)?], input.dtype())
}

fn cast_all<const N: usize>(tensors: &[Tensor; N], dtype: DType) -> Result<[Tensor; N]> {
    let mut results = tensors.clone();
    for tensor in &mut results {
        *tensor = tensor.cast(dtype)?;
    }
    Ok(results)
}
