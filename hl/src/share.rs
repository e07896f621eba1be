//! A worker's share of the machine. The streams and events that it makes take their settings from it.

use std::cell::RefCell;
use std::sync::Arc;

use crate::cpu::Pool;
use crate::{Error, ErrorKind, Result, error};

/// Whose kernels a GPU starts first when several streams have work. See [`Worker::priority`](crate::Worker::priority).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Priority {
    /// CUDA's default, which is also its lowest.
    #[default]
    Normal,
    /// The GPU's highest.
    High,
}

#[derive(Clone, Debug)]
pub(crate) struct Share {
    /// None if CPU work runs inline.
    pub pool: Option<Arc<Pool>>,
    pub priority: Priority,
    pub sleeps: bool,
    pub strict: bool,
}

impl Default for Share {
    fn default() -> Self {
        Share { pool: Some(Pool::shared()), priority: Priority::Normal, sleeps: false, strict: false }
    }
}

thread_local!(static CURRENT: RefCell<Share> = RefCell::default());

impl Share {
    /// Looks at the calling thread's share; at the default one once the thread's own has been destroyed.
    pub fn with<R>(look: impl Fn(&Share) -> R) -> R {
        CURRENT.try_with(|share| look(&share.borrow())).unwrap_or_else(|_| look(&Share::default()))
    }

    /// Makes this the calling thread's share, and returns the one before; none on a thread that is exiting.
    pub fn make_current(self) -> Option<Share> {
        CURRENT.try_with(|current| current.replace(self)).ok()
    }
}

/// How many threads a CPU kernel of the calling worker, or the kernel that calls, can use.
pub fn cpu_threads() -> usize {
    Pool::own_count().unwrap_or_else(|| Share::with(|share| share.pool.as_ref().map_or(1, |pool| pool.count)))
}

/// See [`Stream::allow_fallback`](crate::Stream::allow_fallback).
pub(crate) fn allow_fallback(strict: bool, reason: &Error) -> Result<()> {
    if reason.kind() == ErrorKind::OutOfMemory {
        return Err(reason.clone());
    }
    if strict { Err(error!(Unavailable, "a strict worker takes no fallback: {reason}")) } else { Ok(()) }
}
