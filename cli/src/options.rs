//! The options that `train` and `bench` share.

use std::path::PathBuf;
use std::time::Duration;

use clap::ValueEnum;
use hotloop::hl::cuda::device_count;
use hotloop::parallel::{self, Parallel, Sharding};
use hotloop::sparse::Sparsity;
use hotloop::{BaseStorage, Device, Params, Precision, Result, StatePrecision, Worker};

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
    /// The type in which matrices' weights, gradients and moments are kept [default: f32; bf16 for llama-8b]
    #[arg(long)]
    pub state: Option<StateName>,
    /// What several workers split among them, so that each needs less memory
    #[arg(long, default_value = "none")]
    shard: ShardName,
    /// Sends gradients between workers as bf16, and sums them in f32 in the order of the ranks
    #[arg(long)]
    pub bf16_gradients: bool,
    /// How the frozen weights under LoRA are stored [default: in the precision; in fp8 only from a width of 2048]
    #[arg(long)]
    pub base: Option<BaseName>,
    /// The most memory that the process takes of each device; steps recompute activations to stay within it [default: what is free]
    #[arg(long, value_name = "GIB", value_parser = gibibytes)]
    memory: Option<usize>,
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
pub enum PrecisionName {
    F32,
    Bf16,
    /// bf16, with the large matmuls of training in fp8
    Fp8,
}

impl From<PrecisionName> for Precision {
    fn from(name: PrecisionName) -> Precision {
        match name {
            PrecisionName::F32 => Precision::F32,
            PrecisionName::Bf16 => Precision::Bf16,
            PrecisionName::Fp8 => Precision::Fp8,
        }
    }
}

impl PrecisionName {
    /// With no name, the best for the worker's device.
    pub fn or_best(name: Option<PrecisionName>) -> Result<Precision> {
        name.map_or_else(|| Precision::best_for(Worker::device()), |name| Ok(name.into()))
    }
}

#[derive(Clone, Copy, ValueEnum)]
pub enum StateName {
    /// 16 to 20 bytes a parameter
    F32,
    /// 8 bytes a parameter, with stochastic rounding
    Bf16,
}

#[derive(Clone, Copy, ValueEnum)]
enum ShardName {
    /// Each holds everything
    None,
    /// The optimizer's state and the gradients (ZeRO-2)
    State,
    /// The weights too, frozen ones included (FSDP)
    All,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum BaseName {
    /// Two bytes a weight
    Bf16,
    /// One byte a weight for the blocks' matrices
    Fp8,
    /// QLoRA's NF4 for the blocks' matrices: 4.5 bits a weight
    #[value(name = "4bit")]
    FourBit,
}

impl BaseName {
    pub fn storage(name: Option<BaseName>) -> BaseStorage {
        match name {
            None => BaseStorage::Precision,
            Some(BaseName::Bf16) => BaseStorage::Bf16,
            Some(BaseName::Fp8) => BaseStorage::Fp8,
            Some(BaseName::FourBit) => BaseStorage::Nf4,
        }
    }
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

/// With no driver, `Device::best` is not asked, since it would say that the CPU is used.
fn lacks_gpu() -> bool {
    device_count().is_err() || !Device::best().is_cuda()
}

/// For a command that has one worker.
pub fn one_device(text: &str) -> Result<Device, String> {
    match devices(text).map_err(|cause| cause.to_string())? {
        Devices::Best { must_be_gpu } if must_be_gpu && lacks_gpu() => Ok(Device::Cuda(0)),
        Devices::Best { .. } => Ok(Device::best()),
        Devices::Listed(devices) if devices.len() == 1 => Ok(devices[0]),
        Devices::Listed(_) => Err("expected one device".to_owned()),
    }
}

pub fn not_negative(text: &str) -> Result<f64, &'static str> {
    let number = text.parse().ok().filter(|number: &f64| number.is_finite() && *number >= 0.0);
    number.ok_or("expected a number that is not negative")
}

fn positive(text: &str) -> Result<f64, &'static str> {
    text.parse::<f64>().ok().filter(|&number| number > 0.0).ok_or("expected a number above 0")
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    Ok(Duration::try_from_secs_f64(positive(text)?).unwrap_or(Duration::MAX))
}

fn gibibytes(text: &str) -> Result<usize, &'static str> {
    Ok((positive(text)? * f64::from(1 << 30)) as usize)
}

impl Options {
    /// Runs `body` on each worker of this process, and returns the first one's result.
    pub fn on_workers<T: Send>(&self, seed: u64, body: impl Fn() -> Result<T> + Sync) -> Result<T> {
        let job = match &self.device {
            Devices::Listed(devices) => Parallel::on(devices.iter().copied()),
            // Where there is no GPU, asking for the first one gives the reason.
            Devices::Best { must_be_gpu: true } if lacks_gpu() => Parallel::on([Device::Cuda(0)]),
            Devices::Best { .. } => Parallel::new(),
        };
        let limited = || {
            self.memory.iter().try_for_each(|&bytes| Worker::device().set_process_memory_limit(bytes))?;
            body()
        };
        let job = job.bf16_gradients(self.bf16_gradients).time_limit(self.rank_time_limit);
        Ok(job.seed(seed).sync(false).run(limited)?.swap_remove(0))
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
        PrecisionName::or_best(self.precision)
    }

    /// How a model of this `width` is stored under an adapter. A narrow one's matmuls would not read fp8.
    pub fn base_name(&self, width: usize) -> Option<BaseName> {
        let is_fp8 = matches!(self.precision, Some(PrecisionName::Fp8)) && width >= 2048;
        self.base.or(is_fp8.then_some(BaseName::Fp8))
    }

    /// An empty set, whose state is as asked for, or else the `usual` one.
    pub fn params(&self, usual: StateName) -> Result<Params> {
        let sharding = match self.shard {
            ShardName::None => Sharding::None,
            ShardName::State => Sharding::State,
            ShardName::All => Sharding::All,
        };
        Ok(Params::new(self.precision()?).with_sharding(sharding).with_state(
            match self.state.unwrap_or(usual) {
                StateName::F32 => StatePrecision::F32,
                StateName::Bf16 => StatePrecision::Bf16,
            },
        ))
    }
}
