//! Making images smaller by pooling, and larger by repeating pixels.

use hotloop_hl::Result;
use hotloop_kernels::ops::image::Window;
use hotloop_kernels::ops::pool::Pool;

use crate::dispatch::{apply, apply_n};
use crate::tensor::require;
use crate::{DType, Size2d, Tensor};

/// The window of a pooling. A size alone converts to one: `x.max_pool2d(2)`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct PoolOptions {
    window: Window,
    ceil_mode: bool,
    counts_padding: bool,
}

impl PoolOptions {
    /// Windows of `size` that lie side by side, with no padding. Pixels left over at the far edges are dropped.
    pub fn new(size: impl Size2d) -> Self {
        let window = Window { size: size.pair(), stride: size.pair(), padding: [0; 2], dilation: [1; 2] };
        PoolOptions { window, ceil_mode: false, counts_padding: true }
    }

    /// Sets the distance between the window's places.
    pub fn stride(self, stride: impl Size2d) -> Self {
        PoolOptions { window: Window { stride: stride.pair(), ..self.window }, ..self }
    }

    /// Sets how far the window may reach past each edge: at most half its size.
    pub fn padding(self, padding: impl Size2d) -> Self {
        PoolOptions { window: Window { padding: padding.pair(), ..self.window }, ..self }
    }

    /// Keeps the pixels that are left over at the far edges, in a window that reaches past the padding.
    pub fn ceil_mode(self, ceil_mode: bool) -> Self {
        PoolOptions { ceil_mode, ..self }
    }

    /// Sets whether a mean counts the padding, as it does at first.
    pub fn count_padding(self, counts_padding: bool) -> Self {
        PoolOptions { counts_padding, ..self }
    }

    /// How many of the elements of each place's window a mean counts, along an axis of `len` pixels.
    fn counts(self, axis: usize, len: usize) -> Vec<usize> {
        let Window { size, stride, padding, .. } = self.window;
        let (size, stride, padding) = (size[axis], stride[axis], padding[axis]);
        let counted = if self.counts_padding { 0..len + 2 * padding } else { padding..len + padding };
        let reach = len + 2 * padding + if self.ceil_mode { stride - 1 } else { 0 };
        let starts = (0..len + padding).step_by(stride).take_while(|start| start + size <= reach);
        starts.map(|start| counted.end.min(start + size) - counted.start.max(start)).collect()
    }
}

impl<S: Size2d> From<S> for PoolOptions {
    fn from(size: S) -> Self {
        Self::new(size)
    }
}

impl Tensor {
    /// The largest value under each place of a window over `[batch, channels, height, width]`; NaN if there
    /// is one. Of equal values, the first gets the gradient.
    #[track_caller]
    pub fn max_pool2d(&self, window: impl Into<PoolOptions>) -> Result<Tensor> {
        self.pooled_by("max_pool2d", window.into(), true)
    }

    /// The mean under each place of a window over `[batch, channels, height, width]`. Padding counts as zeros.
    #[track_caller]
    pub fn avg_pool2d(&self, window: impl Into<PoolOptions>) -> Result<Tensor> {
        self.pooled_by("avg_pool2d", window.into(), false)
    }

    /// The `[batch, channels]` means of `[batch, channels, height, width]` images, in their type.
    #[track_caller]
    pub fn global_avg_pool2d(&self) -> Result<Tensor> {
        self.require_pixels("global_avg_pool2d")?;
        self.mean_over([2, 3])?.cast(self.dtype())
    }

    /// The `[batch, channels]` maxima of `[batch, channels, height, width]` images. Ties share the gradient.
    #[track_caller]
    pub fn global_max_pool2d(&self) -> Result<Tensor> {
        self.require_pixels("global_max_pool2d")?;
        self.max_over([2, 3])
    }

    /// Repeats each pixel of `[batch, channels, height, width]` images `factor` times, down and across.
    #[track_caller]
    pub fn upsample_nearest2d(&self, factor: impl Size2d) -> Result<Tensor> {
        const NAME: &str = "upsample_nearest2d";
        self.require_pixels(NAME)?;
        let ([batch, channels, height, width], [down, across]) = (self.dims()?, factor.pair());
        require!(
            self,
            NAME,
            down > 0 && across > 0,
            "the factor is {:?}; it must be above 0",
            [down, across]
        );
        // With the channels last, which is how a convolution reads the result.
        let pixels = self.permute([0, 2, 3, 1])?.reshape([batch, height, 1, width, 1, channels])?;
        let repeated = pixels.broadcast_to([batch, height, down, width, across, channels])?;
        repeated
            .reshape([batch, height.saturating_mul(down), width.saturating_mul(across), channels])?
            .permute([0, 3, 1, 2])
    }

    #[track_caller]
    fn require_pixels(&self, name: &'static str) -> Result<()> {
        require!(self, name, self.dtype().is_float(), "needs floats, not {}", self.dtype());
        require!(
            self,
            name,
            self.rank() == 4 && !self.shape()[2..].contains(&0),
            "expected [batch, channels, height, width] with at least one pixel, found shape {:?}",
            self.shape()
        );
        Ok(())
    }

    /// The kernel knows neither `ceil_mode` nor means without the padding, so this pads before it and rescales after.
    #[track_caller]
    fn pooled_by(&self, name: &'static str, options: PoolOptions, max: bool) -> Result<Tensor> {
        let window @ Window { size, stride, padding, .. } = options.window;
        if !options.ceil_mode && (max || options.counts_padding) {
            return self.pooled(name, window, max);
        }
        self.require_pixels(name)?;
        let is_sound = |axis: usize| {
            let sizes = 1..=i32::MAX as usize;
            sizes.contains(&size[axis]) && sizes.contains(&stride[axis]) && padding[axis] <= size[axis] / 2
        };
        let counts = [0, 1].map(|axis| match is_sound(axis) {
            true => options.counts(axis, self.shape()[2 + axis]),
            false => Vec::new(),
        });
        require!(
            self,
            name,
            counts.iter().all(|counts| !counts.is_empty()),
            "windows of {size:?} with stride {stride:?} and padding {padding:?} do not fit shape {:?}",
            self.shape()
        );
        let mut padded = self.clone();
        for axis in 0..2 {
            let reach = (counts[axis].len() - 1) * stride[axis] + size[axis];
            let lacking = reach.saturating_sub(self.shape()[2 + axis] + 2 * padding[axis]);
            if lacking > 0 {
                padded = padded.pad(2 + axis, [0, lacking], if max { f64::NEG_INFINITY } else { 0.0 })?;
            }
        }
        let pooled = padded.pooled(name, window, max)?;
        if max {
            return Ok(pooled);
        }
        let (area, [down, across]) = ((size[0] * size[1]) as f32, &counts);
        let factors = down.iter().flat_map(|tall| across.iter().map(move |wide| area / (tall * wide) as f32));
        let bytes = Vec::from_iter(factors.flat_map(f32::to_le_bytes));
        pooled
            .mul(Tensor::from_bytes(&bytes, DType::F32, [down.len(), across.len()], self.device())?)?
            .cast(self.dtype())
    }

    #[track_caller]
    fn pooled(&self, name: &'static str, window: Window, max: bool) -> Result<Tensor> {
        let op = Pool::new(self.shape(), window, max).map_err(self.blame(name))?;
        let input = self.channels_last(self.dtype())?;
        let mut results = apply(op, &[&input])?;
        Ok(results.remove(0).with_gradient(&[&input], move |back, _| {
            let gradient = back.gradient.channels_last(back.output.dtype())?;
            let [spread] = apply_n(op.gradient(), &Vec::from_iter([&gradient].into_iter().chain(&results)))?;
            Ok(spread)
        }))
    }
}
