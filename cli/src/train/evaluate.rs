//! What a reference model is trained to give, its loss, and its score on the held-out data.

use hotloop::data::{Preparation, Task};
use hotloop::parallel::{Reduction, all_reduce};
use hotloop::{CrossEntropy, DType, Result, Step, Tensor};

use super::fit::Score;
use crate::model::Forward;

pub type Batches = Box<dyn Iterator<Item = Result<[Tensor; 2]>>>;

#[derive(Clone, Copy)]
pub enum Goal {
    NextToken,
    Class,
    /// A standardised one, and how much 1 is in the file's unit.
    Quantity {
        unit: f64,
    },
}

impl Goal {
    pub fn of(preparation: Option<&Preparation>) -> Goal {
        match preparation.filter(|own| own.task() == Task::Regress) {
            Some(own) => Goal::Quantity { unit: own.quantity(1.0) - own.quantity(0.0) },
            None => Goal::Class,
        }
    }

    /// The names of what a [`Score`] has beside the loss.
    pub fn metrics(self) -> &'static [&'static str] {
        match self {
            Goal::NextToken => &[],
            Goal::Class => &["accuracy"],
            Goal::Quantity { .. } => &["r2", "rmse"],
        }
    }

    pub fn loss(self, outputs: &Tensor, labels: &Tensor) -> Result<Tensor> {
        match self {
            Goal::Quantity { .. } => outputs.squeeze(1)?.mean_squared_error(labels),
            _ => outputs.cross_entropy(labels),
        }
    }

    /// The score over all labels of all ranks.
    pub fn evaluate(self, forward: &Forward, batches: Batches) -> Result<Score> {
        let (_evaluating, _untracked) = (hotloop::eval_mode(), hotloop::no_grad());
        let mut step = Step::new(|[inputs, labels]| {
            let (outputs, count) = (forward(inputs)?, Tensor::from_slice(&[labels.len() as i64], [])?);
            let (sums, counts) = if let Goal::Quantity { .. } = self {
                let errors = outputs.squeeze(1)?.cast(DType::F32)?.sub(labels)?;
                (vec![errors.square()?.sum()?, labels.sum()?, labels.square()?.sum()?], vec![count])
            } else {
                let right = outputs.argmax(-1)?.eq(labels)?.sum()?;
                (vec![CrossEntropy::new().each(&outputs, labels)?.sum()?], vec![count, right])
            };
            let total = |own: &[Tensor]| all_reduce(&Tensor::stack(own, 0)?, Reduction::Sum);
            Ok((total(&sums)?, total(&counts)?))
        });
        let (mut sums, mut counts) = ([0.0; 3], [0.0; 2]);
        for batch in batches {
            let own = step.run(batch?)?;
            sums.iter_mut().zip(own.0.to_vec::<f32>()?).for_each(|(sum, own)| *sum += f64::from(own));
            counts.iter_mut().zip(own.1.to_vec::<i64>()?).for_each(|(count, own)| *count += own as f64);
        }
        let [loss, mean, mean_square] = sums.map(|sum| sum / counts[0]);
        let metrics = match self {
            Goal::NextToken => Vec::new(),
            Goal::Class => vec![counts[1] / counts[0]],
            Goal::Quantity { unit } => {
                // Labels that differ only by the rounding of those sums have no variance to explain.
                let variance = mean_square - mean * mean;
                let r2 = if variance > 1e-6 * mean_square { 1.0 - loss / variance } else { f64::NAN };
                vec![r2, loss.sqrt() * unit]
            }
        };
        Ok(Score { loss, metrics })
    }
}
