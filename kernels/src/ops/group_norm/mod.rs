//! Group norm and its gradient on 16-bit images whose channels lie innermost. A group is then a short piece of every
//! pixel, which the expressions that serve other layouts would read several times and in short loads.

mod cpu;
mod cuda;

use hotloop_hl::{Result, ensure};

use crate::cuda::Compiler;
use crate::op::{exactly, expect_like};
use crate::ops::image::cuda::vector;
use crate::ops::widened::in_f32;
use crate::{Call, CpuPlan, CudaPlan, DType, Op, View, Views};

/// Beside a smaller epsilon, what underflows in the kernel's squares would matter.
const LEAST_EPSILON: f32 = 1e-12;

/// From `[samples, pixels, channels]` images, an f32 weight and an f32 bias: the normalised images, and each group's mean
/// and one over its deviation as f32 `[samples, groups, 2]`.
///
/// The [gradient](Self::gradient) takes the images, the weight, the result's gradient and those statistics. It gives the
/// images' gradient, and each sample's share in those of the bias and the weight as f32 `[samples, 2, channels]`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct GroupNorm {
    groups: usize,
    epsilon: f32,
    is_gradient: bool,
}

impl GroupNorm {
    /// The operation, if it takes images of this type and shape.
    pub fn new(dtype: DType, shape: [usize; 3], groups: usize, epsilon: f32) -> Option<GroupNorm> {
        let [samples, pixels, channels] = shape;
        let takes = matches!(dtype, DType::Bf16 | DType::F16)
            && epsilon >= LEAST_EPSILON
            && [samples, pixels, channels, groups].iter().all(|size| (1..1 << 24).contains(size))
            && samples * groups < 1 << 31
            && channels.is_multiple_of(groups)
            && narrowest_slab(channels, groups, dtype) <= cuda::MOST_SIDE * vector(channels, dtype);
        takes.then_some(GroupNorm { groups, epsilon, is_gradient: false })
    }

    /// The operation that finds this one's gradients.
    pub fn gradient(self) -> GroupNorm {
        GroupNorm { is_gradient: true, ..self }
    }
}

/// The fewest channels that are whole groups and whole vectors.
fn narrowest_slab(channels: usize, groups: usize, dtype: DType) -> usize {
    let group = channels / groups;
    group * (vector(channels, dtype) / vector(group, dtype))
}

// SAFETY: all operands are dense, and the plans write each pixel of each sample and each group's or channel's sums.
unsafe impl Op for GroupNorm {
    fn name(&self) -> &str {
        if self.is_gradient { "group_norm_gradient" } else { "group_norm" }
    }

    fn outputs(&self, inputs: &[View]) -> Result<Views> {
        let first = if self.is_gradient { &exactly::<4>(inputs)?[0] } else { &exactly::<3>(inputs)?[0] };
        let shape @ [samples, _, channels] = first.dims()?;
        let takes = GroupNorm::new(first.dtype(), shape, self.groups, self.epsilon).is_some();
        ensure!(takes, "{first:?} does not fit {self:?}");
        let (images, vector) = (View::dense(first.dtype(), &shape)?, View::dense(DType::F32, &[channels])?);
        let statistics = View::dense(DType::F32, &[samples, self.groups, 2])?;
        let expected = [&images, &vector, if self.is_gradient { &images } else { &vector }, &statistics];
        inputs.iter().zip(expected).try_for_each(|(view, expected)| expect_like(view, expected))?;
        let sums =
            if self.is_gradient { View::dense(DType::F32, &[samples, 2, channels])? } else { statistics };
        Ok(Views::from_iter([images, sums]))
    }

    fn prepare_cpu(&self, call: &Call) -> Result<CpuPlan> {
        in_f32(call, cpu::plan(*self, call.inputs()[0].dims()?))
    }

    fn prepare_cuda(&self, call: &Call, compiler: &Compiler) -> Result<CudaPlan> {
        cuda::plan(*self, &call.inputs()[0], compiler)
    }
}
