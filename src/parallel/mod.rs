//! Data-parallel training: one function, run on one device, on a thread for each device, or in each process
//! that a launcher starts.
//!
//! Inside [`Parallel::run`], parameters start as rank 0's, a [`Loader`](crate::data::Loader) yields the rank's share
//! of each batch, dropout draws the rank's own numbers, and an optimizer averages the gradients over all ranks.
//! Outside it, the functions here treat the thread as the only rank.
//!
//! ```
//! use hotloop::data::{self, Loader};
//! use hotloop::parallel::{self, Parallel};
//! use hotloop::{AdamW, Device, Linear, Params, Precision, Step};
//!
//! let losses = Parallel::on([Device::Cpu(0), Device::Cpu(1)]).seed(1).run(|| {
//!     let params = Params::new(Precision::F32);
//!     let layer = Linear::new(params.at("out"), 64, 10)?;
//!     let adamw = AdamW::new(&params).lr(1e-2);
//!     let mut step = Step::new(|[images, labels]| {
//!         let loss = layer.forward(&images.flatten(1)?)?.cross_entropy(labels)?;
//!         adamw.update(loss.backward()?)?;
//!         parallel::mean(&loss, labels.len() as f64)
//!     });
//!     let mut loss = f32::NAN;
//!     for batch in Loader::new(&data::digits()?.train, 64)?.take(10) {
//!         loss = step.run(batch?)?.item()?;
//!     }
//!     parallel::check_equal(&params)?;
//!     Ok(loss)
//! })?;
//! assert_eq!(losses[0], losses[1]);
//! # Ok::<(), hotloop::Error>(())
//! ```

mod alone;
mod links;
mod sharded;
mod start;

pub use alone::alone;
pub(crate) use alone::side_by_side;
use hotloop_hl::collective::Communicator;
use hotloop_hl::{Result, Worker, error};
use hotloop_math::collective::checksum;
pub use hotloop_math::collective::{
    Reduction, all_gather, all_gather_shards, all_reduce, all_to_all, broadcast, ordered_sum,
    ordered_sum_scatter, reduce_scatter, shard,
};
use hotloop_math::{DType, Operand, Tensor, no_grad};
pub use links::{Links, check_links};
pub(crate) use sharded::{Sharded, is_shardable};
pub use sharded::{Sharding, join_shards, shard_of};
pub use start::Parallel;

use crate::{Param, Params};

/// The calling thread's number in its job, from 0.
pub fn rank() -> usize {
    Communicator::current().map_or(0, |own| own.rank())
}

/// How many ranks the calling thread's job has.
pub fn ranks() -> usize {
    Communicator::current().map_or(1, |own| own.ranks())
}

/// Waits until all ranks have called it, and their queued work has run.
pub fn barrier() -> Result<()> {
    match Communicator::current() {
        Some(own) => own.barrier(&Worker::stream_on(own.device())?),
        None => Worker::synchronize(),
    }
}

/// The f32 mean over all ranks of `value`, which on this rank is a mean of `count` things: a number, or a scalar
/// tensor. A rank whose count is 0 adds nothing, whatever its value is.
#[track_caller]
pub fn mean(value: &Tensor, count: impl Operand) -> Result<Tensor> {
    let _untracked = no_grad();
    let count = value.cast(DType::F32)?.full_like(1)?.mul(count)?;
    let own =
        Tensor::map([value, &count], DType::F32, |[value, count]| count.gt(0.0).select(value * count, 0.0))?;
    let sums = all_reduce(&Tensor::stack(&[own, count], 0)?, Reduction::Sum)?;
    Tensor::map([&sums.index(0, 0)?, &sums.index(0, 1)?], DType::F32, |[sum, count]| {
        count.gt(0.0).select(sum / count, 0.0)
    })
}

/// Compares a checksum of each parameter across the ranks, and fails on all of them if one differs. Weights that no rank
/// holds whole are left out.
#[track_caller]
pub fn check_equal(params: &Params) -> Result<()> {
    let Some(own) = Communicator::current() else { return Ok(()) };
    crate::check("check_equal", || {
        let all = params.all();
        let params = Vec::from_iter(all.iter().filter_map(|param| Some((param.name(), param.replica()?))));
        let sums = params.iter().map(|(_, state)| checksum(state)?.to_device(own.device()));
        let sums = sums.collect::<Result<Vec<_>>>()?;
        if sums.is_empty() {
            return Ok(());
        }
        let all = all_gather(&Tensor::stack(&sums, 0)?)?.to_vec::<i64>()?;
        let Some(at) = (0..all.len()).find(|&at| all[at] != all[at % params.len()]) else { return Ok(()) };
        let (rank, name) = (at / params.len(), params[at % params.len()].0);
        Err(error!(Data, "the weights of {name:?} differ between rank 0 and rank {rank}"))
    })
}

/// Gives all ranks the parameters and buffers of rank 0, as making an optimizer does.
///
/// Call it before evaluating a model with batch norm, whose running statistics follow each rank's own share.
#[track_caller]
pub fn broadcast_params(params: &Params) -> Result<()> {
    if ranks() == 1 {
        return Ok(());
    }
    params.all().iter().try_for_each(Param::broadcast)?;
    params.buffers().iter().try_for_each(|(_, state)| state.assign(&of_first_rank(state.get()?)?))
}

/// Rank 0's `value`, on the device and in the layout of this rank's.
#[track_caller]
pub(crate) fn of_first_rank(value: Tensor) -> Result<Tensor> {
    match Communicator::current().filter(|own| own.ranks() > 1) {
        Some(own) => broadcast(&value.detach().to_device(own.device())?, 0)?.to_device(value.device()),
        None => Ok(value),
    }
}
