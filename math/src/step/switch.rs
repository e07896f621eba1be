//! Host values that recordings are keyed by.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

/// A number on the host that a step's closure may branch on.
///
/// Other host values are frozen when a step is recorded. A step that reads a switch keeps one
/// recording for each value that it has seen. Clones refer to the same switch.
#[derive(Clone, Debug, Default)]
pub struct Switch(Arc<AtomicU64>);

impl Switch {
    /// A switch with this value; a `bool` is 0 or 1.
    pub fn new(value: impl Into<u64>) -> Switch {
        Switch(Arc::new(AtomicU64::new(value.into())))
    }

    /// Changes the value for later runs.
    pub fn set(&self, value: impl Into<u64>) {
        self.0.store(value.into(), Ordering::Relaxed);
    }

    /// The value.
    pub fn get(&self) -> u64 {
        let value = self.peek();
        super::recorder::watch(self, value);
        value
    }

    /// Whether the value is not 0.
    pub fn is_on(&self) -> bool {
        self.get() != 0
    }

    pub(super) fn peek(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }

    /// The same for clones, and for no other switch that is alive.
    pub(super) fn id(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }
}
