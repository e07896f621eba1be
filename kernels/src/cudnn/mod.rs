//! What the operations that run through cuDNN share: whether it is there, its handles, and its plans.

pub(crate) mod backend;
pub(crate) mod plan;
pub(crate) mod sys;

use std::sync::{Arc, Once};

use hotloop_hl::cuda::{Gpu, Launcher};
use hotloop_hl::library::Loaded;
use hotloop_hl::{Result, Stream, entry_points, error};
use parking_lot::{Mutex, MutexGuard};
use sys::{cudaStream_t, cudnnDataType_t, cudnnHandle_t};

use crate::DType;
use crate::cache::or_refusal;

entry_points! {
    struct Cudnn for Cudnn like crate::cudnn::sys, describe describe;
    fn cudnnCreate(handle: *mut cudnnHandle_t);
    fn cudnnSetStream(handle: cudnnHandle_t, stream: cudaStream_t);
}

pub(crate) fn describe(library: &Loaded, status: i32) -> Option<String> {
    // SAFETY: the function maps a status to a static string.
    unsafe { library.status_text("cudnnGetErrorString", status) }
}

/// Whether cuDNN can be opened. If not, the first call warns with the reason, and work on `stream` takes a slower path.
pub(crate) fn is_available(stream: &Stream) -> Result<bool> {
    static WARNED: Once = Once::new();
    let Err(reason) = Cudnn::get() else { return Ok(true) };
    stream.allow_fallback(&reason)?;
    WARNED.call_once(|| log::warn!("using slower kernels of Hotloop's own: {reason}"));
    Ok(false)
}

/// cuDNN's name for a float type.
pub(crate) fn data_type(dtype: DType) -> cudnnDataType_t {
    match dtype {
        DType::Bf16 => cudnnDataType_t::CUDNN_DATA_BFLOAT16,
        DType::F16 => cudnnDataType_t::CUDNN_DATA_HALF,
        _ => cudnnDataType_t::CUDNN_DATA_FLOAT,
    }
}

/// A cuDNN handle. Each stream has its own, because a handle forks work onto inner streams, which one
/// worker's capture must not share with another's launches. Plans hold it, since none can be made in a capture.
///
/// None is destroyed, since that may wait for the whole device, which is not allowed while any thread captures. Each
/// holds some megabytes of the GPU, so an idle one goes to a new stream, with what has been planned for it.
pub(crate) struct Handle {
    /// No other handle has it.
    pub id: usize,
    library: &'static Cudnn,
    gpu: &'static Gpu,
    raw: Mutex<cudnnHandle_t>,
}

// SAFETY: a handle may be used from any thread, one at a time, which the lock ensures.
unsafe impl Send for Handle {}
// SAFETY: as above.
unsafe impl Sync for Handle {}

impl Handle {
    /// The handle for plans on `stream`.
    pub fn of(stream: &Stream) -> Result<Arc<Handle>> {
        /// A new stream takes over a handle that no plan holds, if that was not among the GPU's last so many in use.
        const RECENT: usize = 16;
        /// By stream id; the most recently used last.
        static ALL: Mutex<Vec<(u64, Arc<Handle>)>> = Mutex::new(Vec::new());
        let gpu = stream.gpu().ok_or_else(|| error!(Invalid, "cuDNN needs a GPU"))?;
        let mut all = ALL.lock();
        let spare = || {
            let here = Vec::from_iter((0..all.len()).filter(|&at| all[at].1.gpu.device() == gpu.device()));
            let older = &here[..here.len().saturating_sub(RECENT)];
            older.iter().copied().find(|&at| Arc::strong_count(&all[at].1) == 1)
        };
        let handle = match all.iter().rposition(|(id, _)| *id == stream.id()).or_else(spare) {
            Some(position) => all.remove(position).1,
            // Making one may wait for the GPU, and so for another rank that needs the list.
            None => {
                MutexGuard::unlocked(&mut all, || or_refusal(gpu.device(), Self::new(gpu))?.map(Arc::new))?
            }
        };
        all.push((stream.id(), handle.clone()));
        Ok(handle)
    }

    fn new(gpu: &'static Gpu) -> Result<Handle> {
        /// Locked throughout, since NVIDIA advises that no thread makes a handle before the first is made.
        static MADE: Mutex<usize> = Mutex::new(0);
        let (library, _current, mut made) = (Cudnn::get()?, gpu.enter()?, MADE.lock());
        let mut raw = std::ptr::null_mut();
        // SAFETY: the context is current, and the result has a valid place.
        unsafe { library.cudnnCreate(&mut raw) }?;
        *made += 1;
        Ok(Handle { id: *made, library, gpu, raw: Mutex::new(raw) })
    }

    /// Lends the handle, with its GPU's context current, to calls that queue no work.
    pub fn lend<R>(&self, calls: impl FnOnce(cudnnHandle_t) -> Result<R>) -> Result<R> {
        let _current = self.gpu.enter()?;
        calls(*self.raw.lock())
    }

    /// Lends the handle to calls that queue work on `stream`.
    pub fn launch(&self, stream: &Launcher, calls: impl FnOnce(cudnnHandle_t) -> Result<()>) -> Result<()> {
        let raw = self.raw.lock();
        // SAFETY: both are alive; the stream is set again before each use.
        unsafe { self.library.cudnnSetStream(*raw, stream.handle().cast()) }?;
        calls(*raw)
    }
}
