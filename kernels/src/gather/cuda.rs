//! Gathering and scattering rows on a GPU. Scattering sorts the indices, so it needs no atomics.

use hotloop_hl::cuda::{Args, Grid};
use hotloop_hl::{Result, ensure};

use super::BAD_INDEX;
use crate::cuda::{Compiler, Source, THREADS, row_vector};
use crate::op::Scratch;
use crate::sort::cuda::KeySort;
use crate::{Call, CudaPlan};

/// Sorted rows that one thread adds up.
const RUN: usize = 32;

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

pub(super) fn scatter_add(call: &Call, compiler: &Compiler) -> Result<CudaPlan> {
    let (values, output) = (&call.inputs()[0], &call.outputs()[0]);
    let (count, rows, width, bytes) =
        (values.shape()[0], output.shape()[0], output.shape()[1], output.byte_end());
    let padded = count.next_power_of_two();
    let shift = padded.ilog2() as usize;
    ensure!(rows.leading_zeros() as usize > shift, "{count} indices into {rows} rows are too many to sort");

    let vector = row_vector(width, &[values, output]);
    let source = Source::new().element("T", values.dtype()).constant("V", vector).constant("RUN", RUN);
    let source = source.text(include_str!("scatter.cu"));
    let [make_keys, add_runs, join_runs] =
        ["make_keys", "add_runs", "join_runs"].map(|name| compiler.kernel(&source, name));
    let (make_keys, add_runs, join_runs) = (make_keys?, add_runs?, join_runs?);
    let sort = KeySort::new(1, padded, compiler)?;
    let fault = compiler.fault(call, BAD_INDEX)?;

    let runs = count.div_ceil(RUN);
    let mut scratch = Scratch::default();
    let (keys, partials) = (scratch.take(padded * 8), scratch.take(runs * 2 * width * 4));
    let key_grid = Grid::linear(padded.div_ceil(THREADS), THREADS as u32)?;
    let run_grid = Grid::linear((runs * width / vector).div_ceil(THREADS), THREADS as u32)?;
    Ok(CudaPlan::new(scratch.len, move |stream, frame| {
        let (keys, partials) = (frame.workspace + keys, frame.workspace + partials);
        let mut key_args = Args::new();
        key_args.address(frame.inputs[1]).address(keys).size(count).size(rows).size(shift).words(fault);
        let mut run_args = Args::new();
        run_args.words(
            [frame.inputs[0], keys, partials, frame.outputs[0], count, rows, width, shift].map(|w| w as u64),
        );
        // SAFETY: the arguments match the kernels, and describe the frame's views and workspace.
        unsafe {
            stream.fill_bytes(frame.outputs[0], bytes, 0)?;
            stream.launch(make_keys, key_grid, &key_args)?;
            sort.run(stream, keys)?;
            stream.launch(add_runs, run_grid, &run_args)?;
            stream.launch(join_runs, run_grid, &run_args)
        }
    }))
}
