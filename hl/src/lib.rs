//! Hotloop's worker runtime.
//!
//! A thread is a [`Worker`]: it has a device, a current [`Stream`], a sync flag and a random
//! [`Generator`]. Work is queued on streams, and a [`Buffer`] remembers which streams use it, so
//! the waits between streams are inserted for you. The CPU is a device like any other, with
//! asynchronous streams and events. NVIDIA's libraries are opened when first needed.
//!
//! Programs use it through `hotloop::hl`. This crate's own interface may change in any release.

pub mod collective;
mod context;
mod control;
pub mod cpu;
pub mod cuda;
mod device;
pub mod doctor;
mod error;
pub mod hooks;
pub mod library;
mod mapped;
mod memory;
mod placement;
pub mod process;
pub mod profile;
pub mod random;
mod selection;
mod share;
mod stream;
pub mod trace;
mod worker;

pub use context::{MemoryStats, Shortage};
pub use cpu::CpuThreads;
pub use device::{Device, DeviceInfo};
pub use error::{Error, ErrorKind, Result, panic_text, readable, readable_limit};
pub use mapped::MappedFile;
pub use memory::{ALIGNMENT, Access, Buffer, Download, Filling, HostBuffer};
pub use placement::Placement;
pub use random::Generator;
pub use share::{Priority, cpu_threads};
pub use stream::{Event, Stream};
pub use worker::{StreamGuard, SyncGuard, SyncPause, Worker, WorkerGuard};
