//! Gives a list's nodes their plans and streams, and its values their places in the arena.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use hotloop_hl::{Result, Stream};
use hotloop_kernels::{Call, Prepared, Tuning, View};
use rustc_hash::{FxHashMap, FxHashSet};

use super::arena::{Block, lay_out};
use super::list::{List, Node};
use super::lower::{Lowered, lower};
use super::passes::{Pass, Passes};
use super::streams::{self, Slot};
use crate::Modes;

#[derive(Clone, Copy)]
pub(super) struct Placer<'a> {
    pub stream: &'a Stream,
    pub tuning: Tuning,
    pub side_streams: usize,
}

pub(super) struct Placement {
    pub lowered: Lowered,
    /// One of each for each node.
    pub prepared: Vec<Prepared>,
    pub slots: Vec<Slot>,
    /// One of each for each value, and then for each node's workspace.
    pub blocks: Vec<Block>,
    pub offsets: Vec<usize>,
    /// Of the arena.
    pub len: usize,
}

impl<'a> Placer<'a> {
    pub fn new(stream: &'a Stream, passes: Passes) -> Placer<'a> {
        let tuning = match (passes.has(Pass::Tuning), Modes::current().deterministic) {
            (false, _) => Tuning::Off,
            (true, true) => Tuning::BitEqual,
            (true, false) => Tuning::Any,
        };
        let side_streams = if passes.has(Pass::Streams) { streams::SIDE_STREAMS } else { 0 };
        Placer { stream, tuning, side_streams }
    }

    pub fn place(self, list: List) -> Result<Placement> {
        let mut lowered = lower(list)?;
        let mut prepared = prepare_all(&lowered.list.nodes, self.stream, self.tuning)?;
        let slots = streams::arrange(&mut lowered, &mut prepared, self.side_streams);
        let blocks = blocks(&lowered, &prepared, &slots);
        let (offsets, len) = lay_out(&blocks)?;
        Ok(Placement { lowered, prepared, slots, blocks, offsets, len })
    }
}

impl Placement {
    /// The node at which the most bytes are in use.
    pub fn peak(&self) -> usize {
        let levels = levels(&self.blocks, self.prepared.len());
        (0..levels.len()).max_by_key(|&node| levels[node]).unwrap_or(0)
    }
}

/// The bytes of `blocks` that are in use at each of so many `nodes`.
pub(super) fn levels<'a>(blocks: impl IntoIterator<Item = &'a Block>, nodes: usize) -> Vec<usize> {
    let mut changes = vec![0isize; nodes + 2];
    for block in blocks {
        changes[block.first] += block.len as isize;
        changes[block.last + 1] -= block.len as isize;
    }
    let levels = changes[..nodes].iter().scan(0, |level, change| {
        *level += change;
        Some(*level as usize)
    });
    levels.collect()
}

/// Prepares each node. For a GPU that means compiling, which several threads do at once.
fn prepare_all<'a>(nodes: &'a [Node], stream: &Stream, tuning: Tuning) -> Result<Vec<Prepared>> {
    let (next, mut order) = (AtomicUsize::new(0), Vec::from_iter(0..nodes.len()));
    if stream.gpu().is_some() {
        // The first of each kind go first. Otherwise all threads would wait for one layer's slow kernel, and the next
        // slow one would start only after it.
        let mut seen = FxHashSet::default();
        let kind = |call: &'a Call| (call.op().name(), Vec::from_iter(call.inputs().iter().map(View::shape)));
        order.sort_by_cached_key(|&index| !seen.insert(kind(&nodes[index].call)));
    }
    let slots = Vec::from_iter(nodes.iter().map(|_| OnceLock::<Result<Prepared>>::new()));
    let work = || {
        // The first node with each interned call, which is known by the address of its views.
        let mut firsts = FxHashMap::default();
        while let Some(&index) = order.get(next.fetch_add(1, Ordering::Relaxed)) {
            let call = &nodes[index].call;
            let first = &slots[*firsts.entry(call.inputs().as_ptr()).or_insert(index)];
            let shared = first.get().and_then(|first| first.as_ref().ok()?.shared());
            slots[index].get_or_init(|| shared.map_or_else(|| call.clone().prepare(stream, tuning), Ok));
        }
    };
    let threads = stream.gpu().map_or(1, |_| hotloop_hl::cpu_threads().min(nodes.len() / 2));
    std::thread::scope(|scope| {
        (1..threads).for_each(|_| drop(std::thread::Builder::new().spawn_scoped(scope, work)));
        work();
    });
    slots.into_iter().filter_map(OnceLock::into_inner).collect()
}

/// A block for each value, empty unless it is the first in a place of the arena; then one for each workspace.
fn blocks(lowered @ Lowered { list, homes }: &Lowered, prepared: &[Prepared], slots: &[Slot]) -> Vec<Block> {
    let mut blocks = vec![Block { len: 0, first: 0, last: 0 }; list.values.len()];
    let until = |index: usize| slots.get(index).map_or(index, |slot| slot.until);
    for (index, node) in list.nodes.iter().enumerate() {
        for &value in node.results.iter().filter(|&&value| homes[value] == value) {
            let len = list.values[value].len;
            blocks[value] = Block { len, first: slots[index].needs_from(index, len), last: until(index) };
        }
    }
    for (value, index) in list.readings().filter(|&(value, _)| lowered.buffer(value).is_none()) {
        let block = &mut blocks[homes[value]];
        (block.len, block.last) = (list.values[homes[value]].len, block.last.max(until(index)));
    }
    for (index, len) in prepared.iter().map(Prepared::workspace).enumerate() {
        blocks.push(Block { len, first: slots[index].needs_from(index, len), last: until(index) });
    }
    blocks
}
