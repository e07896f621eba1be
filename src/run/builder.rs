//! A run's settings, and starting or resuming it.

use std::collections::HashSet;
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use hotloop_hl::collective::Communicator;
use hotloop_hl::{ensure, error};

use super::checkpoint::{self, Parts};
use super::checkpoint_dir::CheckpointDir;
use super::folder::Folder;
use super::logs::Logs;
use super::metrics::MetricBuffer;
use super::ranks::Found;
use super::ranks::{self, Votes};
use super::record::{Settings, differences};
use super::throttle::Throttle;
use super::writer::{Files, Writer};
use super::{Export, Phase, Run, Stop};
use crate::data::{AnyLoader, Loader, Preparation};
use crate::optim::{Optimizer, Rule};
use crate::parallel::{self, alone};
use crate::{DType, Error, Params, Result, StatePrecision, Worker};

/// An error names this many differences from a checkpoint: those of the settings first, and then those of the tensors.
const MOST_PROBLEMS: usize = 12;

/// The settings of a [`Run`]. See [`Run::of`].
#[derive(derive_more::Debug)]
#[must_use = "the settings do nothing until `start` is called"]
#[debug("Builder {{ steps: {steps}, out: {out:?}, .. }}")]
pub struct Builder {
    parts: Parts,
    loader: Option<Box<dyn AnyLoader>>,
    export: Option<Export>,
    preparation: Option<Preparation>,
    steps: u64,
    out: Option<PathBuf>,
    resume: bool,
    save_every: Option<u64>,
    keep: usize,
    stop: Stop,
    recipe: Settings,
    machine: Settings,
    /// The first that a setting has met.
    error: Option<Error>,
}

impl Builder {
    pub(super) fn new() -> Builder {
        Builder {
            parts: Parts::default(),
            loader: None,
            export: None,
            preparation: None,
            steps: u64::MAX,
            out: None,
            resume: false,
            save_every: None,
            keep: 3,
            stop: Stop::new(),
            recipe: Settings::new(),
            machine: Settings::new(),
            error: None,
        }
    }

    /// Sets where [`Run::batch`] gets its batches. Checkpoints hold the loader's position.
    pub fn data<const N: usize>(self, loader: Loader<N>) -> Builder {
        Builder { loader: Some(Box::new(loader)), ..self }
    }

    /// Has [`Run::finish`] call `export` with the run's folder, in place of writing `model.safetensors`: for weights in
    /// another program's form. Of several ranks, only the first calls it. A folder that holds any safetensors file and no
    /// checkpoint is then refused.
    pub fn export(self, export: impl Fn(&Path) -> Result<()> + Send + Sync + 'static) -> Builder {
        Builder { export: Some(Box::new(export)), ..self }
    }

    /// Stores how the inputs were prepared with the weights. Checkpoints hold it as the setting `preparation`.
    pub fn preparation(self, preparation: &Preparation) -> Builder {
        Builder { preparation: Some(preparation.clone()), ..self }.setting("preparation", preparation)
    }

    /// Ends the run after this many steps in all, those before a resume included. At first there is no end.
    pub fn steps(self, steps: u64) -> Builder {
        Builder { steps, ..self }
    }

    /// Sets the folder for checkpoints, weights and metrics. With none, nothing is written.
    pub fn out(self, folder: impl Into<PathBuf>) -> Builder {
        Builder { out: Some(folder.into()), ..self }
    }

    /// Sets whether to go on from the folder's newest good checkpoint, or from the start if it has no checkpoint.
    /// Without this, a folder that holds a run is an error.
    pub fn resume(self, resume: bool) -> Builder {
        Builder { resume, ..self }
    }

    /// Saves after every so many steps, and not every five minutes. A run also saves when it ends or stops.
    pub fn save_every(self, steps: u64) -> Builder {
        Builder { save_every: Some(steps), ..self }
    }

    /// Sets how many checkpoints stay: 3 at first.
    pub fn keep(self, checkpoints: usize) -> Builder {
        Builder { keep: checkpoints, ..self }
    }

    /// Makes the run end early when `stop` is asked for.
    pub fn stop(self, stop: Stop) -> Builder {
        Builder { stop, ..self }
    }

    /// Notes a setting that the run cannot see for itself, such as a rate of dropout. A resume with another value
    /// is an error.
    pub fn setting(mut self, name: &str, value: impl Display) -> Builder {
        if self.recipe.insert(name.to_owned(), value.to_string()).is_some() {
            self.error.get_or_insert(error!(Invalid, "there are two settings called {name:?}"));
        }
        self
    }

    /// Notes a setting that changes only the last bits of the results, such as the size of a micro-batch. A resume with
    /// another value goes on, and warns that it is no longer bit-equal.
    pub fn rounding_setting(mut self, name: &str, value: impl Display) -> Builder {
        self.machine.insert(name.to_owned(), value.to_string());
        self
    }

    /// Adds further parameters to the checkpoints, such as a moving average of the weights.
    pub fn model(mut self, name: &str, params: &Params) -> Builder {
        self.parts.models.push((name.to_owned(), params.clone()));
        self
    }

    /// Adds a further optimizer to the checkpoints.
    #[track_caller]
    pub fn optimizer(mut self, name: &str, optimizer: &Optimizer<impl Rule>) -> Builder {
        match optimizer.saved_as(name) {
            Ok(saved) => {
                self = saved.settings.iter().fold(self, |all, (name, value)| all.setting(name, value));
                self.parts.optimizers.push(saved);
            }
            Err(error) => _ = self.error.get_or_insert(error),
        }
        self
    }

    /// Takes the folder and, to resume, loads the model, the optimizer, the worker's generator and the loader's
    /// position. A checkpoint of another model or recipe is an error that names the differences.
    ///
    /// Call it on the worker that trains, when the model is built and has any initial weights.
    pub fn start(mut self) -> Result<Run> {
        self.check()?;
        let saves = self.out.is_some();
        let take = || {
            self.out.as_ref().map(|path| Folder::take(path, self.resume, self.export.is_some())).transpose()
        };
        let folder = alone(take)?.flatten().map(Arc::new);
        if saves || parallel::ranks() > 1 {
            self = self.fingerprints()?.iter().fold(self, |all, (name, value)| all.setting(name, value));
            self.check()?;
        }
        let mut shared = self.recipe.clone();
        let loop_settings = format!("{} steps, saves {saves}, every {:?}", self.steps, self.save_every);
        shared.insert("the loop".to_owned(), loop_settings);
        ranks::check_same(&shared)?;

        let (mut machine, mut resumed, mut files, mut lines) = (Settings::new(), None, None, 0);
        let writes_shards = saves && self.parts.has_shards()?;
        if let Some(out) = self.out.clone() {
            let dir = CheckpointDir::of(&out);
            if writes_shards {
                ranks::check_shared(&out, folder.as_ref().map(|own| own.leave_probe()).transpose()?)?;
                files = Some(Files { dir: dir.clone(), logs: None, keep: self.keep });
            }
            machine = self.machine()?;
            if let Some(found) = ranks::broadcast_checkpoint(alone(|| checkpoint::newest(&dir))?.flatten())? {
                (resumed, lines) = (Some(found.record.step), found.record.metric_lines);
                self.restore(found, &dir, &machine)?;
            }
        }
        if let Some(folder) = &folder {
            if self.resume && resumed.is_none() {
                log::info!("{} has no checkpoint; starting afresh", folder.path().display())
            }
            folder.tidy()?;
            let logs = Logs::open(folder, lines, resumed.map_or(0, |step| step.saturating_add(1)))?;
            files = Some(Files { dir: folder.checkpoint_dir(), logs: Some(logs), keep: self.keep });
        }
        if writes_shards {
            // No shard is written before the folder is tidy.
            parallel::barrier()?;
        }
        Ok(Run {
            writer: Writer::start(Worker::device(), files)?,
            metrics: MetricBuffer::new(folder.is_some()),
            throttle: Throttle::new(),
            parts: self.parts,
            loader: self.loader,
            export: self.export,
            preparation: self.preparation,
            stop: self.stop,
            votes: Votes::new(),
            samples: None,
            saves,
            writes_shards,
            recipe: self.recipe,
            machine,
            folder,
            step: resumed.unwrap_or(0),
            steps: self.steps,
            phase: Phase::Between,
            resumed,
            save_every: self.save_every,
            saved: (resumed, Instant::now()),
            save_asked: false,
            saving: None,
            warned: HashSet::new(),
        })
    }

    /// What stands for the things that a checkpoint does not hold: the data, and each model's base. And which models
    /// have bf16 state, to which a resume would round, or from which it could not go on as an f32 run.
    fn fingerprints(&self) -> Result<Settings> {
        let mut found = Settings::new();
        for (name, params) in &self.parts.models {
            found.extend(params.base_fingerprint()?.map(|base| (format!("{name}.base"), base)));
            if params.all().iter().any(|param| param.master_state().dtype() == DType::Bf16) {
                found.insert(format!("{name}.state"), StatePrecision::Bf16.to_string());
            }
        }
        if let Some(loader) = &self.loader {
            found.insert("data".to_owned(), loader.fingerprint()?);
        }
        Ok(found)
    }

    fn check(&self) -> Result<()> {
        self.error.clone().map_or(Ok(()), Err)?;
        ensure!(self.save_every != Some(0), "a run cannot save every 0 steps");
        ensure!(self.keep > 0, "a run must keep at least one checkpoint");
        ensure!(
            self.out.is_some() || !(self.resume || self.save_every.is_some()),
            "a run needs a folder to save in or to resume from; give one with `out`"
        );
        let (Parts { models, optimizers }, mut seen) = (&self.parts, HashSet::new());
        for name in
            models.iter().map(|(name, _)| name.as_str()).chain(optimizers.iter().map(|own| own.name()))
        {
            ensure!(seen.insert(name), "two parts of the run are called {name:?}");
            ensure!(!name.is_empty() && !name.contains('/'), "a part of a run cannot be called {name:?}");
        }
        Ok(())
    }

    /// What decides the last bits of a result, as far as it is known before the first step.
    fn machine(&self) -> Result<Settings> {
        let mut machine = Settings::from([
            ("device".to_owned(), Worker::device().info()?.name),
            ("workers".to_owned(), parallel::ranks().to_string()),
            ("version".to_owned(), env!("CARGO_PKG_VERSION").to_owned()),
        ]);
        let precision =
            |(name, params): &(String, Params)| (format!("{name}.precision"), params.precision().to_string());
        machine.extend(self.parts.models.iter().map(precision).chain(self.machine.clone()));
        if Communicator::current().is_some_and(|own| own.sends_bf16_gradients()) {
            machine.insert("the gradients' exchange".to_owned(), "bf16".to_owned());
        }
        Ok(machine)
    }

    fn restore(&mut self, found: Found, dir: &CheckpointDir, machine: &Settings) -> Result<()> {
        let Found { path, record, tensors, index, damaged } = found;
        let (shown, mut problems) = (path.display(), differences(&record.recipe, &self.recipe));
        if record.step > self.steps {
            problems.push(format!("it has done {} steps, and this run has only {}", record.step, self.steps));
        }
        let mut problems = parallel::side_by_side(|| {
            let pieces = checkpoint::open_shards(&dir.here(&path), index.as_deref())?;
            self.parts.restore(tensors, pieces, record.generators.len().max(1), problems)
        })?;
        if problems.len() > MOST_PROBLEMS {
            let more = problems.drain(MOST_PROBLEMS - 1..).len();
            problems.push(format!("{more} more differences"));
        }
        ensure!(
            problems.is_empty(),
            "cannot resume from {shown}, which is of another run: {}",
            problems.join("; ")
        );
        self.parts.refresh()?;
        self.loader
            .iter_mut()
            .zip(record.position)
            .try_for_each(|(loader, position)| loader.seek(position))?;
        Worker::set_generator(record.generator(parallel::rank(), parallel::ranks(), Worker::generator()));
        damaged.iter().try_for_each(|path| dir.set_aside(path))?;

        if parallel::rank() > 0 {
            return Ok(());
        }
        log::info!("resuming after step {} from {shown}", record.step);
        let changes = differences(&record.machine, machine);
        if !changes.is_empty() {
            log::warn!("this run is no longer bit-equal to one left alone: {}", changes.join("; "));
        }
        Ok(())
    }
}
