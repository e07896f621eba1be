//! A check of this machine: which devices and libraries it has, and whether they work.

use std::path::{Path, PathBuf};

use crate::collective::Communicator;
use crate::library::{Library, Version};
use crate::{Buffer, Device, DeviceInfo, Error, Generator, Result, Worker, cuda, error, random};

/// What [`examine`] found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Checkup {
    /// The CPU, and then each GPU that was examined.
    pub devices: Vec<DeviceReport>,
    /// One entry for each of [`Library::ALL`].
    pub libraries: Vec<LibraryReport>,
    /// Why no GPU is listed, if none is.
    pub no_gpu: Option<Error>,
    /// What stops Hotloop from using this machine's hardware. Having no GPU is not a problem.
    pub problems: Vec<Error>,
}

/// One device, and whether it runs a kernel.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceReport {
    /// The device.
    pub device: Device,
    /// Its properties, if it told them.
    pub info: Option<DeviceInfo>,
    /// The bytes that it has free, if it told them.
    pub free_memory: Option<usize>,
    /// Why it did not run a small kernel correctly; none if it did.
    pub error: Option<Error>,
}

/// One library, and whether it can be used.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LibraryReport {
    /// The library.
    pub library: Library,
    /// The file in use, or else the first that was turned down; none if there is no such file.
    pub path: Option<PathBuf>,
    /// That file's version, if it told one.
    pub version: Option<Version>,
    /// Why the library cannot be used; none if it can.
    pub error: Option<Error>,
}

/// Opens every library, and runs one small kernel on each device.
pub fn examine() -> Checkup {
    examine_only(|_| true)
}

/// As [`examine`], but leaves out each GPU that is not `wanted`, such as one that another process works on.
pub fn examine_only(wanted: impl Fn(Device) -> bool) -> Checkup {
    let gpus = cuda::device_count();
    let libraries: Vec<_> = Library::ALL.iter().map(|&library| examine_library(library)).collect();
    let gpu_devices = (0..*gpus.as_ref().unwrap_or(&0)).map(Device::Cuda).filter(|&gpu| wanted(gpu));
    let devices: Vec<_> = std::iter::once(Device::CPU).chain(gpu_devices).map(examine_device).collect();

    let mut problems: Vec<Error> = match &gpus {
        Ok(_) => {
            let required = libraries.iter().filter(|report| report.library.is_required());
            required.filter_map(|report| report.error.clone()).collect()
        }
        Err(reason) => Vec::from_iter(expects_gpu().then(|| reason.clone())),
    };
    // An old card that drives the display is in nobody's way.
    let is_spare = |report: &DeviceReport| is_too_old(report.device) && !cuda::usable_cards().is_empty();
    let errors = devices.iter().filter(|report| !is_spare(report)).filter_map(|report| report.error.clone());
    for error in errors.chain(Device::table_error()) {
        // A kernel that failed for want of a library adds nothing to that library's entry.
        if problems.iter().all(|known| known.message() != error.message()) {
            problems.push(error);
        }
    }
    Checkup { devices, libraries, no_gpu: gpus.err(), problems }
}

/// Whether a machine on which CUDA did not start shows signs of having a GPU.
fn expects_gpu() -> bool {
    match Library::Driver.load() {
        Ok(_) => !cuda::driver_sees_no_gpu(),
        Err(_) => Path::new("/dev/nvidiactl").exists(),
    }
}

fn examine_library(library: Library) -> LibraryReport {
    let (path, version, error) = match library.load_or_refusal() {
        Ok(loaded) => {
            let version = loaded.version();
            let error = match library {
                Library::Driver => cuda::supported_driver().err(),
                _ => version.clone().err(),
            };
            (Some(loaded.path().to_owned()), version.ok(), error)
        }
        Err(refusal) => {
            let (path, version) = refusal.found.unzip();
            (path, version.flatten(), Some(refusal.error))
        }
    };
    LibraryReport { library, path, version, error }
}

fn is_too_old(device: Device) -> bool {
    let capability = device.info().ok().and_then(|info| info.compute_capability);
    capability.is_some_and(|(major, minor)| 10 * major + minor < cuda::OLDEST_ARCHITECTURE)
}

fn examine_device(device: Device) -> DeviceReport {
    let error = match is_too_old(device) {
        true => Some(error!(Unavailable, "a GPU needs compute capability 7.0 or later")),
        false => run_kernel(device).err(),
    };
    let error = error.map(|error| error.on(device));
    let free_memory = device.memory().ok().and_then(|memory| memory.free);
    DeviceReport { device, info: device.info().ok(), free_memory, error }
}

/// Draws random numbers on the device, and compares them with the host's.
fn run_kernel(device: Device) -> Result<()> {
    const COUNT: usize = 1000;
    const SEED: u64 = 1;
    // A rank would draw from its own part of the sequence.
    let _no_rank = Communicator::make_current(None);
    let _worker = Worker::on(device).seed(SEED).bind()?;
    let stream = Worker::stream()?;
    let (buffer, mut bytes) = (Buffer::zeroed(&stream, 4 * COUNT)?, [0; 4 * COUNT]);
    stream.fill_uniform(&buffer, 0..buffer.len())?;
    stream.read(&buffer, 0, &mut bytes)?;
    let mut expected = [0.0; COUNT];
    random::uniform_from(Generator::new(SEED), &mut expected);
    if expected.into_iter().flat_map(f32::to_ne_bytes).eq(bytes) {
        Ok(())
    } else {
        Err(error!(Device, "a small kernel ran but gave wrong numbers"))
    }
}
