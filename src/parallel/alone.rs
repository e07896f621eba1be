//! Work that rank 0 does while the others wait.
//!
//! Rank 0 sends them a heartbeat. So the work may take any time, and a rank 0 that dies in it is
//! still missed within the time limit.

use std::time::Duration;

use crossbeam_channel::{RecvTimeoutError, bounded};
use hotloop_hl::collective::{Collective, Communicator};
use hotloop_hl::{Buffer, Result, Stream, Worker, error};

const WORKING: u8 = 0;
const DONE: u8 = 1;
const FAILED: u8 = 2;
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);

/// Rank 0's `status`.
fn broadcast_status(own: &Communicator, stream: &Stream, status: u8) -> Result<u8> {
    let (buffer, mut received) = (Buffer::from_bytes(stream, &[status])?, [0]);
    own.run(stream, Collective::Broadcast(0), &buffer, &buffer)?;
    stream.read(&buffer, 0, &mut received).map(|()| received[0])
}

/// Runs `work` on rank 0 as if there were no others, while they wait, past the time limit too. All ranks call it.
///
/// Rank 0 gets the result, and the others none. If `work` fails, all ranks get an error.
pub fn alone<T>(work: impl FnOnce() -> Result<T>) -> Result<Option<T>> {
    let Some(own) = &Communicator::current() else { return work().map(Some) };
    super::barrier()?;
    let stream = Worker::stream_on(own.device())?;
    while own.rank() > 0 {
        match broadcast_status(own, &stream, WORKING)? {
            WORKING => {}
            DONE => return Ok(None),
            _ => return Err(error!(Peer, "rank 0 failed in work that it did alone")),
        }
    }
    let result = std::thread::scope(|scope| {
        let (_working, ended) = bounded::<()>(0);
        // If this fails, so has the job, and the last status below says why.
        let heartbeat = move || -> Result<()> {
            let (pause, mut side) = (HEARTBEAT_INTERVAL.min(own.time_limit() / 8), None);
            while ended.recv_timeout(pause) == Err(RecvTimeoutError::Timeout) {
                let stream = side.take().map_or_else(|| Stream::new(own.device()), Ok)?;
                broadcast_status(own, side.insert(stream), WORKING)?;
            }
            Ok(())
        };
        std::thread::Builder::new()
            .name("hotloop-heartbeat".into())
            .spawn_scoped(scope, move || heartbeat().inspect_err(|error| own.fail(error)))
            .map_err(|cause| error!(Unavailable, "cannot start a thread: {cause}"))?;
        let _apart = Communicator::make_current(None);
        work()
    });
    let sent = broadcast_status(own, &stream, if result.is_ok() { DONE } else { FAILED });
    result.and_then(|result| sent.map(|_| Some(result)))
}
