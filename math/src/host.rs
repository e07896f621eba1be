//! Moving elements between the host and devices.

use std::ops::Range;
use std::sync::Arc;

use bytemuck::Zeroable;
use hotloop_hl::{Buffer, Device, Filling, HostBuffer, Result, Stream, Worker, ensure, error};
use hotloop_kernels::{DType, Element, View};

use crate::autograd::Role;
use crate::dispatch::with_buffers;
use crate::site::blame;
use crate::step::recorder;
use crate::tensor::{Data, require};
use crate::{Tensor, no_grad};

impl Tensor {
    /// A tensor on the worker's device with `values` in row-major order. Inside a step it is a constant.
    #[track_caller]
    pub fn from_slice<T: Element>(values: &[T], shape: impl AsRef<[usize]>) -> Result<Tensor> {
        let (device, bytes) = (Worker::device(), bytemuck::cast_slice(values));
        let upload = |stream: &Stream| Buffer::from_bytes(stream, bytes);
        Self::uploaded(bytes.len(), T::DTYPE, shape.as_ref(), device, upload)
            .inspect(|tensor| recorder::uploaded(&tensor.data, bytes))
            .map_err(blame("from_slice", device))
    }

    /// A tensor on `device` from the little-endian bytes of its elements, in row-major order.
    #[track_caller]
    pub fn from_bytes(
        bytes: &[u8],
        dtype: DType,
        shape: impl AsRef<[usize]>,
        device: Device,
    ) -> Result<Tensor> {
        let upload = |stream: &Stream| Buffer::from_bytes(stream, bytes);
        Self::uploaded(bytes.len(), dtype, shape.as_ref(), device, upload)
            .inspect(|tensor| recorder::uploaded(&tensor.data, bytes))
            .map_err(blame("from_bytes", device))
    }

    /// As [`from_bytes`](Tensor::from_bytes) on the worker's device, but straight from a host buffer, with no
    /// staging copy. The upload is only queued; touching `host` again waits for it.
    #[track_caller]
    pub fn from_host(host: &mut HostBuffer, dtype: DType, shape: impl AsRef<[usize]>) -> Result<Tensor> {
        let (device, len) = (Worker::device(), host.len());
        let upload = |stream: &Stream| Filling::upload_of(stream, host);
        Self::uploaded(len, dtype, shape.as_ref(), device, upload).map_err(blame("from_host", device))
    }

    fn uploaded(
        len: usize,
        dtype: DType,
        shape: &[usize],
        device: Device,
        upload: impl FnOnce(&Stream) -> Result<Buffer>,
    ) -> Result<Tensor> {
        let (view, found) = (View::dense(dtype, shape)?, len as f64 / dtype.size() as f64);
        ensure!(view.byte_end() == len, "shape {shape:?} has {} elements, not {found}", view.len());
        Ok(Tensor::from_parts(view, Data::Owned(Arc::new(upload(&Worker::stream_on(device)?)?))))
    }

    /// Waits for the elements, and returns them in row-major order, converted to `T`.
    ///
    /// If an earlier kernel met bad data, such as a label out of range, this returns that error.
    #[track_caller]
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        let dense = self.readable_as(T::DTYPE)?;
        let mut values = host_memory(self.len(), T::Bits::zeroed()).map_err(self.blame("to_vec"))?;
        dense.read_into(bytemuck::cast_slice_mut(&mut values))?;
        Ok(values.into_iter().map(T::from_stored).collect())
    }

    /// Waits for the elements, and returns their little-endian bytes in row-major order.
    #[track_caller]
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let dense = self.readable_as(self.dtype())?;
        let mut bytes = host_memory(self.len() * self.dtype().size(), 0).map_err(self.blame("to_bytes"))?;
        dense.read_into(&mut bytes)?;
        Ok(bytes)
    }

    /// Queues a copy of the elements' bytes, in row-major order, into `buffer` from `offset` on. Nothing is
    /// waited for, unless one side is a CPU and the other a GPU.
    #[track_caller]
    pub fn copy_into(&self, buffer: &Buffer, offset: usize) -> Result<()> {
        let copy = |own: &Buffer, bytes| Worker::stream_on(buffer.device())?.copy(own, bytes, buffer, offset);
        self.with_dense_bytes("copy_into", self.dtype(), copy)
    }

    /// As [`copy_into`](Tensor::copy_into), after the bytes that `filling` has so far.
    #[doc(hidden)]
    #[track_caller]
    pub fn append_to(&self, filling: &mut Filling) -> Result<()> {
        self.with_dense_bytes("copy_into", self.dtype(), |own, bytes| filling.append(own, bytes))
    }

    /// Calls `action` with a buffer, and the range of it that holds the elements as `dtype` in row-major order.
    #[track_caller]
    pub(crate) fn with_dense_bytes<R>(
        &self,
        operation: &str,
        dtype: DType,
        action: impl FnOnce(&Buffer, Range<usize>) -> Result<R>,
    ) -> Result<R> {
        let dense = self.readable_as(dtype)?;
        let (start, len) = (dense.view.byte_offset(), dense.len() * dtype.size());
        with_buffers(&[&dense.data], |own| action(own[0], start..start + len)).map_err(self.blame(operation))
    }

    /// Waits for the only element, and returns it converted to `T`.
    #[track_caller]
    pub fn item<T: Element>(&self) -> Result<T> {
        require!(self, "item", self.len() == 1, "shape {:?} does not have exactly one element", self.shape());
        Ok(self.to_vec()?[0])
    }

    /// The same values on `device`. Gradients flow back across the copy.
    #[track_caller]
    pub fn to_device(&self, device: Device) -> Result<Tensor> {
        if device == self.device() {
            return Ok(self.clone());
        }
        require!(
            self,
            "to_device",
            !recorder::is_recording(),
            "a step runs on one device; copy to {device} outside it"
        );
        let source = if self.view.is_packed() { self.detach() } else { self.detach().contiguous()? };
        let (view, start) = (source.view.packed_as(self.dtype())?, source.view.byte_offset());
        let copy = with_buffers(&[&source.data], |buffers| {
            Filling::copy_of(&Worker::stream_on(device)?, buffers[0], start..start + view.byte_end())
        });
        let copy = Tensor::from_parts(view, Data::Owned(Arc::new(copy.map_err(self.blame("to_device"))?)));
        Ok(copy
            .with_gradient(&[self], |back, _| back.gradient.to_device(back.inputs[0].device()))
            .in_role(Role::Linear))
    }

    #[track_caller]
    fn readable_as(&self, dtype: DType) -> Result<Tensor> {
        let reason =
            "a tensor cannot be read on the host while a step is being recorded; return it from the step";
        require!(self, "read", !recorder::is_recording(), "{reason}");
        let _untracked = no_grad();
        self.cast(dtype)?.contiguous()
    }

    /// The tensor is dense, and has as many bytes as `bytes`.
    #[track_caller]
    fn read_into(&self, bytes: &mut [u8]) -> Result<()> {
        let read = |buffers: &[&Buffer]| {
            Worker::stream_on(self.device())?.read(buffers[0], self.view.byte_offset(), bytes)
        };
        with_buffers(&[&self.data], read).map_err(self.blame("read"))
    }
}

fn host_memory<T: Clone>(len: usize, value: T) -> Result<Vec<T>> {
    let mut values = Vec::new();
    values
        .try_reserve_exact(len)
        .map_err(|_| error!(OutOfMemory, "the host has no room for {len} elements"))?;
    values.resize(len, value);
    Ok(values)
}
