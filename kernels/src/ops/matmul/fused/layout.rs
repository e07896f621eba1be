//! Whether the Hopper kernel can run some segments, and how their operands lie for it.

use super::super::Storage;
use super::pair::{Factor, Pair};
use super::segment::{Axis, Kind, Segment, Source, Summary};
use super::tiling::{PANEL, STEP};
use crate::ops::elementwise::Access;
use crate::ops::elementwise::fused::{Runs, Walk};
use crate::{DType, View};

/// Limits that keep the kernel's argument within 4 KB, and its registers and compile time small.
const MOST_SEGMENTS: usize = 4;
const MOST_MAPS: usize = 20;
const MOST_READS: usize = 12;
const MOST_RESULTS: usize = 8;
const MOST_COLUMN_SUMS: usize = 3;
const MOST_WORDS: usize = 150;
const HEAVIEST: usize = 160;
/// The registers of an epilogue thread that its inputs may take.
pub(super) const INPUT_REGISTERS: usize = 72;

/// What all segments of a launch have in common.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Layout {
    /// For A and for B in 16 bits: whether K runs down its columns in memory, and not along its rows as in fp8.
    pub is_mn_major: [bool; 2],
    /// Whether the lines of the largest operands start on multiples of 128 bytes.
    pub is_aligned: bool,
    /// Whether the segments lie one below the other, and not side by side.
    pub is_stacked: bool,
    /// The most neighbouring panels that an epilogue reads together.
    pub span: usize,
}

/// Whether K runs down the columns of operand `side`; none if TMA cannot read it.
fn is_mn_major(factor: &Factor, side: usize) -> Option<bool> {
    let (view, Storage { transposed, leading }) = (factor.view(), Storage::of(factor.view())?);
    let fits = ((leading | view.offset()) * view.dtype().size()).is_multiple_of(16)
        && view.shape().iter().all(|&size| size < 1 << 30);
    (fits && leading < 1 << 30).then_some(transposed == (side == 0))
}

impl Segment {
    /// The elements of a row that a thread takes.
    pub(super) fn vector(&self) -> usize {
        self.piece_columns() / 8
    }

    /// The pairs in the kernel's order: those in fp8 come first, and those that fill less than a step last.
    pub(super) fn ordered_pairs(&self) -> Vec<&Pair> {
        let mut pairs = Vec::from_iter(&self.pairs);
        pairs.sort_by_key(|pair| (!pair.is_fp8(), pair.is_short()));
        pairs
    }

    /// The walk of a view that has the epilogue's shape.
    pub(super) fn walk(&self, view: &View) -> Walk {
        let (mut walk, mut inside) =
            (Walk { offset: view.offset(), rows: Runs::new(), columns: Runs::new() }, 1);
        for (&size, &stride) in view.shape().iter().zip(view.strides()).rev().filter(|axis| *axis.0 > 1) {
            let runs = if inside < self.sizes[1] { &mut walk.columns } else { &mut walk.rows };
            match runs.last_mut() {
                Some(inner) if inner.0 * inner.1 == stride => inner.0 *= size,
                _ => runs.push((size, stride)),
            }
            inside *= size;
        }
        walk
    }

    /// How many neighbouring panels hold all that each element takes from the products; none if two are too few.
    pub(super) fn span(&self) -> Option<usize> {
        let [rows, columns] = self.sizes;
        let mut span = 1;
        for (_, view) in self.reads.iter().filter(|read| matches!(read.0, Source::Product(_))) {
            if view.is_dense() && view.offset() == 0 {
                continue;
            }
            // The runs within a period stay inside it, and any other run steps from one period to the next.
            let walk = self.walk(view);
            let (&(count, step), inner) = walk.columns.split_last()?;
            let (period, within) =
                if count * step == columns { (step, inner) } else { (columns, &walk.columns[..]) };
            let reach = within.iter().fold(walk.offset, |reach, (len, stride)| reach + (len - 1) * stride);
            let is_local =
                walk.rows[..] == [(rows, columns)] && reach < period && (2 * PANEL).is_multiple_of(period);
            let is_possible = self.product != DType::F32 && (period <= PANEL || self.products() == 1);
            span = (is_local && is_possible).then(|| span.max(period.div_ceil(PANEL)))?;
        }
        Some(span)
    }

    /// The registers that an epilogue thread needs for the inputs and the sums of `batch` rows, and the next batch's.
    pub(super) fn input_registers(&self, batch: usize) -> usize {
        let (vector, mut bytes) = (self.vector(), 0);
        for (source, view) in &self.reads {
            let walk = self.walk(view);
            let each = view.dtype().size() * if walk.access(vector) == Access::Same { 1 } else { vector };
            bytes += match source {
                // The first reading of a product is counted with the kernel's own registers.
                Source::Product(_) => batch * each * usize::from(!view.is_dense()),
                Source::Value(_) => 2 * each.max(4) * if walk.is_per_column() { 1 } else { batch },
            };
        }
        bytes / 4 + vector * self.count(Kind::ColumnSum) + self.count(Kind::Summary(Summary::Maxima))
    }

    /// The results that have a number for each row of each piece.
    pub(super) fn row_parts(&self) -> usize {
        self.count(Kind::RowSum) + self.count(Kind::Summary(Summary::Norms))
    }

    /// The results of one kind.
    pub(super) fn count(&self, kind: Kind) -> usize {
        self.results.iter().filter(|result| result.1 == kind).count()
    }

    /// An upper bound of the words that its epilogue takes in the kernel's argument.
    fn words(&self) -> usize {
        let views = self.reads.iter().map(|read| &read.1).chain(self.epilogue.ramps());
        let operands: usize = views.map(|view| 2 * self.walk(view).rows.len() + 1).sum();
        2 + operands + self.results.len() + self.epilogue.expr().constants.len()
    }

    fn fits_the_kernel(&self) -> bool {
        let is_near = |view: &View| {
            let walk = self.walk(view);
            walk.inner().1 <= 1 && walk.rows.iter().chain(&walk.columns).all(|run| run.1 < 1 << 31)
        };
        let skips_whole_steps = self.zeros.as_ref().is_none_or(|zeros| {
            zeros.axis == Axis::Rows
                || self.pairs.iter().rev().skip(1).all(|own| own.inner().is_multiple_of(STEP))
                    && !self.pairs.iter().any(Pair::is_fp8)
        });
        let dtype = self.dtype();
        self.sizes[1].is_multiple_of(8)
            && self.sizes[0].saturating_mul(self.sizes[1]) < 1 << 40
            && matches!(dtype, DType::Bf16 | DType::F16)
            && (self.products() == 1 || self.product == dtype)
            && (1..=MOST_RESULTS).contains(&self.results.len())
            && self.reads.len() <= MOST_READS
            && self.count(Kind::ColumnSum) <= MOST_COLUMN_SUMS
            && self.epilogue.weight() <= HEAVIEST
            && self.reads.iter().all(|(source, view)| matches!(source, Source::Product(_)) || is_near(view))
            && self.epilogue.ramps().iter().flat_map(View::strides).all(|&stride| stride < 1 << 31)
            && self.input_registers(1) <= INPUT_REGISTERS
            && skips_whole_steps
    }
}

impl Layout {
    pub fn of(segments: &[Segment]) -> Option<Layout> {
        let first = segments.first()?;
        let [a, b] = first.operands();
        let model = |is_fp8: bool| first.pairs.iter().find(|pair| pair.is_fp8() == is_fp8);
        let mut majors = [false; 2];
        for (side, factor) in model(false).into_iter().flat_map(Pair::factors).take(2).enumerate() {
            majors[side] = is_mn_major(factor, side)?;
        }
        // One instruction serves all pairs in fp8, and one all others.
        let lies_alike = |pair: &Pair| {
            pair.factors().zip([0, 1, 1]).all(|(factor, side)| {
                let like = model(pair.is_fp8()).and_then(|model| model.factors().nth(side));
                is_mn_major(factor, side) == Some(majors[side] && !pair.is_fp8())
                    && like.is_some_and(|like| like.format() == factor.format())
            })
        };
        // One kernel and one schedule serve all segments.
        let is_stacked = segments.iter().any(|own| own.operands()[0] != a);
        let common = |own: &Segment| {
            let pairs = own
                .ordered_pairs()
                .into_iter()
                .map(|pair| (pair.inner(), pair.is_fp8(), pair.b.each_ref().map(Option::is_some)));
            (own.sizes[usize::from(is_stacked)], own.dtype(), own.product, Vec::from_iter(pairs))
        };
        let fits = |own: &Segment| {
            own.fits_the_kernel()
                && own.pairs.iter().all(lies_alike)
                && (segments.len() == 1 || own.zeros.is_none() && common(own) == common(first))
        };
        let is_small = segments.len() <= MOST_SEGMENTS
            && segments.len() * (first.pairs.len() * (1 + first.products()) + 1) <= MOST_MAPS;
        if !(is_small
            && segments.iter().all(fits)
            && segments.iter().map(Segment::words).sum::<usize>() <= MOST_WORDS)
        {
            return None;
        }
        let span = segments.iter().try_fold(1, |span, own| Some(own.span()?.max(span)))?;
        let is_aligned = [a, b].iter().all(|(_, view)| {
            Storage::of(view).is_some_and(|own| (own.leading * view.dtype().size()).is_multiple_of(2 * PANEL))
        });
        Some(Layout { is_mn_major: majors, is_aligned, is_stacked, span })
    }
}
