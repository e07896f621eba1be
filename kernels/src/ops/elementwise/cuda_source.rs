//! Writes an expression as CUDA source. Sizes, strides and constants stay arguments of the kernel.

use std::fmt::Write;

use smallvec::SmallVec;

use super::Combine;
use super::expr::{Binary, Class, Id, Node, Unary};
use crate::DType;
use crate::cuda::{Source, THREADS, c_type};

/// How the elements of one thread lie in an operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Access {
    Same,
    /// Side by side and aligned, so one instruction moves them.
    Packed,
    Strided,
}

/// All that the source depends on.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct Variant {
    pub nodes: SmallVec<[(Node, Class); 6]>,
    pub results: SmallVec<[(Id, DType); 2]>,
    /// For the inputs, the ramps and the outputs.
    pub access: SmallVec<[Access; 8]>,
    /// Inputs, constants, axes, kept axes, and elements for each thread.
    pub counts: [u32; 5],
    pub wide_index: bool,
    /// With whether neighbours in memory lie along a kept axis.
    pub reduce: Option<(Combine, bool)>,
}

pub(super) fn class_type(class: Class) -> &'static str {
    if class == Class::Float { "f32" } else { "i64" }
}

impl Variant {
    pub fn source(&self) -> Source {
        let [_, constants, rank, kept, vector] = self.counts;
        let kept_is_inner = self.reduce.is_none_or(|(_, kept_is_inner)| kept_is_inner);
        let mut source = Source::new()
            .text(if self.wide_index { "typedef u64 Index;" } else { "typedef u32 Index;" })
            .constant("THREADS", THREADS)
            .constant("OPERANDS", self.access.len())
            .constant("CONSTANTS", constants)
            .constant("RANK", rank)
            .constant("KEPT", kept)
            .constant("V", vector)
            .constant("REDUCES", self.reduce.is_some())
            .constant("KEPT_IS_INNER", kept_is_inner)
            .text(include_str!("functions.cu"))
            .text(include_str!("operands.cu"));
        if self.nodes.iter().any(|(node, _)| matches!(node, Node::Uniform(..))) {
            source = source.text(hotloop_hl::random::SOURCE);
        }
        let first_output = self.access.len() - self.results.len();
        let mut body = self.body();

        let Some((combine, _)) = self.reduce else {
            for (operand, (id, dtype)) in (first_output..).zip(&self.results) {
                let (element, access) = (c_type(*dtype), self.access[operand]);
                let _ = writeln!(body, "    write<{element}, {access:?}, {operand}>(p, at, v{id});");
            }
            let evaluate = format!("INLINE void evaluate(const Params &p, const Offsets &at) {{\n{body}}}");
            return source.text(&evaluate).text(include_str!("map.cu"));
        };
        let (id, dtype) = self.results[0];
        let class = Class::of(dtype);
        let (functor, start) = combiner(combine, class);
        source
            .element("Output", dtype)
            .constant("IS_MEAN", combine == Combine::Mean)
            .text(&format!("typedef {} Value;\ntypedef {functor} Combine;\n#define START ({start})", class_type(class)))
            .text(&format!(
                "INLINE void evaluate(const Params &p, const Offsets &at, Value (&out)[V]) {{\n{body}    EACH out[i] = v{id}[i];\n}}"
            ))
            .text(include_str!("reduce.cu"))
    }

    /// Statements that leave each node's values in an array named for it.
    fn body(&self) -> String {
        let mut text = String::new();
        for (id, &(node, class)) in self.nodes.iter().enumerate() {
            let _ = write!(text, "    {} v{id}[V]; ", class_type(class));
            let _ = match node {
                Node::Input(operand, dtype) => {
                    let (element, access) = (c_type(dtype), self.access[operand as usize]);
                    writeln!(text, "read<{element}, {access:?}, {operand}>(p, at, v{id});")
                }
                Node::Ramp(position) => writeln!(text, "ramp<{}>(p, at, v{id});", self.counts[0] + position),
                Node::Uniform(seed, position) => {
                    writeln!(text, "Philox r{id}; EACH v{id}[i] = r{id}.uniform(v{seed}[i], v{position}[i]);")
                }
                _ => writeln!(
                    text,
                    "EACH v{id}[i] = {};",
                    formula(&self.nodes, id, |operand| format!("v{operand}[i]"))
                ),
            };
        }
        text
    }
}

/// The functor that combines values, and the value that it starts from.
pub(super) fn combiner(combine: Combine, class: Class) -> (&'static str, &'static str) {
    match (combine, class) {
        (Combine::Sum | Combine::Mean, _) => ("Sum", "0"),
        (Combine::Max, Class::Float) => ("Max", "-INF"),
        (Combine::Min, Class::Float) => ("Min", "INF"),
        (Combine::Max, Class::Int) => ("Max", "(i64)(1ull << 63)"),
        (Combine::Min, Class::Int) => ("Min", "(i64)(~0ull >> 1)"),
    }
}

/// The arithmetic of node `id`, whose operands `name` spells.
pub(super) fn formula(nodes: &[(Node, Class)], id: usize, name: impl Fn(Id) -> String) -> String {
    let (node, class) = nodes[id];
    match node {
        Node::Constant(slot) if class == Class::Float => format!("__uint_as_float(p.constant({slot}))"),
        Node::Constant(slot) => format!("p.constant({slot})"),
        Node::Unary(function, a) => format!("{}({})", unary_name(function), name(a)),
        Node::Binary(function, a, b) => format!("{}({}, {})", binary_name(function), name(a), name(b)),
        Node::Select(test, a, b) => format!("{} != 0.0f ? {} : {}", name(test), name(a), name(b)),
        Node::Cast(dtype, a) => match (nodes[a as usize].1, class) {
            (Class::Float, Class::Int) => format!("({})truncated({})", c_type(dtype), name(a)),
            _ => format!("({})({}){}", c_type(dtype), class_type(class), name(a)),
        },
        Node::Input(..) | Node::Ramp(_) | Node::Uniform(..) => unreachable!("these are whole statements"),
    }
}

fn unary_name(function: Unary) -> &'static str {
    match function {
        Unary::Abs => "fabsf",
        Unary::Exp => "expf",
        Unary::Ln => "logf",
        Unary::Ln1p => "log1pf",
        Unary::Sqrt => "sqrtf",
        Unary::Tanh => "tanhf",
        Unary::Sigmoid => "sigmoid",
        Unary::Erf => "erff",
        Unary::Sin => "sinf",
        Unary::Cos => "cosf",
        Unary::Floor => "floorf",
    }
}

fn binary_name(function: Binary) -> &'static str {
    match function {
        Binary::Add => "plus",
        Binary::Sub => "minus",
        Binary::Mul => "times",
        Binary::Div => "__fdiv_rn",
        Binary::Pow => "powf",
        Binary::Quotient => "quotient",
        Binary::Max => "Max()",
        Binary::Min => "Min()",
        Binary::Eq => "equal",
        Binary::Lt => "less",
        Binary::Le => "at_most",
    }
}
