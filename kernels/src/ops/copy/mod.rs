//! Copies into parts of a tensor. Each is the elementwise identity, with a strided output.

mod add;
mod casts;
mod rows;

use hotloop_hl::{Result, ensure, error};

pub use self::add::AddSlices;
pub use self::casts::Casts;
use crate::cuda::Compiler;
use crate::op::exactly;
use crate::ops::elementwise::{self, Elementwise};
use crate::{Call, CpuPlan, CudaPlan, Dims, Frame, Op, View, Views};

/// Writes its first input over a slice of its second, in place.
#[derive(Clone, Debug, PartialEq)]
pub struct Paste {
    /// The axis of the slice. Its length is the first input's.
    pub axis: usize,
    /// The slice's first position.
    pub start: usize,
    /// The distance between the slice's positions.
    pub step: usize,
}

/// Joins its inputs along an axis.
#[derive(Clone, Debug, PartialEq)]
pub struct Concat {
    /// The axis along which the inputs' sizes may differ.
    pub axis: usize,
}

/// The copy of one input to its place in the target.
struct Piece {
    input: usize,
    op: Elementwise,
    from: View,
    to: View,
}

impl Piece {
    fn new(input: usize, from: &View, to: View) -> Piece {
        Piece {
            input,
            op: Elementwise::cast("copy", from.shape(), from.dtype(), to.dtype()),
            from: from.clone(),
            to,
        }
    }
}

/// Where the pieces go: the output, or else the last input.
fn target(frame: &Frame) -> usize {
    *frame.outputs.first().unwrap_or(&frame.inputs[frame.inputs.len() - 1])
}

fn cpu_plan(pieces: Vec<Piece>) -> CpuPlan {
    let plan = |p: Piece| (p.input, p.to.byte_offset(), elementwise::cpu::plan(&p.op, &[p.from], &[p.to]));
    let plans: Vec<_> = pieces.into_iter().filter(|piece| !piece.to.is_empty()).map(plan).collect();
    CpuPlan::new(0, move |frame| {
        plans.iter().try_for_each(|(input, offset, plan)| {
            // SAFETY: the piece's views are an input and a slice of the target.
            unsafe { plan.run(&frame.part(&[frame.inputs[*input]], &[target(frame) + offset], 0)) }
        })
    })
}

fn cuda_plan(pieces: Vec<Piece>, compiler: &Compiler) -> Result<CudaPlan> {
    let plan = |p: Piece| {
        Ok((p.input, p.to.byte_offset(), elementwise::cuda::plan(&p.op, &[p.from], &[p.to], compiler)?))
    };
    let plans =
        pieces.into_iter().filter(|piece| !piece.to.is_empty()).map(plan).collect::<Result<Vec<_>>>()?;
    Ok(CudaPlan::new(0, move |stream, frame| {
        plans.iter().try_for_each(|(input, offset, plan)| {
            let (inputs, outputs) = ([frame.inputs[*input]], [target(frame) + offset]);
            // SAFETY: the piece's views are an input and a slice of the target.
            unsafe { plan.run(stream, &Frame { inputs: &inputs, outputs: &outputs, workspace: 0 }) }
        })
    }))
}

impl Paste {
    fn pieces(&self, inputs: &[View]) -> Result<Vec<Piece>> {
        let [part, whole] = exactly(inputs)?;
        let len = part.shape().get(self.axis).copied().unwrap_or(0);
        let slice = whole.slice(self.axis, self.start, len, self.step)?;
        ensure!(
            slice.shape() == part.shape(),
            "cannot write {:?} over a slice of {:?}",
            part.shape(),
            slice.shape()
        );
        Ok(vec![Piece::new(0, part, slice)])
    }
}

// SAFETY: the slice lies inside the second input, and has the first one's shape.
unsafe impl Op for Paste {
    fn name(&self) -> &str {
        "paste"
    }

    fn outputs(&self, inputs: &[View]) -> Result<Views> {
        self.pieces(inputs).map(|_| Views::new())
    }

    fn updates(&self) -> usize {
        1
    }

    fn prepare_cpu(&self, call: &Call) -> Result<CpuPlan> {
        self.pieces(call.inputs()).map(cpu_plan)
    }

    fn prepare_cuda(&self, call: &Call, compiler: &Compiler) -> Result<CudaPlan> {
        cuda_plan(self.pieces(call.inputs())?, compiler)
    }
}

impl Concat {
    fn pieces(&self, call: &Call) -> Result<Vec<Piece>> {
        let mut end = 0;
        let piece = |(input, view): (usize, &View)| {
            let len = view.shape()[self.axis];
            end += len;
            Ok(Piece::new(input, view, call.outputs()[0].slice(self.axis, end - len, len, 1)?))
        };
        call.inputs().iter().enumerate().map(piece).collect()
    }
}

// SAFETY: the slices lie side by side and cover the output.
unsafe impl Op for Concat {
    fn name(&self) -> &str {
        "concat"
    }

    fn outputs(&self, inputs: &[View]) -> Result<Views> {
        let first = inputs.first().ok_or_else(|| error!(Invalid, "there is nothing to join"))?;
        ensure!(self.axis < first.rank(), "shape {:?} has no axis {}", first.shape(), self.axis);
        let (mut shape, mut dtype) = (Dims::from_slice(first.shape()), first.dtype());
        for view in &inputs[1..] {
            let agrees = |axis: usize| axis == self.axis || view.shape()[axis] == shape[axis];
            ensure!(
                view.rank() == first.rank() && (0..view.rank()).all(agrees),
                "cannot join {:?} and {:?} along axis {}",
                first.shape(),
                view.shape(),
                self.axis
            );
            shape[self.axis] = shape[self.axis].saturating_add(view.shape()[self.axis]);
            dtype = dtype.promote(view.dtype());
        }
        Ok(Views::from_elem(View::in_order(dtype, &shape, &first.order())?, 1))
    }

    fn prepare_cpu(&self, call: &Call) -> Result<CpuPlan> {
        self.pieces(call).map(cpu_plan)
    }

    fn prepare_cuda(&self, call: &Call, compiler: &Compiler) -> Result<CudaPlan> {
        let mut pieces = self.pieces(call)?;
        pieces.retain(|piece| !piece.to.is_empty());
        let together = (pieces.len() > 2).then(|| rows::plan(&pieces, compiler)).transpose()?.flatten();
        together.map_or_else(|| cuda_plan(pieces, compiler), Ok)
    }
}
