//! The runtime below tensors: workers, devices, streams, events, memory, and NVIDIA's libraries.
//!
//! A thread is a [`Worker`]: it has a device, a current [`Stream`], a sync flag and a random [`Generator`]. A
//! [`Buffer`] remembers which streams use it, so the waits between streams are inserted for you. The CPU is a device
//! like any other, with asynchronous streams and events.
//!
//! ```
//! use hotloop::hl::{Buffer, Device, Stream, Worker};
//!
//! let _worker = Worker::on(Device::CPU).bind()?;
//! let other = Stream::new(Device::CPU)?;
//! let buffer = Buffer::from_bytes(&other, &[1, 2, 3])?;
//!
//! let mut bytes = [0; 3];
//! Worker::stream()?.read(&buffer, 0, &mut bytes)?; // waits for `other` by itself
//! assert_eq!(bytes, [1, 2, 3]);
//! # Ok::<(), hotloop::Error>(())
//! ```

// Item by item, so that what the crates below share among themselves stays free to change.
pub use hotloop_hl::{
    ALIGNMENT, Access, Buffer, CpuThreads, Device, DeviceInfo, Download, Event, Generator, HostBuffer,
    MemoryStats, Priority, Stream, StreamGuard, SyncGuard, Worker, WorkerGuard,
};

/// Collectives of buffers, ordered on streams like other work. [`parallel`](crate::parallel) has them for tensors.
///
/// Distinct GPUs and separate processes talk through NCCL. Threads that it cannot serve exchange copies.
///
/// ```
/// use hotloop::hl::collective::{Collective, Number, Reduction, Seat};
/// use hotloop::hl::{Buffer, Device, Stream};
///
/// let sum = |seat: Seat| -> hotloop::Result<i32> {
///     let ranks = seat.join()?;
///     let stream = Stream::new(ranks.device())?;
///     let buffer = Buffer::from_bytes(&stream, &(ranks.rank() as i32 + 1).to_ne_bytes())?;
///     ranks.run(&stream, Collective::AllReduce(Number::I32, Reduction::Sum), &buffer, &buffer)?;
///     let mut bytes = [0; 4];
///     stream.read(&buffer, 0, &mut bytes)?;
///     Ok(i32::from_ne_bytes(bytes))
/// };
/// let seats = Seat::for_threads(&[Device::Cpu(0), Device::Cpu(1)])?;
/// let threads = Vec::from_iter(seats.into_iter().map(|seat| std::thread::spawn(move || sum(seat))));
/// for thread in threads {
///     assert_eq!(thread.join().unwrap()?, 3);
/// }
/// # Ok::<(), hotloop::Error>(())
/// ```
pub mod collective {
    pub use hotloop_hl::Placement;
    pub use hotloop_hl::collective::{Collective, Communicator, CommunicatorGuard, Number, Reduction, Seat};
}

/// NVIDIA's driver. For a kernel of your own on tensors, see [`custom`](crate::custom).
pub mod cuda {
    pub use hotloop_hl::cuda::{Launcher, device_count, driver_version};
}

/// The checks of `hotloop doctor`: which devices and libraries this machine has, and whether they work.
pub mod doctor {
    pub use hotloop_hl::doctor::{Checkup, DeviceReport, LibraryReport, examine, examine_only};
}

/// NVIDIA's libraries. Nothing is linked: each is found and opened when it is first needed.
pub mod library {
    pub use hotloop_hl::library::{Library, Loaded, Version};
}
