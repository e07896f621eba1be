//! Choosing a device: the best one, one by name, or one of the table that numbers them for C programs and HPPL.

use std::str::FromStr;
use std::sync::OnceLock;

use crate::collective::Communicator;
use crate::{Device, Error, Placement, Result, cuda, error};

const VARIABLE: &str = "HOTLOOP_DEVICES";

impl Device {
    /// The first GPU of compute capability 7.0 or later, else the CPU. The reason for the choice is logged once.
    ///
    /// Under a launcher it is the GPU of the local rank, among such GPUs that the process sees. On a thread that
    /// is a rank already, it is that rank's device.
    pub fn best() -> Device {
        static BEST: OnceLock<Device> = OnceLock::new();
        if let Some(rank) = Communicator::current() {
            return rank.device();
        }
        *BEST.get_or_init(|| match cuda::device_count().map(|count| (count, cuda::usable_cards())) {
            Ok((count, [])) => {
                log::warn!("using the CPU: none of the {count} GPU(s) has compute capability 7.0 or later");
                Device::CPU
            }
            Ok((count, cards)) => {
                // Bad variables are reported when the process joins its job.
                let placement = Placement::from_environment().ok().flatten();
                // Slurm may show each task its own GPU alone, as number 0.
                let index = cards[placement.map_or(0, |placement| placement.local_rank % cards.len())].0;
                let reason = if placement.is_some() { "the local rank's" } else { "the first usable" };
                log::info!("using cuda:{index}, {reason} of {count} GPU(s)");
                Device::Cuda(index)
            }
            Err(reason) => {
                log::info!("using the CPU: {reason}");
                Device::CPU
            }
        })
    }

    /// The devices that this process should use: the GPUs, or one CPU device where there is none.
    ///
    /// `HOTLOOP_DEVICES=cpu,cpu` or `cuda:0,cuda:0` sets the list, so that programs for several
    /// devices run anywhere. Each plain `cpu` in it is a CPU device of its own.
    pub fn table() -> Result<&'static [Device]> {
        static TABLE: OnceLock<Result<Vec<Device>>> = OnceLock::new();
        let table = TABLE.get_or_init(|| from_variable().unwrap_or_else(|| Ok(found())));
        table.as_deref().map_err(Clone::clone)
    }

    /// What is wrong with the user's own table, if there is one.
    pub(crate) fn table_error() -> Option<Error> {
        from_variable()?.err()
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

fn found() -> Vec<Device> {
    match cuda::device_count() {
        Ok(count) => (0..count).map(Device::Cuda).collect(),
        Err(reason) => {
            log::warn!("device 0 is the CPU: {reason}");
            vec![Device::CPU]
        }
    }
}

fn from_variable() -> Option<Result<Vec<Device>>> {
    let list = std::env::var_os(VARIABLE).filter(|list| !list.is_empty())?;
    let list = list.to_string_lossy();
    Some(parse(&list).map_err(|cause| Error::new(cause.kind(), format!("{VARIABLE}={list}: {cause}"))))
}

fn parse(list: &str) -> Result<Vec<Device>> {
    let mut table = Vec::new();
    for name in list.split(',') {
        let mut device = name.parse()?;
        if name.trim().eq_ignore_ascii_case("cpu") {
            let unused = (0..).map(Device::Cpu).find(|cpu| !table.contains(cpu));
            device = unused.ok_or_else(|| error!(Invalid, "there are too many devices"))?;
        }
        device.info()?;
        table.push(device);
    }
    Ok(table)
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

    #[test]
    fn each_plain_cpu_is_a_new_device_and_bad_entries_are_named() {
        assert_eq!(parse("cpu, cpu:1,CPU,cpu:1").unwrap(), [0, 1, 2, 1].map(Device::Cpu));
        assert!(parse("cpu,,cpu").unwrap_err().message().contains("\"\" is not a device"));
        assert!(parse("cpu,cuda:999").unwrap_err().message().contains("cannot use cuda:999"));
    }
}
