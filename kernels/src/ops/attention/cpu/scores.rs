//! From the dot products of queries and keys to attention's weights: the masks, the softmax and dropout.

use std::ops::Range;

use hotloop_hl::random::blocks;

use super::tile::{Heads, TILE};
use crate::View;
use crate::cpu::convert::Wide;
use crate::cpu::{fold, math, pieces, simd, slice, sum};
use crate::ops::attention::problem::{Attention, Extras, LONGEST, Sizes, steps};

/// Scores below minus this count as hidden. As the shift of a query that attends to nothing, it makes each weight zero.
const UNATTENDED: f32 = 1e30;

/// The online softmax of one query: its largest score so far, and the sum of exponentials after subtracting that.
#[derive(Clone, Copy)]
pub(super) struct Running {
    peak: f32,
    total: f32,
}

impl Running {
    pub const START: Running = Running { peak: -UNATTENDED, total: 0.0 };

    /// Takes in more scores, and leaves their exponentials in `row`. Returns what earlier ones must be multiplied by.
    #[inline(always)]
    pub fn absorb(&mut self, row: &mut [f32]) -> f32 {
        let peak = fold(row, self.peak, |x| x, |a, b| if b > a { b } else { a });
        row.iter_mut().for_each(|score| *score = math::exp(*score - peak));
        let shrink = math::exp(self.peak - peak);
        *self = Running { peak, total: self.total * shrink + sum(row, |x| x) };
        shrink
    }

    /// What normalises the exponentials, and the statistics: a weight is exp(score - the first - the second).
    pub fn finish(self) -> (f32, [f32; 2]) {
        if self.total == 0.0 {
            (0.0, [UNATTENDED, 0.0])
        } else {
            (1.0 / self.total, [self.peak, self.total.ln()])
        }
    }
}

/// The inputs of a forward pass in one launch.
pub(super) struct Scores<'a> {
    pub op: Attention,
    pub sizes: Sizes,
    pub q: Heads<'a>,
    pub k: Heads<'a>,
    pub v: Heads<'a>,
    extras: Extras<(&'a View, usize)>,
    /// For each batch entry and key, the positions of its document.
    documents: Vec<Range<i64>>,
}

impl<'a> Scores<'a> {
    /// # Safety
    /// The addresses hold the views during `'a`, and the methods are given only positions inside them.
    pub unsafe fn new(op: Attention, sizes: Sizes, views: &'a [View], addresses: &[usize]) -> Self {
        let [q, k, v] = [0, 1, 2].map(|index| Heads(&views[index], addresses[index]));
        let extras = op.extras.filled(views.iter().zip(addresses.iter().copied()).skip(3));
        let mut scores = Scores { op, sizes, q, k, v, extras, documents: Vec::new() };
        for row in Self::dense::<i64>(extras.documents).chunks(sizes.keys) {
            for run in row.chunk_by(i64::eq) {
                let start = (scores.documents.len() % sizes.keys) as i64;
                scores.documents.extend(std::iter::repeat_n(start..start + run.len() as i64, run.len()));
            }
        }
        scores
    }

    /// The elements of a dense input; none if it is absent.
    fn dense<T>(input: Option<(&View, usize)>) -> &'a [T] {
        // SAFETY: the promise of `new`; the callers name the types that the shape rule checks.
        input.map_or(&[], |(view, address)| unsafe { slice(address, view.len()) })
    }

    /// The keys that the causal mask, the window and the documents leave a query. Neither end falls as the query rises.
    #[inline(always)]
    fn keys_of(&self, item: usize, query: usize) -> Range<usize> {
        let (offsets, keys, far) =
            (Self::dense::<i64>(self.extras.offsets), self.sizes.keys as i64, 2 * LONGEST as i64);
        let position =
            query as i64 + offsets.get(item).or(offsets.first()).map_or(0, |&own| own.clamp(-far, far));
        let Range { mut start, mut end } = match self.documents.is_empty() {
            true => 0..keys,
            false if (0..keys).contains(&position) => {
                self.documents[item * keys as usize + position as usize].clone()
            }
            false => position..position,
        };
        if let Some(reach) = self.op.reach.map(|reach| reach.min(far as usize) as i64) {
            (start, end) = (start.max(position - reach), end.min(position + reach + 1));
        }
        if self.op.causal {
            end = end.min(position + 1);
        }
        start.clamp(0, keys) as usize..end.clamp(0, keys) as usize
    }

    /// The tiles of `keys`, which begin one, that these queries may attend to.
    pub fn visible(
        &self,
        item: usize,
        queries: &Range<usize>,
        keys: Range<usize>,
    ) -> impl Iterator<Item = Range<usize>> + use<> {
        let (first, last) = (self.keys_of(item, queries.start), self.keys_of(item, queries.end - 1));
        pieces(keys.start.max(first.start / TILE * TILE)..keys.end.min(last.end), TILE)
    }

    /// Turns one query's dot products with `keys` into scores, which are -inf where they are hidden. With a soft cap,
    /// `cap_slopes` are multiplied by its slope.
    #[inline(always)]
    pub fn finish(
        &self,
        row: &mut [f32],
        [item, head]: [usize; 2],
        query: usize,
        keys: &Range<usize>,
        cap_slopes: &mut [f32],
    ) {
        let scale = self.op.scale;
        row.iter_mut().for_each(|score| *score *= scale);
        if let Some(cap) = self.op.soft_cap {
            row.iter_mut().for_each(|score| *score = math::tanh(*score / cap));
            cap_slopes.iter_mut().zip(&*row).for_each(|(slope, capped)| *slope *= 1.0 - capped * capped);
            row.iter_mut().for_each(|score| *score *= cap);
        }
        let hide = |score: &mut f32, counts: bool| *score = if counts { *score } else { f32::NEG_INFINITY };
        for (input, is_bias) in [(self.extras.bias, true), (self.extras.mask, false)] {
            let Some((view, address)) = input else { continue };
            let (steps, own) = (steps(view), &mut [0.0; TILE][..row.len()]);
            let first: usize =
                [item, head, query, keys.start].iter().zip(steps).map(|(at, step)| at * step).sum();
            // SAFETY: the view broadcasts to the scores.
            unsafe { f32::load(view.dtype(), address + first * view.dtype().size(), steps[3], own) };
            if is_bias {
                row.iter_mut().zip(own).for_each(|(score, bias)| *score += *bias);
            } else {
                row.iter_mut().zip(own).for_each(|(score, counts)| hide(score, *counts != 0.0));
            }
        }
        let real = Self::dense::<u8>(self.extras.padding).get(item * self.sizes.keys + keys.start..);
        row.iter_mut().zip(real.unwrap_or_default()).for_each(|(score, &real)| hide(score, real != 0));
        let own = self.keys_of(item, query);
        let [start, end] = [own.start, own.end].map(|key| key.clamp(keys.start, keys.end) - keys.start);
        row[..start].fill(f32::NEG_INFINITY);
        row[end..].fill(f32::NEG_INFINITY);
    }

    /// Makes `factors` what dropout multiplies a tile's weights by; with no dropout it stays empty. The bits are those
    /// of `dropout.cuh`.
    pub fn draw(
        &self,
        factors: &mut Vec<f32>,
        [item, head]: [usize; 2],
        queries: &Range<usize>,
        keys: &Range<usize>,
    ) {
        let &[seed, position] = Self::dense::<u64>(self.extras.generator) else { return };
        let (sizes, kept) = (self.sizes, self.op.keep_scale());
        factors.resize(queries.len() * keys.len(), 0.0);
        simd!(for rows in pieces(queries.clone(), 16) {
            for columns in pieces(keys.clone(), 16) {
                let strip = (item * sizes.heads + head) * sizes.queries.div_ceil(16) + rows.start / 16;
                let square = strip * sizes.keys.div_ceil(16) + columns.start / 16;
                let words = blocks::<32>(seed, position.wrapping_add(3) / 4 + 32 * square as u64);
                for (r, query) in rows.clone().enumerate() {
                    let row =
                        &mut factors[(query - queries.start) * keys.len() + columns.start - keys.start..];
                    for (c, factor) in row[..columns.len()].iter_mut().enumerate() {
                        let bits =
                            words[r / 8 + 2 * (c / 8)][4 * (r % 8) + c % 8 / 2] >> (16 * (c % 2)) & 0xFFFF;
                        *factor = if bits < self.op.dropped { 0.0 } else { kept };
                    }
                }
            }
        });
    }
}

/// Multiplies `values` by `factors`, if there are any.
#[inline(always)]
pub(super) fn multiply(values: &mut [f32], factors: &[f32]) {
    values.iter_mut().zip(factors).for_each(|(value, factor)| *value *= factor);
}
