//! Running an operation of the user's own.

use hotloop_hl::Result;
use hotloop_kernels::ops::custom::CustomOp;

use crate::Tensor;
use crate::autograd::attach;
use crate::dispatch::apply_n;

impl Tensor {
    /// Runs `op`, which has `N` outputs, on `inputs`.
    ///
    /// The outputs have no gradient until [`with_gradient`](Tensor::with_gradient) gives them one.
    #[track_caller]
    pub fn custom<const N: usize>(op: &CustomOp, inputs: &[&Tensor]) -> Result<[Tensor; N]> {
        let mut dense = Vec::new();
        for input in inputs {
            dense.push(input.detach().contiguous()?);
        }
        let mut outputs = apply_n(op.clone(), &Vec::from_iter(&dense))?;
        let name = format!("{op:?}");
        attach(&mut outputs, inputs, move |_| Err(crate::autograd::no_gradient(&name)));
        Ok(outputs)
    }
}
