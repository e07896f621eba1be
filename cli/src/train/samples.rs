//! The recipe for classifiers: shuffled epochs, and AdamW along a cosine to 0.

use hotloop::data::{self, Split};
use hotloop::optim::Schedule;
use hotloop::{AdamW, Error, ErrorKind, Params, Result, Weights};

use super::{Arguments, Recipe};
use crate::model::Classifier;

/// One more than the largest label.
fn count_classes(data: &Split) -> Result<usize> {
    let bad = |problem: String| Error::new(ErrorKind::Data, problem);
    let mut classes = 0;
    for (part, name) in [(&data.train, "training"), (&data.test, "test")] {
        let labels = part.labels().to_vec::<i64>()?;
        if let Some(sample) = labels.iter().position(|&label| label < 0) {
            return Err(bad(format!("{name} sample {sample} has the negative label {}", labels[sample])));
        }
        let largest = labels.into_iter().max().ok_or_else(|| bad(format!("there are no {name} samples")))?;
        classes = classes.max(largest as usize + 1);
    }
    Ok(classes)
}

pub(super) fn recipe(
    model: Classifier,
    params: &Params,
    init: Option<Weights>,
    arguments: &Arguments,
) -> Result<Recipe> {
    let (data, epochs, batch) = match &arguments.data {
        Some(path) => (data::load(path)?, 5, 256),
        None => (data::digits()?, 15, 64),
    };
    let forward = model.build(params, data.train.sample_shape(), count_classes(&data)?)?;
    init.iter().try_for_each(|weights| params.load(weights))?;

    let batch = arguments.batch.map_or(batch, usize::from);
    let epoch_steps = data.train.len().div_ceil(batch) as u64;
    let steps = arguments.steps(epoch_steps).unwrap_or(epochs * epoch_steps);
    Ok(Recipe {
        forward,
        adamw: AdamW::new(params).lr(arguments.lr).schedule(Schedule::cosine(steps)),
        steps,
        epoch_steps,
        held_out: Box::new(data.test.batches(batch)),
        train: Box::new(std::iter::repeat(()).flat_map(move |()| data.train.shuffled(batch))),
        is_classifier: true,
    })
}
