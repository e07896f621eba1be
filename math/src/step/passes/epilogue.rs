//! Epilogue fusion: an expression moves into the matmul whose only reader it is, if a GPU can run the two as one
//! launch. A GELU moves in even if its gradient reads the pre-activation too, which the matmul then also stores.

use std::sync::Arc;

use hotloop_hl::Result;
use hotloop_kernels::ops::elementwise::{Activation, Elementwise};
use hotloop_kernels::ops::matmul::{Fp8Matmul, Matmul};
use hotloop_kernels::{Call, Op, Views};

use super::matmul_sums::is_addition;
use crate::step::list::{List, Node};
use crate::step::rewrite::{Rewriter, rewrite};

pub(super) fn run(list: List) -> Result<List> {
    let list = rewrite(list, |graph, node| {
        for (position, &value) in node.inputs.iter().enumerate() {
            let Some(matmul) = graph.writer(value).filter(|_| graph.uses(value).len() == 1) else { continue };
            // The matmul takes its reader's place, where all operands exist. The old one is left dead.
            if let Some(fused) = fuse(matmul, &node, position, false)? {
                return graph.keep(fused);
            }
        }
        graph.keep(node)
    })?;
    rewrite(list, |graph, node| {
        let Some((reader, fused)) = with_stored_gelu(graph, &node)? else { return graph.keep(node) };
        graph.take(reader);
        graph.keep(fused)
    })
}

/// A reader that is a GELU of `matmul` and is stored anyway, for another matmul; and one node that gives both.
fn with_stored_gelu(graph: &Rewriter, matmul: &Node) -> Result<Option<(usize, Node)>> {
    let is_matmul = |node: &Node| node.call.op_as::<Matmul>().is_some();
    if !is_matmul(matmul) || graph.uses(matmul.results[0]).len() < 2 {
        return Ok(None);
    }
    for (index, reader) in graph.pending_uses(matmul.results[0]) {
        let is_worth_it = reader.call.op_as().is_some_and(|op| Activation::GeluTanh.is(op))
            && reader.region.checkpoint == matmul.region.checkpoint
            && graph.pending_uses(reader.results[0]).any(|(_, node)| is_matmul(node));
        if let Some(fused) = is_worth_it.then(|| fuse(matmul, reader, 0, true)).transpose()?.flatten() {
            return Ok(Some((index, fused)));
        }
    }
    Ok(None)
}

/// The matmul that goes on to do what `reader` does with its input at `position`. With `both`, it also gives its
/// old result.
fn fuse(matmul: &Node, reader: &Node, position: usize, both: bool) -> Result<Option<Node>> {
    let (op, fp8) = (matmul.call.op_as::<Matmul>(), matmul.call.op_as::<Fp8Matmul>());
    // An fp8 matmul takes one addend, and nothing else.
    let takes_it = op.is_some()
        || fp8.is_some() && matmul.call.inputs().iter().all(|view| view.rank() < 3) && is_addition(reader);
    let Some(next) = reader.call.op_as::<Elementwise>().filter(|_| takes_it) else { return Ok(None) };
    let ([output], [result]) = (matmul.call.outputs(), reader.call.outputs()) else { return Ok(None) };
    // Each operand then has the matmul's elements in the matmul's order.
    let is_alike =
        |view| Matmul::accepts_extra(view) && view.len() == output.len() && view.dtype() == output.dtype();
    let readings = reader.inputs.iter().filter(|&&value| value == matmul.results[0]).count();
    if readings > 1
        || next.reduces()
        || !next.ramps().is_empty()
        || !reader.call.inputs().iter().chain([result]).all(is_alike)
    {
        return Ok(None);
    }
    let (mut views, mut inputs) = (Views::from(matmul.call.inputs()), matmul.inputs.clone());
    for (_, extra) in reader.operands().into_iter().enumerate().filter(|(index, _)| *index != position) {
        views.extend(extra.view.reshape(output.shape())?);
        inputs.push(extra.value);
    }
    let op: Arc<dyn Op> = match op {
        Some(op) => Arc::new(op.then(&matmul.call, (next, reader.call.inputs()), position, both)),
        None => Arc::new(*fp8.expect("it is one of the two")),
    };
    let call = Call::new(op, views, matmul.call.caller())?;
    let results = reader.results.iter().chain(matmul.results.iter().filter(|_| both)).copied().collect();
    Ok((fp8.is_some() || Matmul::is_one_launch(&call)).then(|| Node {
        call,
        inputs,
        results,
        ..matmul.clone()
    }))
}
