//! What the profiler is told of an operation, and the matmuls that measure a device's arithmetic.

use hotloop_hl::hooks;
use hotloop_hl::trace::{Arithmetic, Operation};
use hotloop_hl::{Event, Result, Worker};
use hotloop_kernels::ops::collective::Communicate;
use hotloop_kernels::ops::fp8::Fp8;
use hotloop_kernels::ops::matmul::Fp8Matmul;
use hotloop_kernels::ops::matmul::fused::FusedMatmul;
use hotloop_kernels::{Call, DType, View};

use crate::Tensor;
use crate::dispatch::apply;
use crate::region::{Phase, Region};
use crate::site::Label;

const OPERANDS_SHOWN: usize = 4;

/// Such as `bf16[64,784]`.
pub(crate) fn shape_of(view: &View) -> String {
    let sizes: Vec<String> = view.shape().iter().map(usize::to_string).collect();
    format!("{}[{}]", view.dtype(), sizes.join(","))
}

pub(crate) fn describe(call: &Call, phase: Phase, label: &Label) -> Operation {
    let operands = if call.inputs().is_empty() { call.outputs() } else { call.inputs() };
    // Of many, the largest say the most.
    let mut shown: Vec<usize> = (0..operands.len()).collect();
    shown.sort_by_key(|&index| std::cmp::Reverse(operands[index].distinct_bytes()));
    shown.truncate(OPERANDS_SHOWN);
    shown.sort_unstable();
    let mut shapes: Vec<String> = shown.into_iter().map(|index| shape_of(&operands[index])).collect();
    shapes.extend((operands.len() > OPERANDS_SHOWN).then(|| format!("+{}", operands.len() - OPERANDS_SHOWN)));
    let cost = call.cost();
    Operation {
        name: call.op().name().to_owned(),
        shapes: shapes.join(" "),
        phase: match phase {
            Phase::Forward => "forward",
            Phase::Backward => "backward",
            Phase::Optimizer => "optimizer",
            Phase::Collective => "collective",
        },
        layer: label.to_string(),
        caller: Some(call.caller()),
        flops: cost.flops,
        bytes: cost.bytes,
        local: call.op_as::<Communicate>().is_none(),
        arithmetic: arithmetic(call, operands),
    }
}

/// The ceiling that the call's arithmetic is set against.
fn arithmetic(call: &Call, operands: &[View]) -> Option<Arithmetic> {
    if call.op_as::<Fp8Matmul>().is_some() || call.op_as().is_some_and(FusedMatmul::has_fp8) {
        return Some(Arithmetic { name: "fp8", measure: || fastest_matmul(None) });
    }
    let dtype = operands.iter().map(View::dtype).find(|dtype| dtype.is_float())?;
    let measure = match dtype {
        DType::F32 => || fastest_matmul(Some(DType::F32)),
        DType::Bf16 => || fastest_matmul(Some(DType::Bf16)),
        _ => || fastest_matmul(Some(DType::F16)),
    };
    Some(Arithmetic { name: dtype.name(), measure })
}

/// Makes `call` the thread's operation while it is launched eagerly, if a session is collecting.
#[inline]
pub(crate) fn eager(call: &Call) -> Option<hooks::Scope> {
    #[cold]
    fn enter(call: &Call) -> hooks::Scope {
        describe(call, Region::current().phase, &Label::current()).enter()
    }
    hooks::is_on().then(|| enter(call))
}

/// The best rate of square matmuls of random numbers, which grow until one takes long enough to fill the device. With no
/// `dtype` they are in fp8.
fn fastest_matmul(dtype: Option<DType>) -> Result<f64> {
    let (device, stream, mut best) = (Worker::device(), Worker::stream()?, 0.0f64);
    let (first, enough_ms) = if device.is_cuda() { (2048usize, 1.0) } else { (256, 5.0) };
    let (start, end) = (Event::new(device)?, Event::new(device)?);
    for size in (0..6).map(|doublings| first << doublings) {
        if size > first && !device.can_allocate(16 * size * size)? {
            break;
        }
        let (values, mut least_ms) = (Tensor::uniform([size, size], -1.0, 1.0)?, f64::INFINITY);
        let square = dtype.map_or_else(|| values.to_fp8(Fp8::E4M3), |dtype| values.cast(dtype))?;
        let (op, one) = (
            Fp8Matmul { formats: [Fp8::E4M3; 2], fast_accumulation: true },
            Tensor::full([], 1, DType::F32)?,
        );
        let multiply = || match dtype {
            Some(_) => square.matmul(&square).map(drop),
            None => apply(op, &[&square, &square, &one, &one]).map(drop),
        };
        for _ in 0..3 {
            // The first matmul keeps the device busy while the host prepares the second.
            multiply()?;
            stream.record(&start)?;
            multiply()?;
            stream.record(&end)?;
            least_ms = least_ms.min(end.elapsed_ms_since(&start)?);
        }
        best = best.max(2e3 * (size as f64).powi(3) / least_ms);
        if least_ms > enough_ms {
            break;
        }
    }
    Ok(best)
}
