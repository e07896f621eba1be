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

    fn flip(&self, axis: usize) -> Result<Array> {
        let len = self.shape()[axis];
        self.along(axis, len, |position, at| at(len - 1 - position))
    }

    fn pad(&self, axis: usize, [before, after]: [usize; 2], value: f64) -> Result<Array> {
        let own = before..before + self.shape()[axis];
        self.along(
            axis,
            own.end + after,
            |position, at| if own.contains(&position) { at(position - before) } else { value },
        )
    }

    pub fn chunk<const N: usize>(&self, axis: usize) -> Result<[Array; N]> {
        let len = self.shape()[axis] / N;
        Ok(std::array::from_fn(|part| self.slice(axis, part * len..(part + 1) * len).unwrap()))
    }

    fn upsample_nearest2d(&self, [down, across]: [usize; 2]) -> Result<Array> {
        let taller = self.along(2, self.shape()[2] * down, |position, at| at(position / down))?;
        taller.along(3, self.shape()[3] * across, |position, at| at(position / across))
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
check_op!(flip_and_pad, [[3, 5, 2], [2, 0, 3]], |x| x.flip(1)?.pad(1, [2, 1], 0.5));
check_op!(chunk, [[3, 6, 2]], |x| x.chunk(1).and_then(|[first, _, last]| first.mul(&last)));
check_op!(upsample, [[2, 3, 4, 5], [0, 1, 2, 2]], |x| x.upsample_nearest2d([2, 3]));

on_each_device! {
    fn many_parts_of_any_layout_are_joined(_) {
        // More parts than one launch takes, in pieces of 16 bytes and of one element.
        for (unit, axis) in [(8, 0), (8, 1), (8, 2), (3, 2)] {
            let shape = |part: usize| std::array::from_fn::<_, 3, _>(|own| unit * if own == axis { part % 3 } else { 1 });
            let whole = Tensor::normal([2 * unit, 2 * unit, 3 * unit], 0.0, 1.0)?.cast(DType::Bf16)?;
            let cut = |part: usize| {
                let [first, second, third] = shape(part);
                let own = whole.slice(0, ..first)?.slice(1, ..second)?.slice(2, unit..unit + third)?.mul(part as f64)?;
                if part.is_multiple_of(2) { own.pad(2, [unit, 0], 0.0)?.slice(2, unit..) } else { Ok(own) }
            };
            let parts = (0..150).map(cut).collect::<Result<Vec<_>>>()?;
            let (joined, mut start) = (Array::of(&Tensor::concat(&parts, axis)?)?, 0);
            for part in &parts {
                let end = start + part.size(axis)?;
                assert_eq!(joined.slice(axis, start..end)?.values, Array::of(part)?.values, "{part:?} from {start}");
                start = end;
            }
        }
    }

    fn axes_are_cut_only_into_parts_that_fit(_) {
        let x = Tensor::arange(12, DType::F32)?.reshape([2, 6])?;
        assert_eq!(x.unflatten(-1, [2, 3])?.index(1, 1)?.to_vec::<i32>()?, [3, 4, 5, 9, 10, 11]);
        assert_fails(x.unflatten(1, [4, 2]), &["unflatten", "[2, 6]", "[4, 2]", "view.rs"]);
        assert_fails(x.chunk::<4>(1), &["chunk", "4 equal parts"]);
        assert_fails(x.pad(0, [usize::MAX, 1], 0), &["too large"]);
    }

    fn one_hot_rows_mark_their_labels(_) {
        let labels = Tensor::from_slice(&[2i64, 0], [2])?;
        assert_eq!(labels.one_hot(3, DType::Bf16)?.to_vec::<f32>()?, [0.0, 0.0, 1.0, 1.0, 0.0, 0.0]);
        assert_fails(labels.one_hot(2, DType::F32).and_then(|rows| rows.to_vec::<f32>()), &["2"]);
    }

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
