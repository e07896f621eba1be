//! Picking rows by index, and its reverse: adding rows up by index.
//!
//! Each operation on rows takes the inputs of any number of tables, one table after the other, and gives an output for each.

mod cpu;
mod cuda;
mod max;

use hotloop_hl::{Result, ensure};

pub use self::max::ScatterMax;
use crate::cuda::Compiler;
use crate::op::expect_dense;
use crate::{Call, CpuPlan, CudaPlan, DType, Op, View, Views};

/// The values are the index's position, the index, and the number of rows.
const BAD_INDEX: &str = "index {1} at position {0} is outside 0..{2}";

/// From a `[rows, width]` table and `[n]` indices, the `[n, width]` rows at those indices.
///
/// An index out of range is reported, and gives a row of zeros.
#[derive(Clone, Debug, PartialEq)]
pub struct GatherRows;

/// From `[n]` indices, the i64 keys for [`ScatterAddRows`]: each index above its position, sorted.
/// An index out of range is reported, and its key names no row.
///
/// This does not need the rows to add, so a step runs it early and beside other work.
#[derive(Clone, Debug, PartialEq)]
pub struct SortIndices {
    /// The rows that the indices choose from, for each table.
    pub rows: Vec<usize>,
}

/// From `[n, width]` floats and the keys of [`SortIndices`], the `[rows, width]` sums of the rows with each index.
///
/// Rows are added in f32 and in a fixed order.
#[derive(Clone, Debug, PartialEq)]
pub struct ScatterAddRows {
    /// The rows of each output.
    pub rows: Vec<usize>,
    /// For one table: whether the sums are added to a third input of their type in place, and there is no output.
    pub onto: bool,
}

/// The number of `indices`, which may have any stride.
fn check_indices(indices: &View) -> Result<usize> {
    ensure!(indices.dtype() == DType::I64, "indices must be i64, not {indices:?}");
    Ok(indices.dims::<1>()?[0])
}

/// The shape of a matrix whose rows have no gaps.
fn check_rows(matrix: &View) -> Result<[usize; 2]> {
    let shape @ [_, width] = matrix.dims()?;
    ensure!(width <= 1 || matrix.is_empty() || matrix.strides()[1] == 1, "the rows of {matrix:?} have gaps");
    Ok(shape)
}

fn pairs(inputs: &[View]) -> Result<&[[View; 2]]> {
    let (pairs, rest) = inputs.as_chunks();
    ensure!(rest.is_empty() && !pairs.is_empty(), "expected pairs of inputs, found {}", inputs.len());
    Ok(pairs)
}

/// The low bits of each of `count` keys, which hold its position.
fn position_bits(count: usize) -> usize {
    count.next_power_of_two().ilog2() as usize
}

// SAFETY: the plans check each index before they read its row, and write every output row.
unsafe impl Op for GatherRows {
    fn name(&self) -> &str {
        "gather"
    }

    fn outputs(&self, inputs: &[View]) -> Result<Views> {
        let output = |[table, indices]: &[View; 2]| {
            View::dense(table.dtype(), &[check_indices(indices)?, check_rows(table)?[1]])
        };
        pairs(inputs)?.iter().map(output).collect()
    }

    fn bytes(&self, call: &Call) -> u64 {
        let indices = call.inputs().iter().skip(1).step_by(2);
        call.outputs()
            .iter()
            .zip(indices)
            .map(|(rows, own)| 2 * rows.byte_end() + 8 * own.len())
            .sum::<usize>() as u64
    }

    fn can_fault(&self) -> bool {
        true
    }

    fn prepare_cpu(&self, call: &Call) -> Result<CpuPlan> {
        Ok(cpu::each_table(call, 2, |_, inputs| cpu::gather(inputs)))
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
        ensure!(
            inputs.len() == self.rows.len(),
            "expected {} inputs, found {}",
            self.rows.len(),
            inputs.len()
        );
        let output = |(indices, rows): (&View, &usize)| {
            let count = check_indices(indices)?;
            let fits = u32::try_from(count).is_ok() && rows.leading_zeros() as usize > position_bits(count);
            ensure!(fits, "{count} indices into {rows} rows are too many to sort");
            View::dense(DType::I64, &[count])
        };
        inputs.iter().zip(&self.rows).map(output).collect()
    }

    fn can_fault(&self) -> bool {
        true
    }

    fn prepare_cpu(&self, call: &Call) -> Result<CpuPlan> {
        Ok(cpu::each_table(call, 1, |table, inputs| cpu::sort_indices(self.rows[table], &inputs[0])))
    }

    fn prepare_cuda(&self, call: &Call, compiler: &Compiler) -> Result<CudaPlan> {
        cuda::sort_indices(&self.rows, call, compiler)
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
        let (pairs, mut outputs) = (pairs(read)?, Views::new());
        let fits = pairs.len() == self.rows.len() && (!self.onto || pairs.len() == 1);
        ensure!(fits, "{self:?} cannot take {} inputs", inputs.len());
        for ([values, keys], &rows) in pairs.iter().zip(&self.rows) {
            let ([count, width], dtype) = (check_rows(values)?, inputs[0].dtype());
            ensure!(
                dtype.is_float() && values.dtype() == dtype,
                "values must be floats of one type, not {values:?}"
            );
            ensure!(u32::try_from(count).is_ok(), "{count} rows are too many to add");
            expect_dense(keys, DType::I64, &[count])?;
            base.iter().try_for_each(|base| expect_dense(base, dtype, &[rows, width]))?;
            outputs.extend((!self.onto).then_some(View::dense(dtype, &[rows, width])?));
        }
        Ok(outputs)
    }

    fn updates(&self) -> usize {
        self.onto.into()
    }

    fn bytes(&self, call: &Call) -> u64 {
        let views = call.inputs()[..call.first_updated()].iter().chain(call.outputs());
        views.map(|view| view.distinct_bytes() as u64).sum::<u64>()
            + if self.onto { 2 * call.inputs()[0].distinct_bytes() as u64 } else { 0 }
    }

    fn flops(&self, call: &Call) -> u64 {
        call.inputs()[..call.first_updated()].iter().step_by(2).map(|values| values.len() as u64).sum()
    }

    fn prepare_cpu(&self, call: &Call) -> Result<CpuPlan> {
        let plan = |table: usize, inputs: &[View]| cpu::scatter_add(self.rows[table], self.onto, &inputs[0]);
        Ok(cpu::each_table(call, 2 + self.updates(), plan))
    }

    fn prepare_cuda(&self, call: &Call, compiler: &Compiler) -> Result<CudaPlan> {
        cuda::scatter_add(self, call, compiler)
    }
}
