//! The launches of the `mma.sync` kernels. Those for decoding and for the bias serve a Hopper too.

use hotloop_hl::Result;

use super::planner::{Gradients, Heads, Planner, strided};
use crate::View;
use crate::cuda::launches::{Shape, Structure};
use crate::ops::attention::problem::AttentionKernel;

const WARPS: usize = 4;

/// One kernel's tiles.
struct Tiling {
    warps: usize,
    /// A warp owns so many slabs of 16 rows.
    slabs: usize,
    /// The positions of the other side that it takes at a time.
    streamed: usize,
    /// Its shared memory holds so many tiles of the first kind, and of the second.
    held: [usize; 2],
}

impl Tiling {
    fn rows(&self) -> usize {
        16 * self.slabs * self.warps
    }

    fn launch(
        &self,
        planner: &mut Planner,
        [name, text]: [&str; 2],
        blocks: usize,
        argument: Structure,
    ) -> Result<()> {
        let terms = if name == "ampere_dkv" { 1024 } else { 0 };
        let shared_bytes =
            2 * planner.head() * (self.held[0] * self.rows() + self.held[1] * self.streamed) + terms;
        let defines = [
            ("WARPS", self.warps),
            ("SLABS", self.slabs),
            ("STREAMED", self.streamed),
            ("SHARED_BYTES", shared_bytes),
        ];
        let source = planner.scoring_source(&defines, include_str!("ampere.cuh"), text);
        planner.launches.push(
            &source,
            name,
            Shape { blocks, threads: 32 * self.warps, shared_bytes },
            argument,
        )
    }
}

const FORWARD: [&str; 2] = ["ampere_forward", include_str!("ampere_forward.cu")];

pub(super) fn forward(planner: &mut Planner) -> Result<()> {
    let [slabs, streamed] = [[2, 2, 1], [64, 64, 32]].map(|choices| planner.by_head(choices));
    let tiling = Tiling { warps: WARPS, slabs, streamed, held: [1, 4] };
    let schedule = planner.by_queries(tiling.rows());
    planner.prepare(false)?;
    let argument = planner.problem(None).then(&schedule.fields).address(None).address(None).halves(&[1]);
    tiling.launch(planner, FORWARD, schedule.work, argument)
}

/// Whether a few queries meet many keys. Dropout needs 16 queries of one head in a warp.
pub(super) fn suits_decoding(planner: &Planner) -> bool {
    let sizes = planner.sizes;
    sizes.queries <= 16 && sizes.keys >= 256 && planner.op.extras.generator.is_none()
}

/// The forward pass, split over the keys (split-KV, or flash decoding).
pub(super) fn decode(planner: &mut Planner) -> Result<()> {
    let (sizes, tiling) =
        (planner.sizes, Tiling { warps: 1, slabs: 1, streamed: planner.by_head([64, 32, 16]), held: [1, 4] });
    let tiles = (sizes.queries * sizes.group()).div_ceil(tiling.rows());
    let schedule = planner.schedule(sizes.batch * sizes.key_heads, tiles, 1.0);
    // As many blocks as are resident at once, unless that leaves a split fewer than 128 keys.
    let splits = (6 * planner.processors / schedule.work).min(sizes.keys / 128).max(1);
    let rows = sizes.batch * sizes.heads * sizes.queries;
    let [results, stats] =
        [4 * planner.head(), 8].map(|bytes| planner.launches.scratch(rows * splits * bytes));
    let partial = Structure::default().address(results).address(stats).halves(&[splits]);
    planner.prepare(false)?;
    let argument = planner.problem(None).then(&schedule.fields).then(&partial);
    tiling.launch(planner, FORWARD, schedule.work * splits, argument)?;
    let (source, argument) =
        (planner.tiled_source(&[], &[include_str!("merge_splits.cu")]), planner.problem(None).then(&partial));
    planner.launches.push(
        &source,
        "merge_splits",
        Shape { blocks: rows, threads: 256, shared_bytes: 0 },
        argument,
    )
}

pub(super) fn backward(planner: &mut Planner, gradients: &Gradients) -> Result<()> {
    let (sizes, problem) = (planner.sizes, planner.problem(Some(gradients)));
    planner.row_terms(gradients, None)?;

    let [slabs, streamed, halves] =
        [[2, 1, 1], [32, 64, 16], [1, 1, 2]].map(|choices| planner.by_head(choices));
    let tiling = Tiling { warps: WARPS, slabs, streamed, held: [2, 4] };
    let tiles = sizes.keys.div_ceil(tiling.rows());
    let section = 4.0 * planner.processors as f64 / tiles as f64;
    let schedule = planner.schedule(sizes.batch * sizes.key_heads * gradients.parts, tiles, section);
    let kernel = ["ampere_dkv", include_str!("ampere_dkv.cu")];
    tiling.launch(planner, kernel, schedule.work * halves, problem.clone().then(&schedule.fields))?;

    let [slabs, streamed] = [[2, 2, 1], [64, 32, 16]].map(|choices| planner.by_head(choices));
    let tiling = Tiling { warps: WARPS, slabs, streamed, held: [2, 4] };
    let schedule = planner.by_queries(tiling.rows());
    tiling.launch(
        planner,
        ["ampere_dq", include_str!("ampere_dq.cu")],
        schedule.work,
        problem.then(&schedule.fields),
    )
}

/// A backward pass on tensor cores. Where the key heads are too few to fill the GPU, each group of query heads is divided
/// between blocks, whose dK and dV are then added up.
pub(super) fn in_parts(
    planner: &mut Planner,
    whole: Gradients,
    backward: fn(&mut Planner, &Gradients) -> Result<()>,
) -> Result<()> {
    let (sizes, mut gradients) = (planner.sizes, whole.clone());
    let tiles = sizes.batch * sizes.key_heads * sizes.keys.div_ceil(planner.by_head([128, 128, 64]));
    // Under a causal mask the first key tile is twice as long as the mean, so it takes two waves to even out the
    // blocks. At larger head sizes the Hopper kernel gains from two sections of them, for the L2 cache.
    let causal_waves = if planner.kernel == AttentionKernel::Hopper { planner.by_head([2, 4, 4]) } else { 2 };
    let waves = if planner.op.causal { causal_waves } else { 1 };
    gradients.parts = (9 * waves * planner.processors).div_ceil(10 * tiles).min(sizes.group());
    if gradients.parts > 1 {
        let view = View::dense(
            sizes.dtype,
            &[sizes.batch, sizes.key_heads * gradients.parts, sizes.keys, sizes.size],
        )?;
        let mut part = || Heads { place: planner.launches.scratch(view.byte_end()), view: view.clone() };
        (gradients.dk, gradients.dv) = (part(), part());
    }
    backward(planner, &gradients)?;

    let problem = planner.problem(Some(&gradients));
    if gradients.parts > 1 {
        let blocks = sizes.batch * (sizes.keys * sizes.key_heads * sizes.size / 8).div_ceil(256);
        let source = planner.tiled_source(&[], &[include_str!("sum_parts.cu")]);
        let argument = problem.clone().then(&strided(&whole.dk)).then(&strided(&whole.dv));
        planner.launches.push(
            &source,
            "sum_parts",
            Shape { blocks, threads: 256, shared_bytes: 0 },
            argument,
        )?;
    }
    let Some(Heads { place, view }) = whole.bias else { return Ok(()) };
    let (tiling, shape) = (
        Tiling { warps: WARPS, slabs: 1, streamed: planner.by_head([64, 64, 32]), held: [2, 2] },
        view.shape(),
    );
    let blocks =
        shape[0] * shape[1] * shape[2].div_ceil(tiling.rows()) * sizes.keys.div_ceil(tiling.streamed);
    let kernel = ["bias_gradient", include_str!("bias_gradient.cu")];
    tiling.launch(planner, kernel, blocks, problem.address(place).halves(&shape[..3]))
}
