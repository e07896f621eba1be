//! Describing a graph of operations on tensors of four axes to cuDNN, and planning it.

use hotloop_hl::Result;
use hotloop_hl::cuda::Launcher;

use crate::cudnn::Handle;
use crate::cudnn::backend::Descriptor;
use crate::cudnn::plan::{Notes, Operations, Plan};
use crate::cudnn::sys::cudnnBackendAttributeName_t::{self as Attribute, *};
use crate::cudnn::sys::cudnnBackendDescriptorType_t::{self as Kind, *};
use crate::cudnn::sys::cudnnBackendHeurMode_t::CUDNN_HEUR_MODE_A;
use crate::cudnn::sys::cudnnBackendNumericalNote_t::CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC;
use crate::cudnn::sys::cudnnDataType_t::{self as DataType, *};
use crate::cudnn::sys::{cudnnPointwiseMode_t as Pointwise, cudnnReduceTensorOp_t as Reduce};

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
    /// Its position among the graph's descriptors.
    part: usize,
    pub layout: Layout,
}

/// For the M, N and K of a product: perhaps an i32 tensor that says how much of that axis is real in each item.
pub(super) type Extents = [Option<Value>; 3];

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
    operations: Vec<Descriptor>,
    sources: Vec<(i64, Source)>,
}

impl Graph {
    /// Finishes a descriptor that operations will refer to, and returns its position.
    fn keep(&mut self, descriptor: Descriptor) -> Result<usize> {
        self.descriptors.push(descriptor.finish()?);
        Ok(self.descriptors.len() - 1)
    }

    fn tensor(&mut self, of: DataType, layout: Layout, source: Option<Source>) -> Result<Value> {
        let id = self.descriptors.len() as i64 + 1;
        self.sources.extend(source.map(|source| (id, source)));
        let descriptor = Descriptor::new(CUDNN_BACKEND_TENSOR_DESCRIPTOR)?
            .set(CUDNN_ATTR_TENSOR_UNIQUE_ID, &id)?
            .set(CUDNN_ATTR_TENSOR_DATA_TYPE, &of)?
            .list(CUDNN_ATTR_TENSOR_DIMENSIONS, &layout.shape.map(|size| size as i64))?
            .list(CUDNN_ATTR_TENSOR_STRIDES, &layout.strides.map(|stride| stride as i64))?
            .set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, &16i64)?
            .set(CUDNN_ATTR_TENSOR_IS_VIRTUAL, &source.is_none())?
            .set(CUDNN_ATTR_TENSOR_IS_BY_VALUE, &matches!(source, Some(Source::Constant(_))))?;
        Ok(Value { part: self.keep(descriptor)?, layout })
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

    fn operation(&mut self, kind: Kind, parts: impl IntoIterator<Item = (Attribute, usize)>) -> Result<()> {
        let set = |own: Descriptor, (name, part): (Attribute, usize)| own.set(name, &self.descriptors[part]);
        let operation = parts.into_iter().try_fold(Descriptor::new(kind)?, set)?.finish()?;
        self.operations.push(operation);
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
            .set(CUDNN_ATTR_POINTWISE_MODE, &mode)?
            .set(CUDNN_ATTR_POINTWISE_MATH_PREC, &CUDNN_DATA_FLOAT)?;
        if let Some(axis) = axis {
            how = how.set(CUDNN_ATTR_POINTWISE_AXIS, &axis)?;
        }
        let parts = [
            (CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, self.keep(how)?),
            (CUDNN_ATTR_OPERATION_POINTWISE_YDESC, out.part),
        ];
        let names = [
            CUDNN_ATTR_OPERATION_POINTWISE_XDESC,
            CUDNN_ATTR_OPERATION_POINTWISE_BDESC,
            CUDNN_ATTR_OPERATION_POINTWISE_TDESC,
        ];
        let operands = names.into_iter().zip(operands.iter().map(|operand| operand.part));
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

    /// An elementwise operation whose result is a virtual boolean, with the first operand's shape.
    pub fn test(&mut self, mode: Pointwise, operands: &[Value]) -> Result<Value> {
        let out = self.inner(CUDNN_DATA_BOOLEAN, operands[0].layout.shape)?;
        self.map_into(mode, operands, out)
    }

    /// `x` where `allowed` holds, and minus infinity elsewhere.
    pub fn only(&mut self, x: Value, allowed: Value) -> Result<Value> {
        let never = self.constant(f32::NEG_INFINITY)?;
        self.map(Pointwise::CUDNN_POINTWISE_BINARY_SELECT, &[x, never, allowed])
    }

    /// The position of each element of `x` along `axis`.
    pub fn positions(&mut self, x: Value, axis: i64) -> Result<Value> {
        let out = self.inner(CUDNN_DATA_INT32, x.layout.shape)?;
        self.pointwise(Pointwise::CUDNN_POINTWISE_GEN_INDEX, Some(axis), &[x], out)
    }

    /// Combines `x` along the axis on which `out` is smaller.
    pub fn reduce_into(&mut self, operator: Reduce, x: Value, out: Value) -> Result<Value> {
        let how = Descriptor::new(CUDNN_BACKEND_REDUCTION_DESCRIPTOR)?
            .set(CUDNN_ATTR_REDUCTION_OPERATOR, &operator)?
            .set(CUDNN_ATTR_REDUCTION_COMP_TYPE, &CUDNN_DATA_FLOAT)?;
        let parts = [
            (CUDNN_ATTR_OPERATION_REDUCTION_DESC, self.keep(how)?),
            (CUDNN_ATTR_OPERATION_REDUCTION_XDESC, x.part),
            (CUDNN_ATTR_OPERATION_REDUCTION_YDESC, out.part),
        ];
        self.operation(CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR, parts).map(|()| out)
    }

    pub fn reduce_rows(&mut self, operator: Reduce, x: Value) -> Result<Value> {
        let [batch, heads, rows, _] = x.layout.shape;
        let out = self.inner(CUDNN_DATA_FLOAT, [batch, heads, rows, 1])?;
        self.reduce_into(operator, x, out)
    }

    pub fn product_into(&mut self, a: Value, b: Value, extents: Extents, out: Value) -> Result<Value> {
        let how = Descriptor::new(CUDNN_BACKEND_MATMUL_DESCRIPTOR)?
            .set(CUDNN_ATTR_MATMUL_COMP_TYPE, &CUDNN_DATA_FLOAT)?;
        let parts = [
            (CUDNN_ATTR_OPERATION_MATMUL_DESC, self.keep(how)?),
            (CUDNN_ATTR_OPERATION_MATMUL_ADESC, a.part),
            (CUDNN_ATTR_OPERATION_MATMUL_BDESC, b.part),
            (CUDNN_ATTR_OPERATION_MATMUL_CDESC, out.part),
        ];
        let names = [
            CUDNN_ATTR_OPERATION_MATMUL_GEMM_M_OVERRIDE_DESC,
            CUDNN_ATTR_OPERATION_MATMUL_GEMM_N_OVERRIDE_DESC,
            CUDNN_ATTR_OPERATION_MATMUL_GEMM_K_OVERRIDE_DESC,
        ];
        let extents = names.into_iter().zip(extents).filter_map(|(name, own)| Some((name, own?.part)));
        self.operation(CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR, parts.into_iter().chain(extents))
            .map(|()| out)
    }

    pub fn product(&mut self, a: Value, b: Value, extents: Extents, of: DataType) -> Result<Value> {
        let [batch, heads, rows, _] = a.layout.shape;
        let out = self.inner(of, [batch, heads, rows, b.layout.shape[3]])?;
        self.product_into(a, b, extents, out)
    }

    /// `x` with its last two axes swapped, as a virtual tensor of type `of`.
    pub fn transpose(&mut self, x: Value, of: DataType) -> Result<Value> {
        let out = self.tensor(of, x.layout.transposed(), None)?;
        let parts =
            [(CUDNN_ATTR_OPERATION_RESHAPE_XDESC, x.part), (CUDNN_ATTR_OPERATION_RESHAPE_YDESC, out.part)];
        self.operation(CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR, parts).map(|()| out)
    }

    /// Compiles the graph with the first of cuDNN's suggestions that takes it.
    pub fn compile(self, handle: &Handle, deterministic: bool) -> Result<Compiled> {
        let allows = |notes: &Notes| !(deterministic && notes.has(CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC));
        let operations = Operations::new(handle, self.descriptors, self.operations)?;
        let plan = operations.plans(CUDNN_HEUR_MODE_A, 1, usize::MAX, allows)?.remove(0);
        Ok(Compiled { plan, sources: self.sources })
    }
}

/// A graph's plan, and where its tensors come from.
pub(super) struct Compiled {
    plan: Plan,
    sources: Vec<(i64, Source)>,
}

impl Compiled {
    pub fn workspace(&self) -> usize {
        self.plan.workspace
    }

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
        // SAFETY: the caller's promise; constants are read before the call returns.
        unsafe { self.plan.launch(handle, stream, &ids, &addresses, workspace) }
    }
}
