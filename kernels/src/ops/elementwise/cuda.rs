//! The CUDA plan of an elementwise operation: picks the vector width and the launch shape.

use std::sync::LazyLock;

use hotloop_hl::Result;
use hotloop_hl::cuda::{Args, Grid, Kernel};
use parking_lot::RwLock;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::expr::Class;
use super::nest::Nest;
use super::printer::divisor_word;
use super::variant::{Access, Variant};
use super::{Builder, Combine, Elementwise};
use crate::cuda::{Compiler, THREADS};
use crate::{CudaPlan, DType, Frame, View};

/// The outputs may have any strides that do not repeat an element.
pub(crate) fn plan(
    op: &Elementwise,
    inputs: &[View],
    outputs: &[View],
    compiler: &Compiler,
) -> Result<CudaPlan> {
    let nest = Nest::new(op, inputs, outputs);
    let vector = vector_width(op, &nest, inputs, outputs);
    let Some((combine, _)) = op.reduce else {
        let grid = Grid::linear((nest.kept_len() / vector).div_ceil(THREADS), THREADS as u32)?;
        return one_launch(op, &nest, inputs, outputs, vector, grid, &[], compiler);
    };
    let divisor = if combine == Combine::Mean { nest.reduced_len() as f32 } else { 1.0 };
    reduction(op, &nest, inputs, &outputs[0], vector, divisor, compiler)
}

fn reduction(
    op: &Elementwise,
    nest: &Nest,
    inputs: &[View],
    output: &View,
    vector: usize,
    divisor: f32,
    compiler: &Compiler,
) -> Result<CudaPlan> {
    let (mut kept, mut reduced) = (nest.kept_len(), nest.reduced_len());
    *(if nest.kept_is_inner { &mut kept } else { &mut reduced }) /= vector;
    let enough_blocks = 4 * compiler.target().multiprocessors as usize;

    // Threads along x read neighbours in memory. `lanes` of a block's threads share each output.
    let most_lanes = reduced.div_ceil(4).next_power_of_two().min(THREADS);
    let lanes = if nest.kept_is_inner {
        let narrow = kept.div_ceil(32) < enough_blocks && reduced <= 2048;
        most_lanes.min(THREADS / kept.next_power_of_two().min(if narrow { 8 } else { 32 }))
    } else {
        most_lanes
    };
    let rows = THREADS / lanes;
    let blocks = kept.div_ceil(rows);
    // With too few outputs to fill the GPU, long reductions are cut, and a second launch joins the parts.
    let turns = reduced.div_ceil(lanes);
    let parts = if turns > 32 { (turns / 16).min(enough_blocks.div_ceil(blocks.max(1))) } else { 1 };
    let mut grid = Grid::linear(blocks, 1)?;
    grid.blocks[1] = parts as u32;
    grid.threads =
        if nest.kept_is_inner { [rows as u32, lanes as u32, 1] } else { [lanes as u32, rows as u32, 1] };
    let tail =
        |divisor: f32| [reduced, turns.div_ceil(parts) * lanes, output.len(), divisor.to_bits() as usize];

    if parts == 1 {
        return one_launch(
            op,
            nest,
            inputs,
            std::slice::from_ref(output),
            vector,
            grid,
            &tail(divisor),
            compiler,
        );
    }
    // Each part is laid out as the output is, so the second launch sees both as flat rows.
    let wide = if Class::of(output.dtype()) == Class::Float { DType::F32 } else { DType::I64 };
    // A mean's parts are divided by a power of two, which is exact, so that they do not overflow.
    let early = (divisor.ceil() as u64).next_power_of_two() as f32;
    let first =
        one_launch(op, nest, inputs, &[output.packed_as(wide)?], vector, grid, &tail(early), compiler)?;
    let partials = [View::dense(wide, &[parts, output.len()])?];
    let flat = [View::dense(output.dtype(), &[1, output.len()])?];
    let builder = Builder::new();
    let join =
        Elementwise::new(op.name, partials[0].shape(), &builder, &[(builder.input(0, wide), output.dtype())]);
    let join = Elementwise { reduce: op.reduce.as_ref().map(|own| (own.0, [0].as_slice().into())), ..join };
    let nest = Nest::new(&join, &partials, &flat);
    let second = reduction(
        &join,
        &nest,
        &partials,
        &flat[0],
        vector_width(&join, &nest, &partials, &flat),
        divisor / early,
        compiler,
    )?;

    let rest = partials[0].byte_end().next_multiple_of(hotloop_hl::ALIGNMENT);
    Ok(CudaPlan::new(rest + second.workspace, move |stream, frame| {
        let partials = [frame.workspace];
        // SAFETY: as above; the workspace holds the parts, and then the second launch's own.
        unsafe {
            first.run(stream, &Frame { outputs: &partials, ..*frame })?;
            second.run(stream, &Frame { inputs: &partials, workspace: frame.workspace + rest, ..*frame })
        }
    }))
}

/// The elements that one thread takes along the inner axis: 16 bytes of the narrowest large operand, unless
/// the number is pinned.
#[inline]
pub(super) fn vector_width(op: &Elementwise, nest: &Nest, inputs: &[View], outputs: &[View]) -> usize {
    let axis = nest.inner_axis();
    let first_output = nest.operands - outputs.len();
    let operands = inputs.iter().enumerate().chain((first_output..).zip(outputs));
    let packed = operands.filter(|(operand, _)| nest.stride(*operand, axis) == 1);
    let widest = packed.map(|(_, view)| (16 / view.dtype().size()).min(8)).max().unwrap_or(1);
    1 << (nest.sizes[axis] | op.pinned.as_ref().map_or(widest, |pinned| pinned.vector)).trailing_zeros()
}

#[inline]
#[allow(clippy::too_many_arguments)]
fn one_launch(
    op: &Elementwise,
    nest: &Nest,
    inputs: &[View],
    outputs: &[View],
    vector: usize,
    grid: Grid,
    tail: &[usize],
    compiler: &Compiler,
) -> Result<CudaPlan> {
    let (inner, rank) = (nest.inner_axis(), nest.sizes.len());
    let first_output = inputs.len() + op.ramps.len();
    let mut words = Vec::with_capacity(32);
    words.resize(nest.operands, 0);
    words[inputs.len()..].iter_mut().zip(&op.ramps).for_each(|(word, ramp)| *word = ramp.offset() as u64);
    words.extend_from_slice(&op.expr.constants);
    words.push((nest.kept_len() / if nest.kept_is_inner { vector } else { 1 }) as u64);
    let sizes = words.len()..words.len() + rank;
    words.extend((0..rank).map(|axis| (nest.sizes[axis] / if axis == inner { vector } else { 1 }) as u64));

    let mut access = SmallVec::new();
    let mut furthest = nest.sizes.iter().product::<usize>();
    for (operand, view) in inputs.iter().chain(&op.ramps).chain(outputs).enumerate() {
        let (mut all_bits, mut reach) = (view.offset(), 0);
        for axis in 0..rank {
            let stride = nest.stride(operand, axis) * if axis == inner { vector } else { 1 };
            words.push(stride as u64);
            all_bits |= stride;
            reach += nest.stride(operand, axis) * nest.sizes[axis];
        }
        furthest = furthest.max(reach);
        access.push(match nest.stride(operand, inner) {
            0 => Access::Same,
            1 if all_bits % vector == 0 => Access::Packed,
            _ => Access::Strided,
        });
    }
    words.extend(tail.iter().map(|&word| word as u64));
    let wide_index = furthest >= 1 << 31;
    if !wide_index {
        words[sizes].iter_mut().skip(1).for_each(|size| *size = divisor_word(*size));
    }

    let variant = Variant {
        nodes: SmallVec::from_slice(&op.expr.nodes),
        results: op.results.iter().zip(outputs).map(|(result, view)| (result.0, view.dtype())).collect(),
        access,
        counts: [inputs.len(), op.expr.constants.len(), rank, nest.kept, vector].map(|count| count as u32),
        wide_index,
        reduce: op.reduce.as_ref().map(|(combine, _)| (*combine, nest.kept_is_inner)),
    };
    let kernel = kernel(variant, compiler)?;
    Ok(CudaPlan::new(0, move |stream, frame| {
        let mut args = Args::new();
        let words = args.structure(&words);
        words.iter_mut().zip(frame.inputs).for_each(|(word, &address)| *word = address as u64);
        words[first_output..]
            .iter_mut()
            .zip(frame.outputs)
            .for_each(|(word, &address)| *word = address as u64);
        // SAFETY: these are the words of `Params`, and a frame holds the views that its plan was made for.
        unsafe { stream.launch(kernel, grid, &args) }
    }))
}

/// Looks the kernel up by its variant, since writing the source takes longer than a launch.
#[inline]
fn kernel(variant: Variant, compiler: &Compiler) -> Result<Kernel> {
    type Kernels = FxHashMap<(Option<hotloop_hl::Device>, u32, Variant), Kernel>;
    static KERNELS: LazyLock<RwLock<Kernels>> = LazyLock::new(RwLock::default);

    let key = (compiler.gpu().map(|gpu| gpu.device()), compiler.target().architecture, variant);
    if let Some(&kernel) = KERNELS.read().get(&key) {
        return Ok(kernel);
    }
    let kernel = compiler.pdl_kernel(&key.2.source(), "elementwise")?;
    KERNELS.write().insert(key, kernel);
    Ok(kernel)
}
