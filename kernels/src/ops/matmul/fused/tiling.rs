//! The choice of tiles and of split-K. It comes from a model of the time, so from shapes alone and never from timing.

use super::layout::Layout;
use super::pair::Pair;
use super::segment::Segment;
use crate::DType;

pub(super) const TILE_ROWS: usize = 128;
/// The rows of a tile that one warp finishes.
pub(super) const STRIP_ROWS: usize = 32;
/// The inner positions of 16 bits that are loaded at a time, and the columns of 128 bytes.
pub(super) const STEP: usize = 64;
pub(super) const PANEL: usize = 64;
const MOST_PARTS: usize = 32;

// Times are an H100's, in microseconds.

/// The widths of tiles, and the time of a step of each.
const STEP_TIMES: [(usize, f64); 4] = [(256, 0.58), (192, 0.44), (128, 0.32), (64, 0.25)];
/// At the card's power limit, this share of its multiprocessors could keep that rate up.
const BUSY_SHARE: f64 = 0.88;
/// What any split costs; and for a tile 256 wide, writing a part and reading one back.
const SPLIT_TIME: f64 = 5.5;
const WRITE_TIME: f64 = 5.0;
const READ_TIME: f64 = 4.0;
/// An epilogue's time for a column of a tile and a unit of its weight, and the weight of its loop.
const EPILOGUE_TIME: f64 = 7.5e-4;
const LOOP_WEIGHT: usize = 4;
/// The share of the shorter of a tile's matmul and its epilogue that the longer does not hide.
const UNHIDDEN: f64 = 0.25;

/// A step takes this much longer if an operand's lines do not start on multiples of 128 bytes, since each box then
/// touches twice the cache lines.
const MISALIGNED: f64 = 1.3;

/// cuBLASLt's rate in 16 bits for each multiprocessor, and what it takes to start.
const LIBRARY_FLOPS: f64 = 6.2e6;
const LIBRARY_START: f64 = 3.0;
/// The bytes of an addend, and of a second result, that cost it a microsecond.
const LIBRARY_READS: f64 = 4e6;
const LIBRARY_WRITES: f64 = 1.8e6;

/// The fields are those of `Schedule` in `schedule.cuh`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Tiling {
    pub multiprocessors: usize,
    pub tile_columns: usize,
    pub tiles_down: usize,
    pub tiles_across: usize,
    pub split_tiles: usize,
    pub parts: usize,
    pub steps: usize,
    pub owner_steps: usize,
    pub microseconds: f64,
}

impl Segment {
    /// Its tiles down and across.
    pub(super) fn tiles(&self, tile_columns: usize) -> [usize; 2] {
        [self.sizes[0].div_ceil(TILE_ROWS), (self.sizes[1] * self.products()).div_ceil(tile_columns)]
    }

    /// An estimate of cuBLASLt's time for a segment that is one matmul.
    pub fn library_microseconds(&self, multiprocessors: usize) -> Option<f64> {
        let bare = [self.bare()];
        let layout = Layout::of(&bare)?;
        let own = Tiling::best(&bare, &layout, multiprocessors, None);
        let rate = LIBRARY_FLOPS * if self.pairs[0].is_fp8() { 2.0 } else { 1.0 };
        let by_arithmetic = self.flops() as f64 / (rate * multiprocessors as f64) + LIBRARY_START;
        // It is behind by a part of a step for each tile, which shows where tiles are many and short. It is ahead where
        // they are few, since it has more shapes of them, and splits K through a cluster's shared memory.
        let is_behind = !layout.is_mn_major[0] && own.whole_tiles() >= 2 * multiprocessors && own.steps >= 8;
        let matmul = by_arithmetic
            .min(own.microseconds * if is_behind { 0.985 + 1.4 / own.steps as f64 } else { 0.97 });
        let read: usize = self.reads.iter().skip(1).map(|(_, view)| view.distinct_bytes()).sum();
        let stored: usize = self.epilogue.result_types().skip(1).map(DType::size).sum();
        let memory =
            read as f64 / LIBRARY_READS + (stored * self.sizes[0] * self.sizes[1]) as f64 / LIBRARY_WRITES;
        Some(matmul * if self.is_bare() { 1.0 } else { 1.04 } + memory)
    }
}

impl Tiling {
    pub fn best(
        segments: &[Segment],
        layout: &Layout,
        multiprocessors: usize,
        wanted: Option<[usize; 2]>,
    ) -> Tiling {
        let (first, joined) = (&segments[0], usize::from(!layout.is_stacked));
        let steps: usize = first.pairs.iter().map(Pair::steps).sum();
        let weight = |own: &Segment| {
            if own.is_bare() { 0 } else { own.epilogue.weight() + LOOP_WEIGHT + 3 * own.row_parts() }
        };
        let weight = segments.iter().map(weight).max().unwrap_or(0);
        let unit = PANEL * first.products() * layout.span;
        let mut tilings = Vec::new();
        for (tile_columns, step) in STEP_TIMES.into_iter().filter(|(width, _)| width.is_multiple_of(unit)) {
            let step = if layout.is_aligned { step } else { MISALIGNED * step };
            let mut tiles = first.tiles(tile_columns);
            tiles[joined] = segments.iter().map(|own| own.tiles(tile_columns)[joined]).sum();
            let [tiles_down, tiles_across] = tiles;
            let epilogue = EPILOGUE_TIME * (weight * tile_columns / first.products()) as f64;
            let whole = Tiling {
                multiprocessors,
                tile_columns,
                tiles_down,
                tiles_across,
                split_tiles: 0,
                parts: 1,
                steps,
                owner_steps: 0,
                microseconds: 0.0,
            };
            let splits = (2..=MOST_PARTS.min(steps)).filter_map(|parts| whole.split(parts, step));
            let timed = |own: Tiling| Tiling { microseconds: own.time(step, epilogue), ..own };
            tilings.extend([whole].into_iter().chain(splits).map(timed));
        }
        let distance = |own: &Tiling| {
            wanted.map(|[columns, parts]| [own.tile_columns.abs_diff(columns), own.parts.abs_diff(parts)])
        };
        let best = tilings
            .into_iter()
            .min_by(|a, b| distance(a).cmp(&distance(b)).then(a.microseconds.total_cmp(&b.microseconds)));
        best.expect("the widest tile suits every layout")
    }

    /// Divides the tiles of the last wave, so that the spare blocks have written their parts when the owners end.
    fn split(self, parts: usize, step: f64) -> Option<Tiling> {
        let (split_tiles, helpers) = (self.whole_tiles() % self.multiprocessors, parts - 1);
        let turns = (split_tiles * helpers).div_ceil(self.multiprocessors - split_tiles) as f64;
        let write_steps = WRITE_TIME * self.tile_columns as f64 / 256.0 / step;
        let even = turns * (self.steps as f64 + helpers as f64 * write_steps) / (turns + helpers as f64);
        let owner_steps = (even.ceil() as usize).min(self.steps - helpers);
        // The kernel counts a part's steps in 32 bits.
        (split_tiles > 0 && self.steps < 1 << 26).then_some(Tiling {
            split_tiles,
            parts,
            owner_steps,
            ..self
        })
    }

    /// Until the last block ends.
    fn time(&self, step: f64, epilogue: f64) -> f64 {
        let waves = self.whole_tiles().div_ceil(self.multiprocessors);
        let longest = (waves * self.steps + self.owner_steps) as f64;
        let even = (self.tiles_down * self.tiles_across * self.steps) as f64
            / (BUSY_SHARE * self.multiprocessors as f64);
        let reading = (self.parts - 1) as f64 * READ_TIME * self.tile_columns as f64 / 256.0;
        let (gathering, overlaps) =
            if self.parts > 1 { (SPLIT_TIME + reading, waves) } else { (0.0, waves - 1) };
        let matmul = self.steps as f64 * step;
        let delay = (epilogue - matmul).max(0.0) + UNHIDDEN * epilogue.min(matmul);
        // Among tilings that the power limit makes equal, the one with the shortest path is best.
        step * (0.9 * longest.max(even) + 0.1 * longest) + gathering + overlaps as f64 * delay + epilogue
    }

    pub fn whole_tiles(&self) -> usize {
        self.tiles_down * self.tiles_across - self.split_tiles
    }

    pub fn units(&self) -> usize {
        self.whole_tiles() + self.split_tiles * self.parts
    }

    /// The tiles across a band. Bands are equal, and have at least 2048 columns.
    pub fn band(&self) -> usize {
        self.tiles_across.div_ceil((self.tiles_across * self.tile_columns / 2048).max(1))
    }
}
