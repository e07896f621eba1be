//! Makes one kernel of neighbouring elementwise operations, with their row reductions and column sums.
//!
//! Fusing leaves a value stored when it has several readers or passes through a reduction. Here its readers
//! take it from registers, and operations that read the same large value read it once.

use std::collections::VecDeque;

use hotloop_hl::Result;
use hotloop_hl::cuda::Target;
use hotloop_kernels::ops::elementwise::Elementwise;
use hotloop_kernels::ops::elementwise::fused::FusedReduction;
use rustc_hash::FxHashSet;

use crate::region::Phase;
use crate::step::list::{Emitter, List, Node, Operand, ValueId};

/// How many nodes after a group's last are looked at.
const REACH: usize = 24;
const LONG_SUM: usize = 8 << 20;

pub(super) fn run(mut list: List, target: Option<Target>) -> Result<List> {
    let mut reads = vec![0usize; list.values.len()];
    list.readings().for_each(|(value, _)| reads[value] += 1);
    // Nodes that have been found to begin no group are not tried again.
    let mut pending: VecDeque<(Node, bool)> = list.nodes.drain(..).map(|node| (node, true)).collect();
    while let Some((_, is_open)) = pending.front() {
        let group = is_open.then(|| grow(pending.make_contiguous(), &reads, target)).flatten();
        let Some((fused, roles)) = group else {
            list.nodes.extend(pending.pop_front().map(|(node, _)| node));
            continue;
        };
        let mut by_role: [Vec<(Node, bool)>; 3] = Default::default();
        pending.drain(..roles.len()).zip(roles).for_each(|(node, role)| by_role[role as usize].push(node));
        let [before, members, after] = by_role;
        let first = list.nodes.len();
        // A node belongs to one checkpoint. A group is cut only now, so that checkpoints change the order of no sum.
        let checkpoint = |(node, _): &(Node, bool)| {
            node.region.checkpoint.filter(|_| node.region.phase != Phase::Backward)
        };
        if members.iter().all(|member| checkpoint(member) == checkpoint(&members[0])) {
            emit(Emitter { list: &mut list, like: &members[0].0 }, fused)?;
        } else {
            for run in members.chunk_by(|a, b| checkpoint(a) == checkpoint(b)) {
                let part = join(&Vec::from_iter(run.iter().map(|own| &own.0)), &reads, target, Some(&fused));
                emit(Emitter { list: &mut list, like: &run[0].0 }, part.expect("a part of a group fits"))?;
            }
        }
        let emitted = list.nodes.drain(first..).map(|node| (node, false));
        before.into_iter().chain(emitted).chain(after).rev().for_each(|node| pending.push_front(node));
    }
    Ok(list)
}

/// Where a node between a group's first and last goes.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    Before,
    Member,
    After,
}

/// The group that begins with the first of `nodes`, and the role of each node up to its last.
fn grow(
    nodes: &[(Node, bool)],
    reads: &[usize],
    target: Option<Target>,
) -> Option<(FusedReduction, Vec<Role>)> {
    let seed = &nodes[0].0;
    seed.call.op_as::<Elementwise>()?;
    let (mut members, mut roles, mut best) = (vec![seed], vec![Role::Member], None);
    // The results of the members, and of the nodes that must follow them.
    let (mut own, mut late): (FxHashSet<ValueId>, FxHashSet<ValueId>) =
        (seed.results.iter().copied().collect(), FxHashSet::default());
    // Whether no other expression has been passed, whose own kernel might take a sum in for nothing.
    let (mut len, mut is_adjacent) = (1, true);
    for (node, _) in &nodes[1..] {
        // A collective is never passed: it should start as early as it can.
        if roles.len() - len == REACH
            || node.call.op().has_effects()
            || node.region.phase != seed.region.phase
        {
            break;
        }
        let [is_fed, is_late] =
            [&own, &late].map(|values| node.inputs.iter().any(|value| values.contains(value)));
        let is_near = node.call.op_as::<Elementwise>().is_some()
            && (is_fed
                || members.iter().any(|member| share_an_input(member, node))
                || is_adjacent && are_twin_sums(seed, node));
        let joined = || join(&[&members[..], &[node]].concat(), reads, target, None);
        if let Some(fused) = (!is_late && is_near).then(joined).flatten() {
            own.extend(&node.results);
            roles.push(Role::Member);
            members.push(node);
            (best, len) = (Some(fused), roles.len());
        } else if is_fed || is_late {
            late.extend(&node.results);
            roles.push(Role::After);
        } else {
            roles.push(Role::Before);
        }
        is_adjacent &= len == roles.len() || node.call.op_as::<Elementwise>().is_none();
    }
    roles.truncate(len);
    // A long column sum is faster in this form even by itself.
    let (read, sums) = (seed.call.cost().bytes as usize, seed.call.outputs()[0].len());
    let is_long = read >= LONG_SUM.max(sums.saturating_mul(1024));
    if best.is_none() && is_long {
        best = join(&members, reads, target, None).filter(|fused| fused.sum_parts().is_some());
    }
    best.map(|fused| (fused, roles))
}

/// Whether both only sum large values of one shape, as the gradients of Q's, K's and V's biases do.
fn are_twin_sums(a: &Node, b: &Node) -> bool {
    let is_sum = a.call.op_as::<Elementwise>().is_some_and(|op| op.summed_axes().is_some());
    is_sum && a.call == b.call && a.call.inputs()[0].distinct_bytes() >= LONG_SUM / 8
}

/// Whether both read the same value, and neither repeats its elements.
fn share_an_input(a: &Node, b: &Node) -> bool {
    fn whole(node: &Node) -> impl Iterator<Item = ValueId> {
        let inputs = node.inputs.iter().zip(node.call.inputs());
        inputs
            .filter(|(_, view)| view.distinct_bytes() == view.len() * view.dtype().size())
            .map(|input| *input.0)
    }
    a.inputs.iter().any(|value| b.inputs.contains(value))
        && whole(a).any(|value| whole(b).any(|other| other == value))
}

fn join(
    nodes: &[&Node],
    reads: &[usize],
    target: Option<Target>,
    whole: Option<&FusedReduction>,
) -> Option<FusedReduction> {
    let members = nodes.iter().map(|node| node.member());
    let inside =
        |value: ValueId| nodes.iter().flat_map(|node| &node.inputs).filter(|&&input| input == value).count();
    FusedReduction::new(&Vec::from_iter(members), |value| reads[value] > inside(value), target, whole)
}

fn emit(mut to: Emitter, fused: FusedReduction) -> Result<()> {
    let inputs = fused.inputs().map(|(value, view)| Operand { value, view: view.clone() }).collect();
    let (mut results, sums, fused) = (Vec::from_iter(fused.stored()), fused.sum_parts(), fused.renumbered());
    let Some((op, view, values)) = sums else { return to.push_into(fused, inputs, &results) };
    let parts = to.fresh(&view);
    results.push(parts.value);
    to.push_into(fused, inputs, &results)?;
    to.push_into(op, vec![parts], &values)
}
