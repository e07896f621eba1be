//! An optimizer of parameters that PyTorch owns.

use std::collections::HashSet;

use hotloop::hl::collective::Communicator;
use hotloop::optim::{self, AdamWRule, Rule, SgdRule, Slot};
use hotloop::parallel::Sharding;
use hotloop::{Params, Precision, View};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::error::{Result, call_back, invalid};
use crate::memory::{State, Stream};
use crate::tensor::Tensor;

#[pyclass(frozen, from_py_object, module = "hotloop._native")]
#[derive(Clone)]
pub struct Param(hotloop::Param);

/// The shape and the strides of the weights that a state is a shard of.
type Whole = (Vec<usize>, Vec<usize>);

fn params_in(bf16: bool) -> Params {
    Params::new(if bf16 { Precision::Bf16 } else { Precision::F32 })
}

fn adopt(params: &Params, name: &str, weights: State, whole: Option<Whole>) -> hotloop::Result<Param> {
    let Some((shape, strides)) = whole else { return params.adopt(name, weights.0).map(Param) };
    let whole = View::strided(weights.0.dtype(), &shape, &strides, 0)?;
    params.adopt_shard(name, weights.0, &whole).map(Param)
}

#[pymethods]
impl Param {
    #[staticmethod]
    fn frozen_shard(stream: Stream, name: &str, shard: State, whole: Whole, bf16: bool) -> Result<Param> {
        let _current = stream.enter()?;
        Ok(adopt(&params_in(bf16), name, shard, Some(whole)).inspect(Param::freeze)?)
    }

    fn master(&self) -> Result<Tensor> {
        Ok(Tensor(self.0.master()?))
    }

    fn value(&self) -> Result<Tensor> {
        Ok(Tensor(self.0.value()?))
    }

    fn freeze(&self) {
        self.0.set_frozen(true);
    }

    fn has_gradient(&self, gradients: &Gradients) -> bool {
        self.0.gradient(&gradients.0).is_some()
    }
}

#[pyclass(frozen, module = "hotloop._native")]
pub struct Gradients(pub hotloop::Gradients);

/// Maps the weights, the gradient, the count, the rate and the states to the new weights and states.
struct PythonRule {
    states: Vec<String>,
    step: Py<PyAny>,
}

impl Rule for PythonRule {
    fn name(&self) -> &str {
        "update"
    }

    fn is_elementwise(&self) -> bool {
        true
    }

    fn step(&self, slot: &Slot) -> hotloop::Result<hotloop::Tensor> {
        let states = self.states.iter().map(|name| slot.state(name).map(Tensor));
        let states = states.collect::<hotloop::Result<Vec<_>>>()?;
        let [weights, gradient, count, lr] =
            [slot.weights()?, slot.gradient()?, slot.count()?, slot.lr().clone()].map(Tensor);
        let (weights, states): (Tensor, Vec<Tensor>) =
            call_back(|py| self.step.bind(py).call1((weights, gradient, count, lr, states))?.extract())?;
        self.states.iter().zip(states).try_for_each(|(name, state)| slot.set_state(name, &state.0))?;
        Ok(weights.0)
    }
}

/// The parameters of these names, with a rule. It serves one optimizer.
#[pyclass(frozen, module = "hotloop._native")]
pub struct Group(Mutex<Option<optim::Group>>);

impl Group {
    fn of(names: HashSet<String>, lr: &State, decay: f64, rule: impl Rule) -> Group {
        let group = optim::Group::new(move |param| names.contains(param.name()));
        Group(Mutex::new(Some(group.lr_from(&lr.0).weight_decay(decay).rule(rule))))
    }
}

#[pymethods]
impl Group {
    #[staticmethod]
    fn adamw(names: HashSet<String>, lr: State, decay: f64, betas: [f64; 2], epsilon: f64) -> Group {
        let mut rule = AdamWRule::default();
        (rule.betas, rule.epsilon) = (betas, epsilon);
        Group::of(names, &lr, decay, rule)
    }

    #[staticmethod]
    fn sgd(names: HashSet<String>, lr: State, decay: f64, momentum: f64, nesterov: bool) -> Group {
        let mut rule = SgdRule::default();
        (rule.momentum, rule.nesterov) = (momentum, nesterov);
        Group::of(names, &lr, decay, rule)
    }

    #[staticmethod]
    fn custom(names: HashSet<String>, lr: State, states: Vec<String>, step: Py<PyAny>) -> Group {
        Group::of(names, &lr, 0.0, PythonRule { states, step })
    }
}

#[pyclass(frozen, module = "hotloop._native")]
pub struct Optimizer {
    stream: Stream,
    own: hotloop::Sgd,
    #[pyo3(get)]
    params: Vec<Param>,
}

#[pymethods]
impl Optimizer {
    /// Each of `weights` is in one of the `groups`.
    #[new]
    fn new(
        stream: Stream,
        weights: Vec<(String, State, Option<Whole>)>,
        groups: Vec<Bound<'_, Group>>,
        clip_norm: Option<f64>,
        bf16: bool,
        shards: bool,
    ) -> Result<Optimizer> {
        let _current = stream.enter()?;
        let all = params_in(bf16).with_sharding(if shards { Sharding::State } else { Sharding::None });
        let params = weights.into_iter().map(|(name, own, whole)| adopt(&all, &name, own, whole));
        let params = params.collect::<hotloop::Result<_>>()?;
        // Ranks get rank 0's weights only once the step is known to compile.
        let _alone = Communicator::make_current(None);
        let mut own = clip_norm.into_iter().fold(hotloop::Sgd::new(&all), hotloop::Sgd::clip_norm);
        for group in groups {
            own = own.group(group.get().0.lock().take().ok_or_else(|| invalid("the group is in use"))?);
        }
        Ok(Optimizer { stream, own, params })
    }

    fn adopt_state(&self, param: Param, name: &str, state: State) -> Result<()> {
        Ok(self.own.adopt_state(&param.0, name, state.0)?)
    }

    fn update(&self, gradients: &Gradients) -> Result<()> {
        Ok(self.own.update(gradients.0.clone())?)
    }

    fn accumulate(&self, gradients: &Gradients) -> Result<()> {
        Ok(self.own.accumulate(gradients.0.clone())?)
    }

    /// This waits for the device.
    fn counts(&self, py: Python<'_>) -> Result<Vec<i64>> {
        Ok(py.detach(|| self.stream.enter().and_then(|_current| self.own.counts()?.to_vec()))?)
    }

    fn set_counts(&self, counts: Vec<u32>) -> Result<()> {
        let _current = self.stream.enter()?;
        Ok(self.own.set_counts(&counts)?)
    }
}
