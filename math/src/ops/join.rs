//! Joining tensors along an axis, cutting them apart, and padding them.

use hotloop_hl::{Result, error};
use hotloop_kernels::Dims;
use hotloop_kernels::ops::copy::Concat;

use crate::autograd::{Form, Role, attach_as};
use crate::dispatch::apply_n;
use crate::site::caller;
use crate::tensor::require;
use crate::{Axis, Scalar, Tensor};

impl Tensor {
    /// Joins `parts` along an axis that they have.
    #[track_caller]
    pub fn concat(parts: &[impl AsRef<Tensor>], axis: impl Axis) -> Result<Tensor> {
        let parts: Vec<&Tensor> = parts.iter().map(AsRef::as_ref).collect();
        let Some(first) = parts.first() else {
            return Err(error!(Invalid, "there is nothing to join").during("concat").at(caller()));
        };
        let axis = axis.resolve(first.shape()).map_err(first.blame("concat"))?;
        let [joined] = apply_n(Concat { axis }, &parts)?;
        let ends = parts.iter().scan(0, |end, part| {
            *end += part.shape()[axis];
            Some(*end)
        });
        let ends = Vec::from_iter(ends);
        let joined = joined.with_gradient(&parts, move |back, index| {
            back.gradient.slice(axis, ends[index] - back.inputs[index].shape()[axis]..ends[index])
        });
        Ok(joined.in_role(Role::Joined))
    }

    /// Joins `parts`, which have one shape, along a new axis.
    #[track_caller]
    pub fn stack(parts: &[impl AsRef<Tensor>], axis: impl Axis) -> Result<Tensor> {
        let mut slices = Vec::new();
        for part in parts {
            let (first, part) = (parts[0].as_ref(), part.as_ref());
            require!(
                part,
                "stack",
                part.shape() == first.shape(),
                "cannot stack {:?} and {:?}",
                first.shape(),
                part.shape()
            );
            slices.push(part.unsqueeze(axis)?);
        }
        Self::concat(&slices, axis)
    }

    /// Cuts `axis` into `N` equal parts, which are views.
    ///
    /// ```
    /// # use hotloop_math::{DType, Tensor};
    /// let [first, second] = Tensor::arange(4, DType::I64)?.chunk(0)?;
    /// assert_eq!(Tensor::concat(&[second, first], 0)?.to_vec::<i64>()?, [2, 3, 0, 1]);
    /// # Ok::<(), hotloop_hl::Error>(())
    /// ```
    #[track_caller]
    pub fn chunk<const N: usize>(&self, axis: impl Axis) -> Result<[Tensor; N]> {
        const { assert!(N > 0, "a tensor is cut into at least one part") };
        let (shape, whole) = (self.shape(), self.detach());
        let axis = axis.resolve(shape).map_err(self.blame("chunk"))?;
        let fits = shape[axis].is_multiple_of(N);
        require!(self, "chunk", fits, "axis {axis} of shape {shape:?} cannot be cut into {N} equal parts");
        let (len, mut parts) = (shape[axis] / N, std::array::from_fn(|_| whole.clone()));
        for (index, part) in parts.iter_mut().enumerate() {
            *part = whole.slice(axis, index * len..(index + 1) * len)?;
        }
        self.as_whole_of(&mut parts, Form::Slices { axis, start: 0, step: 1 }, move |gradients| {
            Tensor::concat(gradients, axis)
        });
        Ok(parts)
    }

    /// Cuts `axis` into parts of these `sizes`, which add up to its own. The parts are views.
    #[track_caller]
    pub fn split(&self, axis: impl Axis, sizes: &[usize]) -> Result<Vec<Tensor>> {
        let (shape, whole) = (self.shape(), self.detach());
        let axis = axis.resolve(shape).map_err(self.blame("split"))?;
        let fits = sizes.iter().copied().try_fold(0, usize::checked_add) == Some(shape[axis]);
        require!(self, "split", fits, "axis {axis} of shape {shape:?} cannot be cut into {sizes:?}");
        let (mut parts, mut start) = (Vec::new(), 0);
        for size in sizes {
            parts.push(whole.slice(axis, start..start + size)?);
            start += size;
        }
        self.as_whole_of(&mut parts, Form::Other, move |gradients| Tensor::concat(gradients, axis));
        Ok(parts)
    }

    /// Every slice along `axis`, without that axis.
    pub(super) fn unstack(&self, axis: usize) -> Result<Vec<Tensor>> {
        let slices = (0..self.shape()[axis]).map(|position| self.detach().index(axis, position));
        let mut slices = slices.collect::<Result<Vec<_>>>()?;
        self.as_whole_of(&mut slices, Form::Other, move |gradients| Tensor::stack(gradients, axis));
        Ok(slices)
    }

    /// Has the gradients of `parts` joined once, where `slice` would pad each to the whole size.
    #[track_caller]
    fn as_whole_of(
        &self,
        parts: &mut [Tensor],
        form: Form,
        join: impl Fn(&[Tensor]) -> Result<Tensor> + Send + Sync + 'static,
    ) {
        attach_as(form, parts, &[self], move |back| {
            let parts = back.gradients.iter().zip(back.outputs);
            let parts = parts.map(|(gradient, part)| gradient.clone().map_or_else(|| part.full_like(0), Ok));
            Ok(vec![Some(join(&parts.collect::<Result<Vec<_>>>()?)?)])
        });
    }

    /// A copy with `before` and `after` more positions along `axis`, which hold `value`.
    #[track_caller]
    pub fn pad(
        &self,
        axis: impl Axis,
        [before, after]: [usize; 2],
        value: impl Into<Scalar>,
    ) -> Result<Tensor> {
        let axis = axis.resolve(self.shape()).map_err(self.blame("pad"))?;
        let mut shape = Dims::from_slice(self.shape());
        shape[axis] = shape[axis].saturating_add(before).saturating_add(after);
        let value = value.into().element_of(self.dtype()).map_err(self.blame("pad"))?;
        Tensor::full_on(self.device(), &shape, value, self.dtype())?.with_slice(axis, before, self)
    }
}
