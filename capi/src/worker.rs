//! The calling thread as a worker: its device, stream, sync flag, generator, modes and share of the machine.

use std::cell::{Cell, RefCell};
use std::ffi::c_char;
use std::mem::MaybeUninit;
use std::sync::OnceLock;
use std::thread::Thread;

use hotloop::Modes;
use hotloop_hl::{CpuThreads, Device, Generator, Priority, Result, StreamGuard, Worker, WorkerGuard, error};

use crate::arguments::{Setting, Settings, text, with};
use crate::device::device_at;
use crate::status::{Status, answer, call, place_for};
use crate::stream::{STREAMS, StreamHandle, handle_of};

/// The guard of a bound thread, and the device that it had before.
type Binding = Option<(WorkerGuard, i32)>;

thread_local! {
    /// Two ids may stand for one device, so the worker's own state cannot tell which was chosen.
    static DEVICE: Cell<i32> = const { Cell::new(0) };
    static BINDING: RefCell<Binding> = const { RefCell::new(None) };
    static STREAM: RefCell<Option<StreamGuard>> = const { RefCell::new(None) };
    /// Whether the worker's own state has been told `DEVICE`. Left alone, it would choose the best device.
    static IS_PLACED: Cell<bool> = const { Cell::new(false) };
}

pub fn own_device() -> Result<Device> {
    device_at(DEVICE.get())
}

/// The thread's device, which is also the one that it makes tensors on from now.
pub fn placed() -> Result<Device> {
    // Rust knows C's main thread only by a pointer into its record, which leak checkers would report.
    static FIRST_THREAD: OnceLock<Thread> = OnceLock::new();
    if !IS_PLACED.get() {
        FIRST_THREAD.get_or_init(std::thread::current);
        Worker::set_device(own_device()?)?;
        IS_PLACED.set(true);
    }
    Ok(Worker::device())
}

/// Runs `body` for a rank, whose worker on device `id` is bound already.
pub fn as_rank<R>(id: i32, body: impl FnOnce() -> R) -> R {
    let outer = (DEVICE.replace(id), IS_PLACED.replace(true), BINDING.take(), STREAM.take());
    let result = body();
    drop((STREAM.replace(outer.3), BINDING.replace(outer.2)));
    DEVICE.set(outer.0);
    IS_PLACED.set(outer.1);
    result
}

fn unbind() {
    if let Ok(Some((_guard, previous))) = BINDING.try_with(RefCell::take) {
        drop(STREAM.try_with(RefCell::take));
        DEVICE.set(previous);
        IS_PLACED.set(false);
    }
}

fn bind(id: i32, settle: impl FnOnce(Worker) -> Worker) -> Result<()> {
    let device = device_at(id)?;
    unbind();
    drop(STREAM.try_with(RefCell::take));
    let guard = settle(Worker::on(device)).bind()?;
    let kept = BINDING.try_with(|binding| _ = binding.replace(Some((guard, DEVICE.replace(id)))));
    kept.map_err(|_| error!(Invalid, "a thread that is exiting cannot become a worker"))
}

/// Makes the calling thread a new worker on `device`, with the sync flag on and a seed from the system.
/// A thread that never calls this is a worker on device 0. A thread's exit cleans up after it.
#[unsafe(no_mangle)]
pub extern "C" fn hotloop_worker_bind(device: i32) -> Status {
    call(|| bind(device, |worker| worker))
}

/// As hotloop_worker_bind, with settings, which the thread's new streams and its ranks follow too:
///
/// - "seed"
/// - "cpu_threads": the size of a private pool for CPU kernels, or 0 to run them on the caller and start no
///   thread. Otherwise they use one pool that has a thread for each core.
/// - "high_priority": a switch that gives its streams the GPU's highest priority.
/// - "sleeping_waits": a switch that makes it sleep while it waits for a GPU, where it would spin.
///
/// # Safety
/// There are `count` settings.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hotloop_worker_bind_with(
    device: i32,
    settings: *const Setting,
    count: usize,
) -> Status {
    call(|| {
        // SAFETY: the caller's promise.
        let settings = unsafe { Settings::read(settings, count) }?;
        settings.allow(&["seed", "cpu_threads", "high_priority", "sleeping_waits"])?;
        let threads = settings.whole("cpu_threads")?.map(|count| match count {
            0 => CpuThreads::Inline,
            _ => CpuThreads::Private(count),
        });
        let priority =
            settings.switch("high_priority")?.map(|on| if on { Priority::High } else { Priority::Normal });
        let (seed, sleeps) = (settings.whole("seed")?, settings.switch("sleeping_waits")?);
        bind(device, |worker| {
            let worker = with(with(worker, seed, Worker::seed), threads, Worker::cpu_threads);
            with(with(worker, priority, Worker::priority), sleeps, Worker::sleeping_waits)
        })
    })
}

/// Puts the thread back as it was before hotloop_worker_bind. Does nothing if it is not bound.
#[unsafe(no_mangle)]
pub extern "C" fn hotloop_worker_unbind() -> Status {
    call(|| {
        unbind();
        Ok(())
    })
}

/// Changes the thread's device, for other CUDA code on the thread too.
#[unsafe(no_mangle)]
pub extern "C" fn hotloop_worker_set_device(device: i32) -> Status {
    call(|| Worker::set_device(device_at(device)?).map(|()| DEVICE.set(device)))
}

/// The thread's device.
#[unsafe(no_mangle)]
pub extern "C" fn hotloop_worker_device(device: Option<&mut MaybeUninit<i32>>) -> Status {
    answer(device, || Ok(DEVICE.get()))
}

/// With the flag on, each kernel is waited for, so that its error comes from its own call.
/// Copies and hotloop_fill ignore it.
#[unsafe(no_mangle)]
pub extern "C" fn hotloop_worker_set_sync_flag(on: bool) -> Status {
    call(|| {
        Worker::set_sync_flag(on);
        Ok(())
    })
}

/// The thread's sync flag.
#[unsafe(no_mangle)]
pub extern "C" fn hotloop_worker_sync_flag(on: Option<&mut MaybeUninit<bool>>) -> Status {
    answer(on, || Ok(Worker::sync_flag()))
}

/// Puts the thread's generator `offset` numbers into the sequence of `seed`; 0 restarts it.
#[unsafe(no_mangle)]
pub extern "C" fn hotloop_worker_set_generator(seed: u64, offset: u64) -> Status {
    call(|| {
        Worker::set_generator(Generator { seed, offset });
        Ok(())
    })
}

/// The seed of the thread's generator, and how many numbers it has drawn.
#[unsafe(no_mangle)]
pub extern "C" fn hotloop_worker_generator(
    seed: Option<&mut MaybeUninit<u64>>,
    offset: Option<&mut MaybeUninit<u64>>,
) -> Status {
    call(|| {
        let (seed, offset, generator) = (place_for(seed)?, place_for(offset)?, Worker::generator());
        seed.write(generator.seed);
        offset.write(generator.offset);
        Ok(())
    })
}

/// Sets a mode of the thread: "training" (whether layers such as dropout behave as in training), "gradients" or
/// "deterministic", which are on at first, or "tf32" or "fp8" (for the large matmuls that a step applies itself), which are off.
///
/// # Safety
/// `mode` is a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hotloop_worker_set_mode(mode: *const c_char, on: bool) -> Status {
    call(|| {
        // SAFETY: the caller's promise.
        let set = match unsafe { text(mode, "the mode") }? {
            "training" => Modes::with_training,
            "gradients" => Modes::with_gradients,
            "deterministic" => Modes::with_deterministic,
            "tf32" => Modes::with_tf32,
            "fp8" => Modes::with_fp8,
            other => return Err(error!(Invalid, "there is no mode called {other:?}")),
        };
        // With no guard, the mode stays.
        std::mem::forget(set(Modes::current(), on).enter());
        Ok(())
    })
}

/// A new handle, for hotloop_stream_destroy to end, of the stream on which the thread's tensor operations run.
#[unsafe(no_mangle)]
pub extern "C" fn hotloop_worker_stream(stream: Option<&mut MaybeUninit<*mut StreamHandle>>) -> Status {
    answer(stream, || Ok(handle_of(Worker::stream_on(placed()?)?, DEVICE.get(), false)))
}

/// Makes the thread's tensor operations on the stream's device run on it, until the next such call or the end of
/// the binding.
#[unsafe(no_mangle)]
pub extern "C" fn hotloop_worker_set_stream(stream: *mut StreamHandle) -> Status {
    call(|| {
        let stream = placed().and(STREAMS.get(stream))?.stream;
        let replace = |scope: &RefCell<_>| {
            drop(scope.take());
            scope.replace(Some(Worker::use_stream(&stream)));
        };
        STREAM.try_with(replace).map_err(|_| error!(Invalid, "a thread that is exiting has no stream"))
    })
}
