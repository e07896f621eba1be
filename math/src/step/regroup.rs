//! The driver of the passes that put one operation in place of several which are not neighbours. The new one goes where
//! all its operands exist and none of its results has been read.

use hotloop_hl::Result;

use super::list::{Emitter, List, Node, Uses, ValueId};
use crate::region::Region;

/// How far from a group's first node the others may lie. Moving a node makes its operands or its results live longer.
pub(super) const REACH: usize = 48;

/// The number of a node, and a count of the groups that follow it directly and depend on each other.
type Place = (usize, usize);

/// Nodes are numbered by their place in the list that the pass began with.
pub(super) struct Regrouping {
    /// With the nodes that stand for groups.
    list: List,
    emitted_places: Vec<Place>,
    nodes: Vec<Node>,
    /// For each node that has joined a group, the group's place.
    moved: Vec<Option<Place>>,
    uses: Uses,
}

/// Calls `rule` with the number of each node that `starts` a group and has not joined one.
pub(super) fn regroup(
    mut list: List,
    starts: impl Fn(&Node) -> bool,
    mut rule: impl FnMut(&mut Regrouping, usize) -> Result<()>,
) -> Result<List> {
    let Some(first) = list.nodes.iter().position(&starts) else { return Ok(list) };
    list.is_live = false;
    let (uses, nodes) = (list.uses(), std::mem::take(&mut list.nodes));
    let mut graph =
        Regrouping { list, emitted_places: Vec::new(), moved: vec![None; nodes.len()], nodes, uses };
    for index in first..graph.nodes.len() {
        if graph.free(index).is_some_and(&starts) {
            rule(&mut graph, index)?;
        }
    }
    let Regrouping { mut list, emitted_places, nodes, moved, .. } = graph;
    let emitted = emitted_places.into_iter().zip(std::mem::take(&mut list.nodes));
    let kept = nodes.into_iter().enumerate().filter(|(index, _)| moved[*index].is_none());
    let mut all = Vec::from_iter(kept.map(|(index, node)| ((index, 0), node)).chain(emitted));
    all.sort_by_key(|(place, _)| *place);
    list.nodes = all.into_iter().map(|(_, node)| node).collect();
    Ok(list)
}

impl Regrouping {
    pub fn node(&self, index: usize) -> &Node {
        &self.nodes[index]
    }

    /// The node numbered `index`, unless it has joined a group.
    pub fn free(&self, index: usize) -> Option<&Node> {
        self.nodes.get(index).filter(|_| self.moved[index].is_none())
    }

    /// The nodes that read `value`. An output or an assignment counts as one more, which is never [free](Self::free).
    pub fn uses(&self, value: ValueId) -> &[usize] {
        self.uses.of(value)
    }

    /// The free nodes that read `value`, come after node `first` and could join its group.
    pub fn uses_after(&self, value: ValueId, first: usize) -> impl Iterator<Item = usize> {
        let later = &self.uses(value)[self.uses(value).partition_point(|&index| index <= first)..];
        later
            .iter()
            .copied()
            .take_while(move |index| index - first <= REACH)
            .filter(move |&index| self.may_join(index, first))
    }

    /// Whether node `index` is free, and is near node `first` and in its phase.
    pub fn may_join(&self, index: usize, first: usize) -> bool {
        let is_alike = |node: &Node| node.region.phase == self.nodes[first].region.phase;
        index.abs_diff(first) <= REACH && self.free(index).is_some_and(is_alike)
    }

    pub fn writer(&self, value: ValueId) -> Option<usize> {
        self.uses.writers.of(value)
    }

    /// Whether none of the nodes in `a` reads a result of one in `b`, nor the reverse.
    pub fn are_apart(&self, a: &[usize], b: &[usize]) -> bool {
        let reads = |readers: &[usize], others: &[usize]| {
            let mut inputs = readers.iter().flat_map(|&index| &self.nodes[index].inputs);
            inputs.any(|&value| self.writer(value).is_some_and(|writer| others.contains(&writer)))
        };
        !a.iter().any(|index| b.contains(index)) && !reads(a, b) && !reads(b, a)
    }

    fn place(&self, members: &[usize]) -> Option<Place> {
        let place_of = |index: usize| self.moved.get(index).copied().flatten().unwrap_or((index, 0));
        let (nodes, is_outside) =
            (|| members.iter().map(|&index| &self.nodes[index]), |index: &usize| !members.contains(index));
        let writers =
            nodes().flat_map(|node| &node.inputs).filter_map(|&value| self.writer(value)).filter(is_outside);
        let after = writers.map(place_of).map(|(index, count)| (index, count + 1));
        let place = after.chain([(*members.iter().min()?, 0)]).max()?;
        let mut readers = nodes().flat_map(|node| &node.results).flat_map(|&value| self.uses(value));
        readers.all(|&reader| !is_outside(&reader) || place < place_of(reader)).then_some(place)
    }

    /// Whether these free nodes have a place as one group.
    pub fn can_join(&self, members: &[usize]) -> bool {
        self.place(members).is_some()
    }

    /// Puts what `emit` appends in place of `members`, which [can join](Self::can_join). It gets the first one's label.
    pub fn join(&mut self, members: &[usize], emit: impl FnOnce(&mut Emitter) -> Result<()>) -> Result<()> {
        let place = self.place(members).expect("the members can join");
        let region = Region::of_all(members.iter().map(|&index| self.nodes[index].region));
        emit(&mut Emitter {
            list: &mut self.list,
            like: &Node { region, ..self.nodes[members[0]].clone() },
        })?;
        self.emitted_places.resize(self.list.nodes.len(), place);
        members.iter().for_each(|&index| self.moved[index] = Some(place));
        Ok(())
    }
}
