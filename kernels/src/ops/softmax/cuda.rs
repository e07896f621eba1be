//! Softmax and cross-entropy on a GPU.

use hotloop_hl::Result;
use hotloop_hl::cuda::{Args, Grid};

use super::{BAD, BAD_LABEL, CrossEntropy, IGNORED, Targets};
use crate::cuda::{Compiler, Rows, Source, one_kernel, row_vector};
use crate::{Call, CudaPlan, View};

fn source(input: &View) -> Result<(Source, Grid)> {
    let [rows, width] = input.dims()?;
    let vector = row_vector(width, &[input]);
    let shape = Rows::new(width / vector);
    let source = shape
        .define(Source::new().element("T", input.dtype()).constant("V", vector).constant("IGNORED", IGNORED));
    Ok((source.text(include_str!("softmax.cu")), shape.grid(rows)?))
}

pub(super) fn softmax(log: bool, input: &View, compiler: &Compiler) -> Result<CudaPlan> {
    let ([rows, width], (source, grid)) = (input.dims()?, source(input)?);
    let kernel = compiler.kernel(&source, "softmax")?;
    // SAFETY: the arguments match the kernel, and describe the call's views.
    Ok(unsafe { one_kernel(kernel, grid, move |args| args.size(rows).size(width).size(log.into())) })
}

pub(super) fn targets(op: Targets, call: &Call, compiler: &Compiler) -> Result<CudaPlan> {
    let source =
        Source::new().constant("IGNORED", IGNORED).constant("BAD", BAD).text(include_str!("targets.cu"));
    let (kernel, fault) = (compiler.kernel(&source, "targets")?, compiler.fault(call, BAD_LABEL)?);
    let (rows, one_block) = (call.inputs()[0].len(), Grid::linear(1, 1024)?);
    // SAFETY: the arguments match the kernel, and describe the call's views.
    Ok(unsafe {
        one_kernel(kernel, one_block, move |args| {
            args.size(rows)
                .size(op.classes)
                .size(op.ignore.is_some().into())
                .int(op.ignore.unwrap_or(0))
                .words(fault)
        })
    })
}

pub(super) fn cross_entropy(op: CrossEntropy, inputs: &[View], compiler: &Compiler) -> Result<CudaPlan> {
    let ([rows, classes], (source, grid)) = (inputs[0].dims()?, source(&inputs[0])?);
    let kernel = compiler.pdl_kernel(&source, "cross_entropy")?;
    let share_stride = inputs.get(2).map_or(0, |shares| shares.strides()[0]);
    Ok(CudaPlan::new(0, move |stream, frame| {
        let (shares, gradient) = if op.gradient { (frame.inputs[2], frame.outputs[1]) } else { (0, 0) };
        let mut args = Args::new();
        args.address(frame.inputs[0]).address(frame.inputs[1]).address(shares).address(frame.outputs[0]);
        args.address(gradient).size(rows).size(classes).size(share_stride).float(op.smoothing);
        // SAFETY: the arguments match the kernel, and describe the frame's views.
        unsafe { stream.launch(kernel, grid, &args) }
    }))
}
