//! Matmuls and the work around them as one launch of our own GEMM, which only Hopper can run. The step compiler puts it
//! together from [`Segment`]s. A CPU runs it too, part by part.

mod cpu;
mod cuda;
mod epilogue;
mod layout;
mod pair;
mod segment;
mod tiling;

use hotloop_hl::{Result, ensure, error};
use layout::Layout;
pub use pair::{Pair, Read};
use segment::Kind;
pub use segment::{Axis, Segment, Summary};
use tiling::Tiling;

use crate::cuda::Compiler;
use crate::ops::elementwise::fused::SumParts;
use crate::ops::elementwise::place;
use crate::{Call, CpuPlan, CudaPlan, Op, View, Views};

/// CUDA source that makes an expression's functions those of an epilogue.
pub(crate) const SHORT_FUNCTIONS: &str = include_str!("functions.cuh");

/// How an output stands for a segment's result.
pub enum Output {
    /// It is the result, as `[1, rows, columns]`.
    Whole,
    /// This operation makes the result of it.
    Parts(SumParts),
    /// It is this summary of the result.
    Summary(Summary),
}

/// One or more segments, with an output for each of their results.
#[derive(Clone, Debug, PartialEq)]
pub struct FusedMatmul {
    name: String,
    /// Their values are positions among the inputs, and among the outputs.
    segments: Vec<Segment>,
    inputs: Vec<View>,
    /// None if only a CPU can run it.
    kernel: Option<(Layout, Tiling)>,
}

fn has_fp8(segments: &[Segment]) -> bool {
    segments.iter().flat_map(|segment| &segment.pairs).any(Pair::is_fp8)
}

impl FusedMatmul {
    /// The operation, and what it reads. Its tiles, and so the order of its sums, are chosen for so many
    /// `multiprocessors`; for a test, as near as can be to a `wanted` width and number of parts.
    pub fn new(
        segments: &[Segment],
        multiprocessors: usize,
        wanted: Option<[usize; 2]>,
    ) -> (FusedMatmul, Vec<Read>) {
        let (mut reads, mut outputs) = (Vec::new(), 0..);
        let mut position = |value: usize, view: &View| place(&mut reads, (value, view.clone()));
        let own = segments.iter().map(|own| own.renamed(&mut position, |_| outputs.next().unwrap_or(0)));
        let own = Vec::from_iter(own);
        let mut names = vec![if has_fp8(segments) { "matmul_fp8" } else { "matmul" }];
        for &name in segments.iter().flat_map(|segment| &segment.names) {
            place(&mut names, name);
        }
        let inputs = reads.iter().map(|(_, view)| view.clone()).collect();
        let kernel = Layout::of(segments)
            .map(|layout| (layout, Tiling::best(segments, &layout, multiprocessors, wanted)));
        (FusedMatmul { name: names.join("+"), segments: own, inputs, kernel }, reads)
    }

    /// An estimate of the time that a Hopper takes for `segments` in one launch; none if it cannot run them so.
    pub fn microseconds(segments: &[Segment], multiprocessors: usize) -> Option<f64> {
        Some(Tiling::best(segments, &Layout::of(segments)?, multiprocessors, None).microseconds)
    }

    /// Whether it multiplies any operands in fp8.
    pub fn has_fp8(&self) -> bool {
        has_fp8(&self.segments)
    }

    /// What each output is.
    pub fn output_kinds(&self) -> impl Iterator<Item = Output> {
        self.segments.iter().flat_map(Segment::outputs).map(|(kind, dtype)| match kind {
            Kind::Stored => Output::Whole,
            Kind::ColumnSum | Kind::RowSum => Output::Parts(SumParts::of(dtype)),
            Kind::Summary(summary) => Output::Summary(summary),
        })
    }
}

// SAFETY: the inputs are the views that the segments were made from, and the plans walk exactly those.
unsafe impl Op for FusedMatmul {
    fn name(&self) -> &str {
        &self.name
    }

    fn outputs(&self, inputs: &[View]) -> Result<Views> {
        ensure!(self.inputs == inputs, "these are not the inputs that were fused");
        self.segments.iter().flat_map(|own| own.outputs().map(|output| own.output_view(output))).collect()
    }

    fn flops(&self, _: &Call) -> u64 {
        self.segments.iter().fold(0, |flops, segment| flops.saturating_add(segment.flops()))
    }

    fn prepare_cpu(&self, _: &Call) -> Result<CpuPlan> {
        cpu::plan(&self.segments)
    }

    fn prepare_cuda(&self, _: &Call, compiler: &Compiler) -> Result<CudaPlan> {
        let kernel = self.kernel.as_ref().filter(|_| compiler.target().architecture == 90);
        let (layout, tiling) = kernel.ok_or_else(|| error!(Unavailable, "this GPU has no kernel for it"))?;
        cuda::plan(&self.segments, layout, tiling, compiler)
    }
}
