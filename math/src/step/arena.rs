//! Memory planning: lays blocks out in one arena, so that those in use at the same time never overlap.

use std::collections::BTreeMap;
use std::ops::Range;

use hotloop_hl::{ALIGNMENT, Result, error};
use smallvec::SmallVec;

/// Memory that is in use from one node to another, both included.
#[derive(Clone, Copy, Debug)]
pub(super) struct Block {
    pub len: usize,
    pub first: usize,
    pub last: usize,
}

/// Ranges of the arena. Those that touch are joined, so a set stays small while blocks lie side by side.
#[derive(Clone, Default)]
struct Ranges {
    /// Most sets need no other, and so no allocation.
    latest: Range<usize>,
    /// The start of each earlier range, by its end.
    earlier: BTreeMap<usize, usize>,
}

impl Ranges {
    fn insert(&mut self, range: Range<usize>) {
        let Range { mut start, end } = std::mem::replace(&mut self.latest, range.clone());
        if start <= range.end && range.start <= end {
            self.latest = start.min(range.start)..end.max(range.end);
        } else if start < end {
            while let Some((&other_end, other_start)) = self.earlier.range_mut(start..).next()
                && *other_start <= end
            {
                start = start.min(*other_start);
                if other_end >= end {
                    return *other_start = start;
                }
                self.earlier.remove(&other_end);
            }
            self.earlier.insert(end, start);
        }
    }

    /// Whether `range` is quickly seen to be in the set.
    fn holds(&self, range: Range<usize>) -> bool {
        if self.latest.start <= range.end && range.start <= self.latest.end {
            self.latest.start <= range.start && range.end <= self.latest.end
        } else {
            self.earlier.range(range.end..).next().is_some_and(|(_, &start)| start <= range.start)
        }
    }

    /// What is free from `offset` on, or from a higher place that skips none where `len` bytes fit. It may be too short.
    fn skip(&self, mut offset: usize, len: usize) -> Range<usize> {
        let mut until = usize::MAX;
        for (&end, &start) in self.earlier.range(offset..) {
            if start >= offset.saturating_add(len) {
                until = start;
                break;
            }
            offset = end;
        }
        match &self.latest {
            latest if latest.end <= offset => offset..until,
            latest if latest.start >= offset.saturating_add(len) => offset..until.min(latest.start),
            latest => latest.end..until,
        }
    }
}

/// The leaves of a segment tree are `leaves` to `2 * leaves`. These are the fewest nodes that cover `block`'s time.
fn cover(block: &Block, leaves: usize) -> SmallVec<[usize; 32]> {
    let (mut low, mut high, mut nodes) = (leaves + block.first, leaves + block.last + 1, SmallVec::new());
    while low < high {
        nodes.extend((low % 2 == 1).then_some(low).into_iter().chain((high % 2 == 1).then_some(high - 1)));
        (low, high) = (low.div_ceil(2), high / 2);
    }
    nodes
}

/// The offset of each block, and the arena's size. The largest go first, each as low as it fits.
///
/// Two blocks overlap in time if either begins while the other is in use. So each node of a segment tree over time
/// keeps the places of the blocks that it helps to cover, and of those that begin within it.
pub(super) fn lay_out(blocks: &[Block]) -> Result<(Vec<usize>, usize)> {
    let mut order: Vec<usize> = (0..blocks.len()).filter(|&index| blocks[index].len > 0).collect();
    order.sort_by_key(|&index| std::cmp::Reverse(blocks[index].len));
    let leaves = blocks.iter().map(|block| block.last + 1).max().unwrap_or(0);
    let [mut covered, mut begun] = [(); 2].map(|()| vec![Ranges::default(); 2 * leaves]);
    let (mut offsets, mut size) = (vec![0; blocks.len()], 0);
    for index in order {
        let (block, len) = (&blocks[index], blocks[index].len.next_multiple_of(ALIGNMENT));
        let during = cover(block, leaves);
        let around =
            std::iter::successors(Some(leaves + block.first), |&node| (node > 1).then_some(node / 2));
        let sets = around.clone().map(|node| &covered[node]).chain(during.iter().map(|&node| &begun[node]));
        // Each set, and how far it is known to be free.
        let mut sets =
            SmallVec::<[_; 32]>::from_iter(sets.filter(|set| !set.latest.is_empty()).map(|set| (set, 0)));
        // Where the block fits in all sets at once. Neighbours in the arena may be in sets on either side.
        let mut offset: usize = 0;
        while sets.iter().any(|(_, until)| *until < offset.saturating_add(len)) {
            for (set, until) in &mut sets {
                if *until < offset.saturating_add(len) {
                    Range { start: offset, end: *until } = set.skip(offset, len);
                }
            }
            sets.reverse();
        }
        drop(sets);
        let end = offset
            .checked_add(len)
            .ok_or_else(|| error!(OutOfMemory, "the step needs more memory than can be addressed"))?;
        // A node has all that those below it have.
        for node in around {
            if begun[node].holds(offset..end) {
                break;
            }
            begun[node].insert(offset..end);
        }
        during.iter().for_each(|&node| covered[node].insert(offset..end));
        (offsets[index], size) = (offset, size.max(end));
    }
    Ok((offsets, size))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_chain_needs_two_blocks_however_long_it_is() {
        let blocks: Vec<_> = (0..50).map(|node| Block { len: 1000, first: node, last: node + 1 }).collect();
        let (offsets, size) = lay_out(&blocks).unwrap();
        assert_eq!(size, 2048);
        assert!(offsets.windows(2).all(|pair| pair[0] != pair[1]));
    }

    #[test]
    fn each_block_lies_as_low_as_the_larger_ones_allow() {
        let mut state = 1u64;
        let mut below = |end: usize| {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1);
            (state >> 33) as usize % end
        };
        for _ in 0..200 {
            let block = |_| {
                let first = below(40);
                Block { len: ALIGNMENT * (1 + below(5)), first, last: first + below(12) }
            };
            let mut blocks: Vec<Block> = (0..60).map(block).collect();
            blocks.sort_by_key(|block| std::cmp::Reverse(block.len));
            let (offsets, _) = lay_out(&blocks).unwrap();
            for (index, own) in blocks.iter().enumerate() {
                let is_free = |&offset: &usize| {
                    blocks.iter().zip(&offsets).take(index).all(|(other, &at)| {
                        other.last < own.first
                            || own.last < other.first
                            || at + other.len <= offset
                            || offset + own.len <= at
                    })
                };
                assert_eq!(Some(offsets[index]), (0..).step_by(ALIGNMENT).find(is_free));
            }
        }
    }
}
