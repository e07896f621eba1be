//! Copy propagation: the readers of a copy that changes neither type nor layout take its source.
//!
//! Fusion turns a cast there and back into such a copy.

use hotloop_hl::Result;
use hotloop_kernels::ops::elementwise::Elementwise;

use crate::step::list::List;
use crate::step::rewrite::rewrite;

pub(super) fn run(list: List) -> Result<List> {
    rewrite(list, |graph, node| {
        if node.call.op_as::<Elementwise>().is_some_and(Elementwise::is_copy) {
            let (from, to) = (&node.call.inputs()[0], &node.call.outputs()[0]);
            if from.offset() == 0
                && from.has_layout_of(to)
                && graph.list().values[node.inputs[0]].len == to.byte_end()
            {
                graph.replace(node.results[0], node.inputs[0]);
            }
        }
        graph.keep(node)
    })
}
