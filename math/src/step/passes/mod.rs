//! The passes: each is a function from a list of operations to a list that computes the same.

mod copies;
mod cse;
mod dead;
mod decompose;
mod epilogue;
mod fuse;
mod fuse_reductions;
mod lm_head;
mod loss;
mod overlap;
mod recompute;

use std::fmt;
use std::str::FromStr;

use hotloop_hl::cuda::Target;
use hotloop_hl::{Error, Result, error};

use super::list::List;
use super::verify::{effects, verify};
use crate::region::{Phase, Region};

macro_rules! passes {
    ($($(#[$doc:meta])* $pass:ident $name:literal,)+) => {
        /// One thing that the step compiler does. [`Step::pass`](crate::Step::pass) turns it on or off.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum Pass {
            $($(#[$doc])* $pass,)+
        }

        impl Pass {
            /// All of them, in the order in which they run.
            pub const ALL: &[Pass] = &[$(Pass::$pass),+];

            fn name(self) -> &'static str {
                match self {
                    $(Pass::$pass => $name,)+
                }
            }
        }
    };
}

passes! {
    /// Drops work whose result nothing uses, at the start and after each other pass.
    Dead "dead",
    /// Common subexpression elimination: runs equal operations once.
    Cse "cse",
    /// Finds a cross-entropy and its gradient in one pass over the logits.
    Loss "loss",
    /// Moves an addition or an activation into the matmul before it.
    Epilogue "epilogue",
    /// Writes norms, pooling and slices as expressions, so that they can be fused. By default only on a GPU.
    Decompose "decompose",
    /// Runs a large last layer with its loss and gradients on some rows at a time, so that the full logits never exist.
    LmHead "lm-head",
    /// Computes an elementwise result where it is read, instead of storing it.
    Fuse "fuse",
    /// Drops copies and casts that change nothing.
    Copies "copies",
    /// Makes one kernel of neighbouring expressions, row reductions and column sums. By default only on a GPU.
    FuseReductions "fuse-reductions",
    /// Makes [`checkpoint`](crate::checkpoint) save memory.
    Recompute "recompute",
    /// Starts each collective as soon as its gradients exist.
    Overlap "overlap",
    /// Chooses among the algorithms of NVIDIA's libraries by timing them.
    Tuning "tuning",
    /// Runs independent work side by side on a GPU.
    Streams "streams",
}

impl fmt::Display for Pass {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Pass {
    type Err = Error;

    fn from_str(name: &str) -> Result<Pass> {
        Pass::ALL.iter().copied().find(|pass| pass.name() == name).ok_or_else(|| {
            let names = Vec::from_iter(Pass::ALL.iter().map(|pass| pass.name()));
            error!(Invalid, "there is no pass called {name:?}; there are {}", names.join(", "))
        })
    }
}

/// The passes for one device.
#[derive(Clone, Copy)]
pub(super) struct Passes<'a> {
    /// The user's choices, the latest last.
    pub chosen: &'a [(Pass, bool)],
    /// None for a CPU.
    pub target: Option<Target>,
}

impl Passes<'_> {
    pub fn has(self, pass: Pass) -> bool {
        let by_default = self.target.is_some() || !matches!(pass, Pass::Decompose | Pass::FuseReductions);
        self.chosen.iter().rfind(|choice| choice.0 == pass).map_or(by_default, |choice| choice.1)
    }

    /// Shows `watch` the list after each pass.
    pub fn run(self, mut list: List, mut watch: impl FnMut(Pass, &List)) -> Result<List> {
        let effects = effects(&list);
        for &pass in Pass::ALL.iter().filter(|&&pass| self.has(pass)) {
            let has_any = |is_so: fn(Region) -> bool| list.nodes.iter().any(|node| is_so(node.region));
            list = match pass {
                Pass::Dead => list,
                Pass::Cse => cse::run(list)?,
                Pass::Loss => loss::run(list)?,
                // Before fusing, which would hide the expressions that it looks for.
                Pass::Epilogue => epilogue::run(list)?,
                Pass::Decompose => decompose::run(list)?,
                Pass::LmHead => lm_head::run(list, self.target.is_some())?,
                Pass::Fuse => fuse::run(list, self.target.is_some())?,
                Pass::Copies => copies::run(list)?,
                Pass::FuseReductions => fuse_reductions::run(list, self.target)?,
                // After all that changes roundings, so that both ways through a checkpoint give the same bits.
                Pass::Recompute if has_any(|own| own.checkpoint.is_some()) => recompute::run(list)?,
                // Last, since the others move work to its readers.
                Pass::Overlap if has_any(|own| own.phase == Phase::Collective) => overlap::run(list),
                // The last two act when the list is prepared.
                Pass::Recompute | Pass::Overlap | Pass::Tuning | Pass::Streams => continue,
            };
            if self.has(Pass::Dead) {
                list = dead::run(list);
            }
            if cfg!(debug_assertions) {
                verify(&list, &effects)
                    .map_err(|error| error.during(&format!("the pass {pass} is wrong")))?;
            }
            watch(pass, &list);
        }
        Ok(list)
    }
}
