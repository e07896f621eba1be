//! Hotloop's operations on strided views of memory.
//!
//! An operation is a value that implements [`Op`]. Each family has a folder, with its shape rule, its
//! CPU form and its CUDA form side by side. A [`Call`] binds an operation to the [`View`]s of its
//! inputs; it is launched at once, or with many others as a [`Program`](program::Program).
//!
//! This crate knows nothing of gradients. Programs use it through `hotloop`; its own interface may change in any
//! release.

pub mod attention;
pub mod batch_norm;
mod call;
pub mod collective;
pub mod conv;
pub mod copy;
mod cpu;
pub mod cuda;
mod cudnn;
pub mod custom;
mod dtype;
pub mod elementwise;
pub mod gather;
pub mod image;
mod kept;
pub mod lengths;
pub mod lstm;
pub mod matmul;
pub mod norm;
mod op;
pub mod pool;
pub mod program;
pub mod scan;
pub mod softmax;
pub mod sort;
pub mod sparse;
mod tuning;
pub mod update;
pub mod verdict;
mod view;

pub use call::{Call, Prepared};
pub use dtype::{DType, Element};
pub use half::{bf16, f16};
pub use op::{Cost, CpuFrame, CpuPlan, CudaPlan, Equals, Frame, Op, Views};
pub use tuning::Tuning;
pub use view::{Dims, View};
