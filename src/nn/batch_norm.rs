//! Batch normalisation of images, and of sequences and volumes as images.

use hotloop_hl::ensure;
use hotloop_math::BatchNorm;

use crate::{DType, Param, Params, Result, Tensor};

/// Gives each channel of `[batch, channels, height, width]` mean 0 and variance 1, then scales and shifts it.
///
/// In training it uses the batch's statistics, and moves the buffers `running_mean` and `running_var`
/// towards them unless they are not finite. In [`eval_mode`](crate::eval_mode) it uses those buffers.
/// Statistics, the weight and the bias are f32 in every precision.
#[derive(Clone, Debug)]
pub struct BatchNorm2d {
    params: Params,
    weight: Param,
    bias: Param,
    norm: BatchNorm,
}

impl BatchNorm2d {
    /// A layer whose weight starts as ones and whose bias starts as zeros.
    #[track_caller]
    pub fn new(params: Params, channels: usize) -> Result<BatchNorm2d> {
        let (zeros, ones) =
            (|| Tensor::zeros([channels], DType::F32), || Tensor::ones([channels], DType::F32));
        let (weight, bias) = (params.param("weight", ones)?, params.param("bias", zeros)?);
        let (running_mean, running_variance) =
            (params.buffer("running_mean", zeros)?, params.buffer("running_var", ones)?);
        let norm = BatchNorm::new(running_mean, running_variance);
        Ok(BatchNorm2d { params, weight, bias, norm })
    }

    /// Sets a batch's share of the new running statistics. It is 0.1 at first.
    #[must_use]
    pub fn momentum(mut self, momentum: f64) -> BatchNorm2d {
        self.norm.momentum = momentum;
        self
    }

    /// Sets what is added to the variance before its root is taken. It is 1e-5 at first.
    #[must_use]
    pub fn epsilon(mut self, epsilon: f64) -> BatchNorm2d {
        self.norm.epsilon = epsilon;
        self
    }

    /// The weight.
    pub fn weight(&self) -> &Param {
        &self.weight
    }

    /// The bias.
    pub fn bias(&self) -> &Param {
        &self.bias
    }

    /// Applies the layer. Training needs more than one value in each channel, or none.
    #[track_caller]
    pub fn forward(&self, input: &Tensor) -> Result<Tensor> {
        let _scope = self.params.scope();
        let input = input.cast(self.params.precision().dtype())?;
        self.norm.forward(&input, &self.weight.master()?, &self.bias.master()?)
    }
}

/// [`BatchNorm2d`] for `[batch, channels]` or `[batch, channels, length]`.
pub type BatchNorm1d = BatchNormNd<1>;

/// [`BatchNorm2d`] for `[batch, channels, depth, height, width]`.
pub type BatchNorm3d = BatchNormNd<3>;

/// [`BatchNorm2d`] for inputs with `N` axes after the channels.
#[derive(Clone, Debug)]
pub struct BatchNormNd<const N: usize>(BatchNorm2d);

impl<const N: usize> BatchNormNd<N> {
    /// As [`BatchNorm2d::new`].
    #[track_caller]
    pub fn new(params: Params, channels: usize) -> Result<Self> {
        BatchNorm2d::new(params, channels).map(Self)
    }

    /// As [`BatchNorm2d::momentum`].
    #[must_use]
    pub fn momentum(self, momentum: f64) -> Self {
        Self(self.0.momentum(momentum))
    }

    /// As [`BatchNorm2d::epsilon`].
    #[must_use]
    pub fn epsilon(self, epsilon: f64) -> Self {
        Self(self.0.epsilon(epsilon))
    }

    /// The weight.
    pub fn weight(&self) -> &Param {
        self.0.weight()
    }

    /// The bias.
    pub fn bias(&self) -> &Param {
        self.0.bias()
    }

    /// Applies the layer. Training needs more than one value in each channel, or none.
    #[track_caller]
    pub fn forward(&self, input: &Tensor) -> Result<Tensor> {
        let (shape, channels) = (input.shape(), self.weight().shape()[0]);
        crate::check("batch_norm", || {
            let fits = (shape.len() == N + 2 || (N, shape.len()) == (1, 2)) && shape[1] == channels;
            ensure!(fits, "expected a batch, {channels} channels and {N} more axes, found shape {shape:?}");
            let images = input.reshape([shape[0], channels, 1, shape[2..].iter().product()])?;
            self.0.forward(&images)?.reshape(shape)
        })
    }
}
