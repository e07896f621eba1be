//! Attention on the CPU, one square tile of scores at a time, in f32.

use std::ops::Range;

use hotloop_hl::Result;

use super::{Attention, AttentionBackward, SAVED, Sizes, UNATTENDED};
use crate::cpu::convert::Wide;
use crate::cpu::{fold, math, pieces, simd, slice, slice_mut, sum};
use crate::ops::matmul::Matrix;
use crate::ops::matmul::cpu::multiply;
use crate::{Call, CpuPlan, DType, View};

/// The queries, and the keys, of a tile.
const TILE: usize = 128;

/// With fewer key heads in the batch than this, the backward pass cuts each of them into several tasks.
const ENOUGH_TASKS: usize = 16;

/// Rounding a statistic beyond this would change its query's weights by more than 1e-5.
const LARGEST_STATISTIC: f32 = 256.0;

fn nth_tile(index: usize, len: usize) -> Range<usize> {
    index * TILE..len.min((index + 1) * TILE)
}

/// A `[batch, heads, positions, size]` view, and the address of its first element.
#[derive(Clone, Copy)]
struct Heads<'a>(&'a View, usize);

impl Heads<'_> {
    fn row(self, [item, head]: [usize; 2], position: usize) -> usize {
        let strides = self.0.strides();
        self.1 + (item * strides[0] + head * strides[1] + position * strides[2]) * self.0.dtype().size()
    }

    /// Makes `to` the row-major matrix of some positions of one head.
    ///
    /// # Safety
    /// Those positions are inside the view, which is an input of the running plan.
    unsafe fn load(self, head: [usize; 2], positions: Range<usize>, to: &mut Vec<f32>) {
        let (dtype, size, stride) = (self.0.dtype(), self.0.shape()[3], self.0.strides()[3]);
        to.resize(positions.len() * size, 0.0);
        simd!(for (position, row) in positions.zip(to.chunks_exact_mut(size)) {
            // SAFETY: the caller's promise.
            unsafe { f32::load(dtype, self.row(head, position), stride, row) };
        });
    }

    /// # Safety
    /// The positions are inside the view, and no other task uses them.
    unsafe fn store(self, head: [usize; 2], positions: Range<usize>, from: &[f32]) {
        let (dtype, size, stride) = (self.0.dtype(), self.0.shape()[3], self.0.strides()[3]);
        simd!(for (position, row) in positions.zip(from.chunks_exact(size)) {
            // SAFETY: the caller's promise.
            unsafe { f32::store(dtype, self.row(head, position), stride, row) };
        });
    }
}

/// Makes `out` the dot products of each row of `a` with each row of `b`. Rows are `size` long.
fn dot_rows(out: &mut Vec<f32>, a: &[f32], b: &[f32], size: usize) {
    let (m, n) = (a.len() / size, b.len() / size);
    out.resize(m * n, 0.0);
    let (a, b) = (
        Matrix::rows(a.as_ptr() as usize, size),
        Matrix { address: b.as_ptr() as usize, down: 1, across: size },
    );
    // SAFETY: the sizes come from the slices.
    unsafe { multiply([m, n, size], Matrix::rows(out.as_mut_ptr() as usize, n), false, a, b, false) };
}

/// Adds `weights`, or their transpose, times `rows` to `out`. Rows of the last two are `size` long.
fn add_mixed(out: &mut [f32], weights: &[f32], transposed: bool, rows: &[f32], size: usize) {
    let (m, k) = (out.len() / size, rows.len() / size);
    let (down, across) = if transposed { (1, m) } else { (k, 1) };
    let weights = Matrix { address: weights[..m * k].as_ptr() as usize, down, across };
    let (out, rows) =
        (Matrix::rows(out.as_mut_ptr() as usize, size), Matrix::rows(rows.as_ptr() as usize, size));
    // SAFETY: the sizes come from the slices.
    unsafe { multiply([m, size, k], out, true, weights, rows, false) };
}

/// Takes more of a query's scores into its `running` maximum and sum, and leaves their exponentials in `row`.
/// Returns what earlier exponentials must be multiplied by.
#[inline(always)]
fn absorb(running: &mut (f32, f32), row: &mut [f32]) -> f32 {
    let (before, total) = *running;
    let max = fold(row, before, |x| x, |a, b| if b > a { b } else { a });
    let shift = if max == f32::NEG_INFINITY { 0.0 } else { max };
    for score in row.iter_mut() {
        *score = math::exp(*score - shift);
    }
    let shrink = math::exp(before - shift);
    *running = (max, total * shrink + sum(row, |x| x));
    shrink
}

/// The inputs of a forward pass in one launch.
struct Inputs<'a> {
    op: Attention,
    sizes: Sizes,
    q: Heads<'a>,
    k: Heads<'a>,
    v: Heads<'a>,
    mask: Option<&'a [u8]>,
}

impl<'a> Inputs<'a> {
    /// # Safety
    /// The addresses hold the views during `'a`.
    unsafe fn new(op: Attention, sizes: Sizes, views: &'a [View], addresses: &[usize]) -> Self {
        let [q, k, v] = [0, 1, 2].map(|index| Heads(&views[index], addresses[index]));
        // SAFETY: the mask is dense.
        let mask = addresses.get(3).map(|&address| unsafe { slice(address, sizes.batch * sizes.keys) });
        Inputs { op, sizes, q, k, v, mask }
    }

    /// The tiles of `keys` that these queries may attend to.
    fn visible(
        &self,
        queries: &Range<usize>,
        keys: Range<usize>,
    ) -> impl Iterator<Item = Range<usize>> + use<> {
        pieces(if self.op.causal { keys.start..keys.end.min(queries.end) } else { keys }, TILE)
    }

    /// Scales one query's dot products with `keys`, and makes those that it may not attend to -inf.
    #[inline(always)]
    fn finish_scores(&self, row: &mut [f32], item: usize, query: usize, keys: &Range<usize>) {
        let scale = self.op.scale;
        row.iter_mut().for_each(|score| *score *= scale);
        if let Some(mask) = self.mask {
            for (score, &real) in row.iter_mut().zip(&mask[item * self.sizes.keys + keys.start..]) {
                *score = if real == 0 { f32::NEG_INFINITY } else { *score };
            }
        }
        if self.op.causal {
            row[(query + 1).saturating_sub(keys.start).min(keys.len())..].fill(f32::NEG_INFINITY);
        }
    }

    /// The results of some queries of one head; their statistics go to `stats`.
    ///
    /// # Safety
    /// The head and the queries are inside the inputs.
    unsafe fn attend(&self, [item, head]: [usize; 2], queries: Range<usize>, stats: &mut [f32]) -> Vec<f32> {
        let (size, key_head) = (self.sizes.size, [item, head / self.sizes.group()]);
        let [mut q, mut k, mut v, mut scores] = [const { Vec::new() }; 4];
        let mut mixed = vec![0.0; queries.len() * size];
        // For each query: its largest score so far, and the sum of exponentials after subtracting that.
        let mut running = vec![(f32::NEG_INFINITY, 0.0f32); queries.len()];
        // SAFETY: the caller's promise.
        unsafe { self.q.load([item, head], queries.clone(), &mut q) };
        for keys in self.visible(&queries, 0..self.sizes.keys) {
            // SAFETY: the tile is inside the keys.
            unsafe {
                self.k.load(key_head, keys.clone(), &mut k);
                self.v.load(key_head, keys.clone(), &mut v);
            }
            dot_rows(&mut scores, &q, &k, size);
            simd!(for (index, row) in scores.chunks_exact_mut(keys.len()).enumerate() {
                self.finish_scores(row, item, queries.start + index, &keys);
                let shrink = absorb(&mut running[index], row);
                mixed[index * size..][..size].iter_mut().for_each(|value| *value *= shrink);
            });
            add_mixed(&mut mixed, &scores, false, &v, size);
        }
        for ((row, stat), (max, total)) in mixed.chunks_exact_mut(size).zip(stats).zip(running) {
            let factor;
            (factor, *stat) = if total == 0.0 { (0.0, UNATTENDED) } else { (1.0 / total, max + total.ln()) };
            row.iter_mut().for_each(|value| *value *= factor);
        }
        mixed
    }
}

pub(super) fn forward(op: Attention, call: &Call) -> Result<CpuPlan> {
    let (sizes, views, output) =
        (Sizes::of(call.inputs())?, call.inputs().to_vec(), call.outputs()[0].clone());
    let per_head = sizes.queries.div_ceil(TILE);
    Ok(CpuPlan::new(0, move |frame| {
        // SAFETY: the frame holds the call's views.
        let inputs = unsafe { Inputs::new(op, sizes, &views, frame.inputs) };
        frame.for_each(sizes.batch * sizes.heads * per_head, |task| {
            let (index, queries) = (task / per_head, nth_tile(task % per_head, sizes.queries));
            let head = [index / sizes.heads, index % sizes.heads];
            // SAFETY: each task has its own queries of one head, in both outputs.
            unsafe {
                let stats =
                    slice_mut(frame.outputs[1] + 4 * (index * sizes.queries + queries.start), queries.len());
                let mixed = inputs.attend(head, queries.clone(), stats);
                Heads(&output, frame.outputs[0]).store(head, queries, &mixed);
            }
        });
        Ok(())
    }))
}

/// The operands of a backward pass in one launch.
struct Gradients<'a> {
    inputs: Inputs<'a>,
    output: Heads<'a>,
    stats: &'a [f32],
    gradient: Heads<'a>,
    /// Those of the queries, the keys and the values.
    results: [Heads<'a>; 3],
}

/// What the backward pass needs of one query. A key's weight is exp(score - `shift` - `log_total`).
#[derive(Clone, Copy, PartialEq)]
struct Softmax {
    shift: f32,
    log_total: f32,
    /// The weighted mean of the weights' gradients.
    mean: f32,
}

impl Gradients<'_> {
    /// The softmaxes of some queries of one head. The saved results serve unless they were rounded too coarsely.
    ///
    /// # Safety
    /// The head and the queries are inside the inputs.
    unsafe fn softmaxes(&self, [item, head]: [usize; 2], queries: Range<usize>) -> Vec<Softmax> {
        let (sizes, mut q, mut gradient) = (self.inputs.sizes, Vec::new(), Vec::new());
        let is_precise = |own: &Softmax| own.shift.abs() <= LARGEST_STATISTIC || own.shift == UNATTENDED;
        // SAFETY: the caller's promise.
        unsafe {
            self.gradient.load([item, head], queries.clone(), &mut gradient);
            // The rounding of a 16-bit result can be as large as the differences between the values.
            let saved =
                (sizes.dtype == DType::F32).then(|| self.saved([item, head], queries.clone(), &gradient));
            saved.filter(|saved| saved.iter().all(is_precise)).unwrap_or_else(|| {
                self.inputs.q.load([item, head], queries.clone(), &mut q);
                self.recomputed([item, head / sizes.group()], queries, &q, &gradient)
            })
        }
    }

    /// The softmaxes of some queries, whose results have `gradient`, from what the forward pass saved.
    ///
    /// # Safety
    /// The head and the queries are inside the inputs.
    unsafe fn saved(
        &self,
        [item, head]: [usize; 2],
        queries: Range<usize>,
        gradient: &[f32],
    ) -> Vec<Softmax> {
        let (sizes, mut output) = (self.inputs.sizes, Vec::new());
        // SAFETY: the caller's promise.
        unsafe { self.output.load([item, head], queries.clone(), &mut output) };
        // The weighted mean of a query's slopes is its result's dot product with that one's gradient.
        output.iter_mut().zip(gradient).for_each(|(output, gradient)| *output *= gradient);
        let stats = &self.stats[(item * sizes.heads + head) * sizes.queries..][queries];
        let rows = stats.iter().zip(output.chunks_exact(sizes.size));
        rows.map(|(&shift, row)| Softmax { shift, log_total: 0.0, mean: sum(row, |x| x) }).collect()
    }

    /// As [`saved`](Self::saved), from the scores of the queries `q`, with nothing that was rounded.
    ///
    /// # Safety
    /// The key head and the queries are inside the inputs.
    unsafe fn recomputed(
        &self,
        key_head: [usize; 2],
        queries: Range<usize>,
        q: &[f32],
        gradient: &[f32],
    ) -> Vec<Softmax> {
        let (inputs, size) = (&self.inputs, self.inputs.sizes.size);
        let [mut k, mut v, mut weights, mut slopes] = [const { Vec::new() }; 4];
        let mut running = vec![((f32::NEG_INFINITY, 0.0), 0.0); queries.len()];
        for keys in inputs.visible(&queries, 0..inputs.sizes.keys) {
            // SAFETY: the tile is inside the keys.
            unsafe {
                inputs.k.load(key_head, keys.clone(), &mut k);
                inputs.v.load(key_head, keys.clone(), &mut v);
            }
            dot_rows(&mut weights, q, &k, size);
            dot_rows(&mut slopes, gradient, &v, size);
            let rows = weights.chunks_exact_mut(keys.len()).zip(slopes.chunks_exact_mut(keys.len()));
            simd!(for ((weights, slopes), (query, own)) in rows.zip(queries.clone().zip(&mut running)) {
                inputs.finish_scores(weights, key_head[0], query, &keys);
                let shrink = absorb(&mut own.0, weights);
                slopes.iter_mut().zip(weights).for_each(|(slope, weight)| *slope *= *weight);
                own.1 = own.1 * shrink + sum(slopes, |x| x);
            });
        }
        let finish = |((max, total), slopes): ((f32, f32), f32)| match total {
            0.0 => Softmax { shift: UNATTENDED, log_total: 0.0, mean: 0.0 },
            _ => Softmax { shift: max, log_total: total.ln(), mean: slopes / total },
        };
        running.into_iter().map(finish).collect()
    }

    /// Goes through a rectangle of scores in each head that shares one key head. It writes the gradients of
    /// the rectangle's queries if `of_queries`, and those of its keys and values if `of_keys`.
    ///
    /// # Safety
    /// The rectangle is inside the inputs, and no other task writes the same gradients.
    unsafe fn find(
        &self,
        key_head: [usize; 2],
        softmaxes: &[Softmax],
        rectangle: [Range<usize>; 2],
        [of_queries, of_keys]: [bool; 2],
    ) {
        let (inputs, [all_queries, all_keys]) = (&self.inputs, rectangle);
        let (sizes, scale, item) = (inputs.sizes, inputs.op.scale, key_head[0]);
        let (size, group) = (sizes.size, sizes.group());
        let [mut q, mut k, mut v, mut gradient, mut weights, mut slopes] = [const { Vec::new() }; 6];
        let [mut dk, mut dv] = [(); 2].map(|()| vec![0.0; usize::from(of_keys) * all_keys.len() * size]);
        for head in key_head[1] * group..(key_head[1] + 1) * group {
            let softmaxes = &softmaxes[(item * sizes.heads + head) * sizes.queries..];
            for queries in pieces(all_queries.clone(), TILE) {
                if !of_queries && inputs.visible(&queries, all_keys.clone()).next().is_none() {
                    continue;
                }
                // SAFETY: the tile is inside the queries.
                unsafe {
                    inputs.q.load([item, head], queries.clone(), &mut q);
                    self.gradient.load([item, head], queries.clone(), &mut gradient);
                }
                let mut dq = vec![0.0; q.len()];
                for keys in inputs.visible(&queries, all_keys.clone()) {
                    // SAFETY: the tile is inside the keys.
                    unsafe {
                        inputs.k.load(key_head, keys.clone(), &mut k);
                        inputs.v.load(key_head, keys.clone(), &mut v);
                    }
                    dot_rows(&mut weights, &q, &k, size);
                    dot_rows(&mut slopes, &gradient, &v, size);
                    let rows = weights.chunks_exact_mut(keys.len()).zip(slopes.chunks_exact_mut(keys.len()));
                    simd!(for ((weights, slopes), query) in rows.zip(queries.clone()) {
                        inputs.finish_scores(weights, item, query, &keys);
                        let Softmax { shift, log_total, mean } = softmaxes[query];
                        for (weight, slope) in weights.iter_mut().zip(slopes) {
                            *weight = math::exp(*weight - shift - log_total);
                            *slope = (*slope - mean) * *weight * scale;
                        }
                    });
                    if of_queries {
                        add_mixed(&mut dq, &slopes, false, &k, size);
                    }
                    if of_keys {
                        let own = (keys.start - all_keys.start) * size..(keys.end - all_keys.start) * size;
                        add_mixed(&mut dk[own.clone()], &slopes, true, &q, size);
                        add_mixed(&mut dv[own], &weights, true, &gradient, size);
                    }
                }
                if of_queries {
                    // SAFETY: the caller's promise.
                    unsafe { self.results[0].store([item, head], queries, &dq) };
                }
            }
        }
        if of_keys {
            // SAFETY: the caller's promise.
            unsafe {
                self.results[1].store(key_head, all_keys.clone(), &dk);
                self.results[2].store(key_head, all_keys, &dv);
            }
        }
    }
}

pub(super) fn backward(op: AttentionBackward, call: &Call) -> Result<CpuPlan> {
    let (views, places) = (call.inputs().to_vec(), op.gradients(call.outputs())?);
    let sizes = Sizes::of(&views[SAVED..])?;
    let (key_heads, query_tiles) = (sizes.batch * sizes.key_heads, sizes.queries.div_ceil(TILE));
    // Tasks that are cut from one head compute each score twice, so that none adds to another's sums.
    let is_whole = key_heads >= ENOUGH_TASKS || sizes.queries.max(sizes.keys) <= TILE;
    let per_head = if is_whole { 1 } else { query_tiles + sizes.keys.div_ceil(TILE) };
    let all_queries = views[1].len();
    Ok(CpuPlan::new(all_queries * size_of::<Softmax>(), move |frame| {
        let gradients = Gradients {
            // SAFETY: the frame holds the call's views.
            inputs: unsafe { Inputs::new(op.forward, sizes, &views[SAVED..], &frame.inputs[SAVED..]) },
            output: Heads(&views[0], frame.inputs[0]),
            // SAFETY: the statistics are dense.
            stats: unsafe { slice(frame.inputs[1], all_queries) },
            gradient: Heads(&views[2], frame.inputs[2]),
            results: places
                .each_ref()
                .map(|(output, view)| Heads(view, frame.outputs[*output] + view.byte_offset())),
        };
        frame.for_each(sizes.batch * sizes.heads * query_tiles, |task| {
            let (index, queries) = (task / query_tiles, nth_tile(task % query_tiles, sizes.queries));
            let own = frame.workspace + (index * sizes.queries + queries.start) * size_of::<Softmax>();
            // SAFETY: each task has its own queries of one head, and their part of the workspace.
            unsafe {
                let softmaxes = gradients.softmaxes([index / sizes.heads, index % sizes.heads], queries);
                slice_mut(own, softmaxes.len()).copy_from_slice(&softmaxes);
            }
        });
        // SAFETY: the tasks above have filled the workspace.
        let softmaxes = unsafe { slice(frame.workspace, all_queries) };
        frame.for_each(key_heads * per_head, |task| {
            let (index, part, queries, keys) =
                (task / per_head, task % per_head, 0..sizes.queries, 0..sizes.keys);
            let (rectangle, wanted) = match part.checked_sub(query_tiles) {
                _ if is_whole => ([queries, keys], [true, true]),
                None => ([nth_tile(part, sizes.queries), keys], [true, false]),
                Some(tile) => ([queries, nth_tile(tile, sizes.keys)], [false, true]),
            };
            let key_head = [index / sizes.key_heads, index % sizes.key_heads];
            // SAFETY: each row of each gradient belongs to one task.
            unsafe { gradients.find(key_head, softmaxes, rectangle, wanted) };
        });
        Ok(())
    }))
}
