//! Adds up the parts of the sums that a fused reduction or a GEMM's epilogue leaves. It is an operation of its own so that a
//! step can run it beside other work, or finish many sums in one launch.

use hotloop_hl::{Result, ensure};

use crate::cpu::convert::Floats;
use crate::cpu::slice;
use crate::cuda::launches::{Job, Launches, Place, Structure};
use crate::cuda::{Compiler, Source, THREADS, float_code, row_vector};
use crate::{Call, CpuPlan, CudaPlan, DType, Op, View, Views};

/// The threads that a multiprocessor holds.
const RESIDENT_THREADS: usize = 2048;
/// The loads that a thread has in flight.
const BATCH: usize = 8;

/// From inputs that are each f32 `[parts, sums, width]`, one `[width]` vector for each sum.
#[derive(Clone, Debug, PartialEq)]
pub struct SumParts {
    /// Of the outputs.
    pub(super) types: Vec<DType>,
}

/// One output: its input, its first part's place in that, and the parts' count, distance and width, all in elements.
#[derive(Clone, Copy)]
struct Vector {
    input: usize,
    start: usize,
    count: usize,
    stride: usize,
    width: usize,
}

fn vectors(inputs: &[View]) -> Result<Vec<Vector>> {
    let mut all = Vec::new();
    for (input, view) in inputs.iter().enumerate() {
        let [count, sums, width] = view.dims()?;
        crate::op::expect_dense(view, DType::F32, view.shape())?;
        ensure!((1..1 << 31).contains(&width) && count < 1 << 31, "{view:?} is empty or too large");
        all.extend((0..sums).map(|sum| Vector {
            input,
            start: sum * width,
            count,
            stride: sums * width,
            width,
        }));
    }
    Ok(all)
}

impl SumParts {
    /// The most outputs, which keeps a kernel's argument within 4 KB.
    pub const MOST_SUMS: usize = 64;

    /// For one sum.
    pub(crate) fn of(dtype: DType) -> SumParts {
        SumParts { types: vec![dtype] }
    }

    /// One operation that has the inputs and the outputs of `all`, in order.
    pub fn joined<'a>(all: impl Iterator<Item = &'a SumParts>) -> SumParts {
        SumParts { types: all.flat_map(|own| own.types.iter().copied()).collect() }
    }
}

// SAFETY: the plans read the dense inputs, and write each column of each output.
unsafe impl Op for SumParts {
    fn name(&self) -> &str {
        "sum_parts"
    }

    fn outputs(&self, inputs: &[View]) -> Result<Views> {
        let (vectors, types) = (vectors(inputs)?, &self.types);
        ensure!(
            vectors.len() == types.len() && types.len() <= Self::MOST_SUMS,
            "there are {} sums",
            vectors.len()
        );
        ensure!(types.iter().all(|dtype| dtype.is_float()), "sums of columns are floats");
        types.iter().zip(vectors).map(|(&dtype, vector)| View::dense(dtype, &[vector.width])).collect()
    }

    fn prepare_cpu(&self, call: &Call) -> Result<CpuPlan> {
        let (vectors, types) = (vectors(call.inputs())?, self.types.clone());
        Ok(CpuPlan::new(0, move |frame| {
            for ((vector, &dtype), &to) in vectors.iter().zip(&types).zip(frame.outputs) {
                let mut totals = vec![0.0; vector.width];
                // SAFETY: each part lies inside the input, and the output has this width.
                unsafe {
                    for start in (0..vector.count).map(|part| vector.start + part * vector.stride) {
                        let part = slice::<f32>(frame.inputs[vector.input] + 4 * start, vector.width);
                        totals.iter_mut().zip(part).for_each(|(total, own)| *total += own);
                    }
                    Floats::new(dtype, to).write(0, &totals);
                }
            }
            Ok(())
        }))
    }

    fn prepare_cuda(&self, call: &Call, compiler: &Compiler) -> Result<CudaPlan> {
        let vectors = vectors(call.inputs())?;
        let vector = call.inputs().iter().map(|view| row_vector(view.shape()[2], &[view])).min().unwrap_or(1);
        // With few columns, the time goes to waiting for each thread's loads in turn, so many threads share a column.
        let (longest, all_columns) =
            vectors.iter().fold((0, 0), |(most, all), own| (own.count.max(most), all + own.width));
        let resident = RESIDENT_THREADS * compiler.target().multiprocessors as usize;
        let enough = (vector * resident).div_ceil(all_columns);
        // A block's columns fill a sector of 32 bytes at least.
        let lanes = longest.div_ceil(BATCH).min(enough).next_power_of_two().clamp(8, THREADS * vector / 8);
        let job = |(output, (own, dtype)): (usize, (&Vector, &DType))| {
            let fields = Structure::default()
                .address(Place::InputAt(own.input, 4 * own.start))
                .address(Place::Output(output, 0))
                .halves(&[float_code(*dtype), own.count, own.width])
                .words(&[own.stride]);
            Job { blocks: own.width.div_ceil(THREADS / lanes * vector), fields }
        };
        let jobs = vectors.iter().zip(&self.types).enumerate().map(job).collect();
        let constants = [("THREADS", THREADS), ("ACROSS", THREADS / lanes), ("V", vector), ("BATCH", BATCH)];
        let source =
            constants.iter().fold(Source::new(), |source, (name, value)| source.constant(name, value));
        let mut launches = Launches::new(compiler);
        launches.push_jobs((&source, include_str!("parts.cu")), "sum_parts", THREADS, jobs)?;
        // SAFETY: each job mirrors the kernel's `Vector`, and describes the call's views.
        Ok(unsafe { launches.into_plan() })
    }
}
