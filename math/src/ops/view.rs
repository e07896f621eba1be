//! Changing shape and order, and slicing. What can be a view of the same memory is one.

use std::ops::{Bound, RangeBounds};

use hotloop_hl::Result;
use hotloop_kernels::ops::copy::Paste;
use hotloop_kernels::ops::elementwise::Builder;
use hotloop_kernels::{Dims, View};

use crate::autograd::{Form, Role};
use crate::dispatch::apply_n;
use crate::formula::Formula;
use crate::tensor::require;
use crate::{Axes, Axis, Tensor};

impl Tensor {
    /// The same values in row-major order with no gaps. It copies only if they are not so already.
    #[track_caller]
    pub fn contiguous(&self) -> Result<Tensor> {
        if self.view.is_dense() {
            Ok(self.clone())
        } else {
            self.laid_out_as(&View::dense(self.dtype(), self.shape())?)
        }
    }

    /// The same values with the type and layout of `packed`, which has this shape.
    #[track_caller]
    pub(crate) fn laid_out_as(&self, packed: &View) -> Result<Tensor> {
        if self.dtype() == packed.dtype() && self.view.offset() == 0 && self.view.has_layout_of(packed) {
            return Ok(self.clone());
        }
        let builder = Builder::new();
        let mut formula = Formula::new("copy", &builder, self.shape(), self.device());
        let value = formula.input(self)?;
        formula.in_order(packed.order());
        Ok(formula
            .run(value, packed.dtype())?
            .with_gradient(&[self], |back, _| Ok(back.gradient.clone()))
            .in_role(Role::Linear))
    }

    /// The same elements, in row-major order, under another shape.
    ///
    /// Each size is given: there is no -1. [`flatten`](Tensor::flatten) and [`unflatten`](Tensor::unflatten) leave
    /// the batch's size alone, and [`dims`](Tensor::dims) tells it.
    #[track_caller]
    pub fn reshape(&self, shape: impl AsRef<[usize]>) -> Result<Tensor> {
        if shape.as_ref() == self.shape() {
            return Ok(self.clone());
        }
        let Some(view) = self.view.reshape(shape.as_ref()).map_err(self.blame("reshape"))? else {
            return self.contiguous()?.reshape(shape);
        };
        Ok(self
            .with_view(view)
            .with_gradient(&[self], |back, _| back.gradient.reshape(back.inputs[0].shape()))
            .in_form(Form::Reshape)
            .in_role(Role::Rearranged)
            .noted_as(self))
    }

    /// Merges the axes from `first` on into one: `flatten(1)` makes a batch of images a matrix.
    #[track_caller]
    pub fn flatten(&self, first: impl Axis) -> Result<Tensor> {
        let (kept, merged) =
            self.shape().split_at(first.resolve(self.shape()).map_err(self.blame("flatten"))?);
        self.reshape([kept, &[merged.iter().product()]].concat())
    }

    /// Cuts `axis` into several, whose `sizes` multiply to its own: `unflatten(-1, [heads, size])`.
    #[track_caller]
    pub fn unflatten(&self, axis: impl Axis, sizes: impl AsRef<[usize]>) -> Result<Tensor> {
        let (shape, sizes) = (self.shape(), sizes.as_ref());
        let axis = axis.resolve(shape).map_err(self.blame("unflatten"))?;
        let fits = sizes.iter().copied().fold(1, usize::saturating_mul) == shape[axis];
        require!(self, "unflatten", fits, "axis {axis} of shape {shape:?} cannot be cut into {sizes:?}");
        self.reshape([&shape[..axis], sizes, &shape[axis + 1..]].concat())
    }

    /// Adds an axis of size 1, which is `axis` in the result.
    #[track_caller]
    pub fn unsqueeze(&self, axis: impl Axis) -> Result<Tensor> {
        let axis = axis.resolve(&[self.shape(), &[1]].concat()).map_err(self.blame("unsqueeze"))?;
        self.reshape([&self.shape()[..axis], &[1], &self.shape()[axis..]].concat())
    }

    /// Removes `axes`, which have size 1.
    #[track_caller]
    pub fn squeeze(&self, axes: impl Axes) -> Result<Tensor> {
        let axes = axes.resolve_all(self.shape()).map_err(self.blame("squeeze"))?;
        require!(
            self,
            "squeeze",
            axes.iter().all(|&axis| self.shape()[axis] == 1),
            "axes {axes:?} of {:?} do not all have size 1",
            self.shape()
        );
        self.reshape(
            (0..self.rank())
                .filter(|axis| !axes.contains(axis))
                .map(|axis| self.shape()[axis])
                .collect::<Dims>(),
        )
    }

    /// The tensor whose axis `i` is this one's `axes[i]`.
    #[track_caller]
    pub fn permute(&self, axes: impl Axes) -> Result<Tensor> {
        let axes = axes.resolve_all(self.shape()).map_err(self.blame("permute"))?;
        let view = self.view.permute(&axes).map_err(self.blame("permute"))?;
        let mut inverse = axes.clone();
        axes.iter().enumerate().for_each(|(place, &axis)| inverse[axis] = place);
        Ok(self
            .with_view(view)
            .with_gradient(&[self], move |back, _| back.gradient.permute(&inverse[..]))
            .in_form(Form::Permute(axes))
            .in_role(Role::Rearranged))
    }

    /// Swaps two axes.
    #[track_caller]
    pub fn transpose(&self, first: impl Axis, second: impl Axis) -> Result<Tensor> {
        let blame = self.blame("transpose");
        let mut axes: Dims = (0..self.rank()).collect();
        axes.swap(first.resolve(self.shape()).map_err(blame)?, second.resolve(self.shape()).map_err(blame)?);
        self.permute(&axes[..])
    }

    /// Swaps the last two axes.
    #[track_caller]
    pub fn t(&self) -> Result<Tensor> {
        self.transpose(-2, -1)
    }

    /// Repeats axes of size 1, and adds axes in front, to have `shape`. Nothing is copied.
    #[track_caller]
    pub fn broadcast_to(&self, shape: impl AsRef<[usize]>) -> Result<Tensor> {
        let view = self.view.broadcast_to(shape.as_ref()).map_err(self.blame("broadcast_to"))?;
        Ok(self
            .with_view(view)
            .with_gradient(&[self], |back, _| Ok(back.gradient.clone()))
            .in_role(Role::Linear))
    }

    /// The positions in `range` along `axis`.
    #[track_caller]
    pub fn slice(&self, axis: impl Axis, range: impl RangeBounds<usize>) -> Result<Tensor> {
        self.slice_by(axis, range, 1)
    }

    /// Every `step`-th of the positions in `range` along `axis`.
    #[track_caller]
    pub fn slice_by(&self, axis: impl Axis, range: impl RangeBounds<usize>, step: usize) -> Result<Tensor> {
        let axis = axis.resolve(self.shape()).map_err(self.blame("slice"))?;
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&last) => last.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.shape()[axis],
        };
        require!(
            self,
            "slice",
            start <= end && end <= self.shape()[axis],
            "{start}..{end} is outside axis {axis} of shape {:?}",
            self.shape()
        );
        require!(self, "slice", step > 0, "the step is 0");
        if (end - start, step) == (self.shape()[axis], 1) {
            return Ok(self.clone());
        }
        let view = self.view.slice(axis, start, (end - start).div_ceil(step), step)?;
        let part = self.with_view(view).with_gradient(&[self], move |back, _| {
            back.inputs[0].full_like(0)?.pasted(Paste { axis, start, step }, back.gradient)
        });
        Ok(part.in_form(Form::Slices { axis, start, step }).in_role(Role::Rearranged))
    }

    /// The slice at `position` along `axis`, without that axis.
    #[track_caller]
    pub fn index(&self, axis: impl Axis, position: usize) -> Result<Tensor> {
        let axis = axis.resolve(self.shape()).map_err(self.blame("index"))?;
        self.slice(axis, position..=position)?.squeeze(axis)
    }

    /// A copy of this tensor with `part` written over it, from `start` along `axis`.
    #[track_caller]
    pub fn with_slice(&self, axis: impl Axis, start: usize, part: &Tensor) -> Result<Tensor> {
        let paste =
            Paste { axis: axis.resolve(self.shape()).map_err(self.blame("with_slice"))?, start, step: 1 };
        Ok(self.pasted(paste.clone(), part)?.with_gradient(&[self, part], move |back, index| {
            let own = back.gradient.slice(paste.axis, start..start + back.inputs[1].shape()[paste.axis])?;
            if index == 1 { Ok(own) } else { back.gradient.pasted(paste.clone(), &own.full_like(0)?) }
        }))
    }

    #[track_caller]
    fn pasted(&self, paste: Paste, part: &Tensor) -> Result<Tensor> {
        let whole = self.detach().laid_out_as(&self.view.packed_as(self.dtype())?)?;
        let [result] = apply_n(paste, &[part, &whole])?;
        Ok(result)
    }
}
