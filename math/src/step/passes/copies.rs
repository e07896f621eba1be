//! Copy propagation: the readers of a copy that changes neither type nor layout take its source. Fusion turns a cast there
//! and back into such a copy.
//!
//! The casts of weights that remain, and those of their gradients, are then batched: each is too small to fill a GPU.

use hotloop_hl::Result;
use hotloop_kernels::ops::copy::Casts;
use hotloop_kernels::ops::elementwise::{Builder, Elementwise};
use rustc_hash::FxHashSet;

use crate::region::Phase;
use crate::step::list::{Emitter, List, Node, Origin, Value, reorder};
use crate::step::rewrite::rewrite;

const FEWEST_BATCHED: usize = 4;
/// A result of so few bytes may as well be made early and kept.
const SMALL: usize = 4 << 20;

pub(super) fn run(list: List) -> Result<List> {
    batch(propagate(list)?)
}

fn propagate(list: List) -> Result<List> {
    rewrite(list, |graph, node| {
        if node.call.op_as::<Elementwise>().is_some_and(Elementwise::is_copy) {
            let (from, to) = (&node.call.inputs()[0], &node.call.outputs()[0]);
            if from.offset() == 0
                && from.has_layout_of(to)
                && graph.list().values[node.inputs[0]].len == to.byte_end()
            {
                graph.replace(node.results[0], node.inputs[0]);
                return Ok(());
            }
        }
        graph.keep(node)
    })
}

fn is_cast(Node { call, region, .. }: &Node) -> bool {
    let (Some(op), [from], [to]) = (call.op_as::<Elementwise>(), call.inputs(), call.outputs()) else {
        return false;
    };
    // A cast that was fused into a copy rounds before it stores.
    let builder = Builder::new();
    let rounds = || op.is_plainly(&builder, builder.input(0, from.dtype()).cast(to.dtype()), to.dtype());
    region.checkpoint.is_none() && (op.is_cast() || rounds()) && Casts::takes(from, to)
}

fn batch(mut list: List) -> Result<List> {
    if list.nodes.iter().filter(|node| is_cast(node)).count() < FEWEST_BATCHED {
        return Ok(list);
    }
    // A weight's cast goes first. What the backward pass reads is alive at the step's peak anyway.
    let backward = list.nodes.iter().filter(|node| node.region.phase == Phase::Backward);
    let kept = FxHashSet::from_iter(backward.flat_map(|node| node.inputs.iter().copied()));
    let of_weight = |node: &Node, values: &[Value]| {
        is_cast(node)
            && node.region.phase == Phase::Forward
            && matches!(values[node.inputs[0]].origin, Origin::State(_))
            && (values[node.results[0]].len <= SMALL || kept.contains(&node.results[0]))
    };
    let types = |node: &Node| [node.call.inputs()[0].dtype(), node.call.outputs()[0].dtype()];
    let stays = Vec::from_iter(list.nodes.iter().map(|node| !of_weight(node, &list.values)));
    if stays.iter().filter(|stays| !**stays).count() >= FEWEST_BATCHED {
        reorder(&mut list.nodes, &stays);
    }
    let (mut run, mut results) = (Vec::<Node>::new(), FxHashSet::default());
    for node in std::mem::take(&mut list.nodes) {
        let is_member =
            of_weight(&node, &list.values) || is_cast(&node) && node.region.phase == Phase::Optimizer;
        let is_alike =
            |first: &Node| first.region.phase == node.region.phase && !results.contains(&node.inputs[0]);
        if !(is_member && run.first().is_none_or(is_alike)) {
            results.clear();
            while let Some(own) = run.first().map(types) {
                emit(&mut list, Vec::from_iter(run.extract_if(.., |node| types(node) == own)))?;
            }
        }
        if is_member {
            results.insert(node.results[0]);
            run.push(node);
        } else {
            list.nodes.push(node);
        }
    }
    list.nodes.extend(run);
    Ok(list)
}

fn emit(list: &mut List, casts: Vec<Node>) -> Result<()> {
    if casts.len() < FEWEST_BATCHED {
        list.nodes.extend(casts);
        return Ok(());
    }
    let op = Casts { outputs: casts.iter().map(|node| node.call.outputs()[0].clone()).collect() };
    let (like, results) = (
        &Node { label: Default::default(), ..casts[0].clone() },
        Vec::from_iter(casts.iter().map(|node| node.results[0])),
    );
    Emitter { list, like }.push_into(op, casts.iter().flat_map(Node::operands).collect(), &results)
}
