//! A GPU's memory: the driver's stream-ordered pools, and pinned host memory.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::driver::{Driver, succeeded};
use super::sys::{self, CUmemPool_attribute as Attribute, CUresult};
use super::{Card, Gpu, Launcher};
use crate::Result;

/// The driver grows a pool by at least so many bytes at a time.
const LARGEST_SMALL: usize = 32 << 20;

/// Pools of our own, so that their settings do not touch other CUDA code in the process. Small blocks have the first, since one
/// that is cut from a large freed block keeps the driver from giving that back.
pub(super) struct Pool {
    both: [sys::CUmemoryPool; 2],
    /// What the two may keep together.
    limit: AtomicU64,
}

fn location(card: Card) -> sys::CUmemLocation {
    sys::CUmemLocation { type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE, id: card.handle }
}

impl Pool {
    pub fn new(card: Card) -> Result<Pool> {
        // SAFETY: zero bytes are valid properties: no handles for other processes, and no limit.
        let mut properties: sys::CUmemPoolProps = unsafe { std::mem::zeroed() };
        properties.allocType = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
        properties.location = location(card);
        let mut pool = Pool { both: [std::ptr::null_mut(); 2], limit: AtomicU64::default() };
        // SAFETY: valid properties, and a valid place for the result.
        pool.both.iter_mut().try_for_each(|own| unsafe { card.driver.cuMemPoolCreate(own, &properties) })?;
        // By default a pool returns its free memory at every wait, and has to map it again afterwards.
        pool.keep_at_most(card.driver, u64::MAX)?;
        Ok(pool)
    }

    fn keep_at_most(&self, driver: &Driver, mut bytes: u64) -> Result<()> {
        let which = Attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
        self.limit.store(bytes, Relaxed);
        // SAFETY: the pools are never destroyed, and this attribute is a 64-bit integer.
        let set = |&own| unsafe { driver.cuMemPoolSetAttribute(own, which, (&raw mut bytes).cast()) };
        Ok(self.both.iter().try_for_each(set)?)
    }

    /// Lets kernels on `card` use the pool's memory, present and future.
    pub fn open_to(&self, card: Card) -> Result<()> {
        let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        let access = sys::CUmemAccessDesc { location: location(card), flags };
        // SAFETY: the pools are never destroyed, and the list has one entry.
        Ok(self
            .both
            .iter()
            .try_for_each(|&own| unsafe { card.driver.cuMemPoolSetAccess(own, &access, 1) })?)
    }
}

impl Launcher {
    /// Memory that exists from this point of the stream; none if the GPU has too little.
    pub(crate) fn allocate(&self, len: usize) -> Result<Option<usize>> {
        let gpu = self.gpu();
        if let Some(address) = self.take_spare(len) {
            return Ok(Some(address));
        }
        if len > gpu.total_memory {
            return Ok(None);
        }
        let (_current, own) = (gpu.enter()?, usize::from(len > LARGEST_SMALL));
        // A pool cannot use what the other has cached, and the driver keeps only each by itself within the limit.
        if let Some(Pool { both, limit }) = &gpu.pool
            && let Some(limit) = Some(limit.load(Relaxed)).filter(|&limit| limit != u64::MAX)
            && gpu.reserved_bytes()?.is_some_and(|reserved| (reserved + len) as u64 > limit)
        {
            // SAFETY: the pools are never destroyed.
            unsafe { gpu.driver.cuMemPoolTrimTo(both[1 - own], 0) }?;
        }
        let attempt = || -> Result<Option<usize>> {
            let mut address = 0;
            // SAFETY: the pool and the stream are alive, and the result has a valid place.
            let result = unsafe {
                match &gpu.pool {
                    Some(pool) => {
                        gpu.driver.cuMemAllocFromPoolAsync(&mut address, len, pool.both[own], self.raw())
                    }
                    None => gpu.driver.cuMemAlloc_v2(&mut address, len),
                }
            };
            Ok(succeeded(result, CUresult::CUDA_ERROR_OUT_OF_MEMORY)?.then_some(address as usize))
        };
        if let Some(address) = attempt()? {
            return Ok(Some(address));
        }
        gpu.release_cached()?;
        let address = attempt()?;
        if address.is_none() {
            // A failed attempt leaves all the memory that it could get in the pool, starving other CUDA code.
            gpu.release_cached()?;
        }
        Ok(address)
    }

    /// # Safety
    /// `address` came from `allocate` on this GPU, and no work after this point of the stream uses it.
    pub(crate) unsafe fn free(&self, address: usize) {
        let Gpu { driver, pool, .. } = self.gpu();
        // SAFETY: the caller's promise; without a pool, that point has been reached before the free.
        self.gpu().release(|| unsafe {
            match pool {
                Some(_) => driver.cuMemFreeAsync(address as u64, self.raw()),
                None => {
                    driver.cuStreamSynchronize(self.raw()).and_then(|()| driver.cuMemFree_v2(address as u64))
                }
            }
        });
    }
}

impl Gpu {
    /// Waits for the frees that are still queued, and returns all free memory to the system.
    pub(crate) fn release_cached(&self) -> Result<()> {
        let Some(pool) = &self.pool else { return Ok(()) };
        self.free_spares(None);
        self.synchronize()?;
        // SAFETY: the pools are never destroyed.
        Ok(pool.both.iter().try_for_each(|&own| unsafe { self.driver.cuMemPoolTrimTo(own, 0) })?)
    }

    /// Makes each wait give back the free memory that takes a pool past `bytes`.
    pub(crate) fn keep_at_most(&self, bytes: usize) -> Result<()> {
        self.pool.as_ref().map_or(Ok(()), |pool| pool.keep_at_most(self.driver, bytes as u64))
    }

    /// The size of the pools, if there are any.
    pub(crate) fn reserved_bytes(&self) -> Result<Option<usize>> {
        let Some(pool) = &self.pool else { return Ok(None) };
        let mut sizes = [0u64; 2];
        let which = Attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT;
        for (&own, bytes) in pool.both.iter().zip(&mut sizes) {
            // SAFETY: this attribute is a 64-bit integer.
            unsafe { self.driver.cuMemPoolGetAttribute(own, which, std::ptr::from_mut(bytes).cast()) }?;
        }
        Ok(Some(sizes.iter().sum::<u64>() as usize))
    }

    pub(crate) fn free_bytes(&self) -> Result<usize> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: the context is current, and the results have valid places.
        self.visit(|| unsafe { self.driver.cuMemGetInfo_v2(&mut free, &mut total) })?;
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
