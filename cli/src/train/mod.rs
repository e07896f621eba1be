//! `hotloop train`: its options, and the recipes of the reference models.

mod decay;
mod evaluate;
mod fit;
mod images;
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
use hotloop::sparse::Sparsity;
use hotloop::{AdamW, Error, ErrorKind, Params, Result, Run, Step, Tensor, Weights};

use crate::images::folder::holds_images;
use crate::model::{Classifier, Forward, LanguageModel, name, read_weights};
use crate::options::{Options, StateName, not_negative};
use crate::output::wrong_usage;
use crate::progress::Unit;

#[derive(clap::Args)]
pub struct Arguments {
    /// A reference model with random weights (mlp, cnn, resnet18, resnet50, gpt-mini, gpt2), or a published language model: its folder, or its name on the Hugging Face Hub [default: mlp; resnet18 for images]
    #[arg(long, value_parser = model_name)]
    model: Option<ModelName>,
    /// A CSV, TSV, .npz or .npy file, a folder of IDX files, or a folder of images with a subfolder for each class [default: the bundled digits]; for a GPT, text or tokens; for a published model, text or JSON lines
    #[arg(long, value_name = "PATH", required_if_eq_any = [("model", "gpt-mini"), ("model", "gpt2"), ("model", "resnet18"), ("model", "resnet50")])]
    data: Option<PathBuf>,
    /// A table's column of labels: its heading, or its number from 1 [default: label]
    #[arg(long, value_name = "COLUMN", requires = "data")]
    label: Option<String>,
    /// Whether the labels are classes or a quantity [default: what they plainly are]
    #[arg(long, requires = "data")]
    task: Option<TaskName>,
    /// Weights to start from: a safetensors file, or a folder with one; a published ResNet gets a new head
    #[arg(long, value_name = "PATH")]
    init: Option<PathBuf>,
    /// Passes over the data [default: 5, or more for small data; 15 on the bundled digits, and on images without --init; 1 to 3 for a published model]
    #[arg(long, value_name = "N")]
    epochs: Option<u32>,
    /// Updates to make, in place of --epochs; 0 only evaluates [default for a GPT: 600]
    #[arg(long, value_name = "N", conflicts_with = "epochs")]
    pub steps: Option<u64>,
    /// Samples or rows in an update [default: 256, or less for small data; 64 for images, the bundled digits and gpt-mini; 16 for gpt2; up to 8192 tokens a worker for a published model]
    #[arg(long, value_name = "N")]
    batch: Option<NonZeroUsize>,
    /// The highest learning rate, from which it falls along a cosine [default: 0.001; 0.003 for a table; 0.0005 for images with --init; for a published model 0.00003, or 0.0004 with LoRA]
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
    cropping: images::Cropping,
    #[command(flatten)]
    tuning: published::Tuning,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Model {
    Mlp,
    Cnn,
    Resnet18,
    Resnet50,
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
            "expected mlp, cnn, resnet18, resnet50, gpt-mini or gpt2, a model's folder, or its name on the Hub as owner/model",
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
    /// The folder of images to train on, if that is what the data is.
    fn images(&self) -> Option<&Path> {
        self.data.as_deref().filter(|path| match self.model {
            Some(ModelName::Reference(Model::Resnet18 | Model::Resnet50)) => true,
            Some(ModelName::Reference(Model::Mlp | Model::Cnn)) | None => holds_images(path),
            _ => false,
        })
    }

    fn model(&self) -> ModelName {
        let default = || if self.images().is_some() { Model::Resnet18 } else { Model::Mlp };
        self.model.clone().unwrap_or_else(|| ModelName::Reference(default()))
    }

    /// The highest learning rate of a reference model.
    fn reference_lr(&self) -> f64 {
        self.lr.unwrap_or(1e-3)
    }

    /// The updates that were asked for, if any were.
    fn steps(&self, epoch_steps: u64) -> Option<u64> {
        self.steps.or(self.epochs.map(|epochs| epoch_steps.saturating_mul(epochs.into())))
    }
}

type Inputs<const N: usize> = Box<dyn Fn([&Tensor; N]) -> Result<Tensor> + Send + Sync>;

/// A model with its data and its optimizer.
struct Recipe<const N: usize = 2> {
    /// Makes the model's inputs of a training batch, whose second field is the labels.
    inputs: Inputs<N>,
    forward: Forward,
    adamw: AdamW,
    steps: u64,
    train: Loader<N>,
    held_out: Batches,
    goal: Goal,
    preparation: Option<Preparation>,
}

impl Recipe {
    fn first_field() -> Inputs<2> {
        Box::new(|[inputs, _]| Ok(inputs.clone()))
    }
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let (options, model, has_images) = (&arguments.options, &arguments.model(), arguments.images().is_some());
    let is_regression = matches!(arguments.task, Some(TaskName::Regress));
    match model {
        _ if has_images && (arguments.label.is_some() || is_regression || options.sparse.is_some()) => {
            wrong_usage(
                "--label, --task regress and --sparse are not for images, whose classes are their folders",
            )
        }
        _ if !has_images && arguments.cropping != Default::default() => {
            wrong_usage("--image-size and --no-augment are for a folder of images")
        }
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
    let options = &arguments.options;
    let (params, init) =
        (options.params(StateName::F32)?, arguments.init.as_ref().map(read_weights).transpose()?);
    let sparsity = options.sparsity();
    let sparsity = sparsity.as_ref();
    let classifier = match model {
        Model::Mlp => Classifier::Mlp,
        Model::Cnn => Classifier::Cnn,
        Model::Resnet18 => Classifier::Resnet18,
        Model::Resnet50 => Classifier::Resnet50,
        Model::GptMini | Model::Gpt2 => {
            let size = if matches!(model, Model::Gpt2) { LanguageModel::GPT2 } else { LanguageModel::MINI };
            return follow(
                text::recipe(size, &params, init, sparsity, arguments)?,
                model,
                &params,
                sparsity,
                arguments,
            );
        }
    };
    if let Some(weights) = &init {
        check_kind(weights, model)?;
    }
    match arguments.images() {
        Some(root) => follow(
            images::recipe(classifier, root, &params, init, arguments)?,
            model,
            &params,
            None,
            arguments,
        ),
        None => follow(
            samples::recipe(classifier, &params, init, sparsity, arguments)?,
            model,
            &params,
            sparsity,
            arguments,
        ),
    }
}

/// Weights of another reference model would otherwise bring a list of all their tensors.
fn check_kind(weights: &Weights, model: Model) -> Result<()> {
    let own = match Classifier::of(weights) {
        Some(Classifier::Mlp | Classifier::SmallMlp) => Model::Mlp,
        Some(Classifier::Cnn) => Model::Cnn,
        Some(Classifier::Resnet18) => Model::Resnet18,
        Some(Classifier::Resnet50) => Model::Resnet50,
        None => model,
    };
    let problem =
        format!("{}: the weights are not for {}; try --model {}", weights.source(), name(model), name(own));
    if own == model { Ok(()) } else { Err(Error::new(ErrorKind::Data, problem)) }
}

fn follow<const N: usize>(
    Recipe { inputs, forward, adamw, steps, train, held_out, goal, preparation }: Recipe<N>,
    model: Model,
    params: &Params,
    sparsity: Option<&Sparsity>,
    arguments: &Arguments,
) -> Result<ExitCode> {
    let plan =
        Plan { steps, epoch_steps: train.steps_per_epoch(), unit: Unit::Samples, metrics: goal.metrics() };
    let mut run = Run::of(params, &adamw).data(train).steps(steps).setting("model", name(model));
    run = preparation.iter().fold(run, Builder::preparation);
    let dense_steps = arguments.dense_steps.unwrap_or(0);
    if let Some(when) = arguments.options.sparse {
        run = run.setting("sparse", name(when)).setting("dense steps", dense_steps);
    }
    let on_step = |step: u64| {
        sparsity.iter().for_each(|sparsity| sparsity.set_dense(step > steps.saturating_sub(dense_steps)))
    };
    let mut step = Step::new(|batch: [&Tensor; N]| {
        let loss = goal.loss(&forward(&inputs(batch)?)?, batch[1])?;
        adamw.update(loss.backward()?)?;
        Ok(loss)
    });
    let update = move |run: &mut Run| {
        let batch = run.fields::<N>()?;
        Ok((batch[0].shape()[0], step.run(batch)?))
    };
    fit(arguments, run, params, plan, on_step, update, || goal.evaluate(&forward, held_out))
}
