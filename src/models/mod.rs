//! The reference models that `hotloop train` and `hotloop bench` run, written with the public layers.

mod cnn;
mod gpt;
mod mlp;

pub use cnn::Cnn;
pub use gpt::{Gpt, GptConfig};
pub use mlp::Mlp;
