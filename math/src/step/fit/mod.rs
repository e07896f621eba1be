//! Fits a step into the memory that there is, by recomputing activations.
//!
//! It runs after every pass that changes a rounding, and only repeats operations on the same operands. So how much is
//! free changes no bit.

mod eviction;
mod report;

use eviction::{Plan, Planner};
use hotloop_hl::{Device, Result};
use hotloop_kernels::ops::collective::Communicate;
use hotloop_kernels::{Call, View};
pub use report::StepMemory;
use rustc_hash::FxHashMap;

use super::list::{List, Node, Origin};
use super::passes::{dead, overlap};
use super::placement::{Placement, Placer};
use super::verify::{effects, verify};

/// How many budgets are laid out before the tightest plan serves.
const TRIES: usize = 8;
/// The tightest budget is found to within this part of it.
const RESOLUTION: usize = 64;
/// The bytes kept for what a training loop makes between runs, such as a sum of losses.
const SMALL_TENSORS: usize = 16 << 10;

/// Whether an arena of `len` bytes leaves enough of `room` beside it.
pub(super) fn fits(list: &List, len: usize, room: usize) -> bool {
    len.saturating_add(spare(list, len)) <= room
}

/// What stays free beside an arena of `len` bytes: for the results of two runs, the caller's batches, collectives and small
/// tensors.
fn spare(list: &List, len: usize) -> usize {
    2 * moved(list) + exchanged(list) + len / 128 + SMALL_TENSORS
}

/// The most bytes that the list's collectives take outside the arena.
fn exchanged(list: &List) -> usize {
    let taken =
        |node: &Node| Some(node.call.op_as::<Communicate>()?.ranks.scratch(node.call.inputs()[0].byte_end()));
    list.nodes.iter().filter_map(taken).max().unwrap_or(0)
}

/// The bytes of one run's inputs and results.
fn moved(list: &List) -> usize {
    let inputs = list.values.iter().filter(|own| matches!(own.origin, Origin::Input(_)));
    inputs.map(|own| own.len).chain(list.outputs.iter().map(|own| own.1.byte_end())).sum()
}

/// The list within the room that `device` has, where its placement as it is, `whole`, is too large.
pub(super) fn fit(
    list: &List,
    whole: Placement,
    placer: Placer,
    device: Device,
) -> Result<(Placement, StepMemory)> {
    fn kind(call: &Call) -> (&str, &[View]) {
        (call.op().name(), call.inputs())
    }
    let workspaces =
        FxHashMap::from_iter(whole.prepared.iter().map(|own| (kind(own.call()), own.workspace())));
    let planner = Planner::new(list, |node| workspaces.get(&kind(&node.call)).copied().unwrap_or(0));
    let place = |plan: Plan, placer: Placer| -> Result<_> {
        let mut fitted = dead::run(plan.list);
        if fitted.nodes.iter().any(Node::gathers_weights) {
            fitted = overlap::run(fitted);
        }
        if cfg!(debug_assertions) {
            verify(&fitted, &effects(list)).map_err(|error| error.during("the pass fit is wrong"))?;
        }
        let placement = placer.place(fitted)?;
        let memory = StepMemory::new(list, &plan.repeated, placement.len, whole.len);
        Ok((placement, memory))
    };
    let (room, one_stream) = (device.memory_room()?, Placer { side_streams: 0, ..placer });
    let target = room.saturating_sub(spare(list, room));

    // Gaps take more than a plan counts, so the budget goes down by as much as that was.
    let mut budget = target;
    for attempt in 0..TRIES {
        let Some(plan) = planner.plan(budget) else { break };
        let (peak, mut found) = (plan.peak, place(plan.clone(), placer)?);
        // Side streams gain less than the memory that they hold would cost.
        if found.0.len > target && placer.side_streams > 0 {
            found = place(plan, one_stream)?;
        }
        log::debug!("a budget of {budget} bytes gives an arena of {}", found.0.len);
        if found.0.len <= target {
            return Ok(found);
        }
        budget = peak.saturating_sub(((found.0.len - target) / 2).max((peak / 256) << (attempt / 2)).max(1));
    }

    // Nothing here depends on the room, so the limit that the error names does fit.
    let (mut low, mut high, mut best) = (0, whole.len, None);
    while high - low > 1 + high / RESOLUTION {
        match planner.plan(low.midpoint(high)) {
            Some(plan) => (high, best) = (low.midpoint(high), Some(plan)),
            None => low = low.midpoint(high),
        }
    }
    let best = best.unwrap_or_else(|| Plan { list: list.clone(), repeated: Vec::new(), peak: whole.len });
    let found = place(best, one_stream)?;
    let unchanged = StepMemory::unfitted(whole.len);
    let (tightest, memory) = if found.0.len < whole.len { found } else { (whole, unchanged) };
    // With less than one run's results and the next batch beside it, the error would come in the middle of training.
    let beside = moved(list) + exchanged(list) + SMALL_TENSORS + device.stranded_memory()?;
    if device.can_allocate(tightest.len + beside)? {
        return Ok((tightest, memory));
    }
    Err(report::too_large(&tightest, spare(list, tightest.len), device)?)
}
