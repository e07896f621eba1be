//! The driver's streams.

use std::ffi::c_void;
use std::sync::OnceLock;

use super::driver::succeeded;
use super::fault::OwnedRecord;
use super::sys::{CUresult, CUstream, CUstream_flags};
use super::{FaultRecord, Gpu};
use crate::{Error, Priority, Result};

/// A CUDA stream whose context is current, lent to code that queues work on it.
pub struct Launcher {
    gpu: &'static Gpu,
    raw: CUstream,
    is_capturing: bool,
    allows_pdl: bool,
}

// SAFETY: the driver's streams may be used from any thread.
unsafe impl Send for Launcher {}
// SAFETY: as above.
unsafe impl Sync for Launcher {}

impl Launcher {
    /// The GPU that the stream belongs to.
    #[doc(hidden)]
    pub fn gpu(&self) -> &'static Gpu {
        self.gpu
    }

    /// The `CUstream`, for a library call.
    pub fn handle(&self) -> *mut c_void {
        self.raw.cast()
    }

    /// The same stream, which the result does not keep alive.
    pub(super) fn alias(&self) -> Launcher {
        Launcher { ..*self }
    }

    /// Whether its work goes into one of our graphs, and does not run.
    pub(crate) fn is_capturing(&self) -> bool {
        self.is_capturing
    }

    pub(super) fn allows_pdl(&self) -> bool {
        self.allows_pdl
    }

    pub(super) fn raw(&self) -> CUstream {
        self.raw
    }

    /// Queues a copy between any two addresses that the driver knows, or ordinary host memory.
    ///
    /// # Safety
    /// Both ranges stay valid and free of other use until the copy has run, and do not overlap.
    #[doc(hidden)]
    pub unsafe fn copy(&self, from: usize, to: usize, len: usize) -> Result<()> {
        let (driver, peers, to, from) = (self.gpu.driver, self.peers([to, from])?, to as u64, from as u64);
        // SAFETY: the caller's promise, and the contexts are never released.
        Ok(unsafe {
            match peers {
                Some([target, source]) => driver.cuMemcpyPeerAsync(to, target, from, source, len, self.raw),
                None => driver.cuMemcpyAsync(to, from, len, self.raw),
            }
        }?)
    }

    /// Queues setting `len` bytes to `byte`.
    ///
    /// # Safety
    /// The range stays valid and free of other use until that has run.
    #[doc(hidden)]
    pub unsafe fn fill_bytes(&self, to: usize, len: usize, byte: u8) -> Result<()> {
        // SAFETY: the caller's promise.
        Ok(unsafe { self.gpu.driver.cuMemsetD8Async(to as u64, byte, len, self.raw) }?)
    }

    /// # Safety
    /// As for `fill_bytes`, and `to` is aligned for the values.
    pub(crate) unsafe fn fill_u16(&self, to: usize, count: usize, value: u16) -> Result<()> {
        // SAFETY: the caller's promise.
        Ok(unsafe { self.gpu.driver.cuMemsetD16Async(to as u64, value, count, self.raw) }?)
    }

    /// # Safety
    /// As for `fill_u16`.
    pub(crate) unsafe fn fill_u32(&self, to: usize, count: usize, value: u32) -> Result<()> {
        // SAFETY: the caller's promise.
        Ok(unsafe { self.gpu.driver.cuMemsetD32Async(to as u64, value, count, self.raw) }?)
    }
}

/// A stream of our own, or one that other code has lent us.
pub(crate) struct OwnedStream {
    launcher: Launcher,
    is_lent: bool,
    fault: OnceLock<OwnedRecord>,
}

impl OwnedStream {
    /// Only a `blocking` stream synchronizes with CUDA's legacy default stream.
    pub fn new(gpu: &'static Gpu, blocking: bool) -> Result<Self> {
        Self::with_priority(gpu, blocking, Priority::Normal)
    }

    /// A graph's kernels take the priority of the stream that it is launched on.
    pub fn with_priority(gpu: &'static Gpu, blocking: bool, priority: Priority) -> Result<Self> {
        let flags =
            if blocking { CUstream_flags::CU_STREAM_DEFAULT } else { CUstream_flags::CU_STREAM_NON_BLOCKING };
        let _current = gpu.enter()?;
        let (mut raw, mut least, mut greatest) = (std::ptr::null_mut(), 0, 0);
        // SAFETY: the context is current, and the results have valid places.
        unsafe {
            if priority == Priority::High {
                gpu.driver.cuCtxGetStreamPriorityRange(&mut least, &mut greatest)?;
                gpu.driver.cuStreamCreateWithPriority(&mut raw, flags as u32, greatest)?;
            } else {
                gpu.driver.cuStreamCreate(&mut raw, flags as u32)?;
            }
        }
        let mut stream = Self::lent(gpu, raw.cast());
        stream.is_lent = false;
        Ok(stream)
    }

    /// A stream to capture on. Graphs support programmatic dependent launch (PDL) from Hopper and CUDA 12.3 on.
    pub fn for_capture(gpu: &'static Gpu) -> Result<Self> {
        let mut stream = Self::new(gpu, false)?;
        stream.launcher.is_capturing = true;
        stream.launcher.allows_pdl = gpu.target().architecture >= 90 && super::driver_version()? >= 12030;
        Ok(stream)
    }

    /// Stands for `raw`, which must outlive it.
    pub fn lent(gpu: &'static Gpu, raw: *mut c_void) -> Self {
        Self {
            launcher: Launcher { gpu, raw: raw.cast(), is_capturing: false, allows_pdl: false },
            is_lent: true,
            fault: OnceLock::new(),
        }
    }

    pub fn launcher(&self) -> &Launcher {
        &self.launcher
    }

    pub fn synchronize(&self) -> Result<()> {
        let Launcher { gpu, raw, .. } = self.launcher;
        let _current = gpu.enter()?;
        // SAFETY: the stream is alive.
        Ok(unsafe { gpu.driver.cuStreamSynchronize(raw) }?)
    }

    pub fn is_idle(&self) -> Result<bool> {
        let Launcher { gpu, raw, .. } = self.launcher;
        let _current = gpu.enter()?;
        // SAFETY: the stream is alive.
        succeeded(unsafe { gpu.driver.cuStreamQuery(raw) }, CUresult::CUDA_ERROR_NOT_READY)
    }

    pub fn fault_record(&self, must_fail: impl FnOnce() -> bool) -> Result<FaultRecord> {
        if let Some(record) = self.fault.get() {
            return Ok(record.addresses());
        }
        let mut fresh = Some(OwnedRecord::new(&self.launcher, must_fail)?);
        let addresses =
            self.fault.get_or_init(|| fresh.take().expect("initialised at most once")).addresses();
        // Another thread was first.
        fresh.into_iter().for_each(|record| record.free(&self.launcher));
        Ok(addresses)
    }

    pub fn peek_fault(&self) -> Option<Error> {
        self.fault.get()?.peek()
    }

    pub fn take_fault(&self) -> Result<Option<Error>> {
        self.fault.get().map_or(Ok(None), |record| record.take(&self.launcher))
    }
}

impl Drop for OwnedStream {
    fn drop(&mut self) {
        if let Some(record) = self.fault.take() {
            record.free(&self.launcher);
        }
        let Launcher { gpu, raw, .. } = self.launcher;
        gpu.free_spares(Some(&self.launcher));
        if !self.is_lent {
            // SAFETY: this is the last use of the handle; the driver lets the queued work finish.
            gpu.release(|| unsafe { gpu.driver.cuStreamDestroy_v2(raw) });
        }
    }
}
