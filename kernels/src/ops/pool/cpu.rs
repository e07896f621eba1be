//! Pooling on the CPU, with loops that run along the channels.

use super::Pool;
use crate::cpu::{TASK, simd, slice, slice_mut};
use crate::ops::image::cpu::Band;
use crate::{CpuFrame, CpuPlan};

/// The plan for f32 operands.
pub(super) fn plan(op: Pool) -> CpuPlan {
    CpuPlan::new(0, move |frame| {
        // SAFETY: a frame holds the operands of its plan's operation.
        unsafe { if op.backward { backward(&op, frame) } else { forward(&op, frame) } }
        Ok(())
    })
}

/// # Safety
/// The frame holds the operation's operands, with floats as f32.
unsafe fn forward(Pool { sweep, max, .. }: &Pool, frame: &CpuFrame) {
    let channels = sweep.channels;
    // SAFETY: the caller's promise.
    let input: &[f32] = unsafe { slice(frame.inputs[0], sweep.pixels() * channels) };
    frame.for_ranges(sweep.places(), TASK / channels / sweep.taps(), |places| {
        let (first, len) = (places.start * channels, places.len() * channels);
        // SAFETY: each task has its own places of the outputs.
        let output: &mut [f32] = unsafe { slice_mut(frame.outputs[0] + 4 * first, len) };
        if !max {
            output.fill(0.0);
            // Dividing the terms by a power of two is exact, and their sum then cannot overflow.
            let shrink = 1.0 / sweep.taps().next_power_of_two() as f32;
            return simd!({
                sweep.walk(
                    places,
                    #[inline(always)]
                    |place, _, pixel| {
                        let Some(pixel) = pixel else { return };
                        let sums = output[place * channels - first..][..channels].iter_mut();
                        sums.zip(&input[pixel * channels..]).for_each(|(sum, value)| *sum += value * shrink);
                    },
                );
                let count = sweep.taps() as f32 * shrink;
                output.iter_mut().for_each(|sum| *sum /= count);
            });
        }
        // SAFETY: as above.
        let taps: &mut [u16] = unsafe { slice_mut(frame.outputs[1] + 2 * first, len) };
        let mut started = None;
        simd!(sweep.walk(
            places,
            #[inline(always)]
            |place, tap, pixel| {
                let Some(pixel) = pixel else { return };
                let (own, is_first) = (place * channels - first, started.replace(place) != Some(place));
                let best = output[own..][..channels].iter_mut().zip(&mut taps[own..][..channels]);
                for ((best, best_tap), &value) in best.zip(&input[pixel * channels..]) {
                    let wins = is_first | (value > *best) | value.is_nan();
                    (*best, *best_tap) =
                        (if wins { value } else { *best }, if wins { tap as u16 } else { *best_tap });
                }
            }
        ));
    });
}

/// # Safety
/// As for [`forward`].
unsafe fn backward(Pool { sweep, max, .. }: &Pool, frame: &CpuFrame) {
    let (channels, len, count) = (sweep.channels, sweep.places() * sweep.channels, sweep.taps() as f32);
    // SAFETY: the caller's promise.
    let (gradient, taps): (&[f32], Option<&[u16]>) =
        unsafe { (slice(frame.inputs[0], len), max.then(|| slice(frame.inputs[1], len))) };
    let spread = |mut band: Band| {
        simd!(sweep.walk(
            band.places.clone(),
            #[inline(always)]
            |place, tap, pixel| {
                let Some(to) = band.pixel(pixel) else { return };
                let pairs = to.iter_mut().zip(&gradient[place * channels..]);
                match taps {
                    Some(taps) => {
                        pairs.zip(&taps[place * channels..]).for_each(|((to, &gradient), &best)| {
                            *to += if best == tap as u16 { gradient } else { 0.0 }
                        })
                    }
                    None => pairs.for_each(|(to, gradient)| *to += gradient / count),
                }
            }
        ))
    };
    // SAFETY: the caller's promise.
    unsafe { sweep.for_bands(frame, spread) }
}
