//! An operation bound to its inputs' views, and launching it by itself.

use std::panic::Location;
use std::sync::Arc;

use hotloop_hl::cpu::Status;
use hotloop_hl::cuda::Target;
use hotloop_hl::profile::{self, Cause};
use hotloop_hl::{Access, Buffer, Error, Result, Stream, Worker, ensure};
use smallvec::SmallVec;

use crate::cuda::Compiler;
use crate::ops::collective::Communicate;
use crate::{Cost, CpuFrame, CpuPlan, CudaPlan, Frame, Op, Tuning, View, Views};

/// Below this many operations and bytes, waking other threads costs more than it saves.
const SMALL_WORK: u64 = 1 << 17;

/// An operation whose shape rule has accepted these inputs.
#[derive(Clone)]
pub struct Call(Arc<Shared>);

/// Behind one pointer, so that the step compiler moves and clones little.
struct Shared {
    op: Arc<dyn Op>,
    /// The inputs' and then the outputs'.
    views: SmallVec<[View; 4]>,
    inputs: usize,
    caller: &'static Location<'static>,
}

/// Equal calls give equal results from the same memory, whoever made them.
impl PartialEq for Call {
    fn eq(&self, other: &Call) -> bool {
        self.inputs() == other.inputs() && self.0.op.equals(&*other.0.op)
    }
}

impl std::fmt::Debug for Call {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:?} of {:?}", self.0.op, self.inputs())
    }
}

pub(crate) enum Plan {
    /// There is no element to write.
    Nothing,
    Cpu(Arc<CpuPlan>),
    Cuda(CudaPlan),
    /// A collective between threads, which the calling thread carries out.
    Exchange(Communicate),
}

/// A call and its plan for one stream.
pub struct Prepared {
    pub(crate) call: Call,
    pub(crate) plan: Plan,
    stream: u64,
}

impl Call {
    /// Applies the shape rule. `caller` is the line of user code that errors name.
    #[inline]
    pub fn new(op: Arc<dyn Op>, inputs: Views, caller: &'static Location<'static>) -> Result<Call> {
        let checked = || {
            let outputs = op.outputs(&inputs)?;
            let kept = inputs.len().checked_sub(op.updates());
            ensure!(
                kept.is_some_and(|kept| inputs[kept..].iter().all(View::is_packed)),
                "what is changed in place must have no gaps"
            );
            Ok(outputs)
        };
        let outputs = checked().map_err(|error: Error| error.during(op.name()).at(caller))?;
        let count = inputs.len();
        // An update has several views for each parameter of a model, so they are not copied.
        let mut views = if count > 4 { inputs.into_vec().into() } else { SmallVec::from_iter(inputs) };
        views.extend(outputs);
        Ok(Call(Arc::new(Shared { op, inputs: count, views, caller })))
    }

    /// The operation.
    pub fn op(&self) -> &Arc<dyn Op> {
        &self.0.op
    }

    /// The operation, if it is a `T`.
    pub fn op_as<T: Op>(&self) -> Option<&T> {
        (&*self.0.op as &dyn std::any::Any).downcast_ref()
    }

    /// The views of the inputs.
    pub fn inputs(&self) -> &[View] {
        &self.0.views[..self.0.inputs]
    }

    /// The views of the outputs.
    pub fn outputs(&self) -> &[View] {
        &self.0.views[self.0.inputs..]
    }

    /// The position of the first input that is changed in place; the number of inputs if none is.
    pub fn first_updated(&self) -> usize {
        self.0.inputs - self.0.op.updates()
    }

    /// The line of user code behind the call.
    pub fn caller(&self) -> &'static Location<'static> {
        self.0.caller
    }

    /// The least work that the call can be done with.
    pub fn cost(&self) -> Cost {
        Cost { flops: self.0.op.flops(self), bytes: self.0.op.bytes(self) }
    }

    /// Adds the operation's name and the caller to `error`.
    pub fn blame(&self, error: Error) -> Error {
        error.during(self.0.op.name()).at(self.0.caller)
    }

    fn writes_nothing(&self) -> bool {
        self.0.views[self.first_updated()..].iter().all(View::is_empty)
    }

    fn plan(&self, stream: &Stream, tuning: Tuning) -> Result<Plan> {
        if self.writes_nothing() {
            return Ok(Plan::Nothing);
        }
        if let Some(op) = self.op_as::<Communicate>().filter(|op| !op.ranks.can_be_captured()) {
            return Ok(Plan::Exchange(op.clone()));
        }
        match Compiler::for_stream(stream) {
            Some(compiler) => compiler.plan(self, tuning).map(Plan::Cuda),
            None => self.0.op.prepare_cpu(self).map(|plan| Plan::Cpu(Arc::new(plan))),
        }
    }

    /// Makes the plan for `stream`, for a [`Program`](crate::program::Program).
    pub fn prepare(self, stream: &Stream, tuning: Tuning) -> Result<Prepared> {
        let plan = self.plan(stream, tuning).map_err(|error| self.blame(error).on(stream.device()))?;
        Ok(Prepared { call: self, plan, stream: stream.id() })
    }

    /// Compiles the call's own CUDA kernels for a GPU that need not be present.
    pub fn compile_for(&self, target: Target) -> Result<()> {
        if !self.writes_nothing() {
            Compiler::ahead_of_time(target).plan(self, Tuning::Off).map_err(|error| self.blame(error))?;
        }
        Ok(())
    }

    /// Queues the call on `stream`, with one buffer for each input, and returns the outputs' buffers.
    /// With the worker's sync flag on, it waits and returns the kernel's own error.
    pub fn launch(&self, stream: &Stream, inputs: &[&Buffer]) -> Result<SmallVec<[Buffer; 1]>> {
        self.plan(stream, Tuning::Off)
            .and_then(|plan| self.launch_plan(&plan, stream, inputs))
            .map_err(|error| self.blame(error).on(stream.device()))
    }

    #[inline]
    fn launch_plan(&self, plan: &Plan, stream: &Stream, inputs: &[&Buffer]) -> Result<SmallVec<[Buffer; 1]>> {
        ensure!(inputs.len() == self.0.inputs, "{} buffers for {} inputs", inputs.len(), self.0.inputs);
        let (kept, updated) = inputs.split_at(self.first_updated());
        for buffer in updated {
            let uses = inputs.iter().filter(|other| std::ptr::eq(**other, *buffer)).count();
            ensure!(uses == 1, "what is changed in place cannot be another operand too");
        }
        let mut addresses = SmallVec::<[usize; 8]>::new();
        for (view, buffer) in self.inputs().iter().zip(inputs) {
            ensure!(buffer.device() == stream.device(), "an operand is on {}", buffer.device());
            addresses.push(buffer.address_of(0, view.byte_end())? + view.byte_offset());
        }
        let mut outputs = SmallVec::<[Buffer; 1]>::new();
        for view in self.outputs() {
            // SAFETY: a plan writes every element of its outputs, which have no gaps.
            outputs.push(unsafe { Buffer::uninit(stream, view.byte_end()) }?);
        }
        // SAFETY: a plan reads only what it has written to its workspace.
        let scratch = |len| unsafe { Buffer::uninit(stream, len) };
        let scratch = (plan.workspace() > 0).then(|| scratch(plan.workspace())).transpose()?;
        outputs.iter().for_each(|output| addresses.push(output.address()));
        let workspace = scratch.as_ref().map_or(0, Buffer::address);

        let mut writes = SmallVec::<[&Buffer; 4]>::from_slice(updated);
        outputs.iter().chain(&scratch).for_each(|buffer| writes.push(buffer));
        let access = Access { reads: kept, writes: &writes };
        let sync = Worker::sync_flag();
        match plan {
            Plan::Nothing => {}
            // SAFETY: as below.
            Plan::Exchange(op) => unsafe { op.exchange(self, stream, access, &self.frame(&addresses, 0)) }?,
            Plan::Cuda(plan) => {
                let frame = self.frame(&addresses, workspace);
                // SAFETY: each view was checked against its buffer, and the access names them all.
                stream.launch_cuda(access, |launcher| unsafe { plan.run(launcher, &frame) })?;
            }
            Plan::Cpu(plan) => {
                let (call, plan, small) = (self.clone(), plan.clone(), is_small(self.cost()));
                let _wait = (sync && !small).then(|| profile::wait(Cause::SyncFlag));
                stream.launch_cpu(access, sync || small, move |status| {
                    // SAFETY: as above.
                    let run =
                        |in_pool| unsafe { call.run_on_cpu(&plan, &addresses, workspace, in_pool, status) };
                    on_threads(small, status, run);
                })?;
            }
        }
        drop(writes);
        if sync {
            let _wait = profile::wait(Cause::SyncFlag);
            stream.synchronize()?;
        }
        Ok(outputs)
    }

    /// `addresses` holds the inputs' and then the outputs'.
    pub(crate) fn frame<'a>(&self, addresses: &'a [usize], workspace: usize) -> Frame<'a> {
        let (inputs, outputs) = addresses.split_at(self.0.inputs);
        Frame { inputs, outputs, workspace }
    }

    /// # Safety
    /// As for [`CpuPlan::run`].
    pub(crate) unsafe fn run_on_cpu(
        &self,
        plan: &CpuPlan,
        addresses: &[usize],
        workspace: usize,
        in_pool: bool,
        status: &Status,
    ) {
        let frame =
            CpuFrame { frame: self.frame(addresses, workspace), in_pool, faulted: status.is_faulted() };
        // SAFETY: the caller's promise.
        if let Err(error) = unsafe { plan.run(&frame) } {
            status.report(self.blame(error));
        }
    }
}

pub(crate) fn is_small(cost: Cost) -> bool {
    cost.flops + cost.bytes < SMALL_WORK
}

/// Runs `work` in the pool unless it is small or the stream has none, and tells it which.
pub(crate) fn on_threads(small: bool, status: &Status, work: impl Fn(bool) + Sync) {
    if small || status.is_inline() {
        work(false);
    } else if let Err(error) = status.in_pool(|| work(true)) {
        status.report(error);
        work(false);
    }
}

impl Plan {
    fn workspace(&self) -> usize {
        match self {
            Plan::Nothing | Plan::Exchange(_) => 0,
            Plan::Cpu(plan) => plan.workspace,
            Plan::Cuda(plan) => plan.workspace,
        }
    }
}

impl Prepared {
    /// Another with the same plan, on a CPU. A GPU's plan may own memory, which two streams must not share.
    pub fn shared(&self) -> Option<Prepared> {
        let Plan::Cpu(plan) = &self.plan else { return None };
        Some(Prepared { call: self.call.clone(), plan: Plan::Cpu(plan.clone()), stream: self.stream })
    }

    /// The call.
    pub fn call(&self) -> &Call {
        &self.call
    }

    /// As [`Call::launch`], on the stream that the plan was made for.
    pub fn launch(&self, stream: &Stream, inputs: &[&Buffer]) -> Result<SmallVec<[Buffer; 1]>> {
        ensure!(self.is_for(stream), "the call was prepared for another stream");
        self.call
            .launch_plan(&self.plan, stream, inputs)
            .map_err(|error| self.call.blame(error).on(stream.device()))
    }

    /// Whether the plan was made for `stream`.
    #[inline]
    pub fn is_for(&self, stream: &Stream) -> bool {
        self.stream == stream.id()
    }

    /// Whether the call keeps its order among all such calls, whatever memory they use: it
    /// [has effects](Op::has_effects), or uses the stream's error record.
    pub fn keeps_order(&self) -> bool {
        let op = &self.call.0.op;
        op.has_effects()
            || matches!(&self.plan, Plan::Cuda(plan) if plan.uses_faults)
            || matches!(&self.plan, Plan::Cpu(plan) if plan.reads_faults || op.can_fault())
    }

    /// The bytes of scratch memory that a launch needs.
    pub fn workspace(&self) -> usize {
        self.plan.workspace()
    }
}
