//! What the CUDA forms of operations share: putting source together, and choosing launch shapes.

pub(crate) mod launches;

use std::cell::Cell;
use std::ffi::c_void;
use std::fmt::{Display, Write};

use hotloop_hl::cuda::{Args, FAULT_SOURCE, FaultCode, Gpu, Grid, Kernel, Launcher, Target, compile};
use hotloop_hl::{Result, Stream, error};

use crate::{Call, CudaPlan, DType, Tuning, View};

/// The threads of a block, unless a kernel has a reason for another number.
pub(crate) const THREADS: usize = 256;

/// Tiles in shared memory and in registers, for tensor cores; and after that, Hopper's barriers, TMA and wgmma.
pub(crate) const TILE_SOURCE: &str = include_str!("tile.cuh");
pub(crate) const HOPPER_SOURCE: &str = include_str!("hopper.cuh");
/// The threads that issue a wgmma together, and all the shared memory that a Hopper's block can have.
pub(crate) const WARPGROUP: usize = 128;
pub(crate) const HOPPER_SHARED: usize = 227 << 10;
/// The shared memory that a block gets without asking.
pub(crate) const DEFAULT_SHARED: usize = 48 << 10;
/// The most blocks of a cluster that every GPU with clusters can run.
pub(crate) const LARGEST_CLUSTER: usize = 8;

/// Compiles kernels for a stream's GPU, or ahead of time for one that is absent.
pub struct Compiler<'a> {
    target: Target,
    stream: Option<&'a Stream>,
    tuning: Tuning,
    gave_fault: Cell<bool>,
}

impl<'a> Compiler<'a> {
    pub(crate) fn for_stream(stream: &'a Stream) -> Option<Self> {
        stream.gpu().map(|gpu| Compiler {
            target: gpu.target(),
            stream: Some(stream),
            tuning: Tuning::Off,
            gave_fault: Cell::new(false),
        })
    }

    pub(crate) fn ahead_of_time(target: Target) -> Self {
        Compiler { target, stream: None, tuning: Tuning::Off, gave_fault: Cell::new(false) }
    }

    pub(crate) fn tuning(&self) -> Tuning {
        self.tuning
    }

    pub(crate) fn plan(mut self, call: &Call, tuning: Tuning) -> Result<CudaPlan> {
        let found = self.target.architecture;
        if found < hotloop_hl::cuda::OLDEST_ARCHITECTURE {
            let (major, minor) = (found / 10, found % 10);
            return Err(error!(
                Unavailable,
                "a GPU needs compute capability 7.0 or later, not {major}.{minor}"
            ));
        }
        self.tuning = tuning;
        let mut plan = call.op().prepare_cuda(call, &self)?;
        plan.uses_faults = self.gave_fault.get();
        Ok(plan)
    }

    /// What the kernels are compiled and sized for.
    pub fn target(&self) -> Target {
        self.target
    }

    /// The GPU; none when compiling ahead of time, where a plan is made but never launched.
    pub fn gpu(&self) -> Option<&'static Gpu> {
        self.stream?.gpu()
    }

    /// The stream that the plan is for; none when compiling ahead of time.
    pub fn stream(&self) -> Option<&'a Stream> {
        self.stream
    }

    /// The kernel called `name` in `source`.
    pub fn kernel(&self, source: &Source, name: &str) -> Result<Kernel> {
        match self.gpu() {
            Some(gpu) => gpu.kernel(&source.0, name),
            None => compile(&source.0, self.target.architecture).map(|_| Kernel::UNLOADED),
        }
    }

    /// As [`kernel`](Self::kernel), with programmatic dependent launch (PDL). The kernel calls `pdl_wait()` before it
    /// touches memory.
    pub(crate) fn pdl_kernel(&self, source: &Source, name: &str) -> Result<Kernel> {
        self.kernel(source, name).map(Kernel::with_pdl)
    }

    /// The words of a kernel's `Fault` argument. In `message`, `{0}` to `{2}` stand for its values.
    pub fn fault(&self, call: &Call, message: &str) -> Result<[u64; 3]> {
        debug_assert!(call.op().can_fault(), "{} does not say that it can fault", call.op().name());
        self.fault_argument(|| FaultCode::of(call.blame(error!(Data, "{message}"))))
    }

    /// As [`fault`](Self::fault), for a kernel that only asks whether one is raised.
    pub(crate) fn error_record(&self) -> Result<[u64; 3]> {
        self.fault_argument(|| FaultCode::NONE)
    }

    fn fault_argument(&self, code: impl FnOnce() -> FaultCode) -> Result<[u64; 3]> {
        let Some(stream) = self.stream else { return Ok([0; 3]) };
        self.gave_fault.set(true);
        Ok(stream.fault_record()?.argument(code()))
    }
}

/// CUDA source that begins with the element types and helpers of `prelude.cu`.
#[derive(Clone, Debug)]
pub struct Source(String);

impl Source {
    /// The prelude alone.
    pub fn new() -> Self {
        Source([include_str!("prelude.cu"), FAULT_SOURCE].concat())
    }

    /// Adds an integer or boolean constant.
    pub fn constant(mut self, name: &str, value: impl Display) -> Self {
        let _ = writeln!(self.0, "constexpr auto {name} = {value};");
        self
    }

    /// Adds an integer that the preprocessor can test.
    pub(crate) fn define(self, name: &str, value: usize) -> Self {
        self.text(&format!("#define {name} {value}"))
    }

    /// Adds a name for an element type.
    pub fn element(self, name: &str, dtype: DType) -> Self {
        self.text(&format!("typedef {} {name};", c_type(dtype)))
    }

    /// Adds any text.
    pub fn text(mut self, text: &str) -> Self {
        self.0.push_str(text);
        self.0.push('\n');
        self
    }
}

impl Default for Source {
    fn default() -> Self {
        Self::new()
    }
}

/// `source`, and then [`TILE_SOURCE`] for elements of `dtype`.
pub(crate) fn with_tiles(source: Source, dtype: DType) -> Source {
    source.define("F16", usize::from(dtype == DType::F16)).text(TILE_SOURCE)
}

/// The prelude's name for an element type.
pub(crate) fn c_type(dtype: DType) -> &'static str {
    if dtype == DType::Bool { "flag" } else { dtype.name() }
}

/// For a kernel that learns a float's type when it runs: 0 for f32, 1 for bf16 and 2 for f16.
pub(crate) fn float_code(dtype: DType) -> usize {
    [DType::F32, DType::Bf16].iter().position(|&own| own == dtype).unwrap_or(2)
}

/// The grid with at least `threads` threads.
pub(crate) fn grid_of(threads: usize) -> Result<Grid> {
    Grid::linear(threads.div_ceil(THREADS), THREADS as u32)
}

/// Launches a kernel whose arguments are all addresses or sizes.
///
/// # Safety
/// `words`, joined, are the kernel's arguments, and describe valid memory.
pub(crate) unsafe fn launch(stream: &Launcher, kernel: Kernel, grid: Grid, words: &[&[usize]]) -> Result<()> {
    let mut args = Args::new();
    for &word in words.iter().copied().flatten() {
        args.size(word);
    }
    // SAFETY: the caller's promise.
    unsafe { stream.launch(kernel, grid, &args) }
}

/// The plan of one kernel that takes the inputs' addresses, the outputs', and then what `rest` appends.
///
/// # Safety
/// Those are the kernel's arguments, and with them it keeps to the call's views.
pub(crate) unsafe fn one_kernel(
    kernel: Kernel,
    grid: Grid,
    rest: impl Fn(&mut Args) -> &mut Args + Send + Sync + 'static,
) -> CudaPlan {
    CudaPlan::new(0, move |stream, frame| {
        let mut args = Args::new();
        for &address in frame.inputs.iter().chain(frame.outputs) {
            args.address(address);
        }
        // SAFETY: the caller's promise.
        unsafe { stream.launch(kernel, grid, rest(&mut args)) }
    })
}

/// A plan that was made ahead of time, where a library cannot be asked.
pub(crate) fn without_gpu() -> CudaPlan {
    CudaPlan::new(0, |_, _| Err(error!(Invalid, "the plan was made without a GPU")))
}

/// The pointer and size of a value, as NVIDIA's libraries take an attribute.
pub(crate) fn attribute<T>(value: &T) -> (*const c_void, usize) {
    (std::ptr::from_ref(value).cast(), size_of::<T>())
}

/// The most elements, up to 16 bytes' worth, that can be read as one aligned piece from each row of
/// each view, where rows are `width` long and lie along the last axis.
pub(crate) fn row_vector(width: usize, views: &[&View]) -> usize {
    let mut all_bits = width;
    let mut widest = 1;
    for view in views {
        let outer = view.shape().iter().zip(view.strides()).take(view.rank().saturating_sub(1));
        all_bits |=
            outer.filter(|(size, _)| **size > 1).fold(view.offset(), |bits, (_, stride)| bits | stride);
        widest = widest.max(view.dtype().size());
    }
    1 << (all_bits | (16 / widest)).trailing_zeros()
}

/// How a kernel that works row by row shares its threads out.
#[derive(Clone, Copy)]
pub(crate) struct Rows {
    /// Threads that work on one row: part of a warp, or a whole block.
    pub lanes: usize,
    pub threads: usize,
}

impl Rows {
    /// For rows of `pieces` loads.
    pub fn new(pieces: usize) -> Rows {
        let lanes = match pieces {
            0..=256 => pieces.next_power_of_two().min(32),
            _ => (pieces / 8).next_power_of_two().clamp(64, 1024),
        };
        Rows { lanes, threads: if lanes > 32 { lanes } else { 128 } }
    }

    pub fn define(self, source: Source) -> Source {
        source.constant("LANES", self.lanes).constant("THREADS", self.threads).text(include_str!("rows.cu"))
    }

    pub fn grid(self, rows: usize) -> Result<Grid> {
        Grid::linear(rows.div_ceil(self.threads / self.lanes), self.threads as u32)
    }
}
