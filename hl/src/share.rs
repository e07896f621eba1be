//! A worker's share of the machine. The streams and events that it makes follow it.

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

/// See [`Stream::allow_fallback`](crate::Stream::allow_fallback).
pub(crate) fn allow_fallback(strict: bool, reason: &Error) -> Result<()> {
    if reason.kind() == ErrorKind::OutOfMemory {
        return Err(reason.clone());
    }
    if strict { Err(error!(Unavailable, "a strict worker takes no fallback: {reason}")) } else { Ok(()) }
}
