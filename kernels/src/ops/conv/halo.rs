//! 3 x 3 convolution with stride 1 on a Hopper: which shapes `halo.cu` takes, and how its blocks share them.
//!
//! cuDNN loads each pixel once for each tap. With few channels, the L2 cache's bandwidth then bounds it.

use hotloop_hl::Result;
use hotloop_hl::cuda::TensorMap;

use super::cuda::with_parts_summed;
use super::{Convolution, Pass};
use crate::cuda::launches::{Launches, Place, Shape, Structure};
use crate::cuda::{Compiler, HOPPER_SHARED, HOPPER_SOURCE, Source, WARPGROUP, with_tiles};
use crate::ops::image::Window;
use crate::{Call, CudaPlan};

const PANEL: usize = 64;
const PIXEL_BYTES: usize = 2 * PANEL;
/// A tile's columns, and the most rows.
const WIDE: usize = 8;
const TALL: usize = 16;
/// The alignment of what lies in shared memory, and the room for its barriers.
const UNIT: usize = 1024;
const MOST_STAGES: usize = 6;
/// Below these shares of useful work, cuDNN is faster: for the output or the input's gradient from one panel of channels
/// and from two, whose weights fit in shared memory; and for the weight's gradient.
const LEAST_USE: [f64; 2] = [0.6, 0.85];
const LEAST_WEIGHT_USE: f64 = 0.8;
/// A part of the weight's gradient costs about as much to write and add as this many tiles do to multiply.
const TILES_OF_A_PART: usize = 4;

/// The plan, or none if the kernel does not take `op` or would be slower than cuDNN.
pub(super) fn plan(op: &Convolution, call: &Call, compiler: &Compiler) -> Result<Option<CudaPlan>> {
    let (sweep, dtype, target) = (&op.sweep, call.outputs()[0].dtype(), compiler.target());
    let Window { size, stride, padding, dilation } = sweep.window;
    let takes = target.architecture == 90
        && dtype.size() == 2
        && (size, stride, dilation, op.groups) == ([3; 2], [1; 2], [1; 2], 1)
        && padding.iter().all(|&own| own <= 2)
        && (sweep.channels | op.filters).is_multiple_of(PANEL)
        && sweep.pixels().max(sweep.places()) < 1 << 31;
    if !takes {
        return Ok(None);
    }

    // The sizes of the images that have the halo, and of those that the tiles cover.
    let (is_backward, is_weight) = (op.pass == Pass::Input, op.pass == Pass::Weight);
    let (input, output) = ((sweep.input, sweep.channels), (sweep.output, op.filters));
    let [read, tiled] = if is_backward { [output, input] } else { [input, output] };
    let padding = padding.map(|own| if is_backward { 2 - own } else { own });
    let ([height, width], [from, to]) = (tiled.0, [read.1, tiled.1].map(|channels| channels / PANEL));
    let rows = if is_weight { height.div_ceil(height.div_ceil(TALL)).next_multiple_of(2) } else { TALL };
    let tiles = sweep.batch * height.div_ceil(rows) * width.div_ceil(WIDE);

    let (multiprocessors, kinds) = (target.multiprocessors as usize, if is_weight { from * to } else { to });
    let room = (multiprocessors / kinds).max(1);
    let shares = room.min(if is_weight { tiles.div_ceil(TILES_OF_A_PART) } else { tiles });
    let busy = (room * kinds) as f64 / (room * kinds).next_multiple_of(multiprocessors) as f64;
    let used = busy * (sweep.batch * height * width) as f64 / (tiles * rows * WIDE) as f64;
    let least = if is_weight { Some(&LEAST_WEIGHT_USE) } else { LEAST_USE.get(from - 1) };
    if least.is_none_or(|&least| used < least) {
        return Ok(None);
    }

    let halo = ((rows + 2) * (WIDE + 2) * PIXEL_BYTES).next_multiple_of(UNIT);
    let (fixed, stage) = if is_weight {
        (UNIT, halo + rows * WIDE * PIXEL_BYTES)
    } else {
        (UNIT + from * 9 * PANEL * PIXEL_BYTES, halo)
    };
    let stages = ((HOPPER_SHARED - fixed) / stage).min(MOST_STAGES);
    let constants = [
        ("HEIGHT", height),
        ("WIDTH", width),
        ("PADDING_DOWN", padding[0]),
        ("PADDING_ACROSS", padding[1]),
        ("FROM", from),
        ("TO", to),
        ("ROWS", rows),
        ("STAGES", stages),
        ("BACKWARD", is_backward.into()),
    ];
    let source =
        with_tiles(Source::new(), dtype).text(HOPPER_SOURCE).define("WEIGHT_GRADIENT", is_weight.into());
    let source = constants.iter().fold(source, |source, (name, value)| source.constant(name, value));

    let map = |sizes: [usize; 4], strides: [usize; 3], [rows, planes]: [usize; 2]| TensorMap {
        sizes: sizes.map(|size| size as u64),
        strides: strides.map(|stride| 2 * stride as u64),
        rows: rows as u32,
        planes: planes as u32,
    };
    let images = |([height, width], channels): ([usize; 2], usize), tile| {
        map(
            [channels, width, height, sweep.batch],
            [1, width, height * width].map(|pixels| pixels * channels),
            tile,
        )
    };
    let second = match is_weight {
        true => images(tiled, [WIDE, rows]),
        false => map(
            [sweep.channels, op.filters, 9, 1],
            [9, 1, 9 * op.filters].map(|taps| taps * sweep.channels),
            [PANEL, 1],
        ),
    };
    let argument = Structure::default()
        .tensor_map(Place::Input(is_backward.into()), images(read, [WIDE + 2, rows + 2]))
        .tensor_map(Place::Input((!is_backward).into()), second)
        .address(Place::Output(0, 0))
        .halves(&[tiles]);
    let (name, groups) = if is_weight { ("halo_conv_weight", 3) } else { ("halo_conv", 2) };
    let shape = Shape {
        blocks: shares * kinds,
        threads: groups * WARPGROUP + 32,
        shared_bytes: fixed + stages * stage,
    };
    let mut launches = Launches::new(compiler);
    launches.push(&source.text(include_str!("halo.cu")), name, shape, argument)?;
    // SAFETY: the structure mirrors the kernel's `Arguments`, and describes the call's views.
    let plan = unsafe { launches.into_plan() };
    if is_weight { with_parts_summed(plan, shares, call, compiler) } else { Ok(plan) }.map(Some)
}
