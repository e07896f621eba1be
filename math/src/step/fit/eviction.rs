//! Chooses what to compute again, so that a list stays within a budget of bytes.
//!
//! It plays the list through. Whenever the budget would be passed, it evicts the value that is cheapest to get back for
//! its size, and repeats that value's operation when it is next read. That is dynamic tensor rematerialization (Kirisame
//! et al., 2021), done at compile time, where each value's next use is known.

use std::collections::{BTreeSet, VecDeque};

use rustc_hash::FxHashSet;

use crate::region::{ACROSS_CHECKPOINTS, Phase, Region};
use crate::step::list::{List, Node, Origin, Uses, ValueId};
use crate::step::streams::duration;

/// A value that is read again after this many nodes is worth half as much to evict as one that is read much later.
const SOON: f64 = 32.0;
/// A value that takes more operations than this to get back is kept.
const LONGEST_CHAIN: usize = 128;
/// A plan may repeat so many operations for each of the list's own.
const MOST_REPEATS: usize = 3;
/// The candidates are ranked again after one change for each so many of them, which keeps the work linear.
const STALENESS: usize = 64;

/// What all budgets have in common.
pub(super) struct Planner<'a> {
    list: &'a List,
    uses: Uses,
    /// Of each node: its workspace's bytes, and its microseconds if it may be repeated.
    workspaces: Vec<usize>,
    times: Vec<Option<f64>>,
    /// The bytes that each value takes in the arena.
    sizes: Vec<usize>,
}

/// A list with its repeats.
#[derive(Clone)]
pub(super) struct Plan {
    pub list: List,
    /// The numbers of the original nodes that are repeated, once for each time.
    pub repeated: Vec<usize>,
    /// The most bytes in use at once, if no gaps were left between them.
    pub peak: usize,
}

/// Values are named as in the original list.
struct Play<'a> {
    planner: &'a Planner<'a>,
    plan: Plan,
    budget: usize,
    used: usize,
    /// The original node that runs next.
    now: usize,
    /// The latest copy of each value, whether that is in memory, and how many operations wait to read it.
    copies: Vec<ValueId>,
    is_held: Vec<bool>,
    locks: Vec<u32>,
    /// Those in memory that can be computed again: with a reader to come, and with none. The latter stay while there
    /// is room, since a repeat may want them.
    wanted: BTreeSet<ValueId>,
    spent: VecDeque<ValueId>,
    /// The best to evict last, and the changes since they were ranked.
    ranking: Vec<ValueId>,
    age: usize,
}

impl<'a> Planner<'a> {
    pub fn new(list: &'a List, workspace: impl Fn(&Node) -> usize) -> Planner<'a> {
        let is_outside = |origin: &Origin| matches!(origin, Origin::Constant(_) | Origin::State(_));
        let mut sizes =
            Vec::from_iter(list.values.iter().map(|own| if is_outside(&own.origin) { 0 } else { own.len }));
        for node in &list.nodes {
            for (&old, &new) in node.inputs[node.call.first_updated()..].iter().zip(&node.results) {
                sizes[new] = sizes[old];
            }
        }
        list.writes.iter().for_each(|&(_, value)| sizes[value] = 0);
        // A repeat will find sharded weights gathered anew, and few are whole at a time.
        list.nodes.iter().filter(|node| node.gathers_weights()).for_each(|node| sizes[node.results[0]] = 0);
        let time = |node: &Node| {
            let repeats = node.region.phase == Phase::Forward && node.is_pure();
            repeats.then(|| duration(&node.call.cost()))
        };
        let (workspaces, times) = list.nodes.iter().map(|node| (workspace(node), time(node))).unzip();
        Planner { list, uses: list.uses(), workspaces, times, sizes }
    }

    /// None if no plan was found.
    pub fn plan(&self, budget: usize) -> Option<Plan> {
        let (count, mut list) = (self.list.values.len(), self.list.clone());
        list.nodes.clear();
        list.is_live = false;
        let is_held = Vec::from_iter(list.values.iter().map(|own| !matches!(own.origin, Origin::Node)));
        let mut play = Play {
            planner: self,
            plan: Plan { list, repeated: Vec::new(), peak: 0 },
            budget,
            used: self.sizes.iter().zip(&is_held).filter(|own| *own.1).map(|own| own.0).sum(),
            now: 0,
            copies: (0..count).collect(),
            is_held,
            locks: vec![0; count],
            wanted: BTreeSet::new(),
            spent: VecDeque::new(),
            ranking: Vec::new(),
            age: 0,
        };
        (0..self.list.nodes.len()).try_for_each(|index| play.advance(index))?;
        Some(play.plan)
    }

    /// The node that can compute `value` again, and its time. What the step returns or assigns is never evicted.
    fn source(&self, value: ValueId) -> Option<(usize, f64)> {
        let is_root = self.uses.of(value).last() == Some(&self.list.nodes.len());
        let writer = self.uses.writers.of(value).filter(|_| !is_root)?;
        Some((writer, self.times[writer]?))
    }

    fn is_read_from(&self, value: ValueId, index: usize) -> bool {
        self.uses.of(value).last().is_some_and(|&last| last >= index)
    }
}

impl Play<'_> {
    fn next_use(&self, value: ValueId) -> Option<usize> {
        let uses = self.planner.uses.of(value);
        uses.get(uses.partition_point(|&index| index < self.now)).copied()
    }

    /// Runs the original node at `index`, after the repeats that it needs.
    fn advance(&mut self, index: usize) -> Option<()> {
        let (planner, nodes) = (self.planner, &self.planner.list.nodes);
        // Each waiting node, and how many of its inputs it has locked.
        let mut stack = vec![(index, 0)];
        while let Some((own, ready)) = stack.last_mut() {
            let Some(&input) = nodes[*own].inputs.get(*ready) else {
                self.run(*own)?;
                stack.pop();
                continue;
            };
            match planner.source(input).filter(|_| !self.is_held[input]) {
                Some((writer, _)) => stack.push((writer, 0)),
                None => {
                    self.hold(input);
                    self.locks[input] += 1;
                    *ready += 1;
                }
            }
        }
        Some(())
    }

    fn run(&mut self, index: usize) -> Option<()> {
        let (planner, original) = (self.planner, &self.planner.list.nodes[index]);
        let outputs = &original.results[original.call.op().updates()..];
        let new: usize = outputs.iter().map(|&value| planner.sizes[value]).sum();
        let needed = new + planner.workspaces[index];
        while self.used + needed > self.budget {
            self.evict()?;
        }
        self.plan.peak = self.plan.peak.max(self.used + needed);

        let mut node = original.clone();
        node.inputs.iter_mut().for_each(|value| *value = self.copies[*value]);
        if index == self.now {
            self.now += 1;
        } else {
            // As a checkpoint's, so that it is not moved up again.
            node.region = Region { phase: Phase::Backward, checkpoint: Some(ACROSS_CHECKPOINTS) };
            for result in &mut node.results {
                let copy = self.plan.list.add_value(Origin::Node, planner.list.values[*result].len);
                self.copies[std::mem::replace(result, copy)] = copy;
            }
            self.plan.repeated.push(index);
        }
        self.plan.list.nodes.push(node);
        original.inputs.iter().for_each(|&value| self.locks[value] -= 1);
        original.results.iter().for_each(|&value| self.hold(value));
        original.inputs.iter().chain(&original.results).for_each(|&value| self.file(value));
        self.age += 1;
        (self.plan.repeated.len() <= MOST_REPEATS * planner.list.nodes.len()).then_some(())
    }

    fn hold(&mut self, value: ValueId) {
        if !std::mem::replace(&mut self.is_held[value], true) {
            self.used += self.planner.sizes[value];
        }
    }

    fn release(&mut self, value: ValueId) {
        if std::mem::take(&mut self.is_held[value]) {
            self.used -= self.planner.sizes[value];
        }
    }

    /// Puts a value that has just been used among those that it now belongs to.
    fn file(&mut self, value: ValueId) {
        match (self.planner.source(value), self.planner.is_read_from(value, self.now)) {
            (Some(_), true) => _ = self.wanted.insert(value),
            (Some(_), false) => {
                self.wanted.remove(&value);
                self.spent.push_back(value);
            }
            (None, false) if self.locks[value] == 0 => self.release(value),
            (None, _) => {}
        }
    }

    /// Gives up one value; none if all are needed.
    fn evict(&mut self) -> Option<()> {
        // One that is locked is filed again when its reader has run.
        if let Some(value) = self.spent.pop_front() {
            if self.locks[value] == 0 {
                self.release(value);
            }
            return Some(());
        }
        let is_free = |value: &ValueId| self.locks[*value] == 0 && self.wanted.contains(value);
        while self.ranking.pop_if(|value| !is_free(value)).is_some() {}
        if self.ranking.is_empty() || self.age > self.wanted.len() / STALENESS {
            let free = self.wanted.iter().copied().filter(is_free);
            let mut prices = Vec::from_iter(free.filter_map(|value| Some((self.price(value)?, value))));
            prices.sort_by(|a, b| b.0.total_cmp(&a.0).then(b.1.cmp(&a.1)));
            (self.ranking, self.age) = (prices.into_iter().map(|own| own.1).collect(), 0);
        }
        let value = self.ranking.pop()?;
        self.wanted.remove(&value);
        self.release(value);
        self.age += 1;
        Some(())
    }

    /// The microseconds that evicting `value` costs for each byte.
    fn price(&self, value: ValueId) -> Option<f64> {
        let (planner, nodes) = (self.planner, &self.planner.list.nodes);
        let ((writer, _), due) = (planner.source(value)?, self.next_use(value)?);
        let worth = |&own: &ValueId| {
            let wait = self.next_use(own).map_or(0, |next| next - self.now) as f64;
            wait / (wait + SOON)
        };
        // One repeat gives all of a node's results, so they share its time.
        let siblings = nodes[writer].results.iter().filter(|own| 2.0 * worth(own) >= worth(&value));
        let bytes = siblings.map(|&own| planner.sizes[own]).sum::<usize>() as f64 * worth(&value);

        // Its operands that will be gone by then count, and so do the evicted values that now start from it.
        let (mut seen, mut time) = (FxHashSet::from_iter([writer]), 0.0);
        let mut stack = vec![(writer, true), (writer, false)];
        while let Some((index, is_upwards)) = stack.pop() {
            (seen.len() <= LONGEST_CHAIN).then_some(())?;
            if is_upwards || index != writer {
                time += planner.times[index]?;
            }
            if is_upwards {
                let is_gone = |&&own: &&ValueId| !(self.is_held[own] && planner.is_read_from(own, due));
                for &input in nodes[index].inputs.iter().filter(is_gone) {
                    match planner.source(input) {
                        Some((earlier, _)) => stack.extend(seen.insert(earlier).then_some((earlier, true))),
                        // That one would be kept in its place.
                        None => (planner.sizes[input] < planner.sizes[value]).then_some(())?,
                    }
                }
                continue;
            }
            let is_lost = |&&own: &&ValueId| own == value || !self.wanted.contains(&own);
            let readers = nodes[index].results.iter().filter(is_lost).flat_map(|&own| planner.uses.of(own));
            for &reader in readers.filter(|&&reader| reader < self.now && planner.times[reader].is_some()) {
                let is_evicted = |&own: &ValueId| !self.is_held[own] && planner.is_read_from(own, self.now);
                if nodes[reader].results.iter().any(is_evicted) && seen.insert(reader) {
                    stack.push((reader, false));
                }
            }
        }
        (bytes > 0.0 && planner.sizes[value] > 0).then(|| time / bytes)
    }
}
