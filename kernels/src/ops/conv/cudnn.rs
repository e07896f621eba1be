//! Convolution through cuDNN: the engines in its heuristic's order that keep to the modes, and the fastest of them.

use std::sync::Arc;

use hotloop_hl::cuda::Launcher;
use hotloop_hl::library::Library;
use hotloop_hl::{Device, Result, Stream, error};

use super::{Convolution, Pass};
use crate::autotuner::{Autotuner, if_memory_allows};
use crate::cache::{Cache, or_refusal};
use crate::cuda::Compiler;
use crate::cudnn::backend::Descriptor;
use crate::cudnn::plan::{Notes, Operations, Plan};
use crate::cudnn::sys::cudnnBackendAttributeName_t::*;
use crate::cudnn::sys::cudnnBackendDescriptorType_t::*;
use crate::cudnn::sys::cudnnBackendHeurMode_t::{CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK};
use crate::cudnn::sys::cudnnBackendNumericalNote_t::*;
use crate::cudnn::sys::cudnnConvolutionMode_t;
use crate::cudnn::{Handle, data_type};
use crate::ops::image;
use crate::{CudaPlan, DType, Frame, Tuning};

const TENSORS: [Pass; 3] = [Pass::Input, Pass::Weight, Pass::Output];
/// An engine may use this much workspace, or twice the size of the operands if that is more.
const ALLOWED_WORKSPACE: usize = 256 << 20;

/// How many engines are timed.
const RIVALS: usize = 8;

/// The plan, or none if cuDNN has no fit engine.
pub(super) fn plan(
    op: &Convolution,
    dtype: DType,
    stream: &Stream,
    compiler: &Compiler,
) -> Result<Option<CudaPlan>> {
    /// The first is the handle's id.
    type Key = (usize, Convolution, DType, Tuning);
    static PLANS: Cache<Key, Result<Arc<Plan>>> = Cache::new("plans for convolutions", 4096);

    let (op, handle, device) = (*op, Handle::of(stream)?, stream.device());
    let kept = |tuning| {
        PLANS.get((handle.id, op, dtype, tuning), || {
            let most = if tuning == Tuning::Off { 1 } else { RIVALS };
            match or_refusal(device, find(&op, dtype, &handle, device, most))? {
                Ok(plans) => Ok(Ok(Arc::new(fastest(plans, &op, dtype, &handle, compiler)?))),
                Err(why) => {
                    let refusal = error!(Unavailable, "cuDNN refuses {op:?}: {why}");
                    log::warn!("using a slower kernel of Hotloop's own, as {refusal}");
                    Ok(Err(refusal))
                }
            }
        })
    };
    let tuned =
        if compiler.tuning() == Tuning::Off { None } else { if_memory_allows(kept(compiler.tuning()))? };
    let plan = match tuned.map_or_else(|| kept(Tuning::Off), Ok)? {
        Ok(plan) => plan,
        Err(refusal) => return stream.allow_fallback(&refusal).map(|()| None),
    };
    // SAFETY: the frame's views are the tensors that the plan was found for.
    Ok(Some(CudaPlan::new(plan.workspace, move |stream, frame| unsafe {
        launch(&plan, &op, &handle, stream, frame)
    })))
}

/// # Safety
/// The plan was found for `op`, and the frame holds its tensors and its workspace.
unsafe fn launch(
    plan: &Plan,
    op: &Convolution,
    handle: &Handle,
    stream: &Launcher,
    frame: &Frame,
) -> Result<()> {
    let ([first, second], addresses) = (op.operands(), [frame.inputs[0], frame.inputs[1], frame.outputs[0]]);
    let ids = [first, second, op.pass].map(|tensor| tensor as i64);
    // SAFETY: the caller's promise.
    unsafe { plan.launch(handle, stream, &ids, &addresses, frame.workspace) }
}

fn fastest(
    mut plans: Vec<Plan>,
    op: &Convolution,
    dtype: DType,
    handle: &Handle,
    compiler: &Compiler,
) -> Result<Plan> {
    let len = |tensor: Pass| op.shape(tensor).iter().product::<usize>();
    let workspaces = Vec::from_iter(plans.iter().map(|plan| plan.workspace));
    let autotuner = Autotuner {
        key: format!(
            "{op:?} {dtype}\n{:?} {workspaces:?}",
            Library::Cudnn.load().ok().map(|own| own.version().ok())
        ),
        dtype,
        inputs: op.operands().map(|tensor| len(tensor) * dtype.size()).into(),
        output: (dtype, len(op.pass)),
        flops: (2 * len(Pass::Weight) as u64).saturating_mul(op.sweep.places() as u64),
        workspaces,
        // SAFETY: the buffers have the sizes stated here.
        launch: &|index, stream, frame| unsafe { launch(&plans[index], op, handle, stream, frame) },
    };
    let winner = compiler.gpu().map_or(Ok(0), |gpu| autotuner.winner(gpu, compiler))?;
    Ok(plans.swap_remove(winner))
}

fn signed(sizes: &[usize]) -> Vec<i64> {
    sizes.iter().map(|&size| size as i64).collect()
}

/// The graph of the one operation.
fn graph<'a>(op: &Convolution, dtype: DType, handle: &'a Handle) -> Result<Operations<'a>> {
    let mut parts = Vec::new();
    for tensor in TENSORS {
        let view = image::channels_last(dtype, op.shape(tensor))?;
        let descriptor = Descriptor::new(CUDNN_BACKEND_TENSOR_DESCRIPTOR)?
            .set(CUDNN_ATTR_TENSOR_DATA_TYPE, &data_type(dtype))?
            .list(CUDNN_ATTR_TENSOR_DIMENSIONS, &signed(view.shape()))?
            .list(CUDNN_ATTR_TENSOR_STRIDES, &signed(view.strides()))?
            .set(CUDNN_ATTR_TENSOR_UNIQUE_ID, &(tensor as i64))?
            .set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, &32i64)?;
        parts.push(descriptor.finish()?);
    }
    // The number of groups follows from the weight's shape.
    let window = op.sweep.window;
    let settings = Descriptor::new(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR)?
        .set(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, &data_type(DType::F32))?
        .set(CUDNN_ATTR_CONVOLUTION_CONV_MODE, &cudnnConvolutionMode_t::CUDNN_CROSS_CORRELATION)?
        .set(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, &2i64)?
        .list(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, &signed(&window.padding))?
        .list(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, &signed(&window.padding))?
        .list(CUDNN_ATTR_CONVOLUTION_DILATIONS, &signed(&window.dilation))?
        .list(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, &signed(&window.stride))?;
    parts.push(settings.finish()?);

    let (kind, names, [alpha, beta]) = match op.pass {
        Pass::Input => (
            CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR,
            [
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC,
            ],
            [CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA],
        ),
        Pass::Weight => (
            CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR,
            [
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC,
            ],
            [
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA,
                CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA,
            ],
        ),
        Pass::Output => (
            CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR,
            [
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X,
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W,
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y,
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC,
            ],
            [CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA],
        ),
    };
    let mut operation = Descriptor::new(kind)?;
    for (name, part) in names.into_iter().zip(&parts) {
        operation = operation.set(name, part)?;
    }
    let operation = operation.set(alpha, &1f32)?.set(beta, &0f32)?.finish()?;
    Operations::new(handle, parts, vec![operation])
}

/// Whether an engine computes as the modes demand.
fn keeps_to_modes(op: &Convolution, dtype: DType, notes: &Notes) -> bool {
    let ieee = dtype == DType::F32 && !op.tf32;
    let rules = [
        (CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC, op.deterministic),
        (CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION, true),
        (CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS, true),
        (CUDNN_NUMERICAL_NOTE_TENSOR_CORE, ieee),
        // These transforms cost a digit or two.
        (CUDNN_NUMERICAL_NOTE_FFT, true),
        (CUDNN_NUMERICAL_NOTE_WINOGRAD, true),
    ];
    !rules.iter().any(|&(note, barred)| barred && notes.has(note))
}

/// Up to `most` plans, and at least one.
fn find(op: &Convolution, dtype: DType, handle: &Handle, device: Device, most: usize) -> Result<Vec<Plan>> {
    let (graph, lens) =
        (graph(op, dtype, handle)?, TENSORS.map(|tensor| op.shape(tensor).iter().product::<usize>()));
    let workspace = ALLOWED_WORKSPACE.max(lens.iter().sum::<usize>().saturating_mul(2 * dtype.size()));
    let search = |mode, on_tensor_cores: bool| {
        let is_fast = |notes: &Notes| !on_tensor_cores || notes.has(CUDNN_NUMERICAL_NOTE_TENSOR_CORE);
        or_refusal(
            device,
            graph.plans(mode, most, workspace, |notes| keeps_to_modes(op, dtype, notes) && is_fast(notes)),
        )
    };
    // Timing may only choose among the first engine's equals, and now and then the heuristic puts a slow kind first.
    if dtype != DType::F32
        && op.groups == 1
        && let Ok(plans) = search(CUDNN_HEUR_MODE_A, true)?
    {
        return Ok(plans);
    }
    search(CUDNN_HEUR_MODE_A, false)?.or_else(|_| search(CUDNN_HEUR_MODE_FALLBACK, false)?)
}
