//! Convolution on few channels, as the stem of a network has: which shapes `stem.cu` takes, and how its warps share them.

use hotloop_hl::Result;

use super::cuda::{launch_once, with_parts_summed};
use super::{Convolution, Pass};
use crate::cuda::launches::Shape;
use crate::cuda::{Compiler, with_tiles};
use crate::{Call, CudaPlan};

/// From 8 channels on, cuDNN loads whole vectors.
const MOST_CHANNELS: usize = 7;
/// The weights of a filter, for those of 64 filters to fit in a block's shared memory as f32.
const MOST_TERMS: usize = 192;
/// A place has a bit for each row and column of its window.
const LONGEST_SIDE: usize = 15;
/// The places that a warp takes at a time.
const PLACES: usize = 32;

/// The plan, or none if the kernel does not take `op`.
pub(super) fn plan(op: &Convolution, call: &Call, compiler: &Compiler) -> Result<Option<CudaPlan>> {
    let (sweep, dtype, terms) = (&op.sweep, call.outputs()[0].dtype(), op.filter_len());
    let takes = op.pass != Pass::Input
        && dtype.size() == 2
        && compiler.target().architecture >= 80
        && op.groups == 1
        && op.filters.is_multiple_of(8)
        && sweep.channels <= MOST_CHANNELS
        && terms <= MOST_TERMS
        && sweep.window.size.iter().all(|&side| side <= LONGEST_SIDE)
        && (0..2).all(|axis| sweep.window.padding[axis] <= sweep.input[axis])
        && !sweep.needs_wide_index(call);
    if !takes {
        return Ok(None);
    }

    let source = with_tiles(sweep.source_for(call), dtype).constant("FILTERS", op.filters);
    let (source, warps, teams, slabs, resident) = if op.pass == Pass::Output {
        let tiles = (1..=8).rfind(|&tiles| (op.filters / 8).is_multiple_of(tiles)).unwrap_or(1);
        (source.constant("TILES", tiles), 8, 8, op.filters / 8 / tiles, if tiles > 4 { 2 } else { 3 })
    } else {
        let (vector, roles) = (if op.filters > 32 { 8 } else { 4 }, terms.div_ceil(40));
        let source = source.constant("F", vector).constant("ROLES", roles);
        let source = source.constant("TILES", terms.div_ceil(8 * roles));
        let teams = (4 / roles).max(1);
        (source, roles * teams, teams, op.filters.div_ceil(8 * vector), 12 / (roles * teams))
    };
    let room = resident * compiler.target().multiprocessors as usize;
    let blocks = sweep.places().div_ceil(PLACES * teams).min((room / slabs).max(1));
    let source = source.constant("WARPS", warps).constant("RESIDENT", resident);
    let shape = Shape { blocks: blocks * slabs, threads: 32 * warps, shared_bytes: 0 };
    // SAFETY: the size is that of `Arguments`.
    let plan = unsafe {
        launch_once(op, source, ("stem_conv", include_str!("stem.cu")), shape, &[sweep.places()], compiler)
    }?;
    if op.pass == Pass::Weight { with_parts_summed(plan, blocks, call, compiler) } else { Ok(plan) }.map(Some)
}
