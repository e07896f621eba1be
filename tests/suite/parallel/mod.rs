//! Data-parallel training. The bodies ask for their rank, so the same ones serve threads and launched processes.

mod collectives;
mod failures;
mod gradients;
mod large;
mod nccl;
mod shards;
mod split;
pub mod stubs;

use std::time::Duration;

pub use gradients::Spy;
use hotloop::parallel::Parallel;
use hotloop::{Device, Result, Worker};

use crate::support::fresh_cpu;

/// A job of `ranks` threads: on CPU devices of their own, or all on the one GPU.
pub fn threads(device: Device, ranks: usize) -> Parallel {
    let devices = (0..ranks).map(|_| if device.is_cuda() { device } else { fresh_cpu() });
    Parallel::on(devices).seed(1).time_limit(Duration::from_secs(60))
}

/// Runs `body` on each rank of `job`, as a function that makes its own worker would, with new memory poisoned.
fn poisoned<T: Send>(job: &Parallel, body: impl Fn() -> Result<T> + Sync) -> Result<Vec<T>> {
    job.run(|| {
        let _worker = Worker::on(Device::best()).seed(1).poison(true).bind()?;
        body()
    })
}
