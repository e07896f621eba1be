//! What the operations on batches of images share: their layout, and the window that slides over them.
//!
//! Shapes are `[batch, channels, height, width]`, and the channels of a pixel are neighbours in memory.

pub(crate) mod cpu;
pub(crate) mod cuda;

use hotloop_hl::{Result, ensure};

use crate::op::expect_like;
use crate::{DType, View};

/// The view with no gaps of `[batch, channels, height, width]` in which the channels lie innermost.
pub fn channels_last(dtype: DType, shape: [usize; 4]) -> Result<View> {
    View::in_order(dtype, &shape, &[0, 2, 3, 1])
}

/// Checks that `view` is [`channels_last`] of `dtype` and `shape`.
pub(crate) fn expect(view: &View, dtype: DType, shape: [usize; 4]) -> Result<()> {
    expect_like(view, &channels_last(dtype, shape)?)
}

/// A window that slides over an image. Each pair is for the height and the width.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Window {
    /// How many pixels it reads, which are its taps.
    pub size: [usize; 2],
    /// The distance between its places.
    pub stride: [usize; 2],
    /// How far it may reach past each edge.
    pub padding: [usize; 2],
    /// The distance between its taps.
    pub dilation: [usize; 2],
}

/// A window over a batch of images that it fits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Sweep {
    pub(crate) window: Window,
    pub(crate) batch: usize,
    pub(crate) channels: usize,
    /// The height and width of an image.
    pub(crate) input: [usize; 2],
    /// The window's places down and across an image.
    pub(crate) output: [usize; 2],
}

impl Window {
    /// This window over images of `shape`, or the reason that it does not fit them.
    pub(crate) fn over(self, shape: &[usize]) -> Result<Sweep> {
        ensure!(shape.len() == 4, "expected [batch, channels, height, width], found shape {shape:?}");
        // With this bound, every coordinate fits an i64.
        const LARGEST: usize = i32::MAX as usize;
        let Window { size, stride, padding, dilation } = self;
        for (name, pair, least) in [
            ("kernel size", size, 1),
            ("stride", stride, 1),
            ("padding", padding, 0),
            ("dilation", dilation, 1),
        ] {
            let fits = pair.iter().all(|value| (least..=LARGEST).contains(value));
            ensure!(fits, "the {name} is {pair:?}, outside {least} to {LARGEST}");
        }
        let input = [shape[2], shape[3]];
        let span = [0, 1].map(|axis| (size[axis] - 1) * dilation[axis] + 1);
        let padded = [0, 1].map(|axis| input[axis].saturating_add(2 * padding[axis]));
        ensure!(
            span[0] <= padded[0] && span[1] <= padded[1],
            "a kernel that spans {span:?} does not fit images of {input:?} with padding {padding:?}"
        );
        let output = [0, 1].map(|axis| (padded[axis] - span[axis]) / stride[axis] + 1);
        Ok(Sweep { window: self, batch: shape[0], channels: shape[1], input, output })
    }
}

impl Sweep {
    pub(crate) fn input_shape(&self) -> [usize; 4] {
        [self.batch, self.channels, self.input[0], self.input[1]]
    }

    pub(crate) fn output_shape(&self, channels: usize) -> [usize; 4] {
        [self.batch, channels, self.output[0], self.output[1]]
    }

    pub(crate) fn taps(&self) -> usize {
        self.window.size[0] * self.window.size[1]
    }

    /// The pixels of the whole input.
    pub(crate) fn pixels(&self) -> usize {
        self.batch * self.input[0] * self.input[1]
    }

    /// The window's places over the whole batch, which are the pixels of the output.
    pub(crate) fn places(&self) -> usize {
        self.batch * self.output[0] * self.output[1]
    }

    /// The position along `axis` that `tap` reads at `place`; none in the padding.
    #[inline(always)]
    pub(crate) fn source(&self, axis: usize, place: usize, tap: usize) -> Option<usize> {
        let Window { stride, padding, dilation, .. } = &self.window;
        let position = (place * stride[axis] + tap * dilation[axis]).wrapping_sub(padding[axis]);
        (position < self.input[axis]).then_some(position)
    }

    /// The places along `axis` whose span meets `positions`.
    pub(crate) fn places_over(
        &self,
        axis: usize,
        positions: &std::ops::Range<usize>,
    ) -> std::ops::Range<usize> {
        let Window { size, stride, padding, dilation } = &self.window;
        let first = (positions.start + padding[axis]).saturating_sub((size[axis] - 1) * dilation[axis]);
        let end = (positions.end + padding[axis]).div_ceil(stride[axis]).min(self.output[axis]);
        first.div_ceil(stride[axis]).min(end)..end
    }
}
