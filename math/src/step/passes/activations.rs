//! Gives the backward pass its own copy of an activation whose input it reads anyway, such as SwiGLU's gate. Both copies
//! then fuse into their readers, and neither is stored.

use hotloop_hl::Result;
use hotloop_kernels::ops::elementwise::Elementwise;
use rustc_hash::FxHashMap;

use super::gemm::is_matmul;
use crate::region::Phase;
use crate::step::list::{List, Node, ValueId};
use crate::step::rewrite::rewrite;

fn is_map(node: &Node) -> bool {
    node.call.op_as::<Elementwise>().is_some_and(|op| !op.reduces())
}

pub(super) fn run(list: List) -> Result<List> {
    let mut activations = FxHashMap::<ValueId, Node>::default();
    rewrite(list, |graph, mut node| {
        if node.region.phase == Phase::Backward {
            for input in &mut node.inputs {
                let Some(own) = activations.remove(input) else { continue };
                let operands = own.operands();
                let again = graph.emit(&Node { region: node.region, ..own }).repeat(operands)?[0].value;
                graph.replace(std::mem::replace(input, again), again);
            }
        } else if let (&[input], &[result], true) = (&node.inputs[..], &node.results[..], is_map(&node))
            && graph.writer(input).is_some_and(is_matmul)
            && graph.pending_uses(input).any(|(_, own)| own.region.phase == Phase::Backward)
            // One reader each way, so that it is computed twice and no more.
            && let [first, second] = *graph.uses(result)
            && [first, second].into_iter().all(|reader| graph.pending(reader).is_some_and(is_map))
            && graph.pending(first).is_some_and(|own| own.region.phase == Phase::Forward)
        {
            activations.insert(result, node.clone());
        }
        graph.keep(node)
    })
}
