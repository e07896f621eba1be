//! Small matmuls with a short, ragged side, as in a layer of ten classes. cuBLASLt has only slow kernels for
//! such unaligned matrices, so a GPU runs them as a sum over an expression.

use hotloop_hl::Result;

use crate::cuda::Compiler;
use crate::ops::elementwise::{self, Builder, Combine, Elementwise};
use crate::{Call, CudaPlan, DType, View};

const LONGEST_SIDE: usize = 16;
const MOST_TERMS: usize = 1 << 22;

/// The plan, if the call is such a matmul. Its epilogue only adds a bias or an addend.
pub(super) fn plan(call: &Call, compiler: &Compiler) -> Result<Option<CudaPlan>> {
    let (a, b, output) = (&call.inputs()[0], &call.inputs()[1], &call.outputs()[0]);
    let ([batch, m, k], n) = (a.dims()?, b.shape()[2]);
    let is_ragged = [m, n, k].iter().any(|side| (2..LONGEST_SIDE).contains(side) && side % 8 != 0);
    if !is_ragged || batch > 1 || output.len().saturating_mul(k) > MOST_TERMS {
        return Ok(None);
    }
    // The axis that the larger operand lacks comes first, so that threads follow that one through memory.
    let (order, sizes) = (if a.len() > b.len() { [1, 0, 2] } else { [0, 1, 2] }, [m, n, k]);
    let seen = |view: &View, strides: [usize; 3]| {
        View::strided(view.dtype(), &sizes, &strides, view.offset())?.permute(&order)
    };
    let (builder, [down, across]) =
        (Builder::new(), [1, 2].map(|axis| [a, b].map(|view| view.strides()[axis])));
    let mut inputs = vec![seen(a, [down[0], 0, across[0]])?, seen(b, [0, across[1], down[1]])?];
    let mut term = builder.input(0, a.dtype()) * builder.input(1, b.dtype());
    for extra in &call.inputs()[2..] {
        term = term + builder.ramp(0).eq(0).select(builder.input(inputs.len(), extra.dtype()), 0.0);
        inputs.push(seen(extra, [if extra.rank() == 1 { 0 } else { n }, 1, 0])?);
    }
    let positions = View::strided(DType::U8, &sizes, &[0, 0, 1], 0)?.permute(&order)?;
    let sum = Elementwise::new("matmul", positions.shape(), &builder, &[(term, output.dtype())]);
    let sum = sum.with_ramps(vec![positions]).reduced(Combine::Sum, &[2]);
    let output = View::dense(output.dtype(), &[m, n, 1])?.permute(&order)?;
    elementwise::cuda::plan(&sum, &inputs, &[output], compiler).map(Some)
}
