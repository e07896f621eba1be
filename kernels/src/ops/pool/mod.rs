//! Max and average pooling of [channels-last](crate::ops::image) images, and their gradients.

mod cpu;
mod cuda;

use hotloop_hl::{Result, ensure};

use crate::cuda::Compiler;
use crate::ops::image::{self, Sweep, Window};
use crate::ops::widened::in_f32;
use crate::{Call, CpuPlan, CudaPlan, DType, Op, View, Views};

/// The largest value or the mean under each place of a window.
///
/// Max pooling has a second output: the u16 tap that held the first largest value, or a NaN. The mean
/// counts the padding as zeros.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Pool {
    sweep: Sweep,
    max: bool,
    backward: bool,
}

impl Pool {
    /// Pooling of an input of `shape`.
    pub fn new(shape: &[usize], window: Window, max: bool) -> Result<Pool> {
        let (sweep, Window { size, padding, dilation, .. }) = (window.over(shape)?, window);
        // Together these leave a pixel under every place of the window.
        ensure!(dilation == [1; 2], "pooling has no dilation");
        ensure!(!sweep.input.contains(&0), "images of {:?} have no pixels", sweep.input);
        ensure!(
            padding[0] <= size[0] / 2 && padding[1] <= size[1] / 2,
            "padding {padding:?} is more than half of the kernel size {size:?}"
        );
        ensure!(!max || sweep.taps() <= 1 << 16, "a kernel of {size:?} has more than 65536 pixels");
        Ok(Pool { sweep, max, backward: false })
    }

    /// The window's size, if this is max pooling whose windows hold each pixel just once.
    pub fn max_of_tiles(&self) -> Option<[usize; 2]> {
        let (Window { size, stride, padding, .. }, input) = (self.sweep.window, self.sweep.input);
        let covers = [0, 1].map(|axis| input[axis] % size[axis]) == [0; 2];
        (self.max && size == stride && padding == [0; 2] && covers).then_some(size)
    }

    /// The operation that finds the input's gradient from the output's and, for max pooling, the taps.
    pub fn gradient(self) -> Pool {
        Pool { backward: true, ..self }
    }
}

// SAFETY: the operands have the shapes and the layout that the plans walk; taps are compared, never followed.
unsafe impl Op for Pool {
    fn name(&self) -> &str {
        match (self.max, self.backward) {
            (true, false) => "max_pool2d",
            (true, true) => "max_pool2d_gradient",
            (false, false) => "avg_pool2d",
            (false, true) => "avg_pool2d_gradient",
        }
    }

    fn outputs(&self, inputs: &[View]) -> Result<Views> {
        let count = 1 + usize::from(self.max && self.backward);
        ensure!(inputs.len() == count, "expected {count} inputs, found {}", inputs.len());
        let (dtype, pooled) = (inputs[0].dtype(), self.sweep.output_shape(self.sweep.channels));
        ensure!(dtype.is_float(), "needs floats, not {dtype}");
        let whole = [(dtype, self.sweep.input_shape())];
        let pooled = &[(dtype, pooled), (DType::U16, pooled)][..1 + usize::from(self.max)];
        let (from, to) = if self.backward { (pooled, &whole[..]) } else { (&whole[..], pooled) };
        inputs.iter().zip(from).try_for_each(|(view, &(dtype, shape))| image::expect(view, dtype, shape))?;
        to.iter().map(|&(dtype, shape)| image::channels_last(dtype, shape)).collect()
    }

    fn flops(&self, _: &Call) -> u64 {
        ((self.sweep.places() * self.sweep.channels) as u64).saturating_mul(self.sweep.taps() as u64)
    }

    fn prepare_cpu(&self, call: &Call) -> Result<CpuPlan> {
        in_f32(call, cpu::plan(*self))
    }

    fn prepare_cuda(&self, call: &Call, compiler: &Compiler) -> Result<CudaPlan> {
        cuda::plan(self, call, compiler)
    }
}
