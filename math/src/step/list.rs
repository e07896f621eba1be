//! The IR: a recorded step as a single-assignment (SSA) list. Each value is written by one node, or comes from outside.

use std::fmt;
use std::hash::BuildHasher;
use std::num::NonZeroU32;
use std::ops::Range;
use std::sync::Arc;

use hotloop_hl::{Buffer, Result};
use hotloop_kernels::ops::collective::{Communicate, Payload};
use hotloop_kernels::ops::elementwise::fused::Member;
use hotloop_kernels::{Call, Op, View};
use rustc_hash::{FxBuildHasher, FxHashMap};
use smallvec::SmallVec;

use crate::State;
use crate::region::Region;
use crate::site::Label;

/// The position of a value in its list.
pub(crate) type ValueId = usize;

pub(crate) type ValueIds = SmallVec<[ValueId; 4]>;

/// How many calls with one hash are interned. They may all differ, as in their constants.
const MOST_ALIKE: usize = 8;

/// Where a value comes from.
#[derive(Clone)]
pub(crate) enum Origin {
    /// The step's input at this position.
    Input(usize),
    /// The generator's seed or position at the start of a run.
    Seed,
    Position,
    Constant(Arc<Buffer>),
    /// What the state at this position holds at the start of a run.
    State(usize),
    Node,
}

/// A block of memory. Operands are views of values, so reshaping and slicing need no nodes.
#[derive(Clone)]
pub(crate) struct Value {
    pub origin: Origin,
    pub len: usize,
}

#[derive(Clone)]
pub(crate) struct Node {
    pub call: Call,
    /// The value behind each of the call's inputs.
    pub inputs: ValueIds,
    /// The new values of the inputs that the call updates, and then its outputs.
    pub results: ValueIds,
    pub region: Region,
    pub label: Label,
}

/// A node for some of the values. Its entries are small, since each pass makes one for all values of a list.
#[derive(Default)]
pub(crate) struct Writers(Vec<Option<NonZeroU32>>);

impl Writers {
    pub fn of(&self, value: ValueId) -> Option<usize> {
        Some((*self.0.get(value)?)?.get() as usize - 1)
    }

    /// Notes that the node at `index` writes its results.
    pub fn add(&mut self, index: usize, node: &Node) {
        for &value in &node.results {
            self.0.resize(self.0.len().max(value + 1), None);
            self.0[value] = NonZeroU32::new(index as u32 + 1);
        }
    }
}

/// Use lists: for each value, the nodes that read it, each once and in order. A root has one past the last node too.
pub(crate) struct Uses {
    readers: Vec<usize>,
    /// Each value's part of the readers.
    ranges: Vec<Range<u32>>,
    pub writers: Writers,
}

impl Uses {
    pub fn of(&self, value: ValueId) -> &[usize] {
        &self.readers[self.ranges[value].start as usize..self.ranges[value].end as usize]
    }
}

/// A view of a value.
#[derive(Clone)]
pub(crate) struct Operand {
    pub value: ValueId,
    pub view: View,
}

impl Operand {
    /// Another view of the same value.
    pub fn seen(&self, change: impl FnOnce(&View) -> Result<View>) -> Result<Operand> {
        Ok(Operand { value: self.value, view: change(&self.view)? })
    }
}

fn operands<'a>(values: &[ValueId], views: impl IntoIterator<Item = &'a View>) -> Vec<Operand> {
    values.iter().zip(views).map(|(&value, view)| Operand { value, view: view.clone() }).collect()
}

/// Sorts `items` by their `places`. Those with equal places keep their order.
pub(crate) fn reorder<T>(items: &mut [T], places: &[impl Ord]) {
    let mut sources = Vec::from_iter(0..items.len());
    sources.sort_by_key(|&index| &places[index]);
    for start in 0..items.len() {
        let mut at = start;
        while let source = std::mem::replace(&mut sources[at], at)
            && source != start
        {
            items.swap(std::mem::replace(&mut at, source), source);
        }
    }
}

impl Node {
    pub fn operands(&self) -> Vec<Operand> {
        operands(&self.inputs, self.call.inputs())
    }

    /// The results, with their views.
    pub fn outputs(&self) -> Vec<Operand> {
        operands(
            &self.results,
            self.call.inputs()[self.call.first_updated()..].iter().chain(self.call.outputs()),
        )
    }

    /// As a fused operation takes it in.
    pub fn member(&self) -> Member<'_> {
        Member { call: &self.call, inputs: &self.inputs, results: &self.results }
    }

    /// What it carries, if it is a collective.
    pub fn payload(&self) -> Option<&Payload> {
        self.call.op_as::<Communicate>().map(|op| &op.payload)
    }

    /// Whether it is an all-gather of sharded weights, for a forward or a backward pass.
    pub fn gathers_weights(&self) -> bool {
        matches!(self.payload(), Some(Payload::Weights { .. }))
    }

    /// Whether it may be moved or repeated: it only writes new values.
    pub fn is_pure(&self) -> bool {
        self.call.op().updates() == 0 && !self.call.op().has_effects()
    }
}

/// Appends nodes that stand for `like`, and have its region, label and caller.
pub(crate) struct Emitter<'a> {
    pub list: &'a mut List,
    pub like: &'a Node,
}

impl Emitter<'_> {
    /// A value for a later node to write.
    pub fn fresh(&mut self, view: &View) -> Operand {
        Operand { value: self.list.add_value(Origin::Node, view.byte_end()), view: view.clone() }
    }

    /// Appends `op`, which writes the existing values `results`.
    pub fn push_into(&mut self, op: impl Op, inputs: Vec<Operand>, results: &[ValueId]) -> Result<()> {
        self.append(Arc::new(op), inputs, results).map(drop)
    }

    /// Appends `op`, and returns its outputs.
    pub fn push(&mut self, op: impl Op, inputs: Vec<Operand>) -> Result<Vec<Operand>> {
        self.append(Arc::new(op), inputs, &[])
    }

    /// Appends `like`'s own operation on other inputs, and returns its outputs.
    pub fn repeat(&mut self, inputs: Vec<Operand>) -> Result<Vec<Operand>> {
        self.append(self.like.call.op().clone(), inputs, &[])
    }

    /// As [`repeat`](Self::repeat), writing the existing values `results`.
    pub fn repeat_into(&mut self, inputs: Vec<Operand>, results: &[ValueId]) -> Result<()> {
        self.append(self.like.call.op().clone(), inputs, results).map(drop)
    }

    fn append(&mut self, op: Arc<dyn Op>, inputs: Vec<Operand>, results: &[ValueId]) -> Result<Vec<Operand>> {
        let (inputs, views) = inputs.into_iter().map(|input| (input.value, input.view)).unzip();
        let call = self.list.intern(Call::new(op, views, self.like.call.caller())?);
        let mut results = ValueIds::from_slice(results);
        if results.is_empty() {
            results = call.outputs().iter().map(|view| self.fresh(view).value).collect();
        }
        let node = Node { call, inputs, results, region: self.like.region, label: self.like.label.clone() };
        let outputs = node.outputs();
        self.list.nodes.push(node);
        Ok(outputs)
    }
}

#[derive(Clone, Default)]
pub(crate) struct List {
    pub values: Vec<Value>,
    pub nodes: Vec<Node>,
    /// What the step returns. Each view is dense.
    pub outputs: Vec<(ValueId, View)>,
    /// Each that is read or assigned, once. They are named by position, since counting references to them misses the caches.
    pub states: Arc<Vec<State>>,
    /// What each assigned state holds at the end, from the start of the value and in the state's layout.
    pub writes: Vec<(usize, ValueId)>,
    /// Whether all nodes are known to be needed. The passes' drivers clear it.
    pub is_live: bool,
    /// Distinct calls, by a hash of their name, inputs and caller.
    interned: FxHashMap<u64, SmallVec<[Call; 1]>>,
}

impl List {
    pub fn add_value(&mut self, origin: Origin, len: usize) -> ValueId {
        self.values.push(Value { origin, len });
        self.values.len() - 1
    }

    /// `call`, or an equal one from before. Layers repeat, so this keeps most of a long list's memory in the caches.
    pub fn intern(&mut self, call: Call) -> Call {
        let key = FxBuildHasher.hash_one((call.op().name(), call.inputs(), call.caller()));
        let alike = self.interned.entry(key).or_default();
        alike.iter().find(|&own| *own == call).cloned().unwrap_or_else(|| {
            alike.extend((alike.len() < MOST_ALIKE && !call.op().has_effects()).then(|| call.clone()));
            call
        })
    }

    /// The assigned states, with their new values.
    pub fn written(&self) -> impl Iterator<Item = (&State, ValueId)> {
        self.writes.iter().map(|&(state, value)| (&self.states[state], value))
    }

    /// The values that are needed after the last node.
    pub fn roots(&self) -> impl Iterator<Item = ValueId> {
        self.outputs.iter().map(|output| output.0).chain(self.writes.iter().map(|write| write.1))
    }

    pub fn roots_mut(&mut self) -> impl Iterator<Item = &mut ValueId> {
        let outputs = self.outputs.iter_mut().map(|output| &mut output.0);
        outputs.chain(self.writes.iter_mut().map(|write| &mut write.1))
    }

    /// Each reading of a value, in order, with the node that reads. A root is read by one past the last.
    pub fn readings(&self) -> impl Iterator<Item = (ValueId, usize)> {
        let by_nodes = self
            .nodes
            .iter()
            .zip(0..)
            .flat_map(|(node, index)| node.inputs.iter().map(move |&value| (value, index)));
        by_nodes.chain(self.roots().map(|value| (value, self.nodes.len())))
    }

    /// It walks the nodes once, since a long list does not fit in the caches.
    pub fn uses(&self) -> Uses {
        let (mut ranges, mut writers) = (vec![0..0; self.values.len()], Writers::default());
        let mut readings = Vec::with_capacity(self.values.len());
        // Until they are laid out, a range's start is one past its latest reader.
        let mut read = |value: ValueId, index: usize| {
            let Range { start, end } = &mut ranges[value];
            if std::mem::replace(start, index as u32 + 1) != *start {
                *end += 1;
                readings.push([value as u32, index as u32]);
            }
        };
        for (index, node) in self.nodes.iter().enumerate() {
            node.inputs.iter().for_each(|&value| read(value, index));
            writers.add(index, node);
        }
        self.roots().for_each(|value| read(value, self.nodes.len()));
        let (mut readers, mut total) = (vec![0; readings.len()], 0);
        ranges.iter_mut().for_each(|range| (*range, total) = (total..total, total + range.end));
        for [value, index] in readings {
            let end = &mut ranges[value as usize].end;
            readers[*end as usize] = index as usize;
            *end += 1;
        }
        Uses { readers, ranges, writers }
    }

    fn name(&self, value: ValueId) -> String {
        match self.values[value].origin {
            Origin::Input(position) => format!("input{position}"),
            Origin::Seed => "seed".to_owned(),
            Origin::Position => "position".to_owned(),
            Origin::Constant(_) => format!("constant{value}"),
            Origin::State(_) => format!("state{value}"),
            Origin::Node => format!("v{value}"),
        }
    }

    /// One line for `node`.
    pub fn describe(&self, node: &Node) -> String {
        let [results, inputs] = [node.outputs(), node.operands()].map(|operands| {
            Vec::from_iter(operands.iter().map(|own| format!("{} {:?}", self.name(own.value), own.view)))
                .join(", ")
        });
        format!("{results} = {}({inputs})", node.call.op().name())
    }
}

impl fmt::Display for List {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for node in &self.nodes {
            let line = format!("{}  # {:?} {}", self.describe(node), node.region.phase, node.label);
            writeln!(f, "{}", line.trim_end())?;
        }
        for (state, value) in &self.writes {
            writeln!(f, "assign {} to a state of {:?}", self.name(*value), self.states[*state].view())?;
        }
        self.outputs.iter().try_for_each(|(value, view)| writeln!(f, "return {} {view:?}", self.name(*value)))
    }
}
