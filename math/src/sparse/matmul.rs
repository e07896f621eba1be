//! Matmuls with a sparse matrix, and what is done to them before they are stored.
//!
//! Each becomes `[batch, n, k]` times the transpose of `[batch, m, k]`. cuSPARSELt does as much of that as it can.
//! The rest is stated here in basic operations, which is also the whole of it on a CPU.

use hotloop_hl::{Result, Worker, error};
use hotloop_kernels::ops::sparse::{Activation, Algorithm, SplitK};
use hotloop_kernels::{DType, Dims};

use super::SparseMatrix;
use super::cores::{Epilogue, Request};
use crate::tensor::require;
use crate::{Modes, Tensor};

const NAME: &str = "sparse_matmul";

/// A matmul with a [`SparseMatrix`] on either side: `activation(alpha a b + beta addend + bias)`.
///
/// Vectors have an element for each *feature*: each row of a sparse matrix on the left, or each column of one on
/// the right. Sums are f32, or i32 for i8. Gradients flow to all but the sparse matrix, except in i8 and fp8.
///
/// ```
/// # use hotloop_math::sparse::{SparseMatrix, SparseProduct};
/// # use hotloop_math::{DType, Tensor};
/// let sparse = SparseMatrix::compress(&Tensor::from_slice(&[3i8, 0, 0, 4, 0, -9, 0, 0], [2, 4])?)?;
/// let product = SparseProduct::new().alpha(2.0).relu().output(DType::I8);
/// assert_eq!(product.left(&sparse, &Tensor::ones([4, 1], DType::I8)?)?.to_vec::<i8>()?, [14, 0]);
/// # Ok::<(), hotloop_hl::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct SparseProduct {
    epilogue: Epilogue,
    output: Option<DType>,
    algorithm: Algorithm,
    blocks: Option<(usize, [Tensor; 2])>,
}

/// A matmul in the one form that all take.
struct Problem<'a> {
    sparse: &'a SparseMatrix,
    /// Whether the sums run along the compressed rows.
    is_along_rows: bool,
    /// `[batch, n, k]`, with the sparse matrix's type.
    dense: Tensor,
    m: usize,
    /// The result's shape, with the features last.
    shape: Dims,
    request: Request,
}

impl SparseProduct {
    /// The bare matmul.
    pub fn new() -> Self {
        Self::default()
    }

    /// Multiplies the product by a number.
    pub fn alpha(mut self, alpha: f64) -> Self {
        self.epilogue.alpha = Some(alpha);
        self
    }

    /// Multiplies the product by a factor for each feature, or by one factor that is on the device.
    pub fn alpha_vector(mut self, alpha: &Tensor) -> Self {
        self.epilogue.alpha_vector = Some(alpha.clone());
        self
    }

    /// Adds `beta` times `addend`, which broadcasts to the result. With a beta of 0 it is not read.
    pub fn add(mut self, addend: &Tensor, beta: f64) -> Self {
        self.epilogue.addend = (beta != 0.0).then(|| (addend.clone(), beta));
        self
    }

    /// Multiplies the addend as [`alpha_vector`](Self::alpha_vector) does the product.
    pub fn beta_vector(mut self, beta: &Tensor) -> Self {
        self.epilogue.beta_vector = Some(beta.clone());
        self
    }

    /// Adds `[features]`, or `[batch..., features]` for a batch of sparse matrices.
    pub fn bias(mut self, bias: &Tensor) -> Self {
        self.epilogue.bias = Some(bias.clone());
        self
    }

    /// Applies max(x, 0). NaN may become 0.
    pub fn relu(self) -> Self {
        self.relu_within(0.0, f64::INFINITY)
    }

    /// Makes values up to `threshold` zero, and the others at most `bound`. NaN may become 0.
    pub fn relu_within(mut self, threshold: f64, bound: f64) -> Self {
        self.epilogue.activation =
            Some(Activation::Relu { threshold: threshold as f32, bound: bound as f32 });
        self
    }

    /// Applies GELU in its tanh form, and multiplies by `scale`.
    pub fn gelu(mut self, scale: f64) -> Self {
        self.epilogue.activation = Some(Activation::Gelu { scale: scale as f32 });
        self
    }

    /// Sets the result's type. i8 gives i32 unless told i8, f16 or bf16; fp8 gives bf16 unless told f16 or f32; the
    /// other types give their own. Integers are rounded to nearest even, and stop at their limits.
    pub fn output(self, dtype: DType) -> Self {
        SparseProduct { output: Some(dtype), ..self }
    }

    /// Scales each `block` neighbours along the sums of fp8 operands by a factor of their own. `block` is 32 or 64,
    /// and each tensor of factors has its operand's shape, with that axis divided by it.
    ///
    /// On a GPU this needs compute capability 10.0. The matmul is dense.
    pub fn block_scales(self, block: usize, sparse: &Tensor, dense: &Tensor) -> Self {
        SparseProduct { blocks: Some((block, [sparse.clone(), dense.clone()])), ..self }
    }

    /// Uses cuSPARSELt's kernel of this number, which is below [`algorithms`](Self::algorithms), and not a search.
    pub fn algorithm(mut self, number: u32) -> Self {
        self.algorithm.config = Some(number);
        self
    }

    /// Has cuSPARSELt cut each sum into `parts`, with this many `buffers` if not its own choice.
    /// A `mode` that the GPU lacks is an error.
    pub fn split_k(mut self, parts: u32, mode: SplitK, buffers: Option<u32>) -> Self {
        (self.algorithm.split, self.algorithm.buffers) = (Some((parts, mode)), buffers);
        self
    }

    /// How many kernels cuSPARSELt has for `sparse` times `dense`; 0 if that matmul is dense.
    #[track_caller]
    pub fn algorithms(&self, sparse: &SparseMatrix, dense: &Tensor) -> Result<u32> {
        let problem = self.problem(sparse, dense, true)?;
        let request = Request { algorithm: Algorithm::default(), ..problem.request };
        problem.packed().map_or(Ok(0), |packed| packed.configs(&problem.dense, request))
    }

    /// `[batch..., m, k]` by `[..., k, n]`. A batch of sparse matrices takes one dense one, or as many.
    #[track_caller]
    pub fn left(&self, sparse: &SparseMatrix, dense: &Tensor) -> Result<Tensor> {
        self.run(&self.problem(sparse, dense, true)?)?.t()
    }

    /// `[..., n, k]` by `[batch..., k, m]`. A batch of sparse matrices takes one dense one, or as many.
    #[track_caller]
    pub fn right(&self, dense: &Tensor, sparse: &SparseMatrix) -> Result<Tensor> {
        self.run(&self.problem(sparse, dense, false)?)
    }

    #[track_caller]
    fn problem<'a>(&self, sparse: &'a SparseMatrix, dense: &Tensor, is_left: bool) -> Result<Problem<'a>> {
        let (own, given) = (sparse.shape(), dense.shape().to_vec());
        let (batch, inner) = own.split_at(own.len() - 2);
        let (m, k, [left, right]) =
            if is_left { (inner[0], inner[1], [&own, &given]) } else { (inner[1], inner[0], [&given, &own]) };
        let least = if is_left || !batch.is_empty() { 2 } else { 1 };
        require!(dense, NAME, dense.rank() >= least, "cannot multiply {left:?} by {right:?}: too few axes");
        require!(
            dense,
            NAME,
            dense.device() == sparse.device(),
            "the sparse matrix is on {}",
            sparse.device()
        );
        let dense = if is_left { dense.t()? } else { dense.clone() };
        let (outer, other_k) = (&dense.shape()[..dense.rank() - 1], dense.shape()[dense.rank() - 1]);
        require!(dense, NAME, k == other_k, "cannot multiply {left:?} by {right:?}: the inner sizes differ");

        let (stored, found) = (sparse.values.dtype(), dense.dtype());
        let typed = match sparse.fp8 {
            Some(format) if found.is_float() => dense.to_fp8(format)?,
            None if found.is_float() && stored.is_float() => dense.cast(stored)?,
            _ => dense.clone(),
        };
        require!(dense, NAME, typed.dtype() == stored, "cannot multiply {sparse:?} and {found}");
        let outputs = match stored {
            DType::I8 => &[DType::I32, DType::I8, DType::F16, DType::Bf16][..],
            DType::U8 => &[DType::Bf16, DType::F16, DType::F32],
            _ => &[stored],
        };
        let output = self.output.unwrap_or(outputs[0]);
        require!(dense, NAME, outputs.contains(&output), "{sparse:?} gives one of {outputs:?}, not {output}");

        let (shape, dense) = if batch.is_empty() {
            ([outer, &[m]].concat(), typed.reshape([1, outer.iter().product(), k])?)
        } else {
            let (n, fits) = (outer[outer.len() - 1], outer.len() == 1 || outer[..outer.len() - 1] == *batch);
            require!(dense, NAME, fits, "cannot multiply {left:?} by {right:?}: the batches differ");
            let whole = typed.broadcast_to([batch, &[n, k]].concat())?;
            ([batch, &[n, m]].concat(), whole.reshape([batch.iter().product(), n, k])?)
        };
        let request = Request { output, transposed: is_left, algorithm: self.algorithm };
        Ok(Problem {
            sparse,
            is_along_rows: is_left != sparse.transposed,
            dense,
            m,
            shape: shape.into(),
            request,
        })
    }

    /// The epilogue, checked, with its tensors shaped for `[batch, n, m]`.
    #[track_caller]
    fn epilogue_of(&self, problem: &Problem) -> Result<Epilogue> {
        let (mut epilogue, dense, m) = (self.epilogue.clone(), &problem.dense, problem.m);
        let [batch, n, _] = dense.dims()?;
        if epilogue.addend.is_none() {
            epilogue.beta_vector = None;
        }
        for vector in [&mut epilogue.alpha_vector, &mut epilogue.beta_vector].into_iter().flatten() {
            let fits = vector.len() == 1 || vector.shape() == [m];
            require!(dense, NAME, fits, "factors of shape {:?} do not fit {m} features", vector.shape());
            *vector = vector.reshape([vector.len()])?.cast(DType::F32)?;
        }
        if let Some(bias) = &mut epilogue.bias {
            let each = [&problem.sparse.shape[..problem.sparse.shape.len() - 2], &[m]].concat();
            let fits = bias.shape() == [m] || bias.shape() == each;
            require!(dense, NAME, fits, "a bias of shape {:?} does not fit {m} features", bias.shape());
            *bias = bias.reshape([if bias.rank() == 1 { 1 } else { batch }, 1, m])?;
        }
        if let Some((addend, _)) = &mut epilogue.addend {
            let (mut shape, last) = (problem.shape.clone(), problem.shape.len() - 1);
            let whole = if problem.request.transposed {
                shape.swap(last - 1, last);
                addend.broadcast_to(shape)?.t()?
            } else {
                addend.broadcast_to(shape)?
            };
            *addend = whole.reshape([batch, n, m])?;
        }
        if let Some(Activation::Relu { threshold, bound }) = epilogue.activation {
            require!(
                dense,
                NAME,
                threshold <= bound,
                "a ReLU's threshold {threshold} is not below its bound {bound}"
            );
        }
        Ok(epilogue)
    }

    #[track_caller]
    fn run(&self, problem: &Problem) -> Result<Tensor> {
        let (epilogue, request) = (self.epilogue_of(problem)?, problem.request);
        if let Some((block, scales)) = &self.blocks {
            return epilogue
                .apply(&problem.in_blocks(*block, scales)?, request.output)?
                .reshape(&problem.shape);
        }
        let is_tracked =
            Modes::current().gradients && epilogue.tensors().chain([&problem.dense]).any(Tensor::is_tracked);
        // The library takes the addend in the result's type, which must lose nothing.
        let is_exact = epilogue.addend.as_ref().is_none_or(|(addend, _)| addend.dtype() == request.output);
        if let Some(packed) = problem.packed().filter(|_| !is_tracked && is_exact)
            && let Ok(result) = packed.matmul(&problem.dense, &epilogue, request)?
        {
            return result.reshape(&problem.shape);
        }
        epilogue.apply(&problem.bare()?, request.output)?.reshape(&problem.shape)
    }
}

impl Problem<'_> {
    fn packed(&self) -> Option<&super::Packed> {
        // Sparse cores round f32 to TF32.
        let is_precise = self.dense.dtype() != DType::F32 || Modes::current().tf32;
        self.sparse.packed.as_ref().filter(|_| self.is_along_rows && is_precise && !self.dense.is_empty())
    }

    /// `[batch, n, k]` and `[batch, m, k]`, with fp8 as bf16.
    #[track_caller]
    fn operands(&self) -> Result<[Tensor; 2]> {
        let matrix = self.sparse.expanded()?;
        let dense = self.sparse.fp8.map_or(Ok(self.dense.clone()), |format| self.dense.fp8_values(format))?;
        Ok([dense, if self.is_along_rows { matrix } else { matrix.t()? }])
    }

    /// The matmul, in the widest type that is at hand.
    #[track_caller]
    fn bare(&self) -> Result<Tensor> {
        let dtype = self.dense.dtype();
        if let Some(packed) = self.packed() {
            let output = match dtype {
                DType::I8 => DType::I32,
                DType::U8 => DType::F32,
                float => float,
            };
            match packed.matmul(&self.dense, &Epilogue::default(), Request { output, ..self.request })? {
                Ok(product) => {
                    let sparse = self.sparse.clone();
                    let rule = move |back: &crate::Backward, _| back.gradient.matmul(&sparse.expanded()?);
                    return Ok(product.with_gradient(&[&self.dense], rule));
                }
                Err(refusal) if self.request.algorithm != Algorithm::default() => {
                    return Err(self.dense.blame(NAME)(refusal));
                }
                Err(_) => {}
            }
        }
        let [dense, matrix] = self.operands()?;
        let (dense, matrix) = (dense.cast(DType::F32)?, matrix.cast(DType::F32)?.t()?);
        if dtype != DType::I8 {
            return dense.matmul(&matrix);
        }
        // An f32 sum of this many products of bytes is exact.
        const EXACT: usize = 1024;
        let k = dense.shape()[2];
        let part = |start: usize| {
            let range = start..k.min(start + EXACT);
            dense.slice(2, range.clone())?.matmul(&matrix.slice(1, range)?)?.cast(DType::I32)
        };
        (EXACT..k).step_by(EXACT).try_fold(part(0)?, |sum, start| sum.add(part(start)?))
    }

    #[track_caller]
    fn in_blocks(&self, block: usize, [of_sparse, of_dense]: &[Tensor; 2]) -> Result<Tensor> {
        let (dense, [batch, n, k]) = (&self.dense, self.dense.dims()?);
        require!(dense, NAME, self.sparse.fp8.is_some(), "block scales are for fp8, not {:?}", self.sparse);
        require!(dense, NAME, matches!(block, 32 | 64), "a block has 32 or 64 elements, not {block}");
        require!(dense, NAME, k % block == 0, "blocks of {block} do not divide sums of {k}");
        let found = Worker::stream_on(dense.device())?.gpu().map(|gpu| gpu.target().architecture);
        if let Some(found) = found.filter(|&found| found < 100) {
            let (major, minor) = (found / 10, found % 10);
            let needed = "block scales need a GPU of compute capability 10.0 (a B200 or later)";
            return Err(dense.blame(NAME)(error!(Unavailable, "{needed}, and this one has {major}.{minor}")));
        }
        let [of_dense, of_sparse] = if self.request.transposed {
            [of_dense.t()?, of_sparse.clone()]
        } else {
            [of_dense.clone(), of_sparse.t()?]
        };
        let scaled = |operand: Tensor, scales: &Tensor, rows: usize| {
            let (blocks, each) = (k / block, scales.len() == batch * rows * (k / block));
            let fits = scales.shape().last() == Some(&blocks) && (each || scales.len() == rows * blocks);
            require!(
                dense,
                NAME,
                fits,
                "{} block scales do not fit {rows} sums of {blocks} blocks",
                scales.len()
            );
            let scales = scales.cast(DType::F32)?.reshape([if each { batch } else { 1 }, rows, blocks, 1])?;
            operand.reshape([batch, rows, blocks, block])?.mul(scales)?.reshape([batch, rows, k])
        };
        let [values, matrix] = self.operands()?;
        scaled(values, &of_dense, n)?.matmul(&scaled(matrix, &of_sparse, self.m)?.t()?)
    }
}

impl Epilogue {
    fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        let addend = self.addend.as_ref().map(|(addend, _)| addend);
        [&self.alpha_vector, &self.beta_vector, &self.bias].into_iter().flatten().chain(addend)
    }

    #[track_caller]
    fn apply(&self, product: &Tensor, output: DType) -> Result<Tensor> {
        let is_bare = self.alpha.is_none() && self.activation.is_none() && self.tensors().next().is_none();
        if is_bare && output != DType::I8 {
            return product.cast(output);
        }
        let scaled = |value: &Tensor, scalar: f64, vector: &Option<Tensor>| {
            let value = value.cast(DType::F32)?.mul(scalar)?;
            vector.iter().try_fold(value, |value, vector| value.mul(vector))
        };
        let mut value = scaled(product, self.alpha.unwrap_or(1.0), &self.alpha_vector)?;
        if let Some((addend, beta)) = &self.addend {
            value = value.add(scaled(addend, *beta, &self.beta_vector)?)?;
        }
        value = self.bias.iter().try_fold(value, |value, bias| value.add(bias))?;
        value = match self.activation {
            Some(Activation::Relu { threshold, bound }) => {
                value.le(f64::from(threshold))?.select(0.0, value.minimum(f64::from(bound))?)?
            }
            Some(Activation::Gelu { scale }) => value.gelu_tanh()?.mul(f64::from(scale))?,
            _ => value,
        };
        if output.is_float() {
            return value.cast(output);
        }
        let limit = if output == DType::I8 { i64::from(i8::MAX) } else { i64::from(i32::MAX) };
        Tensor::map([&value.detach()], output, |[x]| {
            let below = x.floor();
            let (rest, is_odd) = (x - below, below - (below * 0.5).floor() * 2.0);
            let nearest = below + rest.eq(0.5).select(is_odd, rest.gt(0.5));
            nearest.max(-4e9).min(4e9).cast(DType::I64).max(-limit - 1).min(limit)
        })
    }
}
