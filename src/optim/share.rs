//! The gradients that wait for an update, as a checkpoint sees them. Each rank has a share of its own. The sums
//! of sharded parameters hold all ranks' parts, and are stored as rank 0's.

use std::collections::BTreeMap;

use hotloop_hl::Result;
use hotloop_math::{DType, MOST_WEIGHTS, Tensor};

use super::saved::Saved;
use super::tally::{MARKS_LEN, Tally, WEIGHTS_LEN};
use super::zeros::zeros;
use crate::Device;
use crate::weights::load_plan::LoadPlan;
use crate::weights::pieces::Collected;

/// The names of the tally's tensors, but for the used flags, which follow from the sums.
const TALLY: [&str; 3] = ["sum_of_weights", "marks", "sum_of_losses"];

/// Stored shares, added up on the host.
#[derive(Default)]
pub(crate) struct Share {
    /// By the group of terms and the parameter's position. None if it is zero.
    sums: BTreeMap<(usize, usize), Option<Tensor>>,
    tally: Option<Tally>,
}

fn kind(group: usize) -> String {
    if group == 0 { "sum".to_owned() } else { format!("sum.{group}") }
}

/// Both, combined by `join`; or the one that there is.
fn merged<T>(own: Option<T>, other: Option<T>, join: impl FnOnce(&T, &T) -> Result<T>) -> Result<Option<T>> {
    match (own, other) {
        (Some(own), Some(other)) => join(&own, &other).map(Some),
        (own, other) => Ok(own.or(other)),
    }
}

impl Share {
    /// For a rank that goes on with the parts of several.
    pub fn add(&mut self, other: Share) -> Result<()> {
        for (key, sum) in other.sums {
            let own = self.sums.entry(key).or_default();
            *own = merged(own.take(), sum, |own, sum| own.add(sum))?;
        }
        self.tally = merged(self.tally.take(), other.tally, Tally::join)?;
        Ok(())
    }
}

impl Saved {
    /// Adds this rank's share to `tensors`.
    pub fn collect_share(&self, tensors: &mut Collected) -> Result<()> {
        let live = self.live()?;
        let Some(totals) = live.pending.totals.as_ref().filter(|_| !live.pending.sums.is_empty()) else {
            return Ok(());
        };
        let waiting = totals[3].get()?.to_vec::<bool>()?;
        for (&(group, position), sum) in &live.pending.sums {
            // That a sum exists changes how an update rounds. Between updates it is zero, and takes no room.
            let value = if waiting[position] { sum.get()? } else { zeros(DType::F32, &[0], Device::CPU)? };
            let param = &live.params[position];
            tensors.push(self.key(&kind(group), param), value, param.layout().filter(|_| waiting[position]));
        }
        for (name, total) in TALLY.iter().zip(totals) {
            tensors.push(format!("{}/{name}", self.name), total.get()?, None);
        }
        Ok(())
    }

    /// Takes the share whose tensors' names begin with `prefix`. Unless it is to be this rank's `own`, only the shards of
    /// its sums count.
    pub fn take_share(&self, prefix: &str, is_own: bool, plan: &mut LoadPlan) -> Result<Share> {
        let (live, mut share) = (self.live()?, Share::default());
        let [weights, marks, loss] = TALLY.map(|name| format!("{prefix}{}/{name}", self.name));
        let (mut used, mut is_stored) = (vec![0; live.params.len()], plan.unused.contains_key(&weights));
        for (group, (position, param)) in
            (0..MOST_WEIGHTS).flat_map(|group| live.params.iter().enumerate().map(move |own| (group, own)))
        {
            let key = prefix.to_owned() + &self.key(&kind(group), param);
            let Some(sum) = plan.unused.remove(&key) else { continue };
            let sum =
                Some(sum).filter(|sum| sum.shape() != [0] && plan.check_shape(&key, sum, param.shape()));
            is_stored = true;
            if is_own || param.layout().is_some() {
                used[position] |= u8::from(sum.is_some());
                share.sums.insert(
                    (group, position),
                    sum.map(|sum| plan.own(&key, sum, param.layout())).transpose()?,
                );
            }
        }
        if !is_stored {
            return Ok(share);
        }
        // Format 1 has the first group's weight alone.
        if let Some(weight) = plan.unused.get_mut(&weights).filter(|weight| weight.rank() == 0) {
            *weight = weight.cast(DType::F32)?.reshape([1, 1])?.pad(1, [0, MOST_WEIGHTS - 1], 0)?;
            *weight = weight.broadcast_to([2, MOST_WEIGHTS])?.reshape([WEIGHTS_LEN])?;
            plan.unused.insert(marks.clone(), zeros(DType::F32, &[MARKS_LEN], Device::CPU)?);
        }
        let used = Tensor::from_bytes(&used, DType::Bool, [used.len()], Device::CPU)?;
        let found =
            (plan.take(&weights, &[WEIGHTS_LEN]), plan.take(&marks, &[MARKS_LEN]), plan.take(&loss, &[]));
        if let ((Some(weights), Some(marks), Some(loss)), true) = (found, is_own || !share.sums.is_empty()) {
            let counted = |part: Tensor| if is_own { Ok(part) } else { part.full_like(0) };
            share.tally = Some(Tally {
                weights: counted(weights)?,
                marks: counted(marks)?,
                loss: counted(loss)?,
                used,
            });
        }
        Ok(share)
    }

    /// Makes the states for `share` where a recorded step has not, and plans to load them.
    pub fn make_share(&self, share: Share, plan: &mut LoadPlan) -> Result<()> {
        let live = &mut *self.live()?;
        let Some(tally) = share.tally else { return Ok(()) };
        for ((group, position), tensor) in share.sums {
            let sum = live.pending.sum(group, position, &live.params[position])?;
            tensor.into_iter().for_each(|tensor| plan.write(tensor, &sum));
        }
        let totals = live.pending.totals(live.params.len(), live.lr.device())?;
        totals.iter().zip(tally.parts()).for_each(|(total, part)| plan.write(part.clone(), total));
        Ok(())
    }
}
