//! States of which each rank holds a shard, and the ways to get them whole.

use std::cell::RefCell;
use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::ops::Range;
use std::sync::{Arc, Weak};

use hotloop_hl::collective::Communicator;
use hotloop_hl::{Result, ensure, error};
use hotloop_math::collective::ShardLayout;
use hotloop_math::{DType, Modes, State, Tensor, View, is_recording};
use parking_lot::Mutex;

use super::alone;

/// Smaller tensors save less memory than their collectives take time.
const FEWEST_SHARDED: usize = 1 << 16;

/// What the ranks of a [job](crate::parallel) split among them, so that each holds only its shard. See
/// [`Params::with_sharding`](crate::Params::with_sharding).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, derive_more::Display)]
#[non_exhaustive]
pub enum Sharding {
    /// Every rank holds everything.
    #[default]
    #[display("none")]
    None,
    /// The optimizer's state, the master weights and the gradients, as in ZeRO-2. The weights that layers compute with stay whole.
    #[display("state")]
    State,
    /// Those weights too, frozen ones included, as in FSDP or ZeRO-3.
    #[display("all")]
    All,
}

impl std::str::FromStr for Sharding {
    type Err = crate::Error;

    fn from_str(name: &str) -> Result<Sharding> {
        let found =
            [Sharding::None, Sharding::State, Sharding::All].into_iter().find(|own| own.to_string() == name);
        found.ok_or_else(|| error!(Invalid, "the sharding is none, state or all, not {name:?}"))
    }
}

/// Whether a tensor of this shape is worth sharding.
pub(crate) fn is_shardable(shape: &[usize]) -> bool {
    shape.len() >= 2 && shape.iter().product::<usize>() >= FEWEST_SHARDED
}

/// The elements that this rank holds of sharded weights with this shape, counted in the order in which they lie in memory.
/// None if such weights stay whole.
pub fn shard_of(shape: &[usize]) -> Result<Option<Range<usize>>> {
    let layout = ShardLayout::new(&View::dense(DType::F32, shape)?, 0)?;
    Ok((super::ranks() > 1 && is_shardable(shape)).then(|| layout.range()))
}

/// The row-major tensor of this `shape`, of which each rank gives the vector that [`shard_of`] names. It has no gradient.
#[track_caller]
pub fn join_shards(own: &Tensor, shape: &[usize]) -> Result<Tensor> {
    ShardLayout::new(&View::dense(own.dtype(), shape)?, 0)?.gather(own)
}

/// The states of one layout, such as a parameter's master weights and their bf16 copy. Clones refer to the same ones.
#[derive(Clone)]
pub(crate) struct Sharded(Arc<Inner>);

struct Inner {
    layout: ShardLayout,
    /// In the same order on all ranks, so that rank 0 can ask for one by its place.
    states: Mutex<Vec<State>>,
}

thread_local! {
    /// Those of the thread's rank, by their layouts' ids.
    static KNOWN: RefCell<HashMap<u64, Weak<Inner>>> = RefCell::default();
}

fn known(id: u64) -> Option<Sharded> {
    KNOWN.with_borrow(|all| all.get(&id)?.upgrade().map(Sharded))
}

/// Gathers the state that rank 0 has named in a [request](alone::request).
pub(super) fn gather_named([id, place]: [u64; 2]) -> Result<Tensor> {
    let dropped = || error!(Invalid, "rank 0 uses sharded weights that this rank has dropped");
    let own = known(id).ok_or_else(dropped)?;
    let state = own.0.states.lock().get(place as usize).ok_or_else(dropped)?.clone();
    own.layout().gather(&state.get()?)
}

impl Sharded {
    /// For tensors like `whole`. None if they are small, or there are no other ranks.
    pub fn like(whole: &View) -> Result<Option<Sharded>> {
        Sharded::named(whole, "")
    }

    /// As [`like`](Self::like), for code that may make them in another order on another rank. Their collectives then differ.
    pub fn named(whole: &View, name: &str) -> Result<Option<Sharded>> {
        // A closure that makes a layer runs again when its step is checked, and on some ranks alone.
        let ranks = Communicator::current().filter(|own| own.ranks() > 1 && !is_recording());
        let Some(ranks) = ranks.filter(|_| is_shardable(whole.shape())) else { return Ok(None) };
        let id = BuildHasherDefault::<DefaultHasher>::new().hash_one((ranks.next_number(), name));
        let own = Arc::new(Inner { layout: ShardLayout::new(whole, id)?, states: Mutex::default() });
        KNOWN.with_borrow_mut(|all| {
            if all.len() == all.capacity() {
                all.retain(|_, other| other.strong_count() > 0);
            }
            all.insert(own.layout.id(), Arc::downgrade(&own))
        });
        Ok(Some(Sharded(own)))
    }

    pub fn layout(&self) -> &ShardLayout {
        &self.0.layout
    }

    /// Counts `shard` among these states, and returns it.
    pub fn with(&self, shard: State) -> State {
        self.0.states.lock().push(shard.clone());
        shard
    }

    /// A new one of these states, with this rank's shard of `whole`.
    #[track_caller]
    pub fn shard_of(&self, whole: &State) -> Result<State> {
        Ok(self.with(State::new(&self.layout().own(&whole.get()?)?)?))
    }

    /// The whole of one of these states. All ranks call it, or rank 0 [alone](super::alone()).
    #[track_caller]
    pub fn gather(&self, shard: &State) -> Result<Tensor> {
        if self.layout().is_current() {
            return self.layout().gather(&shard.get()?);
        }
        let id = self.layout().id();
        let place = self.0.states.lock().iter().position(|own| own.is(shard));
        let place = place.filter(|_| known(id).is_some_and(|own| Arc::ptr_eq(&own.0, &self.0)));
        ensure!(
            !is_recording(),
            "a step cannot read sharded weights unless all their ranks run it; run it on all, or eagerly inside `alone`"
        );
        place.and_then(|place| alone::request([id, place as u64])).unwrap_or_else(|| {
            Err(error!(
                Invalid,
                "these weights are sharded, and this thread is not their rank; save them or take a snapshot inside the job"
            ))
        })
    }

    /// As [`gather`](Self::gather), in `dtype`, for a forward pass. Its backward pass reads them too if they are `kept`.
    #[track_caller]
    pub fn gather_weights(&self, shard: &State, dtype: DType, kept: bool) -> Result<Tensor> {
        match self.layout().is_current() {
            true => self.layout().gather_weights(shard, dtype, kept && Modes::current().gradients),
            false => self.gather(shard)?.cast(dtype),
        }
    }
}
