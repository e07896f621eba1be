//! The multilayer perceptron.

use crate::{Linear, Params, Result, Tensor};

/// Linear layers with ReLU between them.
#[derive(Clone, Debug)]
pub struct Mlp {
    layers: Vec<Linear>,
}

impl Mlp {
    /// A model with these widths, from the input's to the number of classes. Its layers are `layers.0` and so on.
    #[track_caller]
    pub fn new(params: Params, widths: &[usize]) -> Result<Mlp> {
        let mut layers = Vec::new();
        for (index, pair) in widths.windows(2).enumerate() {
            layers.push(Linear::new(params.at("layers").at(index), pair[0], pair[1])?);
        }
        Ok(Mlp { layers })
    }

    /// The layers before the last, which are those worth making sparse.
    pub fn feed_forward(&self) -> impl Iterator<Item = &Linear> {
        self.layers.iter().take(self.layers.len().saturating_sub(1))
    }

    /// The logits of a batch of samples, each of which is flattened first.
    #[track_caller]
    pub fn forward(&self, samples: &Tensor) -> Result<Tensor> {
        let mut x = if samples.rank() == 1 { samples.unsqueeze(1)? } else { samples.flatten(1)? };
        for (index, layer) in self.layers.iter().enumerate() {
            x = layer.forward(&if index == 0 { x } else { x.relu()? })?;
        }
        Ok(x)
    }
}
