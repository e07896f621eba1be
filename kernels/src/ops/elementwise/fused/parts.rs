//! Adds up the parts of a fused reduction's column sums. It is an operation of its own so that a step can
//! run it beside other work.

use std::fmt::Write;

use hotloop_hl::cuda::{Args, Grid};
use hotloop_hl::{Result, ensure};

use crate::cpu::convert::Floats;
use crate::cpu::slice;
use crate::cuda::{Compiler, Source, c_type};
use crate::op::exactly;
use crate::{Call, CpuPlan, CudaPlan, DType, Op, View, Views};

/// From f32 `[parts, sums, width]`, one `[width]` vector for each sum.
#[derive(Clone, Debug, PartialEq)]
pub struct SumParts {
    pub(super) types: Vec<DType>,
}

// SAFETY: the plans read the dense input, and write each column of each output.
unsafe impl Op for SumParts {
    fn name(&self) -> &str {
        "sum_parts"
    }

    fn outputs(&self, inputs: &[View]) -> Result<Views> {
        let [parts] = exactly(inputs)?;
        let [count, _, width] = parts.dims()?;
        crate::op::expect_dense(parts, DType::F32, &[count, self.types.len(), width])?;
        ensure!(self.types.iter().all(|dtype| dtype.is_float()), "sums of columns are floats");
        self.types.iter().map(|&dtype| View::dense(dtype, &[width])).collect()
    }

    fn prepare_cpu(&self, call: &Call) -> Result<CpuPlan> {
        let ([parts, sums, width], types) = (call.inputs()[0].dims()?, self.types.clone());
        Ok(CpuPlan::new(0, move |frame| {
            let mut totals = vec![0.0; sums * width];
            // SAFETY: these are the input and the outputs.
            unsafe {
                for part in slice::<f32>(frame.inputs[0], parts * totals.len()).chunks(totals.len()) {
                    totals.iter_mut().zip(part).for_each(|(total, own)| *total += own);
                }
                for ((&dtype, &address), totals) in types.iter().zip(frame.outputs).zip(totals.chunks(width))
                {
                    Floats::new(dtype, address).write(0, totals);
                }
            }
            Ok(())
        }))
    }

    fn prepare_cuda(&self, call: &Call, compiler: &Compiler) -> Result<CudaPlan> {
        let [parts, sums, width] = call.inputs()[0].dims()?;
        let mut stores = "#define STORE(to, at, value)".to_owned();
        for (sum, &dtype) in self.types.iter().enumerate() {
            let _ = write!(stores, " if (blockIdx.y == {sum}) (({} *)to)[at] = value;", c_type(dtype));
        }
        // The parts are few, and the time goes to waiting for each thread's loads in turn.
        let lanes = parts.div_ceil(4).next_power_of_two().min(128);
        let columns = (256 / lanes).max(8);
        let threads = lanes * columns;
        let source =
            Source::new().constant("THREADS", threads).constant("COLUMNS", columns).constant("SUMS", sums);
        let kernel =
            compiler.pdl_kernel(&source.text(&stores).text(include_str!("parts.cu")), "sum_parts")?;
        let mut grid = Grid::linear(width.div_ceil(columns), threads as u32)?;
        grid.blocks[1] = sums as u32;
        Ok(CudaPlan::new(0, move |stream, frame| {
            let mut args = Args::new();
            args.address(frame.inputs[0]).words(frame.outputs.iter().map(|&address| address as u64));
            // SAFETY: the arguments match the kernel, and describe the frame's views.
            unsafe { stream.launch(kernel, grid, args.size(parts).size(width)) }
        }))
    }
}
