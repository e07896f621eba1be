//! Starting and ending a session, and the schedule that its step marks drive.

use std::io::{Write, stderr};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

use parking_lot::Mutex;

use super::{Profile, collect};
use crate::context::Context;
use crate::hooks::events;
use crate::trace::records::{self, EPOCH, RECORDS, Records, now, thread_id};
use crate::trace::{Cause, wait};
use crate::{Error, Placement, Result, Worker, ensure, error};

/// The variable that names the folder of an automatic session.
pub(super) const FOLDER: &str = "HOTLOOP_PROFILE";
/// Collecting begins this many steps before the first that is taken, which absorb its start-up.
pub(super) const WARM_UP_STEPS: u64 = 5;

/// The settings of a profiling session.
#[derive(Clone, Debug)]
#[must_use = "the settings do nothing until `start` is called"]
pub struct Profiler {
    skip: u64,
    take: u64,
    limit: usize,
    output: Option<PathBuf>,
}

/// A profile in the making. Dropping it ends the session and discards what has not been written.
#[must_use = "the session ends when it is dropped"]
pub struct Session {
    epoch: u32,
}

/// The process's session.
pub(super) struct Running {
    pub settings: Profiler,
    /// Whether no [`Session`] stands for it, so that it prints its own result.
    pub automatic: bool,
    /// False once it is too late in the process's exit to use NVIDIA's libraries.
    pub may_measure: bool,
    pub result: Option<Result<Profile>>,
    epoch: u32,
    steps: u64,
}

pub(super) static RUNNING: Mutex<Option<Running>> = Mutex::new(None);
static COUNTING: AtomicBool = AtomicBool::new(false);
/// The thread whose steps count. Others must not touch the lock: it may be waiting for them with that held.
static LEADER: AtomicU32 = AtomicU32::new(0);
/// Whether the program marks its steps itself.
static MARKED_BY_HAND: AtomicBool = AtomicBool::new(false);

impl Default for Profiler {
    fn default() -> Self {
        Self { skip: 0, take: u64::MAX, limit: 500_000, output: None }
    }
}

impl Profiler {
    /// Settings that take everything from the start to the finish.
    pub fn new() -> Self {
        Self::default()
    }

    /// Leaves out the first `steps`. If the session is finished within the last five of them, it gives those.
    pub fn skip(mut self, steps: u64) -> Self {
        self.skip = steps;
        self
    }

    /// Stops collecting after `steps` more.
    pub fn take(mut self, steps: u64) -> Self {
        self.take = steps;
        self
    }

    /// Sets after how many records the rest are only counted: 500,000 at first, of about 64 bytes each.
    /// The work that has been launched by then may add as many again.
    pub fn limit(mut self, records: usize) -> Self {
        self.limit = records;
        self
    }

    /// Writes the profile to `folder` as soon as it is complete. See [`Profile::write`].
    ///
    /// A process that a launcher gave a rank above 0 writes to `rankN` within it, where rank 0 finds its timeline
    /// and merges it with its own.
    pub fn output(mut self, folder: impl Into<PathBuf>) -> Self {
        let rank = Placement::from_environment().ok().flatten().map(|placement| placement.rank);
        let mut folder = folder.into();
        folder.extend(rank.filter(|&rank| rank > 0).map(|rank| format!("rank{rank}")));
        self.output = Some(folder);
        self
    }

    /// Starts the session. It fails if another is running, but replaces the one of `HOTLOOP_PROFILE`.
    pub fn start(self) -> Result<Session> {
        Ok(Session { epoch: self.start_in(&mut RUNNING.lock(), false)? })
    }

    pub(super) fn start_in(self, running: &mut Option<Running>, automatic: bool) -> Result<u32> {
        static LAST_EPOCH: AtomicU32 = AtomicU32::new(0);
        ensure!(running.as_ref().is_none_or(|own| own.automatic), "a profiling session is running already");
        ensure!(self.take > 0, "a profile must take at least one step");
        ensure!(self.limit > 0, "a profile needs room for at least one record");
        if let Some(folder) = &self.output {
            let writable = std::fs::create_dir_all(folder).and_then(|()| tempfile::tempfile_in(folder));
            writable.map_err(|cause| Error::io(folder, &cause).during("profile"))?;
        }
        drop(running.take());
        let epoch = LAST_EPOCH.fetch_add(1, Relaxed) + 1;
        let own = Running { settings: self, automatic, may_measure: true, result: None, epoch, steps: 0 };
        running.insert(own).follow_schedule();
        LEADER.store(0, Relaxed);
        MARKED_BY_HAND.store(false, Relaxed);
        COUNTING.store(true, Relaxed);
        Ok(epoch)
    }
}

/// Waits for the calling worker's queued steps. It never waits for what another worker has queued on another
/// device, which may itself be waiting for this one. A failure is left for the program's own wait to find.
fn settle() {
    let _wait = wait(Cause::Profiler);
    for stream in Worker::streams() {
        let _ = if stream.gpu().is_some() { stream.context().synchronize() } else { stream.block() };
    }
}

/// Turns the hooks and the collector off, and returns what they have gathered.
fn stop_collecting() -> Option<Records> {
    COUNTING.store(false, Relaxed);
    EPOCH.store(0, Relaxed);
    collect::detach();
    RECORDS.lock().take()
}

impl Running {
    fn follow_schedule(&mut self) {
        let Profiler { skip, take, limit, .. } = self.settings;
        let begins = self.steps >= skip.saturating_sub(WARM_UP_STEPS) && EPOCH.load(Relaxed) != self.epoch;
        if begins || self.steps == skip || self.steps == skip.saturating_add(take) {
            settle();
        }
        if begins {
            *RECORDS.lock() = Some(Records::new(self.epoch, limit));
            EPOCH.store(self.epoch, Relaxed);
            if Context::all().iter().any(|context| context.gpu.is_some()) {
                collect::attach();
            }
        }
        if begins || self.steps == skip {
            events::flush();
            records::with(self.epoch, Records::restart);
        } else {
            records::with(self.epoch, |records| {
                if records.admit() {
                    records.steps.push((now(), thread_id()));
                }
            });
        }
        if self.steps == skip.saturating_add(take) {
            self.complete();
        }
    }

    /// Makes the profile and writes it, unless that is done.
    fn complete(&mut self) {
        if self.result.is_some() {
            return;
        }
        let Profiler { skip, limit, output, .. } = &self.settings;
        let mut records = stop_collecting().unwrap_or_else(|| Records::new(self.epoch, *limit));
        if (1..=*skip).contains(&self.steps) || (self.steps == 0 && !self.automatic && *skip > 0) {
            let steps = self.steps;
            records.notes.push(format!("the session ended after {steps} of the {skip} steps to skip"));
        }
        let profile = Profile::new(records, self.may_measure, output.as_deref());
        let written = output.as_ref().map_or(Ok(()), |folder| profile.write(folder));
        if self.automatic {
            announce(&profile, output.as_deref(), &written);
        }
        self.result = Some(written.map(|()| profile));
    }

    /// Waits for every device, and completes the profile.
    pub fn finish(&mut self) {
        if self.result.is_none() {
            let _wait = wait(Cause::Profiler);
            // As in `settle`, a failure is the program's to find.
            Context::all().iter().for_each(|context| _ = context.synchronize());
        }
        self.complete();
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        stop_collecting();
    }
}

impl Session {
    /// Ends the session, and measures the ceilings of the devices that it saw.
    ///
    /// Unless its last step has been taken, this waits for the work of every device.
    pub fn finish(self) -> Result<Profile> {
        let mut running = RUNNING.lock();
        let result = running.take_if(|own| own.epoch == self.epoch).and_then(|mut own| {
            own.finish();
            own.result.take()
        });
        result.unwrap_or_else(|| Err(error!(Invalid, "the profiling session has ended already")))
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let mut running = RUNNING.lock();
        drop(running.take_if(|own| own.epoch == self.epoch));
    }
}

/// Marks the end of a training step.
///
/// Until a program calls this, each run of a `Step` counts as one. Only the first thread that marks a step is
/// counted. It waits for its device where the schedule begins and ends, and nowhere else.
#[inline]
pub fn step() {
    if COUNTING.load(Relaxed) {
        let first = !MARKED_BY_HAND.swap(true, Relaxed);
        if first {
            LEADER.store(thread_id(), Relaxed);
        }
        count_step(first);
    }
}

/// Says that a `Step` has run.
#[inline]
pub fn step_ran() {
    if COUNTING.load(Relaxed) && !MARKED_BY_HAND.load(Relaxed) {
        let _ = LEADER.compare_exchange(0, thread_id(), Relaxed, Relaxed);
        count_step(false);
    }
}

/// With `afresh`, the marks so far were the parts of this step.
#[cold]
fn count_step(afresh: bool) {
    if LEADER.load(Relaxed) != thread_id() {
        return;
    }
    let mut running = RUNNING.lock();
    let Some(own) = running.as_mut().filter(|own| own.result.is_none()) else { return };
    if afresh {
        own.steps = 0;
        records::with(own.epoch, |records| records.steps.clear());
    }
    own.steps += 1;
    own.follow_schedule();
}

/// The program may have no logger, and its user asked for this.
pub(super) fn say(text: std::fmt::Arguments) {
    let _ = writeln!(stderr(), "{text}");
}

fn announce(profile: &Profile, folder: Option<&Path>, written: &Result<()>) {
    say(format_args!("{profile}"));
    match (folder, written) {
        (_, Err(cause)) => say(format_args!("cannot write the profile: {cause}")),
        (Some(folder), _) => say(format_args!("wrote trace.json and report.html to {}", folder.display())),
        (None, _) => say(format_args!("set {FOLDER}=DIR to get trace.json and report.html")),
    }
}
