//! A training run that can be stopped, killed and resumed: checkpoints, final weights and metrics in one folder.

mod builder;
mod checkpoint;
mod checkpoint_dir;
mod folder;
mod logs;
mod metrics;
mod ranks;
mod record;
mod saving;
mod snapshot;
mod stop;
mod tensorboard;
mod throttle;
mod writer;

use std::collections::{BTreeMap, HashSet};
use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use builder::Builder;
use checkpoint::Parts;
use checkpoint_dir::CheckpointDir;
use folder::Folder;
use hotloop_hl::error;
use metrics::MetricBuffer;
use ranks::{Vote, Votes};
use record::Settings;
pub use stop::Stop;
use throttle::Throttle;
use writer::{Job, JobHandle, Writer};

use crate::data::{AnyLoader, Position, Preparation};
use crate::optim::{Optimizer, Rule};
use crate::parallel::{self, alone};
use crate::{Error, Params, Result, Tensor, Worker};

/// How often a run saves, unless it is told a number of steps.
const SAVE_INTERVAL: Duration = Duration::from_secs(300);

/// The frame around a training loop. It counts the steps, saves checkpoints in the background, resumes from them bit
/// for bit, writes metrics, and stops on request or when the loss is not finite.
///
/// ```
/// use hotloop::data::{self, Loader};
/// use hotloop::{AdamW, Linear, Params, Precision, Run, Step};
///
/// # let folder = tempfile::tempdir().unwrap();
/// # let folder = folder.path();
/// let params = Params::new(Precision::F32);
/// let model = Linear::new(params.clone(), 64, 10)?;
/// let adamw = AdamW::new(&params);
/// let mut step = Step::new(|[images, labels]| {
///     let loss = model.forward(&images.flatten(1)?)?.cross_entropy(labels)?;
///     adamw.update(loss.backward()?)?;
///     Ok(loss)
/// });
///
/// let loader = Loader::new(&data::digits()?.train, 64)?.seed(1);
/// let mut run = Run::of(&params, &adamw).data(loader).steps(100).out(folder).resume(true).start()?;
/// while run.next_step()? {
///     let loss = step.run(run.batch()?)?;
///     run.log("loss", &loss)?;
/// }
/// assert_eq!(run.finish()?.steps, 100);
/// assert!(folder.join("model.safetensors").exists());
/// # Ok::<(), hotloop::Error>(())
/// ```
///
/// After an error from [`next_step`](Run::next_step) or [`batch`](Run::batch), a run saves nothing more. Nor does dropping it save, but that
/// waits for a save that has begun, as the exit of the process does.
///
/// If a checkpoint or the metrics cannot be written but the weights can, training goes on after a warning, and
/// [`finish`](Run::finish) writes the weights before it returns the error.
///
/// In a [job](crate::parallel) all ranks make the same calls, and rank 0 has the files, but for each rank's shards of a checkpoint. A stop that one rank is asked
/// for ends all at one step, and each checkpoint first compares their weights.
#[derive(derive_more::Debug)]
#[must_use = "a run saves its weights when `finish` is called"]
#[debug("a run at step {step}")]
pub struct Run {
    parts: Parts,
    loader: Option<Box<dyn AnyLoader>>,
    export: Option<Export>,
    preparation: Option<Preparation>,
    recipe: Settings,
    machine: Settings,
    stop: Stop,
    votes: Option<Votes>,
    /// The samples that this rank has taken in the current step, if the run has given it any batch.
    samples: Option<usize>,
    /// The steps that have begun, and those to do in all.
    step: u64,
    steps: u64,
    phase: Phase,
    resumed: Option<u64>,
    throttle: Throttle,
    metrics: MetricBuffer,
    writer: Writer,
    /// Whether the run has a folder. Of several ranks, only the first holds it.
    saves: bool,
    /// Whether the others write into it too.
    writes_shards: bool,
    folder: Option<Arc<Folder>>,
    save_every: Option<u64>,
    /// The step of the latest checkpoint, and when that was begun.
    saved: (Option<u64>, Instant),
    save_asked: bool,
    saving: Option<JobHandle>,
    warned: HashSet<&'static str>,
}

/// Writes the final weights into a folder.
type Export = Box<dyn Fn(&Path) -> Result<()> + Send + Sync>;

enum Phase {
    Between,
    InStep,
    Ended(Outcome),
    Failed(Error),
}

/// How a run ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Outcome {
    /// The steps that were done, those before a resume included.
    pub steps: u64,
    /// Whether a [`Stop`] ended the run before its last step.
    pub stopped: bool,
    /// The number of the signal that did, if it was one.
    pub signal: Option<i32>,
}

impl Outcome {
    /// For `main` to return: 128 plus the number of the signal that stopped the run, or else success.
    pub fn exit_code(&self) -> ExitCode {
        self.signal.map_or(ExitCode::SUCCESS, |signal| ExitCode::from(128 + signal as u8))
    }
}

/// What happens between two steps.
struct Decision {
    stop: bool,
    signal: Option<i32>,
    save: bool,
}

impl Run {
    /// The settings for a run that trains `params` with `optimizer`.
    #[track_caller]
    pub fn of(params: &Params, optimizer: &Optimizer<impl Rule>) -> Builder {
        Builder::new().model("model", params).optimizer("optimizer", optimizer)
    }

    /// The [settings](Builder::setting) of the checkpoint that a resume in `folder` would go on from; none if there is
    /// no good one. All ranks of a job call this.
    pub fn saved_settings(folder: impl AsRef<Path>) -> Result<Option<BTreeMap<String, String>>> {
        ranks::broadcast_settings(alone(|| checkpoint::newest_settings(folder.as_ref()))?.flatten())
    }

    /// Whether `folder` holds a checkpoint, good or damaged. It reads only the files' names, and waits for no other rank.
    pub fn has_checkpoint(folder: impl AsRef<Path>) -> Result<bool> {
        Ok(!CheckpointDir::of(folder.as_ref()).checkpoints()?.is_empty())
    }

    /// Ends the step before, saves if that is due, and says whether to do another.
    ///
    /// It returns what has gone wrong in the background: a loss that is not finite, or a disk with no room even
    /// for the weights.
    /// It waits only so as not to get more than a few steps, or a tenth of a second, ahead of the device.
    #[track_caller]
    pub fn next_step(&mut self) -> Result<bool> {
        self.guarded(|run| {
            if matches!(run.phase, Phase::Ended(_)) {
                return Ok(false);
            }
            let (Decision { stop, signal, save }, is_last) = (run.decide()?, run.step >= run.steps);
            if stop || is_last {
                return run.end(!is_last, signal).map(|_| false);
            }
            if matches!(run.phase, Phase::InStep) {
                if save { run.checkpoint() } else { run.throttle.step() }?;
            }
            // A checkpoint sends the metrics too, so between frequent saves they are never due.
            if save || run.metrics.is_due() {
                run.send_metrics()?;
                run.writer.check()?;
                run.check_disk()?;
            }
            (run.step, run.phase, run.samples) = (run.step + 1, Phase::InStep, None);
            Ok(true)
        })
    }

    /// The next batch of the run's [data](Builder::data). A step that accumulates gradients takes several.
    #[track_caller]
    pub fn batch(&mut self) -> Result<[Tensor; 2]> {
        self.fields()
    }

    /// As [`batch`](Run::batch), for a loader of `N` fields.
    #[track_caller]
    pub fn fields<const N: usize>(&mut self) -> Result<[Tensor; N]> {
        self.guarded(|run| {
            let batch = run.loader.as_mut().and_then(|loader| loader.next_fields());
            let batch = batch.unwrap_or_else(|| {
                Err(error!(Invalid, "this run has no batches; give it a loader with `data`"))
            })?;
            *run.samples.get_or_insert(0) += batch[0].shape().first().unwrap_or(&1);
            let count = batch.len();
            batch.try_into().map_err(|_| error!(Invalid, "the run's batches have {count} fields, not {N}"))
        })
    }

    /// Asks for a checkpoint when the current step ends. With no folder, it does nothing.
    pub fn save(&mut self) {
        self.save_asked = true;
    }

    /// The number of the current step, from 1. Outside the loop, that is how many have been done.
    pub fn step(&self) -> u64 {
        self.step
    }

    /// The step of the checkpoint that the run went on from, if it did.
    pub fn resumed_from(&self) -> Option<u64> {
        self.resumed
    }

    /// The place of the next batch of the run's data. Its `samples` are 0 when an epoch has just ended.
    pub fn position(&self) -> Option<Position> {
        self.loader.as_ref().map(|loader| loader.position())
    }

    /// How the run ended, once [`next_step`](Run::next_step) has said that it has.
    pub fn outcome(&self) -> Option<Outcome> {
        if let Phase::Ended(outcome) = self.phase { Some(outcome) } else { None }
    }

    /// Logs a tensor of one element for the current step. This queues a small copy, and does not wait for it.
    ///
    /// Several ranks log the mean of their values, weighted by the samples that each has taken in this step.
    #[track_caller]
    pub fn log(&mut self, name: &str, value: &Tensor) -> Result<()> {
        let is_shared = self.votes.is_some() && value.len() == 1;
        let mean = is_shared.then(|| parallel::mean(value, self.samples.unwrap_or(1) as f64)).transpose()?;
        let value = mean.as_ref().unwrap_or(value);
        self.logging(|metrics, step| metrics.add_tensor(step, name, value))
    }

    /// Logs a number for the current step. Of several ranks, the first one's is written.
    #[track_caller]
    pub fn log_number(&mut self, name: &str, value: f64) -> Result<()> {
        self.logging(|metrics, step| metrics.add_number(step, name, value))
    }

    /// A recent value of a metric, for showing progress. It is a fraction of a second behind, and costs no wait.
    pub fn recent(&self, name: &str) -> Option<f64> {
        self.writer.latest(name)
    }

    /// Ends the run, writes `model.safetensors`, and waits until all files are on the disk.
    ///
    /// Called from inside the loop, it counts the current step as done. If the last checkpoint or some metrics could
    /// not be written, that is the error, and the weights are written all the same.
    #[track_caller]
    pub fn finish(mut self) -> Result<Outcome> {
        self.guarded(|run| {
            let outcome = run.outcome().map_or_else(|| run.end(false, None), Ok)?;
            run.send_metrics()?;
            run.finish_files().map(|()| outcome)
        })
    }

    /// Runs `action` unless the run has failed, and makes its error the run's.
    #[track_caller]
    fn guarded<T>(&mut self, action: impl FnOnce(&mut Run) -> Result<T>) -> Result<T> {
        if let Phase::Failed(error) = &self.phase {
            return Err(error.clone());
        }
        let caller = std::panic::Location::caller();
        action(self)
            .map_err(|error| error.at(caller))
            .inspect_err(|error| self.phase = Phase::Failed(error.clone()))
    }

    #[track_caller]
    fn logging(&mut self, add: impl FnOnce(&mut MetricBuffer, u64) -> Result<()>) -> Result<()> {
        if self.metrics.is_full() {
            self.send_metrics()?;
        }
        crate::check("log", || add(&mut self.metrics, self.step))
    }

    /// All that depends on the clock or on other threads is looked at here.
    fn decide(&mut self) -> Result<Decision> {
        let latest = self.saved.0.unwrap_or(0);
        let stale = (self.saves && self.saved.1.elapsed() >= SAVE_INTERVAL).then_some(latest);
        let own = Vote { stop: self.stop.is_requested(), signal: self.stop.signal(), stale };
        let Vote { stop, signal, stale } = self.votes.as_mut().map_or(Ok(own), |votes| votes.agree(own))?;
        let is_due = self.save_every.map_or(stale == Some(latest), |steps| self.step.is_multiple_of(steps));
        Ok(Decision { stop, signal, save: self.saves && (is_due || self.save_asked) })
    }

    fn end(&mut self, stopped: bool, signal: Option<i32>) -> Result<Outcome> {
        if self.saves && self.saved.0 != Some(self.step) {
            self.checkpoint()?;
        }
        Worker::synchronize()?;
        let outcome = Outcome { steps: self.step, stopped, signal: signal.filter(|_| stopped) };
        self.phase = Phase::Ended(outcome);
        Ok(outcome)
    }

    fn send_metrics(&mut self) -> Result<()> {
        if let Some(points) = self.metrics.take()? {
            self.writer.send(Job::Metrics(points));
        }
        Ok(())
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        let is_reported = matches!(self.phase, Phase::Failed(_));
        let closed = self.send_metrics().and(self.writer.close());
        if let (Some(error), false) = (closed.err().or(self.writer.unwritten()), is_reported) {
            log::warn!("{error}");
        }
    }
}
