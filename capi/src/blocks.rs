//! The allocations that C code holds, found by any address inside them.

use std::collections::BTreeMap;
use std::sync::Arc;

use hotloop_hl::{Buffer, HostBuffer, Result, ensure, error};
use parking_lot::RwLock;

#[derive(Clone)]
pub enum Block {
    /// Memory of the device with this index in the table.
    Device(i32, Arc<Buffer>),
    Host(Arc<HostBuffer>),
}

static BLOCKS: RwLock<BTreeMap<usize, Block>> = RwLock::new(BTreeMap::new());

impl Block {
    fn len(&self) -> usize {
        match self {
            Block::Device(_, buffer) => buffer.len(),
            Block::Host(buffer) => buffer.len(),
        }
    }
}

pub fn insert(address: usize, block: Block) {
    BLOCKS.write().insert(address, block);
}

/// Takes out the block that starts at `address`, if `accept` agrees.
pub fn remove(address: usize, accept: impl FnOnce(&Block) -> Result<()>) -> Result<Block> {
    match BLOCKS.write().entry(address) {
        std::collections::btree_map::Entry::Occupied(entry) => accept(entry.get()).map(|()| entry.remove()),
        _ => Err(error!(Invalid, "{address:#x} is not the start of an allocation, or was freed already")),
    }
}

/// The block that holds `address`, and the offset in it. It is an error if `len` bytes pass its end.
pub fn find(address: usize, len: usize) -> Result<Option<(Block, usize)>> {
    ensure!(address != 0, "the pointer is null");
    ensure!(address.saturating_add(len) <= isize::MAX as usize, "{len} bytes from {address:#x} cannot exist");
    let blocks = BLOCKS.read();
    let nearest = blocks.range(..=address).next_back().map(|(start, block)| (block, address - start));
    let Some((block, offset)) = nearest.filter(|(block, offset)| *offset < block.len()) else {
        return Ok(None);
    };
    let size = block.len();
    ensure!(len <= size - offset, "{len} bytes from offset {offset} pass the end of an allocation of {size}");
    Ok(Some((block.clone(), offset)))
}

/// As [`find`], for memory that must be a device's: its id, its buffer and the offset.
pub fn find_on_device(address: usize, len: usize) -> Result<(i32, Arc<Buffer>, usize)> {
    match find(address, len)? {
        Some((Block::Device(id, buffer), offset)) => Ok((id, buffer, offset)),
        _ => Err(error!(Invalid, "{address:#x} is not device memory from hotloop_allocate, or was freed")),
    }
}

pub fn ensure_owner(address: usize, owner: i32, stream_device: i32) -> Result<()> {
    ensure!(
        owner == stream_device,
        "{address:#x} belongs to device {owner}, but the stream to device {stream_device}"
    );
    Ok(())
}
