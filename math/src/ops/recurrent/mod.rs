//! Stacks of LSTM and GRU layers. Each layer and direction is one sweep over the sequences, which runs in Hotloop's own
//! kernels, in cuDNN's or in basic operations.

mod basic;
mod library;
mod persistent;

use hotloop_hl::{Result, Worker};
pub use hotloop_kernels::ops::recurrent::Cell;
use hotloop_kernels::ops::recurrent::{Recurrence, Sizes};
use hotloop_kernels::{DType, View};

use crate::tensor::require;
use crate::{Modes, Scope, Tensor};

/// The `weight_ih`, `weight_hh`, `bias_ih` and `bias_hh` of one layer and direction, shaped as in PyTorch.
pub type Weights = [Tensor; 4];

/// What kind of stack some weights are.
#[derive(Clone, Copy, Debug)]
pub struct Recurrent {
    /// The kind of every layer.
    pub cell: Cell,
    /// 2 if each layer also runs from the last step to the first, and else 1.
    pub directions: usize,
    /// Whether fused kernels run where a device has them. Basic operations say what those mean.
    pub is_fused: bool,
}

/// The lengths of `[steps, batch, width]` sequences.
struct Lengths {
    /// `[1, batch, 1]`.
    counts: Tensor,
    /// Whether each step is within its sequence, as `[steps, batch, 1]`.
    within: Tensor,
}

/// One layer in one direction. It gives each step's output, which past a sequence's length is any finite number, and the last
/// hidden and cell states.
struct Sweep<'a> {
    cell: Cell,
    is_reversed: bool,
    /// `[steps, batch, width]`, with zeros as its padding.
    input: &'a Tensor,
    weights: &'a Weights,
    /// Each `[batch, hidden]`.
    state: [&'a Tensor; 2],
    lengths: Option<&'a Lengths>,
}

impl Recurrent {
    /// Runs over `[batch, steps, width]`, with `weights` for each layer and then each direction. Gives the last layer's
    /// `[batch, steps, directions hidden]` output, and the last hidden and cell states. States are
    /// `[layers directions, batch, hidden]`, and start as zeros unless given. A GRU's cell state is its hidden state.
    ///
    /// With `lengths`, a sequence ends at its length in both directions, and its output past that is zero.
    #[track_caller]
    pub fn forward(
        self,
        input: &Tensor,
        weights: &[Weights],
        state: Option<[&Tensor; 2]>,
        lengths: Option<&Tensor>,
    ) -> Result<[Tensor; 3]> {
        let (_caller, name) = (Scope::on_behalf_of_caller(), self.cell.name());
        let (dtype, shape) = (input.dtype(), self.check(input, weights, state)?);
        let state = match state {
            Some([hidden, cell]) => [hidden.cast(dtype)?, cell.cast(dtype)?],
            None => {
                let zeros = Tensor::full_on(input.device(), &shape, 0.into(), dtype)?;
                [zeros.clone(), zeros]
            }
        };
        let lengths = lengths.map(|lengths| -> Result<_> {
            let (counts, within) = input.check_lengths(name, lengths)?;
            Ok(Lengths { counts: counts.transpose(0, 1)?, within: within.transpose(0, 1)? })
        });
        let results =
            self.run(&input.transpose(0, 1)?, weights, state.each_ref(), lengths.transpose()?.as_ref());
        let [output, hidden, cell] = results.map_err(input.blame(name))?;
        Ok([output.transpose(0, 1)?, hidden, cell])
    }

    /// Checks the operands, and returns the shape of a state.
    #[track_caller]
    fn check(self, input: &Tensor, all: &[Weights], state: Option<[&Tensor; 2]>) -> Result<[usize; 3]> {
        let (name, directions) = (self.cell.name(), self.directions);
        require!(input, name, input.dtype().is_float(), "needs floats, not {}", input.dtype());
        require!(
            input,
            name,
            input.rank() == 3,
            "an input is [batch, steps, width], not {:?}",
            input.shape()
        );
        let is_whole =
            (1..=2).contains(&directions) && !all.is_empty() && all.len().is_multiple_of(directions);
        require!(
            input,
            name,
            is_whole,
            "{} sets of weights are no layers of {directions} directions",
            all.len()
        );
        let hidden = all[0][1].size(-1)?;
        for (index, weights) in all.iter().enumerate() {
            let (gates, layer) = (hidden.saturating_mul(self.cell.gates()), index / directions);
            let width = if layer == 0 { input.shape()[2] } else { hidden.saturating_mul(directions) };
            for (weight, shape) in
                weights.iter().zip([&[gates, width][..], &[gates, hidden], &[gates], &[gates]])
            {
                require!(
                    input,
                    name,
                    weight.shape() == shape && weight.dtype() == input.dtype(),
                    "an input of shape {:?} needs {}{shape:?} in layer {layer}, which has {}{:?}",
                    input.shape(),
                    input.dtype(),
                    weight.dtype(),
                    weight.shape()
                );
            }
        }
        let shape = [all.len(), input.shape()[0], hidden];
        let layers = if directions == 1 { "layers" } else { "2 x layers" };
        for found in state.into_iter().flatten().map(Tensor::shape) {
            require!(
                input,
                name,
                found == shape,
                "a state is [{layers}, batch, hidden]: {shape:?}, not {found:?}"
            );
        }
        Ok(shape)
    }

    /// Over `[steps, batch, width]`.
    fn run(
        self,
        input: &Tensor,
        all: &[Weights],
        state: [&Tensor; 2],
        lengths: Option<&Lengths>,
    ) -> Result<[Tensor; 3]> {
        let (cell, stream) = (self.cell, Worker::stream_on(input.device())?);
        let (sizes, training) = describe(cell, input, all, state)?;
        let own = self
            .is_fused
            .then(|| Recurrence::on(&stream, sizes, input.dtype(), training))
            .transpose()?
            .flatten();
        let mut tries_library = self.is_fused && own.is_none();
        // cuDNN overlaps the layers of a stack that it gets whole.
        if tries_library && self.directions == 1 && lengths.is_none() {
            if let Some(results) = library::stack(cell, input, all, state)? {
                return Ok(results);
            }
            tries_library = false;
        }

        // Padding may hold anything, even NaN.
        let masked =
            |values: Tensor| lengths.map_or(Ok(values.clone()), |own| own.within.select(&values, 0.0));
        let (mut values, mut hiddens) = (masked(input.clone())?, state[0].unstack(0)?);
        let mut cells = if cell == Cell::Lstm { state[1].unstack(0)? } else { hiddens.clone() };
        for first in (0..all.len()).step_by(self.directions) {
            let (input, mut outputs) = (values.contiguous()?, Vec::new());
            for index in first..first + self.directions {
                let (is_reversed, weights, state) =
                    (index > first, &all[index], [&hiddens[index], &cells[index]]);
                let sweep = Sweep { cell, is_reversed, input: &input, weights, state, lengths };
                let fused = match own {
                    Some(op) => Some(sweep.persistent(op)?),
                    None => tries_library.then(|| sweep.in_library()).transpose()?.flatten(),
                };
                let output;
                [output, hiddens[index], cells[index]] = fused.map_or_else(|| sweep.basic(), Ok)?;
                outputs.push(output);
            }
            values =
                masked(if outputs.len() == 1 { outputs.remove(0) } else { Tensor::concat(&outputs, 2)? })?;
        }
        let hidden = Tensor::stack(&hiddens, 0)?;
        Ok([values, hidden.clone(), if cell == Cell::Lstm { Tensor::stack(&cells, 0)? } else { hidden }])
    }
}

/// The sizes of these layers over `[steps, batch, width]`, and whether a gradient may be wanted.
fn describe(cell: Cell, input: &Tensor, layers: &[Weights], state: [&Tensor; 2]) -> Result<(Sizes, bool)> {
    let [steps, batch, inputs] = input.dims()?;
    let sizes = Sizes { cell, steps, batch, inputs, hidden: state[0].size(-1)?, layers: layers.len() };
    let mut operands = layers.iter().flatten().chain(state).chain([input]);
    Ok((sizes, Modes::current().gradients && operands.any(Tensor::is_tracked)))
}

fn dense(tensor: &Tensor, dtype: DType) -> Result<Tensor> {
    tensor.laid_out_as(&View::dense(dtype, tensor.shape())?)
}

/// The gradient of each of `outputs` as a dense tensor, which is zeros where there is none.
fn dense_gradients(gradients: &[Option<Tensor>], outputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let each = |(gradient, output): (&Option<Tensor>, &Tensor)| match gradient {
        Some(gradient) => dense(gradient, output.dtype()),
        None => output.full_like(0),
    };
    gradients.iter().zip(outputs).map(each).collect()
}

fn cast_all<const N: usize>(tensors: [&Tensor; N], dtype: DType) -> Result<[Tensor; N]> {
    let mut results = tensors.map(Tensor::clone);
    for tensor in &mut results {
        *tensor = tensor.cast(dtype)?;
    }
    Ok(results)
}
