//! `hotloop bench`.

use std::path::Path;
use std::time::Instant;

use clap::ValueEnum;
use hotloop::models::{Gpt, LstmClassifier};
use hotloop::parallel::{self, Reduction};
use hotloop::profile::Profiler;
use hotloop::sparse::Sparsity;
use hotloop::{AdamW, DType, Error, ErrorKind, Event, Params, Pass, Result, Step, Tensor, Worker};
use serde_json::json;

use crate::model::{Classifier, Forward, GPT_CLIP, LanguageModel, gpt_forward, name};
use crate::options::Options;
use crate::output::{median, print};
use crate::{llama, profile, resnet};

const ROUNDS: usize = 5;
/// A round has at least ten steps, and enough to last this long; fewer only if a step takes seconds.
const ROUND_SECONDS: f64 = 0.1;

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
    /// gpt-mini with a width of 432, on 64 sequences of 300 bytes
    GptOdd,
    /// A Llama-style model of 6 layers and width 768 in basic operations, on 16 sequences of 512 tokens
    Llama,
    /// ResNet-18, on 256 images of 3 x 32 x 32
    Resnet18,
}

/// Random integers below `end`.
fn random_labels(shape: &[usize], end: usize) -> Result<Tensor> {
    Tensor::uniform(shape, 0.0, end as f64)?.cast(DType::I64)?.minimum(end as i64 - 1)
}

impl Workload {
    /// The model, and one batch of inputs and labels.
    fn build(self, params: &Params, sparsity: Option<&Sparsity>) -> Result<(Forward, [Tensor; 2])> {
        let language = |LanguageModel { config, batch }| {
            let tokens = || random_labels(&[batch, config.context], config.vocabulary);
            Ok((gpt_forward(Gpt::new(params.clone(), config)?, sparsity)?, [tokens()?, tokens()?]))
        };
        match self {
            Workload::Lstm | Workload::Llama | Workload::Resnet18 if sparsity.is_some() => Err(Error::new(
                ErrorKind::Invalid,
                format!("{} has no layer that --sparse applies to", name(self)),
            )),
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
            Workload::Mlp => {
                let batch = [Tensor::normal([256, 784], 0.0, 1.0)?, random_labels(&[256], 10)?];
                Ok((Classifier::Mlp.build(params, &[784], 10, sparsity)?, batch))
            }
            Workload::Cnn => {
                let batch = [Tensor::normal([256, 1, 28, 28], 0.0, 1.0)?, random_labels(&[256], 10)?];
                Ok((Classifier::Cnn.build(params, &[1, 28, 28], 10, sparsity)?, batch))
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
    let options = &arguments.options;
    let (device, precision) = (Worker::device(), options.precision()?);
    device.reset_peak_memory()?;
    let params = Params::new(precision);
    let (forward, batch) = workload.build(&params, options.sparsity().as_ref())?;
    let is_gpt = matches!(workload, Workload::GptMini | Workload::Gpt2 | Workload::GptOdd | Workload::Llama);
    let adamw = if is_gpt { AdamW::new(&params).clip_norm(GPT_CLIP) } else { AdamW::new(&params) };
    let step = Step::new(|[inputs, labels]| {
        let loss = forward(inputs)?.cross_entropy(labels)?;
        adamw.update(loss.backward()?)?;
        Ok(loss)
    });
    let mut step = arguments.without.iter().fold(step, |step, &pass| step.pass(pass, false));
    if arguments.explain {
        return print(step.explain(batch)?.trim_end());
    }
    let mut seconds_each = |steps: usize| -> Result<f64> {
        let start = Instant::now();
        for _ in 0..steps {
            step.run(batch.each_ref())?;
        }
        Worker::synchronize()?;
        Ok(start.elapsed().as_secs_f64() / steps as f64)
    };

    seconds_each(1)?;
    let first_step_s = started.elapsed().as_secs_f64();
    // All ranks must take the same number of steps.
    let estimate = Tensor::from_slice(&[seconds_each(2)? as f32], [])?;
    let estimate = f64::from(parallel::all_reduce(&estimate, Reduction::Max)?.item::<f32>()?);
    let steps = if estimate > 1.0 { 2 } else { ((ROUND_SECONDS / estimate) as usize).max(10) };
    seconds_each(steps)?;
    let rounds = (0..ROUNDS).map(|_| seconds_each(steps)).collect::<Result<_>>()?;
    let step_ms = median(rounds).unwrap_or(estimate) * 1e3;
    let peak_mib = device.memory()?.peak as f64 / f64::from(1 << 20);
    let mut event_step_ms = None;
    if let Some((folder, has_session)) = profiling {
        let [skip, take] = [profile::SKIPPED, profile::TAKEN].map(|most| most.min(2 * steps as u64));
        // What the profile's own figures can be held against.
        let (stream, start, end) = (Worker::stream()?, Event::new(device)?, Event::new(device)?);
        stream.record(&start)?;
        seconds_each(take as usize)?;
        stream.record(&end)?;
        event_step_ms = Some(end.elapsed_ms_since(&start)? / take as f64);
        let session =
            has_session.then(|| Profiler::new().skip(skip).take(take).output(folder).start()).transpose()?;
        parallel::barrier()?;
        seconds_each((skip + take) as usize)?;
        // Any rank may be the one whose steps are counted.
        parallel::barrier()?;
        session.map_or(Ok(()), |session| profile::show(&session.finish()?, folder, options))?;
        parallel::barrier()?;
    }

    if parallel::rank() > 0 {
        return Ok(());
    }
    let (device, workers) = (options.place(), parallel::ranks());
    let (workload, tokens_per_s) =
        (name(workload), is_gpt.then(|| (workers * batch[0].len()) as f64 / step_ms * 1e3));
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
        "step_ms": step_ms,
        "first_step_s": first_step_s,
        "peak_mib": peak_mib,
    });
    if let Some(when) = options.sparse {
        result["sparse"] = name(when).into();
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
