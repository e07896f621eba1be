//! Finishes many column sums of the backward pass in one launch. By itself, each is too small to fill a GPU.

use hotloop_hl::Result;
use hotloop_kernels::ops::elementwise::fused::SumParts;
use rustc_hash::FxHashSet;

use crate::region::Phase;
use crate::step::list::{Emitter, List, Node};

/// Parts are not held back beyond so many bytes.
const MOST_BYTES: usize = 64 << 20;

pub(super) fn run(mut list: List) -> Result<List> {
    let waits = |node: &Node| node.region.phase == Phase::Backward && node.call.op_as::<SumParts>().is_some();
    // A collective can start only once all its gradients exist. A short list keeps a side stream free for each sum.
    let has_collectives =
        list.nodes.iter().any(|node| node.region.phase == Phase::Collective && !node.gathers_weights());
    if has_collectives || list.nodes.iter().filter(|node| waits(node)).count() < 8 {
        return Ok(list);
    }
    let (mut batch, mut results, mut bytes) = (Vec::new(), FxHashSet::default(), 0);
    for node in std::mem::take(&mut list.nodes) {
        let is_full =
            waits(&node) && (results.len() + node.results.len() > SumParts::MOST_SUMS || bytes > MOST_BYTES);
        if is_full
            || node.region.phase != Phase::Backward
            || node.inputs.iter().any(|value| results.contains(value))
        {
            finish(&mut list, &mut batch)?;
            results.clear();
            bytes = 0;
        }
        if waits(&node) {
            results.extend(node.results.iter().copied());
            bytes += node.call.inputs()[0].byte_end();
            batch.push(node);
        } else {
            list.nodes.push(node);
        }
    }
    finish(&mut list, &mut batch)?;
    Ok(list)
}

fn finish(list: &mut List, batch: &mut Vec<Node>) -> Result<()> {
    let nodes = std::mem::take(batch);
    let Some(like) = nodes.last() else { return Ok(()) };
    let op = SumParts::joined(nodes.iter().filter_map(|node| node.call.op_as()));
    let results = Vec::from_iter(nodes.iter().flat_map(|node| node.results.iter().copied()));
    Emitter { list, like }.push_into(op, nodes.iter().flat_map(Node::operands).collect(), &results)
}
