//! Convolution on a GPU without cuDNN: for thin filters, where it is missing, and where it has no algorithm.

use hotloop_hl::Result;

use super::{Convolution, Pass};
use crate::cuda::{Compiler, grid_of, launch};
use crate::ops::image::cuda::{Columns, vector};
use crate::{Call, CudaPlan};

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
    let (sum, join) =
        (compiler.kernel(&source, "conv_weight_parts")?, compiler.kernel(&source, "conv_weight_join")?);
    let (sum_grid, join_grid) = (columns.grid()?, grid_of(32 * len)?);
    // SAFETY: as above; the first kernel fills the workspace, and the second reads it.
    Ok(CudaPlan::new(4 * len * columns.parts, move |stream, frame| unsafe {
        launch(stream, sum, sum_grid, &[frame.inputs, &[frame.workspace, places]])?;
        launch(stream, join, join_grid, &[&[frame.workspace], frame.outputs, &[columns.parts]])
    }))
}
