//! Thin matmuls: small ones with a short side, as in a layer of ten classes. cuBLASLt has only slow kernels for
//! these, so a GPU runs them as an expression.

use hotloop_hl::Result;

use super::cublas::Form;
use crate::cuda::Compiler;
use crate::ops::elementwise::{self, Builder, Combine, Elementwise, Term};
use crate::{Call, CudaPlan, DType, Frame, Op, View};

/// Up to this many terms for each of so many outputs, the sum is unrolled.
const MOST_UNROLLED: [usize; 2] = [12, 1 << 19];
/// Otherwise a ragged side is shorter than this, and there are at most so many terms in all.
const LONGEST_SIDE: usize = 16;
const MOST_TERMS: usize = 1 << 22;

/// An expression whose output lies in memory as a matmul's does.
pub struct Thin {
    /// It closes with a reduction, unless its sum is unrolled.
    pub op: Elementwise,
    /// For each of its inputs: the position of one of the matmul's, and a view of that.
    pub inputs: Vec<(usize, View)>,
}

impl Thin {
    /// The expression for `call`, if that is a thin matmul whose epilogue at most adds a bias and an addend.
    pub fn of(call: &Call) -> Result<Option<Thin>> {
        let Some(None) = call.op_as().and_then(|op| Form::of(op, call)).map(|form| form.activation) else {
            return Ok(None);
        };
        let (a, b, output) = (&call.inputs()[0], &call.inputs()[1], &call.outputs()[0]);
        let ([batch, m, n], k) = (output.dims()?, a.shape()[2]);
        let is_unrolled = k <= MOST_UNROLLED[0] && output.len() <= MOST_UNROLLED[1] && b.strides()[2] == 1;
        let is_ragged = [m, n, k].iter().any(|side| (2..LONGEST_SIDE).contains(side) && side % 8 != 0);
        if !(is_unrolled || is_ragged && batch == 1 && output.len().saturating_mul(k) <= MOST_TERMS) {
            return Ok(None);
        }

        // All operands get the axes `[batch, m, n, k]`. In a reduction, the one that the larger operand lacks comes
        // first, so that threads follow that operand through memory.
        let order = if !is_unrolled && a.len() > b.len() { [0, 2, 1, 3] } else { [0, 1, 2, 3] };
        let (terms, shape) = if is_unrolled { (k, [batch, m, n, 1]) } else { (1, [batch, m, n, k]) };
        let (builder, mut inputs) = (Builder::new(), Vec::new());
        let mut read = |position: usize, view: View| -> Result<Term> {
            inputs.push((position, view.broadcast_to(&shape)?.permute(&order)?));
            Ok(builder.input(inputs.len() - 1, view.dtype()))
        };
        let (a, b) = (a.split(1, 1)?, b.permute(&[0, 2, 1])?.split(0, 1)?);
        let mut term = |index| -> Result<Term> {
            Ok(read(0, a.slice(3, index, shape[3], 1)?)? * read(1, b.slice(3, index, shape[3], 1)?)?)
        };
        let first = term(0)?;
        let mut sum = (1..terms).try_fold(first, |sum, index| term(index).map(|own| sum + own))?;
        for (position, extra) in call.inputs().iter().enumerate().skip(2) {
            let extra = read(position, extra.split(extra.rank() - 1, 1)?)?;
            sum = sum + if is_unrolled { extra } else { builder.ramp(0).eq(0).select(extra, 0.0) };
        }
        let positions = View::strided(DType::U8, &shape, &[0, 0, 0, 1], 0)?.permute(&order)?;
        let op = Elementwise::new("matmul", positions.shape(), &builder, &[(sum, output.dtype())]);
        let op = if is_unrolled { op } else { op.with_ramps(vec![positions]).reduced(Combine::Sum, &[3]) };
        Ok(Some(Thin { op: op.in_order(order.into()), inputs }))
    }

    pub(super) fn plan(self, call: &Call, compiler: &Compiler) -> Result<CudaPlan> {
        let distance = |(position, view): &(usize, View)| {
            (*position, view.byte_offset() - call.inputs()[*position].byte_offset())
        };
        let distances = Vec::from_iter(self.inputs.iter().map(distance));
        let views = Vec::from_iter(self.inputs.into_iter().map(|(_, view)| view));
        let plan = elementwise::cuda::plan(&self.op, &views, &self.op.outputs(&views)?, compiler)?;
        Ok(CudaPlan::new(plan.workspace, move |stream, frame| {
            let inputs = Vec::from_iter(distances.iter().map(|&(input, bytes)| frame.inputs[input] + bytes));
            // SAFETY: each view is a part of the matmul's input.
            unsafe { plan.run(stream, &Frame { inputs: &inputs, ..*frame }) }
        }))
    }
}
