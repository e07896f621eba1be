//! Optimizers. An [`Optimizer`] holds what all share: groups, the schedule, clipping, accumulation, and
//! skipping a bad update. A [`Rule`] holds the arithmetic.

mod accumulate;
mod buckets;
mod builtin;
mod clip;
mod live;
mod room;
mod rule;
mod saved;
mod schedule;
mod share;
mod tally;
mod zeros;

use std::sync::Arc;

pub use builtin::{AdamW, AdamWRule, Sgd, SgdRule};
use hotloop_hl::collective::Communicator;
use hotloop_hl::{Result, ensure};
use hotloop_math::{Gradients, Phase, State, Tensor, no_grad};
use live::Live;
use parking_lot::Mutex;
pub use rule::{Rule, Slot};
pub(crate) use saved::Saved;
pub use schedule::Schedule;
pub(crate) use share::Share;

use crate::{Param, Params};

/// Updates a set of parameters from their gradients. [`AdamW`] and [`Sgd`] are the built-in ones.
///
/// Settings are given before the first update. Parameters with no gradient are left alone, and so are all
/// of them when a kernel has met bad data, or when the loss, a gradient or a new weight is not finite; the next host
/// read returns that error.
///
/// ```
/// use hotloop::optim::{Group, Schedule};
/// use hotloop::{AdamW, Params, Precision};
///
/// let params = Params::new(Precision::F32);
/// let adamw = AdamW::new(&params)
///     .lr(1e-3)
///     .weight_decay(0.1)
///     .group(Group::new(|param| param.shape().len() < 2).weight_decay(0.0))
///     .schedule(Schedule::cosine(600).warmup(100))
///     .clip_norm(1.0);
/// ```
#[derive(derive_more::Debug)]
#[must_use]
#[debug("{} with {settings:?}", rule.name())]
#[debug(bound(R: Rule))]
pub struct Optimizer<R> {
    params: Params,
    rule: R,
    settings: Settings,
    live: Arc<Mutex<Option<Live>>>,
}

#[derive(Debug)]
struct Settings {
    lr: f64,
    decay: f64,
    groups: Vec<Group>,
    schedule: Schedule,
    clip: Option<f64>,
}

impl Settings {
    /// The rule of a group, or with none that of the other parameters.
    fn rule<'a>(&'a self, group: Option<usize>, default: &'a dyn Rule) -> &'a dyn Rule {
        group.and_then(|group| self.groups[group].rule.as_deref()).unwrap_or(default)
    }
}

/// Some of an optimizer's parameters, with settings of their own. What is not set is the optimizer's.
#[derive(derive_more::Debug)]
#[must_use]
#[debug("Group {{ lr: {lr:?}, decay: {decay:?}, .. }}")]
pub struct Group {
    chooses: Box<dyn Fn(&Param) -> bool + Send + Sync>,
    lr: Option<f64>,
    lr_state: Option<State>,
    decay: Option<f64>,
    rule: Option<Arc<dyn Rule>>,
}

impl Group {
    /// The parameters for which `chooses` is true, but for those that an earlier group took.
    pub fn new(chooses: impl Fn(&Param) -> bool + Send + Sync + 'static) -> Group {
        Group { chooses: Box::new(chooses), lr: None, lr_state: None, decay: None, rule: None }
    }

    /// Sets the group's learning rate. The optimizer's schedule applies to it.
    pub fn lr(self, lr: f64) -> Group {
        Group { lr: Some(lr), lr_state: None, ..self }
    }

    /// Has each update read the group's learning rate from `state`, an f32 scalar, so that recorded steps see it change.
    /// The optimizer's schedule applies to it. A checkpoint holds it if it is from [`Params::state`].
    pub fn lr_from(self, state: &State) -> Group {
        Group { lr: None, lr_state: Some(state.clone()), ..self }
    }

    /// Sets the group's weight decay.
    pub fn weight_decay(self, decay: f64) -> Group {
        Group { decay: Some(decay), ..self }
    }

    /// Updates the group by another rule.
    pub fn rule(self, rule: impl Rule) -> Group {
        Group { rule: Some(Arc::new(rule)), ..self }
    }
}

impl<R: Rule> Optimizer<R> {
    /// An optimizer of `params` by `rule`, with a learning rate of 0.001 and no weight decay.
    ///
    /// In a [job](crate::parallel) all ranks make it together, and get rank 0's `params`.
    pub fn with_rule(params: &Params, rule: R) -> Self {
        // A model may have drawn its weights anew since it made them. A failure ends the job, so it is not lost.
        if let (Some(own), Err(error)) = (Communicator::current(), crate::parallel::broadcast_params(params))
        {
            own.fail(&error);
        }
        let settings =
            Settings { lr: 1e-3, decay: 0.0, groups: Vec::new(), schedule: Schedule::constant(), clip: None };
        Optimizer { params: params.clone(), rule, settings, live: Arc::default() }
    }

    /// Sets the learning rate, which the schedule multiplies.
    pub fn lr(mut self, lr: f64) -> Self {
        self.settings.lr = lr;
        self
    }

    /// Sets the weight decay.
    pub fn weight_decay(mut self, decay: f64) -> Self {
        self.settings.decay = decay;
        self
    }

    /// Sets how the learning rate changes from update to update.
    pub fn schedule(mut self, schedule: Schedule) -> Self {
        self.settings.schedule = schedule;
        self
    }

    /// Scales the gradients down when the norm of all of them together is above `norm`.
    pub fn clip_norm(mut self, norm: f64) -> Self {
        self.settings.clip = Some(norm);
        self
    }

    /// Adds a group of parameters with settings of their own.
    pub fn group(mut self, group: Group) -> Self {
        self.settings.groups.push(group);
        self
    }

    /// Updates the parameters from `gradients`, averaged with any that were [accumulated](Self::accumulate).
    ///
    /// In a [job](crate::parallel) all ranks call it, and it averages over them too.
    #[track_caller]
    pub fn update(&self, gradients: Gradients) -> Result<()> {
        self.with_live(|live| live.update(&gradients, &self.rule, &self.settings))
    }

    /// Keeps `gradients` for the next update, weighted by how many things their loss averaged over. The
    /// update is then that of one batch with all the samples, whatever the sizes of the parts. If the loss does not
    /// show what it averaged over, parts of different sizes need [`Gradients::with_weight`].
    ///
    /// With [sharding](Params::with_sharding), all ranks call it equally often.
    #[track_caller]
    pub fn accumulate(&self, gradients: Gradients) -> Result<()> {
        self.with_live(|live| {
            live.make_moments(&gradients, &self.rule, &self.settings, true)?;
            live.pending.add(&live.params, &gradients, &live.step.get()?)
        })
    }

    /// Changes the learning rate of the parameters whose group has none of its own. Recorded steps see it.
    #[track_caller]
    pub fn set_lr(&self, lr: f64) -> Result<()> {
        self.with_live(|live| {
            check_setting("the learning rate", lr)?;
            live.lr.assign(&live.lr.get()?.full_like(lr)?)
        })
    }

    /// How many updates have been made, as an i64 scalar. Skipped ones do not count.
    #[track_caller]
    pub fn updates(&self) -> Result<Tensor> {
        self.with_live(|live| live.step.get())
    }

    /// The state that the rule keeps for `param` under `name`, such as AdamW's `exp_avg`. If it is sharded, all ranks call this.
    #[track_caller]
    pub fn state(&self, param: &Param, name: &str) -> Result<Tensor> {
        self.with_live(|live| live.state(param, name))
    }

    /// Makes `state` the one that the rule keeps for `param` under `name`, in place of the zeros that the first update
    /// would make. It has the type and the layout of the stored weights, or of their [shard](Param::shard).
    #[track_caller]
    pub fn adopt_state(&self, param: &Param, name: &str, state: State) -> Result<()> {
        self.with_live(|live| live.adopt_state(param, name, state))
    }

    /// How many updates each of [`Params::all`] has taken part in, as an i64 vector. AdamW corrects its bias by these.
    #[track_caller]
    pub fn counts(&self) -> Result<Tensor> {
        self.with_live(|live| live.counts.get())
    }

    /// Replaces the [counts](Self::counts), to go on from another optimizer's state.
    #[track_caller]
    pub fn set_counts(&self, counts: &[u32]) -> Result<()> {
        self.with_live(|live| live.set_counts(counts))
    }

    #[track_caller]
    fn with_live<T>(&self, action: impl FnOnce(&mut Live) -> Result<T>) -> Result<T> {
        let (_untracked, _phase) = (no_grad(), Phase::Optimizer.enter());
        crate::check(self.rule.name(), || {
            let (mut slot, params) = (self.live.lock(), self.params.all());
            let live = match slot.take() {
                Some(live) => slot.insert(live),
                None => slot.insert(Live::new(params.clone(), &self.rule, &self.settings)?),
            };
            ensure!(
                params.len() == live.params.len(),
                "{:?} was added after the optimizer's first use",
                params[live.params.len()]
            );
            action(live)
        })
    }
}

fn check_setting(name: &str, value: f64) -> Result<()> {
    ensure!(value >= 0.0 && value.is_finite(), "{name} is {value}; it must be finite and not negative");
    Ok(())
}
