//! The reference models that `hotloop train` and `hotloop bench` run, written with the public layers.

mod mlp;

pub use mlp::Mlp;
