//! Copies, in stream order.

use std::ops::Range;

use super::host::LARGEST_SPARE;
use super::usage::Use;
use crate::share::Share;
use crate::trace::{self, Cause};
use crate::{Access, Buffer, HostBuffer, Result, Stream, Worker, ensure, hooks};

/// A CPU stream runs smaller copies on the calling thread when it is idle.
pub(super) const INLINE_BYTES: usize = 64 << 10;

impl Stream {
    /// Copies `bytes` into `buffer` from `offset` on. The slice is free again on return.
    ///
    /// On a GPU the bytes pass through pinned memory, so the call does not wait for queued work.
    pub fn write(&self, bytes: &[u8], buffer: &Buffer, offset: usize) -> Result<()> {
        let Some(to) = self.own_address(buffer, offset, bytes.len())? else { return Ok(()) };
        if self.gpu().is_none() {
            // SAFETY: the range is inside the buffer, and the access gives this stream the right to write it.
            let copy = || unsafe { std::ptr::copy(bytes.as_ptr(), to as *mut u8, bytes.len()) };
            return self.run_on_caller(Access { reads: &[], writes: &[buffer] }, copy);
        }
        let _wait = trace::wait(Cause::PageableCopy);
        for (index, piece) in bytes.chunks(LARGEST_SPARE).enumerate() {
            let mut staged = HostBuffer::from_bytes(self.device(), piece)?;
            self.upload(&mut staged, buffer, offset + index * LARGEST_SPARE)?;
        }
        Ok(())
    }

    /// Fills `bytes` from `buffer`, from `offset` on, and waits for that.
    ///
    /// If a kernel on this stream met bad data, returns its error and clears it. If another stream wrote the buffer
    /// and has not been waited for since, its error is returned too, and stays for that stream's own wait.
    pub fn read(&self, buffer: &Buffer, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let (to, len) = (bytes.as_mut_ptr().expose_provenance(), bytes.len());
        let Some(from) = self.own_address(buffer, offset, len)? else { return Ok(()) };
        let _wait = trace::wait(Cause::HostRead);
        if self.gpu().is_some() && Share::with(|share| share.sleeps) {
            // The driver spins in a copy to ordinary memory until the stream gets there.
            self.launch_cuda(Access { reads: &[buffer], writes: &[] }, |_| Ok(()))?;
            self.block()?;
        }
        // SAFETY: both ranges are valid, and `bytes` stays borrowed until the copy has finished.
        let queued = unsafe { self.transfer(Access { reads: &[buffer], writes: &[] }, from, to, len) };
        self.synchronize()?;
        queued?;
        buffer.write_elsewhere(self).iter().try_for_each(Use::check)
    }

    /// Queues a copy of all of `host` into `buffer`, from `offset` on.
    pub fn upload(&self, host: &mut HostBuffer, buffer: &Buffer, offset: usize) -> Result<()> {
        let Some(to) = self.own_address(buffer, offset, host.len())? else { return Ok(()) };
        let from = host.address();
        self.transfer_with_host(host, Access { reads: &[], writes: &[buffer] }, from, to)
    }

    /// Queues a copy from `buffer`, from `offset` on, that fills `host`.
    pub fn download(&self, buffer: &Buffer, offset: usize, host: &mut HostBuffer) -> Result<()> {
        let Some(from) = self.own_address(buffer, offset, host.len())? else { return Ok(()) };
        let to = host.address();
        self.transfer_with_host(host, Access { reads: &[buffer], writes: &[] }, from, to)
    }

    /// Queues a copy of `range` of `from`, on any device, into `to`, on this one, from `offset` on.
    ///
    /// Between a CPU device and a GPU, the call waits until the source is ready.
    pub fn copy(&self, from: &Buffer, range: Range<usize>, to: &Buffer, offset: usize) -> Result<()> {
        let len = range.len();
        let Some(target) = self.own_address(to, offset, len)? else { return Ok(()) };
        let source = from.address_of(range.start, len)?;
        ensure!(
            from.device() != to.device() || source.abs_diff(target) >= len,
            "the two ranges of a copy overlap"
        );
        match (from.device().is_cuda(), to.device().is_cuda()) {
            (false, true) => {
                // SAFETY: the range is inside the buffer, and nothing writes it meanwhile.
                let bytes = || unsafe { std::slice::from_raw_parts(source as *const u8, len) };
                let access = Access { reads: &[from], writes: &[] };
                Worker::stream_on(from.device())?.run_on_caller(access, || self.write(bytes(), to, offset))?
            }
            (true, false) => {
                // SAFETY: the range is inside the buffer, and nothing else uses it meanwhile.
                let bytes = || unsafe { std::slice::from_raw_parts_mut(target as *mut u8, len) };
                let gpu_stream = Worker::stream_on(from.device())?;
                let access = Access { reads: &[], writes: &[to] };
                self.run_on_caller(access, || gpu_stream.read(from, range.start, bytes()))?
            }
            // SAFETY: both ranges are inside buffers that the access names, and do not overlap.
            _ => unsafe { self.transfer(Access { reads: &[from], writes: &[to] }, source, target, len) },
        }
    }

    /// Queues copies that fill each of `to` from the start of its partner in `from`, all on this device. They are one
    /// piece of work, so another thread's work on these buffers comes before all of them or after all.
    #[doc(hidden)]
    pub fn copy_all(&self, from: &[&Buffer], to: &[&Buffer]) -> Result<()> {
        let mut copies = Vec::new();
        for (from, to) in from.iter().zip(to) {
            let len = to.len();
            let places = self.own_address(from, 0, len)?.zip(self.own_address(to, 0, len)?);
            let Some((source, target)) = places else { continue };
            ensure!(source.abs_diff(target) >= len, "the two ranges of a copy overlap");
            copies.push((source, target, len));
        }
        let (access, bytes) = (Access { reads: from, writes: to }, copies.iter().map(|copy| copy.2).sum());
        let _named = hooks::plain("copy", bytes);
        if self.gpu().is_some() {
            // SAFETY: the ranges are inside buffers that the access names, and no two of a copy overlap.
            return self.launch_cuda(access, |launcher| unsafe {
                copies.iter().try_for_each(|&(from, to, len)| launcher.copy(from, to, len))
            });
        }
        self.launch_cpu(access, bytes <= INLINE_BYTES, move |_| {
            for (from, to, len) in copies {
                // SAFETY: as above.
                unsafe { std::ptr::copy_nonoverlapping(from as *const u8, to as *mut u8, len) };
            }
        })
    }

    /// The address of a range of a buffer on this stream's device; none if the range is empty.
    pub(super) fn own_address(&self, buffer: &Buffer, offset: usize, len: usize) -> Result<Option<usize>> {
        if len == 0 {
            return Ok(None);
        }
        ensure!(
            buffer.device() == self.device(),
            "{self:?} cannot fill or copy a buffer on {}",
            buffer.device()
        );
        buffer.address_of(offset, len).map(Some)
    }

    fn transfer_with_host(
        &self,
        host: &mut HostBuffer,
        access: Access<'_>,
        from: usize,
        to: usize,
    ) -> Result<()> {
        let _wait = (self.gpu().is_some() && !host.is_pinned()).then(|| trace::wait(Cause::PageableCopy));
        host.in_flight().map_or(Ok(()), |event| self.wait(event))?;
        // SAFETY: the callers checked the ranges, and the host's is kept until the event or the wait below.
        unsafe { self.transfer(access, from, to, host.len()) }?;
        let before = self.now();
        let done = self.mark().inspect_err(|_| _ = self.synchronize())?;
        access.writes.iter().for_each(|buffer| buffer.written_by(self, before, &done));
        host.busy_until(done);
        Ok(())
    }

    /// # Safety
    /// Both ranges stay valid, and free of other use, until the stream has run the copy.
    pub(crate) unsafe fn transfer(
        &self,
        access: Access<'_>,
        from: usize,
        to: usize,
        len: usize,
    ) -> Result<()> {
        let _named = hooks::plain("copy", len);
        if self.gpu().is_some() {
            // SAFETY: the caller's promise.
            return self.launch_cuda(access, |launcher| unsafe { launcher.copy(from, to, len) });
        }
        // SAFETY: the caller's promise.
        let copy =
            move |_: &_| unsafe { std::ptr::copy_nonoverlapping(from as *const u8, to as *mut u8, len) };
        self.launch_cpu(access, len <= INLINE_BYTES, copy)
    }
}
