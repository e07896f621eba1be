//! Common subexpression elimination (CSE): the readers of an operation take an earlier equal one's results.

use std::hash::BuildHasher;

use hotloop_hl::Result;
use rustc_hash::{FxBuildHasher, FxHashMap};
use smallvec::SmallVec;

use crate::step::list::{List, Node, ValueId};
use crate::step::rewrite::rewrite;

/// How many of the latest operations on the same operands are compared with a new one.
const REACH: usize = 64;

pub(super) fn run(list: List) -> Result<List> {
    // Sharing what is changed in place, returned or assigned would only cost a copy.
    let mut is_taken = vec![false; list.values.len()];
    let changed = list.nodes.iter().flat_map(|node| &node.inputs[node.call.first_updated()..]);
    changed.copied().chain(list.roots()).for_each(|value| is_taken[value] = true);

    // The first result of each operation so far, by a hash of its operands.
    let mut known: FxHashMap<u64, SmallVec<[ValueId; 2]>> = FxHashMap::default();
    rewrite(list, |graph, node| {
        // Constants are cheaper to make again than to keep.
        let is_shared =
            node.is_pure() && !node.inputs.is_empty() && !node.results.iter().any(|&value| is_taken[value]);
        let Some(&first) = node.results.first().filter(|_| is_shared) else { return graph.keep(node) };
        // A result that two checkpoints shared would be kept, not computed again.
        let (checkpoint, views) = (node.region.checkpoint, node.call.inputs());
        let alike = known.entry(FxBuildHasher.hash_one((&node.inputs, views, checkpoint))).or_default();
        let mut earlier = alike.iter().rev().take(REACH).filter_map(|&value| graph.writer(value));
        let is_equal = |own: &&Node| {
            own.inputs == node.inputs && own.region.checkpoint == checkpoint && own.call == node.call
        };
        match earlier.find(is_equal).map(|equal| equal.results.clone()) {
            Some(results) => {
                node.results.iter().zip(results).for_each(|(&own, equal)| graph.replace(own, equal))
            }
            None => alike.push(first),
        }
        graph.keep(node)
    })
}
