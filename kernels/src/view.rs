//! Views: how a tensor's elements lie in a buffer.

use std::fmt;

use hotloop_hl::{Result, ensure, error};
use smallvec::SmallVec;

use crate::DType;

/// Sizes, strides or axes: one number for each axis.
pub type Dims = SmallVec<[usize; 4]>;

/// An element type, a shape, and the strides and offset, in elements, that place it in a buffer.
///
/// Every view's element count and last byte fit in an `isize`.
#[derive(PartialEq, Eq, Hash)]
pub struct View {
    dtype: DType,
    shape: Dims,
    strides: Dims,
    offset: usize,
}

// `SmallVec`'s own `clone` goes element by element, and views are cloned in every operation.
impl Clone for View {
    #[inline]
    fn clone(&self) -> Self {
        View { shape: copied(&self.shape), strides: copied(&self.strides), ..*self }
    }
}

/// With no call of `memcpy` for the usual ranks.
#[inline]
fn copied(dims: &[usize]) -> Dims {
    match dims.len() {
        len @ ..=4 => {
            Dims::from_buf_and_len(std::array::from_fn(|axis| dims.get(axis).copied().unwrap_or(0)), len)
        }
        _ => Dims::from_slice(dims),
    }
}

/// The product of the sizes that are not zero, if its bytes can be addressed.
fn checked_extent(dtype: DType, shape: &[usize]) -> Result<()> {
    let bytes = shape.iter().try_fold(dtype.size(), |bytes, &size| bytes.checked_mul(size.max(1)));
    ensure!(
        bytes.is_some_and(|bytes| bytes <= isize::MAX as usize),
        "a tensor of shape {shape:?} is too large"
    );
    Ok(())
}

impl View {
    /// A row-major view with no gaps, from the start of a buffer.
    pub fn dense(dtype: DType, shape: &[usize]) -> Result<View> {
        Self::ordered(dtype, shape, 0..shape.len())
    }

    /// A view with no gaps whose axes lie in memory in `order`, outermost first: `[0, 2, 3, 1]` for
    /// channels last.
    #[doc(hidden)]
    pub fn in_order(dtype: DType, shape: &[usize], order: &[usize]) -> Result<View> {
        check_permutation(order, shape.len())?;
        Self::ordered(dtype, shape, order.iter().copied())
    }

    fn ordered(dtype: DType, shape: &[usize], order: impl DoubleEndedIterator<Item = usize>) -> Result<View> {
        checked_extent(dtype, shape)?;
        let mut strides = Dims::from_slice(shape);
        let mut stride = 1;
        for axis in order.rev() {
            strides[axis] = stride;
            stride *= shape[axis].max(1);
        }
        Ok(View { dtype, shape: Dims::from_slice(shape), strides, offset: 0 })
    }

    /// Any view whose elements can be addressed.
    pub fn strided(dtype: DType, shape: &[usize], strides: &[usize], offset: usize) -> Result<View> {
        ensure!(shape.len() == strides.len(), "shape {shape:?} and strides {strides:?} differ in length");
        checked_extent(dtype, shape)?;
        let reach =
            |end: usize, (&size, &stride): (&usize, &usize)| end.checked_add(size.checked_mul(stride)?);
        let end = shape.iter().zip(strides).try_fold(offset, reach);
        checked_extent(dtype, &[end.unwrap_or(usize::MAX)])?;
        Ok(View { dtype, shape: Dims::from_slice(shape), strides: Dims::from_slice(strides), offset })
    }

    /// The element type.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each axis.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The elements between neighbours on each axis. Zero repeats one element.
    #[inline]
    pub fn strides(&self) -> &[usize] {
        &self.strides
    }

    /// The elements before the first one.
    #[inline]
    pub fn offset(&self) -> usize {
        self.offset
    }

    /// The number of axes.
    #[inline]
    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    /// The number of elements.
    #[inline]
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// Whether there are no elements.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    /// The shape, which must have `N` axes.
    pub fn dims<const N: usize>(&self) -> Result<[usize; N]> {
        self.shape()
            .try_into()
            .map_err(|_| error!(Invalid, "expected {N} axes, found shape {:?}", self.shape()))
    }

    /// The bytes before the first element.
    #[inline]
    pub fn byte_offset(&self) -> usize {
        self.offset * self.dtype.size()
    }

    /// The size of the smallest buffer that holds the view.
    #[inline]
    pub fn byte_end(&self) -> usize {
        if self.is_empty() {
            return 0;
        }
        let reach: usize = self.axes().map(|(size, stride)| (size - 1) * stride).sum();
        (self.offset + reach + 1) * self.dtype.size()
    }
}

// The stride arithmetic of the operations and passes is no part of what `hotloop` promises.
#[doc(hidden)]
impl View {
    /// The bytes of the distinct elements: what an operation must move to read them all.
    pub fn distinct_bytes(&self) -> usize {
        let sizes = self.axes().map(|(size, stride)| if stride == 0 { size.min(1) } else { size });
        sizes.product::<usize>() * self.dtype.size()
    }

    fn axes(&self) -> impl DoubleEndedIterator<Item = (usize, usize)> {
        self.shape.iter().copied().zip(self.strides.iter().copied())
    }

    /// Whether the elements are in row-major order with no gaps. The offset may be anything.
    #[inline]
    pub fn is_dense(&self) -> bool {
        self.is_dense_in(0..self.rank())
    }

    /// Whether the elements have no gaps, with the axes in `order`, outermost first.
    pub fn is_dense_in(&self, order: impl DoubleEndedIterator<Item = usize>) -> bool {
        let mut expected = 1;
        let follows = |axis: usize| {
            let fits = self.shape[axis] == 1 || self.strides[axis] == expected;
            expected *= self.shape[axis];
            fits
        };
        self.is_empty() || order.rev().all(follows)
    }

    /// Whether the elements fill the start of the buffer once each, in any order of the axes.
    pub fn is_packed(&self) -> bool {
        self.offset == 0 && self.is_dense_in(self.order().into_iter())
    }

    /// As [`is_packed`](Self::is_packed), but from any offset that a GPU's widest loads can start at.
    pub fn is_one_run(&self) -> bool {
        self.byte_offset().is_multiple_of(16) && self.is_dense_in(self.order().into_iter())
    }

    /// Whether both views have one shape, and place each element equally far from their first.
    pub fn has_layout_of(&self, other: &View) -> bool {
        let same = self.axes().zip(other.strides()).all(|((size, own), &stride)| size == 1 || own == stride);
        self.shape == other.shape && (same || self.is_empty())
    }

    /// The axes from the largest stride to the smallest. Those of size 1 or stride 0 keep their places.
    pub fn order(&self) -> Dims {
        let mut order: Dims = (0..self.rank()).collect();
        let moves = |axis: &usize| self.shape[*axis] > 1 && self.strides[*axis] > 0;
        if !(0..self.rank()).filter(moves).is_sorted_by(|&a, &b| self.strides[a] >= self.strides[b]) {
            let mut sorted: Dims = (0..self.rank()).filter(moves).collect();
            sorted.sort_by_key(|&axis| std::cmp::Reverse(self.strides[axis]));
            (0..self.rank()).filter(moves).zip(sorted).for_each(|(place, axis)| order[place] = axis);
        }
        order
    }

    /// A view with no gaps that has this shape and order of axes.
    pub fn packed_as(&self, dtype: DType) -> Result<View> {
        Self::ordered(dtype, &self.shape, self.order().into_iter())
    }

    /// The same positions, in a buffer whose elements are of another type.
    #[doc(hidden)]
    pub fn with_dtype(&self, dtype: DType) -> Result<View> {
        View::strided(dtype, &self.shape, &self.strides, self.offset)
    }

    /// The same elements in row-major order under a new shape, if that needs no copy.
    pub fn reshape(&self, shape: &[usize]) -> Result<Option<View>> {
        let mut view = View::dense(self.dtype, shape)?;
        ensure!(view.len() == self.len(), "cannot reshape {:?} to {shape:?}", self.shape());
        view.offset = self.offset;
        if self.is_dense() {
            return Ok(Some(view));
        }
        // From the innermost axis out, each new axis is cut from a run of evenly spaced elements.
        let mut old = self.axes().rev().filter(|&(size, _)| size > 1);
        let (mut run, mut stride) = (1, 1);
        for axis in (0..shape.len()).rev() {
            while run % shape[axis] != 0 {
                match old.next() {
                    Some(next) if run == 1 => (run, stride) = next,
                    Some((size, outer)) if outer == run * stride => run *= size,
                    _ => return Ok(None),
                }
            }
            view.strides[axis] = stride;
            (run, stride) = (run / shape[axis], stride * shape[axis]);
        }
        Ok(Some(view))
    }

    /// The same elements with `axis` cut in two, the inner one of size `inner`.
    pub fn split(&self, axis: usize, inner: usize) -> Result<View> {
        let fits = inner > 0 && self.shape.get(axis).is_some_and(|size| size.is_multiple_of(inner));
        ensure!(fits, "axis {axis} of shape {:?} cannot be cut into runs of {inner}", self.shape());
        let mut view = self.clone();
        (view.shape[axis], view.strides[axis]) = (self.shape[axis] / inner, self.strides[axis] * inner);
        view.shape.insert(axis + 1, inner);
        view.strides.insert(axis + 1, self.strides[axis]);
        Ok(view)
    }

    /// The view whose axis `i` is this one's axis `axes[i]`.
    pub fn permute(&self, axes: &[usize]) -> Result<View> {
        check_permutation(axes, self.rank())?;
        let pick = |values: &[usize]| axes.iter().map(|&axis| values[axis]).collect();
        Ok(View { shape: pick(&self.shape), strides: pick(&self.strides), ..*self })
    }

    /// The view that repeats axes of size 1, and adds axes in front, to have `shape`.
    #[inline]
    pub fn broadcast_to(&self, shape: &[usize]) -> Result<View> {
        if self.shape() == shape {
            return Ok(self.clone());
        }
        checked_extent(self.dtype, shape)?;
        let mismatch = || error!(Invalid, "cannot broadcast {:?} to {shape:?}", self.shape());
        let added = shape.len().checked_sub(self.rank()).ok_or_else(mismatch)?;
        let mut strides = Dims::from_elem(0, shape.len());
        for (axis, (size, stride)) in self.axes().enumerate() {
            if size == shape[added + axis] {
                strides[added + axis] = stride;
            } else if size != 1 {
                return Err(mismatch());
            }
        }
        Ok(View { shape: Dims::from_slice(shape), strides, ..*self })
    }

    /// If a tensor laid out as `packed` were filled from this view, and then read through `reading`: the
    /// view that reads the same elements from this one's buffer. None if no strides do that.
    pub fn read_through(&self, packed: &View, reading: &View) -> Option<View> {
        if self.shape != packed.shape || !packed.is_packed() || packed.is_empty() || reading.is_empty() {
            return None;
        }
        // Runs of the packed axes along which this view is evenly spaced too: size and stride, innermost first.
        let mut runs: SmallVec<[(usize, usize); 4]> = SmallVec::new();
        for axis in packed.order().into_iter().rev().filter(|&axis| self.shape[axis] > 1) {
            match runs.last_mut() {
                Some((size, stride)) if *size * *stride == self.strides[axis] => *size *= self.shape[axis],
                _ => runs.push((self.shape[axis], self.strides[axis])),
            }
        }
        let mut view = View { dtype: self.dtype, offset: self.offset, ..reading.clone() };
        view.strides.fill(0);
        let mut unit = 1;
        for (size, stride) in runs {
            let mut furthest = reading.offset / unit % size;
            view.offset += furthest * stride;
            for (axis, (len, step)) in reading.axes().enumerate() {
                if len > 1 && (unit..unit * size).contains(&step) {
                    furthest += (len - 1) * (step / unit);
                    view.strides[axis] = step.is_multiple_of(unit).then_some(step / unit * stride)?;
                }
            }
            // Reading past the end of a run would carry into the next.
            if furthest >= size {
                return None;
            }
            unit *= size;
        }
        (reading.byte_end() <= packed.byte_end()).then_some(view)
    }

    /// The `len` positions of `axis` that begin at `start` and lie `step` apart.
    pub fn slice(&self, axis: usize, start: usize, len: usize, step: usize) -> Result<View> {
        ensure!(axis < self.rank(), "shape {:?} has no axis {axis}", self.shape());
        let end = len.saturating_sub(1).saturating_mul(step).saturating_add(start).saturating_add(len.min(1));
        ensure!(
            step > 0 && end <= self.shape[axis],
            "{start}..{end} is outside axis {axis} of shape {:?}",
            self.shape()
        );
        let mut view = self.clone();
        view.shape[axis] = len;
        if len > 0 {
            view.offset += start * self.strides[axis];
        }
        if len > 1 {
            view.strides[axis] *= step;
        }
        Ok(view)
    }
}

fn check_permutation(axes: &[usize], rank: usize) -> Result<()> {
    let whole = axes.len() == rank && (0..rank).all(|axis| axes.contains(&axis));
    ensure!(whole, "{axes:?} does not name each of {rank} axes once");
    Ok(())
}

impl fmt::Debug for View {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype, self.shape())?;
        if !self.is_dense() {
            write!(f, " by {:?}", self.strides())?;
        }
        if self.offset != 0 {
            write!(f, " from {}", self.offset)?;
        }
        Ok(())
    }
}
