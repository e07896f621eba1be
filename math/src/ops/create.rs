//! Making tensors: constants, ranges and random numbers. They are made on the worker's device.

use hotloop_hl::{Device, Result, Worker, error};
use hotloop_kernels::ops::elementwise::Builder;
use hotloop_kernels::{DType, View};

use crate::formula::{Draw, Formula};
use crate::site::blame;
use crate::{Scalar, Tensor};

impl Tensor {
    /// A tensor of zeros.
    #[track_caller]
    pub fn zeros(shape: impl AsRef<[usize]>, dtype: DType) -> Result<Tensor> {
        Self::full(shape, 0, dtype)
    }

    /// A tensor of ones.
    #[track_caller]
    pub fn ones(shape: impl AsRef<[usize]>, dtype: DType) -> Result<Tensor> {
        Self::full(shape, 1, dtype)
    }

    /// A tensor with `value` in every element. It is an error if that does not fit an integer `dtype`.
    #[track_caller]
    pub fn full(shape: impl AsRef<[usize]>, value: impl Into<Scalar>, dtype: DType) -> Result<Tensor> {
        Self::full_on(Worker::device(), shape.as_ref(), value.into(), dtype)
    }

    /// A tensor of this one's shape, type and device, with `value` in every element.
    #[track_caller]
    pub fn full_like(&self, value: impl Into<Scalar>) -> Result<Tensor> {
        Self::full_on(self.device(), self.shape(), value.into(), self.dtype())
    }

    #[track_caller]
    pub(crate) fn full_on(device: Device, shape: &[usize], value: Scalar, dtype: DType) -> Result<Tensor> {
        let (builder, value) = (Builder::new(), value.element_of(dtype).map_err(blame("full", device))?);
        Formula::new("full", &builder, shape, device).run(value.term(&builder), dtype)
    }

    /// The numbers 0, 1, and so on below `len`. It is an error if they do not fit an integer `dtype`.
    #[track_caller]
    pub fn arange(len: usize, dtype: DType) -> Result<Tensor> {
        Self::arange_on(Worker::device(), len, dtype)
    }

    #[track_caller]
    pub(crate) fn arange_on(device: Device, len: usize, dtype: DType) -> Result<Tensor> {
        Scalar::from(len.saturating_sub(1)).element_of(dtype).map_err(blame("arange", device))?;
        let (builder, shape) = (Builder::new(), [len]);
        let mut formula = Formula::new("arange", &builder, &shape, device);
        let position = formula.position(0).map_err(blame("arange", device))?;
        formula.run(position, dtype)
    }

    /// f32 numbers drawn evenly from above `low` up to `high`, by the worker's generator.
    ///
    /// From 0 to 1 they are the numbers that cuRAND's Philox generator gives for the same seed.
    #[track_caller]
    pub fn uniform(shape: impl AsRef<[usize]>, low: f64, high: f64) -> Result<Tensor> {
        Self::uniform_on(Worker::device(), shape.as_ref(), low, high)
    }

    #[track_caller]
    pub(crate) fn uniform_on(device: Device, shape: &[usize], low: f64, high: f64) -> Result<Tensor> {
        let draw = Draw::new(checked_draw("uniform", shape, &[low, high], high - low)?);
        let builder = Builder::new();
        let mut formula = Formula::new("uniform", &builder, shape, device);
        // The roundings of the width and of `low` can add up to more than `high`.
        let value = (formula.uniform(&draw)? * (high - low) + low).min(high);
        formula.run(value, DType::F32)
    }

    /// f32 numbers drawn from a normal distribution, by the worker's generator.
    #[track_caller]
    pub fn normal(shape: impl AsRef<[usize]>, mean: f64, deviation: f64) -> Result<Tensor> {
        let len = checked_draw("normal", shape.as_ref(), &[mean], deviation)?;
        let (builder, radii, angles) = (Builder::new(), Draw::new(len), Draw::new(len));
        let mut formula = Formula::new("normal", &builder, shape.as_ref(), Worker::device());
        // Box and Muller's transform. Each element has two numbers of its own, so any count works.
        let radius = (formula.uniform(&radii)?.ln() * -2.0).sqrt();
        let value = radius * (formula.uniform(&angles)? * std::f64::consts::TAU).cos() * deviation + mean;
        formula.run(value, DType::F32)
    }
}

/// The number of elements, checked before the generator moves. `places` are the distribution's mean or its ends.
#[track_caller]
fn checked_draw(name: &str, shape: &[usize], places: &[f64], spread: f64) -> Result<usize> {
    let blame = blame(name, Worker::device());
    if let Some(place) = places.iter().find(|&&place| !(place as f32).is_finite()) {
        return Err(blame(error!(Invalid, "the distribution reaches {place:?}, which is not a finite f32")));
    }
    if !(spread >= 0.0 && (spread as f32).is_finite()) {
        return Err(blame(error!(
            Invalid,
            "the distribution's width is {spread:?}; it must be a finite f32 and not negative"
        )));
    }
    Ok(View::dense(DType::F32, shape).map_err(blame)?.len())
}
