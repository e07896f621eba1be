//! An optimizer as a checkpoint sees it: its settings in words, and its state as named tensors.
//!
//! A rule makes its states at its first update, so a resume usually has to make them from the stored ones.

use std::sync::Arc;

use hotloop_hl::{Result, error};
use hotloop_math::{DType, State, Tensor};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};

use super::live::Live;
use super::{Optimizer, Rule};
use crate::weights::load_plan::LoadPlan;
use crate::weights::pieces::Collected;
use crate::{Device, Param};

/// Shares an optimizer's state, whatever its rule.
pub(crate) struct Saved {
    /// What the names of its tensors and settings begin with.
    pub(super) name: String,
    pub settings: Vec<(String, String)>,
    live: Arc<Mutex<Option<Live>>>,
}

/// A stored state of the rule, which may not exist yet: the parameter's position, the name and the value.
pub(crate) type LazyState = (usize, String, Tensor);

impl<R: Rule> Optimizer<R> {
    #[track_caller]
    pub(crate) fn saved_as(&self, name: &str) -> Result<Saved> {
        let mut settings = Vec::new();
        let mut add = |place: &str, rule: Option<&dyn Rule>, numbers: &[(&str, Option<f64>)]| {
            settings.extend(rule.map(|rule| (format!("{name}{place}.rule"), rule.name().to_owned())));
            let numbers = numbers.iter().filter_map(|&(key, value)| Some((key, value?)));
            for (key, value) in numbers.chain(rule.into_iter().flat_map(Rule::settings)) {
                settings.push((format!("{name}{place}.{key}"), value.to_string()));
            }
        };
        let own = &self.settings;
        let numbers = [("lr", Some(own.lr)), ("weight_decay", Some(own.decay)), ("clip_norm", own.clip)];
        add("", Some(&self.rule), &numbers);
        for (index, group) in own.groups.iter().enumerate() {
            let numbers = [("lr", group.lr), ("weight_decay", group.decay)];
            add(&format!(".groups.{index}"), group.rule.as_deref(), &numbers);
        }
        settings.push((format!("{name}.schedule"), own.schedule.describe()));
        self.with_live(|live| {
            for index in 0..own.groups.len() {
                let members = live.params.iter().zip(&live.groups).filter(|(_, own)| **own == Some(index));
                let mut names = Vec::from_iter(members.map(|(param, _)| param.name()));
                names.sort_unstable();
                let members =
                    format!("{} ({:08x})", names.len(), crc32c::crc32c(names.join("\n").as_bytes()));
                settings.push((format!("{name}.groups.{index}.parameters"), members));
            }
            Ok(())
        })?;
        Ok(Saved { name: name.to_owned(), settings, live: self.live.clone() })
    }
}

impl Saved {
    pub fn name(&self) -> &str {
        &self.name
    }

    pub(super) fn live(&self) -> Result<MappedMutexGuard<'_, Live>> {
        MutexGuard::try_map(self.live.lock(), Option::as_mut)
            .map_err(|_| error!(Invalid, "{} has no state", self.name))
    }

    pub(super) fn key(&self, kind: &str, param: &Param) -> String {
        format!("{}/{kind}/{}", self.name, param.name())
    }

    /// Whether any of its parameters is sharded.
    pub fn has_shards(&self) -> Result<bool> {
        Ok(self.live()?.params.iter().any(|param| param.layout().is_some()))
    }

    /// Adds the state that all ranks have in common, or this one's shards of it, to `tensors`.
    pub fn collect(&self, tensors: &mut Collected) -> Result<()> {
        let (live, name) = (self.live()?, &self.name);
        tensors.push(format!("{name}/lr"), live.lr.get()?, None);
        tensors.push(format!("{name}/updates"), live.step.get()?, None);
        let counts = live.counts.get()?;
        for (position, param) in live.params.iter().enumerate() {
            tensors.push(self.key("updates", param), counts.index(0, position)?, None);
            for (own, state) in live.states[position].all() {
                let layout = live.states[position].layout_of(&state);
                let kind =
                    if layout.is_some() || state.shape() == param.shape() { "moment" } else { "state" };
                tensors.push(format!("{}/{own}", self.key(kind, param)), state.get()?, layout);
            }
        }
        Ok(())
    }

    /// Plans to load the states that exist from the start, and returns the others for [`Saved::make`].
    pub fn plan_load(&self, plan: &mut LoadPlan) -> Result<Vec<LazyState>> {
        let (live, name) = (self.live()?, &self.name);
        plan.state(&format!("{name}/lr"), &live.lr);
        plan.state(&format!("{name}/updates"), &live.step);
        let (mut lazy, mut counts) = (Vec::new(), Vec::new());
        for (position, param) in live.params.iter().enumerate() {
            let count = plan.take(&self.key("updates", param), &[]).map(|count| count.item::<i64>());
            counts.extend(count.unwrap_or(Ok(0))?.to_le_bytes());
            for kind in ["moment", "state"] {
                let prefix = self.key(kind, param) + "/";
                for (own, tensor) in plan.take_below(&prefix) {
                    let (states, key) = (&live.states[position], format!("{prefix}{own}"));
                    let existing = states.find(&own).filter(|state| states.layout_of(state).is_none());
                    let shape =
                        existing.as_ref().map(State::shape).or((kind == "moment").then(|| param.shape()));
                    if plan.check_shape(&key, &tensor, shape.unwrap_or(tensor.shape())) {
                        let layout = states.layout.as_ref().filter(|_| tensor.shape() == param.shape());
                        lazy.push((position, own, plan.own(&key, tensor, layout)?));
                    }
                }
            }
        }
        let counts = Tensor::from_bytes(&counts, DType::I64, [live.params.len()], Device::CPU)?;
        // Nothing is known of the stored moments' size.
        live.stamps.iter().chain([&live.counts]).for_each(|state| plan.write(counts.clone(), state));
        Ok(lazy)
    }

    /// Makes the states for `lazy` where a recorded step has not, and plans to load them.
    pub fn make(&self, lazy: Vec<LazyState>, plan: &mut LoadPlan) -> Result<()> {
        let live = self.live()?;
        for (position, name, tensor) in lazy {
            let (param, states) = (&live.params[position], &live.states[position]);
            let master = param.master_state();
            let blank = || match tensor.shape()
                == if states.layout.is_some() { master.shape() } else { param.shape() }
            {
                // The built-in rules keep theirs in the weights' type, and other rules in f32.
                true if tensor.dtype() == master.dtype() => states.zeros(param, master.dtype()),
                true => states.zeros(param, DType::F32),
                false => State::init(|| tensor.cast(DType::F32)?.to_device(master.device())),
            };
            let state = states.find_or(&name, blank)?;
            plan.write(tensor, &state);
        }
        Ok(())
    }
}
