//! PyTorch's memory as tensors and states, and the stream that Hotloop uses it on.

use std::ffi::c_void;
use std::sync::Arc;

use hotloop::hl::collective::{Communicator, CommunicatorGuard};
use hotloop::hl::{ALIGNMENT, Buffer, StreamGuard};
use hotloop::{DType, Device, View, Worker};
use pyo3::prelude::*;

use crate::error::{Result, invalid};
use crate::ranks::Rank;
use crate::tensor::{Tensor, dtype_of};

/// The GPU of this index, or else the CPU.
pub fn device_of(gpu: Option<u32>) -> Device {
    gpu.map_or(Device::CPU, Device::Cuda)
}

#[pyfunction]
pub fn set_memory_limit(gpu: Option<u32>, bytes: Option<usize>) -> Result<()> {
    Ok(device_of(gpu).set_memory_limit(bytes)?)
}

/// A stream of Hotloop's own, and the rank that works on it. Any Python thread may use it.
#[pyclass(frozen, from_py_object, module = "hotloop._native")]
#[derive(Clone)]
pub struct Stream(pub hotloop::Stream, Option<Rank>);

impl Stream {
    /// Whether there are no other ranks.
    pub fn is_alone(&self) -> bool {
        self.1.is_none()
    }

    /// Makes the calling thread work on this stream, and wait for nothing.
    pub fn enter(&self) -> hotloop::Result<(StreamGuard, CommunicatorGuard)> {
        let guard = Worker::use_stream(&self.0);
        Worker::set_device(self.0.device())?;
        Worker::set_sync_flag(false);
        Ok((guard, Communicator::make_current(self.1.as_ref().map(|rank| &rank.0))))
    }

    /// Runs `action` after the work so far on PyTorch's stream `theirs`, and before its later work. On a CPU that
    /// later work is the caller's own code, so this waits.
    pub fn between<T>(
        &self,
        theirs: usize,
        action: impl FnOnce() -> hotloop::Result<T>,
    ) -> hotloop::Result<T> {
        let (_current, device) = (self.enter()?, self.0.device());
        if !device.is_cuda() {
            let (result, waited) = (action(), self.0.synchronize());
            return result.and_then(|value| waited.map(|()| value));
        }
        // SAFETY: PyTorch's streams belong to the primary context, and are never destroyed. No buffer is used on it.
        let theirs = unsafe { hotloop::Stream::from_native(device, theirs as *mut c_void) }?;
        self.0.wait(&theirs.mark()?)?;
        let result = action();
        theirs.wait(&self.0.mark()?)?;
        result
    }
}

#[pymethods]
impl Stream {
    #[new]
    fn new(gpu: Option<u32>, rank: Option<Rank>) -> Result<Stream> {
        Ok(Stream(hotloop::Stream::new(device_of(gpu))?, rank))
    }

    /// What the address of a state is a multiple of.
    #[getter]
    fn alignment(&self) -> usize {
        Buffer::least_alignment(self.0.device())
    }

    /// The most bytes that Hotloop has held on the device.
    fn peak_memory(&self) -> Result<usize> {
        Ok(self.0.device().memory()?.peak)
    }

    /// The start and the end of this rank's shard of weights with this shape, if they are large enough to have one.
    fn shard_of(&self, shape: Vec<usize>) -> Result<Option<(usize, usize)>> {
        let _current = self.enter()?;
        Ok(hotloop::parallel::shard_of(&shape)?.map(|own| (own.start, own.end)))
    }

    /// Fills `whole`, which is dense, with each rank's `shard`.
    fn gather(&self, py: Python<'_>, shard: Memory, whole: Memory, theirs: usize) -> Result<()> {
        let fill = || whole.fill(&hotloop::parallel::join_shards(&shard.shared()?, whole.view.shape())?);
        Ok(py.detach(|| self.between(theirs, fill))?)
    }

    /// Fills `target`, which is dense, with what rank 0 has there.
    fn broadcast(&self, py: Python<'_>, target: Memory, theirs: usize) -> Result<()> {
        let fill = || target.fill(&hotloop::parallel::broadcast(&target.shared()?, 0)?);
        Ok(py.detach(|| self.between(theirs, fill))?)
    }

    fn synchronize(&self, py: Python<'_>) -> Result<()> {
        Ok(py.detach(|| self.0.synchronize())?)
    }
}

/// The elements of one PyTorch tensor.
#[pyclass(frozen, from_py_object, module = "hotloop._native")]
#[derive(Clone)]
pub struct Memory {
    stream: hotloop::Stream,
    address: usize,
    view: View,
    owner: Arc<Py<PyAny>>,
}

impl Memory {
    fn release(&self) -> impl FnOnce() + Send + Sync + 'static {
        let owner = self.owner.clone();
        move || drop(owner)
    }

    /// A buffer that covers the elements, and the offset of the first in bytes.
    pub fn buffer(&self) -> (Buffer, usize) {
        // SAFETY: the owner keeps the memory, and `Stream::between` orders PyTorch's writes with our work.
        unsafe { Buffer::foreign(&self.stream, self.address, self.view.byte_end(), self.release()) }
    }

    pub fn shared(&self) -> hotloop::Result<hotloop::Tensor> {
        let ((buffer, offset), view) = (self.buffer(), &self.view);
        let view = View::strided(view.dtype(), view.shape(), view.strides(), offset / view.dtype().size())?;
        hotloop::Tensor::from_buffer(Arc::new(buffer), view)
    }

    /// Queues a copy of `value` into these elements.
    pub fn fill(&self, value: &hotloop::Tensor) -> hotloop::Result<()> {
        if View::dense(value.dtype(), value.shape())? != self.view {
            return Err(invalid(format!("{value:?} does not fit the result {:?}", self.view)));
        }
        let (buffer, offset) = self.buffer();
        if value.is_empty() { Ok(()) } else { value.copy_into(&buffer, offset) }
    }
}

#[pymethods]
impl Memory {
    /// The caller promises that `owner` keeps such elements at `address`, on the stream's device. With no `strides`
    /// they are in row-major order.
    #[new]
    fn new(
        stream: Stream,
        owner: Py<PyAny>,
        address: usize,
        dtype: &str,
        shape: Vec<usize>,
        strides: Option<Vec<usize>>,
    ) -> Result<Memory> {
        let dtype: DType = dtype_of(dtype)?;
        let view = match strides {
            Some(strides) => View::strided(dtype, &shape, &strides, 0)?,
            None => View::dense(dtype, &shape)?,
        };
        let address = if view.is_empty() { ALIGNMENT } else { address };
        if address == 0 || !address.is_multiple_of(dtype.size()) {
            return Err(invalid(format!("{address:#x} is not an address of {dtype} elements")).into());
        }
        Ok(Memory { stream: stream.0, address, view, owner: Arc::new(owner) })
    }

    fn tensor(&self) -> Result<Tensor> {
        Ok(Tensor(self.shared()?))
    }

    fn state(&self) -> Result<State> {
        // SAFETY: as in `buffer`.
        let buffer =
            unsafe { Buffer::foreign_at(&self.stream, self.address, self.view.byte_end(), self.release()) }?;
        Ok(State(hotloop::State::from_buffer(Arc::new(buffer), self.view.clone())?))
    }
}

#[pyclass(frozen, from_py_object, module = "hotloop._native")]
#[derive(Clone)]
pub struct State(pub hotloop::State);

#[pymethods]
impl State {
    #[staticmethod]
    fn zeros(shape: Vec<usize>, dtype: &str) -> Result<State> {
        Ok(State(hotloop::State::zeros(shape, dtype_of(dtype)?)?))
    }

    fn get(&self) -> Result<Tensor> {
        Ok(Tensor(self.0.get()?))
    }

    fn assign(&self, value: Tensor) -> Result<()> {
        Ok(self.0.assign(&value.0)?)
    }
}
