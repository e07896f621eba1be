//! NVIDIA GPUs: the driver, kernel compilation, launches and graphs.
//!
//! This is the layer for writing kernels. Programs that only train do not need it.

mod cache;
mod card;
mod choices;
mod cublas;
mod driver;
mod event;
mod fault;
mod gpu;
mod graph;
mod kernel;
mod nvrtc;
mod peer;
mod pool;
mod spare;
mod stream;
mod sys;
mod tensor_map;

pub use card::OLDEST_ARCHITECTURE;
pub(crate) use card::{Card, usable_cards};
pub(crate) use cublas::CublasHandle;
pub use driver::{device_count, driver_version};
pub(crate) use driver::{driver_sees_no_gpu, supported_driver};
pub(crate) use event::OwnedEvent;
pub use fault::{FAULT_SOURCE, FaultCode, FaultRecord};
pub use gpu::{Current, Gpu, Target};
pub use graph::{CaptureStreams, Graph, KernelNode, StreamMark};
pub use kernel::{Args, Grid, Kernel};
pub use nvrtc::compile;
pub use stream::Launcher;
pub(crate) use stream::OwnedStream;
pub use tensor_map::TensorMap;
