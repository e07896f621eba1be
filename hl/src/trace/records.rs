//! What a session collects, in memory of a bounded size.
//!
//! The driver's callbacks take the lock here, so nothing may call the driver or CUPTI while holding it.

use std::cell::Cell;
use std::collections::{BTreeMap, HashMap};
use std::ffi::CStr;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::{Cause, Label, MemoryPlan, Operation};
use crate::Device;

pub(crate) static EPOCH: AtomicU32 = AtomicU32::new(0);
pub(crate) static RECORDS: Mutex<Option<Records>> = Mutex::new(None);

/// Launches that CUPTI numbers are below this, and our own are from it on.
pub(crate) const OWN_LAUNCHES: u64 = 1 << 32;
/// A longer name is cut, so that the number of records bounds their size.
const NAME_CHARACTERS: usize = 500;
/// Work beyond this many different operations has no name.
pub(crate) const MOST_OPERATIONS: usize = 100_000;

/// The number of the session that is collecting; 0 if none is. Labels last for one session.
#[inline]
pub fn epoch() -> u32 {
    EPOCH.load(Relaxed)
}

/// Nanoseconds since the first call. All records are in this time.
pub(crate) fn now() -> u64 {
    static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);
    ORIGIN.elapsed().as_nanos() as u64
}

/// The system's number for the calling thread.
pub(crate) fn thread_id() -> u32 {
    thread_local!(static ID: Cell<u32> = const { Cell::new(0) });
    if ID.get() == 0 {
        // SAFETY: this call has no arguments and cannot fail.
        ID.set(unsafe { libc::syscall(libc::SYS_gettid) } as u32);
    }
    ID.get()
}

fn thread_name() -> String {
    std::thread::current().name().map(str::to_owned).unwrap_or_else(|| {
        let mut name = [0u8; 16];
        // SAFETY: the call writes at most that many bytes.
        unsafe { libc::pthread_getname_np(libc::pthread_self(), name.as_mut_ptr().cast(), name.len()) };
        CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned()
    })
}

/// Runs `action` on the records of session `epoch`, unless that has ended.
pub(crate) fn with<R>(epoch: u32, action: impl FnOnce(&mut Records) -> R) -> Option<R> {
    RECORDS.lock().as_mut().filter(|records| records.epoch == epoch).map(action)
}

/// Adds a remark for the reader of the running session's profile.
pub(crate) fn note(text: String) {
    with(epoch(), |records| records.notes.push(text));
}

#[derive(Clone)]
pub(crate) enum SpanKind {
    Range(Arc<str>),
    Wait(Cause),
    Operation(Label),
    Replay,
}

/// What a thread did for a while.
#[derive(Clone)]
pub(crate) struct Span {
    pub kind: SpanKind,
    pub thread: u32,
    pub start: u64,
    pub end: u64,
}

/// A call that gave a device work.
#[derive(Clone, Copy)]
pub(crate) struct Launch {
    pub id: u64,
    /// Shared by the launches of one operation or replay.
    pub call: u64,
    pub label: Label,
    pub name: &'static str,
    pub thread: u32,
    pub start: u64,
    pub end: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum WorkKind {
    Kernel,
    Copy,
    PageableCopy,
}

/// What a device did for a while.
#[derive(Clone)]
pub(crate) struct Work {
    pub kind: WorkKind,
    /// The kernel's own name, where CUPTI tells it.
    pub name: Option<Arc<str>>,
    /// For work outside a graph, the launch may know it instead.
    pub label: Label,
    pub launch: u64,
    /// The [captured](Node::captured) node, in a graph of ours; otherwise 0.
    pub node: u64,
    pub device: Device,
    pub stream: u64,
    pub bytes: u64,
    pub start: u64,
    pub end: u64,
}

/// A node of a CUDA graph.
#[derive(Clone, Copy, Default)]
pub(crate) struct Node {
    pub label: Label,
    /// Its number, or for a clone, that of the node which was captured.
    pub captured: u64,
}

/// A buffer that was made or dropped.
#[derive(Clone, Copy)]
pub(crate) struct Allocation {
    pub device: Device,
    pub time: u64,
    pub address: usize,
    /// 0 for a drop.
    pub len: usize,
    /// The device's live bytes afterwards.
    pub live: usize,
    pub label: Label,
}

/// A rank of a job.
#[derive(Clone, Copy)]
pub(crate) struct Participant {
    /// The same on all ranks of a job, and different in each job.
    pub job: u64,
    pub rank: usize,
    pub ranks: usize,
    pub device: Device,
    pub are_threads: bool,
    /// How long it waits for the others.
    pub limit: Duration,
}

/// One rank's part in a collective. Its work has this label, and a launch with this call.
pub(crate) struct CollectiveCall {
    pub by: Participant,
    /// The same on all ranks.
    pub number: u64,
    pub call: u64,
    pub label: Label,
    pub thread: u32,
}

#[derive(Default)]
pub(crate) struct Records {
    pub epoch: u32,
    pub limit: usize,
    /// Where the profile begins.
    pub start: u64,
    /// When the limit was reached.
    pub full_at: Option<u64>,
    pub dropped: u64,
    pub spans: Vec<Span>,
    pub launches: Vec<Launch>,
    pub work: Vec<Work>,
    pub allocations: Vec<Allocation>,
    pub collectives: Vec<CollectiveCall>,
    /// When each step ended, and the thread that said so.
    pub steps: Vec<(u64, u32)>,
    pub threads: BTreeMap<u32, String>,
    pub operations: Vec<Arc<Operation>>,
    pub plans: Vec<MemoryPlan>,
    /// By their numbers, the nodes that have an operation behind them.
    pub nodes: HashMap<u64, Node>,
    /// By a node's number, those of the nodes that it waits for.
    pub dependencies: HashMap<u64, Vec<u64>>,
    pub notes: Vec<String>,
    known_operations: HashMap<Arc<Operation>, Label>,
    names: HashMap<Box<str>, Arc<str>>,
    /// The latest launch that was kept, of CUPTI's and of our own.
    last_launch: [u64; 2],
}

impl Records {
    pub fn new(epoch: u32, limit: usize) -> Records {
        Records { epoch, limit, start: now(), ..Records::default() }
    }

    /// Forgets what has happened so far, but not what the labels stand for.
    pub fn restart(&mut self) {
        self.spans.clear();
        self.launches.clear();
        self.work.clear();
        self.allocations.clear();
        self.collectives.clear();
        self.steps.clear();
        self.names.clear();
        (self.start, self.full_at, self.dropped) = (now(), None, 0);
    }

    fn len(&self) -> usize {
        let others = self.allocations.len() + self.collectives.len() + self.steps.len();
        self.spans.len() + self.launches.len() + self.work.len() + others
    }

    /// Whether there is room for one more record of the calling thread. Counts it as dropped if not.
    pub fn admit(&mut self) -> bool {
        if self.len() >= self.limit {
            self.full_at.get_or_insert_with(now);
            self.dropped += 1;
            return false;
        }
        self.threads.entry(thread_id()).or_insert_with(thread_name);
        true
    }

    /// Adds a span of the calling thread that ends now.
    pub fn add_span(&mut self, kind: impl FnOnce(&mut Self) -> SpanKind, start: u64) {
        if self.admit() {
            let kind = kind(self);
            self.spans.push(Span { kind, thread: thread_id(), start, end: now() });
        }
    }

    pub fn add_launch(&mut self, launch: Launch) {
        if self.admit() {
            let last = &mut self.last_launch[usize::from(launch.id >= OWN_LAUNCHES)];
            *last = launch.id.max(*last);
            self.launches.push(launch);
        }
    }

    /// Work arrives long after its launch. That of kept launches has room of its own, or the last steps
    /// before the limit would look idle.
    pub fn add_work(&mut self, work: Work) {
        if work.end <= self.start {
            return;
        }
        let awaited = work.launch <= self.last_launch[usize::from(work.launch >= OWN_LAUNCHES)];
        if self.len() < self.limit.saturating_mul(1 + usize::from(awaited)) {
            self.work.push(work);
        } else {
            self.full_at.get_or_insert_with(now);
            self.dropped += 1;
        }
    }

    /// The shared copy of what `readable` makes of `name`.
    pub fn name(&mut self, name: &str, readable: fn(&str) -> String) -> Arc<str> {
        if let Some(known) = self.names.get(name) {
            return known.clone();
        }
        let made: Arc<str> = readable(name).chars().take(NAME_CHARACTERS).collect::<String>().into();
        if self.names.len() < self.limit / 64 {
            self.names.insert(name.into(), made.clone());
        }
        made
    }

    /// A label for `operation`; with `shared`, the one that an equal operation has.
    pub fn label(&mut self, operation: Operation, shared: bool) -> Label {
        if let Some(&known) = self.known_operations.get(&operation).filter(|_| shared) {
            return known;
        }
        if self.operations.len() >= MOST_OPERATIONS {
            self.dropped += 1;
            return Label::NONE;
        }
        let label = Label { epoch: self.epoch, index: self.operations.len() as u32 };
        let operation = Arc::new(operation);
        if shared {
            self.known_operations.insert(operation.clone(), label);
        }
        self.operations.push(operation);
        label
    }

    pub fn operation(&self, label: Label) -> Option<&Operation> {
        self.operations.get(label.index as usize).filter(|_| label.epoch == self.epoch).map(|own| &**own)
    }
}
