//! Recurrent layers as functions of their weights. [`Lstm`](crate::Lstm) and [`Gru`](crate::Gru) own their weights.
//!
//! An input is `[batch, steps, width]`, and the output `[batch, steps, directions * hidden]`. `weights` has PyTorch's
//! `weight_ih`, `weight_hh`, `bias_ih` and `bias_hh` for each layer and then each direction. States are
//! `[layers * directions, batch, hidden]`, and start as zeros unless given.

use hotloop_math::recurrent::{Cell, Recurrent};

use crate::{Result, Tensor};

fn stack_of(cell: Cell, bidirectional: bool) -> Recurrent {
    Recurrent { cell, directions: 1 + usize::from(bidirectional), is_fused: true }
}

/// The output of a stack of LSTM layers, and its last hidden and cell states.
#[track_caller]
pub fn lstm(
    input: &Tensor,
    weights: &[[Tensor; 4]],
    bidirectional: bool,
    state: Option<[&Tensor; 2]>,
) -> Result<[Tensor; 3]> {
    stack_of(Cell::Lstm, bidirectional).forward(input, weights, state, None)
}

/// The output of a stack of GRU layers, and its last hidden state.
#[track_caller]
pub fn gru(
    input: &Tensor,
    weights: &[[Tensor; 4]],
    bidirectional: bool,
    hidden: Option<&Tensor>,
) -> Result<[Tensor; 2]> {
    let state = hidden.map(|hidden| [hidden; 2]);
    let [output, hidden, _] = stack_of(Cell::Gru, bidirectional).forward(input, weights, state, None)?;
    Ok([output, hidden])
}
