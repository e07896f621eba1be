//! The fully connected layer.

use super::default_init;
use super::sparsity::Sparsity;
use crate::{Param, Params, Result, Tensor};

/// Multiplies the last axis by an `[outputs, inputs]` weight, and adds a bias.
///
/// ```
/// use hotloop::{Linear, Params, Precision, Tensor};
///
/// let layer = Linear::new(Params::new(Precision::F32).at("head"), 8, 3)?;
/// assert_eq!(layer.forward(&Tensor::normal([5, 7, 8], 0.0, 1.0)?)?.shape(), [5, 7, 3]);
/// # Ok::<(), hotloop::Error>(())
/// ```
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
        let weight = params.shaped("weight", &[outputs, inputs], |shape| default_init(shape, inputs))?;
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

    /// Makes the weight 2:4 sparse, for this layer and all that share it. A file of weights then holds it with its
    /// zeros. Call it before a [`Run`](crate::Run) starts, so that checkpoints hold the mask.
    #[track_caller]
    pub fn sparsify(&self, sparsity: &Sparsity) -> Result<()> {
        crate::check("sparsify", || sparsity.apply(&self.weight, &self.params))
    }

    /// Applies the layer to `[..., inputs]`.
    #[track_caller]
    pub fn forward(&self, input: &Tensor) -> Result<Tensor> {
        let _scope = self.params.scope();
        self.weight.linear(input, self.bias.as_ref())
    }
}
