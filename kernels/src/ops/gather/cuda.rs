//! Gathering and scattering rows on a GPU. Scattering sorts the indices, so it needs no atomics.

use hotloop_hl::Result;

use super::{BAD_INDEX, ScatterAddRows, position_bits};
use crate::cuda::launches::{Job, Launches, Place, Structure};
use crate::cuda::{Compiler, Source, THREADS, row_vector};
use crate::{Call, CudaPlan};

const SORT_THREADS: usize = 512;
const DIGIT_BITS: usize = 8;
/// The keys that a block of the sort takes; and the most that one takes alone, which needs a single launch.
const BLOCK_KEYS: usize = 4096;
const KEYS_ALONE: usize = 8192;
/// Each block reads the counts of all others.
const MOST_SORT_BLOCKS: usize = 128;

/// The most terms that one thread adds up. Where that leaves a multiprocessor too few threads, they take fewer.
const RUN: usize = 32;
const BUSY_THREADS: usize = 512;
const SHORTEST_SPAN: usize = 4;
/// The runs are few, and small blocks spread them evenly.
const RUN_THREADS: usize = 64;
/// The pieces of the output that one thread zeroes.
const CLEARED: usize = 4;

pub(super) fn gather(call: &Call, compiler: &Compiler) -> Result<CudaPlan> {
    let (pairs, fault) = (call.inputs().as_chunks::<2>().0, fault(call, compiler)?);
    let piece_bytes =
        pairs.iter().map(|[table, _]| row_vector(table.shape()[1], &[table]) * table.dtype().size());
    let (bytes, mut jobs) = (piece_bytes.min().unwrap_or(1), Vec::new());
    for (pair, [table, indices]) in pairs.iter().enumerate() {
        let [width, stride] =
            [table.shape()[1], table.strides()[0]].map(|len| len * table.dtype().size() / bytes);
        let fields = Structure::default().address(Place::Input(2 * pair)).address(Place::Input(2 * pair + 1));
        let sizes = [indices.len(), table.shape()[0], width, stride, indices.strides()[0]];
        let fields = fields.address(Place::Output(pair, 0)).words(&sizes).words(&fault);
        jobs.push(Job { blocks: (indices.len() * width).div_ceil(THREADS), fields });
    }
    let (mut launches, source) = (Launches::new(compiler), Source::new().constant("BYTES", bytes));
    launches.push_jobs((&source, include_str!("gather.cu")), "gather", THREADS, jobs)?;
    // SAFETY: the fields mirror the kernel's `Job`, and describe the call's views.
    Ok(unsafe { launches.into_plan() })
}

fn fault(call: &Call, compiler: &Compiler) -> Result<[usize; 3]> {
    Ok(compiler.fault(call, BAD_INDEX)?.map(|word| word as usize))
}

pub(super) fn sort_indices(rows: &[usize], call: &Call, compiler: &Compiler) -> Result<CudaPlan> {
    let (mut launches, fault) = (Launches::new(compiler), fault(call, compiler)?);
    // The jobs of one block, and then the others by their passes.
    let (mut alone, mut by_pass) = (Vec::new(), Vec::<Vec<Job>>::new());
    for (list, (indices, &rows)) in
        call.inputs().iter().zip(rows).enumerate().filter(|own| !own.1.0.is_empty())
    {
        let (count, passes) = (indices.len(), rows.max(1).ilog2() as usize / DIGIT_BITS + 1);
        let blocks = if count <= KEYS_ALONE { 1 } else { count.div_ceil(BLOCK_KEYS).min(MOST_SORT_BLOCKS) };
        let span = 32 * count.div_ceil(blocks * SORT_THREADS);
        let fields = Structure::default().address(Place::Input(list)).address(Place::Output(list, 0));
        let fields =
            fields.address(launches.scratch(8 * count)).address(launches.scratch((4 * blocks) << DIGIT_BITS));
        let fields =
            fields.words(&[indices.strides()[0], rows]).halves(&[count, position_bits(count), span, blocks]);
        let job = |pass: usize| Job { blocks, fields: fields.clone().halves(&[passes, pass]).words(&fault) };
        if blocks == 1 {
            alone.push(job(0));
        } else {
            by_pass.resize_with(passes.max(by_pass.len()), Vec::new);
            (0..passes).for_each(|pass| by_pass[pass].push(job(pass)));
        }
    }
    let source = Source::new().constant("THREADS", SORT_THREADS).constant("DIGIT_BITS", DIGIT_BITS);
    let halves = by_pass.into_iter().flat_map(|jobs| [("count_digits", jobs.clone()), ("move_keys", jobs)]);
    for (name, jobs) in halves.chain([("sort_indices", alone)]) {
        launches.push_jobs((&source, include_str!("sort.cu")), name, SORT_THREADS, jobs)?;
    }
    // SAFETY: the fields mirror the kernels' `Job`, and describe the call's views and the workspace.
    Ok(unsafe { launches.into_plan() })
}

pub(super) fn scatter_add(op: &ScatterAddRows, call: &Call, compiler: &Compiler) -> Result<CudaPlan> {
    let (pairs, mut launches) = (call.inputs().as_chunks::<2>().0, Launches::new(compiler));
    let vector = pairs.iter().map(|[values, _]| row_vector(values.shape()[1], &[values])).min().unwrap_or(1);
    let (mut clearing, mut by_level) = (Vec::new(), Vec::<Vec<Job>>::new());
    let pieces: usize = pairs.iter().map(|[values, _]| values.len() / vector).sum();
    let enough = BUSY_THREADS * compiler.target().multiprocessors as usize;
    for (pair, ([values, _], &rows)) in pairs.iter().zip(&op.rows).enumerate() {
        let ([count, width], out) =
            (values.dims()?, if op.onto { Place::Input(2) } else { Place::Output(pair, 0) });
        let (mut terms, mut entries, mut stride) = (Place::Input(2 * pair), count, values.strides()[0]);
        for level in 0.. {
            // Each level has two terms for each run of the one below.
            let (runs, fewer) = (entries.div_ceil(RUN), (RUN / 2).pow(level as u32));
            let span = (pieces / fewer / enough).next_power_of_two().clamp(SHORTEST_SPAN, RUN);
            let partials = (runs > 1).then(|| launches.scratch(2 * runs * width * 4));
            let fields =
                Structure::default().address(terms).address(Place::Input(2 * pair + 1)).address(partials);
            let fields = fields.address(out).words(&[stride, rows, width, 2 * fewer]);
            let fields = fields.halves(&[count, entries, position_bits(count), span]);
            if level == 0 && !op.onto {
                clearing.push(Job {
                    blocks: (rows * width / vector).div_ceil(CLEARED * THREADS),
                    fields: fields.clone(),
                });
            }
            by_level.resize_with(by_level.len().max(level + 1), Vec::new);
            by_level[level].push(Job {
                blocks: (entries.div_ceil(span) * width / vector).div_ceil(RUN_THREADS),
                fields,
            });
            let Some(partials) = partials else { break };
            (terms, entries, stride) = (partials, 2 * runs, width);
        }
    }
    let source =
        Source::new().element("T", call.inputs()[0].dtype()).constant("V", vector).constant("RUN", RUN);
    let source =
        source.constant("CLEARED", CLEARED).constant("ONTO", op.onto).constant("THREADS", RUN_THREADS);
    let source = (&source, include_str!("scatter.cu"));
    launches.push_jobs(source, "clear_rows", THREADS, clearing)?;
    for (level, jobs) in by_level.into_iter().enumerate() {
        launches.push_jobs(
            source,
            if level == 0 { "add_rows" } else { "add_partial_sums" },
            RUN_THREADS,
            jobs,
        )?;
    }
    // SAFETY: the fields mirror the kernels' `Job`, and describe the call's views and the workspace.
    Ok(unsafe { launches.into_plan() })
}
