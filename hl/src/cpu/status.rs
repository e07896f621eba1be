//! The error record of a CPU stream.

use std::panic::{AssertUnwindSafe, catch_unwind};

use parking_lot::Mutex;

use crate::{Error, error};

/// Holds the first error of a CPU stream's tasks, until a wait returns it.
#[derive(Default)]
pub struct Status(Mutex<Option<Error>>);

impl Status {
    /// Keeps `error`, unless an earlier one is still waiting to be returned.
    pub fn report(&self, error: Error) {
        self.0.lock().get_or_insert(error);
    }

    /// Whether an error is waiting to be returned.
    pub fn is_faulted(&self) -> bool {
        self.0.lock().is_some()
    }

    pub(crate) fn take(&self) -> Option<Error> {
        self.0.lock().take()
    }

    /// Runs `task`, and turns its panic into an error: a stream must outlive a user's bad kernel.
    pub(crate) fn catch(&self, task: impl FnOnce()) {
        if let Err(panic) = catch_unwind(AssertUnwindSafe(task)) {
            let text = panic.downcast_ref::<&str>().copied();
            let text = text.or_else(|| panic.downcast_ref::<String>().map(String::as_str));
            self.report(error!(Device, "a CPU kernel panicked: {}", text.unwrap_or("no message")));
        }
    }
}
