//! Adds each gradient to its bf16 sum as soon as it exists, so that a step holds few gradients at a time. The optimizer's
//! work that leads to it comes along.

use hotloop_kernels::ops::update::Accumulate;

use super::overlap::move_up;
use crate::region::Phase;
use crate::step::list::{List, Node};

pub(super) fn run(list: List) -> List {
    let mut moves = Vec::from_iter(list.nodes.iter().map(|node| node.call.op_as::<Accumulate>().is_some()));
    if !moves.contains(&true) {
        return list;
    }
    let (writers, mut is_awaited) = (list.uses().writers, false);
    for (index, node) in list.nodes.iter().enumerate().rev() {
        // A part is admitted only after all checks for bad data, so those of the backward pass go as early as they can.
        let is_check = node.call.op().can_fault() && !node.call.op().has_effects();
        moves[index] |= is_check && is_awaited && node.region.phase == Phase::Backward;
        let is_moved = moves[index];
        is_awaited |= is_moved && is_check;
        for writer in node.inputs.iter().filter_map(|&value| writers.of(value)).filter(|_| is_moved) {
            let Node { call, region, inputs, .. } = &list.nodes[writer];
            // So does what prepares their indices, which follow from no gradient.
            let is_index = is_check && inputs.iter().all(|&value| writers.of(value).is_none());
            moves[writer] |= (region.phase == Phase::Optimizer || is_index) && !call.op().has_effects();
        }
    }
    move_up(list, &moves, |node| node.call.op().has_effects() || node.call.op().can_fault())
}
