//! A model's parameters and buffers, by name.

mod base;
mod copy;
pub(crate) mod form;
mod nf4;
mod param;
mod shards;

use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;

pub use base::BaseStorage;
use hotloop_hl::{Result, ensure, error};
use hotloop_math::{DType, Scope, State, Tensor, View};
use indexmap::IndexMap;
pub use param::Param;
use parking_lot::Mutex;

use crate::parallel::{Sharded, Sharding, of_first_rank};
use crate::{Device, Worker};

/// The type that layers compute in. Sums are always f32, and [`StatePrecision`] sets what training keeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Precision {
    /// IEEE single precision throughout.
    F32,
    /// Matmuls and activations in bf16, from a bf16 copy of each parameter that every update refreshes.
    Bf16,
    /// As bf16, but a recorded step runs the large matmuls of linear layers in fp8. A GPU needs compute capability 8.9.
    Fp8,
}

impl Precision {
    /// bf16 on a GPU that has it, and f32 elsewhere.
    pub fn best_for(device: Device) -> Result<Precision> {
        Ok(if device.has_fast_bf16()? { Precision::Bf16 } else { Precision::F32 })
    }

    /// The type of activations.
    pub fn dtype(self) -> DType {
        match self {
            Precision::F32 => DType::F32,
            Precision::Bf16 | Precision::Fp8 => DType::Bf16,
        }
    }
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(if *self == Precision::Fp8 { "fp8" } else { self.dtype().name() })
    }
}

/// The type in which training keeps each matrix's weights, accumulated gradients and moments.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, derive_more::Display)]
#[non_exhaustive]
pub enum StatePrecision {
    /// With AdamW in mixed precision, that is 16 to 20 bytes a parameter.
    #[default]
    #[display("f32")]
    F32,
    /// With stochastic rounding and no f32 master: 8 bytes a parameter. Vectors stay in f32.
    #[display("bf16")]
    Bf16,
}

/// The parameters of a model, seen from one path in it. Layers take one to name theirs.
///
/// ```
/// use hotloop::{Linear, Params, Precision};
///
/// let params = Params::new(Precision::F32);
/// let _layer = Linear::new(params.at("blocks").at(0), 4, 2)?;
/// assert_eq!(params.get("blocks.0.weight")?.shape(), [2, 4]);
/// # Ok::<(), hotloop::Error>(())
/// ```
#[derive(Clone)]
pub struct Params {
    precision: Precision,
    state: StatePrecision,
    sharding: Sharding,
    path: Arc<str>,
    entries: Arc<Mutex<IndexMap<String, Entry>>>,
    /// Where new parameters get their values, if not from their layers.
    values: Option<Arc<Values>>,
    /// Set if new parameters belong to a base model.
    base: Option<BaseStorage>,
}

type Values = dyn Fn(&str, &[usize]) -> Result<Tensor> + Send + Sync;

#[derive(Clone)]
enum Entry {
    Param(Param),
    Buffer(State),
    State(State),
}

impl Entry {
    fn state(&self) -> &State {
        match self {
            Entry::Param(param) => param.master_state(),
            Entry::Buffer(state) | Entry::State(state) => state,
        }
    }
}

impl Params {
    /// An empty set whose layers compute in `precision`.
    pub fn new(precision: Precision) -> Params {
        let (state, sharding) = Default::default();
        Params {
            precision,
            state,
            sharding,
            path: "".into(),
            entries: Arc::default(),
            values: None,
            base: None,
        }
    }

    /// The same set. Matrices that are added through the result, and an optimizer's state for them, are kept in `state`.
    ///
    /// ```
    /// use hotloop::{DType, Linear, Params, Precision, StatePrecision};
    ///
    /// let params = Params::new(Precision::Bf16).with_state(StatePrecision::Bf16);
    /// let _layer = Linear::new(params.at("head"), 4, 2)?;
    /// assert_eq!(params.snapshot()?.get("head.weight").map(|own| own.dtype()), Some(DType::Bf16));
    /// # Ok::<(), hotloop::Error>(())
    /// ```
    #[must_use]
    pub fn with_state(&self, state: StatePrecision) -> Params {
        Params { state, ..self.clone() }
    }

    /// What [`with_state`](Self::with_state) has set.
    pub fn state_precision(&self) -> StatePrecision {
        self.state
    }

    /// The same set. In a [job](crate::parallel), each rank holds only a shard of the large matrices that are added through
    /// the result, and of an optimizer's state for them. The model's code and the trained weights stay the same.
    ///
    /// ```
    /// use hotloop::parallel::{Parallel, Sharding};
    /// use hotloop::{Device, Linear, Params, Precision};
    ///
    /// let shards = Parallel::on([Device::Cpu(0), Device::Cpu(1)]).run(|| {
    ///     let params = Params::new(Precision::F32).with_sharding(Sharding::All);
    ///     Ok(Linear::new(params, 256, 256)?.weight().shard())
    /// })?;
    /// assert_eq!(shards, [Some(0..32768), Some(32768..65536)]);
    /// # Ok::<(), hotloop::Error>(())
    /// ```
    #[must_use]
    pub fn with_sharding(&self, sharding: Sharding) -> Params {
        Params { sharding, ..self.clone() }
    }

    /// What [`with_sharding`](Self::with_sharding) has set.
    pub fn sharding(&self) -> Sharding {
        self.sharding
    }

    /// Whether any parameter below this path is sharded, a base's aside.
    pub(crate) fn has_shards(&self) -> bool {
        self.all().iter().any(|param| param.layout().is_some())
    }

    /// The same set, one level further down.
    pub fn at(&self, name: impl fmt::Display) -> Params {
        Params { path: self.full_name(&name.to_string()).into(), ..self.clone() }
    }

    /// The same set. Parameters and buffers that are added through the result start as what `values` returns for their name
    /// below this path and their shape. With [`WeightFiles`](crate::WeightFiles), a model is thus loaded while it is built, a tensor at a time.
    #[must_use]
    pub fn starting_from(
        &self,
        values: impl Fn(&str, &[usize]) -> Result<Tensor> + Send + Sync + 'static,
    ) -> Params {
        let prefix = self.full_name("").len();
        let values = move |name: &str, shape: &[usize]| values(&name[prefix..], shape);
        Params { values: Some(Arc::new(values)), ..self.clone() }
    }

    /// The type that layers compute in.
    pub fn precision(&self) -> Precision {
        self.precision
    }

    /// Labels the calling thread's operations with this path, until the scope is dropped.
    pub fn scope(&self) -> Scope {
        Scope::layer(self.path.clone())
    }

    /// Adds a parameter that starts as what `init` returns; in a [job](crate::parallel), on rank 0.
    ///
    /// ```
    /// use hotloop::{Params, Precision, Tensor};
    ///
    /// let params = Params::new(Precision::F32);
    /// let positions = params.param("positions", || Tensor::normal([16, 32], 0.0, 0.02))?;
    /// let loss = Tensor::normal([4, 16, 32], 0.0, 1.0)?.add(positions.value()?)?.square()?.mean()?;
    /// assert!(positions.gradient(&loss.backward()?).is_some());
    /// # Ok::<(), hotloop::Error>(())
    /// ```
    #[track_caller]
    pub fn param(&self, name: &str, init: impl FnOnce() -> Result<Tensor>) -> Result<Param> {
        self.add_param(name, || {
            let own = init()?;
            self.given(name, own.shape()).unwrap_or(Ok(own))
        })
    }

    /// As [`param`](Self::param), but `init` does not run if the value comes from elsewhere.
    #[track_caller]
    pub(crate) fn shaped(
        &self,
        name: &str,
        shape: &[usize],
        init: impl FnOnce(&[usize]) -> Result<Tensor>,
    ) -> Result<Param> {
        self.add_param(name, || self.given(name, shape).unwrap_or_else(|| init(shape)))
    }

    /// What [`starting_from`](Self::starting_from) has for a parameter or a buffer.
    fn given(&self, name: &str, shape: &[usize]) -> Option<Result<Tensor>> {
        let (values, name) = (self.values.as_ref()?, self.full_name(name));
        Some(values(&name, shape).and_then(|value| {
            ensure!(
                value.shape() == shape,
                "the value for {name} has shape {:?}, not {shape:?}",
                value.shape()
            );
            value.detach().to_device(Worker::device())
        }))
    }

    #[track_caller]
    fn add_param(&self, name: &str, value: impl FnOnce() -> Result<Tensor>) -> Result<Param> {
        let param = match self.base {
            Some(storage) => Param::of_base(
                self.full_name(name),
                &of_first_rank(value()?)?,
                self.precision,
                storage,
                self.sharding,
            )?,
            None => {
                // Vectors take no room to speak of, and norms use theirs in f32.
                let is_narrow = |value: &Tensor| self.state == StatePrecision::Bf16 && value.rank() >= 2;
                let stored =
                    |value: Tensor| value.cast(if is_narrow(&value) { DType::Bf16 } else { DType::F32 });
                let master = State::init(|| of_first_rank(stored(value()?)?))?;
                Param::trainable(self.full_name(name), master, self.precision, self.sharding)?
            }
        };
        self.enter(name, param)
    }

    /// Adds `param`, and returns it or the one that stands for it already.
    #[track_caller]
    fn enter(&self, name: &str, param: Param) -> Result<Param> {
        match self.add(name, Entry::Param(param.clone()))? {
            Some(Entry::Param(known)) => Ok(known),
            _ => Ok(param),
        }
    }

    /// Adds a parameter whose f32 weights are `master` itself, such as [other code's memory](State::from_buffer).
    ///
    /// That code may change them between steps, so in bf16 each pass rounds them anew, and no copy is kept. With
    /// [bf16 state](Self::with_state), `master` may be bf16 too. It stays whole with any [sharding](Self::with_sharding).
    #[track_caller]
    pub fn adopt(&self, name: &str, master: State) -> Result<Param> {
        crate::check("parameter", || {
            let is_narrow = master.dtype() == DType::Bf16 && self.state == StatePrecision::Bf16;
            ensure!(
                master.dtype() == DType::F32 || is_narrow,
                "the weights of {name:?} are {}, not f32",
                master.dtype()
            );
            Ok(())
        })?;
        self.enter(name, Param::adopted(self.full_name(name), master, self.precision, self.sharding)?)
    }

    /// As [`adopt`](Self::adopt), for weights like `whole` of which other code holds only this rank's shard: a vector of the
    /// elements that [`shard_of`](crate::parallel::shard_of) names. They may be of any float type, if they stay frozen. All ranks
    /// give the same `name`.
    #[track_caller]
    pub fn adopt_shard(&self, name: &str, shard: State, whole: &View) -> Result<Param> {
        let sharded = crate::check("parameter", || {
            let own =
                Sharded::named(whole, name)?.ok_or_else(|| error!(Invalid, "{name:?} has no shards"))?;
            let len = own.layout().range().len();
            let fits = shard.shape() == [len] && shard.dtype().is_float();
            ensure!(fits, "this rank's shard of {name:?} has {len} floats, and is not {shard:?}");
            Ok(own)
        })?;
        self.enter(name, Param::of_shard(self.full_name(name), shard, sharded, self.precision))
    }

    /// Gives a parameter a second name here. It is still one parameter, and is updated once.
    #[track_caller]
    pub fn tie(&self, name: &str, param: &Param) -> Result<()> {
        self.add(name, Entry::Param(param.clone())).map(drop)
    }

    /// Adds a state that belongs to the model but has no gradient, such as a running mean.
    #[track_caller]
    pub fn buffer(&self, name: &str, init: impl FnOnce() -> Result<Tensor>) -> Result<State> {
        let state = State::init(|| {
            let own = init()?;
            let given = self.given(name, own.shape()).map(|given| given?.cast(own.dtype()));
            of_first_rank(given.unwrap_or(Ok(own))?)
        })?;
        self.add(name, Entry::Buffer(state.clone()))?;
        Ok(state)
    }

    /// Adds a state that only training needs, such as a mask or the best loss so far. A checkpoint holds it, and
    /// a file of weights does not.
    #[track_caller]
    pub fn state(&self, name: &str, init: impl FnOnce() -> Result<Tensor>) -> Result<State> {
        let state = State::init(|| of_first_rank(init()?))?;
        self.add(name, Entry::State(state.clone()))?;
        Ok(state)
    }

    /// The parameter called `name` below this path.
    pub fn get(&self, name: &str) -> Result<Param> {
        let name = self.full_name(name);
        match self.entries.lock().get(&name) {
            Some(Entry::Param(param)) => Ok(param.clone()),
            _ => Err(error!(Invalid, "there is no parameter called {name:?}")),
        }
    }

    /// Each parameter below this path once, in the order in which they were added, but for a [base](Self::as_base).
    pub fn all(&self) -> Vec<Param> {
        self.distinct().into_iter().map(|(_, param)| param).collect()
    }

    /// As [`named`](Self::named), with a tied parameter only under its first name here.
    pub(crate) fn distinct(&self) -> Vec<(String, Param)> {
        let mut seen = HashSet::new();
        self.named().into_iter().filter(|(_, param)| seen.insert(param.id())).collect()
    }

    /// The parameters below this path by their full names. A tied one appears under each of its names.
    pub fn named(&self) -> Vec<(String, Param)> {
        self.below(|entry| match entry {
            Entry::Param(param) if !param.is_base() => Some(param.clone()),
            _ => None,
        })
    }

    /// The buffers below this path by their full names.
    pub fn buffers(&self) -> Vec<(String, State)> {
        self.below(|entry| if let Entry::Buffer(state) = entry { Some(state.clone()) } else { None })
    }

    /// The states of [`Params::state`] below this path by their full names.
    pub(crate) fn states(&self) -> Vec<(String, State)> {
        self.below(|entry| if let Entry::State(state) = entry { Some(state.clone()) } else { None })
    }

    /// Freezes or thaws every parameter below this path. See [`Param::set_frozen`].
    pub fn set_frozen(&self, frozen: bool) {
        self.all().iter().for_each(|param| param.set_frozen(frozen));
    }

    fn below<T>(&self, pick: impl Fn(&Entry) -> Option<T>) -> Vec<(String, T)> {
        let (prefix, entries) = (self.full_name(""), self.entries.lock());
        let below = entries.iter().filter(|(name, _)| name.starts_with(&prefix));
        below.filter_map(|(name, entry)| Some((name.clone(), pick(entry)?))).collect()
    }

    /// Returns the entry that is there already, as it is when a step that makes a layer is checked.
    #[track_caller]
    fn add(&self, name: &str, entry: Entry) -> Result<Option<Entry>> {
        let (name, mut entries) = (self.full_name(name), self.entries.lock());
        let add = || {
            if self.precision == Precision::Fp8 && entries.is_empty() {
                hotloop_math::fp8::check_device(entry.state().device())?;
            }
            let Some(known) = entries.get(&name) else {
                entries.insert(name, entry);
                return Ok(None);
            };
            ensure!(
                known.state().is(entry.state()),
                "the name {name:?} is taken; give each layer its own path"
            );
            Ok(Some(known.clone()))
        };
        crate::check("parameter", add)
    }

    /// A full name below this path, without the path.
    pub(crate) fn own_name(&self, full: &str) -> String {
        full[self.full_name("").len()..].to_owned()
    }

    pub(crate) fn full_name(&self, name: &str) -> String {
        if self.path.is_empty() { name.to_owned() } else { format!("{}.{name}", self.path) }
    }
}

impl fmt::Debug for Params {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.all()).finish()
    }
}
