//! Moves the rows whose label is ignored to the end, as zeros, so that the LM head's matmuls can skip them. How many there
//! are is known only on the device.

use hotloop_hl::Result;
use hotloop_kernels::ops::elementwise::{Builder, Elementwise};
use hotloop_kernels::ops::gather::GatherRows;
use hotloop_kernels::ops::indices::{CheckIndices, IGNORED};
use hotloop_kernels::ops::sort::TopK;
use hotloop_kernels::{DType, View};

use crate::step::list::{Emitter, Node, Operand, ValueId};
use crate::step::rewrite::Rewriter;

/// Positions are ranked as f32, which holds so many exactly.
const MOST_ROWS: usize = 1 << 24;

pub(super) struct Sorting {
    /// The number of rows that count.
    pub live: Operand,
    /// As a column.
    labels: Operand,
    /// Where each row has gone.
    places: Operand,
}

/// A vector or a `[1, _, _]` matrix that has the rows along `axis`, as a table of them; none if its rows have gaps.
fn table(view: &View, axis: usize) -> Option<View> {
    let by_rows = if axis == 2 { view.permute(&[0, 2, 1]).ok()? } else { view.clone() };
    let table = by_rows.reshape(&[view.shape()[axis], view.len() / view.shape()[axis]]).ok()??;
    (table.shape()[1] == 1 || table.strides()[1] == 1).then_some(table)
}

fn dense(operand: &Operand, shape: &[usize]) -> Result<Operand> {
    operand.seen(|view| View::dense(view.dtype(), shape))
}

/// The positions of a vector's elements, from the largest `key` down. Equal ones keep their order.
fn ranked(to: &mut Emitter, vector: &Operand, key: fn(&Builder) -> Elementwise) -> Result<Operand> {
    let rows = vector.view.len();
    let keys = to.push(key(&Builder::new()).over(&[rows]), vec![vector.clone()])?;
    dense(&to.push(TopK { k: rows }, vec![dense(&keys[0], &[1, rows])?])?[0], &[rows])
}

impl Sorting {
    /// Sorts these `operands` along their axes, if `loss` can have ignored labels.
    pub fn new(
        graph: &mut Rewriter,
        loss: &Node,
        mut operands: Vec<(&mut Operand, usize)>,
    ) -> Result<Option<Sorting>> {
        let (labels, rows) = (loss.operands().remove(1), loss.call.inputs()[1].len());
        let ignores = |node: &&Node| node.call.op_as::<CheckIndices>().is_some_and(|op| op.ignore.is_some());
        let check = graph.writer(labels.value).filter(ignores).map(Node::outputs);
        // What all rows share stays as it is. Another operand of the logits' size is too large to be worth sorting.
        operands.retain(|(operand, axis)| operand.view.strides()[*axis] > 0);
        let fits = |(operand, axis): &(&mut Operand, usize)| {
            operand.view.rank() != 2 && table(&operand.view, *axis).is_some()
        };
        let Some(mut check) =
            check.filter(|own| own[0].view == labels.view && rows <= MOST_ROWS && operands.iter().all(fits))
        else {
            return Ok(None);
        };

        let mut to = graph.emit(loss);
        let order = ranked(&mut to, &labels, |builder| {
            Elementwise::new(
                "counts",
                &[],
                builder,
                &[(builder.input(0, DType::I64).ne(IGNORED), DType::F32)],
            )
        })?;
        let places = ranked(&mut to, &order, |builder| {
            Elementwise::new("neg", &[], builder, &[(-builder.input(0, DType::I64), DType::F32)])
        })?;
        let sorted_labels = to.push(GatherRows, vec![dense(&labels, &[rows, 1])?, order.clone()])?.remove(0);
        let mut known = vec![((labels.value, View::dense(DType::I64, &[rows, 1])?), sorted_labels.clone())];
        for (operand, axis) in operands {
            let Some(view) = table(&operand.view, axis) else { continue };
            let key = (operand.value, view.clone());
            if !known.iter().any(|own| own.0 == key) {
                let sorted = to
                    .push(GatherRows, vec![Operand { value: operand.value, view }, order.clone()])?
                    .remove(0);
                known.push((key.clone(), zeroed(&mut to, sorted, &sorted_labels)?));
            }
            let sorted = known.iter().find(|own| own.0 == key).map_or(&sorted_labels, |own| &own.1);
            *operand = match axis {
                2 => dense(sorted, &[1, rows, key.1.shape()[1]])?.seen(|view| view.permute(&[0, 2, 1]))?,
                _ => dense(sorted, operand.view.shape())?,
            };
        }
        Ok(Some(Sorting { live: check.remove(1), labels: sorted_labels, places }))
    }

    /// `chunk`, which has the rows from `start` on, with zeros in the ignored ones.
    pub fn masked(&self, to: &mut Emitter, chunk: Operand, start: usize) -> Result<Operand> {
        let labels = self.labels.seen(|view| view.slice(0, start, chunk.view.shape()[0], 1))?;
        zeroed(to, chunk, &labels)
    }

    /// Writes the rows of `sorted`, which has no gaps, to `result` in their first order.
    pub fn restore(&self, to: &mut Emitter, sorted: &Operand, result: &[ValueId]) -> Result<()> {
        let rows = self.places.view.len();
        to.push_into(
            GatherRows,
            vec![dense(sorted, &[rows, sorted.view.len() / rows])?, self.places.clone()],
            result,
        )
    }
}

/// `table` with zeros in the rows whose label is ignored.
fn zeroed(to: &mut Emitter, table: Operand, labels: &Operand) -> Result<Operand> {
    let (builder, dtype) = (Builder::new(), table.view.dtype());
    let value = builder.input(0, DType::I64).ne(IGNORED).select(builder.input(1, dtype), 0.0);
    let op = Elementwise::new("select", table.view.shape(), &builder, &[(value, dtype)]);
    Ok(to.push(op, vec![labels.seen(|view| view.broadcast_to(table.view.shape()))?, table])?.remove(0))
}
