//! Cross-entropy on a GPU.

use hotloop_hl::Result;
use hotloop_hl::cuda::{Args, Grid};

use super::CrossEntropy;
use crate::cuda::{Compiler, Rows, Source, row_vector};
use crate::ops::indices::IGNORED;
use crate::{CudaPlan, View};

/// The shared memory in which a Hopper's block keeps the start of its row: with two blocks on a multiprocessor, which is
/// faster while that is most of the row, and with one.
const KEPT_BYTES: [usize; 2] = [110 << 10, 224 << 10];

pub(super) fn plan(op: CrossEntropy, inputs: &[View], compiler: &Compiler) -> Result<CudaPlan> {
    let [rows, classes] = inputs[0].dims()?;
    let vector = row_vector(classes, &[&inputs[0]]);
    let shape = Rows::new(classes / vector);
    let size = inputs[0].dtype().size();
    let keeps =
        op.gradient && shape.lanes == 1024 && vector * size == 16 && compiler.target().architecture == 90;
    let kept_bytes = if keeps { KEPT_BYTES[usize::from(classes * size > KEPT_BYTES[0] / 2 * 3)] } else { 0 };
    let source =
        Source::new().element("T", inputs[0].dtype()).constant("V", vector).constant("IGNORED", IGNORED);
    let source =
        shape.define(source.constant("KEPT", kept_bytes / size)).text(include_str!("cross_entropy.cu"));
    let (kernel, grid) = (compiler.pdl_kernel(&source, "cross_entropy")?, shape.grid(rows)?);
    let grid = Grid { shared_bytes: kept_bytes as u32, ..grid };
    if let Some(gpu) = compiler.gpu().filter(|_| keeps) {
        gpu.allow_shared_memory(kernel, grid.shared_bytes)?;
    }
    let share_stride = inputs.get(2).map_or(0, |shares| shares.strides()[0]);
    Ok(CudaPlan::new(0, move |stream, frame| {
        let (shares, gradient) = if op.gradient { (frame.inputs[2], frame.outputs[1]) } else { (0, 0) };
        let mut args = Args::new();
        args.address(frame.inputs[0]).address(frame.inputs[1]).address(shares).address(frame.outputs[0]);
        args.address(gradient).size(rows).size(classes).size(share_stride).float(op.smoothing);
        // SAFETY: the arguments match the kernel, and describe the frame's views.
        unsafe { stream.launch(kernel, grid, &args) }
    }))
}
