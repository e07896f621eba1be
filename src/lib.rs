//! Hotloop: a deep-learning training runtime for CPUs and NVIDIA GPUs.

#![forbid(unsafe_code)]

pub use hotloop_hl::{Device, Error, ErrorKind, Result, Worker};
