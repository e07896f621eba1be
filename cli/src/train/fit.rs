//! The loop that every recipe runs in, and the report at its end.

use std::process::ExitCode;
use std::time::Instant;

use hotloop::run::{Builder, Stop};
use hotloop::{Error, ErrorKind, Params, Result, Run, Tensor, Worker, parallel};
use serde_json::json;

use super::Arguments;
use crate::output::{median, print};
use crate::progress::{Progress, Unit};

#[derive(Clone, Copy)]
pub struct Plan {
    pub steps: u64,
    pub epoch_steps: u64,
    pub unit: Unit,
    /// The names of the score's metrics.
    pub metrics: &'static [&'static str],
}

/// How a model does on the held-out data.
pub struct Score {
    pub loss: f64,
    pub metrics: Vec<f64>,
}

impl Score {
    fn logged(self, names: &[&str], run: &mut Run) -> Result<Score> {
        run.log_number("held_out_loss", self.loss)?;
        for (name, &value) in names.iter().zip(&self.metrics) {
            run.log_number(&format!("held_out_{name}"), value)?;
        }
        if !self.loss.is_finite() {
            let problem = format!("the held-out loss is not finite after step {}", run.step());
            return Err(Error::new(ErrorKind::Data, problem));
        }
        Ok(self)
    }
}

struct Timings {
    /// Of each whole epoch but the first, which also records the step and uploads the data.
    epoch_ms: Vec<f64>,
    /// Of all ranks, in the steps after the first.
    samples_per_s: Option<f64>,
}

fn make_updates(
    run: &mut Run,
    plan: Plan,
    on_step: impl Fn(u64),
    mut update: impl FnMut(&mut Run) -> Result<(usize, Tensor)>,
) -> Result<Timings> {
    let (mut progress, mut epoch_ends) = (Progress::new(run.step(), plan.steps, plan.unit), Vec::new());
    let (mut warm, mut samples) = (None, 0);
    on_step(run.step());
    while run.next_step()? {
        on_step(run.step());
        let (own, loss) = update(run)?;
        run.log("loss", &loss)?;
        progress.advance(run, own);
        let ends_epoch = run.step().is_multiple_of(plan.epoch_steps);
        if ends_epoch || warm.is_none() {
            Worker::synchronize()?;
        }
        epoch_ends.extend(ends_epoch.then(Instant::now));
        samples += warm.map_or(0, |_| own);
        warm.get_or_insert_with(Instant::now);
    }
    let seconds = warm.map(|warm| warm.elapsed().as_secs_f64());
    let samples = Tensor::from_slice(&[samples as i64], [])?;
    let samples = parallel::all_reduce(&samples, parallel::Reduction::Sum)?.item::<i64>()?;
    Ok(Timings {
        epoch_ms: epoch_ends.windows(2).map(|ends| (ends[1] - ends[0]).as_secs_f64() * 1e3).collect(),
        samples_per_s: seconds.filter(|_| samples > 0).map(|seconds| samples as f64 / seconds),
    })
}

/// Starts the `run`, makes its updates, evaluates, saves and reports.
///
/// `on_step` is told the number of the latest step, done or begun. `update` makes one, and returns this rank's samples
/// and the loss. It is dropped before the evaluation, which gets its memory.
pub fn fit(
    arguments: &Arguments,
    run: Builder,
    params: &Params,
    plan: Plan,
    on_step: impl Fn(u64),
    update: impl FnMut(&mut Run) -> Result<(usize, Tensor)>,
    evaluate: impl FnOnce() -> Result<Score>,
) -> Result<ExitCode> {
    let (options, precision, steps) = (&arguments.options, params.precision(), plan.steps);
    let mut run = arguments.saving.apply(run).stop(Stop::on_signals()?).start()?;
    let (started, resumed_from) = (Instant::now(), run.resumed_from());
    let timings = make_updates(&mut run, plan, on_step, update)?;
    let (seconds, device) = (started.elapsed().as_secs_f64(), options.place());
    // Batch norm is evaluated with the statistics that are saved.
    parallel::broadcast_params(params)?;
    let is_complete = run.step() == steps;
    // The weights are saved even if the evaluation fails.
    let score = is_complete.then(|| evaluate()?.logged(plan.metrics, &mut run)).transpose();
    // And the score is told even if a file cannot be written.
    let (ended, finished) = (run.outcome(), run.finish());
    let outcome = match ended {
        Some(outcome) if is_complete && score.is_ok() => outcome,
        _ => finished.clone()?,
    };
    let (exit_code, score) = (finished.map(|outcome| outcome.exit_code()), score?);

    if parallel::rank() > 0 {
        return exit_code;
    }
    if options.json {
        let mut result = json!({
            "model": arguments.model().to_string(),
            "device": options.devices(),
            "workers": parallel::ranks(),
            "precision": precision.to_string(),
            "state": params.state_precision().to_string(),
            "shard": params.sharding().to_string(),
            "steps": outcome.steps,
            "resumed_from": resumed_from,
            "stopped": outcome.stopped,
            "train_s": seconds,
            "epoch_steps": plan.epoch_steps,
            "epoch_ms": median(timings.epoch_ms),
            "loss": score.as_ref().map(|score| score.loss),
        });
        for (index, name) in plan.metrics.iter().enumerate() {
            result[name] = score.as_ref().map(|score| score.metrics[index]).into();
        }
        if let Unit::Tokens { per_sample, .. } = plan.unit {
            result["tokens_per_s"] = timings.samples_per_s.map(|rate| rate * per_sample).into();
        }
        print(result)?;
    } else if let Some(Score { loss, metrics }) = score {
        let metrics = plan.metrics.iter().zip(metrics).filter(|(_, value)| !value.is_nan());
        let metrics = String::from_iter(metrics.map(|(name, value)| format!(", {name} {value:.4}")));
        let steps =
            resumed_from.map_or(steps.to_string(), |from| format!("the last {} of {steps}", steps - from));
        print(format_args!(
            "{steps} steps on {device} in {precision} took {seconds:.2} s: held-out loss {loss:.4}{metrics}"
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
