//! Events: points in a stream's work that the host or another stream can wait for.

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use parking_lot::Mutex;

use super::{Engine, Moment, Stream, WeakStream};
use crate::context::Context;
use crate::cuda::OwnedEvent;
use crate::trace::{self, Cause};
use crate::{Device, Result, ensure, error};

/// A point in a stream's work. It can be recorded again and again, and clones refer to the same event.
///
/// An event that was never recorded counts as ready.
#[derive(Clone, derive_more::Debug)]
#[debug("event on {}", self.device())]
pub struct Event(Arc<Inner>);

struct Inner {
    device: Device,
    timed: bool,
    cuda: Option<OwnedEvent>,
    last: Mutex<Option<Record>>,
}

/// When a CPU stream reached the event. Each recording gets a new one.
type Arrival = Arc<OnceLock<Instant>>;

struct Record {
    stream: WeakStream,
    moment: Moment,
    arrival: Option<Arrival>,
}

impl Event {
    /// An event with timing, for the streams of `device`.
    pub fn new(device: Device) -> Result<Event> {
        Self::make(Context::of(device)?, true)
    }

    /// An event that only orders work. A GPU records it faster than one with timing.
    pub fn untimed(device: Device) -> Result<Event> {
        Self::make(Context::of(device)?, false)
    }

    pub(crate) fn make(context: &'static Context, timed: bool) -> Result<Event> {
        let cuda = context.gpu.map(|gpu| OwnedEvent::new(gpu, timed)).transpose()?;
        Ok(Event(Arc::new(Inner { device: context.device, timed, cuda, last: Mutex::new(None) })))
    }

    /// The device whose streams can record this event.
    pub fn device(&self) -> Device {
        self.0.device
    }

    /// Whether the work before the event has finished.
    pub fn is_ready(&self) -> Result<bool> {
        match &self.0.cuda {
            Some(event) => event.is_ready(),
            None => Ok(self.arrival().is_none_or(|arrival| arrival.get().is_some())),
        }
    }

    /// Waits for the work before the event. If a kernel on its stream has met bad data, returns
    /// that error and clears it.
    pub fn synchronize(&self) -> Result<()> {
        self.block()?;
        let stream = self.0.last.lock().as_ref().and_then(|record| record.stream.upgrade());
        stream.map_or(Ok(()), |stream| stream.take_fault())
    }

    /// Waits for both events, and returns the milliseconds from `start` to this one.
    pub fn elapsed_ms_since(&self, start: &Event) -> Result<f64> {
        ensure!(
            self.device() == start.device(),
            "cannot time from an event on {} to one on {}",
            start.device(),
            self.device()
        );
        for event in [start, self] {
            ensure!(event.0.timed, "cannot time an event that was made with no timing");
            ensure!(event.0.last.lock().is_some(), "cannot time an event that was never recorded");
            event.block()?;
        }
        if let (Some(start), Some(end)) = (&start.0.cuda, &self.0.cuda) {
            return end.elapsed_ms_since(start);
        }
        let time = |event: &Event| event.arrival().map_or_else(Instant::now, |arrival| *arrival.wait());
        let (start, end) = (time(start), time(self));
        Ok((end.duration_since(start).as_secs_f64() - start.duration_since(end).as_secs_f64()) * 1e3)
    }

    /// Waits on the calling thread, and leaves a kernel's error for the user's own wait to find.
    pub(crate) fn block(&self) -> Result<()> {
        let _wait = trace::wait(Cause::Synchronize);
        if let Some(event) = &self.0.cuda {
            return event.synchronize().map_err(|error| error.on(self.device()));
        }
        if let Some(arrival) = self.arrival() {
            arrival.wait();
        }
        Ok(())
    }

    pub(crate) fn record_on(&self, stream: &Stream) -> Result<()> {
        let mut last = self.0.last.lock();
        let moment = stream.now();
        let arrival = match (stream.engine(), &self.0.cuda) {
            (Engine::Cuda(raw), Some(event)) if stream.device() == self.device() => {
                event.record(raw.launcher())?;
                None
            }
            (Engine::Cpu(queue), None) if stream.device() == self.device() => {
                let arrival = Arrival::default();
                let shared = arrival.clone();
                queue.run_or_push(move || {
                    shared.get_or_init(Instant::now);
                })?;
                Some(arrival)
            }
            _ => {
                return Err(error!(
                    Invalid,
                    "an event for {} cannot be recorded on {stream:?}",
                    self.device()
                ));
            }
        };
        *last = Some(Record { stream: stream.downgrade(), moment, arrival });
        Ok(())
    }

    /// Holds up `stream` until the event, and returns the moment that it then comes after.
    pub(crate) fn hold_up(&self, stream: &Stream) -> Result<Option<Moment>> {
        let last = self.0.last.lock();
        let Some(record) = &*last else { return Ok(None) };
        let moment = record.moment;
        match (stream.engine(), &self.0.cuda, record.arrival.clone()) {
            (Engine::Cuda(raw), Some(event), _) => event.hold_up(raw.launcher())?,
            (_, _, Some(arrival)) if arrival.get().is_some() => {}
            (Engine::Cpu(queue), _, Some(arrival)) => queue.push(Box::new(move |_| {
                arrival.wait();
            }))?,
            (_, cuda, arrival) => {
                // Without a lock held, so that others can still poll the event.
                drop(last);
                cuda.as_ref().map_or(Ok(()), OwnedEvent::synchronize)?;
                arrival.inspect(|arrival| _ = arrival.wait());
            }
        }
        Ok(Some(moment))
    }

    fn arrival(&self) -> Option<Arrival> {
        self.0.last.lock().as_ref().and_then(|record| record.arrival.clone())
    }
}
