//! The trait that every operation implements.

use std::any::Any;
use std::fmt::Debug;

use hotloop_hl::cuda::Launcher;
use hotloop_hl::{ALIGNMENT, Result};
use rayon::prelude::*;
use smallvec::SmallVec;

use crate::cuda::Compiler;
use crate::{Call, DType, View};

/// The views of an operation's inputs or outputs.
pub type Views = SmallVec<[View; 2]>;

/// `PartialEq` between operations of any types. Two are equal if they give the same results from the same inputs.
pub trait Equals: Any {
    /// Whether `other` has this type, and is equal.
    fn equals(&self, other: &dyn Op) -> bool;
}

impl<T: Op + PartialEq> Equals for T {
    fn equals(&self, other: &dyn Op) -> bool {
        (other as &dyn Any).downcast_ref() == Some(self)
    }
}

/// An operation on views of memory: a shape rule, a cost, and a plan for each kind of device.
///
/// # Safety
/// For any inputs that [`outputs`](Op::outputs) accepts, a plan touches only the elements of its
/// views and its workspace, writes every element of every output, and changes no input but the
/// [updated](Op::updates) ones.
pub unsafe trait Op: Equals + Debug + Send + Sync {
    /// The name in errors and profiles.
    fn name(&self) -> &str;

    /// Checks the inputs, and gives the views of the outputs. Each is [packed](View::is_packed).
    fn outputs(&self, inputs: &[View]) -> Result<Views>;

    /// How many of the last inputs are changed in place. Each must be [packed](View::is_packed).
    fn updates(&self) -> usize {
        0
    }

    /// Whether a call does more than write its results, as a collective does. A step then never drops or
    /// repeats it, and keeps the order of all such calls.
    fn has_effects(&self) -> bool {
        false
    }

    /// Whether a call can meet bad data, and then raises its stream's error.
    fn can_fault(&self) -> bool {
        false
    }

    /// The bytes that one call must read and write. By default, each operand once, and twice if it is changed.
    fn bytes(&self, call: &Call) -> u64 {
        let views = call.inputs().iter().chain(&call.inputs()[call.first_updated()..]).chain(call.outputs());
        views.map(|view| view.distinct_bytes() as u64).sum()
    }

    /// The arithmetic of one call. By default, one operation for each element of the largest operand.
    fn flops(&self, call: &Call) -> u64 {
        call.inputs().iter().chain(call.outputs()).map(View::len).max().unwrap_or(0) as u64
    }

    /// Makes the plan for a CPU.
    fn prepare_cpu(&self, call: &Call) -> Result<CpuPlan>;

    /// Makes the plan for a GPU: compiles, picks an algorithm, and states the workspace.
    fn prepare_cuda(&self, call: &Call, cuda: &Compiler) -> Result<CudaPlan>;
}

/// The least work that a call can be done with.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Cost {
    /// Arithmetic operations.
    pub flops: u64,
    /// Bytes read and written, each once.
    pub bytes: u64,
}

/// The addresses of one launch. Each is that of a view's first element. On a GPU a buffer starts at a
/// multiple of [`ALIGNMENT`], so a plan knows each address's alignment from the view's offset.
#[derive(Clone, Copy, Debug)]
pub struct Frame<'a> {
    /// One address for each input.
    pub inputs: &'a [usize],
    /// One address for each output.
    pub outputs: &'a [usize],
    /// Scratch memory of the size that the plan asked for, aligned as a buffer is.
    pub workspace: usize,
}

/// A [`Frame`] on the CPU, with the means to use all cores.
#[derive(Clone, Copy, Debug)]
pub struct CpuFrame<'a> {
    pub(crate) frame: Frame<'a>,
    pub(crate) in_pool: bool,
    pub(crate) faulted: bool,
}

impl<'a> std::ops::Deref for CpuFrame<'a> {
    type Target = Frame<'a>;

    fn deref(&self) -> &Frame<'a> {
        &self.frame
    }
}

impl CpuFrame<'_> {
    /// Calls `task` with each number below `tasks`, on all cores if the launch is large.
    ///
    /// So that results repeat, cut the work by its size alone and never by the number of threads.
    pub fn for_each(&self, tasks: usize, task: impl Fn(usize) + Send + Sync) {
        if self.in_pool && tasks > 1 {
            (0..tasks).into_par_iter().for_each(task)
        } else {
            (0..tasks).for_each(task)
        }
    }

    /// Cuts `0..len` into ranges of `piece`, and calls `task` with each as [`for_each`](Self::for_each) does.
    pub fn for_ranges(&self, len: usize, piece: usize, task: impl Fn(std::ops::Range<usize>) + Send + Sync) {
        let piece = piece.max(1);
        self.for_each(len.div_ceil(piece), |index| task(index * piece..len.min((index + 1) * piece)));
    }

    /// The frame for a plan that this one runs as a part of itself.
    pub fn part<'b>(&self, inputs: &'b [usize], outputs: &'b [usize], workspace: usize) -> CpuFrame<'b> {
        CpuFrame { frame: Frame { inputs, outputs, workspace }, in_pool: self.in_pool, faulted: self.faulted }
    }
}

type CpuLaunch = dyn Fn(&CpuFrame) -> Result<()> + Send + Sync;
type CudaLaunch = dyn Fn(&Launcher, &Frame) -> Result<()> + Send + Sync;

/// A call, made ready for a CPU.
pub struct CpuPlan {
    pub(crate) workspace: usize,
    /// Whether it looks at the stream's error.
    pub(crate) reads_faults: bool,
    launch: Box<CpuLaunch>,
}

impl CpuPlan {
    /// A plan that needs `workspace` bytes. An error from `launch` reports bad data, and must leave
    /// the outputs written.
    pub fn new(workspace: usize, launch: impl Fn(&CpuFrame) -> Result<()> + Send + Sync + 'static) -> Self {
        Self { workspace, reads_faults: false, launch: Box::new(launch) }
    }

    /// As [`new`](Self::new), for a plan that looks at the stream's error, and so follows all calls that may raise one.
    pub(crate) fn reading_faults(launch: impl Fn(&CpuFrame) -> Result<()> + Send + Sync + 'static) -> Self {
        Self { reads_faults: true, ..Self::new(0, launch) }
    }

    /// # Safety
    /// The frame's addresses hold the views that the plan was made for, and nothing else uses them.
    pub(crate) unsafe fn run(&self, frame: &CpuFrame) -> Result<()> {
        (self.launch)(frame)
    }
}

/// A call, made ready for a GPU.
pub struct CudaPlan {
    pub(crate) workspace: usize,
    /// Whether it reads or writes the stream's error record.
    pub(crate) uses_faults: bool,
    launch: Box<CudaLaunch>,
}

impl CudaPlan {
    /// A plan that needs `workspace` bytes. `launch` never allocates or waits, so it can be captured.
    pub fn new(
        workspace: usize,
        launch: impl Fn(&Launcher, &Frame) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self { workspace, uses_faults: false, launch: Box::new(launch) }
    }

    /// # Safety
    /// The frame's addresses hold the views that the plan was made for, until the work has run.
    pub(crate) unsafe fn run(&self, stream: &Launcher, frame: &Frame) -> Result<()> {
        (self.launch)(stream, frame)
    }
}

/// Lays the parts of a workspace out one after another.
#[derive(Default)]
pub(crate) struct Scratch {
    pub len: usize,
}

impl Scratch {
    /// Sets aside `bytes`, and returns their offset.
    pub fn take(&mut self, bytes: usize) -> usize {
        let offset = self.len.next_multiple_of(ALIGNMENT);
        self.len = offset + bytes;
        offset
    }
}

/// The inputs as an array, or an error if there are not `N`.
pub(crate) fn exactly<const N: usize>(inputs: &[View]) -> Result<&[View; N]> {
    inputs.try_into().map_err(|_| hotloop_hl::error!(Invalid, "expected {N} inputs, found {}", inputs.len()))
}

/// Checks that `view` is dense, with this type and shape.
pub(crate) fn expect_dense(view: &View, dtype: DType, shape: &[usize]) -> Result<()> {
    let fits = view.dtype() == dtype && view.shape() == shape && view.is_dense();
    hotloop_hl::ensure!(fits, "expected dense {dtype}{shape:?}, found {view:?}");
    Ok(())
}

/// Checks that `view` starts its buffer, and has the type, shape and layout of `expected`.
pub(crate) fn expect_like(view: &View, expected: &View) -> Result<()> {
    let fits = view.dtype() == expected.dtype() && view.offset() == 0 && view.has_layout_of(expected);
    hotloop_hl::ensure!(fits, "expected {expected:?}, found {view:?}");
    Ok(())
}
