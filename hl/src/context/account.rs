//! Counts of the bytes held on each device, the cap on them, and giving cached memory back.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::Context;
use super::shortage::Schedule;
use crate::error::readable;
use crate::{Device, Error, Result, cpu, ensure, error};

/// What a process takes of a GPU besides its buffers: the driver's context, NVIDIA's libraries, kernels and graphs.
const GPU_ALLOWANCE: usize = 1152 << 20;
/// The part of that which may come after a step has been planned.
const GPU_MARGIN: usize = 384 << 20;
/// The part that is for gaps between buffers.
const GPU_GAPS: usize = 128 << 20;

/// The bytes that Hotloop holds on one device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryStats {
    /// Held by buffers that have not been dropped.
    pub live: usize,
    /// The most that `live` has been.
    pub peak: usize,
    /// Taken from the system: the live bytes, and freed ones that are still in use or kept for reuse.
    pub reserved: usize,
    /// What the system could still give, if it tells.
    pub free: Option<usize>,
    /// The cap on `live`. See [`Device::set_memory_limit`].
    pub limit: Option<usize>,
    /// What [`Device::set_process_memory_limit`] has set aside beyond that cap, or else 0.
    pub allowance: usize,
}

pub(crate) struct Account {
    live: AtomicUsize,
    peak: AtomicUsize,
    /// `usize::MAX` if there is none.
    limit: AtomicUsize,
    allowance: AtomicUsize,
    /// The bytes of a CPU device's dropped buffers that queued work still uses.
    pub retiring: AtomicUsize,
    pub shortage: Schedule,
}

impl Default for Account {
    fn default() -> Self {
        Self {
            live: 0.into(),
            peak: 0.into(),
            limit: usize::MAX.into(),
            allowance: 0.into(),
            retiring: 0.into(),
            shortage: Schedule::default(),
        }
    }
}

impl Account {
    /// Whether `bytes` more would stay within the limit.
    pub fn allows(&self, bytes: usize) -> bool {
        self.live.load(Relaxed).saturating_add(bytes) <= self.limit.load(Relaxed)
    }

    /// Counts `bytes`, and says whether the total is within the limit.
    pub fn add(&self, bytes: usize) -> bool {
        let live = self.live.fetch_add(bytes, Relaxed) + bytes;
        let within = live <= self.limit.load(Relaxed);
        if within && live > self.peak.load(Relaxed) {
            self.peak.fetch_max(live, Relaxed);
        }
        within
    }

    pub fn subtract(&self, bytes: usize) {
        self.live.fetch_sub(bytes, Relaxed);
    }

    pub fn live(&self) -> usize {
        self.live.load(Relaxed)
    }

    /// Runs `work`, and then forgets the peak that it reached.
    pub fn keeping_peak<R>(&self, work: impl FnOnce() -> R) -> R {
        let (peak, result) = (self.peak.load(Relaxed), work());
        self.peak.store(peak.max(self.live()), Relaxed);
        result
    }

    fn limit(&self) -> Option<usize> {
        Some(self.limit.load(Relaxed)).filter(|&limit| limit != usize::MAX)
    }
}

impl Device {
    /// The bytes that Hotloop's buffers hold on this device. Asking does not change the thread's device.
    pub fn memory(self) -> Result<MemoryStats> {
        let context = Context::of(self)?;
        let account = &context.account;
        let (live, peak) = (account.live.load(Relaxed), account.peak.load(Relaxed));
        let reserved = match context.gpu {
            Some(gpu) => gpu.reserved_bytes()?.unwrap_or(live),
            None => live + account.retiring.load(Relaxed),
        };
        let (limit, allowance) = (account.limit(), account.allowance.load(Relaxed));
        Ok(MemoryStats { live, peak, reserved, free: context.free_bytes()?, limit, allowance })
    }

    /// Restarts [`MemoryStats::peak`] from the bytes that are live now.
    pub fn reset_peak_memory(self) -> Result<()> {
        let account = &Context::of(self)?.account;
        account.peak.store(account.live.load(Relaxed), Relaxed);
        Ok(())
    }

    /// Caps the live bytes of this device, for all threads, or lifts the cap. An allocation past it
    /// fails as if memory had run out, and a GPU gives back what it has cached past it at each wait.
    /// A step that is recorded later recomputes activations to stay within it.
    pub fn set_memory_limit(self, bytes: Option<usize>) -> Result<()> {
        let (context, limit) = (Context::of(self)?, bytes.unwrap_or(usize::MAX));
        context.gpu.map_or(Ok(()), |gpu| gpu.keep_at_most(limit))?;
        context.account.limit.store(limit, Relaxed);
        context.account.allowance.store(0, Relaxed);
        Ok(())
    }

    /// As [`set_memory_limit`](Self::set_memory_limit), for all that the process takes of a GPU: 1,152 MiB of `bytes` are
    /// set aside for the driver and NVIDIA's libraries. On a CPU nothing is.
    pub fn set_process_memory_limit(self, bytes: usize) -> Result<()> {
        let allowance = if self.is_cuda() { GPU_ALLOWANCE } else { 0 };
        let [limit, least] = [bytes, allowance].map(readable);
        ensure!(
            bytes >= allowance,
            "a memory limit of {limit} is less than the {least} that CUDA itself takes"
        );
        self.set_memory_limit(Some(bytes - allowance))?;
        Context::of(self)?.account.allowance.store(allowance, Relaxed);
        Ok(())
    }

    /// How many bytes more it is safe to plan on: those within the cap, and within the free and cached memory but for a
    /// margin for NVIDIA's libraries.
    #[doc(hidden)]
    pub fn memory_room(self) -> Result<usize> {
        let stranded = self.stranded_memory()?;
        let MemoryStats { live, reserved, free, limit, .. } = self.memory()?;
        let available = free.unwrap_or(usize::MAX).saturating_add(reserved.saturating_sub(live));
        let margin = if self.is_cuda() { GPU_MARGIN } else { 0 };
        let within = limit.map_or(usize::MAX, |limit| limit.saturating_sub(live + stranded));
        Ok(available.saturating_sub(margin).min(within))
    }

    /// Under a limit on the process, the freed bytes that cannot go back to the system and that its allowance does not cover.
    #[doc(hidden)]
    pub fn stranded_memory(self) -> Result<usize> {
        let excess = || {
            let MemoryStats { live, reserved, allowance, .. } = self.memory()?;
            Ok(if allowance > 0 { reserved.saturating_sub(live + GPU_GAPS) } else { 0 })
        };
        if excess()? > 0 {
            self.release_cached_memory()?;
        }
        excess()
    }

    /// Waits for the frees that are still queued, and returns all freed memory to the system.
    pub fn release_cached_memory(self) -> Result<()> {
        Context::of(self)?.release_cached()
    }

    /// Whether `bytes` more are within the cap and within the free and cached memory. Another thread
    /// or process may take them first, and fragmentation can still defeat an allocation.
    pub fn can_allocate(self, bytes: usize) -> Result<bool> {
        let MemoryStats { live, reserved, free, .. } = self.memory()?;
        let available = free.unwrap_or(usize::MAX).saturating_add(reserved.saturating_sub(live));
        Ok(bytes == 0 || (bytes <= available && Context::of(self)?.account.allows(bytes)))
    }
}

impl Context {
    pub fn release_cached(&self) -> Result<()> {
        match self.gpu {
            Some(gpu) => gpu.release_cached(),
            None if self.account.retiring.load(Relaxed) > 0 => self.synchronize(),
            None => Ok(()),
        }
    }

    fn free_bytes(&self) -> Result<Option<usize>> {
        self.gpu.map_or_else(|| Ok(cpu::free_memory()), |gpu| gpu.free_bytes().map(Some))
    }

    #[cold]
    pub fn out_of_memory(&self, asked: usize) -> Error {
        let free = self.free_bytes().ok().flatten();
        let free = free.map_or(String::new(), |free| format!("{} free, ", readable(free)));
        let limit = self.account.limit().map(|limit| limit + self.account.allowance.load(Relaxed));
        error!(
            OutOfMemory,
            "{} is out of memory: asked for {}, {free}{} held by live tensors{}",
            self.device,
            readable(asked),
            readable(self.account.live.load(Relaxed)),
            limit.map_or(String::new(), |limit| format!(", under a limit of {}", readable(limit)))
        )
    }
}
