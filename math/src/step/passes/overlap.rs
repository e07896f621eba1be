//! Moves each bucket's collective up to the last gradient that it needs, so that it runs beside the rest of the
//! backward pass. The optimizer's work that leads to it comes along, and calls with effects keep their order.

use crate::region::Phase;
use crate::step::list::{List, Node, reorder};

pub(super) fn run(list: List) -> List {
    let writers = list.uses().writers;
    let mut moves = Vec::from_iter(list.nodes.iter().map(|node| node.region.phase == Phase::Collective));
    for (index, node) in list.nodes.iter().enumerate().rev() {
        let is_moved = moves[index];
        for writer in node.inputs.iter().filter_map(|&value| writers.of(value)).filter(|_| is_moved) {
            moves[writer] |=
                list.nodes[writer].region.phase == Phase::Optimizer && list.nodes[writer].is_pure();
        }
    }
    // Packing waits for the collective before it, as its stream would make it.
    move_up(list, &moves, |node| node.call.op().has_effects() || node.region.phase == Phase::Collective)
}

/// Puts each node that `moves` right after the last of its operands' writers. Those that `keep_order` do so among
/// themselves.
pub(super) fn move_up(mut list: List, moves: &[bool], keep_order: impl Fn(&Node) -> bool) -> List {
    let writers = list.uses().writers;
    // For each node, the one that stays in place before it, or itself, counted from 1.
    let (mut anchors, mut last_effect) = (Vec::new(), 0);
    for (index, node) in list.nodes.iter().enumerate() {
        let keeps_order = keep_order(node);
        let operands =
            node.inputs.iter().filter_map(|&value| writers.of(value)).map(|writer| anchors[writer]);
        let earliest = operands.chain(keeps_order.then_some(last_effect)).max().unwrap_or(0);
        anchors.push(if moves[index] { earliest } else { index + 1 });
        if keeps_order {
            last_effect = anchors[index];
        }
    }
    reorder(&mut list.nodes, &anchors);
    list
}
