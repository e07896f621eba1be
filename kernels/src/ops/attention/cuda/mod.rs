//! Attention on a GPU: chooses the kernels.
//!
//! | Kernels | Forward | Backward |
//! |---|---|---|
//! | Hopper | `hopper_forward` | `row_terms`, `hopper_backward` |
//! | Ampere | `ampere_forward` | `row_terms`, `ampere_dkv`, `ampere_dq` |
//! | Split-KV, for decoding | `ampere_forward`, `merge_splits` | as above |
//! | SIMT | `simt_forward` | `simt_terms`, `simt_dkv`, `simt_dq` |
//!
//! `prepare` goes first where it has work. `sum_parts` follows if a group of query heads was divided between blocks,
//! and `bias_gradient` or `simt_bias` if the bias has a gradient.

mod ampere;
mod hopper;
mod planner;
mod simt;

use std::sync::Once;

use hotloop_hl::{Result, error};
use planner::{Gradients, Heads, Planner};

use super::problem::{Attention, AttentionBackward, AttentionKernel, SAVED};
use crate::cuda::Compiler;
use crate::cuda::launches::Place;
use crate::{Call, CudaPlan, DType, View};

/// The elements in the 16 bytes that TMA and `cp.async` need rows to be aligned to.
pub(super) const ALIGNED: usize = 8;
const LARGEST_HEAD: usize = 256;

pub(super) fn is_aligned(view: &View) -> bool {
    let mut outer = view.shape().iter().zip(view.strides()).take(3).filter(|(size, _)| **size > 1);
    view.strides().get(3) == Some(&1)
        && (view.offset() | view.shape()[3]).is_multiple_of(ALIGNED)
        && outer.all(|(_, &stride)| stride > 0 && stride.is_multiple_of(ALIGNED))
}

/// Both passes get the same answer, as they must: the tensor cores' statistics are in base 2.
fn choose(op: &Attention, qkv: &[View], compiler: &Compiler) -> Result<AttentionKernel> {
    let (architecture, size) = (compiler.target().architecture, qkv[0].shape()[3]);
    if qkv[0].dtype() == DType::F32 || op.kernel == AttentionKernel::Simt {
        return Ok(AttentionKernel::Simt);
    }
    if architecture >= 80 && size <= LARGEST_HEAD && qkv[..3].iter().all(is_aligned) {
        return Ok(op.kernel.max(if architecture == 90 {
            AttentionKernel::Hopper
        } else {
            AttentionKernel::Ampere
        }));
    }
    static WARNED: Once = Once::new();
    let reason = error!(
        Unavailable,
        "tensor cores need compute capability 8.0 and heads of up to {LARGEST_HEAD}, not {}.{} and {size}",
        architecture / 10,
        architecture % 10
    );
    if let Some(stream) = compiler.stream() {
        stream.allow_fallback(&reason)?;
        WARNED.call_once(|| log::warn!("attention runs many times slower: {reason}"));
    }
    Ok(AttentionKernel::Simt)
}

pub(super) fn forward(op: &Attention, call: &Call, compiler: &Compiler) -> Result<CudaPlan> {
    let kernel = choose(op, call.inputs(), compiler)?;
    let out = Heads { place: Place::Output(0, 0), view: call.outputs()[0].clone() };
    let mut planner = Planner::new(op, kernel, call.inputs(), 0, (out, Place::Output(1, 0)), compiler)?;
    match kernel {
        AttentionKernel::Simt => simt::forward(&mut planner)?,
        _ if ampere::suits_decoding(&planner) => ampere::decode(&mut planner)?,
        AttentionKernel::Hopper => hopper::forward(&mut planner)?,
        AttentionKernel::Ampere => ampere::forward(&mut planner)?,
    }
    // SAFETY: the structures mirror the kernels' `Arguments`, and describe the call's views.
    Ok(unsafe { planner.launches.into_plan() })
}

pub(super) fn backward(op: &AttentionBackward, call: &Call, compiler: &Compiler) -> Result<CudaPlan> {
    let (inputs, outputs) = (&call.inputs()[SAVED..], call.outputs());
    let kernel = choose(&op.forward, inputs, compiler)?;
    let [out, d_out] =
        [0, 2].map(|input| Heads { place: Place::Input(input), view: call.inputs()[input].clone() });
    let mut planner = Planner::new(&op.forward, kernel, inputs, SAVED, (out, Place::Input(1)), compiler)?;
    let [dq, dk, dv] = op
        .gradients(outputs)?
        .map(|(output, view)| Heads { place: Place::Output(output, view.byte_offset()), view });
    let last = outputs.len() - 1;
    let bias = op.of_bias.then(|| Heads { place: Place::Output(last, 0), view: outputs[last].clone() });
    let gradients = Gradients { d_out, dq, dk, dv, parts: 1, terms: planner.terms(), bias };
    match kernel {
        AttentionKernel::Simt => simt::backward(&mut planner, &gradients)?,
        AttentionKernel::Hopper => ampere::in_parts(&mut planner, gradients, hopper::backward)?,
        AttentionKernel::Ampere => ampere::in_parts(&mut planner, gradients, ampere::backward)?,
    }
    // SAFETY: as above.
    Ok(unsafe { planner.launches.into_plan() })
}
