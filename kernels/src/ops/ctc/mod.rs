//! The forward-backward algorithm of connectionist temporal classification (CTC), on both kinds of device.

use hotloop_hl::{Result, ensure};

use crate::cpu::{slice, slice_mut};
use crate::cuda::launches::{Launches, Place, Shape, Structure};
use crate::cuda::{Compiler, Source};
use crate::op::{exactly, expect_dense};
use crate::{Call, CpuPlan, CudaPlan, DType, Op, View, Views};

/// Sums over the paths through each sample's states, which are its labels with a blank before, between and after them.
///
/// The inputs are dense: the f32 log-probability of each state at each step, `[batch, steps, states]`; the states' i64 classes,
/// `[batch, states]`; and the i64 numbers of steps and of labels that count, `[batch]` each. The outputs are the `[batch]` losses, and
/// the probability that a path is in each state at each step, which is 0 throughout where a loss is infinite.
#[derive(Clone, Debug, PartialEq)]
pub struct Ctc;

fn log_sum_exp(terms: [f32; 3]) -> f32 {
    let largest = terms.into_iter().fold(f32::MIN, f32::max);
    terms.iter().map(|term| (term - largest).exp()).sum::<f32>().ln() + largest
}

/// The loss of one sample. The matrices have rows of `width` for the steps that count, and `classes` has the states that do.
fn forward_backward(emissions: &[f32], classes: &[i64], width: usize, posteriors: &mut [f32]) -> f32 {
    const NEVER: f32 = f32::NEG_INFINITY;
    let (states, steps) = (classes.len(), emissions.len() / width);
    // Of the paths that stay in a state, come from its neighbour, or skip a blank between two different labels.
    let reaching = |sums: &[f32], state: usize, direction: isize| {
        log_sum_exp([0, 1, 2].map(|distance| {
            let other = state.wrapping_add_signed(direction * distance);
            if other < states && (distance < 2 || classes[other] != classes[state]) {
                sums[other]
            } else {
                NEVER
            }
        }))
    };
    let only = |own: usize| Vec::from_iter((0..states).map(|state| if state == own { 0.0 } else { NEVER }));
    let (mut sums, mut next) = (only(0), vec![NEVER; states]);
    for row in (0..steps).map(|step| step * width) {
        for (state, own) in next.iter_mut().enumerate() {
            *own = reaching(&sums, state, -1) + emissions[row + state];
        }
        posteriors[row..][..states].copy_from_slice(&next);
        std::mem::swap(&mut sums, &mut next);
    }
    let total = reaching(&sums, states - 1, -1);
    sums = only(states - 1);
    for row in (0..steps).rev().map(|step| step * width) {
        for (state, own) in next.iter_mut().enumerate() {
            let (after, at) = (reaching(&sums, state, 1), row + state);
            posteriors[at] = if total == NEVER { 0.0 } else { (posteriors[at] + after - total).exp() };
            *own = after + emissions[at];
        }
        std::mem::swap(&mut sums, &mut next);
    }
    -total
}

// SAFETY: the plans cut both lengths to the sizes, and write all of both outputs.
unsafe impl Op for Ctc {
    fn name(&self) -> &str {
        "ctc"
    }

    fn outputs(&self, inputs: &[View]) -> Result<Views> {
        let [emissions, classes, steps, labels] = exactly(inputs)?;
        let shape @ [batch, _, states] = emissions.dims()?;
        ensure!(
            states % 2 == 1 && shape.iter().all(|&size| size < 1 << 30),
            "{shape:?} are no states of labels"
        );
        expect_dense(emissions, DType::F32, &shape)?;
        expect_dense(classes, DType::I64, &[batch, states])?;
        [steps, labels].into_iter().try_for_each(|lengths| expect_dense(lengths, DType::I64, &[batch]))?;
        Ok([View::dense(DType::F32, &[batch])?, View::dense(DType::F32, &shape)?].into())
    }

    fn prepare_cpu(&self, call: &Call) -> Result<CpuPlan> {
        let [batch, steps, width] = call.inputs()[0].dims()?;
        Ok(CpuPlan::new(0, move |frame| {
            frame.for_each(batch, |sample| {
                let start = 4 * sample * steps * width;
                // SAFETY: each task has its own sample's part of each operand.
                unsafe {
                    let length =
                        |input: usize, most| slice::<usize>(frame.inputs[input], batch)[sample].min(most);
                    let emissions = slice(frame.inputs[0] + start, length(2, steps) * width);
                    let classes = slice(frame.inputs[1] + 8 * sample * width, 2 * length(3, width / 2) + 1);
                    let posteriors = slice_mut(frame.outputs[1] + start, steps * width);
                    posteriors.fill(0.0);
                    slice_mut(frame.outputs[0] + 4 * sample, 1)[0] =
                        forward_backward(emissions, classes, width, posteriors);
                }
            });
            Ok(())
        }))
    }

    fn prepare_cuda(&self, call: &Call, compiler: &Compiler) -> Result<CudaPlan> {
        let ([batch, steps, width], mut launches) = (call.inputs()[0].dims()?, Launches::new(compiler));
        let places = [Place::Output(0, 0), Place::Output(1, 0), launches.scratch(batch * 2 * width * 4)];
        let argument = (0..4).map(Place::Input).chain(places).fold(Structure::default(), Structure::address);
        let shape = Shape { blocks: batch, threads: width.next_multiple_of(32).min(1024), shared_bytes: 0 };
        launches.push(
            &Source::new().text(include_str!("ctc.cu")),
            "ctc",
            shape,
            argument.words(&[steps, width]),
        )?;
        // SAFETY: the fields mirror the kernel's `Arguments`, and describe the call's views and the workspace.
        Ok(unsafe { launches.into_plan() })
    }
}
