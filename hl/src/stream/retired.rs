//! Other code's memory that waits for its last use on a stream, and is then given back.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;

use super::{Event, Stream};

pub(crate) type Release = Box<dyn FnOnce() + Send + Sync>;

/// Dropped buffers that queued work still uses.
static RETIRED: Mutex<Vec<(Event, Release)>> = Mutex::new(Vec::new());
static ANY_RETIRED: AtomicBool = AtomicBool::new(false);

/// Calls `release` when the work on `stream` so far has run; never, if the device has failed.
pub(crate) fn retire(stream: &Stream, release: Release) {
    if stream.is_idle().unwrap_or(false) {
        return release();
    }
    let Ok(done) = stream.mark() else { return std::mem::forget(release) };
    let mut retired = RETIRED.lock();
    retired.push((done, release));
    ANY_RETIRED.store(true, Relaxed);
}

/// Gives back the memory whose last use is over.
#[inline]
pub(crate) fn release_finished() {
    if !ANY_RETIRED.load(Relaxed) {
        return;
    }
    let mut retired = RETIRED.lock();
    let finished = Vec::from_iter(retired.extract_if(.., |(done, _)| done.is_ready().unwrap_or(false)));
    ANY_RETIRED.store(!retired.is_empty(), Relaxed);
    // The owner's function may drop further buffers.
    drop(retired);
    finished.into_iter().for_each(|(_, release)| release());
}
