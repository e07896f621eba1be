//! Softmax and cross-entropy on the CPU.

use hotloop_hl::{Result, error};

use super::{BAD, BAD_LABEL, CrossEntropy, IGNORED, Targets};
use crate::cpu::convert::Floats;
use crate::cpu::{TASK, fold, math, simd, slice, slice_mut, sum};
use crate::{CpuPlan, View};

/// What to subtract from a row: its maximum, or a finite number if it is all -inf.
#[inline(always)]
fn shift(row: &[f32]) -> f32 {
    fold(row, f32::MIN, |x| x, |a, b| if b > a { b } else { a })
}

/// `x - shift`, but 0 where both are +inf, so that such elements share all the weight.
#[inline(always)]
fn shifted(x: f32, shift: f32) -> f32 {
    if x == shift { 0.0 } else { x - shift }
}

/// Returns the sum of `out`, or 1 for a row that is all -inf.
#[inline(always)]
fn exponentials(row: &[f32], shift: f32, out: &mut [f32]) -> f32 {
    for (out, &x) in out.iter_mut().zip(row) {
        *out = math::exp(shifted(x, shift));
    }
    let total = sum(out, |x| x);
    if total == 0.0 { 1.0 } else { total }
}

pub(super) fn softmax(log: bool, input: &View) -> Result<CpuPlan> {
    let (dtype, [rows, width]) = (input.dtype(), input.dims()?);
    Ok(CpuPlan::new(0, move |frame| {
        let (from, to) = (Floats::new(dtype, frame.inputs[0]), Floats::new(dtype, frame.outputs[0]));
        frame.for_ranges(rows, TASK / width, |range| {
            let (mut spare, mut out) = (vec![0.0; width], vec![0.0; width]);
            simd!(for start in range.map(|row| row * width) {
                // SAFETY: the row is inside the input.
                let row = unsafe { from.read(start, &mut spare) };
                let shift = shift(row);
                let total = exponentials(row, shift, &mut out);
                if log {
                    let log_total = total.ln();
                    out.iter_mut().zip(row).for_each(|(out, &x)| *out = shifted(x, shift) - log_total);
                } else {
                    out.iter_mut().for_each(|out| *out *= 1.0 / total);
                }
                // SAFETY: each task has its own rows of the output.
                unsafe { to.write(start, &out) };
            });
        });
        Ok(())
    }))
}

pub(super) fn targets(Targets { classes, ignore }: Targets, rows: usize) -> CpuPlan {
    CpuPlan::new(0, move |frame| {
        // SAFETY: these are the input and the outputs.
        let (labels, targets, count) = unsafe {
            (
                slice::<i64>(frame.inputs[0], rows),
                slice_mut(frame.outputs[0], rows),
                slice_mut(frame.outputs[1], 1),
            )
        };
        for (target, &label) in targets.iter_mut().zip(labels) {
            let checked = if (label as usize) < classes { label } else { BAD };
            *target = if Some(label) == ignore { IGNORED } else { checked };
        }
        count[0] = targets.iter().filter(|&&target| target != IGNORED).count() as f32;
        match targets.iter().position(|&target| target == BAD) {
            Some(row) => Err(error!(Data, "{BAD_LABEL}").filled(&[row as i64, labels[row], classes as i64])),
            None => Ok(()),
        }
    })
}

pub(super) fn cross_entropy(op: CrossEntropy, inputs: &[View]) -> Result<CpuPlan> {
    let (dtype, [rows, classes]) = (inputs[0].dtype(), inputs[0].dims()?);
    let (share_stride, other) =
        (inputs.get(2).map(|shares| shares.strides()[0]), op.smoothing / classes as f32);
    Ok(CpuPlan::new(0, move |frame| {
        let logits = Floats::new(dtype, frame.inputs[0]);
        // SAFETY: there is a target for each row.
        let targets = unsafe { slice::<i64>(frame.inputs[1], rows) };
        frame.for_ranges(rows, TASK / classes, |range| {
            let (mut spare, mut slopes) = (vec![0.0; classes], vec![0.0; classes]);
            simd!(for index in range {
                // SAFETY: the row is inside the input.
                let (row, target) = (unsafe { logits.read(index * classes, &mut spare) }, targets[index]);
                let shift = shift(row);
                let total = exponentials(row, shift, &mut slopes);
                let loss = match row.get(target as usize) {
                    _ if target == IGNORED => 0.0,
                    None => f32::NAN,
                    Some(&chosen) if op.smoothing == 0.0 => total.ln() - shifted(chosen, shift),
                    Some(&chosen) => {
                        // A share of 0 counts for nothing, even against an infinite distance.
                        let own = if op.smoothing == 1.0 { 0.0 } else { shifted(chosen, shift) };
                        total.ln() - ((1.0 - op.smoothing) * own + sum(row, |x| other * shifted(x, shift)))
                    }
                };
                // SAFETY: each task has its own rows of the outputs.
                unsafe { slice_mut(frame.outputs[0] + 4 * index, 1)[0] = loss };
                let Some(stride) = share_stride else { continue };
                // SAFETY: there is a share for each row.
                let share = unsafe { slice::<f32>(frame.inputs[2] + 4 * index * stride, 1)[0] };
                slopes.iter_mut().for_each(|slope| *slope = *slope * (1.0 / total) - other);
                slopes.get_mut(target as usize).into_iter().for_each(|slope| *slope -= 1.0 - op.smoothing);
                slopes
                    .iter_mut()
                    .for_each(|slope| *slope = if target == IGNORED { 0.0 } else { *slope * share });
                // SAFETY: as for the loss.
                unsafe { Floats::new(dtype, frame.outputs[1]).write(index * classes, &slopes) };
            });
        });
        Ok(())
    }))
}
