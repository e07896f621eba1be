//! Joins elementwise operations: a reader computes its operand itself, so that it is never stored.
//!
//! The operand is still rounded to its type, so the result is the same to the bit.

use std::sync::Arc;

use hotloop_hl::Result;
use hotloop_kernels::elementwise::{Builder, Elementwise, Term};
use hotloop_kernels::{Call, View, Views};

use crate::step::list::{List, Node, ValueId};

/// Limits that keep a kernel's registers and compile time small.
const MOST_INPUTS: usize = 16;
const HEAVIEST: usize = 256;
/// An expression this light is computed again, rather than stored for several readers.
const LIGHT: usize = 8;

pub(super) fn run(mut list: List) -> Result<List> {
    let (readers, writers) = (list.readers(), list.writers());
    for index in 0..list.nodes.len() {
        // Earlier nodes have taken in their own operands already, so only this one's are looked at.
        for value in list.nodes[index].inputs.clone() {
            let Some(writer) = writers[value].map(|writer| &list.nodes[writer]) else { continue };
            let reader = &list.nodes[index];
            if is_worth_it(writer, reader, readers[value].len())
                && let Some(joined) = join(writer, reader)?
            {
                list.nodes[index] = joined;
            }
        }
    }
    Ok(list)
}

fn is_worth_it(writer: &Node, reader: &Node, readers: usize) -> bool {
    let (Some(inner), Some(outer)) = (writer.call.op_as::<Elementwise>(), reader.call.op_as::<Elementwise>())
    else {
        return false;
    };
    let [output] = writer.call.outputs() else { return false };
    let fits = writer.inputs.len() + reader.inputs.len() <= MOST_INPUTS
        && inner.weight() + outer.weight() <= HEAVIEST;
    let once = readers == 1 && outer.shape().iter().product::<usize>() <= output.len();
    let read: usize = writer.call.inputs().iter().map(View::distinct_bytes).sum();
    let cheap = output.len() == 1 || inner.weight() <= LIGHT && read <= output.distinct_bytes();
    !inner.reduces() && fits && (once || cheap)
}

/// The operands of a joined operation. Equal ones are read once.
struct Operands<'a> {
    builder: &'a Builder,
    inputs: Vec<(ValueId, View)>,
    ramps: Vec<View>,
}

impl<'a> Operands<'a> {
    /// The results of `node`, with each of its views passed through `adapt` and each input through `input`.
    fn emit(
        &mut self,
        node: &Node,
        adapt: impl Fn(&View) -> Option<View>,
        input: impl Fn(&mut Self, ValueId, View) -> Option<Term<'a>>,
    ) -> Option<Vec<Term<'a>>> {
        let views = node.inputs.iter().zip(node.call.inputs());
        let inputs =
            views.map(|(&value, view)| input(self, value, adapt(view)?)).collect::<Option<Vec<_>>>()?;
        let op = node.call.op_as::<Elementwise>()?;
        let ramps =
            op.ramps().iter().map(|ramp| Some(self.builder.ramp(place(&mut self.ramps, adapt(ramp)?))));
        Some(op.emit(self.builder, &inputs, &ramps.collect::<Option<Vec<_>>>()?))
    }

    fn read(&mut self, value: ValueId, view: View) -> Option<Term<'a>> {
        let dtype = view.dtype();
        Some(self.builder.input(place(&mut self.inputs, (value, view)), dtype))
    }
}

fn place<T: PartialEq>(known: &mut Vec<T>, item: T) -> usize {
    known.iter().position(|other| *other == item).unwrap_or_else(|| {
        known.push(item);
        known.len() - 1
    })
}

/// `reader` with the expression of `writer` in place of its result; none if strides cannot express that.
fn join(writer: &Node, reader: &Node) -> Result<Option<Node>> {
    let (builder, stored) = (Builder::new(), &writer.call.outputs()[0]);
    let mut operands = Operands { builder: &builder, inputs: Vec::new(), ramps: Vec::new() };
    let results = operands.emit(
        reader,
        |view| Some(view.clone()),
        |operands, value, reading| {
            if value != writer.results[0] {
                return operands.read(value, reading);
            }
            let results =
                operands.emit(writer, |view| view.read_through(stored, &reading), Operands::read)?;
            (reading.dtype() == stored.dtype()).then(|| results[0].cast(stored.dtype()))
        },
    );
    let (Some(results), Some(op)) = (results, reader.call.op_as::<Elementwise>()) else { return Ok(None) };
    let (inputs, views): (Vec<ValueId>, Views) = operands.inputs.into_iter().unzip();
    let call =
        Call::new(Arc::new(op.rewritten(&builder, operands.ramps, &results)), views, reader.call.caller())?;
    Ok(Some(Node { call, inputs, ..reader.clone() }))
}
