//! Events.

use std::mem::MaybeUninit;

use hotloop_hl::Event;

use crate::device::device_at;
use crate::handle::Handles;
use crate::status::{Status, answer, call};

/// A point in a stream's work. One that was never recorded counts as ready.
pub struct EventHandle;

pub static EVENTS: Handles<EventHandle, Event> = Handles::new("event");

/// A new event for the streams of `device`. A GPU records one that is not `timed` faster.
#[unsafe(no_mangle)]
pub extern "C" fn hotloop_event_create(
    device: i32,
    timed: bool,
    event: Option<&mut MaybeUninit<*mut EventHandle>>,
) -> Status {
    let make = if timed { Event::new } else { Event::untimed };
    answer(event, || Ok(EVENTS.insert(make(device_at(device)?)?)))
}

/// Ends an event. Streams that wait for it are not disturbed.
#[unsafe(no_mangle)]
pub extern "C" fn hotloop_event_destroy(event: *mut EventHandle) -> Status {
    call(|| EVENTS.destroy(event))
}

/// Waits for the work before the event.
#[unsafe(no_mangle)]
pub extern "C" fn hotloop_event_synchronize(event: *mut EventHandle) -> Status {
    call(|| EVENTS.get(event)?.synchronize())
}

/// Whether the work before the event has finished.
#[unsafe(no_mangle)]
pub extern "C" fn hotloop_event_is_ready(
    event: *mut EventHandle,
    ready: Option<&mut MaybeUninit<bool>>,
) -> Status {
    answer(ready, || EVENTS.get(event)?.is_ready())
}

/// Waits for both events, which must be timed, and gives the time from `start` to `end`.
#[unsafe(no_mangle)]
pub extern "C" fn hotloop_event_elapsed_ms(
    start: *mut EventHandle,
    end: *mut EventHandle,
    milliseconds: Option<&mut MaybeUninit<f64>>,
) -> Status {
    answer(milliseconds, || EVENTS.get(end)?.elapsed_ms_since(&EVENTS.get(start)?))
}
