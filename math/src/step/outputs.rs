//! What a step can return.

use crate::Tensor;

/// What a step's closure returns: nothing, a tensor, or an option, pair, array or vector of them.
pub trait Outputs: Sized {
    /// The tensors, in order.
    fn into_tensors(self) -> Vec<Tensor>;

    /// The value made from what [`into_tensors`](Outputs::into_tensors) gave; none if their number is wrong.
    fn from_tensors(tensors: Vec<Tensor>) -> Option<Self>;
}

impl Outputs for Vec<Tensor> {
    fn into_tensors(self) -> Vec<Tensor> {
        self
    }

    fn from_tensors(tensors: Vec<Tensor>) -> Option<Self> {
        Some(tensors)
    }
}

impl<const N: usize> Outputs for [Tensor; N] {
    fn into_tensors(self) -> Vec<Tensor> {
        self.into()
    }

    fn from_tensors(tensors: Vec<Tensor>) -> Option<Self> {
        tensors.try_into().ok()
    }
}

impl Outputs for (Tensor, Tensor) {
    fn into_tensors(self) -> Vec<Tensor> {
        vec![self.0, self.1]
    }

    fn from_tensors(tensors: Vec<Tensor>) -> Option<Self> {
        <[Tensor; 2]>::from_tensors(tensors).map(Self::from)
    }
}

impl Outputs for Option<Tensor> {
    fn into_tensors(self) -> Vec<Tensor> {
        Vec::from_iter(self)
    }

    fn from_tensors(mut tensors: Vec<Tensor>) -> Option<Self> {
        (tensors.len() <= 1).then(|| tensors.pop())
    }
}

impl Outputs for Tensor {
    fn into_tensors(self) -> Vec<Tensor> {
        vec![self]
    }

    fn from_tensors(tensors: Vec<Tensor>) -> Option<Self> {
        Option::from_tensors(tensors).flatten()
    }
}

impl Outputs for () {
    fn into_tensors(self) -> Vec<Tensor> {
        Vec::new()
    }

    fn from_tensors(tensors: Vec<Tensor>) -> Option<Self> {
        tensors.is_empty().then_some(())
    }
}
