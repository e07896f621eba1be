//! The operands of one matmul of a segment, in 16 bits or in fp8.

use super::super::{Fp8Matmul, Matmul};
use super::tiling::STEP;
use crate::ops::elementwise::fused::Member;
use crate::ops::fp8::Fp8;
use crate::{DType, View};

/// A view of a value. Values are named by numbers of the caller's choice.
pub type Read = (usize, View);

/// A matrix that is multiplied.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Factor {
    pub matrix: Read,
    /// If it is fp8 codes: their format and their f32 scale.
    pub codes: Option<(Fp8, Read)>,
}

/// A `[1, rows, k]` operand, and for each product the `[1, k, columns]` one that it is multiplied by, if any.
#[derive(Clone, Debug, PartialEq)]
pub struct Pair {
    pub(super) a: Factor,
    pub(super) b: [Option<Factor>; 2],
}

impl Factor {
    pub fn view(&self) -> &View {
        &self.matrix.1
    }

    pub fn format(&self) -> Option<Fp8> {
        self.codes.as_ref().map(|codes| codes.0)
    }
}

impl Pair {
    /// Of two float matrices.
    pub fn new([a, b]: [Read; 2]) -> Pair {
        let [a, b] = [a, b].map(|matrix| Factor { matrix, codes: None });
        Pair { a, b: [Some(b), None] }
    }

    /// The operands of a [`Matmul`], or of an [`Fp8Matmul`] with fast accumulation, which is all that the kernel has. Also
    /// gives the position of the call's first input after them.
    pub fn of(Member { call, inputs, .. }: Member) -> Option<(Pair, usize)> {
        let read = |position: usize| (inputs[position], call.inputs()[position].clone());
        if call.op_as::<Matmul>().is_some() {
            return Some((Pair::new([0, 1].map(read)), 2));
        }
        let op = call.op_as::<Fp8Matmul>().filter(|op| op.fast_accumulation)?;
        let factor = |side: usize| {
            let [lines, k] = call.inputs()[side].dims().ok()?;
            let view = call.inputs()[side].reshape(&[1, lines, k]).ok()??;
            let view = if side == 0 { view } else { view.permute(&[0, 2, 1]).ok()? };
            Some(Factor { matrix: (inputs[side], view), codes: Some((op.formats[side], read(2 + side))) })
        };
        Some((Pair { a: factor(0)?, b: [Some(factor(1)?), None] }, 4))
    }

    /// The positions along K.
    pub fn inner(&self) -> usize {
        self.a.view().shape()[2]
    }

    /// The type that it is multiplied as. fp8 goes with bf16.
    pub(super) fn dtype(&self) -> DType {
        if self.is_fp8() { DType::Bf16 } else { self.a.view().dtype() }
    }

    pub(super) fn is_fp8(&self) -> bool {
        self.a.codes.is_some()
    }

    /// The steps of the kernel, each of which loads as many bytes and takes as long in fp8 as in 16 bits.
    pub(super) fn steps(&self) -> usize {
        self.inner().div_ceil(if self.is_fp8() { 2 * STEP } else { STEP })
    }

    /// Whether the kernel multiplies only a part of its one step.
    pub(super) fn is_short(&self) -> bool {
        !self.is_fp8() && self.inner() < STEP
    }

    /// The left operand, and then the right ones.
    pub(super) fn factors(&self) -> impl Iterator<Item = &Factor> {
        [&self.a].into_iter().chain(self.b.iter().flatten())
    }

    pub(super) fn reads_mut(&mut self) -> impl Iterator<Item = &mut Read> {
        let factors = self.b.iter_mut().flatten().chain([&mut self.a]);
        factors
            .flat_map(|own| [&mut own.matrix].into_iter().chain(own.codes.as_mut().map(|codes| &mut codes.1)))
    }
}
