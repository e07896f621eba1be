//! The thread that writes a run's metrics and checkpoints. It takes its jobs in order, so a checkpoint appears only
//! after all metrics up to its step are on the disk.
//!
//! A file that cannot be written does not end its work: the disk may have room again for the next checkpoint.

use std::collections::HashMap;
use std::sync::Arc;
use std::thread::JoinHandle;

use crossbeam_channel::{Receiver, Sender, bounded, unbounded};
use hotloop_hl::error;
use hotloop_hl::process::{ExitHold, block_file_size_signal};
use parking_lot::Mutex;

use super::checkpoint::Checkpoint;
use super::checkpoint_dir::CheckpointDir;
use super::logs::Logs;
use super::metrics::{Points, STAGING_BYTES};
use super::snapshot::Downloader;
use crate::weights::file::CHUNK;
use crate::{Device, Error, ErrorKind, Result, Worker};

pub(super) enum Job {
    Metrics(Points),
    Checkpoint(Box<Checkpoint>),
    /// Makes the metrics durable.
    Sync,
    /// Ends the checkpoint of this step and so many ranks, none of which still writes it.
    Settle(u64, usize),
}

/// Where the files go.
pub(super) struct Files {
    pub dir: CheckpointDir,
    /// Only rank 0 has them.
    pub logs: Option<Logs>,
    /// How many checkpoints stay.
    pub keep: usize,
}

#[derive(Default)]
struct Shared {
    /// The first failure that is not a file's. No job is done after it.
    error: Option<Error>,
    /// Why the latest checkpoint is not on the disk.
    unsaved: Option<Error>,
    /// Why the files of metrics have ended early.
    unlogged: Option<Error>,
    latest: HashMap<String, f64>,
}

/// A job, a channel that is closed when it is over, and for a checkpoint what makes `exit` wait for it.
type Queued = (Job, Sender<()>, Option<ExitHold>);

/// The training thread's end.
pub(super) struct Writer {
    device: Device,
    jobs: Option<Sender<Queued>>,
    thread: Option<JoinHandle<()>>,
    shared: Arc<Mutex<Shared>>,
}

/// For waiting on a job that was sent.
pub(super) struct JobHandle(Receiver<()>);

impl Writer {
    pub fn start(device: Device, files: Option<Files>) -> Result<Writer> {
        let (shared, (jobs, queue)) = (Arc::<Mutex<Shared>>::default(), unbounded());
        let mut state = WriterThread {
            files: files.map(|files| Downloader::new(device, CHUNK).map(|own| (files, own))).transpose()?,
            metrics: Downloader::new(device, STAGING_BYTES)?,
            shared: shared.clone(),
        };
        let work = move || {
            block_file_size_signal();
            let worker = Worker::on(device).bind();
            state.shared.lock().error = worker.as_ref().err().cloned();
            for (job, _done, _hold) in queue {
                if state.shared.lock().error.is_none() {
                    let outcome = state.run(job);
                    state.shared.lock().error = outcome.err();
                }
            }
        };
        let thread = std::thread::Builder::new().name("hotloop-writer".into()).spawn(work);
        let thread = thread.map_err(|cause| error!(Unavailable, "cannot start a run's writer: {cause}"))?;
        Ok(Writer { device, jobs: Some(jobs), thread: Some(thread), shared })
    }

    pub fn send(&self, job: Job) -> JobHandle {
        let (done, handle) = bounded(0);
        // A thread that is gone shows in `check`.
        if let Some(jobs) = &self.jobs {
            let hold = matches!(job, Job::Checkpoint(_)).then(|| ExitHold::new(self.device));
            let _ = jobs.send((job, done, hold));
        }
        JobHandle(handle)
    }

    /// Waits until a job and all earlier ones are over.
    pub fn wait(&self, handle: JobHandle) -> Result<()> {
        let _ = handle.0.recv();
        self.check()
    }

    /// The error of a job that has failed, unless that is only [`unwritten`](Self::unwritten).
    pub fn check(&self) -> Result<()> {
        if self.thread.as_ref().is_some_and(JoinHandle::is_finished) {
            return Err(error!(Io, "the thread that writes the run's files has ended"));
        }
        self.shared.lock().error.clone().map_or(Ok(()), Err)
    }

    /// Why the latest checkpoint, or some metrics, could not be written.
    pub fn unwritten(&self) -> Option<Error> {
        let shared = self.shared.lock();
        shared.unsaved.clone().or_else(|| shared.unlogged.clone())
    }

    pub fn latest(&self, name: &str) -> Option<f64> {
        self.shared.lock().latest.get(name).copied()
    }

    /// Waits for the jobs that were sent, and ends the thread.
    pub fn close(&mut self) -> Result<()> {
        self.jobs = None;
        let joined = self.thread.take().map_or(Ok(()), JoinHandle::join);
        joined.map_err(|_| error!(Io, "the thread that writes the run's files has panicked"))?;
        self.check()
    }
}

/// The writing thread's end.
struct WriterThread {
    files: Option<(Files, Downloader)>,
    metrics: Downloader,
    shared: Arc<Mutex<Shared>>,
}

/// Works on the files of metrics, unless that has failed before: more lines would follow a broken one.
fn log(shared: &Mutex<Shared>, work: impl FnOnce() -> Result<()>) {
    if shared.lock().unlogged.is_none() {
        let failure = work().err();
        shared.lock().unlogged = failure;
    }
}

impl WriterThread {
    fn run(&mut self, job: Job) -> Result<()> {
        match (job, &mut self.files) {
            (Job::Metrics(points), files) => {
                let points = points.download(&mut self.metrics)?;
                if let Some((Files { logs: Some(logs), .. }, _)) = files {
                    log(&self.shared, || logs.write(&points));
                }
                let latest =
                    HashMap::<_, _>::from_iter(points.into_iter().map(|point| (point.name, point.value)));
                self.shared.lock().latest.extend(latest);
                Ok(())
            }
            (Job::Checkpoint(mut checkpoint), Some((Files { dir, logs, keep }, downloader))) => {
                if let Some(logs) = logs {
                    log(&self.shared, || logs.sync());
                    checkpoint.record.metric_lines = logs.lines();
                }
                self.shared.lock().unsaved = match checkpoint.write(dir, downloader) {
                    Err(error) if error.kind() != ErrorKind::Io => return Err(error),
                    written => written.err(),
                };
                dir.prune(*keep)
            }
            (Job::Sync, Some((Files { logs: Some(logs), .. }, _))) => {
                log(&self.shared, || logs.sync());
                Ok(())
            }
            (Job::Settle(step, ranks), Some((Files { dir, keep, .. }, _))) => {
                let failure = dir.settle(step, ranks).err();
                let unsaved = &mut self.shared.lock().unsaved;
                *unsaved = unsaved.take().or(failure);
                dir.prune(*keep)
            }
            (Job::Checkpoint(_) | Job::Sync | Job::Settle(..), _) => Ok(()),
        }
    }
}
