//! What a device is and can do.

use crate::{Device, Result, cpu, cuda};

/// The fixed properties of a device. See [`Device::info`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The maker's name for the processor.
    pub name: String,
    /// Its memory in bytes. CPU devices all report the host's, or 0 if the system does not tell.
    pub total_memory: usize,
    /// A GPU's streaming multiprocessors, or the threads that a CPU kernel can use.
    pub processors: usize,
    /// A GPU's compute capability as major and minor.
    pub compute_capability: Option<(u32, u32)>,
    /// The most shared memory that a block can opt in to, in bytes; 0 on a CPU.
    pub max_shared_memory: usize,
    /// Whether the blocks of a grid can wait for each other.
    pub cooperative_launch: bool,
    /// Whether blocks can be launched in clusters.
    pub clusters: bool,
    /// Whether freed memory is kept in a stream-ordered pool. A GPU without one frees by waiting.
    pub memory_pools: bool,
}

impl Device {
    /// The name of the back end that runs this device: `CPU` or `CUDA`.
    pub fn backend(self) -> &'static str {
        if self.is_cuda() { "CUDA" } else { "CPU" }
    }

    /// The device's properties. Asking neither starts the device nor changes the thread's own.
    pub fn info(self) -> Result<DeviceInfo> {
        match self {
            Device::Cuda(index) => cuda::Card::at(index)?.info(),
            Device::Cpu(_) => Ok(DeviceInfo {
                name: cpu::model_name().unwrap_or_else(|| format!("{} processor", std::env::consts::ARCH)),
                total_memory: cpu::total_memory().unwrap_or(0),
                processors: cpu::threads(),
                compute_capability: None,
                max_shared_memory: 0,
                cooperative_launch: false,
                clusters: false,
                memory_pools: false,
            }),
        }
    }
}
