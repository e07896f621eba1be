//! Hotloop: a deep-learning training runtime for CPUs and NVIDIA GPUs.
//!
//! ```
//! use hotloop::{AdamW, Device, Linear, Params, Precision, Step, Worker};
//!
//! let _worker = Worker::on(Device::best()).seed(1).bind()?;
//! let data = hotloop::data::digits()?;
//! let params = Params::new(Precision::F32);
//! let hidden = Linear::new(params.at("hidden"), 64, 128)?;
//! let out = Linear::new(params.at("out"), 128, 10)?;
//! let adamw = AdamW::new(&params).lr(1e-2);
//!
//! let mut step = Step::new(|[images, labels]| {
//!     let logits = out.forward(&hidden.forward(&images.flatten(1)?)?.relu()?)?;
//!     let loss = logits.cross_entropy(labels)?;
//!     adamw.update(loss.backward()?)?;
//!     Ok(loss)
//! });
//! let mut losses = Vec::new();
//! for batch in data.train.shuffled(32) {
//!     losses.push(step.run(batch?)?); // each stays on the device until it is read
//! }
//! assert!(losses[50].item::<f32>()? < losses[0].item::<f32>()?);
//! # Ok::<(), hotloop::Error>(())
//! ```

#![forbid(unsafe_code)]

pub mod data;
pub mod models;
mod nn;
pub mod optim;
mod params;
mod weights;

/// Operations of your own: a shape rule, a CPU closure and CUDA source. [`Tensor::custom`] runs one.
pub mod custom {
    pub use hotloop_math::View;
    pub use hotloop_math::custom::{CustomOp, Launch, Operands};
}

pub use hotloop_hl as hl;
pub use hotloop_hl::{Device, Error, ErrorKind, Event, Generator, Result, Stream, Worker};
pub use hotloop_math::{
    Attention, Axes, Axis, Backward, CrossEntropy, DType, Element, Execution, Gradients, IntoTerm, Modes,
    ModesGuard, Offload, Operand, Outputs, Scalar, Scope, State, Step, Switch, Tensor, Term, bf16,
    checkpoint, eval_mode, f16, no_grad,
};
pub use hotloop_math::{ConvOptions, PoolOptions, Size2d};
pub use nn::*;
pub use optim::{AdamW, Sgd};
pub use params::{Param, Params, Precision};
pub use weights::Weights;

/// Runs `action`, and makes its error name `operation` and the caller.
#[track_caller]
fn check<T>(operation: &str, action: impl FnOnce() -> Result<T>) -> Result<T> {
    let caller = std::panic::Location::caller();
    action().map_err(|error| error.during(operation).at(caller))
}
