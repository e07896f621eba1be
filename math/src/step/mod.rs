//! The recorded step: its closure is run once without executing anything, the list is rewritten by the
//! passes, laid out in one arena, and replayed.

mod arena;
mod check;
mod fit;
mod labels;
mod list;
mod lower;
mod outputs;
mod passes;
mod placement;
pub(crate) mod recorder;
mod recordings;
mod regroup;
mod replay;
mod rewrite;
mod streams;
mod switch;
mod variadic;
mod verify;

pub use fit::StepMemory;
use hotloop_hl::Result;
pub(crate) use list::ValueId;
pub use outputs::Outputs;
pub use passes::Pass;
pub use recorder::is_recording;
pub use replay::Scheduled;
pub use switch::Switch;
pub use variadic::VariadicStep;

use crate::Tensor;

/// How a [`Step`] runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Execution {
    /// The recording is replayed as a whole, without waiting for it.
    #[default]
    Replay,
    /// For debugging: the recording runs one operation at a time and waits for each, so that a fault has a name.
    Stepwise,
    /// Nothing is recorded: the closure runs each time, and its tensors can be read.
    Eager,
}

/// A function of `N` tensors that is recorded once and then replayed: as one CUDA graph on a GPU.
///
/// A recording is made for each set of input shapes and types, [`Modes`](crate::Modes), [`Switch`] values and stream.
/// Everything else that the closure reads on the host is frozen then, so what varies between runs must be
/// an input or a [`State`](crate::State). To notice a mistake there, the closure is [run again](Step::check_every)
/// now and then. Random operations draw new numbers in each run. Results are untracked, and later runs do not
/// overwrite them. [`VariadicStep`] takes any number of inputs.
///
/// A recording that is too large for the device's free memory, or for [its limit](hotloop_hl::Device::set_memory_limit),
/// recomputes activations until it fits. That changes no bit.
///
/// ```
/// # use hotloop_math::{State, Step, Tensor};
/// let weight = State::new(&Tensor::from_slice(&[1.0f32, 2.0], [2])?)?;
/// let mut step = Step::new(|[x]| {
///     let w = weight.get()?.tracked()?;
///     let loss = w.mul(x)?.sum()?;
///     let gradients = loss.backward()?;
///     weight.assign(&w.sub(gradients.of(&w)?)?)?;
///     Ok(loss)
/// });
/// let x = Tensor::from_slice(&[0.5f32, 0.5], [2])?;
/// assert_eq!(step.run([&x])?.item::<f32>()?, 1.5);
/// assert_eq!(step.run([&x])?.item::<f32>()?, 1.0);
/// # Ok::<(), hotloop_hl::Error>(())
/// ```
pub struct Step<'a, const N: usize, O = Tensor>(VariadicStep<'a, O>);

impl<'a, const N: usize, O: Outputs> Step<'a, N, O> {
    /// A step that does what `body` does.
    pub fn new(mut body: impl FnMut([&Tensor; N]) -> Result<O> + Send + 'a) -> Self {
        Step(VariadicStep::new(move |inputs| body(std::array::from_fn(|index| &inputs[index]))))
    }

    /// Sets how the step runs.
    #[must_use]
    pub fn execution(self, execution: Execution) -> Self {
        Step(self.0.execution(execution))
    }

    /// Sets how many recordings are kept, at least 1. At first that is as many as fit in about 512 MiB, and at least
    /// 32. The least recently used goes first, and a warning says when one that has gone is needed again.
    #[must_use]
    pub fn capacity(self, recordings: usize) -> Self {
        Step(self.0.capacity(recordings))
    }

    /// Sets after how many runs the closure is recorded again, to fail with what differs. That finds a host value
    /// that it reads and that has changed. The run after such an error records afresh.
    ///
    /// At first, each recording is checked at its runs 2, 4, 8 and so on, and at least every 1,024 runs of the step.
    /// With 0 it never is, so the closure runs only once for each recording.
    #[must_use]
    pub fn check_every(self, runs: u64) -> Self {
        Step(self.0.check_every(runs))
    }

    /// Turns one pass of the step compiler on or off, to measure what it gains or to rule it out as a cause.
    #[must_use]
    pub fn pass(self, pass: Pass, on: bool) -> Self {
        Step(self.0.pass(pass, on))
    }

    /// Gives our own GEMM all that it can take, on so many `multiprocessors`, to test or time it. `tiles` are a
    /// width and the parts of split-K.
    #[doc(hidden)]
    #[must_use]
    pub fn force_gemm(self, multiprocessors: usize, tiles: Option<[usize; 2]>) -> Self {
        Step(self.0.force_gemm(multiprocessors, tiles))
    }

    /// Runs in fp8 all matmuls that allow it and can, whatever they gain, to test that.
    #[doc(hidden)]
    #[must_use]
    pub fn force_fp8(self) -> Self {
        Step(self.0.force_fp8())
    }

    /// Runs the step, and records it first if it has not seen such inputs.
    #[track_caller]
    pub fn run(&mut self, inputs: [impl AsRef<Tensor>; N]) -> Result<O> {
        self.0.run(&inputs)
    }

    /// Records the step for such inputs ahead of time. Nothing runs, and no state changes.
    pub fn prepare(&mut self, inputs: [impl AsRef<Tensor>; N]) -> Result<()> {
        self.0.prepare(&inputs)
    }

    /// [Prepares](Self::prepare) the step for such inputs, and tells what it takes of memory and what it recomputes to fit.
    pub fn memory(&mut self, inputs: [impl AsRef<Tensor>; N]) -> Result<StepMemory> {
        self.0.memory(&inputs)
    }

    /// How many recordings the step holds.
    pub fn recordings(&self) -> usize {
        self.0.recordings()
    }

    /// The operations that such inputs would run, one to a line, for reading. The format may change.
    pub fn listing(&mut self, inputs: [impl AsRef<Tensor>; N]) -> Result<String> {
        self.0.listing(&inputs)
    }

    /// As [`listing`](Self::listing): the list as it is recorded, and again after each pass that changes it.
    pub fn explain(&mut self, inputs: [impl AsRef<Tensor>; N]) -> Result<String> {
        self.0.explain(&inputs)
    }

    #[doc(hidden)]
    pub fn compile_for(&mut self, inputs: [impl AsRef<Tensor>; N], architecture: u32) -> Result<()> {
        self.0.compile_for(&inputs, architecture)
    }

    #[doc(hidden)]
    pub fn schedule(&mut self, inputs: [impl AsRef<Tensor>; N]) -> Result<(Vec<Scheduled>, usize)> {
        self.0.schedule(&inputs)
    }
}

impl<const N: usize, O> std::fmt::Debug for Step<'_, N, O> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}
