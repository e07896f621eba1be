//! Matrices with two nonzero elements in each four of a row: pruning, checking and compressing them.

mod cores;
mod matmul;
pub mod training;

use std::fmt;

use cores::Packed;
use hotloop_hl::{Device, Result, Worker};
use hotloop_kernels::ops::sparse::{Compress, Expand, Mask, Recode};
pub use hotloop_kernels::ops::sparse::{Fp8, Pruning, SplitK};
use hotloop_kernels::{DType, Dims, View};
pub use matmul::SparseProduct;

use crate::dispatch::apply_n;
use crate::step::recorder;
use crate::tensor::require;
use crate::{Tensor, no_grad};

/// A compressed matrix, or a batch of them, with at most two nonzero elements in each four of a row; in f32,
/// one in each two. It holds f16, bf16, f32, i8 or [`Fp8`], in any size, on any device. It has no gradient.
///
/// ```
/// # use hotloop_math::sparse::{Pruning, SparseMatrix};
/// # use hotloop_math::{DType, Tensor};
/// let weight = Tensor::from_slice(&[1.0f32, -4.0, 3.0, 2.0], [1, 4])?.cast(DType::Bf16)?;
/// let sparse = SparseMatrix::compress(&SparseMatrix::prune(&weight, Pruning::Strip)?)?;
/// assert_eq!(sparse.to_dense()?.to_vec::<f32>()?, [0.0, -4.0, 3.0, 0.0]);
/// assert_eq!(sparse.linear(&Tensor::ones([1, 4], DType::Bf16)?, None)?.item::<f32>()?, -1.0);
/// # Ok::<(), hotloop_hl::Error>(())
/// ```
#[derive(Clone)]
pub struct SparseMatrix {
    values: Tensor,
    places: Tensor,
    /// As it was compressed.
    shape: Dims,
    fp8: Option<Fp8>,
    transposed: bool,
    /// Where a GPU's sparse cores can multiply it.
    packed: Option<Packed>,
}

/// `tensor` as `dtype`, dense from the start of its buffer, with no gradient.
#[track_caller]
fn plain(tensor: &Tensor, dtype: DType) -> Result<Tensor> {
    tensor.detach().laid_out_as(&View::dense(dtype, tensor.shape())?)
}

/// Matrices as a plain `[batch, rows, columns]`.
#[track_caller]
fn batched(operation: &str, matrix: &Tensor) -> Result<Tensor> {
    require!(matrix, operation, matrix.rank() >= 2, "shape {:?} is not that of a matrix", matrix.shape());
    let (outer, inner) = matrix.shape().split_at(matrix.rank() - 2);
    plain(matrix, matrix.dtype())?.reshape([outer.iter().product(), inner[0], inner[1]])
}

/// `tensor`, with zeros after the end of each axis up to `shape`.
#[track_caller]
fn padded(tensor: &Tensor, shape: &[usize]) -> Result<Tensor> {
    let mut result = tensor.clone();
    for (axis, &size) in shape.iter().enumerate().filter(|&(axis, &size)| size != tensor.shape()[axis]) {
        result = result.pad(axis, [0, size - tensor.shape()[axis]], 0)?;
    }
    Ok(result)
}

#[track_caller]
fn require_type(operation: &str, matrix: &Tensor) -> Result<()> {
    let dtype = matrix.dtype();
    require!(matrix, operation, dtype.is_float() || dtype == DType::I8, "needs floats or i8, not {dtype}");
    Ok(())
}

impl Tensor {
    /// Floats rounded to `format`, as u8 codes. It has no gradient.
    #[track_caller]
    pub fn to_fp8(&self, format: Fp8) -> Result<Tensor> {
        require!(self, "to_fp8", self.dtype().is_float(), "needs floats, not {}", self.dtype());
        apply_n(Recode(format), &[&plain(self, self.dtype())?]).map(|[codes]| codes)
    }

    /// The values of u8 codes of `format`, as bf16, which holds each exactly.
    #[track_caller]
    pub fn fp8_values(&self, format: Fp8) -> Result<Tensor> {
        require!(self, "fp8_values", self.dtype() == DType::U8, "needs u8 codes, not {}", self.dtype());
        apply_n(Recode(format), &[&plain(self, DType::U8)?]).map(|[values]| values)
    }
}

impl SparseMatrix {
    /// `[..., rows, columns]` with half of its elements made zero, the same ones on every device. Gradients flow
    /// to those that are kept. For fp8, prune in bf16.
    #[track_caller]
    pub fn prune(matrix: &Tensor, pruning: Pruning) -> Result<Tensor> {
        require_type("prune", matrix)?;
        let (op, whole) = (Mask { pruning, pairs: matrix.dtype() == DType::F32 }, batched("prune", matrix)?);
        let [mask] =
            apply_n(op, &[&if matrix.dtype() == DType::I8 { whole.cast(DType::Bf16)? } else { whole }])?;
        mask.reshape(matrix.shape())?.select(matrix, 0)
    }

    /// Whether [`compress`](Self::compress) takes `matrix`, as a boolean scalar on its device.
    #[track_caller]
    pub fn check(matrix: &Tensor) -> Result<Tensor> {
        require_type("check", matrix)?;
        let (nonzero, group) =
            (batched("check", matrix)?.ne(0)?, if matrix.dtype() == DType::F32 { 2 } else { 4 });
        let [batch, rows, columns] = nonzero.dims()?;
        let groups = padded(&nonzero, &[batch, rows, columns.next_multiple_of(group)])?;
        let counts = groups.reshape([groups.len() / group, group])?.sum_keepdim(1)?;
        counts.gt(group as i64 / 2)?.sum()?.eq(0)
    }

    /// Compresses `[..., rows, columns]`. A matrix with too many nonzeros is refused: outside a step at once, for
    /// which this waits, and inside one as any bad data is.
    #[track_caller]
    pub fn compress(matrix: &Tensor) -> Result<SparseMatrix> {
        require_type("compress", matrix)?;
        Self::new(matrix, None)
    }

    /// As [`compress`](Self::compress), from u8 codes of `format`, or from floats that are rounded to it.
    #[track_caller]
    pub fn compress_fp8(matrix: &Tensor, format: Fp8) -> Result<SparseMatrix> {
        Self::new(
            &if matrix.dtype() == DType::U8 { matrix.clone() } else { matrix.to_fp8(format)? },
            Some(format),
        )
    }

    #[track_caller]
    fn new(matrix: &Tensor, fp8: Option<Fp8>) -> Result<SparseMatrix> {
        let whole = batched("compress", matrix)?;
        let [values, places] = apply_n(Compress, &[&whole])?;
        if !recorder::is_recording() {
            Worker::stream_on(matrix.device())?.synchronize()?;
        }
        let (shape, packed) = (matrix.shape().into(), Packed::new(&whole, fp8, false)?);
        Ok(SparseMatrix { values, places, shape, fp8, transposed: false, packed })
    }

    /// The elements as they were compressed, fp8 as codes, in `[batch, rows, columns]`.
    #[track_caller]
    fn stored(&self) -> Result<Tensor> {
        apply_n(Expand { columns: self.shape[self.shape.len() - 1] }, &[&self.values, &self.places])
            .map(|[matrix]| matrix)
    }

    /// As [`stored`](Self::stored), with fp8 as bf16.
    #[track_caller]
    fn expanded(&self) -> Result<Tensor> {
        let stored = self.stored()?;
        match self.fp8 {
            Some(format) => stored.fp8_values(format),
            None => Ok(stored),
        }
    }

    /// The matrix with its zeros.
    #[track_caller]
    pub fn to_dense(&self) -> Result<Tensor> {
        let dense = self.expanded()?.reshape(&self.shape)?;
        if self.transposed { dense.t() } else { Ok(dense) }
    }

    /// The same matrix on `device`.
    #[track_caller]
    pub fn to_device(&self, device: Device) -> Result<SparseMatrix> {
        let _untracked = no_grad();
        let (values, places) = (self.values.to_device(device)?, self.places.to_device(device)?);
        let mut moved = SparseMatrix { values, places, packed: None, ..self.clone() };
        if matches!(device, Device::Cuda(_)) {
            moved.packed = Packed::new(&moved.stored()?, self.fp8, false)?;
        }
        Ok(moved)
    }

    /// The transpose. This copies nothing.
    ///
    /// Sparse cores need the sums of a matmul to run along the rows that were compressed: `s.matmul(x)`, or `x`
    /// times `s.t()`. The other two matmuls are dense.
    pub fn t(&self) -> SparseMatrix {
        SparseMatrix { transposed: !self.transposed, ..self.clone() }
    }

    /// The size of each axis.
    pub fn shape(&self) -> Vec<usize> {
        let (mut shape, last) = (self.shape.to_vec(), self.shape.len() - 1);
        if self.transposed {
            shape.swap(last - 1, last);
        }
        shape
    }

    /// The type of [`to_dense`](Self::to_dense): that of the elements, or bf16 for fp8.
    pub fn dtype(&self) -> DType {
        if self.fp8.is_some() { DType::Bf16 } else { self.values.dtype() }
    }

    /// The format of the elements, if they are fp8.
    pub fn fp8(&self) -> Option<Fp8> {
        self.fp8
    }

    /// The device that holds the elements.
    pub fn device(&self) -> Device {
        self.values.device()
    }

    /// The memory that it holds. On a GPU, that includes a second copy in cuSPARSELt's form.
    pub fn bytes(&self) -> usize {
        let packed = self.packed.as_ref().map_or(0, |packed| packed.bytes.len());
        self.values.len() * self.values.dtype().size() + self.places.len() + packed
    }

    /// This matrix times `[..., columns, n]`. [`SparseProduct`] has the options.
    #[track_caller]
    pub fn matmul(&self, dense: &Tensor) -> Result<Tensor> {
        SparseProduct::new().left(self, dense)
    }

    /// `[..., columns]` times this matrix's transpose, plus a `[rows]` bias: a linear layer.
    #[track_caller]
    pub fn linear(&self, input: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
        bias.into_iter().fold(SparseProduct::new(), SparseProduct::bias).right(input, &self.t())
    }
}

impl fmt::Debug for SparseMatrix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let element = self.fp8.map_or(self.dtype().to_string(), |format| format!("{format:?}"));
        write!(f, "sparse {element}{:?} on {}", self.shape(), self.device())
    }
}
