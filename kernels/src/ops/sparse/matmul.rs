//! The matmul of a packed sparse matrix and a dense one, on a GPU.

use hotloop_hl::cuda::Gpu;
use hotloop_hl::{Result, ensure, error};

use super::plan::Plan;
use super::{Packing, ensure_plain, search};
use crate::cuda::Compiler;
use crate::{Call, CpuPlan, CudaPlan, DType, Op, View, Views};

/// A function that a sparse matmul can apply to its result.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Activation {
    /// 0 up to the threshold, and above it min(x, bound).
    Relu {
        /// The largest value that becomes 0.
        threshold: f32,
        /// The largest result.
        bound: f32,
    },
    /// GELU in its tanh form, times a scale.
    Gelu {
        /// What the result is multiplied by.
        scale: f32,
    },
}

/// How split-K reduces its partial sums. Compute capability 8 has the first two ways, 9.0 only the last,
/// and 10.0 the four between.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum SplitK {
    /// In the matmul's own kernel.
    OneKernel = 1,
    /// In a second kernel.
    TwoKernels,
    /// As the library sees fit.
    Heuristic,
    /// Not at all: only the output is shared out.
    DataParallel,
    /// In equal parts.
    Even,
    /// In parts that even out the multiprocessors' work.
    Stream,
    /// In segments whose number the library chooses.
    Segments,
}

/// What is fixed of cuSPARSELt's algorithm.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Algorithm {
    /// The number of the kernel.
    pub config: Option<u32>,
    /// The parts of each sum, and how they are joined.
    pub split: Option<(u32, SplitK)>,
    /// The buffers for those parts.
    pub buffers: Option<u32>,
}

/// `activation(alpha dense sparse' + beta addend + bias)`: `[batch, n, m]` from `[batch, n, k]` and `[batch, m, k]`.
///
/// The inputs are the packed matrix and the dense one; then, where asked for, the addend with the output's type and
/// layout, the `[batch, m]` bias, and the `[m]` f32 alpha and beta.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SparseMatmul {
    /// The sparse matrix's packing.
    pub packing: Packing,
    /// The type of the result.
    pub output: DType,
    /// Whether neighbours in the result's memory lie along `n`.
    pub transposed: bool,
    /// Alpha and beta; none if they are inputs.
    pub scalars: Option<[f32; 2]>,
    /// Whether there is an addend.
    pub addend: bool,
    /// Whether there is a bias.
    pub bias: bool,
    /// What is applied last.
    pub activation: Option<Activation>,
    /// What is fixed of the algorithm. If nothing is, a step searches.
    pub algorithm: Algorithm,
}

impl SparseMatmul {
    /// The bare matmul.
    pub fn new(packing: Packing, output: DType, transposed: bool) -> SparseMatmul {
        let (scalars, algorithm) = (Some([1.0, 0.0]), Algorithm::default());
        SparseMatmul {
            packing,
            output,
            transposed,
            scalars,
            addend: false,
            bias: false,
            activation: None,
            algorithm,
        }
    }

    /// What `n` must be a multiple of.
    pub fn multiple(dtype: DType) -> usize {
        (16 / dtype.size()).max(8)
    }

    /// Whether a `[batch, n, k]` view can be the dense operand without a copy.
    pub fn accepts(view: &View) -> bool {
        let (&[batch, n, k], &[between, down, across]) = (view.shape(), view.strides()) else { return false };
        let size = view.dtype().size();
        // The tensor cores transpose only 16-bit operands.
        let has_lines = across == 1 && down >= k || size == 2 && down == 1 && across >= n;
        let leading = down.max(across);
        let steps = view.offset() | leading | if batch > 1 { between } else { 0 };
        has_lines && (steps * size).is_multiple_of(16)
    }

    /// The type that the library takes the bias in.
    pub fn bias_type(&self, gpu: &Gpu) -> DType {
        let is_wide =
            !self.output.is_float() || self.packing.dtype == DType::I8 && gpu.target().architecture < 90;
        if is_wide { DType::F32 } else { self.output }
    }

    /// The view of the result, for `n` rows of the dense operand.
    pub fn result(&self, n: usize) -> Result<View> {
        let [batch, m, _] = self.packing.shape;
        View::in_order(self.output, &[batch, n, m], if self.transposed { &[0, 2, 1] } else { &[0, 1, 2] })
    }

    /// How many kernels the library has for this matmul with `dense`, or why it has none.
    pub fn configs(&self, gpu: &'static Gpu, dense: &View) -> Result<u32> {
        ensure!(Self::accepts(dense), "{dense:?} is not aligned");
        Ok(Plan::kept(gpu, self, dense, "", || Plan::new(gpu, self, dense))?.configs)
    }
}

// SAFETY: the sizes and layouts that the library is given are those checked here and in `prepare_cuda`.
unsafe impl Op for SparseMatmul {
    fn name(&self) -> &str {
        "sparse_matmul"
    }

    fn outputs(&self, inputs: &[View]) -> Result<Views> {
        let vectors = if self.scalars.is_some() { 0 } else { 2 };
        let expected = 2 + usize::from(self.addend) + usize::from(self.bias) + vectors;
        ensure!(inputs.len() == expected, "expected {expected} inputs, found {}", inputs.len());
        let (packed, dense, [batch, m, k]) = (&inputs[0], &inputs[1], self.packing.shape);
        ensure_plain(&inputs[..1])?;
        ensure_plain(&inputs[2 + usize::from(self.addend)..])?;
        ensure!(
            packed.byte_end() == batch * self.packing.bytes,
            "{packed:?} is not packed as {:?}",
            self.packing
        );
        let n = dense.dims::<3>()?[1];
        let fits =
            dense.shape() == [batch, n, k] && dense.dtype() == self.packing.dtype && Self::accepts(dense);
        ensure!(fits, "cannot multiply {dense:?} by {:?}", self.packing);
        ensure!(
            self.output.is_float() || matches!(self.output, DType::I8 | DType::I32),
            "cannot give {}",
            self.output
        );

        let (result, mut extras) = (self.result(n)?, inputs[2..].iter());
        for addend in extras.by_ref().take(self.addend.into()) {
            ensure!(*addend == result, "cannot add {addend:?} to {result:?}");
        }
        for bias in extras.by_ref().take(self.bias.into()) {
            ensure!(bias.shape() == [batch, m], "cannot add {bias:?} to {result:?}");
        }
        for vector in extras {
            ensure!(vector.shape() == [m] && vector.dtype() == DType::F32, "cannot scale by {vector:?}");
        }
        Ok(Views::from_elem(result, 1))
    }

    /// Half of the dense matmul's.
    fn flops(&self, call: &Call) -> u64 {
        (call.outputs()[0].len() as u64).saturating_mul(self.packing.shape[2] as u64)
    }

    fn prepare_cpu(&self, _: &Call) -> Result<CpuPlan> {
        Err(error!(Invalid, "only a GPU multiplies a packed matrix"))
    }

    fn prepare_cuda(&self, call: &Call, compiler: &Compiler) -> Result<CudaPlan> {
        let gpu = compiler.gpu().ok_or_else(|| error!(Invalid, "a packing is for a GPU that is present"))?;
        if self.bias {
            let (found, wanted) = (call.inputs()[2 + usize::from(self.addend)].dtype(), self.bias_type(gpu));
            ensure!(found == wanted, "the bias is {found}, not {wanted}");
        }
        let plan = search::best(gpu, self, call, compiler)?;
        // SAFETY: the frame holds the views that the plan was made for.
        Ok(CudaPlan::new(plan.workspace, move |stream, frame| unsafe { plan.launch(stream, frame) }))
    }
}
