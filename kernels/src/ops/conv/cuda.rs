//! The kernels for any convolution on a GPU: for thin filters, where cuDNN is missing, and where it has no algorithm.
//! Also what the plans of all our kernels share.

use std::sync::Arc;

use hotloop_hl::Result;

use super::{Convolution, Pass};
use crate::cuda::launches::{Launches, Place, Shape, Structure};
use crate::cuda::{Compiler, Source, grid_of, launch};
use crate::ops::elementwise::fused::SumParts;
use crate::ops::image::cuda::{Columns, vector};
use crate::{Call, CudaPlan, DType, Frame, View, Views};

/// The pixels that one thread takes, for which it reads each weight once.
const PIXELS: usize = 4;

pub(super) fn plan(op: &Convolution, call: &Call, compiler: &Compiler) -> Result<CudaPlan> {
    let (sweep, dtype) = (&op.sweep, call.outputs()[0].dtype());
    let (channels, filters) = (vector(op.group_channels(), dtype), vector(op.group_filters(), dtype));
    let source = sweep
        .source_for(call)
        .constant("FILTERS", format_args!("(Index){}", op.filters))
        .constant("GROUP_CHANNELS", format_args!("(Index){}", op.group_channels()))
        .constant("GROUP_FILTERS", format_args!("(Index){}", op.group_filters()))
        .constant("C", channels)
        .constant("F", filters);

    if op.pass != Pass::Weight {
        let (name, pixels, vectors) = match op.pass {
            Pass::Output => ("conv_output", sweep.places(), op.filters / filters),
            _ => ("conv_input_gradient", sweep.pixels(), sweep.channels / channels),
        };
        let kernel =
            compiler.kernel(&source.constant("PIXELS", PIXELS).text(include_str!("direct.cu")), name)?;
        let grid = grid_of(pixels.div_ceil(PIXELS) * vectors)?;
        // SAFETY: the arguments match the kernel, and describe the frame's views.
        return Ok(CudaPlan::new(0, move |stream, frame| unsafe {
            launch(stream, kernel, grid, &[frame.inputs, frame.outputs, &[pixels]])
        }));
    }

    // A thread takes all taps if their sums fit its registers, so that it reads each gradient once.
    let taps = if sweep.taps() * channels * filters <= 72 { sweep.taps() } else { 1 };
    let (len, places) = (call.outputs()[0].len(), sweep.places());
    let columns = Columns::new(places, len / (taps * channels * filters), compiler);
    let source = columns.define(source.constant("OWN_TAPS", taps)).text(include_str!("weight.cu"));
    let (kernel, grid) = (compiler.kernel(&source, "conv_weight_parts")?, columns.grid()?);
    // SAFETY: as above.
    let parts = CudaPlan::new(0, move |stream, frame| unsafe {
        launch(stream, kernel, grid, &[frame.inputs, frame.outputs, &[places]])
    });
    with_parts_summed(parts, columns.parts, call, compiler)
}

/// The plan of the kernel `name` in `text`, or for the weight's gradient of the one whose name goes on with `_weight`.
///
/// # Safety
/// Its argument has the operands' addresses and then `sizes`, and with those it keeps to the call's views.
pub(super) unsafe fn launch_once(
    op: &Convolution,
    source: Source,
    (name, text): (&str, &str),
    shape: Shape,
    sizes: &[usize],
    compiler: &Compiler,
) -> Result<CudaPlan> {
    let (is_weight, mut launches) = (op.pass == Pass::Weight, Launches::new(compiler));
    // Images come before a weight.
    let first = usize::from(op.pass == Pass::Input);
    let addresses = [Place::Input(first), Place::Input(1 - first), Place::Output(0, 0)];
    let argument = addresses.into_iter().fold(Structure::default(), Structure::address).halves(sizes);
    let source = source.define("WEIGHT_GRADIENT", is_weight.into()).text(text);
    launches.push(&source, &[name, if is_weight { "_weight" } else { "" }].concat(), shape, argument)?;
    // SAFETY: the caller's promise.
    Ok(unsafe { launches.into_plan() })
}

/// The plan that runs `parts`, whose output is `count` f32 terms of the call's, and adds those up in a fixed order.
pub(super) fn with_parts_summed(
    parts: CudaPlan,
    count: usize,
    call: &Call,
    compiler: &Compiler,
) -> Result<CudaPlan> {
    let result = &call.outputs()[0];
    let view = View::dense(DType::F32, &[count, 1, result.len()])?;
    let bytes = view.byte_end();
    let sum = Call::new(Arc::new(SumParts::of(result.dtype())), Views::from_elem(view, 1), call.caller())?;
    let sum = sum.op().prepare_cuda(&sum, compiler)?;
    // SAFETY: the workspace has room for the terms, and neither plan has one of its own.
    Ok(CudaPlan::new(bytes, move |stream, frame| unsafe {
        parts.run(stream, &Frame { outputs: &[frame.workspace], ..*frame })?;
        sum.run(stream, &Frame { inputs: &[frame.workspace], ..*frame })
    }))
}
