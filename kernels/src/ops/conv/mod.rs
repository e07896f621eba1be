//! The two-dimensional convolution and its two gradients, on [channels-last](crate::ops::image) operands.

mod cpu;
mod cuda;
mod cudnn;
mod depthwise;
mod halo;
mod in_place;
mod stem;

use hotloop_hl::{Result, ensure};

use crate::cuda::Compiler;
use crate::op::exactly;
use crate::ops::image::{self, Sweep, Window};
use crate::ops::widened::in_f32;
use crate::{Call, CpuPlan, CudaPlan, DType, Op, View, Views};

/// The three tensors of a convolution. Each pass finds one, or its gradient, from the other two in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Pass {
    /// The input's gradient, from the weight and the output's gradient.
    Input,
    /// The weight's gradient, from the input and the output's gradient.
    Weight,
    /// The output, from the input and the weight.
    Output,
}

/// One pass of a convolution with no bias. Its operands have one float type and are not empty. Sums are f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Convolution {
    /// What is found.
    pub pass: Pass,
    /// Lets a GPU round f32 operands to TF32.
    pub tf32: bool,
    /// Keeps to algorithms whose results repeat bit for bit.
    pub deterministic: bool,
    sweep: Sweep,
    /// The output's channels.
    filters: usize,
    groups: usize,
}

impl Convolution {
    /// The forward pass of `filters` filters in `groups` groups over an input of `shape`.
    pub fn new(shape: &[usize], window: Window, filters: usize, groups: usize) -> Result<Convolution> {
        let sweep = window.over(shape)?;
        ensure!(
            groups > 0 && sweep.channels.is_multiple_of(groups) && filters.is_multiple_of(groups),
            "{} input and {filters} output channels cannot be cut into {groups} groups",
            sweep.channels
        );
        Ok(Convolution { pass: Pass::Output, tf32: false, deterministic: true, sweep, filters, groups })
    }

    /// The shape of the input, the weight or the output.
    pub fn shape(&self, of: Pass) -> [usize; 4] {
        let [tall, wide] = self.sweep.window.size;
        match of {
            Pass::Input => self.sweep.input_shape(),
            Pass::Weight => [self.filters, self.group_channels(), tall, wide],
            Pass::Output => self.sweep.output_shape(self.filters),
        }
    }

    /// What this pass reads.
    fn operands(&self) -> [Pass; 2] {
        match self.pass {
            Pass::Input => [Pass::Weight, Pass::Output],
            Pass::Weight => [Pass::Input, Pass::Output],
            Pass::Output => [Pass::Input, Pass::Weight],
        }
    }

    fn group_channels(&self) -> usize {
        self.sweep.channels / self.groups
    }

    fn group_filters(&self) -> usize {
        self.filters / self.groups
    }

    /// The weights of one filter.
    fn filter_len(&self) -> usize {
        self.sweep.taps() * self.group_channels()
    }

    /// Whether the filters are too small to fill a tensor core's tile, as on one-channel images. Memory
    /// then bounds the work, and cuDNN would pad the operands first.
    fn is_thin(&self, dtype: DType) -> bool {
        self.filter_len() <= 9 && self.groups == 1 && image::cuda::vector(self.filters, dtype) >= 4
    }
}

// SAFETY: the operands have the shapes and the layout that the plans walk, and each plan writes its whole output.
unsafe impl Op for Convolution {
    fn name(&self) -> &str {
        match self.pass {
            Pass::Input => "conv2d_input_gradient",
            Pass::Weight => "conv2d_weight_gradient",
            Pass::Output => "conv2d",
        }
    }

    fn outputs(&self, inputs: &[View]) -> Result<Views> {
        let dtype = exactly::<2>(inputs)?[0].dtype();
        ensure!(dtype.is_float(), "needs floats, not {dtype}");
        for (view, operand) in inputs.iter().zip(self.operands()) {
            image::expect(view, dtype, self.shape(operand))?;
            ensure!(!view.is_empty(), "{view:?} is empty");
        }
        Ok(Views::from_elem(image::channels_last(dtype, self.shape(self.pass))?, 1))
    }

    fn flops(&self, _: &Call) -> u64 {
        (2 * (self.sweep.places() * self.filters) as u64).saturating_mul(self.filter_len() as u64)
    }

    fn prepare_cpu(&self, call: &Call) -> Result<CpuPlan> {
        in_f32(call, in_place::plan(*self).unwrap_or_else(|| cpu::plan(*self)))
    }

    fn prepare_cuda(&self, call: &Call, compiler: &Compiler) -> Result<CudaPlan> {
        let dtype = call.outputs()[0].dtype();
        for own in [depthwise::plan, stem::plan, halo::plan] {
            if let Some(plan) = own(self, call, compiler)? {
                return Ok(plan);
            }
        }
        if let Some(stream) = compiler.stream()
            && !self.is_thin(dtype)
            && crate::cudnn::is_available(stream)?
            && let Some(plan) = cudnn::plan(self, dtype, stream, compiler)?
        {
            return Ok(plan);
        }
        cuda::plan(self, call, compiler)
    }
}
