//! The CUDA plan of a fused reduction: one launch.

use hotloop_hl::Result;
use hotloop_hl::cuda::{Args, Grid};

use super::{FusedReduction, source};
use crate::CudaPlan;
use crate::cuda::Compiler;

pub(super) fn plan(op: &FusedReduction, compiler: &Compiler) -> Result<CudaPlan> {
    let ((source, words), tiling) = (source::write(op), op.tiling);
    let kernel = compiler.pdl_kernel(&source, "fused_reduction")?;
    let grid = Grid::linear(tiling.parts * tiling.tiles, (tiling.rows * tiling.lanes) as u32)?;
    Ok(CudaPlan::new(0, move |stream, frame| {
        let (mut args, addresses) = (Args::new(), frame.inputs.iter().chain(frame.outputs));
        args.structure(&words).iter_mut().zip(addresses).for_each(|(word, &address)| *word = address as u64);
        // SAFETY: these are the words of `Params`, and the addresses hold the views that were fused.
        unsafe { stream.launch(kernel, grid, &args) }
    }))
}
