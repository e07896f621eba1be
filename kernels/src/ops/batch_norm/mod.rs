//! The sums over each channel of [channels-last](crate::ops::image) images that batch normalisation needs.
//!
//! Applying them is elementwise, and is left to expressions that a step can join with their neighbours.

mod cpu;
mod cuda;

use hotloop_hl::{Result, ensure};

use crate::cuda::Compiler;
use crate::op::exactly;
use crate::ops::image;
use crate::ops::widened::in_f32;
use crate::{Call, CpuPlan, CudaPlan, DType, Op, View, Views};

/// From images, a weight, a running mean and a running unbiased variance: each channel's mean, one over its
/// deviation, that times the weight, and the running values moved towards the batch's if those are finite.
///
/// All but the images are f32 `[channels]`. Variances are summed around a mean, never as a mean of squares.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Statistics {
    /// What is added to the variance before its root is taken.
    pub epsilon: f32,
    /// The batch's share of the new running values.
    pub momentum: f32,
}

/// From the output's gradient, the images, and the mean and inverse deviation of [`Statistics`]: the weight's
/// gradient, the bias's, and the weight's times the inverse deviation over the number of pixels.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct GradientSums;

/// The pixels and the channels of a batch of images.
fn rows_and_channels(images: &View) -> [usize; 2] {
    let shape = images.shape();
    [shape[0] * shape[2] * shape[3], shape[1]]
}

/// Checks the inputs, and gives `outputs` vectors.
fn check(images: &[&View], vectors: &[&View], outputs: usize) -> Result<Views> {
    let (dtype, shape) = (images[0].dtype(), images[0].dims()?);
    ensure!(dtype.is_float(), "needs floats, not {dtype}");
    images.iter().try_for_each(|view| image::expect(view, dtype, shape))?;
    ensure!(
        rows_and_channels(images[0])[0] > 1,
        "training needs more than one value in each channel, but the shape is {shape:?}"
    );
    let vector = View::dense(DType::F32, &[shape[1]])?;
    for view in vectors {
        let fits = view.dtype() == DType::F32 && view.is_packed() && view.shape() == vector.shape();
        ensure!(fits, "expected {vector:?}, found {view:?}");
    }
    Ok(Views::from_elem(vector, outputs))
}

// SAFETY: the plans read whole images, and write one element of each vector for each channel.
unsafe impl Op for Statistics {
    fn name(&self) -> &str {
        "batch_norm"
    }

    fn outputs(&self, inputs: &[View]) -> Result<Views> {
        let [images, weight, mean, variance] = exactly(inputs)?;
        check(&[images], &[weight, mean, variance], 5)
    }

    fn prepare_cpu(&self, call: &Call) -> Result<CpuPlan> {
        in_f32(call, cpu::statistics(*self, &call.inputs()[0]))
    }

    fn prepare_cuda(&self, call: &Call, compiler: &Compiler) -> Result<CudaPlan> {
        cuda::statistics(*self, &call.inputs()[0], compiler)
    }
}

// SAFETY: as above.
unsafe impl Op for GradientSums {
    fn name(&self) -> &str {
        "batch_norm_gradient"
    }

    fn outputs(&self, inputs: &[View]) -> Result<Views> {
        let [gradient, images, mean, inverse] = exactly(inputs)?;
        check(&[gradient, images], &[mean, inverse], 3)
    }

    fn prepare_cpu(&self, call: &Call) -> Result<CpuPlan> {
        in_f32(call, cpu::gradient_sums(&call.inputs()[0]))
    }

    fn prepare_cuda(&self, call: &Call, compiler: &Compiler) -> Result<CudaPlan> {
        cuda::gradient_sums(&call.inputs()[0], compiler)
    }
}
