//! The inner loops of a matmul on the CPU: rows that are read where they lie, times a matrix that has been packed.
//!
//! Each sum runs through the whole depth in order, so it does not depend on how rows and columns are shared out.

use std::ops::Range;

use pulp::{Arch, Simd, WithSimd};

use super::Matrix;
use crate::CpuFrame;
use crate::cpu::{LINE, prefetch, slice, slice_mut};

/// The rows of a tile. With two vectors for each, the sums take 12 of AVX2's 16 registers.
pub(crate) const ROWS: usize = 6;
/// The most columns of a panel: two of the widest vectors.
pub(crate) const WIDEST: usize = 32;
/// The elements of the panels that each tile of rows passes over in turn. They stay in a core's second cache.
const BLOCK: usize = 1 << 16;

/// Where the rows of a matmul's left operand are.
#[derive(Clone, Copy)]
pub(crate) enum Rows<'a> {
    /// In a matrix whose rows have no gaps, and lie `down` elements apart.
    Dense { address: usize, down: usize },
    /// In tiles that follow one another, each a dense `[depth, ROWS]` matrix.
    Tiled(usize),
    /// Each in `runs` equal runs of elements. The table has the address of each, row by row.
    Scattered { table: &'a [usize], runs: usize },
}

/// A `[depth, columns]` matrix as panels that are two vectors wide, each dense and padded with zeros.
#[derive(Clone, Copy)]
pub(crate) struct Panels {
    address: usize,
    depth: usize,
    columns: usize,
}

impl Panels {
    /// The bytes that packing needs.
    pub fn bytes([depth, columns]: [usize; 2]) -> usize {
        4 * depth * columns.next_multiple_of(WIDEST)
    }

    /// Packs `matrix` into the [`bytes`](Self::bytes) at `address`, on the frame's threads if there is one.
    ///
    /// # Safety
    /// `matrix` is valid for these sizes, `address` is a multiple of 64, and nothing else uses those bytes.
    pub unsafe fn pack(
        frame: Option<&CpuFrame>,
        matrix: Matrix,
        [depth, columns]: [usize; 2],
        address: usize,
    ) -> Panels {
        let panels = Panels { address, depth, columns };
        let part = |columns| Arch::new().dispatch(Packing { panels, matrix, columns });
        match frame {
            Some(frame) => frame.for_ranges(columns, panels.block(), part),
            None => part(0..columns),
        }
        panels
    }

    /// The columns of a [`BLOCK`].
    fn block(self) -> usize {
        (BLOCK / self.depth).max(1).next_multiple_of(WIDEST)
    }

    /// Writes `count` rows times this matrix to `out`, or adds them there.
    ///
    /// # Safety
    /// The panels are intact, the rows are as long as they are deep, and nothing else uses `out`, whose rows have no
    /// gaps.
    pub unsafe fn multiply(self, rows: Rows, count: usize, out: Matrix, add: bool) {
        Arch::new().dispatch(Gemm { panels: self, rows, count, out, add });
    }
}

/// Fills whole panels, or the last one in part.
struct Packing {
    panels: Panels,
    matrix: Matrix,
    columns: Range<usize>,
}

impl WithSimd for Packing {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, _: S) {
        /// The rows that are copied side by side, and how many lines of the matrix ahead it is fetched.
        const BAND: usize = 8;
        let (Packing { panels: Panels { address, depth, .. }, matrix, columns }, width) =
            (self, 2 * S::F32_LANES);
        let from = |row: usize, column: usize| matrix.corner(row, column).address;
        let to = |row: usize, first: usize| address + 4 * (first * depth + row * width);
        let whole = columns.start..columns.end - columns.len() % width;
        // SAFETY: the promise of `pack`'s caller; every element lies within the depth and the columns.
        unsafe {
            let by_element = |rows: Range<usize>, first: usize| {
                for row in rows {
                    for (column, to) in (first..).zip(slice_mut(to(row, first), width)) {
                        *to = if column < columns.end { *(from(row, column) as *const f32) } else { 0.0 };
                    }
                }
            };
            if whole.end < columns.end {
                by_element(0..depth, whole.end);
            }
            if matrix.across == 1 {
                for top in (0..depth).step_by(BAND) {
                    for first in whole.clone().step_by(width) {
                        for row in top..depth.min(top + BAND) {
                            prefetch(from(row + BAND, first));
                            slice_mut::<f32>(to(row, first), width)
                                .copy_from_slice(slice(from(row, first), width));
                        }
                    }
                }
                return;
            }
            let squared = if matrix.down == 1 && width >= 4 { depth - depth % 4 } else { 0 };
            for first in whole.step_by(width) {
                for part in (0..width).step_by(4) {
                    for top in (0..squared).step_by(4) {
                        let mut square = [[0.0f32; 4]; 4];
                        for (column, line) in (first + part..).zip(&mut square) {
                            *line = *(from(top, column) as *const [f32; 4]);
                        }
                        prefetch(from(top, first + part + BAND + top / 4 % 4));
                        for (row, line) in (top..).zip(transposed(square)) {
                            *((to(row, first) + 4 * part) as *mut [f32; 4]) = line;
                        }
                    }
                }
                by_element(squared..depth, first);
            }
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn transposed(square: [[f32; 4]; 4]) -> [[f32; 4]; 4] {
    // The compiler moves the elements one by one otherwise.
    let [mut a, mut b, mut c, mut d]: [std::arch::x86_64::__m128; 4] = bytemuck::cast(square);
    // SAFETY: every x86-64 has SSE.
    unsafe { std::arch::x86_64::_MM_TRANSPOSE4_PS(&mut a, &mut b, &mut c, &mut d) };
    bytemuck::cast([a, b, c, d])
}

#[cfg(not(target_arch = "x86_64"))]
#[inline(always)]
fn transposed(square: [[f32; 4]; 4]) -> [[f32; 4]; 4] {
    std::array::from_fn(|row| square.map(|line| line[row]))
}

#[derive(Clone, Copy)]
struct Gemm<'a> {
    panels: Panels,
    rows: Rows<'a>,
    count: usize,
    out: Matrix,
    add: bool,
}

impl WithSimd for Gemm<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let (Panels { depth, columns, .. }, width) = (self.panels, 2 * S::F32_LANES);
        let block = self.panels.block();
        for start in (0..columns).step_by(block) {
            let end = columns.min(start + block);
            let lines = depth.div_ceil(LINE / 4);
            let share = lines.div_ceil((end - start).div_ceil(width));
            for top in (0..self.count).step_by(ROWS) {
                for (index, first) in (start..end).step_by(width).enumerate() {
                    // Each panel's turn asks for a share of the next tile's rows.
                    if let Rows::Dense { address, down } = self.rows {
                        for line in index * share..lines.min((index + 1) * share) {
                            for row in top + ROWS..top + 2 * ROWS {
                                prefetch(address + 4 * row * down + LINE * line);
                            }
                        }
                    }
                    // SAFETY: the promise of `multiply`'s caller.
                    unsafe {
                        match self.count - top {
                            1 | 2 => self.tile::<S, 2>(simd, top, first),
                            3 | 4 => self.tile::<S, 4>(simd, top, first),
                            _ => self.tile::<S, ROWS>(simd, top, first),
                        }
                    }
                }
            }
        }
    }
}

impl Gemm<'_> {
    /// Up to `N` rows from `top` on, times the panel whose first column is `first`.
    ///
    /// # Safety
    /// As for [`Panels::multiply`].
    #[inline(always)]
    unsafe fn tile<S: Simd, const N: usize>(&self, simd: S, top: usize, first: usize) {
        let (Panels { address, depth, columns }, width) = (self.panels, 2 * S::F32_LANES);
        // A row past the end repeats the last one, and is not stored.
        let row = |index: usize| (top + index).min(self.count - 1);
        let out = |index: usize| self.out.address + 4 * (row(index) * self.out.down + first);
        let (mut sums, mut starts) = ([[simd.splat_f32s(0.0); 2]; N], [0; N]);
        for index in 0..N {
            prefetch(out(index));
            prefetch(out(index) + 4 * (width - 1));
        }
        // SAFETY: the caller's promise.
        unsafe {
            let panel = slice::<[S::f32s; 2]>(address + 4 * first * depth, depth);
            match self.rows {
                Rows::Dense { address, down } => {
                    for (index, start) in starts.iter_mut().enumerate() {
                        *start = address + 4 * row(index) * down;
                    }
                    accumulate::<S, N, 1>(simd, &mut sums, starts, panel);
                }
                Rows::Tiled(address) => {
                    for (index, start) in starts.iter_mut().enumerate() {
                        *start = address + 4 * (top * depth + index);
                    }
                    accumulate::<S, N, ROWS>(simd, &mut sums, starts, panel);
                }
                Rows::Scattered { table, runs } => {
                    for (run, part) in panel.chunks_exact(depth / runs).enumerate() {
                        for (index, start) in starts.iter_mut().enumerate() {
                            *start = table[row(index) * runs + run];
                        }
                        accumulate::<S, N, 1>(simd, &mut sums, starts, part);
                    }
                }
            }
            if top + N <= self.count && first + width <= columns {
                for (index, [left, right]) in sums.into_iter().enumerate() {
                    let out = out(index) as *mut [S::f32s; 2];
                    let before = if self.add { out.read_unaligned() } else { [simd.splat_f32s(0.0); 2] };
                    out.write_unaligned([simd.add_f32s(before[0], left), simd.add_f32s(before[1], right)]);
                }
                return;
            }
            // Through a copy, so that the sums above need no address and stay in registers.
            let edge = std::hint::black_box(sums);
            for (index, sums) in edge.iter().enumerate().take(self.count - top) {
                let out = slice_mut::<f32>(out(index), width.min(columns - first));
                for (out, sum) in out.iter_mut().zip(bytemuck::cast_slice::<_, f32>(sums)) {
                    *out = if self.add { *out } else { 0.0 } + sum;
                }
            }
        }
    }
}

/// Adds rows times `panel` to `sums`.
///
/// # Safety
/// Each of `starts` is the first of as many elements as the panel is deep, which lie `STEP` apart.
#[inline(always)]
unsafe fn accumulate<S: Simd, const N: usize, const STEP: usize>(
    simd: S,
    sums: &mut [[S::f32s; 2]; N],
    starts: [usize; N],
    panel: &[[S::f32s; 2]],
) {
    const UNROLLED: usize = 4;
    macro_rules! add {
        ($k:expr, $pair:expr) => {
            for row in 0..N {
                // SAFETY: the caller's promise.
                let value = simd.splat_f32s(unsafe { *(starts[row] as *const f32).add($k * STEP) });
                sums[row][0] = simd.mul_add_e_f32s(value, $pair[0], sums[row][0]);
                sums[row][1] = simd.mul_add_e_f32s(value, $pair[1], sums[row][1]);
            }
        };
    }
    let (groups, rest) = panel.as_chunks::<UNROLLED>();
    for (index, group) in groups.iter().enumerate() {
        add!(UNROLLED * index, group[0]);
        add!(UNROLLED * index + 1, group[1]);
        add!(UNROLLED * index + 2, group[2]);
        add!(UNROLLED * index + 3, group[3]);
    }
    for (index, pair) in rest.iter().enumerate() {
        add!(UNROLLED * groups.len() + index, pair);
    }
}
