//! The names of devices, and their properties.

use std::fmt;

/// A CPU or CUDA device. This is only a name: a missing GPU is reported when it is first used.
///
/// There are as many CPU devices as you care to name. They share the cores but are otherwise
/// separate, so that programs for several devices run anywhere.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Device {
    /// A CPU device, written `cpu` or `cpu:N`.
    Cpu(u32),
    /// An NVIDIA GPU by the driver's number for it, written `cuda` or `cuda:N`.
    Cuda(u32),
}

impl Device {
    /// The first CPU device.
    pub const CPU: Device = Device::Cpu(0);

    /// Whether this is an NVIDIA GPU.
    pub fn is_cuda(self) -> bool {
        matches!(self, Device::Cuda(_))
    }

    /// The name of the back end that runs this device: `CPU` or `CUDA`.
    pub fn backend(self) -> &'static str {
        if self.is_cuda() { "CUDA" } else { "CPU" }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Device::Cpu(0) => f.pad("cpu"),
            Device::Cpu(index) => f.pad(&format!("cpu:{index}")),
            Device::Cuda(index) => f.pad(&format!("cuda:{index}")),
        }
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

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
