//! `hotloop train`: its options, and the loop that every recipe runs in.

mod samples;
mod saving;
mod text;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use clap::ValueEnum;
use hotloop::data::Loader;
use hotloop::parallel::{self, Reduction, all_reduce};
use hotloop::run::Stop;
use hotloop::{AdamW, CrossEntropy, Error, ErrorKind, Params, Result, Run, Step, Tensor, Weights, Worker};
use serde_json::json;

use crate::model::{Classifier, Forward, LanguageModel, name};
use crate::options::Options;
use crate::output::{median, print};
use crate::progress::Progress;

#[derive(clap::Args)]
pub struct Arguments {
    /// The model to train
    #[arg(long, default_value = "mlp")]
    model: Model,
    /// A CSV, TSV, .npz or .npy file, or a folder of IDX files [default: the bundled digits]; for a GPT, text or tokens
    #[arg(long, value_name = "PATH", required_if_eq_any = [("model", "gpt-mini"), ("model", "gpt2")])]
    data: Option<PathBuf>,
    /// A table's column of labels: its heading, or its number from 1 [default: label]
    #[arg(long, value_name = "COLUMN", requires = "data")]
    label: Option<String>,
    /// A safetensors file of weights to start from
    #[arg(long, value_name = "FILE")]
    init: Option<PathBuf>,
    /// Passes over the data [default: 5; 15 on the bundled digits]
    #[arg(long, value_name = "N")]
    epochs: Option<u32>,
    /// Updates to make, in place of --epochs; 0 only evaluates [default for a GPT: 600]
    #[arg(long, value_name = "N", conflicts_with = "epochs")]
    pub steps: Option<u64>,
    /// Samples in a batch [default: 256; 64 on the bundled digits and for gpt-mini; 16 for gpt2]
    #[arg(long, value_name = "N")]
    batch: Option<NonZeroUsize>,
    /// The highest learning rate, from which it falls along a cosine
    #[arg(long, value_name = "X", default_value_t = 1e-3, value_parser = learning_rate)]
    lr: f64,
    /// Sets the initial weights and the order of the samples
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Turns the sparse layers dense for this many steps at the end
    #[arg(long, value_name = "N", requires = "sparse")]
    dense_steps: Option<u64>,
    #[command(flatten)]
    saving: saving::Saving,
    #[command(flatten)]
    pub options: Options,
}

#[derive(Clone, Copy, ValueEnum)]
enum Model {
    /// Two hidden layers of 1024
    Mlp,
    /// Two convolutions with batch norm and max pooling, and a hidden layer of 128
    Cnn,
    /// A GPT of 6 layers and width 384, with a context of 256 bytes
    GptMini,
    /// GPT-2 with 124 million parameters
    Gpt2,
}

fn learning_rate(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|lr: &f64| lr.is_finite() && *lr >= 0.0)
        .ok_or("expected a number that is not negative")
}

impl Arguments {
    /// The updates that were asked for, if any were.
    fn steps(&self, epoch_steps: u64) -> Option<u64> {
        self.steps.or(self.epochs.map(|epochs| epoch_steps.saturating_mul(epochs.into())))
    }
}

type Batches = Box<dyn Iterator<Item = Result<[Tensor; 2]>>>;

/// A model with its data and its optimizer.
struct Recipe {
    forward: Forward,
    adamw: AdamW,
    steps: u64,
    train: Loader,
    held_out: Batches,
    is_classifier: bool,
}

/// The mean loss of all labels, and the share of them that is predicted.
fn evaluate(forward: &Forward, batches: Batches) -> Result<(f64, f64)> {
    let (_evaluating, _untracked) = (hotloop::eval_mode(), hotloop::no_grad());
    let mut step = Step::new(|[inputs, labels]| {
        let logits = forward(inputs)?;
        let loss = all_reduce(&CrossEntropy::new().each(&logits, labels)?.sum()?, Reduction::Sum)?;
        let counts = [logits.argmax(-1)?.eq(labels)?.sum()?, Tensor::from_slice(&[labels.len() as i64], [])?];
        Ok((loss, all_reduce(&Tensor::stack(&counts, 0)?, Reduction::Sum)?))
    });
    let (mut loss, mut right, mut count) = (0.0, 0, 0.0);
    for batch in batches {
        let sums = step.run(batch?)?;
        loss += f64::from(sums.0.item::<f32>()?);
        let counts = sums.1.to_vec::<i64>()?;
        (right, count) = (right + counts[0], count + counts[1] as f64);
    }
    Ok((loss / count, right as f64 / count))
}

/// Makes the updates, and returns the milliseconds of each whole epoch but the first, which also records
/// the step and uploads the data. `on_step` is told the number of the latest step, done or begun.
fn fit(
    run: &mut Run,
    forward: &Forward,
    adamw: &AdamW,
    [steps, epoch_steps]: [u64; 2],
    on_step: impl Fn(u64),
) -> Result<Vec<f64>> {
    let mut step = Step::new(|[inputs, labels]| {
        let loss = forward(inputs)?.cross_entropy(labels)?;
        adamw.update(loss.backward()?)?;
        Ok(loss)
    });
    let (mut progress, mut epoch_ends) = (Progress::new(run.step(), steps), Vec::new());
    on_step(run.step());
    while run.next_step()? {
        on_step(run.step());
        let batch = run.batch()?;
        run.log("loss", &step.run(batch.each_ref())?)?;
        progress.advance(run, batch[0].shape()[0]);
        if run.step().is_multiple_of(epoch_steps) {
            Worker::synchronize()?;
            epoch_ends.push(Instant::now());
        }
    }
    Ok(epoch_ends.windows(2).map(|ends| (ends[1] - ends[0]).as_secs_f64() * 1e3).collect())
}

/// Evaluates the held-out data, and logs its loss and, for a classifier, its accuracy.
fn score(
    run: &mut Run,
    forward: &Forward,
    held_out: Batches,
    is_classifier: bool,
) -> Result<(f64, Option<f64>)> {
    let (loss, accuracy) = evaluate(forward, held_out)?;
    let accuracy = is_classifier.then_some(accuracy);
    run.log_number("held_out_loss", loss)?;
    accuracy.map_or(Ok(()), |accuracy| run.log_number("held_out_accuracy", accuracy))?;
    if !loss.is_finite() {
        let problem = format!("the held-out loss is not finite after step {}", run.step());
        return Err(Error::new(ErrorKind::Data, problem));
    }
    Ok((loss, accuracy))
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    arguments.options.on_workers(arguments.seed, || train(arguments))
}

/// One worker's part.
fn train(arguments: &Arguments) -> Result<ExitCode> {
    let (options, precision) = (&arguments.options, arguments.options.precision()?);
    let (params, init) = (Params::new(precision), arguments.init.as_ref().map(Weights::read).transpose()?);
    let sparsity = options.sparsity();
    let Recipe { forward, adamw, steps, train, held_out, is_classifier } = match arguments.model {
        Model::Mlp => samples::recipe(Classifier::Mlp, &params, init, sparsity.as_ref(), arguments),
        Model::Cnn => samples::recipe(Classifier::Cnn, &params, init, sparsity.as_ref(), arguments),
        Model::GptMini => text::recipe(LanguageModel::MINI, &params, init, sparsity.as_ref(), arguments),
        Model::Gpt2 => text::recipe(LanguageModel::GPT2, &params, init, sparsity.as_ref(), arguments),
    }?;

    let epoch_steps = train.steps_per_epoch();
    let mut run = Run::of(&params, &adamw).data(train).steps(steps).setting("model", name(arguments.model));
    let dense_steps = arguments.dense_steps.unwrap_or(0);
    if let Some(when) = options.sparse {
        run = run.setting("sparse", name(when)).setting("dense steps", dense_steps);
    }
    let on_step = |step: u64| {
        sparsity.iter().for_each(|sparsity| sparsity.set_dense(step > steps.saturating_sub(dense_steps)))
    };
    let mut run = arguments.saving.apply(run).stop(Stop::on_signals()?).start()?;
    let (started, resumed_from) = (Instant::now(), run.resumed_from());
    let epoch_times = fit(&mut run, &forward, &adamw, [steps, epoch_steps], on_step)?;
    let (seconds, device) = (started.elapsed().as_secs_f64(), options.place());
    // Batch norm is evaluated with the statistics that are saved.
    parallel::broadcast_params(&params)?;
    let is_complete = run.step() == steps;
    // The weights are saved even if the evaluation fails.
    let scores = is_complete.then(|| score(&mut run, &forward, held_out, is_classifier)).transpose();
    // And the score is told even if a file cannot be written.
    let (ended, finished) = (run.outcome(), run.finish());
    let outcome = match ended {
        Some(outcome) if is_complete && scores.is_ok() => outcome,
        _ => finished.clone()?,
    };
    let exit_code = finished.map(|outcome| outcome.exit_code());
    let (loss, accuracy) = scores?.unzip();

    if parallel::rank() > 0 {
        return exit_code;
    }
    if options.json {
        let mut result = json!({
            "model": name(arguments.model),
            "device": options.devices(),
            "workers": parallel::ranks(),
            "precision": precision.to_string(),
            "steps": outcome.steps,
            "resumed_from": resumed_from,
            "stopped": outcome.stopped,
            "train_s": seconds,
            "epoch_steps": epoch_steps,
            "epoch_ms": median(epoch_times),
            "loss": loss,
        });
        if is_classifier {
            result["accuracy"] = accuracy.flatten().into();
        }
        print(result)?;
    } else if let Some(loss) = loss {
        let accuracy =
            accuracy.flatten().map_or(String::new(), |accuracy| format!(", accuracy {accuracy:.4}"));
        let steps =
            resumed_from.map_or(steps.to_string(), |from| format!("the last {} of {steps}", steps - from));
        print(format_args!(
            "{steps} steps on {device} in {precision} took {seconds:.2} s: held-out loss {loss:.4}{accuracy}"
        ))?;
    } else {
        print(format_args!(
            "stopped after {} of {steps} steps; {}",
            outcome.steps,
            arguments.saving.advice()
        ))?;
    }
    exit_code
}
