//! The passes: each is a function from a list of operations to a list that computes the same.

mod accumulate;
mod activations;
mod batch_lookups;
mod batch_sums;
mod copies;
mod cse;
pub(super) mod dead;
mod decompose;
mod epilogue;
mod fp8;
mod fuse;
mod fuse_reductions;
mod gemm;
mod in_place;
mod lm_head;
mod loss;
mod low_rank;
mod matmul_sums;
pub(super) mod overlap;
mod prefetch;
mod recompute;
mod shard;
mod tied;

use std::fmt;
use std::str::FromStr;

use hotloop_hl::cuda::Target;
use hotloop_hl::{Error, Result, error};

pub(super) use self::gemm::Hopper;
use self::lm_head::Device;
use super::list::{List, Node};
use super::verify::{self, verify};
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
    /// Plans the all-gathers of sharded weights. All ranks must choose alike.
    Shard "shard",
    /// Common subexpression elimination: runs equal operations once.
    Cse "cse",
    /// Finds a cross-entropy and its gradient in one pass over the logits.
    Loss "loss",
    /// Adds an embedding's gradient onto that of the LM head which shares its table. By default only on a GPU.
    Tied "tied",
    /// Runs a large last layer with its loss and gradients on some rows at a time, so that the full logits never exist.
    LmHead "lm-head",
    /// Runs thin matmuls that share their large operand as one, such as LoRA's. By default only on a GPU.
    LowRank "low-rank",
    /// Runs large matmuls in fp8, where the precision or the [modes](crate::Modes::fp8) allow it.
    Fp8 "fp8",
    /// Makes one GEMM of a sum of matmuls, such as a layer and its LoRA update. Only with [`Gemm`](Pass::Gemm).
    MatmulSums "matmul-sums",
    /// Computes a gated unit's activation again in the backward pass, so that it is never stored. By default only on a GPU.
    Activations "activations",
    /// Moves an addition or an activation into the matmul before it.
    Epilogue "epilogue",
    /// Writes norms, pooling and slices as expressions, so that they can be fused. By default only on a GPU.
    Decompose "decompose",
    /// Computes an elementwise result where it is read, instead of storing it.
    Fuse "fuse",
    /// Drops copies and casts that change nothing.
    Copies "copies",
    /// Runs matmuls on our own GEMM, with the expressions after them as its epilogue. Of GPUs, only on a Hopper.
    Gemm "gemm",
    /// Makes one kernel of neighbouring expressions, row reductions and column sums. By default only on a GPU.
    FuseReductions "fuse-reductions",
    /// Finishes many column sums in one launch. By default only on a GPU.
    BatchSums "batch-sums",
    /// Runs the lookups in many tables as one operation, and their gradients too. By default only on a GPU.
    BatchLookups "batch-lookups",
    /// Makes [`checkpoint`](crate::checkpoint) save memory.
    Recompute "recompute",
    /// Writes a cross-entropy's gradient over its logits.
    InPlace "in-place",
    /// Adds each gradient to its bf16 sum as soon as it exists.
    Accumulate "accumulate",
    /// Starts each collective as soon as its gradients exist, and gathers sharded weights ahead of their use.
    Overlap "overlap",
    /// Recomputes activations until the step fits in memory.
    Fit "fit",
    /// Chooses among the algorithms of NVIDIA's libraries by timing them.
    Tuning "tuning",
    /// Runs independent work side by side. By default only on a GPU.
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
    /// What a test or a benchmark plans our own GEMM for.
    pub forced_gemm: Option<Hopper>,
    /// For a test, whether small matmuls run in fp8 too.
    pub forces_fp8: bool,
    /// None for a CPU.
    pub target: Option<Target>,
}

impl Passes<'_> {
    pub fn has(self, pass: Pass) -> bool {
        use Pass::*;
        let by_default = self.target.is_some()
            || !matches!(
                pass,
                Tied | LowRank
                    | MatmulSums
                    | Activations
                    | Decompose
                    | Gemm
                    | FuseReductions
                    | BatchSums
                    | BatchLookups
                    | Streams
            );
        self.chosen.iter().rfind(|choice| choice.0 == pass).map_or(by_default, |choice| choice.1)
    }

    /// What our own GEMM is planned for, if it is used. A CPU stands in for an H100.
    fn hopper(self) -> Option<Hopper> {
        let target = self.target.unwrap_or(Target::new(90, 132));
        let usual =
            Hopper { multiprocessors: target.multiprocessors as usize, is_forced: false, tiles: None };
        (self.has(Pass::Gemm) && target.architecture == 90).then(|| self.forced_gemm.unwrap_or(usual))
    }

    /// Shows `watch` the list after each pass.
    pub fn run(self, mut list: List, mut watch: impl FnMut(Pass, &List)) -> Result<List> {
        let (mut effects, hopper, on_gpu) = (verify::effects(&list), self.hopper(), self.target.is_some());
        let head_device = if on_gpu { hopper.map_or(Device::OtherGpu, Device::Hopper) } else { Device::Cpu };
        for &pass in Pass::ALL.iter().filter(|&&pass| self.has(pass)) {
            let has_any = |is_so: fn(Region) -> bool| list.nodes.iter().any(|node| is_so(node.region));
            list = match pass {
                Pass::Dead => list,
                // The only one that changes the effects.
                Pass::Shard if list.nodes.iter().any(Node::gathers_weights) => {
                    let list = shard::run(list);
                    effects = verify::effects(&list);
                    list
                }
                Pass::Cse => cse::run(list)?,
                Pass::Loss => loss::run(list)?,
                Pass::Tied => tied::run(list)?,
                // Before anything is fused into its matmuls.
                Pass::LmHead => lm_head::run(list, head_device, on_gpu)?,
                Pass::LowRank => low_rank::run(list)?,
                Pass::Fp8 => fp8::run(list, self.target, self.forces_fp8)?,
                Pass::MatmulSums if let Some(hopper) = hopper => matmul_sums::run(list, hopper)?,
                Pass::Activations => activations::run(list)?,
                // Before fusing, which would hide the expressions that it looks for.
                Pass::Epilogue => epilogue::run(list)?,
                Pass::Decompose => decompose::run(list)?,
                Pass::Fuse => fuse::run(list, on_gpu)?,
                Pass::Copies => copies::run(list)?,
                Pass::Gemm if let Some(hopper) = hopper => gemm::run(list, hopper)?,
                Pass::FuseReductions => fuse_reductions::run(list, self.target)?,
                Pass::BatchSums => batch_sums::run(list)?,
                Pass::BatchLookups => batch_lookups::run(list)?,
                // After all that changes roundings, so that both ways through a checkpoint give the same bits.
                Pass::Recompute if has_any(|own| own.checkpoint.is_some()) => recompute::run(list)?,
                Pass::InPlace => in_place::run(list)?,
                Pass::Accumulate => accumulate::run(list),
                // Last, since the others move work to its readers.
                Pass::Overlap if has_any(|own| own.phase == Phase::Collective) => overlap::run(list),
                // The last three act when the list is prepared.
                Pass::Shard
                | Pass::MatmulSums
                | Pass::Gemm
                | Pass::Recompute
                | Pass::Overlap
                | Pass::Fit
                | Pass::Tuning
                | Pass::Streams => continue,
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
