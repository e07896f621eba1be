//! Hotloop: a deep-learning training runtime for CPUs and NVIDIA GPUs.
//!
//! A model is layers over a set of [`Params`], and arithmetic on [`Tensor`]s. A [`Step`] records one update of it and
//! replays that, as one CUDA graph on a GPU.
//!
//! ```
//! use hotloop::{AdamW, Linear, Params, Precision, Step, data};
//!
//! let params = Params::new(Precision::F32);
//! let model = Linear::new(params.at("head"), 64, 10)?;
//! let adamw = AdamW::new(&params).lr(1e-2);
//! let mut step = Step::new(|[images, labels]| {
//!     let loss = model.forward(&images.flatten(1)?)?.cross_entropy(labels)?;
//!     adamw.update(loss.backward()?)?;
//!     Ok(loss)
//! });
//! for batch in data::digits()?.train.shuffled(256) {
//!     println!("{}", step.run(batch?)?);
//! }
//! # Ok::<(), hotloop::Error>(())
//! ```
//!
//! | To | See |
//! |---|---|
//! | choose the device and the seed | [`Worker`], [`Device`] |
//! | read data and make batches | [`data`] |
//! | schedule the rate, or write an optimizer | [`optim`] |
//! | save, resume and log | [`Run`], [`Weights`] |
//! | train on several devices | [`parallel`] |
//! | find where the time goes | [`profile`] |
//! | write a kernel | [`Tensor::map`], [`custom`] |
//! | work with streams and raw memory | [`hl`] |
//!
//! The repository's `docs/` folder is the manual.
//!
//! # Stability
//!
//! What these pages show keeps working in every later release. Any release may change hidden items, and the crates
//! `hotloop-hl`, `hotloop-kernels` and `hotloop-math`. `docs/stability.md` has the rest.

#![forbid(unsafe_code)]

pub mod data;
mod durable;
pub mod hl;
pub mod models;
mod nn;
pub mod optim;
pub mod parallel;
mod params;
pub mod recurrent;
pub mod run;
mod weights;

/// Operations of your own: a shape rule, a CPU closure and CUDA source. [`Tensor::custom`] runs one.
pub mod custom {
    pub use hotloop_math::View;
    pub use hotloop_math::custom::{CustomOp, Launch, Operands};
}

/// The profiler: where a step's time went, and how much of it could be won.
///
/// A process has one session at a time, which sees all of its threads and devices.
///
/// ```
/// use hotloop::profile::Profiler;
/// use hotloop::{Step, Tensor};
///
/// let (mut step, x) = (Step::new(|[x]| x.tanh()?.sum()), Tensor::normal([8, 8], 0.0, 1.0)?);
/// let session = Profiler::new().skip(2).take(3).start()?;
/// for _ in 0..10 {
///     step.run([&x])?;
/// }
/// let profile = session.finish()?;
/// assert_eq!(profile.steps(), 3);
/// println!("{profile}");
/// # Ok::<(), hotloop::Error>(())
/// ```
pub mod profile {
    pub use hotloop_hl::profile::{
        Cause, DeviceSummary, IdleTime, OperationTime, Profile, Profiler, Range, RankSummary, Session, Wait,
        range, step, wait,
    };
}

/// Matrices with two nonzero elements in each four, which tensor cores multiply faster.
pub mod sparse {
    pub use hotloop_math::sparse::{Fp8, Pruning, SparseMatrix, SparseProduct, SplitK};

    pub use crate::nn::sparsity::Sparsity;
}

pub use hotloop_hl::{
    CpuThreads, Device, Error, ErrorKind, Event, Generator, Priority, Result, Stream, Worker,
};
#[doc(hidden)]
pub use hotloop_math::AttentionKernel;
pub use hotloop_math::{
    Attention, Axes, Axis, Backward, BatchNorm, ConvNdOptions, ConvOptions, CrossEntropy, DType, Element,
    Execution, Gradients, IntoTerm, Modes, ModesGuard, Offload, Operand, Outputs, Pass, PendingRead,
    PoolOptions, Resize, Rotary, Scalar, Scope, Size2d, SplitMatrix, State, Step, StepMemory, Switch, Tensor,
    Term, VariadicStep, View, bf16, checkpoint, eval_mode, f16, no_grad,
};
pub use nn::*;
pub use optim::{AdamW, Sgd};
pub use params::{BaseStorage, Param, Params, Precision, StatePrecision};
pub use run::Run;
pub use weights::{WeightFiles, Weights};

/// Runs `action`, and makes its error name `operation` and the caller. Errors that its kernels raise later name the
/// caller too.
#[track_caller]
fn check<T>(operation: &str, action: impl FnOnce() -> Result<T>) -> Result<T> {
    let (caller, _on_behalf) = (std::panic::Location::caller(), Scope::on_behalf_of_caller());
    action().map_err(|error| error.during(operation).at(caller))
}

/// The README's trainer runs as a test.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;
