//! Softmax and cross-entropy on a GPU.

use hotloop_hl::Result;
use hotloop_hl::cuda::{Args, Grid};

use super::{BAD_LABEL, CrossEntropy};
use crate::cuda::{Compiler, Rows, Source, row_vector};
use crate::{Call, CudaPlan, View};

fn source(input: &View) -> Result<(Source, Grid)> {
    let [rows, width] = input.dims()?;
    let vector = row_vector(width, &[input]);
    let shape = Rows::new(width / vector);
    let source = shape.define(Source::new().element("T", input.dtype()).constant("V", vector));
    Ok((source.text(include_str!("softmax.cu")), shape.grid(rows)?))
}

pub(super) fn softmax(log: bool, input: &View, compiler: &Compiler) -> Result<CudaPlan> {
    let ([rows, width], (source, grid)) = (input.dims()?, source(input)?);
    let kernel = compiler.kernel(&source, "softmax")?;
    Ok(CudaPlan::new(0, move |stream, frame| {
        let mut args = Args::new();
        args.address(frame.inputs[0]).address(frame.outputs[0]).size(rows).size(width).size(log.into());
        // SAFETY: the arguments match the kernel, and describe the frame's views.
        unsafe { stream.launch(kernel, grid, &args) }
    }))
}

pub(super) fn cross_entropy(op: CrossEntropy, call: &Call, compiler: &Compiler) -> Result<CudaPlan> {
    let logits = &call.inputs()[0];
    let ([rows, classes], (source, grid)) = (logits.dims()?, source(logits)?);
    let (row_losses, mean_loss) =
        (compiler.kernel(&source, "row_losses")?, compiler.kernel(&source, "mean_loss")?);
    let (fault, one_block) = (compiler.fault(call, BAD_LABEL)?, Grid::linear(1, 1024)?);
    Ok(CudaPlan::new(0, move |stream, frame| {
        let labels = [
            frame.inputs[1] as u64,
            rows as u64,
            classes as u64,
            op.ignore.is_some().into(),
            op.ignore.unwrap_or(0) as u64,
        ];
        let (mut first, mut second) = (Args::new(), Args::new());
        first
            .address(frame.inputs[0])
            .words(labels)
            .float(op.smoothing)
            .address(frame.outputs[0])
            .address(frame.outputs[1]);
        second
            .address(frame.outputs[0])
            .words(labels)
            .address(frame.outputs[2])
            .address(frame.outputs[3])
            .words(fault);
        // SAFETY: the arguments match the kernels, and describe the frame's views.
        unsafe {
            stream.launch(row_losses, grid, &first)?;
            stream.launch(mean_loss, one_block, &second)
        }
    }))
}
