//! The threads that CPU kernels run on. Those of a pool never wait for an event or a stream.

use std::cell::Cell;
use std::sync::{Arc, LazyLock, OnceLock};

use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::{Result, ensure, error};

/// Where a worker's CPU kernels run. See [`Worker::cpu_threads`](crate::Worker::cpu_threads).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum CpuThreads {
    /// In the pool that all such workers share, which has a thread for each core that the process may run on.
    #[default]
    Shared,
    /// In a pool of this many threads, which only the worker and those that inherit from it use.
    Private(usize),
    /// On the calling thread, before the call returns. No thread is started, for kernels or for streams.
    Inline,
}

/// Threads that start at their first use, and end when the last stream that can use them does.
#[derive(Debug)]
pub(crate) struct Pool {
    pub count: usize,
    /// With the id of the process that has the threads.
    started: OnceLock<(u32, ThreadPool)>,
}

static SHARED: LazyLock<Arc<Pool>> =
    LazyLock::new(|| Pool::new(std::thread::available_parallelism().map_or(1, usize::from)));

thread_local! {
    static OWN_POOL: Cell<Option<usize>> = const { Cell::new(None) };
}

impl CpuThreads {
    /// None for inline.
    pub(crate) fn pool(self) -> Result<Option<Arc<Pool>>> {
        const MOST: usize = 4096;
        Ok(match self {
            CpuThreads::Shared => Some(Pool::shared()),
            CpuThreads::Private(count) => {
                ensure!((1..=MOST).contains(&count), "a pool has 1 to {MOST} threads, not {count}");
                Some(Pool::new(count))
            }
            CpuThreads::Inline => None,
        })
    }
}

impl Pool {
    fn new(count: usize) -> Arc<Pool> {
        Arc::new(Pool { count, started: OnceLock::new() })
    }

    pub fn shared() -> Arc<Pool> {
        SHARED.clone()
    }

    /// The size of the pool that the calling thread belongs to, if it does.
    pub fn own_count() -> Option<usize> {
        OWN_POOL.get()
    }

    /// A failure is not kept, since the system may have room for the threads later.
    fn start(&self) -> Result<&(u32, ThreadPool)> {
        let count = self.count;
        let pool = ThreadPoolBuilder::new()
            .num_threads(count)
            .thread_name(|index| format!("hotloop-cpu-{index}"))
            .start_handler(move |_| OWN_POOL.set(Some(count)))
            .build()
            .map_err(|cause| error!(Unavailable, "cannot start the CPU's threads: {cause}"))?;
        Ok(self.started.get_or_init(|| (std::process::id(), pool)))
    }

    pub fn run<R: Send>(&self, work: impl FnOnce() -> R + Send) -> Result<R> {
        let (process, pool) = self.started.get().map_or_else(|| self.start(), Ok)?;
        if *process != std::process::id() {
            return Err(error!(
                Unavailable,
                "the CPU's threads did not survive a fork; bind a worker with inline or private threads"
            ));
        }
        Ok(pool.install(work))
    }
}

/// Runs `work` so that its `rayon` calls use the shared pool, and not the program's global one.
pub(crate) fn in_shared_pool<R: Send>(work: impl FnOnce() -> R + Send) -> Result<R> {
    SHARED.run(work)
}
