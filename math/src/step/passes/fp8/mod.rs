//! Runs in fp8 those of the matmuls that allow it which are large enough to gain.

mod cast;

use cast::Cast;
use hotloop_hl::Result;
use hotloop_hl::cuda::Target;
use hotloop_kernels::ops::cross_entropy::CrossEntropy;
use hotloop_kernels::ops::elementwise::Elementwise;
use hotloop_kernels::ops::fp8::{Fp8, Quantize, check_architecture};
use hotloop_kernels::ops::matmul::{Fp8Matmul, Matmul};
use hotloop_kernels::{DType, View};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::fp8::gains;
use crate::region::Phase;
use crate::step::list::{List, Node, Operand, ValueId};
use crate::step::rewrite::rewrite;

/// Fast accumulation keeps about 14 bits, so its error grows with the length of the sum.
const LONGEST_FAST_SUM: usize = 1 << 15;

/// A matrix as it lies in memory, with no gaps along its rows.
type Stored = (ValueId, View);

/// With `is_forced`, it takes all that it can, whatever the sizes.
pub(super) fn run(list: List, target: Option<Target>, is_forced: bool) -> Result<List> {
    if !list.nodes.iter().any(|node| node.call.op_as::<Matmul>().is_some_and(|op| op.fp8)) {
        return Ok(list);
    }
    target.iter().try_for_each(|target| check_architecture(target.architecture))?;
    let is_logits = logits(&list);
    let allowed = |node: &Node| {
        operands(node).filter(|_| !node.inputs.iter().chain(&node.results).any(|&value| is_logits[value]))
    };
    let gaining = gaining(list.nodes.iter().filter(|node| allowed(node).is_some()));
    let chosen = |node: &Node| allowed(node).filter(|_| is_forced || gaining.contains(&sorted_sizes(node)));
    let is_backward = |node: &&Node| node.region.phase == Phase::Backward;
    let others = list.nodes.iter().filter(is_backward).filter(|node| chosen(node).is_none());
    let saved = FxHashSet::from_iter(others.flat_map(|node| node.inputs.iter().copied()));
    // The layouts that any matmul needs, and those that the forward pass does.
    let mut layouts = FxHashMap::<Stored, [[bool; 2]; 2]>::default();
    for node in &list.nodes {
        for (stored, layout) in chosen(node).into_iter().flatten() {
            let [all, forward] = layouts.entry(stored).or_default();
            (all[layout], forward[layout]) = (true, forward[layout] || !is_backward(&node));
        }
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
                casts.insert(stored.clone(), Cast::new(graph, &node, &stored, layouts[&stored], &saved)?);
            }
            let cast = casts.get_mut(&stored).expect("it has been cast");
            inputs.push(cast.codes(graph, &node, layout)?);
            scales.push(cast.scale.clone());
            formats.push(cast.format);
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

fn sizes(node: &Node) -> [usize; 3] {
    let [a, b] = [0, 1].map(|side| node.call.inputs()[side].shape());
    [a[1], a[2], b[2]]
}

/// A layer's three matmuls have the same, so they go together.
fn sorted_sizes(node: &Node) -> [usize; 3] {
    let mut sizes = sizes(node);
    sizes.sort_unstable();
    sizes
}

/// The sorted sizes of those `matmuls` that gain. A narrow layer beside a wide one, as K and V are beside Q, finds its input cast.
fn gaining<'a>(matmuls: impl Iterator<Item = &'a Node>) -> FxHashSet<[usize; 3]> {
    let (wide, narrow): (Vec<_>, Vec<_>) = matmuls.partition(|node| gains(sizes(node), false));
    let inputs = FxHashSet::from_iter(wide.iter().map(|node| node.inputs[0]));
    let is_beside = |node: &&Node| {
        node.region.phase == Phase::Forward && inputs.contains(&node.inputs[0]) && gains(sizes(node), true)
    };
    wide.iter().copied().chain(narrow.into_iter().filter(is_beside)).map(sorted_sizes).collect()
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
