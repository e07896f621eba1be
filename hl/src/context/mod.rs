//! What the process keeps for each device that it has used.

mod account;
mod shortage;

use std::collections::BTreeMap;

use account::Account;
pub use account::MemoryStats;
use parking_lot::RwLock;
pub use shortage::Shortage;

use crate::cpu::Queues;
use crate::cuda::Gpu;
use crate::{Device, Result, profile};

/// Made at a device's first use and never dropped, so nothing here races the process's exit.
pub(crate) struct Context {
    pub device: Device,
    pub gpu: Option<&'static Gpu>,
    pub account: Account,
    /// Empty on a GPU.
    pub queues: Queues,
}

static CONTEXTS: RwLock<BTreeMap<Device, &'static Context>> = RwLock::new(BTreeMap::new());

impl Context {
    pub fn of(device: Device) -> Result<&'static Context> {
        if let Some(context) = CONTEXTS.read().get(&device) {
            return Ok(context);
        }
        // Opened outside the lock: a GPU takes a third of a second to start.
        let gpu = match device {
            Device::Cpu(_) => None,
            Device::Cuda(index) => Some(Gpu::open(index)?),
        };
        let make = || {
            &*Box::leak(Box::new(Context {
                device,
                gpu,
                account: Account::default(),
                queues: Queues::default(),
            }))
        };
        let context = *CONTEXTS.write().entry(device).or_insert_with(make);
        profile::automatic::device_opened(context);
        Ok(context)
    }

    /// Those of the devices that have been used.
    pub fn all() -> Vec<&'static Context> {
        CONTEXTS.read().values().copied().collect()
    }

    /// Waits for the work on every stream of the device.
    pub fn synchronize(&self) -> Result<()> {
        self.queues.drain();
        self.gpu.map_or(Ok(()), Gpu::synchronize).map_err(|error| error.on(self.device))
    }
}
