//! Gathering and scattering rows on a GPU. Scattering sorts the indices, so it needs no atomics.

use hotloop_hl::Result;
use hotloop_hl::cuda::{Args, Grid};

use super::{BAD_INDEX, ScatterAddRows};
use crate::cuda::{Compiler, Source, THREADS, row_vector};
use crate::ops::sort::cuda::KeySort;
use crate::{Call, CudaPlan};

/// Sorted rows that one thread adds up.
const RUN: usize = 32;
/// The runs are few, and small blocks spread them evenly.
const RUN_THREADS: usize = 64;
/// Output rows that one block zeroes, where no index names them.
const CLEARED: usize = 16;

pub(super) fn gather(call: &Call, compiler: &Compiler) -> Result<CudaPlan> {
    let (table, count) = (&call.inputs()[0], call.inputs()[1].len());
    let vector = row_vector(table.shape()[1], &[table]);
    let source =
        Source::new().constant("BYTES", vector * table.dtype().size()).text(include_str!("gather.cu"));
    let kernel = compiler.kernel(&source, "gather")?;
    let (rows, width, stride) = (table.shape()[0], table.shape()[1] / vector, table.strides()[0] / vector);
    let grid = Grid::linear((count * width).div_ceil(THREADS), THREADS as u32)?;
    let fault = compiler.fault(call, BAD_INDEX)?;
    Ok(CudaPlan::new(0, move |stream, frame| {
        let mut args = Args::new();
        args.address(frame.inputs[0]).address(frame.inputs[1]).address(frame.outputs[0]);
        args.size(count).size(rows).size(width).size(stride).words(fault);
        // SAFETY: the arguments match the kernel, and describe the frame's views.
        unsafe { stream.launch(kernel, grid, &args) }
    }))
}

pub(super) fn sort_indices(rows: usize, call: &Call, compiler: &Compiler) -> Result<CudaPlan> {
    let (count, padded) = (call.inputs()[0].len(), call.outputs()[0].len());
    let kernel = compiler.kernel(&Source::new().text(include_str!("keys.cu")), "make_keys")?;
    let (sort, fault) = (KeySort::new(1, padded, compiler)?, compiler.fault(call, BAD_INDEX)?);
    let grid = Grid::linear(padded.div_ceil(THREADS), THREADS as u32)?;
    Ok(CudaPlan::new(0, move |stream, frame| {
        let mut args = Args::new();
        args.address(frame.inputs[0]).address(frame.outputs[0]).size(count).size(rows);
        args.size(padded.ilog2() as usize).words(fault);
        // SAFETY: the arguments match the kernel, and describe the frame's views.
        unsafe {
            stream.launch(kernel, grid, &args)?;
            sort.run(stream, frame.outputs[0])
        }
    }))
}

pub(super) fn scatter_add(
    &ScatterAddRows { rows, onto }: &ScatterAddRows,
    call: &Call,
    compiler: &Compiler,
) -> Result<CudaPlan> {
    let (values, [count, width]) = (&call.inputs()[0], call.inputs()[0].dims()?);
    let (shift, vector) = (call.inputs()[1].len().ilog2() as usize, row_vector(width, &[values]));
    let source = Source::new().element("T", values.dtype()).constant("V", vector).constant("RUN", RUN);
    let source = source.constant("CLEARED", CLEARED).constant("ONTO", onto);
    let source = source.constant("THREADS", RUN_THREADS).text(include_str!("scatter.cu"));
    let kernels = [compiler.pdl_kernel(&source, "add_runs")?, compiler.pdl_kernel(&source, "join_runs")?];

    let runs = count.div_ceil(RUN);
    let adding = (runs * width / vector).div_ceil(RUN_THREADS);
    let [first, second] = [adding + if onto { 0 } else { rows.div_ceil(CLEARED) }, adding]
        .map(|blocks| Grid::linear(blocks, RUN_THREADS as u32));
    let grids = [first?, second?];
    Ok(CudaPlan::new(runs * 2 * width * 4, move |stream, frame| {
        let out = if onto { frame.inputs[2] } else { frame.outputs[0] };
        let words = [frame.inputs[0], frame.inputs[1], frame.workspace, out, count, rows, width, shift];
        let mut args = Args::new();
        args.words(words.map(|word| word as u64));
        // SAFETY: the arguments match the kernels, and describe the frame's views and workspace.
        kernels
            .iter()
            .zip(grids)
            .try_for_each(|(&kernel, grid)| unsafe { stream.launch(kernel, grid, &args) })
    }))
}
