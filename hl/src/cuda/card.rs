//! Questions about a GPU that need no context, and so cost no memory on it.

use std::ffi::CStr;
use std::sync::LazyLock;

use super::driver::{Driver, device_count};
use super::sys::{CUdevice, CUdevice_attribute as Attribute};
use crate::{DeviceInfo, Result, error};

/// Before compute capability 7.0, a kernel's arguments cannot hold the optimizer's table of tensors.
pub const OLDEST_ARCHITECTURE: u32 = 70;

/// The number and the architecture of each GPU that is recent enough to train on.
pub(crate) fn usable_cards() -> &'static [(u32, u32)] {
    static CARDS: LazyLock<Vec<(u32, u32)>> = LazyLock::new(|| {
        let card = |index| {
            let (major, minor) = Card::at(index).and_then(Card::info).ok()?.compute_capability?;
            Some((index, 10 * major + minor)).filter(|card| card.1 >= OLDEST_ARCHITECTURE)
        };
        (0..device_count().unwrap_or(0)).filter_map(card).collect()
    });
    &CARDS
}

#[derive(Clone, Copy)]
pub(crate) struct Card {
    pub(super) driver: &'static Driver,
    pub(super) handle: CUdevice,
}

impl Card {
    pub fn at(index: u32) -> Result<Card> {
        let find = || {
            let count = device_count()?;
            if index >= count {
                return Err(error!(Unavailable, "this machine has {count} GPU(s)"));
            }
            let (driver, mut handle) = (Driver::get()?, 0);
            // SAFETY: the driver has started, the index is in range, and the result has a valid place.
            unsafe { driver.cuDeviceGet(&mut handle, index as i32) }?;
            Ok(Card { driver, handle })
        };
        find().map_err(|cause| error!(Unavailable, "cannot use cuda:{index}: {cause}"))
    }

    pub fn info(self) -> Result<DeviceInfo> {
        let (mut name, mut total_memory) = ([0u8; 256], 0);
        // SAFETY: a valid device, and places of the sizes given.
        unsafe {
            self.driver.cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32 - 1, self.handle)?;
            self.driver.cuDeviceTotalMem_v2(&mut total_memory, self.handle)?;
        }
        let ask = |which| self.attribute(which);
        Ok(DeviceInfo {
            name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned(),
            total_memory,
            processors: ask(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
            compute_capability: Some((
                ask(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
                ask(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            )),
            max_shared_memory: ask(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?
                as usize,
            cooperative_launch: ask(Attribute::CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH)? != 0,
            clusters: ask(Attribute::CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH)? != 0,
            memory_pools: ask(Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)? != 0,
        })
    }

    pub fn can_access(self, peer: Card) -> Result<bool> {
        let mut can = 0;
        // SAFETY: valid devices, and a valid place for the result.
        unsafe { self.driver.cuDeviceCanAccessPeer(&mut can, self.handle, peer.handle) }?;
        Ok(can != 0)
    }

    fn attribute(self, which: Attribute) -> Result<u32> {
        let mut value = 0;
        // SAFETY: a valid device, and a valid place for the result.
        unsafe { self.driver.cuDeviceGetAttribute(&mut value, which, self.handle) }?;
        Ok(value as u32)
    }
}
