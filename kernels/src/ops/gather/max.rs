//! Scattering with a maximum.

use hotloop_hl::Result;

use crate::cpu::{slice, slice_mut};
use crate::cuda::launches::{Launches, Place, Shape, Structure};
use crate::cuda::{Compiler, Source, THREADS};
use crate::op::{exactly, expect_dense};
use crate::{Call, CpuPlan, CudaPlan, DType, Op, View, Views};

/// From a vector, and from values with their i64 positions in it: the largest of each element and the values that go there.
///
/// All are dense, and the floats are f32. NaN is the largest, and -0 is below 0. A position out of range is skipped.
#[derive(Clone, Debug, PartialEq)]
pub struct ScatterMax;

/// With the one NaN that is last in the total order.
fn canonical(value: f32) -> f32 {
    if value.is_nan() { f32::from_bits(0x7FC0_0000) } else { value }
}

// SAFETY: the plans write each element of the output, and check each position before they follow it.
unsafe impl Op for ScatterMax {
    fn name(&self) -> &str {
        "scatter_max"
    }

    fn outputs(&self, inputs: &[View]) -> Result<Views> {
        let [base, values, positions] = exactly(inputs)?;
        expect_dense(base, DType::F32, &[base.len()])?;
        expect_dense(values, DType::F32, &[values.len()])?;
        expect_dense(positions, DType::I64, &[values.len()])?;
        Ok(Views::from_elem(View::dense(DType::F32, base.shape())?, 1))
    }

    fn prepare_cpu(&self, call: &Call) -> Result<CpuPlan> {
        let [len, count] = [0, 1].map(|input| call.inputs()[input].len());
        Ok(CpuPlan::new(0, move |frame| {
            // SAFETY: these are the inputs and the output.
            let (base, values, positions, largest) = unsafe {
                (
                    slice::<f32>(frame.inputs[0], len),
                    slice::<f32>(frame.inputs[1], count),
                    slice::<usize>(frame.inputs[2], count),
                    slice_mut::<f32>(frame.outputs[0], len),
                )
            };
            largest.iter_mut().zip(base).for_each(|(own, &value)| *own = canonical(value));
            for (&position, &value) in positions.iter().zip(values) {
                if let Some(own) = largest.get_mut(position) {
                    *own = std::cmp::max_by(*own, canonical(value), f32::total_cmp);
                }
            }
            Ok(())
        }))
    }

    fn prepare_cuda(&self, call: &Call, compiler: &Compiler) -> Result<CudaPlan> {
        let sizes = [0, 1].map(|input| call.inputs()[input].len());
        let (mut launches, source) = (Launches::new(compiler), Source::new().text(include_str!("max.cu")));
        let inputs = (0..3).map(Place::Input).fold(Structure::default(), Structure::address);
        let argument = inputs.address(Place::Output(0, 0)).words(&sizes);
        for (name, threads) in ["start", "raise"].into_iter().zip(sizes).filter(|launch| launch.1 > 0) {
            let shape = Shape { blocks: threads.div_ceil(THREADS), threads: THREADS, shared_bytes: 0 };
            launches.push(&source, &format!("{name}_maxima"), shape, argument.clone())?;
        }
        // SAFETY: the fields mirror the kernels' `Arguments`, and describe the call's views.
        Ok(unsafe { launches.into_plan() })
    }
}
