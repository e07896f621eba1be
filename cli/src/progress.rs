//! The progress bar of a training run.

use std::time::{Duration, Instant};

use hotloop::{Result, Tensor};
use indicatif::{HumanCount, ProgressBar, ProgressFinish, ProgressStyle};

/// Reading the loss waits for the device, so it is done only this often. That read also returns any error
/// that a kernel has reported, so it happens with no terminal too.
const INTERVAL: Duration = Duration::from_millis(200);

pub struct Progress {
    bar: ProgressBar,
    steps: u64,
    samples: usize,
    shown: Instant,
}

impl Progress {
    pub fn new(steps: u64) -> Progress {
        let style = ProgressStyle::with_template("{bar:24} {pos}/{len} steps, {msg}, {eta} left");
        let bar = ProgressBar::new(steps).with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
        Progress {
            bar: bar.with_finish(ProgressFinish::AndClear),
            steps: 0,
            samples: 0,
            shown: Instant::now(),
        }
    }

    /// Counts one step over `samples` samples.
    pub fn advance(&mut self, loss: &Tensor, samples: usize) -> Result<()> {
        self.steps += 1;
        self.samples += samples;
        if self.shown.elapsed() >= INTERVAL {
            let loss: f32 = loss.item()?;
            let rate = std::mem::take(&mut self.samples) as f64 / self.shown.elapsed().as_secs_f64();
            self.bar.set_message(format!("loss {loss:.4}, {} samples/s", HumanCount(rate as u64)));
            self.bar.set_position(self.steps);
            self.shown = Instant::now();
        }
        Ok(())
    }
}
