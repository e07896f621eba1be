//! Cross-entropy on a GPU.

use hotloop_hl::Result;
use hotloop_hl::cuda::{Args, Grid};

use super::{Addresses, CrossEntropy};
use crate::cuda::{Compiler, LARGEST_CLUSTER, Rows, Source, row_vector};
use crate::ops::indices::IGNORED;
use crate::{CudaPlan, Frame, View};

/// How a Hopper keeps a row in shared memory: the blocks that share it, the threads of each, the bytes that each keeps, and the
/// longest row in bytes for which that is fastest. A cluster's blocks wait for each other, so several fit on a multiprocessor.
const KEEPING: [[usize; 4]; 4] = [
    [1, 1024, 110 << 10, 165 << 10],
    [1, 1024, 224 << 10, 264 << 10],
    [LARGEST_CLUSTER, 256, 54 << 10, 432 << 10],
    [LARGEST_CLUSTER, 256, 64 << 10, usize::MAX],
];

pub(super) fn plan(
    op: CrossEntropy,
    inputs: &[View],
    find: fn(&Frame) -> Addresses,
    compiler: &Compiler,
) -> Result<CudaPlan> {
    let [rows, classes] = inputs[0].dims()?;
    let (vector, size) = (row_vector(classes, &[&inputs[0]]), inputs[0].dtype().size());
    let shape = Rows::new(classes / vector);
    // The plan without a gradient is the same, so that both give a loss the same bits.
    let keeps = shape.lanes == 1024 && vector * size == 16 && compiler.target().architecture == 90;
    let (blocks, shape, kept_bytes) = match KEEPING.into_iter().find(|own| keeps && classes * size <= own[3])
    {
        Some([blocks, threads, bytes, _]) => (blocks, Rows { lanes: threads, threads }, bytes),
        None => (1, shape, 0),
    };
    let cluster =
        if blocks > 1 { "#define CLUSTER __cluster_dims__(BLOCKS, 1, 1)" } else { "#define CLUSTER" };
    let source =
        Source::new().element("T", inputs[0].dtype()).constant("V", vector).constant("IGNORED", IGNORED);
    let source = source.constant("KEPT", kept_bytes / size).constant("BLOCKS", blocks).text(cluster);
    let source = shape.define(source).text(include_str!("cross_entropy.cu"));
    let (kernel, grid) = (compiler.pdl_kernel(&source, "cross_entropy")?, shape.grid(rows * blocks)?);
    let grid = Grid { shared_bytes: kept_bytes as u32, ..grid };
    if let Some(gpu) = compiler.gpu().filter(|_| keeps) {
        gpu.allow_shared_memory(kernel, grid.shared_bytes)?;
    }
    let share_stride = inputs.get(2).map_or(0, |shares| shares.strides()[0]);
    Ok(CudaPlan::new(0, move |stream, frame| {
        let (Addresses { logits, labels, shares, losses, gradient }, mut args) = (find(frame), Args::new());
        args.address(logits).address(labels).address(shares).address(losses);
        args.address(gradient).size(rows).size(classes).size(share_stride).float(op.smoothing);
        // SAFETY: the arguments match the kernel, and describe the frame's views.
        unsafe { stream.launch(kernel, grid, &args) }
    }))
}
