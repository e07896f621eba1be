//! Joins elementwise operations: a reader computes its operand itself, so that it is never stored.
//!
//! The operand is still rounded to its type, and a reduction keeps the order that the stored operand gave it, so the
//! result is the same to the bit.

use std::sync::Arc;

use hotloop_hl::Result;
use hotloop_kernels::ops::elementwise::{Builder, Elementwise, Term, place};
use hotloop_kernels::ops::fp8::Quantize;
use hotloop_kernels::{Call, View, Views};

use crate::step::list::{List, Node, ValueId, ValueIds};
use crate::step::rewrite::{Rewriter, rewrite};

/// Limits that keep a kernel's registers and compile time small.
const MOST_INPUTS: usize = 16;
const HEAVIEST: usize = 256;
/// An expression this light is computed again, rather than stored: on a CPU, and on a GPU.
const LIGHT: [usize; 2] = [8, 16];
/// How many times the one reader of a value may compute each element, on a GPU, whose cache serves the repeats.
const MOST_REPEATS: usize = 4;

pub(super) fn run(list: List, on_gpu: bool) -> Result<List> {
    let keeps_order = |Node { call, .. }: &Node| {
        !on_gpu || call.op_as::<Elementwise>().is_some_and(|op| op.keeps_order_on_gpu(call))
    };
    rewrite(list, |graph, mut node| {
        if node.call.op_as::<Elementwise>().is_none()
            || is_widened_by_readers(graph, &node)
            || finds_maxima(graph, &node)
        {
            return graph.keep(node);
        }
        // Earlier nodes have taken in their own operands already, so only this one's are looked at.
        for value in node.inputs.clone() {
            let Some(writer) = graph.writer(value) else { continue };
            if !node.inputs.contains(&value) || !is_worth_it(writer, &node, graph.uses(value).len(), on_gpu) {
                continue;
            }
            let reader = pinned(&node)?;
            let fused = match join(writer, &reader)? {
                None => join(writer, &cut_like(&reader, writer)?)?,
                fused => fused,
            };
            node = fused.filter(keeps_order).unwrap_or(node);
            node.call = graph.list().intern(node.call);
        }
        graph.keep(node)
    })
}

/// Whether `node` is a cast to a wider type that several expressions read. Each takes it in, so the narrow value is the one stored.
fn is_widened_by_readers(graph: &Rewriter, node: &Node) -> bool {
    let ([from], [to]) = (node.call.inputs(), node.call.outputs()) else { return false };
    let is_expression =
        |&reader: &usize| graph.pending(reader).is_some_and(|own| own.call.op_as::<Elementwise>().is_some());
    let readers = graph.uses(node.results[0]);
    node.call.op_as::<Elementwise>().is_some_and(Elementwise::is_cast)
        && from.dtype().is_float()
        && from.dtype().size() < to.dtype().size()
        && readers.len() > 1
        && readers.iter().all(is_expression)
}

/// Whether `node` finds the maxima for a cast to fp8, which has the matrix stored anyway.
fn finds_maxima(graph: &Rewriter, node: &Node) -> bool {
    let is_cast = |cast: &Node| cast.call.op_as::<Quantize>().is_some() && cast.inputs[0] != node.results[0];
    graph.pending_uses(node.results[0]).any(|(_, reader)| is_cast(reader))
}

fn is_worth_it(writer: &Node, reader: &Node, readers: usize, on_gpu: bool) -> bool {
    let (Some(inner), Some(outer)) = (writer.call.op_as::<Elementwise>(), reader.call.op_as::<Elementwise>())
    else {
        return false;
    };
    let [output] = writer.call.outputs() else { return false };
    let readings = reader.inputs.iter().filter(|&&value| value == writer.results[0]).count();
    let fits = writer.inputs.len() + reader.inputs.len() <= MOST_INPUTS
        && readings * inner.weight() + outer.weight() <= HEAVIEST;
    let repeats = outer.positions().saturating_mul(readings).div_ceil(output.len().max(1));
    let once = readers == 1 && (repeats <= 1 || on_gpu && repeats <= MOST_REPEATS && inner.weight() <= 64);
    // Vectors that are broadcast over the value hardly count, and nor does a value that is one itself.
    let read: usize = writer.call.inputs().iter().map(View::distinct_bytes).sum();
    let reads_no_more =
        read <= output.distinct_bytes() / 8 * 9 + 8 || on_gpu && repeats >= 64 && inner.weight() <= 6;
    let cheap = output.len() == 1 || inner.weight() <= LIGHT[usize::from(on_gpu)] && reads_no_more;
    !inner.reduces() && fits && (once || cheap)
}

/// `reader`, with the order of its reduction no longer following its inputs.
fn pinned(reader: &Node) -> Result<Node> {
    let (mut node, call) = (reader.clone(), &reader.call);
    if let Some(op) = call.op_as::<Elementwise>().filter(|op| op.reduces()) {
        node.call = Call::new(Arc::new(op.pinned_to(call)), call.inputs().into(), call.caller())?;
    }
    Ok(node)
}

/// `reader` with its axes cut wherever one of them runs across several of `writer`'s.
fn cut_like(reader: &Node, writer: &Node) -> Result<Node> {
    let (mut node, stored) = (reader.clone(), &writer.call.outputs()[0]);
    let ends = stored.shape().iter().zip(stored.strides()).map(|(size, stride)| size * stride);
    for end in ends {
        let readings = node.operands().into_iter().filter(|input| input.value == writer.results[0]);
        let cut = readings.into_iter().find_map(|input| {
            let axes = input.view.shape().iter().zip(input.view.strides()).enumerate();
            let crossing =
                axes.filter(|&(_, (len, step))| *step < end && end < len * step && end.is_multiple_of(*step));
            crossing
                .map(|(axis, (len, step))| (axis, *len, end / step))
                .find(|(_, len, inner)| len.is_multiple_of(*inner))
        });
        if let (Some((axis, _, inner)), Some(op)) = (cut, node.call.op_as::<Elementwise>()) {
            let views =
                node.call.inputs().iter().map(|view| view.split(axis, inner)).collect::<Result<_>>()?;
            node.call = Call::new(Arc::new(op.with_split(axis, inner)?), views, node.call.caller())?;
        }
    }
    Ok(node)
}

/// The operands of a fused expression. Equal ones are read once.
struct Operands<'a> {
    builder: &'a Builder,
    inputs: Vec<(ValueId, View)>,
    ramps: Vec<View>,
}

impl<'a> Operands<'a> {
    /// The results of `node`, with each of its views passed through `adapt` and each input through `input`.
    fn emit(
        &mut self,
        node: &Node,
        adapt: impl Fn(&View) -> Option<View>,
        input: impl Fn(&mut Self, ValueId, View) -> Option<Term<'a>>,
    ) -> Option<Vec<Term<'a>>> {
        let views = node.inputs.iter().zip(node.call.inputs());
        let inputs =
            views.map(|(&value, view)| input(self, value, adapt(view)?)).collect::<Option<Vec<_>>>()?;
        let op = node.call.op_as::<Elementwise>()?;
        let ramps =
            op.ramps().iter().map(|ramp| Some(self.builder.ramp(place(&mut self.ramps, adapt(ramp)?))));
        Some(op.emit(self.builder, &inputs, &ramps.collect::<Option<Vec<_>>>()?))
    }

    fn read(&mut self, value: ValueId, view: View) -> Option<Term<'a>> {
        let dtype = view.dtype();
        Some(self.builder.input(place(&mut self.inputs, (value, view)), dtype))
    }
}

/// `reader` with the expression of `writer` in place of its result; none if strides cannot express that.
fn join(writer: &Node, reader: &Node) -> Result<Option<Node>> {
    let (builder, stored) = (Builder::new(), &writer.call.outputs()[0]);
    let mut operands = Operands { builder: &builder, inputs: Vec::new(), ramps: Vec::new() };
    let results = operands.emit(
        reader,
        |view| Some(view.clone()),
        |operands, value, reading| {
            if value != writer.results[0] {
                return operands.read(value, reading);
            }
            let results =
                operands.emit(writer, |view| view.read_through(stored, &reading), Operands::read)?;
            (reading.dtype() == stored.dtype()).then(|| results[0].cast(stored.dtype()))
        },
    );
    let (Some(results), Some(op)) = (results, reader.call.op_as::<Elementwise>()) else { return Ok(None) };
    let (inputs, views): (ValueIds, Views) = operands.inputs.into_iter().unzip();
    let call =
        Call::new(Arc::new(op.rewritten(&builder, operands.ramps, &results)), views, reader.call.caller())?;
    Ok(Some(Node { call, inputs, ..reader.clone() }))
}
