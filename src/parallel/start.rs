//! Starting the ranks of this process, and ending them together.

use std::time::Duration;

use hotloop_hl::collective::{Communicator, Seat};
use hotloop_hl::{Device, Error, ErrorKind, Generator, Placement, Result, Worker, ensure, error};
use hotloop_math::{Modes, Tensor};

/// What a program's main thread usually has.
const STACK: usize = 8 << 20;

/// Runs one function on every rank of a job: a thread for each device, or this process's part of what `torchrun`,
/// `mpirun` or `srun` has started. See [the module](super) for an example.
#[derive(Clone, Debug, Default)]
#[must_use = "nothing happens until `run` is called"]
pub struct Parallel {
    /// None for the best one.
    devices: Option<Vec<Device>>,
    seed: Option<u64>,
    no_sync: bool,
    limit: Option<Duration>,
    bf16_gradients: bool,
}

impl Parallel {
    /// One rank on [`Device::best`]. Under a launcher, that is the GPU of the local rank.
    pub fn new() -> Parallel {
        Parallel::default()
    }

    /// A rank for each of `devices`: all CPU devices or all GPUs, and one may be listed twice. Under a launcher
    /// the list has one device.
    pub fn on(devices: impl IntoIterator<Item = Device>) -> Parallel {
        Parallel { devices: Some(Vec::from_iter(devices)), ..Parallel::default() }
    }

    /// Sets the seed, which is the same on all ranks. By default, rank 0 takes one from the system.
    pub fn seed(self, seed: u64) -> Parallel {
        Parallel { seed: Some(seed), ..self }
    }

    /// Sets each worker's sync flag, which is on at first.
    pub fn sync(self, on: bool) -> Parallel {
        Parallel { no_sync: !on, ..self }
    }

    /// Sets how long a rank waits for the others, at the start and in each collective: 5 minutes at first.
    /// [`alone`](super::alone) lifts it.
    pub fn time_limit(self, limit: Duration) -> Parallel {
        Parallel { limit: Some(limit), ..self }
    }

    /// Makes each rank round its gradients to bf16 before they travel, which is off at first. They are added in f32,
    /// as in [`ordered_sum`](super::ordered_sum). All ranks must choose alike.
    pub fn bf16_gradients(self, on: bool) -> Parallel {
        Parallel { bf16_gradients: on, ..self }
    }

    /// Runs `body` on each rank of this process, as a worker on that rank's device, and returns their results in
    /// order. The first rank is the calling thread.
    ///
    /// When one rank fails or panics, the others fail in their next collective, and the first cause is returned.
    /// With several GPUs, call it before starting threads that run C code, since it sets environment variables for NCCL.
    pub fn run<T: Send>(&self, body: impl Fn() -> Result<T> + Sync) -> Result<Vec<T>> {
        ensure!(Communicator::current().is_none(), "this thread is a rank of a job already");
        let mut seats = match self.seats()? {
            Ok(seats) => {
                let seats = seats.into_iter().map(|seat| seat.bf16_gradients(self.bf16_gradients));
                seats.map(|seat| self.limit.iter().copied().fold(seat, Seat::time_limit))
            }
            Err(only) => return Ok(vec![self.as_worker(only, self.seed, &body)?]),
        };
        // Each rank's worker gets the caller's CPU threads, priority and waits through this one.
        let (modes, share) = (Modes::current(), Worker::on(Device::CPU));
        let rank = |seat| {
            let (_modes, _share) = (modes.enter(), share.clone().bind()?);
            self.as_rank(seat, &body)
        };
        let results = std::thread::scope(|scope| {
            let first = seats.next();
            let start = |(index, seat): (usize, Seat)| {
                let thread = std::thread::Builder::new().name(format!("hotloop-rank-{}", index + 1));
                thread.stack_size(STACK).spawn_scoped(scope, || rank(seat))
            };
            let threads = Vec::from_iter(seats.enumerate().map(start));
            let join = |thread: std::io::Result<std::thread::ScopedJoinHandle<_>>| match thread {
                Ok(thread) => thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
                Err(cause) => Err(error!(Unavailable, "cannot start a rank's thread: {cause}")),
            };
            first.map(rank).into_iter().chain(threads.into_iter().map(join)).collect::<Vec<_>>()
        });
        first_cause(&results).map_or_else(|| results.into_iter().collect(), Err)
    }

    /// This process's seats, or the only device if there is no one to talk to.
    fn seats(&self) -> Result<Result<Vec<Seat>, Device>> {
        let placement = Placement::from_environment()?;
        let device = match (self.devices.as_deref(), placement) {
            (None, _) => None,
            (Some(&[device]), _) => Some(device),
            (Some(devices), Some(Placement { ranks: ranks @ 2.., .. })) => {
                return Err(error!(
                    Invalid,
                    "a launcher started {ranks} processes, so each takes one device, not a list of {}",
                    devices.len()
                ));
            }
            (Some(devices), _) => return Seat::for_threads(devices).map(Ok),
        };
        let only = || device.unwrap_or_else(Device::best);
        match placement {
            Some(placement) if placement.ranks > 1 || only().is_cuda() => {
                Ok(Ok(vec![Seat::for_process(placement, device)?]))
            }
            _ => Ok(Err(only())),
        }
    }

    fn as_worker<T>(&self, device: Device, seed: Option<u64>, body: impl FnOnce() -> Result<T>) -> Result<T> {
        let _worker = seed.into_iter().fold(Worker::on(device).sync(!self.no_sync), Worker::seed).bind()?;
        match body() {
            Ok(result) => Worker::synchronize().map(|()| result),
            // Another rank may have ended the job over bad data that is this one's to report.
            Err(error) if error.kind() == ErrorKind::Peer => {
                Err(Worker::synchronize().err().filter(|own| own.kind() == ErrorKind::Data).unwrap_or(error))
            }
            Err(error) => {
                // Before the worker goes, since that waits for its stream, which may wait for the others.
                let earlier = Communicator::current().and_then(|own| own.check().err());
                Communicator::current().inspect(|own| own.fail(&error));
                Err(with_cause(error, earlier))
            }
        }
    }

    fn as_rank<T>(&self, seat: Seat, body: impl FnOnce() -> Result<T>) -> Result<T> {
        let own = seat.join()?;
        // A step or a tensor that outlives the rank may still refer to the communicator.
        scopeguard::defer!(own.close());
        log::info!("joined as {own:?}{}", if own.can_be_captured() { ", through NCCL" } else { "" });
        let _current = Communicator::make_current(Some(&own));
        let body = || {
            scopeguard::defer_on_unwind!(own.fail(&error!(Invalid, "it panicked")));
            if self.seed.is_none() {
                let seed = Tensor::from_slice(&[Worker::generator().seed as i64], [])?;
                let seed = super::broadcast(&seed, 0)?.item::<i64>()? as u64;
                Worker::set_generator(Generator::new(seed));
            }
            body()
        };
        self.as_worker(own.device(), self.seed, body).inspect_err(|error| own.fail(error))
    }
}

/// An abort frees NCCL's buffers, so a collective that is still queued may crash the GPU. The job's `earlier` failure is then
/// the cause of a rank's `error`.
fn with_cause(error: Error, earlier: Option<Error>) -> Error {
    // The failure may be this very error, as the rank's own call has passed it on.
    let is_cause =
        |cause: &Error| cause.kind() == ErrorKind::Peer && !cause.message().contains(error.message());
    match earlier.filter(is_cause) {
        Some(cause) if error.kind() == ErrorKind::Device => error!(Peer, "{cause}; after that, {error}"),
        _ => error,
    }
}

/// The errors that are not just the echo of another rank's, each with its rank; else the first of all.
fn first_cause<T>(results: &[Result<T>]) -> Option<Error> {
    let errors =
        || results.iter().enumerate().filter_map(|(rank, result)| Some((rank, result.as_ref().err()?)));
    let mut causes = Vec::from_iter(errors().filter(|(_, error)| error.kind() != ErrorKind::Peer));
    let is_common = causes.len() == results.len()
        && causes.iter().all(|cause| cause.1.message() == causes[0].1.message());
    if causes.is_empty() || is_common {
        return errors().next().map(|(_, error)| error.clone());
    }
    let mut seen = std::collections::HashSet::new();
    causes.retain(|(_, error)| seen.insert(error.message()));
    let lines = Vec::from_iter(causes.iter().map(|(rank, error)| format!("rank {rank}: {error}")));
    Some(Error::new(causes[0].1.kind(), lines.join("; ")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_crash_after_another_ranks_failure_names_that_first() {
        let (crash, gone) = (error!(Device, "a kernel has crashed"), error!(Peer, "another rank is gone"));
        let named = with_cause(crash.clone(), Some(gone));
        assert_eq!(named.kind(), ErrorKind::Peer);
        assert_eq!(named.message(), "another rank is gone; after that, a kernel has crashed");
        let echo = error!(Peer, "rank 1 failed: {crash}");
        assert_eq!(with_cause(crash, Some(echo)).kind(), ErrorKind::Device);
    }
}
