//! A table's weight decay. No one value suits small tables: what keeps noise from being learned by heart also keeps
//! a clean but winding rule from being learned at all. So a few are tried, on a part of the training rows.

use hotloop::data::{Dataset, Loader};
use hotloop::optim::{Group, Schedule};
use hotloop::{AdamW, Params, Result, Step, Worker};

use super::evaluate::Goal;
use crate::model::Forward;

/// With fewer rows than this, a table is small.
pub const SMALL: usize = 10_000;
/// A larger one's decay is this over its rows.
const PRIOR: f64 = 8000.0;
/// The strongest first, which stays unless another lowers the loss by this share.
const CANDIDATES: [f64; 4] = [8.0, 3.0, 1.0, 0.1];
const GAIN: f64 = 0.02;
/// The most steps of one trial.
const MOST_STEPS: u64 = 600;

/// How a table is trained, but for the decay.
#[derive(Clone, Copy)]
pub struct Training {
    pub goal: Goal,
    pub lr: f64,
    pub batch: usize,
    pub steps: u64,
}

impl Training {
    pub fn optimizer(self, params: &Params, decay: f64) -> AdamW {
        let biases = Group::new(|param| param.shape().len() < 2).weight_decay(0.0);
        AdamW::new(params)
            .lr(self.lr)
            .schedule(Schedule::cosine(self.steps))
            .weight_decay(decay)
            .group(biases)
    }

    /// The decay for these `rows`. `build` makes the model anew. All ranks call this, and get the same.
    pub fn choose_decay(self, rows: &Dataset, build: impl Fn() -> Result<(Params, Forward)>) -> Result<f64> {
        let (len, trial) = (rows.len(), Training { steps: self.steps.min(MOST_STEPS), ..self });
        // However high the rate, a step takes only a small share of a weight.
        let most = 0.05 / self.lr;
        if !(8..SMALL).contains(&len) || self.steps == 0 {
            return Ok((PRIOR / len as f64).min(1.0).min(most));
        }
        let [inputs, labels] =
            Loader::new(rows, len)?.share(0, 1)?.next().expect("a new loader has a batch")?;
        let part = |range: std::ops::Range<usize>| {
            Dataset::new(&inputs.slice(0, range.clone())?, &labels.slice(0, range)?)
        };
        let (judged, trained) = (part(0..len / 4)?, part(len / 4..len)?);
        let (generator, mut best) = (Worker::generator(), (0.0, f64::INFINITY));
        for decay in CANDIDATES.map(|decay| decay.min(most)) {
            let (params, forward) = build()?;
            // Each trial starts from the same weights.
            Worker::set_generator(generator);
            let adamw = trial.optimizer(&params, decay);
            let mut step = Step::new(|[inputs, labels]| {
                let loss = self.goal.loss(&forward(inputs)?, labels)?;
                adamw.update(loss.backward()?).map(|()| loss)
            });
            for batch in Loader::new(&trained, self.batch)?.take(trial.steps as usize) {
                step.run(batch?)?;
            }
            let loss = self.goal.evaluate(&forward, Box::new(judged.batches(len)))?.loss;
            log::debug!("a weight decay of {decay} gives a loss of {loss}");
            if loss < (1.0 - GAIN) * best.1 {
                best = (decay, loss);
            }
        }
        Ok(best.0)
    }
}
