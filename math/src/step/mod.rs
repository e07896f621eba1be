//! The recorded step: its closure is run once without executing anything, the list is rewritten by the
//! passes, laid out in one arena, and replayed.

mod arena;
mod check;
mod labels;
mod lanes;
mod list;
mod lower;
mod outputs;
mod passes;
pub(crate) mod recorder;
mod recordings;
mod replay;
mod switch;

use hotloop_hl::cuda::Target;
use hotloop_hl::profile::{self, Cause, hooks};
use hotloop_hl::{Buffer, Result, Stream, Worker, ensure, error};
use hotloop_kernels::View;
pub(crate) use list::ValueId;
pub use outputs::Outputs;
pub use passes::Pass;
use passes::Passes;
use recorder::Recording;
use recordings::{Key, Recordings};
use replay::Replay;
pub use switch::Switch;

use crate::site::caller;
use crate::{Tensor, transaction};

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

type Body<'a, const N: usize, O> = dyn FnMut([&Tensor; N]) -> Result<O> + Send + 'a;

/// A function of `N` tensors that is recorded once and then replayed: as one CUDA graph on a GPU.
///
/// A recording is made for each set of input shapes and types, [`Modes`](crate::Modes), [`Switch`] values and stream.
/// Everything else that the closure reads on the host is frozen then, so what varies between runs must be
/// an input or a [`State`](crate::State). To notice a mistake there, the closure is [run again](Step::check_every)
/// now and then. Random operations draw new numbers in each run. Results are untracked, and later runs do not
/// overwrite them.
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
pub struct Step<'a, const N: usize, O = Tensor> {
    body: Box<Body<'a, N, O>>,
    execution: Execution,
    chosen: Vec<(Pass, bool)>,
    recordings: Recordings,
    /// Shared by all recordings, and as large as the largest needs.
    arena: Option<Buffer>,
}

impl<'a, const N: usize, O: Outputs> Step<'a, N, O> {
    /// A step that does what `body` does.
    pub fn new(body: impl FnMut([&Tensor; N]) -> Result<O> + Send + 'a) -> Self {
        let (body, recordings) = (Box::new(body), Recordings::default());
        Step { body, execution: Execution::Replay, chosen: Vec::new(), recordings, arena: None }
    }

    /// Sets how the step runs.
    #[must_use]
    pub fn execution(mut self, execution: Execution) -> Self {
        self.execution = execution;
        self
    }

    /// Sets how many recordings are kept, at least 1. At first that is as many as fit in about 512 MiB, and at least
    /// 32. The least recently used goes first, and a warning says when one that has gone is needed again.
    #[must_use]
    pub fn capacity(mut self, recordings: usize) -> Self {
        self.recordings.capacity = Some(recordings.max(1));
        self
    }

    /// Sets after how many runs the closure is recorded again, to fail with what differs. That finds a host value
    /// that it reads and that has changed. The run after such an error records afresh.
    ///
    /// At first, each recording is checked at its runs 2, 4, 8 and so on, and at least every 1,024 runs of the step.
    /// With 0 it never is, so the closure runs only once for each recording.
    #[must_use]
    pub fn check_every(mut self, runs: u64) -> Self {
        self.recordings.check_every = Some(runs);
        self
    }

    /// Turns one pass of the step compiler on or off, to measure what it gains or to rule it out as a cause.
    #[must_use]
    pub fn pass(mut self, pass: Pass, on: bool) -> Self {
        self.chosen.push((pass, on));
        self.recordings.clear();
        self
    }

    /// Runs the step, and records it first if it has not seen such inputs.
    #[track_caller]
    pub fn run(&mut self, inputs: [impl AsRef<Tensor>; N]) -> Result<O> {
        let inputs = inputs.each_ref().map(AsRef::as_ref);
        // Inside another step's recording, this one simply becomes a part of it.
        let outputs = if self.execution == Execution::Eager || recorder::is_recording() {
            let inputs = inputs.map(Tensor::detach);
            transaction::run(|| (self.body)(inputs.each_ref()))?
                .into_tensors()
                .iter()
                .map(Tensor::detach)
                .collect()
        } else {
            let caller = caller();
            self.replay(inputs).map_err(|error| error.at(caller))?
        };
        if !recorder::is_recording() {
            hooks::step_ran();
        }
        O::from_tensors(outputs).ok_or_else(|| error!(Invalid, "the step's outputs do not fit their type"))
    }

    /// Records the step for such inputs ahead of time. Nothing runs, and no state changes.
    pub fn prepare(&mut self, inputs: [impl AsRef<Tensor>; N]) -> Result<()> {
        let inputs = inputs.each_ref().map(AsRef::as_ref);
        let stream = stream_for(&inputs)?;
        self.select(inputs, &stream)?;
        let (replay, arena) = self.latest(&stream)?;
        replay.bind(arena)
    }

    /// How many recordings the step holds.
    pub fn recordings(&self) -> usize {
        self.recordings.len()
    }

    /// The operations that such inputs would run, one to a line, for reading. The format may change.
    pub fn listing(&mut self, inputs: [impl AsRef<Tensor>; N]) -> Result<String> {
        let inputs = inputs.each_ref().map(AsRef::as_ref);
        let list = self.record(inputs)?.list;
        Ok(self.passes(&stream_for(&inputs)?).run(list, |_, _| {})?.to_string())
    }

    /// As [`listing`](Self::listing): the list as it is recorded, and again after each pass that changes it.
    pub fn explain(&mut self, inputs: [impl AsRef<Tensor>; N]) -> Result<String> {
        let inputs = inputs.each_ref().map(AsRef::as_ref);
        let list = self.record(inputs)?.list;
        let mut latest = list.to_string();
        let mut text = format!("## recorded: {} operations\n{latest}", list.nodes.len());
        self.passes(&stream_for(&inputs)?).run(list, |pass, list| {
            if std::mem::replace(&mut latest, list.to_string()) != latest {
                text += &format!("\n## after {pass}: {} operations\n{latest}", list.nodes.len());
            }
        })?;
        Ok(text)
    }

    fn passes(&self, stream: &Stream) -> Passes<'_> {
        Passes { chosen: &self.chosen, target: stream.gpu().map(|gpu| gpu.target()) }
    }

    /// Compiles the CUDA kernels that such inputs need, eagerly and replayed, for a GPU that need not be
    /// present: `architecture` is 90 for sm_90. The project's tests use this where there is no GPU.
    #[doc(hidden)]
    pub fn compile_for(&mut self, inputs: [impl AsRef<Tensor>; N], architecture: u32) -> Result<()> {
        let (list, target) =
            (self.record(inputs.each_ref().map(AsRef::as_ref))?.list, Target::new(architecture, 132));
        let lowered = lower::lower(
            Passes { chosen: &self.chosen, target: Some(target) }.run(list.clone(), |_, _| {})?,
        )?;
        list.nodes.iter().chain(&lowered.list.nodes).try_for_each(|node| node.call.compile_for(target))?;
        hotloop_kernels::program::Program::compile_for(target)
    }

    fn record(&mut self, inputs: [&Tensor; N]) -> Result<Recording> {
        Self::record_with(&mut *self.body, inputs, None)
    }

    fn record_with(
        body: &mut Body<'a, N, O>,
        inputs: [&Tensor; N],
        checked: Option<&Recording>,
    ) -> Result<Recording> {
        let _wait = profile::wait(Cause::Recording);
        let stand_ins =
            |tensors: &[Tensor]| Ok(body(std::array::from_fn(|index| &tensors[index]))?.into_tensors());
        let made = checked.map(|recording| recording.made.clone()).unwrap_or_default();
        recorder::record_body(stream_for(&inputs)?.device(), &dense_views(&inputs)?, made, stand_ins)
    }

    fn replay(&mut self, inputs: [&Tensor; N]) -> Result<Vec<Tensor>> {
        let stream = stream_for(&inputs)?;
        let is_new = self.select(inputs, &stream)?;
        let is_checked = !is_new && self.recordings.is_check_due();
        if is_checked {
            let old = &self.recordings.latest().recording;
            let new = Self::record_with(&mut *self.body, inputs, Some(old))?;
            if let Some(error) = check::difference(old, &new, &stream)? {
                self.recordings.clear();
                return Err(error);
            }
        }
        self.recordings.count_run(is_new || is_checked);
        let stepwise = self.execution == Execution::Stepwise;
        let (replay, arena) = self.latest(&stream)?;
        replay.run(&inputs, arena, &stream, stepwise)
    }

    /// Makes the recording for these inputs the latest. Returns whether it is new.
    fn select(&mut self, inputs: [&Tensor; N], stream: &Stream) -> Result<bool> {
        if self.recordings.select(&inputs, stream) {
            return Ok(false);
        }
        let (_wait, key) = (profile::wait(Cause::Recording), Key::new(&inputs, stream)?);
        log::debug!("recording a step for inputs {:?}", key.inputs);
        let replay = Replay::new(self.record(inputs)?, stream, self.passes(stream))?;
        self.recordings.insert(key, replay);
        Ok(true)
    }

    /// The latest recording, and an arena that is large enough for it.
    fn latest(&mut self, stream: &Stream) -> Result<(&mut Replay, &Buffer)> {
        let replay = self.recordings.latest();
        // The old arena goes first, so that the two never exist together.
        let kept = self
            .arena
            .take()
            .filter(|arena| arena.device() == stream.device() && arena.len() >= replay.arena_len);
        let arena = kept
            .map_or_else(|| Buffer::zeroed(stream, replay.arena_len), Ok)
            .map_err(|error| error.during("step"))?;
        Ok((replay, self.arena.insert(arena)))
    }
}

impl<const N: usize, O> std::fmt::Debug for Step<'_, N, O> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "a step of {N} inputs with {} recordings", self.recordings.len())
    }
}

fn dense_views(inputs: &[&Tensor]) -> Result<Vec<View>> {
    inputs.iter().map(|input| View::dense(input.dtype(), input.shape())).collect()
}

/// A step runs on its inputs' device; with no inputs, on the worker's.
fn stream_for(inputs: &[&Tensor]) -> Result<Stream> {
    let device = inputs.first().map_or_else(Worker::device, |input| input.device());
    for input in inputs {
        ensure!(
            input.device() == device,
            "a step's inputs are on different devices, {device} and {}",
            input.device()
        );
    }
    Worker::stream_on(device)
}
