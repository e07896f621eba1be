//! Lays blocks out in one arena, so that those in use at the same time never overlap.

use hotloop_hl::{ALIGNMENT, Result, error};

/// Memory that is in use from one node to another, both included.
#[derive(Clone, Copy, Debug)]
pub(super) struct Block {
    pub len: usize,
    pub first: usize,
    pub last: usize,
}

/// The offset of each block, and the arena's size. The largest go first, each as low as it fits.
pub(super) fn lay_out(blocks: &[Block]) -> Result<(Vec<usize>, usize)> {
    let mut order: Vec<usize> = (0..blocks.len()).filter(|&index| blocks[index].len > 0).collect();
    order.sort_by_key(|&index| std::cmp::Reverse(blocks[index].len));
    let (mut offsets, mut size) = (vec![0; blocks.len()], 0);
    // Start, end and block, by rising start.
    let mut placed: Vec<(usize, usize, Block)> = Vec::new();
    for index in order {
        let block = blocks[index];
        let (len, mut offset) = (block.len.next_multiple_of(ALIGNMENT), 0usize);
        for &(start, end, _) in
            placed.iter().filter(|(.., other)| other.first <= block.last && block.first <= other.last)
        {
            if start >= offset.saturating_add(len) {
                break;
            }
            offset = offset.max(end);
        }
        let end = offset
            .checked_add(len)
            .ok_or_else(|| error!(OutOfMemory, "the step needs more memory than can be addressed"))?;
        placed.insert(placed.partition_point(|other| other.0 <= offset), (offset, end, block));
        offsets[index] = offset;
        size = size.max(end);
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
}
