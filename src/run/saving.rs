//! How a run hands its checkpoints to the writer, writes its final weights, and goes on when the disk is full.

use std::time::{Duration, Instant};

use hotloop_hl::error;
use hotloop_hl::profile::{self, Cause};

use super::folder::Folder;
use super::record::Record;
use super::writer::Job;
use super::{Run, ranks};
use crate::parallel::{self, alone, side_by_side};
use crate::{ErrorKind, Generator, Result, Tensor, Worker};

/// Waiting this long for the save before is worth a warning.
const LONG_WAIT: Duration = Duration::from_secs(1);

impl Run {
    /// Begins the checkpoint of the current step. All ranks call this.
    pub(super) fn checkpoint(&mut self) -> Result<()> {
        let _wait = profile::wait(Cause::Saving);
        self.parts.models.iter().try_for_each(|(_, params)| parallel::check_equal(params))?;
        let (generators, others) = (ranks::generators()?, self.parts.of_other_ranks()?);
        if self.writes_shards {
            self.settle_shards()?;
            side_by_side(|| self.submit_checkpoint(generators, others))?;
        } else {
            alone(|| self.submit_checkpoint(generators, others))?;
        }
        (self.saved, self.save_asked) = ((Some(self.step), Instant::now()), false);
        self.throttle.restart();
        Ok(())
    }

    /// Waits until no rank writes its shard of the latest checkpoint, which rank 0 then makes count or removes.
    fn settle_shards(&mut self) -> Result<()> {
        side_by_side(|| self.wait_for_save())?;
        if let Some(step) = self.saved.0.filter(|_| self.folder.is_some()) {
            self.writer.send(Job::Settle(step, parallel::ranks()));
        }
        Ok(())
    }

    fn wait_for_save(&mut self) -> Result<()> {
        let began = Instant::now();
        self.saving.take().map_or(Ok(()), |handle| self.writer.wait(handle))?;
        if began.elapsed() >= LONG_WAIT && self.step < self.steps && !self.stop.is_requested() {
            self.warn_once("training has to wait for the disk; save less often");
        }
        Ok(())
    }

    /// Hands a snapshot to the writer. Only one exists at a time.
    fn submit_checkpoint(&mut self, generators: Vec<Generator>, others: Vec<(String, Tensor)>) -> Result<()> {
        self.wait_for_save()?;
        self.send_metrics()?;
        let record = Record {
            step: self.step,
            position: self.position(),
            generators,
            recipe: self.recipe.clone(),
            machine: self.machine.clone(),
            metric_lines: 0,
        };
        // The copies are queued while the device still works on the last steps. The wait that follows returns any
        // error of those steps, before a file is begun.
        let deferred = Worker::defer_sync();
        let checkpoint = self.parts.capture(parallel::rank(), record, others)?;
        deferred.finish()?;

        let places = checkpoint.places();
        let handle = self.writer.send(Job::Checkpoint(Box::new(checkpoint)));
        if places.iter().any(|place| *place != Some(Worker::device())) {
            self.warn_once("the device has no room for a copy of the run's state, so saves hold up training");
        }
        match places.contains(&None) {
            false => self.saving = Some(handle),
            true => self.writer.wait(handle)?,
        }
        Ok(())
    }

    /// Waits for the last checkpoint and metrics, and writes the final weights.
    pub(super) fn finish_files(&mut self) -> Result<()> {
        if self.writes_shards {
            self.settle_shards()?;
        }
        alone(|| {
            self.writer.wait(self.writer.send(Job::Sync))?;
            self.folder.as_ref().map_or(Ok(()), |folder| self.save_weights(folder))
        })?;
        match self.writer.unwritten().filter(|_| parallel::rank() > 0) {
            Some(unwritten) => Err(error!(Io, "{unwritten}; the weights have been written")),
            None => Ok(()),
        }
    }

    fn save_weights(&self, folder: &Folder) -> Result<()> {
        let Some(((_, first), further)) = self.parts.models.split_first() else { return Ok(()) };
        let (saved, place) = match &self.export {
            Some(export) => (export(folder.path()), folder.path().to_owned()),
            None => (first.save_with(folder.weights(), self.preparation.as_ref()), folder.weights()),
        };
        let Some(unwritten) = self.writer.unwritten() else { return saved };
        saved.map_err(|cause| error!(Io, "{unwritten}; nor could the weights be written: {cause}"))?;
        // Otherwise only a checkpoint holds these.
        for (name, params) in further {
            params.save(folder.path().join(format!("{name}.safetensors")))?;
        }
        Err(error!(Io, "{unwritten}; the weights are in {}", place.display()))
    }

    /// When a file first cannot be written, decides whether training is still worth its time.
    pub(super) fn check_disk(&mut self) -> Result<()> {
        const GOING_ON: &str = "training goes on, since there is room for the weights";
        let first = self.folder.as_ref().zip(self.parts.models.first());
        if let (Some(unwritten), Some((folder, (_, params)))) = (self.writer.unwritten(), first)
            && self.warned.insert(GOING_ON)
        {
            // A checkpoint that is being written would take the room for a moment.
            self.writer.wait(self.writer.send(Job::Sync))?;
            folder.try_weights(params).map_err(|cause| match cause.kind() {
                ErrorKind::Io => error!(Io, "{unwritten}; the weights cannot be written either"),
                _ => cause,
            })?;
            log::warn!("{unwritten}; {GOING_ON}");
        } else if let Some(unwritten) = self.writer.unwritten().filter(|_| self.warned.insert(GOING_ON)) {
            log::warn!("{unwritten}; training goes on, but a checkpoint without this shard does not count");
        }
        Ok(())
    }

    fn warn_once(&mut self, text: &'static str) {
        if self.warned.insert(text) {
            log::warn!("{text}");
        }
    }
}
