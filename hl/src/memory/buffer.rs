//! Device memory that is allocated and freed in stream order.

use std::alloc::Layout;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use super::ALIGNMENT;
use super::usage::Usage;
use crate::context::Context;
use crate::stream::{Engine, Release, retire};
use crate::{Device, Result, Stream, Worker, ensure, hooks};

/// Bytes on one device.
///
/// A buffer knows its last writer and its readers since. Using it on another stream inserts the
/// wait, and its memory is reused only after its last use, however early it is dropped.
#[derive(derive_more::Debug)]
#[debug("{len} bytes on {}", self.device())]
pub struct Buffer {
    address: usize,
    len: usize,
    /// False for memory that someone else frees.
    owned: bool,
    /// Tells that someone, if they asked.
    pub(super) release: Option<Release>,
    context: &'static Context,
    pub(super) usage: Mutex<Usage>,
}

impl Buffer {
    /// `len` zero bytes on the stream's device.
    pub fn zeroed(stream: &Stream, len: usize) -> Result<Buffer> {
        let buffer = Self::allocate(stream, len)?;
        stream.fill_bytes(&buffer, 0..len, 0)?;
        Ok(buffer)
    }

    /// A copy of `bytes` on the stream's device.
    pub fn from_bytes(stream: &Stream, bytes: &[u8]) -> Result<Buffer> {
        let buffer = Self::allocate(stream, bytes.len())?;
        stream.write(bytes, &buffer, 0)?;
        Ok(buffer)
    }

    /// `len` bytes on the stream's device, with whatever was there before.
    ///
    /// # Safety
    /// Each byte must be written before it is read.
    pub unsafe fn uninit(stream: &Stream, len: usize) -> Result<Buffer> {
        let buffer = Self::allocate(stream, len)?;
        if Worker::poisons() {
            stream.fill_bytes(&buffer, 0..len, 0xFF)?;
        }
        Ok(buffer)
    }

    /// Stands for memory that other code owns, so that streams can copy and fill it. It counts as
    /// last written by the work on `stream` so far, is not counted as Hotloop's, and is never freed.
    ///
    /// # Safety
    /// The stream's device can copy from and to the `len` bytes at `address`. They stay valid, and
    /// free of other use, until all work that names this buffer has run. Before anything but a copy or
    /// a fill uses the buffer, `address` is a multiple of [`Buffer::least_alignment`].
    #[doc(hidden)]
    pub unsafe fn from_raw(stream: &Stream, address: usize, len: usize) -> Buffer {
        let usage = Mutex::new(Usage::starting_on(stream));
        Buffer { address, len, owned: false, release: None, context: stream.context(), usage }
    }

    fn allocate(stream: &Stream, len: usize) -> Result<Buffer> {
        let context = stream.context();
        let address = match stream.engine() {
            _ if len == 0 => Some(ALIGNMENT),
            _ if !context.account.allows(len) || context.account.shortage.strikes() => None,
            Engine::Cpu(_) => {
                allocate_host(len).or_else(|| context.release_cached().ok().and_then(|()| allocate_host(len)))
            }
            Engine::Cuda(raw) => raw.launcher().allocate(len)?,
        };
        let address = address.ok_or_else(|| context.out_of_memory(len))?;
        let usage = Mutex::new(Usage::starting_on(stream));
        let buffer = Buffer { address, len, owned: len > 0, release: None, context, usage };
        if context.account.add(len) || len == 0 {
            if hooks::is_on() && len > 0 {
                hooks::allocation(context.device, address, len, context.account.live());
            }
            return Ok(buffer);
        }
        // Another thread took the last of the limit meanwhile.
        drop(buffer);
        Err(context.out_of_memory(len))
    }

    /// The size in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the size is zero.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The device that holds the bytes.
    pub fn device(&self) -> Device {
        self.context.device
    }

    /// The address on the device. Use it only in work that names this buffer in its [`Access`](crate::Access).
    pub fn address(&self) -> usize {
        self.address
    }

    /// The address of `len` bytes from `offset`, which must lie within the buffer.
    #[doc(hidden)]
    pub fn address_of(&self, offset: usize, len: usize) -> Result<usize> {
        ensure!(
            offset.checked_add(len).is_some_and(|end| end <= self.len),
            "{len} bytes from offset {offset} do not fit in a buffer of {}",
            self.len
        );
        Ok(self.address + offset)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let (address, len) = (self.address, self.len);
        if let Some(release) = self.release.take() {
            match self.usage.get_mut().last_stream(self.context.device) {
                Ok(stream) => retire(&stream, release),
                Err(_) => std::mem::forget(release),
            }
        }
        if !self.owned {
            return;
        }
        let account = &self.context.account;
        account.subtract(len);
        if hooks::is_on() {
            hooks::allocation(self.context.device, address, 0, account.live());
        }
        // If the uses cannot be ordered the device has failed, and leaking is the safe choice.
        let Ok(stream) = self.usage.get_mut().last_stream(self.context.device) else { return };
        match stream.engine() {
            // SAFETY: the block came from `allocate_host(len)`, and its last use is over.
            Engine::Cpu(queue) if queue.is_idle() => unsafe { free_host(address, len) },
            Engine::Cpu(queue) => {
                account.retiring.fetch_add(len, Relaxed);
                let _ = queue.push(Box::new(move |_| {
                    // SAFETY: as above, by the time that this runs.
                    unsafe { free_host(address, len) };
                    account.retiring.fetch_sub(len, Relaxed);
                }));
            }
            // SAFETY: the block came from this GPU's pool, and this stream comes after its last use.
            Engine::Cuda(raw) => unsafe { raw.launcher().recycle(address, len) },
        }
    }
}

/// Ordinary aligned memory; none if the system has too little. `len` is not zero.
pub(super) fn allocate_host(len: usize) -> Option<usize> {
    let layout = Layout::from_size_align(len.max(1), ALIGNMENT).ok()?;
    // SAFETY: the layout's size is not zero.
    let block = unsafe { std::alloc::alloc(layout) };
    (!block.is_null()).then(|| block.expose_provenance())
}

/// # Safety
/// `address` came from `allocate_host(len)`, and is not used again.
pub(super) unsafe fn free_host(address: usize, len: usize) {
    // SAFETY: `allocate_host` checked this layout.
    unsafe {
        std::alloc::dealloc(address as *mut u8, Layout::from_size_align_unchecked(len.max(1), ALIGNMENT))
    }
}
