//! Small freed blocks, kept for the next allocation of their size on their stream.
//!
//! The driver's pool takes about a microsecond to free and allocate, which is a fifth of an eager
//! operation. Reuse on the same stream needs no call at all, since it is ordered already.

use parking_lot::Mutex;

use super::{Gpu, Launcher};

const LARGEST: usize = 256 << 10;
const MOST: usize = 32;

struct Block {
    /// Alive, because a stream takes its blocks out before it is destroyed.
    stream: Launcher,
    address: usize,
    len: usize,
}

/// The most recently freed last.
#[derive(Default)]
pub(super) struct Spares(Mutex<Vec<Block>>);

impl Block {
    /// Only under the list's lock, which keeps the stream alive.
    fn free(self) {
        // SAFETY: no work after this point of the stream uses a block that was given to `recycle`.
        unsafe { self.stream.free(self.address) }
    }
}

impl Launcher {
    #[inline]
    pub(super) fn take_spare(&self, len: usize) -> Option<usize> {
        let mut blocks = self.gpu().spares.0.lock();
        let position =
            blocks.iter().rposition(|block| block.len == len && block.stream.raw() == self.raw())?;
        Some(blocks.remove(position).address)
    }

    /// Frees a block of `len` bytes, or keeps it for this stream.
    ///
    /// # Safety
    /// As for [`free`](Launcher::free).
    #[inline]
    pub(crate) unsafe fn recycle(&self, address: usize, len: usize) {
        if len > LARGEST || self.gpu().pool.is_none() {
            // SAFETY: the caller's promise.
            return unsafe { self.free(address) };
        }
        let mut blocks = self.gpu().spares.0.lock();
        if blocks.len() == MOST {
            blocks.remove(0).free();
        }
        blocks.push(Block { stream: self.alias(), address, len });
    }
}

impl Gpu {
    /// Gives the blocks of `stream`, or of all streams, back to the pool.
    pub(super) fn free_spares(&self, stream: Option<&Launcher>) {
        let is_chosen = |block: &mut Block| stream.is_none_or(|stream| block.stream.raw() == stream.raw());
        self.spares.0.lock().extract_if(.., is_chosen).for_each(Block::free);
    }
}
