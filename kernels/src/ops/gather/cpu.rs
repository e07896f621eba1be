//! Gathering and scattering rows on the CPU.

use hotloop_hl::{Result, error};

use super::{BAD_INDEX, position_bits};
use crate::cpu::convert::Floats;
use crate::cpu::{TASK, simd, slice, slice_mut};
use crate::{Call, CpuPlan, View};

/// Runs the `plan` of each table, which has `count` of the call's inputs. All run, and the first error is returned.
pub(super) fn each_table(call: &Call, count: usize, plan: impl Fn(usize, &[View]) -> CpuPlan) -> CpuPlan {
    let has_work =
        |(table, _): &(usize, _)| call.outputs().get(*table).is_none_or(|output| !output.is_empty());
    let tables = call.inputs().chunks(count).enumerate().filter(has_work);
    let plans = Vec::from_iter(tables.map(|(table, inputs)| (table, plan(table, inputs))));
    CpuPlan::new(0, move |frame| {
        let run = |(table, plan): &(usize, CpuPlan)| {
            let outputs = frame.outputs.get(*table..=*table).unwrap_or_default();
            // SAFETY: these are the addresses of the views that the plan was made for.
            unsafe { plan.run(&frame.part(&frame.inputs[table * count..][..count], outputs, 0)) }
        };
        plans.iter().map(run).fold(Ok(()), Result::and)
    })
}

/// # Safety
/// `address` holds `view`, a vector of i64.
unsafe fn read_indices(address: usize, view: &View) -> Vec<i64> {
    // SAFETY: the caller's promise.
    Vec::from_iter((0..view.len()).map(|at| unsafe { *(address as *const i64).add(at * view.strides()[0]) }))
}

fn check(indices: &[i64], rows: usize) -> Result<()> {
    match indices.iter().position(|&index| index as usize >= rows) {
        Some(at) => Err(error!(Data, "{BAD_INDEX}").filled(&[at as i64, indices[at], rows as i64])),
        None => Ok(()),
    }
}

pub(super) fn gather(inputs: &[View]) -> CpuPlan {
    let (table, view) = (&inputs[0], inputs[1].clone());
    let size = table.dtype().size();
    let (rows, bytes, stride) = (table.shape()[0], table.shape()[1] * size, table.strides()[0] * size);
    CpuPlan::new(0, move |frame| {
        // SAFETY: that is the input's view.
        let indices = unsafe { read_indices(frame.inputs[1], &view) };
        frame.for_ranges(indices.len(), 4 * TASK / bytes, |range| {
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
        check(&indices, rows)
    })
}

pub(super) fn sort_indices(rows: usize, view: &View) -> CpuPlan {
    let (view, shift) = (view.clone(), position_bits(view.len()));
    CpuPlan::new(0, move |frame| {
        // SAFETY: these are the input and the output.
        let (indices, keys) =
            unsafe { (read_indices(frame.inputs[0], &view), slice_mut(frame.outputs[0], view.len())) };
        for (position, (key, &index)) in keys.iter_mut().zip(&indices).enumerate() {
            *key = rows.min(index as usize) << shift | position;
        }
        keys.sort_unstable();
        check(&indices, rows)
    })
}

pub(super) fn scatter_add(rows: usize, onto: bool, input: &View) -> CpuPlan {
    let (dtype, count, width, stride) =
        (input.dtype(), input.shape()[0], input.shape()[1], input.strides()[0]);
    let padded = 1 << position_bits(count);
    CpuPlan::new(0, move |frame| {
        // SAFETY: there is a key for each row to add.
        let keys = unsafe { slice::<usize>(frame.inputs[1], count) };
        let (values, out) = (
            Floats::new(dtype, frame.inputs[0]),
            Floats::new(dtype, if onto { frame.inputs[2] } else { frame.outputs[0] }),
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
                        for (total, value) in total.iter_mut().zip(values.read(position * stride, &mut spare))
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
