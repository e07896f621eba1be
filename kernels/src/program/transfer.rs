//! Moves a program's inputs into its arena, and its results out, several in each launch.

use hotloop_hl::cuda::{Args, CaptureStreams, Graph, Grid, Kernel, KernelNode, Launcher};
use hotloop_hl::{Result, Stream};

use crate::cuda::{self, Compiler, THREADS};

const PER_LAUNCH: usize = 6;

#[derive(Clone, Copy)]
pub(super) enum Source {
    Address(usize),
    Word(u64),
}

/// A copy to an aligned address.
#[derive(Clone, Copy)]
pub(super) struct Transfer {
    pub from: Source,
    pub to: usize,
    pub len: usize,
}

impl Transfer {
    /// # Safety
    /// Both ranges are valid host memory that nothing else uses, and do not overlap.
    pub unsafe fn run_on_cpu(&self) {
        // SAFETY: the caller's promise.
        unsafe {
            match self.from {
                Source::Address(from) => {
                    std::ptr::copy_nonoverlapping(from as *const u8, self.to as *mut u8, self.len)
                }
                Source::Word(word) => (self.to as *mut u64).write(word),
            }
        }
    }
}

pub(super) fn kernel(compiler: &Compiler) -> Result<Kernel> {
    compiler.pdl_kernel(
        &cuda::Source::new().constant("COUNT", PER_LAUNCH).text(include_str!("transfer.cu")),
        "transfer",
    )
}

/// The kernel, on a GPU.
#[derive(Clone, Copy)]
pub(super) struct Transfers(Kernel);

impl Transfers {
    pub fn new(stream: &Stream) -> Result<Self> {
        Compiler::for_stream(stream).map_or(Ok(Kernel::UNLOADED), |compiler| kernel(&compiler)).map(Self)
    }

    /// # Safety
    /// All ranges stay valid and free of other use until the work has run, and do not overlap.
    pub unsafe fn launch(self, stream: &Launcher, transfers: &[Transfer]) -> Result<()> {
        // SAFETY: the argument matches the kernel; the rest is the caller's promise.
        transfers
            .chunks(PER_LAUNCH)
            .map(launch_of)
            .try_for_each(|(grid, args)| unsafe { stream.launch(self.0, grid, &args) })
    }

    /// Captures launches for `count` transfers on `stream`. They copy nothing yet.
    pub fn capture(self, streams: &CaptureStreams, stream: usize, count: usize) -> Result<Vec<KernelNode>> {
        let ((grid, args), mut nodes) = (launch_of(&[]), Vec::new());
        for _ in 0..count.div_ceil(PER_LAUNCH) {
            // SAFETY: the argument matches the kernel, and names no memory.
            unsafe { streams.launcher(stream).launch(self.0, grid, &args) }?;
            nodes.push(streams.latest_kernel(stream)?);
        }
        Ok(nodes)
    }

    /// Makes the captured `nodes` carry out `transfers` in the graph's next replay.
    ///
    /// # Safety
    /// The nodes are the graph's, from [`capture`](Self::capture) for as many transfers.
    pub unsafe fn aim(self, graph: &mut Graph, nodes: &[KernelNode], transfers: &[Transfer]) -> Result<()> {
        let mut launches = nodes.iter().zip(transfers.chunks(PER_LAUNCH).map(launch_of));
        // SAFETY: the argument matches the kernel; the rest is the caller's promise.
        launches.try_for_each(|(&node, (grid, args))| unsafe { graph.change(node, self.0, grid, &args) })
    }
}

fn launch_of(group: &[Transfer]) -> (Grid, Args) {
    let mut words = [[0; 3]; PER_LAUNCH];
    for (words, &Transfer { from, to, len }) in words.iter_mut().zip(group) {
        *words = match from {
            Source::Address(from) => [from as u64, to as u64, len as u64],
            Source::Word(word) => [word, to as u64, u64::MAX],
        };
    }
    let longest = group.iter().map(|transfer| transfer.len).max().unwrap_or(0);
    let blocks =
        [longest.div_ceil(16 * THREADS).clamp(1, 1024), group.len().max(1), 1].map(|count| count as u32);
    let mut args = Args::new();
    args.words(words.into_iter().flatten());
    (Grid { blocks, threads: [THREADS as u32, 1, 1], shared_bytes: 0 }, args)
}
