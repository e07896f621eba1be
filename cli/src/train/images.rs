//! The recipe for folders of images: AdamW with a warm-up and a cosine, and for the ResNets random crops and flips.

use std::path::{Path, PathBuf};

use hotloop::data::{Dataset, ImageTransform, Preparation};
use hotloop::optim::{Group, Schedule};
use hotloop::{AdamW, DType, Params, Result, Tensor, Weights};

use super::saving::Start;
use super::{Arguments, Goal, Recipe};
use crate::images::folder::{self, Classes, bad, name_of};
use crate::images::{Images, PUBLISHED_SIZE, decode};
use crate::model::Classifier;

/// The default size is the median of this many images'.
const MEASURED: usize = 15;

#[derive(clap::Args, Default, PartialEq)]
#[command(next_help_heading = "For a folder of images")]
pub struct Cropping {
    /// The height and width that the model takes [default: that of --init; else the images' own, up to 224 for a ResNet and 64 for the others]
    #[arg(long, value_name = "PIXELS", value_parser = clap::value_parser!(u16).range(4..=2048))]
    image_size: Option<u16>,
    /// Trains a ResNet on each image's centre, and not on random crops and flips
    #[arg(long)]
    no_augment: bool,
}

type Samples = Vec<(PathBuf, i64)>;

fn label(classes: Classes, preparation: &Preparation) -> Result<Samples> {
    let mut samples = Vec::new();
    for (folder, images) in classes {
        let class = preparation.class(&name_of(&folder)).map_err(|cause| bad(&folder, cause.message()))?;
        samples.extend(images.into_iter().map(|image| (image, class as i64)));
    }
    Ok(samples)
}

/// The training and the held-out part, picked as those of any data set are.
fn hold_out(samples: &Samples) -> Result<[Samples; 2]> {
    let places = Tensor::arange(samples.len(), DType::I64)?;
    let split = Dataset::new(&places, &places)?.hold_out()?;
    let pick = |part: Dataset| {
        part.labels()
            .to_vec::<i64>()
            .map(|places| places.iter().map(|&place| samples[place as usize].clone()).collect())
    };
    Ok([pick(split.train)?, pick(split.test)?])
}

/// The usual length of the images' shorter side.
fn usual_size(classes: &Classes) -> Result<usize> {
    let all = Vec::from_iter(classes.iter().flat_map(|(_, images)| images));
    let shorter =
        |path: &&PathBuf| decode::read(path).map(|image| image.width().min(image.height()) as usize);
    let mut sizes =
        all.iter().step_by(all.len().div_ceil(MEASURED)).map(shorter).collect::<Result<Vec<_>>>()?;
    sizes.sort_unstable();
    Ok(sizes[sizes.len() / 2])
}

fn prepare(
    model: Classifier,
    root: &Path,
    classes: &Classes,
    start: Start,
    asked: Option<usize>,
) -> Result<Preparation> {
    let (names, size) = match start {
        Start::Prepared(known) => match known.images() {
            Some(transform) => (known.classes().into(), transform.size),
            None => {
                return Err(bad(root, "these are images, but the model was trained on a table or arrays"));
            }
        },
        Start::Plain if !model.is_resnet() => {
            return Err(bad(root, "these are images, but the weights do not say how they take any"));
        }
        _ if classes.len() < 2 => {
            let only = name_of(&classes[0].0);
            return Err(bad(
                root,
                format_args!(
                    "the only class is {only:?}; name the folder that has a subfolder for each class"
                ),
            ));
        }
        start => {
            let size = match start {
                Start::Plain => PUBLISHED_SIZE,
                // Below 64, a ResNet's last stage has one pixel.
                _ if model.is_resnet() => usual_size(classes)?.clamp(64, PUBLISHED_SIZE),
                _ => usual_size(classes)?.clamp(4, 64),
            };
            (Vec::from_iter(classes.iter().map(|(folder, _)| name_of(folder))), size)
        }
    };
    let mut transform = ImageTransform::imagenet(asked.unwrap_or(size));
    if !model.is_resnet() {
        transform.crop = 1.0;
    }
    Ok(Preparation::of_images(transform, &names))
}

pub(super) fn recipe(
    model: Classifier,
    root: &Path,
    params: &Params,
    init: Option<Weights>,
    arguments: &Arguments,
) -> Result<Recipe<3>> {
    let (Cropping { image_size, no_augment }, (classes, held_out)) =
        (&arguments.cropping, folder::labelled(root)?);
    let start = Start::find(init.as_ref(), arguments.saving.resumed_settings()?.as_ref())?;
    let preparation = prepare(model, root, &classes, start, image_size.map(usize::from))?;
    let transform = preparation.images().expect("it is of images");
    let samples = label(classes, &preparation)?;
    let [train, held_out] = match held_out {
        Some(held_out) => [samples, label(held_out, &preparation)?],
        None => hold_out(&samples)?,
    };

    let forward = model.build(params, &preparation.sample_shape(), preparation.outputs(), None)?;
    match &init {
        Some(weights) if weights.preparation().is_none() => params.load_except(weights, &["fc"])?,
        Some(weights) => params.load(weights)?,
        None => {}
    }

    let counts = [train.len(), held_out.len(), preparation.outputs()];
    let batch = model.batch(
        arguments.batch,
        (train.len() / 8).clamp(8, 64),
        train.len(),
        &preparation.sample_shape(),
    )?;
    let are_whole = model.is_resnet() && !no_augment;
    let train = Images { samples: train, transform, are_whole }.loader(batch)?;
    let (epoch_steps, held_out) =
        (train.steps_per_epoch(), Images { samples: held_out, transform, are_whole: false });
    let (lr, epochs, enough) = if init.is_some() { (5e-4, 5, 100u64) } else { (1e-3, 15, 300) };
    let steps =
        arguments.steps(epoch_steps).unwrap_or(epoch_steps * enough.div_ceil(epoch_steps).max(epochs));
    let adamw = AdamW::new(params)
        .lr(arguments.lr.unwrap_or(lr))
        .weight_decay(0.05)
        .group(Group::new(|param| param.shape().len() < 2).weight_decay(0.0))
        .schedule(Schedule::cosine(steps).warmup(steps / 10));
    if hotloop::parallel::rank() == 0 {
        let ([train, held_out, classes], size) = (counts, transform.size);
        log::info!(
            "{train} images of {classes} classes, and {held_out} held out: {steps} steps of {batch} at {size} x {size}"
        );
    }

    // A broken file among those that train shows in the first epoch. One of these would only after the last.
    if steps > 0 {
        held_out.clone().centres(batch)?.try_for_each(|batch| batch.map(drop))?;
    }
    let inputs = Box::new(move |[pixels, _, aspects]: [&Tensor; 3]| match are_whole {
        true => transform.augment(pixels, aspects),
        false => transform.normalise(pixels),
    });
    let (held_out, preparation) = (Box::new(held_out.centres(batch)?), Some(preparation));
    Ok(Recipe { inputs, forward, adamw, steps, train, held_out, goal: Goal::Class, preparation })
}
