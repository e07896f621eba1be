//! The thread-local worker: its device, streams, sync flag and generator.

use std::cell::RefCell;
use std::marker::PhantomData;

use smallvec::SmallVec;

use crate::collective::Communicator;
use crate::share::Share;
use crate::{CpuThreads, Device, Generator, Priority, Result, Stream, error};

/// The settings of a worker, and access to the calling thread's.
///
/// A thread that never calls [`bind`](Worker::bind) becomes a worker on [`Device::best`] when it
/// first needs a device.
///
/// ```
/// # use hotloop_hl::{Device, Worker};
/// let _worker = Worker::on(Device::Cpu(1)).seed(7).sync(false).bind()?;
/// assert_eq!(Worker::device(), Device::Cpu(1));
/// assert_eq!(Worker::generator().seed, 7);
/// # Ok::<(), hotloop_hl::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use = "the settings do nothing until `bind` is called"]
pub struct Worker {
    device: Device,
    seed: Option<u64>,
    sync: bool,
    poison: bool,
    /// An error is kept for `bind`.
    share: Result<Share>,
}

struct State {
    device: Option<Device>,
    /// The current stream of each device that this worker has used.
    streams: SmallVec<[Stream; 2]>,
    generator: Option<Generator>,
    sync: bool,
    poison: bool,
}

impl State {
    fn unbound() -> Self {
        Self { device: None, streams: SmallVec::new(), generator: None, sync: true, poison: false }
    }
}

thread_local! {
    static STATE: RefCell<State> = RefCell::new(State::unbound());
}

/// Runs `action` on the thread's state; on a blank one once the thread's own has been destroyed.
fn with_state<R>(mut action: impl FnMut(&mut State) -> R) -> R {
    STATE.try_with(|state| action(&mut state.borrow_mut())).unwrap_or_else(|_| action(&mut State::unbound()))
}

impl Worker {
    /// Settings for a worker on `device`, with the sync flag on and a seed from the system. Its CPU threads,
    /// priority, waits and strictness are at first those of the calling thread.
    pub fn on(device: Device) -> Self {
        Self { device, seed: None, sync: true, poison: false, share: Ok(Share::with(Share::clone)) }
    }

    /// The calling thread's settings, for a thread that it starts. Binding them gives that thread a stream
    /// of its own, and a generator at the start of the same seed.
    pub fn inherited() -> Self {
        let seed = Some(Self::generator().seed);
        Self { seed, sync: Self::sync_flag(), poison: Self::poisons(), ..Self::on(Self::device()) }
    }

    /// Sets the seed of initialisation, dropout and shuffling.
    pub fn seed(mut self, seed: u64) -> Self {
        self.seed = Some(seed);
        self
    }

    /// Sets the sync flag. See [`Worker::set_sync_flag`].
    pub fn sync(mut self, on: bool) -> Self {
        self.sync = on;
        self
    }

    /// Sets where the worker's CPU kernels run. That also bounds the threads that compile its GPU kernels.
    pub fn cpu_threads(mut self, threads: CpuThreads) -> Self {
        self.share = self.share.and_then(|share| Ok(Share { pool: threads.pool()?, ..share }));
        self
    }

    /// Sets the priority of the worker's streams on a GPU, and so of its steps. Blocks that have started are not
    /// interrupted. A CPU device ignores it.
    pub fn priority(mut self, priority: Priority) -> Self {
        self.share = self.share.map(|share| Share { priority, ..share });
        self
    }

    /// Makes the worker sleep while it waits for a GPU, where it would spin: that frees a core and adds latency.
    pub fn sleeping_waits(mut self, sleeps: bool) -> Self {
        self.share = self.share.map(|share| Share { sleeps, ..share });
        self
    }

    /// For debugging kernels: fills new memory with one bits (NaN in every float type), so that an
    /// output that was never written shows.
    pub fn poison(mut self, on: bool) -> Self {
        self.poison = on;
        self
    }

    /// For tests: makes it an error, and not a warning, when one of NVIDIA's libraries is missing or refuses an
    /// operation that would then take a slower path. Workers that the thread binds later inherit this.
    pub fn strict(mut self, on: bool) -> Self {
        self.share = self.share.map(|share| Share { strict: on, ..share });
        self
    }

    /// Makes the calling thread this worker, with a stream of its own, until the guard is dropped.
    pub fn bind(self) -> Result<WorkerGuard> {
        let share = self.share?;
        let stream = Stream::make(self.device, false, share.clone())?;
        stream.make_device_current()?;
        // The ranks of a job have agreed on a seed already, and shuffle by it.
        let kept = || Communicator::current().and_then(|_| with_state(|state| state.generator));
        let state = State {
            device: Some(self.device),
            streams: SmallVec::from_elem(stream, 1),
            generator: self.seed.map(Generator::new).or_else(kept),
            sync: self.sync,
            poison: self.poison,
        };
        let previous = STATE
            .try_with(|current| current.replace(state))
            .map_err(|_| error!(Invalid, "a thread that is exiting cannot become a worker"))?;
        Ok(WorkerGuard { previous: Some(previous), share: share.make_current(), not_send: PhantomData })
    }

    /// The device on which the calling thread makes new tensors.
    pub fn device() -> Device {
        with_state(|state| state.device).unwrap_or_else(|| {
            let best = Device::best();
            with_state(|state| *state.device.insert(best))
        })
    }

    /// Changes the calling thread's device. Its streams, sync flag and generator stay.
    pub fn set_device(device: Device) -> Result<()> {
        Self::stream_on(device)?.make_device_current()?;
        with_state(|state| state.device = Some(device));
        Ok(())
    }

    /// The calling thread's current stream on its own device.
    pub fn stream() -> Result<Stream> {
        Self::stream_on(Self::device())
    }

    /// The calling thread's current stream on `device`, made at first use.
    pub fn stream_on(device: Device) -> Result<Stream> {
        let found = with_state(|state| state.streams.iter().find(|s| s.device() == device).cloned());
        if let Some(stream) = found {
            return Ok(stream);
        }
        let stream = Stream::new(device)?;
        with_state(|state| state.streams.push(stream.clone()));
        Ok(stream)
    }

    /// Makes `stream` the calling thread's current stream on its device, until the scope is dropped.
    pub fn use_stream(stream: &Stream) -> StreamGuard {
        let previous = swap_stream(stream.device(), Some(stream));
        StreamGuard { device: stream.device(), previous, not_send: PhantomData }
    }

    /// Whether each eager operation is waited for, so that its error comes from its own call.
    pub fn sync_flag() -> bool {
        with_state(|state| state.sync)
    }

    /// Sets the calling thread's sync flag. Asynchronous copies and replayed steps ignore it.
    pub fn set_sync_flag(on: bool) {
        with_state(|state| state.sync = on);
    }

    /// Turns the calling thread's sync flag off until the scope ends, and then waits once.
    ///
    /// ```
    /// # use hotloop_hl::Worker;
    /// let scope = Worker::defer_sync();
    /// assert!(!Worker::sync_flag());
    /// scope.finish()?;
    /// assert!(Worker::sync_flag());
    /// # Ok::<(), hotloop_hl::Error>(())
    /// ```
    pub fn defer_sync() -> SyncGuard {
        SyncGuard(Some(Self::pause_sync()))
    }

    /// Turns the calling thread's sync flag off until the result is dropped, and waits for nothing.
    #[doc(hidden)]
    pub fn pause_sync() -> SyncPause {
        let previous = with_state(|state| std::mem::replace(&mut state.sync, false));
        SyncPause { previous, not_send: PhantomData }
    }

    /// The calling thread's generator.
    pub fn generator() -> Generator {
        Self::advance(0)
    }

    /// Replaces the calling thread's generator. `Generator::new(seed)` restarts a sequence.
    pub fn set_generator(generator: Generator) {
        with_state(|state| state.generator = Some(generator));
    }

    /// Sets aside `count` numbers of the calling thread's generator, and returns the first position.
    ///
    /// Each rank of a job has its own part of a seed's sequence, and its generator counts from there.
    #[doc(hidden)]
    pub fn draw(count: u64) -> Generator {
        // Reversed, the starts stay far apart for any number of ranks.
        let start = Communicator::current().map_or(0, |own| (own.rank() as u64).reverse_bits() >> 1);
        let first = Self::advance(count);
        Generator { offset: first.offset.wrapping_add(start), ..first }
    }

    fn advance(count: u64) -> Generator {
        if with_state(|state| state.generator.is_none()) {
            Self::set_generator(Generator::from_system());
        }
        with_state(|state| state.generator.get_or_insert(Generator::new(0)).take(count))
    }

    /// Waits for the calling thread's current streams, and returns the first error on any of them.
    pub fn synchronize() -> Result<()> {
        Self::streams().iter().try_for_each(Stream::synchronize)
    }

    pub(crate) fn streams() -> SmallVec<[Stream; 2]> {
        with_state(|state| state.streams.clone())
    }

    pub(crate) fn poisons() -> bool {
        with_state(|state| state.poison)
    }
}

fn swap_stream(device: Device, stream: Option<&Stream>) -> Option<Stream> {
    with_state(|state| {
        let previous =
            state.streams.iter().position(|s| s.device() == device).map(|i| state.streams.remove(i));
        state.streams.extend(stream.cloned());
        previous
    })
}

/// Keeps the thread a worker. Dropping it puts back what the thread was before.
#[must_use = "the thread stops being this worker when the guard is dropped"]
pub struct WorkerGuard {
    previous: Option<State>,
    share: Option<Share>,
    not_send: PhantomData<*const ()>,
}

impl Drop for WorkerGuard {
    fn drop(&mut self) {
        let Some(previous) = self.previous.take() else { return };
        if let Some(stream) = previous.streams.iter().find(|s| Some(s.device()) == previous.device) {
            // Only a courtesy to other CUDA code: our own calls name their device.
            let _ = stream.make_device_current();
        }
        self.share.take().and_then(Share::make_current);
        let _ = STATE.try_with(|state| state.replace(previous));
    }
}

/// Keeps a stream current. See [`Worker::use_stream`].
#[must_use = "the stream stops being current when the scope is dropped"]
pub struct StreamGuard {
    device: Device,
    previous: Option<Stream>,
    not_send: PhantomData<*const ()>,
}

impl Drop for StreamGuard {
    fn drop(&mut self) {
        swap_stream(self.device, self.previous.as_ref());
    }
}

/// Keeps the sync flag off. See [`Worker::defer_sync`].
///
/// Dropping it waits too, and leaves any error for the thread's next wait to return.
#[must_use = "the sync flag is put back when the scope is dropped"]
pub struct SyncGuard(Option<SyncPause>);

impl SyncGuard {
    /// Puts the flag back, waits for the thread's current streams, and returns the first error on them.
    pub fn finish(mut self) -> Result<()> {
        self.0 = None;
        Worker::synchronize()
    }
}

impl Drop for SyncGuard {
    fn drop(&mut self) {
        if self.0.take().is_some() {
            // A failed wait means a failed device, which every later call reports.
            Worker::streams().iter().for_each(|stream| _ = stream.block());
        }
    }
}

/// Keeps the sync flag off. See [`Worker::pause_sync`].
#[must_use = "the sync flag is put back when this is dropped"]
pub struct SyncPause {
    previous: bool,
    not_send: PhantomData<*const ()>,
}

impl Drop for SyncPause {
    fn drop(&mut self) {
        Worker::set_sync_flag(self.previous);
    }
}
