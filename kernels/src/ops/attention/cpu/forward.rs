//! The forward pass: a task takes a tile of queries through the keys.

use std::ops::Range;

use hotloop_hl::Result;

use super::scores::{Running, Scores, multiply};
use super::tile::{Heads, TILE, add_mixed, dot_rows, nth_tile};
use crate::cpu::{simd, slice_mut};
use crate::ops::attention::problem::{Attention, Sizes};
use crate::{Call, CpuPlan};

/// The results of some queries of one head; their statistics go to `stats`.
///
/// # Safety
/// The head and the queries are inside the inputs.
unsafe fn attend(
    inputs: &Scores,
    head: [usize; 2],
    queries: Range<usize>,
    stats: &mut [[f32; 2]],
) -> Vec<f32> {
    let (size, key_head) = (inputs.sizes.size, [head[0], head[1] / inputs.sizes.group()]);
    let [mut q, mut k, mut v, mut scores, mut factors] = [const { Vec::new() }; 5];
    let (mut mixed, mut running) = (vec![0.0; queries.len() * size], vec![Running::START; queries.len()]);
    // SAFETY: the caller's promise.
    unsafe { inputs.q.load(head, queries.clone(), &mut q) };
    for keys in inputs.visible(head[0], &queries, 0..inputs.sizes.keys) {
        // SAFETY: the tile is inside the keys.
        unsafe {
            inputs.k.load(key_head, keys.clone(), &mut k);
            inputs.v.load(key_head, keys.clone(), &mut v);
        }
        dot_rows(&mut scores, &q, &k, size);
        simd!(for (index, row) in scores.chunks_exact_mut(keys.len()).enumerate() {
            inputs.finish(row, head, queries.start + index, &keys, &mut []);
            let shrink = running[index].absorb(row);
            mixed[index * size..][..size].iter_mut().for_each(|value| *value *= shrink);
        });
        inputs.draw(&mut factors, head, &queries, &keys);
        multiply(&mut scores, &factors);
        add_mixed(&mut mixed, &scores, false, &v, size);
    }
    for ((row, stats), running) in mixed.chunks_exact_mut(size).zip(stats).zip(running) {
        let factor;
        (factor, *stats) = running.finish();
        row.iter_mut().for_each(|value| *value *= factor);
    }
    mixed
}

pub(in crate::ops::attention) fn plan(op: Attention, call: &Call) -> Result<CpuPlan> {
    let (sizes, call) = (Sizes::of(&op, call.inputs())?, call.clone());
    let per_head = sizes.queries.div_ceil(TILE);
    Ok(CpuPlan::new(0, move |frame| {
        // SAFETY: the frame holds the call's views.
        let inputs = unsafe { Scores::new(op, sizes, call.inputs(), frame.inputs) };
        frame.for_each(sizes.batch * sizes.heads * per_head, |task| {
            let (index, queries) = (task / per_head, nth_tile(task % per_head, sizes.queries));
            let head = [index / sizes.heads, index % sizes.heads];
            // SAFETY: each task has its own queries of one head, in both outputs.
            unsafe {
                let stats =
                    slice_mut(frame.outputs[1] + 8 * (index * sizes.queries + queries.start), queries.len());
                let mixed = attend(&inputs, head, queries.clone(), stats);
                Heads(&call.outputs()[0], frame.outputs[0]).store(head, queries, &mixed);
            }
        });
        Ok(())
    }))
}
