//! Keeping or taking back a step's assignments, by whether its stream holds an error.

use hotloop_hl::cuda::Args;
use hotloop_hl::{Result, ensure};

use super::table::{pieces_of_each, tables};
use crate::cpu::{slice, slice_mut};
use crate::cuda::{Compiler, THREADS};
use crate::op::expect_like;
use crate::{Call, CpuPlan, CudaPlan, DType, Op, View, Views};

/// The words or bytes that one block takes.
const PIECE: usize = THREADS * 4 * 4;

/// Copies each of its first `count` inputs over the one as far further on, which has its type and layout.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CopyIf {
    /// How many pairs there are.
    pub count: usize,
    /// It copies only if the stream holds an error, or only if it holds none.
    pub faulted: bool,
}

// SAFETY: each pair is two runs of one length, at the starts of their buffers.
unsafe impl Op for CopyIf {
    fn name(&self) -> &str {
        if self.faulted { "roll_back" } else { "commit" }
    }

    fn outputs(&self, inputs: &[View]) -> Result<Views> {
        ensure!(inputs.len() == 2 * self.count, "expected {} inputs, found {}", 2 * self.count, inputs.len());
        let (sources, targets) = inputs.split_at(self.count);
        sources.iter().zip(targets).try_for_each(|(source, target)| expect_like(source, target))?;
        Ok(Views::new())
    }

    fn updates(&self) -> usize {
        self.count
    }

    fn prepare_cpu(&self, call: &Call) -> Result<CpuPlan> {
        let CopyIf { count, faulted } = *self;
        let pieces = pieces_of_each(call.inputs()[count..].iter().map(View::byte_end));
        Ok(CpuPlan::reading_faults(move |frame| {
            frame.for_ranges(if frame.faulted == faulted { pieces.len() } else { 0 }, 64, |range| {
                for (pair, part) in &pieces[range] {
                    let [from, to] = [*pair, count + pair].map(|input| frame.inputs[input] + part.start);
                    // SAFETY: the piece is inside both, and no other task has it.
                    unsafe { slice_mut::<u8>(to, part.len()).copy_from_slice(slice(from, part.len())) };
                }
            });
            Ok(())
        }))
    }

    fn prepare_cuda(&self, call: &Call, compiler: &Compiler) -> Result<CudaPlan> {
        let CopyIf { count, faulted } = *self;
        let units = |view: &View| match view.byte_end() {
            bytes if bytes.is_multiple_of(4) => (bytes / 4, DType::F32),
            bytes => (bytes, DType::U8),
        };
        let (tables, capacity, source) =
            tables(&Vec::from_iter(call.inputs()[count..].iter().map(units)), PIECE)?;
        let kernel = compiler.pdl_kernel(&source.text(include_str!("commit.cu")), "copy_if")?;
        let record = compiler.error_record()?;
        Ok(CudaPlan::new(0, move |stream, frame| {
            tables.iter().try_for_each(|table| {
                let mut args = Args::new();
                args.words(table.words(capacity, |pair| [frame.inputs[pair], frame.inputs[count + pair]]));
                args.words(record).size(faulted.into());
                // SAFETY: the arguments match the kernel, and describe the frame's views.
                unsafe { stream.launch(kernel, table.grid, &args) }
            })
        }))
    }
}
