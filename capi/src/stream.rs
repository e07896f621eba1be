//! Streams.

use std::collections::BTreeSet;
use std::ffi::c_void;
use std::mem::MaybeUninit;

use hotloop_hl::{Access, Device, Result, Stream, ensure};
use parking_lot::Mutex;

use crate::device::device_at;
use crate::event::{EVENTS, EventHandle};
use crate::handle::Handles;
use crate::status::{Status, answer, call};

/// A queue of work on one device. Using memory on a second stream inserts the wait that it needs.
pub struct StreamHandle;

/// A stream flag: synchronize with CUDA's legacy default stream.
pub const HOTLOOP_STREAM_BLOCKING: u32 = 1;
/// A stream flag: behave as a plain CUDA stream. Copies and fills take memory from any allocator, and no
/// waits are inserted for them: the program orders them with other streams and with hotloop_free.
pub const HOTLOOP_STREAM_RAW: u32 = 2;

/// A stream as C code sees it.
#[derive(Clone)]
pub struct StreamEntry {
    pub stream: Stream,
    /// The device's index in the table.
    pub id: i32,
    pub raw: bool,
}

pub static STREAMS: Handles<StreamHandle, StreamEntry> = Handles::new("stream");
static USED_DEVICES: Mutex<BTreeSet<Device>> = Mutex::new(BTreeSet::new());

/// Waits for all work that C code can have queued, without starting a device that it never used.
pub fn synchronize_used_devices() -> Result<()> {
    let devices = USED_DEVICES.lock().clone();
    devices.into_iter().try_for_each(Device::synchronize)
}

/// Queues work that does nothing, but counts as a use of the buffers.
pub fn queue_nothing(stream: &Stream, access: Access<'_>) -> Result<()> {
    match stream.device().is_cuda() {
        true => stream.launch_cuda(access, |_| Ok(())),
        false => stream.launch_cpu(access, true, |_| ()),
    }
}

pub fn handle_of(stream: Stream, id: i32, raw: bool) -> *mut StreamHandle {
    USED_DEVICES.lock().insert(stream.device());
    STREAMS.insert(StreamEntry { stream, id, raw })
}

/// A new stream on `device`, whatever the thread's own is. `flags` is 0, or HOTLOOP_STREAM_ flags joined by |.
#[unsafe(no_mangle)]
pub extern "C" fn hotloop_stream_create(
    device: i32,
    flags: u32,
    stream: Option<&mut MaybeUninit<*mut StreamHandle>>,
) -> Status {
    answer(stream, || {
        let unknown = flags & !(HOTLOOP_STREAM_BLOCKING | HOTLOOP_STREAM_RAW);
        ensure!(unknown == 0, "{unknown:#x} is not a stream flag");
        let make = if flags & HOTLOOP_STREAM_BLOCKING == 0 { Stream::new } else { Stream::blocking };
        Ok(handle_of(make(device_at(device)?)?, device, flags & HOTLOOP_STREAM_RAW != 0))
    })
}

/// Ends a stream. Work that is queued on it still runs.
#[unsafe(no_mangle)]
pub extern "C" fn hotloop_stream_destroy(stream: *mut StreamHandle) -> Status {
    call(|| STREAMS.destroy(stream))
}

/// Waits for the queued work, and reports a kernel's error.
#[unsafe(no_mangle)]
pub extern "C" fn hotloop_stream_synchronize(stream: *mut StreamHandle) -> Status {
    call(|| STREAMS.get(stream)?.stream.synchronize())
}

/// Whether all queued work has finished.
#[unsafe(no_mangle)]
pub extern "C" fn hotloop_stream_is_idle(
    stream: *mut StreamHandle,
    idle: Option<&mut MaybeUninit<bool>>,
) -> Status {
    answer(idle, || STREAMS.get(stream)?.stream.is_idle())
}

/// Records `event`, which belongs to the same device, after the work queued so far.
#[unsafe(no_mangle)]
pub extern "C" fn hotloop_stream_record(stream: *mut StreamHandle, event: *mut EventHandle) -> Status {
    call(|| STREAMS.get(stream)?.stream.record(&EVENTS.get(event)?))
}

/// Makes later work on the stream wait for `event`, of any device, as it was last recorded.
#[unsafe(no_mangle)]
pub extern "C" fn hotloop_stream_wait(stream: *mut StreamHandle, event: *mut EventHandle) -> Status {
    call(|| STREAMS.get(stream)?.stream.wait(&EVENTS.get(event)?))
}

/// The cudaStream_t, for the program's own kernels; null on a CPU. Hotloop does not see what those
/// kernels use, so order them with other streams through events.
#[unsafe(no_mangle)]
pub extern "C" fn hotloop_stream_native(
    stream: *mut StreamHandle,
    native: Option<&mut MaybeUninit<*mut c_void>>,
) -> Status {
    answer(native, || {
        let (stream, mut handle) = (STREAMS.get(stream)?.stream, std::ptr::null_mut());
        if stream.device().is_cuda() {
            stream.launch_cuda(Access::default(), |launcher| {
                handle = launcher.handle();
                Ok(())
            })?;
        }
        Ok(handle)
    })
}

/// A cublasHandle_t that is set to this CUDA stream, for the program's own calls. It lives as long as the stream.
#[unsafe(no_mangle)]
pub extern "C" fn hotloop_stream_cublas(
    stream: *mut StreamHandle,
    handle: Option<&mut MaybeUninit<*mut c_void>>,
) -> Status {
    answer(handle, || STREAMS.get(stream)?.stream.cublas_handle())
}

/// Stands for the program's own cudaStream_t (null: the legacy default stream), which is never destroyed here.
///
/// # Safety
/// `native` is a stream of `device`, and outlives the handle and all memory, tensors and steps used on it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hotloop_stream_wrap(
    device: i32,
    native: *mut c_void,
    stream: Option<&mut MaybeUninit<*mut StreamHandle>>,
) -> Status {
    answer(stream, || {
        // SAFETY: the caller's promise.
        Ok(handle_of(unsafe { Stream::from_native(device_at(device)?, native) }?, device, false))
    })
}
