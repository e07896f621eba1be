//! The options for where and when `train` saves, and what it goes on from.

use std::collections::BTreeMap;
use std::num::NonZeroU64;
use std::path::{Path, PathBuf};

use hotloop::data::Preparation;
use hotloop::run::Builder;
use hotloop::{Result, Run, Weights};

type Settings = BTreeMap<String, String>;

/// How the weights that a run begins with take their inputs.
pub enum Start {
    /// There are none yet.
    Fresh,
    Prepared(Preparation),
    /// They hold no preparation, and so take the values that `data::load` gives.
    Plain,
}

impl Start {
    pub fn find(init: Option<&Weights>, resumed: Option<&Settings>) -> Result<Start> {
        let stored = match resumed {
            Some(settings) => Some(settings.get("preparation").map(|json| json.parse()).transpose()?),
            None => init.map(|weights| weights.preparation().cloned()),
        };
        Ok(stored.map_or(Start::Fresh, |stored| stored.map_or(Start::Plain, Start::Prepared)))
    }
}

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

    /// Those of the checkpoint that the run will go on from, if it will.
    pub fn resumed_settings(&self) -> Result<Option<Settings>> {
        self.out.as_ref().filter(|_| self.resume).map_or(Ok(None), Run::saved_settings)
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
