//! Writes fused and copying operations as expressions, which later passes join with their neighbours: a norm
//! with its residual and its weights' gradients, pooling with the activation before it, slices with arithmetic.

use hotloop_hl::Result;
use hotloop_kernels::ops::batch_norm::GradientSums;
use hotloop_kernels::ops::copy::{Concat, Paste};
use hotloop_kernels::ops::elementwise::fused::FusedReduction;
use hotloop_kernels::ops::elementwise::{Builder, Combine, Elementwise, Term};
use hotloop_kernels::ops::matmul::Matmul;
use hotloop_kernels::ops::norm::{RowNorm, RowNormBackward};
use hotloop_kernels::ops::pool::Pool;
use hotloop_kernels::{DType, Dims, View};

use crate::step::list::{Emitter, List, Operand};
use crate::step::rewrite::rewrite;

/// An expression reads all its choices at each position, so it stands for no more parts or taps than this.
const MOST_CHOICES: usize = 4;
/// Past these terms and outputs, a library's matmul is faster than an expression.
const MOST_TERMS: usize = 12;
const LARGEST_PRODUCT: usize = 1 << 19;

pub(super) fn run(list: List) -> Result<List> {
    rewrite(list, |graph, node| {
        let (call, inputs, outputs) = (&node.call, node.operands(), node.outputs());
        let name = ["layer_norm", "rms_norm"][usize::from(call.op().name().starts_with("rms"))];
        let mut to = graph.emit(&node);
        let is_held = || FusedReduction::holds_rows_of(inputs[0].view.shape()[1]);
        let done = if inputs.iter().any(|input| input.view.is_empty()) {
            false
        } else if let Some(&op) = call.op_as::<RowNorm>().filter(|_| is_held()) {
            norm(&mut to, name, op, &inputs, &outputs)?
        } else if let Some(op) = call.op_as::<RowNormBackward>().filter(|_| is_held()) {
            norm_gradient(&mut to, name, op.centred, &inputs, &outputs[0])?
        } else if call.op_as::<GradientSums>().is_some() {
            gradient_sums(&mut to, &inputs, &outputs)?
        } else if let Some(size) = call.op_as::<Pool>().and_then(Pool::max_of_tiles) {
            size[0] * size[1] <= MOST_CHOICES && pool(&mut to, size, &inputs, &outputs)?
        } else if call.op_as::<Matmul>().is_some_and(Matmul::is_bare) {
            short_product(&mut to, &inputs, &outputs[0])?
        } else if let Some(op) = call.op_as::<Concat>() {
            concat(&mut to, op.axis, &inputs, &outputs[0])?
        } else if let Some(op) = call.op_as::<Paste>() {
            paste(&mut to, op, &inputs, &outputs[0])?
        } else {
            false
        };
        if done { Ok(()) } else { graph.keep(node) }
    })
}

/// Appends `expression` of `inputs`, broadcast to the first, as `output`; reduced over the axes where that is smaller.
fn write<const N: usize>(
    to: &mut Emitter,
    (name, combine): (&'static str, Combine),
    inputs: [&Operand; N],
    output: &Operand,
    expression: impl for<'a> FnOnce([Term<'a>; N]) -> Term<'a>,
) -> Result<()> {
    let (builder, shape) = (Builder::new(), inputs[0].view.shape());
    let result = expression(std::array::from_fn(|index| builder.input(index, inputs[index].view.dtype())));
    let op = Elementwise::new(name, shape, &builder, &[(result, output.view.dtype())]);
    let kept = output.view.broadcast_to(shape)?;
    let axes: Dims = (0..shape.len()).filter(|&axis| kept.strides()[axis] == 0).collect();
    let op = if output.view.len() < kept.len() { op.reduced(combine, &axes) } else { op };
    let inputs = inputs.iter().map(|input| input.seen(|view| view.broadcast_to(shape)));
    to.push_into(op, inputs.collect::<Result<_>>()?, &[output.value])
}

fn norm(
    to: &mut Emitter,
    name: &'static str,
    op: RowNorm,
    inputs: &[Operand],
    outputs: &[Operand],
) -> Result<bool> {
    let ([x, weight, bias], [normed, mean, residue, scale]) = (inputs, outputs) else { return Ok(false) };
    // An expression cannot measure an extreme row again, as the operation's own kernel does.
    let Some(shrink) = RowNorm::shrink(op.epsilon, x.view.shape()[1]) else { return Ok(false) };
    let (kind, variance) = ((name, Combine::Mean), to.fresh(&mean.view));
    let has_residue = RowNorm::needs_residue(op.centred, x.view.dtype());
    if op.centred {
        write(to, kind, [x], mean, |[x]| x)?;
    } else {
        zeros(to, name, mean)?;
    }
    write(to, kind, [x, mean], &variance, |[x, mean]| ((x - mean) * shrink) * ((x - mean) * shrink))?;
    if has_residue {
        let offset = to.fresh(&mean.view);
        write(to, kind, [x, mean], &offset, |[x, mean]| x - mean)?;
        write(to, kind, [mean, &variance, &offset], residue, |[mean, variance, offset]| {
            let is_negligible =
                ((mean * shrink) * (mean * shrink)).lt(variance * f64::from(RowNorm::LARGEST_MEAN));
            is_negligible.select(0.0, offset)
        })?;
        write(to, kind, [&variance, residue], scale, |[variance, residue]| {
            let own = variance - (residue * shrink) * (residue * shrink);
            RowNorm::scale(own.max(0.0), shrink, op.epsilon)
        })?;
    } else {
        zeros(to, name, residue)?;
        write(to, kind, [&variance], scale, |[variance]| RowNorm::scale(variance, shrink, op.epsilon))?;
    }
    let residue = if has_residue { residue } else { mean };
    let operands = [x, mean, residue, scale, weight, bias];
    write(to, kind, operands, normed, |[x, mean, residue, scale, weight, bias]| {
        deviation([x, mean, residue], has_residue) * scale * weight + bias
    })?;
    Ok(true)
}

/// Where a norm has no residue, its stages are given the mean again in that place, and so read nothing more.
fn deviation([x, mean, residue]: [Term<'_>; 3], has_residue: bool) -> Term<'_> {
    if has_residue { x - mean - residue } else { x - mean }
}

fn zeros(to: &mut Emitter, name: &'static str, output: &Operand) -> Result<()> {
    let builder = Builder::new();
    let op = Elementwise::new(name, output.view.shape(), &builder, &[(builder.number(0.0), DType::F32)]);
    to.push_into(op, Vec::new(), &[output.value])
}

fn norm_gradient(
    to: &mut Emitter,
    name: &'static str,
    centred: bool,
    inputs: &[Operand],
    output: &Operand,
) -> Result<bool> {
    let [x, weight, mean, residue, scale, g] = inputs else { return Ok(false) };
    let (kind, slope, product) = ((name, Combine::Mean), to.fresh(&mean.view), to.fresh(&mean.view));
    let has_residue = RowNorm::needs_residue(centred, x.view.dtype());
    let residue = if has_residue { residue } else { mean };
    let operands = [g, weight, x, mean, residue, scale];
    write(to, kind, operands, &product, |[g, weight, x, mean, residue, scale]| {
        g * weight * (deviation([x, mean, residue], has_residue) * scale)
    })?;
    if centred {
        write(to, kind, [g, weight], &slope, |[g, weight]| g * weight)?;
    }
    // An RMS norm's means are zeros.
    let operands = [g, weight, x, mean, residue, scale, if centred { &slope } else { mean }, &product];
    write(to, kind, operands, output, |[g, weight, x, mean, residue, scale, slope, product]| {
        (g * weight - slope - deviation([x, mean, residue], has_residue) * scale * product) * scale
    })?;
    Ok(true)
}

fn gradient_sums(to: &mut Emitter, inputs: &[Operand], outputs: &[Operand]) -> Result<bool> {
    let per_channel = |vector: &Operand| vector.seen(|view| View::dense(view.dtype(), &[view.len(), 1, 1]));
    let vectors = inputs[2..].iter().chain(outputs).map(per_channel).collect::<Result<Vec<_>>>()?;
    let ([g, x, ..], [mean, inverse, weight, bias, slope]) = (inputs, &vectors[..]) else { return Ok(false) };
    let (kind, share) = (("batch_norm_gradient", Combine::Sum), mean.view.len() as f64 / x.view.len() as f64);
    write(to, kind, [g, x, mean, inverse], weight, |[g, x, mean, inverse]| g * (x - mean) * inverse)?;
    write(to, kind, [g], bias, |[g]| g)?;
    write(to, kind, [weight, inverse], slope, |[weight, inverse]| weight * inverse * share)?;
    Ok(true)
}

/// A small matmul over a few terms, such as the gradient that leaves a layer of ten classes.
fn short_product(to: &mut Emitter, inputs: &[Operand], output: &Operand) -> Result<bool> {
    let ([a, b], shape) = (inputs, output.view.shape()) else { return Ok(false) };
    let (terms, dtype) = (a.view.shape()[2], a.view.dtype());
    if terms > MOST_TERMS || output.view.len() > LARGEST_PRODUCT || b.view.strides()[2] != 1 {
        return Ok(false);
    }
    let builder = Builder::new();
    let term = |index: usize| builder.input(2 * index, dtype) * builder.input(2 * index + 1, dtype);
    let sum = (1..terms).fold(term(0), |sum, index| sum + term(index));
    let factors = (0..terms).flat_map(|index| {
        [(a, 2), (b, 1)]
            .map(|(factor, axis)| factor.seen(|view| view.slice(axis, index, 1, 1)?.broadcast_to(shape)))
    });
    let op = Elementwise::new("matmul", shape, &builder, &[(sum, output.view.dtype())]);
    to.push_into(op, factors.collect::<Result<_>>()?, &[output.value])?;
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
    choose(to, "concat", [axis, inputs[0].view.shape()[axis]], inputs, output, |block| block)
}

fn paste(to: &mut Emitter, op: &Paste, inputs: &[Operand], output: &Operand) -> Result<bool> {
    let len = inputs[0].view.shape()[op.axis];
    let source = |block: usize| usize::from(block * len != op.start);
    Ok(op.step == 1
        && op.start.is_multiple_of(len)
        && choose(to, "paste", [op.axis, len], inputs, output, source)?)
}
