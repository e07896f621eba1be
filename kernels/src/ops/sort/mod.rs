//! Ranking the elements of each row.

mod cpu;
mod cuda;

use hotloop_hl::{Result, ensure};

use crate::cuda::Compiler;
use crate::op::exactly;
use crate::{Call, CpuPlan, CudaPlan, DType, Op, View, Views};

/// From a dense matrix of floats, the `[rows, k]` i64 positions of each row's largest elements, largest
/// first. NaN is larger than all else, and of equal elements the first comes first.
#[derive(Clone, Debug, PartialEq)]
pub struct TopK {
    /// How many positions each row gives.
    pub k: usize,
}

// SAFETY: the plans read whole rows, and write `k` positions for each, which is at most its length.
unsafe impl Op for TopK {
    fn name(&self) -> &str {
        "top_k"
    }

    fn outputs(&self, inputs: &[View]) -> Result<Views> {
        let [input] = exactly(inputs)?;
        let [rows, width] = input.dims()?;
        ensure!(input.dtype().is_float() && input.is_dense(), "needs dense floats, not {input:?}");
        ensure!(self.k <= width, "cannot take {} of {width} elements", self.k);
        ensure!(width < u32::MAX as usize, "rows of {width} elements are too long to rank");
        Ok(Views::from_elem(View::dense(DType::I64, &[rows, self.k])?, 1))
    }

    fn prepare_cpu(&self, call: &Call) -> Result<CpuPlan> {
        cpu::top_k(self.k, &call.inputs()[0])
    }

    fn prepare_cuda(&self, call: &Call, compiler: &Compiler) -> Result<CudaPlan> {
        cuda::top_k(self.k, &call.inputs()[0], compiler)
    }
}
