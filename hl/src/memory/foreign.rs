//! Memory that other code lends to Hotloop.

use super::{ALIGNMENT, Buffer};
use crate::stream::{Stream, release_finished};
use crate::{Device, Result, ensure};

impl Buffer {
    /// Stands for `len` bytes at `address` that other code owns, as written by the work on `stream` so far.
    ///
    /// Kernels expect a buffer to start at a multiple of [`ALIGNMENT`]. So this one starts at the multiple before
    /// `address`, and comes with the offset of `address` in it.
    ///
    /// `release` is called when the buffer is dropped. If work that uses it is still queued then, it is called
    /// once that has run: by the next wait for a stream or a device, or the next call of this function, on any thread.
    ///
    /// # Safety
    /// The bytes are initialised memory of the stream's device, and stay valid until `release`. Nothing else writes
    /// them while work that names this buffer is queued. The buffer's bytes before the offset are never used.
    pub unsafe fn foreign(
        stream: &Stream,
        address: usize,
        len: usize,
        release: impl FnOnce() + Send + Sync + 'static,
    ) -> (Buffer, usize) {
        let offset = address % ALIGNMENT;
        // SAFETY: the caller's promise, and the start is aligned.
        (unsafe { Buffer::lent(stream, address - offset, offset + len, release) }, offset)
    }

    /// As [`foreign`](Self::foreign), for a buffer that starts at `address` itself, as that of a state must. It is an
    /// error unless that is a multiple of [`least_alignment`](Self::least_alignment), and `release` is then not called.
    ///
    /// # Safety
    /// As for [`foreign`](Self::foreign).
    pub unsafe fn foreign_at(
        stream: &Stream,
        address: usize,
        len: usize,
        release: impl FnOnce() + Send + Sync + 'static,
    ) -> Result<Buffer> {
        let (device, least) = (stream.device(), Self::least_alignment(stream.device()));
        ensure!(
            address > 0 && address.is_multiple_of(least),
            "a buffer on {device} starts at a multiple of {least}, not at {address:#x}"
        );
        // SAFETY: the caller's promise, and the start is aligned.
        Ok(unsafe { Buffer::lent(stream, address, len, release) })
    }

    /// What the address of a buffer on `device` is a multiple of: [`ALIGNMENT`] on a GPU. A CPU's kernels need only
    /// whole elements, and copy four bytes at a time.
    pub fn least_alignment(device: Device) -> usize {
        if device.is_cuda() { ALIGNMENT } else { 4 }
    }

    /// # Safety
    /// As for [`from_raw`](Self::from_raw), until `release`.
    unsafe fn lent(
        stream: &Stream,
        address: usize,
        len: usize,
        release: impl FnOnce() + Send + Sync + 'static,
    ) -> Buffer {
        release_finished();
        // SAFETY: the caller's promise.
        let mut buffer = unsafe { Buffer::from_raw(stream, address, len) };
        buffer.release = Some(Box::new(release));
        buffer
    }
}
