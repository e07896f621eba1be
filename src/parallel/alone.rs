//! Work that some ranks do while the others wait.
//!
//! Those at work send a heartbeat. So the work may take any time, and a rank that dies in it is
//! still missed within the time limit. When rank 0's work reads sharded weights, it asks the others for their shards.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::{RecvTimeoutError, bounded};
use hotloop_hl::collective::{Collective, Communicator, Number, Reduction};
use hotloop_hl::{Buffer, Result, Stream, Worker, error};
use hotloop_math::Tensor;
use parking_lot::Mutex;

use super::sharded::gather_named;

/// What is going on, and for [`GATHER`] the name of a state.
type Status = [u64; 3];

const WORKING: u64 = 0;
const DONE: u64 = 1;
const FAILED: u64 = 2;
const GATHER: u64 = 3;
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);

thread_local! {
    /// While rank 0 works alone, its connection to the others. The heartbeat shares it.
    static WAITING: RefCell<Option<Arc<Mutex<Communicator>>>> = const { RefCell::new(None) };
}

/// Rank 0's `status`.
fn broadcast_status(own: &Communicator, stream: &Stream, status: Status) -> Result<Status> {
    let mut bytes = status.map(u64::to_le_bytes);
    let buffer = Buffer::from_bytes(stream, bytes.as_flattened())?;
    own.run(stream, Collective::Broadcast(0), &buffer, &buffer)?;
    stream.read(&buffer, 0, bytes.as_flattened_mut()).map(|()| bytes.map(u64::from_le_bytes))
}

/// Has all ranks gather the state of this name. None unless the calling thread is inside [`alone`].
pub(super) fn request([id, place]: [u64; 2]) -> Option<Result<Tensor>> {
    let waiting = WAITING.with_borrow(Clone::clone)?;
    let own = waiting.lock();
    let gather = || {
        let (stream, _rank) = (Worker::stream_on(own.device())?, Communicator::make_current(Some(&own)));
        broadcast_status(&own, &stream, [GATHER, id, place])?;
        let whole = gather_named([id, place])?;
        // The next heartbeat goes on another stream.
        stream.synchronize().map(|()| whole)
    };
    Some(gather())
}

/// Runs `work` on rank 0 as if there were no others, while they wait, past the time limit too. All ranks call it.
///
/// Rank 0 gets the result, and the others none. If `work` fails, all ranks get an error. It can read
/// [sharded](super::Sharding) weights outside a recorded step, but not change them.
pub fn alone<T>(work: impl FnOnce() -> Result<T>) -> Result<Option<T>> {
    let Some(own) = &Communicator::current() else { return work().map(Some) };
    super::barrier()?;
    let stream = Worker::stream_on(own.device())?;
    while own.rank() > 0 {
        match broadcast_status(own, &stream, Status::default())? {
            [WORKING, ..] => {}
            [GATHER, id, place] => drop(gather_named([id, place])?),
            [DONE, ..] => return Ok(None),
            _ => return Err(error!(Peer, "rank 0 failed in work that it did alone")),
        }
    }
    let waiting = &Arc::new(Mutex::new(own.clone()));
    let beat = |side: &Stream| broadcast_status(&waiting.lock(), side, [WORKING, 0, 0]).map(drop);
    let result = with_heartbeat(own, beat, || {
        let _apart = Communicator::make_current(None);
        let _waiting = scopeguard::guard(WAITING.replace(Some(waiting.clone())), |outer| WAITING.set(outer));
        work()
    });
    let sent = broadcast_status(own, &stream, [if result.is_ok() { DONE } else { FAILED }, 0, 0]);
    result.and_then(|result| sent.map(|_| Some(result)))
}

/// Runs `work`, which makes no collective, on every rank. Those that finish wait for the others, past the time limit too.
pub(crate) fn side_by_side<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let Some(own) = &Communicator::current() else { return work() };
    super::barrier()?;
    // Whether any rank is working, and whether any has failed.
    let of_any = |stream: &Stream, flags: [bool; 2]| {
        let mut bytes = flags.map(|flag| i32::from(flag).to_ne_bytes());
        let buffer = Buffer::from_bytes(stream, bytes.as_flattened())?;
        own.run(stream, Collective::AllReduce(Number::I32, Reduction::Max), &buffer, &buffer)?;
        stream.read(&buffer, 0, bytes.as_flattened_mut()).map(|()| bytes.map(|flag| flag != [0; 4]))
    };
    let result = with_heartbeat(own, |side| of_any(side, [true, false]).map(drop), work);
    let stream = Worker::stream_on(own.device())?;
    let others = loop {
        match of_any(&stream, [false, result.is_err()]) {
            Ok([true, _]) => {}
            Ok([false, true]) => break Err(error!(Peer, "another rank failed in its part of a checkpoint")),
            ended => break ended,
        }
    };
    result.and_then(|result| others.map(|_| result))
}

/// Runs `work`, while another thread calls `beat` with a stream of its own, often enough for the time limit.
fn with_heartbeat<T>(
    own: &Communicator,
    beat: impl Fn(&Stream) -> Result<()> + Send,
    work: impl FnOnce() -> Result<T>,
) -> Result<T> {
    std::thread::scope(|scope| {
        let (_working, ended) = bounded::<()>(0);
        // If this fails, so has the job, and the next collective says why.
        let heartbeat = move || -> Result<()> {
            let (pause, mut side) = (HEARTBEAT_INTERVAL.min(own.time_limit() / 8), None);
            while ended.recv_timeout(pause) == Err(RecvTimeoutError::Timeout) {
                let stream = side.take().map_or_else(|| Stream::new(own.device()), Ok)?;
                beat(side.insert(stream))?;
            }
            Ok(())
        };
        std::thread::Builder::new()
            .name("hotloop-heartbeat".into())
            .spawn_scoped(scope, move || heartbeat().inspect_err(|error| own.fail(error)))
            .map_err(|cause| error!(Unavailable, "cannot start a thread: {cause}"))?;
        work()
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Device;
    use crate::parallel::{Parallel, rank};

    #[test]
    fn ranks_side_by_side_outlast_the_time_limit_and_fail_together() -> Result<()> {
        let (limit, cpus) = (Duration::from_secs(2), [Device::CPU; 3]);
        let found = Parallel::on(cpus).time_limit(limit).run(|| {
            let slow = side_by_side(|| {
                std::thread::sleep(limit * rank() as u32 * 3 / 4);
                Ok(rank())
            })?;
            let failed = side_by_side(|| if rank() == 1 { Err(error!(Io, "no room")) } else { Ok(()) });
            Ok((slow, failed.map_err(|error| error.kind())))
        })?;
        let [peer, own] = [Err(crate::ErrorKind::Peer), Err(crate::ErrorKind::Io)];
        assert_eq!(found, [(0, peer), (1, own), (2, peer)]);
        Ok(())
    }
}
