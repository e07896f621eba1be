//! Gives matmuls to our own GEMM where a model of the time says that it gains: with the expressions and sums that read
//! their results as its epilogue, two of them as a gated pair, and those that share an operand in one launch.

use hotloop_hl::Result;
use hotloop_kernels::Op;
use hotloop_kernels::ops::elementwise::Elementwise;
use hotloop_kernels::ops::fp8::Quantize;
use hotloop_kernels::ops::matmul::fused::{FusedMatmul, Output, Segment, Summary};
use hotloop_kernels::ops::matmul::{Fp8Matmul, Matmul};
use hotloop_kernels::ops::update::Clip;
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

type Summaries<T> = FxHashMap<(ValueId, Summary), T>;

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

    /// Appends the launch, and what finishes its sums. Returns the summaries that were asked for.
    pub(super) fn emit(self, to: &mut Emitter, segments: &[Segment]) -> Result<Summaries<Operand>> {
        let (op, reads) = FusedMatmul::new(segments, self.multiprocessors, self.tiles);
        let views = op.outputs(&Vec::from_iter(reads.iter().map(|read| read.1.clone())))?;
        let (mut results, mut sums, mut summaries) = (Vec::new(), Vec::new(), Summaries::default());
        for ((value, kind), view) in
            segments.iter().flat_map(Segment::results).zip(op.output_kinds()).zip(views)
        {
            let output = if let Output::Whole = kind { Operand { value, view } } else { to.fresh(&view) };
            results.push(output.value);
            match kind {
                Output::Whole => {}
                Output::Parts(sum) => sums.push((sum, output, value)),
                Output::Summary(summary) => _ = summaries.insert((value, summary), output),
            }
        }
        to.push_into(op, reads.into_iter().map(|(value, view)| Operand { value, view }).collect(), &results)?;
        sums.into_iter().try_for_each(|(sum, parts, value)| to.push_into(sum, vec![parts], &[value]))?;
        Ok(summaries)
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
    /// The bytes of each value that would be read once more for a summary.
    wanted: &'a Summaries<usize>,
}

/// The summaries that `node` can do with: each with the position of the input that it would replace, and of the one that it
/// is of. Clipping takes a gradient's norms for the gradient, and a cast to fp8 takes any maxima.
fn summaries_for(node: &Node) -> Vec<(Summary, usize, usize)> {
    if node.call.op_as::<Clip>().is_some() {
        // The first input is a factor.
        return (1..node.inputs.len()).map(|position| (Summary::Norms, position, position)).collect();
    }
    let is_cast = node.call.op_as::<Quantize>().is_some() && Quantize::maxima(node.call.inputs()).is_some();
    Vec::from_iter(is_cast.then_some((Summary::Maxima, 1, 0)))
}

pub(super) fn is_matmul(Node { call, .. }: &Node) -> bool {
    call.op_as::<Matmul>().is_some()
        || call.op_as::<FusedMatmul>().is_some()
        || call.op_as::<Fp8Matmul>().is_some()
}

pub(super) fn run(list: List, hopper: Hopper) -> Result<List> {
    let starts = |node: &Node| {
        let is_large = || hopper.is_forced || node.call.cost().flops >= FEWEST_FLOPS;
        is_matmul(node) && is_large()
    };
    if !list.nodes.iter().any(starts) {
        return Ok(list);
    }
    let lens = Vec::from_iter(list.values.iter().map(|value| value.len));
    // Only a summary of the whole value stands for what a node reads.
    let requests = |node: &Node| {
        let mut all = summaries_for(node);
        all.retain(|&(_, _, of)| lens.get(node.inputs[of]) == Some(&node.call.inputs()[of].distinct_bytes()));
        Vec::from_iter(all.into_iter().map(|(summary, position, of)| ((node.inputs[of], summary), position)))
    };
    let wanted =
        Summaries::from_iter(list.nodes.iter().flat_map(requests).map(|(key, _)| (key, lens[key.0])));
    let mut found = Summaries::default();
    let list = regroup(list, starts, |graph, index| {
        let Some((members, segments)) = (Planner { graph, hopper, wanted: &wanted }).launch(index) else {
            return Ok(());
        };
        graph.join(&members, |to| hopper.emit(to, &segments).map(|own| found.extend(own)))
    })?;
    if found.is_empty() {
        return Ok(list);
    }
    rewrite(list, |graph, node| {
        let (requests, mut operands) = (requests(&node), node.operands());
        if !requests.iter().any(|(key, _)| found.contains_key(key)) {
            return graph.keep(node);
        }
        for (key, position) in requests {
            operands[position] = found.get(&key).unwrap_or(&operands[position]).clone();
        }
        graph.emit(&node).repeat_into(operands, &node.results)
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
        let matmuls = if node.call.op_as::<FusedMatmul>().is_some() { own } else { library()? };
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
            let is_new = |node: &&Node| !grown.members.contains(&index) && !self.finds_maxima(node);
            let Some(node) = graph.free(index).filter(is_expression).filter(is_new) else {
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

    /// Whether `node` only finds the maxima for a cast, so that a summary makes it needless.
    fn finds_maxima(&self, node: &Node) -> bool {
        let Some(&[reader]) = node.results.first().map(|&value| self.graph.uses(value)) else { return false };
        self.graph.free(reader).is_some_and(|cast| {
            cast.call.op_as::<Quantize>().is_some()
                && cast.inputs[..] == [&node.inputs[..], &node.results].concat()
        })
    }

    /// The summaries that are wanted of the results of `segment`, with the bytes that each spares.
    fn summaries(&self, segment: &Segment) -> impl Iterator<Item = (ValueId, Summary, usize)> {
        let all =
            segment.results().flat_map(|value| [Summary::Norms, Summary::Maxima].map(|own| (value, own)));
        all.filter_map(|key| Some((key.0, key.1, *self.wanted.get(&key)?)))
    }

    /// The segment with only the results that are read outside the group, and their summaries.
    fn finished(&self, Group { members, segment, .. }: &Group) -> Segment {
        let needed =
            segment.keeping(|value| self.graph.uses(value).iter().any(|reader| !members.contains(reader)));
        self.summaries(&needed)
            .fold(needed.clone(), |own, (value, summary, _)| own.with_summary(value, summary).unwrap_or(own))
    }

    fn together(&self, group: &Group) -> Option<f64> {
        self.hopper.time(&[self.finished(group)])
    }

    /// The time of the members as they are.
    fn apart(&self, Group { members, segment, matmuls }: &Group) -> f64 {
        let reduces = |index: &usize| {
            let node = self.graph.free(*index).filter(|node| !self.finds_maxima(node));
            let op = node.and_then(|node| node.call.op_as::<Elementwise>());
            !members.contains(index) && op.is_some_and(Elementwise::reduces)
        };
        let time = |node: &Node| match self.graph.uses(node.results[0]).iter().any(reduces) {
            // It would be a part of the reduction's kernel, which then reads one operand more.
            true => node.call.outputs()[0].byte_end() as f64 / BYTES,
            false => LAUNCH + node.call.cost().bytes as f64 / BYTES,
        };
        let nodes = members.iter().map(|&index| self.graph.node(index));
        // An expression's kernel would find the maxima of its result as it goes.
        let is_matmuls = |value| self.graph.writer(value).is_some_and(|own| is_matmul(self.graph.node(own)));
        let spared =
            self.summaries(segment).filter(|&(value, own, _)| own == Summary::Norms || is_matmuls(value));
        matmuls
            + spared.map(|own| own.2).sum::<usize>() as f64 / BYTES
            + nodes.filter(|node| node.call.op_as::<Elementwise>().is_some()).map(time).sum::<f64>()
    }
}
