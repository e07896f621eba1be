//! Batch normalisation's statistics on the CPU, for f32. Each part of the rows is summed in f64 by one task.

use std::ops::Range;

use super::{Statistics, rows_and_channels};
use crate::cpu::{TASK, simd, slice, slice_mut};
use crate::{CpuFrame, CpuPlan, View};

/// The cut of the rows into parts, each of which has two sums for each channel in the workspace.
#[derive(Clone, Copy)]
struct Parts {
    rows: usize,
    channels: usize,
    rows_each: usize,
}

impl Parts {
    fn of(images: &View) -> Parts {
        let [rows, channels] = rows_and_channels(images);
        Parts { rows, channels, rows_each: (TASK / channels).max(rows.div_ceil(256)).max(64) }
    }

    fn len(self) -> usize {
        self.rows.div_ceil(self.rows_each) * 2 * self.channels
    }

    /// Lets `task` add each part's range of elements to its two rows of zeros. Returns each part's number of
    /// rows and its sums.
    ///
    /// # Safety
    /// The frame's workspace holds [`len`](Self::len) f64s.
    unsafe fn sum<'a>(
        self,
        frame: &'a CpuFrame,
        task: impl Fn(Range<usize>, &mut [f64], &mut [f64]) + Send + Sync,
    ) -> impl Iterator<Item = (f64, (&'a [f64], &'a [f64]))> + Clone {
        let Parts { rows, channels, rows_each } = self;
        frame.for_ranges(rows, rows_each, |own| {
            // SAFETY: each task has its own part of the workspace.
            let sums =
                unsafe { slice_mut(frame.workspace + 16 * channels * (own.start / rows_each), 2 * channels) };
            sums.fill(0.0);
            let (first, second) = sums.split_at_mut(channels);
            task(own.start * channels..own.end * channels, first, second);
        });
        // SAFETY: all parts are written.
        let sums = unsafe { slice::<f64>(frame.workspace, self.len()) }.chunks(2 * channels);
        sums.enumerate()
            .map(move |(part, sums)| (rows_each.min(rows - part * rows_each) as f64, sums.split_at(channels)))
    }
}

pub(super) fn statistics(Statistics { epsilon, momentum }: Statistics, images: &View) -> CpuPlan {
    let parts @ Parts { rows, channels, .. } = Parts::of(images);
    // SAFETY: a frame holds the views that its plan was made for, and each vector is a different one.
    CpuPlan::new(8 * parts.len(), move |frame| unsafe {
        let (images, weight) =
            (slice::<f32>(frame.inputs[0], rows * channels), slice::<f32>(frame.inputs[1], channels));
        let sums = parts.sum(frame, |range, means, squares| {
            let rows = images[range].chunks_exact(channels);
            simd!({
                for row in rows.clone() {
                    means.iter_mut().zip(row).for_each(|(sum, &x)| *sum += f64::from(x));
                }
                means.iter_mut().for_each(|sum| *sum /= rows.len() as f64);
                for row in rows {
                    for ((sum, mean), &x) in squares.iter_mut().zip(&*means).zip(row) {
                        *sum += (f64::from(x) - mean) * (f64::from(x) - mean);
                    }
                }
            })
        });
        let vector = |address| slice_mut::<f32>(address, channels);
        let [means, inverses, scales, running_means, running_variances] =
            [0, 1, 2, 3, 4].map(|output| vector(frame.outputs[output]));
        running_means.copy_from_slice(slice(frame.inputs[2], channels));
        running_variances.copy_from_slice(slice(frame.inputs[3], channels));
        for c in 0..channels {
            let mean = sums.clone().map(|(count, (means, _))| count * means[c]).sum::<f64>() / rows as f64;
            let around =
                sums.clone().map(|(count, (means, squares))| squares[c] + count * (means[c] - mean).powi(2));
            let squares: f64 = around.sum();
            let (inverse, unbiased) = (
                1.0 / (squares / rows as f64 + f64::from(epsilon)).sqrt(),
                (squares / (rows - 1) as f64) as f32,
            );
            (means[c], inverses[c], scales[c]) = (mean as f32, inverse as f32, inverse as f32 * weight[c]);
            if unbiased.is_finite() {
                running_means[c] = (1.0 - momentum) * running_means[c] + momentum * means[c];
                running_variances[c] = (1.0 - momentum) * running_variances[c] + momentum * unbiased;
            }
        }
        Ok(())
    })
}
