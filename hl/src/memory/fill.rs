//! Fills with a byte, a wider value or random numbers, in stream order.

use std::ops::Range;

use super::copy::INLINE_BYTES;
use crate::cuda::{Args, Grid, Launcher};
use crate::trace::{self, Cause};
use crate::{Access, Buffer, Result, Stream, Worker, ensure, hooks, random};

const UNIFORM_SOURCE: &str = concat!(include_str!("../random/philox.cu"), include_str!("uniform.cu"));

impl Stream {
    /// Queues setting each byte in `range` of `buffer` to `byte`.
    pub fn fill_bytes(&self, buffer: &Buffer, range: Range<usize>, byte: u8) -> Result<()> {
        let len = range.len();
        let Some(to) = self.own_address(buffer, range.start, len)? else { return Ok(()) };
        let access = Access { reads: &[], writes: &[buffer] };
        let _named = hooks::plain("fill", len);
        if self.gpu().is_some() {
            // SAFETY: the range is inside a buffer that the access names.
            return self.launch_cuda(access, |launcher| unsafe { launcher.fill_bytes(to, len, byte) });
        }
        // SAFETY: as above.
        self.launch_cpu(access, len <= INLINE_BYTES, move |_| unsafe {
            (to as *mut u8).write_bytes(byte, len)
        })
    }

    /// Queues filling the bytes in `range` of `buffer` with copies of `value`, such as `&1.5f32.to_ne_bytes()`.
    pub fn fill_with(&self, buffer: &Buffer, range: Range<usize>, value: &[u8]) -> Result<()> {
        let (len, width) = (range.len(), value.len());
        ensure!((1..=16).contains(&width), "a value to fill with has 1 to 16 bytes, not {width}");
        ensure!(len.is_multiple_of(width), "{len} bytes do not hold a whole number of {width}-byte values");
        if value.iter().all(|&byte| byte == value[0]) {
            return self.fill_bytes(buffer, range, value[0]);
        }
        let Some(to) = self.own_address(buffer, range.start, len)? else { return Ok(()) };
        let access = Access { reads: &[], writes: &[buffer] };
        let _named = hooks::plain("fill", len);
        if self.gpu().is_some() {
            // SAFETY: the range is inside a buffer that the access names.
            return self.launch_cuda(access, |launcher| unsafe { fill_on_gpu(launcher, to, len, value) });
        }
        let value = value.to_vec();
        // SAFETY: as above, and no copy overlaps its source.
        self.launch_cpu(access, len <= INLINE_BYTES, move |_| unsafe {
            let to = to as *mut u8;
            to.copy_from_nonoverlapping(value.as_ptr(), width);
            doublings(width, len).for_each(|(done, more)| to.add(done).copy_from_nonoverlapping(to, more));
        })
    }

    /// Fills the bytes in `range` of `buffer` with the calling worker's next `f32` numbers, uniform in
    /// (0, 1]. Every device draws the same ones. With the sync flag on, the call waits for the kernel.
    pub fn fill_uniform(&self, buffer: &Buffer, range: Range<usize>) -> Result<()> {
        let (len, count) = (range.len(), range.len() / 4);
        let Some(to) = self.own_address(buffer, range.start, len)? else { return Ok(()) };
        ensure!((to | len).is_multiple_of(4), "bytes {range:?} are not a whole number of aligned f32 values");
        let access = Access { reads: &[], writes: &[buffer] };
        let _named = hooks::plain("fill_uniform", len);
        if let Some(gpu) = self.gpu() {
            let kernel = gpu.kernel(UNIFORM_SOURCE, "uniform")?;
            // A thread makes four numbers, and the first and last may have fewer to store.
            let grid = Grid::linear((count / 4 + 2).div_ceil(256), 256)?;
            let (first, mut args) = (Worker::draw(count as u64), Args::new());
            args.address(to).size(count).words([first.seed]).words([first.offset]);
            // SAFETY: the arguments match, and the range is inside a buffer that the access names.
            self.launch_cuda(access, |launcher| unsafe { launcher.launch(kernel, grid, &args) })?;
        } else {
            let first = Worker::draw(count as u64);
            self.launch_cpu(access, len <= INLINE_BYTES, move |_| {
                // SAFETY: the range is aligned, and inside a buffer that the access names.
                random::uniform_from(first, unsafe { std::slice::from_raw_parts_mut(to as *mut f32, count) });
            })?;
        }
        if !Worker::sync_flag() {
            return Ok(());
        }
        let _wait = trace::wait(Cause::SyncFlag);
        self.synchronize()
    }
}

/// The copies that spread the first `width` bytes over `len`: how many are done, and how many to add.
fn doublings(width: usize, len: usize) -> impl Iterator<Item = (usize, usize)> {
    let done = std::iter::successors(Some(width), |done| done.checked_mul(2));
    done.take_while(move |&done| done < len).map(move |done| (done, done.min(len - done)))
}

/// Uses the driver alone, so that it works without a compiler.
///
/// # Safety
/// The range stays valid and free of other use until the work has run.
unsafe fn fill_on_gpu(launcher: &Launcher, to: usize, len: usize, value: &[u8]) -> Result<()> {
    let aligned = to.is_multiple_of(value.len());
    // SAFETY: the caller's promise; each step stays inside the range.
    unsafe {
        match *value {
            [a, b] if aligned => launcher.fill_u16(to, len / 2, u16::from_ne_bytes([a, b])),
            [a, b, c, d] if aligned => launcher.fill_u32(to, len / 4, u32::from_ne_bytes([a, b, c, d])),
            _ => {
                value.iter().zip(to..).try_for_each(|(&byte, at)| launcher.fill_bytes(at, 1, byte))?;
                doublings(value.len(), len).try_for_each(|(done, more)| launcher.copy(to, to + done, more))
            }
        }
    }
}
