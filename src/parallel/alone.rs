//! Work that rank 0 does while the others wait.
//!
//! Rank 0 sends them a heartbeat. So the work may take any time, and a rank 0 that dies in it is
//! still missed within the time limit. When the work reads sharded weights, rank 0 asks them for their shards.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::{RecvTimeoutError, bounded};
use hotloop_hl::collective::{Collective, Communicator};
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
    let result = std::thread::scope(|scope| {
        let (_working, ended) = bounded::<()>(0);
        // If this fails, so has the job, and the last status below says why.
        let heartbeat = move || -> Result<()> {
            let (pause, mut side) = (HEARTBEAT_INTERVAL.min(own.time_limit() / 8), None);
            while ended.recv_timeout(pause) == Err(RecvTimeoutError::Timeout) {
                let stream = side.take().map_or_else(|| Stream::new(own.device()), Ok)?;
                broadcast_status(&waiting.lock(), side.insert(stream), [WORKING, 0, 0])?;
            }
            Ok(())
        };
        std::thread::Builder::new()
            .name("hotloop-heartbeat".into())
            .spawn_scoped(scope, move || heartbeat().inspect_err(|error| own.fail(error)))
            .map_err(|cause| error!(Unavailable, "cannot start a thread: {cause}"))?;
        let _apart = Communicator::make_current(None);
        let _waiting = scopeguard::guard(WAITING.replace(Some(waiting.clone())), |outer| WAITING.set(outer));
        work()
    });
    let sent = broadcast_status(own, &stream, [if result.is_ok() { DONE } else { FAILED }, 0, 0]);
    result.and_then(|result| sent.map(|_| Some(result)))
}
