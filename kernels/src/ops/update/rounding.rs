//! Stochastic rounding to bf16: a value goes up with the probability of its distance from the one below, so that changes
//! of less than a unit in the last place add up as they should.
//!
//! The random bits are Philox's. Their seed and position follow from what is rounded and when, and from no worker's
//! generator, so all ranks and a resumed run round alike.

use hotloop_hl::{Result, ensure, random};

use crate::cuda::Source;

/// Keeps the seeds clear of those that people choose: for updates, and for sums.
pub(super) const SEEDS: [u64; 2] = [0x9E37_79B9_7F4A_7C15, 0xC2B2_AE3D_27D4_EB4F];
/// Each tensor has 2 to this power of a seed's blocks.
pub(super) const TENSOR_BITS: u32 = 38;

/// A block of Philox serves up to 8 neighbours, which a shard must not part.
pub(super) fn check_start(start: usize) -> Result<()> {
    ensure!(start.is_multiple_of(8), "a shard cannot start at element {start}");
    Ok(())
}

/// `value`, rounded with the low 16 bits of `noise`. No finite value becomes infinite.
#[inline(always)]
pub(super) fn rounded(value: f32, noise: u32) -> f32 {
    let bits = value.to_bits();
    let is_largest = bits & 0x7FFF_FFFF >= 0x7F7F_0000;
    f32::from_bits((bits + if is_largest { 0 } else { noise & 0xFFFF }) & 0xFFFF_0000)
}

/// Fills `words` with those of a tensor's blocks, from block `first` on.
#[inline(always)]
pub(super) fn noise(seed: u64, tensor: usize, first: usize, words: &mut [u32]) {
    const LANES: usize = 16;
    for (index, run) in words.chunks_mut(4 * LANES).enumerate() {
        let blocks =
            random::blocks::<LANES>(seed, ((tensor as u64) << TENSOR_BITS) + (first + index * LANES) as u64);
        run.iter_mut().enumerate().for_each(|(at, word)| *word = blocks[at % 4][at / 4]);
    }
}

/// With `philox`, `rounded`, the `SEED` at `purpose` and `TENSOR_BITS`.
pub(super) fn with_rounding(source: Source, purpose: usize) -> Source {
    let source =
        source.constant("SEED", format!("{}ull", SEEDS[purpose])).constant("TENSOR_BITS", TENSOR_BITS);
    source.text(random::SOURCE).text(include_str!("rounding.cu"))
}
