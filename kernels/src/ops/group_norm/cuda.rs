//! Group norm on a GPU: how `group_norm.cu` cuts a sample into slabs, and how much of one stays in shared memory.

use hotloop_hl::Result;
use hotloop_hl::cuda::Target;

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
/// The channels in a sector of memory. Slabs that share one lose up to a third of the speed.
const SECTOR: usize = 16;
/// The most commits that a thread leaves in flight.
const MOST_HELD: usize = 48;
/// The multiprocessors of the smallest whole Hopper. Those run clusters of twice the portable size.
const WHOLE_HOPPER: u32 = 114;

/// All pixels of some whole groups of a sample.
#[derive(Clone, Copy)]
struct Slab {
    pixels: usize,
    channels: usize,
    group: usize,
    vector: usize,
    is_gradient: bool,
}

/// How a cluster's blocks share a slab, in the kernel's terms.
#[derive(Clone, Copy)]
struct Tiling {
    cluster: usize,
    resident: usize,
    stacked: usize,
    turns: usize,
    held: usize,
    shared_bytes: usize,
}

impl Slab {
    fn of(op: GroupNorm, images: &View) -> Result<Slab> {
        let ([_, pixels, all], dtype) = (images.dims()?, images.dtype());
        let (vector, unit) = (vector(all, dtype), narrowest_slab(all, op.groups, dtype));
        let widths = (unit..=MOST_SIDE * vector).step_by(unit).filter(|&width| all.is_multiple_of(width));
        let mut enough =
            widths.clone().filter(|&width| width >= LEAST_CHANNELS && pixels * width >= LEAST_ELEMENTS);
        let aligned = enough.clone().find(|width| width.is_multiple_of(SECTOR));
        let channels = aligned.or(enough.next()).or(widths.max()).unwrap_or(unit);
        Ok(Slab { pixels, channels, group: all / op.groups, vector, is_gradient: op.is_gradient })
    }

    fn side(self) -> usize {
        self.channels / self.vector
    }

    fn run(self) -> usize {
        self.vector.min(1 << self.group.trailing_zeros())
    }

    /// The bytes of the operands at one pixel.
    fn pixel_bytes(self) -> usize {
        self.channels * if self.is_gradient { 4 } else { 2 }
    }

    /// For `resident` blocks on a multiprocessor, each with at most so many `threads` and `room` bytes of shared memory.
    fn tiling(self, [cluster, resident, threads]: [usize; 3], room: usize) -> Tiling {
        let Slab { pixels, channels, .. } = self;
        let turns = pixels.div_ceil(cluster * (threads / self.side()));
        let (stacked, groups) = (pixels.div_ceil(cluster * turns), channels / self.group);
        // The fields of `Shared` after the first, with their padding.
        let (size, each, finished, weighted) = match self.is_gradient {
            true => (8, self.vector, channels.div_ceil(cluster), channels),
            false => (16, self.vector / self.run(), 0, 1),
        };
        let sums = each * (self.side() * stacked + 1) + cluster.min(2) * cluster * (groups + finished);
        let (rest, turn) = (size * sums + 8 * (groups + weighted) + 48, stacked * self.pixel_bytes());
        let held = (room.saturating_sub(rest) / turn).clamp(1, MOST_HELD.min(2 * turns));
        Tiling { cluster, resident, stacked, turns, held, shared_bytes: held * turn + rest }
    }

    /// The first tiling that holds the slab whole, or else the last that fits. Clusters of 4 and 8 measure slower than those
    /// on either side.
    fn best_tiling(self, target: Target) -> Tiling {
        let mut best = self.tiling([1, 2, 256], DEFAULT_SHARED);
        let large = LARGEST_CLUSTER * if target.multiprocessors >= WHOLE_HOPPER { 2 } else { 1 };
        let threads = if self.is_gradient && self.pixels * self.pixel_bytes() > 64 << 10 { 448 } else { 256 };
        let on_hopper = [[1, 2, threads], [1, 1, 512], [2, 1, 512], [large, 2, 256], [large, 1, 512]];
        for sizes @ [_, resident, _] in on_hopper.into_iter().filter(|_| target.architecture == 90) {
            let room = (HOPPER_SHARED + RESERVED_SHARED) / resident - RESERVED_SHARED;
            match self.tiling(sizes, room) {
                tiling if tiling.shared_bytes > room => {}
                tiling if tiling.held >= tiling.turns => return tiling,
                tiling => best = tiling,
            }
        }
        best
    }
}

pub(super) fn plan(op: GroupNorm, images: &View, compiler: &Compiler) -> Result<CudaPlan> {
    let ([samples, pixels, channels], dtype) = (images.dims()?, images.dtype());
    let slab = Slab::of(op, images)?;
    let Tiling { cluster, resident, stacked, turns, held, shared_bytes } =
        slab.best_tiling(compiler.target());
    // A slab that overflows leaves some slots to what is on its way.
    let kept = if turns <= held { turns } else { held - held / 8 };
    // A cluster's blocks lie in one GPC, whose size need be no multiple of theirs.
    let usable = compiler.target().multiprocessors as usize * if cluster > 2 { 6 } else { 7 } / 7;
    let slabs = samples * (channels / slab.channels);
    let clusters = slabs.min((resident * usable / cluster).max(1));

    let constants = [
        ("CHANNELS", channels),
        ("GROUP", slab.group),
        ("V", slab.vector),
        ("RUN", slab.run()),
        ("SIDE", slab.side()),
        ("STACKED", stacked),
        ("HELD", held),
        ("KEPT", kept),
        ("OVERFLOWS", usize::from(kept < turns)),
        ("RESIDENT", resident),
        ("SHARED_BYTES", shared_bytes),
    ];
    let source = with_tiles(Source::new(), dtype).text(if cluster > 1 { HOPPER_SOURCE } else { "" });
    let source = source.element("T", dtype).define("CLUSTER", cluster);
    let source = source.define("BACKWARD", usize::from(op.is_gradient));
    let source = constants.iter().fold(source, |source, (name, value)| source.constant(name, value));
    let (input, output) = (|at| Some(Place::Input(at)), |at| Some(Place::Output(at, 0)));
    let addresses = match op.is_gradient {
        false => [input(0), None, input(1), input(2), output(1), None, output(0)],
        true => [input(0), input(2), input(1), None, input(3), output(1), output(0)],
    };
    let argument = addresses.into_iter().fold(Structure::default(), Structure::address);
    let argument = argument.halves(&[slabs, pixels, op.epsilon.to_bits() as usize]);
    let threads = (slab.side() * stacked).next_multiple_of(32);
    let mut launches = Launches::new(compiler);
    let shape = Shape { blocks: clusters * cluster, threads, shared_bytes };
    launches.push(&source.text(include_str!("group_norm.cu")), "group_norm", shape, argument)?;
    if cluster > LARGEST_CLUSTER {
        launches.allow_large_clusters()?;
    }
    // SAFETY: the structure mirrors the kernel's `Arguments`, and describes the call's views.
    Ok(unsafe { launches.into_plan() })
}
