//! Collectives of tensors, among the ranks of the calling thread's job. A thread with no job is its only rank.
//!
//! A collective's gradient is another collective, so all ranks' losses must depend on its result, or none.

mod shards;
mod training;

use std::ops::Range;

use hotloop_hl::Result;
pub use hotloop_hl::collective::Reduction;
use hotloop_hl::collective::{Collective, Communicator};
use hotloop_kernels::ops::collective::{Communicate, Payload};
use hotloop_kernels::{DType, View};
pub use shards::ShardLayout;
pub use training::{GradientSum, checksum, sum_with_faults};

use crate::Tensor;
use crate::autograd::{Backward, loss_weight};
use crate::dispatch::apply_n;
use crate::formula::map;
use crate::tensor::require;

/// The calling thread's rank, and how many there are.
fn place() -> (usize, usize) {
    Communicator::current().map_or((0, 1), |own| (own.rank(), own.ranks()))
}

/// Runs `collective` on `input` as `dtype`. The result has no gradient.
#[track_caller]
fn run(collective: Collective, input: &Tensor, dtype: DType) -> Result<Tensor> {
    run_with(Payload::Other, collective, input, dtype)
}

#[track_caller]
fn run_with(payload: Payload, collective: Collective, input: &Tensor, dtype: DType) -> Result<Tensor> {
    let dense = input.detach().laid_out_as(&View::dense(dtype, input.shape())?)?;
    match Communicator::current() {
        Some(ranks) => apply_n(Communicate { ranks, collective, payload }, &[&dense]).map(|[result]| result),
        None if collective == Collective::AllGather => dense.unsqueeze(0),
        None => Ok(dense),
    }
}

/// Gives `result` a rule that exchanges the ranks' gradients, and is linear in them.
///
/// An update multiplies a rank's gradients by the weight of that rank's loss. What crosses from another rank needs the
/// weight of the loss that it comes from instead.
#[track_caller]
fn with_gradient(
    result: Tensor,
    input: &Tensor,
    rule: impl Fn(&Tensor, &Backward) -> Result<Tensor> + Send + Sync + 'static,
) -> Tensor {
    result.with_gradient(&[input], move |back, _| {
        let Some(weight) = loss_weight(back.gradient.device())? else { return rule(back.gradient, back) };
        let sent =
            map("weight", [back.gradient, &weight], DType::F32, |[g, w]| w.gt(0.0).select(g * w, 0.0))?;
        map("weight", [&rule(&sent, back)?, &weight], DType::F32, |[g, w]| g / w.gt(0.0).select(w, 1.0))
    })
}

/// The rows that this rank holds of a tensor with that many. Ranks take `rows / ranks`, rounded up, in their order,
/// so the last ones may have fewer, or none.
pub fn shard(rows: usize) -> Range<usize> {
    let (rank, ranks) = place();
    let start = |rank: usize| rows.min(rank.saturating_mul(rows.div_ceil(ranks)));
    start(rank)..start(rank + 1)
}

/// `tensor`, with rows of zeros added until it has as many as `shards` of the longest shards of `rows`.
#[track_caller]
fn padded(tensor: &Tensor, rows: usize, shards: usize) -> Result<Tensor> {
    match rows.div_ceil(place().1) * shards - tensor.shape()[0] {
        0 => Ok(tensor.clone()),
        more => tensor.pad(0, [0, more], 0),
    }
}

/// Combines the ranks' `tensor`. Sums travel in the result's type, and extremes in the narrowest that holds them.
#[track_caller]
fn reduce(tensor: &Tensor, how: Reduction, scatters: bool) -> Result<Tensor> {
    let result = match tensor.dtype() {
        DType::I32 => DType::I32,
        dtype if dtype.is_float() => DType::F32,
        _ => DType::I64,
    };
    let sent = match tensor.dtype() {
        _ if how == Reduction::Sum => result,
        DType::Bool => DType::U8,
        DType::U16 => DType::I32,
        dtype => dtype,
    };
    let number = Communicate::number(sent).expect("the other types were converted");
    let collective = if scatters { Collective::ReduceScatter } else { Collective::AllReduce };
    run(collective(number, how), tensor, sent)?.cast(result)
}

/// The gradient of `input`, from all ranks' `extreme` of it and the `sum` of that's gradients. Ties share it.
fn to_extremes(input: &Tensor, extreme: &Tensor, sum: &Tensor) -> Result<Tensor> {
    let is_it = map("extreme", [input, extreme], DType::F32, |[x, y]| x.eq(y).select(1.0, 0.0))?;
    let ties = all_reduce(&is_it, Reduction::Sum)?;
    map("extreme", [&is_it, sum, &ties], DType::F32, |[is_it, sum, ties]| {
        is_it.gt(0.0).select(sum / ties, 0.0)
    })
}

/// All ranks' `tensor` combined element by element. Floats give f32, i32 gives i32, and other types give i64.
#[track_caller]
pub fn all_reduce(tensor: &Tensor, how: Reduction) -> Result<Tensor> {
    Ok(with_gradient(reduce(tensor, how, false)?, tensor, move |gradient, back| {
        let sum = all_reduce(gradient, Reduction::Sum)?;
        if how == Reduction::Sum { Ok(sum) } else { to_extremes(&back.inputs[0], back.output, &sum) }
    }))
}

/// This rank's [`shard`] of [`all_reduce`]'s result.
#[track_caller]
pub fn reduce_scatter(tensor: &Tensor, how: Reduction) -> Result<Tensor> {
    require!(tensor, "reduce_scatter", tensor.rank() > 0, "a scalar has no axis to cut");
    let rows = tensor.shape()[0];
    let own =
        reduce(&padded(&tensor.detach(), rows, place().1)?, how, true)?.slice(0, ..shard(rows).len())?;
    Ok(with_gradient(own, tensor, move |gradient, back| {
        let sum = all_gather_shards(gradient, rows)?;
        match how {
            Reduction::Sum => Ok(sum),
            _ => to_extremes(&back.inputs[0], &all_gather_shards(back.output, rows)?, &sum),
        }
    }))
}

/// All ranks' `tensor`, stacked along a new first axis.
#[track_caller]
pub fn all_gather(tensor: &Tensor) -> Result<Tensor> {
    let all = run(Collective::AllGather, tensor, tensor.dtype())?;
    Ok(with_gradient(all, tensor, |gradient, _| reduce_scatter(gradient, Reduction::Sum)?.squeeze(0)))
}

/// The tensor with that many `rows`, of which each rank gives its [`shard`].
#[track_caller]
pub fn all_gather_shards(own: &Tensor, rows: usize) -> Result<Tensor> {
    let expected = shard(rows).len();
    require!(
        own,
        "all_gather_shards",
        own.shape().first() == Some(&expected),
        "this rank's shard has {expected} of the {rows} rows, not shape {:?}",
        own.shape()
    );
    let all = all_gather(&padded(&own.detach(), rows, 1)?)?;
    let joined = all.reshape([&[all.shape()[0] * all.shape()[1]], &own.shape()[1..]].concat())?;
    Ok(with_gradient(joined.slice(0, ..rows)?, own, |gradient, _| reduce_scatter(gradient, Reduction::Sum)))
}

/// The `tensor` of rank `root`. The other ranks give one of the same shape and type.
#[track_caller]
pub fn broadcast(tensor: &Tensor, root: usize) -> Result<Tensor> {
    let (rank, ranks) = place();
    require!(tensor, "broadcast", root < ranks, "there is no rank {root} among {ranks}");
    let sent = run(Collective::Broadcast(root), tensor, tensor.dtype())?;
    Ok(with_gradient(
        sent.laid_out_as(&tensor.view.packed_as(tensor.dtype())?)?,
        tensor,
        move |gradient, _| {
            let sum = all_reduce(gradient, Reduction::Sum)?;
            if rank == root { Ok(sum) } else { sum.full_like(0) }
        },
    ))
}

/// Cuts the first axis into equal parts, sends part `i` to rank `i`, and joins those that arrive in the ranks' order.
#[track_caller]
pub fn all_to_all(tensor: &Tensor) -> Result<Tensor> {
    require!(tensor, "all_to_all", tensor.rank() > 0, "a scalar has no axis to cut");
    let arrived = run(Collective::AllToAll, tensor, tensor.dtype())?;
    Ok(with_gradient(arrived, tensor, |gradient, _| all_to_all(gradient)))
}

/// This rank's [`shard`] of [`ordered_sum`]'s result, with the same bits.
#[track_caller]
pub fn ordered_sum_scatter(tensor: &Tensor) -> Result<Tensor> {
    let name = "ordered_sum_scatter";
    require!(tensor, name, tensor.rank() > 0, "a scalar has no axis to cut");
    require!(tensor, name, tensor.dtype().is_float(), "expected floats, not {}", tensor.dtype());
    let (rows, sum) = (tensor.shape()[0], add_in_order(Payload::Other, tensor, None)?);
    Ok(with_gradient(sum, tensor, move |gradient, _| all_gather_shards(gradient, rows)))
}

/// [`ordered_sum_scatter`], with no gradient. With `factors`, each rank's part is multiplied by its own, and 0 gives zeros.
#[track_caller]
fn add_in_order(payload: Payload, tensor: &Tensor, factors: Option<&Tensor>) -> Result<Tensor> {
    let (rows, ranks) = (tensor.shape()[0], place().1);
    let parts =
        run_with(payload, Collective::AllToAll, &padded(&tensor.detach(), rows, ranks)?, tensor.dtype())?;
    let parts = parts.unflatten(0, [ranks, rows.div_ceil(ranks)])?;
    let part = |rank| {
        let part = parts.index(0, rank)?.slice(0, ..shard(rows).len())?;
        let Some(factors) = factors else { return part.cast(DType::F32) };
        map("mul", [&part, &factors.index(0, rank)?], DType::F32, |[part, by]| {
            by.ne(0.0).select(part * by, 0.0)
        })
    };
    (1..ranks).try_fold(part(0)?, |sum, rank| sum.add(part(rank)?))
}

/// The f32 sum of all ranks' floats, added in f32 in the order of the ranks. So its bits depend on neither the
/// network nor NCCL's version. The parts travel in their own type, and the sums as f32.
///
/// ```
/// # use hotloop_math::{DType, Tensor, collective::ordered_sum};
/// let gradient = Tensor::from_slice(&[1.0f32, 257.0], [2])?;
/// assert_eq!(ordered_sum(&gradient.cast(DType::Bf16)?)?.to_vec::<f32>()?, [1.0, 256.0]);
/// # Ok::<(), hotloop_hl::Error>(())
/// ```
#[track_caller]
pub fn ordered_sum(tensor: &Tensor) -> Result<Tensor> {
    require!(tensor, "ordered_sum", tensor.dtype().is_float(), "expected floats, not {}", tensor.dtype());
    let own = ordered_sum_scatter(&tensor.detach().reshape([tensor.len()])?)?;
    let sum = all_gather_shards(&own, tensor.len())?.reshape(tensor.shape())?;
    Ok(with_gradient(sum, tensor, |gradient, _| ordered_sum(gradient)))
}
