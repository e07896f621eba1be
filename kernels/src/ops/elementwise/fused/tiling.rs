//! How a GPU's threads share the matrix of a fused reduction.

use hotloop_hl::cuda::Target;

use super::walk::Matrix;

/// A row is cut into pieces of `vector` elements. `lanes` threads take `pieces` each; if that does not
/// cover it, other blocks take the other tiles.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Tiling {
    pub vector: usize,
    pub lanes: usize,
    pub pieces: usize,
    pub tiles: usize,
    /// The rows that a block takes at once.
    pub rows: usize,
    /// The blocks of each tile. If they stay, they are few, and each goes through many rows.
    pub parts: usize,
    /// The blocks that a multiprocessor must have room for.
    pub resident: usize,
    pub stays: bool,
    /// If not 0, the rows of this many turns later are asked into the cache.
    pub ahead: usize,
}

/// What the stages ask of a tiling.
#[derive(Clone, Copy)]
pub(super) struct Needs {
    /// The bits of every operand's innermost run, which no piece may cross.
    pub runs: usize,
    /// The bytes that are read for each element, but for those that all rows or columns share.
    pub fetched: usize,
    pub reduces: bool,
    pub sums: usize,
}

impl Tiling {
    pub fn new(matrix: Matrix, needs: Needs, target: Option<Target>) -> Option<Tiling> {
        let Needs { runs, fetched, reduces, sums } = needs;
        let widest = 1 << (runs | 8).trailing_zeros();
        let covered = |vector: usize, lanes: usize| matrix.width.div_ceil(vector * lanes);
        // Very many short rows, as a norm on each head has.
        let is_narrow = matrix.width <= 256 && matrix.rows >= 1 << 15;
        let (vector, lanes) = if reduces {
            // A thread's registers hold its share of this row, of the next, and of each sum.
            let most = if sums > 0 { 12 } else { (64 / fetched.max(2)).max(12) };
            let lanes = [1, 2, 4, 8, 16].into_iter().chain((32..=1024).step_by(32));
            let vectors = [widest, widest.min(4)].into_iter();
            let choices = vectors.flat_map(|vector| lanes.clone().map(move |lanes| (vector, lanes)));
            let cost = |&(vector, lanes): &(usize, usize)| {
                let padded = covered(vector, lanes) * vector * lanes;
                // In percent: idle threads, short loads, barriers, short runs of memory, and work for each row that few
                // elements share.
                let is_thinly_spread = is_narrow && sums == 0 && padded / lanes < 16;
                let penalties =
                    [(vector < widest, 4), (lanes > 32, 8), (lanes < 16, 6), (is_thinly_spread, 8)];
                let penalty: usize =
                    penalties.iter().map(|&(applies, size)| usize::from(applies) * size).sum();
                (100 * padded / matrix.width + penalty, lanes.abs_diff(32))
            };
            choices.filter(|&(vector, lanes)| covered(vector, lanes) * vector <= most).min_by_key(cost)?
        } else {
            let enough = (matrix.width / widest).next_power_of_two();
            let lanes = [32, 16, 8].map(|lanes: usize| lanes.min(enough));
            (
                widest,
                lanes
                    .into_iter()
                    .min_by_key(|&lanes| 8 * covered(widest, lanes) * lanes * widest / matrix.width)?,
            )
        };
        let (pieces, tiles) = if reduces { (covered(vector, lanes), 1) } else { (1, covered(vector, lanes)) };
        let stays = sums > 0 || reduces;
        let rows = (if sums > 0 { 256 } else { 128 } / lanes).max(1);
        // The fewer threads a multiprocessor has, the more registers each gets.
        let threads = match (reduces, sums) {
            (true, 0) => 768,
            (true, 1) if is_narrow && pieces * vector <= 8 => 1024,
            (true, ..=3) if pieces * vector <= 8 && fetched <= 4 => 768,
            (false, 1) if fetched <= 2 => 1536,
            (false, ..=2) => 1024,
            _ => 640,
        };
        let resident = if stays { (threads / (rows * lanes)).max(1) } else { 1 };
        let room = target.map_or(1, |target| (resident * target.multiprocessors as usize / tiles).max(1));
        let parts = matrix.rows.div_ceil(rows).min(if stays { room } else { usize::MAX });
        // With few threads and few bytes for each, one row in flight leaves the memory waiting.
        let ahead = if reduces && sums > 0 && fetched <= 4 { 2 } else { 0 };
        Some(Tiling { vector, lanes, pieces, tiles, rows, parts, resident, stays, ahead })
    }
}
