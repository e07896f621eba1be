//! The loop nest of an elementwise operation: its axes, sorted for memory and merged where possible.

use smallvec::SmallVec;

use super::Elementwise;
use crate::{Dims, View};

/// Operands are the inputs, then the ramps, then the outputs.
pub(super) struct Nest {
    /// The kept axes and then the reduced ones, each outermost first. Neither group is ever empty in
    /// a reduction; otherwise all axes are kept, and there is at least one.
    pub sizes: Dims,
    pub kept: usize,
    /// For each axis, each operand's stride.
    strides: SmallVec<[usize; 12]>,
    pub operands: usize,
    /// Whether neighbours in memory lie along a kept axis.
    pub kept_is_inner: bool,
}

/// The order in which the axes are walked, outermost first.
#[inline]
pub(super) fn order(op: &Elementwise, inputs: &[View], outputs: &[View]) -> Dims {
    // A reduction follows the input that it reads most of; anything else follows what it writes.
    let leader = match (&op.pinned, &op.reduce) {
        (Some(pinned), _) => return pinned.order.clone(),
        (None, Some(_)) => inputs.iter().max_by_key(|view| view.distinct_bytes()),
        (None, None) => outputs.first(),
    };
    leader.map_or_else(|| (0..op.shape.len()).collect(), View::order)
}

impl Nest {
    pub fn new(op: &Elementwise, inputs: &[View], outputs: &[View]) -> Nest {
        let views = || inputs.iter().chain(&op.ramps).chain(outputs);
        let operands = inputs.len() + op.ramps.len() + outputs.len();
        let mut nest =
            Nest { sizes: Dims::new(), kept: 0, strides: SmallVec::new(), operands, kept_is_inner: true };

        let mut order = order(op, inputs, outputs);
        order.retain(|axis| op.shape[*axis] != 1);
        nest.kept_is_inner = order.last().is_none_or(|&axis| !op.is_reduced(axis));

        // Looked up before the loop, from which the compiler would lift a read that valgrind reports.
        let reduced_axes = op.reduce.as_ref().map_or(&[][..], |(_, axes)| axes);
        for reduced in [false, true] {
            let group = nest.sizes.len();
            for &axis in order.iter().filter(|axis| reduced_axes.contains(axis) == reduced) {
                let written = operands - if reduced { outputs.len() } else { 0 };
                let strides =
                    views().enumerate().map(|(k, view)| if k < written { view.strides()[axis] } else { 0 });
                nest.push(group, op.shape[axis], strides);
            }
            if nest.sizes.len() == group {
                nest.push(group, 1, std::iter::repeat_n(0, operands));
            }
            if !reduced {
                nest.kept = nest.sizes.len();
            }
            if op.reduce.is_none() {
                break;
            }
        }
        nest
    }

    /// Adds an inner axis, merged with the one before if that is in the same group and they run on evenly.
    #[inline]
    fn push(&mut self, group: usize, size: usize, strides: impl Iterator<Item = usize>) {
        let start = self.strides.len();
        self.strides.extend(strides);
        let (outer, inner) = self.strides.split_at_mut(start);
        if let Some(last) = self.sizes[group..].last_mut() {
            let outer = &mut outer[start - self.operands..];
            if outer.iter().zip(&*inner).all(|(&outer, &inner)| outer == inner * size) {
                outer.copy_from_slice(inner);
                self.strides.truncate(start);
                *last *= size;
                return;
            }
        }
        self.sizes.push(size);
    }

    #[inline]
    pub fn stride(&self, operand: usize, axis: usize) -> usize {
        self.strides[axis * self.operands + operand]
    }

    pub fn kept_len(&self) -> usize {
        self.sizes[..self.kept].iter().product()
    }

    pub fn reduced_len(&self) -> usize {
        self.sizes[self.kept..].iter().product()
    }

    /// The axis along which neighbours in memory lie.
    pub fn inner_axis(&self) -> usize {
        (if self.kept_is_inner { self.kept } else { self.sizes.len() }) - 1
    }
}
