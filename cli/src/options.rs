//! The options that `train` and `bench` share.

use std::path::PathBuf;
use std::time::Duration;

use clap::ValueEnum;
use hotloop::hl::cuda::device_count;
use hotloop::parallel::{self, Parallel};
use hotloop::sparse::Sparsity;
use hotloop::{Device, Precision, Result, Worker};

#[derive(clap::Args)]
pub struct Options {
    /// auto, cpu, cuda or cuda:N; or a list with commas, for a worker on each
    #[arg(long, default_value = "auto", value_parser = devices)]
    device: Devices,
    /// How long a worker waits for the others before all end with an error
    #[arg(long, value_name = "SECONDS", default_value = "300", value_parser = seconds)]
    rank_time_limit: Duration,
    /// The type of matmuls and activations [default: bf16 on a GPU that has it, else f32]
    #[arg(long)]
    precision: Option<PrecisionName>,
    /// Makes the feed-forward layers' weights 2:4 sparse
    #[arg(long, value_name = "WHEN", num_args = 0..=1, require_equals = true, default_missing_value = "auto")]
    pub sparse: Option<SparseMatmuls>,
    /// Profiles some steps: prints a table, and writes trace.json and report.html to this folder
    #[arg(long, value_name = "DIR")]
    pub profile: Option<PathBuf>,
    /// Prints each result as one JSON object on one line
    #[arg(long)]
    pub json: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum PrecisionName {
    F32,
    Bf16,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum SparseMatmuls {
    /// Sparse matmuls at sizes where they are faster, and dense ones of the pruned weights elsewhere
    Auto,
    /// Sparse matmuls at every size
    Forced,
}

#[derive(Clone)]
enum Devices {
    /// The best one, which under a launcher goes by the local rank.
    Best {
        must_be_gpu: bool,
    },
    Listed(Vec<Device>),
}

fn devices(text: &str) -> Result<Devices> {
    Ok(match text.trim().to_ascii_lowercase().as_str() {
        "auto" => Devices::Best { must_be_gpu: false },
        "cuda" => Devices::Best { must_be_gpu: true },
        _ => Devices::Listed(text.split(',').map(str::parse).collect::<Result<_>>()?),
    })
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds =
        text.parse::<f64>().ok().filter(|&seconds| seconds > 0.0).ok_or("expected a number above 0")?;
    Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
}

impl Options {
    /// Runs `body` on each worker of this process, and returns the first one's result.
    pub fn on_workers<T: Send>(&self, seed: u64, body: impl Fn() -> Result<T> + Sync) -> Result<T> {
        let job = match &self.device {
            Devices::Listed(devices) => Parallel::on(devices.iter().copied()),
            // Where there is no GPU, asking for the first one gives the reason.
            Devices::Best { must_be_gpu: true } if device_count().is_err() => Parallel::on([Device::Cuda(0)]),
            Devices::Best { .. } => Parallel::new(),
        };
        Ok(job.seed(seed).sync(false).time_limit(self.rank_time_limit).run(body)?.swap_remove(0))
    }

    /// This process's devices, as `--device` lists them.
    pub fn devices(&self) -> String {
        match &self.device {
            Devices::Listed(devices) => Vec::from_iter(devices.iter().map(Device::to_string)).join(","),
            Devices::Best { .. } => Worker::device().to_string(),
        }
    }

    /// Where the work is done, in words.
    pub fn place(&self) -> String {
        match (&self.device, parallel::ranks()) {
            (Devices::Listed(devices), ranks) if ranks == devices.len() => self.devices(),
            (_, 1) => self.devices(),
            (_, ranks) => format!("{ranks} GPUs"),
        }
    }

    pub fn sparsity(&self) -> Option<Sparsity> {
        self.sparse.map(|when| Sparsity::new().forced(when == SparseMatmuls::Forced))
    }

    pub fn precision(&self) -> Result<Precision> {
        match self.precision {
            Some(PrecisionName::F32) => Ok(Precision::F32),
            Some(PrecisionName::Bf16) => Ok(Precision::Bf16),
            None => Precision::best_for(Worker::device()),
        }
    }
}
