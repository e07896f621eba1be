//! `hotloop train`: its options, and the recipes of the reference models.

mod decay;
mod evaluate;
mod fit;
mod published;
mod samples;
mod saving;
mod text;

use std::fmt;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::ValueEnum;
use evaluate::{Batches, Goal};
use fit::{Plan, Score, fit};
use hotloop::data::{Loader, Preparation, Task};
use hotloop::run::Builder;
use hotloop::{AdamW, Params, Result, Run, Step, Weights};

use crate::model::{Classifier, Forward, LanguageModel, name};
use crate::options::{Options, not_negative};
use crate::output::wrong_usage;
use crate::progress::Unit;

#[derive(clap::Args)]
pub struct Arguments {
    /// A reference model with random weights (mlp, cnn, gpt-mini, gpt2), or a published language model: its folder, or its name on the Hugging Face Hub
    #[arg(long, default_value = "mlp", value_parser = model_name)]
    model: ModelName,
    /// A CSV, TSV, .npz or .npy file, or a folder of IDX files [default: the bundled digits]; for a GPT, text or tokens; for a published model, text or JSON lines
    #[arg(long, value_name = "PATH", required_if_eq_any = [("model", "gpt-mini"), ("model", "gpt2")])]
    data: Option<PathBuf>,
    /// A table's column of labels: its heading, or its number from 1 [default: label]
    #[arg(long, value_name = "COLUMN", requires = "data")]
    label: Option<String>,
    /// Whether the labels are classes or a quantity [default: what they plainly are]
    #[arg(long, requires = "data")]
    task: Option<TaskName>,
    /// A safetensors file of weights to start from
    #[arg(long, value_name = "FILE")]
    init: Option<PathBuf>,
    /// Passes over the data [default: 5, or more for small data; 15 on the bundled digits; 1 to 3 for a published model]
    #[arg(long, value_name = "N")]
    epochs: Option<u32>,
    /// Updates to make, in place of --epochs; 0 only evaluates [default for a GPT: 600]
    #[arg(long, value_name = "N", conflicts_with = "epochs")]
    pub steps: Option<u64>,
    /// Samples or rows in an update [default: 256, or less for small data; 64 on the bundled digits and for gpt-mini; 16 for gpt2; up to 8192 tokens a worker for a published model]
    #[arg(long, value_name = "N")]
    batch: Option<NonZeroUsize>,
    /// The highest learning rate, from which it falls along a cosine [default: 0.001; 0.003 for a table; for a published model 0.00003, or 0.0004 with LoRA]
    #[arg(long, value_name = "X", value_parser = not_negative)]
    lr: Option<f64>,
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
    #[command(flatten)]
    tuning: published::Tuning,
}

#[derive(Clone, Copy, ValueEnum)]
enum Model {
    Mlp,
    Cnn,
    GptMini,
    Gpt2,
}

#[derive(Clone, Copy, ValueEnum)]
enum TaskName {
    Classify,
    Regress,
}

impl From<TaskName> for Task {
    fn from(name: TaskName) -> Task {
        match name {
            TaskName::Classify => Task::Classify,
            TaskName::Regress => Task::Regress,
        }
    }
}

#[derive(Clone)]
enum ModelName {
    Reference(Model),
    /// A folder, or a name on the Hub.
    Published(PathBuf),
}

fn model_name(text: &str) -> Result<ModelName, &'static str> {
    match Model::from_str(text, false) {
        Ok(model) => Ok(ModelName::Reference(model)),
        Err(_) if text.contains('/') || Path::new(text).exists() => Ok(ModelName::Published(text.into())),
        Err(_) => Err(
            "expected mlp, cnn, gpt-mini or gpt2, a model's folder, or its name on the Hub as owner/model",
        ),
    }
}

impl fmt::Display for ModelName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            ModelName::Reference(model) => f.write_str(&name(*model)),
            ModelName::Published(path) => path.display().fmt(f),
        }
    }
}

impl Arguments {
    /// The highest learning rate of a reference model.
    fn reference_lr(&self) -> f64 {
        self.lr.unwrap_or(1e-3)
    }

    /// The updates that were asked for, if any were.
    fn steps(&self, epoch_steps: u64) -> Option<u64> {
        self.steps.or(self.epochs.map(|epochs| epoch_steps.saturating_mul(epochs.into())))
    }
}

/// A model with its data and its optimizer.
struct Recipe {
    forward: Forward,
    adamw: AdamW,
    steps: u64,
    train: Loader,
    held_out: Batches,
    goal: Goal,
    preparation: Option<Preparation>,
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let (options, model) = (&arguments.options, &arguments.model);
    match model {
        ModelName::Reference(Model::GptMini | Model::Gpt2) | ModelName::Published(_)
            if arguments.task.is_some() =>
        {
            wrong_usage("--task is not for a language model")
        }
        ModelName::Reference(_) if arguments.tuning != Default::default() || options.base.is_some() => {
            wrong_usage(format_args!(
                "{model} starts from random weights; --lora, --adapter, --base, --context, --validation, --micro-batch and \
             --recompute are for a model's folder, or a name on the Hub such as openai-community/gpt2"
            ))
        }
        ModelName::Reference(model) => options.on_workers(arguments.seed, || train(*model, arguments)),
        ModelName::Published(_)
            if arguments.label.is_some() || arguments.init.is_some() || options.sparse.is_some() =>
        {
            wrong_usage("--label, --init and --sparse are only for the reference models")
        }
        ModelName::Published(_) if options.base.is_some() && !arguments.tuning.is_of_adapter() => {
            wrong_usage("--base needs --lora or --adapter: without them all weights train")
        }
        ModelName::Published(name) => match &arguments.data {
            Some(data) => published::run(name, data, arguments),
            None => wrong_usage("a language model needs --data: text, or JSON lines"),
        },
    }
}

/// One worker's part.
fn train(model: Model, arguments: &Arguments) -> Result<ExitCode> {
    let (options, precision) = (&arguments.options, arguments.options.precision()?);
    let (params, init) = (Params::new(precision), arguments.init.as_ref().map(Weights::read).transpose()?);
    let sparsity = options.sparsity();
    let Recipe { forward, adamw, steps, train, held_out, goal, preparation } = match model {
        Model::Mlp => samples::recipe(Classifier::Mlp, &params, init, sparsity.as_ref(), arguments),
        Model::Cnn => samples::recipe(Classifier::Cnn, &params, init, sparsity.as_ref(), arguments),
        Model::GptMini => text::recipe(LanguageModel::MINI, &params, init, sparsity.as_ref(), arguments),
        Model::Gpt2 => text::recipe(LanguageModel::GPT2, &params, init, sparsity.as_ref(), arguments),
    }?;

    let plan =
        Plan { steps, epoch_steps: train.steps_per_epoch(), unit: Unit::Samples, metrics: goal.metrics() };
    let mut run = Run::of(&params, &adamw).data(train).steps(steps).setting("model", name(model));
    run = preparation.iter().fold(run, Builder::preparation);
    let dense_steps = arguments.dense_steps.unwrap_or(0);
    if let Some(when) = options.sparse {
        run = run.setting("sparse", name(when)).setting("dense steps", dense_steps);
    }
    let on_step = |step: u64| {
        sparsity.iter().for_each(|sparsity| sparsity.set_dense(step > steps.saturating_sub(dense_steps)))
    };
    let mut step = Step::new(|[inputs, labels]| {
        let loss = goal.loss(&forward(inputs)?, labels)?;
        adamw.update(loss.backward()?)?;
        Ok(loss)
    });
    let update = move |run: &mut Run| {
        let batch = run.batch()?;
        Ok((batch[0].shape()[0], step.run(batch)?))
    };
    fit(arguments, run, &params, plan, on_step, update, || goal.evaluate(&forward, held_out))
}
