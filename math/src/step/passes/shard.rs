//! Decides which all-gathers a step with sharded weights makes, and their order among its other collectives.
//!
//! All ranks must come to the same order, though their shapes, and so all that later passes do, may differ. So it follows
//! from the recorded collectives alone: the forward pass gathers weights as it asks for them, and the backward pass gathers
//! them again in the reverse order, [`AHEAD`] of the gradients that leave.
//!
//! All readers then take the first gather, which moves to the start. The passes after this one thus see what they would
//! without sharding, and round alike. [`prefetch`](super::prefetch) gives each reader its gather in the end.

use std::collections::VecDeque;

use hotloop_kernels::DType;
use hotloop_kernels::ops::collective::Payload;
use rustc_hash::FxHashMap;

use super::overlap::move_up;
use crate::region::Phase;
use crate::step::list::{List, Node, Origin};

/// How many gathers run ahead of the one that is needed. A transformer block has up to 7 matrices, all of which must
/// be there at its start if it is recomputed.
pub(super) const AHEAD: usize = 8;

/// What tells the contents of one gather from another's.
pub(super) type Contents = (u64, usize, DType);

pub(super) fn contents(node: &Node) -> Option<Contents> {
    let &Payload::Weights { tensor, version, .. } = node.payload()? else { return None };
    Some((tensor, version, node.call.inputs()[0].dtype()))
}

/// The weights that one forward pass has asked for.
#[derive(Default)]
struct Asked {
    /// Each gather, and whether the backward pass repeats it. That takes them from the end.
    gathers: Vec<(Node, bool)>,
    /// For each tensor, the earliest of them that is gathered with it: itself, or the first in its checkpoint.
    earliest: FxHashMap<u64, usize>,
    checkpoint_start: usize,
}

impl Asked {
    /// Notes `node`, and returns whether it is needed. A loop finds its weights still there.
    fn add(&mut self, node: &Node) -> bool {
        let Some(&Payload::Weights { tensor, is_read_again, .. }) = node.payload() else { return true };
        let mut recent = self.gathers.iter_mut().rev().take(2 * AHEAD);
        if let Some((_, repeats)) = recent.find(|own| contents(&own.0) == contents(node)) {
            *repeats |= is_read_again;
            return false;
        }
        let before = self.gathers.last().and_then(|own| own.0.region.checkpoint);
        if before.is_none() || before != node.region.checkpoint {
            self.checkpoint_start = self.gathers.len();
        }
        self.earliest.entry(tensor).or_insert(self.checkpoint_start);
        self.gathers.push((node.clone(), is_read_again));
        true
    }

    /// How many gathers may still wait when `node`, a collective that follows the backward pass's start, runs.
    fn may_wait(&self, node: &Node) -> usize {
        match node.payload() {
            Some(Payload::ShardedGradients(tensors)) => {
                let members = tensors.iter().filter_map(|tensor| self.earliest.get(tensor));
                members.min().map_or(usize::MAX, |earliest| earliest.saturating_sub(AHEAD))
            }
            // The backward pass itself may need these.
            Some(Payload::Other | Payload::Factors)
                if matches!(node.region.phase, Phase::Backward | Phase::Collective) =>
            {
                usize::MAX
            }
            _ => 0,
        }
    }

    /// Repeats gathers until only so many `wait`. They go right after the list's last collective.
    fn repeat(&mut self, wait: usize, list: &mut List) {
        let mut repeats = VecDeque::new();
        for (mut node, _) in
            self.gathers.split_off(wait.min(self.gathers.len())).into_iter().filter(|own| own.1)
        {
            node.results[0] = list.add_value(Origin::Node, list.values[node.results[0]].len);
            repeats.push_front(node);
        }
        let place = list.nodes.iter().rposition(|node| node.payload().is_some()).map_or(0, |last| last + 1);
        list.nodes.splice(place..place, repeats);
    }
}

pub(super) fn run(mut list: List) -> List {
    let (mut asked, mut is_in_backward) = (Asked::default(), false);
    let (mut firsts, mut replacements) = (FxHashMap::default(), FxHashMap::default());
    for mut node in std::mem::take(&mut list.nodes) {
        node.inputs.iter_mut().for_each(|value| *value = *replacements.get(value).unwrap_or(value));
        if node.region.phase == Phase::Backward && !std::mem::replace(&mut is_in_backward, true) {
            // The last one has just been read.
            asked.gathers.last_mut().into_iter().for_each(|last| last.1 = false);
        }
        if is_in_backward && node.payload().is_some() {
            asked.repeat(asked.may_wait(&node), &mut list);
        }
        if let Some(contents) = contents(&node) {
            if std::mem::take(&mut is_in_backward) {
                asked = Asked::default();
            }
            let (shard, whole) = *firsts.entry(contents).or_insert((node.inputs[0], node.results[0]));
            node.inputs[0] = shard;
            replacements.insert(node.results[0], whole);
            if !asked.add(&node) {
                continue;
            }
        }
        list.nodes.push(node);
    }
    if is_in_backward {
        asked.repeat(0, &mut list);
    }
    list.roots_mut().for_each(|value| *value = *replacements.get(value).unwrap_or(value));
    list.is_live = false;

    // What casts or pads a shard comes along.
    let (writers, mut moves) =
        (list.uses().writers, Vec::from_iter(list.nodes.iter().map(|own| contents(own).is_some())));
    for (index, node) in list.nodes.iter().enumerate().rev() {
        let is_moved = moves[index];
        for writer in node.inputs.iter().filter_map(|&value| writers.of(value)).filter(|_| is_moved) {
            moves[writer] |= list.nodes[writer].is_pure() && !list.nodes[writer].call.op().can_fault();
        }
    }
    move_up(list, &moves, |node| node.call.op().has_effects())
}
