//! Group norm on the CPU, for f32. Each sample is a task, and sums are f64.

use super::GroupNorm;
use crate::CpuPlan;
use crate::cpu::{slice, slice_mut};

/// For each channel, the sum of `term(element, channel)` over a sample's pixels.
fn channel_sums([pixels, channels]: [usize; 2], term: impl Fn(usize, usize) -> f64) -> Vec<f64> {
    let mut sums = vec![0.0; channels];
    for first in (0..pixels).map(|pixel| pixel * channels) {
        sums.iter_mut().enumerate().for_each(|(c, sum)| *sum += term(first + c, c));
    }
    sums
}

/// For each channel, the mean over its group, from the channels' sums.
fn group_means(sums: impl IntoIterator<Item = f64>, group: usize, pixels: usize) -> Vec<f64> {
    let mut means = Vec::from_iter(sums);
    for own in means.chunks_mut(group) {
        own.fill(own.iter().sum::<f64>() / (group * pixels) as f64);
    }
    means
}

fn fill(result: &mut [f32], channels: usize, value: impl Fn(usize, usize) -> f64) {
    for (pixel, row) in result.chunks_mut(channels).enumerate() {
        row.iter_mut().enumerate().for_each(|(c, own)| *own = value(pixel * channels + c, c) as f32);
    }
}

pub(super) fn plan(op: GroupNorm, [samples, pixels, channels]: [usize; 3]) -> CpuPlan {
    let (len, sizes, groups, group) =
        (pixels * channels, [pixels, channels], op.groups, channels / op.groups);
    CpuPlan::new(0, move |frame| {
        // SAFETY: a frame holds the views that its plan was made for, and each task writes its own sample.
        frame.for_each(samples, |sample| unsafe {
            let read = |input: usize, len: usize| slice::<f32>(frame.inputs[input] + 4 * sample * len, len);
            let write =
                |output: usize, len: usize| slice_mut::<f32>(frame.outputs[output] + 4 * sample * len, len);
            let (x, weight) = (read(0, len), slice::<f32>(frame.inputs[1], channels));
            if op.is_gradient {
                let (slope, statistics) = (read(2, len), read(3, 2 * groups));
                let [means, scales] = [0, 1].map(|which| {
                    Vec::from_iter((0..channels).map(|c| f64::from(statistics[c / group * 2 + which])))
                });
                let normed = |at: usize, c: usize| (f64::from(x[at]) - means[c]) * scales[c];
                let sums = [
                    channel_sums(sizes, |at, _| slope[at].into()),
                    channel_sums(sizes, |at, c| f64::from(slope[at]) * normed(at, c)),
                ];
                write(1, 2 * channels).iter_mut().zip(sums.concat()).for_each(|(to, sum)| *to = sum as f32);
                let [mean, along] = sums.map(|own| {
                    group_means(
                        own.iter().zip(weight).map(|(sum, &weight)| sum * f64::from(weight)),
                        group,
                        pixels,
                    )
                });
                fill(write(0, len), channels, |at, c| {
                    (f64::from(slope[at]) * f64::from(weight[c]) - mean[c] - normed(at, c) * along[c])
                        * scales[c]
                });
            } else {
                let means = group_means(channel_sums(sizes, |at, _| x[at].into()), group, pixels);
                let gap = |at: usize, c: usize| f64::from(x[at]) - means[c];
                let mut scales = group_means(channel_sums(sizes, |at, c| gap(at, c).powi(2)), group, pixels);
                scales.iter_mut().for_each(|own| *own = (*own + f64::from(op.epsilon)).sqrt().recip());
                for (pair, c) in write(1, 2 * groups).chunks_mut(2).zip((0..).step_by(group)) {
                    pair.copy_from_slice(&[means[c] as f32, scales[c] as f32]);
                }
                let bias = slice::<f32>(frame.inputs[2], channels);
                fill(write(0, len), channels, |at, c| {
                    gap(at, c) * scales[c] * f64::from(weight[c]) + f64::from(bias[c])
                });
            }
        });
        Ok(())
    })
}
