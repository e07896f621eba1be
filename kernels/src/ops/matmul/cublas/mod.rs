//! Calls to cuBLASLt. It is column-major, so it is asked for the transposed product: b' a'.

mod choice;
mod form;
mod sys;

use std::collections::HashMap;
use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::{Arc, LazyLock, OnceLock};

use hotloop_hl::cuda::{Gpu, Launcher};
use hotloop_hl::library::Loaded;
use hotloop_hl::{Device, Result, entry_points};
use parking_lot::Mutex;
use sys::*;

pub(super) use form::Form;

use super::Storage;
use crate::cache::Cache;
use crate::cuda::{Compiler, attribute};
use crate::ops::elementwise::Activation;
use crate::ops::fp8::Fp8;
use crate::{DType, Tuning, View};

type Description = cublasLtMatmulDesc_t;
type Layout = cublasLtMatrixLayout_t;
type Preference = cublasLtMatmulPreference_t;

entry_points! {
    struct CublasLt for CublasLt like sys, describe describe;
    fn cublasLtCreate(handle: *mut cublasLtHandle_t);
    fn cublasLtMatmulDescCreate(description: *mut Description, compute: cublasComputeType_t, scale: cudaDataType_t);
    fn cublasLtMatmulDescDestroy(description: Description);
    fn cublasLtMatmulDescSetAttribute(description: Description, which: cublasLtMatmulDescAttributes_t, value: *const c_void, size: usize);
    fn cublasLtMatrixLayoutCreate(layout: *mut Layout, element: cudaDataType_t, rows: u64, columns: u64, leading: i64);
    fn cublasLtMatrixLayoutDestroy(layout: Layout);
    fn cublasLtMatrixLayoutSetAttribute(layout: Layout, which: cublasLtMatrixLayoutAttribute_t, value: *const c_void, size: usize);
    fn cublasLtMatmulPreferenceCreate(preference: *mut Preference);
    fn cublasLtMatmulPreferenceDestroy(preference: Preference);
    fn cublasLtMatmulPreferenceSetAttribute(preference: Preference, which: cublasLtMatmulPreferenceAttributes_t, value: *const c_void, size: usize);
    fn cublasLtMatmulAlgoGetHeuristic(
        handle: cublasLtHandle_t, description: Description, a: Layout, b: Layout, c: Layout, d: Layout,
        preference: Preference, wanted: c_int, results: *mut cublasLtMatmulHeuristicResult_t, found: *mut c_int,
    );
    fn cublasLtMatmul(
        handle: cublasLtHandle_t, description: Description, alpha: *const c_void,
        a: *const c_void, a_layout: Layout, b: *const c_void, b_layout: Layout, beta: *const c_void,
        c: *const c_void, c_layout: Layout, d: *mut c_void, d_layout: Layout,
        algorithm: *const cublasLtMatmulAlgo_t, workspace: *mut c_void, workspace_size: usize, stream: cudaStream_t,
    );
}

fn describe(library: &Loaded, status: i32) -> Option<String> {
    // SAFETY: the function maps a status to a static string.
    unsafe { library.status_text("cublasLtGetStatusName", status) }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Operand {
    pub storage: Storage,
    pub batch_stride: usize,
    /// Of the first element, in bytes.
    pub alignment: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Problem {
    pub op: Form,
    pub dtype: DType,
    /// The batch, m, n and k.
    pub sizes: [usize; 4],
    pub a: Operand,
    pub b: Operand,
}

/// The addresses of what a problem has besides its operands.
#[derive(Clone, Copy)]
pub(super) struct Extras {
    pub bias: Option<usize>,
    pub addend: Option<usize>,
    /// Of fp8 operands.
    pub scales: Option<[usize; 2]>,
}

impl Problem {
    fn operand_size(&self) -> usize {
        if self.op.fp8.is_some() { 1 } else { self.dtype.size() }
    }

    pub fn result_type(&self) -> DType {
        if self.op.wide { DType::F32 } else { self.dtype }
    }

    /// The bytes of buffers that hold `a`, `b` and the result.
    pub fn bytes(&self) -> [usize; 3] {
        let [batch, m, n, k] = self.sizes;
        let reach = |Operand { storage, batch_stride, .. }, rows: usize, columns: usize| {
            (batch - 1) * batch_stride + storage.leading * if storage.transposed { columns } else { rows }
        };
        let [a, b] = [reach(self.a, m, k), reach(self.b, k, n)].map(|len| len * self.operand_size());
        [a, b, batch * m * n * self.result_type().size()]
    }
}

type Algorithm = cublasLtMatmulHeuristicResult_t;

/// A problem's descriptors and algorithm.
pub(super) struct Plan {
    library: &'static CublasLt,
    gpu: &'static Gpu,
    handle: cublasLtHandle_t,
    /// Locked for each launch, because the addresses of the bias, the scales and the kept sum are among its attributes.
    description: Mutex<Description>,
    preference: Preference,
    /// Of b, a and the result.
    layouts: [Layout; 3],
    algorithm: Algorithm,
    stores_pre_activation: bool,
    /// Set once that has been tried.
    pub keeps_nan: OnceLock<bool>,
}

// SAFETY: a cuBLASLt handle may be shared between threads, and the one descriptor that changes is locked.
unsafe impl Send for Plan {}
// SAFETY: as above.
unsafe impl Sync for Plan {}

/// Whether one launch should make both the activation and the sum before it. Hopper's GELU kernels in cuBLASLt 13
/// are the only ones that have been measured to beat two launches.
pub(super) fn stores_pre_activation_well(op: &Form, output: &View, compiler: &Compiler) -> bool {
    let is_recent = || CublasLt::get().and_then(|own| own.library.version()).is_ok_and(|own| own.major >= 13);
    op.activation == Some(Activation::GeluTanh)
        && !op.addend
        && matches!(output.shape(), [1, _, width] if width % 8 == 0)
        && compiler.gpu().is_some()
        && compiler.target().architecture == 90
        && is_recent()
}

/// One handle for each GPU. It holds no stream or other state of a call, and is never destroyed.
fn handle(library: &CublasLt, gpu: &Gpu) -> Result<cublasLtHandle_t> {
    static HANDLES: LazyLock<Mutex<HashMap<Device, usize>>> = LazyLock::new(Mutex::default);
    let mut handles = HANDLES.lock();
    let mut handle = handles.get(&gpu.device()).map_or(null_mut(), |&known| known as cublasLtHandle_t);
    if handle.is_null() {
        // SAFETY: the GPU's context is current, and the result has a valid place.
        unsafe { library.cublasLtCreate(&mut handle) }?;
        handles.insert(gpu.device(), handle.expose_provenance());
    }
    Ok(handle)
}

impl Plan {
    /// The matmul for `problem`, timed if there is a `tuner`; none if cuBLASLt has no algorithm for it.
    pub fn find(gpu: &'static Gpu, problem: Problem, tuner: Option<&Compiler>) -> Result<Option<Arc<Plan>>> {
        static PLANS: Cache<(Device, Problem, Tuning), Option<Arc<Plan>>> =
            Cache::new("plans for matmuls", 4096);
        let key = (gpu.device(), problem, tuner.map_or(Tuning::Off, Compiler::tuning));
        PLANS.get(key, || Self::new(gpu, &problem, tuner))
    }

    fn new(gpu: &'static Gpu, problem: &Problem, tuner: Option<&Compiler>) -> Result<Option<Arc<Plan>>> {
        let library = CublasLt::get()?;
        let _current = gpu.enter()?;
        let mut plan = Plan {
            library,
            gpu,
            handle: handle(library, gpu)?,
            description: Mutex::new(null_mut()),
            preference: null_mut(),
            layouts: [null_mut(); 3],
            // SAFETY: zero bytes are a valid result.
            algorithm: unsafe { std::mem::zeroed() },
            stores_pre_activation: problem.op.stores_pre_activation,
            keeps_nan: OnceLock::new(),
        };
        plan.describe(problem)?;
        Ok(plan.choose(problem, tuner)?.map(|algorithm| {
            plan.algorithm = algorithm;
            Arc::new(plan)
        }))
    }

    fn describe(&mut self, problem: &Problem) -> Result<()> {
        use cublasLtEpilogue_t::*;
        use cublasLtMatmulDescAttributes_t::*;
        use cublasLtMatrixLayoutAttribute_t::*;
        let Problem { op, dtype, sizes: [batch, m, n, k], a, b } = *problem;
        let element = |dtype| match dtype {
            DType::Bf16 => cudaDataType_t::CUDA_R_16BF,
            DType::F16 => cudaDataType_t::CUDA_R_16F,
            _ => cudaDataType_t::CUDA_R_32F,
        };
        let [a_type, b_type] = [0, 1].map(|side| match op.fp8.map(|own| own.formats[side]) {
            Some(Fp8::E4M3) => cudaDataType_t::CUDA_R_8F_E4M3,
            Some(Fp8::E5M2) => cudaDataType_t::CUDA_R_8F_E5M2,
            None => element(dtype),
        });
        let compute = match dtype {
            DType::F32 if op.tf32 => cublasComputeType_t::CUBLAS_COMPUTE_32F_FAST_TF32,
            _ => cublasComputeType_t::CUBLAS_COMPUTE_32F,
        };
        let epilogue = match (op.activation, op.bias) {
            (None, false) => CUBLASLT_EPILOGUE_DEFAULT,
            (None, true) => CUBLASLT_EPILOGUE_BIAS,
            (Some(Activation::Relu), false) => CUBLASLT_EPILOGUE_RELU,
            (Some(Activation::Relu), true) => CUBLASLT_EPILOGUE_RELU_BIAS,
            (Some(Activation::GeluTanh), false) if op.stores_pre_activation => CUBLASLT_EPILOGUE_GELU_AUX,
            (Some(Activation::GeluTanh), true) if op.stores_pre_activation => CUBLASLT_EPILOGUE_GELU_AUX_BIAS,
            (Some(Activation::GeluTanh), false) => CUBLASLT_EPILOGUE_GELU,
            (Some(Activation::GeluTanh), true) => CUBLASLT_EPILOGUE_GELU_BIAS,
        };
        let result = Operand { storage: Storage { transposed: false, leading: n }, batch_stride: m * n, ..a };
        let (library, description) = (self.library, self.description.get_mut());

        // SAFETY: each descriptor has a valid place, and each attribute the type that NVIDIA documents.
        unsafe {
            library.cublasLtMatmulDescCreate(description, compute, cudaDataType_t::CUDA_R_32F)?;
            for (which, value) in [
                (CUBLASLT_MATMUL_DESC_TRANSA, u32::from(b.storage.transposed)),
                (CUBLASLT_MATMUL_DESC_TRANSB, u32::from(a.storage.transposed)),
                (CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue as u32),
            ] {
                let (value, size) = attribute(&value);
                library.cublasLtMatmulDescSetAttribute(*description, which, value, size)?;
            }
            if let Some(fp8) = op.fp8 {
                // The library must know of the scales when it chooses an algorithm. Each launch sets their real addresses.
                let (is_fast, somewhere) = (i8::from(fp8.fast_accumulation), hotloop_hl::ALIGNMENT);
                for (which, (value, size)) in [
                    (CUBLASLT_MATMUL_DESC_FAST_ACCUM, attribute(&is_fast)),
                    (CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, attribute(&somewhere)),
                    (CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, attribute(&somewhere)),
                ] {
                    library.cublasLtMatmulDescSetAttribute(*description, which, value, size)?;
                }
            }
            if op.stores_pre_activation {
                let leading = n as i64;
                let (value, size) = attribute(&leading);
                library.cublasLtMatmulDescSetAttribute(
                    *description,
                    CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD,
                    value,
                    size,
                )?;
            }
            for (layout, (operand, element, rows, columns)) in self.layouts.iter_mut().zip([
                (b, b_type, k, n),
                (a, a_type, m, k),
                (result, element(problem.result_type()), m, n),
            ]) {
                let Storage { transposed, leading } = operand.storage;
                let (inner, outer) = if transposed { (rows, columns) } else { (columns, rows) };
                library.cublasLtMatrixLayoutCreate(
                    layout,
                    element,
                    inner as u64,
                    outer as u64,
                    leading as i64,
                )?;
                if batch > 1 {
                    let (count, stride) = (batch as i32, operand.batch_stride as i64);
                    for (which, (value, size)) in [
                        (CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, attribute(&count)),
                        (CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, attribute(&stride)),
                    ] {
                        library.cublasLtMatrixLayoutSetAttribute(*layout, which, value, size)?;
                    }
                }
            }
        }
        Ok(())
    }

    pub fn workspace(&self) -> usize {
        self.algorithm.workspaceSize
    }

    /// The second of `outputs` counts only if the sum is kept.
    ///
    /// # Safety
    /// The addresses hold the problem's matrices, and the workspace, until the work has run.
    pub unsafe fn run(
        &self,
        stream: &Launcher,
        operands: [usize; 2],
        extras: Extras,
        outputs: [usize; 2],
        workspace: usize,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.launch(&self.algorithm, stream, operands, extras, outputs, workspace) }
    }

    /// # Safety
    /// As for `run`, with the workspace of `algorithm`.
    unsafe fn launch(
        &self,
        algorithm: &Algorithm,
        stream: &Launcher,
        [a, b]: [usize; 2],
        Extras { bias, addend, scales }: Extras,
        [out, sum]: [usize; 2],
        workspace: usize,
    ) -> Result<()> {
        let description = self.description.lock();
        let (one, beta) = (1.0f32, f32::from(addend.is_some()));
        let [b_layout, a_layout, out_layout] = self.layouts;
        #[rustfmt::skip]
        // SAFETY: the descriptors are alive; the rest is the caller's promise.
        unsafe {
            for (which, address) in [
                (cublasLtMatmulDescAttributes_t::CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias),
                (cublasLtMatmulDescAttributes_t::CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, self.stores_pre_activation.then_some(sum)),
                (cublasLtMatmulDescAttributes_t::CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, scales.map(|[_, b]| b)),
                (cublasLtMatmulDescAttributes_t::CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, scales.map(|[a, _]| a)),
            ] {
                let Some((value, size)) = address.as_ref().map(attribute) else { continue };
                self.library.cublasLtMatmulDescSetAttribute(*description, which, value, size)?;
            }
            self.library.cublasLtMatmul(
                self.handle, *description, attribute(&one).0,
                b as _, b_layout, a as _, a_layout, attribute(&beta).0,
                addend.unwrap_or(out) as _, out_layout, out as _, out_layout,
                &algorithm.algo, workspace as _, algorithm.workspaceSize, stream.handle().cast(),
            )?;
        };
        Ok(())
    }
}

impl Drop for Plan {
    fn drop(&mut self) {
        let (library, description) = (self.library, *self.description.get_mut());
        // SAFETY: these are host objects that queued work does not refer to; those never made are null.
        self.gpu.release(|| unsafe {
            for layout in self.layouts.into_iter().filter(|layout| !layout.is_null()) {
                library.cublasLtMatrixLayoutDestroy(layout)?;
            }
            if !self.preference.is_null() {
                library.cublasLtMatmulPreferenceDestroy(self.preference)?;
            }
            if description.is_null() { Ok(()) } else { library.cublasLtMatmulDescDestroy(description) }
        });
    }
}
