//! The code generator: prints an expression as CUDA statements, for any kernel that evaluates one.
//!
//! A thread evaluates it at `N` places, which `EACH` counts with `i`. The kernel says where the operands are.

use std::fmt::Write;

use super::Combine;
use super::expr::{Binary, Class, Id, Node, Unary};
use crate::DType;
use crate::cuda::{Source, c_type};

/// How a node gets its values.
pub(crate) enum Value {
    /// An expression that is the same at all of a thread's places.
    Scalar(String),
    /// An expression of the place `i`.
    Each(String),
    /// A statement that fills the node's array.
    Filled(String),
}

/// What a kernel gives the printer.
pub(crate) trait Operands {
    /// The input that has this position and type, for the array `name`.
    fn input(&mut self, input: (usize, DType), name: &str, so_far: &Printed) -> Value;

    fn ramp(&mut self, position: usize) -> Value;

    /// A 64-bit word that holds the constant.
    fn constant(&mut self, slot: usize) -> String;

    /// Statements that use node `id` as soon as it has its `value`.
    fn consume(&mut self, _id: Id, _value: &str) -> String {
        String::new()
    }
}

/// The statements of an expression.
#[derive(Default)]
pub(crate) struct Printed {
    pub text: String,
    is_scalar: Vec<bool>,
}

impl Printed {
    /// The value of node `id` at the place `i`.
    pub fn value(&self, id: Id) -> String {
        if self.is_scalar[id as usize] { format!("v{id}") } else { format!("v{id}[i]") }
    }
}

pub(crate) fn print(nodes: &[(Node, Class)], operands: &mut impl Operands) -> Printed {
    let mut printed = Printed::default();
    for (id, &(node, class)) in (0..).zip(nodes) {
        let (name, wide, of) = (format!("v{id}"), class_type(class), |operand| printed.value(operand));
        let is_scalar = node.operands().iter().all(|&operand| printed.is_scalar[operand as usize]);
        let computed = if is_scalar { Value::Scalar } else { Value::Each };
        let value = match node {
            Node::Input(position, dtype) => operands.input((position as usize, dtype), &name, &printed),
            Node::Ramp(position) => operands.ramp(position as usize),
            Node::Constant(slot) if class == Class::Int => computed(operands.constant(slot as usize)),
            Node::Constant(slot) => {
                computed(format!("__uint_as_float({})", operands.constant(slot as usize)))
            }
            Node::Unary(function, a) => computed(format!("{}({})", unary_name(function), of(a))),
            Node::Binary(function, a, b) => {
                computed(format!("{}({}, {})", binary_name(function), of(a), of(b)))
            }
            Node::Select(test, a, b) => computed(format!("{} != 0.0f ? {} : {}", of(test), of(a), of(b))),
            Node::Cast(dtype, a) if (nodes[a as usize].1, class) == (Class::Float, Class::Int) => {
                computed(format!("({})truncated({})", c_type(dtype), of(a)))
            }
            Node::Cast(dtype, a) => computed(format!("({})({wide}){}", c_type(dtype), of(a))),
            Node::Uniform(seed, position) if !is_scalar && printed.is_scalar[seed as usize] => {
                Value::Filled(format!(
                    "PIECES r{id}.fill<V>({name} + k * V, {}, IN_PIECE((u64){}));",
                    of(seed),
                    of(position)
                ))
            }
            Node::Uniform(seed, position) => {
                computed(format!("r{id}.uniform({}, {})", of(seed), of(position)))
            }
        };
        if let Node::Uniform(..) = node {
            let _ = write!(printed.text, "Philox r{id}; ");
        }
        printed.is_scalar.push(matches!(value, Value::Scalar(_)));
        let _ = match value {
            Value::Scalar(value) => writeln!(printed.text, "const {wide} {name} = ({wide})({value});"),
            Value::Each(value) => writeln!(printed.text, "{wide} {name}[N]; EACH {name}[i] = {value};"),
            Value::Filled(statement) => writeln!(printed.text, "{wide} {name}[N]; {statement}"),
        };
        let uses = operands.consume(id, &printed.value(id));
        printed.text.push_str(&uses);
    }
    printed
}

/// Adds what the statements of `nodes` call, for a thread that has `pieces` of `vector` neighbours.
pub(crate) fn with_functions(
    source: Source,
    nodes: &[(Node, Class)],
    pieces: usize,
    vector: usize,
) -> Source {
    let source = source.constant("K", pieces).constant("V", vector).text(include_str!("expression.cu"));
    let draws = nodes.iter().any(|(node, _)| matches!(node, Node::Uniform(..)));
    if draws { source.text(hotloop_hl::random::SOURCE) } else { source }
}

/// The word of a size below 2^31 for `divided`. Its upper half is 2^(31 + ceil(log2 size)) / size, rounded up.
pub(super) fn divisor_word(size: u64) -> u64 {
    size | (size.next_power_of_two() << 31).div_ceil(size.max(1)) << 32
}

pub(super) fn class_type(class: Class) -> &'static str {
    if class == Class::Float { "f32" } else { "i64" }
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
