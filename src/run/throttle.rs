//! Keeping the host a little ahead of the device, and no more.
//!
//! The host could queue minutes of steps. It waits instead for an event that lies two events back: the device always
//! has work, a stop is prompt, and a kernel's error, such as a loss that is not finite, comes back within moments.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::{Event, Result, Worker};

const EVENTS_AHEAD: usize = 2;
/// The work between two events is kept between this and four times this, or at one step.
const SHORTEST: Duration = Duration::from_millis(10);
const MOST_STEPS: u32 = 1024;

pub(super) struct Throttle {
    events: VecDeque<Event>,
    /// The steps between two events, and those since the last.
    stride: u32,
    since: u32,
    waited: Instant,
}

impl Throttle {
    pub fn new() -> Throttle {
        Throttle { events: VecDeque::new(), stride: 1, since: 0, waited: Instant::now() }
    }

    /// Counts a step that has been queued.
    pub fn step(&mut self) -> Result<()> {
        self.since += 1;
        if self.since < self.stride {
            return Ok(());
        }
        self.since = 0;
        self.events.push_back(Worker::stream()?.mark()?);
        if self.events.len() <= EVENTS_AHEAD {
            return Ok(());
        }
        self.events.pop_front().iter().try_for_each(Event::synchronize)?;
        let took = std::mem::replace(&mut self.waited, Instant::now()).elapsed();
        if took < SHORTEST {
            self.stride = (self.stride * 2).min(MOST_STEPS);
        } else if took > SHORTEST * 4 {
            self.stride = (self.stride / 2).max(1);
        }
        Ok(())
    }

    /// Forgets the events after the host has waited for all work: reaching them at once says nothing of its speed.
    pub fn restart(&mut self) {
        self.events.clear();
        self.waited = Instant::now();
    }
}
