//! One rank of an NCCL communicator, and the thread that aborts it when a peer fails or falls silent.
//!
//! The communicator is of the non-blocking kind, so that no call into NCCL can outlast the time limit.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::Arc;
use std::sync::atomic::{AtomicPtr, Ordering::SeqCst};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, RecvTimeoutError, bounded};
use parking_lot::Mutex;

use super::rendezvous::{Member, Rendezvous, closed};
use super::sys::*;
use super::watch::Watch;
use super::{Collective, Message, Number, Reduction};
use crate::cuda::{FaultRecord, Gpu, Launcher};
use crate::library::{CallError, Loaded};
use crate::{Error, Result, entry_points, error, hooks};

entry_points! {
    pub(super) struct Api for Nccl like super::sys, describe describe;
    fn ncclGetUniqueId(id: *mut ncclUniqueId);
    fn ncclCommInitRankConfig(comm: *mut ncclComm_t, ranks: c_int, id: ncclUniqueId, rank: c_int, config: *mut ncclConfig_t);
    fn ncclCommGetAsyncError(comm: ncclComm_t, status: *mut ncclResult_t);
    fn ncclCommFinalize(comm: ncclComm_t);
    fn ncclCommDestroy(comm: ncclComm_t);
    fn ncclCommAbort(comm: ncclComm_t);
    fn ncclAllReduce(
        from: *const c_void, to: *mut c_void, count: usize, number: ncclDataType_t, how: ncclRedOp_t,
        comm: ncclComm_t, stream: cudaStream_t,
    );
    fn ncclReduceScatter(
        from: *const c_void, to: *mut c_void, count: usize, number: ncclDataType_t, how: ncclRedOp_t,
        comm: ncclComm_t, stream: cudaStream_t,
    );
    fn ncclAllGather(
        from: *const c_void, to: *mut c_void, count: usize, number: ncclDataType_t, comm: ncclComm_t, stream: cudaStream_t,
    );
    fn ncclBroadcast(
        from: *const c_void, to: *mut c_void, count: usize, number: ncclDataType_t, root: c_int,
        comm: ncclComm_t, stream: cudaStream_t,
    );
    fn ncclSend(from: *const c_void, count: usize, number: ncclDataType_t, peer: c_int, comm: ncclComm_t, stream: cudaStream_t);
    fn ncclRecv(to: *mut c_void, count: usize, number: ncclDataType_t, peer: c_int, comm: ncclComm_t, stream: cudaStream_t);
    fn ncclGroupStart();
    fn ncclGroupEnd();
}

const IN_PROGRESS: i32 = ncclResult_t::ncclInProgress as i32;
/// How often the watchdog looks.
const TICK: Duration = Duration::from_millis(20);
/// How long closing waits for NCCL, which itself may wait for peers and for graphs that are still alive.
const ABORT_WAIT: Duration = Duration::from_secs(1);
const FINISH_WAIT: Duration = Duration::from_secs(10);

fn describe(library: &Loaded, status: i32) -> Option<String> {
    // SAFETY: both functions have these signatures and give static strings; the second ignores its argument.
    unsafe {
        let text = library.status_text("ncclGetErrorString", status)?;
        let last = library.symbol::<unsafe extern "C" fn(ncclComm_t) -> *const c_char>("ncclGetLastError");
        let detail = last.map(|last| last(std::ptr::null_mut())).filter(|detail| !detail.is_null());
        Some(match detail.map(|detail| CStr::from_ptr(detail).to_string_lossy()) {
            Some(detail) if !detail.trim().is_empty() => format!("{text}: {}", detail.trim()),
            _ => text,
        })
    }
}

/// What tells the ranks of one communicator where their rendezvous is.
pub(super) fn unique_id() -> Result<ncclUniqueId> {
    let mut id = ncclUniqueId { internal: [0; 128] };
    // SAFETY: a valid place for the result.
    unsafe { Api::get()?.ncclGetUniqueId(&mut id) }?;
    Ok(id)
}

/// Success, or work that goes on in the background.
fn begun(result: Result<(), CallError>) -> Result<(), CallError> {
    result.or_else(|failure| if failure.status == Some(IN_PROGRESS) { Ok(()) } else { Err(failure) })
}

pub(super) struct Nccl {
    api: &'static Api,
    gpu: &'static Gpu,
    ranks: usize,
    /// Null once it is closed.
    comm: AtomicPtr<c_void>,
    /// Held by the one thread that may use `comm`.
    comm_lock: Mutex<()>,
    watch: Watch,
    rendezvous: Arc<Rendezvous>,
    limit: Duration,
    /// Disconnects when the thread that closes `comm` is done.
    closing: Mutex<Option<Receiver<()>>>,
}

impl Nccl {
    /// Connects to the other ranks. Threads and processes both come this way.
    pub fn join(gpu: &'static Gpu, id: ncclUniqueId, member: &Member) -> Result<Arc<Nccl>> {
        let (&Member { rank, ranks, limit, .. }, rendezvous) = (member, member.rendezvous.clone());
        let (api, _current) = (Api::get()?, gpu.enter()?);
        let (watch, mut comm) = (Watch::new(gpu)?, std::ptr::null_mut());
        // The layout of 2.18. Later versions go by the size and version, and fill in the rest.
        let mut config = ncclConfig_t {
            // Without the padding at the end, where later versions have a field.
            size: std::mem::offset_of!(ncclConfig_t, splitShare) + size_of::<c_int>(),
            magic: 0xCAFE_BEEF,
            version: 21800,
            blocking: 0,
            cgaClusterSize: c_int::MIN,
            minCTAs: c_int::MIN,
            maxCTAs: c_int::MIN,
            netName: std::ptr::null(),
            splitShare: c_int::MIN,
        };
        // SAFETY: the context is current, and both pointers are valid.
        begun(unsafe {
            api.ncclCommInitRankConfig(&mut comm, ranks as c_int, id, rank as c_int, &mut config)
        })?;
        let (comm, comm_lock, closing) = (AtomicPtr::new(comm.cast()), Mutex::new(()), Mutex::new(None));
        let nccl = Arc::new(Nccl { api, gpu, ranks, comm, comm_lock, watch, rendezvous, limit, closing });
        let watched = nccl.clone();
        let started = nccl.call(|_| Ok(())).and_then(|()| {
            let thread = std::thread::Builder::new().name("hotloop-watchdog".into());
            thread
                .spawn(move || watched.run_watchdog())
                .map_err(|cause| error!(Unavailable, "cannot start a thread: {cause}"))
        });
        if let Err(error) = started {
            nccl.rendezvous.fail(error.clone());
            nccl.close();
            return Err(error);
        }
        Ok(nccl)
    }

    /// # Safety
    /// The message's ranges, and the stream of `fault`, stay valid until the work has run.
    pub unsafe fn launch(&self, stream: &Launcher, fault: FaultRecord, message: Message) -> Result<()> {
        let Message { collective, from, len, to, .. } = message;
        let (api, from, to, raw) =
            (self.api, from as *const c_void, to as *mut c_void, stream.handle().cast());
        let bytes = ncclDataType_t::ncclUint8;
        // SAFETY: the communicator is open during the call; the rest is the caller's promise.
        let call = |comm| unsafe {
            match collective {
                Collective::AllReduce(number, how) => {
                    api.ncclAllReduce(from, to, len / number.size(), number.raw(), how.raw(), comm, raw)
                }
                Collective::ReduceScatter(number, how) => {
                    let count = len / number.size() / self.ranks;
                    api.ncclReduceScatter(from, to, count, number.raw(), how.raw(), comm, raw)
                }
                Collective::AllGather => api.ncclAllGather(from, to, len, bytes, comm, raw),
                Collective::Broadcast(root) => {
                    api.ncclBroadcast(from, to, len, bytes, root as c_int, comm, raw)
                }
                Collective::AllToAll => {
                    let part = len / self.ranks;
                    let swap = |peer: usize| {
                        begun(api.ncclSend(
                            from.byte_add(peer * part),
                            part,
                            bytes,
                            peer as c_int,
                            comm,
                            raw,
                        ))?;
                        begun(api.ncclRecv(to.byte_add(peer * part), part, bytes, peer as c_int, comm, raw))
                    };
                    api.ncclGroupStart()?;
                    // A group must be ended after an error too.
                    (0..self.ranks).try_for_each(swap).and(api.ncclGroupEnd())
                }
            }
        };
        let _delegated = hooks::delegate(stream.gpu());
        let compare_and_call = |signature: usize| {
            if self.ranks > 1 {
                let (place, number, how) =
                    (signature as *mut c_void, Number::I32.raw(), Reduction::Max.raw());
                // SAFETY: a signature is two i32 in device memory that lives as long as the communicator.
                self.call(|comm| unsafe { api.ncclAllReduce(place, place, 2, number, how, comm, raw) })?;
            }
            self.call(call)
        };
        // SAFETY: the caller's promise.
        unsafe { self.watch.around(stream, fault, message, compare_and_call) }
    }

    /// Makes one call, and waits until NCCL has done its part on the host.
    fn call(&self, call: impl FnOnce(ncclComm_t) -> Result<(), CallError>) -> Result<()> {
        let _lock = self.comm_lock.lock();
        begun(call(self.open()?))?;
        let started = Instant::now();
        while self.is_busy(self.open()?)? {
            if started.elapsed() > self.limit {
                return Err(silence(self.limit));
            }
            // A launch takes microseconds, and connecting to the others may take minutes.
            if started.elapsed() < Duration::from_millis(2) {
                std::thread::yield_now();
            } else {
                std::thread::sleep(Duration::from_millis(1));
            }
        }
        Ok(())
    }

    fn open(&self) -> Result<ncclComm_t> {
        self.rendezvous.check()?;
        let comm = self.comm.load(SeqCst);
        if comm.is_null() { Err(closed()) } else { Ok(comm.cast()) }
    }

    /// Whether NCCL is at work in the background, or the error that it has met there.
    fn is_busy(&self, comm: ncclComm_t) -> Result<bool> {
        // An integer, since a newer library may give a status that the bindings do not list.
        let mut status = 0i32;
        // SAFETY: the communicator is open, and the result has a valid place.
        unsafe { self.api.ncclCommGetAsyncError(comm, (&raw mut status).cast()) }?;
        if status == 0 || status == IN_PROGRESS {
            return Ok(status == IN_PROGRESS);
        }
        let text = describe(self.api.library, status).unwrap_or_else(|| format!("status {status}"));
        let is_remote = status == ncclResult_t::ncclRemoteError as i32;
        Err(if is_remote {
            error!(Peer, "another rank is gone; NCCL says: {text}")
        } else {
            error!(Device, "NCCL failed: {text}")
        })
    }

    /// The watchdog's thread.
    fn run_watchdog(&self) {
        let (mut last, mut since) = (None, Instant::now());
        while !self.comm.load(SeqCst).is_null() {
            let running = self.watch.running();
            if running.is_none() || running != last {
                (last, since) = (running, Instant::now());
            }
            let health = self.comm_lock.try_lock().map_or_else(
                || self.rendezvous.check(),
                |_lock| match self.comm.load(SeqCst) {
                    comm if comm.is_null() => Ok(()),
                    comm => self.rendezvous.check().and_then(|()| self.is_busy(comm.cast()).map(drop)),
                },
            );
            let overdue = (running.is_some() && since.elapsed() > self.limit).then(|| silence(self.limit));
            if let Some(error) = health.err().or(overdue) {
                self.rendezvous.fail(running.into_iter().fold(error, |error, (_, name)| error.during(name)));
                return self.begin_closing();
            }
            std::thread::sleep(TICK);
        }
    }

    /// Ends the communicator: in good order, or by an abort if a rank has failed.
    pub fn close(self: &Arc<Self>) {
        self.begin_closing();
        let wait = if self.rendezvous.check().is_ok() { FINISH_WAIT } else { ABORT_WAIT };
        if self
            .closing
            .lock()
            .take()
            .is_some_and(|done| done.recv_timeout(wait) == Err(RecvTimeoutError::Timeout))
        {
            log::debug!("NCCL is still closing on {}; going on without it", self.gpu.device());
        }
    }

    /// An abort frees the stuck kernels at once, but may then block for good, so it gets a thread of its own.
    fn begin_closing(&self) {
        let (mut closing, failure) = (self.closing.lock(), self.rendezvous.check().err());
        // A caller sees the failure and releases the lock, unless it is blocked behind the stuck GPU.
        let _lock = self.comm_lock.try_lock_for(ABORT_WAIT);
        let comm = self.comm.swap(std::ptr::null_mut(), SeqCst).expose_provenance();
        if comm == 0 {
            return;
        }
        let is_clean = failure.is_none();
        if let Some(error) = failure {
            self.watch.set_failure(error.during(self.watch.running().map_or("collective", |(_, name)| name)));
        }
        let (api, gpu, (done, receiver)) = (self.api, self.gpu, bounded::<()>(0));
        let close = move || -> Result<()> {
            let (_done, _current, comm) = (done, gpu.enter()?, comm as ncclComm_t);
            // SAFETY: no other thread can get the communicator any more, and these are its last uses.
            unsafe {
                if !is_clean {
                    return Ok(begun(api.ncclCommAbort(comm))?);
                }
                begun(api.ncclCommFinalize(comm))?;
                let mut status = IN_PROGRESS;
                while status == IN_PROGRESS {
                    std::thread::sleep(Duration::from_millis(1));
                    api.ncclCommGetAsyncError(comm, (&raw mut status).cast())?;
                }
                Ok(begun(if status == 0 { api.ncclCommDestroy(comm) } else { api.ncclCommAbort(comm) })?)
            }
        };
        let report = move || _ = close().inspect_err(|cause| log::debug!("could not close NCCL: {cause}"));
        match std::thread::Builder::new().name("hotloop-nccl-close".into()).spawn(report) {
            Ok(_) => *closing = Some(receiver),
            Err(cause) => log::warn!("cannot start the thread that closes NCCL: {cause}"),
        }
    }
}

fn silence(limit: Duration) -> Error {
    error!(Peer, "not all ranks took part within {} s", limit.as_secs_f64())
}

impl Number {
    fn raw(self) -> ncclDataType_t {
        match self {
            Number::F32 => ncclDataType_t::ncclFloat32,
            Number::I32 => ncclDataType_t::ncclInt32,
            Number::I64 => ncclDataType_t::ncclInt64,
            Number::F16 => ncclDataType_t::ncclFloat16,
            Number::Bf16 => ncclDataType_t::ncclBfloat16,
            Number::U8 => ncclDataType_t::ncclUint8,
            Number::I8 => ncclDataType_t::ncclInt8,
        }
    }
}

impl Reduction {
    fn raw(self) -> ncclRedOp_t {
        match self {
            Reduction::Sum => ncclRedOp_t::ncclSum,
            Reduction::Max => ncclRedOp_t::ncclMax,
            Reduction::Min => ncclRedOp_t::ncclMin,
        }
    }
}
