//! Adds an embedding's gradient onto the other gradient of its table, as a tied LM head gives one. Only the rows that were
//! looked up are then touched, and the head's matmul can store the f32 matrix that they are added to.

use hotloop_hl::Result;
use hotloop_kernels::DType;
use hotloop_kernels::ops::elementwise::Elementwise;
use hotloop_kernels::ops::gather::ScatterAddRows;
use hotloop_kernels::ops::matmul::Matmul;

use super::matmul_sums::is_addition;
use crate::step::list::{List, Node, Operand};
use crate::step::regroup::{Regrouping, regroup};

pub(super) fn run(list: List) -> Result<List> {
    let is_sparse = |node: &Node| {
        node.call
            .op_as::<ScatterAddRows>()
            .is_some_and(|op| op.rows[0] >= 2 * node.call.inputs()[0].shape()[0])
    };
    regroup(list, is_sparse, |graph, scatter| {
        let Some([matmul, addition]) = find(graph, scatter) else { return Ok(()) };
        let ([first, second], sum) =
            ([matmul, scatter].map(|own| graph.node(own).clone()), graph.node(addition).results[0]);
        let (mut base, table) = (None, &second.call.outputs()[0]);
        graph.join(&[matmul], |to| {
            to.list.nodes.push(first.clone());
            let narrow = Operand { value: first.results[0], view: table.clone() };
            base = to
                .push(Elementwise::cast("cast", table.shape(), table.dtype(), DType::F32), vec![narrow])?
                .pop();
            Ok(())
        })?;
        let op = ScatterAddRows { rows: vec![table.shape()[0]], onto: true };
        graph.join(&[scatter, addition], |to| {
            to.push_into(op, second.operands().into_iter().chain(base).collect(), &[sum])
        })
    })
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
