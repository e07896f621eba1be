//! Fused cross-entropy: the gradient's kernel finds the losses again, so it can take the forward operation's place.
//!
//! That needs the losses' own gradient beforehand, which is possible unless it depends on them.

use std::collections::BTreeSet;

use hotloop_hl::Result;
use hotloop_kernels::ops::cross_entropy::CrossEntropy;

use crate::step::list::{List, Node};
use crate::step::rewrite::rewrite;

fn is_gradient_of(backward: &Node, forward: &Node) -> bool {
    let ops = forward.call.op_as::<CrossEntropy>().zip(backward.call.op_as::<CrossEntropy>());
    ops.is_some_and(|(first, second)| *second == CrossEntropy { gradient: true, ..*first })
        && backward.inputs[..2] == forward.inputs[..]
        && backward.call.inputs()[..2] == *forward.call.inputs()
}

pub(super) fn run(list: List) -> Result<List> {
    let is_forward = |node: &Node| node.call.op_as::<CrossEntropy>().is_some_and(|op| !op.gradient);
    // For each value, the last loss or impure node that it depends on, counted from 1. It cannot be computed before that.
    let mut barrier = vec![0u32; list.values.len()];
    for (node, index) in list.nodes.iter().zip(1..) {
        let own = (is_forward(node) || !node.is_pure()).then_some(index);
        let last = own.or_else(|| node.inputs.iter().map(|&value| barrier[value]).max()).unwrap_or(0);
        node.results.iter().for_each(|&value| barrier[value] = last);
    }
    rewrite(list, |graph, forward| {
        // Inside a checkpoint, the gradient would be kept from the forward pass on, which that is there to avoid.
        if !is_forward(&forward) || forward.region.checkpoint.is_some() {
            return graph.keep(forward);
        }
        let fits = |(_, node): &(usize, &Node)| {
            is_gradient_of(node, &forward) && barrier[node.inputs[2]] < barrier[forward.results[0]]
        };
        let Some((last, backward)) = graph.pending_uses(forward.inputs[0]).find(fits) else {
            return graph.keep(forward);
        };
        let (mut early, mut wanted) = (BTreeSet::from([last]), vec![backward.inputs[2]]);
        while let Some(value) = wanted.pop() {
            let writer = graph.pending_writer(value).filter(|&writer| early.insert(writer));
            wanted.extend(
                writer.and_then(|writer| graph.pending(writer)).into_iter().flat_map(|node| &node.inputs),
            );
        }
        for index in early {
            let Some(mut node) = graph.take(index) else { continue };
            if index == last {
                (node.results[0], node.region, node.label) =
                    (forward.results[0], forward.region, forward.label.clone());
            }
            graph.keep(node)?;
        }
        Ok(())
    })
}
