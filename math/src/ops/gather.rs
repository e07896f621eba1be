//! Picking and adding up by index. An index out of range is an error at the next host read or wait.

use hotloop_hl::Result;
use hotloop_kernels::ops::elementwise::Builder;
use hotloop_kernels::ops::gather::{GatherRows, ScatterAddRows, ScatterMax, SortIndices};
use hotloop_kernels::{DType, View};

use crate::autograd::{Form, attach};
use crate::dispatch::apply_n;
use crate::formula::{Formula, map};
use crate::tensor::require;
use crate::{Axis, Tensor};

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
        let [picked] = apply_n(GatherRows, &[&self.in_rows(1)?, &indices.in_one_line()?])?;
        let (picked, indices) = (picked.reshape([indices.shape(), row_shape].concat())?, indices.clone());
        let form = Form::Lookup(Box::new(indices.clone()));
        Ok(picked
            .with_gradient(&[self], move |back, _| back.gradient.scatter_add_rows(&indices, rows))
            .in_form(form)
            .reading_data())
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
        let values = self.in_rows(indices.rank())?;
        let [keys] = apply_n(SortIndices { rows: vec![rows] }, &[&indices.in_one_line()?])?;
        let [sums] = apply_n(ScatterAddRows { rows: vec![rows], onto: false }, &[&values, &keys])?;
        let (sums, indices) = (sums.reshape([&[rows], row_shape].concat())?, indices.clone());
        Ok(sums.with_gradient(&[self], move |back, _| back.gradient.gather_rows(&indices)).reading_data())
    }

    /// The elements whose positions along `axis` are `indices`, and along the other axes those of the indices
    /// themselves. The result has the shape of `indices`, which on those axes is at most this tensor's.
    #[track_caller]
    pub fn gather(&self, axis: impl Axis, indices: &Tensor) -> Result<Tensor> {
        self.reshape([self.len()])?.gather_rows(&self.flat_indices("gather", axis, indices)?)
    }

    /// A copy of this float tensor with each of `values` added where [`gather`](Tensor::gather) would read it.
    #[track_caller]
    pub fn scatter_add(&self, axis: impl Axis, indices: &Tensor, values: &Tensor) -> Result<Tensor> {
        require!(self, "scatter_add", self.dtype().is_float(), "needs floats, not {}", self.dtype());
        let flat = self.flat_indices("scatter_add", axis, indices)?;
        // In f32, so that each element is rounded once.
        self.add(self.scattered(&flat, &values.cast(DType::F32)?)?)?.cast(self.dtype())
    }

    /// A copy of this float tensor with each of `values` written where [`gather`](Tensor::gather) would read
    /// it. Where several go to one place it gets their mean, so the result repeats.
    #[track_caller]
    pub fn scatter(&self, axis: impl Axis, indices: &Tensor, values: &Tensor) -> Result<Tensor> {
        require!(self, "scatter", self.dtype().is_float(), "needs floats, not {}", self.dtype());
        let flat = self.flat_indices("scatter", axis, indices)?;
        let counts = self.scattered(&flat, &Tensor::full_on(self.device(), &[], 1.into(), DType::F32)?)?;
        let means = self.scattered(&flat, &values.cast(DType::F32)?)?.div(counts.maximum(1.0)?)?;
        counts.select(means.cast(self.dtype())?, self)
    }

    /// A copy of this float tensor with each element raised to the largest of the `values` that
    /// [`scatter_add`](Tensor::scatter_add) would add to it, or NaN if any is. Equal ones share the gradient.
    #[track_caller]
    pub fn scatter_max(&self, axis: impl Axis, indices: &Tensor, values: &Tensor) -> Result<Tensor> {
        const NAME: &str = "scatter_max";
        require!(self, NAME, self.dtype().is_float(), "needs floats, not {}", self.dtype());
        let flat = self.flat_indices(NAME, axis, indices)?;
        let values = values.cast(self.dtype())?.broadcast_to(flat.shape())?;
        let line = |own: &Tensor| own.detach().cast(DType::F32)?.reshape([own.len()])?.contiguous();
        let [largest] = apply_n(ScatterMax, &[&line(self)?, &line(&values)?, &flat.as_indices()?])?;
        let mut output = [largest.reshape(self.shape())?.cast(self.dtype())?];
        attach(&mut output, &[self, &values], move |back| {
            let (largest, Some(gradient)) = (&back.outputs[0], &back.gradients[0]) else {
                return Ok(Vec::new());
            };
            let picked = |whole: &Tensor| whole.reshape([whole.len()])?.gather_rows(&flat);
            let (stays, wins) = (back.inputs[0].eq(largest)?, back.inputs[1].eq(picked(largest)?)?);
            let share = gradient.div(largest.scattered(&flat, &wins.cast(DType::F32)?)?.add(&stays)?)?;
            Ok(vec![Some(stays.select(&share, 0.0)?), Some(wins.select(picked(&share)?, 0.0)?)])
        });
        let [output] = output;
        Ok(output.reading_data())
    }

    /// A copy with the positions along `axis` in reverse order.
    #[track_caller]
    pub fn flip(&self, axis: impl Axis) -> Result<Tensor> {
        let axis = axis.resolve(self.shape()).map_err(self.blame("flip"))?;
        let len = self.shape()[axis];
        let reversed = Tensor::arange_on(self.device(), len, DType::I64)?.neg()?.add(len as i64 - 1)?;
        let flipped = self.detach().transpose(0, axis)?.gather_rows(&reversed)?.transpose(0, axis)?;
        Ok(flipped.with_gradient(&[self], move |back, _| back.gradient.flip(axis)))
    }

    /// With this tensor as integer labels: a new last axis of `classes`, which holds 1 at each label and else 0.
    #[track_caller]
    pub fn one_hot(&self, classes: usize, dtype: DType) -> Result<Tensor> {
        require!(self, "one_hot", self.dtype().is_integer(), "labels are integers, not {}", self.dtype());
        let all = Tensor::arange_on(self.device(), classes, DType::I64)?;
        // Through a gather, which reports a label out of range.
        map("one_hot", [&all.gather_rows(self)?.unsqueeze(-1)?, &all], dtype, |[label, class]| {
            label.eq(class)
        })
    }

    /// Zeros of this shape, with `values`, broadcast, added at `flat` positions.
    #[track_caller]
    fn scattered(&self, flat: &Tensor, values: &Tensor) -> Result<Tensor> {
        values.broadcast_to(flat.shape())?.scatter_add_rows(flat, self.len())?.reshape(self.shape())
    }

    /// The row-major positions in this tensor that `indices` name along `axis`.
    #[track_caller]
    fn flat_indices(&self, name: &'static str, axis: impl Axis, indices: &Tensor) -> Result<Tensor> {
        let axis = axis.resolve(self.shape()).map_err(self.blame(name))?;
        let fits = |own: usize| own == axis || indices.shape()[own] <= self.shape()[own];
        let fits = indices.rank() == self.rank() && (0..self.rank()).all(fits);
        require!(
            self,
            name,
            fits,
            "indices of shape {:?} do not fit shape {:?} along axis {axis}",
            indices.shape(),
            self.shape()
        );
        let mut strides = View::dense(DType::U8, self.shape())?.strides().to_vec();
        let stride = std::mem::take(&mut strides[axis]) as i64;
        // Looking each index up in a table of positions checks it against this axis, and not the whole tensor.
        let checked =
            Tensor::arange_on(self.device(), self.shape()[axis], DType::I64)?.gather_rows(indices)?;
        let builder = Builder::new();
        let mut formula = Formula::new(name, &builder, indices.shape(), self.device());
        let flat = formula.input(&checked)? * stride
            + formula.ramp(View::strided(DType::U8, indices.shape(), &strides, 0)?);
        formula.run(flat, DType::I64)
    }

    /// The matrix whose rows are counted by the first `axes` axes, and have no gaps.
    #[track_caller]
    fn in_rows(&self, axes: usize) -> Result<Tensor> {
        let (outer, inner) = self.shape().split_at(axes);
        let matrix = self.detach().reshape([outer.iter().product(), inner.iter().product()])?;
        if matrix.strides()[1] == 1 { Ok(matrix) } else { matrix.contiguous() }
    }

    /// An i64 vector of these integers, with any stride.
    #[track_caller]
    pub(crate) fn in_one_line(&self) -> Result<Tensor> {
        self.cast(DType::I64)?.reshape([self.len()])
    }

    /// A dense i64 vector of these integers.
    #[track_caller]
    pub(crate) fn as_indices(&self) -> Result<Tensor> {
        self.in_one_line()?.contiguous()
    }
}
