//! One row through a linear layer (GEMV), as in sampling. Sampling is a sixth faster with it than with cuBLASLt.
//! Prefetching the matrix into the L2 cache while the kernel before still runs measures 2% slower.

use hotloop_hl::Result;

use super::cublas::Form;
use crate::cuda::launches::{Launches, Place, Shape, Structure};
use crate::cuda::{Compiler, Rows, Source, row_vector};
use crate::{Call, CudaPlan};

/// The 16-bit elements of one load.
const VECTOR: usize = 8;
/// Fewer terms do not fill a warp, and more would need splitting over blocks.
const TERMS: std::ops::RangeInclusive<usize> = 32 * VECTOR..=1 << 16;

/// The plan, if the call is such a product in 16 bits, with aligned operands and no activation.
pub(super) fn plan(form: Option<Form>, call: &Call, compiler: &Compiler) -> Result<Option<CudaPlan>> {
    let (vector, matrix, out) =
        (&call.inputs()[0], call.inputs()[1].permute(&[0, 2, 1])?, &call.outputs()[0]);
    let ([_, outputs, k], extras) = (matrix.dims()?, call.inputs().len() - 2);
    let suits = form.is_some_and(|form| form.activation.is_none())
        && vector.len() == k
        && TERMS.contains(&k)
        && vector.strides()[2] == 1
        && matrix.strides()[2] == 1
        && row_vector(k, &[vector, &matrix]) == VECTOR;
    if !suits {
        return Ok(None);
    }
    let rows = Rows::new(k / VECTOR);
    let source = Source::new().element("T", vector.dtype()).element("Out", out.dtype());
    let source =
        rows.define(source.constant("K", k).constant("EXTRAS", extras)).text(include_str!("gemv.cu"));
    let inputs = (0..4).map(|input| (input < 2 + extras).then_some(Place::Input(input)));
    let argument = inputs.fold(Structure::default(), Structure::address).address(Place::Output(0, 0));
    let shape =
        Shape { blocks: outputs.div_ceil(rows.threads / rows.lanes), threads: rows.threads, shared_bytes: 0 };
    let mut launches = Launches::new(compiler);
    launches.push(&source, "gemv", shape, argument.words(&[outputs, matrix.strides()[1]]))?;
    // SAFETY: the structure mirrors the kernel's `Arguments`. A form's extras are dense, with an element for each output.
    Ok(Some(unsafe { launches.into_plan() }))
}
