//! Picking and adding up by index. An index out of range is an error at the next host read or wait.

use hotloop_hl::Result;
use hotloop_kernels::DType;
use hotloop_kernels::gather::{GatherRows, ScatterAddRows};

use crate::Tensor;
use crate::dispatch::apply_n;
use crate::tensor::require;

impl Tensor {
    /// The slices along the first axis at integer `indices`, whose shape takes that axis's place.
    #[track_caller]
    pub fn gather_rows(&self, indices: &Tensor) -> Result<Tensor> {
        require!(self, "gather_rows", self.rank() > 0, "a scalar has no rows");
        require!(
            self,
            "gather_rows",
            indices.dtype().is_integer(),
            "indices are integers, not {}",
            indices.dtype()
        );
        let (rows, row_shape) = (self.shape()[0], &self.shape()[1..]);
        let table = self.detach().reshape([rows, row_shape.iter().product()])?;
        let table = if table.strides()[1] == 1 { table } else { table.contiguous()? };
        let [picked] = apply_n(GatherRows, &[&table, &indices.as_indices()?])?;
        let (picked, indices) = (picked.reshape([indices.shape(), row_shape].concat())?, indices.clone());
        Ok(picked.with_gradient(&[self], move |back, _| back.gradient.scatter_add_rows(&indices, rows)))
    }

    /// The reverse of [`gather_rows`](Tensor::gather_rows): `rows` slices, each the sum of those of this
    /// tensor that have its index. This tensor's shape begins with that of `indices`.
    ///
    /// The sums are in f32 and in a fixed order, so they repeat bit for bit.
    #[track_caller]
    pub fn scatter_add_rows(&self, indices: &Tensor, rows: usize) -> Result<Tensor> {
        let fits = self.shape().starts_with(indices.shape());
        require!(
            self,
            "scatter_add_rows",
            fits,
            "shape {:?} does not begin with the indices' {:?}",
            self.shape(),
            indices.shape()
        );
        require!(
            self,
            "scatter_add_rows",
            indices.dtype().is_integer(),
            "indices are integers, not {}",
            indices.dtype()
        );
        let row_shape = &self.shape()[indices.rank()..];
        let values = self.detach().contiguous()?.reshape([indices.len(), row_shape.iter().product()])?;
        let [sums] = apply_n(ScatterAddRows { rows }, &[&values, &indices.as_indices()?])?;
        let (sums, indices) = (sums.reshape([&[rows], row_shape].concat())?, indices.clone());
        Ok(sums.with_gradient(&[self], move |back, _| back.gradient.gather_rows(&indices)))
    }

    /// A dense i64 vector of these integers.
    #[track_caller]
    pub(crate) fn as_indices(&self) -> Result<Tensor> {
        self.cast(DType::I64)?.contiguous()?.reshape([self.len()])
    }
}
