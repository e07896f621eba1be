//! Hotloop's C ABI. `include/hotloop.h` is made from these sources.
//!
//! Every function runs inside `status::call`, so that a failure or a panic becomes a status.
//! Handles and device pointers are looked up in tables and never followed, so a bad one is an error.

mod apply;
mod arguments;
mod attention;
mod autograd;
mod blocks;
mod copy;
mod device;
mod dlpack;
mod event;
mod handle;
mod layer;
mod library;
mod logging;
mod matrix;
mod memory;
mod object;
mod offload;
mod optimizer;
mod parallel;
mod params;
mod profile;
mod read;
mod run;
mod share;
mod sink;
mod status;
mod step;
mod stream;
mod tensor;
mod worker;
