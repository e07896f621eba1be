//! Bad data on one rank must skip the update on all, or their weights would part.

use hotloop_hl::cuda::Grid;
use hotloop_hl::{Result, ensure, error};

use crate::cpu::{slice, slice_mut};
use crate::cuda::{Compiler, Source, one_kernel};
use crate::op::exactly;
use crate::{Call, CpuPlan, CudaPlan, DType, Op, View, Views};

const MESSAGE: &str = "rank {0} met bad data, so all ranks skipped the update";

/// Gives `[ranks]` f32 flags, of which this rank's is 1 while its stream holds an error. The input, the loss,
/// is not read: it only places the call.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct OwnFault {
    /// This rank.
    pub rank: usize,
    /// How many there are.
    pub ranks: usize,
}

/// Takes the sum of all ranks' [`OwnFault`] flags and the f32 loss. Raises an error if a flag is set, and gives
/// the loss back, so that the update comes after it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SharedFault;

/// A plan for one thread, whose arguments are the addresses, `sizes`, and the fault.
fn plan(compiler: &Compiler, name: &str, sizes: Vec<usize>, fault: [u64; 3]) -> Result<CudaPlan> {
    let kernel = compiler.kernel(&Source::new().text(include_str!("faults.cu")), name)?;
    let grid = Grid::linear(1, 1)?;
    // SAFETY: the arguments match the kernel, and describe the call's views.
    Ok(unsafe {
        one_kernel(kernel, grid, move |args| {
            sizes.iter().fold(args, |args, &size| args.size(size)).words(fault)
        })
    })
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
        Ok(CpuPlan::new(0, move |frame| {
            // SAFETY: the output has this type and length.
            for (index, flag) in unsafe { slice_mut(frame.outputs[0], ranks) }.iter_mut().enumerate() {
                *flag = f32::from(index == rank && frame.faulted);
            }
            Ok(())
        }))
    }

    fn prepare_cuda(&self, _: &Call, compiler: &Compiler) -> Result<CudaPlan> {
        plan(compiler, "own_fault", vec![self.rank, self.ranks], compiler.error_record()?)
    }
}

// SAFETY: the plans read a dense vector and a scalar, and write a scalar.
unsafe impl Op for SharedFault {
    fn name(&self) -> &str {
        "update"
    }

    fn outputs(&self, inputs: &[View]) -> Result<Views> {
        let [flags, loss] = exactly(inputs)?;
        let fits =
            flags.is_dense() && loss.len() == 1 && inputs.iter().all(|view| view.dtype() == DType::F32);
        ensure!(fits, "expected dense f32 flags and one f32 loss, found {flags:?} and {loss:?}");
        Ok(Views::from_elem(View::dense(DType::F32, &[])?, 1))
    }

    fn can_fault(&self) -> bool {
        true
    }

    fn prepare_cpu(&self, call: &Call) -> Result<CpuPlan> {
        let ranks = call.inputs()[0].len();
        Ok(CpuPlan::new(0, move |frame| {
            // SAFETY: the shape rule has checked each type and length.
            let flags = unsafe {
                slice_mut::<f32>(frame.outputs[0], 1).copy_from_slice(slice(frame.inputs[1], 1));
                slice::<f32>(frame.inputs[0], ranks)
            };
            let first = flags.iter().position(|&flag| flag != 0.0);
            first.map_or(Ok(()), |rank| Err(error!(Data, "{MESSAGE}").filled(&[rank as i64])))
        }))
    }

    fn prepare_cuda(&self, call: &Call, compiler: &Compiler) -> Result<CudaPlan> {
        plan(compiler, "shared_fault", vec![call.inputs()[0].len()], compiler.fault(call, MESSAGE)?)
    }
}
