//! Writes a fused reduction as CUDA source. Addresses, constants and all about the rows stay arguments of
//! the kernel, so another batch size or length compiles nothing.

use std::fmt::Write;

use super::walk::{Kind, Walk};
use super::{FusedReduction, Origin};
use crate::DType;
use crate::cuda::{Source, c_type};
use crate::ops::elementwise::cuda_source::{class_type, combiner, formula};
use crate::ops::elementwise::expr::{Class, Expr, Id, Node};
use crate::ops::elementwise::{Builder, Combine, Term};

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
        let input = |(origin, view): &(Origin, crate::View)| match *origin {
            Origin::Input(position) => builder.input(position, view.dtype()),
            Origin::Result(position) => results[position].cast(view.dtype()),
        };
        let inputs = Vec::from_iter(stage.inputs.iter().map(input));
        let own_ramps = Vec::from_iter((0..stage.ramps.len()).map(|index| builder.ramp(ramps.len() + index)));
        ramps.extend(&stage.ramps);
        let mut terms = stage.op.emit(&builder, &inputs, &own_ramps);
        if let (Kind::ReduceRows, Some((combine, _))) = (stage.kind, &stage.op.reduce) {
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
    /// The kernel's argument: the addresses of the inputs and outputs, and then what the text asks for.
    words: Vec<u64>,
    /// Whether each node so far has one value for the whole row.
    per_row: Vec<bool>,
    fields: String,
    reads: String,
    hints: String,
    body: String,
}

impl Writer<'_> {
    fn word(&mut self, value: u64) -> String {
        self.words.push(value);
        format!("p.words[{}]", self.words.len() - 1)
    }

    fn name(&self, id: Id) -> String {
        if self.per_row[id as usize] { format!("v{id}") } else { format!("v{id}[i]") }
    }

    /// The offset of piece `k` of `row` from the walk's first element.
    fn offset(&mut self, walk: &Walk) -> String {
        let (mut text, mut row, mut column) = ("0".to_owned(), "row".to_owned(), "at.columns[k]".to_owned());
        for (index, &(size, stride)) in walk.rows.iter().enumerate() {
            let within = (index + 1 < walk.rows.len()).then(|| format!("(u32){}", self.word(size as u64)));
            if stride > 0 {
                let own = within.as_ref().map_or(row.clone(), |size| format!("{row} % {size}"));
                let _ = write!(text, " + {own} * {}", self.word(stride as u64));
            }
            row = format!("{row} / {}", within.unwrap_or_default());
        }
        for &(size, stride) in &walk.columns {
            if stride > 0 {
                let _ = write!(text, " + {column} % {size}u * {stride}ull");
            }
            column = format!("{column} / {size}u");
        }
        text
    }

    /// The type that moves a piece of `walk`.
    fn piece(&self, dtype: DType, walk: &Walk) -> String {
        let outer = walk.rows.iter().chain(&walk.columns[1..]).fold(walk.offset, |bits, run| bits | run.1);
        let is_packed = walk.inner().1 == 1 && outer.is_multiple_of(self.op.tiling.vector);
        format!("Piece<{}, {}, {is_packed}>", c_type(dtype), walk.inner().1)
    }

    /// Reads an input into node `id`. What differs from row to row is fetched ahead of all arithmetic.
    fn read(&mut self, id: usize, position: usize, wide: &str) -> std::fmt::Result {
        let (dtype, walk) = (self.op.inputs[position].view.dtype(), &self.op.inputs[position].walk);
        let (element, piece) = (c_type(dtype), self.piece(dtype, walk));
        let from = format!("(const {element} *)p.words[{position}] + ({})", self.offset(walk));
        if walk.is_per_row() {
            writeln!(self.fields, "{element} in{id};")?;
            writeln!(self.reads, "in{id} = *({from});")?;
            writeln!(self.body, "const {wide} v{id} = ({wide})fetched.in{id};")
        } else if walk.is_per_column() {
            writeln!(self.body, "{wide} v{id}[N]; PIECES {piece}::read({from}).widen(v{id} + k * V);")
        } else {
            writeln!(self.fields, "{piece} in{id}[K];")?;
            writeln!(self.reads, "PIECES in{id}[k] = {piece}::read({from});")?;
            writeln!(self.hints, "PIECES prefetch({from});")?;
            writeln!(self.body, "{wide} v{id}[N]; PIECES fetched.in{id}[k].widen(v{id} + k * V);")
        }
    }

    fn node(&mut self, merged: &Merged, id: usize) -> std::fmt::Result {
        let ((node, class), inputs) = (merged.expr.nodes[id], &self.op.inputs);
        let wide = class_type(class);
        let (per_row, value) = match node {
            Node::Input(position, _) if (position as usize) < inputs.len() => {
                self.per_row.push(inputs[position as usize].walk.is_per_row());
                return self.read(id, position as usize, wide);
            }
            Node::Input(position, _) => {
                let (combine, of) = merged.reductions[position as usize - inputs.len()];
                let ((functor, start), of) = (combiner(combine, class), self.name(of));
                let of = if combine == Combine::Mean { format!("shrunk({of})") } else { of };
                let total =
                    format!("at.reduce<{id}, {functor}, {wide}>({start}, [&](int i) {{ return {of}; }})");
                (true, if combine == Combine::Mean { format!("per_column({total})") } else { total })
            }
            Node::Ramp(position) => {
                let walk = merged.ramps[position as usize];
                let first = format!("{} + {}", self.word(walk.offset as u64), self.offset(walk));
                let within =
                    format!("[&](int k) {{ return {first}; }}(i / V) + i % V * {}ull", walk.inner().1);
                if walk.is_per_row() { (true, first) } else { (false, within) }
            }
            Node::Constant(slot) => {
                let word = self.word(merged.expr.constants[slot as usize]);
                (true, if class == Class::Float { format!("__uint_as_float({word})") } else { word })
            }
            _ => {
                let per_row = node.operands().iter().all(|&operand| self.per_row[operand as usize]);
                if let Node::Uniform(seed, position) = node {
                    writeln!(self.body, "Philox r{id};")?;
                    (per_row, format!("r{id}.uniform({}, {})", self.name(seed), self.name(position)))
                } else {
                    (per_row, formula(&merged.expr.nodes, id, |operand| self.name(operand)))
                }
            }
        };
        self.per_row.push(per_row);
        if per_row {
            writeln!(self.body, "const {wide} v{id} = {value};")
        } else {
            writeln!(self.body, "{wide} v{id}[N]; EACH v{id}[i] = {value};")
        }
    }

    /// Stores or sums the results that are node `id`, which frees their registers early.
    fn results(&mut self, merged: &Merged, id: Id) -> std::fmt::Result {
        let (op, value) = (self.op, self.name(id));
        for (output, &at) in op.stored.iter().enumerate().filter(|(_, at)| merged.results[**at] == id) {
            let (dtype, walk) = (op.results[at].view.dtype(), &op.results[at].walk);
            let (element, piece) = (c_type(dtype), self.piece(dtype, walk));
            let to = format!("({element} *)p.words[{}] + ({})", op.inputs.len() + output, self.offset(walk));
            if walk.is_per_row() {
                writeln!(self.body, "if (at.leads()) *({to}) = ({element}){value};")?;
            } else {
                writeln!(
                    self.body,
                    "PIECES if (at.has(k)) {piece}::write({to}, k, [&](int i) {{ return {value}; }});"
                )?;
            }
        }
        for (sum, _) in op.sums.iter().enumerate().filter(|(_, at)| merged.results[**at] == id) {
            writeln!(self.body, "EACH if (at.has(i / V)) sums[{sum}][i] += {value};")?;
        }
        Ok(())
    }
}

/// The source of the kernel `fused_reduction`, and its argument with zeros for the addresses.
pub(super) fn write(op: &FusedReduction) -> (Source, Vec<u64>) {
    let (merged, tiling) = (merge(op), op.tiling);
    let addresses = op.inputs.len() + op.stored.len() + usize::from(!op.sums.is_empty());
    let [fields, reads, hints, body] = [(); 4].map(|()| String::new());
    let mut writer =
        Writer { op, words: vec![0; addresses], per_row: Vec::new(), fields, reads, hints, body };
    writer.words.push(op.matrix.rows as u64);
    for id in 0..merged.expr.nodes.len() {
        // Writing to a string cannot fail.
        let _ = writer.node(&merged, id).and_then(|()| writer.results(&merged, id as Id));
    }

    let Writer { words, fields, reads, hints, body, .. } = writer;
    let constants = [
        ("WORDS", words.len()),
        ("ADDRESSES", addresses),
        ("WIDTH", op.matrix.width),
        ("WIDTH_CEILING", op.matrix.width.next_power_of_two()),
        ("SUMS", op.sums.len()),
        ("V", tiling.vector),
        ("K", tiling.pieces),
        ("LANES", tiling.lanes),
        ("TILES", tiling.tiles),
        ("ROWS", tiling.rows),
        ("STAYS", tiling.stays.into()),
        ("AHEAD", tiling.ahead),
        ("RESIDENT", tiling.resident),
    ];
    let source = constants.iter().fold(Source::new(), |source, (name, value)| source.constant(name, value));
    let draws = merged.expr.nodes.iter().any(|(node, _)| matches!(node, Node::Uniform(..)));
    let generated = format!(
        "struct Fetched {{\n{fields}INLINE void read(const Params &p, const Place &at, u32 row) {{\n{reads}}}\n}};\n\
         INLINE void hint(const Params &p, const Place &at, u32 row) {{\n{hints}}}\n\
         INLINE void evaluate(const Params &p, const Place &at, u32 row, const Fetched &fetched, Sums &sums) {{\n{body}}}"
    );
    let texts = [
        include_str!("../functions.cu"),
        if draws { hotloop_hl::random::SOURCE } else { "" },
        include_str!("place.cu"),
        &generated,
        include_str!("fused.cu"),
    ];
    (texts.iter().fold(source, |source, text| source.text(text)), words)
}
