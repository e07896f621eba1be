//! Ranking on the CPU.

use hotloop_hl::Result;

use crate::cpu::convert::Floats;
use crate::cpu::{TASK, slice_mut};
use crate::{CpuPlan, View};

pub(super) fn top_k(k: usize, input: &View) -> Result<CpuPlan> {
    let (dtype, [rows, width]) = (input.dtype(), input.dims()?);
    Ok(CpuPlan::new(0, move |frame| {
        frame.for_ranges(rows, TASK / width, |range| {
            let mut spare = vec![0.0; width];
            for index in range {
                // SAFETY: the row is inside the input, and each task has its own rows of the output.
                let (row, out) = unsafe {
                    let row = Floats::new(dtype, frame.inputs[0]).read(index * width, &mut spare);
                    (row, slice_mut::<i64>(frame.outputs[0] + 8 * index * k, k))
                };
                // One NaN and one zero, whatever their signs.
                let value = |position: &i64| {
                    Some(row[*position as usize] + 0.0).filter(|x| !x.is_nan()).unwrap_or(f32::NAN)
                };
                let before = |a: &i64, b: &i64| value(b).total_cmp(&value(a)).then(a.cmp(b));
                let mut positions = Vec::from_iter(0..width as i64);
                positions.select_nth_unstable_by(k - 1, before);
                out.copy_from_slice(&positions[..k]);
                out.sort_unstable_by(before);
            }
        });
        Ok(())
    }))
}
