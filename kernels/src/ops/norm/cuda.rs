//! Layer norm and RMS norm on a GPU.

use hotloop_hl::Result;

use super::{RowNorm, SMALLEST_VARIANCE};
use crate::cuda::{Compiler, Rows, Source, one_kernel, row_vector};
use crate::{Call, CudaPlan};

/// Both kernels take a pointer for each operand, then the sizes and epsilon.
pub(super) fn plan(
    name: &str,
    centred: bool,
    epsilon: f32,
    call: &Call,
    compiler: &Compiler,
) -> Result<CudaPlan> {
    let input = &call.inputs()[0];
    let [rows, width] = input.dims()?;
    let offsets = call.inputs().iter().fold(0, |bits, view| bits | view.offset());
    let vector = row_vector(width | offsets, &[input]);
    let shape = Rows::new(width / vector);
    let source = Source::new().element("T", input.dtype()).constant("V", vector).constant("CENTRED", centred);
    let source = source
        .constant("LARGEST_MEAN", format_args!("{:e}f", RowNorm::LARGEST_MEAN))
        .constant("SMALLEST_VARIANCE", format_args!("{SMALLEST_VARIANCE:e}f"));
    let kernel = compiler.kernel(&shape.define(source).text(include_str!("norm.cu")), name)?;
    let grid = shape.grid(rows)?;
    // SAFETY: the arguments match the kernel, and describe the call's views.
    Ok(unsafe { one_kernel(kernel, grid, move |args| args.size(rows).size(width).float(epsilon)) })
}
