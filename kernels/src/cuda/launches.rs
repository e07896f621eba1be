//! A plan of several launches, each of which takes one structure as its argument.

use hotloop_hl::Result;
use hotloop_hl::cuda::{Args, Grid, Kernel, TensorMap};

use super::{Compiler, DEFAULT_SHARED, Source};
use crate::op::Scratch;
use crate::{CudaPlan, Frame};

/// The words of a kernel's argument that every GPU takes.
const MOST_WORDS: usize = 512;

/// An address that is known only at the launch.
#[derive(Clone, Copy)]
pub(crate) enum Place {
    Input(usize),
    /// These two have a distance in bytes.
    InputAt(usize, usize),
    Output(usize, usize),
    Workspace(usize),
}

impl Place {
    fn address(self, frame: &Frame) -> usize {
        match self {
            Place::Input(input) => frame.inputs[input],
            Place::InputAt(input, bytes) => frame.inputs[input] + bytes,
            Place::Output(output, bytes) => frame.outputs[output] + bytes,
            Place::Workspace(offset) => frame.workspace + offset,
        }
    }
}

#[derive(Clone)]
enum Field {
    Word(u64),
    Address(Place),
    Map(Place, TensorMap),
}

/// The fields of a kernel's argument, in order. Each call adds whole 64-bit words.
#[derive(Clone, Default)]
pub(crate) struct Structure(Vec<Field>);

impl Structure {
    /// Adds a pointer, which is null for none.
    pub fn address(mut self, place: impl Into<Option<Place>>) -> Self {
        self.0.push(place.into().map_or(Field::Word(0), Field::Address));
        self
    }

    /// Adds 64-bit integers.
    pub fn words(mut self, words: &[usize]) -> Self {
        self.0.extend(words.iter().map(|&word| Field::Word(word as u64)));
        self
    }

    /// Adds 32-bit fields, and padding after an odd number of them.
    pub fn halves(mut self, halves: &[usize]) -> Self {
        let word = |pair: &[usize]| pair.iter().rfold(0, |high, &low| high << 32 | u64::from(low as u32));
        self.0.extend(halves.chunks(2).map(word).map(Field::Word));
        self
    }

    /// Adds a TMA descriptor. These come first, since they are aligned to 64 bytes.
    pub fn tensor_map(mut self, place: Place, map: TensorMap) -> Self {
        self.0.push(Field::Map(place, map));
        self
    }

    /// Adds the fields of an inner structure.
    pub fn then(mut self, inner: &Structure) -> Self {
        self.0.extend_from_slice(&inner.0);
        self
    }
}

/// How a kernel is launched.
pub(crate) struct Shape {
    pub blocks: usize,
    pub threads: usize,
    pub shared_bytes: usize,
}

/// One of the jobs that share a launch: its blocks, and the fields of the kernel's `Job`.
#[derive(Clone)]
pub(crate) struct Job {
    pub blocks: usize,
    pub fields: Structure,
}

pub(crate) struct Launches<'a> {
    compiler: &'a Compiler<'a>,
    scratch: Scratch,
    all: Vec<(Kernel, Grid, Structure)>,
}

impl<'a> Launches<'a> {
    pub fn new(compiler: &'a Compiler<'a>) -> Self {
        Launches { compiler, scratch: Scratch::default(), all: Vec::new() }
    }

    /// Sets aside a part of the workspace.
    pub fn scratch(&mut self, bytes: usize) -> Place {
        Place::Workspace(self.scratch.take(bytes))
    }

    /// Appends a launch of the kernel `name`, which calls `pdl_wait()`.
    pub fn push(&mut self, source: &Source, name: &str, shape: Shape, argument: Structure) -> Result<()> {
        let (kernel, shared_bytes) = (self.compiler.pdl_kernel(source, name)?, shape.shared_bytes as u32);
        if let Some(gpu) = self.compiler.gpu().filter(|_| shape.shared_bytes > DEFAULT_SHARED) {
            gpu.allow_shared_memory(kernel, shared_bytes)?;
        }
        self.all.push((
            kernel,
            Grid { shared_bytes, ..Grid::linear(shape.blocks, shape.threads as u32)? },
            argument,
        ));
        Ok(())
    }

    /// Lets the latest launch have clusters of more than [`LARGEST_CLUSTER`](super::LARGEST_CLUSTER) blocks.
    pub fn allow_large_clusters(&self) -> Result<()> {
        self.compiler
            .gpu()
            .zip(self.all.last())
            .map_or(Ok(()), |(gpu, last)| gpu.allow_large_clusters(last.0))
    }

    /// Appends as few launches as hold `jobs`, of a kernel that takes the `Jobs` of `jobs.cuh`. `source` is what comes before
    /// that file, and the text after it.
    pub fn push_jobs(
        &mut self,
        source: (&Source, &str),
        name: &str,
        threads: usize,
        mut jobs: Vec<Job>,
    ) -> Result<()> {
        jobs.retain(|job| job.blocks > 0);
        let Some(words) = jobs.first().map(|job| 1 + job.fields.0.len()) else { return Ok(()) };
        // Two sizes of table spare most compiling, and a single job the search.
        let capacity = if jobs.len() == 1 { 1 } else { 1 << (MOST_WORDS / words).ilog2() };
        let source =
            source.0.clone().constant("JOBS", capacity).text(include_str!("jobs.cuh")).text(source.1);
        for jobs in jobs.chunks(capacity) {
            let (mut argument, mut blocks) = (Structure::default(), 0);
            for place in 0..capacity {
                argument = argument.words(&[blocks]);
                blocks += jobs.get(place).map_or(0, |job| job.blocks);
            }
            let mut argument = jobs.iter().fold(argument, |argument, job| argument.then(&job.fields));
            argument.0.resize(capacity * words, Field::Word(0));
            self.push(&source, name, Shape { blocks, threads, shared_bytes: 0 }, argument)?;
        }
        Ok(())
    }

    /// # Safety
    /// Each structure is its kernel's argument, and with it the kernel keeps to the call's views and the workspace.
    pub unsafe fn into_plan(self) -> CudaPlan {
        let all = self.all;
        CudaPlan::new(self.scratch.len, move |stream, frame| {
            for (kernel, grid, argument) in &all {
                let mut words = Vec::new();
                for field in &argument.0 {
                    match field {
                        Field::Word(word) => words.push(*word),
                        Field::Address(place) => words.push(place.address(frame) as u64),
                        Field::Map(place, map) => {
                            words.extend(map.encode(stream.gpu(), place.address(frame))?)
                        }
                    }
                }
                // A structure that holds a descriptor is padded to its alignment.
                words.resize(words.len().next_multiple_of(8), 0);
                // SAFETY: the caller's promise.
                unsafe { stream.launch(*kernel, *grid, Args::new().words(words)) }?;
            }
            Ok(())
        })
    }
}
