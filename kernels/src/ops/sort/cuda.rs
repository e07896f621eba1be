//! A bitonic sort of 64-bit keys on a GPU, and ranking by it.

use hotloop_hl::Result;
use hotloop_hl::cuda::{Grid, Kernel, Launcher};

use crate::cuda::{Compiler, Source, grid_of, launch};
use crate::{CudaPlan, View};

/// The keys that one block sorts in shared memory.
const TILE: usize = 2048;

/// Sorts each of several rows of keys, whose length is a power of two, into rising order.
struct KeySort {
    in_tiles: (Kernel, Grid),
    across_tiles: (Kernel, Grid),
    total: usize,
    row_len: usize,
}

impl KeySort {
    fn new(rows: usize, row_len: usize, compiler: &Compiler) -> Result<KeySort> {
        let source = Source::new().constant("TILE", TILE).text(include_str!("sort.cu"));
        let total = rows * row_len;
        let tiles = Grid::linear(total.div_ceil(TILE), TILE as u32 / 2)?;
        let pairs = grid_of(total / 2)?;
        Ok(KeySort {
            in_tiles: (compiler.kernel(&source, "sort_in_tiles")?, tiles),
            across_tiles: (compiler.kernel(&source, "sort_across_tiles")?, pairs),
            total,
            row_len,
        })
    }

    /// # Safety
    /// `keys` holds the rows, and nothing else uses them until the work has run.
    unsafe fn run(&self, stream: &Launcher, keys: usize) -> Result<()> {
        let run = |(kernel, grid): (Kernel, Grid), first: usize, second: usize| {
            // SAFETY: the arguments match both kernels; the rest is the caller's promise.
            unsafe { launch(stream, kernel, grid, &[&[keys, self.total, self.row_len, first, second]]) }
        };
        run(self.in_tiles, 2, self.row_len.min(TILE))?;
        for stage in TILE.ilog2() + 1..=self.row_len.ilog2() {
            for gap in (TILE.ilog2()..stage).rev() {
                run(self.across_tiles, 1 << stage, 1 << gap)?;
            }
            run(self.in_tiles, 1 << stage, 1 << stage)?;
        }
        Ok(())
    }
}

pub(super) fn top_k(k: usize, input: &View, compiler: &Compiler) -> Result<CudaPlan> {
    let [rows, width] = input.dims()?;
    let padded = width.next_power_of_two();
    let source = Source::new().element("T", input.dtype()).text(include_str!("rank.cu"));
    let (make_keys, take) =
        (compiler.kernel(&source, "make_keys")?, compiler.kernel(&source, "take_positions")?);
    let sort = KeySort::new(rows, padded, compiler)?;
    let (keys_grid, take_grid) = (grid_of(rows * padded)?, grid_of(rows * k)?);
    // SAFETY: the arguments match the kernels, and describe the frame's views. The workspace holds the keys.
    Ok(CudaPlan::new(8 * rows * padded, move |stream, frame| unsafe {
        launch(stream, make_keys, keys_grid, &[frame.inputs, &[frame.workspace, rows, width, padded]])?;
        sort.run(stream, frame.workspace)?;
        launch(stream, take, take_grid, &[&[frame.workspace, frame.outputs[0], rows, k, padded]])
    }))
}
