//! The private thread pool of CPU kernels. Its threads never wait for an event or a stream.

use std::sync::OnceLock;

use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::{Result, error};

/// How many threads a CPU kernel can use: one for each core that the process may run on.
pub fn threads() -> usize {
    static THREADS: OnceLock<usize> = OnceLock::new();
    *THREADS.get_or_init(|| std::thread::available_parallelism().map_or(1, usize::from))
}

/// Runs `work` so that its `rayon` calls use Hotloop's pool, and not the program's global one.
pub fn in_pool<R: Send>(work: impl FnOnce() -> R + Send) -> Result<R> {
    static POOL: OnceLock<Result<ThreadPool>> = OnceLock::new();
    let pool = POOL.get_or_init(|| {
        let builder = ThreadPoolBuilder::new().num_threads(threads());
        let pool = builder.thread_name(|index| format!("hotloop-cpu-{index}")).build();
        pool.map_err(|cause| error!(Unavailable, "cannot start the CPU's threads: {cause}"))
    });
    Ok(pool.as_ref().map_err(Clone::clone)?.install(work))
}
