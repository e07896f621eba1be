//! Names of devices, and the choice of the best one.

use std::fmt;
use std::str::FromStr;
use std::sync::OnceLock;

use crate::context::Context;
use crate::{Error, MemoryStats, Result, cuda, error};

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

    /// The first GPU if there is one, else the CPU. The reason for the choice is logged once.
    pub fn best() -> Device {
        static BEST: OnceLock<Device> = OnceLock::new();
        *BEST.get_or_init(|| match cuda::device_count() {
            Ok(count) => {
                log::info!("using cuda:0, the first of {count} GPU(s)");
                Device::Cuda(0)
            }
            Err(reason) => {
                log::info!("using the CPU: {reason}");
                Device::CPU
            }
        })
    }

    /// Whether this is an NVIDIA GPU.
    pub fn is_cuda(self) -> bool {
        matches!(self, Device::Cuda(_))
    }

    /// Whether the device multiplies bf16 matrices faster than f32 ones.
    pub fn has_fast_bf16(self) -> Result<bool> {
        Ok(Context::of(self)?.gpu.is_some_and(|gpu| gpu.target().architecture >= 80))
    }

    /// The bytes that Hotloop's buffers hold on this device.
    pub fn memory(self) -> Result<MemoryStats> {
        Context::of(self)?.memory_stats()
    }

    /// Restarts [`MemoryStats::peak`] from the bytes that are live now.
    pub fn reset_peak_memory(self) -> Result<()> {
        Context::of(self)?.account.reset_peak();
        Ok(())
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

impl FromStr for Device {
    type Err = Error;

    /// Reads `cpu`, `cpu:N`, `cuda`, `cuda:N`, or `auto` for [`Device::best`].
    fn from_str(text: &str) -> Result<Self> {
        let name = text.trim().to_ascii_lowercase();
        let (kind, index) = name.split_once(':').unwrap_or((&name, "0"));
        match (kind, index.parse()) {
            ("cpu", Ok(index)) => Ok(Device::Cpu(index)),
            ("cuda", Ok(index)) => Ok(Device::Cuda(index)),
            _ if name == "auto" => Ok(Device::best()),
            _ => Err(error!(Invalid, "{text:?} is not a device: expected auto, cpu, cpu:N, cuda or cuda:N")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_round_trip() {
        for device in [Device::CPU, Device::Cpu(3), Device::Cuda(0), Device::Cuda(17)] {
            assert_eq!(device.to_string().parse::<Device>().unwrap(), device);
        }
        assert_eq!(" CUDA ".parse::<Device>().unwrap(), Device::Cuda(0));
        for bad in ["", "gpu", "cuda:", "cuda:-1", "auto:1"] {
            assert!(bad.parse::<Device>().unwrap_err().message().contains("not a device"), "{bad}");
        }
    }
}
