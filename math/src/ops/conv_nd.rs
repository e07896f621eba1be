//! Convolution over sequences and over volumes, each as one convolution over images.

use hotloop_hl::Result;

use crate::tensor::require;
use crate::{ConvOptions, Tensor};

/// As [`ConvOptions`], for a convolution over `N` axes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct ConvNdOptions<const N: usize> {
    stride: [usize; N],
    padding: [usize; N],
    dilation: [usize; N],
    groups: usize,
}

impl<const N: usize> ConvNdOptions<N> {
    /// Stride 1, no padding, dilation 1 and one group.
    pub fn new() -> Self {
        ConvNdOptions { stride: [1; N], padding: [0; N], dilation: [1; N], groups: 1 }
    }

    /// Sets the distance between the kernel's places.
    pub fn stride(self, stride: [usize; N]) -> Self {
        ConvNdOptions { stride, ..self }
    }

    /// Sets the number of zeros beyond each edge.
    pub fn padding(self, padding: [usize; N]) -> Self {
        ConvNdOptions { padding, ..self }
    }

    /// Sets the distance between the elements that the kernel reads.
    pub fn dilation(self, dilation: [usize; N]) -> Self {
        ConvNdOptions { dilation, ..self }
    }

    /// Cuts the input and the output channels into this many groups, each with a convolution of its own.
    pub fn groups(self, groups: usize) -> Self {
        ConvNdOptions { groups, ..self }
    }

    /// Those of the last two axes. A sequence is an image of one row.
    fn of_images(self) -> ConvOptions {
        let pair =
            |sizes: [usize; N], absent| [N.checked_sub(2).map_or(absent, |axis| sizes[axis]), sizes[N - 1]];
        let options = ConvOptions::new().stride(pair(self.stride, 1)).padding(pair(self.padding, 0));
        options.dilation(pair(self.dilation, 1)).groups(self.groups)
    }
}

impl<const N: usize> Default for ConvNdOptions<N> {
    fn default() -> Self {
        Self::new()
    }
}

impl Tensor {
    /// Convolves `[batch, inputs, length]` sequences with an `[outputs, inputs / groups, length]` weight, and adds an
    /// `[outputs]` bias.
    #[track_caller]
    pub fn conv1d(
        &self,
        weight: &Tensor,
        bias: Option<&Tensor>,
        options: ConvNdOptions<1>,
    ) -> Result<Tensor> {
        self.require_ranks("conv1d", weight, 3)?;
        self.unsqueeze(2)?.conv2d(&weight.unsqueeze(2)?, bias, options.of_images())?.squeeze(2)
    }

    /// Convolves `[batch, inputs, depth, height, width]` volumes with an `[outputs, inputs / groups, depth, height, width]`
    /// weight, and adds an `[outputs]` bias. The input is copied once for each layer of the kernel's depth.
    #[track_caller]
    pub fn conv3d(
        &self,
        weight: &Tensor,
        bias: Option<&Tensor>,
        options: ConvNdOptions<3>,
    ) -> Result<Tensor> {
        self.require_ranks("conv3d", weight, 5)?;
        let ([outputs, inputs, taps, tall, wide], stride) = (weight.dims()?, options.stride[0]);
        let padded = self.pad(2, [options.padding[0]; 2], 0)?;
        let [batch, channels, depth, height, width] = padded.dims()?;
        let reach = taps.saturating_sub(1).saturating_mul(options.dilation[0]);
        require!(
            self,
            "conv3d",
            taps > 0 && stride > 0 && options.dilation[0] > 0 && reach < depth,
            "a weight of shape {:?} does not fit shape {:?} with {options:?}",
            weight.shape(),
            self.shape()
        );
        // Each place along the depth is an image, whose channels are those of all the layers that the kernel covers.
        let starts = (0..taps).map(|tap| tap * options.dilation[0]);
        let layers = starts.map(|start| padded.slice_by(2, start..start + depth - reach, stride));
        let stacked = Tensor::stack(&layers.collect::<Result<Vec<_>>>()?, 3)?.transpose(1, 2)?;
        let places = stacked.shape()[1];
        let images = stacked.reshape([batch * places, channels * taps, height, width])?;
        let weight = weight.reshape([outputs, inputs * taps, tall, wide])?;
        images.conv2d(&weight, bias, options.of_images())?.unflatten(0, [batch, places])?.transpose(1, 2)
    }

    #[track_caller]
    fn require_ranks(&self, name: &str, weight: &Tensor, rank: usize) -> Result<()> {
        require!(
            self,
            name,
            self.rank() == rank && weight.rank() == rank,
            "the input and the weight have {rank} axes each, not shapes {:?} and {:?}",
            self.shape(),
            weight.shape()
        );
        Ok(())
    }
}
