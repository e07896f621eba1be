//! The files of a run's checkpoints: their names, when one counts, and which stay.
//!
//! A checkpoint counts once its main file has its name. With shards, rank 0 writes that file as pending, and whichever rank
//! then finds all the shards beside it renames it.

use std::collections::HashSet;
use std::fs;
use std::io::ErrorKind::NotFound;
use std::path::{Path, PathBuf};

use super::folder::{names_in, remove};
use crate::{Error, Result, durable};

const FOLDER: &str = "checkpoints";
const PREFIX: &str = "step-";
const ENDING: &str = ".safetensors";
const PENDING: &str = "pending";
const DAMAGED: &str = "damaged";

/// The folder of a run's checkpoints.
#[derive(Clone)]
pub(super) struct CheckpointDir(PathBuf);

/// The shard of `rank` that goes with the checkpoint at `main`.
pub(super) fn shard_of(main: &Path, rank: usize, ranks: usize) -> PathBuf {
    main.with_extension(format!("shard-{rank:04}-of-{ranks:04}{ENDING}"))
}

/// Where a main file waits for its shards.
pub(super) fn pending(main: &Path) -> PathBuf {
    main.with_added_extension(PENDING)
}

impl CheckpointDir {
    /// That of the run in `folder`.
    pub fn of(folder: &Path) -> CheckpointDir {
        CheckpointDir(folder.join(FOLDER))
    }

    pub fn main(&self, step: u64) -> PathBuf {
        self.0.join(format!("{PREFIX}{step:09}{ENDING}"))
    }

    /// The file here that has the name of `other`, which another rank has found under its own path to the folder.
    pub fn here(&self, other: &Path) -> PathBuf {
        self.0.join(other.file_name().unwrap_or_default())
    }

    /// Makes the checkpoint of `step` count, if the shards of all `ranks` are there.
    pub fn commit(&self, step: u64, ranks: usize) -> Result<()> {
        // A network file system may remember that a name was missing, but lists a folder afresh.
        let (main, parts) =
            (&self.main(step), HashSet::<PathBuf>::from_iter(self.parts()?.into_iter().map(|own| own.1)));
        if !(0..ranks).all(|rank| parts.contains(&shard_of(main, rank, ranks))) {
            return Ok(());
        }
        match fs::rename(pending(main), main).and_then(|()| durable::sync_entry(main)) {
            Err(cause) if cause.kind() != NotFound => Err(Error::io(main, &cause)),
            _ => Ok(()),
        }
    }

    /// Once no rank writes the checkpoint of `step`: commits it, or removes what there is of it.
    pub fn settle(&self, step: u64, ranks: usize) -> Result<()> {
        self.commit(step, ranks).and_then(|()| self.remove_strays(step))
    }

    /// The files whose names begin as a checkpoint's do, with their steps and the rest of their names. The newest come first.
    fn files(&self) -> Result<Vec<(u64, String, PathBuf)>> {
        let numbered = |name: String| {
            let (step, rest) = name.strip_prefix(PREFIX)?.split_once('.')?;
            Some((step.parse().ok()?, format!(".{rest}"), self.0.join(&name)))
        };
        let mut found = Vec::from_iter(names_in(&self.0)?.into_iter().filter_map(numbered));
        found.sort_by(|a, b| b.cmp(a));
        Ok(found)
    }

    fn mains(&self) -> Result<Vec<(u64, PathBuf)>> {
        Ok(self
            .files()?
            .into_iter()
            .filter(|own| own.1 == ENDING)
            .map(|(step, _, path)| (step, path))
            .collect())
    }

    /// The shards and the pending files.
    fn parts(&self) -> Result<Vec<(u64, PathBuf)>> {
        let is_part = |rest: &str| {
            rest.starts_with(".shard-") && rest.ends_with(ENDING) || rest == format!("{ENDING}.{PENDING}")
        };
        Ok(self
            .files()?
            .into_iter()
            .filter(|own| is_part(&own.1))
            .map(|(step, _, path)| (step, path))
            .collect())
    }

    /// The main files, the newest first.
    pub fn checkpoints(&self) -> Result<Vec<PathBuf>> {
        Ok(self.mains()?.into_iter().map(|(_, path)| path).collect())
    }

    /// Makes ready for writing, and removes what a killed run left unfinished.
    pub fn tidy(&self) -> Result<()> {
        fs::create_dir_all(&self.0)
            .and_then(|()| durable::sync_entry(&self.0))
            .map_err(|cause| Error::io(&self.0, &cause))?;
        self.files()?.iter().filter(|own| own.1.ends_with(durable::PARTIAL)).for_each(|own| remove(&own.2));
        self.remove_strays(u64::MAX)
    }

    /// Removes the shards and pending files up to step `last` that belong to no checkpoint.
    fn remove_strays(&self, last: u64) -> Result<()> {
        let mains = self.mains()?;
        let is_stray = |step: u64| step <= last && mains.iter().all(|main| main.0 != step);
        self.parts()?.iter().filter(|own| is_stray(own.0)).for_each(|own| remove(&own.1));
        Ok(())
    }

    /// Removes all but the newest `keep` checkpoints.
    pub fn prune(&self, keep: usize) -> Result<()> {
        let mains = self.mains()?;
        mains.iter().skip(keep).for_each(|(_, path)| remove(path));
        // Ranks may still be writing later steps.
        mains.first().map_or(Ok(()), |&(newest, _)| self.remove_strays(newest))
    }

    /// Renames the files of a damaged checkpoint, so that it neither counts among those that are kept nor is lost.
    pub fn set_aside(&self, main: &Path) -> Result<()> {
        let step = self.mains()?.into_iter().find(|own| own.1 == main).map(|own| own.0);
        let shards = self.parts()?.into_iter().filter(|own| Some(own.0) == step).map(|own| own.1);
        // The main file goes last, since shards without one are removed.
        shards.chain([main.to_owned()]).try_for_each(|path| {
            fs::rename(&path, path.with_added_extension(DAMAGED)).map_err(|cause| Error::io(&path, &cause))
        })
    }
}
