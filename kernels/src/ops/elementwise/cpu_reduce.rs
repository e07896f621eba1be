//! Reductions on the CPU. The cut into tasks depends on the sizes alone, so results repeat.

use std::ops::Range;

use super::machine::{BLOCK, Code, Machine, Walk};
use super::nest::Nest;
use super::{Combine, Elementwise};
use crate::cpu::convert::Wide;
use crate::cpu::{TASK, fold, math, simd, slice, slice_mut};
use crate::{CpuPlan, View};

/// A class of values, and the wider type that its partial results are kept in.
pub(super) trait Reducible: Wide + 'static {
    type Total: Copy + Send + Sync;

    fn widen(self) -> Self::Total;
    fn merge(combine: Combine, a: Self::Total, b: Self::Total) -> Self::Total;
    fn fold(combine: Combine, values: &[Self]) -> Self::Total;
    fn finish(combine: Combine, total: Self::Total, count: usize) -> Self;
}

impl Reducible for f32 {
    type Total = f64;

    #[inline(always)]
    fn widen(self) -> f64 {
        self.into()
    }

    #[inline(always)]
    fn merge(combine: Combine, a: f64, b: f64) -> f64 {
        match combine {
            Combine::Sum | Combine::Mean => a + b,
            Combine::Max => math::max(a as f32, b as f32).into(),
            Combine::Min => math::min(a as f32, b as f32).into(),
        }
    }

    #[inline(always)]
    fn fold(combine: Combine, values: &[f32]) -> f64 {
        match combine {
            Combine::Sum | Combine::Mean => match fold(values, 0.0, |x| x, |a, b| a + b) {
                sum if sum.is_finite() => sum.into(),
                // A sum that overflows f32 may still have a mean that does not.
                _ => values.iter().copied().map(f64::from).sum(),
            },
            Combine::Max => fold(values, f32::NEG_INFINITY, |x| x, math::max).into(),
            Combine::Min => fold(values, f32::INFINITY, |x| x, math::min).into(),
        }
    }

    fn finish(combine: Combine, total: f64, count: usize) -> f32 {
        (if combine == Combine::Mean { total / count as f64 } else { total }) as f32
    }
}

impl Reducible for i64 {
    type Total = i64;

    #[inline(always)]
    fn widen(self) -> i64 {
        self
    }

    #[inline(always)]
    fn merge(combine: Combine, a: i64, b: i64) -> i64 {
        match combine {
            Combine::Sum | Combine::Mean => a.wrapping_add(b),
            Combine::Max => a.max(b),
            Combine::Min => a.min(b),
        }
    }

    #[inline(always)]
    fn fold(combine: Combine, values: &[i64]) -> i64 {
        match combine {
            Combine::Sum | Combine::Mean => values.iter().copied().fold(0, i64::wrapping_add),
            Combine::Max => values.iter().copied().fold(i64::MIN, i64::max),
            Combine::Min => values.iter().copied().fold(i64::MAX, i64::min),
        }
    }

    fn finish(_: Combine, total: i64, _: usize) -> i64 {
        total
    }
}

/// A reduction as a matrix of `kept` outputs by `reduced` values, cut into tiles.
struct Tiling {
    code: Code,
    result: u32,
    combine: Combine,
    kept: usize,
    reduced: usize,
    kept_is_inner: bool,
}

impl Tiling {
    /// Merges the values of one tile into `totals`, which has one entry for each of `outputs`.
    #[inline(always)]
    unsafe fn reduce<T: Reducible>(
        &self,
        inputs: &[usize],
        outputs: Range<usize>,
        part: Range<usize>,
        totals: &mut [T::Total],
    ) {
        let (rows, columns, row_len) =
            if self.kept_is_inner { (part, outputs, self.kept) } else { (outputs, part, self.reduced) };
        // Whole rows follow one another, so that short ones can share a block.
        let (spans, span) =
            if columns.len() == row_len { (1, rows.len() * row_len) } else { (rows.len(), columns.len()) };
        let mut machine = Machine::new(&self.code, inputs);
        let (mut row, mut column) = (0, 0);
        for first in (0..spans).map(|index| (rows.start + index) * row_len + columns.start) {
            for start in (first..first + span).step_by(BLOCK) {
                let len = BLOCK.min(first + span - start);
                // SAFETY: the block is inside the nest, and `T` is the result's class.
                let mut values = unsafe {
                    machine.evaluate(start, len);
                    machine.value::<T>(self.result, len)
                };
                while !values.is_empty() {
                    let piece;
                    (piece, values) = values.split_at(values.len().min(columns.len() - column));
                    if self.kept_is_inner {
                        let pairs = totals[column..].iter_mut().zip(piece);
                        // With the choice inside it, the loop would not vectorise.
                        match self.combine {
                            Combine::Sum | Combine::Mean => pairs.for_each(|(total, value)| {
                                *total = T::merge(Combine::Sum, *total, value.widen())
                            }),
                            other => pairs
                                .for_each(|(total, value)| *total = T::merge(other, *total, value.widen())),
                        }
                    } else {
                        totals[row] = T::merge(self.combine, totals[row], T::fold(self.combine, piece));
                    }
                    column += piece.len();
                    if column == columns.len() {
                        (row, column) = (row + 1, 0);
                    }
                }
            }
        }
    }
}

pub(super) fn plan<T: Reducible>(
    op: &Elementwise,
    nest: &Nest,
    inputs: &[View],
    combine: Combine,
) -> CpuPlan {
    let (kept, reduced, kept_is_inner) = (nest.kept_len(), nest.reduced_len(), nest.kept_is_inner);
    let (kept_axes, reduced_axes) = (0..nest.kept, nest.kept..nest.sizes.len());
    let output = Walk::new(nest, nest.operands - 1, kept_axes.clone());
    let axes: Vec<_> =
        if kept_is_inner { reduced_axes.chain(kept_axes) } else { kept_axes.chain(reduced_axes) }.collect();
    let (result, dtype) = op.results[0];
    let tiling =
        Tiling { code: Code::new(op, nest, inputs, &axes), result, combine, kept, reduced, kept_is_inner };

    // Outputs of a tile; then enough parts of the reduced axis to give every core work.
    let width = if kept_is_inner { 4 * BLOCK } else { TASK / reduced.max(1) }.clamp(1, kept.max(1));
    let tiles = kept.div_ceil(width);
    let parts = (width * reduced / TASK).clamp(1, 256usize.div_ceil(tiles.max(1)));
    let part_len = reduced.div_ceil(parts);

    CpuPlan::new(parts * kept * size_of::<T::Total>(), move |frame| {
        let totals_at =
            |part: usize, output: usize| frame.workspace + (part * kept + output) * size_of::<T::Total>();
        frame.for_each(parts * tiles, |task| {
            let (part, first) = (task / tiles, task % tiles * width);
            let outputs = first..kept.min(first + width);
            let values = reduced.min(part * part_len)..reduced.min((part + 1) * part_len);
            // SAFETY: each task has its own totals, and its tile is inside the nest.
            unsafe {
                let totals = slice_mut(totals_at(part, first), outputs.len());
                totals.fill(T::fold(combine, &[]));
                simd!(tiling.reduce::<T>(frame.inputs, outputs, values, totals));
            }
        });
        frame.for_ranges(kept, TASK / parts, |outputs| {
            // SAFETY: the tasks above have ended, and each of these has its own outputs.
            unsafe {
                let totals = slice_mut::<T::Total>(totals_at(0, outputs.start), outputs.len());
                for part in 1..parts {
                    for (total, &other) in
                        totals.iter_mut().zip(slice(totals_at(part, outputs.start), outputs.len()))
                    {
                        *total = T::merge(combine, *total, other);
                    }
                }
                let values: Vec<T> = totals.iter().map(|&total| T::finish(combine, total, reduced)).collect();
                output.store(dtype, frame.outputs[0], outputs.start, &values);
            }
        });
        Ok(())
    })
}
