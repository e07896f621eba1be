//! How the host sees that a GPU is stuck in a collective, and how the GPU learns that one was aborted.
//!
//! A replayed graph runs no host code, so two tiny kernels around each collective keep count in pinned memory.
//!
//! NCCL does not notice when the ranks' calls differ, and may return wrong numbers. So each call has a signature `s`,
//! and the ranks first take the maximum of `[s, -s]`. That is done in place in a table of all signatures, which never
//! changes while they agree, so that streams and graphs share it without any order.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use sha2::{Digest, Sha256};

use super::{Collective, Message, OTHER_CONTENTS};
use crate::cuda::{Args, FAULT_SOURCE, FaultCode, FaultRecord, Gpu, Grid, Kernel, Launcher};
use crate::{Buffer, Error, Result, Stream, error};

const SIGNATURES: usize = 1 << 16;

pub(super) fn source() -> String {
    [FAULT_SOURCE, include_str!("watch.cu")].concat()
}

/// A hash that is the same in every process.
fn signature(Message { collective, len, tag, .. }: Message) -> usize {
    let digest = Sha256::digest(format!("{collective:?} {len} {tag}"));
    usize::from(u16::from_le_bytes([digest[0], digest[1]]))
}

/// The kernels' `Counts`.
#[repr(C)]
#[derive(Default)]
struct Counts {
    entered: AtomicU64,
    left: AtomicU64,
    operation: AtomicU64,
    failure: AtomicU64,
}

pub(super) struct Watch {
    /// Never freed, since a graph that writes it may outlive the communicator.
    counts: &'static Counts,
    begins: Kernel,
    ends: Kernel,
    /// Two i32 for each signature.
    signatures: Buffer,
    /// The error for calls that differ, by [`Collective::index`].
    mismatches: [FaultCode; Collective::NAMES.len()],
}

impl Watch {
    pub fn new(gpu: &'static Gpu) -> Result<Watch> {
        let (begins, ends) =
            (gpu.kernel(&source(), "collective_begins")?, gpu.kernel(&source(), "collective_ends")?);
        let address = gpu.allocate_pinned(size_of::<Counts>())?;
        let counts = address.ok_or_else(|| error!(OutOfMemory, "no pinned memory is left"))? as *mut Counts;
        // SAFETY: the block is aligned, large enough, and never freed.
        let counts = unsafe {
            counts.write(Counts::default());
            &*counts
        };
        let table = (0..SIGNATURES as i32).flat_map(|own| [own, -own]).flat_map(i32::to_ne_bytes);
        let stream = Stream::new(gpu.device())?;
        let signatures = Buffer::from_bytes(&stream, &Vec::from_iter(table))?;
        stream.synchronize()?;
        let mismatch = error!(
            Invalid,
            "the ranks' calls differ: another rank made another collective, or gave another size, type or parameter; {OTHER_CONTENTS}"
        );
        let mismatches = Collective::NAMES.map(|name| FaultCode::of(mismatch.clone().during(name)));
        Ok(Watch { counts, begins, ends, signatures, mismatches })
    }

    /// Queues what `call` queues between the two kernels. It gets the address of the message's signature.
    ///
    /// # Safety
    /// The stream of `fault` outlives the work.
    pub unsafe fn around(
        &self,
        stream: &Launcher,
        fault: FaultRecord,
        message @ Message { collective, .. }: Message,
        call: impl FnOnce(usize) -> Result<()>,
    ) -> Result<()> {
        let (grid, counts) = (Grid::linear(1, 1)?, std::ptr::from_ref(self.counts).expose_provenance());
        let signature = self.signatures.address() + 2 * size_of::<i32>() * signature(message);
        let (mut before, mut after) = (Args::new(), Args::new());
        before.address(counts).size(collective.index());
        after.address(counts).address(signature).words(fault.argument(self.mismatches[collective.index()]));
        // SAFETY: the arguments match the kernels, which touch only the counts, the signature and the error record.
        unsafe {
            stream.launch(self.begins, grid, &before)?;
            call(signature)?;
            stream.launch(self.ends, grid, &after)
        }
    }

    /// While the GPU is inside a collective: how many it has finished, and this one's name.
    pub fn running(&self) -> Option<(u64, &'static str)> {
        let left = self.counts.left.load(SeqCst);
        let is_inside = self.counts.entered.load(SeqCst) != left;
        let name = Collective::NAMES.get(self.counts.operation.load(SeqCst) as usize)?;
        is_inside.then_some((left, name))
    }

    /// Makes every collective that ends from now on raise `error` on its stream.
    pub fn set_failure(&self, error: Error) {
        self.counts.failure.store(FaultCode::of(error).word(), SeqCst);
    }
}
