//! `hotloop bench`.

use std::num::NonZeroUsize;
use std::path::Path;
use std::time::{Duration, Instant};

use clap::ValueEnum;
use hotloop::hl::collective::{Communicator, Seat};
use hotloop::models::{Gpt, LstmClassifier};
use hotloop::parallel::{self, Reduction};
use hotloop::profile::Profiler;
use hotloop::{AdamW, DType, Error, ErrorKind, Event, Params, Pass, Result, Step, Switch, Tensor, Worker};
use serde_json::json;

use crate::model::{Classifier, Forward, GPT_CLIP, LanguageModel, gpt_forward, name};
use crate::options::{BaseName, Options, StateName};
use crate::output::{median, print};
use crate::published::Llama;
use crate::{convnext, encoders, llama, profile, published, recurrent, resnet, schedule};

const ROUNDS: usize = 5;
const LONG_ROUNDS: usize = 3;
/// A round has at least ten steps, and enough to last this long; fewer only if a step takes seconds.
const ROUND_SECONDS: f64 = 0.1;
/// A busy GPU slows down over seconds, as it nears its power limit. Times that are compared each start after this rest.
const REST: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Arguments {
    /// The workloads to time
    #[arg(required = true, value_name = "WORKLOAD")]
    workloads: Vec<Workload>,
    /// Passes of the step compiler to turn off
    #[arg(long, value_name = "PASS", value_delimiter = ',')]
    without: Vec<Pass>,
    /// Prints the step's operations before and after each pass, and times nothing
    #[arg(long, conflicts_with = "json")]
    explain: bool,
    /// Prints the calls that rank 0 of so many H100s would make, for bench/scaling.py, and times nothing
    #[arg(long, value_name = "RANKS", hide = true, conflicts_with = "explain")]
    schedule: Option<NonZeroUsize>,
    #[command(flatten)]
    options: Options,
}

#[derive(Clone, Copy, ValueEnum)]
enum Workload {
    /// 784-1024-1024-10 with ReLU, on a batch of 256
    Mlp,
    /// Two convolutions with batch norm and max pooling, on 256 images of 28 x 28
    Cnn,
    /// A GPT of 6 layers and width 384, on 64 sequences of 256 bytes
    GptMini,
    /// GPT-2 with 124 million parameters, on 16 sequences of 1024 tokens
    Gpt2,
    /// An embedding of 30000 x 128 and two LSTM layers of 256, on 64 sequences of 100
    Lstm,
    /// One GRU layer from 64 to 256, on 128 sequences of 64 steps
    Gru,
    /// gru, written as a loop over the time steps
    GruLoop,
    /// gpt-mini with a width of 432, on 64 sequences of 300 bytes
    GptOdd,
    /// A Llama-style model of 6 layers and width 768 in basic operations, on 16 sequences of 512 tokens
    Llama,
    /// ResNet-18, on 256 images of 3 x 32 x 32
    Resnet18,
    /// ResNet-50, on 64 images of 3 x 224 x 224
    Resnet50,
    /// ConvNeXt-T, on 64 images of 3 x 224 x 224
    Convnext,
    /// ViT-B/16, on 64 images of 3 x 224 x 224
    Vit,
    /// BERT-base with dropout, on 32 padded sequences of up to 128 tokens
    Bert,
    /// Llama-3.2-1B with all weights training, on 4 sequences of 2048 tokens
    #[value(name = "llama-1b")]
    Llama1b,
    /// Llama-3.2-1B, frozen, with LoRA of rank 16, on 4 sequences of 2048 tokens
    #[value(name = "lora-1b")]
    Lora1b,
    /// Llama-3.1-8B, frozen, with LoRA of rank 16, on 2 sequences of 2048 tokens
    #[value(name = "lora-8b")]
    Lora8b,
    /// Llama-3.1-8B with all weights training; a step is an update of 8 parts, each of 2 sequences of 2048 tokens
    #[value(name = "llama-8b")]
    Llama8b,
    /// Llama-3.2-1B, sampling 256 tokens after a prompt of 256; a step is one token
    #[value(name = "decode-1b")]
    Decode1b,
}

/// Random integers below `end`.
fn random_labels(shape: &[usize], end: usize) -> Result<Tensor> {
    Tensor::uniform(shape, 0.0, end as f64)?.cast(DType::I64)?.minimum(end as i64 - 1)
}

impl Workload {
    /// Those clip their gradients, and count tokens.
    fn is_language_model(self) -> bool {
        use Workload::*;
        matches!(self, GptMini | Gpt2 | GptOdd | Llama | Llama1b | Lora1b | Lora8b | Llama8b | Decode1b)
    }

    /// The parts of an update, and the state unless another is asked for.
    fn recipe(self) -> (usize, StateName) {
        if matches!(self, Workload::Llama8b) { (8, StateName::Bf16) } else { (1, StateName::F32) }
    }

    /// Fails if a flag would do nothing for the workload.
    fn check(self, arguments: &Arguments) -> Result<()> {
        use Workload::*;
        let problem = match (self, &arguments.options) {
            (_, options)
                if options.sparse.is_some() && !matches!(self, Mlp | Cnn | GptMini | Gpt2 | GptOdd) =>
            {
                "has no layer that --sparse applies to"
            }
            (_, options) if options.base.is_some() && !matches!(self, Lora1b | Lora8b | Decode1b) => {
                "has no frozen weights that --base applies to"
            }
            (Decode1b, options) if options.state.is_some() => "trains nothing that --state applies to",
            (Decode1b, _)
                if arguments.explain || arguments.schedule.is_some() || !arguments.without.is_empty() =>
            {
                "takes neither --explain nor --without"
            }
            _ => return Ok(()),
        };
        Err(Error::new(ErrorKind::Invalid, format!("{} {problem}", name(self))))
    }

    /// The model, and one batch of inputs and labels.
    fn build(self, params: &Params, options: &Options) -> Result<(Forward, [Tensor; 2])> {
        let sparsity = options.sparsity();
        let sparsity = sparsity.as_ref();
        let published = |size: Llama, is_frozen: bool, batch: usize| -> Result<(Forward, _)> {
            let base = is_frozen.then_some(BaseName::storage(options.base_name(size.config()?.width)));
            let model = size.build(params, base)?;
            let tokens = || random_labels(&[batch, published::CONTEXT], model.config().vocabulary);
            let batch = [tokens()?, tokens()?];
            Ok((Box::new(move |tokens| model.logits(tokens, None)), batch))
        };
        let photographs = || -> Result<_> {
            Ok([Tensor::normal([64, 3, 224, 224], 0.0, 1.0)?, random_labels(&[64], 1000)?])
        };
        let language = |LanguageModel { config, batch }| {
            let tokens = || random_labels(&[batch, config.context], config.vocabulary);
            Ok((gpt_forward(Gpt::new(params.clone(), config)?, sparsity)?, [tokens()?, tokens()?]))
        };
        match self {
            Workload::Llama1b => published(Llama::Small, false, 4),
            Workload::Lora1b => published(Llama::Small, true, 4),
            Workload::Lora8b => published(Llama::Large, true, 2),
            Workload::Llama8b => published(Llama::Large, false, 2),
            Workload::Decode1b => unreachable!("it has no training step"),
            Workload::GptMini => language(LanguageModel::MINI),
            Workload::Gpt2 => language(LanguageModel::GPT2),
            Workload::GptOdd => {
                let mut model = LanguageModel::MINI;
                (model.config.width, model.config.context) = (432, 300);
                language(model)
            }
            Workload::Llama => {
                let tokens = || random_labels(&[16, llama::CONTEXT], llama::VOCABULARY);
                Ok((llama::build(params)?, [tokens()?, tokens()?]))
            }
            Workload::Resnet18 => {
                let batch = [Tensor::normal([256, 3, 32, 32], 0.0, 1.0)?, random_labels(&[256], 10)?];
                Ok((resnet::build(params, 10)?, batch))
            }
            Workload::Resnet50 => {
                let batch = photographs()?;
                Ok((Classifier::Resnet50.build(params, &batch[0].shape()[1..], 1000, None)?, batch))
            }
            Workload::Convnext => {
                let batch = photographs()?;
                Ok((convnext::build(params, 1000)?, batch))
            }
            Workload::Vit => {
                let images = Tensor::normal([64, 3, encoders::IMAGE, encoders::IMAGE], 0.0, 1.0)?;
                Ok((encoders::vit(params)?, [images, random_labels(&[64], encoders::CLASSES)?]))
            }
            Workload::Bert => {
                // Token 0 is the padding, and the sequences have from 32 to 128 others.
                let lengths = random_labels(&[32, 1], 97)?.add(32)?;
                let tokens = random_labels(&[32, 128], encoders::VOCABULARY - 1)?.add(1)?;
                let tokens = tokens.mul(Tensor::arange(128, DType::I64)?.lt(lengths)?.cast(DType::I64)?)?;
                Ok((encoders::bert(params)?, [tokens, random_labels(&[32], 2)?]))
            }
            Workload::Mlp => {
                let batch = [Tensor::normal([256, 784], 0.0, 1.0)?, random_labels(&[256], 10)?];
                Ok((Classifier::Mlp.build(params, &[784], 10, sparsity)?, batch))
            }
            Workload::Cnn => {
                let batch = [Tensor::normal([256, 1, 28, 28], 0.0, 1.0)?, random_labels(&[256], 10)?];
                Ok((Classifier::Cnn.build(params, &[1, 28, 28], 10, sparsity)?, batch))
            }
            Workload::Gru | Workload::GruLoop => {
                let build = if matches!(self, Workload::Gru) { recurrent::layer } else { recurrent::as_loop };
                let labels = random_labels(&recurrent::BATCH[..1], recurrent::CLASSES)?;
                Ok((build(params)?, [Tensor::normal(recurrent::BATCH, 0.0, 1.0)?, labels]))
            }
            Workload::Lstm => {
                let model = LstmClassifier::new(params.clone(), 30_000, 128, 256, 2, 2)?;
                let batch = [random_labels(&[64, 100], 30_000)?, random_labels(&[64], 2)?];
                Ok((Box::new(move |tokens| model.forward(tokens, None)), batch))
            }
        }
    }
}

/// `profiling` has the folder, and whether this worker holds the process's one session.
fn measure(
    workload: Workload,
    arguments: &Arguments,
    profiling: Option<(&Path, bool)>,
    started: Instant,
) -> Result<()> {
    let (options, device) = (&arguments.options, Worker::device());
    workload.check(arguments)?;
    device.reset_peak_memory()?;
    let ((parts, state), is_last) = (workload.recipe(), Switch::new(true));
    let simulated = arguments.schedule.filter(|ranks| ranks.get() > 1);
    let simulated = simulated.map(|ranks| Seat::simulated(device, ranks.get()));
    let simulated = simulated.map(|seat| seat.bf16_gradients(options.bf16_gradients).join()).transpose()?;
    let _rank = simulated.as_ref().map(|own| Communicator::make_current(Some(own)));
    let params = options.params(state)?;
    if matches!(workload, Workload::Decode1b) {
        return report(workload, options, &params, measure_sampling(&params, options, profiling, started)?);
    }
    let (forward, batch) = workload.build(&params, options)?;
    let is_gpt = workload.is_language_model();
    let adamw = if is_gpt { AdamW::new(&params).clip_norm(GPT_CLIP) } else { AdamW::new(&params) };
    let step = Step::new(|[inputs, labels]| {
        let loss = forward(inputs)?.cross_entropy(labels)?;
        if is_last.is_on() { adamw.update(loss.backward()?) } else { adamw.accumulate(loss.backward()?) }?;
        Ok(loss)
    });
    let mut step = arguments.without.iter().fold(step, |step, &pass| step.pass(pass, false));
    if arguments.explain {
        return print(step.explain(batch)?.trim_end());
    }
    if arguments.schedule.is_some() {
        return schedule::show(&mut step, &batch, &is_last, parts);
    }
    let mut seconds_each = |steps: usize| -> Result<f64> {
        let start = Instant::now();
        for part in 1..=steps * parts {
            is_last.set(part.is_multiple_of(parts));
            step.run(batch.each_ref())?;
        }
        Worker::synchronize()?;
        Ok(start.elapsed().as_secs_f64() / steps as f64)
    };

    seconds_each(1)?;
    let first_step_s = started.elapsed().as_secs_f64();
    // An update of many parts is a round by itself, and has warmed the device up.
    let is_long = parts > 1;
    // All ranks must take the same number of steps.
    let estimate = Tensor::from_slice(&[seconds_each(if is_long { 1 } else { 2 })? as f32], [])?;
    let estimate = f64::from(parallel::all_reduce(&estimate, Reduction::Max)?.item::<f32>()?);
    let steps = if estimate > 1.0 { 2 } else { ((ROUND_SECONDS / estimate) as usize).max(10) };
    let (steps, rounds) =
        if is_long { (1, LONG_ROUNDS) } else { seconds_each(steps).map(|_| (steps, ROUNDS))? };
    let rounds = (0..rounds).map(|_| seconds_each(steps)).collect::<Result<_>>()?;
    let step_ms = median(rounds).unwrap_or(estimate) * 1e3;
    let peak_mib = peak_mib()?;
    let mut event_step_ms = None;
    if let Some((folder, has_session)) = profiling {
        let most = if is_long { 1 } else { 2 * steps as u64 };
        let [skip, take] = [profile::SKIPPED, profile::TAKEN].map(|usual| usual.min(most));
        let rest = || device.is_cuda().then(|| std::thread::sleep(REST));
        // What the profile's own figures can be held against.
        let (stream, start, end) = (Worker::stream()?, Event::new(device)?, Event::new(device)?);
        rest();
        seconds_each(skip as usize)?;
        stream.record(&start)?;
        seconds_each(take as usize)?;
        stream.record(&end)?;
        event_step_ms = Some(end.elapsed_ms_since(&start)? / take as f64);
        // The profiler counts each part as a step.
        let profiler = || Profiler::new().skip(skip * parts as u64).take(take * parts as u64).output(folder);
        let session = has_session.then(|| profiler().start()).transpose()?;
        rest();
        parallel::barrier()?;
        seconds_each((skip + take) as usize)?;
        // Any rank may be the one whose steps are counted.
        parallel::barrier()?;
        session.map_or(Ok(()), |session| profile::show(&session.finish()?, folder, options))?;
        parallel::barrier()?;
    }
    let tokens = is_gpt.then(|| parts * batch[0].len());
    report(workload, options, &params, Figures { step_ms, first_step_s, peak_mib, tokens, event_step_ms })
}

/// A step is the time from one token to the next, so the prompt does not count.
fn measure_sampling(
    params: &Params,
    options: &Options,
    profiling: Option<(&Path, bool)>,
    started: Instant,
) -> Result<Figures> {
    let mut sample = Llama::Small.sampler(params, BaseName::storage(options.base))?;
    let ms_each = |times: Vec<Instant>| {
        (times[times.len() - 1] - times[0]).as_secs_f64() * 1e3 / (times.len() - 1) as f64
    };
    let times = sample()?;
    let (first_step_s, estimate) = ((times[1] - started).as_secs_f64(), ms_each(times));
    // A round that takes many seconds is not worth repeating.
    let rounds = (0..ROUNDS).take_while(|_| estimate < 50.0).map(|_| sample().map(ms_each));
    let (step_ms, peak_mib) = (median(rounds.collect::<Result<_>>()?).unwrap_or(estimate), peak_mib()?);
    if let Some((folder, true)) = profiling {
        let session = Profiler::new().skip(profile::SKIPPED).take(profile::TAKEN).output(folder).start()?;
        sample()?;
        profile::show(&session.finish()?, folder, options)?;
    }
    Ok(Figures { step_ms, first_step_s, peak_mib, tokens: Some(1), event_step_ms: None })
}

fn peak_mib() -> Result<f64> {
    Ok(Worker::device().memory()?.peak as f64 / f64::from(1 << 20))
}

struct Figures {
    step_ms: f64,
    first_step_s: f64,
    peak_mib: f64,
    /// Of one worker's step, for a language model.
    tokens: Option<usize>,
    event_step_ms: Option<f64>,
}

fn report(workload: Workload, options: &Options, params: &Params, figures: Figures) -> Result<()> {
    if parallel::rank() > 0 {
        return Ok(());
    }
    let Figures { step_ms, first_step_s, peak_mib, tokens, event_step_ms } = figures;
    let (device, workers, precision) = (options.place(), parallel::ranks(), params.precision());
    let (workload, tokens_per_s) =
        (name(workload), tokens.map(|tokens| (workers * tokens) as f64 / step_ms * 1e3));
    if !options.json {
        let rate = tokens_per_s.map_or(String::new(), |rate| format!(" ({rate:.0} tokens/s)"));
        return print(format_args!(
            "{workload} on {device} in {precision}: {step_ms:.4} ms a step{rate}, \
             first step after {first_step_s:.2} s, peak {peak_mib:.0} MiB"
        ));
    }
    let mut result = json!({
        "workload": workload,
        "device": options.devices(),
        "workers": workers,
        "precision": precision.to_string(),
        "state": params.state_precision().to_string(),
        "shard": params.sharding().to_string(),
        "step_ms": step_ms,
        "first_step_s": first_step_s,
        "peak_mib": peak_mib,
    });
    if let Some(when) = options.sparse {
        result["sparse"] = name(when).into();
    }
    if let Some(base) = options.base {
        result["base"] = name(base).into();
    }
    if let Some(rate) = tokens_per_s {
        result["tokens_per_s"] = rate.into();
    }
    if let Some(ms) = event_step_ms {
        result["event_step_ms"] = ms.into();
    }
    print(result)
}

/// The first workload's first step is timed from `started`, and each later one's from its own start.
pub fn run(arguments: &Arguments, started: Instant) -> Result<()> {
    let main_thread = std::thread::current().id();
    arguments.options.on_workers(0, || {
        let mut started = started;
        for &workload in &arguments.workloads {
            let _worker = Worker::on(Worker::device()).seed(0).sync(false).bind()?;
            let own = |folder: &Path| match arguments.workloads.len() {
                1 => folder.to_owned(),
                _ => folder.join(name(workload)),
            };
            let folder = arguments.options.profile.as_deref().map(own);
            let profiling =
                folder.as_deref().map(|folder| (folder, std::thread::current().id() == main_thread));
            measure(workload, arguments, profiling, started)?;
            started = Instant::now();
        }
        Ok(())
    })
}
