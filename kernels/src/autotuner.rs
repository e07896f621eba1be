//! The autotuner: chooses among a library's algorithms by timing them, and remembers the choice on disk.
//!
//! Times differ from run to run, so by default only algorithms that give the first one's very bits may win.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use hotloop_hl::cuda::{Args, Gpu, Graph, Grid, Kernel, Launcher};
use hotloop_hl::{Access, Buffer, Device, ErrorKind, Event, Result, Stream, ensure};
use parking_lot::Mutex;

use crate::cache::or_refusal;
use crate::cuda::{Compiler, Source, THREADS};
use crate::{DType, Frame};

/// Which algorithms may take the place of a library's first choice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Tuning {
    /// None.
    Off,
    /// Those whose results are the same to the bit.
    BitEqual,
    /// All.
    Any,
}

/// Another order of an f32 sum changes about one bf16 result in some thousands, so this many are compared.
/// A problem that would take more than `MOST_ROUNDS` of new data for that keeps the first algorithm.
const COMPARED: usize = 1 << 19;
const MOST_ROUNDS: usize = 32;
/// An algorithm must take at most this share of the best time so far, so that noise does not choose.
const BETTER: f64 = 0.98;

/// One problem, and the algorithms for it.
pub(crate) struct Autotuner<'a> {
    /// Names the problem, the library and the algorithms.
    pub key: String,
    pub dtype: DType,
    /// The bytes of each input.
    pub inputs: Vec<usize>,
    /// The type and the number of the output's elements.
    pub output: (DType, usize),
    pub flops: u64,
    /// The workspace of each algorithm.
    pub workspaces: Vec<usize>,
    /// Queues the algorithm at a position, in a frame of these sizes.
    pub launch: &'a dyn Fn(usize, &Launcher, &Frame) -> Result<()>,
}

pub(crate) fn kernels(dtype: DType, compiler: &Compiler) -> Result<[Kernel; 2]> {
    let source = Source::new().element("T", dtype).text(include_str!("autotuner.cu"));
    Ok([compiler.kernel(&source, "fill")?, compiler.kernel(&source, "digest")?])
}

/// The `tuned` plan, or none if there was no memory for its trial. The library's first choice then serves this once.
pub(crate) fn if_memory_allows<T>(tuned: Result<T>) -> Result<Option<T>> {
    match tuned {
        Err(error) if error.kind() == ErrorKind::OutOfMemory => {
            log::debug!("not timing algorithms for now: {error}");
            Ok(None)
        }
        tuned => tuned.map(Some),
    }
}

impl Autotuner<'_> {
    /// The position of the algorithm to use. A lack of memory is an error, so that no cache keeps its outcome. After
    /// any other failure the first is used.
    pub fn winner(&self, gpu: &'static Gpu, compiler: &Compiler) -> Result<usize> {
        let rounds =
            if compiler.tuning() == Tuning::Any { 0 } else { COMPARED.div_ceil(self.output.1.max(1)) };
        if compiler.tuning() == Tuning::Off || self.workspaces.len() < 2 || rounds > MOST_ROUNDS {
            return Ok(0);
        }
        let key = format!("{:?} {}", compiler.tuning(), self.key);
        let recalled = || gpu.recall(&key).filter(|&known| known < self.workspaces.len());
        let decide = || {
            let kernels = kernels(self.dtype, compiler)?;
            // Trials on one GPU would disturb each other's times. One on another GPU may be waiting for this rank.
            static TURNS: LazyLock<Mutex<HashMap<Device, Arc<Mutex<()>>>>> = LazyLock::new(Mutex::default);
            let turn = TURNS.lock().entry(gpu.device()).or_default().clone();
            let _turn = turn.lock();
            if let Some(known) = recalled() {
                return Ok(known);
            }
            let winner = Trial::new(self, gpu, kernels)?.hold(rounds)?;
            gpu.remember(&key, winner);
            Ok(winner)
        };
        let report = |error: hotloop_hl::Error| log::debug!("not timing algorithms: {error}");
        Ok(or_refusal(gpu.device(), recalled().map_or_else(decide, Ok))?.map_err(report).unwrap_or(0))
    }
}

struct Trial<'a> {
    autotuner: &'a Autotuner<'a>,
    gpu: &'static Gpu,
    kernels: [Kernel; 2],
    /// Its own, so that it neither waits for the user's work nor takes its errors.
    stream: Stream,
    /// The inputs; the output; the workspace; and a digest for each algorithm.
    buffers: Vec<Buffer>,
}

impl<'a> Trial<'a> {
    fn new(autotuner: &'a Autotuner, gpu: &'static Gpu, kernels: [Kernel; 2]) -> Result<Self> {
        let (stream, (dtype, len)) = (Stream::new(gpu.device())?, autotuner.output);
        let workspace = autotuner.workspaces.iter().copied().max().unwrap_or(0);
        let lens = autotuner.inputs.iter().copied().chain([
            len * dtype.size(),
            workspace,
            8 * autotuner.workspaces.len(),
        ]);
        let buffers = lens.map(|len| Buffer::zeroed(&stream, len)).collect::<Result<_>>()?;
        Ok(Trial { autotuner, gpu, kernels, stream, buffers })
    }

    fn queue(&self, work: impl FnOnce(&Launcher) -> Result<()>) -> Result<()> {
        self.stream.launch_cuda(Access { reads: &[], writes: &Vec::from_iter(&self.buffers) }, work)
    }

    fn launch(&self, algorithm: usize, stream: &Launcher) -> Result<()> {
        let addresses = Vec::from_iter(self.buffers.iter().map(Buffer::address));
        let (inputs, rest) = addresses.split_at(self.autotuner.inputs.len());
        (self.autotuner.launch)(algorithm, stream, &Frame { inputs, outputs: &rest[..1], workspace: rest[1] })
    }

    /// Runs `kernel` over the elements of `size` bytes in `buffer`.
    fn sweep(&self, kernel: Kernel, buffer: &Buffer, size: usize, last: usize) -> Result<()> {
        let (len, mut args) = (buffer.len() / size, Args::new());
        let grid = Grid::linear(len.div_ceil(8 * THREADS).min(4096), THREADS as u32)?;
        args.address(buffer.address()).size(len).size(last);
        // SAFETY: the arguments match both kernels, and all memory is the trial's own.
        self.queue(|stream| unsafe { stream.launch(kernel, grid, &args) })
    }

    /// Compares the results of `rounds` sets of data, and returns the fastest algorithm that matches the first.
    fn hold(&self, rounds: usize) -> Result<usize> {
        let (inputs, rest) = self.buffers.split_at(self.autotuner.inputs.len());
        let ([fill, digest], output, digests) = (self.kernels, &rest[0], &rest[2]);
        let mut rivals = Vec::from_iter(0..self.autotuner.workspaces.len());
        for round in 0..rounds.max(1) {
            for (index, input) in inputs.iter().enumerate() {
                self.sweep(fill, input, self.autotuner.dtype.size(), round * inputs.len() + index)?;
            }
            for rival in std::mem::take(&mut rivals) {
                let cleared = self.stream.fill_bytes(output, 0..output.len(), 0xFF);
                let run = cleared.and_then(|()| self.queue(|stream| self.launch(rival, stream)));
                let run = run.and_then(|()| self.sweep(digest, output, 2, digests.address() + 8 * rival));
                rivals.extend(or_refusal(self.gpu.device(), run)?.is_ok().then_some(rival));
            }
            ensure!(rivals.first() == Some(&0), "the library's first choice does not run");
            let mut words = vec![[0u8; 8]; self.autotuner.workspaces.len()];
            self.stream.read(digests, 0, words.as_flattened_mut())?;
            rivals.retain(|&rival| rounds == 0 || words[rival] == words[0]);
        }
        if rivals.len() < 2 {
            return Ok(0);
        }
        let times = self.times(&rivals)?;
        log::debug!(
            "{}: algorithms {rivals:?} take {times:.1?} us",
            self.autotuner.key.lines().next().unwrap_or("")
        );
        let better = |best: usize, next: usize| if times[next] < BETTER * times[best] { next } else { best };
        Ok(rivals[(1..rivals.len()).fold(0, better)])
    }

    /// The microseconds of each algorithm inside a graph. They take turns, since a GPU's clock drifts.
    fn times(&self, algorithms: &[usize]) -> Result<Vec<f64>> {
        let repeats = ((1 << 36) / self.autotuner.flops.max(1)).clamp(1, 8);
        let capture = |&algorithm: &usize| {
            Graph::capture(self.gpu, |stream| (0..repeats).try_for_each(|_| self.launch(algorithm, stream)))
        };
        let mut graphs = algorithms.iter().map(capture).collect::<Result<Vec<_>>>()?;
        let mut times = vec![f64::INFINITY; graphs.len()];
        for _ in 0..4 {
            let mut ends = Vec::new();
            // The first graph runs once more, untimed, so that the GPU is busy while the others are queued.
            for index in [0].into_iter().chain(0..graphs.len()) {
                // SAFETY: the graph uses only the trial's memory.
                self.queue(|stream| unsafe { graphs[index].launch(stream) })?;
                ends.push(Event::new(self.gpu.device())?);
                self.stream.record(&ends[ends.len() - 1])?;
            }
            self.stream.synchronize()?;
            for (time, ends) in times.iter_mut().zip(ends.windows(2)) {
                *time = time.min(1e3 * ends[1].elapsed_ms_since(&ends[0])? / repeats as f64);
            }
        }
        Ok(times)
    }
}
