//! A parameter of which each rank holds a shard. Its master weights and their bf16 copy are then that shard.

use std::ops::Range;

use hotloop_hl::{Result, ensure};
use hotloop_math::collective::ShardLayout;
use hotloop_math::{DType, State, Tensor};

use super::Param;
use crate::parallel::{Sharded, Sharding, of_first_rank};

pub(super) struct Shards {
    pub sharded: Sharded,
    pub whole: Whole,
}

/// The weights that layers compute with.
pub(super) enum Whole {
    /// Each pass gathers them.
    Gathered,
    /// Each update gathers them into this state.
    Kept(State),
    /// Likewise, and other code may change the state between steps.
    Adopted(State),
}

impl Shards {
    /// This rank's shard of `master`, or all of it if it is not to be sharded. Layers compute in `dtype`.
    #[track_caller]
    pub fn split(master: State, sharding: Sharding, dtype: DType) -> Result<(State, Option<Shards>)> {
        let sharded = if sharding == Sharding::None { None } else { Sharded::like(master.view())? };
        let Some(sharded) = sharded else { return Ok((master, None)) };
        let shard = sharded.shard_of(&master)?;
        let whole = match sharding {
            Sharding::All => Whole::Gathered,
            _ if dtype.size() < master.dtype().size() => {
                Whole::Kept(State::new(&master.get()?.cast(dtype)?)?)
            }
            _ => Whole::Kept(master),
        };
        Ok((shard, Some(Shards { sharded, whole })))
    }

    pub fn whole(&self) -> Option<&State> {
        match &self.whole {
            Whole::Gathered => None,
            Whole::Kept(state) | Whole::Adopted(state) => Some(state),
        }
    }
}

impl Param {
    /// The elements that this rank holds, counted in the order in which they lie in memory. None unless the parameter
    /// is [sharded](crate::Params::with_sharding).
    pub fn shard(&self) -> Option<Range<usize>> {
        self.layout().map(ShardLayout::range)
    }

    pub(crate) fn layout(&self) -> Option<&ShardLayout> {
        self.shards().map(|own| own.sharded.layout())
    }

    /// Where this rank's elements start, as stochastic rounding counts.
    pub(crate) fn start(&self) -> usize {
        self.layout().map_or(0, ShardLayout::start)
    }

    /// The state that all ranks hold whole and alike, if there is one.
    pub(crate) fn replica(&self) -> Option<&State> {
        self.shards().map_or(Some(self.master_state()), Shards::whole)
    }

    /// The whole of the master weights, in their own type and untracked.
    #[track_caller]
    pub(crate) fn whole_master(&self) -> Result<Tensor> {
        let master = self.master_state();
        match (self.replica().filter(|own| own.dtype() == master.dtype()), self.shards()) {
            (None, Some(shards)) => shards.sharded.gather(master),
            (replica, _) => replica.unwrap_or(master).get(),
        }
    }

    /// The whole of `stored`, which is one of the parameter's states, in `dtype` for a forward pass.
    #[track_caller]
    pub(super) fn read(&self, stored: &State, dtype: DType, is_read_again: bool) -> Result<Tensor> {
        match (self.replica().filter(|own| own.dtype() == stored.dtype()), self.shards()) {
            (_, None) => stored.get()?.cast(dtype),
            (Some(whole), _) => whole.get()?.cast(dtype),
            // The narrower type travels.
            (None, Some(Shards { sharded, .. })) => {
                let sent = if dtype.size() < stored.dtype().size() { dtype } else { stored.dtype() };
                sharded.gather_weights(stored, sent, is_read_again)?.cast(dtype)
            }
        }
    }

    /// Gives every rank its part of rank 0's `value`.
    #[track_caller]
    pub(super) fn assign_shards(&self, shards: &Shards, value: &Tensor) -> Result<()> {
        let layout = shards.sharded.layout();
        ensure!(layout.is_current(), "{self:?} is sharded, so all its ranks must assign to it together");
        ensure!(value.shape() == self.shape(), "cannot assign {value:?} to {self:?}");
        let value = of_first_rank(value.cast(self.master_state().dtype())?)?;
        self.assign_own(&layout.own(&value)?)?;
        shards.whole().into_iter().try_for_each(|whole| whole.assign(&value))
    }

    /// Gives all ranks the weights of rank 0. Shards have been that since they were assigned.
    #[track_caller]
    pub(crate) fn broadcast(&self) -> Result<()> {
        match self.shards().map(|own| &own.whole) {
            None => self.assign(&of_first_rank(self.master_state().get()?)?),
            Some(Whole::Adopted(whole)) => self.assign(&whole.get()?),
            Some(_) => Ok(()),
        }
    }

    /// Before an update or a checkpoint: takes what other code may have written into the shard.
    #[track_caller]
    pub(crate) fn refresh_shard(&self) -> Result<()> {
        let Some(Shards { sharded, whole: Whole::Adopted(whole) }) = self.shards() else { return Ok(()) };
        self.master_state().overwrite(&sharded.layout().own(&whole.get()?)?)
    }

    /// After the shards have changed: gathers the weights that layers compute with, if they are kept.
    #[track_caller]
    pub(crate) fn refresh_whole(&self) -> Result<()> {
        let Some((shards, whole)) = self.shards().and_then(|own| Some((own, own.whole()?))) else {
            return Ok(());
        };
        shards.sharded.layout().gather_into(&self.last_state().get()?, whole)
    }
}
