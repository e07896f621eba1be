//! Depthwise convolution on a GPU: which shapes `depthwise.cu` takes, and how its threads share them.

use hotloop_hl::Result;

use super::cuda::{launch_once, with_parts_summed};
use super::{Convolution, Pass};
use crate::cuda::launches::Shape;
use crate::cuda::{Compiler, with_tiles};
use crate::ops::image::Window;
use crate::ops::image::cuda::vector;
use crate::{Call, CudaPlan, DType};

const THREADS: usize = 128;
/// The registers that a thread may fill with weights, sums and pixels, and what it needs beside those.
const MOST_REGISTERS: usize = 140;
const OTHER_REGISTERS: usize = 28;
/// With more, a block's weights pass the shared memory that it gets without asking.
const MOST_WEIGHTS: usize = 90;

/// One axis as a pass walks it. The names are those of the kernel.
#[derive(Clone, Copy)]
struct Walk {
    up: usize,
    down: usize,
    reach: usize,
    to: usize,
}

impl Walk {
    fn of(op: &Convolution, axis: usize) -> Walk {
        let Window { size, stride, dilation, .. } = op.sweep.window;
        let reach = (size[axis] - 1) * dilation[axis];
        match op.pass {
            Pass::Input => Walk { up: stride[axis], down: 1, reach, to: op.sweep.input[axis] },
            _ => Walk { up: 1, down: stride[axis], reach, to: op.sweep.output[axis] },
        }
    }

    fn live(self) -> usize {
        (self.reach / self.down + 1).max(self.up)
    }
}

/// What one thread takes: `vector` channels of `wide` columns.
#[derive(Clone, Copy)]
struct Strip {
    vector: usize,
    wide: usize,
    registers: usize,
}

impl Strip {
    /// The one that fits the registers and takes the fewest instructions.
    fn best(op: &Convolution, dtype: DType) -> Option<Strip> {
        let ([y, x], taps) = ([0, 1].map(|axis| Walk::of(op, axis)), op.sweep.taps());
        let read = |wide: usize| y.down * (((wide - 1) * x.down + x.reach) / x.up + 1);
        let strip = |vector: usize, wide: usize| {
            let words = (vector * dtype.size()).div_ceil(4);
            let registers = vector * (taps + y.live() * wide) + 2 * words * read(wide);
            Strip { vector, wide, registers }
        };
        let cost = |&Strip { vector, wide, .. }: &Strip| {
            // A load or a store counts as several instructions, and so do a step's addresses.
            let step = vector * wide * taps / x.up + (read(wide) + y.up * wide) * (vector + 4) + 24;
            x.to.div_ceil(wide) * step * (4 / vector)
        };
        let vectors = [1, 2, 4].into_iter().filter(|&own| own <= vector(op.sweep.channels, dtype));
        let strips = vectors.flat_map(|own| (x.up..=8).step_by(x.up).map(move |wide| (own, wide)));
        strips
            .map(|(vector, wide)| strip(vector, wide))
            .filter(|own| own.registers <= MOST_REGISTERS && own.vector * taps <= MOST_WEIGHTS)
            .min_by_key(cost)
    }
}

/// The plan, or none if `op` is not depthwise or its window does not fit a thread's registers.
pub(super) fn plan(op: &Convolution, call: &Call, compiler: &Compiler) -> Result<Option<CudaPlan>> {
    let (sweep, dtype, y) = (&op.sweep, call.outputs()[0].dtype(), Walk::of(op, 0));
    let Window { stride, padding, .. } = sweep.window;
    let fits = |axis: usize| {
        let reach = Walk::of(op, axis).reach;
        padding[axis] <= reach && reach < 64 && stride[axis] <= 8
    };
    let is_depthwise = op.groups > 1 && op.groups == sweep.channels && op.groups == op.filters;
    let takes = is_depthwise && fits(0) && fits(1) && sweep.pixels().max(sweep.places()) < 1 << 28;
    let Some(Strip { vector, wide, registers }) = takes.then(|| Strip::best(op, dtype)).flatten() else {
        return Ok(None);
    };

    // A block's channels should be whole sectors of memory, and leave few threads idle.
    let (vectors, bytes) = (sweep.channels / vector, vector * dtype.size());
    let merit = |&side: &usize| {
        let busy = (THREADS / side * side) * vectors / vectors.next_multiple_of(side);
        let sectors = if (side * bytes).is_multiple_of(32) { 4 } else { 3 };
        ((side * bytes).min(64) * busy * sectors, (side * bytes).min(128), THREADS / side)
    };
    let side = (1..=vectors.min(64)).max_by_key(merit).unwrap_or(1);
    let (stacked, slabs) = (THREADS / side, vectors.div_ceil(side));
    let resident = ((1 << 16) / THREADS / (registers + OTHER_REGISTERS)).min(6);
    let room = resident * compiler.target().multiprocessors as usize;

    // Images are cut into bands of rows until the blocks fill the GPU. Each band reads some rows of the one before it.
    let rows = match op.pass {
        Pass::Weight => (sweep.input[0] + padding[0]).div_ceil(y.down) - padding[0] / y.down,
        _ => y.to,
    };
    let strips = sweep.batch * Walk::of(op, 1).to.div_ceil(wide);
    let time = |&band: &usize| {
        let blocks = (strips * rows.div_ceil(band)).div_ceil(stacked) * slabs;
        blocks.div_ceil(room) * (band / y.up + y.live() + 2)
    };
    let band = (1..=rows.min(64)).map(|bands| rows.div_ceil(bands)).min_by_key(time).unwrap_or(rows);
    let units = strips * rows.div_ceil(band);
    let mut blocks = units.div_ceil(stacked);
    if op.pass == Pass::Weight {
        blocks = blocks.div_ceil(blocks.div_ceil((room / slabs).max(1)));
    }

    let constants = [
        ("V", vector),
        ("WIDE", wide),
        ("SIDE", side),
        ("STACKED", stacked),
        ("RESIDENT", resident),
        ("SPREADS", usize::from(op.pass == Pass::Input)),
    ];
    let source = with_tiles(sweep.source_for(call), dtype);
    let source = constants.iter().fold(source, |source, (name, value)| source.constant(name, value));
    let shape = Shape { blocks: blocks * slabs, threads: side * stacked, shared_bytes: 0 };
    let kernel = ("depthwise_conv", include_str!("depthwise.cu"));
    // SAFETY: the sizes are those of `Arguments`, and the units cover the call's images.
    let plan =
        unsafe { launch_once(op, source, kernel, shape, &[units, rows.div_ceil(band), band], compiler) }?;
    if op.pass == Pass::Weight { with_parts_summed(plan, blocks, call, compiler) } else { Ok(plan) }.map(Some)
}
