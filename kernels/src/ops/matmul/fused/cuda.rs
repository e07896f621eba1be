//! The launch of the Hopper kernel: its rings, its registers and its argument.

use hotloop_hl::Result;
use hotloop_hl::cuda::TensorMap;

use super::super::Storage;
use super::epilogue::{Params, generate};
use super::layout::Layout;
use super::pair::{Factor, Pair};
use super::segment::{Axis, Segment};
use super::tiling::{PANEL, STEP, STRIP_ROWS, TILE_ROWS, Tiling};
use crate::cuda::launches::{Launches, Place, Shape, Structure};
use crate::cuda::{Compiler, HOPPER_SHARED, HOPPER_SOURCE, Source, TILE_SOURCE, WARPGROUP};
use crate::ops::elementwise::printer::with_functions;
use crate::ops::fp8::Fp8;
use crate::{CudaPlan, DType};

/// What the stages and the slots may take, in boxes of 8 KB.
const SHARED_BOXES: usize = 28;
/// A longer matmul hides the latency of its epilogue's inputs anyway.
const MOST_PREFETCHED_STEPS: usize = 16;

/// For `lines` of `len` 16-bit elements that lie `leading` apart, in boxes of so many `rows`.
fn matrix_map([lines, len]: [usize; 2], leading: usize, rows: u32) -> TensorMap {
    TensorMap { sizes: [len as u64, lines as u64, 1, 1], strides: [2 * leading as u64; 3], rows, planes: 1 }
}

/// Two fp8 codes move as one element.
fn with_operand(fields: Structure, Factor { matrix: (position, view), .. }: &Factor) -> Structure {
    let Storage { transposed, leading } = Storage::of(view).expect("the layout has accepted it");
    let [lines, len] = if transposed { [2, 1] } else { [1, 2] }.map(|axis| view.shape()[axis]);
    let [len, leading] = [len, leading].map(|elements| elements * view.dtype().size() / 2);
    fields.tensor_map(Place::Input(*position), matrix_map([lines, len], leading, 64))
}

/// The TMA descriptors of the operands, and with `is_direct` of the results.
fn maps(segments: &[Segment], is_direct: bool) -> Structure {
    let mut fields = Structure::default();
    for Pair { a, b } in segments.iter().flat_map(Segment::ordered_pairs) {
        // Where a product has no operand, the other's map stands in, and is asked only for what lies outside it.
        let b = (0..segments[0].products()).filter_map(|which| b[which].as_ref().or(b[1 - which].as_ref()));
        fields = b.fold(with_operand(fields, a), with_operand);
    }
    segments.iter().filter(|_| is_direct).fold(fields, |fields, own| {
        let len = own.sizes[1] * own.product.size() / 2;
        fields.tensor_map(
            Place::Output(own.results[0].0, 0),
            matrix_map([own.sizes[0], len], len, STRIP_ROWS as u32),
        )
    })
}

/// The addresses of the fp8 operands' scales, or null where a product has no operand.
fn scales(segments: &[Segment]) -> Structure {
    let pairs = segments.iter().flat_map(Segment::ordered_pairs).filter(|pair| pair.is_fp8());
    let factors = pairs.flat_map(|Pair { a, b }| {
        [Some(a)].into_iter().chain(b[..segments[0].products()].iter().map(Option::as_ref))
    });
    let places = factors.map(|factor| Some(Place::Input(factor?.codes.as_ref()?.1.0)));
    places.fold(Structure::default(), Structure::address)
}

/// Where each of these lengths starts, if they are laid end to end.
fn starts(lengths: impl Iterator<Item = usize>) -> Vec<usize> {
    lengths.scan(0, |end, len| Some(std::mem::replace(end, *end + len))).collect()
}

/// The fields of `Schedule`.
fn schedule(segments: &[Segment], layout: &Layout, tiling: &Tiling) -> Structure {
    let (pairs, zeros) = (segments[0].ordered_pairs(), segments[0].zeros.as_ref());
    let Tiling { tiles_down, tiles_across, split_tiles, parts, steps, owner_steps, .. } = *tiling;
    let tiles =
        [tiles_down, tiles_across, tiling.band(), tiling.whole_tiles(), split_tiles, parts, tiling.units()];
    let steps = [steps, owner_steps, steps - pairs.iter().filter(|pair| pair.is_short()).count()];
    let pair_starts = starts(pairs.iter().map(|pair| pair.steps()));
    let joined = segments.iter().map(|own| own.tiles(tiling.tile_columns)[usize::from(!layout.is_stacked)]);
    let halves =
        [&[zeros.map_or(0, |own| own.passed)][..], &tiles, &steps, &pair_starts, &starts(joined)].concat();
    Structure::default().address(zeros.map(|own| Place::Input(own.live.0))).halves(&halves)
}

/// All of the source that comes before the generated epilogues.
fn definitions(segments: &[Segment], layout: &Layout, tiling: &Tiling, is_direct: bool) -> Source {
    let (first, pairs) = (&segments[0], segments[0].ordered_pairs());
    let (panels, pieces) = (tiling.tile_columns / PANEL, tiling.tile_columns / first.piece_columns());
    let stages = (SHARED_BOXES - 4) / (2 + panels);
    let slots = ((SHARED_BOXES - stages * (2 + panels)) / 2).min(4);
    let held = pieces.saturating_sub(slots).min(if is_direct { 4 } else { 2 });
    // The accumulators, then the held pieces or room to load a split tile's parts, and the rest.
    let registers = 32 * panels + (16 * held).max(if tiling.parts > 1 { 32 } else { 8 }) + 24;
    let short = pairs.iter().filter(|pair| pair.is_short()).map(|pair| pair.inner()).max();
    let is_e5m2 = |side: usize| pairs[0].factors().nth(side).and_then(Factor::format) == Some(Fp8::E5M2);
    let operands = pairs.iter().flat_map(|pair| &pair.b[..first.products()]);
    let zeros = first.zeros.as_ref().map_or(0, |zeros| if zeros.axis == Axis::Rows { 1 } else { 2 });
    let defines = [
        ("F16", usize::from(first.dtype() == DType::F16)),
        ("A_MN_MAJOR", layout.is_mn_major[0].into()),
        ("B_MN_MAJOR", layout.is_mn_major[1].into()),
        ("SEGMENTS", segments.len()),
        ("STACKED", layout.is_stacked.into()),
        ("PAIRS", pairs.len()),
        ("FP8_PAIRS", pairs.iter().filter(|pair| pair.is_fp8()).count()),
        ("A_E5M2", is_e5m2(0).into()),
        ("B_E5M2", is_e5m2(1).into()),
        ("PRODUCTS", first.products()),
        ("ABSENT", operands.rfold(0, |bits, b| bits << 1 | usize::from(b.is_none()))),
        ("SHORT_STEP", short.map_or(STEP, |inner| inner.next_multiple_of(16))),
        ("ZEROS", zeros),
        ("TILE_COLUMNS", tiling.tile_columns),
        ("SPLIT_K", (tiling.parts > 1).into()),
        ("STAGES", stages),
        ("SLOTS", slots),
        ("HELD", held),
        ("MATH_REGISTERS", registers.max(128)),
        ("WIDE", (first.product == DType::F32).into()),
        ("DIRECT", is_direct.into()),
        ("PREFETCH", (!is_direct && tiling.steps <= MOST_PREFETCHED_STEPS).into()),
    ];
    let source = defines.iter().fold(Source::new(), |source, (name, value)| source.define(name, *value));
    let nodes = Vec::from_iter(segments.iter().flat_map(|own| own.epilogue.expr().nodes.iter().copied()));
    with_functions(source.text(TILE_SOURCE).text(HOPPER_SOURCE), &nodes, 1, first.vector())
}

pub(super) fn plan(
    segments: &[Segment],
    layout: &Layout,
    tiling: &Tiling,
    compiler: &Compiler,
) -> Result<CudaPlan> {
    let (is_direct, mut params) = (segments.iter().all(Segment::is_bare), Params::default());
    // `Params` cannot be empty.
    params.word(0);
    let generated = segments.iter().enumerate().filter(|_| !is_direct);
    let generated = String::from_iter(generated.map(|(number, own)| generate(own, number, &mut params)));
    let source = definitions(segments, layout, tiling, is_direct).constant("WORDS", params.len);
    let source = source
        .text(super::SHORT_FUNCTIONS)
        .text(include_str!("schedule.cuh"))
        .text(include_str!("scales.cuh"))
        .text(include_str!("epilogue.cuh"))
        .text(&generated);

    let mut launches = Launches::new(compiler);
    let partials = launches.scratch(4 * tiling.split_tiles * tiling.parts * TILE_ROWS * tiling.tile_columns);
    let arrivals = launches.scratch(4 * tiling.split_tiles);
    if tiling.parts > 1 {
        let (source, shape) = (
            Source::new().text(include_str!("clear.cu")),
            Shape { blocks: 1, threads: 256, shared_bytes: 0 },
        );
        launches.push(
            &source,
            "clear_counters",
            shape,
            Structure::default().address(arrivals).words(&[tiling.split_tiles]),
        )?;
    }
    let argument = maps(segments, is_direct).then(&scales(segments)).then(&params.fields);
    let argument = argument.address(partials).address(arrivals);
    let shape = Shape {
        blocks: tiling.units().min(tiling.multiprocessors),
        threads: 4 * WARPGROUP,
        shared_bytes: HOPPER_SHARED,
    };
    let source = source.text(include_str!("gemm.cu"));
    launches.push(&source, "fused_matmul", shape, argument.then(&schedule(segments, layout, tiling)))?;
    // SAFETY: the structures mirror the kernels' `Arguments`. TMA keeps to the operands, and the epilogue to the walks of
    // the views that were fused.
    Ok(unsafe { launches.into_plan() })
}
