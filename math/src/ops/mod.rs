//! The tensor's operations, one file a family, each with its gradient right below it.

pub(crate) mod activation;
mod arithmetic;
pub(crate) mod attention;
pub(crate) mod batch_norm;
pub mod collective;
pub(crate) mod conv;
pub(crate) mod conv_nd;
mod create;
mod ctc;
mod custom;
mod einsum;
mod embedding;
mod gather;
mod join;
pub(crate) mod loss;
mod matmul;
mod norm;
mod operand;
mod order;
pub(crate) mod pool;
mod product;
pub mod recurrent;
mod reduce;
pub(crate) mod resize;
pub(crate) mod rotary;
mod sequence;
mod softmax;
pub mod update;
mod view;

pub use operand::{Operand, Scalar};
