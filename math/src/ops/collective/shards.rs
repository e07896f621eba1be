//! Tensors of which each rank holds a shard: a run of their elements, in the order in which the whole lies in memory.
//! Gathered shards are then the whole tensor with no further copy, whatever its shape and layout.

use std::ops::Range;

use hotloop_hl::Result;
use hotloop_hl::collective::{Collective, Communicator};
use hotloop_kernels::ops::collective::{Pack, Payload};
use hotloop_kernels::{DType, View};

use super::{place, run_with};
use crate::region::Phase;
use crate::tensor::{Data, require};
use crate::{State, Tensor};

/// Which elements of a tensor each rank holds.
#[derive(Clone, Debug)]
pub struct ShardLayout {
    whole: View,
    rank: usize,
    ranks: usize,
    id: u64,
}

impl ShardLayout {
    /// For tensors with the shape and the order of axes of `whole`, among the ranks of the calling thread's job. `id` tells
    /// them from other layouts'.
    pub fn new(whole: &View, id: u64) -> Result<ShardLayout> {
        let (rank, ranks) = place();
        Ok(ShardLayout { whole: whole.packed_as(whole.dtype())?, rank, ranks, id })
    }

    /// What [`new`](Self::new) was given.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// The packed view of the whole.
    pub fn whole(&self) -> &View {
        &self.whole
    }

    /// The elements of every shard but the last ones, which may have fewer or none.
    pub(super) fn longest(&self) -> usize {
        self.whole.len().div_ceil(self.ranks).next_multiple_of(Pack::SLOT_UNIT)
    }

    pub(super) fn range_of(&self, rank: usize) -> Range<usize> {
        let start = |rank: usize| self.whole.len().min(rank * self.longest());
        start(rank)..start(rank + 1)
    }

    /// This rank's elements.
    pub fn range(&self) -> Range<usize> {
        self.range_of(self.rank)
    }

    /// Where this rank's shard starts, as stochastic rounding counts. Unlike the range's start, it is always aligned.
    pub fn start(&self) -> usize {
        self.rank * self.longest()
    }

    /// All of `whole` as a vector. That is a view if it is laid out as these tensors are.
    #[track_caller]
    pub(super) fn flatten(&self, whole: &Tensor) -> Result<Tensor> {
        let shape = self.whole.shape();
        require!(whole, "shard", whole.shape() == shape, "expected shape {shape:?}, not {:?}", whole.shape());
        whole.as_one_run(&self.whole)?.as_vector()
    }

    /// This rank's shard of `whole`.
    #[track_caller]
    pub fn own(&self, whole: &Tensor) -> Result<Tensor> {
        self.flatten(whole)?.slice(0, self.range())
    }

    /// A whole state of f32 zeros, beside the `shard`.
    #[track_caller]
    pub fn whole_zeros(&self, shard: &State) -> Result<State> {
        State::blank(self.whole.packed_as(DType::F32)?, shard.device())
    }

    /// Whether the calling thread is the rank that this layout was made for.
    pub fn is_current(&self) -> bool {
        Communicator::current().is_some() && place() == (self.rank, self.ranks)
    }

    /// The whole tensor, of which each rank gives its `shard`. It has no gradient.
    #[track_caller]
    pub fn gather(&self, shard: &Tensor) -> Result<Tensor> {
        self.joined(&self.padded(shard)?, Payload::Other)
    }

    /// As [`gather`](Self::gather), into the state `whole`, even in a step that meets bad data.
    #[track_caller]
    pub fn gather_into(&self, shard: &Tensor, whole: &State) -> Result<()> {
        let all = self.gather(shard)?;
        // Even shards arrive straight in the state. Others would wait in the arena for the step's end.
        if self.longest() * self.ranks == self.whole.len() {
            whole.overwrite(&all)
        } else {
            whole.paste(&all)
        }
    }

    /// As [`gather`](Self::gather), in `dtype`, for weights that a forward pass reads. A recorded step gathers them ahead
    /// of their use, and again for a backward pass if they are `read_again`.
    #[track_caller]
    pub fn gather_weights(&self, shard: &State, dtype: DType, is_read_again: bool) -> Result<Tensor> {
        let shard = shard.get()?;
        let version = if let Data::Recorded { value, .. } = shard.data { value } else { 0 };
        let (padded, _phase) = (self.padded(&shard.cast(dtype)?)?, Phase::Collective.enter());
        self.joined(&padded, Payload::Weights { tensor: self.id, version, is_read_again })
    }

    #[track_caller]
    fn padded(&self, shard: &Tensor) -> Result<Tensor> {
        let len = self.range().len();
        require!(shard, "all_gather", shard.shape() == [len], "expected a shard of {len}, not {shard:?}");
        let reason = "only the ranks of their job can gather sharded tensors";
        require!(shard, "all_gather", self.is_current(), "{reason}");
        if len == self.longest() {
            Ok(shard.detach())
        } else {
            shard.detach().pad(0, [0, self.longest() - len], 0)
        }
    }

    #[track_caller]
    fn joined(&self, padded: &Tensor, payload: Payload) -> Result<Tensor> {
        let all = run_with(payload, Collective::AllGather, padded, padded.dtype())?;
        Ok(all.with_view(self.whole.packed_as(all.dtype())?))
    }
}
