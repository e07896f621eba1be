//! Hotloop's tensors, gradients and recorded steps.
//!
//! A [`Tensor`] is a value, and only a [`State`] changes. Every method hands an operation to one
//! function, which launches it now or, inside a [`Step`], appends it to a recording.
//!
//! Programs use it through `hotloop`. This crate's own interface may change in any release.

#![forbid(unsafe_code)]

mod autograd;
mod axis;
mod dispatch;
mod display;
mod formula;
pub mod fp8;
mod host;
mod modes;
mod offload;
mod ops;
mod profile;
mod region;
mod sealed;
mod sharing;
mod site;
pub mod sparse;
mod split;
mod stages;
mod state;
mod step;
mod tensor;
mod transaction;

pub use autograd::{Backward, Gradients, Leaf, MARKS, MOST_WEIGHTS};
pub use axis::{Axes, Axis};
#[doc(hidden)]
pub use hotloop_kernels::ops::attention::AttentionKernel;
pub use hotloop_kernels::ops::custom;
pub use hotloop_kernels::ops::elementwise::{IntoTerm, Term};
pub use hotloop_kernels::{DType, Element, View, bf16, f16};
pub use modes::{Modes, ModesGuard, eval_mode, no_grad};
pub use offload::Offload;
pub use ops::attention::Attention;
pub use ops::batch_norm::BatchNorm;
pub use ops::conv::{ConvOptions, Size2d};
pub use ops::conv_nd::ConvNdOptions;
pub use ops::loss::CrossEntropy;
pub use ops::pool::PoolOptions;
pub use ops::resize::Resize;
pub use ops::rotary::Rotary;
pub use ops::{Operand, Scalar, collective, recurrent, update};
pub use region::{Phase, checkpoint};
pub use sharing::PendingRead;
pub use site::Scope;
pub use split::SplitMatrix;
pub use state::State;
pub use step::{Execution, Outputs, Pass, Step, StepMemory, Switch, VariadicStep};
#[doc(hidden)]
pub use step::{Scheduled, is_recording};
pub use tensor::Tensor;
