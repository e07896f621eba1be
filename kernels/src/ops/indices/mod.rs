//! Checking labels, lengths and other indices on the device that holds them, with no wait on the host.

use hotloop_hl::cuda::Grid;
use hotloop_hl::{Result, error};

use crate::cpu::{slice, slice_mut};
use crate::cuda::{Compiler, Source, one_kernel};
use crate::op::{exactly, expect_dense};
use crate::{Call, CpuPlan, CudaPlan, DType, Op, View, Views};

/// What stands for an ignored index.
pub const IGNORED: i64 = -1;
/// And for one that is out of range.
const BAD: i64 = -2;

/// From a dense vector of i64: the same with negative numbers in place of those that are ignored or out of range, and
/// the f32 number of those that are not ignored. The first one out of range raises the stream's error.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CheckIndices {
    /// The operation whose argument is checked, which the error names.
    pub name: &'static str,
    /// What is wrong, with `{0}` for the position, `{1}` for the index and `{2}` for `bound`.
    pub message: &'static str,
    /// Indices count from 0 up to this.
    pub bound: usize,
    /// Whether the bound itself is allowed.
    pub inclusive: bool,
    /// An index that is allowed whatever it is, and not counted.
    pub ignore: Option<i64>,
}

// SAFETY: the plans read each index, and write each result and the count.
unsafe impl Op for CheckIndices {
    fn name(&self) -> &str {
        self.name
    }

    fn outputs(&self, inputs: &[View]) -> Result<Views> {
        let [indices] = exactly(inputs)?;
        expect_dense(indices, DType::I64, &[indices.len()])?;
        Ok([View::dense(DType::I64, indices.shape())?, View::dense(DType::F32, &[])?].into())
    }

    fn can_fault(&self) -> bool {
        true
    }

    fn prepare_cpu(&self, call: &Call) -> Result<CpuPlan> {
        let (CheckIndices { message, bound, inclusive, ignore, .. }, len) = (*self, call.inputs()[0].len());
        Ok(CpuPlan::new(0, move |frame| {
            // SAFETY: these are the input and the outputs.
            let (indices, results, count) = unsafe {
                (
                    slice::<i64>(frame.inputs[0], len),
                    slice_mut(frame.outputs[0], len),
                    slice_mut(frame.outputs[1], 1),
                )
            };
            for (result, &index) in results.iter_mut().zip(indices) {
                let checked = if (index as usize) < bound + usize::from(inclusive) { index } else { BAD };
                *result = if Some(index) == ignore { IGNORED } else { checked };
            }
            count[0] = results.iter().filter(|&&result| result != IGNORED).count() as f32;
            match results.iter().position(|&result| result == BAD) {
                Some(at) => Err(error!(Data, "{message}").filled(&[at as i64, indices[at], bound as i64])),
                None => Ok(()),
            }
        }))
    }

    fn prepare_cuda(&self, call: &Call, compiler: &Compiler) -> Result<CudaPlan> {
        let source =
            Source::new().constant("IGNORED", IGNORED).constant("BAD", BAD).text(include_str!("indices.cu"));
        let (kernel, fault) =
            (compiler.kernel(&source, "check_indices")?, compiler.fault(call, self.message)?);
        let (op, len, one_block) = (*self, call.inputs()[0].len(), Grid::linear(1, 1024)?);
        let sizes =
            [len, op.bound, op.inclusive.into(), op.ignore.is_some().into(), op.ignore.unwrap_or(0) as usize];
        // SAFETY: the arguments match the kernel, and describe the call's views.
        Ok(unsafe {
            one_kernel(kernel, one_block, move |args| {
                sizes.iter().fold(args, |args, &size| args.size(size)).words(fault)
            })
        })
    }
}
