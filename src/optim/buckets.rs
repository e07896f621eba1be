//! Averaging gradients over the ranks of a job.
//!
//! Each rank sends weight times gradient, so uneven and empty shares give the mean of the whole batch. What is
//! sent depends only on the list of parameters, never on which of them a rank's loss has used.

use hotloop_hl::Result;
use hotloop_hl::collective::Communicator;
use hotloop_math::collective::GradientSum;
use hotloop_math::{DType, Phase, Tensor, collective};

use super::tally::Total;
use crate::Param;

/// The elements at which the first bucket closes. Each later one holds twice as many, up to the largest: the
/// links start early, and then carry pieces that are large enough for their full speed.
const FIRST: usize = 1 << 20;
const LARGEST: usize = 8 << 20;
/// Sharded gradients are whole only while their bucket is on its way, so even a small model has about this many.
const FEWEST_SHARDED: usize = 32;

/// The positions of the parameters in each bucket, of those that are `sharded` or of the others. The last come first, as
/// their gradients do.
fn buckets(params: &[Param], sharded: bool) -> Vec<Vec<usize>> {
    let is_sent = |param: &Param| !param.is_frozen() && param.layout().is_some() == sharded;
    let len = |param: &Param| param.shape().iter().product::<usize>();
    let all: usize = params.iter().filter(|own| is_sent(own)).map(len).sum();
    let largest = if sharded { all.div_ceil(FEWEST_SHARDED).min(LARGEST) } else { LARGEST };
    let (mut buckets, mut held, mut capacity) = (vec![Vec::new()], 0, FIRST.min(largest));
    for (position, param) in params.iter().enumerate().rev().filter(|(_, param)| is_sent(param)) {
        // A large one goes by itself, so that it holds no other up.
        if held >= capacity || held > 0 && len(param) >= largest {
            buckets.push(Vec::new());
            (held, capacity) = (0, largest.min(2 * capacity));
        }
        held += len(param);
        buckets.last_mut().into_iter().for_each(|bucket| bucket.push(position));
    }
    buckets.retain(|bucket| !bucket.is_empty());
    buckets
}

/// Whether any of `params` trains in shards.
pub(super) fn any_sharded(params: &[Param]) -> bool {
    params.iter().any(|param| param.layout().is_some() && !param.is_frozen())
}

/// Takes the sharded parameters' `gradients`, and gives `receive` each one's position and this rank's shard of `factor`
/// times the gradient, summed over all ranks. What that does runs beside the backward pass too.
pub(super) fn scatter(
    params: &[Param],
    gradients: &mut [Option<Tensor>],
    factor: &Tensor,
    mut receive: impl FnMut(usize, Tensor) -> Result<()>,
) -> Result<()> {
    if !any_sharded(params) {
        return Ok(());
    }
    let sum = GradientSum::new(factor)?;
    for bucket in buckets(params, true) {
        let taken = Vec::from_iter(bucket.iter().map(|&position| gradients[position].take()));
        let layouts = bucket.iter().filter_map(|&position| params[position].layout());
        let shards = sum.scattered(&Vec::from_iter(layouts.zip(taken.iter().map(Option::as_ref))))?;
        let _phase = Phase::Collective.enter();
        bucket.into_iter().zip(shards).try_for_each(|(position, shard)| receive(position, shard))?;
    }
    Ok(())
}

/// What `own` comes to over all ranks. The gradients of whole parameters are multiplied by `factor`, and those of sharded
/// ones have been [scattered](scatter).
pub(super) fn over_ranks(
    ranks: &Communicator,
    params: &[Param],
    own: Total,
    factor: &Tensor,
) -> Result<Total> {
    let shard = |(param, own): (&Param, &Option<Tensor>)| {
        own.clone().filter(|_| param.layout().is_some() && !param.is_frozen())
    };
    let mut gradients = Vec::from_iter(params.iter().zip(&own.gradients).map(shard));
    let sum = GradientSum::new(factor)?;
    for bucket in buckets(params, false) {
        let part = |&position: &usize| (params[position].master_state(), own.gradients[position].as_ref());
        let sums = sum.whole(&Vec::from_iter(bucket.iter().map(part)))?;
        bucket.into_iter().zip(sums).for_each(|(position, sum)| gradients[position] = Some(sum));
    }
    let (loss, used) = collective::sum_with_faults(ranks, &own.loss, &own.used.cast(DType::F32)?)?;
    Ok(Total { gradients, used: used.gt(0)?, loss, ..own })
}
