//! What a recording takes of memory, and the error when that is too much.

use std::fmt;

use hotloop_hl::{Device, Error, Result, error, readable, readable_limit};
use rustc_hash::FxHashMap;

use crate::region::Phase;
use crate::step::list::{List, Origin};
use crate::step::placement::Placement;
use crate::step::streams::duration;

/// The operations that a report names.
const NAMED: usize = 4;

/// What a recorded step takes of memory, and what it recomputes to fit. See [`Step::memory`](crate::Step::memory).
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct StepMemory {
    /// The most bytes of activations, gradients and workspaces at a time.
    pub bytes: usize,
    /// What that would be if only the [checkpoints](crate::checkpoint) were recomputed.
    pub unfitted_bytes: usize,
    /// The name of each operation that is recomputed to fit, and how many times that is in a run. The costliest is first.
    pub recomputed: Vec<(String, usize)>,
    /// An estimate of the time that this adds, as a share of the rest.
    pub added_time: f64,
}

impl StepMemory {
    pub(in crate::step) fn unfitted(bytes: usize) -> StepMemory {
        StepMemory { bytes, unfitted_bytes: bytes, ..StepMemory::default() }
    }

    /// For `list` with the `repeated` nodes.
    pub(super) fn new(list: &List, repeated: &[usize], bytes: usize, unfitted_bytes: usize) -> StepMemory {
        let mut by_name = FxHashMap::<&str, (f64, usize)>::default();
        for call in repeated.iter().map(|&index| &list.nodes[index].call) {
            let (time, count) = by_name.entry(call.op().name()).or_default();
            (*time, *count) = (*time + duration(&call.cost()), *count + 1);
        }
        let mut kinds = Vec::from_iter(by_name);
        kinds.sort_by(|a, b| b.1.0.total_cmp(&a.1.0).then(a.0.cmp(b.0)));
        let whole: f64 = list.nodes.iter().map(|node| duration(&node.call.cost())).sum();
        let added_time = kinds.iter().fold(0.0, |sum, (_, (time, _))| sum + time / whole);
        let recomputed = kinds.into_iter().map(|(name, (_, count))| (name.to_owned(), count)).collect();
        StepMemory { bytes, unfitted_bytes, recomputed, added_time }
    }
}

impl fmt::Display for StepMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the step takes {}", readable(self.bytes))?;
        if self.recomputed.is_empty() {
            return Ok(());
        }
        let (named, rest) = self.recomputed.split_at(NAMED.min(self.recomputed.len()));
        let mut kinds = Vec::from_iter(named.iter().map(|(name, count)| format!("{count} x {name}")));
        let others: usize = rest.iter().map(|own| own.1).sum();
        kinds.extend((others > 0).then(|| format!("{others} more")));
        let (unfitted, percent) = (readable(self.unfitted_bytes), 100.0 * self.added_time);
        write!(
            f,
            " in place of {unfitted}, for about {percent:.0}% more time: it recomputes {}",
            kinds.join(", ")
        )
    }
}

/// The error for a step that is too large even as `tightest`, which wants `spare` bytes beside it.
pub(super) fn too_large(tightest: &Placement, spare: usize, device: Device) -> Result<Error> {
    let (list, memory) = (&tightest.lowered.list, device.memory()?);
    // The phase that writes each value. For a state, it is the forward pass if that reads it.
    let mut phases = vec![None; list.values.len()];
    for node in &list.nodes {
        node.results.iter().for_each(|&value| phases[value] = Some(node.region.phase));
        for &value in &node.inputs {
            let is_state = matches!(list.values[value].origin, Origin::State(_));
            if is_state && phases[value] != Some(Phase::Forward) {
                phases[value] = Some(if node.gathers_weights() { Phase::Forward } else { node.region.phase });
            }
        }
    }
    let (mut weights, mut state) = (0, 0);
    for (value, phase) in list.values.iter().zip(&phases) {
        match (&value.origin, phase) {
            (Origin::State(_), Some(Phase::Forward | Phase::Backward)) => weights += value.len,
            (Origin::State(_), _) => state += value.len,
            _ => {}
        }
    }
    let peak = tightest.peak();
    let is_at_peak =
        |value: usize| (tightest.blocks[value].first..=tightest.blocks[value].last).contains(&peak);
    let is_for_update = |&(value, index): &(usize, usize)| {
        let is_late = list.nodes.get(index).is_some_and(|node| node.region.phase == Phase::Optimizer);
        is_late && phases[value] != Some(Phase::Forward) && is_at_peak(value)
    };
    let gradients =
        list.readings().filter(is_for_update).map(|(value, _)| (value, tightest.blocks[value].len));
    let gradients: usize = FxHashMap::from_iter(gradients).values().sum();
    // A step that only accumulates touches the gradients' sums, and neither the weights nor the moments.
    let is_weight = |&value: &usize| {
        matches!(list.values[value].origin, Origin::State(_)) && phases[value] == Some(Phase::Forward)
    };
    let updates = list
        .nodes
        .iter()
        .any(|node| node.region.phase == Phase::Optimizer && node.inputs.iter().any(is_weight));
    let sums = if updates { 0 } else { state };
    let kinds = [
        (weights, "weights"),
        (state - sums, "the optimizer's state"),
        (gradients + sums, "gradients"),
        (tightest.len.saturating_sub(gradients), "activations and workspace"),
        (
            memory.live.saturating_sub(weights + state),
            if sums > 0 { "the optimizer's state and other tensors" } else { "other tensors" },
        ),
    ];
    let kinds =
        kinds.iter().filter(|own| own.0 > 0).map(|(len, kind)| format!("{} of {kind}", readable(*len)));
    let (needed, stranded) = (memory.live + tightest.len + spare, device.stranded_memory()?);
    Ok(error!(
        OutOfMemory,
        "{device} is out of memory: with all recomputed that can be, the step needs {} and has {}: {}. It would fit in a \
         memory limit of {}{}",
        readable(needed),
        readable(memory.live + device.memory_room()?),
        Vec::from_iter(kinds).join(", "),
        readable_limit(needed + memory.allowance + stranded),
        if memory.limit.is_some_and(|limit| needed + stranded > limit) {
            ""
        } else {
            " on a device with that much free"
        }
    ))
}
