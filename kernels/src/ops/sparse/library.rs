//! cuSPARSELt's functions, its handle, and the objects that it fills in. cudarc does not bind this library.

use std::cell::UnsafeCell;
use std::collections::HashMap;
use std::ffi::c_void;
use std::sync::LazyLock;

use hotloop_hl::cuda::Gpu;
use hotloop_hl::library::{CallError, Loaded, Version};
use hotloop_hl::{Device, Result, entry_points};
use parking_lot::{Mutex, ReentrantMutex};

use super::Fp8;
use crate::DType;

/// Room for any of the library's structs: 1024 bytes in 0.7, and 512 aligned to 16 since.
#[repr(C, align(16))]
pub(super) struct Opaque(UnsafeCell<[u8; 1024]>);

type Raw = *const Opaque;

entry_points! {
    pub(super) struct CusparseLt for CusparseLt, describe describe;
    fn cusparseLtInit(handle: Raw);
    fn cusparseLtDenseDescriptorInit(handle: Raw, matrix: Raw, rows: i64, columns: i64, leading: i64, alignment: u32, element: i32, order: i32);
    fn cusparseLtStructuredDescriptorInit(handle: Raw, matrix: Raw, rows: i64, columns: i64, leading: i64, alignment: u32, element: i32, order: i32, sparsity: i32);
    fn cusparseLtMatDescriptorDestroy(matrix: Raw);
    fn cusparseLtMatmulDescriptorInit(handle: Raw, matmul: Raw, transpose_a: i32, transpose_b: i32, a: Raw, b: Raw, c: Raw, d: Raw, compute: i32);
    fn cusparseLtMatmulDescSetAttribute(handle: Raw, matmul: Raw, which: i32, value: *const c_void, size: usize);
    fn cusparseLtMatmulAlgSelectionInit(handle: Raw, selection: Raw, matmul: Raw, family: i32);
    fn cusparseLtMatmulAlgSelectionDestroy(selection: Raw);
    fn cusparseLtMatmulAlgSetAttribute(handle: Raw, selection: Raw, which: i32, value: *const c_void, size: usize);
    fn cusparseLtMatmulAlgGetAttribute(handle: Raw, selection: Raw, which: i32, value: *mut i32, size: usize);
    fn cusparseLtMatmulPlanInit(handle: Raw, plan: Raw, matmul: Raw, selection: Raw);
    fn cusparseLtMatmulPlanDestroy(plan: Raw);
    fn cusparseLtMatmulGetWorkspace(handle: Raw, plan: Raw, bytes: *mut usize);
    fn cusparseLtMatmul(
        handle: Raw, plan: Raw, alpha: usize, a: usize, b: usize, beta: usize, c: usize, d: usize,
        workspace: usize, streams: *mut *mut c_void, count: i32,
    );
    fn cusparseLtSpMMAPrune2(handle: Raw, matrix: Raw, is_a: i32, transpose: i32, from: usize, to: usize, method: i32, stream: *mut c_void);
    fn cusparseLtSpMMACompressedSize2(handle: Raw, matrix: Raw, bytes: *mut usize, workspace: *mut usize);
    fn cusparseLtSpMMACompress2(handle: Raw, matrix: Raw, is_a: i32, transpose: i32, from: usize, to: usize, workspace: usize, stream: *mut c_void);
}

fn describe(library: &Loaded, status: i32) -> Option<String> {
    // SAFETY: the function maps a status to a static string.
    let name = unsafe { library.status_text("cusparseLtGetErrorName", status) };
    // Not every release of 0.7 has that function.
    let meaning = match status {
        2 => "a failed allocation",
        3 => "an invalid value",
        4 => "the wrong kind of GPU",
        10 => "an unsupported problem",
        _ => return name,
    };
    name.or_else(|| Some(meaning.to_owned()))
}

/// The library, started on one GPU. It is never shut down.
pub(super) struct Handle {
    pub library: &'static CusparseLt,
    pub gpu: &'static Gpu,
    /// Held for each call, since the library does not say that threads may share one. A lock for all GPUs could
    /// deadlock: a call may wait for its GPU, and that for another rank's collective.
    pub turn: ReentrantMutex<()>,
    opaque: Box<Opaque>,
}

// SAFETY: the handle is used only under its lock.
unsafe impl Sync for Handle {}

impl Handle {
    pub fn of(gpu: &'static Gpu) -> Result<&'static Handle> {
        static HANDLES: LazyLock<Mutex<HashMap<Device, &'static Handle>>> = LazyLock::new(Mutex::default);
        let (library, mut handles) = (CusparseLt::get()?, HANDLES.lock());
        if let Some(known) = handles.get(&gpu.device()) {
            return Ok(known);
        }
        let (_current, opaque) = (gpu.enter()?, Opaque::blank());
        // SAFETY: the GPU's context is current, and the struct has room and never moves.
        unsafe { library.cusparseLtInit(&*opaque) }?;
        let handle = Box::leak(Box::new(Handle { library, gpu, turn: ReentrantMutex::new(()), opaque }));
        Ok(handles.entry(gpu.device()).or_insert(handle))
    }

    pub fn raw(&self) -> Raw {
        &*self.opaque
    }

    pub fn version(&self) -> Option<Version> {
        self.library.library.version().ok()
    }
}

impl Opaque {
    fn blank() -> Box<Opaque> {
        Box::new(Opaque(UnsafeCell::new([0; 1024])))
    }
}

type Destroy = unsafe fn(&CusparseLt, Raw) -> Result<(), CallError>;

/// One of the library's structs, at a fixed address since others point to it.
pub(super) struct Object {
    handle: &'static Handle,
    opaque: Box<Opaque>,
    destroy: Option<Destroy>,
}

// SAFETY: an object is used only under its handle's lock, and destroyed by its one owner.
unsafe impl Sync for Object {}

impl Object {
    /// `destroy` is the function for what `init` makes, if there is one.
    pub fn new(
        handle: &'static Handle,
        destroy: Option<Destroy>,
        init: impl FnOnce(Raw) -> Result<(), CallError>,
    ) -> Result<Object> {
        let opaque = Opaque::blank();
        init(&*opaque)?;
        Ok(Object { handle, opaque, destroy })
    }

    pub fn raw(&self) -> Raw {
        &*self.opaque
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        let Some(destroy) = self.destroy else { return };
        let _turn = self.handle.turn.lock();
        // SAFETY: this is a host object that queued work does not refer to.
        self.handle.gpu.release(|| match unsafe { destroy(self.handle.library, self.raw()) } {
            // 0.7 has nothing to destroy a selection with.
            Err(CallError { status: None, .. }) => Ok(()),
            other => other,
        });
    }
}

/// CUDA's number for a type.
pub(super) fn element(dtype: DType, fp8: Option<Fp8>) -> i32 {
    match (dtype, fp8) {
        (_, Some(Fp8::E4M3)) => 28,
        (_, Some(Fp8::E5M2)) => 29,
        (DType::F16, _) => 2,
        (DType::I8, _) => 3,
        (DType::I32, _) => 10,
        (DType::Bf16, _) => 14,
        _ => 0,
    }
}

/// How a matrix lies in memory.
pub(super) struct Layout {
    pub element: i32,
    pub shape: [usize; 2],
    pub by_column: bool,
    pub leading: usize,
    pub is_sparse: bool,
}

impl Layout {
    /// The caller holds the handle's lock, with the GPU's context current.
    pub fn describe(&self, handle: &'static Handle) -> Result<Object> {
        const ALIGNMENT: u32 = 16;
        let (library, raw, element) = (handle.library, handle.raw(), self.element);
        let ([rows, columns], leading) = (self.shape.map(|size| size as i64), self.leading as i64);
        let order = if self.by_column { 1 } else { 2 };
        // SAFETY: the struct has room.
        Object::new(handle, Some(CusparseLt::cusparseLtMatDescriptorDestroy), |own| unsafe {
            if self.is_sparse {
                library.cusparseLtStructuredDescriptorInit(
                    raw, own, rows, columns, leading, ALIGNMENT, element, order, 0,
                )
            } else {
                library.cusparseLtDenseDescriptorInit(
                    raw, own, rows, columns, leading, ALIGNMENT, element, order,
                )
            }
        })
    }
}
