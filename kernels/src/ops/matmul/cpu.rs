//! The matmul on the CPU. Thin ones go to the `gemm` crate, which has kernels for them. Narrow types are
//! widened to f32 first.

use gemm::Parallelism;
use hotloop_hl::Result;

use super::{Matmul, Matrix, blocked};
use crate::op::Scratch;
use crate::ops::elementwise::{self, Elementwise};
use crate::{Call, CpuFrame, CpuPlan, DType, View};

/// Writes `a b` to `out`, or adds it there. `parallel` may be set only on a thread of the pool.
///
/// # Safety
/// The matrices are valid for `[m, n, k]`, and nothing else uses `out`.
pub(crate) unsafe fn multiply(
    [m, n, k]: [usize; 3],
    out: Matrix,
    add: bool,
    a: Matrix,
    b: Matrix,
    parallel: bool,
) {
    if blocked::suits([m, n, k], out, a, b) {
        // SAFETY: the caller's promise.
        return unsafe { blocked::multiply([m, n, k], out, add, a, b, parallel) };
    }
    let threads = if parallel { Parallelism::Rayon(0) } else { Parallelism::None };
    #[rustfmt::skip]
    // SAFETY: the caller's promise.
    unsafe {
        gemm::gemm(
            m, n, k,
            out.address as *mut f32, out.across as isize, out.down as isize, add,
            a.address as *const f32, a.across as isize, a.down as isize,
            b.address as *const f32, b.across as isize, b.down as isize,
            1.0, 1.0, false, false, false, threads,
        );
    };
}

/// An operand as f32: where it lies, or widened into the workspace.
pub(super) struct Operand {
    view: View,
    widen: Option<(usize, CpuPlan)>,
}

impl Operand {
    pub fn new(view: &View, scratch: &mut Scratch) -> Result<Operand> {
        if view.dtype() == DType::F32 {
            return Ok(Operand { view: view.clone(), widen: None });
        }
        // A matrix that the whole batch shares is widened once.
        let distinct = if view.strides()[0] == 0 { view.slice(0, 0, 1, 1)? } else { view.clone() };
        let wide = distinct.packed_as(DType::F32)?;
        let cast = Elementwise::cast("matmul", wide.shape(), view.dtype(), DType::F32);
        let plan = elementwise::cpu::plan(&cast, &[distinct], std::slice::from_ref(&wide));
        Ok(Operand {
            widen: Some((scratch.take(wide.byte_end()), plan)),
            view: wide.broadcast_to(view.shape())?,
        })
    }

    /// Widens the operand at `address` if need be, and returns its first matrix.
    ///
    /// # Safety
    /// That is where the operand lies, and the frame has the workspace that it was given a part of.
    pub unsafe fn widened(&self, frame: &CpuFrame, mut address: usize) -> Result<Matrix> {
        if let Some((offset, widen)) = &self.widen {
            let narrow = std::mem::replace(&mut address, frame.workspace + offset);
            // SAFETY: from the operand to its own part of the workspace.
            unsafe { widen.run(&frame.part(&[narrow], &[address], 0)) }?;
        }
        Ok(Matrix { address, down: self.view.strides()[1], across: self.view.strides()[2] })
    }
}

pub(super) fn plan(op: &Matmul, call: &Call) -> Result<CpuPlan> {
    let output = &call.outputs()[0];
    let ([batch, m, n], k) = (output.dims()?, call.inputs()[0].shape()[2]);
    let mut scratch = Scratch::default();
    let operands =
        [Operand::new(&call.inputs()[0], &mut scratch)?, Operand::new(&call.inputs()[1], &mut scratch)?];
    let wide_product = (output.dtype() != DType::F32).then(|| scratch.take(4 * output.len()));
    let (epilogue, inputs) = op.epilogue(call.inputs(), DType::F32)?;
    let epilogue = (!op.is_bare() || wide_product.is_some())
        .then(|| elementwise::cpu::plan(&epilogue, &inputs, call.outputs()));

    Ok(CpuPlan::new(scratch.len, move |frame| {
        let mut addresses = frame.inputs.to_vec();
        // SAFETY: these are the operands.
        let firsts =
            unsafe { [operands[0].widened(frame, addresses[0])?, operands[1].widened(frame, addresses[1])?] };
        let product = wide_product.map_or(frame.outputs[0], |offset| frame.workspace + offset);
        let within_item = frame.in_pool && batch < 2 * hotloop_hl::cpu_threads();
        frame.for_ranges(batch, (1 << 18) / (m * n * k), |items| {
            for item in items {
                let [a, b] = [0, 1].map(|side| Matrix {
                    address: firsts[side].address + 4 * item * operands[side].view.strides()[0],
                    ..firsts[side]
                });
                // SAFETY: each item has its own matrix of the product.
                unsafe {
                    multiply([m, n, k], Matrix::rows(product + 4 * item * m * n, n), false, a, b, within_item)
                };
            }
        });
        addresses[1] = product;
        // SAFETY: the epilogue reads each element of the product before it writes the same one.
        epilogue
            .iter()
            .try_for_each(|plan| unsafe { plan.run(&frame.part(&addresses[1..], frame.outputs, 0)) })
    }))
}
