//! One rank's connection to the others.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::Mutex;

use super::nccl::Nccl;
use super::rendezvous::{Member, Stage, closed};
use super::{Collective, Message, Number, Reduction, exchange};
use crate::cuda::{FaultRecord, Launcher};
use crate::trace::Label;
use crate::trace::records::Participant;
use crate::{Access, Buffer, Device, Error, Event, Result, Stream, ensure, error, hooks};

/// How many replays may be queued. After an abort, each of them still has to pass through NCCL's queues.
const RUN_AHEAD: usize = 3;

/// One rank's connection to the others. Clones refer to the same one.
///
/// All ranks call the same collectives in the same order. Once one fails or passes the time limit, every
/// collective of every rank fails: at its call, or at the next wait for its stream.
#[derive(Clone, derive_more::Debug)]
#[debug("rank {} of {} on {}", self.rank(), self.ranks(), self.device())]
pub struct Communicator(Arc<Inner>);

struct Inner {
    member: Member,
    nccl: Option<Arc<Nccl>>,
    sends_bf16_gradients: bool,
    is_closed: AtomicBool,
    in_flight: Mutex<VecDeque<Event>>,
    /// How many collectives this rank has launched. Each has the same number on all ranks.
    launched: AtomicU64,
    next_number: AtomicU64,
}

thread_local! {
    static CURRENT: RefCell<Option<Communicator>> = const { RefCell::new(None) };
}

impl Communicator {
    pub(super) fn new(
        member: Member,
        nccl: Option<Arc<Nccl>>,
        sends_bf16_gradients: bool,
    ) -> Result<Communicator> {
        let (is_closed, in_flight, launched, next_number) = Default::default();
        let own = Communicator(Arc::new(Inner {
            member,
            nccl,
            sends_bf16_gradients,
            is_closed,
            in_flight,
            launched,
            next_number,
        }));
        // NCCL connects each algorithm at its first use, with all ranks. That should not fall to a capture.
        let sizes: &[usize] =
            if own.can_be_captured() && own.ranks() > 1 { &[4, 1 << 19, 1 << 25] } else { &[4] };
        let stream = Stream::new(own.device())?;
        sizes.iter().try_for_each(|&len| own.sum_zeros(&stream, len))?;
        Ok(own)
    }

    /// The calling thread's communicator, if it is a rank.
    pub fn current() -> Option<Communicator> {
        CURRENT.try_with(|current| current.borrow().clone()).ok().flatten()
    }

    /// Makes the calling thread that rank, or none, until the scope is dropped.
    pub fn make_current(communicator: Option<&Communicator>) -> CommunicatorGuard {
        let previous = CURRENT.try_with(|current| current.replace(communicator.cloned())).ok().flatten();
        CommunicatorGuard { previous, not_send: PhantomData }
    }

    /// This rank's number, from 0.
    pub fn rank(&self) -> usize {
        self.0.member.rank
    }

    /// How many ranks there are.
    pub fn ranks(&self) -> usize {
        self.0.member.ranks
    }

    /// This rank's device.
    pub fn device(&self) -> Device {
        self.0.member.device
    }

    /// Whether the job's gradients travel as bf16. See [`Seat::bf16_gradients`](super::Seat::bf16_gradients).
    #[doc(hidden)]
    pub fn sends_bf16_gradients(&self) -> bool {
        self.0.sends_bf16_gradients
    }

    /// The next of 0, 1, 2 and so on. Ranks that make things in the same order can name them to each other by these.
    #[doc(hidden)]
    pub fn next_number(&self) -> u64 {
        self.0.next_number.fetch_add(1, SeqCst)
    }

    /// Whether its collectives go through NCCL, and so can be part of a graph. Others need the calling thread.
    #[doc(hidden)]
    pub fn can_be_captured(&self) -> bool {
        self.0.nccl.is_some()
    }

    /// The most device memory that collectives of `len` bytes allocate while they run.
    #[doc(hidden)]
    pub fn scratch(&self, len: usize) -> usize {
        if self.can_be_captured() { 0 } else { exchange::copies(self.device()).saturating_mul(len) }
    }

    /// Queues `collective` of all of `from` into all of `to`. In an all-reduce or a broadcast, that may be the same buffer.
    ///
    /// Without NCCL, the call waits until all ranks have made it, though not for their streams.
    pub fn run(&self, stream: &Stream, collective: Collective, from: &Buffer, to: &Buffer) -> Result<()> {
        let check = || {
            let expected = collective.result_len(from.len(), self.ranks())?;
            ensure!(to.len() == expected, "the result has {expected} bytes, not {}", to.len());
            let is_apart = from.is_empty() || from.address() != to.address();
            ensure!(is_apart || collective != Collective::AllToAll, "the result needs a buffer of its own");
            ensure!(
                [from, to].iter().all(|buffer| buffer.device() == self.device()),
                "this rank cannot use buffers on {} and {}",
                from.device(),
                to.device()
            );
            Ok(())
        };
        check().map_err(|error: Error| error.during(collective.name()).on(self.device()))?;
        let message = Message { collective, from: from.address(), len: from.len(), to: to.address(), tag: 0 };
        // SAFETY: both ranges are whole buffers of the right sizes, and the access names them.
        unsafe { self.queue(stream, Access { reads: &[from], writes: &[to] }, message) }
    }

    /// Waits until the work on `stream`, and on the stream that each other rank gives, has run.
    pub fn barrier(&self, stream: &Stream) -> Result<()> {
        self.sum_zeros(stream, 4).map_err(|error| match error.kind() {
            crate::ErrorKind::Peer => error!(Peer, "{}", error.message()).during("barrier").on(self.device()),
            _ => error,
        })
    }

    fn sum_zeros(&self, stream: &Stream, len: usize) -> Result<()> {
        let zeros = Buffer::zeroed(stream, len)?;
        self.run(stream, Collective::AllReduce(Number::F32, Reduction::Sum), &zeros, &zeros)?;
        stream.synchronize()
    }

    /// As [`run`](Self::run), by address.
    ///
    /// # Safety
    /// Both ranges are aligned for their elements and have the sizes of [`Collective::result_len`]. They lie in
    /// buffers that `access` names, the result's among the writes.
    #[doc(hidden)]
    pub unsafe fn queue(&self, stream: &Stream, access: Access<'_>, message: Message) -> Result<()> {
        let Inner { member: member @ Member { rank, device, .. }, nccl, .. } = &*self.0;
        ensure!(stream.device() == *device, "rank {rank} is on {device}, and cannot use {stream:?}");
        let _named = hooks::plain(message.collective.name(), message.len);
        if nccl.is_none() {
            // SAFETY: the caller's promise.
            let exchange = || unsafe { exchange::run(member, stream, access, message) };
            return self.guarded(message, || self.together(&[Label::NONE], exchange));
        }
        let fault = stream.fault_record()?;
        // SAFETY: the caller's promise; a stream frees its error record only after its work.
        stream.launch_cuda(access, |launcher| unsafe { self.launch(launcher, fault, message) })
    }

    /// Launches a collective through NCCL, perhaps into a capture. If it is aborted, it raises `fault`.
    ///
    /// # Safety
    /// The ranges are as for [`queue`](Self::queue). They and the error record stay valid until the work has
    /// run. Each replay of a capture follows a successful [`pace`](Self::pace).
    #[doc(hidden)]
    pub unsafe fn launch(&self, stream: &Launcher, fault: FaultRecord, message: Message) -> Result<()> {
        let nccl = self.0.nccl.as_ref().ok_or_else(|| error!(Invalid, "these ranks do not use NCCL"))?;
        // SAFETY: the caller's promise.
        let launch = || unsafe { nccl.launch(stream, fault, message) };
        self.guarded(message, || {
            if stream.is_capturing() { launch() } else { self.together(&[Label::NONE], launch) }
        })
    }

    /// Calls `launch`, which launches a graph that holds a collective for each of `labels`.
    #[doc(hidden)]
    pub fn replay(&self, labels: &[Label], launch: impl FnOnce() -> Result<()>) -> Result<()> {
        self.together(labels, launch)
            .inspect_err(|cause| self.fail(cause))
            .map_err(|error| error.during("step"))
    }

    /// Calls `launch`, which starts a collective for each of `labels`.
    ///
    /// Threads that use NCCL launch between two barriers. Loading a module, instantiating a graph or making a cuDNN
    /// handle may wait for any GPU of the process, and hold up other threads' launches meanwhile. It would wait for
    /// ever behind a collective that one thread has launched and another has not.
    fn together(&self, labels: &[Label], launch: impl FnOnce() -> Result<()>) -> Result<()> {
        let Inner { member, nccl, launched, .. } = &*self.0;
        let &Member { job, rank, ranks, device, are_threads, limit, .. } = member;
        let first = launched.fetch_add(labels.len() as u64, SeqCst);
        if hooks::is_on() {
            hooks::collectives(Participant { job, rank, ranks, device, are_threads, limit }, first, labels);
        }
        if !are_threads || nccl.is_none() {
            return launch();
        }
        let barrier = |stage| member.rendezvous.barrier(member, stage, first..first + labels.len() as u64);
        barrier(Stage::Ready)?;
        launch()?;
        barrier(Stage::Launched)
    }

    /// A collective that fails on one rank leaves the others waiting, so it ends the job.
    fn guarded(&self, message: Message, call: impl FnOnce() -> Result<()>) -> Result<()> {
        let result = self.check().and_then(|()| if message.len == 0 { Ok(()) } else { call() });
        result
            .inspect_err(|cause| self.fail(cause))
            .map_err(|error| error.during(message.collective.name()).on(self.device()))
    }

    /// Call it before replaying captured collectives on `stream`. It fails if the job has, and keeps the host
    /// from running more than a few replays ahead.
    #[doc(hidden)]
    pub fn pace(&self, stream: &Stream) -> Result<()> {
        let mut in_flight = self.0.in_flight.lock();
        in_flight.push_back(stream.mark()?);
        if in_flight.len() > RUN_AHEAD {
            in_flight.pop_front().map_or(Ok(()), |oldest| oldest.block())?;
        }
        self.check()
    }

    /// Fails if the job has, or if this rank has left it.
    pub fn check(&self) -> Result<()> {
        self.0.member.rendezvous.check()?;
        if self.0.is_closed.load(SeqCst) { Err(closed()) } else { Ok(()) }
    }

    /// How long this rank waits for the others.
    pub fn time_limit(&self) -> Duration {
        self.0.member.limit
    }

    /// Ends the job because this rank has failed. The ranks of this process learn the `cause`.
    pub fn fail(&self, cause: &Error) {
        self.0.member.rendezvous.fail(match cause.kind() {
            crate::ErrorKind::Peer => error!(Peer, "{}", cause.message()),
            _ => error!(Peer, "rank {} failed: {cause}", self.rank()),
        });
    }

    /// Leaves the job, as dropping the last clone does. Its collectives should have run by now.
    pub fn close(&self) {
        self.0.close();
    }
}

impl Inner {
    fn close(&self) {
        if !self.is_closed.swap(true, SeqCst) {
            if std::thread::panicking() {
                self.member.rendezvous.fail(error!(Peer, "rank {} panicked", self.member.rank));
            }
            self.member.rendezvous.leave(self.member.rank);
            self.nccl.iter().for_each(Nccl::close);
        }
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.close();
    }
}

/// Keeps a communicator current. See [`Communicator::make_current`].
#[must_use = "the communicator stops being current when the scope is dropped"]
pub struct CommunicatorGuard {
    previous: Option<Communicator>,
    not_send: PhantomData<*const ()>,
}

impl Drop for CommunicatorGuard {
    fn drop(&mut self) {
        let _ = CURRENT.try_with(|current| current.replace(self.previous.take()));
    }
}
