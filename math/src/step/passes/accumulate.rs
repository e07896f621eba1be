//! Adds each gradient to its bf16 sum as soon as it exists, so that a step holds few gradients at a time. The optimizer's
//! work that leads to it comes along. So does that which leads to a reduce-scatter, which `overlap` then moves.

use hotloop_kernels::ops::collective::Payload;
use hotloop_kernels::ops::update::Accumulate;

use super::overlap::move_up;
use crate::region::Phase;
use crate::step::list::{List, Node};

pub(super) fn run(list: List) -> List {
    let is_add = |node: &Node| node.call.op_as::<Accumulate>().is_some();
    let is_scatter = |node: &Node| matches!(node.payload(), Some(Payload::ShardedGradients(_)));
    // Whether each node takes a gradient away, or leads to one that does.
    let mut leads = Vec::from_iter(list.nodes.iter().map(|node| is_add(node) || is_scatter(node)));
    if !leads.contains(&true) {
        return list;
    }
    let (writers, mut is_awaited) = (list.uses().writers, false);
    for (index, node) in list.nodes.iter().enumerate().rev() {
        // A part is admitted only after all checks for bad data, so those of the backward pass go as early as they can.
        let is_check = node.call.op().can_fault() && !node.call.op().has_effects();
        leads[index] |= node.payload() == Some(&Payload::Factors);
        leads[index] |= is_check && is_awaited && node.region.phase == Phase::Backward;
        let is_leading = leads[index];
        is_awaited |= is_leading && is_check;
        for writer in node.inputs.iter().filter_map(|&value| writers.of(value)).filter(|_| is_leading) {
            let Node { region, inputs, .. } = &list.nodes[writer];
            // So does what prepares their indices, which follow from no gradient.
            let is_index = is_check && inputs.iter().all(|&value| writers.of(value).is_none());
            leads[writer] |= matches!(region.phase, Phase::Optimizer | Phase::Collective) || is_index;
        }
    }
    let stays = |node: &Node| node.region.phase == Phase::Collective || node.call.op().has_effects();
    let moves = Vec::from_iter(list.nodes.iter().zip(leads).map(|(node, leads)| leads && !stays(node)));
    move_up(list, &moves, |node| node.call.op().has_effects() || node.call.op().can_fault())
}
