//! The matmul on a GPU: cuts large batches, and runs an epilogue that cuBLASLt cannot.

use hotloop_hl::cuda::Gpu;
use hotloop_hl::{Access, Buffer, Result, Stream, ensure, error};

use super::cublas::{self, Extras, Form, Operand, Plan, Problem};
use super::{Matmul, Storage};
use crate::cuda::Compiler;
use crate::ops::elementwise;
use crate::ops::elementwise::{Activation, Builder, Elementwise};
use crate::{Call, CudaPlan, DType, Frame, Op, Tuning, View, autotuner};

/// cuBLASLt puts the batch on a grid axis of at most 65,535 blocks.
const LARGEST_BATCH: usize = 1 << 15;

fn operand(view: &View) -> Result<Operand> {
    let storage = Storage::of(view).ok_or_else(|| error!(Invalid, "{view:?} is not a batch of matrices"))?;
    let batch_stride = if view.shape()[0] > 1 { view.strides()[0] } else { 0 };
    Ok(Operand {
        storage,
        batch_stride,
        alignment: 1 << (view.byte_offset() | hotloop_hl::ALIGNMENT).trailing_zeros(),
    })
}

/// Whether the matmul's activation passes NaN on. Some of cuBLASLt's kernels make a ReLU of NaN zero, which
/// would let a diverged run go on with a finite loss, so each is tried once.
fn keeps_nan(gpu: &Gpu, plan: &Plan, problem: &Problem) -> Result<bool> {
    if let Some(&known) = plan.keeps_nan.get() {
        return Ok(known);
    }
    let (op, dtype, [a, b, len]) = (problem.op, problem.result_type(), problem.bytes());
    // A stream of its own, so that this neither waits for the user's work nor takes its errors.
    let stream = Stream::new(gpu.device())?;
    let nans = Buffer::zeroed(&stream, len.max(a).max(b))?;
    stream.fill_bytes(&nans, 0..nans.len(), 0xFF)?;
    let out = Buffer::zeroed(&stream, op.results() * len)?;
    let workspace = Buffer::zeroed(&stream, plan.workspace())?;
    stream.launch_cuda(Access { reads: &[&nans], writes: &[&out, &workspace] }, |launcher| {
        let input = nans.address();
        let (bias, addend) = (op.bias.then_some(input), op.addend.then_some(input));
        let outputs = [out.address(), out.address() + len];
        // SAFETY: one buffer that is as large as the largest input stands for them all.
        unsafe {
            plan.run(
                launcher,
                [input; 2],
                Extras { bias, addend, scales: None },
                outputs,
                workspace.address(),
            )
        }
    })?;
    let mut first = [0; 4];
    stream.read(&out, 0, &mut first[..dtype.size()])?;
    // The result is NaN or zero, and even -0 has no bit but its sign.
    Ok(*plan.keeps_nan.get_or_init(|| u32::from_le_bytes(first).count_ones() > 1))
}

/// An epilogue that stores the pre-activation, in two launches: that, and then its activation.
fn sum_first(op: &Matmul, form: Form, call: &Call, compiler: &Compiler) -> Result<CudaPlan> {
    let (views, builder) = (call.outputs(), Builder::new());
    let (dtype, sum) = (views[0].dtype(), Matmul::adding(views[0].dtype(), call.inputs().len() - 2, op.tf32));
    let sum =
        plan(&sum, Some(Form { activation: None, stores_pre_activation: false, ..form }), call, compiler)?;
    let value =
        form.activation.iter().fold(builder.input(0, dtype), |value, activation| activation.of(value));
    let activation = Elementwise::new("matmul", views[0].shape(), &builder, &[(value, dtype)]);
    let activation = elementwise::cuda::plan(&activation, &views[1..], &views[..1], compiler)?;
    Ok(CudaPlan::new(sum.workspace, move |stream, frame| {
        let (activated, kept) = frame.outputs.split_at(1);
        // SAFETY: both outputs have the view that each plan was made for.
        unsafe {
            sum.run(stream, &Frame { outputs: kept, ..*frame })?;
            activation.run(stream, &Frame { inputs: kept, outputs: activated, ..*frame })
        }
    }))
}

/// `form` is that of the whole epilogue, if it has one.
pub(super) fn plan(op: &Matmul, form: Option<Form>, call: &Call, compiler: &Compiler) -> Result<CudaPlan> {
    let (output, dtype) = (&call.outputs()[0], call.inputs()[0].dtype());
    let result_size = output.dtype().size();
    let separate_epilogue = || {
        let (epilogue, inputs) = op.epilogue(call.inputs(), output.dtype())?;
        elementwise::cuda::plan(&epilogue, &inputs, &epilogue.outputs(&inputs)?, compiler)
    };
    let storing = form.filter(|form| form.stores_pre_activation);
    if let Some(form) = storing.filter(|form| !cublas::stores_pre_activation_well(form, output, compiler)) {
        return sum_first(op, form, call, compiler);
    }
    let Some(gpu) = compiler.gpu() else {
        return autotuner::kernels(dtype, compiler).and(separate_epilogue());
    };

    let ([batch, m, n], k) = (output.dims()?, call.inputs()[0].shape()[2]);
    let (a, b) = (operand(&call.inputs()[0])?, operand(&call.inputs()[1])?);
    let pieces = |op: Form| -> Result<Option<Vec<_>>> {
        let piece = |first: usize| {
            let problem = Problem { op, dtype, sizes: [LARGEST_BATCH.min(batch - first), m, n, k], a, b };
            // The library's first choice decides whether the activation is fused, so that timing never does.
            let right = |tuner| -> Result<_> {
                let Some(plan) = Plan::find(gpu, problem, tuner)? else { return Ok(None) };
                Ok((op.activation.is_none() || keeps_nan(gpu, &plan, &problem)?).then_some(plan))
            };
            let Some(plan) = right(None)? else {
                // A ReLU that drops NaN is passed over by design. Only a missing algorithm is a fallback.
                if let (None, Some(stream)) = (Plan::find(gpu, problem, None)?, compiler.stream()) {
                    stream
                        .allow_fallback(&error!(Unavailable, "cuBLASLt has no algorithm for {problem:?}"))?;
                }
                return Ok(None);
            };
            let timed = if compiler.tuning() == Tuning::Off {
                None
            } else {
                autotuner::if_memory_allows(right(Some(compiler)))?.flatten()
            };
            Ok(Some((first, timed.unwrap_or(plan))))
        };
        (0..batch).step_by(LARGEST_BATCH).map(piece).collect()
    };
    // cuBLASLt does not say how precise its GELU is, and f32 promises full precision.
    let is_exact_enough = |form: &Form| dtype != DType::F32 || form.activation != Some(Activation::GeluTanh);
    let whole = form.filter(is_exact_enough).map(pieces).transpose()?.flatten();
    let (fused, pieces, epilogue) = match (form.zip(whole), storing) {
        (Some((form, pieces)), _) => (form, pieces, None),
        (None, Some(form)) => return sum_first(op, form, call, compiler),
        (None, None) => {
            let wide = output.dtype() != dtype;
            ensure!(!wide || output.dtype() == DType::F32, "a {dtype} matmul cannot give {}", output.dtype());
            let bare = Form { tf32: op.tf32, wide, ..Form::default() };
            let none =
                || error!(Unavailable, "cuBLASLt has no {dtype} algorithm for [{m}, {k}] by [{k}, {n}]");
            (bare, pieces(bare)?.ok_or_else(none)?, Some(separate_epilogue()?))
        }
    };

    let workspace = pieces.iter().map(|(_, plan)| plan.workspace()).max().unwrap_or(0);
    Ok(CudaPlan::new(workspace, move |stream, frame| {
        for (first, plan) in &pieces {
            let operands = [(0, a), (1, b)]
                .map(|(input, own)| frame.inputs[input] + first * own.batch_stride * dtype.size());
            let from_item = |address: usize| address + first * m * n * result_size;
            let bias = fused.bias.then(|| frame.inputs[2]);
            let addend = fused.addend.then(|| from_item(frame.inputs[frame.inputs.len() - 1]));
            let outputs = [0, fused.results() - 1].map(|output| from_item(frame.outputs[output]));
            // SAFETY: these are the matrices of the piece's problem.
            unsafe {
                plan.run(stream, operands, Extras { bias, addend, scales: None }, outputs, frame.workspace)
            }?;
        }
        let Some(epilogue) = &epilogue else { return Ok(()) };
        let inputs = [&frame.outputs[..1], &frame.inputs[2..]].concat();
        // SAFETY: each thread reads its elements of the product before it writes the same ones.
        unsafe { epilogue.run(stream, &Frame { inputs: &inputs, ..*frame }) }
    }))
}
