//! Generates a segment's `Epilogue` for `epilogue.cuh`. Addresses, constants and all about the rows stay arguments of the
//! kernel, so another batch size or length compiles nothing.

use std::fmt::Write;

use super::layout::INPUT_REGISTERS;
use super::segment::{Kind, Segment, Source, Summary};
use crate::DType;
use crate::cuda::c_type;
use crate::cuda::launches::{Place, Structure};
use crate::ops::elementwise::Access;
use crate::ops::elementwise::fused::{Divisors, Walk};
use crate::ops::elementwise::printer::{Operands, Printed, Value, print};

/// The rows that a thread can work on at a time, each with the heaviest epilogue and the most registers for inputs that do
/// not spill.
const BATCHES: [[usize; 3]; 3] = [[8, 24, 56], [4, 36, INPUT_REGISTERS], [2, 64, 100]];

/// The kernel's `Params`.
#[derive(Default)]
pub(super) struct Params {
    pub fields: Structure,
    pub len: usize,
}

impl Params {
    /// Appends one word, and returns its text.
    fn push(&mut self, add: impl FnOnce(Structure) -> Structure) -> String {
        (self.fields, self.len) = (add(std::mem::take(&mut self.fields)), self.len + 1);
        format!("p.words[{}]", self.len - 1)
    }

    pub fn word(&mut self, value: usize) -> String {
        self.push(|fields| fields.words(&[value]))
    }

    fn address(&mut self, place: Place) -> String {
        self.push(|fields| fields.address(place))
    }
}

/// The fields of a generated structure, and the statements that fill them for row `j`.
#[derive(Default)]
struct Holder {
    fields: String,
    reads: String,
}

struct Writer<'a> {
    segment: &'a Segment,
    params: &'a mut Params,
    divisors: Divisors,
    fetched: Holder,
    products: Holder,
    hints: String,
}

impl Writer<'_> {
    fn row_offset(&mut self, walk: &Walk, row: &str) -> String {
        walk.row_offset(row, &mut self.divisors, |value| self.params.word(value as usize))
    }

    fn product(&mut self, which: usize, walk: &Walk, element: &str, name: &str) -> Value {
        let at = |column: &str| {
            let within =
                format!("({}u + {}) % (SPAN * PIECE_COLUMNS)", walk.offset, walk.column_offset(column));
            format!("{within} + {which} * PIECE_COLUMNS")
        };
        let Holder { fields, reads } = &mut self.products;
        let _ = writeln!(fields, "Pack<{element}, V> {name}[BATCH];");
        let _ = match walk.access(self.segment.vector()) {
            Access::Packed => writeln!(reads, "strip.read({name}[j], down, {});", at("column")),
            _ => writeln!(reads, "EACH strip.read_one({name}[j].elements[i], down, {});", at("column + i")),
        };
        Value::Each(format!("element(products.{name}[j], i)"))
    }

    fn value(&mut self, position: usize, walk: &Walk, element: &str, name: &str) -> Value {
        let first = format!("((const {element} *){}", self.params.address(Place::Input(position)));
        let row = format!("{first} + {})", self.row_offset(walk, "row"));
        let [one, each] =
            ["column", "column + i"].map(|column| format!("{row} + {}", walk.column_offset(column)));
        let (rows, own, when) = match walk.is_per_column() {
            true => ("1", format!("{name}[0]"), "if (j == 0) "),
            false => ("BATCH", format!("{name}[j]"), ""),
        };
        let (access, Holder { fields, reads }) = (walk.access(self.segment.vector()), &mut self.fetched);
        let _ = match access {
            Access::Same => writeln!(reads, "{when}{own} = *({one});"),
            Access::Packed => writeln!(reads, "{when}load_pack({own}, {one});"),
            Access::Strided => writeln!(reads, "{when}EACH {own}.elements[i] = *({each});"),
        };
        if access == Access::Same {
            let _ = writeln!(fields, "{element} {name}[{rows}];");
            return Value::Scalar(format!("fetched.{own}"));
        }
        let _ = writeln!(fields, "Pack<{element}, V> {name}[{rows}];");
        if walk.columns.len() == 1 && walk.rows.iter().all(|run| run.1 > 0) {
            let _ = writeln!(self.hints, "prefetch_row({one}, left);");
        }
        Value::Each(format!("element(fetched.{own}, i)"))
    }
}

impl Operands for Writer<'_> {
    fn input(&mut self, (position, dtype): (usize, DType), name: &str, _: &Printed) -> Value {
        let (source, view) = &self.segment.reads[position];
        match (*source, &self.segment.walk(view)) {
            (Source::Product(which), walk) => self.product(which, walk, c_type(dtype), name),
            (Source::Value(position), walk) => self.value(position, walk, c_type(dtype), name),
        }
    }

    fn ramp(&mut self, position: usize) -> Value {
        let walk = &self.segment.walk(&self.segment.epilogue.ramps()[position]);
        let row = format!("{} + {}", self.params.word(walk.offset), self.row_offset(walk, "at.row"));
        match walk.access(self.segment.vector()) {
            Access::Same => Value::Scalar(format!("{row} + {}", walk.column_offset("at.column"))),
            Access::Packed => Value::Each(format!("{row} + {} + i", walk.column_offset("at.column"))),
            Access::Strided => Value::Each(format!("{row} + {}", walk.column_offset("at.column + i"))),
        }
    }

    fn constant(&mut self, slot: usize) -> String {
        self.params.word(self.segment.epilogue.expr().constants[slot] as usize)
    }

    /// Stores or sums the results that are node `id`, which frees their registers early.
    fn consume(&mut self, id: u32, value: &str) -> String {
        let (segment, mut text, mut sums, mut maxima) = (self.segment, String::new(), 0, 0);
        for (&(output, kind), &(node, dtype)) in segment.results.iter().zip(segment.epilogue.results()) {
            let mut to = || self.params.address(Place::Output(output, 0));
            let _ = match kind {
                _ if node != id => Ok(()),
                Kind::Stored => writeln!(text, "at.store(({} *){}, AT_EACH({value}));", c_type(dtype), to()),
                Kind::RowSum => writeln!(text, "at.sum_row((f32 *){}, AT_EACH({value}));", to()),
                Kind::Summary(Summary::Norms) => {
                    writeln!(text, "at.store_norm((f32 *){}, AT_EACH({value}));", to())
                }
                Kind::ColumnSum => writeln!(text, "if (at.has_row()) EACH sums[{sums}][i] += {value};"),
                Kind::Summary(Summary::Maxima) => {
                    writeln!(text, "at.raise(maxima[{maxima}], AT_EACH({value}));")
                }
            };
            sums += usize::from(kind == Kind::ColumnSum);
            maxima += usize::from(kind == Kind::Summary(Summary::Maxima));
        }
        text
    }
}

/// The text of the segment that has this `number`. What it reads from the argument is appended to `params`.
pub(super) fn generate(segment: &Segment, number: usize, params: &mut Params) -> String {
    let first_word = params.len;
    segment.sizes.iter().for_each(|&size| drop(params.word(size)));
    let [sums, maxima] = [Kind::ColumnSum, Kind::Summary(Summary::Maxima)].map(|kind| {
        let results = segment.results.iter().filter(|result| result.1 == kind);
        results.for_each(|&(output, _)| drop(params.address(Place::Output(output, 0))));
        segment.count(kind)
    });

    let (divisors, fetched, products, hints) = Default::default();
    let mut writer = Writer { segment, params, divisors, fetched, products, hints };
    let body = print(&segment.epilogue.expr().nodes, &mut writer).text;
    let Writer { fetched, products, hints, .. } = writer;
    let fits = |&[batch, heaviest, registers]: &[usize; 3]| {
        segment.epilogue.weight() <= heaviest && segment.input_registers(batch) <= registers
    };
    let batch = BATCHES.into_iter().find(fits).map_or(1, |[batch, ..]| batch);
    let span = segment.span().unwrap_or(1);
    format!(
        "template <> struct Epilogue<{number}> {{\n\
         static constexpr int BATCH = {batch}, SUMS = {sums}, MAXIMA = {maxima}, SPAN = {span}, \
         FIRST_WORD = {first_word};\n\
         struct Fetched {{\n{}INLINE void read(const Params &p, u32 row, u32 column, int j) {{\n{}}}\n}};\n\
         struct Products {{\n{}INLINE void read(const Strip &strip, int down, u32 column, int j) {{\n{}}}\n}};\n\
         static INLINE void hint(const Params &p, u32 row, u32 column, u32 left) {{\n{hints}}}\n\
         static INLINE void evaluate(const Params &p, const Place &at, const Fetched &fetched, const Products &products, \
         int j, f32 (*sums)[V], f32 *maxima) {{\n{body}}}\n}};",
        fetched.fields, fetched.reads, products.fields, products.reads
    )
}
