//! `hotloop predict`: a trained model's answer for each sample of new data.

mod rows;

use std::path::{Path, PathBuf};

use hotloop::data::{ImageTransform, Preparation, Reader, Task};
use hotloop::{Device, Error, ErrorKind, Params, Precision, Result, Step, Tensor, Weights, Worker};
use rows::Rows;

use crate::images::{Images, PUBLISHED_SIZE, folder};
use crate::model::{Classifier, read_weights};
use crate::options::one_device;

/// The samples that pass through the model at once.
const BATCH: usize = 256;
const IMAGE_BATCH: usize = 32;

#[derive(clap::Args)]
pub struct Arguments {
    /// A run's folder, its model.safetensors, or a ResNet's published weights
    #[arg(long, value_name = "RUN_FOLDER|FILE")]
    weights: PathBuf,
    /// A table or an array, with or without labels; an image, or a folder of images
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
        (Some(model), None) if model.is_resnet() => {
            log::info!(
                "the weights hold no preparation, so they are taken for ImageNet's, with numbered classes"
            );
            let classes = Vec::from_iter(
                (0..weights.get("fc.bias").map_or(1, Tensor::len).max(1)).map(|own| own.to_string()),
            );
            return Ok((model, Preparation::of_images(ImageTransform::imagenet(PUBLISHED_SIZE), &classes)));
        }
        (Some(_), None) => {
            "these weights do not say how their inputs were scaled or what their classes are called, as none of version 1 or \
             from `Params::save` do; train the model again, or score it on labelled data with `hotloop train --init FILE --steps 0`"
        }
        (None, _) => "these are not the weights of mlp, cnn, resnet18 or resnet50",
    };
    Err(Error::new(ErrorKind::Data, format!("{}: {problem}", weights.source())))
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let _worker = Worker::on(arguments.device).seed(0).bind()?;
    let weights = read_weights(&arguments.weights)?;
    let ((model, preparation), params) = (identify(&weights)?, Params::new(Precision::F32));
    let forward = model.build(&params, &preparation.sample_shape(), preparation.outputs(), None)?;
    params.load(&weights)?;

    let (_evaluating, _untracked) = (hotloop::eval_mode(), hotloop::no_grad());
    let mut step = Step::new(|[inputs]| match preparation.task() {
        Task::Classify => forward(inputs)?.softmax(-1),
        _ => forward(inputs),
    });
    let (files, batches) = read(&arguments.data, &preparation)?;
    let mut rows = Rows::new(&preparation, &files, arguments.json);
    for batch in batches {
        if !rows.print(&step.run([&batch?])?.to_vec()?)? {
            break;
        }
    }
    Ok(())
}

type Batches = Box<dyn Iterator<Item = Result<Tensor>>>;

/// The file of each sample, if they are images, and the model's inputs on the worker's device.
fn read(path: &Path, preparation: &Preparation) -> Result<(Vec<PathBuf>, Batches)> {
    let Some(transform) = preparation.images() else {
        if folder::holds_images(path) {
            return Err(folder::bad(
                path,
                "these are images, but the model was trained on a table or arrays",
            ));
        }
        let inputs = Reader::new().inputs(path, preparation)?;
        let len = inputs.size(0)?;
        let batch =
            move |start: usize| inputs.slice(0, start..len.min(start + BATCH))?.to_device(Worker::device());
        return Ok((Vec::new(), Box::new((0..len).step_by(BATCH).map(batch))));
    };
    let files = folder::unlabelled(path)?;
    let samples = files.iter().map(|file| (file.clone(), 0)).collect();
    let batches = Images { samples, transform, are_whole: false }.centres(IMAGE_BATCH)?;
    Ok((files, Box::new(batches.map(|batch| batch.map(|[images, _]| images)))))
}
