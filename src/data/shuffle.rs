//! Orders of samples. They are part of what makes a run repeat, so the algorithm is fixed here.

use crate::Result;

/// The SplitMix64 generator.
pub(super) struct SplitMix64(u64);

impl SplitMix64 {
    pub fn new(seed: u64, epoch: u64) -> SplitMix64 {
        SplitMix64(SplitMix64(SplitMix64(seed).next() ^ epoch).next())
    }

    pub fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9E37_79B9_7F4A_7C15);
        let bits = (self.0 ^ self.0 >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let bits = (bits ^ bits >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
        bits ^ bits >> 31
    }

    /// A number below `end`.
    pub fn below(&mut self, end: usize) -> usize {
        ((u128::from(self.next()) * end as u128) >> 64) as usize
    }

    /// The numbers below `len`, shuffled by Fisher and Yates's method.
    pub fn permutation(mut self, len: usize) -> Result<Vec<usize>> {
        let mut order = super::with_room(len)?;
        order.extend(0..len);
        for last in (1..len).rev() {
            order.swap(last, self.below(last + 1));
        }
        Ok(order)
    }
}
