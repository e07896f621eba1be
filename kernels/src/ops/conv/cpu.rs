//! Convolution on the CPU by unfolding. Each task unfolds a cache-sized run of the window's places into
//! the rows of a matrix, and multiplies on its own thread. The cut depends on the sizes alone, so results repeat.

use std::ops::Range;

use super::{Convolution, Pass};
use crate::cpu::{TASK, add, pieces, simd, slice, slice_mut};
use crate::ops::image::cpu::Band;
use crate::ops::matmul::Matrix;
use crate::ops::matmul::cpu::multiply;
use crate::{CpuFrame, CpuPlan};

/// The fewest channels that are worth copying as a run.
const LONG_RUN: usize = 8;

/// The plan for f32 operands.
pub(super) fn plan(op: Convolution) -> CpuPlan {
    let workspace = if op.pass == Pass::Weight { 4 * op.parts() * op.filters * op.filter_len() } else { 0 };
    CpuPlan::new(workspace, move |frame| {
        // SAFETY: a frame holds the operands of its plan's pass.
        unsafe {
            match op.pass {
                Pass::Output => op.output(frame),
                Pass::Input => op.input_gradient(frame),
                Pass::Weight => op.weight_gradient(frame),
            }
        }
        Ok(())
    })
}

impl Convolution {
    /// The places that are unfolded at a time: 256 KiB of them, but enough to pay for packing the filters.
    fn run_len(&self) -> usize {
        ((1 << 16) / self.filter_len()).clamp(64, 1024).min(self.sweep.places())
    }

    /// How many tasks each sum a weight gradient of their own.
    fn parts(&self) -> usize {
        let affordable = ((1 << 22) / (self.filters * self.filter_len())).clamp(16, 64);
        self.sweep.places().div_ceil(self.run_len()).min(affordable)
    }

    /// Whether each filter reads one channel of its own, which leaves a matmul nothing to reuse.
    fn is_depthwise(&self) -> bool {
        self.groups > 1 && self.group_channels() == 1 && self.group_filters() == 1
    }

    /// The `[filters, filter_len]` weights of `group`.
    fn filters_of(&self, weight: usize, group: usize) -> Matrix {
        Matrix::rows(weight + 4 * group * self.group_filters() * self.filter_len(), self.filter_len())
    }

    /// The `[places, filters]` outputs of `group`, from `place` on.
    fn outputs_of(&self, output: usize, place: usize, group: usize) -> Matrix {
        Matrix::rows(output + 4 * (place * self.filters + group * self.group_filters()), self.filters)
    }

    /// The `[places, filter_len]` matrix of what the filters of `group` read, in `spare` unless the input is one.
    fn unfold(&self, input: &[f32], places: Range<usize>, group: usize, spare: &mut Vec<f32>) -> Matrix {
        let (channels, own, len) = (self.sweep.channels, self.group_channels(), self.filter_len());
        let (window, input) = (self.sweep.window, &input[group * own..]);
        if (window.size, window.stride, window.padding) == ([1; 2], [1; 2], [0; 2]) {
            return Matrix::rows(input[places.start * channels..].as_ptr() as usize, channels);
        }
        spare.resize(places.len() * len, 0.0);
        if own < LONG_RUN {
            self.unfold_by_tap(input, places.clone(), spare);
            return Matrix::rows(spare.as_ptr() as usize, places.len()).transposed();
        }
        let mut runs = spare.chunks_exact_mut(own);
        self.sweep.walk(places, |_, _, pixel| match (runs.next(), pixel) {
            (Some(run), Some(pixel)) => run.copy_from_slice(&input[pixel * channels..][..own]),
            (run, _) => run.unwrap_or_default().fill(0.0),
        });
        Matrix::rows(spare.as_ptr() as usize, len)
    }

    /// Fills `to` with the transpose of that matrix, so that loops run along an image's lines and not its few channels.
    fn unfold_by_tap(&self, input: &[f32], places: Range<usize>, to: &mut [f32]) {
        let (sweep, own) = (&self.sweep, self.group_channels());
        let ([down, across], wide, step) =
            (sweep.output, sweep.window.size[1], sweep.window.stride[1] * sweep.channels);
        to.fill(0.0);
        for (index, to) in to.chunks_exact_mut(places.len()).enumerate() {
            let (row, column, channel) = (index / own / wide, index / own % wide, index % own);
            let source = |x: usize| sweep.source(1, x, column);
            let Some((left, origin)) = (0..across).find_map(|x| Some((x, source(x)?))) else { continue };
            let right = (left..across).rfind(|&x| source(x).is_some()).unwrap_or(left) + 1;
            for line in places.start / across..places.end.div_ceil(across) {
                let first = line * across + left;
                let inside = first.max(places.start)..(line * across + right).min(places.end);
                let Some(y) = sweep.source(0, line % down, row).filter(|_| !inside.is_empty()) else {
                    continue;
                };
                let pixel = (line / down * sweep.input[0] + y) * sweep.input[1] + origin;
                let from = &input[pixel * sweep.channels + (inside.start - first) * step + channel..];
                let to = &mut to[inside.start - places.start..][..inside.len()];
                match step {
                    1 => to.copy_from_slice(&from[..to.len()]),
                    _ => to.iter_mut().zip(from.iter().step_by(step)).for_each(|(to, from)| *to = *from),
                }
            }
        }
    }

    /// Depthwise weights as `[taps, channels]`, so that loops run along the channels.
    ///
    /// # Safety
    /// `weight` holds the weights.
    unsafe fn by_tap(&self, weight: usize) -> Vec<f32> {
        let (taps, channels) = (self.sweep.taps(), self.filters);
        // SAFETY: the caller's promise.
        let weight: &[f32] = unsafe { slice(weight, taps * channels) };
        (0..taps * channels).map(|index| weight[index % channels * taps + index / channels]).collect()
    }

    /// # Safety
    /// The frame holds this pass's operands as f32.
    unsafe fn output(&self, frame: &CpuFrame) {
        let (sweep, channels) = (&self.sweep, self.sweep.channels);
        // SAFETY: the caller's promise.
        let (input, by_tap) = unsafe {
            let by_tap = self.is_depthwise().then(|| self.by_tap(frame.inputs[1]));
            (slice(frame.inputs[0], sweep.pixels() * channels), by_tap)
        };
        frame.for_ranges(sweep.places(), self.run_len(), |places| {
            if let Some(by_tap) = &by_tap {
                let (first, address) =
                    (places.start, self.outputs_of(frame.outputs[0], places.start, 0).address);
                // SAFETY: each task has its own places of the output.
                let output = unsafe { slice_mut(address, places.len() * channels) };
                output.fill(0.0);
                return simd!(sweep.walk(
                    places,
                    #[inline(always)]
                    |place, tap, pixel| {
                        let Some(pixel) = pixel else { return };
                        let to = &mut output[(place - first) * channels..][..channels];
                        add_products(to, &input[pixel * channels..], &by_tap[tap * channels..]);
                    }
                ));
            }
            let (sizes, mut spare) = ([places.len(), self.group_filters(), self.filter_len()], Vec::new());
            for group in 0..self.groups {
                let unfolded = self.unfold(input, places.clone(), group, &mut spare);
                let filters = self.filters_of(frame.inputs[1], group).transposed();
                let output = self.outputs_of(frame.outputs[0], places.start, group);
                // SAFETY: each task has its own places of the output.
                unsafe { multiply(sizes, output, false, unfolded, filters, false) };
            }
        });
    }

    /// # Safety
    /// As for [`output`](Self::output).
    unsafe fn input_gradient(&self, frame: &CpuFrame) {
        let (sweep, own, len) = (&self.sweep, self.group_channels(), self.filter_len());
        if self.is_depthwise() {
            let channels = self.filters;
            // SAFETY: the caller's promise.
            return unsafe {
                let (by_tap, gradient) =
                    (self.by_tap(frame.inputs[0]), slice(frame.inputs[1], sweep.places() * channels));
                sweep.for_bands(frame, |mut band| {
                    simd!(sweep.walk(
                        band.places.clone(),
                        #[inline(always)]
                        |place, tap, pixel| {
                            let Some(to) = band.pixel(pixel) else { return };
                            add_products(to, &gradient[place * channels..], &by_tap[tap * channels..]);
                        }
                    ))
                })
            };
        }
        let fold = |mut band: Band| {
            let mut unfolded = vec![0.0; self.run_len().min(band.places.len()) * len];
            for places in pieces(band.places.clone(), self.run_len()) {
                for group in 0..self.groups {
                    let (sizes, first) = ([places.len(), len, self.group_filters()], places.start);
                    let gradient = self.outputs_of(frame.inputs[1], first, group);
                    let to = Matrix::rows(unfolded.as_mut_ptr() as usize, len);
                    // SAFETY: the product goes to this task's own vector.
                    unsafe {
                        multiply(sizes, to, false, gradient, self.filters_of(frame.inputs[0], group), false)
                    };
                    simd!(sweep.walk(
                        places.clone(),
                        #[inline(always)]
                        |place, tap, pixel| {
                            let Some(to) = band.pixel(pixel) else { return };
                            add(
                                &mut to[group * own..][..own],
                                &unfolded[(place - first) * len + tap * own..],
                            );
                        }
                    ));
                }
            }
        };
        // SAFETY: the caller's promise.
        unsafe { sweep.for_bands(frame, fold) }
    }

    /// # Safety
    /// As for [`output`](Self::output), with the plan's workspace.
    unsafe fn weight_gradient(&self, frame: &CpuFrame) {
        let (sweep, channels, len) = (&self.sweep, self.sweep.channels, self.filters * self.filter_len());
        // SAFETY: the caller's promise.
        let (input, gradient) = unsafe {
            (
                slice(frame.inputs[0], sweep.pixels() * channels),
                slice(frame.inputs[1], sweep.places() * self.filters),
            )
        };
        let part_len = sweep.places().div_ceil(self.parts());
        let part_at = |part: usize| frame.workspace + 4 * part * len;
        frame.for_ranges(sweep.places(), part_len, |part| {
            let (sums, mut spare) = (part_at(part.start / part_len), Vec::new());
            // SAFETY: each task has its own part of the workspace.
            let own_sums = || unsafe { slice_mut::<f32>(sums, len) };
            own_sums().fill(0.0);
            for places in pieces(part, self.run_len()) {
                if self.is_depthwise() {
                    let (taps, mut by_tap) = (sweep.taps(), vec![0.0; len]);
                    simd!(sweep.walk(
                        places,
                        #[inline(always)]
                        |place, tap, pixel| {
                            let Some(pixel) = pixel else { return };
                            let to = &mut by_tap[tap * channels..][..channels];
                            add_products(to, &input[pixel * channels..], &gradient[place * channels..]);
                        }
                    ));
                    for (index, sum) in own_sums().iter_mut().enumerate() {
                        *sum += by_tap[index % taps * channels + index / taps];
                    }
                    continue;
                }
                for group in 0..self.groups {
                    let sizes = [self.group_filters(), self.filter_len(), places.len()];
                    let gradient = self.outputs_of(frame.inputs[1], places.start, group).transposed();
                    let unfolded = self.unfold(input, places.clone(), group, &mut spare);
                    // SAFETY: as above.
                    unsafe { multiply(sizes, self.filters_of(sums, group), true, gradient, unfolded, false) };
                }
            }
        });
        let parts = sweep.places().div_ceil(part_len);
        // SAFETY: those parts were written above, and each task has its own range of the output.
        frame.for_ranges(len, TASK / parts, |range| unsafe {
            let total = slice_mut(frame.outputs[0] + 4 * range.start, range.len());
            total.fill(0.0);
            (0..parts).for_each(|part| add(total, slice(part_at(part) + 4 * range.start, range.len())));
        });
    }
}

#[inline(always)]
fn add_products(to: &mut [f32], a: &[f32], b: &[f32]) {
    to.iter_mut().zip(a).zip(b).for_each(|((to, a), b)| *to += a * b);
}
