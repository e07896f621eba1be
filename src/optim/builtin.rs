//! AdamW and SGD. Each states its meaning in tensor operations, and runs as one fused kernel.

use hotloop_hl::{Result, ensure};
use hotloop_math::{Tensor, update};

use super::{Optimizer, Rule, Slot, check_setting};
use crate::Params;

/// Adam with decoupled weight decay, with PyTorch's arithmetic and defaults.
pub type AdamW = Optimizer<AdamWRule>;

/// Stochastic gradient descent with momentum, with PyTorch's arithmetic and defaults.
pub type Sgd = Optimizer<SgdRule>;

/// The rule of [`AdamW`], for a [`Group`](super::Group). Its states are `exp_avg` and `exp_avg_sq`.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct AdamWRule {
    /// The share of each moment that an update keeps: 0.9 and 0.999 at first.
    pub betas: [f64; 2],
    /// Added to the divisor: 1e-8 at first.
    pub epsilon: f64,
}

/// The rule of [`Sgd`], for a [`Group`](super::Group). With momentum, its state is `momentum_buffer`.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct SgdRule {
    /// The share of the velocity that an update keeps: 0 at first.
    pub momentum: f64,
    /// Whether to use Nesterov's form.
    pub nesterov: bool,
}

const ADAM_STATES: [&str; 2] = ["exp_avg", "exp_avg_sq"];
const SGD_STATE: &str = "momentum_buffer";

impl Default for AdamWRule {
    fn default() -> Self {
        AdamWRule { betas: [0.9, 0.999], epsilon: 1e-8 }
    }
}

impl AdamW {
    /// With a learning rate of 0.001 and a weight decay of 0.01.
    pub fn new(params: &Params) -> AdamW {
        Optimizer::with_rule(params, AdamWRule::default()).weight_decay(0.01)
    }

    /// Sets the share of the first and of the second moment that an update keeps.
    pub fn betas(mut self, first: f64, second: f64) -> AdamW {
        self.rule.betas = [first, second];
        self
    }

    /// Sets what is added to the divisor.
    pub fn epsilon(mut self, epsilon: f64) -> AdamW {
        self.rule.epsilon = epsilon;
        self
    }
}

impl Sgd {
    /// With a learning rate of 0.001, no momentum and no weight decay.
    pub fn new(params: &Params) -> Sgd {
        Optimizer::with_rule(params, SgdRule::default())
    }

    /// Sets the share of the velocity that an update keeps.
    pub fn momentum(mut self, momentum: f64) -> Sgd {
        self.rule.momentum = momentum;
        self
    }

    /// Sets whether to use Nesterov's form of momentum.
    pub fn nesterov(mut self, nesterov: bool) -> Sgd {
        self.rule.nesterov = nesterov;
        self
    }
}

impl Rule for AdamWRule {
    fn name(&self) -> &str {
        "adamw"
    }

    fn settings(&self) -> Vec<(&str, f64)> {
        vec![("beta1", self.betas[0]), ("beta2", self.betas[1]), ("epsilon", self.epsilon)]
    }

    fn is_elementwise(&self) -> bool {
        true
    }

    fn step(&self, slot: &Slot) -> Result<Tensor> {
        let (gradient, count) = (slot.gradient()?, slot.count()?);
        let moved = |index: usize, share: Tensor| -> Result<_> {
            let (name, beta) = (ADAM_STATES[index], self.betas[index]);
            let moment = slot.state(name)?.mul(beta)?.add(share)?;
            slot.set_state(name, &moment)?;
            Ok((moment, count.full_like(beta)?.pow(&count)?.neg()?.add(1.0)?))
        };
        let (mean, correction) = moved(0, gradient.mul(1.0 - self.betas[0])?)?;
        let mean = mean.div(correction)?;
        // In this order no square overflows before the moment itself does.
        let (square, correction) = moved(1, gradient.mul(1.0 - self.betas[1])?.mul(&gradient)?)?;
        let root = square.sqrt()?.div(correction.sqrt()?)?;
        let (weights, direction) = (slot.weights()?, mean.div(root.add(self.epsilon)?)?);
        weights.sub(direction.add(weights.mul(slot.weight_decay())?)?.mul(slot.lr())?)
    }

    fn fused(&self) -> Result<Option<(update::Rule, &[&str])>> {
        let AdamWRule { betas, epsilon } = *self;
        ensure!(
            betas.iter().all(|beta| (0.0..1.0).contains(beta)),
            "the betas are {betas:?}; each must be from 0 to below 1"
        );
        check_setting("epsilon", epsilon)?;
        Ok(Some((update::Rule::AdamW { betas, epsilon }, &ADAM_STATES)))
    }
}

impl Rule for SgdRule {
    fn name(&self) -> &str {
        "sgd"
    }

    fn settings(&self) -> Vec<(&str, f64)> {
        vec![("momentum", self.momentum), ("nesterov", u8::from(self.nesterov).into())]
    }

    fn is_elementwise(&self) -> bool {
        true
    }

    fn step(&self, slot: &Slot) -> Result<Tensor> {
        let weights = slot.weights()?;
        let mut direction = slot.gradient()?.add(weights.mul(slot.weight_decay())?)?;
        if self.momentum != 0.0 {
            let velocity = slot.state(SGD_STATE)?.mul(self.momentum)?.add(&direction)?;
            slot.set_state(SGD_STATE, &velocity)?;
            direction = if self.nesterov { direction.add(velocity.mul(self.momentum)?)? } else { velocity };
        }
        weights.sub(direction.mul(slot.lr())?)
    }

    fn fused(&self) -> Result<Option<(update::Rule, &[&str])>> {
        let SgdRule { momentum, nesterov } = *self;
        check_setting("the momentum", momentum)?;
        Ok(Some((update::Rule::Sgd { momentum, nesterov }, if momentum == 0.0 { &[] } else { &[SGD_STATE] })))
    }
}
