//! Runs the lookups that one line of code makes in many tables as one operation, and likewise the sorts and the sums of their
//! gradients. By itself, each is too small to fill a GPU.

use hotloop_hl::Result;
use hotloop_kernels::Op;
use hotloop_kernels::ops::gather::{GatherRows, ScatterAddRows, SortIndices};
use rustc_hash::FxHashSet;

use crate::step::list::{Emitter, List, Node, ValueId};
use crate::step::regroup::REACH;

/// What a member may move, beyond which it fills a GPU; and what a batch may, which all has to exist at once.
const LARGEST: usize = 32 << 20;
const MOST_BYTES: usize = 128 << 20;

pub(super) fn run(list: List) -> Result<List> {
    let list = batched(list, |_: &[&GatherRows]| GatherRows)?;
    let list = batched(list, |all: &[&SortIndices]| SortIndices {
        rows: all.iter().flat_map(|own| own.rows.iter().copied()).collect(),
    })?;
    batched(list, |all: &[&ScatterAddRows]| ScatterAddRows {
        rows: all.iter().flat_map(|own| own.rows.iter().copied()).collect(),
        onto: false,
    })
}

/// Nodes that wait for more of their kind.
#[derive(Default)]
struct Batch {
    members: Vec<Node>,
    /// The nodes since the first member that have to follow the members.
    readers: Vec<Node>,
    /// The results of both.
    results: FxHashSet<ValueId>,
    bytes: usize,
    /// The nodes since the last member.
    distance: usize,
}

/// The bytes of a node's results and of its rows to add. A table that is looked up in exists anyway.
fn bytes(Node { call, .. }: &Node) -> usize {
    let values = call.op_as::<ScatterAddRows>().map(|_| &call.inputs()[0]);
    call.outputs().iter().chain(values).map(|view| view.distinct_bytes()).sum()
}

/// `join` gives the operation that has the inputs and the outputs of several, in order.
fn batched<O: Op>(mut list: List, join: fn(&[&O]) -> O) -> Result<List> {
    let is_member = |node: &Node| {
        node.call.op_as::<O>().is_some()
            && node.is_pure()
            && bytes(node) <= LARGEST
            && node.call.inputs().iter().all(|view| !view.is_empty())
    };
    if list.nodes.iter().filter(|node| is_member(node)).count() < 2 {
        return Ok(list);
    }
    let mut batch = Batch::default();
    for node in std::mem::take(&mut list.nodes) {
        let reads = |batch: &Batch| node.inputs.iter().any(|value| batch.results.contains(value));
        let ends = batch.members.first().is_some_and(|first| {
            // An error names the line of the call that met it.
            let is_alike = || {
                first.call.caller() == node.call.caller()
                    && first.region.checkpoint == node.region.checkpoint
                    && first.call.inputs()[0].dtype() == node.call.inputs()[0].dtype()
            };
            !node.is_pure()
                || node.region.phase != first.region.phase
                || batch.distance == REACH
                || is_member(&node)
                    && (reads(&batch) || !is_alike() || batch.bytes + bytes(&node) > MOST_BYTES)
        });
        if ends {
            std::mem::take(&mut batch).finish(&mut list, join)?;
        }
        batch.distance += 1;
        if is_member(&node) {
            (batch.bytes, batch.distance) = (batch.bytes + bytes(&node), 0);
            batch.results.extend(&node.results);
            batch.members.push(node);
        } else if reads(&batch) {
            batch.results.extend(&node.results);
            batch.readers.push(node);
        } else {
            list.nodes.push(node);
        }
    }
    batch.finish(&mut list, join)?;
    Ok(list)
}

impl Batch {
    fn finish<O: Op>(self, list: &mut List, join: fn(&[&O]) -> O) -> Result<()> {
        let Batch { members, readers, .. } = self;
        if let [like, _, ..] = &members[..] {
            let op = join(&Vec::from_iter(members.iter().filter_map(|node| node.call.op_as())));
            let results = Vec::from_iter(members.iter().flat_map(|node| node.results.iter().copied()));
            Emitter { list, like }.push_into(
                op,
                members.iter().flat_map(Node::operands).collect(),
                &results,
            )?;
        } else {
            list.nodes.extend(members);
        }
        list.nodes.extend(readers);
        Ok(())
    }
}
