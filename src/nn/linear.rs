//! The fully connected layer.

use super::default_init;
use crate::{Param, Params, Result, Tensor};

/// Multiplies the last axis by an `[outputs, inputs]` weight, and adds a bias.
#[derive(Clone, Debug)]
pub struct Linear {
    params: Params,
    weight: Param,
    bias: Option<Param>,
}

impl Linear {
    /// A layer with a weight and a bias.
    #[track_caller]
    pub fn new(params: Params, inputs: usize, outputs: usize) -> Result<Linear> {
        let layer = Self::without_bias(params, inputs, outputs)?;
        Ok(Linear { bias: Some(layer.params.param("bias", || default_init(&[outputs], inputs))?), ..layer })
    }

    /// A layer with only a weight.
    #[track_caller]
    pub fn without_bias(params: Params, inputs: usize, outputs: usize) -> Result<Linear> {
        let weight = params.param("weight", || default_init(&[outputs, inputs], inputs))?;
        Ok(Linear { params, weight, bias: None })
    }

    /// A layer with no bias that shares `weight` with another, such as an embedding.
    #[track_caller]
    pub fn tied(params: Params, weight: &Param) -> Result<Linear> {
        params.tie("weight", weight)?;
        Ok(Linear { params, weight: weight.clone(), bias: None })
    }

    /// The weight.
    pub fn weight(&self) -> &Param {
        &self.weight
    }

    /// The bias, if there is one.
    pub fn bias(&self) -> Option<&Param> {
        self.bias.as_ref()
    }

    /// Applies the layer to `[..., inputs]`.
    #[track_caller]
    pub fn forward(&self, input: &Tensor) -> Result<Tensor> {
        let _scope = self.params.scope();
        let (weight, bias) = (self.weight.value()?, self.bias.as_ref().map(Param::value).transpose()?);
        input.cast(weight.dtype())?.linear(&weight, bias.as_ref())
    }
}
