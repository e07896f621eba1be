//! Decides which values share memory, after the passes have run.
//!
//! An update happens in place when nothing needs the old value any more, and a state's new value is
//! computed straight into the state when the same holds. Everywhere else a copy is inserted.

use std::panic::Location;
use std::sync::Arc;

use hotloop_hl::{Buffer, Result};
use hotloop_kernels::ops::elementwise::Elementwise;
use hotloop_kernels::{Call, DType, View, Views};
use rustc_hash::FxHashSet;
use smallvec::smallvec;

use super::list::{List, Node, Origin, Value, ValueId};

/// A list in which each update's result has its input's home, and each output's home is in the arena.
pub(super) struct Lowered {
    pub list: List,
    /// For each value, the one whose memory it has: itself, a state's, or the first of a chain of updates in place.
    pub homes: Vec<ValueId>,
}

impl Lowered {
    /// The constant's or state's buffer that `value` lives in; none for the arena.
    pub fn buffer(&self, value: ValueId) -> Option<&Arc<Buffer>> {
        match &self.list.values[self.homes[value]].origin {
            Origin::Constant(buffer) => Some(buffer),
            Origin::State(state) => Some(self.list.states[*state].buffer()),
            _ => None,
        }
    }

    /// Appends a copy of the first `len` bytes of `from`, into the home `to` or else into the arena.
    fn copy(
        &mut self,
        from: ValueId,
        len: usize,
        to: Option<ValueId>,
        like: Option<&Node>,
    ) -> Result<ValueId> {
        let dtype = if len.is_multiple_of(4) { DType::I32 } else { DType::U8 };
        let view = View::dense(dtype, &[len / dtype.size()])?;
        let op = Arc::new(Elementwise::cast("copy", view.shape(), dtype, dtype));
        let call = Call::new(op, Views::from_elem(view, 1), Location::caller())?;
        let value = self.list.add_value(Origin::Node, len);
        self.homes.push(to.unwrap_or(value));
        let (region, label) = like.map(|node| (node.region, node.label.clone())).unwrap_or_default();
        let (inputs, results) = (smallvec![from], smallvec![value]);
        self.list.nodes.push(Node { call, inputs, results, region, label });
        Ok(value)
    }
}

pub(super) fn lower(mut list: List) -> Result<Lowered> {
    // Each write, as the state's own value and the new one. A state that is never read gets its own here.
    let mut read = vec![None; list.states.len()];
    for (id, value) in list.values.iter().enumerate() {
        if let Origin::State(state) = value.origin {
            read[state] = Some(id);
        }
    }
    let writes = Vec::from_iter(list.writes.iter().map(|&(state, new)| {
        let own = read[state].unwrap_or_else(|| {
            list.values.push(Value { origin: Origin::State(state), len: list.states[state].buffer().len() });
            list.values.len() - 1
        });
        (own, new)
    }));

    // For each value, the last node that reads it, and how many of that node's operands it is.
    let mut last_use = vec![(None, 0); list.values.len()];
    for (value, index) in list.readings() {
        let (last, count) = last_use[value];
        last_use[value] = (Some(index), if last == Some(index) { count + 1 } else { 1 });
    }
    let lowered_nodes = Vec::with_capacity(list.nodes.len());
    let nodes = std::mem::replace(&mut list.nodes, lowered_nodes);
    let is_spent = |value: ValueId, index: usize| last_use[value] == (Some(index), 1);

    // The state that each value is bound for, by itself or through updates in place.
    let mut bound_for = vec![None; list.values.len()];
    for &(state, new) in writes.iter().filter(|(state, new)| list.values[*state].len == list.values[*new].len)
    {
        bound_for[new].get_or_insert(state);
    }
    for (index, node) in nodes.iter().enumerate().rev() {
        for (&old, &new) in node.inputs[node.call.first_updated()..].iter().zip(&node.results) {
            if is_spent(old, index) && list.values[old].len == list.values[new].len {
                bound_for[old] = bound_for[new];
            }
        }
    }

    let mut lowered = Lowered { homes: (0..list.values.len()).collect(), list };
    for (index, mut node) in nodes.into_iter().enumerate() {
        let first = node.call.first_updated();
        for (position, &new) in node.results.iter().enumerate() {
            let Some(&old) = node.inputs.get(first + position) else {
                let is_free = |state: &ValueId| last_use[*state].0 < Some(index);
                lowered.homes[new] = bound_for[new].filter(is_free).unwrap_or(new);
                continue;
            };
            let may_change = bound_for[new] == Some(lowered.homes[old]) || lowered.buffer(old).is_none();
            if !(may_change && is_spent(old, index)) {
                node.inputs[first + position] =
                    lowered.copy(old, lowered.list.values[new].len, None, Some(&node))?;
            }
            lowered.homes[new] = lowered.homes[node.inputs[first + position]];
        }
        lowered.list.nodes.push(node);
    }
    finish(&mut lowered, writes)?;
    Ok(lowered)
}

/// Brings each output into the arena, and then each new value that is elsewhere into its state.
fn finish(lowered: &mut Lowered, mut writes: Vec<(ValueId, ValueId)>) -> Result<()> {
    for index in 0..lowered.list.outputs.len() {
        let (value, len) = (lowered.list.outputs[index].0, lowered.list.outputs[index].1.byte_end());
        if lowered.buffer(value).is_some() {
            lowered.list.outputs[index].0 = lowered.copy(value, len, None, None)?;
        }
    }
    writes.retain(|&(state, new)| lowered.homes[new] != state);
    // A source that is itself about to be overwritten, as in a swap, is set aside first.
    let targets = FxHashSet::from_iter(writes.iter().map(|&(state, _)| state));
    for (state, new) in &mut writes {
        if targets.contains(&lowered.homes[*new]) {
            *new = lowered.copy(*new, lowered.list.values[*state].len, None, None)?;
        }
    }
    let store = |(state, new): (ValueId, _)| {
        lowered.copy(new, lowered.list.values[state].len, Some(state), None).map(drop)
    };
    writes.into_iter().try_for_each(store)
}
