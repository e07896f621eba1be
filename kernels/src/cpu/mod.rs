//! What the CPU forms of operations share.
//!
//! Kernels are plain loops over slices, compiled for each instruction set by [`simd!`] and chosen at
//! run time. They use no fused multiply-add, so their results do not depend on that choice.

pub(crate) mod convert;
pub(crate) mod math;

use std::ops::Range;

/// The elements that one task of a memory-bound kernel takes.
pub(crate) const TASK: usize = 1 << 15;

/// The bytes of a cache line.
pub(crate) const LINE: usize = 64;

/// Asks for the cache line at `address`, which need not be valid.
#[inline(always)]
pub(crate) fn prefetch(address: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 has this hint, and it cannot fault.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address as *const i8)
    };
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// Runs a block with the widest vector instructions of this CPU. What it calls must be `#[inline(always)]`.
macro_rules! simd {
    ($body:expr) => {
        $crate::cpu::widest(
            #[inline(always)]
            || $body,
        )
    };
}
pub(crate) use simd;

/// The bound makes a closure that is written at the call a plain `FnOnce`. Any other kind is called through a
/// shim that need not be inlined, and would then be compiled for the oldest instruction set.
#[inline(always)]
pub(crate) fn widest<R>(work: impl FnOnce() -> R) -> R {
    pulp::Arch::new().dispatch(work)
}

/// # Safety
/// `address` holds `len` aligned elements that nothing writes during `'a`.
#[inline(always)]
pub(crate) unsafe fn slice<'a, T>(address: usize, len: usize) -> &'a [T] {
    // SAFETY: the caller's promise.
    if len == 0 { &[] } else { unsafe { std::slice::from_raw_parts(address as *const T, len) } }
}

/// # Safety
/// `address` holds `len` aligned elements that nothing else uses during `'a`.
#[inline(always)]
pub(crate) unsafe fn slice_mut<'a, T>(address: usize, len: usize) -> &'a mut [T] {
    // SAFETY: the caller's promise.
    if len == 0 { &mut [] } else { unsafe { std::slice::from_raw_parts_mut(address as *mut T, len) } }
}

/// `range` in pieces of at most `len`.
pub(crate) fn pieces(range: Range<usize>, len: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(len).map(move |start| start..range.end.min(start + len))
}

/// Adds `from` to `to`.
#[inline(always)]
pub(crate) fn add(to: &mut [f32], from: &[f32]) {
    to.iter_mut().zip(from).for_each(|(to, from)| *to += from);
}

/// Folds `values` in 32 interleaved lanes and then across them: a fixed order that vectorises.
#[inline(always)]
pub(crate) fn fold<T: Copy>(values: &[T], start: T, map: impl Fn(T) -> T, combine: impl Fn(T, T) -> T) -> T {
    let (chunks, rest) = values.as_chunks::<32>();
    let mut total = start;
    if !chunks.is_empty() {
        let mut lanes = [start; 32];
        for chunk in chunks {
            for lane in 0..32 {
                lanes[lane] = combine(lanes[lane], map(chunk[lane]));
            }
        }
        for width in [16, 8, 4, 2, 1] {
            for lane in 0..width {
                lanes[lane] = combine(lanes[lane], lanes[lane + width]);
            }
        }
        total = lanes[0];
    }
    for &value in rest {
        total = combine(total, map(value));
    }
    total
}

/// The sum of `map` over `values`, in blocks, so that a long row loses no precision.
#[inline(always)]
pub(crate) fn sum(values: &[f32], map: impl Fn(f32) -> f32) -> f32 {
    let mut total = 0.0;
    for block in values.chunks(2048) {
        total += f64::from(fold(block, 0.0, &map, |a, b| a + b));
    }
    total as f32
}
