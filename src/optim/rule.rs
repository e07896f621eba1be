//! The trait for an optimizer's arithmetic, and what it is given for each parameter.

use hotloop_hl::collective::Communicator;
use hotloop_hl::{Generator, Result, Worker};
use hotloop_math::collective::ShardLayout;
use hotloop_math::update::Refusal;
use hotloop_math::{DType, State, Tensor, Term, update};
use parking_lot::Mutex;

use super::accumulate::Rounding;
use crate::Param;

/// How one parameter moves, given its gradient. Implement it for an optimizer of your own.
///
/// ```
/// use hotloop::optim::{Optimizer, Rule, Slot};
/// use hotloop::{Params, Precision, Result, Tensor};
///
/// struct AdaGrad;
///
/// impl Rule for AdaGrad {
///     fn name(&self) -> &str {
///         "adagrad"
///     }
///
///     fn step(&self, slot: &Slot) -> Result<Tensor> {
///         let gradient = slot.gradient()?;
///         let sum = slot.state("sum")?.add(gradient.square()?)?;
///         slot.set_state("sum", &sum)?;
///         slot.weights()?.sub(gradient.div(sum.sqrt()?.add(1e-10)?)?.mul(slot.lr())?)
///     }
/// }
///
/// let optimizer = Optimizer::with_rule(&Params::new(Precision::F32), AdaGrad).lr(0.01);
/// ```
pub trait Rule: Send + Sync + 'static {
    /// The name in errors.
    fn name(&self) -> &str;

    /// The rule's own settings, by name. A [`Run`](crate::Run) does not resume a checkpoint that had others.
    fn settings(&self) -> Vec<(&str, f64)> {
        Vec::new()
    }

    /// Whether each weight moves by its own gradient and states alone, and those have its shape or are scalars.
    ///
    /// With [sharding](crate::Params::with_sharding), the slot's tensors are then vectors: this rank's shards. Any other rule
    /// gets whole tensors, and every rank holds all its states.
    fn is_elementwise(&self) -> bool {
        false
    }

    /// The parameter's new f32 weights. The optimizer stores them and refreshes the bf16 copy, or rounds them stochastically, unless the
    /// update is skipped, as it is for all parameters if one's weights or states would not be finite.
    fn step(&self, slot: &Slot) -> Result<Tensor>;

    /// For a rule whose update is one kernel: its arithmetic, and the names of its moments.
    #[doc(hidden)]
    fn fused(&self) -> Result<Option<(update::Rule, &[&str])>> {
        Ok(None)
    }
}

/// The named states of one parameter.
pub(super) struct States {
    named: Mutex<Vec<(String, State)>>,
    /// Set if those that are like the weights are shards.
    pub layout: Option<ShardLayout>,
}

impl States {
    pub fn new(param: &Param, rule: &dyn Rule) -> States {
        States { named: Mutex::default(), layout: param.layout().filter(|_| rule.is_elementwise()).cloned() }
    }

    /// The layout of `state`, which is one of these, if it is a shard.
    pub fn layout_of(&self, state: &State) -> Option<&ShardLayout> {
        self.layout.as_ref().filter(|own| state.shape() == [own.range().len()])
    }

    /// The layout of `param` if it is sharded, and its rule works on whole tensors.
    fn gathered<'a>(&self, param: &'a Param) -> Option<&'a ShardLayout> {
        param.layout().filter(|_| self.layout.is_none())
    }

    /// Zeros that are laid out as the weights which the rule works on.
    pub fn zeros(&self, param: &Param, dtype: DType) -> Result<State> {
        let master = param.master_state();
        self.gathered(param).map_or_else(|| master.zeros_like(dtype), |layout| layout.whole_zeros(master))
    }

    pub fn find(&self, name: &str) -> Option<State> {
        self.named.lock().iter().find(|(own, _)| own == name).map(|(_, state)| state.clone())
    }

    pub fn has(&self, name: &str) -> bool {
        self.named.lock().iter().any(|(own, _)| own == name)
    }

    /// The state called `name`, which starts as zeros that are laid out as the weights.
    pub fn moment(&self, param: &Param, name: &str, dtype: DType) -> Result<State> {
        self.find_or(name, || self.zeros(param, dtype))
    }

    pub fn all(&self) -> Vec<(String, State)> {
        self.named.lock().clone()
    }

    /// The state called `name`. If there is none yet, it starts as what `init` returns.
    ///
    /// Its order of axes in memory follows from its shape alone, so that a resumed run sums in the same order.
    pub fn find_or_init(
        &self,
        param: &Param,
        name: &str,
        init: impl FnOnce() -> Result<Tensor>,
    ) -> Result<State> {
        let laid_out = || {
            let value = with_common_draws(&format!("{}/{name}", param.name()), || init()?.cast(DType::F32))?;
            if value.shape() != param.shape() {
                return value.contiguous();
            }
            let like_weights = self.zeros(param, DType::F32)?;
            like_weights.assign(&value)?;
            like_weights.get()
        };
        self.find_or(name, || State::init_anew(laid_out))
    }

    pub fn find_or(&self, name: &str, make: impl FnOnce() -> Result<State>) -> Result<State> {
        if let Some(state) = self.find(name) {
            return Ok(state);
        }
        let state = make()?;
        self.named.lock().push((name.to_owned(), state.clone()));
        Ok(state)
    }
}

/// Runs `draw` on a sequence that only the thread's seed and `name` decide. All ranks then draw alike without a word
/// between them, which a recording could not send.
fn with_common_draws<R>(name: &str, draw: impl FnOnce() -> R) -> R {
    let outer = scopeguard::guard(Worker::generator(), Worker::set_generator);
    Worker::set_generator(Generator::new(!outer.seed ^ u64::from(crc32c::crc32c(name.as_bytes())) << 32));
    let _no_rank = Communicator::make_current(None);
    draw()
}

/// One parameter during one update. Every tensor here is f32.
pub struct Slot<'a> {
    pub(super) param: &'a Param,
    pub(super) position: usize,
    pub(super) gradient: &'a Tensor,
    pub(super) states: &'a States,
    pub(super) decay: f64,
    /// From before the update is decided on.
    pub(super) shared: update::Shared<'a>,
    /// The states that the rule has set, with their new values.
    pub(super) staged: Mutex<Vec<(State, Tensor)>>,
}

/// What a rule wants to store for one parameter.
pub(super) struct Proposal {
    position: usize,
    writes: Vec<(State, Tensor)>,
    /// The i64 verdict on it.
    pub verdict: Tensor,
}

impl Proposal {
    /// Stores it if the parameter is among the `active` ones.
    pub fn apply(self, active: &Tensor) -> Result<()> {
        let is_active = active.index(0, self.position)?;
        self.writes.iter().try_for_each(|(state, new)| state.overwrite(&is_active.select(new, state.get()?)?))
    }
}

fn is_finite(value: Term<'_>) -> Term<'_> {
    value.abs().lt(f64::INFINITY)
}

impl Slot<'_> {
    /// The parameter, for its name and shape.
    pub fn param(&self) -> &Param {
        self.param
    }

    /// The weights before this update.
    pub fn weights(&self) -> Result<Tensor> {
        match self.states.gathered(self.param) {
            Some(_) => self.param.whole_master()?.cast(DType::F32),
            None => self.param.master_state().get()?.cast(DType::F32),
        }
    }

    /// The gradient, averaged over the accumulated batches and clipped.
    pub fn gradient(&self) -> Result<Tensor> {
        match self.states.gathered(self.param) {
            Some(layout) => layout.gather(self.gradient)?.mul(self.shared.scale),
            None => self.gradient.mul(self.shared.scale),
        }
    }

    /// The learning rate after the schedule, as a scalar.
    pub fn lr(&self) -> &Tensor {
        self.shared.rate
    }

    /// The group's weight decay. Applying it is up to the rule.
    pub fn weight_decay(&self) -> f64 {
        self.decay
    }

    /// How many updates this parameter has had, with this one, as a scalar.
    pub fn count(&self) -> Result<Tensor> {
        self.shared.counts.index(0, self.position)?.add(1)?.cast(DType::F32)
    }

    /// The parameter's state called `name`. It has the parameter's shape, and starts as zeros.
    pub fn state(&self, name: &str) -> Result<Tensor> {
        self.latest(&self.states.moment(self.param, name, DType::F32)?)
    }

    /// The parameter's state called `name`, which has any shape and starts as what `init` returns.
    ///
    /// Each rank of a job calls `init`, and must get the same. Its random tensors do: they depend only on the seed
    /// and the two names.
    pub fn state_or(&self, name: &str, init: impl FnOnce() -> Result<Tensor>) -> Result<Tensor> {
        self.latest(&self.states.find_or_init(self.param, name, init)?)
    }

    /// Replaces the state called `name`, unless the update is skipped.
    pub fn set_state(&self, name: &str, value: &Tensor) -> Result<()> {
        self.stage(&self.states.moment(self.param, name, DType::F32)?, value)
    }

    fn latest(&self, state: &State) -> Result<Tensor> {
        let staged = self.staged.lock().iter().find(|(own, _)| own.is(state)).map(|(_, new)| new.clone());
        staged.map_or_else(|| state.get(), Ok)
    }

    fn stage(&self, state: &State, new: &Tensor) -> Result<()> {
        let (param, shape) = (self.param, state.shape());
        hotloop_hl::ensure!(
            new.shape() == shape,
            "for {param:?} the rule gave shape {:?}, not {shape:?}",
            new.shape()
        );
        let (new, mut staged) = (new.cast(state.dtype())?, self.staged.lock());
        staged.retain(|(own, _)| !own.is(state));
        staged.push((state.clone(), new));
        Ok(())
    }

    /// Runs `rule`, and stores nothing yet.
    pub(super) fn propose(self, rule: &dyn Rule) -> Result<Proposal> {
        let (mut weights, position) = (rule.step(&self)?, self.position);
        if let Some(layout) = self.states.gathered(self.param) {
            // A copy, since all parameters' new weights wait for the decision.
            weights = Tensor::map([&layout.own(&weights)?], DType::F32, |[own]| own)?;
        }
        if self.param.master_state().dtype() == DType::Bf16 {
            let when = [&self.shared.counts.index(0, position)?, self.shared.rate];
            weights = update::round(&weights, Rounding::Weights.of(self.param, position, when))?;
        }
        self.param.states().try_for_each(|state| self.stage(&state, &weights))?;
        let (writes, mut verdicts) =
            (self.staged.into_inner(), vec![self.shared.counts.index(0, position)?.full_like(0)?]);
        let mut judge = |refusal: Refusal, is_fine: Tensor| -> Result<()> {
            if !is_fine.is_empty() {
                verdicts.push(is_fine.min()?.select(0, refusal.verdict(position))?);
            }
            Ok(())
        };
        judge(
            Refusal::Gradient,
            Tensor::map([self.gradient], DType::Bool, |[gradient]| is_finite(gradient))?,
        )?;
        for (state, new) in &writes {
            // A rule may keep an infinity, such as the least value so far.
            let is_fine =
                Tensor::map([new, &state.get()?], DType::Bool, |[new, old]| is_finite(new).max(new.eq(old)));
            judge(Refusal::Overflow, is_fine?)?;
        }
        let verdict = self.shared.flags.index(0, position)?.select(Tensor::stack(&verdicts, 0)?.max()?, 0)?;
        Ok(Proposal { position, writes, verdict })
    }
}
