//! The statistics of each channel of [channels-last](crate::ops::image) images that batch normalisation needs.
//!
//! Applying them is elementwise, and is left to expressions that a step can join with their neighbours.

mod cpu;
mod cuda;

use hotloop_hl::{Result, ensure};

use crate::cuda::Compiler;
use crate::op::{exactly, expect_dense};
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

/// The pixels and the channels of a batch of images.
fn rows_and_channels(images: &View) -> [usize; 2] {
    let shape = images.shape();
    [shape[0] * shape[2] * shape[3], shape[1]]
}

// SAFETY: the plans read whole images, and write one element of each vector for each channel.
unsafe impl Op for Statistics {
    fn name(&self) -> &str {
        "batch_norm"
    }

    fn outputs(&self, inputs: &[View]) -> Result<Views> {
        let [images, weight, mean, variance] = exactly(inputs)?;
        let (dtype, shape) = (images.dtype(), images.dims()?);
        ensure!(dtype.is_float(), "needs floats, not {dtype}");
        image::expect(images, dtype, shape)?;
        let pixels = rows_and_channels(images)[0];
        ensure!(pixels > 1, "training needs more than one value in each channel, but the shape is {shape:?}");
        [weight, mean, variance].iter().try_for_each(|view| expect_dense(view, DType::F32, &[shape[1]]))?;
        Ok(Views::from_elem(View::dense(DType::F32, &[shape[1]])?, 5))
    }

    fn prepare_cpu(&self, call: &Call) -> Result<CpuPlan> {
        in_f32(call, cpu::statistics(*self, &call.inputs()[0]))
    }

    fn prepare_cuda(&self, call: &Call, compiler: &Compiler) -> Result<CudaPlan> {
        cuda::statistics(*self, &call.inputs()[0], compiler)
    }
}
