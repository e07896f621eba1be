//! Moves an addition or an activation into the matrix product whose only reader it is.

use std::sync::Arc;

use hotloop_hl::Result;
use hotloop_kernels::elementwise::{Builder, Elementwise, Term};
use hotloop_kernels::matmul::{Activation, Matmul};
use hotloop_kernels::{Call, Views};

use crate::step::list::{List, Node};

pub(super) fn run(mut list: List) -> Result<List> {
    let (readers, writers) = (list.readers(), list.writers());
    for index in 0..list.nodes.len() {
        for position in 0..list.nodes[index].inputs.len() {
            let value = list.nodes[index].inputs[position];
            let Some(writer) = writers[value].filter(|_| readers[value] == [index]) else { continue };
            // The product takes its reader's place, where all operands exist. The old one is left dead.
            if let Some(joined) = join(&list.nodes[writer], &list.nodes[index], position)? {
                list.nodes[index] = joined;
                break;
            }
        }
    }
    Ok(list)
}

/// Whether `node` computes `expression` of its `N` inputs, all of one type, with no broadcasting.
fn computes<const N: usize>(node: &Node, expression: impl for<'a> FnOnce([Term<'a>; N]) -> Term<'a>) -> bool {
    let (Some(op), [output]) = (node.call.op_as::<Elementwise>(), node.call.outputs()) else { return false };
    let builder = Builder::new();
    let result = expression(std::array::from_fn(|position| builder.input(position, output.dtype())));
    node.inputs.len() == N
        && node.call.inputs().iter().all(Matmul::accepts_extra)
        && op.computes_as(&Elementwise::new("", output.shape(), &builder, &[(result, output.dtype())]))
}

/// The product that does what `reader` does with its input at `position`.
fn join(product: &Node, reader: &Node, position: usize) -> Result<Option<Node>> {
    let Some(mut op) = product.call.op_as::<Matmul>().copied().filter(|op| op.activation.is_none()) else {
        return Ok(None);
    };
    let (output, read) = (&product.call.outputs()[0], &reader.call.inputs()[position]);
    if read.len() != output.len() || read.offset() != 0 {
        return Ok(None);
    }
    let (mut views, mut inputs) = (Views::from(product.call.inputs()), product.inputs.clone());
    op.activation =
        [Activation::Relu, Activation::GeluTanh].into_iter().find(|own| computes(reader, |[x]| own.of(x)));
    if op.activation.is_none() {
        if op.addend || !computes(reader, |[a, b]| a + b) || reader.inputs[0] == reader.inputs[1] {
            return Ok(None);
        }
        op.addend = true;
        views.extend(reader.call.inputs()[1 - position].reshape(output.shape())?);
        inputs.push(reader.inputs[1 - position]);
    }
    let call = Call::new(Arc::new(op), views, product.call.caller())?;
    Ok(Some(Node { call, inputs, results: reader.results.clone(), site: product.site.clone() }))
}
