//! How the streams, and Hotloop's other crates, tell the profiler what they launch.
//!
//! A thread has a current [`Label`], and whatever it launches meanwhile belongs to that operation: library
//! kernels and the nodes of a capture too. With no session, each hook costs one load.

pub(crate) mod events;

use std::cell::Cell;
use std::marker::PhantomData;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub use events::in_use as times_by_events;
use parking_lot::Mutex;

use crate::cpu::Status;
use crate::cuda::{Gpu, Launcher};
use crate::error::readable;
use crate::trace::records::{
    self, Allocation, CollectiveCall, Launch, OWN_LAUNCHES, Participant, SpanKind, Work, WorkKind, now,
    thread_id,
};
use crate::trace::{Label, MemoryPlan, Operation, epoch};
use crate::{Device, Result};

/// Whether a session is collecting.
#[inline]
pub fn is_on() -> bool {
    epoch() != 0
}

impl Operation {
    /// A label of its own, for one call of a recorded step.
    pub fn label(self) -> Label {
        records::with(epoch(), |records| records.label(self, false)).unwrap_or(Label::NONE)
    }

    /// Makes this the calling thread's operation until the scope is dropped.
    pub fn enter(self) -> Scope {
        let label = records::with(epoch(), |records| records.label(self, true)).unwrap_or(Label::NONE);
        Scope::enter(SpanKind::Operation(label), Current { label, call: fresh_id(), replay: None })
    }
}

impl Label {
    /// Puts what `queue` gives to streams by itself, between the parts of a replay, down to this operation.
    pub fn apart<R>(self, queue: impl FnOnce() -> R) -> R {
        let _restore = Restore(CURRENT.replace(Current { label: self, replay: None, ..CURRENT.get() }));
        queue()
    }

    /// Puts what `launch` queues on `stream`, in a capture or in a replay, down to this operation.
    pub fn launch(self, stream: &Launcher, launch: impl FnOnce() -> Result<()>) -> Result<()> {
        if self == Label::NONE {
            return launch();
        }
        let outer = CURRENT.get();
        let _restore = Restore(CURRENT.replace(Current { label: self, ..outer }));
        match outer.replay.filter(|_| events::in_use()) {
            Some(replay) => events::time(stream, replay.epoch, replay.work(self), launch),
            None => launch(),
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Current {
    pub label: Label,
    /// 0 outside any operation or replay.
    pub call: u64,
    replay: Option<Launched>,
}

thread_local! {
    static CURRENT: Cell<Current> =
        const { Cell::new(Current { label: Label::NONE, call: 0, replay: None }) };
}

/// The operations that a library's own threads are launching for, each with its GPU's context.
static DELEGATED: Mutex<Vec<(usize, Current)>> = Mutex::new(Vec::new());

/// See [`delegate`].
pub struct Delegation(u64);

/// Until the result is dropped, threads with no operation of their own launch on `gpu` for the caller's.
/// NCCL launches from a thread of its own while the caller waits.
pub fn delegate(gpu: &Gpu) -> Option<Delegation> {
    let current = CURRENT.get();
    (current.label != Label::NONE).then(|| {
        // A capture has no call yet, and the entry needs a number.
        let call = if current.call == 0 { fresh_id() } else { current.call };
        DELEGATED.lock().push((gpu.context_address(), Current { call, ..current }));
        Delegation(call)
    })
}

impl Drop for Delegation {
    fn drop(&mut self) {
        DELEGATED.lock().retain(|(_, current)| current.call != self.0);
    }
}

/// What the calling thread launches for in the CUDA context at `context`; with 0, in whichever.
pub(crate) fn current_in(context: usize) -> Current {
    let own = CURRENT.get();
    if own.call != 0 || own.label != Label::NONE {
        return own;
    }
    DELEGATED.lock().iter().find(|entry| context == 0 || entry.0 == context).map_or(own, |entry| entry.1)
}

struct Restore(Current);

impl Drop for Restore {
    fn drop(&mut self) {
        CURRENT.set(self.0);
    }
}

fn fresh_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(OWN_LAUNCHES);
    NEXT.fetch_add(1, Relaxed)
}

/// Keeps an operation or a replay current, and is its span on the thread's track.
pub struct Scope {
    epoch: u32,
    kind: SpanKind,
    start: u64,
    _restore: Restore,
    not_send: PhantomData<*const ()>,
}

impl Scope {
    fn enter(kind: SpanKind, current: Current) -> Scope {
        let _restore = Restore(CURRENT.replace(current));
        Scope { epoch: epoch(), kind, start: now(), _restore, not_send: PhantomData }
    }

    /// Begins the replay of a step on the stream with this id. The caller times its parts, with [`Launched::run`]
    /// on a CPU and [`Label::launch`] on a GPU.
    pub fn replay(device: Device, stream: u64) -> (Scope, Launched) {
        let current = Current { label: Label::NONE, call: fresh_id(), replay: None };
        let scope = Scope::enter(SpanKind::Replay, current);
        let launched = Launched::on(device, stream);
        CURRENT.set(Current { replay: Some(launched), ..current });
        (scope, launched)
    }
}

impl Drop for Scope {
    fn drop(&mut self) {
        records::with(self.epoch, |records| records.add_span(|_| self.kind.clone(), self.start));
    }
}

/// A launch whose work we time ourselves.
#[derive(Clone, Copy)]
pub struct Launched {
    epoch: u32,
    id: u64,
    device: Device,
    stream: u64,
}

impl Launched {
    fn on(device: Device, stream: u64) -> Launched {
        let (epoch, id, Current { label, call, .. }) = (epoch(), fresh_id(), CURRENT.get());
        if !device.is_cuda() || events::in_use() {
            let (start, thread) = (now(), thread_id());
            let launch = Launch { id, call, label, name: "launch", thread, start, end: start + 1 };
            records::with(epoch, |records| records.add_launch(launch));
        }
        Launched { epoch, id, device, stream }
    }

    fn work(self, label: Label) -> Work {
        let Launched { id: launch, device, stream, .. } = self;
        Work {
            kind: WorkKind::Kernel,
            name: None,
            label,
            launch,
            node: 0,
            device,
            stream,
            bytes: 0,
            start: 0,
            end: 0,
        }
    }

    /// Times `work`, which a CPU stream does now, as the operation `label`.
    pub fn run(self, label: Label, work: impl FnOnce()) {
        let start = now();
        work();
        let work = Work { start, end: now(), ..self.work(label) };
        records::with(self.epoch, |records| records.add_work(work));
    }
}

impl MemoryPlan {
    /// Hands the plan to the running session.
    pub fn submit(self) {
        records::with(epoch(), |records| {
            if self.in_use.iter().all(|&(label, _)| records.operation(label).is_some()) {
                records.plans.push(self);
            }
        });
    }
}

/// Names the runtime's own copy or fill of `len` bytes, unless it is a part of an operation.
#[inline]
pub(crate) fn plain(name: &str, len: usize) -> Option<Scope> {
    (is_on() && CURRENT.get().label == Label::NONE).then(|| {
        let (name, shapes) = (name.to_owned(), readable(len));
        Operation { name, shapes, bytes: len as u64, ..Operation::default() }.enter()
    })
}

/// `task`, timed when it runs.
#[inline]
pub(crate) fn on_cpu(
    device: Device,
    stream: u64,
    task: impl FnOnce(&Status) + Send + 'static,
) -> impl FnOnce(&Status) + Send + 'static {
    let launched = (is_on() && CURRENT.get().replay.is_none()).then(|| Launched::on(device, stream));
    move |status| match launched {
        Some(launched) => launched.run(Label::NONE, || task(status)),
        None => task(status),
    }
}

/// Runs `launch`, between two events if CUPTI is not there to time it.
#[inline]
pub(crate) fn on_gpu(stream: u64, raw: &Launcher, launch: impl FnOnce() -> Result<()>) -> Result<()> {
    if !events::in_use() || CURRENT.get().replay.is_some() {
        return launch();
    }
    let launched = Launched::on(raw.gpu().device(), stream);
    events::time(raw, launched.epoch, launched.work(Label::NONE), launch)
}

/// Notes that a buffer of `len` bytes was made, or with 0 that one was dropped.
#[cold]
pub(crate) fn allocation(device: Device, address: usize, len: usize, live: usize) {
    let label = CURRENT.get().label;
    records::with(epoch(), |records| {
        if records.admit() {
            records.allocations.push(Allocation { device, time: now(), address, len, live, label });
        }
    });
}

/// Notes that the thread's operation or replay launches collectives, numbered from `first`, with these labels.
/// [`Label::NONE`] stands for the thread's own.
#[cold]
pub(crate) fn collectives(by: Participant, first: u64, labels: &[Label]) {
    let (Current { call, label: own, .. }, thread) = (CURRENT.get(), thread_id());
    records::with(epoch(), |records| {
        for (number, &label) in (first..).zip(labels) {
            let label = if label == Label::NONE { own } else { label };
            if records.admit() {
                records.collectives.push(CollectiveCall { by, number, call, label, thread });
            }
        }
    });
}
