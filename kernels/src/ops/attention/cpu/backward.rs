//! The backward pass. Each task writes gradients of its own, so no sum depends on the threads.

use std::ops::Range;

use hotloop_hl::Result;

use super::scores::{Running, Scores, multiply};
use super::tile::{Heads, TILE, add_mixed, dot_rows, nth_tile};
use crate::cpu::{add, math, pieces, simd, slice, slice_mut, sum};
use crate::ops::attention::problem::{AttentionBackward, SAVED, Sizes};
use crate::{Call, CpuFrame, CpuPlan, DType};

/// With fewer key heads in the batch than this, each of them is cut into several tasks.
const ENOUGH_TASKS: usize = 16;

/// What the pass needs of one query.
#[derive(Clone, Copy)]
struct Softmax {
    stats: [f32; 2],
    /// The weighted mean of the weights' gradients.
    mean: f32,
}

/// One task's tile of one head: its operands, and two values for each score.
struct Tile<'a> {
    inputs: &'a Scores<'a>,
    /// That of the result.
    gradient: Heads<'a>,
    head: [usize; 2],
    queries: Range<usize>,
    q: Vec<f32>,
    d_out: Vec<f32>,
    k: Vec<f32>,
    v: Vec<f32>,
    weights: Vec<f32>,
    slopes: Vec<f32>,
    dropout: Vec<f32>,
}

impl<'a> Tile<'a> {
    /// # Safety
    /// `gradient` is an input of the running plan, and the methods are given only positions inside the inputs.
    unsafe fn new(inputs: &'a Scores<'a>, gradient: Heads<'a>) -> Self {
        let [q, d_out, k, v, weights, slopes, dropout] = Default::default();
        Tile { inputs, gradient, head: [0; 2], queries: 0..0, q, d_out, k, v, weights, slopes, dropout }
    }

    fn load_queries(&mut self, head: [usize; 2], queries: Range<usize>) {
        // SAFETY: the promise of `new`.
        unsafe {
            self.inputs.q.load(head, queries.clone(), &mut self.q);
            self.gradient.load(head, queries.clone(), &mut self.d_out);
        }
        (self.head, self.queries) = (head, queries);
    }

    /// Leaves the dot products with `keys` in `weights`, and the weights' gradients in `slopes`.
    fn load_keys(&mut self, keys: &Range<usize>) {
        let (inputs, size) = (self.inputs, self.inputs.sizes.size);
        let key_head = [self.head[0], self.head[1] / inputs.sizes.group()];
        // SAFETY: the promise of `new`.
        unsafe {
            inputs.k.load(key_head, keys.clone(), &mut self.k);
            inputs.v.load(key_head, keys.clone(), &mut self.v);
        }
        dot_rows(&mut self.weights, &self.q, &self.k, size);
        dot_rows(&mut self.slopes, &self.d_out, &self.v, size);
        inputs.draw(&mut self.dropout, self.head, &self.queries, keys);
        multiply(&mut self.slopes, &self.dropout);
    }

    /// For each query, the weighted mean of its weights' gradients.
    fn means(&mut self, output: Heads) -> Vec<f32> {
        let (inputs, sizes) = (self.inputs, self.inputs.sizes);
        // That is its result's dot product with that one's gradient. But the rounding of a 16-bit result can be as
        // large as the differences between the values.
        if sizes.dtype == DType::F32 {
            // SAFETY: the promise of `new`.
            unsafe { output.load(self.head, self.queries.clone(), &mut self.v) };
            multiply(&mut self.v, &self.d_out);
            return self.v.chunks_exact(sizes.size).map(|row| sum(row, |x| x)).collect();
        }
        let mut running = vec![(Running::START, 0.0); self.queries.len()];
        for keys in inputs.visible(self.head[0], &self.queries, 0..sizes.keys) {
            self.load_keys(&keys);
            let rows =
                self.weights.chunks_exact_mut(keys.len()).zip(self.slopes.chunks_exact_mut(keys.len()));
            simd!(
                for ((weights, slopes), (query, own)) in rows.zip(self.queries.clone().zip(&mut running)) {
                    inputs.finish(weights, self.head, query, &keys, &mut []);
                    let shrink = own.0.absorb(weights);
                    multiply(slopes, weights);
                    own.1 = own.1 * shrink + sum(slopes, |x| x);
                }
            );
        }
        running.into_iter().map(|(softmax, total)| total * softmax.finish().0).collect()
    }

    /// Leaves the weights that dropout keeps in `weights`. `slopes` gets the gradients of the dot products, or else
    /// those of the finished scores.
    fn differentiate(&mut self, keys: &Range<usize>, softmaxes: &[Softmax], of_products: bool) {
        self.load_keys(keys);
        let (inputs, sizes) = (self.inputs, self.inputs.sizes);
        let softmaxes = &softmaxes[(self.head[0] * sizes.heads + self.head[1]) * sizes.queries..];
        let rows = self.weights.chunks_exact_mut(keys.len()).zip(self.slopes.chunks_exact_mut(keys.len()));
        let scale = if of_products { inputs.op.scale } else { 1.0 };
        simd!(for ((weights, slopes), query) in rows.zip(self.queries.clone()) {
            let Softmax { stats: [shift, log_total], mean } = softmaxes[query];
            slopes.iter_mut().for_each(|slope| *slope -= mean);
            inputs.finish(weights, self.head, query, keys, if of_products { slopes } else { &mut [] });
            for (weight, slope) in weights.iter_mut().zip(slopes) {
                *weight = math::exp(*weight - shift - log_total);
                *slope = *slope * *weight * scale;
            }
        });
        multiply(&mut self.weights, &self.dropout);
    }

    /// Goes through a rectangle of scores in each head that shares one key head. It writes the gradients of the
    /// rectangle's queries, and of its keys and values, where `results` has a place for them.
    ///
    /// # Safety
    /// No other task writes the same gradients.
    unsafe fn sweep(
        &mut self,
        key_head: [usize; 2],
        [all_queries, all_keys]: [Range<usize>; 2],
        softmaxes: &[Softmax],
        (of_queries, of_keys): (Option<Heads>, Option<[Heads; 2]>),
    ) {
        let (inputs, item, size, group) =
            (self.inputs, key_head[0], self.inputs.sizes.size, self.inputs.sizes.group());
        let [mut dk, mut dv] =
            [(); 2].map(|()| vec![0.0; usize::from(of_keys.is_some()) * all_keys.len() * size]);
        for head in key_head[1] * group..(key_head[1] + 1) * group {
            for queries in pieces(all_queries.clone(), TILE) {
                let mut visible = inputs.visible(item, &queries, all_keys.clone()).peekable();
                if visible.peek().is_some() {
                    self.load_queries([item, head], queries.clone());
                }
                let mut dq = vec![0.0; usize::from(of_queries.is_some()) * queries.len() * size];
                for keys in visible {
                    self.differentiate(&keys, softmaxes, true);
                    if of_queries.is_some() {
                        add_mixed(&mut dq, &self.slopes, false, &self.k, size);
                    }
                    if of_keys.is_some() {
                        let own = (keys.start - all_keys.start) * size..(keys.end - all_keys.start) * size;
                        add_mixed(&mut dk[own.clone()], &self.slopes, true, &self.q, size);
                        add_mixed(&mut dv[own], &self.weights, true, &self.d_out, size);
                    }
                }
                // SAFETY: the caller's promise.
                of_queries.inspect(|result| unsafe { result.store([item, head], queries, &dq) });
            }
        }
        for (result, values) in of_keys.into_iter().flatten().zip([dk, dv]) {
            // SAFETY: the caller's promise.
            unsafe { result.store(key_head, all_keys.clone(), &values) };
        }
    }
}

/// Writes the last output, the dense gradient of a bias of `shape`. A task takes a tile of it through all that it is
/// broadcast over.
fn bias_gradient<'a>(
    frame: &CpuFrame,
    shape: &[usize],
    softmaxes: &[Softmax],
    new_tile: impl Fn() -> Tile<'a> + Sync,
) {
    let (down, across) = (shape[2].div_ceil(TILE), shape[3].div_ceil(TILE));
    frame.for_each(shape[0] * shape[1] * down * across, |task| {
        let (matrix, mut tile) = (task / across / down, new_tile());
        let (rows, columns) = (nth_tile(task / across % down, shape[2]), nth_tile(task % across, shape[3]));
        let (inputs, sizes, mut totals) =
            (tile.inputs, tile.inputs.sizes, vec![0.0; rows.len() * columns.len()]);
        let items = (matrix / shape[1]..sizes.batch).step_by(shape[0]);
        for head in items
            .flat_map(|item| (matrix % shape[1]..sizes.heads).step_by(shape[1]).map(move |head| [item, head]))
        {
            for queries in pieces(if shape[2] == 1 { 0..sizes.queries } else { rows.clone() }, TILE) {
                let Some(keys) = inputs.visible(head[0], &queries, columns.clone()).next() else { continue };
                tile.load_queries(head, queries);
                tile.differentiate(&keys, softmaxes, false);
                for (index, slopes) in tile.slopes.chunks_exact(keys.len()).enumerate() {
                    add(&mut totals[index % rows.len() * columns.len()..][..keys.len()], slopes);
                }
            }
        }
        for (row, totals) in rows.zip(totals.chunks_exact(columns.len())) {
            let first = frame.outputs[frame.outputs.len() - 1]
                + 4 * ((matrix * shape[2] + row) * shape[3] + columns.start);
            // SAFETY: each task has its own tile of the output.
            unsafe { slice_mut(first, totals.len()) }.copy_from_slice(totals);
        }
    });
}

pub(in crate::ops::attention) fn plan(op: AttentionBackward, call: &Call) -> Result<CpuPlan> {
    let (places, call) = (op.gradients(call.outputs())?, call.clone());
    let sizes = Sizes::of(&op.forward, &call.inputs()[SAVED..])?;
    let (key_heads, query_tiles) = (sizes.batch * sizes.key_heads, sizes.queries.div_ceil(TILE));
    // Tasks that are cut from one head compute each score twice, so that none adds to another's sums.
    let is_whole = key_heads >= ENOUGH_TASKS || sizes.queries.max(sizes.keys) <= TILE;
    let per_head = if is_whole { 1 } else { query_tiles + sizes.keys.div_ceil(TILE) };
    let all_queries = sizes.batch * sizes.heads * sizes.queries;
    Ok(CpuPlan::new(all_queries * size_of::<Softmax>(), move |frame| {
        let views = call.inputs();
        // SAFETY: the frame holds the call's views, and the statistics are dense.
        let (inputs, stats) = unsafe {
            (
                Scores::new(op.forward, sizes, &views[SAVED..], &frame.inputs[SAVED..]),
                slice(frame.inputs[1], all_queries),
            )
        };
        // SAFETY: the tasks below cut the call's own sizes.
        let new_tile = || unsafe { Tile::new(&inputs, Heads(&views[2], frame.inputs[2])) };
        frame.for_each(sizes.batch * sizes.heads * query_tiles, |task| {
            let (index, queries) = (task / query_tiles, nth_tile(task % query_tiles, sizes.queries));
            let (first, mut tile) = (index * sizes.queries + queries.start, new_tile());
            tile.load_queries([index / sizes.heads, index % sizes.heads], queries);
            let means = tile.means(Heads(&views[0], frame.inputs[0]));
            // SAFETY: each task has its own queries of one head, and their part of the workspace.
            let own = unsafe { slice_mut(frame.workspace + first * size_of::<Softmax>(), means.len()) };
            for ((own, mean), &stats) in own.iter_mut().zip(means).zip(&stats[first..]) {
                *own = Softmax { stats, mean };
            }
        });
        // SAFETY: the tasks above have filled the workspace.
        let softmaxes = unsafe { slice(frame.workspace, all_queries) };
        let [dq, dk, dv] =
            places.each_ref().map(|(output, view)| Heads(view, frame.outputs[*output] + view.byte_offset()));
        frame.for_each(key_heads * per_head, |task| {
            let (index, part, queries, keys) =
                (task / per_head, task % per_head, 0..sizes.queries, 0..sizes.keys);
            let (rectangle, results) = match part.checked_sub(query_tiles) {
                _ if is_whole => ([queries, keys], (Some(dq), Some([dk, dv]))),
                None => ([nth_tile(part, sizes.queries), keys], (Some(dq), None)),
                Some(tile) => ([queries, nth_tile(tile, sizes.keys)], (None, Some([dk, dv]))),
            };
            let key_head = [index / sizes.key_heads, index % sizes.key_heads];
            // SAFETY: each row of each gradient belongs to one task.
            unsafe { new_tile().sweep(key_head, rectangle, softmaxes, results) };
        });
        if let Some(bias) = call.outputs().last().filter(|_| op.of_bias) {
            bias_gradient(frame, bias.shape(), softmaxes, new_tile);
        }
        Ok(())
    }))
}
