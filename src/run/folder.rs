//! A run's folder: the names in it, the lock that keeps other runs out, and which checkpoints stay.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use hotloop_hl::{ensure, error};

use crate::{Error, Params, Result, durable};

const WEIGHTS: &str = "model.safetensors";
const METRICS: &str = "metrics.jsonl";
const CHECKPOINTS: &str = "checkpoints";
const LOCK: &str = ".lock";

pub(super) struct Folder {
    path: PathBuf,
    /// The system lets go of it however the process ends.
    lock: File,
}

/// The names in `folder` that are text; none if there is no such folder.
pub(super) fn names_in(folder: &Path) -> Result<Vec<String>> {
    let list = || fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>();
    match list() {
        Ok(names) => Ok(names.into_iter().filter_map(|name| name.into_string().ok()).collect()),
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        Err(cause) => Err(Error::io(folder, &cause)),
    }
}

/// The checkpoints of the run in `folder`, the newest first.
pub(super) fn checkpoints_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let folder = folder.join(CHECKPOINTS);
    let numbered = |name: String| {
        let step: u64 = name.strip_prefix("step-")?.strip_suffix(".safetensors")?.parse().ok()?;
        Some((step, folder.join(name)))
    };
    let mut found = Vec::from_iter(names_in(&folder)?.into_iter().filter_map(numbered));
    found.sort();
    Ok(found.into_iter().rev().map(|(_, path)| path).collect())
}

impl Folder {
    /// Makes the folder if need be, and takes it. Only a run that resumes may take one that holds a run.
    pub fn take(path: &Path, resume: bool) -> Result<Folder> {
        let (lock_path, shown) = (path.join(LOCK), path.display());
        ensure!(!path.as_os_str().is_empty(), "the name of the run's folder is empty");
        ensure!(path.is_dir() || !path.exists(), "{shown} is a file, not a folder");
        fs::create_dir_all(path).map_err(|cause| Error::io(path, &cause))?;
        let lock = File::options().append(true).create(true).open(&lock_path);
        let lock = lock.map_err(|cause| Error::io(&lock_path, &cause))?;
        match lock.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => return Err(error!(Invalid, "{shown} is in use by another run")),
            Err(TryLockError::Error(cause)) => {
                log::warn!("cannot lock {shown}, so another run in it would go unnoticed: {cause}")
            }
        }

        let folder = Folder { path: path.to_owned(), lock };
        let (has_checkpoints, has_weights) = (!folder.checkpoints()?.is_empty(), folder.weights().exists());
        let has_metrics = fs::metadata(folder.metrics()).is_ok_and(|file| file.len() > 0);
        ensure!(
            has_checkpoints || !has_weights,
            "{shown} holds a {WEIGHTS} and no checkpoint to resume from; choose another folder, or remove that file"
        );
        ensure!(
            resume || !(has_checkpoints || has_metrics),
            "{shown} holds an earlier run; resume it, choose another folder, or remove this one"
        );
        Ok(folder)
    }

    /// Makes ready for writing, and removes what a killed run left half written.
    pub fn tidy(&self) -> Result<()> {
        let checkpoints = self.path.join(CHECKPOINTS);
        fs::create_dir_all(&checkpoints)
            .and_then(|()| durable::sync_entry(&checkpoints))
            .and_then(|()| durable::sync_entry(&self.path))
            .map_err(|cause| Error::io(&checkpoints, &cause))?;
        for (folder, part) in [(&self.path, WEIGHTS), (&checkpoints, "step-")] {
            let is_partial = |name: &String| name.contains(part) && name.ends_with(durable::PARTIAL);
            names_in(folder)?.into_iter().filter(is_partial).for_each(|name| remove(&folder.join(name)));
        }
        Ok(())
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn weights(&self) -> PathBuf {
        self.path.join(WEIGHTS)
    }

    /// Fails unless the weights of `params` could be written now.
    pub fn try_weights(&self, params: &Params) -> Result<()> {
        let trial = self.path.join(format!("{WEIGHTS}{}", durable::PARTIAL));
        params.save(&trial).map(|()| remove(&trial))
    }

    pub fn metrics(&self) -> PathBuf {
        self.path.join(METRICS)
    }

    pub fn checkpoint(&self, step: u64) -> PathBuf {
        self.path.join(CHECKPOINTS).join(format!("step-{step:09}.safetensors"))
    }

    /// The checkpoints, the newest first.
    pub fn checkpoints(&self) -> Result<Vec<PathBuf>> {
        checkpoints_in(&self.path)
    }

    /// Removes all but the newest `keep` checkpoints.
    pub fn prune(&self, keep: usize) -> Result<()> {
        self.checkpoints()?.iter().skip(keep).for_each(|path| remove(path));
        Ok(())
    }
}

/// Renames a damaged checkpoint, so that it neither counts among those that are kept nor is lost.
pub(super) fn set_aside(path: &Path) -> Result<()> {
    fs::rename(path, path.with_added_extension("damaged")).map_err(|cause| Error::io(path, &cause))
}

fn remove(path: &Path) {
    if let Err(cause) = fs::remove_file(path) {
        log::warn!("cannot remove {}: {cause}", path.display());
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        // Closing is not enough while a child process that is just starting shares the file.
        let _ = self.lock.unlock();
    }
}
