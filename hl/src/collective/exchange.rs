//! Collectives between threads, without NCCL. Each rank publishes a copy of its bytes, and then builds its own
//! result from all the copies in the order of the ranks, so that all get the same bits.
//!
//! The threads wait only at the rendezvous. Their streams wait for the copies, through events.

use half::{bf16, f16};

use super::rendezvous::{Contribution, Member};
use super::{Collective, Message, Number, Reduction};
use crate::cuda::{Args, Grid};
use crate::{Access, Buffer, Device, Result, Stream};

pub(super) const SOURCE: &str = include_str!("combine.cu");

/// How many copies of a message a rank holds at most: this one, the last one until the slowest rank has read it, and on a GPU
/// one of another GPU's.
pub(super) fn copies(device: Device) -> usize {
    2 + usize::from(device.is_cuda())
}

/// # Safety
/// The message's ranges are valid and aligned, and `access` names their buffers.
pub(super) unsafe fn run(
    &Member { rank, ranks, ref rendezvous, limit, .. }: &Member,
    stream: &Stream,
    access: Access<'_>,
    Message { collective, from, len, to, tag }: Message,
) -> Result<()> {
    // SAFETY: the copy fills it. In a broadcast, only the root's is read.
    let bytes = unsafe { Buffer::uninit(stream, len) }?;
    if !matches!(collective, Collective::Broadcast(root) if root != rank) {
        let reads = [access.reads, access.writes].concat();
        // SAFETY: the caller's promise, and the new buffer has `len` bytes.
        unsafe { stream.transfer(Access { reads: &reads, writes: &[&bytes] }, from, bytes.address(), len) }?;
        bytes.written_by(stream, stream.now(), &stream.mark()?);
    }
    let given = rendezvous.arrive_and_wait(rank, Contribution { collective, bytes, tag }, limit)?;
    // Simulated ranks give what the one real rank does.
    let parts = Vec::from_iter(given.iter().cycle().take(ranks));

    let copy = |part: &Contribution, start: usize, to: usize, len: usize| {
        let access = Access { reads: &[&part.bytes], writes: access.writes };
        // SAFETY: all contributions have one size, and each use below stays within it and within the result.
        unsafe { stream.transfer(access, part.bytes.address() + start, to, len) }
    };
    let (number, how, start, len) = match collective {
        Collective::Broadcast(root) => return copy(parts[root], 0, to, len),
        Collective::AllGather => {
            return parts.iter().enumerate().try_for_each(|(rank, part)| copy(part, 0, to + rank * len, len));
        }
        Collective::AllToAll => {
            let len = len / parts.len();
            return parts
                .iter()
                .enumerate()
                .try_for_each(|(peer, part)| copy(part, rank * len, to + peer * len, len));
        }
        Collective::AllReduce(number, how) => (number, how, 0, len),
        Collective::ReduceScatter(number, how) => {
            (number, how, rank * (len / parts.len()), len / parts.len())
        }
    };
    copy(parts[0], start, to, len)?;
    for part in &parts[1..] {
        let nearby;
        let (source, start) = if stream.gpu().is_some() && part.bytes.device() != stream.device() {
            // SAFETY: the copy fills it.
            nearby = unsafe { Buffer::uninit(stream, len) }?;
            stream.copy(&part.bytes, start..start + len, &nearby, 0)?;
            (&nearby, 0)
        } else {
            (&part.bytes, start)
        };
        let reduce = Reduce { number, how, to, from: source.address() + start, count: len / number.size() };
        // SAFETY: as for the copies.
        unsafe { reduce.queue(stream, Access { reads: &[source], writes: access.writes }) }?;
    }
    Ok(())
}

/// Combines `count` elements at `from` into those at `to`.
#[derive(Clone, Copy)]
struct Reduce {
    number: Number,
    how: Reduction,
    to: usize,
    from: usize,
    count: usize,
}

impl Reduce {
    /// # Safety
    /// Both ranges are valid, aligned and apart, and `access` names their buffers.
    unsafe fn queue(self, stream: &Stream, access: Access<'_>) -> Result<()> {
        let Some(gpu) = stream.gpu() else {
            // SAFETY: the caller's promise.
            return stream.launch_cpu(access, true, move |_| unsafe {
                match self.number {
                    Number::F32 => self.on_cpu(|a, b| a + b, f32::max, f32::min),
                    Number::I32 => self.on_cpu(i32::wrapping_add, i32::max, i32::min),
                    Number::I64 => self.on_cpu(i64::wrapping_add, i64::max, i64::min),
                    Number::F16 => self.on_cpu(|a, b| a + b, f16::max, f16::min),
                    Number::Bf16 => self.on_cpu(|a, b| a + b, bf16::max, bf16::min),
                    Number::U8 => self.on_cpu(u8::wrapping_add, u8::max, u8::min),
                    Number::I8 => self.on_cpu(i8::wrapping_add, i8::max, i8::min),
                }
            });
        };
        let kernel = gpu.kernel(SOURCE, &format!("combine_{:?}", self.number).to_lowercase())?;
        let (grid, mut args) = (Grid::linear(self.count.div_ceil(256).min(4096), 256)?, Args::new());
        args.address(self.to).address(self.from).size(self.count).size(self.how as usize);
        // SAFETY: the arguments match the kernel; the rest is the caller's promise.
        stream.launch_cuda(access, |launcher| unsafe { launcher.launch(kernel, grid, &args) })
    }

    /// # Safety
    /// Both ranges hold `T`s that nothing else uses.
    unsafe fn on_cpu<T: Copy>(
        self,
        sum: impl Fn(T, T) -> T,
        max: impl Fn(T, T) -> T,
        min: impl Fn(T, T) -> T,
    ) {
        // SAFETY: the caller's promise.
        let pairs = unsafe {
            let to = std::slice::from_raw_parts_mut(self.to as *mut T, self.count);
            to.iter_mut().zip(std::slice::from_raw_parts(self.from as *const T, self.count))
        };
        match self.how {
            Reduction::Sum => pairs.for_each(|(to, &from)| *to = sum(*to, from)),
            Reduction::Max => pairs.for_each(|(to, &from)| *to = max(*to, from)),
            Reduction::Min => pairs.for_each(|(to, &from)| *to = min(*to, from)),
        }
    }
}
