//! Images on the device: normalising, random resized crops and flips. Decoding them is left to the caller.

use hotloop_hl::ensure;
use serde::{Deserialize, Serialize};

use crate::{DType, Result, Tensor};

/// The least share of an image that a random crop covers. From scratch on ImageNet, 0.08 is usual; short runs do
/// better with more.
const LEAST_AREA: f64 = 0.35;
/// A random crop's width is up to this many times its height, or the other way round.
const MOST_STRETCH: f64 = 4.0 / 3.0;

/// How RGB images reach a model. The methods are tensor operations, so they can be part of a [`Step`](crate::Step).
///
/// ```
/// use hotloop::data::ImageTransform;
/// use hotloop::{DType, Tensor};
///
/// // Two photographs, one wide and one tall, both resized to a square.
/// let (pixels, aspects) = (Tensor::zeros([2, 40, 40, 3], DType::U8)?, Tensor::from_slice(&[1.5f32, 0.75], [2])?);
/// assert_eq!(ImageTransform::imagenet(32).augment(&pixels, &aspects)?.shape(), [2, 3, 32, 32]);
/// # Ok::<(), hotloop::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ImageTransform {
    /// The height and width that the model takes.
    pub size: usize,
    /// The share of the shorter side that the centre crop keeps, for evaluation: timm's `crop_pct`.
    pub crop: f64,
    /// Of each channel, for pixels from 0 to 1.
    pub mean: [f32; 3],
    /// The standard deviations, likewise.
    pub deviation: [f32; 3],
}

impl ImageTransform {
    /// ImageNet's means and deviations, and the centre crop of timm's ResNets.
    pub fn imagenet(size: usize) -> ImageTransform {
        ImageTransform { size, crop: 0.95, mean: [0.485, 0.456, 0.406], deviation: [0.229, 0.224, 0.225] }
    }

    /// From `[batch, height, width, 3]` pixels of 0 to 255 to normalised f32 `[batch, 3, height, width]`.
    #[track_caller]
    pub fn normalise(&self, pixels: &Tensor) -> Result<Tensor> {
        crate::check("normalise", || {
            ensure!(
                matches!(pixels.shape(), [_, _, _, 3]),
                "{:?} is not [batch, height, width, 3]",
                pixels.shape()
            );
            let of_channels = |values: [f32; 3]| Tensor::from_slice(&values, [3]);
            let inputs = [pixels, &of_channels(self.mean)?, &of_channels(self.deviation)?];
            let normalised = Tensor::map(inputs, DType::F32, |[pixel, mean, deviation]| {
                (pixel / 255.0 - mean) / deviation
            });
            normalised?.permute([0, 3, 1, 2])
        })
    }

    /// As [`normalise`](Self::normalise), for a random crop of each image, resized to `size` and flipped half of the
    /// time. The worker's generator decides.
    ///
    /// A crop covers 35% to all of its image, and is from 3:4 to 4:3 as far as that fits. `aspects` has each image's
    /// width over its height, from before it was resized to the batch's shape. The interpolation is bilinear, so
    /// that shape should be less than twice `size`.
    #[track_caller]
    pub fn augment(&self, pixels: &Tensor, aspects: &Tensor) -> Result<Tensor> {
        let images = self.normalise(pixels)?.contiguous()?;
        crate::check("augment", || {
            let [batch, _, height, width] = images.dims()?;
            ensure!(
                aspects.shape() == [batch],
                "{batch} images cannot have aspects of shape {:?}",
                aspects.shape()
            );
            let draw = |low, high| Tensor::uniform([batch], low, high);
            let (area, stretch) = (draw(LEAST_AREA, 1.0)?, draw(-MOST_STRETCH.ln(), MOST_STRETCH.ln())?);
            // The crop's width over its height, both as shares of the image's. A crop that is too large shrinks.
            let ratio = stretch.exp()?.div(aspects)?;
            let across = area.mul(&ratio)?.sqrt()?.minimum(&ratio)?.minimum(1.0)?;
            let down = across.div(&ratio)?;
            let (left, top) =
                (across.neg()?.add(1.0)?.mul(draw(0.0, 1.0)?)?, down.neg()?.add(1.0)?.mul(draw(0.0, 1.0)?)?);
            let is_flipped = draw(0.0, 1.0)?.le(0.5)?;
            let (left, across) =
                (is_flipped.select(left.add(&across)?, &left)?, is_flipped.select(across.neg()?, &across)?);

            let (columns, rows) =
                (self.interpolation(&left, &across, width)?, self.interpolation(&top, &down, height)?);
            let narrowed = images.reshape([batch, 3 * height, width])?.matmul(&columns.transpose(1, 2)?)?;
            rows.unsqueeze(1)?.matmul(&narrowed.reshape([batch, 3, height, self.size])?)
        })
    }

    /// The `[batch, size, len]` matrices that sample `len` pixels evenly from `start` over `extent`, which are shares.
    fn interpolation(&self, start: &Tensor, extent: &Tensor, len: usize) -> Result<Tensor> {
        let per_image = |values: &Tensor| values.unsqueeze(1)?.unsqueeze(2);
        let (to, from) =
            (Tensor::arange(self.size, DType::F32)?.unsqueeze(1)?, Tensor::arange(len, DType::F32)?);
        let (size, len) = (self.size as f64, len as f64);
        Tensor::map(
            [&per_image(start)?, &per_image(extent)?, &to, &from],
            DType::F32,
            |[start, extent, to, from]| {
                let place = ((start + extent * (to + 0.5) / size) * len - 0.5).max(0.0).min(len - 1.0);
                (-(place - from).abs() + 1.0).max(0.0)
            },
        )
    }
}
