//! Fine-tuning a published language model.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::ValueEnum;
use hotloop::data::Loader;
use hotloop::optim::Schedule;
use hotloop::{AdamW, DType, Error, ErrorKind, Params, Result, Run, Worker, parallel};
use hotloop_lm::{Config, Documents, Folder, LoraConfig, Model, Rows, Tokenizer, Trainer, mean_loss};

use super::{Arguments, Plan, Score, fit};
use crate::model::{GPT_CLIP, name};
use crate::options::{BaseName, StateName};
use crate::progress::Unit;

/// The default context is the power of two within these that takes the longest document.
const CONTEXTS: [usize; 2] = [256, 2048];
/// The default batch has this many tokens for each worker, or fewer so that an epoch has this many updates.
const BATCH_TOKENS: usize = 8192;
const LEAST_EPOCH_STEPS: usize = 32;
/// By default, epochs are added until there are this many updates, up to this many epochs.
const ENOUGH_STEPS: u64 = 300;
const MOST_EPOCHS: u64 = 3;
/// The default learning rates of LoRA and of all weights.
const RATES: [f64; 2] = [4e-4, 3e-5];

#[derive(clap::Args, Default, PartialEq)]
#[command(next_help_heading = "For a published language model")]
pub struct Tuning {
    /// Trains only a new LoRA adapter of this rank, on every projection of every block
    #[arg(long, value_name = "RANK")]
    lora: Option<NonZeroUsize>,
    /// Trains only this LoRA adapter further
    #[arg(long, value_name = "FOLDER", conflicts_with = "lora")]
    adapter: Option<PathBuf>,
    /// Tokens in a row [default: enough for the longest document, from 256 to 2048]
    #[arg(long, value_name = "N")]
    context: Option<NonZeroUsize>,
    /// The data to report the loss on [default: a part of --data, which is then not trained on]
    #[arg(long, value_name = "PATH")]
    validation: Option<PathBuf>,
    /// Rows that pass through the model at once; fewer take less memory [default: 8192 tokens, 4096 for a wide model, 2048 on a CPU]
    #[arg(long, value_name = "N")]
    micro_batch: Option<NonZeroUsize>,
    /// Computes each block's activations again in the backward pass, even where they would fit
    #[arg(long)]
    recompute: bool,
}

impl Tuning {
    pub fn is_of_adapter(&self) -> bool {
        self.lora.is_some() || self.adapter.is_some()
    }
}

/// What all workers of the process share.
struct Inputs {
    folder: Folder,
    adapter: Option<Folder>,
    context: usize,
    train: Rows,
    held_out: Rows,
}

fn prepare(name: &Path, data: &Path, arguments: &Arguments) -> Result<Inputs> {
    let (tuning, invalid) =
        (&arguments.tuning, |problem: String| Err(Error::new(ErrorKind::Invalid, problem)));
    // A slip in these should not wait for a download.
    for path in [data].into_iter().chain(tuning.validation.as_deref()) {
        std::fs::metadata(path).map_err(|cause| Error::io(path, &cause))?;
    }
    let (folder, adapter) = (Folder::find(name)?, tuning.adapter.as_ref().map(Folder::find).transpose()?);
    let most = Config::read(&folder)?.context;
    if let Some(context) = tuning.context.filter(|context| context.get() > most) {
        return invalid(format!("--context is {context}, and the model's context is only {most}"));
    }
    if let Some(out) = arguments.saving.out() {
        // A run that has checkpoints there wrote the rest itself, unless the rest is what it starts from.
        let is_input = [&folder].into_iter().chain(&adapter).any(|own| own.is_at(out));
        if let Err(taken) = Folder::check_vacant(out)
            && (is_input || !Run::has_checkpoint(out)?)
        {
            return Err(taken);
        }
    }
    let tokenizer = Tokenizer::read(&folder)?;
    let validation = tuning.validation.as_ref().map(|path| Documents::read(path, &tokenizer)).transpose()?;
    let documents = Documents::read(data, &tokenizer)?;
    let [train, held_out] = match validation {
        Some(validation) => [documents, validation],
        None => documents.hold_out()?,
    };
    let fitting =
        train.longest().max(held_out.longest()).next_power_of_two().clamp(CONTEXTS[0], CONTEXTS[1]).min(most);
    let context = tuning.context.map_or(fitting, usize::from);
    Ok(Inputs { folder, adapter, context, train: train.pack(context)?, held_out: held_out.pack(context)? })
}

pub fn run(name: &Path, data: &Path, arguments: &Arguments) -> Result<ExitCode> {
    let inputs = prepare(name, data, arguments)?;
    arguments.options.on_workers(arguments.seed, || train(&inputs, arguments))
}

/// As asked for, or as in the run that is resumed, or else the default.
fn base_name(folder: &Folder, params: &Params, arguments: &Arguments) -> Result<Option<BaseName>> {
    let Some(saved) = arguments.saving.resumed_settings()? else {
        return Ok(arguments.options.base_name(Config::read(folder)?.width));
    };
    let saved = saved.get("--base").and_then(|name| BaseName::from_str(name, false).ok());
    Ok(match (arguments.options.base, saved) {
        // That is how the run has stored it anyway.
        (Some(BaseName::Bf16), None) if params.precision().dtype() == DType::Bf16 => None,
        (asked, saved) => asked.or(saved),
    })
}

/// One worker's part.
fn train(
    Inputs { folder, adapter, context, train, held_out }: &Inputs,
    arguments: &Arguments,
) -> Result<ExitCode> {
    let (tuning, params) = (&arguments.tuning, arguments.options.params(StateName::F32)?);
    let mut model = Model::open(folder).recompute(tuning.recompute);
    model = tuning.lora.iter().fold(model, |model, rank| model.lora(LoraConfig::new(rank.get())));
    model = adapter.iter().fold(model, |model, adapter| model.adapter(adapter));
    let mut base = None;
    if tuning.is_of_adapter() {
        base = base_name(folder, &params, arguments)?;
        model = model.base(BaseName::storage(base));
    }
    let model = model.build(&params)?;

    let (ranks, rows_of) = (parallel::ranks(), |tokens: usize| (tokens / context).max(1));
    let batch = (train.count() / LEAST_EPOCH_STEPS).clamp(ranks, ranks * rows_of(BATCH_TOKENS));
    let batch = arguments.batch.map_or(batch, usize::from);
    let at_once = match (Worker::device().is_cuda(), model.config().width) {
        (false, _) => 2048,
        (true, ..=2560) => 8192,
        (true, _) => 4096,
    };
    let most_rows = batch.min(train.count().max(held_out.count())).div_ceil(ranks);
    let micro_batch = tuning.micro_batch.map_or(rows_of(at_once), usize::from).min(most_rows);
    let loader = Loader::from_source(train.clone(), batch)?;
    let epoch_steps = loader.steps_per_epoch();
    let steps = arguments
        .steps(epoch_steps)
        .unwrap_or(epoch_steps * ENOUGH_STEPS.div_ceil(epoch_steps).min(MOST_EPOCHS));
    let lr = arguments.lr.unwrap_or(RATES[usize::from(!tuning.is_of_adapter())]);
    let schedule = Schedule::cosine(steps).warmup((steps / 20).min(100)).floor(0.1);
    let adamw = AdamW::new(&params).lr(lr).weight_decay(0.0).schedule(schedule).clip_norm(GPT_CLIP);

    let tokens_per_row = train.tokens() as f64 / train.count() as f64;
    if parallel::rank() == 0 {
        let (tokens, rows, full) = (train.tokens(), train.count(), 100.0 * tokens_per_row / *context as f64);
        log::info!(
            "{tokens} tokens in {rows} rows of {context}, {full:.0}% full: {steps} steps of {batch} rows at a rate of {lr}"
        );
    }
    let saved = model.clone();
    let run = Run::of(&params, &adamw).data(loader).steps(steps).export(move |out| saved.save(out));
    let run = model.lora().iter().fold(run, |run, lora| run.setting("lora", lora));
    let run = base.into_iter().fold(run, |run, base| run.setting("--base", name(base)));
    let run = model
        .config()
        .settings()
        .fold(run, |run, (key, value)| run.setting(&format!("config.json's {key}"), value));
    let run = run.rounding_setting("--micro-batch", micro_batch);
    // A frozen matrix needs no gradient of its own, which is a third of the work.
    let flops = (if tuning.is_of_adapter() { 4.0 } else { 6.0 }) * model.config().matmul_weights() as f64;
    let unit = Unit::Tokens { per_sample: tokens_per_row, flops, dtype: params.precision().dtype() };

    let mut trainer = Trainer::new(&model, &adamw).micro_batch(micro_batch);
    let update = move |run: &mut Run| {
        let batch = run.fields()?;
        Ok((batch[0].size(0)?, trainer.update(batch)?))
    };
    let evaluate = || {
        // No more rows at once than have fitted in training.
        let mut loader = Loader::from_source(held_out.clone(), micro_batch * ranks)?.in_order();
        Ok(Score { loss: mean_loss(&model, loader.epoch())?, metrics: Vec::new() })
    };
    fit(arguments, run, &params, Plan { steps, epoch_steps, unit, metrics: &[] }, |_| (), update, evaluate)
}
