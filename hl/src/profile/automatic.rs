//! Sessions that no `Session` stands for: that of `HOTLOOP_PROFILE`, and those of `Device::start_profiling`.
//! They print their table to standard error when they end.

use std::path::PathBuf;
use std::sync::Once;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use super::collect;
use super::session::{FOLDER, Profiler, RUNNING, WARM_UP_STEPS, say};
use crate::context::Context;
use crate::trace::records::thread_id;
use crate::{Device, Result, error};

const SCHEDULE: &str = "HOTLOOP_PROFILE_STEPS";
const STEPS_TAKEN: u64 = 20;

/// How many calls of `begin_range` have not been ended. Changed only with the session's lock held.
static OPEN_RANGES: AtomicU32 = AtomicU32::new(0);

fn folder() -> Option<PathBuf> {
    std::env::var_os(FOLDER).filter(|folder| !folder.is_empty()).map(PathBuf::from)
}

fn schedule() -> Result<Profiler> {
    let Some(text) = std::env::var_os(SCHEDULE).filter(|text| !text.is_empty()) else {
        return Ok(Profiler::new().skip(WARM_UP_STEPS).take(STEPS_TAKEN));
    };
    let read = |(skip, take): (&str, &str)| {
        Some(Profiler::new().skip(skip.trim().parse().ok()?).take(take.trim().parse().ok()?))
    };
    let schedule = text.to_str().and_then(|text| text.split_once(',')).and_then(read);
    schedule.ok_or_else(|| error!(Invalid, "{SCHEDULE} is {text:?}: expected SKIP,TAKE such as 5,20"))
}

/// Called when a device has been opened. The first one starts the session that the environment asks for.
pub(crate) fn device_opened(context: &Context) {
    static STARTED: Once = Once::new();
    if let Some(folder) = folder() {
        STARTED.call_once(|| {
            let mut running = RUNNING.lock();
            let start = |schedule: Profiler| schedule.output(folder).start_in(&mut running, true);
            if let Err(cause) = schedule().and_then(start)
                && running.is_none()
            {
                say(format_args!("{FOLDER} is ignored: {cause}"));
            }
        });
        finish_at_exit();
    }
    if context.gpu.is_some() {
        collect::attach();
        if folder().is_some() {
            finish_at_exit();
        }
    }
}

/// The main thread's destructors run before any library's exit handler, so that is the time to finish. A main
/// thread that never opens a device has none of ours, and a handler does what can still be done.
fn finish_at_exit() {
    struct OnExit;
    impl Drop for OnExit {
        fn drop(&mut self) {
            finish(true);
        }
    }
    extern "C" fn handler() {
        finish(false);
    }
    thread_local!(static ON_EXIT: OnExit = const { OnExit });
    if thread_id() == std::process::id() {
        let _ = ON_EXIT.try_with(|_| ());
    }
    // Handlers run latest first, so this one comes before those of the driver and of CUPTI.
    // SAFETY: the handler is a plain function that does not unwind.
    unsafe { libc::atexit(handler) };
}

/// Finishes on a thread of its own, since the exiting one has lost its thread-local state.
fn finish(may_measure: bool) {
    const PATIENCE: Duration = Duration::from_secs(60);
    let (done, finished) = crossbeam_channel::bounded::<()>(0);
    let work = move || {
        if let Some(own) = RUNNING.lock().as_mut().filter(|own| own.automatic) {
            own.may_measure = may_measure;
            own.finish();
        }
        drop(done);
    };
    // A device that waits for a lost peer must not keep the process alive.
    static GAVE_UP: Once = Once::new();
    if !GAVE_UP.is_completed()
        && std::thread::Builder::new().spawn(work).is_ok()
        && finished.recv_timeout(PATIENCE) == Err(crossbeam_channel::RecvTimeoutError::Timeout)
    {
        GAVE_UP.call_once(|| say(format_args!("the profile was not written: a device is still busy")));
    }
}

impl Device {
    /// Begins the range that Nsight captures when it is told to wait for one, and starts Hotloop's own
    /// profiler unless the program has a session running. Calls nest, also across threads.
    pub fn start_profiling(self) -> Result<()> {
        Context::of(self)?.gpu.map_or(Ok(()), |gpu| gpu.set_profiling(true))?;
        begin_range()
    }

    /// Ends the range that [`start_profiling`](Device::start_profiling) began. The table goes to standard
    /// error, and the files to the folder that `HOTLOOP_PROFILE` names.
    pub fn stop_profiling(self) -> Result<()> {
        let marked = Context::of(self)?.gpu.map_or(Ok(()), |gpu| gpu.set_profiling(false));
        end_range().and(marked)
    }
}

/// Starts a session for `Device::start_profiling`, unless the program has one of its own.
fn begin_range() -> Result<()> {
    static RANGES: AtomicU32 = AtomicU32::new(0);
    let mut running = RUNNING.lock();
    let is_ours = running.as_ref().is_none_or(|own| own.automatic);
    if is_ours && OPEN_RANGES.load(Relaxed) == 0 {
        let mut settings = Profiler::new();
        if let Some(mut folder) = folder() {
            let number = RANGES.fetch_add(1, Relaxed) + 1;
            folder.extend((number > 1).then(|| number.to_string()));
            settings = settings.output(folder);
        }
        settings.start_in(&mut running, true)?;
        finish_at_exit();
    }
    OPEN_RANGES.fetch_add(1, Relaxed);
    Ok(())
}

/// Ends that session, once each thread that began a range has ended it.
fn end_range() -> Result<()> {
    let mut running = RUNNING.lock();
    let open = OPEN_RANGES.load(Relaxed);
    OPEN_RANGES.store(open.saturating_sub(1), Relaxed);
    let Some(mut own) = running.take_if(|own| own.automatic && open == 1) else { return Ok(()) };
    own.finish();
    own.result.take().transpose().map(drop)
}
