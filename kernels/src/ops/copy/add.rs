//! Adding tensors into slices of one, at a cost in line with the slices' sizes.

use hotloop_hl::{Result, ensure};

use crate::cpu::slice_mut;
use crate::cuda::Compiler;
use crate::ops::elementwise::{self, Builder, Elementwise};
use crate::{Call, CpuPlan, CudaPlan, DType, Frame, Op, View, Views};

/// An f32 vector of zeros, to which each input is added at its place, in order.
#[derive(Clone, Debug, PartialEq)]
pub struct AddSlices {
    /// The elements of the output.
    pub len: usize,
    /// For each input, a view of the output that has its shape and [repeats no element](AddSlices::is_distinct).
    pub places: Vec<View>,
}

impl AddSlices {
    /// Whether each axis of `view` steps over all that the ones inside it reach, so that no element comes twice.
    pub fn is_distinct(view: &View) -> bool {
        let mut axes = view.order().into_iter().rev().map(|axis| (view.shape()[axis], view.strides()[axis]));
        let reach = |inner: usize, (size, stride): (usize, usize)| {
            (size <= 1 || stride > inner).then_some(inner + size.saturating_sub(1) * stride)
        };
        axes.try_fold(0, reach).is_some()
    }

    /// For each input that has elements: its position, its place's distance in bytes, and the plan of its addition.
    fn additions<Plan>(
        &self,
        call: &Call,
        plan: impl Fn(&Elementwise, &[View], &[View]) -> Result<Plan>,
    ) -> Result<Vec<(usize, usize, Plan)>> {
        let addition = |(input, (place, view)): (usize, (&View, &View))| {
            let (builder, views) = (Builder::new(), [place.clone(), view.clone()]);
            let sum = builder.input(0, DType::F32) + builder.input(1, view.dtype());
            let op = Elementwise::new("add_slices", place.shape(), &builder, &[(sum, DType::F32)]);
            Ok((input, place.byte_offset(), plan(&op, &views, &views[..1])?))
        };
        self.places
            .iter()
            .zip(call.inputs())
            .enumerate()
            .filter(|own| !own.1.0.is_empty())
            .map(addition)
            .collect()
    }
}

// SAFETY: the plans zero the whole output, and each place lies inside it.
unsafe impl Op for AddSlices {
    fn name(&self) -> &str {
        "add_slices"
    }

    fn outputs(&self, inputs: &[View]) -> Result<Views> {
        let output = View::dense(DType::F32, &[self.len])?;
        ensure!(
            inputs.len() == self.places.len(),
            "{} inputs have {} places",
            inputs.len(),
            self.places.len()
        );
        for (input, place) in inputs.iter().zip(&self.places) {
            let is_slice = place.dtype() == DType::F32
                && place.byte_end() <= output.byte_end()
                && Self::is_distinct(place);
            let fits = input.dtype().is_float() && input.shape() == place.shape();
            ensure!(is_slice && fits, "cannot add {input:?} to {place:?} of {output:?}");
        }
        Ok(Views::from_elem(output, 1))
    }

    fn prepare_cpu(&self, call: &Call) -> Result<CpuPlan> {
        let plans =
            self.additions(call, |op, inputs, outputs| Ok(elementwise::cpu::plan(op, inputs, outputs)))?;
        let len = self.len;
        // SAFETY: each addition has an input and a slice of the output, whose elements it reads before it writes them.
        Ok(CpuPlan::new(0, move |frame| unsafe {
            slice_mut::<f32>(frame.outputs[0], len).fill(0.0);
            plans.iter().try_for_each(|(input, offset, plan)| {
                let both = [frame.outputs[0] + offset, frame.inputs[*input]];
                plan.run(&frame.part(&both, &both[..1], 0))
            })
        }))
    }

    fn prepare_cuda(&self, call: &Call, compiler: &Compiler) -> Result<CudaPlan> {
        let plans = self
            .additions(call, |op, inputs, outputs| elementwise::cuda::plan(op, inputs, outputs, compiler))?;
        let bytes = 4 * self.len;
        // SAFETY: as above.
        Ok(CudaPlan::new(0, move |stream, frame| unsafe {
            stream.fill_bytes(frame.outputs[0], bytes, 0)?;
            plans.iter().try_for_each(|(input, offset, plan)| {
                let both = [frame.outputs[0] + offset, frame.inputs[*input]];
                plan.run(stream, &Frame { inputs: &both, outputs: &both[..1], workspace: 0 })
            })
        }))
    }
}
