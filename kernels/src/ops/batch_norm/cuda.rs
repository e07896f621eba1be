//! Batch normalisation's sums on a GPU: one kernel sums parts of the rows, and a second joins them.

use hotloop_hl::Result;
use hotloop_hl::cuda::{Args, Grid, Kernel};

use super::{Statistics, rows_and_channels};
use crate::cuda::{Compiler, Source, THREADS, launch};
use crate::ops::image::cuda::{Columns, vector};
use crate::{CudaPlan, View};

struct Sums {
    kernels: [(Kernel, Grid); 2],
    rows: usize,
    parts: usize,
    /// Four floats for each part of each channel.
    workspace: usize,
}

impl Sums {
    fn new(names: [&str; 2], images: &View, compiler: &Compiler) -> Result<Sums> {
        let [rows, channels] = rows_and_channels(images);
        let vector = vector(channels, images.dtype());
        let columns = Columns::new(rows, channels / vector, compiler);
        let source =
            Source::new().element("T", images.dtype()).constant("V", vector).constant("THREADS", THREADS);
        let source = columns.define(source).text(include_str!("batch_norm.cu"));
        let kernels = [
            (compiler.pdl_kernel(&source, names[0])?, columns.grid()?),
            (compiler.pdl_kernel(&source, names[1])?, Grid::linear(channels, THREADS as u32)?),
        ];
        Ok(Sums { kernels, rows, parts: columns.parts, workspace: 16 * channels * columns.parts })
    }
}

pub(super) fn statistics(op: Statistics, images: &View, compiler: &Compiler) -> Result<CudaPlan> {
    let Sums { kernels: [sum, join], rows, parts, workspace } =
        Sums::new(["statistics_parts", "statistics_join"], images, compiler)?;
    Ok(CudaPlan::new(workspace, move |stream, frame| {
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

pub(super) fn gradient_sums(images: &View, compiler: &Compiler) -> Result<CudaPlan> {
    let Sums { kernels: [sum, join], rows, parts, workspace } =
        Sums::new(["gradient_parts", "gradient_join"], images, compiler)?;
    // SAFETY: the arguments match the kernels, and describe the frame's views.
    Ok(CudaPlan::new(workspace, move |stream, frame| unsafe {
        launch(stream, sum.0, sum.1, &[&frame.inputs[..3], &[frame.workspace, rows]])?;
        launch(stream, join.0, join.1, &[&frame.inputs[3..], frame.outputs, &[frame.workspace, parts, rows]])
    }))
}
