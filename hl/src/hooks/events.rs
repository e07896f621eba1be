//! The fall-back for a GPU's times: an event before and after each launch, read once they have passed.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;

use crate::cuda::{Gpu, Launcher, OwnedEvent, OwnedStream};
use crate::trace::records::{self, Work, now};
use crate::{Device, Result};

/// Launches beyond this many unfinished ones are not timed.
const MOST_PENDING: usize = 1 << 16;
/// The driver gives a difference as an `f32`, which is exact to a few nanoseconds up to here.
const LONGEST_REACH: u64 = 100_000_000;

static IN_USE: AtomicBool = AtomicBool::new(false);
static CLOCKS: Mutex<BTreeMap<Device, Clock>> = Mutex::new(BTreeMap::new());

struct Pending {
    epoch: u32,
    work: Work,
    events: [OwnedEvent; 2],
}

/// One GPU's events.
struct Clock {
    /// An event that has passed, and when.
    anchor: (OwnedEvent, u64),
    pending: VecDeque<Pending>,
    spare: Vec<OwnedEvent>,
}

/// Whether GPUs are being timed by events. A replay must then launch its operations one by one.
#[inline]
pub fn in_use() -> bool {
    IN_USE.load(Relaxed)
}

pub(crate) fn start() {
    IN_USE.store(true, Relaxed);
}

/// Hands the records all launches that have finished. Their times read late by as long as the thread that set the clock
/// took to wake, so those alone do not tell on which side of a wait a launch lies.
pub(crate) fn flush() {
    for clock in CLOCKS.lock().values_mut() {
        for pending in std::mem::take(&mut clock.pending) {
            if pending.is_done() {
                // What cannot be read is left out.
                let _ = clock.read(pending);
            } else {
                clock.pending.push_back(pending);
            }
        }
    }
}

pub(crate) fn stop() {
    IN_USE.store(false, Relaxed);
    flush();
    CLOCKS.lock().clear();
}

impl Pending {
    fn is_done(&self) -> bool {
        self.events[1].is_ready().unwrap_or(true)
    }
}

impl Clock {
    fn new(gpu: &'static Gpu) -> Result<Clock> {
        let (stream, event) = (OwnedStream::new(gpu, false)?, OwnedEvent::new(gpu, true)?);
        event.record(stream.launcher())?;
        event.synchronize()?;
        Ok(Clock { anchor: (event, now()), pending: VecDeque::new(), spare: Vec::new() })
    }

    fn read(&mut self, Pending { epoch, work, events: [mut before, after] }: Pending) -> Result<()> {
        let nanoseconds = |milliseconds: f64| (milliseconds * 1e6).round() as i64;
        let start =
            self.anchor.1.saturating_add_signed(nanoseconds(before.elapsed_ms_since(&self.anchor.0)?));
        let end = start.saturating_add_signed(nanoseconds(after.elapsed_ms_since(&before)?));
        if start > self.anchor.1 + LONGEST_REACH {
            before = std::mem::replace(&mut self.anchor, (before, start)).0;
        }
        self.spare.extend([before, after]);
        records::with(epoch, |records| records.add_work(Work { start, end, ..work }));
        Ok(())
    }
}

/// Two events; none if too many are pending.
fn lend(gpu: &'static Gpu) -> Result<Option<[OwnedEvent; 2]>> {
    let mut clocks = CLOCKS.lock();
    let clock = match clocks.get_mut(&gpu.device()) {
        Some(clock) => clock,
        None => clocks.entry(gpu.device()).or_insert(Clock::new(gpu)?),
    };
    while clock.spare.len() < 2
        && let Some(done) = clock.pending.pop_front_if(|first| first.is_done())
    {
        clock.read(done)?;
    }
    if clock.pending.len() >= MOST_PENDING {
        return Ok(None);
    }
    let mut event = || clock.spare.pop().map_or_else(|| OwnedEvent::new(gpu, true), Ok);
    Ok(Some([event()?, event()?]))
}

/// Runs `launch` between two events on `stream`, which will give `work` its times.
pub(super) fn time(
    stream: &Launcher,
    epoch: u32,
    work: Work,
    launch: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let Some(events) = lend(stream.gpu())? else {
        records::with(epoch, |records| records.dropped += 1);
        return launch();
    };
    events[0].record(stream)?;
    launch()?;
    events[1].record(stream)?;
    if let Some(clock) = CLOCKS.lock().get_mut(&work.device) {
        clock.pending.push_back(Pending { epoch, work, events });
    }
    Ok(())
}
