//! The zeros that an optimizer's bookkeeping starts from.

use hotloop_hl::Result;
use hotloop_math::{DType, State, Tensor};

use crate::Device;

/// Unlike `Tensor::zeros`, these are on `device`, whatever the worker's is.
pub(super) fn zeros(dtype: DType, shape: &[usize], device: Device) -> Result<Tensor> {
    Tensor::from_bytes(&vec![0; dtype.size() * shape.iter().product::<usize>()], dtype, shape, device)
}

pub(super) fn zero_state(dtype: DType, shape: &[usize], device: Device) -> Result<State> {
    State::init_anew(|| zeros(dtype, shape, device))
}
