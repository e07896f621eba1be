//! The recurrence on the CPU, in f32. Each task takes some sequences through all their steps, so threads never wait
//! for each other.

use std::ops::Range;

use super::Recurrence;
use crate::cpu::{add, math, simd, slice, slice_mut};
use crate::op::Scratch;
use crate::ops::matmul::Matrix;
use crate::ops::matmul::panels::{Panels, Rows};
use crate::{CpuFrame, CpuPlan};

/// A dense `[outer, batch, width]` array of f32.
#[derive(Clone, Copy)]
struct Array {
    address: usize,
    batch: usize,
    width: usize,
}

impl Array {
    fn start(self, outer: usize, row: usize) -> usize {
        self.address + 4 * (outer * self.batch + row) * self.width
    }

    /// # Safety
    /// The rows exist, and nothing writes them during `'a`.
    #[inline(always)]
    unsafe fn rows<'a>(self, outer: usize, rows: &Range<usize>) -> &'a [f32] {
        // SAFETY: the caller's promise.
        unsafe { slice(self.start(outer, rows.start), rows.len() * self.width) }
    }

    /// # Safety
    /// The rows exist, and nothing else uses them during `'a`.
    #[inline(always)]
    unsafe fn rows_mut<'a>(self, outer: usize, rows: &Range<usize>) -> &'a mut [f32] {
        // SAFETY: the caller's promise.
        unsafe { slice_mut(self.start(outer, rows.start), rows.len() * self.width) }
    }
}

/// The bytes of the reserve: each step's activated gates, and then the cells before each step and after the last.
pub(super) fn reserve(op: &Recurrence) -> usize {
    4 * op.batch * op.hidden * (5 * op.steps + 1)
}

impl Recurrence {
    fn states(self, address: usize) -> Array {
        Array { address, batch: self.batch, width: self.hidden }
    }

    fn gates(self, address: usize) -> Array {
        Array { address, batch: self.batch, width: 4 * self.hidden }
    }

    /// The gates and the cells of a reserve.
    fn kept(self, reserve: usize) -> [Array; 2] {
        let gates = self.gates(reserve);
        [gates, self.states(gates.start(self.steps, 0))]
    }

    /// Shares the sequences out evenly. No sequence's result depends on which others its task has.
    fn for_sequences(self, frame: &CpuFrame, task: impl Fn(Range<usize>) + Send + Sync) {
        frame.for_ranges(self.batch, self.batch.div_ceil(hotloop_hl::cpu_threads()).max(4), task);
    }
}

/// Writes `count` dense rows times `matrix` to as many of `out`, or adds them there.
///
/// # Safety
/// The rows have the lengths that the matrix needs.
unsafe fn matmul(matrix: Panels, rows: &[f32], out: &mut [f32], count: usize, add: bool) {
    let rows = Rows::Dense { address: rows.as_ptr() as usize, down: rows.len() / count };
    // SAFETY: the caller's promise.
    unsafe { matrix.multiply(rows, count, Matrix::rows(out.as_mut_ptr() as usize, out.len() / count), add) };
}

#[inline(always)]
fn four(gates: &mut [f32], hidden: usize) -> [&mut [f32]; 4] {
    let (input, rest) = gates.split_at_mut(hidden);
    let (forget, rest) = rest.split_at_mut(hidden);
    let (candidate, rest) = rest.split_at_mut(hidden);
    [input, forget, candidate, &mut rest[..hidden]]
}

/// One step of one sequence. The gates come without their bias, and leave activated.
#[inline(always)]
fn advance(gates: &mut [f32], bias: &[f32], before: &[f32], cell: &mut [f32], output: &mut [f32]) {
    let hidden = before.len();
    gates.iter_mut().zip(bias).for_each(|(gate, bias)| *gate += bias);
    let ([i, f, g, o], cell, output) = (four(gates, hidden), &mut cell[..hidden], &mut output[..hidden]);
    for gate in [&mut *i, &mut *f, &mut *o] {
        for value in gate {
            *value = math::sigmoid(*value);
        }
    }
    for value in g.iter_mut() {
        *value = math::tanh(*value);
    }
    for unit in 0..hidden {
        cell[unit] = f[unit] * before[unit] + i[unit] * g[unit];
    }
    for unit in 0..hidden {
        output[unit] = o[unit] * math::tanh(cell[unit]);
    }
}

/// One step back for one sequence. The gates become their gradients, and `dc` that of the cell before.
#[inline(always)]
fn retreat(gates: &mut [f32], before: &[f32], cell: &[f32], dh: &[f32], dc: &mut [f32]) {
    let hidden = before.len();
    let ([i, f, g, o], cell, dh, dc) =
        (four(gates, hidden), &cell[..hidden], &dh[..hidden], &mut dc[..hidden]);
    for unit in 0..hidden {
        let (squashed, gate) = (math::tanh(cell[unit]), o[unit]);
        dc[unit] += dh[unit] * gate * (1.0 - squashed * squashed);
        o[unit] = dh[unit] * squashed * gate * (1.0 - gate);
    }
    for unit in 0..hidden {
        let (total, input, forget, candidate) = (dc[unit], i[unit], f[unit], g[unit]);
        i[unit] = total * candidate * input * (1.0 - input);
        f[unit] = total * before[unit] * forget * (1.0 - forget);
        g[unit] = total * input * (1.0 - candidate * candidate);
        dc[unit] = total * forget;
    }
}

pub(super) fn forward(op: Recurrence) -> CpuPlan {
    let Recurrence { steps, hidden, .. } = op;
    let mut scratch = Scratch::default();
    let packed = scratch.take(Panels::bytes([hidden, 4 * hidden]));
    // With nothing to keep, one step's room is enough: the cells take turns in its two places.
    let room = Recurrence { steps: if op.training { steps } else { 1 }, ..op };
    let spare = (!op.training).then(|| scratch.take(reserve(&room)));
    CpuPlan::new(scratch.len, move |frame| {
        let (inputs, outputs) = (frame.inputs, frame.outputs);
        let [gates, cells] = room.kept(spare.map_or(outputs[2], |offset| frame.workspace + offset));
        let [h0, c0, history, cn] =
            [inputs[4], inputs[5], outputs[0], outputs[1]].map(|address| op.states(address));
        let matrix = Matrix::rows(inputs[1], hidden).transposed();
        // SAFETY: all lie within the operands and the workspace, at the sizes that the shape rule checked.
        let (recurrent, bias) = unsafe {
            let biases = slice::<f32>(inputs[2], 4 * hidden).iter().zip(slice::<f32>(inputs[3], 4 * hidden));
            let recurrent = Panels::pack(Some(frame), matrix, [hidden, 4 * hidden], frame.workspace + packed);
            (recurrent, Vec::from_iter(biases.map(|(a, b)| a + b)))
        };
        // SAFETY: each task has its own sequences, and a step writes only its own part of them.
        op.for_sequences(frame, |rows| unsafe {
            history.rows_mut(0, &rows).copy_from_slice(h0.rows(0, &rows));
            cells.rows_mut(0, &rows).copy_from_slice(c0.rows(0, &rows));
            let cell_of = |step: usize| step % (room.steps + 1);
            for step in 0..steps {
                let (gates, output) =
                    (gates.rows_mut(step % room.steps, &rows), history.rows_mut(step + 1, &rows));
                let (before, cells) =
                    (cells.rows(cell_of(step), &rows), cells.rows_mut(cell_of(step + 1), &rows));
                gates.copy_from_slice(op.gates(inputs[0]).rows(step, &rows));
                matmul(recurrent, history.rows(step, &rows), gates, rows.len(), true);
                simd!(for (row, gates) in gates.chunks_exact_mut(4 * hidden).enumerate() {
                    let at = row * hidden;
                    advance(gates, &bias, &before[at..at + hidden], &mut cells[at..], &mut output[at..]);
                });
            }
            cn.rows_mut(0, &rows).copy_from_slice(cells.rows(cell_of(steps), &rows));
        });
        Ok(())
    })
}

pub(super) fn backward(op: Recurrence) -> CpuPlan {
    let Recurrence { steps, hidden, .. } = op;
    CpuPlan::new(Panels::bytes([4 * hidden, hidden]), move |frame| {
        let (inputs, outputs) = (frame.inputs, frame.outputs);
        let [gates, cells] = op.kept(inputs[1]);
        let [dy, dhn, dcn, dh0, dc0] =
            [inputs[2], inputs[3], inputs[4], outputs[2], outputs[3]].map(|address| op.states(address));
        let matrix = Matrix::rows(inputs[0], hidden);
        // SAFETY: the matrix is an input, and the workspace has room for it.
        let recurrent = unsafe { Panels::pack(Some(frame), matrix, [4 * hidden, hidden], frame.workspace) };
        // SAFETY: each task has its own sequences.
        op.for_sequences(frame, |rows| unsafe {
            let [dh, dc, biases] = [dh0, dc0, op.gates(outputs[1])].map(|array| array.rows_mut(0, &rows));
            dh.copy_from_slice(dhn.rows(0, &rows));
            dc.copy_from_slice(dcn.rows(0, &rows));
            biases.fill(0.0);
            for step in (0..steps).rev() {
                let (before, cells) = (cells.rows(step, &rows), cells.rows(step + 1, &rows));
                let slopes = op.gates(outputs[0]).rows_mut(step, &rows);
                slopes.copy_from_slice(gates.rows(step, &rows));
                simd!({
                    add(dh, dy.rows(step, &rows));
                    for (row, slopes) in slopes.chunks_exact_mut(4 * hidden).enumerate() {
                        let at = row * hidden;
                        retreat(slopes, &before[at..at + hidden], &cells[at..], &dh[at..], &mut dc[at..]);
                        add(&mut biases[4 * at..], slopes);
                    }
                });
                matmul(recurrent, slopes, dh, rows.len(), false);
            }
        });
        Ok(())
    })
}
