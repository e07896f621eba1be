//! What a profile is told of an operation, and of the memory of a recorded step.

use std::panic::Location;

use crate::{Device, Result};

/// A kind of arithmetic, and how to find the most of it that a device can do.
#[derive(Clone, Copy, Debug)]
pub struct Arithmetic {
    /// The type of the numbers, which tells one kind from another.
    pub name: &'static str,
    /// Measures the operations in a second on the calling worker's device.
    pub measure: fn() -> Result<f64>,
}

impl PartialEq for Arithmetic {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Eq for Arithmetic {}

impl std::hash::Hash for Arithmetic {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

/// What a profile says of an operation.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Operation {
    /// Its name.
    pub name: String,
    /// The types and shapes of its operands.
    pub shapes: String,
    /// Its part of the step; empty if it is no tensor operation.
    pub phase: &'static str,
    /// The path of its layer; empty if it has none.
    pub layer: String,
    /// The line of user code behind it.
    pub caller: Option<&'static Location<'static>>,
    /// The least arithmetic that it takes.
    pub flops: u64,
    /// The least bytes that it moves.
    pub bytes: u64,
    /// Whether the device's own arithmetic and memory bound its speed, and not a link to elsewhere.
    pub local: bool,
    /// What its arithmetic is measured against.
    pub arithmetic: Option<Arithmetic>,
}

/// An operation in one session's records.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Label {
    pub(crate) epoch: u32,
    pub(crate) index: u32,
}

impl Label {
    /// No operation.
    pub const NONE: Label = Label { epoch: 0, index: 0 };
}

/// The memory of a recorded step, which lies in one arena.
#[derive(Clone, Debug)]
pub struct MemoryPlan {
    /// Where the step runs.
    pub device: Device,
    /// The live bytes beside the arena: parameters, moments and data.
    pub outside: usize,
    /// Each operation in order, with the bytes of the arena that are in use while it runs.
    pub in_use: Vec<(Label, usize)>,
    /// What is in the arena at the peak: the operation that made it, what it is, and its bytes.
    pub at_peak: Vec<(Label, String, usize)>,
}
