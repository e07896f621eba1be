//! Writes a cross-entropy's gradient over its logits, where nothing else reads them.

use hotloop_hl::Result;
use hotloop_kernels::ops::cross_entropy::{CrossEntropy, InPlace};

use crate::step::list::{List, Node};
use crate::step::rewrite::rewrite;

/// A gradient that waits for more nodes than this stays a plain result, which `fit` can drop and compute again.
const LONGEST_WAIT: usize = 8;

fn with_gradient(node: &Node) -> Option<CrossEntropy> {
    node.call.op_as::<CrossEntropy>().copied().filter(|op| op.gradient)
}

pub(super) fn run(list: List) -> Result<List> {
    if list.nodes.iter().find_map(with_gradient).is_none() {
        return Ok(list);
    }
    rewrite(list, |graph, node| {
        let Some(op) = with_gradient(&node) else { return graph.keep(node) };
        let (logits, view) = (node.inputs[0], &node.call.inputs()[0]);
        let is_whole = view.offset() == 0 && graph.list().values[logits].len == view.byte_end();
        let uses = (graph.uses(logits), graph.uses(node.results[1]));
        let is_soon = matches!(uses, ([own], [next, ..]) if next - own <= LONGEST_WAIT);
        if !is_whole || !is_soon || graph.writer(logits).is_none() {
            return graph.keep(node);
        }
        let mut operands = node.operands();
        operands.rotate_left(1);
        graph.emit(&node).push_into(InPlace(op), operands, &[node.results[1], node.results[0]])
    })
}
