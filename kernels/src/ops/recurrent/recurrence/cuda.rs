//! The recurrence on a GPU: one kernel for all steps, whose clusters keep the recurrent matrix on the chip.

use hotloop_hl::cuda::{Args, Grid, Target};
use hotloop_hl::{Result, ensure};

use super::{Cell, Recurrence};
use crate::cuda::{Compiler, LARGEST_CLUSTER, Source, without_gpu};
use crate::{CudaPlan, DType};

/// The sequences of a cluster, and the units of a warp: the short side of a tensor core's tile.
pub(super) const TILE: usize = 8;
/// The widest layer whose matrix fits in the largest cluster.
const WIDEST: usize = 512;
/// The most 16-byte fragments of the matrix that a thread keeps in registers.
const HELD: usize = 40;
/// The steps that each ring of fetched operands has room for.
const AHEAD: usize = 4;

/// How a layer's units are shared out. Both numbers are even.
#[derive(Clone, Copy)]
struct Cluster {
    warps: usize,
    blocks: usize,
}

impl Cluster {
    fn of(hidden: usize) -> Cluster {
        // A multiprocessor has four tensor cores, so fewer warps would only add blocks to talk to.
        let warps = hidden.div_ceil(TILE * LARGEST_CLUSTER).next_multiple_of(2).max(4);
        Cluster { warps, blocks: hidden.div_ceil(TILE * warps).next_multiple_of(2) }
    }
}

/// Whether the kernels can run `op` on `target`.
pub(super) fn fits(op: &Recurrence, target: Target) -> bool {
    // Earlier GPUs have no clusters, and those from 11.0 on may have too little shared memory.
    (90..110).contains(&target.architecture)
        && op.dtype != DType::F32
        && op.hidden <= WIDEST
        && op.hidden.is_multiple_of(TILE)
        && i32::try_from(op.steps.max(op.batch + TILE)).is_ok()
}

/// The bytes of the reserve: for each thread, 16 of gates for each step and 8 of cells for each state.
pub(super) fn reserve(op: &Recurrence) -> usize {
    let Cluster { warps, blocks } = Cluster::of(op.hidden);
    op.batch.div_ceil(TILE) * blocks * 32 * warps * (24 * op.steps + 8)
}

pub(super) fn plan(op: &Recurrence, backward: bool, compiler: &Compiler) -> Result<CudaPlan> {
    let (fits, is_ahead_of_time) = (fits(op, compiler.target()), compiler.gpu().is_none());
    ensure!(is_ahead_of_time || fits && op.on_gpu, "the operation was made for another device");
    if !fits {
        return Ok(without_gpu());
    }
    let Cluster { warps, blocks } = Cluster::of(op.hidden);
    let (threads, fragments) = (32 * warps, warps * blocks);
    let (name, text, bytes_a_thread) = match backward {
        false => ("recurrence_forward", include_str!("forward.cu"), 8 * blocks + 16 * AHEAD),
        true => ("recurrence_backward", include_str!("backward.cu"), 16 * blocks + 28 * AHEAD + 32),
    };
    // The kernels assert that this is enough. Their barriers and an empty array take 32 bytes.
    let shared_bytes = (threads * (bytes_a_thread + 16 * fragments.saturating_sub(HELD)) + 32) as u32;
    let source = Source::new()
        .element("T", op.dtype)
        .constant("IS_BF16", op.dtype == DType::Bf16)
        .constant("IS_GRU", op.cell == Cell::Gru)
        .constant("IS_REVERSED", op.is_reversed)
        .constant("HAS_LENGTHS", op.has_lengths)
        .constant("HIDDEN", op.hidden)
        .constant("WARPS", warps)
        .constant("BLOCKS", blocks)
        .constant("HELD", fragments.min(HELD))
        .constant("AHEAD", AHEAD)
        .constant("SHARED_BYTES", shared_bytes)
        .text(include_str!("cluster.cu"))
        .text(text);
    let kernel = compiler.kernel(&source, name)?;
    compiler.gpu().map_or(Ok(()), |gpu| gpu.allow_shared_memory(kernel, shared_bytes))?;
    let Recurrence { steps, batch, training, has_lengths, .. } = *op;
    let grid = Grid { shared_bytes, ..Grid::linear(batch.div_ceil(TILE) * blocks, threads as u32)? };
    Ok(CudaPlan::new(0, move |stream, frame| {
        let mut args = Args::new();
        // Absent lengths are passed as null, and so is an empty reserve, the forward pass's last output.
        let (outputs, absent) =
            if training { (frame.outputs, None) } else { (&frame.outputs[..2], Some(&0)) };
        for &address in frame.inputs.iter().chain((!has_lengths).then_some(&0)).chain(outputs).chain(absent) {
            args.address(address);
        }
        // SAFETY: both kernels take the operands in their order, at the sizes that the shape rule checked.
        unsafe { stream.launch(kernel, grid, args.size(steps).size(batch)) }
    }))
}
