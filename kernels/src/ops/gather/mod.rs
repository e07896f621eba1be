//! Picking rows by index, and its reverse: adding rows up by index.

mod cpu;
mod cuda;

use hotloop_hl::{Result, ensure};

use crate::cuda::Compiler;
use crate::op::{exactly, expect_dense};
use crate::{Call, CpuPlan, CudaPlan, DType, Op, View, Views};

/// The values are the index's position, the index, and the number of rows.
const BAD_INDEX: &str = "index {1} at position {0} is outside 0..{2}";

/// From a `[rows, width]` table and `[n]` indices, the `[n, width]` rows at those indices.
///
/// An index out of range is reported, and gives a row of zeros.
#[derive(Clone, Debug, PartialEq)]
pub struct GatherRows;

/// From `[n]` indices, the i64 keys for [`ScatterAddRows`]: each index above its position, sorted, and padded to a
/// power of two. An index out of range is reported, and its key names no row.
///
/// This does not need the rows to add, so a step runs it early and beside other work.
#[derive(Clone, Debug, PartialEq)]
pub struct SortIndices {
    /// The rows that the indices choose from.
    pub rows: usize,
}

/// From `[n, width]` floats and the keys of [`SortIndices`], the `[rows, width]` sums of the rows with each index.
///
/// Rows are added in f32 and in a fixed order.
#[derive(Clone, Debug, PartialEq)]
pub struct ScatterAddRows {
    /// The rows of the output.
    pub rows: usize,
    /// Whether the sums are added to a third input in place, an f32 matrix, and there is no output.
    pub onto: bool,
}

fn check_indices(indices: &View) -> Result<usize> {
    ensure!(
        indices.dtype() == DType::I64 && indices.is_dense(),
        "indices must be dense i64, not {indices:?}"
    );
    Ok(indices.dims::<1>()?[0])
}

// SAFETY: the plans check each index before they read its row, and write every output row.
unsafe impl Op for GatherRows {
    fn name(&self) -> &str {
        "gather"
    }

    fn outputs(&self, inputs: &[View]) -> Result<Views> {
        let [table, indices] = exactly(inputs)?;
        let [_, width] = table.dims()?;
        ensure!(width <= 1 || table.is_empty() || table.strides()[1] == 1, "the rows of {table:?} have gaps");
        Ok(Views::from_elem(View::dense(table.dtype(), &[check_indices(indices)?, width])?, 1))
    }

    fn can_fault(&self) -> bool {
        true
    }

    fn prepare_cpu(&self, call: &Call) -> Result<CpuPlan> {
        Ok(cpu::gather(call))
    }

    fn prepare_cuda(&self, call: &Call, compiler: &Compiler) -> Result<CudaPlan> {
        cuda::gather(call, compiler)
    }
}

// SAFETY: the plans read each index, and write each key.
unsafe impl Op for SortIndices {
    fn name(&self) -> &str {
        "sort_indices"
    }

    fn outputs(&self, inputs: &[View]) -> Result<Views> {
        let count = check_indices(&exactly::<1>(inputs)?[0])?;
        let (padded, rows) = (count.next_power_of_two(), self.rows);
        ensure!(
            rows.leading_zeros() > padded.ilog2(),
            "{count} indices into {rows} rows are too many to sort"
        );
        Ok(Views::from_elem(View::dense(DType::I64, &[padded])?, 1))
    }

    fn can_fault(&self) -> bool {
        true
    }

    fn prepare_cpu(&self, call: &Call) -> Result<CpuPlan> {
        Ok(cpu::sort_indices(self.rows, call.inputs()[0].len()))
    }

    fn prepare_cuda(&self, call: &Call, compiler: &Compiler) -> Result<CudaPlan> {
        cuda::sort_indices(self.rows, call, compiler)
    }
}

// SAFETY: the plans check both halves of each key before they follow it, and zero the rows that none names.
// Keys that are not sorted give wrong sums, but reach no other memory.
unsafe impl Op for ScatterAddRows {
    fn name(&self) -> &str {
        "scatter_add"
    }

    fn outputs(&self, inputs: &[View]) -> Result<Views> {
        let (read, base) = inputs.split_at(inputs.len().saturating_sub(self.updates()));
        let [values, keys] = exactly(read)?;
        let [count, width] = values.dims()?;
        ensure!(
            values.dtype().is_float() && values.is_dense(),
            "values must be dense floats, not {values:?}"
        );
        ensure!(count.next_power_of_two() == check_indices(keys)?, "{count} rows have {} keys", keys.len());
        base.iter().try_for_each(|base| expect_dense(base, DType::F32, &[self.rows, width]))?;
        Ok(Views::from_elem(View::dense(values.dtype(), &[self.rows, width])?, usize::from(!self.onto)))
    }

    fn updates(&self) -> usize {
        self.onto.into()
    }

    fn bytes(&self, call: &Call) -> u64 {
        let (values, output) = (&call.inputs()[0], call.outputs().first());
        (values.distinct_bytes() + output.map_or(8 * values.len(), View::distinct_bytes)) as u64
    }

    fn flops(&self, call: &Call) -> u64 {
        call.inputs()[0].len() as u64
    }

    fn prepare_cpu(&self, call: &Call) -> Result<CpuPlan> {
        Ok(cpu::scatter_add(self, call))
    }

    fn prepare_cuda(&self, call: &Call, compiler: &Compiler) -> Result<CudaPlan> {
        cuda::scatter_add(self, call, compiler)
    }
}
