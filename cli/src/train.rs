//! `hotloop train`.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Instant;

use clap::ValueEnum;
use hotloop::data::{self, Dataset, Split};
use hotloop::models::{Cnn, Mlp};
use hotloop::optim::Schedule;
use hotloop::{AdamW, CrossEntropy, Error, ErrorKind, Params, Result, Step, Tensor, Worker};
use serde_json::json;

use crate::options::Options;
use crate::output::{median, print};
use crate::progress::Progress;

#[derive(clap::Args)]
pub struct Arguments {
    /// The model to train
    #[arg(long, default_value = "mlp")]
    model: Model,
    /// A folder of IDX files, such as Fashion-MNIST [default: the bundled digits]
    #[arg(long, value_name = "PATH")]
    data: Option<PathBuf>,
    /// Passes over the data [default: 5; 15 on the bundled digits]
    #[arg(long, value_name = "N")]
    epochs: Option<u32>,
    /// Updates to make, in place of --epochs; 0 only evaluates
    #[arg(long, value_name = "N", conflicts_with = "epochs")]
    steps: Option<u64>,
    /// Samples in a batch [default: 256; 64 on the bundled digits]
    #[arg(long, value_name = "N")]
    batch: Option<NonZeroUsize>,
    /// The learning rate, which falls to 0 along a cosine
    #[arg(long, value_name = "X", default_value_t = 1e-3, value_parser = learning_rate)]
    lr: f64,
    /// Sets the initial weights and the order of the samples
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    #[command(flatten)]
    options: Options,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Model {
    /// Two hidden layers of 1024
    Mlp,
    /// Two convolutions with batch norm and max pooling, and a hidden layer of 128
    Cnn,
}

/// A model's forward pass, from a batch of inputs to logits.
pub type Forward = Box<dyn Fn(&Tensor) -> Result<Tensor> + Send + Sync>;

impl Model {
    pub fn build(self, params: &Params, sample_shape: &[usize], classes: usize) -> Result<Forward> {
        match self {
            Model::Mlp => {
                let mlp = Mlp::new(params.clone(), &[sample_shape.iter().product(), 1024, 1024, classes])?;
                Ok(Box::new(move |inputs| mlp.forward(inputs)))
            }
            Model::Cnn => {
                let cnn = Cnn::new(params.clone(), sample_shape, classes)?;
                Ok(Box::new(move |inputs| cnn.forward(inputs)))
            }
        }
    }
}

fn learning_rate(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|lr: &f64| lr.is_finite() && *lr >= 0.0)
        .ok_or("expected a number that is not negative")
}

/// One more than the largest label.
fn count_classes(data: &Split) -> Result<usize> {
    let mut classes = 0;
    for (part, name) in [(&data.train, "training"), (&data.test, "test")] {
        let labels = part.labels().to_vec::<i64>()?;
        if let Some(sample) = labels.iter().position(|&label| label < 0) {
            return Err(Error::new(
                ErrorKind::Data,
                format!("{name} sample {sample} has the negative label {}", labels[sample]),
            ));
        }
        let largest = labels
            .into_iter()
            .max()
            .ok_or_else(|| Error::new(ErrorKind::Data, format!("there are no {name} samples")))?;
        classes = classes.max(largest as usize + 1);
    }
    Ok(classes)
}

/// The mean loss and the accuracy.
fn evaluate(forward: &Forward, data: &Dataset, batch: usize) -> Result<(f64, f64)> {
    let (_evaluating, _untracked) = (hotloop::eval_mode(), hotloop::no_grad());
    let mut step = Step::new(|[inputs, labels]| {
        let logits = forward(inputs)?;
        Ok((CrossEntropy::new().each(&logits, labels)?.sum()?, logits.argmax(-1)?.eq(labels)?.sum()?))
    });
    let (mut loss, mut right) = (0.0, 0);
    for batch in data.batches(batch) {
        let sums = step.run(batch?)?;
        loss += f64::from(sums.0.item::<f32>()?);
        right += sums.1.item::<i64>()?;
    }
    Ok((loss / data.len() as f64, right as f64 / data.len() as f64))
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let options = &arguments.options;
    let (_worker, precision) = (options.bind(arguments.seed)?, options.precision()?);
    let (data, epochs, batch) = match &arguments.data {
        Some(path) => (data::load(path)?, 5, 256),
        None => (data::digits()?, 15, 64),
    };
    let batch = arguments.batch.map_or(batch, usize::from);
    let (params, epoch_steps) = (Params::new(precision), data.train.len().div_ceil(batch) as u64);
    let steps =
        arguments.steps.unwrap_or(epoch_steps.saturating_mul(arguments.epochs.unwrap_or(epochs).into()));

    let forward = arguments.model.build(&params, data.train.sample_shape(), count_classes(&data)?)?;
    let adamw = AdamW::new(&params).lr(arguments.lr).schedule(Schedule::cosine(steps));
    let mut step = Step::new(|[inputs, labels]| {
        let loss = forward(inputs)?.cross_entropy(labels)?;
        adamw.update(loss.backward()?)?;
        Ok(loss)
    });

    let (started, mut progress, mut epoch_times) = (Instant::now(), Progress::new(steps), Vec::new());
    for done in (0..steps).step_by(epoch_steps as usize) {
        let epoch_started = Instant::now();
        for batch in data.train.shuffled(batch).take((steps - done) as usize) {
            let batch = batch?;
            progress.advance(&step.run(batch.each_ref())?, batch[0].shape()[0])?;
        }
        Worker::synchronize()?;
        // The first epoch also records the step and uploads the data.
        if done > 0 && steps - done >= epoch_steps {
            epoch_times.push(epoch_started.elapsed().as_secs_f64() * 1e3);
        }
    }
    drop(progress);
    let seconds = started.elapsed().as_secs_f64();

    let ((loss, accuracy), device) = (evaluate(&forward, &data.test, batch)?, options.device);
    if !options.json {
        return print(format_args!(
            "{steps} steps on {device} in {precision} took {seconds:.2} s: held-out loss {loss:.4}, accuracy {accuracy:.4}"
        ));
    }
    print(json!({
        "model": arguments.model.to_possible_value().map(|value| value.get_name().to_owned()),
        "device": device.to_string(),
        "workers": 1,
        "precision": precision.to_string(),
        "steps": steps,
        "loss": loss,
        "accuracy": accuracy,
        "train_s": seconds,
        "epoch_steps": epoch_steps,
        "epoch_ms": median(epoch_times),
    }))
}
