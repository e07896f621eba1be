//! Compressing a matrix into the form that cuSPARSELt multiplies.

use hotloop_hl::cuda::{Gpu, Launcher};
use hotloop_hl::{ALIGNMENT, Result, ensure, error};

use super::library::{Handle, Layout, Object, element};
use super::{Fp8, ensure_plain, shortcut};
use crate::cuda::Compiler;
use crate::op::exactly;
use crate::{Call, CpuPlan, CudaPlan, DType, Op, View, Views};

/// Says how a sparse matrix is packed for one GPU. As an operation, it packs one, without a check.
///
/// The input is `[batch, rows, columns]`, or `[batch, columns, rows]` if transposed. The output is bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Packing {
    pub(super) dtype: DType,
    pub(super) fp8: Option<Fp8>,
    pub(super) shape: [usize; 3],
    is_input_transposed: bool,
    /// Whether the library is given the transpose. Our own kernel undoes that as it packs.
    pub(super) transposed: bool,
    is_ours: bool,
    /// Of each matrix. A batch is packed and multiplied one by one: the library's own batches give wrong results
    /// from a matrix that was packed without a plan.
    pub(super) bytes: usize,
    pub(super) workspace: usize,
}

impl Packing {
    /// What the rows and the columns must be multiples of.
    pub fn multiple(dtype: DType) -> usize {
        32 / dtype.size()
    }

    /// The packing of `[batch, rows, columns]`, or why `gpu` has none. With `fp8`, the type is `U8`.
    pub fn new(
        gpu: &'static Gpu,
        types: (DType, Option<Fp8>),
        shape: [usize; 3],
        transposed: bool,
    ) -> Result<Packing> {
        let upright = Self::of_library(gpu, types, shape, false)?;
        if shortcut::fits(gpu, &upright)? {
            return Ok(Packing { is_input_transposed: transposed, is_ours: true, ..upright });
        }
        if transposed { Self::of_library(gpu, types, shape, true) } else { Ok(upright) }
    }

    pub(super) fn of_library(
        gpu: &'static Gpu,
        (dtype, fp8): (DType, Option<Fp8>),
        shape: [usize; 3],
        transposed: bool,
    ) -> Result<Packing> {
        let is_known =
            if fp8.is_some() { dtype == DType::U8 } else { dtype.is_float() || dtype == DType::I8 };
        ensure!(is_known, "a sparse matrix cannot hold {dtype}");
        let fits = |size: &usize| (1..=i32::MAX as usize).contains(size);
        ensure!(shape.iter().all(fits), "cuSPARSELt does not take a shape of {shape:?}");
        let (found, (needed, card)) =
            (gpu.target().architecture, if fp8.is_some() { (89, "L4") } else { (80, "A100") });
        if found < needed {
            return Err(error!(
                Unavailable,
                "these sparse matmuls need compute capability {}.{} (an {card} or later), and {} has {}.{}",
                needed / 10,
                needed % 10,
                gpu.device(),
                found / 10,
                found % 10
            ));
        }
        let mut packing = Packing {
            dtype,
            fp8,
            shape,
            is_input_transposed: transposed,
            transposed,
            is_ours: false,
            bytes: 0,
            workspace: 0,
        };
        let handle = Handle::of(gpu)?;
        let (_current, _turn) = (gpu.enter()?, handle.turn.lock());
        let matrix = packing.layout().describe(handle)?;
        let (bytes, workspace) = (&raw mut packing.bytes, &raw mut packing.workspace);
        // SAFETY: the descriptor is alive, and the results have valid places.
        unsafe {
            handle.library.cusparseLtSpMMACompressedSize2(handle.raw(), matrix.raw(), bytes, workspace)
        }?;
        Ok(Packing { bytes: packing.bytes.next_multiple_of(ALIGNMENT), ..packing })
    }

    /// The batch, the rows and the columns.
    pub fn shape(&self) -> [usize; 3] {
        self.shape
    }

    pub(super) fn layout(&self) -> Layout {
        let [_, rows, columns] = self.shape;
        let shape = if self.transposed { [columns, rows] } else { [rows, columns] };
        Layout {
            element: element(self.dtype, self.fp8),
            shape,
            by_column: false,
            leading: shape[1],
            is_sparse: true,
        }
    }

    /// # Safety
    /// `matrix` describes this packing. The addresses hold the dense matrix, the packed one and the workspace.
    pub(super) unsafe fn launch(
        &self,
        handle: &Handle,
        matrix: &Object,
        stream: &Launcher,
        [from, to, workspace]: [usize; 3],
    ) -> Result<()> {
        let (_turn, transpose) = (handle.turn.lock(), self.transposed.into());
        let [batch, rows, columns] = self.shape;
        for item in 0..batch {
            let (from, to) = (from + item * rows * columns * self.dtype.size(), to + item * self.bytes);
            #[rustfmt::skip]
            // SAFETY: the caller's promise.
            unsafe {
                handle.library.cusparseLtSpMMACompress2(
                    handle.raw(), matrix.raw(), 1, transpose, from, to, workspace, stream.handle(),
                )?;
            };
        }
        Ok(())
    }
}

// SAFETY: the library stated the sizes of the output and the workspace. What it leaves unwritten it never reads.
unsafe impl Op for Packing {
    fn name(&self) -> &str {
        "sparse_pack"
    }

    fn outputs(&self, inputs: &[View]) -> Result<Views> {
        let [matrix] = exactly(inputs)?;
        ensure_plain(inputs)?;
        let [batch, rows, columns] = self.shape;
        let shape = if self.is_input_transposed { [batch, columns, rows] } else { self.shape };
        ensure!(matrix.dtype() == self.dtype && matrix.shape() == shape, "{matrix:?} does not fit {self:?}");
        Ok(Views::from_elem(View::dense(DType::U8, &[batch, self.bytes])?, 1))
    }

    fn prepare_cpu(&self, _: &Call) -> Result<CpuPlan> {
        Err(error!(Invalid, "only a GPU packs a sparse matrix"))
    }

    fn prepare_cuda(&self, _: &Call, compiler: &Compiler) -> Result<CudaPlan> {
        let gpu = compiler.gpu().ok_or_else(|| error!(Invalid, "a packing is for a GPU that is present"))?;
        let (packing, handle) = (*self, Handle::of(gpu)?);
        if self.is_ours {
            let kernel = shortcut::kernel(compiler, self.is_input_transposed)?;
            // SAFETY: these are the frame's views.
            return Ok(CudaPlan::new(0, move |stream, frame| unsafe {
                shortcut::launch(kernel, &packing, stream, [frame.inputs[0], frame.outputs[0]])
            }));
        }
        let (_current, _turn) = (gpu.enter()?, handle.turn.lock());
        let matrix = packing.layout().describe(handle)?;
        Ok(CudaPlan::new(self.workspace, move |stream, frame| {
            // SAFETY: these are the frame's views.
            unsafe {
                packing.launch(handle, &matrix, stream, [frame.inputs[0], frame.outputs[0], frame.workspace])
            }
        }))
    }
}
