//! A stack of layers in cuDNN: choosing how it runs a case, and the plans that call it.

use hotloop_hl::{Access, Buffer, Result, Stream, ensure, error};

use super::cudnn::{Method, Network};
use super::{Sizes, Stack, StackGradient};
use crate::cache::{Cache, or_refusal};
use crate::cuda::{Compiler, without_gpu};
use crate::cudnn::Handle;
use crate::cudnn::sys::cudnnRNNAlgo_t;
use crate::op::Scratch;
use crate::{CudaPlan, DType, Frame};

/// The ways to run `op`, fastest first.
///
/// The standard algorithm launches kernels for every step. The one for small layers runs all steps in one, and
/// is up to several times faster until the batch has more units than the GPU takes at once. It gains only on f32
/// operands, yet is less precise than IEEE f32, so it serves the narrow types and TF32. cuDNN's algorithm for
/// large persistent layers measures slower than the standard one.
fn methods(op: &Stack, stream: &Stream, tf32: bool) -> impl Iterator<Item = Method> {
    /// The most units of a small layer, and the share of a batch's units that suits one multiprocessor.
    const SMALL: usize = 128;
    let Sizes { batch, hidden, .. } = op.sizes;
    let at_once = SMALL * stream.gpu().map_or(0, |gpu| gpu.target().multiprocessors as usize);
    let is_small = hidden <= SMALL && batch * hidden <= at_once;
    let small = Method {
        algorithm: cudnnRNNAlgo_t::CUDNN_RNN_ALGO_PERSIST_STATIC_SMALL_H,
        dtype: DType::F32,
        tf32: true,
    };
    let standard = Method { algorithm: cudnnRNNAlgo_t::CUDNN_RNN_ALGO_STANDARD, dtype: op.dtype, tf32 };
    (is_small && (tf32 || op.dtype != DType::F32)).then_some(small).into_iter().chain([standard])
}

/// `op` with a method and its reserve, or none if cuDNN is missing or cannot take the case.
pub(super) fn choose(op: Stack, stream: &Stream, tf32: bool) -> Result<Option<Stack>> {
    /// The handle's id, the sizes, the type, and whether TF32 is allowed.
    type Case = (usize, Sizes, DType, bool);
    static TRIED: Cache<Case, Option<Method>> = Cache::new("trials of recurrent layers", 4096);

    // A short run stands for every length, and training for evaluation too.
    let short = Stack { sizes: Sizes { steps: 2, ..op.sizes }, training: true, ..op };
    let refused = || stream.allow_fallback(&error!(Unavailable, "cuDNN refuses {op:?}")).map(|()| None);
    if !crate::cudnn::is_available(stream)? {
        return Ok(None);
    }
    if !(Network::can_index(op.sizes) && Network::can_index(short.sizes)) {
        return refused();
    }
    let case = (Handle::of(stream)?.id, short.sizes, op.dtype, tf32);
    let method = TRIED.get(case, || first_that_runs(&short, stream, tf32))?;
    let Some(method) = method else { return refused() };
    let reserve = Network::new(&op, method, stream)?.reserve;
    Ok(Some(Stack { dtype: method.dtype, method: Some(method), reserve, ..op }))
}

fn first_that_runs(op: &Stack, stream: &Stream, tf32: bool) -> Result<Option<Method>> {
    for method in methods(op, stream, tf32) {
        match or_refusal(stream.device(), try_out(&Stack { dtype: method.dtype, ..*op }, method, stream))? {
            Ok(()) => return Ok(Some(method)),
            Err(error) => log::debug!("cuDNN declines {op:?} with {method:?}: {error}"),
        }
    }
    let name = op.sizes.cell.name().to_uppercase();
    log::warn!("using slower kernels of Hotloop's own: cuDNN cannot run this {name} in {}", op.dtype);
    Ok(None)
}

/// Runs both passes on zeros. cuDNN declines some cases only when it is called, and sets parts of itself up at
/// first use, which must not happen in a capture.
fn try_out(op: &Stack, method: Method, stream: &Stream) -> Result<()> {
    let network = Network::new(op, method, stream)?;
    let [input, weights, state, _, output] = op.views()?.map(|view| view.byte_end());
    let mut scratch = Scratch::default();
    let offsets = [
        [input, weights, state, state],
        [output, state, state, network.reserve],
        [output, state, state, network.workspace],
        [input, weights, state, state],
    ]
    .map(|group| group.map(|bytes| scratch.take(bytes)));
    let memory = Buffer::zeroed(stream, scratch.len)?;
    let [inputs, outputs, [dy, dh, dc, workspace], gradients] =
        offsets.map(|group| group.map(|offset| memory.address() + offset));

    // cuDNN does not promise a layout of the weights, so it is asked.
    ensure!(network.weight_bytes == weights, "cuDNN pads the weights");
    let (sizes, gates) = (op.sizes, op.sizes.cell.gates());
    for (layer, part) in (0..sizes.layers).flat_map(|layer| (0..2 * gates).map(move |part| (layer, part))) {
        let (starts, side, row) = (sizes.offsets(layer), part / gates, part % gates * sizes.hidden);
        let expected =
            [starts[side] + row * [sizes.width(layer), sizes.hidden][side], starts[2 + side] + row];
        let expected = expected.map(|offset| inputs[1] + offset * op.dtype.size());
        ensure!(network.locate(inputs[1], layer, part)? == expected, "cuDNN orders the weights differently");
    }

    let all = [&inputs[..], &[outputs[0], dy, dh, dc, outputs[3]]].concat();
    // SAFETY: each operand has its own part of `memory`, of the size that the network was made for.
    stream.launch_cuda(Access { reads: &[], writes: &[&memory] }, |launcher| unsafe {
        network.forward(launcher, &Frame { inputs: &inputs, outputs: &outputs, workspace })?;
        network.backward(launcher, &Frame { inputs: &all, outputs: &gradients, workspace }, true)
    })
}

/// None when compiling ahead of time.
fn network(op: &Stack, compiler: &Compiler) -> Result<Option<Network>> {
    let Some(stream) = compiler.stream() else { return Ok(None) };
    let method = op.method.ok_or_else(|| error!(Invalid, "the operation has no method"))?;
    let network = Network::new(op, method, stream)?;
    ensure!(network.reserve == op.reserve, "the operation was made for another GPU");
    Ok(Some(network))
}

pub(super) fn forward(op: &Stack, compiler: &Compiler) -> Result<CudaPlan> {
    let Some(network) = network(op, compiler)? else { return Ok(without_gpu()) };
    // SAFETY: the frame's views were checked against the sizes that the network has.
    Ok(CudaPlan::new(network.workspace, move |stream, frame| unsafe { network.forward(stream, frame) }))
}

pub(super) fn backward(op: &StackGradient, compiler: &Compiler) -> Result<CudaPlan> {
    let Some(network) = network(&op.of, compiler)? else { return Ok(without_gpu()) };
    let weights = op.weights;
    // SAFETY: the frame's views have the network's sizes.
    Ok(CudaPlan::new(network.workspace, move |stream, frame| unsafe {
        if weights {
            // cuDNN can only add the weights' gradient to what is there.
            stream.fill_bytes(frame.outputs[1], network.weight_bytes, 0)?;
        }
        network.backward(stream, frame, weights)
    }))
}
