//! Softmax and cross-entropy on the CPU.

use hotloop_hl::{Result, error};

use super::{BAD_LABEL, CrossEntropy};
use crate::cpu::convert::Floats;
use crate::cpu::{TASK, fold, math, simd, slice, slice_mut, sum};
use crate::{CpuPlan, View};

/// What to subtract from a row: its maximum, or 0 if it is all -inf.
#[inline(always)]
pub(crate) fn shift(row: &[f32]) -> f32 {
    let max = fold(row, f32::NEG_INFINITY, |x| x, |a, b| if b > a { b } else { a });
    if max == f32::NEG_INFINITY { 0.0 } else { max }
}

#[inline(always)]
fn exponentials(row: &[f32], shift: f32, out: &mut [f32]) -> f32 {
    for (out, &x) in out.iter_mut().zip(row) {
        *out = math::exp(x - shift);
    }
    sum(out, |x| x)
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
                let total = if total == 0.0 { 1.0 } else { total };
                if log {
                    let log_total = total.ln();
                    out.iter_mut().zip(row).for_each(|(out, &x)| *out = x - shift - log_total);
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

pub(super) fn cross_entropy(op: CrossEntropy, logits: &View) -> Result<CpuPlan> {
    let (dtype, [rows, classes]) = (logits.dtype(), logits.dims()?);
    Ok(CpuPlan::new(0, move |frame| {
        let logits = Floats::new(dtype, frame.inputs[0]);
        // SAFETY: there is a label for each row.
        let labels = unsafe { slice::<i64>(frame.inputs[1], rows) };
        frame.for_ranges(rows, TASK / classes, |range| {
            let (mut spare, mut scratch) = (vec![0.0; classes], vec![0.0; classes]);
            simd!(for index in range {
                // SAFETY: the row is inside the input.
                let row = unsafe { logits.read(index * classes, &mut spare) };
                let shift = shift(row);
                let log_total = exponentials(row, shift, &mut scratch).ln();
                let loss = match row.get(labels[index] as usize) {
                    _ if Some(labels[index]) == op.ignore => 0.0,
                    None => f32::NAN,
                    Some(&chosen) if op.smoothing == 0.0 => shift - chosen + log_total,
                    Some(&chosen) => {
                        let spread = sum(row, |x| shift - x) / classes as f32;
                        (1.0 - op.smoothing) * (shift - chosen) + op.smoothing * spread + log_total
                    }
                };
                // SAFETY: each task has its own rows of these outputs.
                unsafe {
                    slice_mut(frame.outputs[0] + 4 * index, 1)[0] = loss;
                    slice_mut(frame.outputs[1] + 8 * index, 1)[0] = [shift, log_total];
                }
            });
        });

        let counted = || labels.iter().enumerate().filter(|(_, label)| Some(**label) != op.ignore);
        let count = counted().count() as f32;
        // SAFETY: the tasks have written the losses, and the last two outputs are scalars.
        unsafe {
            slice_mut(frame.outputs[2], 1)[0] = sum(slice(frame.outputs[0], rows), |x| x) / count.max(1.0);
            slice_mut(frame.outputs[3], 1)[0] = count;
        }
        match counted().find(|(_, label)| **label as usize >= classes) {
            Some((row, &label)) => {
                Err(error!(Data, "{BAD_LABEL}").filled(&[row as i64, label, classes as i64]))
            }
            None => Ok(()),
        }
    }))
}
