//! Gathering and scattering rows on the CPU.

use hotloop_hl::{Result, error};

use super::{BAD_INDEX, ScatterAddRows};
use crate::cpu::convert::Floats;
use crate::cpu::{TASK, simd, slice, slice_mut};
use crate::{Call, CpuPlan, DType};

fn check(indices: &[i64], rows: usize) -> Result<()> {
    match indices.iter().position(|&index| index as usize >= rows) {
        Some(at) => Err(error!(Data, "{BAD_INDEX}").filled(&[at as i64, indices[at], rows as i64])),
        None => Ok(()),
    }
}

pub(super) fn gather(call: &Call) -> CpuPlan {
    let (table, count) = (&call.inputs()[0], call.inputs()[1].len());
    let size = table.dtype().size();
    let (rows, bytes, stride) = (table.shape()[0], table.shape()[1] * size, table.strides()[0] * size);
    CpuPlan::new(0, move |frame| {
        // SAFETY: the input holds `count` indices.
        let indices = unsafe { slice::<i64>(frame.inputs[1], count) };
        frame.for_ranges(count, 4 * TASK / bytes, |range| {
            // SAFETY: each task has its own output rows.
            let out = unsafe { slice_mut::<u8>(frame.outputs[0] + range.start * bytes, range.len() * bytes) };
            for (row, &index) in out.chunks_exact_mut(bytes).zip(&indices[range]) {
                if (index as usize) < rows {
                    // SAFETY: the index is that of a row of the table.
                    row.copy_from_slice(unsafe { slice(frame.inputs[0] + index as usize * stride, bytes) });
                } else {
                    row.fill(0);
                }
            }
        });
        check(indices, rows)
    })
}

pub(super) fn sort_indices(rows: usize, count: usize) -> CpuPlan {
    let padded = count.next_power_of_two();
    CpuPlan::new(0, move |frame| {
        // SAFETY: these are the input and the output.
        let (indices, keys) =
            unsafe { (slice::<i64>(frame.inputs[0], count), slice_mut(frame.outputs[0], padded)) };
        for (position, key) in keys.iter_mut().enumerate() {
            *key = indices.get(position).map_or(rows, |&index| rows.min(index as usize)) * padded + position;
        }
        keys.sort_unstable();
        check(indices, rows)
    })
}

pub(super) fn scatter_add(&ScatterAddRows { rows, onto }: &ScatterAddRows, call: &Call) -> CpuPlan {
    let (input, padded) = (&call.inputs()[0], call.inputs()[1].len());
    let (dtype, count, width) = (input.dtype(), input.shape()[0], input.shape()[1]);
    CpuPlan::new(0, move |frame| {
        // SAFETY: there are at least as many keys as rows to add.
        let keys = unsafe { slice::<usize>(frame.inputs[1], count) };
        let (values, out) = (
            Floats::new(dtype, frame.inputs[0]),
            if onto {
                Floats::new(DType::F32, frame.inputs[2])
            } else {
                Floats::new(dtype, frame.outputs[0])
            },
        );
        frame.for_ranges(rows, TASK / width, |range| {
            let [first, end] =
                [range.start, range.end].map(|row| keys.partition_point(|key| key / padded < row));
            let groups = keys.get(first..end).unwrap_or_default().chunk_by(|a, b| a / padded == b / padded);
            let (mut total, mut spare) = (vec![0.0; width], vec![0.0; width]);
            let bytes = width * dtype.size();
            // SAFETY: each task has its own output rows, and each position is that of an input row.
            simd!(unsafe {
                if !onto {
                    slice_mut::<u8>(out.address + range.start * bytes, range.len() * bytes).fill(0);
                }
                for group in groups.filter(|group| range.contains(&(group[0] / padded))) {
                    total.fill(0.0);
                    for position in group.iter().map(|key| key % padded).filter(|&position| position < count)
                    {
                        for (total, value) in total.iter_mut().zip(values.read(position * width, &mut spare))
                        {
                            *total += value;
                        }
                    }
                    let start = group[0] / padded * width;
                    if onto {
                        total
                            .iter_mut()
                            .zip(out.read(start, &mut spare))
                            .for_each(|(total, old)| *total += old);
                    }
                    out.write(start, &total);
                }
            });
        });
        Ok(())
    })
}
