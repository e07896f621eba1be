//! A fused reduction on a GPU: one generated kernel. Addresses, constants and all about the rows stay arguments of
//! the kernel, so another batch size or length compiles nothing.

use std::fmt::Write;

use hotloop_hl::Result;
use hotloop_hl::cuda::{Args, Grid};

use super::walk::{Divisors, Kind, Walk};
use super::{FusedReduction, Operand, Origin, is_fetched};
use crate::cuda::{Compiler, Source, c_type};
use crate::ops::elementwise::expr::{Class, Expr, Id};
use crate::ops::elementwise::printer::{
    Operands, Printed, Value, class_type, combiner, print, with_functions,
};
use crate::ops::elementwise::{Builder, Combine, Term, place};
use crate::{CudaPlan, DType};

/// All stages as one expression. Its inputs are the operation's, and then the reduced rows.
struct Merged<'a> {
    expr: Expr,
    ramps: Vec<&'a Walk>,
    reductions: Vec<(Combine, Id)>,
    /// The node of each result; for a column sum, of what is summed.
    results: Vec<Id>,
}

fn merge(op: &FusedReduction) -> Merged<'_> {
    let (builder, mut ramps, mut reductions) = (Builder::new(), Vec::new(), Vec::new());
    let mut results: Vec<Term> = Vec::new();
    for stage in &op.stages {
        let input = |(origin, view): (&Origin, &crate::View)| match *origin {
            Origin::Input(position) => builder.input(position, view.dtype()),
            Origin::Result(position) => results[position].cast(view.dtype()),
        };
        let inputs = Vec::from_iter(stage.origins.iter().zip(stage.call.inputs()).map(input));
        let own_ramps = Vec::from_iter(stage.ramps.iter().map(|walk| builder.ramp(place(&mut ramps, walk))));
        let mut terms = stage.op().emit(&builder, &inputs, &own_ramps);
        if let (Kind::ReduceRows, Some((combine, _))) = (stage.kind, &stage.op().reduce) {
            let wide =
                if op.results[results.len()].view.dtype().is_integer() { DType::I64 } else { DType::F32 };
            reductions.push((*combine, terms[0].id));
            terms[0] = builder.input(op.inputs.len() + reductions.len() - 1, wide);
        }
        results.extend(terms);
    }
    let results = results.iter().map(|term| term.id).collect();
    Merged { expr: builder.0.take(), ramps, reductions, results }
}

struct Writer<'a> {
    op: &'a FusedReduction,
    merged: &'a Merged<'a>,
    /// The kernel's argument: the addresses of the inputs and outputs, and then what the text asks for.
    words: Vec<u64>,
    divisors: Divisors,
    /// What differs from row to row is fetched ahead of all arithmetic, by these.
    fields: String,
    reads: String,
    hints: String,
}

impl Writer<'_> {
    fn word(&mut self, value: u64) -> String {
        self.words.push(value);
        format!("p.words[{}]", self.words.len() - 1)
    }

    /// The offset of piece `k` of `row` from the walk's first element.
    fn offset(&mut self, walk: &Walk) -> String {
        let mut divisors = std::mem::take(&mut self.divisors);
        let row = walk.row_offset("row", &mut divisors, |value| self.word(value));
        self.divisors = divisors;
        format!("{row} + {}", walk.column_offset("at.columns[k]"))
    }

    /// The type that moves a piece of `operand`, and its address and stride, if the kernel's word `word` is its buffer.
    fn piece(&mut self, Operand { view, walk, .. }: &Operand, word: usize) -> (String, String, String) {
        let outer = walk.rows.iter().chain(&walk.columns[1..]).fold(walk.offset, |bits, run| bits | run.1);
        let (element, stride) = (c_type(view.dtype()), walk.inner().1);
        let is_packed = stride == 1 && outer.is_multiple_of(self.op.tiling.vector);
        let address = format!("({element} *)p.words[{word}] + ({})", self.offset(walk));
        (format!("Piece<{element}, {is_packed}>"), address, format!("{stride}ull"))
    }
}

impl Operands for Writer<'_> {
    fn input(&mut self, (position, dtype): (usize, DType), name: &str, so_far: &Printed) -> Value {
        let Some(input) = self.op.inputs.get(position) else {
            let ((combine, of), class) =
                (self.merged.reductions[position - self.op.inputs.len()], Class::of(dtype));
            let ((functor, start), of) = (combiner(combine, class), so_far.value(of));
            let [before, after] = if combine == Combine::Mean { ["shrunk", "per_column"] } else { [""; 2] };
            let reduce = format!("at.reduce<{position}, {functor}, {}>", class_type(class));
            return Value::Scalar(format!("{after}({reduce}({start}, AT_EACH({before}({of}))))"));
        };
        let (piece, from, stride) = self.piece(input, position);
        if input.walk.is_per_row() {
            let _ = writeln!(self.fields, "{} {name};", c_type(dtype));
            let _ = writeln!(self.reads, "{name} = *({from});");
            Value::Scalar(format!("fetched.{name}"))
        } else if !is_fetched(&self.op.inputs, position) {
            Value::Filled(format!("PIECES {piece}::read({from}, {stride}).widen({name} + k * V);"))
        } else {
            let _ = writeln!(self.fields, "{piece} {name}[K];");
            let _ = writeln!(self.reads, "PIECES {name}[k] = {piece}::read({from}, {stride});");
            let _ = writeln!(self.hints, "PIECES prefetch({from});");
            Value::Filled(format!("PIECES fetched.{name}[k].widen({name} + k * V);"))
        }
    }

    fn ramp(&mut self, position: usize) -> Value {
        let walk = self.merged.ramps[position];
        let first = format!("{} + {}", self.word(walk.offset as u64), self.offset(walk));
        let within = format!("[&](int k) {{ return {first}; }}(i / V) + i % V * {}ull", walk.inner().1);
        let is_same = walk.is_per_row() || walk.inner().1 == 0 && self.op.tiling.pieces == 1;
        if is_same {
            Value::Scalar(format!("[&](int k) {{ return {first}; }}(0)"))
        } else {
            Value::Each(within)
        }
    }

    fn constant(&mut self, slot: usize) -> String {
        self.word(self.merged.expr.constants[slot])
    }

    /// Stores or sums the results that are node `id`, which frees their registers early.
    fn consume(&mut self, id: Id, value: &str) -> String {
        let (op, results, mut text) = (self.op, &self.merged.results, String::new());
        for (output, &at) in op.stored.iter().enumerate().filter(|(_, at)| results[**at] == id) {
            let (piece, to, stride) = self.piece(&op.results[at], op.inputs.len() + output);
            let _ = if op.results[at].walk.is_per_row() {
                writeln!(text, "if (at.leads()) *({to}) = ({}){value};", c_type(op.results[at].view.dtype()))
            } else {
                writeln!(text, "PIECES if (at.has(k)) {piece}::write({to}, {stride}, k, AT_EACH({value}));")
            };
        }
        for (sum, _) in op.sums.iter().enumerate().filter(|(_, at)| results[**at] == id) {
            let _ = writeln!(text, "EACH if (at.has(i / V)) sums[{sum}][i] += {value};");
        }
        text
    }
}

pub(super) fn plan(op: &FusedReduction, compiler: &Compiler) -> Result<CudaPlan> {
    let (merged, tiling) = (&merge(op), op.tiling);
    let addresses = op.inputs.len() + op.stored.len() + usize::from(!op.sums.is_empty());
    let [fields, reads, hints] = Default::default();
    let mut writer =
        Writer { op, merged, words: vec![0; addresses], divisors: Divisors::default(), fields, reads, hints };
    writer.words.push(op.matrix.rows as u64);
    let body = print(&merged.expr.nodes, &mut writer).text;

    let Writer { words, fields, reads, hints, .. } = writer;
    let constants = [
        ("WORDS", words.len()),
        ("ADDRESSES", addresses),
        ("WIDTH", op.matrix.width),
        ("WIDTH_CEILING", op.matrix.width.next_power_of_two()),
        ("SUMS", op.sums.len()),
        ("LANES", tiling.lanes),
        ("TILES", tiling.tiles),
        ("ROWS", tiling.rows),
        ("STAYS", tiling.stays.into()),
        ("AHEAD", tiling.ahead),
        ("RESIDENT", tiling.resident),
    ];
    let source = with_functions(Source::new(), &merged.expr.nodes, tiling.pieces, tiling.vector);
    let source = constants.iter().fold(source, |source, (name, value)| source.constant(name, value));
    let generated = format!(
        "struct Fetched {{\n{fields}INLINE void read(const Params &p, const Place &at, u32 row) {{\n{reads}}}\n}};\n\
         INLINE void hint(const Params &p, const Place &at, u32 row) {{\n{hints}}}\n\
         INLINE void evaluate(const Params &p, const Place &at, u32 row, const Fetched &fetched, Sums &sums) {{\n{body}}}"
    );
    let source = source.text(include_str!("place.cu")).text(&generated).text(include_str!("fused.cu"));
    let kernel = compiler.pdl_kernel(&source, "fused_reduction")?;
    let grid = Grid::linear(tiling.parts * tiling.tiles, (tiling.rows * tiling.lanes) as u32)?;
    Ok(CudaPlan::new(0, move |stream, frame| {
        let (mut args, addresses) = (Args::new(), frame.inputs.iter().chain(frame.outputs));
        args.structure(&words).iter_mut().zip(addresses).for_each(|(word, &address)| *word = address as u64);
        // SAFETY: these are the words of `Params`, and the addresses hold the views that were fused.
        unsafe { stream.launch(kernel, grid, &args) }
    }))
}
