//! `hotloop predict`: a trained model's answer for each sample of new data.

mod rows;

use std::path::PathBuf;

use hotloop::data::{Preparation, Reader, Task};
use hotloop::{Device, Error, ErrorKind, Params, Precision, Result, Step, Weights, Worker};
use rows::Rows;

use crate::model::Classifier;
use crate::options::one_device;

/// The samples that pass through the model at once.
const BATCH: usize = 256;

#[derive(clap::Args)]
pub struct Arguments {
    /// A run's folder, or its model.safetensors
    #[arg(long, value_name = "RUN_FOLDER|FILE")]
    weights: PathBuf,
    /// A table or an array, with or without labels
    #[arg(long, value_name = "PATH")]
    data: PathBuf,
    /// auto, cpu, cuda or cuda:N
    #[arg(long, default_value = "auto", value_parser = one_device)]
    device: Device,
    /// Prints one JSON object for each sample, in place of CSV
    #[arg(long)]
    json: bool,
}

/// The model that the weights are of, and how it takes its inputs.
fn identify(weights: &Weights) -> Result<(Classifier, Preparation)> {
    let problem = match (Classifier::of(weights), weights.preparation()) {
        (Some(model), Some(preparation)) => return Ok((model, preparation.clone())),
        (Some(_), None) => {
            "these weights do not say how their inputs were scaled or what their classes are called; train the model \
             again, or score it on labelled data with `hotloop train --init FILE --steps 0`"
        }
        (None, _) => "these are not the weights of mlp or cnn",
    };
    Err(Error::new(ErrorKind::Data, format!("{}: {problem}", weights.source())))
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let _worker = Worker::on(arguments.device).seed(0).bind()?;
    let weights = Weights::read(&arguments.weights)?;
    let ((model, preparation), params) = (identify(&weights)?, Params::new(Precision::F32));
    let forward = model.build(&params, &preparation.sample_shape(), preparation.outputs(), None)?;
    params.load(&weights)?;

    let (_evaluating, _untracked) = (hotloop::eval_mode(), hotloop::no_grad());
    let mut step = Step::new(|[inputs]| match preparation.task() {
        Task::Classify => forward(inputs)?.softmax(-1),
        _ => forward(inputs),
    });
    let inputs = Reader::new().inputs(&arguments.data, &preparation)?;
    let (len, mut rows) = (inputs.size(0)?, Rows::new(&preparation, arguments.json));
    for start in (0..len).step_by(BATCH) {
        let batch = inputs.slice(0, start..len.min(start + BATCH))?.to_device(arguments.device)?;
        if !rows.print(&step.run([&batch])?.to_vec()?)? {
            break;
        }
    }
    Ok(())
}
