//! Adds an embedding's gradient onto the other gradient of its table, as a tied LM head gives one. Only the rows that were
//! looked up are then touched. The sum is rounded to the two gradients' type, as any other weight's gradient is.

use hotloop_hl::Result;
use hotloop_kernels::DType;
use hotloop_kernels::ops::collective::Pack;
use hotloop_kernels::ops::elementwise::Elementwise;
use hotloop_kernels::ops::gather::ScatterAddRows;
use hotloop_kernels::ops::matmul::Matmul;
use hotloop_kernels::ops::update::{Accumulate, CheckUpdate, Clip, Update};
use rustc_hash::FxHashMap;

use super::matmul_sums::is_addition;
use crate::step::list::{List, Node, Operand};
use crate::step::regroup::{Regrouping, regroup};
use crate::step::rewrite::rewrite;

pub(super) fn run(list: List) -> Result<List> {
    let is_sparse = |node: &Node| {
        node.call
            .op_as::<ScatterAddRows>()
            .is_some_and(|op| op.rows[0] >= 2 * node.call.inputs()[0].shape()[0])
    };
    // For each f32 sum, the value that it widens.
    let mut narrow = FxHashMap::default();
    let list = regroup(list, is_sparse, |graph, scatter| {
        let Some([matmul, addition]) = find(graph, scatter) else { return Ok(()) };
        let (node, sum) = (graph.node(scatter).clone(), graph.node(addition).results[0]);
        let base = Operand { value: graph.node(matmul).results[0], view: node.call.outputs()[0].clone() };
        graph.join(&[scatter, addition], |to| {
            let (op, own) =
                (ScatterAddRows { rows: vec![base.view.shape()[0]], onto: true }, to.fresh(&base.view));
            to.push_into(op, node.operands().into_iter().chain([base]).collect(), &[own.value])?;
            narrow.insert(sum, (own.value, own.view.dtype()));
            let widen = Elementwise::cast("cast", own.view.shape(), own.view.dtype(), DType::F32);
            to.push_into(widen, vec![own], &[sum])
        })
    })?;
    if narrow.is_empty() {
        return Ok(list);
    }
    rewrite(list, |graph, node| {
        if !reads_gradients(&node) || !node.inputs.iter().any(|value| narrow.contains_key(value)) {
            return graph.keep(node);
        }
        let narrowed = |Operand { value, view }| {
            let Some(&(value, dtype)) = narrow.get(&value) else { return Ok(Operand { value, view }) };
            Ok(Operand { value, view: view.with_dtype(dtype)? })
        };
        let operands = node.operands().into_iter().map(narrowed).collect::<Result<_>>()?;
        graph.emit(&node).repeat_into(operands, &node.results)
    })
}

/// Whether it is one of the optimizer's operations, which take gradients of any float type.
fn reads_gradients(Node { call, .. }: &Node) -> bool {
    call.op_as::<Clip>().is_some()
        || call.op_as::<CheckUpdate>().is_some()
        || call.op_as::<Update>().is_some()
        || call.op_as::<Accumulate>().is_some()
        || call.op_as::<Pack>().is_some()
}

/// The matmul whose result is added to the scatter's in f32, and that addition, if nothing else reads the two.
fn find(graph: &Regrouping, scatter: usize) -> Option<[usize; 2]> {
    let (rows, table) = (graph.node(scatter).results[0], &graph.node(scatter).call.outputs()[0]);
    let &[addition] = graph.uses(rows) else { return None };
    let node = graph.free(addition).filter(|node| graph.may_join(addition, scatter) && is_addition(node))?;
    let other = node.inputs[usize::from(node.inputs[0] == rows)];
    let matmul = graph
        .writer(other)
        .filter(|&writer| graph.free(writer).is_some_and(|own| own.call.op_as::<Matmul>().is_some()))?;
    let fits = node.call.inputs().iter().all(|view| view == table)
        && node.call.outputs()[0].dtype() == DType::F32
        && graph.uses(other).len() == 1
        && graph.node(matmul).results.len() == 1
        && matmul < scatter;
    fits.then_some([matmul, addition])
}
