//! Adding a gradient to a sum that is kept in bf16.

use hotloop_hl::{Result, ensure};

use super::rounding::{SEEDS, TENSOR_BITS, check_start, noise, rounded, with_rounding};
use super::table::CPU_PIECE;
use crate::cpu::convert::Floats;
use crate::cpu::{pieces, simd, slice};
use crate::cuda::{Compiler, Source, THREADS, grid_of, one_kernel};
use crate::op::{exactly, expect_dense, expect_like};
use crate::{Call, CpuPlan, CudaPlan, DType, Op, View, Views};

/// Adds weight times gradient to a sum, with stochastic rounding. A weight that is not above 0 adds nothing.
///
/// The inputs are the gradient and the f32 weight; an i64 and an f32 that tell this addition from all others to the same
/// `tensor`; and, changed in place, the bf16 sum.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Accumulate {
    /// Tells the sum from the others.
    pub tensor: usize,
    /// For a shard, the element of the whole at which it starts.
    pub start: usize,
}

// SAFETY: the plans read three scalars, and go through two runs of one length at the starts of their buffers.
unsafe impl Op for Accumulate {
    fn name(&self) -> &str {
        "accumulate"
    }

    fn outputs(&self, inputs: &[View]) -> Result<Views> {
        let [gradient, weight, step, progress, sum] = exactly(inputs)?;
        ensure!(
            gradient.dtype().is_float() && sum.dtype() == DType::Bf16,
            "cannot add {gradient:?} to {sum:?}"
        );
        expect_like(gradient, &sum.packed_as(gradient.dtype())?)?;
        check_start(self.start)?;
        expect_dense(weight, DType::F32, &[])?;
        expect_dense(step, DType::I64, &[])?;
        expect_dense(progress, DType::F32, &[])?;
        Ok(Views::new())
    }

    fn updates(&self) -> usize {
        1
    }

    fn prepare_cpu(&self, call: &Call) -> Result<CpuPlan> {
        let (Accumulate { tensor, start }, dtype, len) =
            (*self, call.inputs()[0].dtype(), call.inputs()[0].len());
        // SAFETY: the shape rule has checked each type and length, and no other task has the piece.
        Ok(CpuPlan::new(0, move |frame| unsafe {
            let [weight, progress] = [1, 3].map(|input| slice::<f32>(frame.inputs[input], 1)[0]);
            let seed = SEEDS[1] ^ (slice::<u64>(frame.inputs[2], 1)[0] << 32 | u64::from(progress.to_bits()));
            let (gradient, sum) =
                (Floats::new(dtype, frame.inputs[0]), Floats::new(DType::Bf16, frame.inputs[4]));
            frame.for_ranges(if weight > 0.0 { len } else { 0 }, 8 * CPU_PIECE, |range| {
                let ([mut spare, mut sums], mut words) = ([[0.0; CPU_PIECE]; 2], [0; CPU_PIECE / 2]);
                simd!(for part in pieces(range, CPU_PIECE) {
                    let (gradients, sums) =
                        (gradient.read(part.start, &mut spare[..part.len()]), &mut sums[..part.len()]);
                    sum.read(part.start, sums);
                    noise(seed, tensor, (start + part.start) / 8, &mut words[..part.len().div_ceil(2)]);
                    for (at, (sum, gradient)) in sums.iter_mut().zip(gradients).enumerate() {
                        *sum = rounded(*sum + weight * gradient, words[at / 2] >> (at % 2 * 16));
                    }
                    sum.write(part.start, sums);
                });
            });
            Ok(())
        }))
    }

    fn prepare_cuda(&self, call: &Call, compiler: &Compiler) -> Result<CudaPlan> {
        let (first_block, gradient) = ((self.tensor << TENSOR_BITS) + self.start / 8, &call.inputs()[0]);
        let source =
            with_rounding(Source::new().element("T", gradient.dtype()).constant("THREADS", THREADS), 1);
        let (kernel, len) =
            (compiler.pdl_kernel(&source.text(include_str!("accumulate.cu")), "accumulate")?, gradient.len());
        // SAFETY: the arguments match the kernel, and describe the call's views.
        Ok(unsafe {
            one_kernel(kernel, grid_of(len.div_ceil(8))?, move |args| args.size(len).size(first_block))
        })
    }
}
