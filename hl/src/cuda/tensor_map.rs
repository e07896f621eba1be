//! Descriptors for Hopper's Tensor Memory Accelerator (TMA).

use super::Gpu;
use super::sys::CUtensorMap;
use super::sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT16;
use super::sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE;
use super::sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE;
use super::sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
use super::sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B;
use crate::Result;

/// A tensor of 16-bit elements, which is moved in boxes of 64 columns with the 128-byte swizzle. Loads give zeros outside it.
#[derive(Clone, Copy, Debug)]
pub struct TensorMap {
    /// Innermost first.
    pub sizes: [u64; 4],
    /// The bytes between neighbours on each axis but the innermost: multiples of 16.
    pub strides: [u64; 3],
    /// A box's length on the second axis.
    pub rows: u32,
    /// Its length on the third.
    pub planes: u32,
}

impl TensorMap {
    /// The descriptor for such a tensor at `address`, a multiple of 16. Nothing is read there.
    pub fn encode(&self, gpu: &Gpu, address: usize) -> Result<[u64; 16]> {
        let (mut encoded, sizes_of_box, steps) =
            (CUtensorMap { opaque: [0; 16] }, [64, self.rows, self.planes, 1], [1; 4]);
        // SAFETY: a valid place for the result, and each array has its length for four axes.
        unsafe {
            gpu.driver.cuTensorMapEncodeTiled(
                &mut encoded,
                CU_TENSOR_MAP_DATA_TYPE_UINT16,
                4,
                address as *mut _,
                self.sizes.as_ptr(),
                self.strides.as_ptr(),
                sizes_of_box.as_ptr(),
                steps.as_ptr(),
                CU_TENSOR_MAP_INTERLEAVE_NONE,
                CU_TENSOR_MAP_SWIZZLE_128B,
                CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        }?;
        Ok(encoded.opaque)
    }
}
