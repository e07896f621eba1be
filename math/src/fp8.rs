//! Matrices that are stored as fp8, and which devices and matmuls use it.

use hotloop_hl::{Device, Result, ensure};
use hotloop_kernels::ops::fp8::{Fp8, Recode, check_architecture};

use crate::dispatch::apply_n;
use crate::step::recorder::is_recording;
use crate::{DType, Tensor, View};

/// The casts cost in line with the matrices' areas, and the gain is in line with the product of the three sizes. On an H100
/// they meet where the sizes' reciprocals add up to that of this.
const BREAK_EVEN: f64 = 800.0;
/// Below this product, the casts' launches cost more than is gained.
const SMALLEST: f64 = (1u64 << 34) as f64;
/// A layer with so many outputs is taken for an LM head, which stays in bf16.
const VOCABULARY: usize = 30_000;

/// Whether a matmul of so many rows, inputs and outputs is faster in fp8. One whose input `is_cast` already has less to pay for.
pub(crate) fn gains(sizes: [usize; 3], is_cast: bool) -> bool {
    let (sizes, casts) = (sizes.map(|size| size as f64), if is_cast { 2 } else { 3 });
    sizes[..casts].iter().map(|size| BREAK_EVEN / size).sum::<f64>() <= 1.0
        && sizes.iter().product::<f64>() >= if is_cast { SMALLEST / 2.0 } else { SMALLEST }
}

/// Whether a step is being recorded, and by their sizes would run `input` through a weight of this `shape` in fp8.
pub fn takes(input: &Tensor, shape: &[usize]) -> bool {
    let &[outputs, inputs] = shape else { return false };
    let sizes = [input.len() / inputs.max(1), inputs, outputs];
    is_recording()
        && outputs < VOCABULARY
        && gains(sizes, false)
        && sizes.iter().all(|size| size.is_multiple_of(16))
}

/// Fails for a GPU that has no fp8 matmul. A CPU emulates one.
pub fn check_device(device: Device) -> Result<()> {
    let capability = if device.is_cuda() { device.info()?.compute_capability } else { None };
    capability.map_or(Ok(()), |(major, minor)| {
        check_architecture(10 * major + minor).map_err(|error| error.on(device))
    })
}

/// The E4M3 codes of `values`, and their f32 scale. It waits for the device.
#[track_caller]
pub fn quantize(values: &Tensor) -> Result<[Tensor; 2]> {
    let values = values.detach().laid_out_as(&View::dense(values.dtype(), values.shape())?)?;
    let maximum = if values.is_empty() { 0.0 } else { values.abs()?.max()?.cast(DType::F32)?.item()? };
    ensure!(maximum.is_finite(), "cannot store {values:?} in fp8, since it is not finite");
    let scale =
        Tensor::full_on(values.device(), &[], f64::from(Fp8::E4M3.scale_for(maximum)).into(), DType::F32)?;
    apply_n(Recode(Fp8::E4M3), &[&values, &scale]).map(|[codes]| [codes, scale])
}

/// The bf16 values of what [`quantize`] gave. An fp8 matmul of them reads the codes instead.
#[track_caller]
pub fn dequantize(codes: &Tensor, scale: &Tensor) -> Result<Tensor> {
    apply_n(Recode(Fp8::E4M3), &[codes, scale]).map(|[values]| values)
}
