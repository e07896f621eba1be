//! The driver's events.

use std::sync::atomic::Ordering::Relaxed;

use super::driver::succeeded;
use super::sys::{CUevent, CUevent_flags, CUresult};
use super::{Gpu, Launcher};
use crate::Result;
use crate::share::Share;

pub(crate) struct OwnedEvent {
    gpu: &'static Gpu,
    raw: CUevent,
}

// SAFETY: the driver's events may be used from any thread.
unsafe impl Send for OwnedEvent {}
// SAFETY: as above.
unsafe impl Sync for OwnedEvent {}

impl OwnedEvent {
    pub fn new(gpu: &'static Gpu, timed: bool) -> Result<Self> {
        let _current = gpu.enter()?;
        let flags =
            if timed { CUevent_flags::CU_EVENT_DEFAULT } else { CUevent_flags::CU_EVENT_DISABLE_TIMING };
        let sleeps = gpu.sleeps.load(Relaxed) || Share::with(|share| share.sleeps);
        let sleep = if sleeps { CUevent_flags::CU_EVENT_BLOCKING_SYNC as u32 } else { 0 };
        let mut raw = std::ptr::null_mut();
        // SAFETY: the context is current, and the result has a valid place.
        unsafe { gpu.driver.cuEventCreate(&mut raw, flags as u32 | sleep) }?;
        Ok(Self { gpu, raw })
    }

    pub fn record(&self, stream: &Launcher) -> Result<()> {
        let _current = self.gpu.enter()?;
        // SAFETY: both handles are alive.
        Ok(unsafe { self.gpu.driver.cuEventRecord(self.raw, stream.raw()) }?)
    }

    pub fn hold_up(&self, stream: &Launcher) -> Result<()> {
        let _current = stream.gpu().enter()?;
        // SAFETY: both handles are alive; they may belong to different GPUs.
        Ok(unsafe { self.gpu.driver.cuStreamWaitEvent(stream.raw(), self.raw, 0) }?)
    }

    pub fn is_ready(&self) -> Result<bool> {
        let _current = self.gpu.enter()?;
        // SAFETY: the event is alive.
        succeeded(unsafe { self.gpu.driver.cuEventQuery(self.raw) }, CUresult::CUDA_ERROR_NOT_READY)
    }

    pub fn synchronize(&self) -> Result<()> {
        let _current = self.gpu.enter()?;
        // SAFETY: the event is alive.
        Ok(unsafe { self.gpu.driver.cuEventSynchronize(self.raw) }?)
    }

    pub fn elapsed_ms_since(&self, start: &OwnedEvent) -> Result<f64> {
        let _current = self.gpu.enter()?;
        let mut milliseconds = 0.0;
        // SAFETY: both events are alive, and the result has a valid place.
        unsafe { self.gpu.driver.cuEventElapsedTime(&mut milliseconds, start.raw, self.raw) }?;
        Ok(milliseconds.into())
    }
}

impl Drop for OwnedEvent {
    fn drop(&mut self) {
        // SAFETY: this is the last use of the handle; the driver lets a pending record finish.
        self.gpu.release(|| unsafe { self.gpu.driver.cuEventDestroy_v2(self.raw) });
    }
}
