//! The LSTM on the CPU, in f32.
//!
//! Whatever does not depend on the step before is one large product for the whole layer. For the rest, each
//! task takes some sequences through all their steps, so threads never wait for each other within a layer.

use std::ops::Range;

use super::Sizes;
use super::panels::Panels;
use crate::cpu::{math, simd, slice, slice_mut};
use crate::matmul::cpu::{Matrix, multiply};
use crate::op::Scratch;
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

    /// The rows from `outer` on.
    fn matrix(self, outer: usize) -> Matrix {
        Matrix::rows(self.start(outer, 0), self.width)
    }
}

fn transposed(matrix: Matrix) -> Matrix {
    Matrix { down: matrix.across, across: matrix.down, ..matrix }
}

/// The bytes of the reserve: for each layer its gates and cells and, but for the last, its output.
pub(super) fn reserve(sizes: Sizes) -> usize {
    4 * sizes.steps * sizes.batch * sizes.hidden * (6 * sizes.layers - 1)
}

/// Where one layer's values are.
struct Layer {
    input: Array,
    gates: Array,
    cells: Array,
    output: Array,
}

impl Sizes {
    fn array(self, address: usize, width: usize) -> Array {
        Array { address, batch: self.batch, width }
    }

    /// `ends` are the addresses of the stack's input and output.
    fn layer(self, layer: usize, reserve: usize, ends: [usize; 2]) -> Layer {
        let part = |index: usize| reserve + 4 * self.steps * self.batch * self.hidden * index;
        Layer {
            input: self.array(if layer == 0 { ends[0] } else { part(6 * layer - 1) }, self.width(layer)),
            gates: self.array(part(6 * layer), 4 * self.hidden),
            cells: self.array(part(6 * layer + 4), self.hidden),
            output: self
                .array(if layer + 1 == self.layers { ends[1] } else { part(6 * layer + 5) }, self.hidden),
        }
    }

    /// Shares the sequences out evenly. No sequence's result depends on which others its task has.
    fn for_sequences(self, frame: &CpuFrame, task: impl Fn(Range<usize>) + Send + Sync) {
        frame.for_ranges(self.batch, self.batch.div_ceil(hotloop_hl::cpu::threads()).max(4), task);
    }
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

pub(super) fn forward(sizes: Sizes, training: bool) -> CpuPlan {
    let Sizes { steps, batch, hidden, layers, .. } = sizes;
    let mut scratch = Scratch::default();
    let packed = scratch.take(Panels::bytes([hidden, 4 * hidden]));
    let spare = (!training).then(|| scratch.take(reserve(sizes)));
    CpuPlan::new(scratch.len, move |frame| {
        let reserve = spare.map_or(frame.outputs[3], |offset| frame.workspace + offset);
        let [h0, c0, hn, cn] = [frame.inputs[2], frame.inputs[3], frame.outputs[1], frame.outputs[2]]
            .map(|address| sizes.array(address, hidden));
        for layer in 0..layers {
            let Layer { input, gates, cells, output } =
                sizes.layer(layer, reserve, [frame.inputs[0], frame.outputs[0]]);
            let [w_ih, w_hh, b_ih, b_hh] = sizes.offsets(layer).map(|offset| frame.inputs[1] + 4 * offset);
            let [w_ih, w_hh] = [Matrix::rows(w_ih, input.width), Matrix::rows(w_hh, hidden)].map(transposed);
            // SAFETY: all lie within the operands and the workspace, at the sizes that the shape rule checked.
            let (recurrent, bias) = unsafe {
                let shape = [steps * batch, 4 * hidden, input.width];
                multiply(shape, gates.matrix(0), false, input.matrix(0), w_ih, frame.in_pool);
                let biases = slice::<f32>(b_ih, 4 * hidden).iter().zip(slice::<f32>(b_hh, 4 * hidden));
                let recurrent = Panels::pack(frame, w_hh, [hidden, 4 * hidden], frame.workspace + packed);
                (recurrent, Vec::from_iter(biases.map(|(a, b)| a + b)))
            };
            // SAFETY: each task has its own sequences, and a step writes only its own part of them.
            sizes.for_sequences(frame, |rows| unsafe {
                let (mut h, mut c) = (h0.rows(layer, &rows), c0.rows(layer, &rows));
                for step in 0..steps {
                    let [gates, cells, output] =
                        [gates, cells, output].map(|array| array.rows_mut(step, &rows));
                    recurrent.add_product(h, gates);
                    simd!(for (row, gates) in gates.chunks_exact_mut(4 * hidden).enumerate() {
                        let at = row * hidden;
                        advance(gates, &bias, &c[at..at + hidden], &mut cells[at..], &mut output[at..]);
                    });
                    (h, c) = (output, cells);
                }
                hn.rows_mut(layer, &rows).copy_from_slice(h);
                cn.rows_mut(layer, &rows).copy_from_slice(c);
            });
        }
        Ok(())
    })
}

pub(super) fn backward(sizes: Sizes, weights: bool) -> CpuPlan {
    let Sizes { steps, batch, hidden, layers, .. } = sizes;
    let mut scratch = Scratch::default();
    let packed = scratch.take(Panels::bytes([4 * hidden, hidden]));
    // The gradient that a layer hands to the one below.
    let between = scratch.take(if layers > 1 { 4 * steps * batch * hidden } else { 0 });
    CpuPlan::new(scratch.len, move |frame| {
        let (inputs, outputs, between) = (frame.inputs, frame.outputs, frame.workspace + between);
        let [h0, c0, dhn, dcn, dh0, dc0] =
            [inputs[2], inputs[3], inputs[6], inputs[7], outputs[2], outputs[3]]
                .map(|address| sizes.array(address, hidden));
        for layer in (0..layers).rev() {
            let own = sizes.layer(layer, inputs[8], [inputs[0], inputs[4]]);
            let Layer { input, gates, cells, .. } = own;
            let dy = sizes.array(if layer + 1 == layers { inputs[5] } else { between }, hidden);
            let dx = Matrix::rows(if layer == 0 { outputs[0] } else { between }, input.width);
            let [w_ih, w_hh, ..] = sizes.offsets(layer).map(|offset| inputs[1] + 4 * offset);
            let (w_ih, w_hh) = (Matrix::rows(w_ih, input.width), Matrix::rows(w_hh, hidden));
            // SAFETY: the matrix is among the weights, and the workspace has a part for it.
            let recurrent =
                unsafe { Panels::pack(frame, w_hh, [4 * hidden, hidden], frame.workspace + packed) };
            // SAFETY: each task has its own sequences.
            sizes.for_sequences(frame, |rows| unsafe {
                let (dh, dc) = (dh0.rows_mut(layer, &rows), dc0.rows_mut(layer, &rows));
                dh.copy_from_slice(dhn.rows(layer, &rows));
                dc.copy_from_slice(dcn.rows(layer, &rows));
                for step in (0..steps).rev() {
                    let before = if step == 0 { c0.rows(layer, &rows) } else { cells.rows(step - 1, &rows) };
                    let (gates, cells) = (gates.rows_mut(step, &rows), cells.rows(step, &rows));
                    dh.iter_mut().zip(dy.rows(step, &rows)).for_each(|(dh, dy)| *dh += dy);
                    simd!(for (row, gates) in gates.chunks_exact_mut(4 * hidden).enumerate() {
                        let at = row * hidden;
                        retreat(gates, &before[at..at + hidden], &cells[at..], &dh[at..], &mut dc[at..]);
                    });
                    dh.fill(0.0);
                    recurrent.add_product(gates, dh);
                }
            });
            // SAFETY: the tasks are done with `dy`, whose place `dx` may take; the rest is as above.
            unsafe {
                multiply(
                    [steps * batch, input.width, 4 * hidden],
                    dx,
                    false,
                    gates.matrix(0),
                    w_ih,
                    frame.in_pool,
                );
                if weights {
                    let to = sizes.offsets(layer).map(|offset| outputs[1] + 4 * offset);
                    weight_gradients(frame, steps, &own, h0.matrix(layer), to);
                }
            }
        }
        Ok(())
    })
}

/// From the gates' gradients, writes those of a layer's two matrices and two biases to the addresses in `to`.
///
/// # Safety
/// The layer's arrays have `steps` steps, `h0` is its first hidden state, and nothing else uses what is written.
unsafe fn weight_gradients(frame: &CpuFrame, steps: usize, layer: &Layer, h0: Matrix, to: [usize; 4]) {
    const COLUMNS: usize = 256;
    let Layer { input, gates, output, .. } = *layer;
    let (batch, hidden) = (gates.batch, output.width);
    let product = |to: usize, width: usize, steps: Range<usize>, with: Matrix| {
        let (shape, gates) =
            ([4 * hidden, width, steps.len() * batch], transposed(gates.matrix(steps.start)));
        // SAFETY: the caller's promise.
        unsafe { multiply(shape, Matrix::rows(to, width), steps.start > 0, gates, with, frame.in_pool) };
    };
    product(to[0], input.width, 0..steps, input.matrix(0));
    product(to[1], hidden, 0..1, h0);
    if steps > 1 {
        product(to[1], hidden, 1..steps, output.matrix(0));
    }
    // SAFETY: the caller's promise, and each task has its own columns.
    frame.for_ranges(4 * hidden, COLUMNS, |columns| unsafe {
        let mut totals = [0.0f64; COLUMNS];
        simd!(
            for row in slice::<f32>(gates.address, steps * batch * gates.width).chunks_exact(gates.width) {
                totals
                    .iter_mut()
                    .zip(&row[columns.clone()])
                    .for_each(|(total, &value)| *total += f64::from(value));
            }
        );
        for bias in &to[2..] {
            let bias = slice_mut::<f32>(bias + 4 * columns.start, columns.len());
            bias.iter_mut().zip(totals).for_each(|(bias, total)| *bias = total as f32);
        }
    });
}
