//! Gives matmuls to our own GEMM where a model of the time says that it gains: with the expressions and sums that read
//! their results as its epilogue, two of them as a gated pair, and those that share an operand in one launch.

use hotloop_hl::Result;
use hotloop_kernels::ops::elementwise::Elementwise;
use hotloop_kernels::ops::matmul::Matmul;
use hotloop_kernels::ops::matmul::fused::{FusedMatmul, Output, Segment};
use hotloop_kernels::ops::update::Clip;
use hotloop_kernels::{Op, View};
use rustc_hash::FxHashMap;

use crate::step::list::{Emitter, List, Node, Operand, ValueId};
use crate::step::regroup::{Regrouping, regroup};
use crate::step::rewrite::rewrite;

/// Below these sides or this arithmetic, a matmul is bound by memory or by latency, and cuBLASLt has better kernels.
const SHORTEST_SIDE: usize = 128;
const FEWEST_FLOPS: u64 = 1 << 32;
/// What one more launch costs in microseconds, and the bytes that an expression moves in one.
const LAUNCH: f64 = 2.5;
const BYTES: f64 = 2.7e6;

/// The GPU that the GEMM is planned for.
#[derive(Clone, Copy)]
pub(in crate::step) struct Hopper {
    pub multiprocessors: usize,
    /// Whether it takes all that it can, whatever the sizes and the gain.
    pub is_forced: bool,
    /// For a test: the tiles' width, and the parts of split-K.
    pub tiles: Option<[usize; 2]>,
}

impl Hopper {
    pub(super) fn is_large(self, segment: &Segment) -> bool {
        let [rows, columns] = segment.sizes();
        let is_long = segment.flops() / (2 * rows * columns) as u64 >= SHORTEST_SIDE as u64;
        self.is_forced || rows.min(columns) >= SHORTEST_SIDE && is_long && segment.flops() >= FEWEST_FLOPS
    }

    /// The estimate for one launch; none if the kernel cannot run `segments`.
    pub(super) fn time(self, segments: &[Segment]) -> Option<f64> {
        Some(LAUNCH + FusedMatmul::microseconds(segments, self.multiprocessors)?)
    }

    /// Appends the launch, and what finishes its sums. Returns what has the norm of each value that asked for that.
    pub(super) fn emit(self, to: &mut Emitter, segments: &[Segment]) -> Result<Vec<(ValueId, Operand)>> {
        let (op, reads) = FusedMatmul::new(segments, self.multiprocessors, self.tiles);
        let views = op.outputs(&Vec::from_iter(reads.iter().map(|read| read.1.clone())))?;
        let (mut results, mut sums, mut norms) = (Vec::new(), Vec::new(), Vec::new());
        for ((value, kind), view) in
            segments.iter().flat_map(Segment::results).zip(op.output_kinds()).zip(views)
        {
            let output = if let Output::Whole = kind { Operand { value, view } } else { to.fresh(&view) };
            results.push(output.value);
            match kind {
                Output::Whole => {}
                Output::Parts(sum) => sums.push((sum, output, value)),
                Output::Norms => norms.push((value, output)),
            }
        }
        to.push_into(op, reads.into_iter().map(|(value, view)| Operand { value, view }).collect(), &results)?;
        sums.into_iter().try_for_each(|(sum, parts, value)| to.push_into(sum, vec![parts], &[value]))?;
        Ok(norms)
    }
}

/// Nodes, the first of which is a matmul, and the segment that has all their results.
#[derive(Clone)]
struct Group {
    members: Vec<usize>,
    segment: Segment,
    /// The time of its matmuls as they are.
    matmuls: f64,
}

struct Planner<'a> {
    graph: &'a Regrouping,
    hopper: Hopper,
    /// The gradients that clipping would read once more for their norm.
    normed: &'a FxHashMap<ValueId, View>,
}

pub(super) fn run(list: List, hopper: Hopper) -> Result<List> {
    let is_matmul = |node: &Node| {
        let is_large = || hopper.is_forced || node.call.cost().flops >= FEWEST_FLOPS;
        (node.call.op_as::<Matmul>().is_some() || node.call.op_as::<FusedMatmul>().is_some()) && is_large()
    };
    if !list.nodes.iter().any(is_matmul) {
        return Ok(list);
    }
    // The first input of a norm is a factor.
    let norm_inputs = list
        .nodes
        .iter()
        .filter(|node| node.call.op_as::<Clip>().is_some())
        .flat_map(|node| node.inputs.iter().zip(node.call.inputs()).skip(1));
    let whole = norm_inputs.filter(|&(&value, view)| view.distinct_bytes() == list.values[value].len);
    let normed = FxHashMap::from_iter(whole.map(|(&value, view)| (value, view.clone())));
    let mut norms = FxHashMap::default();
    let list = regroup(list, is_matmul, |graph, index| {
        let Some((members, segments)) = (Planner { graph, hopper, normed: &normed }).launch(index) else {
            return Ok(());
        };
        graph.join(&members, |to| hopper.emit(to, &segments).map(|own| norms.extend(own)))
    })?;
    if norms.is_empty() {
        return Ok(list);
    }
    rewrite(list, |graph, node| {
        let Some(op) = node.call.op_as::<Clip>() else { return graph.keep(node) };
        let mut operands = node.operands();
        for operand in operands.iter_mut().skip(1).filter(|own| normed.get(&own.value) == Some(&own.view)) {
            *operand = norms.get(&operand.value).unwrap_or(operand).clone();
        }
        graph.emit(&node).push_into(*op, operands, &node.results)
    })
}

impl Planner<'_> {
    /// The nodes and the segments of the launch that starts with node `index`, if one gains.
    fn launch(&self, index: usize) -> Option<(Vec<usize>, Vec<Segment>)> {
        let first = self.grown(self.seed(index)?);
        let apart = |group: &Group| self.apart(group).min(self.together(group).unwrap_or(f64::MAX));
        // Of those that share the right operand, only weights' gradients merge. Chunks of rows are apart to save memory.
        let is_weight_gradient = first.segment.operands()[0].1.strides()[1] == 1;
        for side in 0..=usize::from(is_weight_gradient) {
            let (shared, mut members) = (first.segment.operands()[side], first.members.clone());
            let (mut segments, mut time) = (vec![self.finished(&first)], apart(&first));
            let seeds = self.graph.uses_after(shared.0, index).filter_map(|index| self.seed(index));
            for group in seeds.filter(|own| own.segment.operands()[side] == shared).map(|own| self.grown(own))
            {
                let (all, both) = (
                    [&members[..], &group.members].concat(),
                    [&segments[..], &[self.finished(&group)]].concat(),
                );
                if self.graph.are_apart(&members, &group.members)
                    && self.graph.can_join(&all)
                    && self.hopper.time(&both).is_some()
                {
                    (members, segments, time) = (all, both, time + apart(&group));
                }
            }
            if segments.len() > 1 && (self.hopper.is_forced || self.hopper.time(&segments)? < time) {
                return Some((members, segments));
            }
        }
        let gains = self.hopper.is_forced || self.together(&first)? < self.apart(&first);
        gains.then(|| (first.members.clone(), vec![self.finished(&first)]))
    }

    fn seed(&self, index: usize) -> Option<Group> {
        let node = self.graph.free(index)?;
        let segment = Segment::of(node.member()).filter(|own| self.hopper.is_large(own))?;
        let own = self.hopper.time(std::slice::from_ref(&segment))?;
        let library = || Some(LAUNCH + segment.library_microseconds(self.hopper.multiprocessors)?);
        let matmuls = if node.call.op_as::<Matmul>().is_some() { library()? } else { own };
        Some(Group { members: vec![index], segment, matmuls })
    }

    fn grown(&self, mut group: Group) -> Group {
        for position in 0.. {
            let Some(value) = group.segment.results().nth(position) else { break };
            let loss = |group: &Group| Some(self.together(group)? - self.apart(group));
            let gains = |grown: &Group| {
                loss(grown).is_some_and(|new| self.hopper.is_forced || Some(new) < loss(&group))
            };
            group = self.with_readers(&group, value).filter(gains).unwrap_or(group);
        }
        group
    }

    /// With all the expressions that read `value`, or none of them: one that stays outside reads it from memory anyway, and
    /// the others then fuse with that one.
    fn with_readers(&self, group: &Group, value: ValueId) -> Option<Group> {
        let (graph, first, mut grown) = (self.graph, group.members[0], group.clone());
        for &index in graph.uses(value) {
            let is_expression = |node: &&Node| {
                node.call.op_as::<Elementwise>().is_some()
                    && node.region.phase == graph.node(first).region.phase
            };
            let Some(node) =
                graph.free(index).filter(is_expression).filter(|_| !grown.members.contains(&index))
            else {
                continue;
            };
            graph.may_join(index, first).then_some(())?;
            for writer in node.inputs.iter().filter_map(|&value| graph.writer(value)) {
                let is_other = graph.may_join(writer, first) && graph.are_apart(&grown.members, &[writer]);
                let Some(other) = is_other.then(|| self.seed(writer)).flatten() else { continue };
                if let Some(gated) = grown.segment.beside(&other.segment) {
                    (grown.segment, grown.matmuls) = (gated, grown.matmuls + other.matmuls);
                    grown.members.push(writer);
                }
            }
            grown.segment = grown.segment.then(node.member())?;
            grown.members.push(index);
        }
        (grown.members.len() > group.members.len() && graph.can_join(&grown.members)).then_some(grown)
    }

    /// The segment with only the results that are read outside the group, and the norms of gradients among them.
    fn finished(&self, Group { members, segment, .. }: &Group) -> Segment {
        let needed =
            segment.keeping(|value| self.graph.uses(value).iter().any(|reader| !members.contains(reader)));
        let normed = needed.results().filter(|value| self.normed.contains_key(value));
        normed.fold(needed.clone(), |own, value| own.with_norms(value).unwrap_or(own))
    }

    fn together(&self, group: &Group) -> Option<f64> {
        self.hopper.time(&[self.finished(group)])
    }

    /// The time of the members as they are.
    fn apart(&self, Group { members, segment, matmuls }: &Group) -> f64 {
        let reduces = |index: &usize| {
            let op = self.graph.free(*index).and_then(|node| node.call.op_as::<Elementwise>());
            !members.contains(index) && op.is_some_and(Elementwise::reduces)
        };
        let time = |node: &Node| match self.graph.uses(node.results[0]).iter().any(reduces) {
            // It would be a part of the reduction's kernel, which then reads one operand more.
            true => node.call.outputs()[0].byte_end() as f64 / BYTES,
            false => LAUNCH + node.call.cost().bytes as f64 / BYTES,
        };
        let nodes = members.iter().map(|&index| self.graph.node(index));
        let normed: usize =
            segment.results().filter_map(|value| self.normed.get(&value)).map(View::distinct_bytes).sum();
        matmuls
            + normed as f64 / BYTES
            + nodes.filter(|node| node.call.op_as::<Elementwise>().is_some()).map(time).sum::<f64>()
    }
}
