//! The matrix product on a GPU: cuts large batches, and runs an epilogue that cuBLASLt cannot.

use hotloop_hl::{Result, error};

use super::cublas::{Operand, Problem, Product};
use super::{Activation, Matmul, Storage};
use crate::cuda::Compiler;
use crate::{Call, CudaPlan, DType, Frame, View, elementwise};

/// cuBLASLt puts the batch on a grid axis of at most 65,535 blocks.
const LARGEST_BATCH: usize = 1 << 15;

fn operand(view: &View) -> Result<Operand> {
    let storage = Storage::of(view).ok_or_else(|| error!(Invalid, "{view:?} is not a batch of matrices"))?;
    let batch_stride = if view.shape()[0] > 1 { view.strides()[0] } else { 0 };
    Ok(Operand {
        storage,
        batch_stride,
        alignment: 1 << (view.byte_offset() | hotloop_hl::ALIGNMENT).trailing_zeros(),
    })
}

pub(super) fn plan(op: &Matmul, call: &Call, compiler: &Compiler) -> Result<CudaPlan> {
    let (output, dtype) = (&call.outputs()[0], call.outputs()[0].dtype());
    let separate_epilogue = || {
        let (epilogue, inputs) = op.epilogue(call, dtype)?;
        elementwise::cuda::plan(&epilogue, &inputs, call.outputs(), compiler)
    };
    let Some(gpu) = compiler.gpu() else { return separate_epilogue() };

    let ([batch, m, n], k) = (output.dims()?, call.inputs()[0].shape()[2]);
    let (a, b) = (operand(&call.inputs()[0])?, operand(&call.inputs()[1])?);
    let pieces = |op: Matmul| -> Result<Option<Vec<_>>> {
        let piece = |first: usize| {
            let problem = Problem { op, dtype, sizes: [LARGEST_BATCH.min(batch - first), m, n, k], a, b };
            Ok(Product::find(gpu, problem)?.map(|product| (first, product)))
        };
        (0..batch).step_by(LARGEST_BATCH).map(piece).collect()
    };
    // cuBLASLt does not say how precise its GELU is, and f32 promises full precision.
    let is_exact_enough = dtype != DType::F32 || op.activation != Some(Activation::GeluTanh);
    let (fused, pieces, epilogue) = match if is_exact_enough { pieces(*op)? } else { None } {
        Some(pieces) => (*op, pieces, None),
        None => {
            let bare = Matmul { tf32: op.tf32, ..Matmul::default() };
            let none =
                || error!(Unavailable, "cuBLASLt has no {dtype} algorithm for [{m}, {k}] by [{k}, {n}]");
            (bare, pieces(bare)?.ok_or_else(none)?, Some(separate_epilogue()?))
        }
    };

    let workspace = pieces.iter().map(|(_, product)| product.workspace()).max().unwrap_or(0);
    Ok(CudaPlan::new(workspace, move |stream, frame| {
        for (first, product) in &pieces {
            let from_item = |address: usize, stride: usize| address + first * stride * dtype.size();
            let operands =
                [from_item(frame.inputs[0], a.batch_stride), from_item(frame.inputs[1], b.batch_stride)];
            let bias = fused.bias.then(|| frame.inputs[2]);
            let addend = fused.addend.then(|| from_item(frame.inputs[frame.inputs.len() - 1], m * n));
            // SAFETY: these are the matrices of the piece's problem.
            unsafe {
                product.run(
                    stream,
                    operands,
                    bias,
                    addend,
                    from_item(frame.outputs[0], m * n),
                    frame.workspace,
                )
            }?;
        }
        let Some(epilogue) = &epilogue else { return Ok(()) };
        let inputs = [frame.outputs, &frame.inputs[2..]].concat();
        // SAFETY: each thread reads its elements of the product before it writes the same ones.
        unsafe { epilogue.run(stream, &Frame { inputs: &inputs, ..*frame }) }
    }))
}
