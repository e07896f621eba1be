//! Gradients.

use std::mem::MaybeUninit;

use hotloop::Gradients;

use crate::handle::Handles;
use crate::status::{Status, answer};
use crate::tensor::{TENSORS, TensorHandle, tensor_answer};

/// The gradients of one loss.
pub struct GradientsHandle;

pub static GRADIENTS: Handles<GradientsHandle, Gradients> = Handles::new("set of gradients");

/// The gradients of the scalar `loss`, for each parameter and each result of "tracked" that it depends on.
#[unsafe(no_mangle)]
pub extern "C" fn hotloop_backward(
    loss: *mut TensorHandle,
    gradients: Option<&mut MaybeUninit<*mut GradientsHandle>>,
) -> Status {
    answer(gradients, || Ok(GRADIENTS.insert_temporary(TENSORS.get(loss)?.backward()?)))
}

/// The gradient of `tensor`, which came from the operation "tracked" or from hotloop_params_get.
#[unsafe(no_mangle)]
pub extern "C" fn hotloop_gradients_of(
    gradients: *mut GradientsHandle,
    tensor: *mut TensorHandle,
    gradient: Option<&mut MaybeUninit<*mut TensorHandle>>,
) -> Status {
    tensor_answer(gradient, || GRADIENTS.get(gradients)?.of(&*TENSORS.get(tensor)?).cloned())
}
