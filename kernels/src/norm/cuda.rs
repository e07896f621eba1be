//! Layer norm and RMS norm on a GPU.

use hotloop_hl::Result;
use hotloop_hl::cuda::Args;

use crate::cuda::{Compiler, Rows, Source, row_vector};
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
    let kernel = compiler.kernel(&shape.define(source).text(include_str!("norm.cu")), name)?;
    let grid = shape.grid(rows)?;
    Ok(CudaPlan::new(0, move |stream, frame| {
        let mut args = Args::new();
        frame.inputs.iter().chain(frame.outputs).for_each(|&address| _ = args.address(address));
        args.size(rows).size(width).float(epsilon);
        // SAFETY: the arguments match the kernel, and describe the frame's views.
        unsafe { stream.launch(kernel, grid, &args) }
    }))
}
