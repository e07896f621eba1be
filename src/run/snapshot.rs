//! A copy of a run's state that another thread can write out while training goes on.

use hotloop_hl::{Buffer, Filling, HostBuffer};

use crate::weights::file::{self, CHUNK, Entry, Sink};
use crate::{Device, ErrorKind, Event, Result, Stream, Tensor, Worker};

/// A buffer that the training thread has filled, for another thread to read.
pub(super) struct StagingBuffer {
    buffer: Buffer,
    /// Waiting for this, the reader does not wait for the steps that were queued later.
    filled: Event,
}

impl StagingBuffer {
    pub fn new(buffer: Buffer) -> Result<StagingBuffer> {
        Ok(StagingBuffer { filled: Worker::stream_on(buffer.device())?.mark()?, buffer })
    }
}

/// Copies staging buffers to the host, on a stream of its own.
pub(super) struct Downloader {
    stream: Stream,
    /// Pinned once, before the first step: pinning is slow, and holds up other threads' launches.
    chunk: HostBuffer,
}

impl Downloader {
    /// For buffers whose size is a multiple of `chunk`.
    pub fn new(device: Device, chunk: usize) -> Result<Downloader> {
        Ok(Downloader { stream: Stream::new(device)?, chunk: HostBuffer::zeroed(device, chunk)? })
    }

    /// Gives the first `len` bytes of `staging` to `sink`.
    pub fn download(&mut self, staging: &StagingBuffer, len: usize, sink: &mut Sink) -> Result<()> {
        let device = staging.buffer.device();
        let stream = if device == self.stream.device() { self.stream.clone() } else { Stream::new(device)? };
        stream.wait(&staging.filled)?;
        for start in (0..len).step_by(self.chunk.len()) {
            stream.download(&staging.buffer, start, &mut self.chunk)?;
            sink(&self.chunk.bytes()?[..self.chunk.len().min(len - start)])?;
        }
        Ok(())
    }
}

/// The data of a checkpoint.
pub(super) enum Snapshot {
    /// The bytes as the file has them, and how many there are.
    Packed(StagingBuffer, usize),
    /// There was no room for a copy. Training must wait until these are written, or it would copy them after all.
    Live(Vec<Tensor>),
}

impl Snapshot {
    /// Queues copies of `tensors` on the worker's device, or else makes them on the host, if either has room.
    pub fn take(entries: &[Entry], tensors: Vec<Tensor>) -> Result<Snapshot> {
        let (own, len) = (Worker::device(), entries.last().map_or(0, |entry| entry.bytes.end));
        let padded = len.next_multiple_of(CHUNK);
        let pack = |device: Device| {
            let stream = Worker::stream_on(device)?;
            let mut filling = Filling::new(&stream, padded)?;
            tensors.iter().try_for_each(|tensor| tensor.append_to(&mut filling))?;
            StagingBuffer::new(filling.finish()?)
        };
        for device in [own].into_iter().chain(own.is_cuda().then_some(Device::CPU)) {
            // Half stays free for what training does meanwhile, such as an evaluation.
            if device.can_allocate(padded.saturating_mul(2))? {
                match pack(device) {
                    Err(error) if error.kind() == ErrorKind::OutOfMemory => log::debug!("{error}"),
                    packed => return Ok(Snapshot::Packed(packed?, len)),
                }
            }
        }
        Ok(Snapshot::Live(tensors))
    }

    /// The device that holds the copy.
    pub fn device(&self) -> Option<Device> {
        match self {
            Snapshot::Packed(staging, _) => Some(staging.buffer.device()),
            Snapshot::Live(_) => None,
        }
    }

    /// Gives the bytes to `sink`, and frees them.
    pub fn write_to(self, downloader: &mut Downloader, sink: &mut Sink) -> Result<()> {
        match self {
            Snapshot::Packed(staging, len) => downloader.download(&staging, len, sink),
            Snapshot::Live(tensors) => file::write_tensors(&tensors, sink),
        }
    }
}
