//! Hotloop's operations on strided views of memory.
//!
//! An operation is a value that implements [`Op`]. They are all in [`ops`], and the other modules serve them.
//! A [`Call`] binds an operation to the [`View`]s of its inputs; it is launched at once, or with many others as a
//! [`Program`](program::Program).
//!
//! This crate knows nothing of gradients. Programs use it through `hotloop`; its own interface may change in any
//! release.

mod autotuner;
mod cache;
mod call;
mod cpu;
pub mod cuda;
mod cudnn;
mod dtype;
mod op;
pub mod ops;
pub mod program;
mod view;

pub use autotuner::Tuning;
pub use call::{Call, Prepared};
pub use dtype::{DType, Element};
pub use half::{bf16, f16};
pub use op::{Cost, CpuFrame, CpuPlan, CudaPlan, Equals, Frame, Op, Views};
pub use view::{Dims, View};
