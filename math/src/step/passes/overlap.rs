//! Moves each bucket's collective up to the last gradient that it needs, so that it runs beside the rest of the
//! backward pass. The optimizer's work that leads to it comes along, and calls with effects keep their order. Gathers of
//! sharded weights go where [`prefetch`] wants them.

use super::prefetch;
use crate::region::Phase;
use crate::step::list::{List, Node, reorder};

pub(in crate::step) fn run(mut list: List) -> List {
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
    let keep_order = |node: &Node| node.call.op().has_effects() || node.region.phase == Phase::Collective;
    let floors = prefetch::plan(&mut list, &moves, keep_order);
    move_to(list, &moves, &floors, keep_order)
}

/// Puts each node that `moves` right after the last of its operands' writers. Those that `keep_order` do so among
/// themselves.
pub(super) fn move_up(list: List, moves: &[bool], keep_order: impl Fn(&Node) -> bool) -> List {
    move_to(list, moves, &vec![0; moves.len()], keep_order)
}

fn move_to(mut list: List, moves: &[bool], floors: &[usize], keep_order: impl Fn(&Node) -> bool) -> List {
    let places = Vec::from_iter(anchors(&list, moves, floors, keep_order).into_iter().zip(moves));
    reorder(&mut list.nodes, &places);
    list
}

/// For each node that `moves`, how many of the list's nodes it must at least follow, and no fewer than its floor. For
/// each other, its own number, counted from 1.
pub(super) fn anchors(
    list: &List,
    moves: &[bool],
    floors: &[usize],
    keep_order: impl Fn(&Node) -> bool,
) -> Vec<usize> {
    let (writers, mut anchors, mut last_effect) = (list.uses().writers, Vec::new(), 0);
    for (index, node) in list.nodes.iter().enumerate() {
        let keeps_order = keep_order(node);
        let operands =
            node.inputs.iter().filter_map(|&value| writers.of(value)).map(|writer| anchors[writer]);
        let earlier = operands.chain(keeps_order.then_some(last_effect));
        let anchor = if moves[index] { earlier.fold(floors[index], usize::max) } else { index + 1 };
        anchors.push(anchor);
        if keeps_order {
            last_effect = anchor;
        }
    }
    anchors
}
