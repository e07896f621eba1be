//! Floats of one byte. Only matmuls compute with them, so they are kept as `U8` codes.
//!
//! A matrix has one scale, which is a power of two. So scaling rounds nothing, and bf16 holds each scaled value exactly.

mod expression;
mod quantize;

pub use expression::QuantizeExpression;
use hotloop_hl::{Result, ensure, error};
pub use quantize::Quantize;

use super::sparse::ensure_plain;
use crate::cpu::convert::Floats;
use crate::cpu::{TASK, slice, slice_mut};
use crate::cuda::{Compiler, Source, grid_of, one_kernel};
use crate::op::expect_dense;
use crate::{Call, CpuPlan, CudaPlan, DType, Op, View, Views};

/// A float of one byte. Rounding is to nearest even, and stops at the largest finite value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Fp8 {
    /// Three bits of fraction, up to 448, with no infinity.
    E4M3,
    /// Two bits of fraction, up to 57,344.
    E5M2,
}

impl Fp8 {
    /// The bits of the fraction, the exponent's bias, and the code of the largest finite value.
    fn layout(self) -> [u32; 3] {
        match self {
            Fp8::E4M3 => [3, 7, 0x7E],
            Fp8::E5M2 => [2, 15, 0x7B],
        }
    }

    /// The least power of two by which values up to `maximum` must be divided to fit; NaN unless that is finite.
    pub fn scale_for(self, maximum: f32) -> f32 {
        // The largest value is 1.75 times a power of two.
        let exponent = (maximum.abs().to_bits() + 0x1F_FFFF) >> 23;
        if maximum.is_finite() {
            f32::from_bits(exponent.saturating_sub(self.top()).max(1) << 23)
        } else {
            f32::NAN
        }
    }

    /// The exponent of the largest value.
    fn top(self) -> u32 {
        let [fraction, bias, largest] = self.layout();
        (largest >> fraction) - bias
    }

    fn encode(self, value: f32) -> u8 {
        let ([fraction, bias, largest], bits) = (self.layout(), value.abs().to_bits());
        let code = if value.is_nan() {
            0x7F
        } else if bits < (128 - bias) << 23 {
            (value.abs() * (1 << (bias - 1 + fraction)) as f32).round_ties_even() as u32
        } else {
            let dropped = 23 - fraction;
            let rounded = (bits + (1 << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
            (rounded - ((127 - bias) << fraction)).min(largest)
        };
        (code | value.to_bits() >> 31 << 7) as u8
    }

    pub(crate) fn decode(self, code: u8) -> f32 {
        let ([fraction, bias, largest], size) = (self.layout(), u32::from(code & 0x7F));
        let value = match size {
            0x7C if self == Fp8::E5M2 => f32::INFINITY,
            _ if size > largest => f32::NAN,
            _ if size >> fraction == 0 => size as f32 / (1 << (bias - 1 + fraction)) as f32,
            _ => f32::from_bits((size + ((127 - bias) << fraction)) << (23 - fraction)),
        };
        if code < 0x80 { value } else { -value }
    }
}

/// Fails for a GPU of this `architecture` (89 for sm_89) if it has no fp8 matmul.
pub fn check_architecture(architecture: u32) -> Result<()> {
    if architecture >= 89 {
        return Ok(());
    }
    let (major, minor) = (architecture / 10, architecture % 10);
    Err(error!(
        Unavailable,
        "fp8 needs a GPU of compute capability 8.9 or later, such as an H100 or an RTX 4090, and this one has \
         {major}.{minor}; use bf16"
    ))
}

/// Floats to `U8` codes, or codes to bf16, which holds each exactly. A second input is the codes' f32 scale.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Recode(pub Fp8);

// SAFETY: the plans go through two dense views of one length.
unsafe impl Op for Recode {
    fn name(&self) -> &str {
        "fp8"
    }

    fn outputs(&self, inputs: &[View]) -> Result<Views> {
        let ([input] | [input, _]) = inputs else { return Err(error!(Invalid, "expected 1 or 2 inputs")) };
        inputs[1..].iter().try_for_each(|scale| expect_dense(scale, DType::F32, &[]))?;
        ensure_plain(&inputs[..1])?;
        let is_codes = input.dtype() == DType::U8;
        ensure!(is_codes || input.dtype().is_float(), "needs floats or u8 codes, not {}", input.dtype());
        Ok(Views::from_elem(View::dense(if is_codes { DType::Bf16 } else { DType::U8 }, input.shape())?, 1))
    }

    fn prepare_cpu(&self, call: &Call) -> Result<CpuPlan> {
        let (format, dtype, len) = (self.0, call.inputs()[0].dtype(), call.inputs()[0].len());
        Ok(CpuPlan::new(0, move |frame| {
            // SAFETY: the range is inside both views, and no other task has it.
            frame.for_ranges(len, TASK, |range| unsafe {
                let scale = frame.inputs.get(1).map_or(1.0, |&address| slice::<f32>(address, 1)[0]);
                if dtype == DType::U8 {
                    let codes = slice::<u8>(frame.inputs[0] + range.start, range.len());
                    let values = Vec::from_iter(codes.iter().map(|&code| format.decode(code) * scale));
                    return Floats::new(DType::Bf16, frame.outputs[0]).write(range.start, &values);
                }
                let mut spare = vec![0.0; range.len()];
                let values = Floats::new(dtype, frame.inputs[0]).read(range.start, &mut spare);
                let codes = slice_mut::<u8>(frame.outputs[0] + range.start, range.len());
                codes.iter_mut().zip(values).for_each(|(code, &value)| *code = format.encode(value / scale));
            });
            Ok(())
        }))
    }

    fn prepare_cuda(&self, call: &Call, compiler: &Compiler) -> Result<CudaPlan> {
        let (input, [fraction, bias, largest]) = (&call.inputs()[0], self.0.layout());
        let source = Source::new()
            .element("T", input.dtype())
            .constant("FRACTION", fraction)
            .constant("BIAS", bias)
            .constant("LARGEST", largest)
            .define("SCALED", call.inputs().len() - 1)
            .text(include_str!("recode.cu"));
        let kernel =
            compiler.kernel(&source, if input.dtype() == DType::U8 { "decode" } else { "encode" })?;
        let len = input.len();
        // SAFETY: the arguments match the kernel, and describe the call's views.
        Ok(unsafe { one_kernel(kernel, grid_of(len)?, move |args| args.size(len)) })
    }
}
