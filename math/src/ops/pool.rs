//! Making images smaller by pooling, and larger by repeating pixels.

use hotloop_hl::Result;
use hotloop_kernels::ops::image::Window;
use hotloop_kernels::ops::pool::Pool;

use crate::dispatch::{apply, apply_n};
use crate::tensor::require;
use crate::{Size2d, Tensor};

/// The window of a pooling. A size alone converts to one: `x.max_pool2d(2)`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct PoolOptions(Window);

impl PoolOptions {
    /// Windows of `size` that lie side by side, with no padding. Pixels left over at the far edges are dropped.
    pub fn new(size: impl Size2d) -> Self {
        PoolOptions(Window { size: size.pair(), stride: size.pair(), padding: [0; 2], dilation: [1; 2] })
    }

    /// Sets the distance between the window's places.
    pub fn stride(self, stride: impl Size2d) -> Self {
        PoolOptions(Window { stride: stride.pair(), ..self.0 })
    }

    /// Sets how far the window may reach past each edge: at most half its size.
    pub fn padding(self, padding: impl Size2d) -> Self {
        PoolOptions(Window { padding: padding.pair(), ..self.0 })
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
        self.pooled("max_pool2d", window.into().0, true)
    }

    /// The mean under each place of a window over `[batch, channels, height, width]`. Padding counts as zeros.
    #[track_caller]
    pub fn avg_pool2d(&self, window: impl Into<PoolOptions>) -> Result<Tensor> {
        self.pooled("avg_pool2d", window.into().0, false)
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
