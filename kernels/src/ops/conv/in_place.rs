//! Convolution on the CPU with no unfolding: the matmul reads each tap's channels where they lie.
//!
//! At stride 1 the input's gradient is a convolution too: of the output's gradient, with the taps reversed.

use super::{Convolution, Pass};
use crate::CpuPlan;
use crate::cpu::slice;
use crate::ops::image::{Sweep, Window};
use crate::ops::matmul::Matrix;
use crate::ops::matmul::panels::{Panels, ROWS, Rows};

/// With fewer channels than this in a group, on either side, a tap is too little work or the vectors are half empty.
const FEWEST_CHANNELS: usize = 8;
/// The places of a task.
const PLACES: usize = 32 * ROWS;

/// The sweep over the images that `op` reads, if it can be run this way.
fn sweep_of(op: &Convolution) -> Option<Sweep> {
    let Sweep { window, input, output, .. } = op.sweep;
    let back =
        |axis: usize| ((window.size[axis] - 1) * window.dilation[axis]).checked_sub(window.padding[axis]);
    match op.pass {
        _ if op.group_channels().min(op.group_filters()) < FEWEST_CHANNELS => None,
        Pass::Output => Some(op.sweep),
        Pass::Input if window.stride == [1; 2] => {
            let window = Window { padding: [back(0)?, back(1)?], ..window };
            Some(Sweep { window, channels: op.filters, input: output, output: input, ..op.sweep })
        }
        _ => None,
    }
}

/// The `[taps * filters, channels]` weights of each group, with the taps in reverse order.
fn reversed(op: &Convolution, weight: &[f32]) -> Vec<f32> {
    let mut result = Vec::with_capacity(weight.len());
    for group in weight.chunks_exact(op.group_filters() * op.filter_len()) {
        for tap in (0..op.sweep.taps()).rev() {
            for filter in group.chunks_exact(op.filter_len()) {
                result.extend_from_slice(&filter[tap * op.group_channels()..][..op.group_channels()]);
            }
        }
    }
    result
}

/// The plan for f32 operands, or none if `op` must be unfolded.
pub(super) fn plan(op: Convolution) -> Option<CpuPlan> {
    let (sweep, is_forward) = (sweep_of(&op)?, op.pass == Pass::Output);
    let (taps, read) = (sweep.taps(), sweep.channels / op.groups);
    let (depth, written) = (taps * read, if is_forward { op.group_filters() } else { op.group_channels() });
    let (bytes, zeros) = (Panels::bytes([depth, written]), vec![0.0f32; read]);
    Some(CpuPlan::new(op.groups * bytes, move |frame| {
        let [images, weight] = [!is_forward, is_forward].map(|second| frame.inputs[usize::from(second)]);
        // SAFETY: the frame holds the weights.
        let reversed =
            (!is_forward).then(|| reversed(&op, unsafe { slice(weight, op.groups * depth * written) }));
        let groups = Vec::from_iter((0..op.groups).map(|group| {
            let matrix = match &reversed {
                Some(all) => Matrix::rows(all.as_ptr() as usize, written).corner(group * depth, 0),
                None => Matrix::rows(weight, depth).corner(group * written, 0).transposed(),
            };
            // SAFETY: the workspace has a part for each group.
            unsafe { Panels::pack(Some(frame), matrix, [depth, written], frame.workspace + group * bytes) }
        }));
        frame.for_ranges(sweep.places(), PLACES, |places| {
            let mut table = vec![0; places.len() * taps];
            for (group, panels) in groups.iter().enumerate() {
                sweep.walk(places.clone(), |place, tap, pixel| {
                    let address = pixel.map(|pixel| images + 4 * (pixel * sweep.channels + group * read));
                    table[(place - places.start) * taps + tap] = address.unwrap_or(zeros.as_ptr() as usize);
                });
                let out =
                    Matrix::rows(frame.outputs[0], op.groups * written).corner(places.start, group * written);
                // SAFETY: each run is a group's channels of a pixel, or zeros, and each task has its own places.
                unsafe {
                    panels.multiply(Rows::Scattered { table: &table, runs: taps }, places.len(), out, false)
                };
            }
        });
        Ok(())
    }))
}
