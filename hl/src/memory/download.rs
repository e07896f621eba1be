//! A read of device memory that the host can poll.

use super::usage::Use;
use crate::trace::{self, Cause};
use crate::{Buffer, Event, HostBuffer, Result, Stream};

/// Bytes on their way to the host. See [`Stream::start_read`].
#[derive(Debug)]
pub struct Download {
    host: HostBuffer,
    done: Event,
    /// The stream that copies, and its tick then.
    copy: (Stream, u64),
    write: Option<Use>,
}

impl Stream {
    /// As [`read`](Stream::read), but only queues the copy of the `len` bytes.
    pub fn start_read(&self, buffer: &Buffer, offset: usize, len: usize) -> Result<Download> {
        self.own_address(buffer, offset, len)?;
        // The copy fills it, and only a finished `Download` shows it.
        let mut host = HostBuffer::uninit(self.gpu(), len)?;
        self.download(buffer, offset, &mut host)?;
        let done = host.in_flight().cloned().map_or_else(|| self.mark(), Ok)?;
        Ok(Download {
            host,
            done,
            copy: (self.clone(), self.now().tick),
            write: buffer.write_elsewhere(self),
        })
    }
}

impl Download {
    /// Whether [`wait`](Download::wait) would return at once.
    pub fn is_ready(&self) -> Result<bool> {
        self.done.is_ready()
    }

    /// Waits for the bytes. If a kernel met bad data, returns its error as [`Stream::read`] does.
    pub fn wait(&self) -> Result<&[u8]> {
        let _wait = trace::wait(Cause::HostRead);
        self.done.block()?;
        let (stream, tick) = &self.copy;
        if !stream.has_settled(*tick) {
            stream.take_fault()?;
        }
        self.write.iter().try_for_each(Use::check)?;
        self.host.bytes()
    }
}
