//! Tiles of a head in f32, and their matmuls.

use std::ops::Range;

use crate::View;
use crate::cpu::convert::Wide;
use crate::cpu::simd;
use crate::ops::matmul::Matrix;
use crate::ops::matmul::cpu::multiply;

/// The queries, and the keys, of a tile.
pub(super) const TILE: usize = 128;

pub(super) fn nth_tile(index: usize, len: usize) -> Range<usize> {
    index * TILE..len.min((index + 1) * TILE)
}

/// A `[batch, heads, positions, size]` view, and the address of its first element.
#[derive(Clone, Copy)]
pub(super) struct Heads<'a>(pub &'a View, pub usize);

impl Heads<'_> {
    fn row(self, [item, head]: [usize; 2], position: usize) -> usize {
        let strides = self.0.strides();
        self.1 + (item * strides[0] + head * strides[1] + position * strides[2]) * self.0.dtype().size()
    }

    /// Makes `to` the row-major matrix of some positions of one head.
    ///
    /// # Safety
    /// Those positions are inside the view, which is an input of the running plan.
    pub unsafe fn load(self, head: [usize; 2], positions: Range<usize>, to: &mut Vec<f32>) {
        let (dtype, size, stride) = (self.0.dtype(), self.0.shape()[3], self.0.strides()[3]);
        to.resize(positions.len() * size, 0.0);
        simd!(for (position, row) in positions.zip(to.chunks_exact_mut(size)) {
            // SAFETY: the caller's promise.
            unsafe { f32::load(dtype, self.row(head, position), stride, row) };
        });
    }

    /// # Safety
    /// The positions are inside the view, and no other task uses them.
    pub unsafe fn store(self, head: [usize; 2], positions: Range<usize>, from: &[f32]) {
        let (dtype, size, stride) = (self.0.dtype(), self.0.shape()[3], self.0.strides()[3]);
        simd!(for (position, row) in positions.zip(from.chunks_exact(size)) {
            // SAFETY: the caller's promise.
            unsafe { f32::store(dtype, self.row(head, position), stride, row) };
        });
    }
}

/// Makes `out` the dot products of each row of `a` with each row of `b`. Rows are `size` long.
pub(super) fn dot_rows(out: &mut Vec<f32>, a: &[f32], b: &[f32], size: usize) {
    let (m, n) = (a.len() / size, b.len() / size);
    out.resize(m * n, 0.0);
    let (a, b) = (
        Matrix::rows(a.as_ptr() as usize, size),
        Matrix { address: b.as_ptr() as usize, down: 1, across: size },
    );
    // SAFETY: the sizes come from the slices.
    unsafe { multiply([m, n, size], Matrix::rows(out.as_mut_ptr() as usize, n), false, a, b, false) };
}

/// Adds `weights`, or their transpose, times `rows` to `out`. Rows of the last two are `size` long.
pub(super) fn add_mixed(out: &mut [f32], weights: &[f32], transposed: bool, rows: &[f32], size: usize) {
    let (m, k) = (out.len() / size, rows.len() / size);
    let (down, across) = if transposed { (1, m) } else { (k, 1) };
    let weights = Matrix { address: weights[..m * k].as_ptr() as usize, down, across };
    let (out, rows) =
        (Matrix::rows(out.as_mut_ptr() as usize, size), Matrix::rows(rows.as_ptr() as usize, size));
    // SAFETY: the sizes come from the slices.
    unsafe { multiply([m, size, k], out, true, weights, rows, false) };
}
