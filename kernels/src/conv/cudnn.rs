//! Convolution through cuDNN: the first engine in its heuristic's order that keeps to the modes.

use std::sync::{Arc, LazyLock};

use cudarc::cudnn::sys::cudnnBackendAttributeName_t::*;
use cudarc::cudnn::sys::cudnnBackendDescriptorType_t::*;
use cudarc::cudnn::sys::cudnnBackendHeurMode_t::{CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK};
use cudarc::cudnn::sys::cudnnBackendNumericalNote_t::*;
use cudarc::cudnn::sys::{cudnnConvolutionMode_t, cudnnHandle_t};
use hotloop_hl::{Result, Stream};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::{Convolution, Pass};
use crate::cudnn::backend::Descriptor;
use crate::cudnn::{Handle, data_type};
use crate::{CudaPlan, DType, image};

const TENSORS: [Pass; 3] = [Pass::Input, Pass::Weight, Pass::Output];
/// An engine may use this much workspace, or twice the size of the operands if that is more.
const ALLOWED_WORKSPACE: usize = 256 << 20;

struct Engine {
    plan: Descriptor,
    workspace: usize,
    /// What the plan was made from.
    _parts: Vec<Descriptor>,
    handle: Arc<Handle>,
}

/// The plan, or none if cuDNN has no fit engine.
pub(super) fn plan(op: &Convolution, dtype: DType, stream: &Stream) -> Result<Option<CudaPlan>> {
    const KEPT_ENGINES: usize = 1024;
    type Engines = FxHashMap<(u64, Convolution, DType), Option<Arc<Engine>>>;
    static ENGINES: LazyLock<Mutex<Engines>> = LazyLock::new(Mutex::default);

    let key = (stream.id(), *op, dtype);
    let known = ENGINES.lock().get(&key).cloned();
    let engine = match known {
        Some(engine) => engine,
        None => {
            let handle = Handle::of(stream)?;
            let engine = handle.lend(|raw| {
                let refused =
                    |reason| log::warn!("using a slower kernel of Hotloop's own for {op:?}: {reason}");
                Ok(find(op, dtype, &handle, raw).map_err(refused).ok().map(Arc::new))
            })?;
            let mut engines = ENGINES.lock();
            if engines.len() >= KEPT_ENGINES {
                engines.clear();
            }
            engines.entry(key).or_insert(engine).clone()
        }
    };
    let [first, second] = op.operands();
    let ids = [first, second, op.pass].map(|tensor| tensor as i64);
    Ok(engine.map(|engine| {
        CudaPlan::new(engine.workspace, move |stream, frame| {
            let addresses = [frame.inputs[0], frame.inputs[1], frame.outputs[0]];
            // SAFETY: the frame's views are the tensors that the engine was found for.
            engine
                .handle
                .launch(stream, |raw| unsafe { engine.plan.execute(raw, &ids, &addresses, frame.workspace) })
        })
    }))
}

fn signed(sizes: &[usize]) -> Vec<i64> {
    sizes.iter().map(|&size| size as i64).collect()
}

/// The graph of the one operation, and then what it was made from.
fn graph(op: &Convolution, dtype: DType, handle: cudnnHandle_t) -> Result<(Descriptor, Vec<Descriptor>)> {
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
    let graph = Descriptor::new(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR)?
        .set(CUDNN_ATTR_OPERATIONGRAPH_OPS, &operation)?
        .set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, &handle)?
        .finish()?;
    parts.push(operation);
    Ok((graph, parts))
}

/// Whether the engine of `configuration` computes as the modes demand.
fn is_allowed(op: &Convolution, dtype: DType, configuration: &Descriptor) -> Result<bool> {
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
    let engine =
        configuration.children(CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_BACKEND_ENGINE_DESCRIPTOR, 1)?.pop();
    let Some(engine) = engine else { return Ok(false) };
    let notes = engine.numerical_notes()?;
    Ok(!rules.iter().any(|&(note, barred)| barred && notes.contains(&(note as u32))))
}

fn find(op: &Convolution, dtype: DType, handle: &Arc<Handle>, raw: cudnnHandle_t) -> Result<Engine> {
    let (graph, mut parts) = graph(op, dtype, raw)?;
    let lens = TENSORS.map(|tensor| op.shape(tensor).iter().product::<usize>());
    let allowed = ALLOWED_WORKSPACE.max(lens.iter().sum::<usize>().saturating_mul(2 * dtype.size()));
    for mode in [CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK] {
        let heuristic = Descriptor::new(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR)?
            .set(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, &graph)?
            .set(CUDNN_ATTR_ENGINEHEUR_MODE, &mode)?
            .finish()?;
        for configuration in
            heuristic.children(CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, 64)?
        {
            if !is_allowed(op, dtype, &configuration)? {
                continue;
            }
            // The heuristic also lists engines that turn out not to support the problem.
            let plan = Descriptor::new(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR)?
                .set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, &raw)?
                .set(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, &configuration)
                .and_then(Descriptor::finish);
            let Ok(plan) = plan else { continue };
            let workspace = plan.size(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE)?;
            if workspace <= allowed {
                parts.extend([graph, heuristic, configuration]);
                parts.reverse();
                return Ok(Engine { plan, workspace, _parts: parts, handle: handle.clone() });
            }
        }
    }
    Err(hotloop_hl::error!(Unavailable, "cuDNN has no {dtype} engine that keeps to the modes"))
}
