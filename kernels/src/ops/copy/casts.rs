//! Casting many tensors in one launch, as a model's weights need when no rounded copy of them is kept.

use hotloop_hl::{Result, ensure, error};

use crate::cuda::launches::{Job, Launches, Place, Structure};
use crate::cuda::{Compiler, Source, THREADS};
use crate::ops::elementwise::{self, Elementwise};
use crate::{Call, CpuPlan, CudaPlan, Op, View, Views};

/// The elements that a thread stores at once.
const VECTOR: usize = 8;

/// Copies each input to an output of another float type or layout. All inputs have one type, and so do all outputs.
#[derive(Clone, Debug, PartialEq)]
pub struct Casts {
    /// Each is one that this operation [takes](Self::takes) with its input.
    pub outputs: Vec<View>,
}

/// The rows and columns of the matrices that follow one another in `from`, if `to` has the transpose of each. That turns
/// a filter's channels from first to last. Equal layouts have matrices of one element.
fn transposed(from: &View, to: &View) -> Option<[usize; 2]> {
    let [old, new] = [from, to]
        .map(|view| Vec::from_iter(view.order().into_iter().filter(|&axis| view.shape()[axis] > 1)));
    let outer = old.iter().zip(&new).take_while(|(old, new)| old == new).count();
    let (old, new) = (&old[outer..], &new[outer..]);
    let (rows, columns) = old.split_at(old.iter().position(|axis| *axis == new[0]).unwrap_or(0));
    let sizes = [rows, columns].map(|axes| axes.iter().map(|&axis| from.shape()[axis]).product());
    columns.iter().chain(rows).eq(new).then_some(sizes)
}

impl Casts {
    /// Whether the copy from one view to the other can be a part of this operation.
    pub fn takes(from: &View, to: &View) -> bool {
        from.shape() == to.shape()
            && [from, to].iter().all(|view| view.dtype().is_float() && view.is_one_run())
            && from.offset().is_multiple_of(VECTOR)
            && to.offset() == 0
            && (1..1 << 31).contains(&to.len())
            && transposed(from, to).is_some()
    }
}

// SAFETY: both views of a pair are one run of as many elements, and a transposition stays within that.
unsafe impl Op for Casts {
    fn name(&self) -> &str {
        "casts"
    }

    fn outputs(&self, inputs: &[View]) -> Result<Views> {
        let count = self.outputs.len();
        ensure!(inputs.len() == count && count > 0, "expected {count} inputs, found {}", inputs.len());
        for (from, to) in inputs.iter().zip(&self.outputs) {
            let is_alike = (from.dtype(), to.dtype()) == (inputs[0].dtype(), self.outputs[0].dtype());
            ensure!(is_alike && Casts::takes(from, to), "cannot cast {from:?} to {to:?} with the others");
        }
        Ok(Views::from(&self.outputs[..]))
    }

    fn prepare_cpu(&self, call: &Call) -> Result<CpuPlan> {
        let plan = |(from, to): (&View, &View)| {
            let op = Elementwise::cast("cast", from.shape(), from.dtype(), to.dtype());
            elementwise::cpu::plan(&op, std::slice::from_ref(from), std::slice::from_ref(to))
        };
        let plans = Vec::from_iter(call.inputs().iter().zip(&self.outputs).map(plan));
        Ok(CpuPlan::new(0, move |frame| {
            plans.iter().enumerate().try_for_each(|(at, plan)| {
                // SAFETY: these are the addresses of the views that the plan was made for.
                unsafe { plan.run(&frame.part(&frame.inputs[at..=at], &frame.outputs[at..=at], 0)) }
            })
        }))
    }

    fn prepare_cuda(&self, call: &Call, compiler: &Compiler) -> Result<CudaPlan> {
        let job = |(at, (from, to)): (usize, (&View, &View))| {
            let [rows, columns] =
                transposed(from, to).ok_or_else(|| error!(Invalid, "{to:?} is no transpose"))?;
            let fields = Structure::default().address(Place::Input(at)).address(Place::Output(at, 0));
            Ok(Job {
                blocks: to.len().div_ceil(VECTOR * THREADS),
                fields: fields.halves(&[to.len(), rows, columns]),
            })
        };
        let jobs = call.inputs().iter().zip(&self.outputs).enumerate().map(job).collect::<Result<_>>()?;
        let source =
            Source::new().element("From", call.inputs()[0].dtype()).element("To", self.outputs[0].dtype());
        let (mut launches, source) =
            (Launches::new(compiler), source.constant("V", VECTOR).constant("THREADS", THREADS));
        launches.push_jobs((&source, include_str!("casts.cu")), "casts", THREADS, jobs)?;
        // SAFETY: the fields mirror the kernel's `Job`, and describe the call's views, which are aligned for a vector.
        Ok(unsafe { launches.into_plan() })
    }
}
