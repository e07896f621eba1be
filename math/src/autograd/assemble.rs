//! Putting a gradient together from those of slices, at a cost in line with the slices and the whole, not with their product.

use hotloop_hl::Result;
use hotloop_kernels::ops::copy::AddSlices;
use hotloop_kernels::{Dims, View};

use crate::Tensor;
use crate::dispatch::apply_n;

/// How many of the latest runs a slice tries to join. Windows that overlap, and slices that repeat, take turns among those.
const REACH: usize = 16;

/// Slices of one form that are evenly spaced and do not overlap.
struct Run {
    /// Its first axis counts the slices.
    place: View,
    slices: Vec<Tensor>,
}

impl Run {
    /// The place of this run with one more slice, which is at `next` and begins no earlier than the others.
    fn extended(&self, next: &View) -> Option<View> {
        let (count, first) = (self.slices.len(), self.place.offset());
        let fits =
            self.place.shape()[1..] == next.shape()[1..] && self.place.strides()[1..] == next.strides()[1..];
        let gap = if count == 1 { next.offset().checked_sub(first)? } else { self.place.strides()[0] };
        (fits && next.offset() == first + count * gap).then_some(())?;
        let (mut shape, mut strides) = (Dims::from_slice(next.shape()), Dims::from_slice(next.strides()));
        (shape[0], strides[0]) = (count + 1, gap);
        View::strided(next.dtype(), &shape, &strides, first).ok().filter(AddSlices::is_distinct)
    }

    /// The place and the joined slices, both with their axes in the order of the place's memory.
    fn joined(self) -> Result<(View, Tensor)> {
        let order = self.place.order();
        let slices = self.slices.iter().map(|slice| slice.permute(&order[..])).collect::<Result<Vec<_>>>()?;
        let axis = order.iter().position(|&axis| axis == 0).unwrap_or(0);
        let joined = if let [only] = &slices[..] { only.clone() } else { Tensor::concat(&slices, axis)? };
        Ok((self.place.permute(&order)?, joined))
    }
}

/// The tensor of `shape` that is the sum of `parts`, each of which is at its place in a dense f32 view of that shape. It is f32
/// unless the parts cover it exactly once.
pub(super) fn assemble(shape: &[usize], mut parts: Vec<(View, Tensor)>) -> Result<Tensor> {
    for (place, part) in &mut parts {
        let axes =
            place.shape().iter().copied().zip(place.strides().iter().copied()).filter(|axis| axis.0 > 1);
        let (sizes, strides): (Dims, Dims) = [(1, 0)].into_iter().chain(axes).unzip();
        (*place, *part) =
            (View::strided(place.dtype(), &sizes, &strides, place.offset())?, part.reshape(&sizes)?);
    }
    parts.sort_by(|(a, _), (b, _)| {
        (a.shape(), a.strides(), a.offset()).cmp(&(b.shape(), b.strides(), b.offset()))
    });
    let mut runs: Vec<Run> = Vec::new();
    for (place, part) in parts {
        match runs.iter_mut().rev().take(REACH).find_map(|run| Some((run.extended(&place)?, run))) {
            Some((place, run)) => {
                run.place = place;
                run.slices.push(part);
            }
            None => runs.push(Run { place, slices: vec![part] }),
        }
    }
    let (places, joined): (Vec<_>, Vec<_>) = runs.into_iter().map(Run::joined).collect::<Result<_>>()?;
    let len = shape.iter().product();
    if matches!(&places[..], [only] if only.len() == len) {
        return joined[0].reshape(shape);
    }
    let [sum] = apply_n(AddSlices { len, places }, &Vec::from_iter(&joined))?;
    sum.reshape(shape)
}
