//! Runs in fp8 those of the matmuls that allow it which are large enough to gain.
//!
//! Each operand is cast once, into the layouts that its matmuls need, with one scale from its present largest magnitude.
//! That is found as a reduction along rows, which later passes fuse into the kernel that makes the operand.

use hotloop_hl::Result;
use hotloop_hl::cuda::Target;
use hotloop_kernels::ops::cross_entropy::CrossEntropy;
use hotloop_kernels::ops::elementwise::{Builder, Combine, Elementwise};
use hotloop_kernels::ops::fp8::{Fp8, Quantize, Recode, check_architecture};
use hotloop_kernels::ops::matmul::{Fp8Matmul, Matmul};
use hotloop_kernels::{DType, View};
use rustc_hash::FxHashMap;

use crate::region::Phase;
use crate::step::list::{List, Node, Operand, ValueId};
use crate::step::rewrite::{Rewriter, rewrite};

/// The casts cost in line with the matrices' areas, and the gain is in line with the product of the three sizes. On an H100
/// they meet where the sizes' reciprocals add up to that of this.
const BREAK_EVEN: f64 = 800.0;
/// Below this product, the casts' launches cost more than is gained.
const SMALLEST: f64 = (1u64 << 34) as f64;
/// Fast accumulation keeps about 14 bits, so its error grows with the length of the sum.
const LONGEST_FAST_SUM: usize = 1 << 15;
/// A fused kernel holds a row in registers, so longer rows are cut for their maxima.
const LONGEST_ROW: usize = 7168;

/// A matrix as it lies in memory, with no gaps along its rows.
type Stored = (ValueId, View);

/// The codes of a matrix as it lies and transposed, as far as they are needed; their scale and their format.
struct Cast {
    codes: [Option<Operand>; 2],
    scale: Operand,
    format: Fp8,
}

/// With `is_forced`, it takes all that it can, whatever the sizes.
pub(super) fn run(list: List, target: Option<Target>, is_forced: bool) -> Result<List> {
    if !list.nodes.iter().any(|node| node.call.op_as::<Matmul>().is_some_and(|op| op.fp8)) {
        return Ok(list);
    }
    target.iter().try_for_each(|target| check_architecture(target.architecture))?;
    let is_logits = logits(&list);
    let chosen = |node: &Node| {
        let is_of_head = node.inputs.iter().chain(&node.results).any(|&value| is_logits[value]);
        operands(node).filter(|_| !is_of_head && (is_forced || gains(node)))
    };
    let mut layouts = FxHashMap::<Stored, [bool; 2]>::default();
    for (stored, layout) in list.nodes.iter().filter_map(chosen).flatten() {
        layouts.entry(stored).or_default()[layout] = true;
    }

    let mut casts = FxHashMap::<Stored, Cast>::default();
    rewrite(list, |graph, node| {
        let Some(operands) = chosen(&node) else { return graph.keep(node) };
        // A weight's gradient sums over the batch, whose terms need not cancel as those over a layer's width do.
        let is_weight_gradient = node.region.phase == Phase::Backward && operands[0].1 == 1;
        let fast_accumulation = !is_weight_gradient && node.call.inputs()[0].shape()[2] <= LONGEST_FAST_SUM;
        let (mut inputs, mut scales, mut formats) = (Vec::new(), Vec::new(), Vec::new());
        for (stored, layout) in operands {
            if !casts.contains_key(&stored) {
                casts.insert(stored.clone(), cast(graph, &node, &stored, layouts[&stored])?);
            }
            let Cast { codes, scale, format } = &casts[&stored];
            inputs.push(match &codes[layout] {
                Some(codes) => codes.clone(),
                None => transposed(graph, &node, codes[0].clone().expect("stored codes are there"), *format)?,
            });
            scales.push(scale.clone());
            formats.push(*format);
        }
        // No card multiplies two gradients' codes.
        if formats == [Fp8::E5M2; 2] {
            return graph.keep(node);
        }
        inputs.extend(scales.into_iter().chain(node.operands().split_off(2)));
        let op = Fp8Matmul { formats: [formats[0], formats[1]], fast_accumulation };
        graph.emit(&node).push_into(op, inputs, &node.results)
    })
}

/// For a matmul that can run in fp8: each operand as it lies, and 1 if the matmul needs its transpose.
fn operands(node: &Node) -> Option<[(Stored, usize); 2]> {
    let (op, views) = (node.call.op_as::<Matmul>()?, node.call.inputs());
    let is_bias = |extra: &View| extra.rank() == 1 && Matmul::accepts_extra(extra);
    let fits = op.fp8 && views[0].dtype() == DType::Bf16 && views[0].shape()[0] == 1 && views.len() <= 3;
    (fits && views[2..].iter().all(is_bias) && op.only_adds(&node.call)).then_some(())?;
    let stored = |side: usize| {
        let (view, is_by_columns) = (&views[side], views[side].strides()[2] != 1);
        let axes = if is_by_columns { [2, 1] } else { [1, 2] };
        let [shape, strides] = [view.shape(), view.strides()].map(|own| axes.map(|axis| own[axis]));
        let matrix =
            View::strided(view.dtype(), &shape, &strides, view.offset()).ok().filter(Quantize::accepts)?;
        Some(((node.inputs[side], matrix), usize::from(is_by_columns) ^ side))
    };
    Some([stored(0)?, stored(1)?])
}

/// A layer's three matmuls have the same three sizes, so they go together.
fn gains(node: &Node) -> bool {
    let [a, b] = [0, 1].map(|side| node.call.inputs()[side].shape());
    let sizes = [a[1], a[2], b[2]].map(|size| size as f64);
    sizes.iter().map(|size| BREAK_EVEN / size).sum::<f64>() <= 1.0
        && sizes.iter().product::<f64>() >= SMALLEST
}

/// Whether each value is a cross-entropy's logits or their gradient, or follows from those element by element. The LM head
/// keeps bf16, since the loss would feel its roundings most.
fn logits(list: &List) -> Vec<bool> {
    let mut marks = vec![false; list.values.len()];
    for node in list.nodes.iter().filter(|node| node.call.op_as::<CrossEntropy>().is_some()) {
        marks[node.inputs[0]] = true;
    }
    let passes_on = |node: &&Node| {
        node.call.op_as::<Elementwise>().is_some() || node.call.op_as::<CrossEntropy>().is_some()
    };
    let mut spread = |from: Vec<Operand>, to: Vec<Operand>| {
        let count = |own: &Operand| own.view.distinct_bytes() / own.view.dtype().size();
        let marked = from.iter().find(|own| marks[own.value]).map(count);
        to.iter().filter(|own| Some(count(own)) == marked).for_each(|own| marks[own.value] = true);
    };
    list.nodes.iter().rev().filter(passes_on).for_each(|node| spread(node.outputs(), node.operands()));
    list.nodes.iter().filter(passes_on).for_each(|node| spread(node.operands(), node.outputs()));
    marks
}

/// Emits the cast of a matrix that `matmul` is the first to read.
fn cast(graph: &mut Rewriter, matmul: &Node, (value, view): &Stored, layouts: [bool; 2]) -> Result<Cast> {
    let writer = graph.writer(*value).cloned();
    // A matrix that is stored in fp8 needs none, and is transposed anew for each matmul.
    if let Some(writer) = &writer
        && let (Some(&Recode(format)), [codes, scale]) = (writer.call.op_as(), &writer.operands()[..])
        && view.is_dense()
        && view.offset() == 0
    {
        let codes = Operand { value: codes.value, view: View::dense(DType::U8, view.shape())? };
        return Ok(Cast { codes: [Some(codes), None], scale: scale.clone(), format });
    }
    let is_gradient = writer.as_ref().is_some_and(|own| own.region.phase == Phase::Backward);
    let (format, [rows, columns]) = (if is_gradient { Fp8::E5M2 } else { Fp8::E4M3 }, view.dims()?);
    let cuts =
        (1..=columns / 8).find(|cuts| columns.is_multiple_of(8 * cuts) && columns / cuts <= LONGEST_ROW);
    let cut = cuts.map(|cuts| view.reshape(&[rows * cuts, columns / cuts])).transpose()?.flatten();
    let (builder, cut) = (Builder::new(), cut.unwrap_or_else(|| view.clone()));
    let largest = Elementwise::new(
        "amax",
        cut.shape(),
        &builder,
        &[(builder.input(0, view.dtype()).abs(), DType::F32)],
    );
    // In its writer's checkpoint, so that the two can be one kernel.
    let like = writer.filter(|own| own.region.phase == matmul.region.phase);
    let maxima = graph
        .emit(like.as_ref().unwrap_or(matmul))
        .push(largest.reduced(Combine::Max, &[1]), vec![Operand { value: *value, view: cut }])?;
    let inputs = [vec![Operand { value: *value, view: view.clone() }], maxima].concat();
    let mut outputs = graph.emit(matmul).push(Quantize { format, layouts }, inputs)?.into_iter();
    let codes = layouts.map(|is_needed| is_needed.then(|| outputs.next()).flatten());
    Ok(Cast { codes, scale: outputs.next().expect("the scale is last"), format })
}

fn transposed(graph: &mut Rewriter, matmul: &Node, codes: Operand, format: Fp8) -> Result<Operand> {
    Ok(graph.emit(matmul).push(Quantize { format, layouts: [false, true] }, vec![codes])?.remove(0))
}
