//! Activation checkpointing (rematerialisation): the backward pass computes again what a checkpointed closure made,
//! so that those values need not live from one pass to the other.
//!
//! The repeated operations have the same operands and random offsets, so they give the same bits.

use hotloop_hl::Result;
use rustc_hash::FxHashMap;

use crate::region::{ACROSS_CHECKPOINTS, Phase};
use crate::step::list::{List, Node, Origin, ValueId};
use crate::step::rewrite::{Rewriter, rewrite};

/// The values that are to be computed again, and the new value of each that has been.
#[derive(Default)]
struct Dropped(FxHashMap<ValueId, Option<ValueId>>);

pub(super) fn run(list: List) -> Result<List> {
    let mut dropped = Dropped::default();
    rewrite(list, |graph, mut node| {
        if node.region.phase == Phase::Backward {
            for value in &mut node.inputs {
                *value = dropped.again(graph, *value)?;
            }
        } else if node.region.checkpoint.is_some_and(|own| own != ACROSS_CHECKPOINTS) && node.is_pure() {
            let is_inside = |reader: &Node| {
                [node.region.checkpoint, Some(ACROSS_CHECKPOINTS)].contains(&reader.region.checkpoint)
                    || reader.region.phase == Phase::Backward
            };
            // What leaves the closure is kept, since it is where the next one starts from.
            let stays_inside = |value: &&ValueId| {
                graph.uses(**value).iter().all(|&reader| graph.pending(reader).is_some_and(is_inside))
            };
            dropped.0.extend(node.results.iter().filter(stays_inside).map(|&value| (value, None)));
        }
        graph.keep(node)
    })
}

impl Dropped {
    fn is_due(&self, value: &ValueId) -> bool {
        self.0.get(value) == Some(&None)
    }

    fn latest(&self, value: ValueId) -> ValueId {
        self.0.get(&value).copied().flatten().unwrap_or(value)
    }

    /// Emits what it takes to have `wanted` again, and returns the new value.
    fn again(&mut self, graph: &mut Rewriter, wanted: ValueId) -> Result<ValueId> {
        // A stack of our own, since a closure can be any length.
        let mut stack = Vec::from_iter(Some(wanted).filter(|value| self.is_due(value)));
        while let Some(writer) = stack.last().and_then(|&value| graph.writer(value)) {
            if let Some(&operand) = writer.inputs.iter().find(|operand| self.is_due(operand)) {
                stack.push(operand);
                continue;
            }
            let mut node = writer.clone();
            node.region.phase = Phase::Backward;
            node.inputs.iter_mut().for_each(|operand| *operand = self.latest(*operand));
            for result in &mut node.results {
                let len = graph.list().values[*result].len;
                let new = graph.list().add_value(Origin::Node, len);
                self.0.insert(std::mem::replace(result, new), Some(new));
            }
            graph.keep(node)?;
            stack.pop();
        }
        Ok(self.latest(wanted))
    }
}
