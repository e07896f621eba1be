//! Tensors on the program's memory, and the addresses of Hotloop's.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::sync::Arc;

use hotloop::{DType, Result, Stream, Tensor, View, Worker};
use hotloop_hl::{ALIGNMENT, Access, Buffer, ensure};

use crate::arguments::array;
use crate::status::{Status, answer};
use crate::stream::queue_nothing;
use crate::tensor::{TENSORS, TensorHandle, dtype_of, tensor_answer};
use crate::worker::placed;

/// Gives memory back to its owner. It is called once, on any thread, inside some call to Hotloop.
pub type Deleter = Option<unsafe extern "C" fn(context: *mut c_void)>;

/// The view with `strides`, or else the row-major one.
pub fn view_of(dtype: DType, shape: &[usize], strides: Option<&[usize]>) -> Result<View> {
    strides.map_or_else(|| View::dense(dtype, shape), |strides| View::strided(dtype, shape, strides, 0))
}

/// A tensor on other code's memory. After an error, `release` is not called.
///
/// # Safety
/// As for [`Buffer::foreign`], for the bytes from `address` that `view` spans.
pub unsafe fn wrap(
    stream: &Stream,
    address: usize,
    view: &View,
    release: impl FnOnce() + Send + Sync + 'static,
) -> Result<Tensor> {
    let (dtype, len) = (view.dtype(), view.byte_end());
    let address = if view.is_empty() { ALIGNMENT } else { address };
    ensure!(address != 0, "the pointer to the elements is null");
    ensure!(address.is_multiple_of(dtype.size()), "{address:#x} is not aligned for {dtype}");
    ensure!(address.saturating_add(len) <= isize::MAX as usize, "{len} bytes from {address:#x} cannot exist");
    let view = View::strided(dtype, view.shape(), view.strides(), address % ALIGNMENT / dtype.size())?;
    // SAFETY: the caller's promise; the view begins at `address`, and operations use only their views.
    let (buffer, _) = unsafe { Buffer::foreign(stream, address, len, release) };
    Tensor::from_buffer(Arc::new(buffer), view)
}

/// Makes what comes next on `stream` count as a use of the buffers. On a CPU, that is the caller's own code.
pub fn acquire(stream: &Stream, access: Access<'_>) -> Result<()> {
    queue_nothing(stream, access)?;
    if stream.device().is_cuda() { Ok(()) } else { stream.synchronize() }
}

/// A tensor on the program's own memory on the thread's device, with no copy. `data` is aligned for one element,
/// and `strides` is null for row-major order. On a GPU, the elements are ready in the order of the thread's stream.
///
/// `deleter`, unless it is null, is called when no tensor and no queued work uses the memory; not if this call
/// fails. Hotloop never writes the memory. The program may, while no work that reads it is queued.
///
/// # Safety
/// The memory stays valid until the deleter is due, and the arrays have `rank` elements.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hotloop_tensor_wrap(
    dtype: i32,
    shape: *const usize,
    strides: *const usize,
    rank: usize,
    data: *const c_void,
    deleter: Deleter,
    context: *mut c_void,
    tensor: Option<&mut MaybeUninit<*mut TensorHandle>>,
) -> Status {
    let context = context.expose_provenance();
    // SAFETY: the caller's promise.
    tensor_answer(tensor, || unsafe {
        let strides = (!strides.is_null()).then(|| array(strides, rank, "the strides")).transpose()?;
        let view = view_of(dtype_of(dtype)?, array(shape, rank, "the shape")?, strides)?;
        let release = move || deleter.into_iter().for_each(|deleter| deleter(context as *mut c_void));
        wrap(&Worker::stream_on(placed()?)?, data.expose_provenance(), &view, release)
    })
}

/// The address of the first element, which holds while the handle lives. On a GPU, work that is queued next on
/// the thread's stream may read and write the elements; on a CPU the call waits until the caller may.
///
/// A write shows in every tensor that shares the memory. The address of a parameter's value is the
/// parameter's own, and holds only until its next update.
#[unsafe(no_mangle)]
pub extern "C" fn hotloop_tensor_data(
    tensor: *mut TensorHandle,
    data: Option<&mut MaybeUninit<*mut c_void>>,
) -> Status {
    answer(data, || {
        let (buffer, view) = TENSORS.get(tensor)?.buffer()?;
        acquire(&Worker::stream_on(buffer.device())?, Access { reads: &[], writes: &[&buffer] })?;
        Ok((buffer.address() + view.byte_offset()) as *mut c_void)
    })
}
