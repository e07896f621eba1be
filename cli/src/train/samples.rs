//! The recipe for tables and arrays: shuffled epochs, and AdamW along a cosine to 0.

use std::path::Path;

use hotloop::data::{self, Loader, Preparation, Reader, Split, Task};
use hotloop::optim::Schedule;
use hotloop::sparse::Sparsity;
use hotloop::{AdamW, Error, ErrorKind, Params, Result, Weights};

use super::decay::{SMALL, Training};
use super::evaluate::Goal;
use super::saving::Start;
use super::{Arguments, Recipe};
use crate::model::Classifier;

/// Small data gets more than five epochs, until there are this many updates.
const ENOUGH_STEPS: u64 = 500;
const TABLE_LR: f64 = 3e-3;
const DECAY_SETTING: &str = "optimizer.weight_decay";

fn read(path: &Path, start: Start, arguments: &Arguments) -> Result<(Split, Option<Preparation>)> {
    let task = arguments.task.map(Task::from);
    let reader =
        task.into_iter().fold(arguments.label.iter().fold(Reader::new(), Reader::label), Reader::task);
    match start {
        Start::Fresh => reader.prepare(path).map(|(data, fitted)| (data, Some(fitted))),
        Start::Prepared(known) => Ok((reader.prepare_as(path, &known)?, Some(known))),
        Start::Plain if task == Some(Task::Regress) => Err(Error::new(
            ErrorKind::Invalid,
            "weights that hold no preparation are taken for a classifier's",
        )),
        Start::Plain => {
            log::info!(
                "the weights hold no preparation, so the inputs are taken as they are, in the file's order"
            );
            Ok((reader.load(path)?, None))
        }
    }
}

fn digits(start: Start) -> Result<(Split, Option<Preparation>)> {
    let data = data::digits()?;
    let own = Preparation::of_arrays(data.train.sample_shape(), data.train.divisor(), &data.classes);
    match start {
        Start::Prepared(known) if known != own => {
            let problem = "the weights were not trained on the bundled digits; name their data with --data";
            Err(Error::new(ErrorKind::Invalid, problem))
        }
        Start::Plain => Ok((data, None)),
        _ => Ok((data, Some(own))),
    }
}

pub(super) fn recipe(
    model: Classifier,
    params: &Params,
    init: Option<Weights>,
    sparsity: Option<&Sparsity>,
    arguments: &Arguments,
) -> Result<Recipe> {
    let resumed = arguments.saving.resumed_settings()?;
    let start = Start::find(init.as_ref(), resumed.as_ref())?;
    let (data, preparation) = match &arguments.data {
        Some(path) => read(path, start, arguments)?,
        None => digits(start)?,
    };
    let (rows, shape, goal) = (data.train.len(), data.train.sample_shape(), Goal::of(preparation.as_ref()));
    let (is_table, outputs) = (preparation.is_some() && shape.len() == 1, data.classes.len().max(1));
    let is_small = init
        .as_ref()
        .map_or(is_table && rows < SMALL, |own| Classifier::of(own) == Some(Classifier::SmallMlp));
    let model = if model == Classifier::Mlp && is_small { Classifier::SmallMlp } else { model };
    let build = |params: &Params, sparsity| {
        let forward = model.build(params, shape, outputs, sparsity)?;
        init.iter().try_for_each(|weights| params.load(weights)).map(|()| forward)
    };
    let forward = build(params, sparsity)?;

    let (batch, epochs, enough) = match (&arguments.data, &preparation) {
        (None, _) => (64, 15, 0),
        (_, None) => (256, 5, 0),
        _ => ((rows / 8).clamp(16, 256), 5, ENOUGH_STEPS),
    };
    let batch = model.batch(arguments.batch, batch, rows, shape)?;
    let train = Loader::new(&data.train, batch)?;
    let epoch_steps = train.steps_per_epoch();
    let steps =
        arguments.steps(epoch_steps).unwrap_or(epoch_steps * enough.div_ceil(epoch_steps).max(epochs));
    let adamw = if is_table {
        let training = Training { goal, lr: arguments.lr.unwrap_or(TABLE_LR), batch, steps };
        let build_anew = || {
            let params = Params::new(params.precision());
            build(&params, None).map(|forward| (params, forward))
        };
        // On another device, the trials could end otherwise.
        let chosen = resumed.and_then(|settings| settings.get(DECAY_SETTING)?.parse().ok());
        training.optimizer(params, chosen.map_or_else(|| training.choose_decay(&data.train, build_anew), Ok)?)
    } else {
        AdamW::new(params).lr(arguments.reference_lr()).schedule(Schedule::cosine(steps))
    };
    Ok(Recipe {
        inputs: Recipe::first_field(),
        forward,
        adamw,
        steps,
        train,
        held_out: Box::new(data.test.batches(batch)),
        goal,
        preparation,
    })
}
