//! The tensor's operations, one file a family, each with its gradient right below it.

pub(crate) mod activation;
mod arithmetic;
pub(crate) mod attention;
mod create;
mod custom;
mod gather;
pub(crate) mod loss;
mod matmul;
mod operand;
mod order;
mod reduce;
mod softmax;
pub mod update;
mod view;

pub use operand::{Operand, Scalar};
