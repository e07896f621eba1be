//! Choosing which elements of a matrix to keep.

use std::fmt::Write;
use std::sync::LazyLock;

use hotloop_hl::{Result, ensure};

use super::ensure_plain;
use crate::cpu::convert::Floats;
use crate::cpu::{TASK, slice, slice_mut};
use crate::cuda::{Compiler, Source, grid_of, one_kernel};
use crate::{Call, CpuPlan, CudaPlan, DType, Op, View, Views};

/// How the elements to keep are chosen. NaN counts as the largest magnitude, so pruning does not hide it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Pruning {
    /// The heaviest choice in each 4 x 4 tile with two in every row and column. The transpose is sparse too.
    Tile,
    /// The two largest magnitudes in each four of a row.
    Strip,
}

/// The booleans that say which elements of `[batch, rows, columns]` floats to keep.
///
/// Two more inputs are optional: an older mask, and a boolean scalar. Unless that is true, the older mask stays.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Mask {
    /// How to choose.
    pub pruning: Pruning,
    /// Keeps one of each two, in 2 x 2 tiles.
    pub pairs: bool,
}

/// The six ways to keep two of four.
const CHOICES: [[usize; 2]; 6] = [[0, 1], [0, 2], [0, 3], [1, 2], [1, 3], [2, 3]];

/// The 90 ways to keep two in each row and column of a tile: each row's choice, and the tile's 16 bits.
static TILES: LazyLock<Vec<([usize; 4], u32)>> = LazyLock::new(|| {
    let tiles = (0..6 * 6 * 6 * 6).map(|code| {
        let rows = [code / 216, code / 36 % 6, code / 6 % 6, code % 6];
        let bits = (0..4).flat_map(|row| CHOICES[rows[row]].map(|column| 1u32 << (4 * row + column)));
        (rows, bits.sum::<u32>())
    });
    tiles.filter(|(_, bits)| (0..4).all(|column| (bits & 0x1111 << column).count_ones() == 2)).collect()
});

impl Mask {
    /// The bits of what a tile with these magnitudes keeps. Ties go to the earlier, as in `prune.cu`.
    fn choose(self, sizes: &[[f32; 4]; 4]) -> u32 {
        let mut kept = 0;
        match (self.pruning, self.pairs) {
            (Pruning::Tile, false) => {
                let sums = sizes.map(|row| CHOICES.map(|[first, second]| row[first] + row[second]));
                let mut heaviest = -1.0;
                for &([a, b, c, d], bits) in TILES.iter() {
                    let weight = (sums[0][a] + sums[1][b]) + (sums[2][c] + sums[3][d]);
                    if weight > heaviest {
                        (heaviest, kept) = (weight, bits);
                    }
                }
            }
            (Pruning::Tile, true) => {
                for (row, column) in [(0, 0), (0, 2), (2, 0), (2, 2)] {
                    let (upper, lower) = (&sizes[row][column..], &sizes[row + 1][column..]);
                    let bits = if upper[0] + lower[1] >= upper[1] + lower[0] { 0x21 } else { 0x12 };
                    kept |= bits << (4 * row + column);
                }
            }
            (Pruning::Strip, _) => {
                let group = if self.pairs { 2 } else { 4 };
                for at in 0..16 {
                    let (row, own) = (&sizes[at / 4], at % 4);
                    let beats =
                        |&other: &usize| row[other] > row[own] || row[other] == row[own] && other < own;
                    let first = own / group * group;
                    kept |= u32::from((first..first + group).filter(beats).count() < group / 2) << at;
                }
            }
        }
        kept
    }
}

// SAFETY: the plans touch only the parts of tiles that lie inside dense matrices of one shape.
unsafe impl Op for Mask {
    fn name(&self) -> &str {
        "prune"
    }

    fn outputs(&self, inputs: &[View]) -> Result<Views> {
        ensure!(matches!(inputs.len(), 1 | 3), "expected 1 or 3 inputs, found {}", inputs.len());
        ensure_plain(inputs)?;
        ensure!(inputs[0].dtype().is_float(), "needs floats, not {}", inputs[0].dtype());
        let mask = View::dense(DType::Bool, &inputs[0].dims::<3>()?)?;
        if let [_, older, due] = inputs {
            let fits = older.dtype() == DType::Bool && older.shape() == mask.shape();
            ensure!(fits, "{older:?} is not a mask of shape {:?}", mask.shape());
            ensure!(due.dtype() == DType::Bool && due.len() == 1, "{due:?} is not one boolean");
        }
        Ok(Views::from_elem(mask, 1))
    }

    fn prepare_cpu(&self, call: &Call) -> Result<CpuPlan> {
        let (op, dtype, [batch, rows, columns]) = (*self, call.inputs()[0].dtype(), call.inputs()[0].dims()?);
        let bands = rows.div_ceil(4);
        Ok(CpuPlan::new(0, move |frame| {
            frame.for_ranges(batch * bands, TASK / (4 * columns), |range| {
                let mut spare = vec![0.0; rows.min(4) * columns];
                for band in range {
                    let top = band % bands * 4;
                    let (start, len) = ((band / bands * rows + top) * columns, (rows - top).min(4) * columns);
                    // SAFETY: the band is inside each matrix, and no other task has it.
                    let (values, mask) = unsafe {
                        let mask = slice_mut::<u8>(frame.outputs[0] + start, len);
                        if frame.inputs.len() == 3 && slice::<u8>(frame.inputs[2], 1)[0] == 0 {
                            mask.copy_from_slice(slice(frame.inputs[1] + start, len));
                            continue;
                        }
                        (Floats::new(dtype, frame.inputs[0]).read(start, &mut spare[..len]), mask)
                    };
                    for left in (0..columns).step_by(4) {
                        let inside = (0..len / columns)
                            .flat_map(|row| (0..(columns - left).min(4)).map(move |column| (row, column)));
                        let mut sizes = [[0.0; 4]; 4];
                        for (row, column) in inside.clone() {
                            let value = values[row * columns + left + column];
                            sizes[row][column] = if value.is_nan() { f32::INFINITY } else { value.abs() };
                        }
                        let kept = op.choose(&sizes);
                        for (row, column) in inside {
                            mask[row * columns + left + column] = (kept >> (4 * row + column) & 1) as u8;
                        }
                    }
                }
            });
            Ok(())
        }))
    }

    fn prepare_cuda(&self, call: &Call, compiler: &Compiler) -> Result<CudaPlan> {
        let [batch, rows, columns] = call.inputs()[0].dims()?;
        let mut tiles = "#define EACH_TILE".to_owned();
        for ([a, b, c, d], bits) in TILES.iter() {
            let _ = write!(tiles, " TRY({a}, {b}, {c}, {d}, {bits})");
        }
        let source = Source::new()
            .element("T", call.inputs()[0].dtype())
            .constant("IS_TILE", self.pruning == Pruning::Tile)
            .constant("GROUP", if self.pairs { 2 } else { 4 })
            .constant("IS_WHOLE", columns % 4 == 0)
            .text(&tiles)
            .text(include_str!("prune.cu"));
        let kernel =
            compiler.kernel(&source, if call.inputs().len() == 3 { "renew_mask" } else { "mask" })?;
        let threads = batch * rows.div_ceil(4) * columns.div_ceil(4);
        // SAFETY: the arguments match the kernel, and describe the call's views.
        Ok(unsafe {
            one_kernel(kernel, grid_of(threads)?, move |args| args.size(threads).size(rows).size(columns))
        })
    }
}
