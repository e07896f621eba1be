//! Runs a last layer, its cross-entropy and all that reads the logits' gradient on some rows at a time.
//!
//! The logits of a language model are its largest tensor by far, and this way only a chunk of them exists.

use hotloop_hl::Result;
use hotloop_kernels::ops::copy::Concat;
use hotloop_kernels::ops::cross_entropy::CrossEntropy;
use hotloop_kernels::ops::elementwise::{Builder, Combine, Elementwise};
use hotloop_kernels::ops::matmul::Matmul;
use hotloop_kernels::{DType, View};

use crate::step::list::{Emitter, List, Node, Operand};
use crate::step::rewrite::{Rewriter, rewrite};

/// Each chunk reads and writes the weight's whole gradient in f32. With this many rows for each of the layer's
/// inputs, that is little beside the matmuls.
const ROWS_PER_INPUT: usize = 6;
/// A frozen layer has no such gradient, and its chunks need only be long enough to fill a GPU.
const FROZEN_ROWS: usize = 2048;
/// Logits of fewer bytes are not worth cutting: on a CPU, and on a GPU.
const SMALLEST: [usize; 2] = [4 << 20, 64 << 20];
/// Chunks begin at multiples of this, which keeps their operands aligned.
const ROW_UNIT: usize = 128;

/// What a reader of the logits' gradient does with the rows.
#[derive(Clone, Copy)]
enum Reader {
    /// A matmul that has a row for each.
    Keeps,
    /// A matmul that sums over them.
    Contracts {
        tf32: bool,
    },
    Sums,
}

/// The last layer, the numbers of the readers, and the rows of a chunk.
struct LmHead {
    matmul: Node,
    readers: Vec<(usize, Reader)>,
    chunk: usize,
}

pub(super) fn run(list: List, on_gpu: bool) -> Result<List> {
    rewrite(list, |graph, loss| {
        let Some(head) = find(graph, &loss, SMALLEST[usize::from(on_gpu)]) else { return graph.keep(loss) };
        let readers = head.readers.iter().filter_map(|&(index, kind)| Some((graph.take(index)?, kind)));
        let readers = Vec::from_iter(readers);
        write_chunks(graph.list(), [&head.matmul, &loss], &readers, head.chunk)
    })
}

fn find(graph: &Rewriter, loss: &Node, smallest: usize) -> Option<LmHead> {
    loss.call.op_as::<CrossEntropy>().filter(|op| op.gradient && loss.region.checkpoint.is_none())?;
    let (matmul, logits) = (graph.writer(loss.inputs[0])?, &loss.call.inputs()[0]);
    let (call, [rows, classes]) = (&matmul.call, logits.dims().ok()?);
    let is_whole = graph.uses(loss.inputs[0]).len() == 1 && call.outputs().len() == 1;
    // Of the epilogue's operands, only a bias is the same for all chunks.
    let is_same = call.inputs().iter().skip(2).all(|extra| extra.rank() == 1);
    call.op_as::<Matmul>()
        .filter(|_| is_whole && is_same && call.outputs()[0].shape() == [1, rows, classes])?;

    let classify = |&reader: &usize| {
        let node = graph.pending(reader)?;
        let position = node.inputs.iter().position(|&value| value == loss.results[1])?;
        let is_ready = |(other, &value): (usize, &usize)| {
            other == position || graph.pending_writer(value).is_none() && !loss.results.contains(&value)
        };
        let kind = kind_of(node, position, [rows, classes])
            .filter(|_| node.inputs.iter().enumerate().all(is_ready))?;
        Some((reader, kind))
    };
    let readers: Vec<_> = graph.uses(loss.results[1]).iter().map(classify).collect::<Option<_>>()?;

    let mut enough = ROWS_PER_INPUT * call.inputs()[0].shape()[2];
    if !readers.iter().any(|(_, kind)| matches!(kind, Reader::Contracts { .. })) {
        enough = enough.min(FROZEN_ROWS);
    }
    let most = enough.max(smallest / (classes * logits.dtype().size()));
    let chunk = rows.div_ceil(rows.div_ceil(most).max(1)).next_multiple_of(ROW_UNIT);
    (chunk < rows).then(|| LmHead { matmul: matmul.clone(), readers, chunk })
}

/// How `node` reads the `[rows, classes]` gradient, which is its input at `position`.
fn kind_of(node: &Node, position: usize, [rows, classes]: [usize; 2]) -> Option<Reader> {
    let view = &node.call.inputs()[position];
    let is_plain = |view: &View| view.is_dense() && view.shape() == [1, rows, classes];
    if let Some(op) = node.call.op_as::<Elementwise>() {
        return (is_plain(view) && op.summed_axes()? == [0, 1]).then_some(Reader::Sums);
    }
    let tf32 = node.call.op_as::<Matmul>().filter(|op| op.is_bare())?.tf32;
    match position {
        0 if is_plain(view) => Some(Reader::Keeps),
        0 => is_plain(&view.permute(&[0, 2, 1]).ok()?).then_some(Reader::Contracts { tf32 }),
        _ => is_plain(view).then_some(Reader::Contracts { tf32 }),
    }
}

fn write_chunks(
    list: &mut List,
    [matmul, loss]: [&Node; 2],
    readers: &[(Node, Reader)],
    chunk: usize,
) -> Result<()> {
    let (rows, mut losses) = (loss.call.inputs()[0].shape()[0], Vec::new());
    // For each reader, its chunks' results or their running total.
    let mut parts: Vec<Vec<Operand>> = vec![Vec::new(); readers.len()];
    for start in (0..rows).step_by(chunk) {
        let len = chunk.min(rows - start);
        // `node`'s operands with the rows cut along `axes`. The value that `chunk` stands for has only those rows.
        let cut = |node: &Node, axes: &[usize], chunk: Option<(usize, &Operand)>| -> Result<Vec<Operand>> {
            let mut operands = node.operands();
            for (operand, &axis) in operands.iter_mut().zip(axes) {
                let own = chunk.filter(|chunk| chunk.0 == operand.value).map(|chunk| chunk.1.value);
                let view = operand.view.slice(axis, if own.is_some() { 0 } else { start }, len, 1)?;
                *operand = Operand { value: own.unwrap_or(operand.value), view };
            }
            Ok(operands)
        };
        let logits = Emitter { list, like: matmul }.repeat(cut(matmul, &[1], None)?)?;
        let results =
            Emitter { list, like: loss }.repeat(cut(loss, &[0; 3], Some((loss.inputs[0], &logits[0])))?)?;
        losses.push(results[0].clone());
        let gradient = Some((loss.results[1], &results[1]));
        for ((node, kind), parts) in readers.iter().zip(&mut parts) {
            let mut to = Emitter { list, like: node };
            let result = match *kind {
                Reader::Keeps => to.repeat(cut(node, &[1], gradient)?)?,
                Reader::Contracts { tf32 } => {
                    let op = Matmul::adding(DType::F32, usize::from(start > 0), tf32);
                    to.push(op, [cut(node, &[2, 1], gradient)?, std::mem::take(parts)].concat())?
                }
                Reader::Sums => {
                    let operands = cut(node, &[1], gradient)?;
                    let view = &operands[0].view;
                    let sum = Elementwise::cast("sum", view.shape(), view.dtype(), DType::F32);
                    let own = to.push(sum.reduced(Combine::Sum, &[0, 1]), operands)?;
                    add(&mut to, [own, std::mem::take(parts)].concat())?
                }
            };
            parts.extend(result);
        }
    }

    Emitter { list, like: loss }.push_into(Concat { axis: 0 }, losses, &loss.results[..1])?;
    for ((node, kind), parts) in readers.iter().zip(parts) {
        let mut to = Emitter { list, like: node };
        let output = &node.call.outputs()[0];
        if let Reader::Keeps = kind {
            to.push_into(Concat { axis: 1 }, parts, &node.results)?;
        } else {
            to.push_into(
                Elementwise::cast("cast", output.shape(), DType::F32, output.dtype()),
                parts,
                &node.results,
            )?;
        }
    }
    Ok(())
}

/// The f32 sum of one or two operands.
fn add(to: &mut Emitter, operands: Vec<Operand>) -> Result<Vec<Operand>> {
    if operands.len() == 1 {
        return Ok(operands);
    }
    let builder = Builder::new();
    let sum = builder.input(0, DType::F32) + builder.input(1, DType::F32);
    to.push(Elementwise::new("add", operands[0].view.shape(), &builder, &[(sum, DType::F32)]), operands)
}
