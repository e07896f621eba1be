//! Averaging gradients over the ranks of a job.
//!
//! Each rank sends weight times gradient, so uneven and empty shares give the mean of the whole batch. What is
//! sent depends only on the list of parameters, never on which of them a rank's loss has used.

use hotloop_hl::Result;
use hotloop_hl::collective::Communicator;
use hotloop_math::{DType, Tensor, collective};

use super::tally::Total;
use crate::Param;

/// The elements at which the first bucket closes. Each later one holds twice as many, up to the largest: the
/// links start early, and then carry pieces that are large enough for their full speed.
const FIRST: usize = 1 << 20;
const LARGEST: usize = 8 << 20;

/// The positions of the parameters in each bucket. The last come first, as their gradients do.
fn buckets(params: &[Param]) -> Vec<Vec<usize>> {
    let (mut buckets, mut held, mut capacity) = (vec![Vec::new()], 0, FIRST);
    for (position, param) in params.iter().enumerate().rev().filter(|(_, param)| !param.is_frozen()) {
        let len: usize = param.shape().iter().product();
        // A large one goes by itself, so that it holds no other up.
        if held >= capacity || held > 0 && len >= LARGEST {
            buckets.push(Vec::new());
            (held, capacity) = (0, LARGEST.min(2 * capacity));
        }
        held += len;
        buckets.last_mut().into_iter().for_each(|bucket| bucket.push(position));
    }
    buckets.retain(|bucket| !bucket.is_empty());
    buckets
}

/// What `own`, with its gradients times `factor`, comes to over all ranks.
pub(super) fn over_ranks(
    ranks: &Communicator,
    params: &[Param],
    own: Total,
    factor: &Tensor,
) -> Result<Total> {
    let mut gradients = vec![None; params.len()];
    for bucket in buckets(params) {
        let part = |&position: &usize| (params[position].master_state(), own.gradients[position].as_ref());
        let sums = collective::sum_bucket(factor, &Vec::from_iter(bucket.iter().map(part)))?;
        bucket.into_iter().zip(sums).for_each(|(position, sum)| gradients[position] = Some(sum));
    }
    let (loss, used) = collective::sum_with_faults(ranks, &own.loss, &own.used.cast(DType::F32)?)?;
    Ok(Total { gradients, used: used.gt(0)?, loss, ..own })
}
