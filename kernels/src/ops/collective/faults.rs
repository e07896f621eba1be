//! Bad data on one rank must skip the update on all, or their weights would part.

use hotloop_hl::Result;
use hotloop_hl::cuda::Grid;

use crate::cpu::slice_mut;
use crate::cuda::{Compiler, Source, one_kernel};
use crate::op::exactly;
use crate::{Call, CpuPlan, CudaPlan, DType, Op, View, Views};

/// Gives `[ranks]` f32 flags, of which this rank's is 1 while its stream holds an error. The input, the loss,
/// is not read: it only places the call.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct OwnFault {
    /// This rank.
    pub rank: usize,
    /// How many there are.
    pub ranks: usize,
}

// SAFETY: the plans write the flags and nothing else.
unsafe impl Op for OwnFault {
    fn name(&self) -> &str {
        "own_fault"
    }

    fn outputs(&self, inputs: &[View]) -> Result<Views> {
        exactly::<1>(inputs)?;
        Ok(Views::from_elem(View::dense(DType::F32, &[self.ranks])?, 1))
    }

    fn prepare_cpu(&self, _: &Call) -> Result<CpuPlan> {
        let OwnFault { rank, ranks } = *self;
        Ok(CpuPlan::reading_faults(move |frame| {
            // SAFETY: the output has this type and length.
            for (index, flag) in unsafe { slice_mut(frame.outputs[0], ranks) }.iter_mut().enumerate() {
                *flag = f32::from(index == rank && frame.faulted);
            }
            Ok(())
        }))
    }

    fn prepare_cuda(&self, _: &Call, compiler: &Compiler) -> Result<CudaPlan> {
        let kernel = compiler.kernel(&Source::new().text(include_str!("faults.cu")), "own_fault")?;
        let (op, record, one_thread) = (*self, compiler.error_record()?, Grid::linear(1, 1)?);
        // SAFETY: the arguments match the kernel, and describe the call's views.
        Ok(unsafe {
            one_kernel(kernel, one_thread, move |args| args.size(op.rank).size(op.ranks).words(record))
        })
    }
}
