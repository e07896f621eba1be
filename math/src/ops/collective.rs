//! Collectives of tensors, among the ranks of the calling thread's job. A thread with no job is its only rank.

pub use hotloop_hl::collective::Reduction;
use hotloop_hl::collective::{Collective, Communicator, Number};
use hotloop_hl::{Result, ensure};
use hotloop_kernels::ops::collective::{Communicate, OwnFault, Pack};
use hotloop_kernels::ops::elementwise::{Builder, Combine};
use hotloop_kernels::ops::indices::CheckIndices;
use hotloop_kernels::{DType, View};

use crate::autograd::{attach, no_gradient};
use crate::dispatch::apply_n;
use crate::formula::Formula;
use crate::region::Phase;
use crate::tensor::require;
use crate::{State, Tensor};

/// Runs `collective` on `input` as `dtype`. With no job, the result is what `alone` makes of that.
#[track_caller]
fn run(
    collective: Collective,
    input: &Tensor,
    dtype: DType,
    alone: impl FnOnce(Tensor) -> Result<Tensor>,
) -> Result<Tensor> {
    let dense = input.detach().laid_out_as(&View::dense(dtype, input.shape())?)?;
    let mut result = match Communicator::current() {
        Some(ranks) => apply_n(Communicate { ranks, collective }, &[&dense])?,
        None => [alone(dense).map_err(input.blame(collective.name()))?],
    };
    attach(&mut result, &[input], move |_| Err(no_gradient(collective.name())));
    let [result] = result;
    Ok(result)
}

/// The type that the elements of `tensor` are combined in.
fn widened(tensor: &Tensor) -> (Number, DType) {
    match tensor.dtype() {
        DType::I32 => (Number::I32, DType::I32),
        dtype if dtype.is_float() => (Number::F32, DType::F32),
        _ => (Number::I64, DType::I64),
    }
}

/// All ranks' `tensor` combined element by element. Floats give f32, i32 gives i32, and other types give i64.
#[track_caller]
pub fn all_reduce(tensor: &Tensor, how: Reduction) -> Result<Tensor> {
    let (number, dtype) = widened(tensor);
    run(Collective::AllReduce(number, how), tensor, dtype, Ok)
}

/// This rank's part of [`all_reduce`]'s result, whose first axis is cut into equal parts.
#[track_caller]
pub fn reduce_scatter(tensor: &Tensor, how: Reduction) -> Result<Tensor> {
    require!(tensor, "reduce_scatter", tensor.rank() > 0, "a scalar has no axis to cut");
    let (number, dtype) = widened(tensor);
    run(Collective::ReduceScatter(number, how), tensor, dtype, Ok)
}

/// All ranks' `tensor`, stacked along a new first axis.
#[track_caller]
pub fn all_gather(tensor: &Tensor) -> Result<Tensor> {
    run(Collective::AllGather, tensor, tensor.dtype(), |own| own.unsqueeze(0))
}

/// The `tensor` of rank `root`. The other ranks give one of the same shape and type.
#[track_caller]
pub fn broadcast(tensor: &Tensor, root: usize) -> Result<Tensor> {
    let alone = |own| {
        ensure!(root == 0, "there is no rank {root} among 1");
        Ok(own)
    };
    run(Collective::Broadcast(root), tensor, tensor.dtype(), alone)?
        .laid_out_as(&tensor.view.packed_as(tensor.dtype())?)
}

/// The f32 sums over all ranks of `factor` times each gradient, through one all-reduce that a recorded step starts
/// as soon as the gradients exist. Each is laid out as the weights beside it, and an absent one counts as zeros.
#[track_caller]
pub fn sum_bucket(factor: &Tensor, parts: &[(&State, Option<&Tensor>)]) -> Result<Vec<Tensor>> {
    let mut inputs = vec![factor.detach()];
    for (weights, gradient) in parts {
        inputs.extend(gradient.map(|gradient| gradient.as_gradient_of(weights)).transpose()?);
    }
    let op =
        Pack { parts: parts.iter().map(|(weights, own)| (weights.view().len(), own.is_some())).collect() };
    let (starts, _phase) = (op.starts(), Phase::Collective.enter());
    let [bucket] = apply_n(op, &Vec::from_iter(&inputs))?;
    let bucket = all_reduce(&bucket, Reduction::Sum)?;
    let view = |((weights, _), start): (&(&State, _), usize)| {
        Ok(bucket.with_view(View::strided(DType::F32, weights.shape(), weights.view().strides(), start)?))
    };
    parts.iter().zip(starts).map(view).collect()
}

/// The sums over all ranks of the f32 `loss` and of the f32 vector `others`. If any rank's stream holds an error,
/// all of them do before that loss is ready.
#[track_caller]
pub fn sum_with_faults(ranks: &Communicator, loss: &Tensor, others: &Tensor) -> Result<(Tensor, Tensor)> {
    let (rank, ranks) = (ranks.rank(), ranks.ranks());
    let [flags] = apply_n(OwnFault { rank, ranks }, &[loss])?;
    let sums = all_reduce(&Tensor::concat(&[&flags, &loss.reshape([1])?, others], 0)?, Reduction::Sum)?;
    let message = "rank {0} met bad data, so all ranks skipped the update";
    let check = CheckIndices { name: "update", message, bound: 1, inclusive: false, ignore: None };
    let [_, count] = apply_n(check, &[&sums.slice(0, ..ranks)?.cast(DType::I64)?])?;
    // Adding a zero that comes from the check puts the update after it.
    let loss = sums.index(0, ranks)?.add(count.mul(0)?)?;
    Ok((loss, sums.slice(0, ranks + 1..)?))
}

/// An i64 scalar that depends on every bit of `state`, and on where each element lies.
#[track_caller]
pub fn checksum(state: &State) -> Result<Tensor> {
    let (bytes, builder) = (state.view().byte_end(), Builder::new());
    let word = if bytes.is_multiple_of(4) { DType::I32 } else { DType::U8 };
    let shape = [bytes / word.size()];
    let bits = state.get()?.with_view(View::dense(word, &shape)?);
    let mut formula = Formula::new("checksum", &builder, &shape, state.device());
    // An odd factor loses no bit in arithmetic that wraps round.
    let term = formula.input(&bits)? * (formula.position(0)? * 2i64 + 1i64);
    formula.reduce(term, DType::I64, Combine::Sum, &[0])?.reshape([])
}
