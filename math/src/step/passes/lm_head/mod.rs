//! Runs a last layer, its cross-entropy and all that reads the logits' gradient on some rows at a time.
//!
//! The logits of a language model are its largest tensor by far, and this way only a chunk of them exists.

mod chunks;
mod ignored;

use std::collections::BTreeMap;

use hotloop_hl::Result;
use hotloop_kernels::ops::cross_entropy::CrossEntropy;
use hotloop_kernels::ops::elementwise::Elementwise;
use hotloop_kernels::ops::matmul::Matmul;
use hotloop_kernels::{DType, View};
use rustc_hash::FxHashMap;

use super::gemm::Hopper;
use crate::step::list::{List, Node, ValueId};
use crate::step::rewrite::{Rewriter, rewrite};

/// Each chunk reads and writes the weight's whole gradient in f32. With this many rows for each of the layer's
/// inputs, that is little beside the matmuls.
const ROWS_PER_INPUT: usize = 6;
/// A frozen layer has no such gradient, and its chunks need only be long enough to fill a GPU.
const FROZEN_ROWS: usize = 2048;
/// Logits of fewer bytes are not worth cutting: on a CPU, and on a GPU.
const SMALLEST: [usize; 2] = [4 << 20, 64 << 20];
/// Chunks begin at multiples of this, which keeps their operands aligned.
const ROW_UNIT: usize = 128;

/// What a node does with the rows.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    /// An expression that gives a value like the logits, such as a soft cap or its gradient.
    Maps,
    Loss,
    /// A matmul that has a row for each.
    Keeps,
    /// A matmul that sums over them.
    Contracts,
    Sums,
}

/// What runs a matmul that skips zeros or sums several pairs of operands.
#[derive(Clone, Copy)]
pub(super) enum Device {
    Cpu,
    Hopper(Hopper),
    /// A GPU on which nothing does.
    OtherGpu,
}

/// The last layer, and what follows from its logits.
struct LmHead {
    matmul: Node,
    nodes: Vec<(Node, Role)>,
    /// The logits, and the values that have their size.
    large: Vec<ValueId>,
    /// The number of the loss's node.
    last: usize,
    chunk: usize,
    /// Whether the chunks' gradients are kept for one matmul, since an f32 sum of the weight's would take more memory.
    keeps_gradients: bool,
    device: Device,
}

/// Those that are still to be written, by their losses' value.
type Heads = FxHashMap<ValueId, LmHead>;

pub(super) fn run(list: List, device: Device, on_gpu: bool) -> Result<List> {
    let smallest = SMALLEST[usize::from(on_gpu)];
    if !list.nodes.iter().flat_map(|node| node.call.outputs()).any(|view| view.byte_end() > smallest) {
        return Ok(list);
    }
    // A head is written where its loss was, since the labels are checked only there.
    let mut heads = Heads::default();
    rewrite(list, |graph, node| {
        if let Some(head) = node.results.first().and_then(|losses| heads.remove(losses)) {
            return head.write(graph);
        }
        match find(graph, &node, &heads, device, smallest) {
            Some(head) => drop(heads.insert(head.loss().results[0], head)),
            None => graph.keep(node)?,
        }
        Ok(())
    })
}

/// The head that begins with `matmul`. All its other nodes but the loss are taken out of the list.
fn find(
    graph: &mut Rewriter,
    matmul: &Node,
    others: &Heads,
    device: Device,
    smallest: usize,
) -> Option<LmHead> {
    matmul.call.op_as::<Matmul>()?;
    let ([logits], inputs) = (matmul.call.outputs(), matmul.call.inputs()) else { return None };
    let ([1, rows, classes], width) = (logits.dims().ok()?, inputs[0].shape()[2]) else { return None };
    // Of the epilogue's operands, only a bias is the same for all chunks.
    if logits.byte_end() <= smallest || inputs[2..].iter().any(|extra| extra.rank() > 1) {
        return None;
    }
    let (roles, large) = followers(graph, matmul.results[0], [rows, classes])?;
    let [(&last, _)] = Vec::from_iter(roles.iter().filter(|(_, role)| **role == Role::Loss))[..] else {
        return None;
    };
    let later = others.values().filter(|head| head.last > last).flat_map(|head| &head.nodes);
    let promised = Vec::from_iter(later.flat_map(|(node, _)| &node.results));
    let is_early = |writer: usize| writer < last && !roles.contains_key(&writer);
    let is_ready = |value: &ValueId| {
        large.contains(value)
            || graph.pending_writer(*value).is_none_or(is_early) && !promised.contains(&value)
    };
    // The results of the others exist only from the loss on.
    let can_wait =
        |value: &ValueId| large.contains(value) || graph.uses(*value).iter().all(|&reader| reader > last);
    let fits = |node: &Node| node.inputs.iter().all(is_ready) && node.results.iter().all(can_wait);
    roles.keys().all(|&index| graph.pending(index).is_some_and(fits)).then_some(())?;

    let is_aligned = logits.dtype() != DType::F32 && (classes | width).is_multiple_of(8);
    let device = if matches!(device, Device::Hopper(_)) && !is_aligned { Device::OtherGpu } else { device };
    let trains = roles.values().any(|&role| role == Role::Contracts);
    let keeps_gradients = trains && rows * logits.dtype().size() <= 8 * width;
    let enough = (ROWS_PER_INPUT * width).min(if trains { usize::MAX } else { FROZEN_ROWS });
    let most = enough.max(smallest / (classes * logits.dtype().size()));
    let chunk = rows.div_ceil(rows.div_ceil(most).max(2)).next_multiple_of(ROW_UNIT);
    if chunk >= rows || keeps_gradients && matches!(device, Device::OtherGpu) {
        return None;
    }
    let take = |(index, role)| {
        Some((if index == last { graph.pending(index).cloned() } else { graph.take(index) }?, role))
    };
    let nodes = roles.into_iter().map(take).collect::<Option<_>>()?;
    Some(LmHead { matmul: matmul.clone(), nodes, large, last, chunk, keeps_gradients, device })
}

/// The nodes that read `logits` or a value of their size that follows from them, by number; and those values.
fn followers(
    graph: &Rewriter,
    logits: ValueId,
    sizes: [usize; 2],
) -> Option<(BTreeMap<usize, Role>, Vec<ValueId>)> {
    let (mut roles, mut large) = (BTreeMap::new(), vec![logits]);
    for position in 0.. {
        let Some(&value) = large.get(position) else { break };
        for &index in graph.uses(value) {
            let node = graph.pending(index)?;
            let role = role_of(node, value, sizes)?;
            // A matmul cannot have two large operands, and a chain of expressions does not go on for ever.
            match roles.insert(index, role) {
                Some(known) if known != Role::Maps => return None,
                None if matches!(role, Role::Maps | Role::Loss) => large.extend(node.results.last()),
                _ => {}
            }
            (large.len() <= 32).then_some(())?;
        }
    }
    Some((roles, large))
}

/// How `node` reads `value`, which has `[rows, classes]` elements.
fn role_of(node: &Node, value: ValueId, [rows, classes]: [usize; 2]) -> Option<Role> {
    let [(position, _)] = Vec::from_iter(node.inputs.iter().enumerate().filter(|own| *own.1 == value))[..]
    else {
        return None;
    };
    let (view, outputs) = (&node.call.inputs()[position], node.call.outputs());
    let is_whole = |view: &View| view.is_dense() && view.offset() == 0 && view.len() == rows * classes;
    let is_plain = |view: &View| is_whole(view) && view.shape() == [1, rows, classes];
    if let Some(op) = node.call.op_as::<CrossEntropy>() {
        let fits = op.gradient && node.region.checkpoint.is_none() && position == 0;
        return (fits && is_whole(view) && view.shape() == [rows, classes]).then_some(Role::Loss);
    }
    if let Some(op) = node.call.op_as::<Elementwise>() {
        if op.reduces() {
            return (is_plain(view) && op.summed_axes()? == [0, 1]).then_some(Role::Sums);
        }
        // Its other operands are like the logits, or the same for all rows.
        let is_shared =
            |own: &View| matches!(own.reshape(&[rows, classes]), Ok(Some(own)) if own.strides()[0] == 0);
        let fits = op.ramps().is_empty() && is_whole(view) && outputs.len() == 1 && is_whole(&outputs[0]);
        return (fits && node.call.inputs().iter().all(|own| is_whole(own) || is_shared(own)))
            .then_some(Role::Maps);
    }
    node.call.op_as::<Matmul>().filter(|op| op.is_bare())?;
    match position {
        0 if is_plain(view) => Some(Role::Keeps),
        0 => is_plain(&view.permute(&[0, 2, 1]).ok()?).then_some(Role::Contracts),
        _ => is_plain(view).then_some(Role::Contracts),
    }
}

impl LmHead {
    fn loss(&self) -> &Node {
        &self.nodes.iter().find(|own| own.1 == Role::Loss).expect("a head has a loss").0
    }
}
