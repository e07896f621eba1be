//! The portable compressed form: each eight elements of a row become four values and a byte of their places.

use std::sync::atomic::{AtomicUsize, Ordering};

use hotloop_hl::{Result, ensure, error};

use super::ensure_plain;
use crate::cpu::{TASK, slice, slice_mut};
use crate::cuda::{Compiler, Source, grid_of, one_kernel};
use crate::op::exactly;
use crate::{Call, CpuPlan, CudaPlan, DType, Op, View, Views};

/// From `[batch, rows, columns]`, the `[batch, rows, eights, 4]` values and the `[batch, rows, eights]` places.
///
/// It reports a matrix that is not 2:4, or in f32 not 1:2, as bad data. `U8` stands for fp8.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Compress;

/// From the values and the places, the matrix.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Expand {
    /// The length of a row.
    pub columns: usize,
}

fn ensure_type(dtype: DType) -> Result<()> {
    ensure!(
        dtype.is_float() || matches!(dtype, DType::I8 | DType::U8),
        "a sparse matrix cannot hold {dtype}"
    );
    Ok(())
}

/// The bits of an element of which one is set unless it is zero. A float's sign is not among them.
fn size_bits(dtype: DType) -> u32 {
    if dtype == DType::I8 { 0xFF } else { (1 << (8 * dtype.size() - 1)) - 1 }
}

fn group_of(dtype: DType) -> usize {
    if dtype == DType::F32 { 2 } else { 4 }
}

/// With `{0}` for the row, counted through the batch, and `{1}` for the column.
fn refusal(dtype: DType) -> String {
    let (group, most) = (group_of(dtype), group_of(dtype) / 2);
    format!(
        "the matrix is not {most}:{group} sparse: row {{0}} has too many nonzeros in the {group} columns from {{1}}; \
         prune it first"
    )
}

fn source(dtype: DType) -> Source {
    Source::new()
        .text(&format!("typedef Word<{}>::Type Bits;", dtype.size()))
        .constant("SIZE_BITS", size_bits(dtype))
        .constant("GROUP", group_of(dtype))
        .text(include_str!("compress.cu"))
}

fn compress_on_cpu<T: Copy + Default + Into<u32>>(dtype: DType, rows: usize, columns: usize) -> CpuPlan {
    let (eights, size, group, size_bits) =
        (columns.div_ceil(8), size_of::<T>(), group_of(dtype), size_bits(dtype));
    CpuPlan::new(0, move |frame| {
        let first_bad = AtomicUsize::new(usize::MAX);
        frame.for_ranges(rows, TASK / columns, |range| {
            for row in range {
                // SAFETY: the row is inside each view, and no other task has it.
                let (from, values, places) = unsafe {
                    (
                        slice::<T>(frame.inputs[0] + row * columns * size, columns),
                        slice_mut::<T>(frame.outputs[0] + row * eights * 4 * size, eights * 4),
                        slice_mut::<u8>(frame.outputs[1] + row * eights, eights),
                    )
                };
                values.fill(T::default());
                places.fill(0);
                for first in (0..columns).step_by(group) {
                    let nonzero =
                        (first..columns.min(first + group)).filter(|&at| from[at].into() & size_bits != 0);
                    for (count, at) in nonzero.enumerate() {
                        if count == group / 2 {
                            first_bad.fetch_min(row * columns + first, Ordering::Relaxed);
                            break;
                        }
                        values[first / 2 + count] = from[at];
                        places[at / 8] |= 1 << (at % 8);
                    }
                }
            }
        });
        let at = first_bad.into_inner();
        if at == usize::MAX {
            return Ok(());
        }
        let text = refusal(dtype).replace("{0}", &(at / columns).to_string());
        Err(error!(Data, "{}", text.replace("{1}", &(at % columns).to_string())))
    })
}

fn expand_on_cpu<T: Copy + Default>(dtype: DType, rows: usize, columns: usize) -> CpuPlan {
    let (eights, size, group) = (columns.div_ceil(8), size_of::<T>(), group_of(dtype));
    CpuPlan::new(0, move |frame| {
        frame.for_ranges(rows, TASK / columns, |range| {
            for row in range {
                // SAFETY: the row is inside each view, and no other task has it.
                let (values, places, to) = unsafe {
                    (
                        slice::<T>(frame.inputs[0] + row * eights * 4 * size, eights * 4),
                        slice::<u8>(frame.inputs[1] + row * eights, eights),
                        slice_mut::<T>(frame.outputs[0] + row * columns * size, columns),
                    )
                };
                to.fill(T::default());
                for first in (0..columns).step_by(group) {
                    let kept =
                        (first..columns.min(first + group)).filter(|at| places[at / 8] >> (at % 8) & 1 != 0);
                    for (count, at) in kept.take(group / 2).enumerate() {
                        to[at] = values[first / 2 + count];
                    }
                }
            }
        });
        Ok(())
    })
}

// SAFETY: the plans read whole rows of a dense matrix, and write all of the matching rows.
unsafe impl Op for Compress {
    fn name(&self) -> &str {
        "compress"
    }

    fn outputs(&self, inputs: &[View]) -> Result<Views> {
        let [matrix] = exactly(inputs)?;
        ensure_plain(inputs)?;
        ensure_type(matrix.dtype())?;
        let [batch, rows, columns] = matrix.dims()?;
        let shape = [batch, rows, columns.div_ceil(8), 4];
        Ok([View::dense(matrix.dtype(), &shape)?, View::dense(DType::U8, &shape[..3])?].into())
    }

    fn can_fault(&self) -> bool {
        true
    }

    fn prepare_cpu(&self, call: &Call) -> Result<CpuPlan> {
        let (dtype, [batch, rows, columns]) = (call.inputs()[0].dtype(), call.inputs()[0].dims()?);
        Ok(match dtype.size() {
            1 => compress_on_cpu::<u8>(dtype, batch * rows, columns),
            2 => compress_on_cpu::<u16>(dtype, batch * rows, columns),
            _ => compress_on_cpu::<u32>(dtype, batch * rows, columns),
        })
    }

    fn prepare_cuda(&self, call: &Call, compiler: &Compiler) -> Result<CudaPlan> {
        let (matrix, threads) = (&call.inputs()[0], call.outputs()[1].len());
        let (columns, fault) = (matrix.shape()[2], compiler.fault(call, &refusal(matrix.dtype()))?);
        let kernel = compiler.kernel(&source(matrix.dtype()), "compress")?;
        // SAFETY: the arguments match the kernel, and describe the call's views.
        Ok(unsafe {
            one_kernel(kernel, grid_of(threads)?, move |args| args.size(threads).size(columns).words(fault))
        })
    }
}

// SAFETY: the plans write whole rows, and take no more than a group's values whatever the places say.
unsafe impl Op for Expand {
    fn name(&self) -> &str {
        "expand"
    }

    fn outputs(&self, inputs: &[View]) -> Result<Views> {
        let [values, places] = exactly(inputs)?;
        ensure_plain(inputs)?;
        ensure_type(values.dtype())?;
        let [batch, rows, eights] = places.dims()?;
        let fits = values.shape() == [batch, rows, eights, 4] && eights == self.columns.div_ceil(8);
        ensure!(fits && places.dtype() == DType::U8, "{values:?} and {places:?} are not a compressed matrix");
        Ok(Views::from_elem(View::dense(values.dtype(), &[batch, rows, self.columns])?, 1))
    }

    fn prepare_cpu(&self, call: &Call) -> Result<CpuPlan> {
        let (dtype, [batch, rows, columns]) = (call.outputs()[0].dtype(), call.outputs()[0].dims()?);
        Ok(match dtype.size() {
            1 => expand_on_cpu::<u8>(dtype, batch * rows, columns),
            2 => expand_on_cpu::<u16>(dtype, batch * rows, columns),
            _ => expand_on_cpu::<u32>(dtype, batch * rows, columns),
        })
    }

    fn prepare_cuda(&self, call: &Call, compiler: &Compiler) -> Result<CudaPlan> {
        let (kernel, threads) =
            (compiler.kernel(&source(call.inputs()[0].dtype()), "expand")?, call.inputs()[1].len());
        let columns = self.columns;
        // SAFETY: the arguments match the kernel, and describe the call's views.
        Ok(unsafe { one_kernel(kernel, grid_of(threads)?, move |args| args.size(threads).size(columns)) })
    }
}
