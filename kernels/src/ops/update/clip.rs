//! Clipping gradients by their global norm.

use hotloop_hl::cuda::{Args, Grid};
use hotloop_hl::{Result, ensure, error};

use super::table::{CPU_PIECE, pieces_of_each, tables};
use crate::cpu::convert::Floats;
use crate::cpu::{simd, slice, slice_mut, sum};
use crate::cuda::{Compiler, THREADS};
use crate::op::expect_dense;
use crate::{Call, CpuPlan, CudaPlan, DType, Op, View, Views};

/// The elements that one block takes.
const PIECE: usize = THREADS * 4 * 16;
/// Added to the norm, as in PyTorch.
const EPSILON: f64 = 1e-6;

/// From an f32 factor and gradients that are floats with no gaps: the factor that also clips them, and their norm
/// with that factor. Both are f32. Only gradients that are not finite give a norm that is not; the factor then stays.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Clip {
    /// The largest norm.
    pub limit: f64,
}

// SAFETY: each gradient is read as one run of its length, and the outputs are scalars.
unsafe impl Op for Clip {
    fn name(&self) -> &str {
        "gradient_norm"
    }

    fn outputs(&self, inputs: &[View]) -> Result<Views> {
        let (factor, gradients) =
            inputs.split_first().ok_or_else(|| error!(Invalid, "there is no factor"))?;
        expect_dense(factor, DType::F32, &[])?;
        for view in gradients {
            ensure!(view.dtype().is_float() && view.is_one_run(), "needs floats with no gaps, not {view:?}");
        }
        Ok(Views::from_elem(View::dense(DType::F32, &[])?, 2))
    }

    fn prepare_cpu(&self, call: &Call) -> Result<CpuPlan> {
        let (limit, gradients) = (self.limit, &call.inputs()[1..]);
        let dtypes: Vec<DType> = gradients.iter().map(View::dtype).collect();
        let pieces = pieces_of_each(gradients.iter().map(View::len));
        Ok(CpuPlan::new(8 * pieces.len(), move |frame| {
            frame.for_ranges(pieces.len(), 8, |range| {
                let mut spare = [0.0; CPU_PIECE];
                simd!(for index in range {
                    let (input, part) = &pieces[index];
                    // SAFETY: each piece is inside its input, and has its own place in the workspace.
                    unsafe {
                        let values = Floats::new(dtypes[*input], frame.inputs[1 + *input])
                            .read(part.start, &mut spare[..part.len()]);
                        slice_mut::<f64>(frame.workspace + 8 * index, 1)[0] = match sum(values, |x| x * x) {
                            f32::INFINITY => values.iter().map(|&x| f64::from(x).powi(2)).sum(),
                            squares => squares.into(),
                        };
                    }
                });
            });
            // SAFETY: the tasks have filled the workspace, and the others are scalars.
            unsafe {
                let factor = f64::from(slice::<f32>(frame.inputs[0], 1)[0]);
                let norm = slice::<f64>(frame.workspace, pieces.len()).iter().sum::<f64>().sqrt() * factor;
                let kept = if norm.is_finite() { (limit / (norm + EPSILON)).min(1.0) } else { 1.0 };
                slice_mut(frame.outputs[0], 1)[0] = (factor * kept) as f32;
                slice_mut(frame.outputs[1], 1)[0] = (norm * kept) as f32;
            }
            Ok(())
        }))
    }

    fn prepare_cuda(&self, call: &Call, compiler: &Compiler) -> Result<CudaPlan> {
        let tensors: Vec<_> = call.inputs()[1..].iter().map(|view| (view.len(), view.dtype())).collect();
        let (limit, (tables, capacity, source)) = (self.limit, tables(&tensors, PIECE)?);
        let source = source.constant("EPSILON", EPSILON).text(include_str!("clip.cu"));
        let (square, join) =
            (compiler.pdl_kernel(&source, "square_pieces")?, compiler.pdl_kernel(&source, "join_pieces")?);
        let pieces: usize = tables.iter().map(|table| table.grid.blocks[0] as usize).sum();
        Ok(CudaPlan::new(8 * pieces, move |stream, frame| {
            let mut partials = frame.workspace;
            for table in &tables {
                let mut args = Args::new();
                args.words(table.words(capacity, |index| [frame.inputs[1 + index]])).address(partials);
                // SAFETY: the arguments match the kernel, and each block has its own place in the workspace.
                unsafe { stream.launch(square, table.grid, &args) }?;
                partials += 8 * table.grid.blocks[0] as usize;
            }
            let mut args = Args::new();
            args.address(frame.workspace).size(pieces).words([limit.to_bits()]).address(frame.inputs[0]);
            args.address(frame.outputs[0]).address(frame.outputs[1]);
            // SAFETY: the arguments match the kernel, and the launches above have filled the workspace.
            unsafe { stream.launch(join, Grid::linear(1, 1024)?, &args) }
        }))
    }
}
