//! The rewrite driver that the passes share. It gives a rule each node in order, and the rule emits what stands for
//! it. All lookups take constant time, so a pass takes time in line with the list.

use hotloop_hl::Result;
use rustc_hash::FxHashMap;

use super::list::{Emitter, List, Node, Uses, ValueId, Writers};

/// Nodes are numbered by their place in the list that the pass began with.
pub(super) struct Rewriter {
    /// With the nodes that have been emitted.
    list: List,
    /// Those that are still to be visited.
    pending: Vec<Option<Node>>,
    uses: Uses,
    /// Among the emitted nodes.
    writers: Writers,
    replacements: FxHashMap<ValueId, ValueId>,
}

/// Calls `rule` with each node that an earlier call has not [taken](Rewriter::take).
pub(super) fn rewrite(
    mut list: List,
    mut rule: impl FnMut(&mut Rewriter, Node) -> Result<()>,
) -> Result<List> {
    let uses = list.uses();
    list.is_live = false;
    let emitted = Vec::with_capacity(list.nodes.len());
    let pending = std::mem::replace(&mut list.nodes, emitted).into_iter().map(Some).collect();
    let mut graph =
        Rewriter { list, pending, uses, writers: Writers::default(), replacements: FxHashMap::default() };
    for index in 0..graph.pending.len() {
        let (Some(node), first) = (graph.take(index), graph.list.nodes.len()) else { continue };
        rule(&mut graph, node)?;
        for (place, node) in graph.list.nodes.iter().enumerate().skip(first) {
            graph.writers.add(place, node);
        }
    }
    let Rewriter { mut list, replacements, .. } = graph;
    replace_all(list.roots_mut(), &replacements);
    Ok(list)
}

fn replace_all<'a>(
    values: impl Iterator<Item = &'a mut ValueId>,
    replacements: &FxHashMap<ValueId, ValueId>,
) {
    values.for_each(|value| *value = *replacements.get(value).unwrap_or(value));
}

impl Rewriter {
    /// The values, and the nodes that have been emitted.
    pub fn list(&mut self) -> &mut List {
        &mut self.list
    }

    /// The nodes that read `value` when the pass began. An output or an assignment counts as one more, which is
    /// never [pending](Self::pending).
    pub fn uses(&self, value: ValueId) -> &[usize] {
        self.uses.of(value)
    }

    /// The node numbered `index`, unless it has been visited or taken.
    pub fn pending(&self, index: usize) -> Option<&Node> {
        self.pending.get(index)?.as_ref()
    }

    /// The nodes that are still to be visited and read `value`, with their numbers.
    pub fn pending_uses(&self, value: ValueId) -> impl Iterator<Item = (usize, &Node)> {
        self.uses(value).iter().filter_map(|&index| Some((index, self.pending(index)?)))
    }

    /// The number of the node that writes `value`, if that is still to be visited.
    pub fn pending_writer(&self, value: ValueId) -> Option<usize> {
        self.uses.writers.of(value).filter(|&index| self.pending[index].is_some())
    }

    /// The node that writes `value`, if the rule emitted it in an earlier call.
    pub fn writer(&self, value: ValueId) -> Option<&Node> {
        Some(&self.list.nodes[self.writers.of(value)?])
    }

    /// Removes a pending node, which the rule then answers for.
    pub fn take(&mut self, index: usize) -> Option<Node> {
        let mut node = self.pending[index].take()?;
        replace_all(node.inputs.iter_mut(), &self.replacements);
        Some(node)
    }

    /// Emits `node` as it is.
    pub fn keep(&mut self, node: Node) -> Result<()> {
        self.list.nodes.push(node);
        Ok(())
    }

    /// For emitting new nodes that stand for `like`.
    pub fn emit<'a>(&'a mut self, like: &'a Node) -> Emitter<'a> {
        Emitter { list: &mut self.list, like }
    }

    /// Makes all later uses of `old` read `new`.
    pub fn replace(&mut self, old: ValueId, new: ValueId) {
        self.replacements.insert(old, new);
    }
}
