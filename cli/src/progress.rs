//! The progress bar of a training run.

use std::time::{Duration, Instant};

use hotloop::{DType, Result, Run, Tensor, Worker, parallel};
use indicatif::{HumanCount, ProgressBar, ProgressFinish, ProgressStyle};

const INTERVAL: Duration = Duration::from_millis(200);
/// A rate is taken over this long, since a run queues a few steps ahead of the device.
const RATE_INTERVAL: Duration = Duration::from_secs(2);

/// What a rate counts.
#[derive(Clone, Copy)]
pub enum Unit {
    Samples,
    /// With the operations that the matmuls take for each, in `dtype`.
    Tokens {
        per_sample: f64,
        flops: f64,
        dtype: DType,
    },
}

pub struct Progress {
    bar: ProgressBar,
    unit: Unit,
    /// The operations a second of all devices, if they are shown.
    peak: Option<f64>,
    rate: String,
    /// The samples since the rate was last taken, and when that was.
    counted: (usize, Instant),
    shown: Instant,
}

/// The operations a second that the worker's device reaches on a large matmul.
fn peak_flops(dtype: DType) -> Result<f64> {
    let side = if Worker::device().is_cuda() { 8192 } else { 768 };
    let (matrix, mut least) = (Tensor::ones([side, side], dtype)?.contiguous()?, f64::INFINITY);
    for _ in 0..4 {
        let start = Instant::now();
        matrix.linear(&matrix, None)?;
        Worker::synchronize()?;
        least = least.min(start.elapsed().as_secs_f64());
    }
    Ok(2.0 * (side as f64).powi(3) / least)
}

impl Progress {
    /// For a run of `steps`, of which `done` lie before a resume.
    pub fn new(done: u64, steps: u64, unit: Unit) -> Progress {
        let style = ProgressStyle::with_template("{bar:24} {pos}/{len} steps, {msg}{eta} left");
        let bar = if parallel::rank() == 0 { ProgressBar::new(steps) } else { ProgressBar::hidden() };
        let bar = bar.with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
        let bar = bar.with_position(done).with_finish(ProgressFinish::AndClear);
        let peak = match unit {
            Unit::Tokens { dtype, .. } if !bar.is_hidden() => peak_flops(dtype).ok(),
            _ => None,
        };
        let (peak, now) = (peak.map(|own| own * parallel::ranks() as f64), Instant::now());
        bar.reset_eta();
        Progress { bar, unit, peak, rate: String::new(), counted: (0, now), shown: now }
    }

    fn rate_in_words(&self, samples_per_s: f64) -> String {
        let Unit::Tokens { per_sample, flops, .. } = self.unit else {
            return format!("{} samples/s, ", HumanCount(samples_per_s as u64));
        };
        let tokens = samples_per_s * per_sample;
        let share = self.peak.map(|peak| format!(" ({:.0}% of peak)", 100.0 * tokens * flops / peak));
        format!("{} tokens/s{}, ", HumanCount(tokens as u64), share.unwrap_or_default())
    }

    /// Counts one step of `run` over `samples` samples on each rank.
    pub fn advance(&mut self, run: &Run, samples: usize) {
        self.counted.0 += samples * parallel::ranks();
        if self.shown.elapsed() < INTERVAL {
            return;
        }
        let (samples, since) = self.counted;
        if self.rate.is_empty() || since.elapsed() >= RATE_INTERVAL {
            self.rate = self.rate_in_words(samples as f64 / since.elapsed().as_secs_f64());
            self.counted = (0, Instant::now());
        }
        let loss = run.recent("loss").map_or(String::new(), |loss| format!("loss {loss:.4}, "));
        self.bar.set_message(loss + &self.rate);
        self.bar.set_position(run.step());
        self.shown = Instant::now();
    }
}
