//! Operations of the user's own.

use hotloop::custom::CustomOp;
use hotloop::{DType, Result, Tensor};

use crate::support::reference::Array;
use crate::support::{assert_fails, on_cpu};

#[allow(dead_code)]
#[path = "../../../examples/custom_op.rs"]
mod example;

trait Distances: Sized {
    fn distances(&self, other: &Self) -> Result<Self>;
}

impl Distances for Tensor {
    fn distances(&self, other: &Tensor) -> Result<Tensor> {
        example::distances(self, other)
    }
}

impl Distances for Array {
    fn distances(&self, other: &Array) -> Result<Array> {
        self.reshape([self.size(0)?, 1, self.size(1)?])?.sub(other)?.square()?.sum_over(2)
    }
}

check_op!(the_examples_operation, [([5, 3], [70, 3]), ([0, 2], [4, 2])], |a, b| a.distances(b));

#[test]
fn mistakes_in_an_operation_are_errors_that_name_it() {
    on_cpu(|_| {
        let x = Tensor::ones([2], DType::F32)?.tracked()?;
        let op = CustomOp::new("mine", |inputs| Ok(vec![(DType::F32, inputs[0].shape().to_vec())]));
        let run = |op: &CustomOp| Tensor::custom::<1>(op, &[&x]);
        assert_fails(run(&op), &["mine: this operation has no CPU form"]);
        assert_fails(
            run(&op.clone().cpu(|operands| operands.input::<i64>(0).map(drop))),
            &["mine: input 0 is f32, not i64"],
        );
        assert_fails(run(&op.clone().cpu(|_| panic!("on purpose"))), &["mine: ", "on purpose"]);
        let [zeros] = run(&op.cpu(|_| Ok(())))?;
        assert_eq!(zeros.to_vec::<f32>()?, [0.0; 2]);
        assert_fails(zeros.sum()?.backward(), &["mine has no gradient"]);
        Ok(())
    });
}
