//! Group norm on a GPU: how `group_norm.cu` cuts a sample into slabs, and how much of one stays in shared memory.

use hotloop_hl::Result;

use super::{GroupNorm, narrowest_slab};
use crate::cuda::launches::{Launches, Place, Shape, Structure};
use crate::cuda::{
    Compiler, DEFAULT_SHARED, HOPPER_SHARED, HOPPER_SOURCE, LARGEST_CLUSTER, Source, with_tiles,
};
use crate::ops::image::cuda::vector;
use crate::{CudaPlan, View};

/// The most vectors across a slab.
pub(super) const MOST_SIDE: usize = 64;
/// The shared memory that a GPU sets aside for each block.
const RESERVED_SHARED: usize = 1 << 10;
/// A slab has at least a cache line of each pixel, and enough elements to be worth a block's sums.
const LEAST_CHANNELS: usize = 64;
const LEAST_ELEMENTS: usize = 8 << 10;
/// Each block pays for its sums, so it takes as much as lets two share a multiprocessor.
const BLOCK_BYTES: usize = 88 << 10;
/// `cp.async.wait_group` counts no further.
const MOST_HELD: usize = 48;

pub(super) fn plan(op: GroupNorm, images: &View, compiler: &Compiler) -> Result<CudaPlan> {
    let ([samples, pixels, channels], dtype) = (images.dims()?, images.dtype());
    let (vector, operands) = (vector(channels, dtype), 1 + usize::from(op.is_gradient));
    let (unit, is_hopper) =
        (narrowest_slab(channels, op.groups, dtype), compiler.target().architecture == 90);
    let slabs = (unit..=MOST_SIDE * vector).step_by(unit).filter(|&slab| channels.is_multiple_of(slab));
    let is_enough = |&slab: &usize| slab >= LEAST_CHANNELS && pixels * slab >= LEAST_ELEMENTS;
    let slab = slabs.clone().find(is_enough).or(slabs.max()).unwrap_or(unit);
    let bytes = pixels * slab * operands * dtype.size();
    let cluster =
        if is_hopper { bytes.div_ceil(BLOCK_BYTES).next_power_of_two().min(LARGEST_CLUSTER) } else { 1 };
    let (resident, threads) = if is_hopper && bytes / cluster > BLOCK_BYTES { (1, 512) } else { (2, 256) };

    let (side, group) = (slab / vector, channels / op.groups);
    let turns = pixels.div_ceil(cluster * (threads / side));
    let (stacked, run) = (pixels.div_ceil(cluster * turns), vector.min(1 << group.trailing_zeros()));
    // The fields of `Shared` after the first, with their padding.
    let (sums, of_threads, of_channels) =
        if op.is_gradient { (8, vector, slab.div_ceil(cluster)) } else { (16, vector / run, 0) };
    let sums = sums
        * (of_threads * (side * stacked + 1) + cluster.min(2) * cluster * (slab / group + of_channels))
        + 8 * (slab / group + if op.is_gradient { slab } else { 1 })
        + 48;
    let room = if is_hopper {
        (HOPPER_SHARED + RESERVED_SHARED) / resident - RESERVED_SHARED
    } else {
        DEFAULT_SHARED
    };
    let turn = side * stacked * operands * vector * dtype.size();
    let held = (room.saturating_sub(sums) / turn).clamp(1, MOST_HELD.min(2 * turns));
    // A slab that overflows leaves some slots to what is on its way.
    let kept = if turns <= held { turns } else { held - held / 8 };
    // A cluster's blocks lie in one GPC, whose size need be no multiple of theirs.
    let usable = compiler.target().multiprocessors as usize * if cluster > 2 { 6 } else { 7 } / 7;
    let slabs = samples * (channels / slab);
    let clusters = slabs.div_ceil(slabs.div_ceil((resident * usable / cluster).max(1)));

    let constants = [
        ("CHANNELS", channels),
        ("GROUP", group),
        ("V", vector),
        ("RUN", run),
        ("SIDE", side),
        ("STACKED", stacked),
        ("HELD", held),
        ("KEPT", kept),
        ("OVERFLOWS", usize::from(kept < turns)),
        ("RESIDENT", resident),
    ];
    let source = with_tiles(Source::new(), dtype).text(if cluster > 1 { HOPPER_SOURCE } else { "" });
    let source = source.element("T", dtype).define("CLUSTER", cluster).define("BACKWARD", operands - 1);
    let source = source.constant("SHARED_BYTES", held * turn + sums);
    let source = constants.iter().fold(source, |source, (name, value)| source.constant(name, value));
    let (input, output) = (|at| Some(Place::Input(at)), |at| Some(Place::Output(at, 0)));
    let addresses = match op.is_gradient {
        false => [input(0), None, input(1), input(2), output(1), None, output(0)],
        true => [input(0), input(2), input(1), None, input(3), output(1), output(0)],
    };
    let argument = addresses.into_iter().fold(Structure::default(), Structure::address);
    let argument = argument.halves(&[slabs, pixels, op.epsilon.to_bits() as usize]);
    let shape = Shape {
        blocks: clusters * cluster,
        threads: (side * stacked).next_multiple_of(32),
        shared_bytes: held * turn + sums,
    };
    let mut launches = Launches::new(compiler);
    launches.push(&source.text(include_str!("group_norm.cu")), "group_norm", shape, argument)?;
    // SAFETY: the structure mirrors the kernel's `Arguments`, and describes the call's views.
    Ok(unsafe { launches.into_plan() })
}
