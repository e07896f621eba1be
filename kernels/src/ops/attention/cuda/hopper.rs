//! The launches of the Hopper kernels.

use hotloop_hl::Result;
use hotloop_hl::cuda::TensorMap;

use super::planner::{Gradients, Heads, Planner, TERMS_TILE};
use crate::cuda::launches::{Shape, Structure};
use crate::cuda::{HOPPER_SHARED, HOPPER_SOURCE, WARPGROUP};

/// The TMA descriptors of these tensors, each for boxes of so many positions.
fn maps(tensors: &[(&Heads, usize)]) -> Structure {
    tensors.iter().fold(Structure::default(), |fields, (Heads { place, view }, rows)| {
        // An axis of size 1 may have any stride, but TMA checks it.
        let stride =
            |axis: usize| if view.shape()[axis] > 1 { view.strides()[axis] } else { view.shape()[3] };
        let sizes = [3, 2, 1, 0].map(|axis| view.shape()[axis] as u64);
        let strides = [2, 1, 0].map(|axis| 2 * stride(axis) as u64);
        fields.tensor_map(*place, TensorMap { sizes, strides, rows: *rows as u32, planes: 1 })
    })
}

pub(super) fn forward(planner: &mut Planner) -> Result<()> {
    let (extras, head) = (planner.op.extras, planner.head());
    // A third warpgroup hides more of the softmax, but leaves too few registers for the costlier features.
    let is_light =
        extras.mask.or(extras.bias).or(extras.generator).is_none() && planner.op.soft_cap.is_none();
    let groups = if head == 64 && planner.sizes.queries > 256 && is_light { 3 } else { 2 };
    let [key_tile, stages, query_stages, out_buffers] =
        [[128, 128, 64], [4, 2, 2], [2, 2, 1], [1, 2, 2]].map(|choices| planner.by_head(choices));
    let tiles =
        2 * head * (64 * groups * query_stages + 2 * key_tile * stages) + 4 * groups * out_buffers * 2048;
    let shared_bytes = tiles + 1024;
    let defines = [
        ("GROUPS", groups),
        ("KEY_TILE", key_tile),
        ("STAGES", stages),
        ("QUERY_STAGES", query_stages),
        ("OUT_BUFFERS", out_buffers),
        ("SHARED_BYTES", shared_bytes),
    ];
    let source = planner.scoring_source(&defines, HOPPER_SOURCE, include_str!("hopper_forward.cu"));
    let (schedule, [q, k, v]) = (planner.by_queries(64 * groups), &planner.qkv);
    let argument = maps(&[(q, 64 * groups), (k, key_tile), (v, key_tile), (&planner.out, 16)]);
    let argument = argument.then(&planner.problem(None)).then(&schedule.fields);
    let shape = Shape {
        blocks: schedule.work.min(planner.processors),
        threads: (groups + 1) * WARPGROUP,
        shared_bytes,
    };
    planner.prepare(true)?;
    planner.launches.push(&source, "hopper_forward", shape, argument)
}

pub(super) fn backward(planner: &mut Planner, gradients: &Gradients) -> Result<()> {
    let (sizes, key_tile) = (planner.sizes, planner.by_head([128, 128, 64]));
    let defines = [
        ("KEY_TILE", key_tile),
        ("KEY_STAGES", planner.by_head([2, 1, 1])),
        ("STAGES", planner.by_head([3, 2, 2])),
        ("DS_STAGES", planner.by_head([4, 3, 2])),
        ("SHARE_STAGES", planner.by_head([3, 3, 1])),
        ("SHARED_BYTES", HOPPER_SHARED),
    ];
    let source = planner.scoring_source(&defines, HOPPER_SOURCE, include_str!("hopper_backward.cu"));
    let tiles = sizes.keys.div_ceil(key_tile);
    let shares = sizes.batch * sizes.heads * planner.padded_queries() / TERMS_TILE * planner.head() / 64;
    // The only share of a dQ tile goes straight to dQ.
    let sums = planner.launches.scratch(if tiles > 1 { shares * 64 * 64 * 4 } else { 0 });
    let counters = planner.launches.scratch(4 * shares);
    planner.row_terms(gradients, Some((key_tile, counters)))?;

    // A section is two waves of key tiles, so that under a causal mask each block pairs a long one with a short one.
    // Short heads get three, as the L2 cache holds them, and a tile then waits less for the one before it.
    let (processors, waves) = (planner.processors as f64, if tiles <= 8 { 3.0 } else { 2.0 });
    let section = processors.min(waves * processors / tiles as f64);
    let schedule = planner.schedule(sizes.batch * sizes.key_heads * gradients.parts, tiles, section);
    let ([q, k, v], Gradients { d_out, dk, dv, .. }) = (&planner.qkv, gradients);
    let argument =
        maps(&[(q, TERMS_TILE), (k, key_tile), (v, key_tile), (d_out, TERMS_TILE), (dk, 16), (dv, 16)]);
    let argument = argument
        .then(&planner.problem(Some(gradients)))
        .then(&schedule.fields)
        .address(sums)
        .address(counters);
    let shape = Shape {
        blocks: schedule.work.min(planner.processors),
        threads: 4 * WARPGROUP,
        shared_bytes: HOPPER_SHARED,
    };
    planner.launches.push(&source, "hopper_backward", shape, argument)
}
