//! Cross-entropy on the CPU.

use hotloop_hl::Result;

use super::{Addresses, CrossEntropy};
use crate::cpu::convert::Floats;
use crate::cpu::{TASK, fold, math, simd, slice, slice_mut, sum};
use crate::ops::indices::IGNORED;
use crate::{CpuPlan, Frame, View};

/// `x - shift`, but 0 where both are +inf, so that such elements share all the weight.
#[inline(always)]
fn shifted(x: f32, shift: f32) -> f32 {
    if x == shift { 0.0 } else { x - shift }
}

pub(super) fn plan(op: CrossEntropy, inputs: &[View], find: fn(&Frame) -> Addresses) -> Result<CpuPlan> {
    let (dtype, [rows, classes]) = (inputs[0].dtype(), inputs[0].dims()?);
    let (share_stride, other) =
        (inputs.get(2).map(|shares| shares.strides()[0]), op.smoothing / classes as f32);
    Ok(CpuPlan::new(0, move |frame| {
        let at = find(frame);
        let logits = Floats::new(dtype, at.logits);
        // SAFETY: there is a target for each row.
        let targets = unsafe { slice::<i64>(at.labels, rows) };
        frame.for_ranges(rows, TASK / classes, |range| {
            let (mut spare, mut slopes) = (vec![0.0; classes], vec![0.0; classes]);
            simd!(for index in range {
                // SAFETY: the row is inside the input.
                let (row, target) = (unsafe { logits.read(index * classes, &mut spare) }, targets[index]);
                // A row that is all -inf gets a finite shift, and a total of 1.
                let shift = fold(row, f32::MIN, |x| x, |a, b| if b > a { b } else { a });
                slopes.iter_mut().zip(row).for_each(|(slope, &x)| *slope = math::exp(shifted(x, shift)));
                let total = Some(sum(&slopes, |x| x)).filter(|&total| total != 0.0).unwrap_or(1.0);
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
                unsafe { slice_mut(at.losses + 4 * index, 1)[0] = loss };
                let Some(stride) = share_stride else { continue };
                // SAFETY: there is a share for each row.
                let share = unsafe { slice::<f32>(at.shares + 4 * index * stride, 1)[0] };
                slopes.iter_mut().for_each(|slope| *slope = *slope * (1.0 / total) - other);
                slopes.get_mut(target as usize).into_iter().for_each(|slope| *slope -= 1.0 - op.smoothing);
                slopes
                    .iter_mut()
                    .for_each(|slope| *slope = if target == IGNORED { 0.0 } else { *slope * share });
                // SAFETY: as for the loss.
                unsafe { Floats::new(dtype, at.gradient).write(index * classes, &slopes) };
            });
        });
        Ok(())
    }))
}
