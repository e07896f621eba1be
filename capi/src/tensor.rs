//! Making and describing tensors.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::sync::Arc;

use hotloop::{DType, Result, Tensor, View};
use hotloop_hl::{ensure, error};

use crate::arguments::array;
use crate::device::index_of;
use crate::handle::Handles;
use crate::status::{Status, answer, call_for, place_for};
use crate::worker::placed;

/// An array of numbers on one device. Operations make new tensors, and never change one.
pub struct TensorHandle;

/// The type float.
pub const HOTLOOP_F32: i32 = 1;
/// IEEE half precision.
pub const HOTLOOP_F16: i32 = 2;
/// The upper half of a float.
pub const HOTLOOP_BF16: i32 = 3;
/// The type int64_t, that of labels and indices.
pub const HOTLOOP_I64: i32 = 4;
/// The type int32_t.
pub const HOTLOOP_I32: i32 = 5;
/// The type int8_t.
pub const HOTLOOP_I8: i32 = 6;
/// The type uint16_t.
pub const HOTLOOP_U16: i32 = 7;
/// The type uint8_t.
pub const HOTLOOP_U8: i32 = 8;
/// One byte that is 0 or 1.
pub const HOTLOOP_BOOL: i32 = 9;

const DTYPES: [(i32, DType); 9] = [
    (HOTLOOP_F32, DType::F32),
    (HOTLOOP_F16, DType::F16),
    (HOTLOOP_BF16, DType::Bf16),
    (HOTLOOP_I64, DType::I64),
    (HOTLOOP_I32, DType::I32),
    (HOTLOOP_I8, DType::I8),
    (HOTLOOP_U16, DType::U16),
    (HOTLOOP_U8, DType::U8),
    (HOTLOOP_BOOL, DType::Bool),
];

/// What hotloop_tensor_describe tells. The arrays last as long as the handle.
#[repr(C)]
pub struct TensorInfo {
    /// The first index of its device in the table; -1 if the table does not list it.
    pub device: i32,
    /// The type of its elements, such as HOTLOOP_F32.
    pub dtype: i32,
    /// The number of axes.
    pub rank: usize,
    /// The size of each axis, outermost first.
    pub shape: *const usize,
    /// The elements between neighbours on each axis.
    pub strides: *const usize,
}

/// Each is boxed, so that its shape keeps its address.
pub static TENSORS: Handles<TensorHandle, Arc<Tensor>> = Handles::new("tensor");

/// Where a function puts the tensor that it makes.
pub fn tensor_answer<B: FnOnce() -> Result<Tensor>>(
    place: Option<&mut MaybeUninit<*mut TensorHandle>>,
    body: B,
) -> Status {
    call_for::<B>(|| {
        place_for(place)?.write(handle_of(placed().and_then(|_| body())?));
        Ok(())
    })
}

pub fn handle_of(tensor: Tensor) -> *mut TensorHandle {
    TENSORS.insert_temporary(Arc::new(tensor))
}

/// # Safety
/// As for [`array`].
pub unsafe fn tensors(first: *const *mut TensorHandle, count: usize) -> Result<Vec<Tensor>> {
    // SAFETY: the caller's promise.
    let handles = unsafe { array(first, count, "the tensors") }?;
    handles.iter().map(|&handle| TENSORS.get(handle).map(Arc::unwrap_or_clone)).collect()
}

pub fn dtype_of(code: i32) -> Result<DType> {
    let found = DTYPES.iter().find(|(own, _)| *own == code);
    found.map(|(_, dtype)| *dtype).ok_or_else(|| error!(Invalid, "{code} is no type of element"))
}

/// A tensor on the thread's device, with a copy of the `size` bytes of host memory at `data`, which are its
/// elements in row-major order. Inside a step it is a constant.
///
/// # Safety
/// The pointers hold as much as they are said to.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hotloop_tensor_create(
    dtype: i32,
    shape: *const usize,
    rank: usize,
    data: *const c_void,
    size: usize,
    tensor: Option<&mut MaybeUninit<*mut TensorHandle>>,
) -> Status {
    tensor_answer(tensor, || {
        // SAFETY: the caller's promise.
        let (dtype, shape) = (dtype_of(dtype)?, unsafe { array(shape, rank, "the shape") }?);
        let needed = View::dense(dtype, shape)?.byte_end();
        ensure!(size == needed, "{dtype}{shape:?} has {needed} bytes, not {size}");
        // SAFETY: the caller's promise.
        Tensor::from_bytes(unsafe { array(data.cast(), size, "the data") }?, dtype, shape, placed()?)
    })
}

/// A tensor's device, type and shape.
#[unsafe(no_mangle)]
pub extern "C" fn hotloop_tensor_describe(
    tensor: *mut TensorHandle,
    info: Option<&mut MaybeUninit<TensorInfo>>,
) -> Status {
    answer(info, || {
        let tensor = TENSORS.get(tensor)?;
        Ok(TensorInfo {
            device: index_of(tensor.device())?,
            dtype: DTYPES.iter().find(|(_, own)| *own == tensor.dtype()).map_or(0, |(code, _)| *code),
            rank: tensor.rank(),
            shape: tensor.shape().as_ptr(),
            strides: tensor.strides().as_ptr(),
        })
    })
}
