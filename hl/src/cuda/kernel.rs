//! Loading compiled kernels, and launching them.

use std::collections::HashMap;
use std::ffi::{CString, c_void};
use std::sync::Arc;

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::sys::{
    CUfunction, CUfunction_attribute, CUlaunchAttribute, CUlaunchAttributeID, CUlaunchConfig, CUmodule,
    CUresult,
};
use super::{Gpu, Launcher, compile};
use crate::trace::{self, Cause};
use crate::{Result, error};

/// A function loaded on one GPU. It stays loaded until the process ends.
#[derive(Clone, Copy, Debug)]
pub struct Kernel {
    pub(super) function: CUfunction,
    uses_pdl: bool,
}

// SAFETY: the driver's functions may be launched from any thread.
unsafe impl Send for Kernel {}
// SAFETY: as above.
unsafe impl Sync for Kernel {}

impl Kernel {
    /// Stands for a kernel that was compiled for an absent GPU. Launching it is an error.
    pub const UNLOADED: Kernel = Kernel { function: std::ptr::null_mut(), uses_pdl: false };

    /// Programmatic dependent launch (PDL), for a kernel that executes `griddepcontrol.wait` before it touches memory:
    /// lets a graph start it while the kernel before it still runs, on GPUs and drivers that can.
    #[must_use]
    pub fn with_pdl(self) -> Kernel {
        Kernel { uses_pdl: true, ..self }
    }
}

/// The address of the module of each source. Each has a lock of its own, so that different sources
/// compile at the same time.
#[derive(Default)]
pub(super) struct Modules(Mutex<HashMap<String, Arc<Mutex<Option<usize>>>>>);

impl Gpu {
    /// The `extern "C"` kernel called `name` in `source`, which is compiled once and cached on disk.
    pub fn kernel(&self, source: &str, name: &str) -> Result<Kernel> {
        let known = self.modules.0.lock().get(source).cloned();
        let slot =
            known.unwrap_or_else(|| self.modules.0.lock().entry(source.to_owned()).or_default().clone());
        let mut slot = slot.lock();
        let _current = self.enter()?;
        let module = match *slot {
            Some(module) => module,
            None => {
                let _wait = trace::wait(Cause::Compiling);
                let image = compile(source, self.target().architecture)?;
                let mut module = std::ptr::null_mut();
                // SAFETY: the image is a whole CUBIN: fresh, or matched against its checksum.
                unsafe { self.driver.cuModuleLoadData(&mut module, image.as_ptr().cast()) }?;
                *slot.insert(module.expose_provenance())
            }
        };
        let missing = || error!(Invalid, "the CUDA source has no `extern \"C\"` kernel called {name:?}");
        let symbol = CString::new(name).map_err(|_| missing())?;
        let mut function = std::ptr::null_mut();
        // SAFETY: the module is never unloaded, and the name is a C string.
        let found =
            unsafe { self.driver.cuModuleGetFunction(&mut function, module as CUmodule, symbol.as_ptr()) };
        let found = super::driver::succeeded(found, CUresult::CUDA_ERROR_NOT_FOUND)?;
        if found { Ok(Kernel { function, uses_pdl: false }) } else { Err(missing()) }
    }

    /// Lets `kernel` ask for up to `bytes` of dynamic shared memory, past the default 48 KiB.
    pub fn allow_shared_memory(&self, kernel: Kernel, bytes: u32) -> Result<()> {
        self.set_attribute(
            kernel,
            CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
            bytes,
        )
    }

    /// Lets `kernel` have clusters of more than 8 blocks, which not every GPU can run.
    #[doc(hidden)]
    pub fn allow_large_clusters(&self, kernel: Kernel) -> Result<()> {
        self.set_attribute(
            kernel,
            CUfunction_attribute::CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED,
            1,
        )
    }

    fn set_attribute(&self, kernel: Kernel, which: CUfunction_attribute, value: u32) -> Result<()> {
        let _current = self.enter()?;
        // SAFETY: the function is loaded or null, which the driver refuses.
        Ok(unsafe { self.driver.cuFuncSetAttribute(kernel.function, which, value as i32) }?)
    }
}

/// The size of a launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grid {
    /// Blocks on each axis. Only the first may pass 65,535.
    pub blocks: [u32; 3],
    /// Threads of a block on each axis.
    pub threads: [u32; 3],
    /// Dynamic shared memory of a block.
    pub shared_bytes: u32,
}

impl Grid {
    /// `blocks` blocks of `threads` threads, on one axis.
    pub fn linear(blocks: usize, threads: u32) -> Result<Grid> {
        let blocks =
            i32::try_from(blocks).map_err(|_| error!(Invalid, "{blocks} blocks do not fit in one launch"))?;
        Ok(Grid { blocks: [blocks as u32, 1, 1], threads: [threads, 1, 1], shared_bytes: 0 })
    }
}

/// The arguments of a launch, in the order of the kernel's parameters.
#[derive(Clone, Debug, Default)]
pub struct Args {
    words: SmallVec<[u64; 24]>,
    starts: SmallVec<[u32; 12]>,
}

impl Args {
    /// No arguments yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Appends a structure or an array, given as its 64-bit words.
    #[inline]
    pub fn words(&mut self, words: impl IntoIterator<Item = u64>) -> &mut Self {
        self.starts.push(self.words.len() as u32);
        self.words.extend(words);
        self
    }

    /// As [`words`](Self::words), from a slice, which is faster. Returns the appended words, for patching.
    #[inline]
    pub fn structure(&mut self, words: &[u64]) -> &mut [u64] {
        let start = self.words.len();
        self.starts.push(start as u32);
        self.words.extend_from_slice(words);
        &mut self.words[start..]
    }

    /// The driver reads as many bytes as each parameter has: the low ones, on these little-endian hosts.
    #[inline]
    pub(super) fn pointers(&self) -> SmallVec<[*mut c_void; 12]> {
        let (words, mut pointers) = (self.words.as_ptr().cast_mut(), SmallVec::new());
        self.starts.iter().for_each(|&start| pointers.push(words.wrapping_add(start as usize).cast()));
        pointers
    }

    /// Appends a pointer.
    pub fn address(&mut self, address: usize) -> &mut Self {
        self.words([address as u64])
    }

    /// Appends a size or an index, for an integer parameter of any width that holds it.
    pub fn size(&mut self, value: usize) -> &mut Self {
        self.words([value as u64])
    }

    /// Appends a signed integer, for a parameter of any width that holds it.
    pub fn int(&mut self, value: i64) -> &mut Self {
        self.words([value as u64])
    }

    /// Appends a `float`.
    pub fn float(&mut self, value: f32) -> &mut Self {
        self.words([u64::from(value.to_bits())])
    }
}

impl Launcher {
    /// Queues `kernel`. A grid with no blocks does nothing.
    ///
    /// # Safety
    /// The arguments match the kernel's parameters, and the memory that it uses stays valid, and
    /// free of other use, until it has run.
    #[inline]
    #[doc(hidden)]
    pub unsafe fn launch(&self, kernel: Kernel, grid: Grid, args: &Args) -> Result<()> {
        let Grid { blocks: [x, y, z], threads: [tx, ty, tz], shared_bytes } = grid;
        if x == 0 || y == 0 || z == 0 {
            return Ok(());
        }
        let mut pointers = args.pointers();
        let (parameters, extra) = (pointers.as_mut_ptr(), std::ptr::null_mut());
        let driver = self.gpu().driver;
        if kernel.uses_pdl && self.allows_pdl() {
            // SAFETY: zero bytes are a valid attribute.
            let mut attribute: CUlaunchAttribute = unsafe { std::mem::zeroed() };
            attribute.id = CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
            attribute.value.programmaticStreamSerializationAllowed = 1;
            #[rustfmt::skip]
            let config = CUlaunchConfig {
                gridDimX: x, gridDimY: y, gridDimZ: z, blockDimX: tx, blockDimY: ty, blockDimZ: tz,
                sharedMemBytes: shared_bytes, hStream: self.raw(), attrs: &mut attribute, numAttrs: 1,
            };
            // SAFETY: as below.
            return Ok(unsafe { driver.cuLaunchKernelEx(&config, kernel.function, parameters, extra) }?);
        }
        // SAFETY: the caller's promise; the driver copies the arguments before it returns.
        Ok(unsafe {
            driver.cuLaunchKernel(
                kernel.function,
                x,
                y,
                z,
                tx,
                ty,
                tz,
                shared_bytes,
                self.raw(),
                parameters,
                extra,
            )
        }?)
    }
}
