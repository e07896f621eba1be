//! Allocating and freeing, and each device's memory settings.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::sync::Arc;

use hotloop_hl::{Access, Buffer, HostBuffer, error};

use crate::blocks::{self, Block};
use crate::device::device_at;
use crate::status::{Status, answer, call};
use crate::stream::{STREAMS, StreamEntry, StreamHandle, queue_nothing, synchronize_used_devices};

/// Device memory that exists from this point of the stream. It is not zeroed, and its address is a
/// multiple of 256. Size 0 gives null.
#[unsafe(no_mangle)]
pub extern "C" fn hotloop_allocate(
    stream: *mut StreamHandle,
    size: usize,
    memory: Option<&mut MaybeUninit<*mut c_void>>,
) -> Status {
    answer(memory, || {
        let StreamEntry { stream, id, .. } = STREAMS.get(stream)?;
        if size == 0 {
            return Ok(std::ptr::null_mut());
        }
        // SAFETY: only C code reads the bytes, and it is told that they are not set.
        let buffer = unsafe { Buffer::uninit(&stream, size) }?;
        let address = buffer.address();
        blocks::insert(address, Block::Device(id, Arc::new(buffer)));
        Ok(address as *mut c_void)
    })
}

/// Frees device memory after the work on `stream`, and after the copies and fills that use it on other
/// streams that are not raw. A null pointer is harmless.
#[unsafe(no_mangle)]
pub extern "C" fn hotloop_free(stream: *mut StreamHandle, memory: *mut c_void) -> Status {
    call(|| {
        let (StreamEntry { stream, id, .. }, address) = (STREAMS.get(stream)?, memory.addr());
        let accept = |block: &Block| match block {
            Block::Device(owner, _) => blocks::ensure_owner(address, *owner, id),
            Block::Host(_) => Err(error!(Invalid, "{address:#x} is host memory: use hotloop_host_free")),
        };
        if address != 0
            && let Block::Device(_, buffer) = blocks::remove(address, accept)?
        {
            // An empty write, so that the free follows the program's own kernels on this stream too.
            queue_nothing(&stream, Access { reads: &[], writes: &[&buffer] })?;
        }
        Ok(())
    })
}

/// Zeroed host memory for asynchronous copies, pinned if `device` is a GPU. Where pinning fails, or
/// HOTLOOP_NO_PINNED=1 is set, the memory is ordinary. Size 0 gives null.
#[unsafe(no_mangle)]
pub extern "C" fn hotloop_host_allocate(
    device: i32,
    size: usize,
    memory: Option<&mut MaybeUninit<*mut c_void>>,
) -> Status {
    answer(memory, || {
        let device = device_at(device)?;
        if size == 0 {
            return Ok(std::ptr::null_mut());
        }
        let mut buffer = HostBuffer::zeroed(device, size)?;
        let start = buffer.bytes_mut()?.as_mut_ptr();
        blocks::insert(start.expose_provenance(), Block::Host(Arc::new(buffer)));
        Ok(start.cast())
    })
}

/// Waits for every device that has had a stream, and frees host memory. A null pointer is harmless.
#[unsafe(no_mangle)]
pub extern "C" fn hotloop_host_free(memory: *mut c_void) -> Status {
    call(|| {
        if memory.is_null() {
            return Ok(());
        }
        let block = blocks::remove(memory.addr(), |block| match block {
            Block::Host(_) => Ok(()),
            Block::Device(..) => Err(error!(Invalid, "{memory:p} is device memory: use hotloop_free")),
        })?;
        // After a device failure a copy may still be running, and leaking is the safe choice.
        synchronize_used_devices().inspect_err(|_| std::mem::forget(block.clone()))
    })
}

/// The device whose allocation holds `pointer`, or -1 if it is not in memory from hotloop_allocate.
#[unsafe(no_mangle)]
pub extern "C" fn hotloop_memory_device(
    pointer: *const c_void,
    device: Option<&mut MaybeUninit<i32>>,
) -> Status {
    answer(device, || {
        Ok(if let Ok(Some((Block::Device(id, _), _))) = blocks::find(pointer.addr(), 0) { id } else { -1 })
    })
}

/// Whether `size` more bytes are within the device's cap and within its free and cached memory.
#[unsafe(no_mangle)]
pub extern "C" fn hotloop_memory_can_allocate(
    device: i32,
    size: usize,
    can: Option<&mut MaybeUninit<bool>>,
) -> Status {
    answer(can, || device_at(device)?.can_allocate(size))
}

/// Caps the device's live bytes. SIZE_MAX lifts the cap.
#[unsafe(no_mangle)]
pub extern "C" fn hotloop_memory_set_limit(device: i32, size: usize) -> Status {
    call(|| device_at(device)?.set_memory_limit(Some(size)))
}

/// Restarts the device's peak from the bytes that are live now.
#[unsafe(no_mangle)]
pub extern "C" fn hotloop_memory_reset_peak(device: i32) -> Status {
    call(|| device_at(device)?.reset_peak_memory())
}

/// Waits for the frees that are still queued, and returns the device's freed memory to the system.
#[unsafe(no_mangle)]
pub extern "C" fn hotloop_memory_release_cached(device: i32) -> Status {
    call(|| device_at(device)?.release_cached_memory())
}
