//! Sees operations of different shapes as one matrix, and their operands as walks over it.

use std::fmt::Write;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::Member;
use crate::ops::elementwise::printer::divisor_word;
use crate::ops::elementwise::{Access, Combine, Elementwise};
use crate::{Call, Dims, View};

/// The kernel's word for each length that rows are divided by, so that equal divisions are made once.
pub(crate) type Divisors = FxHashMap<usize, String>;

/// Sizes and strides, innermost first, with all that can be merged merged.
pub(crate) type Runs = SmallVec<[(usize, usize); 3]>;

/// Which element of a buffer stands at each place of the matrix. Equal walks are the same elements.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Walk {
    pub offset: usize,
    pub rows: Runs,
    pub columns: Runs,
}

impl Walk {
    pub fn inner(&self) -> (usize, usize) {
        self.columns[0]
    }

    /// How a thread gets `vector` neighbouring elements of one row.
    pub fn access(&self, vector: usize) -> Access {
        let (len, stride) = self.inner();
        let outer = self.rows.iter().chain(&self.columns[1..]).fold(self.offset, |bits, run| bits | run.1);
        match stride {
            0 if len.is_multiple_of(vector) => Access::Same,
            1 if (len | outer).is_multiple_of(vector) => Access::Packed,
            _ => Access::Strided,
        }
    }

    /// Whether each row has one element.
    pub fn is_per_row(&self) -> bool {
        self.columns.iter().all(|run| run.1 == 0)
    }

    /// Whether all rows have the same elements.
    pub fn is_per_column(&self) -> bool {
        self.rows.iter().all(|run| run.1 == 0)
    }

    /// The CUDA text of the distance of `row` from the first. `word` passes a number to the kernel.
    pub fn row_offset(
        &self,
        row: &str,
        divisors: &mut Divisors,
        mut word: impl FnMut(u64) -> String,
    ) -> String {
        let (mut text, mut rest) = ("0ull".to_owned(), row.to_owned());
        for (index, &(size, stride)) in self.rows.iter().enumerate() {
            let mut own = rest.clone();
            if index + 1 < self.rows.len() {
                let size = divisors.entry(size).or_insert_with(|| word(divisor_word(size as u64)));
                (own, rest) = (format!("left_over({rest}, {size})"), format!("divided({rest}, {size})"));
            }
            if stride > 0 {
                let narrow = if stride < 1 << 32 { "(u32)" } else { "" };
                let _ = write!(text, " + (u64){own} * {narrow}{}", word(stride as u64));
            }
        }
        format!("({text})")
    }

    /// The CUDA text of the distance of a row's element at `column` from its first.
    pub fn column_offset(&self, column: &str) -> String {
        let (mut text, mut rest) = ("0u".to_owned(), format!("({column})"));
        let reach: usize = self.columns.iter().map(|(size, stride)| size * stride).sum();
        for (index, &(size, stride)) in self.columns.iter().enumerate() {
            let mut own = rest.clone();
            if index + 1 < self.columns.len() {
                (own, rest) = (format!("{rest} % {size}u"), format!("{rest} / {size}u"));
            }
            if stride > 0 {
                let _ = write!(text, " + {own} * {stride}{}", if reach < 1 << 31 { "u" } else { "ull" });
            }
        }
        format!("({text})")
    }
}

/// What a stage does with the matrix.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Kind {
    EachElement,
    EachRow,
    ReduceRows,
    SumColumns,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Matrix {
    pub rows: usize,
    /// At least 2.
    pub width: usize,
}

/// The axes that are longer than 1, innermost first, as the call would walk them by itself.
fn order_of(op: &Elementwise, call: &Call) -> Dims {
    let largest = call.inputs().iter().max_by_key(|view| view.distinct_bytes());
    let leader = largest.filter(|_| op.reduces()).unwrap_or(&call.outputs()[0]);
    leader.order().into_iter().rev().filter(|&axis| op.shape[axis] > 1).collect()
}

/// A reduction's kind and width, if its inner axes are all reduced and the others kept, or the reverse.
fn reduction(op: &Elementwise, call: &Call, order: &[usize]) -> Option<(Kind, usize)> {
    let along_rows = op.is_reduced(*order.first()?);
    let (inner, outer) =
        order.split_at(order.iter().take_while(|&&axis| op.is_reduced(axis) == along_rows).count());
    let is_sum = op.reduce.as_ref()?.0 == Combine::Sum && call.outputs()[0].dtype().is_float();
    let fits = outer.iter().all(|&axis| op.is_reduced(axis) != along_rows) && (along_rows || is_sum);
    let kind = if along_rows { Kind::ReduceRows } else { Kind::SumColumns };
    fits.then(|| (kind, inner.iter().map(|&axis| op.shape[axis]).product()))
}

impl Matrix {
    /// The matrix of the first reduction; with none, one whose rows are long enough for a warp.
    pub fn of(members: &[Member]) -> Option<Matrix> {
        let calls = members.iter().filter_map(|own| Some((own.call.op_as::<Elementwise>()?, own.call)));
        let (op, call) = calls.min_by_key(|(op, _)| (!op.reduces(), std::cmp::Reverse(op.positions())))?;
        let order = order_of(op, call);
        let grown = |width: usize, &axis: &usize| if width < 64 { width * op.shape[axis] } else { width };
        let width = if op.reduces() { reduction(op, call, &order)?.1 } else { order.iter().fold(1, grown) };
        let rows = op.positions() / width;
        (width > 1 && rows > 0 && rows.max(width) < 1 << 31).then_some(Matrix { rows, width })
    }

    /// The kind of stage that `call` is in this matrix, and the order of its axes.
    pub fn place(self, op: &Elementwise, call: &Call) -> Option<(Kind, Dims)> {
        let (order, is_whole) = (order_of(op, call), op.positions() == self.rows * self.width);
        let kind = if op.reduces() {
            reduction(op, call, &order).filter(|&(_, width)| is_whole && width == self.width)?.0
        } else if is_whole {
            Kind::EachElement
        } else {
            (op.positions() == self.rows).then_some(Kind::EachRow)?
        };
        Some((kind, order))
    }

    /// The walk of `view`, which has a stage's shape; none if a row would end inside a run unevenly.
    pub fn walk(self, kind: Kind, order: &[usize], view: &View) -> Option<Walk> {
        let repeated = (kind == Kind::EachRow).then_some((self.width, 0));
        let mut runs = Runs::new();
        for (size, stride) in
            repeated.into_iter().chain(order.iter().map(|&axis| (view.shape()[axis], view.strides()[axis])))
        {
            match runs.last_mut() {
                Some(inner) if inner.0 * inner.1 == stride => inner.0 *= size,
                _ => runs.push((size, stride)),
            }
        }
        let (mut walk, mut left) =
            (Walk { offset: view.offset(), rows: Runs::new(), columns: Runs::new() }, self.width);
        for (size, stride) in runs {
            let taken = size.min(left);
            if !size.is_multiple_of(taken) || !left.is_multiple_of(taken) {
                return None;
            }
            walk.columns.extend((taken > 1).then_some((taken, stride)));
            walk.rows.extend((taken < size).then_some((size / taken, stride * taken)));
            left /= taken;
        }
        Some(walk)
    }
}
