//! The layers that normalise the last axis. Their weights are used in f32 in every precision.

use crate::{DType, Param, Params, Result, Tensor};

/// Layer normalisation, with a weight and a bias.
#[derive(Clone, Debug)]
pub struct LayerNorm {
    params: Params,
    weight: Param,
    bias: Param,
    epsilon: f64,
}

/// Root-mean-square normalisation, with a weight.
#[derive(Clone, Debug)]
pub struct RmsNorm {
    params: Params,
    weight: Param,
    epsilon: f64,
}

impl LayerNorm {
    /// A layer for a last axis of `width`, with an epsilon of 1e-5.
    #[track_caller]
    pub fn new(params: Params, width: usize) -> Result<LayerNorm> {
        let weight = params.param("weight", || Tensor::ones([width], DType::F32))?;
        let bias = params.param("bias", || Tensor::zeros([width], DType::F32))?;
        Ok(LayerNorm { params, weight, bias, epsilon: 1e-5 })
    }

    /// Sets what is added to the variance.
    #[must_use]
    pub fn epsilon(self, epsilon: f64) -> LayerNorm {
        LayerNorm { epsilon, ..self }
    }

    /// Applies the layer to `[..., width]`.
    #[track_caller]
    pub fn forward(&self, input: &Tensor) -> Result<Tensor> {
        let _scope = self.params.scope();
        let input = input.cast(self.params.precision().dtype())?;
        input.layer_norm(Some(&self.weight.master()?), Some(&self.bias.master()?), self.epsilon)
    }
}

impl RmsNorm {
    /// A layer for a last axis of `width`, with an epsilon of 1e-5.
    #[track_caller]
    pub fn new(params: Params, width: usize) -> Result<RmsNorm> {
        let weight = params.param("weight", || Tensor::ones([width], DType::F32))?;
        Ok(RmsNorm { params, weight, epsilon: 1e-5 })
    }

    /// Sets what is added to the mean square.
    #[must_use]
    pub fn epsilon(self, epsilon: f64) -> RmsNorm {
        RmsNorm { epsilon, ..self }
    }

    /// Applies the layer to `[..., width]`.
    #[track_caller]
    pub fn forward(&self, input: &Tensor) -> Result<Tensor> {
        let _scope = self.params.scope();
        input.cast(self.params.precision().dtype())?.rms_norm(Some(&self.weight.master()?), self.epsilon)
    }
}
