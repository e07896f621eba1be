//! The CPU plan of an elementwise operation.

use super::expr::Class;
use super::machine::{BLOCK, Code, Machine, Walk};
use super::nest::Nest;
use super::{Elementwise, cpu_reduce};
use crate::cpu::{TASK, simd};
use crate::{CpuPlan, View};

/// The outputs may have any strides that do not repeat an element.
pub(crate) fn plan(op: &Elementwise, inputs: &[View], outputs: &[View]) -> CpuPlan {
    let nest = Nest::new(op, inputs, outputs);
    if let Some((combine, _)) = op.reduce {
        return match Class::of(outputs[0].dtype()) {
            Class::Float => cpu_reduce::plan::<f32>(op, &nest, inputs, combine),
            Class::Int => cpu_reduce::plan::<i64>(op, &nest, inputs, combine),
        };
    }
    let code = Code::new(op, &nest, inputs, &Vec::from_iter(0..nest.kept));
    let first_output = nest.operands - outputs.len();
    let walk = |index| Walk::new(&nest, first_output + index, 0..nest.kept);
    let results: Vec<_> =
        op.results.iter().enumerate().map(|(index, &(id, dtype))| (id, dtype, walk(index))).collect();
    let len = nest.kept_len();

    CpuPlan::new(0, move |frame| {
        frame.for_ranges(len, TASK, |range| {
            let mut machine = Machine::new(&code, frame.inputs);
            for ((_, dtype, walk), &address) in results.iter().zip(frame.outputs) {
                machine.look_ahead(walk, *dtype, address);
            }
            simd!(for start in range.clone().step_by(BLOCK) {
                let len = BLOCK.min(range.end - start);
                // SAFETY: the block is inside the nest, and no other task has its positions.
                unsafe {
                    machine.evaluate(start, len);
                    for ((id, dtype, walk), &address) in results.iter().zip(frame.outputs) {
                        match Class::of(*dtype) {
                            Class::Float => {
                                walk.store::<f32>(*dtype, address, start, machine.value(*id, len))
                            }
                            Class::Int => walk.store::<i64>(*dtype, address, start, machine.value(*id, len)),
                        }
                    }
                }
            });
        });
        Ok(())
    })
}
