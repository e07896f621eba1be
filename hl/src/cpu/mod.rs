//! The CPU as a device: the queue behind its streams, and the threads that its kernels share.

mod pool;
mod queue;
mod status;

pub use pool::{in_pool, threads};
pub(crate) use queue::Queue;
pub use status::Status;
