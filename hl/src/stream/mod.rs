//! Streams: queues of work on one device, and the waits between them.

mod event;
mod retired;

use std::ffi::c_void;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

pub use event::Event;
use parking_lot::Mutex;
pub(crate) use retired::{Release, release_finished, retire};
use smallvec::SmallVec;

use crate::context::Context;
use crate::cpu::Queue;
use crate::cuda::{self, CublasHandle, OwnedStream};
use crate::share::{self, Share};
use crate::trace::{self, Cause};
use crate::{Device, Result, ensure, error};

/// A queue of work on one device. Work runs in the order in which it was queued.
///
/// Clones refer to the same stream, and any thread may use it. Work that is queued when the last
/// one is dropped still runs.
#[derive(Clone, derive_more::Debug)]
#[debug("stream {} on {}", self.id(), self.device())]
pub struct Stream(Arc<Inner>);

struct Inner {
    id: u64,
    context: &'static Context,
    /// Made when asked for. It comes before the engine, so that it is dropped first.
    cublas: Mutex<Option<CublasHandle>>,
    engine: Engine,
    /// Its worker's setting, for the threads that prepare that worker's steps.
    strict: bool,
    /// Counts the work queued so far. It is advanced after queueing and read before recording an
    /// event, so an event covers all work up to the tick that it notes.
    clock: AtomicU64,
    /// The work up to this tick has been waited for, and its error returned.
    settled: AtomicU64,
    /// The latest moment of other streams that this one has waited for; the most recent last.
    seen: Mutex<SmallVec<[Moment; 4]>>,
}

pub(crate) enum Engine {
    Cpu(Queue),
    Cuda(OwnedStream),
}

/// A point in one stream's work.
#[derive(Clone, Copy)]
pub(crate) struct Moment {
    pub stream: u64,
    pub tick: u64,
}

/// A stream that an event refers to without keeping it alive.
pub(crate) struct WeakStream(Weak<Inner>);

impl WeakStream {
    pub fn upgrade(&self) -> Option<Stream> {
        self.0.upgrade().map(Stream)
    }
}

/// Forgetting an older wait only costs a repeated one.
const REMEMBERED_STREAMS: usize = 16;

impl Stream {
    /// A new stream on `device`, whatever the calling thread's own device is. It has the worker's CPU threads
    /// and priority.
    pub fn new(device: Device) -> Result<Stream> {
        Self::make(device, false, Share::with(Share::clone))
    }

    /// A new stream of CUDA's blocking kind: it synchronizes with the legacy default stream, as code
    /// that calls `cudaMemcpy` or launches with no stream expects. On a CPU it is an ordinary stream.
    pub fn blocking(device: Device) -> Result<Stream> {
        Self::make(device, true, Share::with(Share::clone))
    }

    /// Stands for a `CUstream` or `cudaStream_t` of other code, so that Hotloop can work on it or order itself
    /// with it. Null is the legacy default stream.
    ///
    /// # Safety
    /// `native` belongs to the primary context of `device`. It outlives the result, and every buffer used on it.
    pub unsafe fn from_native(device: Device, native: *mut c_void) -> Result<Stream> {
        const PER_THREAD: usize = 2;
        ensure!(
            native.addr() != PER_THREAD,
            "the per-thread default stream cannot be shared between threads"
        );
        let context = Context::of(device)?;
        let gpu = context.gpu.ok_or_else(|| error!(Invalid, "{device} has no CUDA streams"))?;
        Ok(Self::around(
            context,
            Engine::Cuda(OwnedStream::lent(gpu, native)),
            Share::with(|share| share.strict),
        ))
    }

    pub(crate) fn make(device: Device, blocking: bool, share: Share) -> Result<Stream> {
        let context = Context::of(device)?;
        let engine = match context.gpu {
            None => Engine::Cpu(context.queues.add(share.pool)),
            Some(gpu) => Engine::Cuda(OwnedStream::with_priority(gpu, blocking, share.priority)?),
        };
        Ok(Self::around(context, engine, share.strict))
    }

    /// Asked before work for this stream takes a slower path because of `reason`. It is an error if the stream's
    /// worker is [strict](crate::Worker::strict), and for a lack of memory: paths round differently, and free memory must not
    /// change a result.
    #[doc(hidden)]
    pub fn allow_fallback(&self, reason: &crate::Error) -> Result<()> {
        share::allow_fallback(self.0.strict, reason)
    }

    fn around(context: &'static Context, engine: Engine, strict: bool) -> Stream {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let (id, clock) = (NEXT_ID.fetch_add(1, Ordering::Relaxed), AtomicU64::new(0));
        Stream(Arc::new(Inner {
            id,
            context,
            cublas: Mutex::default(),
            engine,
            strict,
            clock,
            settled: AtomicU64::new(0),
            seen: Mutex::default(),
        }))
    }

    /// A `cublasHandle_t` that is set to this CUDA stream, for your own calls. It lives as long as the stream.
    pub fn cublas_handle(&self) -> Result<*mut c_void> {
        let Engine::Cuda(stream) = self.engine() else {
            return Err(error!(Invalid, "cuBLAS does not run on {}", self.device()));
        };
        let mut kept = self.0.cublas.lock();
        let handle = kept.take().map_or_else(|| CublasHandle::new(stream.launcher()), Ok)?;
        Ok(kept.insert(handle).address as *mut c_void)
    }

    /// The device that runs this stream's work.
    pub fn device(&self) -> Device {
        self.0.context.device
    }

    /// A number that no other stream of this process has or will have.
    pub fn id(&self) -> u64 {
        self.0.id
    }

    /// The GPU behind this stream; none on a CPU device.
    #[doc(hidden)]
    pub fn gpu(&self) -> Option<&'static cuda::Gpu> {
        self.0.context.gpu
    }

    /// Waits for all queued work. If a kernel met bad data, returns its error and clears it.
    pub fn synchronize(&self) -> Result<()> {
        let tick = self.now().tick;
        self.block()?;
        release_finished();
        let fault = self.take_fault();
        self.0.settled.fetch_max(tick, Ordering::Release);
        fault
    }

    /// Waits for all queued work, and leaves a kernel's error for the next wait to find.
    pub(crate) fn block(&self) -> Result<()> {
        let _wait = trace::wait(Cause::Synchronize);
        match self.engine() {
            Engine::Cpu(queue) => queue.take_ticket().run(|_| Ok(())),
            Engine::Cuda(_) if Share::with(|share| share.sleeps) => self.mark()?.block(),
            Engine::Cuda(stream) => stream.synchronize().map_err(|error| error.on(self.device())),
        }
    }

    /// Whether all queued work has finished.
    pub fn is_idle(&self) -> Result<bool> {
        match self.engine() {
            Engine::Cpu(queue) => Ok(queue.is_idle()),
            Engine::Cuda(stream) => stream.is_idle(),
        }
    }

    /// Records `event` after the work queued so far.
    pub fn record(&self, event: &Event) -> Result<()> {
        event.record_on(self)
    }

    /// A new event, without timing, recorded after the work queued so far.
    pub fn mark(&self) -> Result<Event> {
        let event = Event::make(self.0.context, false)?;
        self.record(&event)?;
        Ok(event)
    }

    /// Makes later work on this stream wait for `event`, as it was last recorded.
    ///
    /// The call does not block, unless one side is a CPU and the other a GPU.
    pub fn wait(&self, event: &Event) -> Result<()> {
        let Some(moment) = event.hold_up(self)? else { return Ok(()) };
        let mut seen = self.0.seen.lock();
        let known = seen.iter().position(|m| m.stream == moment.stream).map_or(0, |i| seen.remove(i).tick);
        if seen.len() == REMEMBERED_STREAMS {
            seen.remove(0);
        }
        seen.push(Moment { tick: moment.tick.max(known), ..moment });
        Ok(())
    }

    /// Where kernels on this CUDA stream report bad data.
    #[doc(hidden)]
    pub fn fault_record(&self) -> Result<cuda::FaultRecord> {
        match self.engine() {
            Engine::Cpu(_) => Err(error!(Invalid, "a CPU stream reports through its tasks' status")),
            Engine::Cuda(stream) => stream.fault_record(|| self.context().account.shortage.strikes()),
        }
    }

    /// Returns and clears the error of a kernel that has already run.
    pub(crate) fn take_fault(&self) -> Result<()> {
        let fault = match self.engine() {
            Engine::Cpu(queue) => queue.take_fault()?,
            Engine::Cuda(stream) => stream.take_fault()?,
        };
        fault.map_or(Ok(()), |error| Err(error.on(self.device())))
    }

    /// Returns the error of a kernel that has already run, and leaves it for this stream's own wait.
    pub(crate) fn peek_fault(&self) -> Result<()> {
        let fault = match self.engine() {
            Engine::Cpu(queue) => queue.status().peek(),
            Engine::Cuda(stream) => stream.peek_fault(),
        };
        fault.map_or(Ok(()), |error| Err(error.on(self.device())))
    }

    /// Whether a wait has seen the work up to `tick` finish. An error on the stream is then a later kernel's.
    pub(crate) fn has_settled(&self, tick: u64) -> bool {
        tick <= self.0.settled.load(Ordering::Acquire)
    }

    /// Makes the stream's GPU the thread's current one for other CUDA code too.
    pub(crate) fn make_device_current(&self) -> Result<()> {
        self.gpu().map_or(Ok(()), cuda::Gpu::make_current)
    }

    pub(crate) fn engine(&self) -> &Engine {
        &self.0.engine
    }

    pub(crate) fn context(&self) -> &'static Context {
        self.0.context
    }

    pub(crate) fn downgrade(&self) -> WeakStream {
        WeakStream(Arc::downgrade(&self.0))
    }

    pub(crate) fn now(&self) -> Moment {
        Moment { stream: self.id(), tick: self.0.clock.load(Ordering::Acquire) }
    }

    /// Counts one more piece of queued work, and returns its tick.
    pub(crate) fn advance(&self) -> u64 {
        self.0.clock.fetch_add(1, Ordering::AcqRel) + 1
    }

    /// Whether new work on this stream already comes after `moment`.
    pub(crate) fn is_after(&self, moment: Moment) -> bool {
        moment.stream == self.id()
            || self.0.seen.lock().iter().any(|m| m.stream == moment.stream && m.tick >= moment.tick)
    }
}

impl PartialEq for Stream {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Stream {}
