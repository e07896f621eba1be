//! The profiler: where a step's time went, and how much of it could be won.
//!
//! ```
//! use hotloop_hl::profile::{self, Cause, Profiler};
//! use hotloop_hl::{Buffer, Device, Worker};
//!
//! let _worker = Worker::on(Device::CPU).bind()?;
//! let session = Profiler::new().skip(2).take(3).start()?;
//! for _ in 0..10 {
//!     let _range = profile::range("clear");
//!     drop(profile::wait(Cause::Data));
//!     Buffer::zeroed(&Worker::stream()?, 1 << 20)?;
//!     profile::step();
//! }
//! let profile = session.finish()?;
//! assert_eq!(profile.steps(), 3);
//! println!("{profile}");
//! # Ok::<(), hotloop_hl::Error>(())
//! ```
//!
//! A process has one session at a time, which sees all of its threads and devices.

pub(crate) mod automatic;
mod ceiling;
mod collect;
mod idle;
mod memory;
mod merge;
mod ranks;
mod session;
mod summary;
mod timeline;
mod tracks;
mod view;

pub use idle::IdleTime;
pub use ranks::RankSummary;
pub use session::{Profiler, Session, step, step_ran};
pub use summary::{DeviceSummary, OperationTime, Profile};

pub use crate::trace::{Cause, Range, Wait, range, wait};
