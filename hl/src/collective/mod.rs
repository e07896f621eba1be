//! Collectives: operations that all ranks of a job call together, ordered on streams like other work.
//!
//! Distinct GPUs and separate processes talk through NCCL. Threads that it cannot serve, on CPU devices or
//! on one GPU, exchange copies. Training programs use all this through `hotloop::parallel`.

mod bootstrap;
mod communicator;
mod environment;
mod exchange;
mod nccl;
mod rendezvous;
mod seat;
mod sys;
mod watch;

pub use communicator::{Communicator, CommunicatorGuard};
pub use seat::Seat;

use crate::{Result, ensure};

/// The type of the elements that a collective combines.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Number {
    /// `f32`.
    F32,
    /// `i32`. Sums wrap round.
    I32,
    /// `i64`. Sums wrap round.
    I64,
    /// `f16`. Each partial sum is rounded to it.
    F16,
    /// `bf16`. Each partial sum is rounded to it.
    Bf16,
    /// `u8`. Sums wrap round.
    U8,
    /// `i8`. Sums wrap round.
    I8,
}

/// How the ranks' elements are combined.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reduction {
    /// Their sum.
    Sum,
    /// The largest. NaN counts only where all ranks have it.
    Max,
    /// The smallest. NaN counts only where all ranks have it.
    Min,
}

/// What the ranks do together. All give the same number of bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Collective {
    /// Each rank gets all ranks' elements combined.
    AllReduce(Number, Reduction),
    /// The combined elements are cut into equal parts, and rank `i` gets part `i`.
    ReduceScatter(Number, Reduction),
    /// Each rank gets all ranks' bytes, in the order of the ranks.
    AllGather,
    /// Each rank gets the bytes of this one.
    Broadcast(usize),
    /// Each rank's bytes are cut into equal parts, and rank `i` gets part `i` of each, in the order of the ranks.
    AllToAll,
}

impl Collective {
    const NAMES: [&'static str; 5] =
        ["all_reduce", "reduce_scatter", "all_gather", "broadcast", "all_to_all"];

    /// The name in errors and profiles.
    pub fn name(self) -> &'static str {
        Self::NAMES[self.index()]
    }

    /// How many bytes each of `ranks` ranks gets when each gives `len`.
    #[doc(hidden)]
    pub fn result_len(self, len: usize, ranks: usize) -> Result<usize> {
        let whole = |number: Number, parts: usize| {
            ensure!(
                len.is_multiple_of(number.size() * parts),
                "{len} bytes are not {parts} equal part(s) of {number:?} elements"
            );
            Ok(len / parts)
        };
        match self {
            Collective::AllReduce(number, _) => whole(number, 1),
            Collective::ReduceScatter(number, _) => whole(number, ranks),
            Collective::AllToAll => whole(Number::U8, ranks).map(|_| len),
            Collective::AllGather => {
                len.checked_mul(ranks).ok_or_else(|| crate::error!(Invalid, "the result is too large"))
            }
            Collective::Broadcast(root) => {
                ensure!(root < ranks, "there is no rank {root} among {ranks}");
                Ok(len)
            }
        }
    }

    fn index(self) -> usize {
        match self {
            Collective::AllReduce(..) => 0,
            Collective::ReduceScatter(..) => 1,
            Collective::AllGather => 2,
            Collective::Broadcast(_) => 3,
            Collective::AllToAll => 4,
        }
    }
}

impl Number {
    fn size(self) -> usize {
        match self {
            Number::U8 | Number::I8 => 1,
            Number::F16 | Number::Bf16 => 2,
            Number::F32 | Number::I32 => 4,
            Number::I64 => 8,
        }
    }
}

/// One rank's part in a collective, by address.
#[derive(Clone, Copy, Debug)]
pub struct Message {
    /// What the ranks do.
    pub collective: Collective,
    /// The address of the bytes that this rank gives.
    pub from: usize,
    /// How many it gives.
    pub len: usize,
    /// The address of the result. It is apart from those bytes; or, in an all-reduce or a broadcast, it may be `from`.
    pub to: usize,
    /// Names what the bytes hold, or is 0. Ranks must agree on it as on the size.
    pub tag: u64,
}

/// What ranks do wrong when only their tags differ.
const OTHER_CONTENTS: &str = "with sharding, all ranks must read the same parameters in the same order, \
    make the same calls of `checkpoint`, and have equally many weighted terms in their losses";

/// Compiles the collectives' own CUDA kernels for a GPU that need not be present.
#[doc(hidden)]
pub fn compile_for(architecture: u32) -> Result<()> {
    let sources = [exchange::SOURCE.to_owned(), watch::source()];
    sources.iter().try_for_each(|source| crate::cuda::compile(source, architecture).map(drop))
}
