//! Counts of the bytes held on each device.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::context::Context;
use crate::{Error, Result, error};

/// The bytes that Hotloop holds on one device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryStats {
    /// Held by buffers that have not been dropped.
    pub live: usize,
    /// The most that `live` has been.
    pub peak: usize,
    /// Taken from the system: the live bytes, and freed ones that are kept for reuse.
    pub reserved: usize,
    /// What the system could still give. Unknown on a CPU device.
    pub free: Option<usize>,
}

#[derive(Default)]
pub(crate) struct Account {
    live: AtomicUsize,
    peak: AtomicUsize,
}

impl Account {
    pub fn add(&self, bytes: usize) {
        let live = self.live.fetch_add(bytes, Relaxed) + bytes;
        if live > self.peak.load(Relaxed) {
            self.peak.fetch_max(live, Relaxed);
        }
    }

    pub fn subtract(&self, bytes: usize) {
        self.live.fetch_sub(bytes, Relaxed);
    }

    pub fn reset_peak(&self) {
        self.peak.store(self.live.load(Relaxed), Relaxed);
    }
}

impl Context {
    pub fn memory_stats(&self) -> Result<MemoryStats> {
        let (live, peak) = (self.account.live.load(Relaxed), self.account.peak.load(Relaxed));
        Ok(match self.gpu {
            None => MemoryStats { live, peak, reserved: live, free: None },
            Some(gpu) => {
                MemoryStats { live, peak, reserved: gpu.reserved_bytes()?, free: Some(gpu.free_bytes()?) }
            }
        })
    }

    pub fn out_of_memory(&self, asked: usize) -> Error {
        let free = self.gpu.and_then(|gpu| gpu.free_bytes().ok());
        let free = free.map_or(String::new(), |free| format!("{} free, ", readable(free)));
        error!(
            OutOfMemory,
            "{} is out of memory: asked for {}, {free}{} held by live tensors",
            self.device,
            readable(asked),
            readable(self.account.live.load(Relaxed))
        )
    }
}

/// A byte count in the largest binary unit that it fills.
pub(crate) fn readable(bytes: usize) -> String {
    const UNITS: [&str; 6] = ["KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
    match bytes.checked_ilog2().unwrap_or(0) as usize / 10 {
        0 => format!("{bytes} B"),
        power => format!("{:.1} {}", bytes as f64 / (1u64 << (10 * power)) as f64, UNITS[power - 1]),
    }
}
