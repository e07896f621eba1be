//! Pooling on a GPU.

use hotloop_hl::Result;

use super::Pool;
use crate::cuda::{Compiler, grid_of, launch};
use crate::ops::image::cuda::vector;
use crate::{Call, CudaPlan};

pub(super) fn plan(op: &Pool, call: &Call, compiler: &Compiler) -> Result<CudaPlan> {
    let vector = vector(op.sweep.channels, call.inputs()[0].dtype());
    let source = op.sweep.source_for(call).constant("V", vector).constant("IS_MAX", op.max);
    let source = source.constant("TAPS_CEILING", op.sweep.taps().next_power_of_two());
    let name = if op.backward { "pool_gradient" } else { "pool" };
    let kernel = compiler.kernel(&source.text(include_str!("pool.cu")), name)?;
    let (op, threads) = (*op, call.outputs()[0].len() / vector);
    let grid = grid_of(threads)?;
    Ok(CudaPlan::new(0, move |stream, frame| {
        let taps = if op.backward { frame.inputs.get(1) } else { frame.outputs.get(1) };
        let words = [frame.inputs[0], frame.outputs[0], taps.copied().unwrap_or(0), threads];
        // SAFETY: the arguments match the kernel, and describe the frame's views.
        unsafe { launch(stream, kernel, grid, &[&words]) }
    }))
}
