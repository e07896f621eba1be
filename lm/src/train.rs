//! Updates and evaluations on packed rows.

use hotloop::optim::{Optimizer, Rule};
use hotloop::parallel::{Reduction, Sharding, all_reduce};
use hotloop::{DType, Result, Step, Switch, Tensor};

use crate::{IGNORED, Model};

/// The sum of the losses, and how many labels they are of.
fn totals(mean: &Tensor, labels: &Tensor) -> Result<Tensor> {
    let count = labels.ne(IGNORED)?.sum()?.cast(DType::F32)?;
    Tensor::stack(&[mean.detach().mul(&count)?, count], 0)
}

/// One recorded update of a model, from batches of [`Rows`](crate::Rows).
#[derive(derive_more::Debug)]
#[debug("a trainer with micro-batches of {micro_batch}")]
pub struct Trainer<'a> {
    step: Step<'a, 3>,
    is_last: Switch,
    micro_batch: usize,
    /// Whether all ranks must make as many parts.
    is_sharded: bool,
}

impl<'a> Trainer<'a> {
    /// A trainer that passes each batch through the model whole.
    pub fn new(model: &'a Model, optimizer: &'a Optimizer<impl Rule>) -> Trainer<'a> {
        let is_last = Switch::new(true);
        let updates = is_last.clone();
        let step = Step::new(move |[tokens, labels, positions]| {
            let loss = model.loss(tokens, labels, Some(positions))?;
            if updates.is_on() {
                optimizer.update(loss.backward()?)
            } else {
                optimizer.accumulate(loss.backward()?)
            }?;
            totals(&loss, labels)
        });
        Trainer { step, is_last, micro_batch: usize::MAX, is_sharded: model.sharding() != Sharding::None }
    }

    /// Passes at most this many rows through the model at once, at least 1, and accumulates their gradients. The update
    /// is that of the whole batch.
    #[must_use]
    pub fn micro_batch(self, rows: usize) -> Self {
        Trainer { micro_batch: rows.max(1), ..self }
    }

    /// Makes one update from `[tokens, labels, positions]`, and returns the mean loss of the labels that count, over
    /// all ranks. It does not wait for the device, unless a sharded model has micro-batches.
    pub fn update(&mut self, batch: [Tensor; 3]) -> Result<Tensor> {
        let (rows, mut sums) = (batch[0].size(0)?, None::<Tensor>);
        // A rank whose share is empty still takes part in the update.
        let mut parts = rows.div_ceil(self.micro_batch).max(1);
        if self.is_sharded && self.micro_batch < usize::MAX {
            parts = all_reduce(&Tensor::from_slice(&[parts as i64], [])?, Reduction::Max)?.item::<i64>()?
                as usize;
        }
        for part in 1..=parts {
            let [start, end] = [part - 1, part].map(|count| rows.min(count.saturating_mul(self.micro_batch)));
            let [tokens, labels, positions] = batch.each_ref().map(|field| field.slice(0, start..end));
            self.is_last.set(part == parts);
            let own = self.step.run([tokens?, labels?, positions?])?;
            sums = Some(sums.map_or(Ok(own.clone()), |sums| sums.add(&own))?);
        }
        let [loss, count] =
            all_reduce(&sums.expect("there is at least one part"), Reduction::Sum)?.chunk(0)?;
        loss.div(count.maximum(1.0)?)?.reshape([])
    }
}

/// The mean loss of all labels that count in `batches`, in evaluation mode. In a job, each rank gives its shares.
pub fn mean_loss(model: &Model, batches: impl IntoIterator<Item = Result<[Tensor; 3]>>) -> Result<f64> {
    let (_evaluating, _untracked) = (hotloop::eval_mode(), hotloop::no_grad());
    let mut step = Step::new(|[tokens, labels, positions]| {
        all_reduce(&totals(&model.loss(tokens, labels, Some(positions))?, labels)?, Reduction::Sum)
    });
    let (mut loss, mut count) = (0.0, 0.0);
    for batch in batches {
        let sums = step.run(batch?)?.to_vec::<f32>()?;
        (loss, count) = (loss + f64::from(sums[0]), count + f64::from(sums[1]));
    }
    ensure!(count > 0.0, "no label counts in the loss");
    Ok(loss / count)
}
