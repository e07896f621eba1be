//! What concerns a device as a whole: its properties, its peers, and waiting for all of its work.

use crate::context::Context;
use crate::cuda::{Card, Gpu};
use crate::trace::{self, Cause};
use crate::{Device, DeviceInfo, Result, cpu, error, share, stream};

impl Device {
    /// The device's properties. Asking neither starts the device nor changes the thread's own.
    pub fn info(self) -> Result<DeviceInfo> {
        match self {
            Device::Cuda(index) => Card::at(index)?.info(),
            Device::Cpu(_) => Ok(DeviceInfo {
                name: cpu::model_name().unwrap_or_else(|| format!("{} processor", std::env::consts::ARCH)),
                total_memory: cpu::total_memory().unwrap_or(0),
                processors: share::cpu_threads(),
                compute_capability: None,
                max_shared_memory: 0,
                cooperative_launch: false,
                clusters: false,
                memory_pools: false,
            }),
        }
    }

    /// Whether the device multiplies bf16 matrices faster than f32 ones.
    pub fn has_fast_bf16(self) -> Result<bool> {
        Ok(Context::of(self)?.gpu.is_some_and(|gpu| gpu.target().architecture >= 80))
    }

    /// Waits for the work on every stream of this device, whichever thread queued it.
    ///
    /// A kernel's report of bad data is left for a wait on its own stream to return.
    pub fn synchronize(self) -> Result<()> {
        let _wait = trace::wait(Cause::Synchronize);
        Context::of(self)?.synchronize().map(|()| stream::release_finished())
    }

    /// Makes threads that wait for this device sleep, where they would spin: that frees a core and
    /// adds latency. Call it before making events. Waits for a CPU device always sleep.
    pub fn sleep_while_waiting(self) -> Result<()> {
        Context::of(self)?.gpu.map_or(Ok(()), Gpu::sleep_while_waiting)
    }

    /// Whether kernels on this device can be given the memory of `peer`. Copies work either way.
    pub fn can_access_peer(self, peer: Device) -> Result<bool> {
        match (self, peer) {
            (Device::Cuda(own), Device::Cuda(other)) => {
                let cards = (Card::at(own)?, Card::at(other)?);
                Ok(own == other || cards.0.can_access(cards.1)?)
            }
            _ => Ok(!self.is_cuda() && !peer.is_cuda()),
        }
    }

    /// Lets kernels on this device use the memory of `peer`, but not the reverse. Repeating it is harmless.
    pub fn enable_peer_access(self, peer: Device) -> Result<()> {
        if !self.can_access_peer(peer)? {
            return Err(error!(Unavailable, "{self} cannot access the memory of {peer}"));
        }
        match (Context::of(self)?.gpu, Context::of(peer)?.gpu) {
            (Some(own), Some(other)) if self != peer => own.enable_peer_access(other),
            _ => Ok(()),
        }
    }
}
