//! The recipe for classifiers: shuffled epochs, and AdamW along a cosine to 0.

use hotloop::data::{self, Loader, Reader};
use hotloop::optim::Schedule;
use hotloop::sparse::Sparsity;
use hotloop::{AdamW, Params, Result, Weights};

use super::{Arguments, Recipe};
use crate::model::Classifier;

pub(super) fn recipe(
    model: Classifier,
    params: &Params,
    init: Option<Weights>,
    sparsity: Option<&Sparsity>,
    arguments: &Arguments,
) -> Result<Recipe> {
    let (data, epochs, batch) = match &arguments.data {
        Some(path) => (arguments.label.iter().fold(Reader::new(), Reader::label).load(path)?, 5, 256),
        None => (data::digits()?, 15, 64),
    };
    let forward = model.build(params, data.train.sample_shape(), data.classes.len(), sparsity)?;
    init.iter().try_for_each(|weights| params.load(weights))?;

    let batch = arguments.batch.map_or(batch, usize::from);
    let train = Loader::new(&data.train, batch)?;
    let epoch_steps = train.steps_per_epoch();
    let steps = arguments.steps(epoch_steps).unwrap_or(epochs * epoch_steps);
    Ok(Recipe {
        forward,
        adamw: AdamW::new(params).lr(arguments.reference_lr()).schedule(Schedule::cosine(steps)),
        steps,
        held_out: Box::new(data.test.batches(batch)),
        train,
        is_classifier: true,
    })
}
