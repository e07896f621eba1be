//! Reshaping, slicing and joining.

use std::ops::Range;

use hotloop::{Axis, DType, Result, Tensor};

use crate::support::assert_fails;
use crate::support::reference::Array;

impl Array {
    pub fn t(&self) -> Result<Array> {
        let mut axes = Vec::from_iter(0..self.rank());
        axes.swap(self.rank() - 2, self.rank() - 1);
        self.permute(&axes[..])
    }

    pub fn contiguous(&self) -> Result<Array> {
        Ok(self.clone())
    }

    pub fn broadcast_to(&self, shape: impl AsRef<[usize]>) -> Result<Array> {
        Ok(Array::from_fn(shape.as_ref(), |index| self.at(index)))
    }

    pub fn slice(&self, axis: impl Axis, range: Range<usize>) -> Result<Array> {
        self.slice_by(axis, range, 1)
    }

    pub fn slice_by(&self, axis: impl Axis, range: Range<usize>, step: usize) -> Result<Array> {
        self.along(axis, range.len().div_ceil(step), |position, at| at(range.start + position * step))
    }

    /// The array with `len` along `axis`: `part` from `start` there, and this array elsewhere.
    fn overlaid(&self, axis: usize, len: usize, start: usize, part: &Array) -> Result<Array> {
        let own = start..start + part.shape()[axis];
        let rest =
            self.along(axis, len, |position, at| if own.contains(&position) { 0.0 } else { at(position) })?;
        rest.add(part.along(
            axis,
            len,
            |position, at| if own.contains(&position) { at(position - start) } else { 0.0 },
        )?)
    }

    fn with_slice(&self, axis: usize, start: usize, part: &Array) -> Result<Array> {
        self.overlaid(axis, self.shape()[axis], start, part)
    }
}

/// Gives both kinds of array the joining functions as methods.
pub trait Join: Sized {
    fn concat_with(&self, other: &Self, axis: usize) -> Result<Self>;
    fn stack_with(&self, other: &Self, axis: usize) -> Result<Self>;
}

impl Join for Tensor {
    fn concat_with(&self, other: &Tensor, axis: usize) -> Result<Tensor> {
        Tensor::concat(&[self, other], axis)
    }

    fn stack_with(&self, other: &Tensor, axis: usize) -> Result<Tensor> {
        Tensor::stack(&[self, other], axis)
    }
}

impl Join for Array {
    fn concat_with(&self, other: &Array, axis: usize) -> Result<Array> {
        self.overlaid(axis, self.shape()[axis] + other.shape()[axis], self.shape()[axis], other)
    }

    fn stack_with(&self, other: &Array, axis: usize) -> Result<Array> {
        let shape = [&self.shape()[..axis], &[1], &self.shape()[axis..]].concat();
        self.reshape(&shape)?.concat_with(&other.reshape(&shape)?, axis)
    }
}

check_op!(permute_and_reshape, [[2, 3, 4], [2, 0, 4]], |x| x.permute([2, 0, 1])?.reshape([2, x.len() / 2]));
check_op!(contiguous, [[5, 8], [200, 300]], |x| x.t()?.contiguous());
check_op!(broadcast_to, [[3, 1], [1]], |x| x.broadcast_to([2, 3, 4]));
check_op!(slice, [[4, 9]], |x| x.slice(0, 1..3)?.slice_by(1, 2..9, 3));
check_op!(empty_slice, [[4, 9]], |x| x.slice(1, 9..9));
check_op!(with_slice, [([4, 9], [4, 3]), ([2, 8], [2, 0])], |x, part| x.with_slice(1, 4, part));
check_op!(concat, [([3, 8], [3, 5]), ([2, 0], [2, 4])], |a, b| a.concat_with(b, 1));
check_op!(stack, [([3, 8], [3, 8])], |a, b| a.stack_with(b, 1));

on_each_device! {
    fn a_slice_write_leaves_its_source_alone(_) {
        let x = Tensor::arange(4, DType::I32)?;
        let written = x.with_slice(0, 1, &Tensor::full([2], 9, DType::I32)?)?;
        assert_eq!((x.to_vec::<i32>()?, written.to_vec::<i32>()?), (vec![0, 1, 2, 3], vec![0, 9, 9, 3]));
    }

    fn views_out_of_range_are_refused(_) {
        let x = Tensor::zeros([2, 3], DType::F32)?;
        assert_fails(x.slice(1, 2..5), &["slice: 2..5 is outside axis 1 of shape [2, 3]"]);
        assert_fails(x.reshape([4]), &["cannot reshape [2, 3] to [4]"]);
        assert_fails(x.permute([0, 0]), &["named twice"]);
        assert_fails(x.with_slice(1, usize::MAX, &x), &["outside axis 1"]);
        assert_fails(Tensor::concat(&[&x, &x.t()?], 0), &["cannot join [2, 3] and [3, 2]"]);
    }
}
