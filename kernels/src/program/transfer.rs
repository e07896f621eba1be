//! Moves a program's inputs into its arena, and its results out, several in each launch.

use hotloop_hl::cuda::{Args, Grid, Kernel, Launcher};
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
    compiler.kernel(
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
        transfers.chunks(PER_LAUNCH).try_for_each(|group| {
            let mut words = [[0; 3]; PER_LAUNCH];
            for (words, &Transfer { from, to, len }) in words.iter_mut().zip(group) {
                *words = match from {
                    Source::Address(from) => [from as u64, to as u64, len as u64],
                    Source::Word(word) => [word, to as u64, u64::MAX],
                };
            }
            let longest = group.iter().map(|transfer| transfer.len).max().unwrap_or(0);
            let mut grid = Grid::linear(longest.div_ceil(16 * THREADS).min(1024), THREADS as u32)?;
            grid.blocks[1] = group.len() as u32;
            let mut args = Args::new();
            args.words(words.into_iter().flatten());
            // SAFETY: the argument matches the kernel; the rest is the caller's promise.
            unsafe { stream.launch(self.0, grid, &args) }
        })
    }
}
