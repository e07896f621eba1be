//! Copies and fills on plain pointers, checked against the allocations that they lie in.

use std::ffi::c_void;
use std::ops::Range;
use std::sync::Arc;

use hotloop_hl::{Buffer, Result, Worker, ensure, error};

use crate::blocks::{self, Block};
use crate::status::{Status, call, call_for};
use crate::stream::{STREAMS, StreamEntry, StreamHandle};

impl StreamEntry {
    /// The buffer and range behind memory of this stream's device.
    ///
    /// # Safety
    /// On a raw stream, memory that Hotloop did not allocate is valid until the work has run.
    unsafe fn own(&self, address: usize, len: usize) -> Result<(Arc<Buffer>, Range<usize>)> {
        if !self.raw {
            let (owner, buffer, offset) = blocks::find_on_device(address, len)?;
            blocks::ensure_owner(address, owner, self.id)?;
            return Ok((buffer, offset..offset + len));
        }
        if let Some((Block::Device(_, buffer), _)) = blocks::find(address, len)? {
            let (there, here) = (buffer.device(), self.stream.device());
            ensure!(there.is_cuda() == here.is_cuda(), "a stream on {here} cannot fill memory of {there}");
        }
        // SAFETY: the caller's promise.
        Ok((Arc::new(unsafe { Buffer::from_raw(&self.stream, address, len) }), 0..len))
    }

    /// Host memory as a buffer, if it is Hotloop's own, whose free waits for the copies.
    fn lasting_host(&self, address: usize, len: usize) -> Result<Option<Buffer>> {
        match blocks::find(address, len)? {
            Some((Block::Device(id, _), _)) => {
                Err(error!(Invalid, "{address:#x} is memory of device {id}, not of the host"))
            }
            // SAFETY: the range lies in a block that outlives the copy.
            Some((Block::Host(_), _)) => Ok(Some(unsafe { Buffer::from_raw(&self.stream, address, len) })),
            None => Ok(None),
        }
    }

    /// A copy in any direction that is ordered by its stream alone.
    ///
    /// # Safety
    /// Memory that Hotloop did not allocate is valid, as for `cudaMemcpyAsync`.
    unsafe fn copy_raw(&self, to: usize, from: usize, len: usize) -> Result<()> {
        let ends = [blocks::find(to, len)?, blocks::find(from, len)?];
        if to == from {
            return Ok(());
        }
        let on_cpu = !self.stream.device().is_cuda();
        let gpu = ends.iter().find_map(|end| match end {
            Some((Block::Device(_, buffer), _)) => Some(buffer.device()).filter(|device| device.is_cuda()),
            _ => None,
        });
        // A CPU cannot reach a GPU's memory, so that GPU copies while the stream stands still.
        let stand_in =
            gpu.filter(|_| on_cpu).map(|gpu| self.stream.synchronize().and_then(|()| Worker::stream_on(gpu)));
        let stand_in = stand_in.transpose()?;
        let stream = stand_in.as_ref().unwrap_or(&self.stream);
        // SAFETY: the caller's promise.
        let [target, source] = [to, from].map(|address| unsafe { Buffer::from_raw(stream, address, len) });
        stream.copy(&source, 0..len, &target, 0)?;
        // CUDA is done with ordinary host memory when the call returns, so a CPU must be too.
        let must_finish = stand_in.is_some() || (on_cpu && ends.iter().any(Option::is_none));
        if must_finish { stream.synchronize() } else { Ok(()) }
    }
}

/// Runs `checked` for a copy that is not empty and not on a raw stream.
///
/// # Safety
/// As for [`StreamEntry::copy_raw`].
unsafe fn copy<C: FnOnce(&StreamEntry, usize, usize) -> Result<()>>(
    stream: *mut StreamHandle,
    to: *mut c_void,
    from: *const c_void,
    size: usize,
    checked: C,
) -> Status {
    call_for::<C>(|| match (STREAMS.get(stream)?, to.expose_provenance(), from.expose_provenance()) {
        _ if size == 0 => Ok(()),
        // SAFETY: the caller's promise.
        (entry, to, from) if entry.raw => unsafe { entry.copy_raw(to, from, size) },
        (entry, to, from) => checked(&entry, to, from),
    })
}

/// Queues a copy from the host to the stream's device. Memory from hotloop_host_allocate is read when
/// the stream gets there; any other is free again on return. Size 0 does nothing, in every copy and fill.
///
/// # Safety
/// Memory that Hotloop did not allocate holds `size` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hotloop_upload(
    stream: *mut StreamHandle,
    to: *mut c_void,
    from: *const c_void,
    size: usize,
) -> Status {
    // SAFETY: the caller's promise.
    unsafe {
        copy(stream, to, from, size, |entry, to, from| {
            let (target, range) = entry.own(to, size)?;
            match entry.lasting_host(from, size)? {
                Some(source) => entry.stream.copy(&source, 0..size, &target, range.start),
                None => entry.stream.write(
                    std::slice::from_raw_parts(from as *const u8, size),
                    &target,
                    range.start,
                ),
            }
        })
    }
}

/// Queues a copy from the stream's device to the host. Memory from hotloop_host_allocate is written when
/// the stream gets there; for any other, the call waits.
///
/// # Safety
/// Memory that Hotloop did not allocate holds `size` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hotloop_download(
    stream: *mut StreamHandle,
    to: *mut c_void,
    from: *const c_void,
    size: usize,
) -> Status {
    // SAFETY: the caller's promise.
    unsafe {
        copy(stream, to, from, size, |entry, to, from| {
            let (source, range) = entry.own(from, size)?;
            match entry.lasting_host(to, size)? {
                Some(target) => entry.stream.copy(&source, range, &target, 0),
                None => entry.stream.read(
                    &source,
                    range.start,
                    std::slice::from_raw_parts_mut(to as *mut u8, size),
                ),
            }
        })
    }
}

/// Queues a copy from any device to the stream's. On a raw stream it copies in any direction.
///
/// # Safety
/// Memory that Hotloop did not allocate holds `size` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hotloop_copy(
    stream: *mut StreamHandle,
    to: *mut c_void,
    from: *const c_void,
    size: usize,
) -> Status {
    // SAFETY: the caller's promise.
    unsafe {
        copy(stream, to, from, size, |entry, to, from| {
            let ((target, range), (_, source, offset)) =
                (entry.own(to, size)?, blocks::find_on_device(from, size)?);
            entry.stream.copy(&source, offset..offset + size, &target, range.start)
        })
    }
}

fn bytes_of(count: usize, width: usize) -> Result<usize> {
    count.checked_mul(width).ok_or_else(|| error!(Invalid, "{count} values of {width} bytes cannot exist"))
}

/// Queues filling device memory with `count` copies of a value of 1 to 16 bytes.
///
/// # Safety
/// `value` holds `value_size` bytes. On a raw stream, memory that Hotloop did not allocate holds all the copies.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hotloop_fill(
    stream: *mut StreamHandle,
    to: *mut c_void,
    count: usize,
    value: *const c_void,
    value_size: usize,
) -> Status {
    call(|| {
        let entry = STREAMS.get(stream)?;
        if count == 0 {
            return Ok(());
        }
        ensure!(!value.is_null(), "the value is null");
        ensure!((1..=16).contains(&value_size), "a value to fill with has 1 to 16 bytes, not {value_size}");
        // SAFETY: the caller's promise.
        unsafe {
            let (buffer, range) = entry.own(to.expose_provenance(), bytes_of(count, value_size)?)?;
            entry.stream.fill_with(&buffer, range, std::slice::from_raw_parts(value.cast(), value_size))
        }
    })
}

/// Fills device memory with the thread's next `count` random numbers, uniform in (0, 1]. They are those of
/// cuRAND's Philox generator, on every device. With the sync flag on, the call waits for the kernel.
///
/// # Safety
/// On a raw stream, memory that Hotloop did not allocate holds `count` floats.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hotloop_fill_uniform(
    stream: *mut StreamHandle,
    to: *mut f32,
    count: usize,
) -> Status {
    call(|| {
        let entry = STREAMS.get(stream)?;
        if count == 0 {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        let (buffer, range) =
            unsafe { entry.own(to.expose_provenance(), bytes_of(count, size_of::<f32>())?) }?;
        entry.stream.fill_uniform(&buffer, range)
    })
}
