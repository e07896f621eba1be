//! Gives each reader of sharded weights the gather of them that is nearest to it, and keeps each gather from starting more
//! than [`AHEAD`] before it is needed. So few weights are whole at a time.
//!
//! The order of the collectives stays as [`shard`](super::shard) has made it. Where that puts a gather too late for a reader,
//! an earlier one serves, which costs only memory.

use rustc_hash::FxHashMap;

use super::overlap::anchors;
use super::shard::{AHEAD, contents};
use crate::step::list::{List, Node};

/// Returns for each node the least [anchor](anchors) that it may have.
pub(super) fn plan(list: &mut List, moves: &[bool], keep_order: impl Fn(&Node) -> bool) -> Vec<usize> {
    let (count, mut floors) = (list.nodes.len(), vec![0; list.nodes.len()]);
    // Each gather's node and result. Gathers are numbered by their place here.
    let mut gathers = Vec::new();
    let (mut contents_of, mut alike) = (FxHashMap::default(), FxHashMap::<_, Vec<usize>>::default());
    for (index, node) in list.nodes.iter().enumerate() {
        let Some(own) = contents(node) else { continue };
        contents_of.insert(node.results[0], own);
        alike.entry(own).or_default().push(gathers.len());
        gathers.push((index, node.results[0]));
    }
    if gathers.is_empty() {
        return floors;
    }

    // The node before which each gather must have run, and the latest gather that has been read.
    let (earliest, mut deadlines, mut latest) =
        (anchors(list, moves, &floors, &keep_order), vec![count; gathers.len()], 0);
    let mut read = |value: &mut usize, index: usize| {
        let Some(candidates) = contents_of.get(value).map(|own| &alike[own]) else { return };
        let is_in_time = |&&number: &&usize| match moves.get(index) {
            Some(true) => gathers[number].0 < index,
            _ => earliest[gathers[number].0] <= index,
        };
        let nearest = candidates.iter().filter(is_in_time).rev().min_by_key(|number| number.abs_diff(latest));
        let &number = nearest.expect("the gather that it reads now is in time");
        (*value, latest, deadlines[number]) =
            (gathers[number].1, latest.max(number), deadlines[number].min(index));
    };
    for (index, node) in list.nodes.iter_mut().enumerate() {
        node.inputs.iter_mut().for_each(|value| read(value, index));
    }
    list.roots_mut().for_each(|value| read(value, count));

    // Nor may a gather pass what follows it on the collectives' stream.
    let (mut deadline, mut numbers) = (count, (0..gathers.len()).rev());
    for (index, node) in list.nodes.iter().enumerate().rev().filter(|(_, node)| keep_order(node)) {
        match contents(node).and_then(|_| numbers.next()) {
            Some(number) => {
                (deadline, deadlines[number]) =
                    (deadline.min(deadlines[number]), deadline.min(deadlines[number]))
            }
            None => deadline = deadline.min(index),
        }
    }
    gathers.iter().skip(AHEAD).zip(deadlines).for_each(|(&(index, _), deadline)| floors[index] = deadline);
    floors
}
