//! Matrices that are stored as fp8, and whether a device can multiply in it.

use hotloop_hl::{Device, Result, ensure};
use hotloop_kernels::ops::fp8::{Fp8, Recode, check_architecture};

use crate::dispatch::apply_n;
use crate::{DType, Tensor, View};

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
