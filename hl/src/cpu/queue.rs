//! The queue of a CPU stream. One piece of work runs at a time: on the queue's own thread, which
//! starts when there is a backlog and ends when idle, or on a caller whose ticket has come up.
//!
//! An inline queue has no thread. Its callers run their own work, and whoever leaves it runs the waits, events and
//! frees that have come up meanwhile.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::{Pool, Status};
use crate::{Error, Result, error};

/// How far a caller may run ahead of the stream.
const CAPACITY: usize = 64;
const IDLE_LIFETIME: Duration = Duration::from_millis(500);

type Task = Box<dyn FnOnce(&Status) + Send>;

enum Entry {
    Task(Task),
    /// A caller that waits to run its own work.
    Ticket(u64),
}

#[derive(Default)]
struct State {
    entries: VecDeque<Entry>,
    running: bool,
    has_thread: bool,
    closed: bool,
    tickets: u64,
}

struct Shared {
    state: Mutex<State>,
    changed: Condvar,
    status: Status,
}

pub(crate) struct Queue(Arc<Shared>);

/// A caller's place in the queue. Dropping it gives the place up.
pub(crate) struct Ticket<'a> {
    shared: &'a Shared,
    /// None once the caller is the one running.
    number: Option<u64>,
}

/// The queues of one device, including those that still run the work of a dropped stream.
#[derive(Default)]
pub(crate) struct Queues(Mutex<Vec<Weak<Shared>>>);

impl Queues {
    /// With no pool, the queue is inline.
    pub fn add(&self, pool: Option<Arc<Pool>>) -> Queue {
        let shared = Shared { state: Mutex::default(), changed: Condvar::new(), status: Status::new(pool) };
        let (queue, mut all) = (Queue(Arc::new(shared)), self.0.lock());
        all.retain(|other| other.strong_count() > 0);
        all.push(Arc::downgrade(&queue.0));
        queue
    }

    /// Waits for the work that is queued now.
    pub fn drain(&self) {
        let all: Vec<_> = self.0.lock().iter().filter_map(Weak::upgrade).collect();
        // One place at a time: a place that waits to be used holds up the queue behind it.
        all.iter().for_each(|shared| shared.take_ticket().run(|_| ()));
    }
}

impl Queue {
    pub fn status(&self) -> &Status {
        &self.0.status
    }

    pub fn is_idle(&self) -> bool {
        self.0.state.lock().is_idle()
    }

    /// Appends `task`. Only an inline queue blocks, and only for work that needs no further lock, so this is safe
    /// under a lock and in a `Drop`.
    pub fn push(&self, task: Task) -> Result<()> {
        let mut state = self.0.state.lock();
        if !state.has_thread && !self.0.status.is_inline() {
            let shared = self.0.clone();
            std::thread::Builder::new()
                .name("hotloop-stream".into())
                .spawn(move || shared.serve())
                .map_err(|cause| error!(Unavailable, "cannot start a stream's thread: {cause}"))?;
            state.has_thread = true;
        }
        state.entries.push_back(Entry::Task(task));
        self.0.move_on(&mut state);
        Ok(())
    }

    /// Runs a trivial `task` now if the queue is idle, and appends it otherwise.
    pub fn run_or_push(&self, task: impl FnOnce() + Send + 'static) -> Result<()> {
        if self.is_idle() {
            task();
            return Ok(());
        }
        self.push(Box::new(move |_| task()))
    }

    /// The error of a task that has already run. Taking it lets the updates that are queued from now on go ahead.
    pub fn take_fault(&self) -> Result<Option<Error>> {
        let Some(error) = self.0.status.take() else { return Ok(None) };
        let shared = self.0.clone();
        self.run_or_push(move || shared.status.recover())?;
        Ok(Some(error))
    }

    pub fn wait_for_room(&self) {
        self.0.changed.wait_while(&mut self.0.state.lock(), |state| state.entries.len() > CAPACITY);
    }

    pub fn claim_if_idle(&self) -> Option<Ticket<'_>> {
        let mut state = self.0.state.lock();
        state.is_idle().then(|| {
            state.running = true;
            Ticket { shared: &self.0, number: None }
        })
    }

    /// A place after all that is queued.
    pub fn take_ticket(&self) -> Ticket<'_> {
        self.0.take_ticket()
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.0.state.lock().closed = true;
        self.0.changed.notify_all();
    }
}

impl State {
    fn is_idle(&self) -> bool {
        !self.running && self.entries.is_empty()
    }
}

impl Entry {
    fn is_ticket(&self, ticket: u64) -> bool {
        matches!(self, Entry::Ticket(own) if *own == ticket)
    }
}

impl Shared {
    fn take_ticket(&self) -> Ticket<'_> {
        let mut state = self.state.lock();
        state.tickets += 1;
        let ticket = state.tickets;
        state.entries.push_back(Entry::Ticket(ticket));
        Ticket { shared: self, number: Some(ticket) }
    }

    /// Runs the tasks at the front, unless something is running.
    fn run_tasks(&self, state: &mut MutexGuard<'_, State>) {
        while !state.running
            && let Some(Entry::Task(task)) =
                state.entries.pop_front_if(|entry| matches!(entry, Entry::Task(_)))
        {
            state.running = true;
            MutexGuard::unlocked(state, || self.status.catch(|| task(&self.status)));
            state.running = false;
            self.changed.notify_all();
        }
    }

    /// Lets the queue go on after a change.
    fn move_on(&self, state: &mut MutexGuard<'_, State>) {
        // Waking an idle thread for nothing would cost a system call after each small operation.
        if !state.entries.is_empty() {
            self.changed.notify_all();
        }
        if self.status.is_inline() {
            self.run_tasks(state);
        }
    }

    fn serve(&self) {
        let mut state = self.state.lock();
        loop {
            self.run_tasks(&mut state);
            let finished = state.closed && state.entries.is_empty();
            let idle = finished || self.changed.wait_for(&mut state, IDLE_LIFETIME).timed_out();
            if idle && state.entries.is_empty() {
                state.has_thread = false;
                return;
            }
        }
    }
}

impl Ticket<'_> {
    /// Waits until the ticket is first, and runs `work` while the queue stands still.
    pub fn run<R>(mut self, work: impl FnOnce(&Status) -> R) -> R {
        if let Some(ticket) = self.number.take() {
            let mut state = self.shared.state.lock();
            self.shared.changed.wait_while(&mut state, |state| {
                state.running || !state.entries.front().is_some_and(|entry| entry.is_ticket(ticket))
            });
            state.entries.pop_front();
            state.running = true;
        }
        work(&self.shared.status)
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        let mut state = self.shared.state.lock();
        match self.number {
            Some(ticket) => state.entries.retain(|entry| !entry.is_ticket(ticket)),
            None => state.running = false,
        }
        self.shared.move_on(&mut state);
    }
}
