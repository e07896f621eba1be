//! The update and its check on the CPU.

use std::ops::Range;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use half::bf16;

use super::rounding::{SEEDS, noise, rounded};
use super::table::{CPU_PIECE, pieces_of_each};
use super::{CheckUpdate, LARGE, Refusal, Rule, Slot, Update};
use crate::cpu::convert::Floats;
use crate::cpu::{simd, slice, slice_mut};
use crate::{CpuPlan, DType, Frame};

/// The moments of an unused unit decay for ever, and arithmetic on subnormal numbers can be very slow.
#[inline(always)]
fn flushed(moment: f32) -> f32 {
    if moment.abs() < f32::MIN_POSITIVE { 0.0 } else { moment }
}

/// What one update applies to one parameter.
struct Step {
    rule: Rule,
    decay: f32,
    rate: f32,
    scale: f32,
    count: i64,
}

impl Step {
    /// The step of the parameter at `position`; none if its flag is not set.
    ///
    /// # Safety
    /// The frame begins with the inputs of `op`.
    #[inline(always)]
    unsafe fn of(op: &Update, frame: &Frame, position: usize) -> Option<Step> {
        // SAFETY: the shape rule has checked each type and length.
        unsafe {
            let [rate, scale] = [2, 3].map(|input| slice::<f32>(frame.inputs[input], 1)[0]);
            let count = slice::<i64>(frame.inputs[1] + 8 * position, 1)[0];
            let step = Step { rule: op.rule, decay: op.decay as f32, rate, scale, count };
            (slice::<u8>(frame.inputs[0] + position, 1)[0] != 0).then_some(step)
        }
    }

    #[inline(always)]
    fn apply(&self, gradients: &[f32], weights: &mut [f32], [first, second]: [&mut [f32]; 2]) {
        let Step { rule, decay, rate, scale, count } = *self;
        let decayed =
            |gradient: f32, weight: f32| gradient * scale + if decay == 0.0 { 0.0 } else { decay * weight };
        match rule {
            Rule::Sgd { momentum: 0.0, .. } => {
                for (weight, &gradient) in weights.iter_mut().zip(gradients) {
                    *weight -= rate * decayed(gradient, *weight);
                }
            }
            Rule::Sgd { momentum, nesterov } => {
                let momentum = momentum as f32;
                for ((weight, gradient), velocity) in weights.iter_mut().zip(gradients).zip(first) {
                    let gradient = decayed(*gradient, *weight);
                    *velocity = flushed(momentum * *velocity + gradient);
                    *weight -= rate * if nesterov { gradient + momentum * *velocity } else { *velocity };
                }
            }
            Rule::AdamW { betas, epsilon } => {
                let [first_bias, second_bias] = betas.map(|beta| 1.0 - beta.powf(count as f64));
                let (step, root_scale) =
                    ((f64::from(rate) / first_bias) as f32, (1.0 / second_bias.sqrt()) as f32);
                let ([first_share, second_share], epsilon) =
                    (betas.map(|beta| (1.0 - beta) as f32), epsilon as f32);
                let kept = 1.0 - rate * decay;
                for (((weight, gradient), mean), square) in
                    weights.iter_mut().zip(gradients).zip(first).zip(second)
                {
                    let gradient = gradient * scale;
                    *mean = flushed(*mean + first_share * (gradient - *mean));
                    *square =
                        flushed(*square + (second_share * gradient * gradient - second_share * *square));
                    *weight = *weight * kept - step * *mean / (square.sqrt() * root_scale + epsilon);
                }
            }
        }
    }
}

#[inline(always)]
fn none_is_large(values: &[f32], scale: f32) -> bool {
    // With no early way out, the loop is vectorised.
    values.iter().fold(true, |all, value| all & ((value * scale).abs() <= LARGE))
}

/// # Safety
/// `address` is that of an i64, which meanwhile is used only through this.
unsafe fn shared<'a>(address: usize) -> &'a AtomicI64 {
    // SAFETY: the caller's promise.
    unsafe { AtomicI64::from_ptr(address as *mut i64) }
}

pub(super) fn update(op: Update, slots: Vec<Slot>) -> CpuPlan {
    let pieces = pieces_of_each(slots.iter().map(|slot| slot.len));
    let (moments, is_narrow) = (op.rule.moments(), op.stored == DType::Bf16);
    CpuPlan::new(0, move |frame| {
        frame.for_ranges(pieces.len(), 8, |range| {
            let (mut spare, room) = ([0.0; CPU_PIECE], if is_narrow { CPU_PIECE } else { 0 });
            let (mut copies, mut words) = (vec![0f32; 3 * room], vec![0; room]);
            let wide = copies.as_mut_ptr().expose_provenance();
            simd!(for (slot, part) in &pieces[range] {
                let Slot { position, start, gradient, gradient_type, weights, .. } = slots[*slot];
                // SAFETY: the shape rule has checked each type and length, and no other task has this piece.
                unsafe {
                    let Some(step) = Step::of(&op, frame, position) else { continue };
                    let stored = |index: usize| Floats::new(op.stored, frame.inputs[weights + index]);
                    // bf16 is worked on in a copy.
                    let first = |index: usize| match is_narrow {
                        true => wide + 4 * index * CPU_PIECE,
                        false => stored(index).address + 4 * part.start,
                    };
                    let state = |index: usize| match index <= moments {
                        true => slice_mut::<f32>(first(index), part.len()),
                        false => &mut [],
                    };
                    for index in (0..=moments).filter(|_| is_narrow) {
                        stored(index).read(part.start, state(index));
                    }
                    let gradients = Floats::new(gradient_type, frame.inputs[gradient])
                        .read(part.start, &mut spare[..part.len()]);
                    step.apply(gradients, state(0), [state(1), state(2)]);
                    if is_narrow {
                        noise(
                            SEEDS[0] ^ step.count as u64,
                            position,
                            (start + part.start) / 4,
                            &mut words[..part.len()],
                        );
                        for index in 0..=moments {
                            // A weight takes one half of its word, and its moments share the other.
                            for (value, &word) in state(index).iter_mut().zip(&words) {
                                *value = rounded(*value, [word, word >> 16, word.swap_bytes()][index]);
                            }
                            stored(index).write(part.start, state(index));
                        }
                    }
                    if !none_is_large(state(1), 1.0) {
                        shared(frame.inputs[op.tail()] + 8 * position).store(step.count, Relaxed);
                    }
                    if op.bf16_copy {
                        Floats::new(DType::Bf16, frame.inputs[weights + moments + 1])
                            .write(part.start, state(0));
                    }
                }
            });
        });
        Ok(())
    })
}

/// Works a piece's update out on copies of its weights and moments, which begin at `addresses`.
///
/// # Safety
/// Each of those holds what `op` stores, up to the end of `part`.
#[cold]
unsafe fn try_out(
    step: Step,
    op: &Update,
    gradients: &[f32],
    addresses: &[usize],
    part: &Range<usize>,
) -> Option<Refusal> {
    if !gradients.iter().all(|gradient| gradient.is_finite()) {
        return Some(Refusal::Gradient);
    }
    let old = |index: usize| {
        let (&address, mut spare) = (addresses.get(index)?, vec![0.0; part.len()]);
        // SAFETY: the caller's promise.
        Some(unsafe { Floats::new(op.stored, address).read(part.start, &mut spare) }.to_vec())
    };
    let [mut weights, mut first, mut second] = [0, 1, 2].map(|index| old(index).unwrap_or_default());
    Step { count: step.count + 1, ..step }.apply(gradients, &mut weights, [&mut first, &mut second]);
    let is_finite =
        |weight: f32| if op.bf16_copy { bf16::from_f32(weight).is_finite() } else { weight.is_finite() };
    let fits = weights.iter().zip(old(0)?).all(|(&new, old)| new == old || is_finite(new));
    (!fits || !first.iter().chain(&second).all(|moment| moment.is_finite())).then_some(Refusal::Overflow)
}

pub(super) fn check(CheckUpdate { update: op, is_bounded }: CheckUpdate, slots: Vec<Slot>) -> CpuPlan {
    let (pieces, tame_rate) = (pieces_of_each(slots.iter().map(|slot| slot.len)), op.tame_rate());
    CpuPlan::new(0, move |frame| {
        let after = &frame.inputs[op.tail()..];
        frame.for_ranges(pieces.len(), 8, |range| {
            let mut spare = [0.0; CPU_PIECE];
            simd!(for (slot, part) in &pieces[range] {
                let Slot { position, gradient, gradient_type, weights, .. } = slots[*slot];
                // SAFETY: the shape rule has checked each type and length, and only the verdict is written.
                unsafe {
                    let Some(step) = Step::of(&op, frame, position) else { continue };
                    let is_tame = (0.0..=tame_rate).contains(&step.rate)
                        && slice::<i64>(after[0] + 8 * position, 1)[0] < step.count;
                    if is_tame && is_bounded && slice::<f32>(after[1], 1)[0] <= LARGE {
                        continue;
                    }
                    let gradients = Floats::new(gradient_type, frame.inputs[gradient])
                        .read(part.start, &mut spare[..part.len()]);
                    if is_tame && none_is_large(gradients, step.scale) {
                        continue;
                    }
                    let states = &frame.inputs[weights..=weights + op.rule.moments()];
                    if let Some(refusal) = try_out(step, &op, gradients, states, part) {
                        shared(after[after.len() - 1]).fetch_max(refusal.verdict(position), Relaxed);
                    }
                }
            });
        });
        Ok(())
    })
}
