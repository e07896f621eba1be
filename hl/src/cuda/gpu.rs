//! One GPU: its primary context and its properties.

use std::collections::BTreeMap;
use std::marker::PhantomData;

use cudarc::driver::sys::{CUcontext, CUdevice, CUdevice_attribute as Attribute};
use parking_lot::{Mutex, RwLock};

use super::driver::{Driver, device_count, unless_exiting};
use super::kernel::Modules;
use super::pool::Pool;
use crate::library::CallError;
use crate::{Device, Result, error};

/// What a kernel is compiled and sized for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Target {
    /// The compute capability as 10 x major + minor: 90 for an H100.
    pub architecture: u32,
    /// The number of streaming multiprocessors.
    pub multiprocessors: u32,
}

impl Target {
    /// A GPU that need not be present, for compiling ahead of time.
    pub fn new(architecture: u32, multiprocessors: u32) -> Self {
        Self { architecture, multiprocessors }
    }
}

/// An open GPU. Hotloop uses the device's primary context, which other CUDA code in the process shares.
pub struct Gpu {
    index: u32,
    context: CUcontext,
    target: Target,
    pub(super) driver: &'static Driver,
    pub(super) pool: Pool,
    pub(super) modules: Modules,
    /// Held for reading by each capture: waiting for the whole device would ruin it.
    pub(super) capturing: RwLock<()>,
}

// SAFETY: the driver's handles may be used from any thread, and these are never destroyed.
unsafe impl Send for Gpu {}
// SAFETY: as above.
unsafe impl Sync for Gpu {}

impl Gpu {
    pub(crate) fn open(index: u32) -> Result<&'static Gpu> {
        static OPEN: Mutex<BTreeMap<u32, &'static Gpu>> = Mutex::new(BTreeMap::new());
        let mut open = OPEN.lock();
        if let Some(gpu) = open.get(&index) {
            return Ok(gpu);
        }
        let gpu =
            Self::start(index).map_err(|cause| error!(Unavailable, "cannot use cuda:{index}: {cause}"))?;
        Ok(open.entry(index).or_insert(Box::leak(Box::new(gpu))))
    }

    fn start(index: u32) -> Result<Gpu> {
        let count = device_count()?;
        if index >= count {
            return Err(error!(Unavailable, "this machine has {count} GPU(s)"));
        }
        let driver = Driver::get()?;
        let (mut handle, mut context) = (0, std::ptr::null_mut());
        // SAFETY: the driver has started, the index is in range, and the results have valid places.
        unsafe {
            driver.cuDeviceGet(&mut handle, index as i32)?;
            driver.cuDevicePrimaryCtxRetain(&mut context, handle)?;
        }
        let ask = |which| attribute(driver, handle, which);
        let target = Target {
            architecture: 10 * ask(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
                + ask(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            multiprocessors: ask(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
        };
        let pool = Pool::new(driver, handle)?;
        Ok(Gpu {
            index,
            context,
            target,
            driver,
            pool,
            modules: Modules::default(),
            capturing: RwLock::new(()),
        })
    }

    /// The name of this GPU as a device.
    pub fn device(&self) -> Device {
        Device::Cuda(self.index)
    }

    /// What kernels for this GPU are compiled and sized for.
    pub fn target(&self) -> Target {
        self.target
    }

    /// Makes this GPU's context current until the guard is dropped. Library calls need that.
    ///
    /// The driver is asked each time, since other CUDA code on the thread may have switched.
    #[inline]
    pub fn enter(&self) -> Result<Current<'_>> {
        let mut previous = std::ptr::null_mut();
        // SAFETY: a valid place for the result.
        unsafe { self.driver.cuCtxGetCurrent(&mut previous) }?;
        if previous == self.context {
            previous = std::ptr::null_mut();
        } else {
            self.make_current()?;
        }
        Ok(Current { driver: self.driver, previous, not_send: PhantomData })
    }

    pub(crate) fn make_current(&self) -> Result<()> {
        // SAFETY: the context is retained for the life of the process.
        Ok(unsafe { self.driver.cuCtxSetCurrent(self.context) }?)
    }

    /// Waits for all work on this GPU, whoever queued it.
    pub(crate) fn synchronize(&self) -> Result<()> {
        let _current = self.enter()?;
        let _no_capture = self.capturing.write();
        // SAFETY: the context is current.
        Ok(unsafe { self.driver.cuCtxSynchronize() }?)
    }

    /// For a `Drop`: runs `release` in this context, unless the process is exiting. A failure is logged.
    pub fn release(&self, release: impl FnOnce() -> Result<(), CallError>) {
        unless_exiting(|| {
            if let Err(cause) = self.enter().and_then(|_current| Ok(release()?)) {
                log::debug!("could not release a resource of {}: {cause}", self.device());
            }
        });
    }
}

fn attribute(driver: &Driver, device: CUdevice, which: Attribute) -> Result<u32> {
    let mut value = 0;
    // SAFETY: a valid device, and a valid place for the result.
    unsafe { driver.cuDeviceGetAttribute(&mut value, which, device) }?;
    Ok(value as u32)
}

/// Keeps a GPU's context current. See [`Gpu::enter`].
pub struct Current<'a> {
    driver: &'a Driver,
    /// Null if there is nothing to put back.
    previous: CUcontext,
    not_send: PhantomData<*const ()>,
}

impl Drop for Current<'_> {
    #[inline]
    fn drop(&mut self) {
        if !self.previous.is_null() {
            // SAFETY: this was the thread's context a moment ago.
            let _ = unsafe { self.driver.cuCtxSetCurrent(self.previous) };
        }
    }
}
