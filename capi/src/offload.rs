//! Matmuls of host matrices, on a device when that pays.

use std::mem::MaybeUninit;

use hotloop::{DType, Device, Offload, Result, Tensor};
use hotloop_hl::{ensure, error};

use crate::device::device_at;
use crate::status::{Status, answer, call};

/// Whether the device has the libraries and the memory to multiply float matrices of m x k and k x n.
#[unsafe(no_mangle)]
pub extern "C" fn hotloop_offload_can_run(
    device: i32,
    m: usize,
    k: usize,
    n: usize,
    can: Option<&mut MaybeUninit<bool>>,
) -> Status {
    answer(can, || Offload::to(device_at(device)?).can_run([m, k, n], DType::F32))
}

/// Whether m, k and n are all 32 or more, and the device can run the matmul.
#[unsafe(no_mangle)]
pub extern "C" fn hotloop_offload_is_worthwhile(
    device: i32,
    m: usize,
    k: usize,
    n: usize,
    worthwhile: Option<&mut MaybeUninit<bool>>,
) -> Status {
    answer(worthwhile, || Offload::to(device_at(device)?).is_worthwhile([m, k, n], DType::F32))
}

/// The bytes of a matrix, which may be null only if it is empty.
fn size_of_matrix(matrix: *const f32, [rows, columns]: [usize; 2]) -> Result<usize> {
    let len = rows.checked_mul(columns).filter(|&len| len <= isize::MAX as usize / size_of::<f32>());
    let len = len.ok_or_else(|| error!(Invalid, "a matrix of {rows} x {columns} cannot exist"))?;
    ensure!(len == 0 || !matrix.is_null(), "a matrix of {rows} x {columns} is null");
    Ok(len * size_of::<f32>())
}

/// # Safety
/// `matrix` is null, or host memory of that shape.
unsafe fn host_tensor(matrix: *const f32, shape: [usize; 2]) -> Result<Tensor> {
    let size = size_of_matrix(matrix, shape)?;
    // SAFETY: the caller's promise, and the pointer is not null.
    let bytes = if size == 0 { &[] } else { unsafe { std::slice::from_raw_parts(matrix.cast(), size) } };
    Tensor::from_bytes(bytes, DType::F32, shape, Device::CPU)
}

/// Sets `product` (m x n) to `left` (m x k) times `right` (k x n): on the device if that is worthwhile, and
/// otherwise on the CPU. The call waits for the result.
///
/// # Safety
/// All three are dense, row-major matrices of those sizes in host memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hotloop_offload_matmul(
    device: i32,
    m: usize,
    k: usize,
    n: usize,
    left: *const f32,
    right: *const f32,
    product: *mut f32,
) -> Status {
    call(|| {
        let (offload, size) = (Offload::to(device_at(device)?), size_of_matrix(product, [m, n])?);
        // SAFETY: the caller's promise; the result has `size` bytes, and `product` is not null unless that is 0.
        unsafe {
            let bytes =
                offload.matmul(&host_tensor(left, [m, k])?, &host_tensor(right, [k, n])?)?.to_bytes()?;
            product.cast::<u8>().copy_from_nonoverlapping(bytes.as_ptr(), size);
        }
        Ok(())
    })
}
