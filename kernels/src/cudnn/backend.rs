//! Descriptors of cuDNN's backend API, each of which is a bag of typed attributes.

use std::ffi::c_void;

use hotloop_hl::{Result, entry_points};

use crate::cudnn::sys::cudnnBackendAttributeType_t::{self as Type, *};
use crate::cudnn::sys::{
    self, cudnnBackendAttributeName_t as Name, cudnnBackendDescriptor_t as Raw,
    cudnnBackendDescriptorType_t as Kind, cudnnHandle_t,
};

entry_points! {
    struct Backend for Cudnn like crate::cudnn::sys, describe super::describe;
    fn cudnnBackendCreateDescriptor(kind: Kind, descriptor: *mut Raw);
    fn cudnnBackendDestroyDescriptor(descriptor: Raw);
    fn cudnnBackendFinalize(descriptor: Raw);
    fn cudnnBackendSetAttribute(descriptor: Raw, name: Name, of: Type, count: i64, values: *const c_void);
    fn cudnnBackendGetAttribute(descriptor: Raw, name: Name, of: Type, room: i64, count: *mut i64, values: *mut c_void);
    fn cudnnBackendExecute(handle: cudnnHandle_t, plan: Raw, operands: Raw);
}

/// A type that lies in memory as cuDNN's values of `TYPE` do.
pub(crate) trait Attribute {
    const TYPE: Type;
}

macro_rules! attributes {
    ($($rust:ty => $cudnn:ident),+ $(,)?) => {$(
        impl Attribute for $rust {
            const TYPE: Type = $cudnn;
        }
    )+};
}

attributes! {
    i64 => CUDNN_TYPE_INT64,
    f32 => CUDNN_TYPE_FLOAT,
    usize => CUDNN_TYPE_VOID_PTR,
    Descriptor => CUDNN_TYPE_BACKEND_DESCRIPTOR,
    cudnnHandle_t => CUDNN_TYPE_HANDLE,
    sys::cudnnDataType_t => CUDNN_TYPE_DATA_TYPE,
    sys::cudnnConvolutionMode_t => CUDNN_TYPE_CONVOLUTION_MODE,
    sys::cudnnBackendHeurMode_t => CUDNN_TYPE_HEUR_MODE,
}

/// One descriptor, destroyed when dropped.
#[repr(transparent)]
pub(crate) struct Descriptor(Raw);

// SAFETY: a descriptor belongs to no thread, and a finished one is only read, except by `execute`.
unsafe impl Send for Descriptor {}
// SAFETY: as above.
unsafe impl Sync for Descriptor {}

impl Descriptor {
    pub fn new(kind: Kind) -> Result<Descriptor> {
        let mut raw = std::ptr::null_mut();
        // SAFETY: the result has a valid place.
        unsafe { Backend::get()?.cudnnBackendCreateDescriptor(kind, &mut raw) }?;
        Ok(Descriptor(raw))
    }

    /// Sets an attribute to a list.
    pub fn list<T: Attribute>(self, name: Name, values: &[T]) -> Result<Descriptor> {
        let (count, values) = (values.len() as i64, values.as_ptr().cast());
        // SAFETY: cuDNN reads that many values of the type that it is told.
        unsafe { Backend::get()?.cudnnBackendSetAttribute(self.0, name, T::TYPE, count, values) }?;
        Ok(self)
    }

    /// Sets an attribute to one value. Keep a descriptor that is given here alive as long as this one.
    pub fn set<T: Attribute>(self, name: Name, value: &T) -> Result<Descriptor> {
        self.list(name, std::slice::from_ref(value))
    }

    pub fn finish(self) -> Result<Descriptor> {
        // SAFETY: the descriptor is alive.
        unsafe { Backend::get()?.cudnnBackendFinalize(self.0) }?;
        Ok(self)
    }

    /// Fills the start of `room` with an attribute's values, and drops the rest.
    ///
    /// # Safety
    /// `T` lies in memory as the values of `of` do, and any that cuDNN writes is a valid `T`.
    unsafe fn read<T>(&self, name: Name, of: Type, mut room: Vec<T>) -> Result<Vec<T>> {
        let (len, values, mut count) = (room.len() as i64, room.as_mut_ptr().cast(), 0);
        // SAFETY: the caller's promise.
        unsafe { Backend::get()?.cudnnBackendGetAttribute(self.0, name, of, len, &mut count, values) }?;
        room.truncate(count.max(0) as usize);
        Ok(room)
    }

    /// An attribute that is one size.
    pub fn size(&self, name: Name) -> Result<usize> {
        // SAFETY: the types match.
        Ok(unsafe { self.read(name, CUDNN_TYPE_INT64, vec![0i64]) }?.pop().unwrap_or(0) as usize)
    }

    /// Up to `most` descriptors of `kind` that an attribute holds.
    pub fn children(&self, name: Name, kind: Kind, most: usize) -> Result<Vec<Descriptor>> {
        let room = (0..most).map(|_| Descriptor::new(kind)).collect::<Result<_>>()?;
        // SAFETY: cuDNN fills the descriptors that it is given, and leaves the pointers alone.
        unsafe { self.read(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, room) }
    }

    /// An engine's numerical notes, as integers, since a newer library may have some that the bindings lack.
    pub fn numerical_notes(&self) -> Result<Vec<u32>> {
        // SAFETY: a note is a C enum.
        unsafe { self.read(Name::CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE, vec![0; 32]) }
    }

    /// Queues this execution plan, with an address for each of its tensors' `ids`.
    ///
    /// # Safety
    /// The addresses hold those tensors and the plan's workspace, until the work has run. No other thread is in this call
    /// for the same plan.
    pub(super) unsafe fn execute(
        &self,
        handle: cudnnHandle_t,
        ids: &[i64],
        addresses: &[usize],
        workspace: usize,
    ) -> Result<()> {
        let operands = Descriptor::new(Kind::CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR)?
            .list(Name::CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, ids)?
            .list(Name::CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, addresses)?
            .set(Name::CUDNN_ATTR_VARIANT_PACK_WORKSPACE, &workspace)?
            .finish()?;
        // SAFETY: the caller's promise.
        Ok(unsafe { Backend::get()?.cudnnBackendExecute(handle, self.0, operands.0) }?)
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        if let Ok(backend) = Backend::get() {
            // SAFETY: this is the last use of the descriptor.
            let _ = unsafe { backend.cudnnBackendDestroyDescriptor(self.0) };
        }
    }
}
