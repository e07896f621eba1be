//! An optimizer's state on the device, and one update from start to end.

use std::sync::Arc;

use hotloop_hl::{Error, Result, ensure, error};
use hotloop_math::update::{Fused, Shared, Target};
use hotloop_math::{DType, Gradients, State, Tensor, update};

use super::accumulate::Pending;
use super::buckets::any_sharded;
use super::clip::clip;
use super::rule::{Slot, States};
use super::tally::Total;
use super::zeros::zero_state;
use super::{Rule, Settings, check_setting, room};
use crate::Param;
use crate::parallel::{Reduction, all_reduce};

pub(super) struct Live {
    pub params: Vec<Param>,
    pub lr: State,
    /// The updates so far, and those that each parameter took part in.
    pub step: State,
    pub counts: State,
    /// For each group and then for the rest: the count at which each parameter's moments were last large or unknown.
    pub stamps: Vec<State>,
    /// Why the update in progress is to be skipped, or 0.
    verdict: State,
    names: Arc<str>,
    /// Each parameter's group; none for those in no group.
    pub groups: Vec<Option<usize>>,
    pub states: Vec<States>,
    pub pending: Pending,
}

impl Live {
    pub fn new(params: Vec<Param>, default_rule: &dyn Rule, settings: &Settings) -> Result<Live> {
        let first = params.first().ok_or_else(|| error!(Invalid, "there are no parameters to optimize"))?;
        for group in &settings.groups {
            check_setting("a group's learning rate", group.lr.unwrap_or(0.0))?;
            if let Some(state) = &group.lr_state {
                let fits = state.dtype() == DType::F32 && state.shape().is_empty();
                ensure!(fits, "a group's learning rate is an f32 scalar, not {state:?}");
            }
            check_setting("a group's weight decay", group.decay.unwrap_or(0.0))?;
        }
        check_setting("the learning rate", settings.lr)?;
        check_setting("the weight decay", settings.decay)?;
        ensure!(settings.clip.is_none_or(|norm| norm > 0.0), "the norm to clip at must be above 0");

        let device = first.master_state().device();
        let lr = || Tensor::from_bytes(&(settings.lr as f32).to_le_bytes(), DType::F32, [], device);
        let counts = || zero_state(DType::I64, &[params.len()], device);
        let group_of = |param| settings.groups.iter().position(|group| (group.chooses)(param));
        let groups = Vec::from_iter(params.iter().map(group_of));
        let states = params
            .iter()
            .zip(&groups)
            .map(|(param, &own)| States::new(param, settings.rule(own, default_rule)));
        Ok(Live {
            lr: State::init_anew(lr)?,
            step: zero_state(DType::I64, &[], device)?,
            counts: counts()?,
            stamps: (0..=settings.groups.len()).map(|_| counts()).collect::<Result<_>>()?,
            verdict: zero_state(DType::I64, &[], device)?,
            names: Error::name_list(params.iter().map(Param::name)).into(),
            states: states.collect(),
            groups,
            pending: Pending::new(),
            params,
        })
    }

    fn states_of(&self, param: &Param) -> Option<&States> {
        let position = self.params.iter().position(|own| own.master_state().is(param.master_state()));
        position.map(|position| &self.states[position])
    }

    pub fn state(&self, param: &Param, name: &str) -> Result<Tensor> {
        let found = self.states_of(param).and_then(|states| Some((states, states.find(name)?)));
        let (states, state) =
            found.ok_or_else(|| error!(Invalid, "{param:?} has no state called {name:?}"))?;
        states.layout_of(&state).into_iter().try_fold(state.get()?, |shard, layout| layout.gather(&shard))
    }

    pub fn adopt_state(&self, param: &Param, name: &str, state: State) -> Result<()> {
        let states =
            self.states_of(param).ok_or_else(|| error!(Invalid, "{param:?} is not this optimizer's"))?;
        let (master, dtype) = (param.master_state(), param.master_state().dtype());
        let like =
            param.layout().filter(|_| states.layout.is_none()).map_or(master.view(), |own| own.whole());
        ensure!(
            state.dtype() == dtype && state.device() == master.device() && state.view().has_layout_of(like),
            "the state {name:?}, {state:?}, is not {dtype} and laid out as {param:?}"
        );
        let kept = states.find_or(name, || Ok(state.clone()))?;
        ensure!(kept.is(&state), "{param:?} has a state called {name:?} already");
        Ok(())
    }

    pub fn set_counts(&self, counts: &[u32]) -> Result<()> {
        let len = self.params.len();
        ensure!(counts.len() == len, "there are {} counts for {len} parameters", counts.len());
        let bytes = Vec::from_iter(counts.iter().flat_map(|&count| i64::from(count).to_le_bytes()));
        let counts = Tensor::from_bytes(&bytes, DType::I64, [len], self.counts.device())?;
        // Nothing is known of the moments' size.
        self.stamps.iter().chain([&self.counts]).try_for_each(|state| state.overwrite(&counts))
    }

    /// The learning rate of each group, and then of the rest.
    fn rates(&self, settings: &Settings) -> Result<Vec<Tensor>> {
        let (factor, own) = (settings.schedule.factor(&self.step.get()?)?, self.lr.get()?);
        let scheduled = |rate: Tensor| factor.as_ref().map_or(Ok(rate.clone()), |factor| rate.mul(factor));
        let default = scheduled(own.clone())?;
        let rates = settings.groups.iter().map(|group| match (&group.lr_state, group.lr) {
            (Some(state), _) => scheduled(state.get()?),
            (_, Some(lr)) => scheduled(own.full_like(lr)?),
            _ => Ok(default.clone()),
        });
        rates.chain([Ok(default.clone())]).collect()
    }

    /// Makes the built-in rules' moments for the parameters that have `gradients`, if those and any sums for a part that
    /// `waits` fit. A step that only accumulates is then planned for the memory that the update leaves.
    pub fn make_moments(
        &self,
        gradients: &Gradients,
        default_rule: &dyn Rule,
        settings: &Settings,
        waits: bool,
    ) -> Result<()> {
        let (mut missing, mut counts) = (Vec::new(), Vec::new());
        // Ranks must have shards of the same states, whichever parameters each has used.
        let needs = |param: &Param| {
            param.gradient(gradients).is_some() || param.layout().is_some() && !param.is_frozen()
        };
        for (position, param) in self.params.iter().enumerate().filter(|own| needs(own.1)) {
            let names = settings
                .rule(self.groups[position], default_rule)
                .fused()?
                .map_or(&[][..], |(_, names)| names);
            let (states, before) = (&self.states[position], missing.len());
            missing.extend(names.iter().filter(|name| !states.has(name)).map(|name| (states, param, name)));
            let lacks_sum = waits && !self.pending.sums.contains_key(&(0, position));
            counts.push((param, missing.len() - before + usize::from(lacks_sum)));
        }
        room::check(&self.params, &counts)?;
        for (states, param, name) in missing {
            states.moment(param, name, param.master_state().dtype())?;
        }
        Ok(())
    }

    fn raise(&self, verdicts: &[Tensor]) -> Result<()> {
        if verdicts.is_empty() {
            return Ok(());
        }
        self.verdict.overwrite(&Tensor::stack(verdicts, 0)?.max()?.maximum(self.verdict.get()?)?)
    }

    pub fn update(
        &mut self,
        gradients: &Gradients,
        default_rule: &dyn Rule,
        settings: &Settings,
    ) -> Result<()> {
        self.make_moments(gradients, default_rule, settings, false)?;
        let total = self.pending.take(&self.params, gradients, &self.step.get()?)?;
        // The parts of an update that is skipped are dropped too.
        let outcome = self.apply(total, default_rule, settings);
        let cleared = self.pending.clear_narrow();
        outcome.and(cleared)
    }

    /// Every group's update is checked before the decision, and nothing is stored until after it.
    fn apply(&self, total: Total, default_rule: &dyn Rule, settings: &Settings) -> Result<()> {
        let Total { gradients, used, loss, mut scale, verdict } = total;
        let trained = || self.params.iter().zip(&gradients).filter(|own| own.1.is_some()).map(|own| own.0);
        ensure!(
            trained().next().is_some(),
            "the loss depends on none of the optimizer's parameters that are not frozen"
        );
        trained().try_for_each(Param::refresh_shard)?;
        let mut bound = None;
        if let Some(limit) = settings.clip {
            let [clipping, norm] = clip(&self.params, &gradients, &scale, limit)?;
            (scale, bound) = (clipping, Some(norm));
        }
        // All rates are found first, so that nothing reads the step count after it has changed in place.
        let (rates, counts) = (self.rates(settings)?, self.counts.get()?);

        let (mut moments, mut proposals) = (Vec::new(), Vec::new());
        for (index, rate) in rates.iter().enumerate() {
            let group = settings.groups.get(index);
            let rule = settings.rule(group.map(|_| index), default_rule);
            let decay = group.and_then(|group| group.decay).unwrap_or(settings.decay);
            let members = gradients
                .iter()
                .enumerate()
                .filter(|(position, _)| self.groups[*position] == group.map(|_| index));
            let members = members.filter_map(|(position, gradient)| Some((position, gradient.as_ref()?)));
            // A kernel takes one kind of weights: f32 alone, f32 with a bf16 copy, or bf16.
            let (fused, mut targets) = (rule.fused()?, [Vec::new(), Vec::new(), Vec::new()]);
            for (position, gradient) in members {
                let (param, states) = (&self.params[position], &self.states[position]);
                if let Some((_, names)) = fused {
                    let dtype = param.master_state().dtype();
                    let own = names.iter().map(|name| states.moment(param, name, dtype));
                    let copy = param.rounded_copy();
                    let kind = if dtype == DType::F32 { usize::from(copy.is_some()) } else { 2 };
                    targets[kind].push((
                        position,
                        gradient,
                        own.chain(copy.map(Ok)).collect::<Result<Vec<_>>>()?,
                    ));
                } else {
                    let (shared, staged) =
                        (Shared { flags: &used, counts: &counts, rate, scale: &scale }, Default::default());
                    proposals.push(
                        Slot { param, position, gradient, states, decay, shared, staged }.propose(rule)?,
                    );
                }
            }
            for targets in targets.into_iter().filter(|own| !own.is_empty()) {
                moments.extend(fused.map(|(rule, _)| (index, rule, decay, targets)));
            }
        }
        self.raise(&Vec::from_iter(
            proposals.iter().map(|proposal| proposal.verdict.clone()).chain(verdict),
        ))?;

        let mut passes = Vec::new();
        for (index, rule, decay, targets) in &moments {
            let targets = targets.iter().map(|(position, gradient, others)| {
                let param = &self.params[*position];
                let states = [param.master_state()].into_iter().chain(others).collect();
                Target {
                    position: *position,
                    start: param.start(),
                    gradient: Tensor::clone(gradient),
                    states,
                }
            });
            let (pass, rate) =
                (Fused::new(*rule, *decay, targets.collect(), &self.stamps[*index])?, &rates[*index]);
            pass.check(
                Shared { flags: &used, counts: &counts, rate, scale: &scale },
                bound.as_ref(),
                &self.verdict,
            )?;
            passes.push((pass, rate));
        }
        drop(counts);
        if any_sharded(&self.params) {
            // Each rank has checked its own shards.
            self.verdict.overwrite(&all_reduce(&self.verdict.get()?, Reduction::Max)?)?;
        }

        let active =
            update::begin(&loss, &used, [&self.step, &self.counts, &self.verdict], self.names.clone())?;
        let counts = self.counts.get()?;
        for (pass, rate) in passes {
            pass.apply(Shared { flags: &active, counts: &counts, rate, scale: &scale })?;
        }
        proposals.into_iter().try_for_each(|proposal| proposal.apply(&active))?;
        trained().try_for_each(Param::refresh_whole)
    }
}
