//! The epilogues that cuBLASLt has, and recognising them in an expression.

use crate::ops::elementwise::{Activation, Builder, Term};
use crate::{Call, DType};

use super::super::{Fp8Matmul, Matmul};

/// `activation(a b + bias + addend)`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(in crate::ops::matmul) struct Form {
    pub bias: bool,
    pub addend: bool,
    pub activation: Option<Activation>,
    pub tf32: bool,
    /// The result and the addend are f32, though the operands are not. There is then no bias.
    pub wide: bool,
    /// A second output holds the pre-activation. Only for 16-bit results.
    pub stores_pre_activation: bool,
    /// The operands are fp8, and the problem's type is that of the rest.
    pub fp8: Option<Fp8Matmul>,
}

impl Form {
    /// The form of the call's whole epilogue, if it has one.
    pub fn of(op: &Matmul, call: &Call) -> Option<Form> {
        let (extras, dtype) = (&call.inputs()[2..], call.outputs()[0].dtype());
        let bias = extras.first().is_some_and(|extra| extra.shape() == &call.outputs()[0].shape()[2..]);
        let addend =
            extras.get(usize::from(bias)).is_some_and(|extra| extra.shape() == call.outputs()[0].shape());
        let wide = dtype != call.inputs()[0].dtype();
        let fits = extras.len() == usize::from(bias) + usize::from(addend)
            && extras.iter().all(Matmul::accepts_extra)
            && extras.iter().chain(call.outputs()).all(|view| view.dtype() == dtype)
            && (!wide || dtype == DType::F32 && !bias);
        if !fits {
            return None;
        }
        // A builder makes equal terms once, so each candidate is written beside the epilogue and compared with it.
        let builder = Builder::new();
        let types = [DType::F32].into_iter().chain(extras.iter().map(|extra| extra.dtype()));
        let inputs =
            Vec::from_iter(types.enumerate().map(|(position, dtype)| builder.input(position, dtype)));
        let results = op.epilogue.emit(&builder, &inputs, &[]);
        let sums = inputs[1..].iter().fold(vec![inputs[0]], |sums: Vec<Term>, &extra| {
            sums.into_iter().flat_map(|sum| [sum + extra, extra + sum]).collect()
        });
        let form = |activation: Option<Activation>| {
            let is_it = |sum: &Term| match results[..] {
                [result] => result.is(activation.map_or(*sum, |own| own.of(*sum))),
                [result, before] => {
                    dtype != DType::F32
                        && before.is(*sum)
                        && activation.is_some_and(|own| result.is(own.of(*sum)))
                }
                _ => false,
            };
            let stores_pre_activation = results.len() == 2;
            let form =
                Form { bias, addend, activation, tf32: op.tf32, wide, stores_pre_activation, fp8: None };
            sums.iter().any(is_it).then_some(form)
        };
        [None, Some(Activation::Relu), Some(Activation::GeluTanh)].into_iter().find_map(form)
    }

    pub fn results(&self) -> usize {
        1 + usize::from(self.stores_pre_activation)
    }
}
