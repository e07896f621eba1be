//! Decides which values share memory, after the passes have run.
//!
//! An update happens in place when nothing needs the old value any more, and a state's new value is
//! computed straight into the state when the same holds. Everywhere else a copy is inserted.

use std::panic::Location;
use std::sync::Arc;

use hotloop_hl::{Buffer, Result};
use hotloop_kernels::ops::elementwise::Elementwise;
use hotloop_kernels::{Call, DType, View, Views};
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::smallvec;

use super::list::{List, Node, Origin, ValueId};

/// Where a value lives.
#[derive(Clone)]
pub(super) enum Home {
    /// In the arena, at the place of this value: itself, or the first of a chain of updates in place.
    Arena(ValueId),
    /// In a constant's buffer or a state's.
    Fixed(Arc<Buffer>),
}

/// A list in which each update's result has its input's home, and each output's home is in the arena.
pub(super) struct Lowered {
    pub list: List,
    pub homes: Vec<Home>,
}

impl Home {
    fn is(&self, buffer: &Arc<Buffer>) -> bool {
        matches!(self, Home::Fixed(own) if Arc::ptr_eq(own, buffer))
    }
}

impl Lowered {
    /// Appends a copy of the first `len` bytes of `from`, into `to` or else into the arena.
    fn copy(
        &mut self,
        from: ValueId,
        len: usize,
        to: Option<&Arc<Buffer>>,
        like: Option<&Node>,
    ) -> Result<ValueId> {
        let dtype = if len.is_multiple_of(4) { DType::I32 } else { DType::U8 };
        let view = View::dense(dtype, &[len / dtype.size()])?;
        let op = Arc::new(Elementwise::cast("copy", view.shape(), dtype, dtype));
        let call = Call::new(op, Views::from_elem(view, 1), Location::caller())?;
        let value = self.list.add_value(Origin::Node, len);
        self.homes.push(to.map_or(Home::Arena(value), |buffer| Home::Fixed(buffer.clone())));
        let (region, label) = like.map(|node| (node.region, node.label.clone())).unwrap_or_default();
        let (inputs, results) = (smallvec![from], smallvec![value]);
        self.list.nodes.push(Node { call, inputs, results, region, label });
        Ok(value)
    }
}

pub(super) fn lower(mut list: List) -> Result<Lowered> {
    // For each value, the last node that reads it, and how many of that node's operands it is.
    let mut last_use = vec![(None, 0); list.values.len()];
    for (value, index) in list.readings() {
        let (last, count) = last_use[value];
        last_use[value] = (Some(index), if last == Some(index) { count + 1 } else { 1 });
    }
    let nodes = std::mem::replace(&mut list.nodes, std::mem::take(&mut list.spare));
    let is_spent = |value: ValueId, index: usize| last_use[value] == (Some(index), 1);

    // The state that each value is bound for, by itself or through updates in place.
    let mut bound_for: Vec<Option<Arc<Buffer>>> = vec![None; list.values.len()];
    for (state, value) in
        list.writes.iter().filter(|(state, value)| list.values[*value].len == state.buffer().len())
    {
        bound_for[*value].get_or_insert_with(|| state.buffer().clone());
    }
    for (index, node) in nodes.iter().enumerate().rev() {
        for (&old, &new) in node.inputs[node.call.first_updated()..].iter().zip(&node.results) {
            if is_spent(old, index) && list.values[old].len == list.values[new].len {
                bound_for[old] = bound_for[new].clone();
            }
        }
    }

    let mut old_value_needed_until = FxHashMap::default();
    let mut homes = Vec::new();
    for (id, value) in list.values.iter().enumerate() {
        homes.push(match &value.origin {
            Origin::Constant(buffer) => Home::Fixed(buffer.clone()),
            Origin::State(state) => {
                old_value_needed_until.insert(Arc::as_ptr(state.buffer()), last_use[id].0);
                Home::Fixed(state.buffer().clone())
            }
            _ => Home::Arena(id),
        });
    }

    let mut lowered = Lowered { list, homes };
    for (index, mut node) in nodes.into_iter().enumerate() {
        let first = node.call.first_updated();
        for (position, &new) in node.results.iter().enumerate() {
            let Some(&old) = node.inputs.get(first + position) else {
                let is_free = |buffer: &&Arc<Buffer>| {
                    old_value_needed_until.get(&Arc::as_ptr(buffer)).is_none_or(|&until| until < Some(index))
                };
                if let Some(buffer) = bound_for[new].as_ref().filter(is_free) {
                    lowered.homes[new] = Home::Fixed(buffer.clone());
                }
                continue;
            };
            let may_change = match &lowered.homes[old] {
                Home::Arena(_) => true,
                home => bound_for[new].as_ref().is_some_and(|buffer| home.is(buffer)),
            };
            if !(may_change && is_spent(old, index)) {
                node.inputs[first + position] =
                    lowered.copy(old, lowered.list.values[new].len, None, Some(&node))?;
            }
            lowered.homes[new] = lowered.homes[node.inputs[first + position]].clone();
        }
        lowered.list.nodes.push(node);
    }
    finish(&mut lowered)?;
    Ok(lowered)
}

/// Brings each output into the arena, and then each new value that is elsewhere into its state.
fn finish(lowered: &mut Lowered) -> Result<()> {
    for index in 0..lowered.list.outputs.len() {
        let (value, len) = (lowered.list.outputs[index].0, lowered.list.outputs[index].1.byte_end());
        if matches!(lowered.homes[value], Home::Fixed(_)) {
            lowered.list.outputs[index].0 = lowered.copy(value, len, None, None)?;
        }
    }
    let mut pending = lowered.list.writes.clone();
    pending.retain(|(state, value)| !lowered.homes[*value].is(state.buffer()));
    // A source that is itself about to be overwritten, as in a swap, is set aside first.
    let targets = FxHashSet::from_iter(pending.iter().map(|(state, _)| Arc::as_ptr(state.buffer())));
    for (state, value) in &mut pending {
        if matches!(&lowered.homes[*value], Home::Fixed(buffer) if targets.contains(&Arc::as_ptr(buffer))) {
            *value = lowered.copy(*value, state.buffer().len(), None, None)?;
        }
    }
    pending.iter().try_for_each(|(state, value)| {
        lowered.copy(*value, state.buffer().len(), Some(state.buffer()), None).map(drop)
    })
}
