//! What a CPU stream gives its tasks: its error record and its threads.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

use super::Pool;
use crate::{Error, Result, error, panic_text};

/// Holds the first error of a CPU stream's tasks, until a wait returns it.
pub struct Status {
    error: Mutex<Option<Error>>,
    /// Outlasts the error until the work that was queued before the wait has run, so that no step sees it change.
    faulted: AtomicBool,
    pool: Option<Arc<Pool>>,
}

impl Status {
    pub(super) fn new(pool: Option<Arc<Pool>>) -> Status {
        Status { error: Mutex::default(), faulted: AtomicBool::new(false), pool }
    }

    /// Whether the stream has no threads, so that all of its work runs on its callers.
    pub fn is_inline(&self) -> bool {
        self.pool.is_none()
    }

    /// Runs `work` so that its `rayon` calls use the stream's pool, and not the program's global one.
    pub fn in_pool<R: Send>(&self, work: impl FnOnce() -> R + Send) -> Result<R> {
        self.pool.as_ref().ok_or_else(|| error!(Invalid, "an inline stream has no pool"))?.run(work)
    }

    /// Keeps `error`, unless an earlier one is still waiting to be returned.
    pub fn report(&self, error: Error) {
        let mut kept = self.error.lock();
        kept.get_or_insert(error);
        self.faulted.store(true, Ordering::Relaxed);
    }

    /// Whether an error is waiting to be returned, or was when the running task was queued.
    pub fn is_faulted(&self) -> bool {
        self.faulted.load(Ordering::Relaxed)
    }

    pub(crate) fn peek(&self) -> Option<Error> {
        self.error.lock().clone()
    }

    pub(super) fn take(&self) -> Option<Error> {
        self.error.lock().take()
    }

    /// Lets updates go on, unless there is a new error.
    pub(super) fn recover(&self) {
        let kept = self.error.lock();
        self.faulted.store(kept.is_some(), Ordering::Relaxed);
    }

    /// Runs `task`, and turns its panic into an error: a stream must outlive a user's bad kernel.
    pub(crate) fn catch(&self, task: impl FnOnce()) {
        if let Err(panic) = catch_unwind(AssertUnwindSafe(task)) {
            self.report(error!(Device, "a CPU kernel panicked: {}", panic_text(panic)));
        }
    }
}

impl Drop for Status {
    fn drop(&mut self) {
        if let Some(error) = self.take() {
            log::warn!("a stream ended with an error that nothing had waited for: {error}");
        }
    }
}
