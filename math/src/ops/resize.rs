//! Giving one axis another length: by interpolation, by adaptive pooling, or by padding with its own elements. Each
//! gathers the positions that a result reads, which the host works out.

use hotloop_hl::Result;

use crate::tensor::require;
use crate::{Axis, DType, Tensor};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Filter {
    Nearest,
    NearestExact,
    Linear,
    Cubic,
}

/// How [`Tensor::resize`] interpolates, as in PyTorch's `interpolate` with no antialiasing.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Resize {
    filter: Filter,
    align_corners: bool,
    scale: Option<f64>,
}

impl Resize {
    /// The element in which each new one starts.
    pub const NEAREST: Resize = Resize::by(Filter::Nearest);
    /// The element in which each new one has its centre.
    pub const NEAREST_EXACT: Resize = Resize::by(Filter::NearestExact);
    /// A line through two elements. On both axes of an image, that is bilinear.
    pub const LINEAR: Resize = Resize::by(Filter::Linear);
    /// Keys' cubic convolution of four elements, with a = -0.75. On both axes of an image, that is bicubic.
    pub const CUBIC: Resize = Resize::by(Filter::Cubic);

    const fn by(filter: Filter) -> Resize {
        Resize { filter, align_corners: false, scale: None }
    }

    /// For a line or a cubic: has the centres of the first and of the last elements meet, and not their outer edges.
    pub fn align_corners(self, align_corners: bool) -> Resize {
        Resize { align_corners, ..self }
    }

    /// Sets the factor by which the axis grows, where the new length is that product rounded down.
    pub fn scale(self, scale: f64) -> Resize {
        Resize { scale: Some(scale), ..self }
    }

    /// The positions that element `new` of `len` reads among `old`, with their weights. In f32, as PyTorch rounds them.
    fn taps(self, new: usize, len: usize, old: usize) -> Vec<(f32, f32)> {
        let (new, step) =
            (new as f32, self.scale.map_or(old as f32 / len as f32, |scale| (1.0 / scale) as f32));
        let centre = match self.align_corners {
            true => new * ((old - 1) as f32 / (len - 1).max(1) as f32),
            false => (new + 0.5) * step - 0.5,
        };
        let around = |offsets: &[f32], weight: fn(f32) -> f32| {
            let positions = offsets.iter().map(|offset| centre.floor() + offset);
            Vec::from_iter(positions.map(|position| (position, weight((position - centre).abs()))))
        };
        match self.filter {
            Filter::Nearest => vec![((new * step).floor(), 1.0)],
            Filter::NearestExact => vec![(((new + 0.5) * step).floor(), 1.0)],
            Filter::Linear => around(&[0.0, 1.0], |distance| 1.0 - distance),
            Filter::Cubic => around(&[-1.0, 0.0, 1.0, 2.0], |x| match x <= 1.0 {
                true => (1.25 * x - 2.25) * x * x + 1.0,
                false => -0.75 * (((x - 5.0) * x + 8.0) * x - 4.0),
            }),
        }
    }
}

impl Tensor {
    /// The floats along `axis`, interpolated to `len` positions.
    ///
    /// ```
    /// # use hotloop_math::{Resize, Tensor};
    /// let image = Tensor::from_slice(&[0.0f32, 4.0], [1, 2])?;
    /// let bilinear = image.resize(-2, 1, Resize::LINEAR)?.resize(-1, 4, Resize::LINEAR)?;
    /// assert_eq!(bilinear.to_vec::<f32>()?, [0.0, 1.0, 3.0, 4.0]);
    /// # Ok::<(), hotloop_hl::Error>(())
    /// ```
    #[track_caller]
    pub fn resize(&self, axis: impl Axis, len: usize, how: Resize) -> Result<Tensor> {
        let (axis, old) = self.resizable("resize", axis, len)?;
        let scale = how.scale.unwrap_or(1.0);
        require!(
            self,
            "resize",
            scale > 0.0 && scale.is_finite(),
            "the scale is {scale}; it must be above 0"
        );
        if len == old && scale == 1.0 {
            return Ok(self.clone());
        }
        let taps = (0..len).flat_map(|new| how.taps(new, len, old));
        // A position before the first becomes 0.
        self.weighted_sums(
            axis,
            len,
            taps.map(|(position, weight)| ((position as usize).min(old - 1), weight)),
        )
    }

    /// The means of `len` windows that cover `axis`, and overlap where they cannot be equal.
    #[track_caller]
    pub fn adaptive_avg_pool(&self, axis: impl Axis, len: usize) -> Result<Tensor> {
        let (axis, old) = self.resizable("adaptive_avg_pool", axis, len)?;
        if old.is_multiple_of(len) {
            return self.unflatten(axis, [len, old / len])?.mean_over(axis + 1)?.cast(self.dtype());
        }
        self.weighted_sums(axis, len, windows(old, len))
    }

    /// The maxima of the windows of [`adaptive_avg_pool`](Tensor::adaptive_avg_pool). Ties share the gradient.
    #[track_caller]
    pub fn adaptive_max_pool(&self, axis: impl Axis, len: usize) -> Result<Tensor> {
        let (axis, old) = self.resizable("adaptive_max_pool", axis, len)?;
        if old.is_multiple_of(len) {
            return self.unflatten(axis, [len, old / len])?.max_over(axis + 1);
        }
        let taps = self.picked(axis, windows(old, len).map(|(position, _)| position))?;
        taps.unflatten(axis, [len, taps.shape()[axis] / len])?.max_over(axis + 1)
    }

    /// A copy with `before` and `after` more positions along `axis`, which mirror those beside each end.
    #[track_caller]
    pub fn pad_reflect(&self, axis: impl Axis, [before, after]: [usize; 2]) -> Result<Tensor> {
        let axis = axis.resolve(self.shape()).map_err(self.blame("pad_reflect"))?;
        let old = self.shape()[axis];
        require!(
            self,
            "pad_reflect",
            before.max(after) < old,
            "{old} positions cannot mirror {before} and {after}"
        );
        self.picked(axis, (1..=before).rev().chain(0..old).chain((old - 1 - after..old - 1).rev()))
    }

    /// A copy with `before` and `after` more positions along `axis`, which repeat those at each end.
    #[track_caller]
    pub fn pad_replicate(&self, axis: impl Axis, [before, after]: [usize; 2]) -> Result<Tensor> {
        let axis = axis.resolve(self.shape()).map_err(self.blame("pad_replicate"))?;
        let old = self.shape()[axis];
        require!(
            self,
            "pad_replicate",
            old > 0,
            "axis {axis} of shape {:?} has nothing to repeat",
            self.shape()
        );
        let repeated = |position: usize, count: usize| {
            let mut shape = self.shape().to_vec();
            shape[axis] = count;
            self.slice(axis, position..=position)?.broadcast_to(shape)
        };
        Tensor::concat(&[&repeated(0, before)?, self, &repeated(old - 1, after)?], axis)
    }

    /// The axis and its length.
    #[track_caller]
    fn resizable(&self, name: &'static str, axis: impl Axis, len: usize) -> Result<(usize, usize)> {
        let axis = axis.resolve(self.shape()).map_err(self.blame(name))?;
        let (old, lens) = (self.shape()[axis], 1..=1 << f32::MANTISSA_DIGITS);
        require!(self, name, self.dtype().is_float(), "needs floats, not {}", self.dtype());
        let fits = lens.contains(&old) && lens.contains(&len);
        require!(self, name, fits, "cannot make {len} positions of {old}: both are from 1 to {}", lens.end());
        Ok((axis, old))
    }

    #[track_caller]
    fn picked(&self, axis: usize, positions: impl Iterator<Item = usize>) -> Result<Tensor> {
        let bytes = Vec::from_iter(positions.flat_map(|position| (position as i64).to_le_bytes()));
        let positions = Tensor::from_bytes(&bytes, DType::I64, [bytes.len() / 8], self.device())?;
        self.transpose(0, axis)?.gather_rows(&positions)?.transpose(0, axis)
    }

    /// `taps` has as many positions, with their weights, for each of the `len` results.
    #[track_caller]
    fn weighted_sums(
        &self,
        axis: usize,
        len: usize,
        taps: impl Iterator<Item = (usize, f32)>,
    ) -> Result<Tensor> {
        let (positions, weights): (Vec<usize>, Vec<f32>) = taps.unzip();
        let shape = [vec![weights.len()], vec![1; self.rank() - 1 - axis]].concat();
        let factors = Tensor::from_bytes(bytemuck::cast_slice(&weights), DType::F32, shape, self.device())?;
        let terms = self.picked(axis, positions.into_iter())?.mul(factors)?;
        terms.unflatten(axis, [len, weights.len() / len])?.sum_over(axis + 1)?.cast(self.dtype())
    }
}

/// The positions of each adaptive window, with their shares. A short one repeats its last, to be as long as the others.
fn windows(old: usize, len: usize) -> impl Iterator<Item = (usize, f32)> {
    let window = move |new: usize| new * old / len..((new + 1) * old).div_ceil(len);
    let longest = (0..len).map(|new| window(new).len()).max().unwrap_or(0);
    (0..len).map(window).flat_map(move |own| {
        (own.start..own.start + longest).map(move |position| {
            let copies = if position + 1 < own.end { 1 } else { longest + 1 - own.len() };
            (position.min(own.end - 1), 1.0 / (own.len() * copies) as f32)
        })
    })
}
