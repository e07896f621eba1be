//! The test suite: one binary, so that it can be carried to a GPU machine whole.
//!
//! Tests that need a GPU or one of NVIDIA's libraries are ignored; `--include-ignored` runs them.

#[macro_use]
mod support;

mod accumulation;
mod adopted;
mod autograd;
mod bf16_state;
mod convnets;
mod data;
mod devices;
mod embedding;
mod endurance;
mod errors;
mod failures;
mod fallbacks;
mod fitting;
mod fp8;
mod gemm;
mod images;
mod libraries;
mod lm_head;
mod loader;
mod lora;
mod memory;
mod nvidia;
mod offload;
mod ops;
mod optim;
mod parallel;
mod passes;
mod profile;
mod programs;
mod readers;
mod recurrent;
mod refusals;
mod run;
mod sharding;
mod sparse;
mod step;
mod step_checks;
mod streams;
mod tokens;
mod transformer;
mod weights;
mod workers;
