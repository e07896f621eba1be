//! A cuBLAS handle for other code's calls on one of our streams. Hotloop's own matmuls use cuBLASLt.

use std::ffi::c_void;

use super::{Gpu, Launcher};
use crate::library::Loaded;
use crate::{Result, entry_points};

entry_points! {
    struct Cublas for Cublas, describe describe;
    fn cublasCreate_v2(handle: *mut *mut c_void);
    fn cublasSetStream_v2(handle: *mut c_void, stream: *mut c_void);
    fn cublasDestroy_v2(handle: *mut c_void);
}

fn describe(library: &Loaded, status: i32) -> Option<String> {
    // SAFETY: the function maps a status to a static string.
    unsafe { library.status_text("cublasGetStatusName", status) }
}

pub(crate) struct CublasHandle {
    library: &'static Cublas,
    gpu: &'static Gpu,
    pub address: usize,
}

impl CublasHandle {
    pub fn new(stream: &Launcher) -> Result<CublasHandle> {
        let (library, gpu, mut handle) = (Cublas::get()?, stream.gpu(), std::ptr::null_mut());
        let _current = gpu.enter()?;
        // SAFETY: the context is current, and the result has a valid place.
        unsafe { library.cublasCreate_v2(&mut handle) }?;
        let own = CublasHandle { library, gpu, address: handle.expose_provenance() };
        // SAFETY: both handles are alive, and the stream outlives this one.
        unsafe { library.cublasSetStream_v2(handle, stream.handle()) }?;
        Ok(own)
    }
}

impl Drop for CublasHandle {
    fn drop(&mut self) {
        // cuBLAS waits for the whole device here, which would ruin a capture.
        let _no_capture = self.gpu.capturing.write();
        // SAFETY: this is the last use of the handle.
        self.gpu.release(|| unsafe { self.library.cublasDestroy_v2(self.address as *mut c_void) });
    }
}
