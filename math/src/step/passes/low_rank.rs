//! Rewrites thin matmuls, such as LoRA's, whose time goes to moving their one large matrix.
//!
//! A factor on that matrix moves to a small one. Those that share it run as one matmul, on a copy of their small operands
//! side by side.

use hotloop_hl::Result;
use hotloop_kernels::ops::copy::Concat;
use hotloop_kernels::ops::elementwise::Elementwise;
use hotloop_kernels::ops::matmul::Matmul;
use hotloop_kernels::{DType, View};

use crate::step::list::{List, Node, Operand};
use crate::step::regroup::{Regrouping, regroup};

/// A thin matmul has a side of at most this, and its large matrix at least so many elements.
const THICKEST: usize = 64;
const FEWEST_ELEMENTS: usize = 1 << 20;
const MOST_MERGED: usize = 4;

/// Which matrix of a bare bf16 matmul is large, if just one is: an operand, or with 2 the result. f16 could overflow on
/// the way.
fn large_matrix(node: &Node) -> Option<usize> {
    let (views, op) = (node.call.inputs(), node.call.op_as::<Matmul>()?);
    let ([1, m, k], n) = (views[0].dims().ok()?, views[1].shape()[2]) else { return None };
    let is_thin = |&side: &usize| {
        let [short, a, b] = [[n, m, k], [m, k, n], [k, m, n]][side];
        short <= THICKEST && a.min(b) >= 8 * short && a * b >= FEWEST_ELEMENTS
    };
    let is_plain =
        op.is_bare() && [&views[0], &node.call.outputs()[0]].iter().all(|view| view.dtype() == DType::Bf16);
    (0..3).find(is_thin).filter(|_| is_plain)
}

pub(super) fn run(list: List) -> Result<List> {
    let is_thin = |node: &Node| large_matrix(node).is_some();
    regroup(regroup(list, is_thin, move_factor)?, is_thin, merge)
}

/// The operation, if `node` multiplies all of a bf16 value by a number, and keeps its layout.
fn scaling(node: &Node) -> Option<&Elementwise> {
    let op = node.call.op_as::<Elementwise>().filter(|op| op.is_scaling())?;
    let (input, output) = (&node.call.inputs()[0], &node.call.outputs()[0]);
    (input == output && input.dtype() == DType::Bf16 && input.is_dense()).then_some(op)
}

fn move_factor(graph: &mut Regrouping, index: usize) -> Result<()> {
    let (matmul, large) = (graph.node(index).clone(), large_matrix(graph.node(index)));
    let mut operands = matmul.operands();
    if let Some(side @ ..2) = large {
        let Some(writer) = graph.writer(matmul.inputs[side]).and_then(|writer| graph.free(writer)) else {
            return Ok(());
        };
        let Some(op) = scaling(writer).cloned() else { return Ok(()) };
        operands[side].value = writer.inputs[0];
        graph.join(&[index], |to| {
            let product = to.repeat(operands)?;
            to.push_into(op.over(product[0].view.shape()), product, &matmul.results)
        })
    } else {
        let &[reader] = graph.uses(matmul.results[0]) else { return Ok(()) };
        let is_whole = |node: &&Node| node.call.outputs()[0].len() == matmul.call.outputs()[0].len();
        let node = graph
            .free(reader)
            .filter(|node| graph.may_join(reader, index) && scaling(node).is_some())
            .filter(is_whole);
        let Some((Some(op), results)) = node.map(|node| (scaling(node).cloned(), node.results.clone()))
        else {
            return Ok(());
        };
        graph.join(&[index, reader], |to| {
            let op = op.over(operands[0].view.shape()).in_order(operands[0].view.order());
            operands[0] = to.push(op, vec![operands[0].clone()])?.remove(0);
            to.push_into(Matmul::adding(DType::Bf16, 0, false), operands, &results)
        })
    }
}

fn merge(graph: &mut Regrouping, index: usize) -> Result<()> {
    let Some(side @ ..2) = large_matrix(graph.node(index)) else { return Ok(()) };
    let (shared, mut members) = (graph.node(index).operands().remove(side), vec![index]);
    // The short side, in the small operand and in the result. Whole multiples of 8 keep the matmul aligned.
    let axis = 2 - side;
    let is_aligned = |node: &Node| node.call.outputs()[0].shape()[axis].is_multiple_of(8);
    for other in graph.uses_after(shared.value, index) {
        let node = graph.node(other);
        let is_alike = large_matrix(node) == Some(side)
            && (node.inputs[side], &node.call.inputs()[side]) == (shared.value, &shared.view);
        let all = [&members[..], &[other]].concat();
        if is_alike
            && is_aligned(node)
            && all.len() <= MOST_MERGED
            && graph.are_apart(&members, &[other])
            && graph.can_join(&all)
        {
            members = all;
        }
    }
    if members.len() == 1 || !is_aligned(graph.node(index)) {
        return Ok(());
    }
    let nodes = Vec::from_iter(members.iter().map(|&index| graph.node(index).clone()));
    graph.join(&members, |to| {
        let small = nodes.iter().map(|node| node.operands().remove(1 - side)).collect();
        let mut operands = to.push(Concat { axis }, small)?;
        operands.insert(side, shared);
        let (all, mut start) = (to.repeat(operands)?.remove(0), 0);
        nodes.iter().try_for_each(|node| {
            let shape = node.call.outputs()[0].shape();
            let own: Operand = all.seen(|view: &View| view.slice(axis, start, shape[axis], 1))?;
            start += shape[axis];
            to.push_into(Elementwise::cast("copy", shape, DType::Bf16, DType::Bf16), vec![own], &node.results)
        })
    })
}
