//! `hotloop._native`: Hotloop's public API as Python classes, with no logic of its own. `hotloop/_native.pyi` has the types.

#![cfg(feature = "extension")]

mod error;
mod memory;
mod optimizer;
mod ranks;
mod step;
mod tensor;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use super::error::{DataError, Error};
    #[pymodule_export]
    use super::memory::{Memory, State, Stream, set_memory_limit};
    #[pymodule_export]
    use super::optimizer::{Gradients, Group, Optimizer, Param};
    #[pymodule_export]
    use super::ranks::Rank;
    #[pymodule_export]
    use super::step::{Step, checkpoint, in_layer};
    #[pymodule_export]
    use super::tensor::Tensor;
}
