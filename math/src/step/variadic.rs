//! The step itself, which takes any number of inputs. [`Step`](super::Step) fixes that number in its type.

use hotloop_hl::cuda::Target;
use hotloop_hl::profile::{self, Cause};
use hotloop_hl::{Buffer, ErrorKind, Result, Stream, Worker, ensure, error};
use smallvec::SmallVec;

use super::fit::{StepMemory, fits};
use super::passes::{Hopper, Passes};
use super::recorder::{self, Recording};
use super::recordings::{Key, Recordings, dense_views};
use super::replay::{Replay, Scheduled};
use super::{Execution, Outputs, Pass, check, lower};
use crate::site::caller;
use crate::{Tensor, transaction};

type Body<'a, O> = dyn FnMut(&[Tensor]) -> Result<O> + Send + 'a;

/// A [`Step`](super::Step) whose number of inputs is decided at run time. Each number has its own recordings.
///
/// ```
/// # use hotloop_math::{DType, Tensor, VariadicStep};
/// let mut total = VariadicStep::new(|parts| Tensor::stack(parts, 0)?.sum());
/// for count in [3, 20] {
///     let parts = vec![Tensor::ones([2], DType::F32)?; count];
///     assert_eq!(total.run(&parts)?.item::<f32>()?, 2.0 * count as f32);
/// }
/// # Ok::<(), hotloop_hl::Error>(())
/// ```
pub struct VariadicStep<'a, O = Tensor> {
    body: Box<Body<'a, O>>,
    execution: Execution,
    chosen: Vec<(Pass, bool)>,
    forced_gemm: Option<Hopper>,
    forces_fp8: bool,
    recordings: Recordings,
    /// Shared by all recordings, and as large as the largest needs.
    arena: Option<Buffer>,
}

impl<'a, O: Outputs> VariadicStep<'a, O> {
    /// A step that does what `body` does.
    pub fn new(body: impl FnMut(&[Tensor]) -> Result<O> + Send + 'a) -> Self {
        let (body, recordings) = (Box::new(body), Recordings::default());
        VariadicStep {
            body,
            execution: Execution::Replay,
            chosen: Vec::new(),
            forced_gemm: None,
            forces_fp8: false,
            recordings,
            arena: None,
        }
    }

    /// As [`Step::execution`](super::Step::execution).
    #[must_use]
    pub fn execution(mut self, execution: Execution) -> Self {
        self.execution = execution;
        self
    }

    /// As [`Step::capacity`](super::Step::capacity).
    #[must_use]
    pub fn capacity(mut self, recordings: usize) -> Self {
        self.recordings.capacity = Some(recordings.max(1));
        self
    }

    /// As [`Step::check_every`](super::Step::check_every).
    #[must_use]
    pub fn check_every(mut self, runs: u64) -> Self {
        self.recordings.check_every = Some(runs);
        self
    }

    /// As [`Step::pass`](super::Step::pass).
    #[must_use]
    pub fn pass(mut self, pass: Pass, on: bool) -> Self {
        self.chosen.push((pass, on));
        self.recordings.clear();
        self
    }

    pub(super) fn force_gemm(mut self, multiprocessors: usize, tiles: Option<[usize; 2]>) -> Self {
        self.forced_gemm = Some(Hopper { multiprocessors: multiprocessors.max(1), is_forced: true, tiles });
        self.pass(Pass::MatmulSums, true).pass(Pass::Gemm, true)
    }

    pub(super) fn force_fp8(self) -> Self {
        VariadicStep { forces_fp8: true, ..self }.pass(Pass::Fp8, true)
    }

    /// As [`Step::run`](super::Step::run).
    #[track_caller]
    pub fn run(&mut self, inputs: &[impl AsRef<Tensor>]) -> Result<O> {
        let inputs = &borrowed(inputs)[..];
        // Inside another step's recording, this one simply becomes a part of it.
        let outputs = if self.execution == Execution::Eager || recorder::is_recording() {
            let inputs = Vec::from_iter(inputs.iter().map(|input| input.detach()));
            transaction::run(|| (self.body)(&inputs))?.into_tensors().iter().map(Tensor::detach).collect()
        } else {
            let caller = caller();
            self.replay(inputs).map_err(|error| error.at(caller))?
        };
        if !recorder::is_recording() {
            profile::step_ran();
        }
        O::from_tensors(outputs).ok_or_else(|| error!(Invalid, "the step's outputs do not fit their type"))
    }

    /// As [`Step::prepare`](super::Step::prepare).
    pub fn prepare(&mut self, inputs: &[impl AsRef<Tensor>]) -> Result<()> {
        let inputs = &borrowed(inputs)[..];
        let stream = stream_for(inputs)?;
        let is_new = self.select(inputs, &stream)?;
        let (replay, arena) = self.latest(&stream, is_new)?;
        replay.bind(arena)
    }

    /// As [`Step::memory`](super::Step::memory).
    pub fn memory(&mut self, inputs: &[impl AsRef<Tensor>]) -> Result<StepMemory> {
        self.prepare(inputs)?;
        Ok(self.recordings.latest().memory.clone())
    }

    /// As [`Step::recordings`](super::Step::recordings).
    pub fn recordings(&self) -> usize {
        self.recordings.len()
    }

    /// Drops the recordings that read `switch` at a value for which `keeps` is false, and so frees the states that only they hold.
    pub fn retain(&mut self, switch: &super::Switch, keeps: impl Fn(u64) -> bool) {
        self.recordings.retain(switch, keeps);
    }

    /// As [`Step::listing`](super::Step::listing).
    pub fn listing(&mut self, inputs: &[impl AsRef<Tensor>]) -> Result<String> {
        let inputs = &borrowed(inputs)[..];
        let list = Self::record(&mut *self.body, inputs, None)?.list;
        Ok(self.passes(&stream_for(inputs)?).run(list, |_, _| {})?.to_string())
    }

    /// As [`Step::explain`](super::Step::explain).
    pub fn explain(&mut self, inputs: &[impl AsRef<Tensor>]) -> Result<String> {
        let inputs = &borrowed(inputs)[..];
        let list = Self::record(&mut *self.body, inputs, None)?.list;
        let mut latest = list.to_string();
        let mut text = format!("## recorded: {} operations\n{latest}", list.nodes.len());
        self.passes(&stream_for(inputs)?).run(list, |pass, list| {
            if std::mem::replace(&mut latest, list.to_string()) != latest {
                text += &format!("\n## after {pass}: {} operations\n{latest}", list.nodes.len());
            }
        })?;
        Ok(text)
    }

    fn passes(&self, stream: &Stream) -> Passes<'_> {
        self.passes_for(stream.gpu().map(|gpu| gpu.target()))
    }

    fn passes_for(&self, target: Option<Target>) -> Passes<'_> {
        Passes { chosen: &self.chosen, forced_gemm: self.forced_gemm, forces_fp8: self.forces_fp8, target }
    }

    /// Compiles the CUDA kernels that such inputs need, eagerly and replayed, for a GPU that need not be
    /// present: `architecture` is 90 for sm_90. The project's tests use this where there is no GPU.
    #[doc(hidden)]
    pub fn compile_for(&mut self, inputs: &[impl AsRef<Tensor>], architecture: u32) -> Result<()> {
        let (list, target) =
            (Self::record(&mut *self.body, &borrowed(inputs), None)?.list, Target::new(architecture, 132));
        let lowered = lower::lower(self.passes_for(Some(target)).run(list.clone(), |_, _| {})?)?;
        list.nodes.iter().chain(&lowered.list.nodes).try_for_each(|node| node.call.compile_for(target))?;
        hotloop_kernels::program::Program::compile_for(target)
    }

    /// The calls that an H100 with room for all would make, and the bytes of its arena. Nothing runs.
    #[doc(hidden)]
    pub fn schedule(&mut self, inputs: &[impl AsRef<Tensor>]) -> Result<(Vec<Scheduled>, usize)> {
        let (inputs, chosen) = (&borrowed(inputs)[..], [&self.chosen[..], &[(Pass::Fit, false)]].concat());
        let recording = Self::record(&mut *self.body, inputs, None)?;
        let passes = Passes { chosen: &chosen, ..self.passes_for(Some(Target::new(90, 132))) };
        let replay = Replay::new(recording, &stream_for(inputs)?, passes, &mut None)?;
        Ok((replay.schedule(), replay.memory.bytes))
    }

    fn record(body: &mut Body<'a, O>, inputs: &[&Tensor], checked: Option<&Recording>) -> Result<Recording> {
        let _wait = profile::wait(Cause::Recording);
        let stand_ins = |tensors: &[Tensor]| Ok(body(tensors)?.into_tensors());
        let made = checked.map(|recording| recording.made.clone()).unwrap_or_default();
        recorder::record_body(stream_for(inputs)?.device(), &dense_views(inputs)?, made, stand_ins)
    }

    fn replay(&mut self, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
        let stream = stream_for(inputs)?;
        let is_new = self.select(inputs, &stream)?;
        let is_checked = !is_new && self.recordings.is_check_due();
        if is_checked {
            let old = &self.recordings.latest().recording;
            let new = Self::record(&mut *self.body, inputs, Some(old))?;
            if let Some(error) = check::difference(old, &new, &stream)? {
                self.recordings.clear();
                return Err(error);
            }
        }
        self.recordings.count_run(is_new || is_checked);
        let stepwise = self.execution == Execution::Stepwise;
        let (replay, arena) = self.latest(&stream, is_new)?;
        replay.run(inputs, arena, &stream, stepwise)
    }

    /// Makes the recording for these inputs the latest. Returns whether it is new.
    fn select(&mut self, inputs: &[&Tensor], stream: &Stream) -> Result<bool> {
        if self.recordings.select(inputs, stream) {
            return Ok(false);
        }
        let (_wait, key) = (profile::wait(Cause::Recording), Key::new(inputs, stream)?);
        log::debug!("recording a step for inputs {:?}", key.inputs);
        let recording = match Self::record(&mut *self.body, inputs, None) {
            // The closure may make states, such as an optimizer's, and the arena may have taken their room.
            Err(error) if error.kind() == ErrorKind::OutOfMemory && self.arena.take().is_some() => {
                Self::record(&mut *self.body, inputs, None)
            }
            recording => recording,
        };
        let replay = self.compile(recording?, stream)?;
        self.recordings.insert(key, replay);
        Ok(true)
    }

    fn compile(&mut self, recording: Recording, stream: &Stream) -> Result<Replay> {
        let mut arena = self.arena.take();
        let replay = Replay::new(recording, stream, self.passes(stream), &mut arena);
        self.arena = arena;
        replay
    }

    /// The latest recording, and an arena that is large enough for it.
    fn latest(&mut self, stream: &Stream, is_new: bool) -> Result<(&mut Replay, &Buffer)> {
        let Replay { recording, memory, .. } = self.recordings.latest();
        // The old arena goes first, so that the two never exist together.
        let kept =
            self.arena.take().filter(|own| own.device() == stream.device() && own.len() >= memory.bytes);
        // There may be less room than when it was recorded.
        if kept.is_none() && !is_new && !fits(&recording.list, memory.bytes, stream.device().memory_room()?) {
            let recording = recording.clone();
            *self.recordings.latest() = self.compile(recording, stream)?;
        }
        let replay = self.recordings.latest();
        let arena = kept
            .map_or_else(|| Buffer::zeroed(stream, replay.memory.bytes), Ok)
            .map_err(|error| error.during("step"))?;
        Ok((replay, self.arena.insert(arena)))
    }
}

impl<O> std::fmt::Debug for VariadicStep<'_, O> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "a step with {} recordings", self.recordings.len())
    }
}

fn borrowed(inputs: &[impl AsRef<Tensor>]) -> SmallVec<[&Tensor; 4]> {
    inputs.iter().map(AsRef::as_ref).collect()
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
