//! Makes chosen allocations fail, so that tests can reach each path that a full device takes.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;

use super::Context;
use crate::{Device, Result};

/// Makes allocations on one device fail, on all threads, until it is dropped. A device has one at a time.
#[must_use = "allocations succeed again when it is dropped"]
pub struct Shortage(&'static Schedule);

#[derive(Default)]
pub(crate) struct Schedule {
    is_set: AtomicBool,
    /// The numbers of the allocations that fail, and of the next one.
    numbers: Mutex<(Range<usize>, usize)>,
}

impl Shortage {
    /// Fails those of the device's next allocations whose numbers, from 0, are in `failing`.
    pub fn at(device: Device, failing: Range<usize>) -> Result<Shortage> {
        let schedule = &Context::of(device)?.account.shortage;
        *schedule.numbers.lock() = (failing, 0);
        schedule.is_set.store(true, Relaxed);
        Ok(Shortage(schedule))
    }

    /// Whether an allocation has been made to fail.
    pub fn has_struck(&self) -> bool {
        let (failing, next) = &*self.0.numbers.lock();
        *next > failing.start
    }
}

impl Drop for Shortage {
    fn drop(&mut self) {
        self.0.is_set.store(false, Relaxed);
    }
}

impl Schedule {
    /// Counts an allocation, and says whether it must fail. Outside tests it costs one load.
    #[inline]
    pub fn strikes(&self) -> bool {
        self.is_set.load(Relaxed) && self.count()
    }

    #[cold]
    fn count(&self) -> bool {
        let (failing, next) = &mut *self.numbers.lock();
        *next += 1;
        failing.contains(&(*next - 1))
    }
}
