//! Matrices that are stored in a form of their own.

use std::mem::MaybeUninit;
use std::sync::Arc;

use hotloop::sparse::SparseMatrix;
use hotloop::{Result, SplitMatrix};

use crate::arguments::array;
use crate::device::device_at;
use crate::handle::Handles;
use crate::status::{Status, answer};
use crate::tensor::{TENSORS, TensorHandle, tensor_answer};
use crate::worker::placed;

/// A matrix whose rows are spread over devices, or one that is 2:4 sparse.
pub struct MatrixHandle;

pub enum Matrix {
    Split(SplitMatrix),
    Sparse(Box<SparseMatrix>),
}

pub static MATRICES: Handles<MatrixHandle, Arc<Matrix>> = Handles::new("matrix");

/// Spreads the rows of `dense` over `count` devices, in proportion to `weights`; if that is null, to their
/// memory. Its matmuls cannot be part of a step.
///
/// # Safety
/// The arrays have `count` elements.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hotloop_matrix_split(
    dense: *mut TensorHandle,
    devices: *const i32,
    weights: *const f64,
    count: usize,
    matrix: Option<&mut MaybeUninit<*mut MatrixHandle>>,
) -> Status {
    answer(matrix, || {
        // SAFETY: the caller's promise.
        let (dense, ids) = (TENSORS.get(dense)?, unsafe { array(devices, count, "the devices") }?);
        let devices = ids.iter().copied().map(device_at).collect::<Result<Vec<_>>>()?;
        let split = if weights.is_null() {
            SplitMatrix::by_memory(&dense, &devices)
        } else {
            // SAFETY: the caller's promise.
            let weights = unsafe { array(weights, count, "the weights") }?;
            SplitMatrix::new(&dense, &Vec::from_iter(devices.into_iter().zip(weights.iter().copied())))
        };
        Ok(MATRICES.insert(Arc::new(Matrix::Split(split?))))
    })
}

/// Compresses `pruned`, a result of "prune_strips" or "prune_tiles". A matrix with too many nonzeros is refused.
#[unsafe(no_mangle)]
pub extern "C" fn hotloop_matrix_sparse(
    pruned: *mut TensorHandle,
    matrix: Option<&mut MaybeUninit<*mut MatrixHandle>>,
) -> Status {
    answer(matrix, || {
        let sparse = SparseMatrix::compress(&*TENSORS.get(pruned)?)?;
        Ok(MATRICES.insert(Arc::new(Matrix::Sparse(Box::new(sparse)))))
    })
}

/// `input`, of shape [..., columns], times the transposed matrix, as in a linear layer.
#[unsafe(no_mangle)]
pub extern "C" fn hotloop_matrix_linear(
    matrix: *mut MatrixHandle,
    input: *mut TensorHandle,
    output: Option<&mut MaybeUninit<*mut TensorHandle>>,
) -> Status {
    tensor_answer(output, || match &*MATRICES.get(matrix)? {
        Matrix::Split(split) => split.linear(&*TENSORS.get(input)?),
        Matrix::Sparse(sparse) => sparse.linear(&*TENSORS.get(input)?, None),
    })
}

/// The whole matrix as a tensor on the thread's device.
#[unsafe(no_mangle)]
pub extern "C" fn hotloop_matrix_dense(
    matrix: *mut MatrixHandle,
    dense: Option<&mut MaybeUninit<*mut TensorHandle>>,
) -> Status {
    tensor_answer(dense, || match &*MATRICES.get(matrix)? {
        Matrix::Split(split) => split.gather(placed()?),
        Matrix::Sparse(sparse) => sparse.to_dense()?.to_device(placed()?),
    })
}
