//! Host memory for asynchronous copies: pinned for a GPU, and safe to touch or drop at any time.

use std::sync::{LazyLock, Once};

use parking_lot::Mutex;

use super::buffer::{allocate_host, free_host};
use crate::context::Context;
use crate::cuda::Gpu;
use crate::error::readable;
use crate::{Device, Event, Result, error};

/// Host bytes that streams copy from and to without blocking the caller.
///
/// Looking at the bytes waits for the copies in flight, and the memory outlives them even if the
/// buffer is dropped first. Where pinning fails, or `HOTLOOP_NO_PINNED=1` turns it off, the memory is
/// ordinary: copies are then slower, and may block.
#[derive(derive_more::Debug)]
#[debug("{len} host bytes")]
pub struct HostBuffer {
    /// Some until the drop.
    block: Option<Block>,
    len: usize,
}

struct Block {
    address: usize,
    capacity: usize,
    pinned_by: Option<&'static Gpu>,
    /// Follows the latest copy, which itself follows all earlier ones.
    in_flight: Option<Event>,
}

/// Pinning takes far longer than a small copy, so small pinned blocks are kept for reuse.
static SPARE: Mutex<Vec<Block>> = Mutex::new(Vec::new());
pub(super) const LARGEST_SPARE: usize = 4 << 20;
const SPARES_OF_A_SIZE: usize = 8;

impl HostBuffer {
    /// `len` zero bytes for copies to and from `device`. They are pinned if that is a GPU.
    pub fn zeroed(device: Device, len: usize) -> Result<HostBuffer> {
        let buffer = Self::uninit(Context::of(device)?.gpu, len)?;
        // SAFETY: the block holds at least `len` bytes, and no copy is using it.
        unsafe { std::ptr::write_bytes(buffer.address() as *mut u8, 0, len) };
        Ok(buffer)
    }

    /// A copy of `bytes`, for copies to `device`.
    pub fn from_bytes(device: Device, bytes: &[u8]) -> Result<HostBuffer> {
        let buffer = Self::uninit(Context::of(device)?.gpu, bytes.len())?;
        // SAFETY: the block is new to us, holds at least that many bytes, and no copy is using it.
        unsafe { std::ptr::copy_nonoverlapping(bytes.as_ptr(), buffer.address() as *mut u8, bytes.len()) };
        Ok(buffer)
    }

    pub(crate) fn uninit(gpu: Option<&'static Gpu>, len: usize) -> Result<HostBuffer> {
        static PINNING: LazyLock<bool> = LazyLock::new(|| {
            std::env::var_os("HOTLOOP_NO_PINNED").is_none_or(|value| value.is_empty() || value == "0")
        });
        let gpu = gpu.filter(|_| *PINNING);
        let block = match gpu {
            Some(gpu) if len <= LARGEST_SPARE => {
                let capacity = len.next_power_of_two().max(4096);
                Block::take_spare(capacity, gpu.device())?
                    .map_or_else(|| Block::new(Some(gpu), capacity), Ok)?
            }
            _ => Block::new(gpu, len)?,
        };
        Ok(HostBuffer { block: Some(block), len })
    }

    /// The size in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the size is zero.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Whether the memory is pinned, so that a GPU copies it at full speed.
    pub fn is_pinned(&self) -> bool {
        self.block.as_ref().is_some_and(|block| block.pinned_by.is_some())
    }

    /// Waits for the copies in flight, and returns the bytes.
    pub fn bytes(&self) -> Result<&[u8]> {
        self.block.iter().try_for_each(Block::settle)?;
        // SAFETY: the bytes are initialised, and a new copy needs `&mut self`.
        Ok(unsafe { std::slice::from_raw_parts(self.address() as *const u8, self.len) })
    }

    /// Waits for the copies in flight, and returns the bytes for writing.
    pub fn bytes_mut(&mut self) -> Result<&mut [u8]> {
        self.block.iter().try_for_each(Block::settle)?;
        // SAFETY: as in `bytes`, and the borrow is exclusive.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.address() as *mut u8, self.len) })
    }

    pub(crate) fn address(&self) -> usize {
        self.block.as_ref().map_or(0, |block| block.address)
    }

    /// The event after the copies in flight. A new copy must come after it.
    pub(super) fn in_flight(&self) -> Option<&Event> {
        self.block.as_ref()?.in_flight.as_ref()
    }

    /// Notes that the memory is in use until `event`, which comes after all earlier copies.
    pub(crate) fn busy_until(&mut self, event: Event) {
        if let Some(block) = &mut self.block {
            block.in_flight = Some(event);
        }
    }
}

impl Drop for HostBuffer {
    fn drop(&mut self) {
        let Some(block) = self.block.take() else { return };
        if block.pinned_by.is_some() && block.capacity <= LARGEST_SPARE {
            let mut spare = SPARE.lock();
            let alike = |other: &&Block| (other.capacity, other.user()) == (block.capacity, block.user());
            if spare.iter().filter(alike).count() < SPARES_OF_A_SIZE {
                spare.push(block);
            }
        }
    }
}

impl Block {
    fn new(gpu: Option<&'static Gpu>, capacity: usize) -> Result<Block> {
        if let Some(gpu) = gpu {
            let cause = match gpu.allocate_pinned(capacity) {
                Ok(Some(address)) => {
                    return Ok(Block { address, capacity, pinned_by: Some(gpu), in_flight: None });
                }
                Ok(None) => "too little is left".to_owned(),
                Err(cause) => cause.to_string(),
            };
            static WARNED: Once = Once::new();
            WARNED.call_once(|| {
                log::warn!("cannot pin {}, so copies will be slower: {cause}", readable(capacity))
            });
        }
        let address = allocate_host(capacity).ok_or_else(|| {
            error!(OutOfMemory, "the host is out of memory: asked for {}", readable(capacity))
        })?;
        Ok(Block { address, capacity, pinned_by: None, in_flight: None })
    }

    /// The device of the latest copy.
    fn user(&self) -> Option<Device> {
        self.in_flight.as_ref().map(Event::device)
    }

    /// A kept block that no copy is using. If all of this size are in use and `device` may keep no more,
    /// waits for its oldest: that bounds how far uploads run ahead of it.
    ///
    /// It never waits for another GPU's copy, which may stand behind a collective that waits for this thread.
    fn take_spare(capacity: usize, device: Device) -> Result<Option<Block>> {
        let mut spare = SPARE.lock();
        let fitting = || spare.iter().enumerate().filter(|(_, block)| block.capacity == capacity);
        let ready =
            fitting().find(|(_, block)| block.in_flight.iter().all(|e| e.is_ready().unwrap_or(false)));
        let own = || fitting().filter(|(_, block)| block.user() == Some(device));
        let chosen = ready.or_else(|| own().next().filter(|_| own().count() >= SPARES_OF_A_SIZE));
        let Some((index, _)) = chosen else { return Ok(None) };
        let mut block = spare.remove(index);
        drop(spare);
        block.settle()?;
        block.in_flight = None;
        Ok(Some(block))
    }

    fn settle(&self) -> Result<()> {
        self.in_flight.iter().try_for_each(Event::block)
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // After a device failure a copy may still be running, and leaking is the safe choice.
        if self.settle().is_ok() {
            match self.pinned_by {
                // SAFETY: the block came from `allocate_pinned`, and its copies have finished.
                Some(gpu) => unsafe { gpu.free_pinned(self.address) },
                // SAFETY: the block came from `allocate_host`, and its copies have finished.
                None => unsafe { free_host(self.address, self.capacity) },
            }
        }
    }
}
