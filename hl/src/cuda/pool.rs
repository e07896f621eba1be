//! A GPU's memory: the driver's stream-ordered pool, and pinned host memory.

use cudarc::driver::sys::{self, CUmemPool_attribute as Attribute, CUresult};

use super::driver::{Driver, succeeded};
use super::{Gpu, Launcher};
use crate::Result;

/// A pool of our own, so that its settings do not touch other CUDA code in the process.
pub(super) struct Pool(sys::CUmemoryPool);

impl Pool {
    pub fn new(driver: &Driver, device: sys::CUdevice) -> Result<Pool> {
        let properties = sys::CUmemPoolProps {
            allocType: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
            handleTypes: sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_NONE,
            location: sys::CUmemLocation {
                type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE,
                id: device,
            },
            win32SecurityAttributes: std::ptr::null_mut(),
            maxSize: 0,
            usage: 0,
            reserved: [0; 54],
        };
        let mut pool = std::ptr::null_mut();
        // By default a pool returns its free memory at every wait, and has to map it again afterwards.
        let mut keep = u64::MAX;
        // SAFETY: valid properties and places; this attribute is a 64-bit integer.
        unsafe {
            driver.cuMemPoolCreate(&mut pool, &properties)?;
            driver.cuMemPoolSetAttribute(
                pool,
                Attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD,
                (&raw mut keep).cast(),
            )?;
        }
        Ok(Pool(pool))
    }
}

impl Launcher {
    /// Memory that exists from this point of the stream; none if the GPU has too little.
    pub(crate) fn allocate(&self, len: usize) -> Result<Option<usize>> {
        let gpu = self.gpu();
        let _current = gpu.enter()?;
        let attempt = || -> Result<Option<usize>> {
            let mut address = 0;
            // SAFETY: the pool and the stream are alive, and the result has a valid place.
            let result =
                unsafe { gpu.driver.cuMemAllocFromPoolAsync(&mut address, len, gpu.pool.0, self.raw()) };
            Ok(succeeded(result, CUresult::CUDA_ERROR_OUT_OF_MEMORY)?.then_some(address as usize))
        };
        if let Some(address) = attempt()? {
            return Ok(Some(address));
        }
        gpu.release_cached()?;
        attempt()
    }

    /// # Safety
    /// `address` came from `allocate` on this GPU, and no work after this point of the stream uses it.
    pub(crate) unsafe fn free(&self, address: usize) {
        // SAFETY: the caller's promise.
        self.gpu().release(|| unsafe { self.gpu().driver.cuMemFreeAsync(address as u64, self.raw()) });
    }
}

impl Gpu {
    /// Waits for the frees that are still queued, and returns all free memory to the system.
    pub(crate) fn release_cached(&self) -> Result<()> {
        self.synchronize()?;
        // SAFETY: the pool is never destroyed.
        Ok(unsafe { self.driver.cuMemPoolTrimTo(self.pool.0, 0) }?)
    }

    pub(crate) fn reserved_bytes(&self) -> Result<usize> {
        let mut bytes = 0u64;
        let which = Attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT;
        // SAFETY: this attribute is a 64-bit integer.
        unsafe { self.driver.cuMemPoolGetAttribute(self.pool.0, which, (&raw mut bytes).cast()) }?;
        Ok(bytes as usize)
    }

    pub(crate) fn free_bytes(&self) -> Result<usize> {
        let _current = self.enter()?;
        let (mut free, mut total) = (0, 0);
        // SAFETY: the context is current, and the results have valid places.
        unsafe { self.driver.cuMemGetInfo_v2(&mut free, &mut total) }?;
        Ok(free)
    }

    /// Pinned host memory that every GPU can address; none if the host has too little.
    pub(crate) fn allocate_pinned(&self, len: usize) -> Result<Option<usize>> {
        let _current = self.enter()?;
        let mut address = std::ptr::null_mut();
        let flags = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
        // SAFETY: the context is current, and the result has a valid place.
        let result = unsafe { self.driver.cuMemHostAlloc(&mut address, len, flags) };
        Ok(succeeded(result, CUresult::CUDA_ERROR_OUT_OF_MEMORY)?.then(|| address.expose_provenance()))
    }

    /// # Safety
    /// `address` came from `allocate_pinned`, and nothing uses it any more.
    pub(crate) unsafe fn free_pinned(&self, address: usize) {
        // SAFETY: the caller's promise.
        self.release(|| unsafe { self.driver.cuMemFreeHost(address as *mut _) });
    }
}
