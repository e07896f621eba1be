//! The matmul of fp8 operands, with one scale for each. A CPU multiplies the same codes in f32.

use hotloop_hl::{ALIGNMENT, Result, ensure, error};

use super::cublas::{Extras, Form, Operand, Plan, Problem};
use super::{Matmul, Matrix, Storage, cpu};
use crate::cpu::convert::Floats;
use crate::cpu::{TASK, add, slice, slice_mut};
use crate::cuda::{Compiler, without_gpu};
use crate::op::{Scratch, expect_dense};
use crate::ops::fp8::{Fp8, check_architecture};
use crate::{Call, CpuPlan, CudaPlan, DType, Op, View, Views};

/// The bf16 `[1, m, n]` product of `[m, k]` codes and the transpose of `[n, k]` ones.
///
/// The inputs are those two and their f32 scales; then any bf16 `[n]` bias, and any bf16 addend of the result's shape.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Fp8Matmul {
    /// Of each operand. At most one is E5M2.
    pub formats: [Fp8; 2],
    /// Lets the tensor cores keep their own short sums throughout, and not add them up in f32 now and then.
    pub fast_accumulation: bool,
}

/// The sizes m, n and k, and the positions of the bias and the addend among the inputs.
fn parts(inputs: &[View]) -> ([usize; 3], [Option<usize>; 2]) {
    let of_rank = |rank: usize| (4..inputs.len()).find(|&position| inputs[position].rank() == rank);
    ([inputs[0].shape()[0], inputs[1].shape()[0], inputs[0].shape()[1]], [1, 3].map(of_rank))
}

// SAFETY: all operands are dense, with the sizes that the plans are given.
unsafe impl Op for Fp8Matmul {
    fn name(&self) -> &str {
        "matmul_fp8"
    }

    fn outputs(&self, inputs: &[View]) -> Result<Views> {
        let [a, b, scale_a, scale_b, extras @ ..] = inputs else {
            return Err(error!(Invalid, "expected at least 4 inputs, found {}", inputs.len()));
        };
        let ([m, k], [n, _]) = (a.dims()?, b.dims()?);
        expect_dense(a, DType::U8, &[m, k])?;
        expect_dense(b, DType::U8, &[n, k])?;
        [scale_a, scale_b].into_iter().try_for_each(|scale| expect_dense(scale, DType::F32, &[]))?;
        ensure!(
            k > 0 && (m | n | k).is_multiple_of(16),
            "the sizes {m}, {n} and {k} are not multiples of 16"
        );
        ensure!(self.formats != [Fp8::E5M2; 2], "only one operand can be E5M2");
        ensure!([a, b].into_iter().chain(extras).all(Matmul::accepts_extra), "an operand is not aligned");
        let (shape, positions) = ([1, m, n], parts(inputs).1);
        ensure!(
            positions.iter().flatten().count() == extras.len(),
            "{extras:?} are not a bias and an addend"
        );
        for extra in extras {
            expect_dense(extra, DType::Bf16, &shape[3 - extra.rank()..])?;
        }
        Ok(Views::from_elem(View::dense(DType::Bf16, &shape)?, 1))
    }

    fn flops(&self, call: &Call) -> u64 {
        parts(call.inputs()).0.iter().fold(2, |flops, &size| flops.saturating_mul(size as u64))
    }

    fn prepare_cpu(&self, call: &Call) -> Result<CpuPlan> {
        let (([m, n, k], [bias, addend]), mut scratch) = (parts(call.inputs()), Scratch::default());
        let lens = [m * k, n * k, m * n];
        let offsets = lens.map(|len| scratch.take(4 * len));
        let tables =
            self.formats.map(|format| std::array::from_fn::<_, 256, _>(|code| format.decode(code as u8)));
        // SAFETY: the shape rule has checked each type and size, and no other task has the range.
        Ok(CpuPlan::new(scratch.len, move |frame| unsafe {
            let wide = offsets.map(|offset| frame.workspace + offset);
            for side in 0..2 {
                frame.for_ranges(lens[side], TASK, |range| {
                    let codes = slice::<u8>(frame.inputs[side] + range.start, range.len());
                    let values = slice_mut::<f32>(wide[side] + 4 * range.start, range.len());
                    values
                        .iter_mut()
                        .zip(codes)
                        .for_each(|(value, &code)| *value = tables[side][usize::from(code)]);
                });
            }
            let (a, b) = (Matrix::rows(wide[0], k), Matrix::rows(wide[1], k).transposed());
            cpu::multiply([m, n, k], Matrix::rows(wide[2], n), false, a, b, frame.in_pool);
            let scale = slice::<f32>(frame.inputs[2], 1)[0] * slice::<f32>(frame.inputs[3], 1)[0];
            frame.for_ranges(m, TASK / n, |rows| {
                let mut spare = vec![0.0; n];
                for start in rows.map(|row| row * n) {
                    let sums = slice_mut::<f32>(wide[2] + 4 * start, n);
                    sums.iter_mut().for_each(|sum| *sum *= scale);
                    for (input, first) in
                        addend.map(|own| (own, start)).into_iter().chain(bias.map(|own| (own, 0)))
                    {
                        add(sums, Floats::new(DType::Bf16, frame.inputs[input]).read(first, &mut spare));
                    }
                    Floats::new(DType::Bf16, frame.outputs[0]).write(start, sums);
                }
            });
            Ok(())
        }))
    }

    fn prepare_cuda(&self, call: &Call, compiler: &Compiler) -> Result<CudaPlan> {
        check_architecture(compiler.target().architecture)?;
        let Some(gpu) = compiler.gpu() else { return Ok(without_gpu()) };
        let ([m, n, k], [bias, addend]) = parts(call.inputs());
        let [a, b] = [false, true].map(|transposed| Operand {
            storage: Storage { transposed, leading: k },
            batch_stride: 0,
            alignment: ALIGNMENT,
        });
        let op = Form { bias: bias.is_some(), addend: addend.is_some(), fp8: Some(*self), ..Form::default() };
        let plan = Plan::find(gpu, Problem { op, dtype: DType::Bf16, sizes: [1, m, n, k], a, b }, None)?
            .ok_or_else(|| {
                error!(Unavailable, "cuBLASLt has no fp8 algorithm for [{m}, {k}] by [{k}, {n}]")
            })?;
        Ok(CudaPlan::new(plan.workspace(), move |stream, frame| {
            let input = |position: usize| frame.inputs[position];
            let extras =
                Extras { bias: bias.map(input), addend: addend.map(input), scales: Some([2, 3].map(input)) };
            // SAFETY: these are the problem's matrices.
            unsafe { plan.run(stream, [0, 1].map(input), extras, [frame.outputs[0]; 2], frame.workspace) }
        }))
    }
}
