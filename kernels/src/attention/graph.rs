//! cuDNN's backend API: describing a graph of operations on tensors of four axes, and planning it.

use std::ffi::c_void;
use std::sync::Arc;

use cudarc::cudnn::sys::cudnnBackendAttributeName_t::{self as Attribute, *};
use cudarc::cudnn::sys::cudnnBackendAttributeType_t::{self as Type, *};
use cudarc::cudnn::sys::cudnnBackendDescriptorType_t::{self as Kind, *};
use cudarc::cudnn::sys::cudnnDataType_t::{self as DataType, *};
use cudarc::cudnn::sys::{
    self, cudnnBackendDescriptor_t as Raw, cudnnBackendHeurMode_t, cudnnBackendNumericalNote_t,
    cudnnHandle_t, cudnnPointwiseMode_t as Pointwise, cudnnReduceTensorOp_t as Reduce,
};
use hotloop_hl::cuda::Launcher;
use hotloop_hl::{Result, entry_points, error};
use parking_lot::Mutex;

use crate::cudnn::{Handle, describe};

entry_points! {
    struct Backend for Cudnn like sys, describe describe;
    fn cudnnBackendCreateDescriptor(kind: Kind, descriptor: *mut Raw);
    fn cudnnBackendDestroyDescriptor(descriptor: Raw);
    fn cudnnBackendSetAttribute(descriptor: Raw, name: Attribute, of: Type, count: i64, values: *const c_void);
    fn cudnnBackendGetAttribute(descriptor: Raw, name: Attribute, of: Type, room: i64, count: *mut i64, values: *mut c_void);
    fn cudnnBackendFinalize(descriptor: Raw);
    fn cudnnBackendExecute(handle: cudnnHandle_t, plan: Raw, addresses: Raw);
}

/// A Rust type with the layout of one of cuDNN's types of attribute.
trait Setting {
    const TYPE: Type;
}

macro_rules! settings {
    ($($rust:ty => $type:ident),+) => { $(impl Setting for $rust { const TYPE: Type = $type; })+ };
}

settings! {
    i64 => CUDNN_TYPE_INT64, bool => CUDNN_TYPE_BOOLEAN, usize => CUDNN_TYPE_VOID_PTR,
    Raw => CUDNN_TYPE_BACKEND_DESCRIPTOR, cudnnHandle_t => CUDNN_TYPE_HANDLE, DataType => CUDNN_TYPE_DATA_TYPE,
    Pointwise => CUDNN_TYPE_POINTWISE_MODE, Reduce => CUDNN_TYPE_REDUCTION_OPERATOR_TYPE,
    cudnnBackendHeurMode_t => CUDNN_TYPE_HEUR_MODE, Note => CUDNN_TYPE_NUMERICAL_NOTE
}

/// A numerical note, as an integer: a newer library has some that the bindings lack.
#[derive(Clone, Copy, PartialEq)]
#[repr(transparent)]
struct Note(u32);

struct Descriptor {
    library: &'static Backend,
    raw: Raw,
}

// SAFETY: a descriptor belongs to no thread.
unsafe impl Send for Descriptor {}

impl Descriptor {
    fn new(kind: Kind) -> Result<Descriptor> {
        let (library, mut raw) = (Backend::get()?, std::ptr::null_mut());
        // SAFETY: the result has a valid place.
        unsafe { library.cudnnBackendCreateDescriptor(kind, &mut raw) }?;
        Ok(Descriptor { library, raw })
    }

    fn set<T: Setting>(self, name: Attribute, values: &[T]) -> Result<Descriptor> {
        let (count, values) = (values.len() as i64, values.as_ptr().cast());
        // SAFETY: the values have the stated type and count, and descriptors among them are alive.
        unsafe { self.library.cudnnBackendSetAttribute(self.raw, name, T::TYPE, count, values) }?;
        Ok(self)
    }

    fn finish(self) -> Result<Descriptor> {
        // SAFETY: the descriptor is alive.
        unsafe { self.library.cudnnBackendFinalize(self.raw) }?;
        Ok(self)
    }

    /// Fills the start of `values`, and returns how many there are. Descriptors are filled, not replaced.
    fn get<T: Setting>(&self, name: Attribute, values: &mut [T]) -> Result<usize> {
        let (room, to, mut count) = (values.len() as i64, values.as_mut_ptr().cast(), 0);
        // SAFETY: there is room for that many values of the stated type.
        unsafe { self.library.cudnnBackendGetAttribute(self.raw, name, T::TYPE, room, &mut count, to) }?;
        Ok(count.clamp(0, room) as usize)
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: this is the descriptor's last use.
        let _ = unsafe { self.library.cudnnBackendDestroyDescriptor(self.raw) };
    }
}

/// The sizes and strides of a tensor.
#[derive(Clone, Copy)]
pub(super) struct Layout {
    pub shape: [usize; 4],
    pub strides: [usize; 4],
}

impl Layout {
    pub fn dense(shape: [usize; 4]) -> Layout {
        Layout { shape, strides: [1, 2, 3, 4].map(|inner| shape[inner..].iter().product()) }
    }

    /// With the last two axes swapped.
    pub fn transposed(mut self) -> Layout {
        self.shape.swap(2, 3);
        self.strides.swap(2, 3);
        self
    }
}

/// A tensor of a [`Graph`].
#[derive(Clone, Copy)]
pub(super) struct Value {
    raw: Raw,
    pub layout: Layout,
}

/// Where a tensor that is not virtual comes from.
#[derive(Clone, Copy)]
enum Source {
    /// This position among the addresses of a launch.
    Slot(usize),
    Constant(f32),
}

/// A graph under construction. Arithmetic is f32.
#[derive(Default)]
pub(super) struct Graph {
    descriptors: Vec<Descriptor>,
    operations: Vec<Raw>,
    sources: Vec<(i64, Source)>,
}

impl Graph {
    fn keep(&mut self, descriptor: Descriptor) -> Result<Raw> {
        let raw = descriptor.raw;
        self.descriptors.push(descriptor.finish()?);
        Ok(raw)
    }

    fn tensor(&mut self, of: DataType, layout: Layout, source: Option<Source>) -> Result<Value> {
        let id = self.descriptors.len() as i64 + 1;
        self.sources.extend(source.map(|source| (id, source)));
        let descriptor = Descriptor::new(CUDNN_BACKEND_TENSOR_DESCRIPTOR)?
            .set(CUDNN_ATTR_TENSOR_UNIQUE_ID, &[id])?
            .set(CUDNN_ATTR_TENSOR_DATA_TYPE, &[of])?
            .set(CUDNN_ATTR_TENSOR_DIMENSIONS, &layout.shape.map(|size| size as i64))?
            .set(CUDNN_ATTR_TENSOR_STRIDES, &layout.strides.map(|stride| stride as i64))?
            .set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, &[16i64])?
            .set(CUDNN_ATTR_TENSOR_IS_VIRTUAL, &[source.is_none()])?
            .set(CUDNN_ATTR_TENSOR_IS_BY_VALUE, &[matches!(source, Some(Source::Constant(_)))])?;
        Ok(Value { raw: self.keep(descriptor)?, layout })
    }

    /// A tensor in device memory, at the address that each launch gives in position `slot`.
    pub fn real(&mut self, slot: usize, of: DataType, layout: Layout) -> Result<Value> {
        self.tensor(of, layout, Some(Source::Slot(slot)))
    }

    pub fn constant(&mut self, value: f32) -> Result<Value> {
        self.tensor(CUDNN_DATA_FLOAT, Layout::dense([1; 4]), Some(Source::Constant(value)))
    }

    /// A dense virtual tensor: one that exists only inside the kernel.
    pub fn inner(&mut self, of: DataType, shape: [usize; 4]) -> Result<Value> {
        self.tensor(of, Layout::dense(shape), None)
    }

    fn operation(&mut self, kind: Kind, parts: impl IntoIterator<Item = (Attribute, Raw)>) -> Result<()> {
        let descriptor =
            parts.into_iter().try_fold(Descriptor::new(kind)?, |own, (name, part)| own.set(name, &[part]))?;
        let raw = self.keep(descriptor)?;
        self.operations.push(raw);
        Ok(())
    }

    fn pointwise(
        &mut self,
        mode: Pointwise,
        axis: Option<i64>,
        operands: &[Value],
        out: Value,
    ) -> Result<Value> {
        let mut how = Descriptor::new(CUDNN_BACKEND_POINTWISE_DESCRIPTOR)?
            .set(CUDNN_ATTR_POINTWISE_MODE, &[mode])?
            .set(CUDNN_ATTR_POINTWISE_MATH_PREC, &[CUDNN_DATA_FLOAT])?;
        if let Some(axis) = axis {
            how = how.set(CUDNN_ATTR_POINTWISE_AXIS, &[axis])?;
        }
        let parts = [
            (CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, self.keep(how)?),
            (CUDNN_ATTR_OPERATION_POINTWISE_YDESC, out.raw),
        ];
        let names = [
            CUDNN_ATTR_OPERATION_POINTWISE_XDESC,
            CUDNN_ATTR_OPERATION_POINTWISE_BDESC,
            CUDNN_ATTR_OPERATION_POINTWISE_TDESC,
        ];
        let operands = names.into_iter().zip(operands.iter().map(|operand| operand.raw));
        self.operation(CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR, parts.into_iter().chain(operands))?;
        Ok(out)
    }

    pub fn map_into(&mut self, mode: Pointwise, operands: &[Value], out: Value) -> Result<Value> {
        self.pointwise(mode, None, operands, out)
    }

    /// An elementwise operation whose result is virtual f32, with the first operand's shape.
    pub fn map(&mut self, mode: Pointwise, operands: &[Value]) -> Result<Value> {
        let out = self.inner(CUDNN_DATA_FLOAT, operands[0].layout.shape)?;
        self.map_into(mode, operands, out)
    }

    /// The position of each element of `x` along `axis`.
    pub fn positions(&mut self, x: Value, axis: i64) -> Result<Value> {
        let out = self.inner(CUDNN_DATA_INT32, x.layout.shape)?;
        self.pointwise(Pointwise::CUDNN_POINTWISE_GEN_INDEX, Some(axis), &[x], out)
    }

    /// Combines `x` along the axis on which `out` is smaller.
    pub fn reduce_into(&mut self, operator: Reduce, x: Value, out: Value) -> Result<Value> {
        let how = Descriptor::new(CUDNN_BACKEND_REDUCTION_DESCRIPTOR)?
            .set(CUDNN_ATTR_REDUCTION_OPERATOR, &[operator])?
            .set(CUDNN_ATTR_REDUCTION_COMP_TYPE, &[CUDNN_DATA_FLOAT])?;
        let parts = [
            (CUDNN_ATTR_OPERATION_REDUCTION_DESC, self.keep(how)?),
            (CUDNN_ATTR_OPERATION_REDUCTION_XDESC, x.raw),
            (CUDNN_ATTR_OPERATION_REDUCTION_YDESC, out.raw),
        ];
        self.operation(CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR, parts).map(|()| out)
    }

    pub fn reduce_rows(&mut self, operator: Reduce, x: Value) -> Result<Value> {
        let [batch, heads, rows, _] = x.layout.shape;
        let out = self.inner(CUDNN_DATA_FLOAT, [batch, heads, rows, 1])?;
        self.reduce_into(operator, x, out)
    }

    pub fn product_into(&mut self, a: Value, b: Value, out: Value) -> Result<Value> {
        let how = Descriptor::new(CUDNN_BACKEND_MATMUL_DESCRIPTOR)?
            .set(CUDNN_ATTR_MATMUL_COMP_TYPE, &[CUDNN_DATA_FLOAT])?;
        let parts = [
            (CUDNN_ATTR_OPERATION_MATMUL_DESC, self.keep(how)?),
            (CUDNN_ATTR_OPERATION_MATMUL_ADESC, a.raw),
            (CUDNN_ATTR_OPERATION_MATMUL_BDESC, b.raw),
            (CUDNN_ATTR_OPERATION_MATMUL_CDESC, out.raw),
        ];
        self.operation(CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR, parts).map(|()| out)
    }

    pub fn product(&mut self, a: Value, b: Value, of: DataType) -> Result<Value> {
        let [batch, heads, rows, _] = a.layout.shape;
        let out = self.inner(of, [batch, heads, rows, b.layout.shape[3]])?;
        self.product_into(a, b, out)
    }

    /// `x` with its last two axes swapped, as a virtual tensor of type `of`.
    pub fn transpose(&mut self, x: Value, of: DataType) -> Result<Value> {
        let out = self.tensor(of, x.layout.transposed(), None)?;
        let parts =
            [(CUDNN_ATTR_OPERATION_RESHAPE_XDESC, x.raw), (CUDNN_ATTR_OPERATION_RESHAPE_YDESC, out.raw)];
        self.operation(CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR, parts).map(|()| out)
    }

    /// Compiles the graph with the first of cuDNN's suggestions that takes it.
    pub fn plan(mut self, handle: &Arc<Handle>, deterministic: bool) -> Result<Plan> {
        let plan = handle.lend(|handle| self.choose(handle, deterministic))?;
        let mut workspace = [0i64];
        plan.get(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, &mut workspace)?;
        self.descriptors.push(plan);
        Ok(Plan {
            descriptors: Mutex::new(self.descriptors),
            sources: self.sources,
            workspace: workspace[0] as usize,
            maker: handle.clone(),
        })
    }

    fn choose(&mut self, handle: cudnnHandle_t, deterministic: bool) -> Result<Descriptor> {
        const SUGGESTIONS: usize = 16;
        let graph = Descriptor::new(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR)?
            .set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, &[handle])?
            .set(CUDNN_ATTR_OPERATIONGRAPH_OPS, &self.operations)?;
        let heuristic = Descriptor::new(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR)?
            .set(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, &[self.keep(graph)?])?
            .set(CUDNN_ATTR_ENGINEHEUR_MODE, &[cudnnBackendHeurMode_t::CUDNN_HEUR_MODE_A])?
            .finish()?;
        let configs = (0..SUGGESTIONS).map(|_| Descriptor::new(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR));
        let configs = configs.collect::<Result<Vec<_>>>()?;
        let mut raw: Vec<Raw> = configs.iter().map(|config| config.raw).collect();
        let count = heuristic.get(CUDNN_ATTR_ENGINEHEUR_RESULTS, &mut raw)?;

        let mut refusal = error!(
            Unavailable,
            "it has no {}engine for it",
            if deterministic { "deterministic " } else { "" }
        );
        for config in configs.into_iter().take(count) {
            if deterministic && !repeats(&config)? {
                continue;
            }
            let plan = Descriptor::new(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR)?
                .set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, &[handle])?
                .set(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, &[config.raw])?;
            match plan.finish() {
                Ok(plan) => {
                    self.descriptors.extend([heuristic, config]);
                    return Ok(plan);
                }
                Err(error) => refusal = error,
            }
        }
        Err(refusal)
    }
}

/// Whether cuDNN says that the results of a configuration's engine repeat.
fn repeats(config: &Descriptor) -> Result<bool> {
    let (engine, mut notes) = (Descriptor::new(CUDNN_BACKEND_ENGINE_DESCRIPTOR)?, [Note(0); 32]);
    config.get(CUDNN_ATTR_ENGINECFG_ENGINE, &mut [engine.raw])?;
    let count = engine.get(CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, &mut notes)?;
    Ok(!notes[..count]
        .contains(&Note(cudnnBackendNumericalNote_t::CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC as u32)))
}

/// A compiled graph, for any stream of one GPU.
pub(super) struct Plan {
    /// The execution plan last, after all that it was made from. Locked while a launch is queued.
    descriptors: Mutex<Vec<Descriptor>>,
    sources: Vec<(i64, Source)>,
    pub workspace: usize,
    maker: Arc<Handle>,
}

impl Plan {
    /// # Safety
    /// Each slot that the graph names holds its tensor, and `workspace` is as large as the plan asks.
    pub unsafe fn launch(
        &self,
        handle: &Handle,
        stream: &Launcher,
        slots: &[usize],
        workspace: usize,
    ) -> Result<()> {
        let address = |(id, source): &(i64, Source)| match source {
            Source::Slot(slot) => (*id, slots[*slot]),
            Source::Constant(value) => (*id, std::ptr::from_ref(value).expose_provenance()),
        };
        let (ids, addresses): (Vec<i64>, Vec<usize>) = self.sources.iter().map(address).unzip();
        let pack = Descriptor::new(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR)?
            .set(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, &ids)?
            .set(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, &addresses)?
            .set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, &[workspace])?
            .finish()?;
        handle.launch(stream, |handle| {
            let descriptors = self.descriptors.lock();
            // SAFETY: the caller's promise; constants are read before the call returns.
            Ok(unsafe {
                pack.library.cudnnBackendExecute(handle, descriptors[descriptors.len() - 1].raw, pack.raw)
            }?)
        })
    }
}

impl Drop for Plan {
    fn drop(&mut self) {
        // Each descriptor goes before its parts, with the context current that holds the plan's kernels.
        let _ = self.maker.lend(|_| {
            self.descriptors.lock().drain(..).rev().for_each(drop);
            Ok(())
        });
    }
}
