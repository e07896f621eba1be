//! Running sums along rows, on both kinds of device.

use std::ops::Add;

use hotloop_hl::{Result, ensure};

use crate::cpu::{TASK, slice, slice_mut};
use crate::cuda::{Compiler, Rows, Source, one_kernel};
use crate::op::exactly;
use crate::{Call, CpuPlan, CudaPlan, DType, Op, View, Views};

/// The running sums of each row of a dense f32 or i64 matrix.
#[derive(Clone, Debug, PartialEq)]
pub struct CumulativeSum {
    /// Runs from the end of each row to its start.
    pub reverse: bool,
}

impl CumulativeSum {
    /// `Total` is what the sum is carried in, so that a long row does not drift.
    fn cpu<T: Copy + 'static, Total: Copy + Default + Add<Output = Total> + 'static>(
        &self,
        [rows, width]: [usize; 2],
        widen: fn(T) -> Total,
        narrow: fn(Total) -> T,
    ) -> CpuPlan {
        let (reverse, bytes) = (self.reverse, width * size_of::<T>());
        CpuPlan::new(0, move |frame| {
            frame.for_ranges(rows, TASK / width, |range| {
                for start in range.map(|row| row * bytes) {
                    // SAFETY: the row is inside both matrices, and no other task has it.
                    let (from, to) = unsafe {
                        (
                            slice::<T>(frame.inputs[0] + start, width),
                            slice_mut(frame.outputs[0] + start, width),
                        )
                    };
                    let mut total = Total::default();
                    for column in (0..width).map(|column| if reverse { width - 1 - column } else { column }) {
                        total = total + widen(from[column]);
                        to[column] = narrow(total);
                    }
                }
            });
            Ok(())
        })
    }
}

// SAFETY: the plans read and write whole rows of dense matrices of one shape.
unsafe impl Op for CumulativeSum {
    fn name(&self) -> &str {
        "cumsum"
    }

    fn outputs(&self, inputs: &[View]) -> Result<Views> {
        let [input] = exactly(inputs)?;
        ensure!(
            matches!(input.dtype(), DType::F32 | DType::I64) && input.is_dense(),
            "needs dense f32 or i64, not {input:?}"
        );
        Ok(Views::from_elem(View::dense(input.dtype(), &input.dims::<2>()?)?, 1))
    }

    fn prepare_cpu(&self, call: &Call) -> Result<CpuPlan> {
        let input = &call.inputs()[0];
        Ok(match input.dtype() {
            DType::F32 => self.cpu(input.dims()?, |value: f32| f64::from(value), |total| total as f32),
            _ => self.cpu(input.dims()?, std::num::Wrapping::<i64>, |total| total.0),
        })
    }

    fn prepare_cuda(&self, call: &Call, compiler: &Compiler) -> Result<CudaPlan> {
        let (input, reverse) = (&call.inputs()[0], self.reverse);
        let [rows, width] = input.dims()?;
        let total = if input.dtype() == DType::F32 { "typedef double Total;" } else { "typedef i64 Total;" };
        let shape = Rows::new(width);
        let source =
            shape.define(Source::new().element("T", input.dtype()).text(total)).text(include_str!("scan.cu"));
        let (kernel, grid) = (compiler.kernel(&source, "cumulative_sum")?, shape.grid(rows)?);
        // SAFETY: the arguments match the kernel, and describe the call's views.
        Ok(unsafe { one_kernel(kernel, grid, move |args| args.size(rows).size(width).size(reverse.into())) })
    }
}
