//! For operations on many tensors at once. On a GPU their table is an argument of the kernel, so it needs no
//! memory or upload of its own.

use std::ops::Range;

use hotloop_hl::Result;
use hotloop_hl::cuda::Grid;

use crate::DType;
use crate::cpu::pieces;
use crate::cuda::{Source, THREADS, float_code};

pub(crate) const CPU_PIECE: usize = 4096;
/// A table of this many entries fills half of the 32 KiB that a kernel's arguments may have.
const LONGEST_TABLE: usize = 256;

/// Cuts each of `lens` into pieces for a CPU: its position, and a range of its elements.
pub(crate) fn pieces_of_each(lens: impl Iterator<Item = usize>) -> Vec<(usize, Range<usize>)> {
    lens.enumerate()
        .flat_map(|(index, len)| pieces(0..len, CPU_PIECE).map(move |part| (index, part)))
        .collect()
}

/// The tensors of one launch, and the blocks that each is given.
pub(crate) struct Table {
    /// For each tensor: its position among all, and the words of its `Extent`.
    entries: Vec<(usize, [u64; 2])>,
    pub grid: Grid,
}

/// Tables for tensors of these lengths and types, and the source that sizes a kernel's table for them.
pub(crate) fn tables(tensors: &[(usize, DType)], piece: usize) -> Result<(Vec<Table>, usize, Source)> {
    let capacity = tensors.len().next_power_of_two().clamp(8, LONGEST_TABLE);
    let table = |first: usize| {
        let mut blocks = 0;
        let entry = |index: usize| {
            let (len, dtype) = tensors[index];
            let first_block = blocks;
            blocks += len.div_ceil(piece);
            (index, [len as u64, first_block as u64 | (float_code(dtype) as u64) << 32])
        };
        let entries = (first..tensors.len().min(first + capacity)).map(entry).collect();
        Ok(Table { entries, grid: Grid::linear(blocks, THREADS as u32)? })
    };
    let tables = (0..tensors.len()).step_by(capacity).map(table).collect::<Result<_>>()?;
    let source =
        Source::new().constant("CAPACITY", capacity).constant("THREADS", THREADS).constant("PIECE", piece);
    Ok((tables, capacity, source.text(include_str!("table.cu"))))
}

impl Table {
    /// The words of the kernel's `Table`, whose entries are an `Extent` and then `N` words of their own.
    pub fn words<const N: usize>(&self, capacity: usize, own: impl Fn(usize) -> [usize; N]) -> Vec<u64> {
        let mut words = vec![self.entries.len() as u64];
        for &(index, extent) in &self.entries {
            words.extend(extent.into_iter().chain(own(index).map(|word| word as u64)));
        }
        words.resize(1 + capacity * (2 + N), 0);
        words
    }
}
