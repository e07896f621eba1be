//! The long short-term memory layer.

use hotloop_hl::ensure;
use hotloop_math::recurrent;

use super::default_init;
use crate::{Param, Params, Result, Tensor};

/// A stack of LSTM layers over `[batch, steps, inputs]`, as PyTorch's with `batch_first`.
///
/// Layer `k` has `weight_ih_l{k}`, `weight_hh_l{k}`, `bias_ih_l{k}` and `bias_hh_l{k}`, with the gates in the
/// order input, forget, cell, output.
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
pub struct Lstm {
    params: Params,
    layers: Vec<[Param; 4]>,
}

/// What an [`Lstm`] carries from one step to the next. Both parts are `[layers, batch, hidden]`.
#[derive(Clone, Debug)]
pub struct LstmState {
    /// Each layer's output.
    pub hidden: Tensor,
    /// Each layer's cell.
    pub cell: Tensor,
}

impl Lstm {
    /// A stack of `layers` layers, each with `hidden` units.
    #[track_caller]
    pub fn new(params: Params, inputs: usize, hidden: usize, layers: usize) -> Result<Lstm> {
        let layers = crate::check("lstm", || {
            ensure!(
                hidden > 0 && layers > 0,
                "needs at least one layer and one unit, not {layers} of {hidden}"
            );
            let gates = hidden.saturating_mul(4);
            let layer = |layer: usize| {
                let param = |name: &str, shape: &[usize]| {
                    params.param(&format!("{name}_l{layer}"), || default_init(shape, hidden))
                };
                Ok([
                    param("weight_ih", &[gates, if layer == 0 { inputs } else { hidden }])?,
                    param("weight_hh", &[gates, hidden])?,
                    param("bias_ih", &[gates])?,
                    param("bias_hh", &[gates])?,
                ])
            };
            (0..layers).map(layer).collect()
        })?;
        Ok(Lstm { params, layers })
    }

    /// Runs whole sequences from a state of zeros. Gives the last layer's `[batch, steps, hidden]` output, and
    /// the state after the last step.
    #[track_caller]
    pub fn forward(&self, input: &Tensor) -> Result<(Tensor, LstmState)> {
        self.forward_with(input, None, None)
    }

    /// As [`forward`](Self::forward), from `state` and with `[batch]` integer `lengths`, where given.
    ///
    /// Past its length a sequence's input is ignored and its output is zero. Its last state is the one at its
    /// length: the first state if that is 0. Lengths stay on the device, so one recording serves every mix of them.
    /// One outside `0..=steps` is an error at the next host read or wait, and the update is skipped.
    #[track_caller]
    pub fn forward_with(
        &self,
        input: &Tensor,
        state: Option<&LstmState>,
        lengths: Option<&Tensor>,
    ) -> Result<(Tensor, LstmState)> {
        let (_scope, mut layers) = (self.params.scope(), Vec::new());
        for [w_ih, w_hh, b_ih, b_hh] in &self.layers {
            layers.push([w_ih.value()?, w_hh.value()?, b_ih.value()?, b_hh.value()?]);
        }
        let input = input.cast(self.params.precision().dtype())?;
        let state = state.map(|state| [&state.hidden, &state.cell]);
        let [output, hidden, cell] = recurrent::lstm(&input, &layers, state, lengths)?;
        Ok((output, LstmState { hidden, cell }))
    }
}
