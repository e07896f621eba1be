//! The CPU as a device: the queue behind its streams, and the threads that its kernels share.

mod cgroup;
mod pool;
mod queue;
mod status;
mod system;

pub use pool::CpuThreads;
pub(crate) use pool::{Pool, in_shared_pool};
pub(crate) use queue::{Queue, Queues};
pub use status::Status;
pub(crate) use system::{free_memory, model_name, total_memory};
