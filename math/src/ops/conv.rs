//! Convolution over images, and its transpose.

use hotloop_hl::Result;
use hotloop_kernels::DType;
use hotloop_kernels::ops::conv::{Convolution, Pass};
use hotloop_kernels::ops::image::{Window, channels_last};

use crate::dispatch::apply_n;
use crate::sealed::Sealed;
use crate::tensor::require;
use crate::{Modes, Tensor};

/// A size on both axes of an image: one number, or `[height, width]`.
pub trait Size2d: Copy + Sealed {
    /// The height and the width.
    fn pair(self) -> [usize; 2];
}

impl Size2d for usize {
    fn pair(self) -> [usize; 2] {
        [self; 2]
    }
}

impl Size2d for [usize; 2] {
    fn pair(self) -> [usize; 2] {
        self
    }
}

/// How a convolution's kernel moves, and how its channels are grouped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct ConvOptions {
    stride: [usize; 2],
    padding: [usize; 2],
    dilation: [usize; 2],
    groups: usize,
    output_padding: [usize; 2],
}

impl ConvOptions {
    /// Stride 1, no padding, dilation 1 and one group.
    pub fn new() -> Self {
        ConvOptions { stride: [1; 2], padding: [0; 2], dilation: [1; 2], groups: 1, output_padding: [0; 2] }
    }

    /// Sets the distance between the kernel's places.
    pub fn stride(self, stride: impl Size2d) -> Self {
        ConvOptions { stride: stride.pair(), ..self }
    }

    /// Sets the number of zeros beyond each edge.
    pub fn padding(self, padding: impl Size2d) -> Self {
        ConvOptions { padding: padding.pair(), ..self }
    }

    /// Sets the distance between the pixels that the kernel reads.
    pub fn dilation(self, dilation: impl Size2d) -> Self {
        ConvOptions { dilation: dilation.pair(), ..self }
    }

    /// Cuts the input and the output channels into this many groups, each with a convolution of its own.
    pub fn groups(self, groups: usize) -> Self {
        ConvOptions { groups, ..self }
    }

    /// For a transposed convolution: adds this many pixels, fewer than the stride, at the result's far edges.
    pub fn output_padding(self, padding: impl Size2d) -> Self {
        ConvOptions { output_padding: padding.pair(), ..self }
    }

    /// The number of groups.
    #[doc(hidden)]
    pub fn group_count(&self) -> usize {
        self.groups
    }
}

impl Default for ConvOptions {
    fn default() -> Self {
        Self::new()
    }
}

impl Tensor {
    /// Convolves `[batch, inputs, height, width]` images with an `[outputs, inputs / groups, height, width]`
    /// weight, and adds an `[outputs]` bias. As in PyTorch, the kernel is not flipped. Sums are f32.
    ///
    /// The result's channels are neighbours in memory. Operands that lie otherwise are copied first.
    ///
    /// ```
    /// # use hotloop_math::{ConvOptions, Tensor};
    /// let (images, weight) = (Tensor::normal([2, 3, 8, 8], 0.0, 1.0)?, Tensor::normal([16, 3, 3, 3], 0.0, 1.0)?);
    /// let features = images.conv2d(&weight, None, ConvOptions::new().stride(2).padding(1))?;
    /// assert_eq!(features.shape(), [2, 16, 4, 4]);
    /// # Ok::<(), hotloop_hl::Error>(())
    /// ```
    #[track_caller]
    pub fn conv2d(&self, weight: &Tensor, bias: Option<&Tensor>, options: ConvOptions) -> Result<Tensor> {
        let (dtype, window) = self.check_convolution("conv2d", weight, options)?;
        let (shape, groups) = (weight.shape(), options.groups);
        require!(
            self,
            "conv2d",
            options.output_padding == [0; 2],
            "only a transposed convolution has output padding"
        );
        let op = Convolution::new(self.shape(), window, shape[0], groups).map_err(self.blame("conv2d"))?;
        require!(
            self,
            "conv2d",
            op.shape(Pass::Weight) == shape,
            "an input of shape {:?} does not fit a weight of shape {shape:?} with groups = {groups}",
            self.shape()
        );
        let is_patchwise = options == ConvOptions::new().stride(window.size) && window.size != [1; 2];
        if is_patchwise && !self.is_empty() && !weight.is_empty() {
            return self.times_patches(weight, dtype)?.with_channel_bias("conv2d", bias);
        }
        let inputs = [&self.channels_last(dtype)?, &weight.channels_last(dtype)?];
        let result = run(op, Pass::Output, inputs)?.with_gradient(&inputs, move |back, index| {
            let gradient = back.gradient.channels_last(dtype)?;
            run(op, [Pass::Input, Pass::Weight][index], [&back.inputs[1 - index], &gradient])
        });
        result.with_channel_bias("conv2d", bias)
    }

    /// The transpose of [`conv2d`](Tensor::conv2d), which makes images larger: it spreads each pixel of
    /// `[batch, inputs, height, width]` by an `[inputs, outputs / groups, height, width]` weight, and adds an
    /// `[outputs]` bias.
    ///
    /// A side of `n` becomes `(n - 1) * stride - 2 * padding + dilation * (kernel - 1) + 1 + output_padding`. So a
    /// kernel of 4 with stride 2 and padding 1 doubles it.
    #[track_caller]
    pub fn conv_transpose2d(
        &self,
        weight: &Tensor,
        bias: Option<&Tensor>,
        options: ConvOptions,
    ) -> Result<Tensor> {
        const NAME: &str = "conv_transpose2d";
        let (dtype, window) = self.check_convolution(NAME, weight, options)?;
        let (own, shape) = (self.shape(), weight.shape());
        let ConvOptions { stride, padding, dilation, groups, output_padding } = options;
        let fits = own[1] == shape[0] && !own[2..].contains(&0);
        require!(self, NAME, fits, "an input of shape {own:?} does not fit a weight of shape {shape:?}");
        let fits = (0..2).all(|axis| output_padding[axis] < stride[axis].max(1));
        require!(
            self,
            NAME,
            fits,
            "the output padding {output_padding:?} is not below the stride {stride:?}"
        );
        let [height, width] = [0, 1].map(|axis| {
            let places = (own[2 + axis] - 1).saturating_mul(stride[axis]);
            let span = window.size[axis].saturating_sub(1).saturating_mul(dilation[axis]);
            let padded = places.saturating_add(span).saturating_add(output_padding[axis] + 1);
            padded.saturating_sub(padding[axis].saturating_mul(2))
        });
        require!(
            self,
            NAME,
            height > 0 && width > 0,
            "a padding of {padding:?} leaves no pixel of the result"
        );
        // The convolution whose input's gradient this is.
        let result = [own[0], shape[1].saturating_mul(groups), height, width];
        let op = Convolution::new(&result, window, shape[0], groups).map_err(self.blame(NAME))?;
        let inputs = [&weight.channels_last(dtype)?, &self.channels_last(dtype)?];
        let result = run(op, Pass::Input, inputs)?.with_gradient(&inputs, move |back, index| {
            let gradient = back.gradient.channels_last(dtype)?;
            run(op, [Pass::Weight, Pass::Output][index], [&gradient, &back.inputs[1 - index]])
        });
        result.with_channel_bias(NAME, bias)
    }

    /// A convolution whose stride is its kernel, as in a vision transformer's stem: one matmul with a row for each patch.
    #[track_caller]
    fn times_patches(&self, weight: &Tensor, dtype: DType) -> Result<Tensor> {
        let ([batch, _, height, width], [outputs, _, tall, wide]) = (self.dims()?, weight.dims()?);
        let (down, across) = (height / tall, width / wide);
        let covered = self.slice(2, ..down * tall)?.slice(3, ..across * wide)?;
        // Axes are cut in the order of memory, so that the input's gradient lies as the input does.
        let (order, rows, of_patch) = if self.strides()[1] == 1 {
            ([0, 2, 3, 1], 1, [0, 1, 3, 2, 4, 5])
        } else {
            ([0, 1, 2, 3], 2, [0, 2, 4, 1, 3, 5])
        };
        let patches =
            covered.permute(order)?.unflatten(rows + 1, [across, wide])?.unflatten(rows, [down, tall])?;
        // `[batch, down, across, channels, tall, wide]`, or with the channels last.
        let patches = patches.permute(of_patch)?.cast(dtype)?;
        let len = weight.len() / outputs;
        let matrix = weight.permute(order)?.reshape([outputs, len])?;
        patches.reshape([batch, down, across, len])?.linear(&matrix, None)?.permute([0, 3, 1, 2])
    }

    /// The result's type, and the window that `weight` moves in.
    #[track_caller]
    fn check_convolution(
        &self,
        name: &str,
        weight: &Tensor,
        options: ConvOptions,
    ) -> Result<(DType, Window)> {
        let (shape, dtype) = (weight.shape(), self.dtype().promote(weight.dtype()));
        require!(self, name, dtype.is_float(), "needs floats, not {dtype}");
        require!(self, name, shape.len() == 4, "a weight has 4 axes, not shape {shape:?}");
        let advice = if self.rank() == 3 { "; `unsqueeze(1)` gives images one channel" } else { "" };
        let found = self.shape();
        require!(
            self,
            name,
            self.rank() == 4,
            "expected [batch, channels, height, width], found shape {found:?}{advice}"
        );
        let ConvOptions { stride, padding, dilation, .. } = options;
        Ok((dtype, Window { size: [shape[2], shape[3]], stride, padding, dilation }))
    }

    #[track_caller]
    fn with_channel_bias(self, name: &str, bias: Option<&Tensor>) -> Result<Tensor> {
        let (Some(bias), channels) = (bias, self.shape()[1]) else { return Ok(self) };
        let found = bias.shape();
        require!(
            self,
            name,
            found == [channels],
            "a bias of shape {found:?} does not fit {channels} output channels"
        );
        self.add(bias.reshape([channels, 1, 1])?.cast(self.dtype())?)
    }

    /// The same `[batch, channels, height, width]` values as `dtype`, with no gaps and the channels innermost.
    #[track_caller]
    pub(crate) fn channels_last(&self, dtype: DType) -> Result<Tensor> {
        self.laid_out_as(&channels_last(dtype, self.dims()?)?)
    }
}

#[track_caller]
fn run(mut op: Convolution, pass: Pass, operands: [&Tensor; 2]) -> Result<Tensor> {
    if operands.iter().any(|operand| operand.is_empty()) {
        return Tensor::full_on(operands[0].device(), &op.shape(pass), 0.into(), operands[0].dtype());
    }
    let modes = Modes::current();
    (op.pass, op.tf32, op.deterministic) = (pass, modes.tf32, modes.deterministic);
    let [result] = apply_n(op, &operands)?;
    Ok(result)
}
