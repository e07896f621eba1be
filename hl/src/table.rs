//! The device table, which gives devices the numbers that C programs and HPPL use.

use std::sync::OnceLock;

use crate::{Device, Error, Result, cuda, error};

const VARIABLE: &str = "HOTLOOP_DEVICES";

impl Device {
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
    fn each_plain_cpu_is_a_new_device_and_bad_entries_are_named() {
        assert_eq!(parse("cpu, cpu:1,CPU,cpu:1").unwrap(), [0, 1, 2, 1].map(Device::Cpu));
        assert!(parse("cpu,,cpu").unwrap_err().message().contains("\"\" is not a device"));
        assert!(parse("cpu,cuda:999").unwrap_err().message().contains("cannot use cuda:999"));
    }
}
