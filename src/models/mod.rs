//! The reference models that `hotloop train` and `hotloop bench` run, written with the public layers.

mod cnn;
mod gpt;
mod lstm;
mod mlp;
mod resnet;

pub use cnn::Cnn;
pub use gpt::{Gpt, GptConfig};
pub use lstm::LstmClassifier;
pub use mlp::Mlp;
pub use resnet::ResNet;
