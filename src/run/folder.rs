//! A run's folder: the names in it, and the lock that keeps other runs out.

use std::fs::{self, File, TryLockError};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::path::{Path, PathBuf};

use hotloop_hl::{ensure, error};

use super::checkpoint_dir::CheckpointDir;
use crate::{Error, Params, Result, durable};

const WEIGHTS: &str = "model.safetensors";
const METRICS: &str = "metrics.jsonl";
const PROBE: &str = ".shared-";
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

impl Folder {
    /// Makes the folder if need be, and takes it. Only a run that resumes may take one that holds a run. A run that `exports`
    /// may give its weights any name.
    pub fn take(path: &Path, resume: bool, exports: bool) -> Result<Folder> {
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
        let has_checkpoints = !folder.checkpoint_dir().checkpoints()?.is_empty();
        let has_metrics = fs::metadata(folder.metrics()).is_ok_and(|file| file.len() > 0);
        let is_weights = |name: &String| name == WEIGHTS || exports && name.ends_with(".safetensors");
        if let Some(name) = names_in(path)?.into_iter().filter(is_weights).min().filter(|_| !has_checkpoints)
        {
            let advice = "choose another folder, or remove that file";
            return Err(error!(Invalid, "{shown} holds a {name} and no checkpoint to resume from; {advice}"));
        }
        ensure!(
            resume || !(has_checkpoints || has_metrics),
            "{shown} holds an earlier run; resume it, choose another folder, or remove this one"
        );
        Ok(folder)
    }

    /// Makes ready for writing, and removes what a killed run left half written.
    pub fn tidy(&self) -> Result<()> {
        self.checkpoint_dir().tidy()?;
        durable::sync_entry(&self.path).map_err(|cause| Error::io(&self.path, &cause))?;
        let is_partial = |name: &String| {
            [WEIGHTS, PROBE].iter().any(|part| name.contains(part)) && name.ends_with(durable::PARTIAL)
        };
        names_in(&self.path)?.into_iter().filter(is_partial).for_each(|name| remove(&self.path.join(name)));
        Ok(())
    }

    /// Leaves an empty file with a new name until the next [`tidy`](Self::tidy), and returns the name. Other ranks that find
    /// it share the folder.
    pub fn leave_probe(&self) -> Result<String> {
        let name = format!("{PROBE}{:x}{}", RandomState::new().hash_one(()), durable::PARTIAL);
        durable::replace(&self.path.join(&name), |_| Ok(())).map(|()| name)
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
        params.save_trial(&trial).map(|()| remove(&trial))
    }

    pub fn metrics(&self) -> PathBuf {
        self.path.join(METRICS)
    }

    pub fn checkpoint_dir(&self) -> CheckpointDir {
        CheckpointDir::of(&self.path)
    }
}

/// Another rank may have removed it just now.
pub(super) fn remove(path: &Path) {
    if let Some(cause) = fs::remove_file(path).err().filter(|cause| cause.kind() != io::ErrorKind::NotFound) {
        log::warn!("cannot remove {}: {cause}", path.display());
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        // Closing is not enough while a child process that is just starting shares the file.
        let _ = self.lock.unlock();
    }
}
