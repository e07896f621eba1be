//! Tensors to and from other frameworks, as DLPack 1's versioned structure.

mod layout;

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::sync::Arc;

use hotloop::{DType, Device, Result, Stream, Worker};
use hotloop_hl::{Access, Buffer, ensure, error};
use layout::{CPU, CUDA, DLManagedTensorVersioned, DLTensor, PINNED, READ_ONLY, TYPES, VERSION};

use crate::arguments::array;
use crate::share::{acquire, view_of, wrap};
use crate::status::{Status, answer};
use crate::tensor::{TENSORS, TensorHandle, tensor_answer};
use crate::worker::placed;

/// What a consumer holds.
#[repr(C)]
struct Export {
    managed: DLManagedTensorVersioned,
    /// The shape, and then the strides.
    dims: Vec<i64>,
    buffer: Arc<Buffer>,
    own: Stream,
    theirs: Option<Stream>,
}

unsafe extern "C" fn end_export(managed: *mut DLManagedTensorVersioned) {
    if managed.is_null() {
        return;
    }
    // SAFETY: the structure is the first field of a boxed `Export`, and a consumer calls this once.
    let export = unsafe { Box::from_raw(managed.cast::<Export>()) };
    let Some(theirs) = &export.theirs else { return };
    // Consumers let go of a tensor while their kernels on it are still queued.
    let reads = Access { reads: &[&export.buffer], writes: &[] };
    let ordered = theirs.mark().and_then(|done| export.own.wait(&done));
    if ordered.and_then(|()| acquire(&export.own, reads)).is_err() {
        std::mem::forget(export);
    }
}

/// Lends a tensor with no copy, marked as read-only. The consumer calls the result's deleter.
///
/// On a GPU, `cuda_stream` is the consumer's cudaStream_t (null: the legacy default stream), and lives until the
/// deleter's call. It waits for the elements, and their memory is reused only after the work that it holds at
/// that call. On a CPU it is ignored, and this call waits. A parameter's value changes with the next update.
///
/// # Safety
/// `cuda_stream` is a stream of the tensor's GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hotloop_tensor_to_dlpack(
    tensor: *mut TensorHandle,
    cuda_stream: *mut c_void,
    managed: Option<&mut MaybeUninit<*mut DLManagedTensorVersioned>>,
) -> Status {
    answer(managed, || {
        let (buffer, view) = TENSORS.get(tensor)?.buffer()?;
        let (device, dtype) = (buffer.device(), view.dtype());
        let code = TYPES.iter().find(|(own, _)| *own == dtype);
        let code = code.ok_or_else(|| error!(Invalid, "DLPack has no {dtype}"))?.1;
        let own = Worker::stream_on(device)?;
        acquire(&own, Access { reads: &[&buffer], writes: &[] })?;
        // SAFETY: the caller's promise. No buffer is used on this stream, so none keeps it.
        let theirs =
            device.is_cuda().then(|| unsafe { Stream::from_native(device, cuda_stream) }).transpose()?;
        theirs.iter().try_for_each(|theirs| theirs.wait(&own.mark()?))?;

        let mut dims = Vec::from_iter(view.shape().iter().chain(view.strides()).map(|&size| size as i64));
        let (device_type, device_id) =
            if let Device::Cuda(index) = device { (CUDA, index as i32) } else { (CPU, 0) };
        let shape = dims.as_mut_ptr();
        let dl_tensor = DLTensor {
            data: if view.is_empty() { 0 } else { buffer.address() + view.byte_offset() } as *mut c_void,
            device_type,
            device_id,
            ndim: view.rank() as i32,
            code,
            bits: 8 * dtype.size() as u8,
            lanes: 1,
            shape,
            strides: shape.wrapping_add(view.rank()),
            byte_offset: 0,
        };
        let (manager_ctx, deleter) = (std::ptr::null_mut(), Some(end_export as _));
        let managed =
            DLManagedTensorVersioned { version: VERSION, manager_ctx, deleter, flags: READ_ONLY, dl_tensor };
        Ok(Box::into_raw(Box::new(Export { managed, dims, buffer, own, theirs })).cast())
    })
}

impl DLTensor {
    fn dtype(&self) -> Result<DType> {
        let DLTensor { code, bits, lanes, .. } = *self;
        let found =
            TYPES.iter().find(|(dtype, own)| (*own, 8 * dtype.size(), 1) == (code, bits.into(), lanes));
        found.map(|(dtype, _)| *dtype).ok_or_else(|| {
            error!(
                Invalid,
                "Hotloop has no type for DLPack's code {code} with {bits} bits and {lanes} lane(s)"
            )
        })
    }

    fn device(&self) -> Result<Device> {
        match (self.device_type, u32::try_from(self.device_id)) {
            (CPU | PINNED, _) => Ok(Some(placed()?).filter(|own| !own.is_cuda()).unwrap_or(Device::CPU)),
            (CUDA, Ok(index)) => Ok(Device::Cuda(index)),
            (kind, _) => {
                Err(error!(Invalid, "Hotloop cannot use DLPack's device {} of type {kind}", self.device_id))
            }
        }
    }

    /// # Safety
    /// `first` is null, or one of this structure's arrays.
    unsafe fn dims(&self, first: *const i64, what: &str) -> Result<Vec<usize>> {
        ensure!(self.ndim >= 0, "a tensor cannot have {} axes", self.ndim);
        // SAFETY: the caller's promise.
        let dims = unsafe { array(first, self.ndim as usize, what) }?;
        ensure!(dims.iter().all(|&dim| dim >= 0), "{what} {dims:?} cannot be negative");
        Ok(dims.iter().map(|&dim| dim as usize).collect())
    }
}

/// Takes over a tensor with no copy, and calls its deleter as hotloop_tensor_wrap does. After a failure it is
/// still the caller's.
///
/// On a GPU, the thread's stream waits for the work so far on `cuda_stream`, the producer's cudaStream_t (null:
/// the legacy default stream). On a CPU that is ignored.
///
/// # Safety
/// `managed` keeps DLPack's rules, and `cuda_stream` is a stream of its GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hotloop_tensor_from_dlpack(
    managed: *mut DLManagedTensorVersioned,
    cuda_stream: *mut c_void,
    tensor: Option<&mut MaybeUninit<*mut TensorHandle>>,
) -> Status {
    // SAFETY: the caller's promise. Nothing past the version is read unless that is ours.
    tensor_answer(tensor, || unsafe {
        ensure!(!managed.is_null(), "the DLPack tensor is null");
        let [major, minor] = managed.cast::<[u32; 2]>().read();
        ensure!(major == VERSION[0], "the tensor is of DLPack {major}.{minor}, not 1");
        let (theirs, deleter) = (&(*managed).dl_tensor, (*managed).deleter);
        let strides =
            (!theirs.strides.is_null()).then(|| theirs.dims(theirs.strides, "the strides")).transpose()?;
        let view = view_of(theirs.dtype()?, &theirs.dims(theirs.shape, "the shape")?, strides.as_deref())?;
        let stream = Worker::stream_on(theirs.device()?)?;
        if stream.device().is_cuda() {
            stream.wait(&Stream::from_native(stream.device(), cuda_stream)?.mark()?)?;
        }
        ensure!(view.is_empty() || !theirs.data.is_null(), "the pointer to the elements is null");
        let address = theirs.data.expose_provenance().saturating_add(theirs.byte_offset as usize);
        let managed = managed.expose_provenance();
        wrap(&stream, address, &view, move || {
            deleter.into_iter().for_each(|deleter| deleter(managed as *mut _))
        })
    })
}
