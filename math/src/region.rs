//! The part of a step that an operation belongs to. Unlike a [label](crate::site), this is part of the IR: passes
//! decide by it what to fuse, move and recompute.

use std::cell::Cell;
use std::marker::PhantomData;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::site::Scope;

/// The phases of a training step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Phase {
    /// Computing the loss, and all that is in no other phase.
    #[default]
    Forward,
    /// Computing the gradients.
    Backward,
    /// Updating the parameters.
    Optimizer,
    /// Exchanging values with other workers. On a GPU this runs beside the other phases.
    Collective,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Region {
    pub phase: Phase,
    /// The outermost call of [`checkpoint`] around the operation, or around the one that it is the gradient of.
    pub checkpoint: Option<u64>,
}

/// The checkpoint of an operation that was fused across a checkpoint's border, so that borders change no bit. What it reads
/// can be computed again, as if it were inside, but its results are kept.
pub(crate) const ACROSS_CHECKPOINTS: u64 = u64::MAX;

thread_local! {
    static CURRENT: Cell<Region> = const { Cell::new(Region { phase: Phase::Forward, checkpoint: None }) };
}

/// Puts the thread's region back when it is dropped.
pub(crate) struct RegionGuard(Region, PhantomData<*const ()>);

impl Region {
    pub fn current() -> Region {
        CURRENT.get()
    }

    /// The region of one operation that does the work of several in one phase.
    pub fn of_all(mut regions: impl Iterator<Item = Region>) -> Region {
        let first = regions.next().unwrap_or_default();
        let is_one = regions.all(|own| own.checkpoint == first.checkpoint);
        Region { checkpoint: if is_one { first.checkpoint } else { Some(ACROSS_CHECKPOINTS) }, ..first }
    }

    pub fn enter(self) -> RegionGuard {
        RegionGuard(CURRENT.replace(self), PhantomData)
    }
}

impl Drop for RegionGuard {
    fn drop(&mut self) {
        CURRENT.set(self.0);
    }
}

impl Phase {
    /// Puts the thread's operations in this phase until the guard is dropped. Their errors name the caller.
    #[track_caller]
    #[must_use]
    pub fn enter(self) -> impl Sized {
        (Region { phase: self, ..Region::current() }.enter(), Scope::on_behalf_of_caller())
    }
}

/// Activation checkpointing: runs `body`, and makes a recorded step compute its activations again in the backward
/// pass instead of keeping them. That takes less memory for more time.
///
/// The results are the same, dropout masks included, and assignments to states happen once. What `body`
/// returns is kept. Outside a recording it is only called, and nothing is saved.
pub fn checkpoint<R>(body: impl FnOnce() -> R) -> R {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    let mut region = Region::current();
    region.checkpoint.get_or_insert_with(|| NEXT.fetch_add(1, Ordering::Relaxed));
    let _region = region.enter();
    body()
}
