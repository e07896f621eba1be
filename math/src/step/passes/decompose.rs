//! Writes fused and copying operations as expressions, which later passes join with their neighbours: a norm
//! with its residual and its weights' gradients, pooling with the activation before it, slices with arithmetic.

use hotloop_hl::Result;
use hotloop_kernels::ops::copy::{Concat, Paste};
use hotloop_kernels::ops::elementwise::fused::FusedReduction;
use hotloop_kernels::ops::elementwise::{Builder, Elementwise};
use hotloop_kernels::ops::matmul::Thin;
use hotloop_kernels::ops::pool::Pool;
use hotloop_kernels::{DType, Dims, View};
use rustc_hash::FxHashMap;

use crate::step::list::{Emitter, List, Node, Operand, ValueId};
use crate::step::rewrite::rewrite;

/// An expression reads all its choices at each position, so it stands for no more parts or taps than this.
const MOST_CHOICES: usize = 4;
const MOST_REREAD: usize = 8 << 20;

pub(super) fn run(list: List) -> Result<List> {
    rewrite(list, |graph, node| {
        let (call, mut to) = (&node.call, graph.emit(&node));
        let done = if call.op_as::<Elementwise>().is_some() || call.inputs().iter().any(View::is_empty) {
            false
        } else if let Some(op) = call.op_as::<FusedReduction>() {
            stages(&mut to, op)?
        } else if let Some(size) = call.op_as::<Pool>().and_then(Pool::max_of_tiles) {
            size[0] * size[1] <= MOST_CHOICES && pool(&mut to, size, &node.operands(), &node.outputs())?
        } else if let Some(thin) = Thin::of(call)?.filter(|thin| !thin.op.reduces()) {
            let operand = |(position, view): (usize, View)| Operand { value: node.inputs[position], view };
            to.push_into(thin.op, thin.inputs.into_iter().map(operand).collect(), &node.results)?;
            true
        } else if let Some(op) = call.op_as::<Concat>() {
            concat(&mut to, op.axis, &node.operands(), &node.outputs()[0])?
        } else if let Some(op) = call.op_as::<Paste>() {
            paste(&mut to, op, &node.operands(), &node.outputs()[0])?
        } else {
            false
        };
        if done { Ok(()) } else { graph.keep(node) }
    })
}

/// From the ids that `op` gives its inputs and stored results to their values in the list. `node` is its call.
pub(super) fn outer_values(node: &Node, op: &FusedReduction) -> FxHashMap<usize, ValueId> {
    let known = op.inputs().map(|(value, _)| value).zip(&node.inputs).chain(op.stored().zip(&node.results));
    known.map(|(inner, &outer)| (inner, outer)).collect()
}

/// A fused reduction that was recorded as one, such as a norm.
fn stages(to: &mut Emitter, op: &FusedReduction) -> Result<bool> {
    let mut values = outer_values(to.like, op);
    for (call, inputs, results) in op.stages() {
        let inputs = inputs.map(|inner| values[&inner]).collect();
        let outer = |(inner, view)| *values.entry(inner).or_insert_with(|| to.fresh(view).value);
        let results = results.zip(call.outputs()).map(outer).collect();
        to.list.nodes.push(Node { call: call.clone(), inputs, results, ..to.like.clone() });
    }
    Ok(true)
}

/// A view with no memory that gives each position of `shape` the sum of these multiples of its coordinates.
fn ramp(shape: &[usize], steps: &[(usize, usize)]) -> Result<Vec<View>> {
    let mut strides = Dims::from_elem(0, shape.len());
    steps.iter().for_each(|&(axis, step)| strides[axis] = step);
    Ok(vec![View::strided(DType::U8, shape, &strides, 0)?])
}

fn pool(
    to: &mut Emitter,
    [down, across]: [usize; 2],
    inputs: &[Operand],
    outputs: &[Operand],
) -> Result<bool> {
    let (builder, dtype) = (Builder::new(), inputs[0].view.dtype());
    if let [largest, taps] = outputs {
        let shape = largest.view.shape();
        let pixels = |tap: usize| {
            inputs[0].seen(|view| {
                view.slice(2, tap / across, shape[2], down)?.slice(3, tap % across, shape[3], across)
            })
        };
        let (mut best, mut best_tap) = (builder.input(0, dtype), builder.number(0.0));
        for tap in 1..down * across {
            let value = builder.input(tap, dtype);
            let wins = value.gt(best).max(value.ne(value));
            (best, best_tap) = (wins.select(value, best), wins.select(tap as f64, best_tap));
        }
        let op = Elementwise::new("max_pool2d", shape, &builder, &[(best, dtype), (best_tap, DType::U16)]);
        let pixels = (0..down * across).map(pixels).collect::<Result<_>>()?;
        to.push_into(op.in_order(largest.view.order()), pixels, &[largest.value, taps.value])?;
    } else {
        let tiled = outputs[0].view.split(3, across)?.split(2, down)?;
        let spread =
            |input: &Operand| input.seen(|view| view.split(3, 1)?.split(2, 1)?.broadcast_to(tiled.shape()));
        let slope = builder.input(1, DType::U16).eq(builder.ramp(0)).select(builder.input(0, dtype), 0.0);
        let op = Elementwise::new("max_pool2d_gradient", tiled.shape(), &builder, &[(slope, dtype)]);
        let op = op.with_ramps(ramp(tiled.shape(), &[(3, across), (5, 1)])?).in_order(tiled.order());
        to.push_into(op, inputs.iter().map(spread).collect::<Result<_>>()?, &[outputs[0].value])?;
    }
    Ok(true)
}

/// Appends what cuts `axis` of `output` into blocks of `len`, and fills each from the input that `source` names.
/// An input is one block long, or as long as the output.
fn choose(
    to: &mut Emitter,
    name: &'static str,
    [axis, len]: [usize; 2],
    inputs: &[Operand],
    output: &Operand,
    source: impl Fn(usize) -> usize,
) -> Result<bool> {
    let (size, dtype) = (output.view.shape()[axis], output.view.dtype());
    let fits =
        |input: &Operand| input.view.dtype() == dtype && [len, size].contains(&input.view.shape()[axis]);
    if !size.is_multiple_of(len) || size / len > MOST_CHOICES || !inputs.iter().all(fits) {
        return Ok(false);
    }
    let (builder, blocks) = (Builder::new(), output.view.split(axis, len)?);
    let block = |index: usize| builder.input(source(index), dtype);
    let value = (1..size / len)
        .fold(block(0), |others, index| builder.ramp(0).eq(index as i64).select(block(index), others));
    let op = Elementwise::new(name, blocks.shape(), &builder, &[(value, dtype)]);
    let inputs =
        inputs.iter().map(|input| input.seen(|view| view.split(axis, len)?.broadcast_to(blocks.shape())));
    let op = op.with_ramps(ramp(blocks.shape(), &[(axis, 1)])?).in_order(blocks.order());
    to.push_into(op, inputs.collect::<Result<_>>()?, &[output.value])?;
    Ok(true)
}

fn concat(to: &mut Emitter, axis: usize, inputs: &[Operand], output: &Operand) -> Result<bool> {
    // The expression reads every part again for each of the others, so parts that follow one another must fit in a cache.
    let is_outermost = output.view.strides()[axis] * output.view.shape()[axis] == output.view.len();
    if is_outermost && output.view.byte_end() > MOST_REREAD {
        return Ok(false);
    }
    choose(to, "concat", [axis, inputs[0].view.shape()[axis]], inputs, output, |block| block)
}

fn paste(to: &mut Emitter, op: &Paste, inputs: &[Operand], output: &Operand) -> Result<bool> {
    let len = inputs[0].view.shape()[op.axis];
    let source = |block: usize| usize::from(block * len != op.start);
    // One over everything changes a state in place. As an expression it would need memory of its own, as would the
    // state's earlier updates.
    Ok(len < output.view.shape()[op.axis]
        && op.step == 1
        && op.start.is_multiple_of(len)
        && choose(to, "paste", [op.axis, len], inputs, output, source)?)
}
