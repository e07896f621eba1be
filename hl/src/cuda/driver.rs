//! The driver's entry points, and starting it.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;

use parking_lot::RwLock;

use super::sys::*;
use crate::library::{CallError, Library, Loaded, Version};
use crate::{Result, entry_points, error};

entry_points! {
    pub(crate) struct Driver for Driver like super::sys, describe describe;
    fn cuInit(flags: c_uint);
    fn cuDriverGetVersion(version: *mut c_int);
    fn cuDeviceGetCount(count: *mut c_int);
    fn cuDeviceGet(device: *mut CUdevice, ordinal: c_int);
    fn cuDeviceGetAttribute(value: *mut c_int, attribute: CUdevice_attribute, device: CUdevice);
    fn cuDeviceGetName(name: *mut c_char, len: c_int, device: CUdevice);
    fn cuDeviceTotalMem_v2(bytes: *mut usize, device: CUdevice);
    fn cuDeviceCanAccessPeer(can: *mut c_int, device: CUdevice, peer: CUdevice);
    fn cuDevicePrimaryCtxSetFlags_v2(device: CUdevice, flags: c_uint);
    fn cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: CUdevice);
    fn cuCtxGetCurrent(context: *mut CUcontext);
    fn cuCtxSetCurrent(context: CUcontext);
    fn cuCtxSynchronize();
    fn cuCtxEnablePeerAccess(peer: CUcontext, flags: c_uint);
    fn cuProfilerStart();
    fn cuProfilerStop();
    fn cuStreamCreate(stream: *mut CUstream, flags: c_uint);
    fn cuStreamCreateWithPriority(stream: *mut CUstream, flags: c_uint, priority: c_int);
    fn cuCtxGetStreamPriorityRange(least: *mut c_int, greatest: *mut c_int);
    fn cuStreamDestroy_v2(stream: CUstream);
    fn cuStreamSynchronize(stream: CUstream);
    fn cuStreamQuery(stream: CUstream);
    fn cuStreamWaitEvent(stream: CUstream, event: CUevent, flags: c_uint);
    fn cuEventCreate(event: *mut CUevent, flags: c_uint);
    fn cuEventDestroy_v2(event: CUevent);
    fn cuEventRecord(event: CUevent, stream: CUstream);
    fn cuEventQuery(event: CUevent);
    fn cuEventSynchronize(event: CUevent);
    fn cuEventElapsedTime(milliseconds: *mut f32, start: CUevent, end: CUevent);
    fn cuMemGetInfo_v2(free: *mut usize, total: *mut usize);
    fn cuMemPoolCreate(pool: *mut CUmemoryPool, properties: *const CUmemPoolProps);
    fn cuMemPoolSetAttribute(pool: CUmemoryPool, attribute: CUmemPool_attribute, value: *mut c_void);
    fn cuMemPoolGetAttribute(pool: CUmemoryPool, attribute: CUmemPool_attribute, value: *mut c_void);
    fn cuMemPoolSetAccess(pool: CUmemoryPool, access: *const CUmemAccessDesc, count: usize);
    fn cuMemPoolTrimTo(pool: CUmemoryPool, keep: usize);
    fn cuMemAllocFromPoolAsync(address: *mut CUdeviceptr, len: usize, pool: CUmemoryPool, stream: CUstream);
    fn cuMemFreeAsync(address: CUdeviceptr, stream: CUstream);
    fn cuMemAlloc_v2(address: *mut CUdeviceptr, len: usize);
    fn cuMemFree_v2(address: CUdeviceptr);
    fn cuMemHostAlloc(address: *mut *mut c_void, len: usize, flags: c_uint);
    fn cuMemFreeHost(address: *mut c_void);
    fn cuMemcpyAsync(to: CUdeviceptr, from: CUdeviceptr, len: usize, stream: CUstream);
    fn cuMemcpyPeerAsync(to: CUdeviceptr, to_context: CUcontext, from: CUdeviceptr, from_context: CUcontext, len: usize, stream: CUstream);
    fn cuPointerGetAttributes(count: c_uint, attributes: *mut CUpointer_attribute, values: *mut *mut c_void, address: CUdeviceptr);
    fn cuMemsetD8Async(to: CUdeviceptr, byte: u8, len: usize, stream: CUstream);
    fn cuMemsetD16Async(to: CUdeviceptr, value: u16, count: usize, stream: CUstream);
    fn cuMemsetD32Async(to: CUdeviceptr, value: u32, count: usize, stream: CUstream);
    fn cuModuleLoadData(module: *mut CUmodule, image: *const c_void);
    fn cuModuleGetFunction(function: *mut CUfunction, module: CUmodule, name: *const c_char);
    fn cuFuncSetAttribute(function: CUfunction, attribute: CUfunction_attribute, value: c_int);
    fn cuLaunchKernel(
        function: CUfunction, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint,
        block_x: c_uint, block_y: c_uint, block_z: c_uint, shared_bytes: c_uint,
        stream: CUstream, parameters: *mut *mut c_void, extra: *mut *mut c_void,
    );
    fn cuTensorMapEncodeTiled(
        map: *mut CUtensorMap, element: CUtensorMapDataType, rank: u32, address: *mut c_void,
        sizes: *const u64, strides: *const u64, sizes_of_box: *const u32, steps: *const u32, interleave: CUtensorMapInterleave,
        swizzle: CUtensorMapSwizzle, promotion: CUtensorMapL2promotion, fill: CUtensorMapFloatOOBfill,
    );
    fn cuLaunchKernelEx(config: *const CUlaunchConfig, function: CUfunction, parameters: *mut *mut c_void, extra: *mut *mut c_void);
    fn cuStreamBeginCapture_v2(stream: CUstream, mode: CUstreamCaptureMode);
    fn cuStreamGetCaptureInfo_v2(
        stream: CUstream, status: *mut CUstreamCaptureStatus, id: *mut u64, graph: *mut CUgraph,
        latest: *mut *const CUgraphNode, count: *mut usize,
    );
    fn cuGraphExecKernelNodeSetParams_v2(executable: CUgraphExec, node: CUgraphNode, parameters: *const CUDA_KERNEL_NODE_PARAMS);
    fn cuStreamEndCapture(stream: CUstream, graph: *mut CUgraph);
    fn cuGraphInstantiateWithFlags(executable: *mut CUgraphExec, graph: CUgraph, flags: u64);
    fn cuGraphLaunch(executable: CUgraphExec, stream: CUstream);
    fn cuGraphDestroy(graph: CUgraph);
    fn cuGraphExecDestroy(executable: CUgraphExec);
}

fn describe(library: &Loaded, status: i32) -> Option<String> {
    let ask = |function: &str| {
        let mut text = std::ptr::null();
        // SAFETY: both functions have this signature, and give null or a static string.
        unsafe {
            library.symbol::<unsafe extern "C" fn(i32, *mut *const c_char) -> i32>(function)?(
                status, &mut text,
            );
            (!text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy().into_owned())
        }
    };
    // A kernel's bad address, instruction, assertion or time-out, which every later call in the context repeats.
    let is_lasting = matches!(status, 700 | 702 | 710 | 714..=719);
    let outlook =
        if is_lasting { "; a kernel has crashed, and this process cannot use the GPU again" } else { "" };
    Some(format!("{}: {}{outlook}", ask("cuGetErrorName")?, ask("cuGetErrorString")?))
}

/// Splits off one routine status: true for success, false for `routine`, and an error otherwise.
pub(super) fn succeeded(result: Result<(), CallError>, routine: CUresult) -> Result<bool> {
    match result {
        Ok(()) => Ok(true),
        Err(failure) if failure.status == Some(routine as i32) => Ok(false),
        Err(failure) => Err(failure.into()),
    }
}

/// The newest CUDA version that the driver supports, as 1000 x major + 10 x minor.
pub fn driver_version() -> Result<u32> {
    let mut version = 0;
    // SAFETY: a valid place for the result; this call needs no initialisation.
    unsafe { Driver::get()?.cuDriverGetVersion(&mut version) }?;
    Ok(version as u32)
}

/// How many GPUs there are (at least one), or the reason that there is none to use.
pub fn device_count() -> Result<u32> {
    match started() {
        Ok(0) => Err(error!(Unavailable, "the NVIDIA driver sees no GPU")),
        other => other.clone(),
    }
}

/// Whether the driver is in order and simply has no GPU to show.
pub(crate) fn driver_sees_no_gpu() -> bool {
    matches!(started(), Ok(0))
}

pub(crate) fn supported_driver() -> Result<()> {
    let (version, minimum) = (Version::of_cuda(driver_version()?), Library::Driver.minimum());
    if version >= minimum {
        return Ok(());
    }
    Err(error!(
        Unavailable,
        "the NVIDIA driver supports CUDA {version}, older than the minimum of {minimum}; install a newer one with `{}`",
        Library::Driver.install_command()
    ))
}

fn started() -> &'static Result<u32> {
    static COUNT: OnceLock<Result<u32>> = OnceLock::new();
    COUNT.get_or_init(start)
}

fn start() -> Result<u32> {
    supported_driver()?;
    let (driver, mut count) = (Driver::get()?, 0);
    // SAFETY: no flags, and a valid place for the result.
    let result = unsafe { driver.cuInit(0).and_then(|()| driver.cuDeviceGetCount(&mut count)) };
    succeeded(result, CUresult::CUDA_ERROR_NO_DEVICE)
        .map_err(|cause| error!(Unavailable, "the NVIDIA driver did not start: {cause}"))?;
    // Registered after the driver's own exit handlers, so it runs before them.
    // SAFETY: the handler is a plain function that does not unwind.
    unsafe { libc::atexit(note_exit) };
    Ok(count as u32)
}

/// True once the process has begun to exit. Held for reading while something is being released.
static EXITING: RwLock<bool> = RwLock::new(false);

extern "C" fn note_exit() {
    if let Some(mut exiting) = EXITING.try_write_for(std::time::Duration::from_secs(2)) {
        *exiting = true;
    }
}

/// Runs `release` unless the process is exiting: other threads' destructors can run while the driver
/// takes itself apart, and the system frees everything then anyway.
pub(super) fn unless_exiting<R>(release: impl FnOnce() -> R) -> Option<R> {
    let exiting = EXITING.read_recursive();
    (!*exiting).then(release)
}
