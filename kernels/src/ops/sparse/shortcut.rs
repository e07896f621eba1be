//! Packing with a kernel of our own, since the library's is far slower than memory and training packs at every step.
//!
//! The packed form is not documented. So the kernel is used only where it gives the library's very bytes for a sample.

use hotloop_hl::cuda::{Gpu, Kernel, Launcher};
use hotloop_hl::{Access, Buffer, Device, Result, Stream, error};

use super::Packing;
use super::library::Handle;
use crate::DType;
use crate::cache::{Cache, or_refusal};
use crate::cuda::{self, Compiler, Source, grid_of};

/// Rows and columns are multiples of this, as the sample's are.
const MULTIPLE: usize = 128;
const SAMPLE: [usize; 3] = [1, 3 * MULTIPLE, 5 * MULTIPLE];

/// Whether the kernel can stand in for the library's `packing`.
pub(super) fn fits(gpu: &'static Gpu, packing: &Packing) -> Result<bool> {
    static KNOWN: Cache<(Device, DType), bool> = Cache::new("trials of packing", usize::MAX);
    let (dtype, [_, rows, columns]) = (packing.dtype, packing.shape);
    let is_whole = rows.is_multiple_of(MULTIPLE) && columns.is_multiple_of(MULTIPLE);
    let is_alike = dtype.size() == 2 && is_whole && packing.bytes == rows * columns / 8 * 9;
    let try_out = || {
        let agrees = agrees(gpu, dtype);
        log::debug!("whether our packing of {dtype} is cuSPARSELt's: {agrees:?}");
        Ok(or_refusal(gpu.device(), agrees)?.unwrap_or(false))
    };
    Ok(is_alike && KNOWN.get((gpu.device(), dtype), try_out)?)
}

pub(super) fn kernel(compiler: &Compiler, transposed: bool) -> Result<Kernel> {
    compiler
        .kernel(&Source::new().constant("IS_TRANSPOSED", transposed).text(include_str!("pack.cu")), "pack")
}

/// # Safety
/// The packing [`fits`], and the addresses hold the dense matrices and the packed ones.
pub(super) unsafe fn launch(
    kernel: Kernel,
    packing: &Packing,
    stream: &Launcher,
    [from, to]: [usize; 2],
) -> Result<()> {
    let [batch, rows, columns] = packing.shape;
    let grid = grid_of(rows * columns / 16)?;
    (0..batch).try_for_each(|item| {
        let words = [from + item * rows * columns * 2, to + item * packing.bytes, rows, columns];
        // SAFETY: the arguments match the kernel; the rest is the caller's promise.
        unsafe { cuda::launch(stream, kernel, grid, &[&words]) }
    })
}

/// Packs a matrix that has every pattern of a group both ways, and compares the bytes.
fn agrees(gpu: &'static Gpu, dtype: DType) -> Result<bool> {
    const PATTERNS: [u8; 11] = [0, 1, 2, 3, 4, 5, 6, 8, 9, 10, 12];
    let (stream, handle) = (Stream::new(gpu.device())?, Handle::of(gpu)?);
    let compiler =
        Compiler::for_stream(&stream).ok_or_else(|| error!(Invalid, "the stream is not a GPU's"))?;
    let (packing, kernel) =
        (Packing::of_library(gpu, (dtype, None), SAMPLE, false)?, kernel(&compiler, false)?);
    let element = |at: usize| {
        let pattern =
            PATTERNS[((at as u64 / 4).pow(3).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 40) as usize % 11];
        if pattern >> (at % 4) & 1 == 0 { [0; 2] } else { (0x3000 + (at % 4093) as u16).to_le_bytes() }
    };
    let dense = Buffer::from_bytes(&stream, &Vec::from_iter((0..SAMPLE.iter().product()).flat_map(element)))?;
    // Room for the kernel's bytes, even if the library has fewer.
    let half = packing.bytes.max(dense.len());
    let (both, workspace) = (Buffer::zeroed(&stream, 2 * half)?, Buffer::zeroed(&stream, packing.workspace)?);
    stream.launch_cuda(Access { reads: &[&dense], writes: &[&both, &workspace] }, |launcher| {
        let _turn = handle.turn.lock();
        let matrix = packing.layout().describe(handle)?;
        // SAFETY: the buffers have room for both.
        unsafe {
            packing.launch(
                handle,
                &matrix,
                launcher,
                [dense.address(), both.address(), workspace.address()],
            )?;
            launch(kernel, &packing, launcher, [dense.address(), both.address() + half])
        }
    })?;
    let mut bytes = vec![0; 2 * half];
    stream.read(&both, 0, &mut bytes)?;
    Ok(bytes[..half] == bytes[half..])
}
