//! A recorded step as a single-assignment list: each value is written by one node, or comes from outside.

use std::fmt;
use std::sync::Arc;

use hotloop_hl::Buffer;
use hotloop_kernels::{Call, View};

use crate::State;
use crate::site::Site;

/// The position of a value in its list.
pub(crate) type ValueId = usize;

/// Where a value comes from.
#[derive(Clone)]
pub(crate) enum Origin {
    /// The step's input at this position.
    Input(usize),
    /// The generator's seed or position at the start of a run.
    Seed,
    Position,
    Constant(Arc<Buffer>),
    /// What the state holds at the start of a run.
    State(State),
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
    pub inputs: Vec<ValueId>,
    /// The new values of the inputs that the call updates, and then its outputs.
    pub results: Vec<ValueId>,
    pub site: Site,
}

#[derive(Clone, Default)]
pub(crate) struct List {
    pub values: Vec<Value>,
    pub nodes: Vec<Node>,
    /// What the step returns. Each view is dense.
    pub outputs: Vec<(ValueId, View)>,
    /// What each assigned state holds at the end, from the start of the value and in the state's layout.
    pub writes: Vec<(State, ValueId)>,
}

impl List {
    pub fn add_value(&mut self, origin: Origin, len: usize) -> ValueId {
        self.values.push(Value { origin, len });
        self.values.len() - 1
    }

    /// The values that are needed after the last node.
    pub fn roots(&self) -> impl Iterator<Item = ValueId> {
        self.outputs.iter().map(|output| output.0).chain(self.writes.iter().map(|write| write.1))
    }

    /// For each value, the nodes that read it, each once and in order. A root has one past the last node too.
    pub fn readers(&self) -> Vec<Vec<usize>> {
        let mut readers = vec![Vec::new(); self.values.len()];
        let by_nodes = self
            .nodes
            .iter()
            .enumerate()
            .flat_map(|(index, node)| node.inputs.iter().map(move |&value| (value, index)));
        for (value, index) in by_nodes.chain(self.roots().map(|value| (value, self.nodes.len()))) {
            if readers[value].last() != Some(&index) {
                readers[value].push(index);
            }
        }
        readers
    }

    /// For each value, the node that writes it.
    pub fn writers(&self) -> Vec<Option<usize>> {
        let mut writers = vec![None; self.values.len()];
        for (index, node) in self.nodes.iter().enumerate() {
            node.results.iter().for_each(|&value| writers[value] = Some(index));
        }
        writers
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
        let operands = |values: &[ValueId], views: &mut dyn Iterator<Item = &View>| {
            values
                .iter()
                .zip(views)
                .map(|(&value, view)| format!("{} {view:?}", self.name(value)))
                .collect::<Vec<_>>()
                .join(", ")
        };
        let call = &node.call;
        let results =
            operands(&node.results, &mut call.inputs()[call.first_updated()..].iter().chain(call.outputs()));
        format!("{results} = {}({})", call.op().name(), operands(&node.inputs, &mut call.inputs().iter()))
    }
}

impl fmt::Display for List {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for node in &self.nodes {
            let layer = node.site.layer.as_ref().map_or(String::new(), |layer| format!(" {layer}"));
            writeln!(f, "{}  # {:?}{layer}", self.describe(node), node.site.phase)?;
        }
        for (state, value) in &self.writes {
            writeln!(f, "assign {} to a state of {:?}", self.name(*value), state.view())?;
        }
        self.outputs.iter().try_for_each(|(value, view)| writeln!(f, "return {} {view:?}", self.name(*value)))
    }
}
