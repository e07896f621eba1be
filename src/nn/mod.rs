//! Layers. Each is made from a path in a [`Params`](crate::Params), and casts its input to that set's precision.
//! Names, shapes and initial values follow PyTorch.

mod batch_norm;
mod conv;
mod dropout;
mod embedding;
mod linear;
mod lora;
mod norm;
mod recurrent;
pub(crate) mod sparsity;

pub use batch_norm::{BatchNorm1d, BatchNorm2d, BatchNorm3d, BatchNormNd};
pub use conv::{Conv2d, ConvTranspose2d};
pub use dropout::Dropout;
pub use embedding::Embedding;
pub use linear::Linear;
pub use lora::Lora;
pub use norm::{GroupNorm, LayerNorm, RmsNorm};
pub use recurrent::{Gru, Lstm, LstmState};

use crate::{Result, Tensor};

/// PyTorch's default initial values, for a layer in which each output sums over `fan_in` inputs.
fn default_init(shape: &[usize], fan_in: usize) -> Result<Tensor> {
    let bound = if fan_in == 0 { 0.0 } else { 1.0 / (fan_in as f64).sqrt() };
    Tensor::uniform(shape, -bound, bound)
}
