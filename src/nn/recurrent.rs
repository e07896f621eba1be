//! The recurrent layers: long short-term memory and gated recurrent units.

use hotloop_hl::ensure;
use hotloop_math::recurrent::{Cell, Recurrent};

use super::default_init;
use crate::{Param, Params, Result, Tensor};

/// A stack of LSTM layers over `[batch, steps, inputs]`, as PyTorch's with `batch_first`.
///
/// Layer `k` has `weight_ih_l{k}`, `weight_hh_l{k}`, `bias_ih_l{k}` and `bias_hh_l{k}`, with the gates in the
/// order input, forget, cell, output. Those of a reverse direction end in `_reverse`. Unlike PyTorch's, the
/// layers always have biases, and have no projection or dropout between them.
///
/// On a GPU of compute capability 9 or 10 (tested on 9.0), Hotloop's persistent kernel runs it in bf16 and f16, for
/// hidden sizes that are multiples of 8 up to 512. Other cases use cuDNN, or basic operations without it.
///
/// ```
/// use hotloop::{Lstm, Params, Precision, Tensor};
///
/// let lstm = Lstm::new(Params::new(Precision::F32).at("lstm"), 3, 8, 2)?;
/// let (padded, lengths) = (Tensor::normal([2, 5, 3], 0.0, 1.0)?, Tensor::from_slice(&[5i64, 2], [2])?);
/// let (output, last) = lstm.forward_with(&padded, None, Some(&lengths))?;
/// assert_eq!(output.shape(), [2, 5, 8]);
/// assert_eq!(last.hidden.shape(), [2, 2, 8]);
/// # Ok::<(), hotloop::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Lstm(Stack);

/// What an [`Lstm`] carries from one step to the next. Both parts are `[layers, batch, hidden]`. With both directions,
/// each layer has two places there, the forward one first.
#[derive(Clone, Debug)]
pub struct LstmState {
    /// Each layer's output.
    pub hidden: Tensor,
    /// Each layer's cell.
    pub cell: Tensor,
}

/// A stack of GRU layers over `[batch, steps, inputs]`, as PyTorch's with `batch_first`.
///
/// Its parameters are named as an [`Lstm`]'s, with the gates in the order reset, update, new. Its state is shaped as
/// [`LstmState::hidden`].
///
/// ```
/// use hotloop::{Gru, Params, Precision, Tensor};
///
/// let gru = Gru::bidirectional(Params::new(Precision::F32).at("gru"), 3, 8, 2)?;
/// let (padded, lengths) = (Tensor::normal([6, 5, 3], 0.0, 1.0)?, Tensor::from_slice(&[5i64, 2, 1, 4, 0, 3], [6])?);
/// let (output, last) = gru.forward_with(&padded, None, Some(&lengths))?;
/// assert_eq!(output.shape(), [6, 5, 16]);
/// assert_eq!(last.shape(), [4, 6, 8]);
/// # Ok::<(), hotloop::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Gru(Stack);

#[derive(Clone, Debug)]
struct Stack {
    params: Params,
    kind: Recurrent,
    /// For each layer, and then each direction.
    weights: Vec<[Param; 4]>,
}

impl Stack {
    #[track_caller]
    fn new(
        params: Params,
        cell: Cell,
        directions: usize,
        [inputs, hidden, layers]: [usize; 3],
    ) -> Result<Stack> {
        let weights = crate::check(cell.name(), || {
            ensure!(
                hidden > 0 && layers > 0,
                "needs at least one layer and one unit, not {layers} of {hidden}"
            );
            let gates = hidden.saturating_mul(cell.gates());
            let make = |layer: usize, suffix: &str| {
                let param = |name: &str, shape: &[usize]| {
                    params.param(&format!("{name}_l{layer}{suffix}"), || default_init(shape, hidden))
                };
                Ok([
                    param("weight_ih", &[gates, if layer == 0 { inputs } else { directions * hidden }])?,
                    param("weight_hh", &[gates, hidden])?,
                    param("bias_ih", &[gates])?,
                    param("bias_hh", &[gates])?,
                ])
            };
            let all =
                (0..layers).flat_map(|layer| [(layer, ""), (layer, "_reverse")].into_iter().take(directions));
            all.map(|(layer, suffix)| make(layer, suffix)).collect()
        })?;
        Ok(Stack { params, kind: Recurrent { cell, directions, is_fused: true }, weights })
    }

    #[track_caller]
    fn forward(
        &self,
        input: &Tensor,
        state: Option<[&Tensor; 2]>,
        lengths: Option<&Tensor>,
    ) -> Result<[Tensor; 3]> {
        let (_scope, mut weights) = (self.params.scope(), Vec::new());
        for [w_ih, w_hh, b_ih, b_hh] in &self.weights {
            weights.push([w_ih.value()?, w_hh.value()?, b_ih.value()?, b_hh.value()?]);
        }
        self.kind.forward(&input.cast(self.params.precision().dtype())?, &weights, state, lengths)
    }
}

impl Lstm {
    /// A stack of `layers` layers, each with `hidden` units.
    #[track_caller]
    pub fn new(params: Params, inputs: usize, hidden: usize, layers: usize) -> Result<Lstm> {
        Stack::new(params, Cell::Lstm, 1, [inputs, hidden, layers]).map(Lstm)
    }

    /// A stack whose layers have `hidden` more units, which run from a sequence's end to its start. Their output follows
    /// that of the forward ones on the last axis.
    #[track_caller]
    pub fn bidirectional(params: Params, inputs: usize, hidden: usize, layers: usize) -> Result<Lstm> {
        Stack::new(params, Cell::Lstm, 2, [inputs, hidden, layers]).map(Lstm)
    }

    /// Runs whole sequences from a state of zeros. Gives the last layer's `[batch, steps, hidden]` output, which is twice as
    /// wide with both directions, and the state after the last step.
    #[track_caller]
    pub fn forward(&self, input: &Tensor) -> Result<(Tensor, LstmState)> {
        self.forward_with(input, None, None)
    }

    /// As [`forward`](Self::forward), from `state` and with `[batch]` integer `lengths`, where given.
    ///
    /// Past its length a sequence's input is ignored and its output is zero. The forward direction ends there and the reverse
    /// one starts there, so a length of 0 leaves the first state. Lengths stay on the device, so one recording serves every
    /// mix of them. One outside `0..=steps` is an error at the next host read or wait, and the update is skipped.
    #[track_caller]
    pub fn forward_with(
        &self,
        input: &Tensor,
        state: Option<&LstmState>,
        lengths: Option<&Tensor>,
    ) -> Result<(Tensor, LstmState)> {
        let [output, hidden, cell] =
            self.0.forward(input, state.map(|own| [&own.hidden, &own.cell]), lengths)?;
        Ok((output, LstmState { hidden, cell }))
    }
}

impl Gru {
    /// A stack of `layers` layers, each with `hidden` units.
    #[track_caller]
    pub fn new(params: Params, inputs: usize, hidden: usize, layers: usize) -> Result<Gru> {
        Stack::new(params, Cell::Gru, 1, [inputs, hidden, layers]).map(Gru)
    }

    /// As [`Lstm::bidirectional`].
    #[track_caller]
    pub fn bidirectional(params: Params, inputs: usize, hidden: usize, layers: usize) -> Result<Gru> {
        Stack::new(params, Cell::Gru, 2, [inputs, hidden, layers]).map(Gru)
    }

    /// As [`Lstm::forward`]: gives each step's output, and the last state.
    #[track_caller]
    pub fn forward(&self, input: &Tensor) -> Result<(Tensor, Tensor)> {
        self.forward_with(input, None, None)
    }

    /// As [`Lstm::forward_with`].
    #[track_caller]
    pub fn forward_with(
        &self,
        input: &Tensor,
        state: Option<&Tensor>,
        lengths: Option<&Tensor>,
    ) -> Result<(Tensor, Tensor)> {
        let [output, hidden, _] = self.0.forward(input, state.map(|hidden| [hidden; 2]), lengths)?;
        Ok((output, hidden))
    }
}
