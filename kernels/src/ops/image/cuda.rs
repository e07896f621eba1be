//! The source and launch shapes that the CUDA kernels on images share.

use hotloop_hl::Result;
use hotloop_hl::cuda::Grid;

use super::{Sweep, Window};
use crate::cuda::{Compiler, Source, THREADS};
use crate::{Call, DType, View};

/// The most of `channels`, up to 16 bytes' worth, that can always be read as one aligned piece.
pub(crate) fn vector(channels: usize, dtype: DType) -> usize {
    1 << (channels | (16 / dtype.size())).trailing_zeros()
}

impl Sweep {
    /// Whether offsets may not fit 32 bits.
    pub(crate) fn needs_wide_index(&self, call: &Call) -> bool {
        let Window { stride, padding, dilation, .. } = self.window;
        let lens = call.inputs().iter().chain(call.outputs()).map(View::len);
        lens.chain([stride, padding, dilation].concat()).any(|len| len >= 1 << 29)
    }

    /// Source with `window.cu` and the element type `T`. All sizes but the batch's are constants, so that
    /// loops unroll and divisions become products.
    pub(crate) fn source_for(&self, call: &Call) -> Source {
        let Window { size, stride, padding, dilation } = self.window;
        let wide = self.needs_wide_index(call);
        let mut source = Source::new()
            .element("T", call.inputs()[0].dtype())
            .element("Index", if wide { DType::I64 } else { DType::I32 })
            .constant("THREADS", THREADS)
            .constant("CHANNELS", format_args!("(Index){}", self.channels));
        for (axis, name) in ["Down", "Across"].into_iter().enumerate() {
            let sizes = [self.input, self.output, size, stride, padding, dilation].map(|pair| pair[axis]);
            let [input, output, size, stride, padding, dilation] = sizes;
            source = source.text(&format!(
                "struct {name} {{ static constexpr Index INPUT = {input}, OUTPUT = {output}, SIZE = {size}, \
                 STRIDE = {stride}, PADDING = {padding}, DILATION = {dilation}; }};"
            ));
        }
        source.text(include_str!("window.cu"))
    }
}

/// How a kernel that sums the rows of a tall matrix shares its threads out. See `columns.cu`.
#[derive(Clone, Copy)]
pub(crate) struct Columns {
    columns: usize,
    /// The columns of one block.
    side_by_side: usize,
    /// How many blocks share each column, and so how many partial sums it has.
    pub parts: usize,
}

impl Columns {
    pub fn new(rows: usize, columns: usize, compiler: &Compiler) -> Columns {
        let side_by_side = columns.next_power_of_two().min(16);
        let blocks = 2 * compiler.target().multiprocessors as usize;
        let parts =
            rows.div_ceil(4 * THREADS / side_by_side).min(blocks.div_ceil(columns.div_ceil(side_by_side)));
        Columns { columns, side_by_side, parts }
    }

    pub fn define(self, source: Source) -> Source {
        let source = source.constant("COLUMNS", self.columns).constant("SIDE_BY_SIDE", self.side_by_side);
        source.text(include_str!("columns.cu"))
    }

    pub fn grid(self) -> Result<Grid> {
        let mut grid = Grid::linear(self.columns.div_ceil(self.side_by_side), THREADS as u32)?;
        grid.blocks[1] = self.parts as u32;
        Ok(grid)
    }
}
