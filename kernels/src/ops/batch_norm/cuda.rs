//! Batch normalisation's statistics on a GPU: one kernel sums parts of the rows, and a second joins them.

use hotloop_hl::Result;
use hotloop_hl::cuda::{Args, Grid};

use super::{Statistics, rows_and_channels};
use crate::cuda::{Compiler, Source, THREADS, launch};
use crate::ops::image::cuda::{Columns, vector};
use crate::{CudaPlan, View};

pub(super) fn statistics(op: Statistics, images: &View, compiler: &Compiler) -> Result<CudaPlan> {
    let [rows, channels] = rows_and_channels(images);
    let vector = vector(channels, images.dtype());
    let columns = Columns::new(rows, channels / vector, compiler);
    let source =
        Source::new().element("T", images.dtype()).constant("V", vector).constant("THREADS", THREADS);
    let (source, parts) = (columns.define(source).text(include_str!("batch_norm.cu")), columns.parts);
    let sum = (compiler.pdl_kernel(&source, "statistics_parts")?, columns.grid()?);
    let join = (compiler.pdl_kernel(&source, "statistics_join")?, Grid::linear(channels, THREADS as u32)?);
    // Four floats for each part of each channel.
    Ok(CudaPlan::new(16 * channels * parts, move |stream, frame| {
        let mut args = Args::new();
        for &address in frame.inputs.iter().chain(frame.outputs) {
            args.address(address);
        }
        args.address(frame.workspace).size(parts).size(rows).float(op.epsilon).float(op.momentum);
        // SAFETY: the arguments match the kernels, and describe the frame's views.
        unsafe {
            launch(stream, sum.0, sum.1, &[&[frame.inputs[0], frame.workspace, rows]])?;
            stream.launch(join.0, join.1, &args)
        }
    }))
}
