//! The recurrence on the CPU, in f32. Each task takes some sequences through all their steps, so threads never wait
//! for each other.

use std::ops::Range;

use super::{Cell, Recurrence};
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

/// The bytes of the reserve: each step's four sums after their activations, and then the cells before each step and after the last.
pub(super) fn reserve(op: &Recurrence) -> usize {
    4 * op.batch * op.hidden * (5 * op.steps + 1)
}

impl Recurrence {
    fn states(self, address: usize) -> Array {
        Array { address, batch: self.batch, width: self.hidden }
    }

    fn gates(self, address: usize) -> Array {
        Array { address, batch: self.batch, width: self.width() }
    }

    /// The sums and the cells of a reserve.
    fn kept(self, reserve: usize) -> [Array; 2] {
        let sums = Array { address: reserve, batch: self.batch, width: 4 * self.hidden };
        [sums, self.states(sums.start(self.steps, 0))]
    }

    /// Where each gate of a side lies, and the sum that it goes into. Side 0 is the input's.
    fn places(self, side: usize) -> impl Iterator<Item = [Range<usize>; 2]> {
        let sum = move |gate: usize| gate + usize::from((self.cell, side, gate) == (Cell::Gru, 0, 2));
        let units = move |place: usize| place * self.hidden..(place + 1) * self.hidden;
        (0..self.cell.gates()).map(move |gate| [units(gate), units(sum(gate))])
    }

    /// Where the step that comes as number `step` lies in the sequences.
    fn time_of(self, step: usize) -> usize {
        if self.is_reversed { self.steps - 1 - step } else { step }
    }

    /// Whether a step is past a sequence's length.
    ///
    /// # Safety
    /// The frame is that of this operation or its gradient, and the sequence exists.
    unsafe fn is_padding(self, frame: &CpuFrame, sequence: usize, step: usize) -> bool {
        let lengths = frame.inputs[frame.inputs.len() - 1];
        // SAFETY: the caller's promise.
        self.has_lengths && self.time_of(step) as i64 >= unsafe { slice(lengths, self.batch) }[sequence]
    }

    /// Shares the sequences out evenly. No sequence's result depends on which others its task has.
    fn for_sequences(self, frame: &CpuFrame, task: impl Fn(Range<usize>) + Send + Sync) {
        frame.for_ranges(self.batch, self.batch.div_ceil(hotloop_hl::cpu_threads()).max(4), task);
    }
}

/// Writes `count` dense rows times `matrix` to as many of `out`, or adds them there.
///
/// # Safety
/// The rows are at least as long as the matrix needs.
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

#[inline(always)]
fn sigmoids(values: &mut [f32]) {
    for value in values {
        *value = math::sigmoid(*value);
    }
}

/// One step of one sequence, which activates its sums.
#[inline(always)]
fn advance(kind: Cell, sums: &mut [f32], before: &[f32], cell: &mut [f32], output: &mut [f32]) {
    let hidden = before.len();
    sigmoids(&mut sums[..2 * hidden]);
    let (sums, cell, output) = (four(sums, hidden), &mut cell[..hidden], &mut output[..hidden]);
    match (kind, sums) {
        (Cell::Lstm, [i, f, g, o]) => {
            sigmoids(o);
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
        (Cell::Gru, [r, z, recurrent, n]) => {
            for unit in 0..hidden {
                n[unit] = math::tanh(n[unit] + r[unit] * recurrent[unit]);
            }
            for unit in 0..hidden {
                cell[unit] = z[unit] * before[unit] + (1.0 - z[unit]) * n[unit];
            }
            output.copy_from_slice(cell);
        }
    }
}

/// One step back for one sequence. The sums become their gradients, and `dc` that of the cell before.
#[inline(always)]
fn retreat(kind: Cell, sums: &mut [f32], before: &[f32], cell: &[f32], dh: &[f32], dc: &mut [f32]) {
    let hidden = before.len();
    let (sums, cell, dh, dc) = (four(sums, hidden), &cell[..hidden], &dh[..hidden], &mut dc[..hidden]);
    match (kind, sums) {
        (Cell::Lstm, [i, f, g, o]) => {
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
        (Cell::Gru, [r, z, recurrent, n]) => {
            for unit in 0..hidden {
                let (total, reset, update, new) = (dc[unit] + dh[unit], r[unit], z[unit], n[unit]);
                n[unit] = total * (1.0 - update) * (1.0 - new * new);
                r[unit] = n[unit] * reset * (1.0 - reset) * recurrent[unit];
                z[unit] = total * (before[unit] - new) * update * (1.0 - update);
                recurrent[unit] = n[unit] * reset;
                dc[unit] = total * update;
            }
        }
    }
}

pub(super) fn forward(op: Recurrence) -> CpuPlan {
    let (Recurrence { steps, hidden, .. }, width) = (op, op.width());
    let mut scratch = Scratch::default();
    let packed = scratch.take(Panels::bytes([hidden, width]));
    // With nothing to keep, one step's room is enough: the cells take turns in its two places.
    let room = Recurrence { steps: if op.training { steps } else { 1 }, ..op };
    let spare = (!op.training).then(|| scratch.take(reserve(&room)));
    CpuPlan::new(scratch.len, move |frame| {
        let (inputs, outputs) = (frame.inputs, frame.outputs);
        let [sums, cells] = room.kept(spare.map_or(outputs[2], |offset| frame.workspace + offset));
        let [h0, c0, history, cn] =
            [inputs[4], inputs[5], outputs[0], outputs[1]].map(|address| op.states(address));
        let (matrix, mut bias) = (Matrix::rows(inputs[1], hidden).transposed(), vec![0.0; 4 * hidden]);
        // SAFETY: all lie within the operands and the workspace, at the sizes that the shape rule checked.
        let recurrent = unsafe {
            for side in 0..2 {
                op.places(side)
                    .for_each(|[gate, sum]| add(&mut bias[sum], &slice(inputs[2 + side], width)[gate]));
            }
            Panels::pack(Some(frame), matrix, [hidden, width], frame.workspace + packed)
        };
        let state_of = |step: usize| if op.is_reversed { steps - step } else { step };
        let cell_of = |step: usize| step % (room.steps + 1);
        // SAFETY: each task has its own sequences, and a step writes only its own part of them.
        op.for_sequences(frame, |rows| unsafe {
            history.rows_mut(state_of(0), &rows).copy_from_slice(h0.rows(0, &rows));
            cells.rows_mut(0, &rows).copy_from_slice(c0.rows(0, &rows));
            for step in 0..steps {
                let (sums, projected) = (
                    sums.rows_mut(step % room.steps, &rows),
                    op.gates(inputs[0]).rows(op.time_of(step), &rows),
                );
                let (state, output) =
                    (history.rows(state_of(step), &rows), history.rows_mut(state_of(step + 1), &rows));
                let (before, cells) =
                    (cells.rows(cell_of(step), &rows), cells.rows_mut(cell_of(step + 1), &rows));
                simd!(for (sums, gates) in
                    sums.chunks_exact_mut(4 * hidden).zip(projected.chunks_exact(width))
                {
                    sums.copy_from_slice(&bias);
                    for [gate, sum] in op.places(0) {
                        add(&mut sums[sum], &gates[gate]);
                    }
                });
                matmul(recurrent, state, sums, rows.len(), true);
                simd!(for (row, sums) in sums.chunks_exact_mut(4 * hidden).enumerate() {
                    let own = || row * hidden..(row + 1) * hidden;
                    if op.is_padding(frame, rows.start + row, step) {
                        cells[own()].copy_from_slice(&before[own()]);
                        output[own()].copy_from_slice(&state[own()]);
                    } else {
                        advance(op.cell, sums, &before[own()], &mut cells[own()], &mut output[own()]);
                    }
                });
            }
            cn.rows_mut(0, &rows).copy_from_slice(cells.rows(cell_of(steps), &rows));
        });
        Ok(())
    })
}

pub(super) fn backward(op: Recurrence) -> CpuPlan {
    let (Recurrence { steps, batch, hidden, .. }, width, sides) = (op, op.width(), op.sides());
    CpuPlan::new(Panels::bytes([width, hidden]), move |frame| {
        let (inputs, outputs) = (frame.inputs, frame.outputs);
        let [sums, cells] = op.kept(inputs[1]);
        let [dy, dhn, dcn, dh0, dc0] =
            [inputs[2], inputs[3], inputs[4], outputs[2], outputs[3]].map(|address| op.states(address));
        let (matrix, biases) =
            (Matrix::rows(inputs[0], hidden), Array { address: outputs[1], batch, width: sides * width });
        // SAFETY: the matrix is an input, and the workspace has room for it.
        let recurrent = unsafe { Panels::pack(Some(frame), matrix, [width, hidden], frame.workspace) };
        // SAFETY: each task has its own sequences.
        op.for_sequences(frame, |rows| unsafe {
            let [dh, dc, biases] = [dh0, dc0, biases].map(|array| array.rows_mut(0, &rows));
            dh.copy_from_slice(dhn.rows(0, &rows));
            dc.copy_from_slice(dcn.rows(0, &rows));
            biases.fill(0.0);
            let mut slopes = vec![0.0; rows.len() * 4 * hidden];
            for step in (0..steps).rev() {
                let (before, cells) = (cells.rows(step, &rows), cells.rows(step + 1, &rows));
                slopes.copy_from_slice(sums.rows(step, &rows));
                simd!({
                    add(dh, dy.rows(op.time_of(step), &rows));
                    for (row, slopes) in slopes.chunks_exact_mut(4 * hidden).enumerate() {
                        let (own, sequence) = (|| row * hidden..(row + 1) * hidden, rows.start + row);
                        if op.is_padding(frame, sequence, step) {
                            slopes.fill(0.0);
                        } else {
                            retreat(
                                op.cell,
                                slopes,
                                &before[own()],
                                &cells[own()],
                                &dh[own()],
                                &mut dc[own()],
                            );
                            dh[own()].fill(0.0);
                        }
                        for side in 0..sides {
                            let outer = side * steps + op.time_of(step);
                            let gates = op.gates(outputs[0]).rows_mut(outer, &(sequence..sequence + 1));
                            op.places(side).for_each(|[gate, sum]| gates[gate].copy_from_slice(&slopes[sum]));
                            add(&mut biases[(row * sides + side) * width..], gates);
                        }
                    }
                });
                matmul(recurrent, &slopes, dh, rows.len(), true);
            }
        });
        Ok(())
    })
}
