//! The families of operations. Each has a folder, with its shape rule, its CPU form and its CUDA form side by side.

pub mod attention;
pub mod batch_norm;
pub mod collective;
pub mod conv;
pub mod copy;
pub mod cross_entropy;
pub mod ctc;
pub mod custom;
pub mod elementwise;
pub mod fp8;
pub mod gather;
pub mod group_norm;
pub mod image;
pub mod indices;
pub mod matmul;
pub mod pool;
pub mod recurrent;
pub mod scan;
pub mod sort;
pub mod sparse;
pub mod update;
mod widened;
