//! The options for where and when `train` saves.

use std::num::NonZeroU64;
use std::path::{Path, PathBuf};

use hotloop::run::Builder;

#[derive(clap::Args)]
pub struct Saving {
    /// A folder for checkpoints, metrics and the final weights
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Saves a checkpoint after every so many steps [default: every five minutes]
    #[arg(long, value_name = "STEPS", requires = "out")]
    save_every: Option<NonZeroU64>,
    /// Goes on from the newest good checkpoint in --out, or starts afresh if it has no checkpoint
    #[arg(long, requires = "out")]
    resume: bool,
}

impl Saving {
    pub fn out(&self) -> Option<&Path> {
        self.out.as_deref()
    }

    pub fn apply(&self, run: Builder) -> Builder {
        let Some(out) = &self.out else { return run };
        let run = run.out(out).resume(self.resume);
        match self.save_every {
            Some(steps) => run.save_every(steps.get()),
            None => run,
        }
    }

    /// What to tell of a run that was stopped.
    pub fn advice(&self) -> String {
        match &self.out {
            Some(out) => format!("saved in {}, from where --resume goes on", out.display()),
            None => "nothing was saved, as there is no --out".to_owned(),
        }
    }
}
