//! Makes one GEMM of a sum of matmuls, whose inner axes then run on one after the other: a LoRA update with the large
//! matmul beside it, or the input's gradient through Q, K and V.

use hotloop_hl::Result;
use hotloop_kernels::ops::elementwise::{Builder, Elementwise};
use hotloop_kernels::ops::matmul::Matmul;
use hotloop_kernels::ops::matmul::fused::{Pair, Segment};
use hotloop_kernels::{DType, View};
use rustc_hash::FxHashMap;

use super::gemm::Hopper;
use crate::region::Region;
use crate::step::list::{List, Node, Operand, ValueId};
use crate::step::regroup::REACH;
use crate::step::rewrite::rewrite;

const MOST_EXTRAS: usize = 4;

/// What a value is the sum of.
struct Sum {
    /// The longest first.
    matmuls: Vec<(Node, Pair)>,
    /// They broadcast to the product's shape.
    extras: Vec<Operand>,
    /// The number of its first node.
    since: usize,
}

pub(super) fn run(list: List, hopper: Hopper) -> Result<List> {
    let (mut sums, mut index) = (FxHashMap::<ValueId, Sum>::default(), 0);
    rewrite(list, |graph, node| {
        index += 1;
        let mut parts = Vec::new();
        if is_addition(&node) {
            let take = |input: Operand| {
                sums.remove(&input.value).filter(|sum| index - sum.since <= REACH).ok_or(input)
            };
            parts.extend(node.operands().into_iter().map(take));
        }
        let Some(mut sum) = Sum::of_matmul(&node, index).or_else(|| Sum::of_parts(parts, &node)) else {
            return graph.keep(node);
        };
        sum.matmuls.sort_by_key(|(_, pair)| std::cmp::Reverse(pair.inner()));
        let (result, is_merged) = (node.results[0], sum.matmuls.len() > 1);
        let segment = is_merged.then(|| sum.segment(&node)).flatten();
        let segment = segment.filter(|own| hopper.time(std::slice::from_ref(own)).is_some());
        // What it stands for is left dead.
        match segment.as_ref().filter(|own| hopper.is_large(own)) {
            Some(segment) => {
                let regions = sum.matmuls.iter().map(|own| own.0.region);
                let region = Region::of_all([node.region].into_iter().chain(regions));
                hopper.emit(
                    &mut graph.emit(&Node { region, ..sum.matmuls[0].0.clone() }),
                    std::slice::from_ref(segment),
                )?;
            }
            None => graph.keep(node)?,
        }
        if graph.uses(result).len() == 1 && (segment.is_some() || !is_merged) {
            sums.insert(result, sum);
        }
        Ok(())
    })
}

/// Whether `node` adds two different floats, which lie in memory as its result does.
pub(super) fn is_addition(Node { call, inputs, .. }: &Node) -> bool {
    let (Some(op), [a, b], [result]) = (call.op_as::<Elementwise>(), call.inputs(), call.outputs()) else {
        return false;
    };
    let is_alike = |view: &View| view.dtype().is_float() && view.offset() == 0 && view.has_layout_of(result);
    let builder = Builder::new();
    let is_sum =
        || op.is_plainly(&builder, builder.input(0, a.dtype()) + builder.input(1, b.dtype()), result.dtype());
    inputs[0] != inputs[1] && [a, b, result].into_iter().all(is_alike) && is_sum()
}

impl Sum {
    /// A matmul in 16 bits or fp8 that at most adds a bias.
    fn of_matmul(node: &Node, since: usize) -> Option<Sum> {
        let ((pair, first), call) = (Pair::of(node.member())?, &node.call);
        let is_narrow = call.inputs()[0].dtype() != DType::F32 && call.outputs()[0].shape()[0] == 1;
        let is_plain = is_narrow && call.op_as::<Matmul>().is_none_or(|op| op.only_adds(call));
        let extras = node.operands().split_off(first);
        is_plain.then(|| Sum { matmuls: vec![(node.clone(), pair)], extras, since })
    }

    /// The sum of other sums and of operands, which `addition` adds.
    fn of_parts(parts: Vec<Result<Sum, Operand>>, addition: &Node) -> Option<Sum> {
        let first = parts.iter().find_map(|part| part.as_ref().ok())?;
        let (product, since) = (first.matmuls[0].0.call.outputs()[0].clone(), first.since);
        let mut all = Sum { matmuls: Vec::new(), extras: Vec::new(), since };
        for part in parts {
            match part {
                Ok(Sum { matmuls, extras, since }) => {
                    all.since = all.since.min(since);
                    all.matmuls.extend(matmuls);
                    all.extras.extend(extras);
                }
                Err(Operand { value, view }) => {
                    all.extras
                        .push(Operand { value, view: View::dense(view.dtype(), product.shape()).ok()? });
                }
            }
        }
        let is_alike = |(own, _): &(Node, Pair)| {
            own.call.outputs()[0] == product && own.region.phase == addition.region.phase
        };
        let fits = addition.call.outputs()[0].len() == product.len() && all.extras.len() <= MOST_EXTRAS;
        (fits && all.matmuls.iter().all(is_alike)).then_some(all)
    }

    /// The segment that writes `addition`'s result.
    fn segment(&self, addition: &Node) -> Option<Segment> {
        let extras = self.extras.iter().map(|extra| extra.view.dtype());
        let op = Matmul::summing(extras, addition.call.outputs()[0].dtype(), false);
        let extras = Vec::from_iter(self.extras.iter().map(|extra| (extra.value, extra.view.clone())));
        let mut pairs = self.matmuls.iter().map(|own| own.1.clone());
        Segment::new(pairs.next()?, &op, &extras, &addition.results)?.plus(pairs)
    }
}
