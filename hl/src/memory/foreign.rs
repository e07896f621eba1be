//! Memory that other code lends to Hotloop.

use super::{ALIGNMENT, Buffer};
use crate::stream::{Stream, release_finished};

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
        release_finished();
        let offset = address % ALIGNMENT;
        // SAFETY: the caller's promise, and the start is aligned.
        let mut buffer = unsafe { Buffer::from_raw(stream, address - offset, offset + len) };
        buffer.release = Some(Box::new(release));
        (buffer, offset)
    }
}
