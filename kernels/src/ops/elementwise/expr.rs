//! Scalar expressions, and the builder that writes them with Rust's operators.

use std::cell::RefCell;
use std::{fmt, ops};

use smallvec::SmallVec;

use crate::DType;
use crate::dtype::sealed::Sealed;

/// The position of a node in its expression.
pub(crate) type Id = u32;

/// What a value is computed in: f32, with 0 and 1 for booleans, or wrapping i64.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Class {
    Float,
    Int,
}

impl Class {
    pub fn of(dtype: DType) -> Class {
        if dtype.is_integer() { Class::Int } else { Class::Float }
    }
}

/// Functions of floats.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Unary {
    Abs,
    Exp,
    Ln,
    Ln1p,
    Sqrt,
    Tanh,
    Sigmoid,
    Erf,
    Sin,
    Cos,
    Floor,
}

/// Both operands have one class. Comparisons give a float.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Binary {
    Add,
    Sub,
    Mul,
    Max,
    Min,
    Eq,
    Lt,
    Le,
    /// Floats only.
    Div,
    /// Floats only.
    Pow,
    /// Integers only: rounds toward zero, and gives 0 for a divisor of 0.
    Quotient,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Node {
    Input(u32, DType),
    /// The offset that a view with no memory gives each element.
    Ramp(u32),
    /// Constants are arguments of the kernel, so that their values cause no new compilation.
    Constant(u32),
    Unary(Unary, Id),
    Binary(Binary, Id, Id),
    Select(Id, Id, Id),
    /// The value that storing as the type, and loading again, would give.
    Cast(DType, Id),
    /// The number at a position (second) of the Philox sequence of a seed (first).
    Uniform(Id, Id),
}

impl Node {
    pub fn operands(self) -> SmallVec<[Id; 3]> {
        match self {
            Node::Input(..) | Node::Ramp(_) | Node::Constant(_) => SmallVec::new(),
            Node::Unary(_, a) | Node::Cast(_, a) => SmallVec::from_slice(&[a]),
            Node::Binary(_, a, b) | Node::Uniform(a, b) => SmallVec::from_slice(&[a, b]),
            Node::Select(a, b, c) => SmallVec::from_slice(&[a, b, c]),
        }
    }
}

/// Nodes in an order in which each follows its operands.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Expr {
    pub nodes: SmallVec<[(Node, Class); 6]>,
    /// An f32's bits, or an i64's.
    pub constants: SmallVec<[u64; 2]>,
}

impl Expr {
    pub fn class(&self, id: Id) -> Class {
        self.nodes[id as usize].1
    }
}

impl fmt::Debug for Expr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let nodes = self.nodes.iter().map(|&(node, class)| match (node, class) {
            (Node::Constant(slot), Class::Float) => {
                format!("{}", f32::from_bits(self.constants[slot as usize] as u32))
            }
            (Node::Constant(slot), Class::Int) => format!("{}i", self.constants[slot as usize] as i64),
            _ => format!("{node:?}"),
        });
        write!(f, "{}", nodes.collect::<Vec<_>>().join("; "))
    }
}

/// An expression under construction. Equal nodes are made once.
#[derive(Default)]
pub struct Builder(pub(super) RefCell<Expr>);

/// One value of an expression: a float, an integer, or a truth value (the float 0 or 1).
///
/// Arithmetic is in f32, or in i64 while all operands are integers. Rust's operators work between
/// terms and with numbers.
#[derive(Clone, Copy)]
pub struct Term<'a> {
    builder: &'a Builder,
    pub(super) id: Id,
    class: Class,
}

/// A term, or a number that becomes a constant.
pub trait IntoTerm<'a>: Sealed {
    /// The term, as part of the expression that `builder` holds.
    #[doc(hidden)]
    fn into_term(self, builder: &'a Builder) -> Term<'a>;
}

impl Sealed for Term<'_> {}
impl Sealed for f64 {}

impl<'a> IntoTerm<'a> for Term<'a> {
    #[inline]
    fn into_term(self, builder: &'a Builder) -> Term<'a> {
        assert!(std::ptr::eq(self.builder, builder), "a term belongs to the expression that made it");
        self
    }
}

impl<'a> IntoTerm<'a> for f64 {
    fn into_term(self, builder: &'a Builder) -> Term<'a> {
        builder.constant(u64::from((self as f32).to_bits()), Class::Float)
    }
}

impl<'a> IntoTerm<'a> for i64 {
    fn into_term(self, builder: &'a Builder) -> Term<'a> {
        builder.constant(self as u64, Class::Int)
    }
}

impl Builder {
    /// An empty expression.
    pub fn new() -> Self {
        Self::default()
    }

    /// The element of the input at `position`, which has type `dtype`.
    #[inline]
    pub fn input(&self, position: usize, dtype: DType) -> Term<'_> {
        self.push(Node::Input(position as u32, dtype), Class::of(dtype))
    }

    /// The element's offset in the operation's ramp at `position`: its index, for a dense ramp.
    pub fn ramp(&self, position: usize) -> Term<'_> {
        self.push(Node::Ramp(position as u32), Class::Int)
    }

    /// A number as a term.
    pub fn number<'a>(&'a self, value: impl IntoTerm<'a>) -> Term<'a> {
        value.into_term(self)
    }

    fn constant(&self, bits: u64, class: Class) -> Term<'_> {
        let slot = {
            let constants = &mut self.0.borrow_mut().constants;
            constants.iter().position(|&known| known == bits).unwrap_or_else(|| {
                constants.push(bits);
                constants.len() - 1
            })
        };
        self.push(Node::Constant(slot as u32), class)
    }

    #[inline]
    fn push(&self, node: Node, class: Class) -> Term<'_> {
        let nodes = &mut self.0.borrow_mut().nodes;
        let id = nodes.iter().position(|&known| known == (node, class)).unwrap_or_else(|| {
            nodes.push((node, class));
            nodes.len() - 1
        });
        Term { builder: self, id: id as Id, class }
    }

    /// Copies `expr` in, with the given terms in place of its inputs and ramps. Returns each node's term.
    pub(super) fn import<'a>(
        &'a self,
        expr: &Expr,
        inputs: &[Term<'a>],
        ramps: &[Term<'a>],
    ) -> Vec<Term<'a>> {
        let mut terms: Vec<Term<'a>> = Vec::new();
        for &(node, class) in &expr.nodes {
            let id = |old: Id| terms[old as usize].id;
            terms.push(match node {
                Node::Input(position, dtype) => inputs[position as usize].into_term(self).cast(dtype),
                Node::Ramp(position) => ramps[position as usize].into_term(self).cast(DType::I64),
                Node::Constant(slot) => self.constant(expr.constants[slot as usize], class),
                Node::Cast(dtype, a) => terms[a as usize].cast(dtype),
                Node::Unary(function, a) => self.push(Node::Unary(function, id(a)), class),
                Node::Binary(function, a, b) => self.push(Node::Binary(function, id(a), id(b)), class),
                Node::Select(a, b, c) => self.push(Node::Select(id(a), id(b), id(c)), class),
                Node::Uniform(a, b) => self.push(Node::Uniform(id(a), id(b)), class),
            });
        }
        terms
    }
}

macro_rules! unary_methods {
    ($($(#[$doc:meta])* $name:ident => $function:ident,)+) => {$(
        $(#[$doc])*
        pub fn $name(self) -> Term<'a> {
            self.builder.push(Node::Unary(Unary::$function, self.float().id), Class::Float)
        }
    )+};
}

macro_rules! binary_methods {
    ($($(#[$doc:meta])* $name:ident => $function:ident,)+) => {$(
        $(#[$doc])*
        pub fn $name(self, other: impl IntoTerm<'a>) -> Term<'a> {
            self.binary(Binary::$function, other.into_term(self.builder))
        }
    )+};
}

impl<'a> Term<'a> {
    unary_methods! {
        /// e to the power of the value.
        exp => Exp,
        /// The natural logarithm.
        ln => Ln,
        /// ln(1 + x), precise for a small x.
        ln_1p => Ln1p,
        /// The square root.
        sqrt => Sqrt,
        /// The hyperbolic tangent.
        tanh => Tanh,
        /// 1 / (1 + e^-x).
        sigmoid => Sigmoid,
        /// The error function.
        erf => Erf,
        /// The sine.
        sin => Sin,
        /// The cosine.
        cos => Cos,
        /// The largest whole number that is not larger.
        floor => Floor,
    }

    binary_methods! {
        /// The larger value, or NaN if either is.
        max => Max,
        /// The smaller value, or NaN if either is.
        min => Min,
        /// The value to the power of `other`.
        pow => Pow,
        /// Integer division, rounding toward zero. Dividing by zero gives zero.
        quotient => Quotient,
        /// Whether the two are equal.
        eq => Eq,
        /// Whether this one is smaller.
        lt => Lt,
        /// Whether this one is smaller or equal.
        le => Le,
    }

    /// Whether the two differ.
    pub fn ne(self, other: impl IntoTerm<'a>) -> Term<'a> {
        self.eq(other).eq(0.0)
    }

    /// Whether this one is larger.
    pub fn gt(self, other: impl IntoTerm<'a>) -> Term<'a> {
        other.into_term(self.builder).lt(self)
    }

    /// Whether this one is larger or equal.
    pub fn ge(self, other: impl IntoTerm<'a>) -> Term<'a> {
        other.into_term(self.builder).le(self)
    }

    /// The absolute value.
    pub fn abs(self) -> Term<'a> {
        match self.class {
            Class::Float => self.builder.push(Node::Unary(Unary::Abs, self.id), Class::Float),
            Class::Int => self.max(-self),
        }
    }

    /// `then` where this value is not zero, and `otherwise` elsewhere.
    pub fn select(self, then: impl IntoTerm<'a>, otherwise: impl IntoTerm<'a>) -> Term<'a> {
        let (then, otherwise) = then.into_term(self.builder).alike(otherwise.into_term(self.builder));
        self.builder.push(Node::Select(self.float().id, then.id, otherwise.id), then.class)
    }

    /// The value as `dtype` would hold it. A float becomes an integer by rounding toward zero, with NaN
    /// as 0; an integer that does not fit wraps.
    #[inline]
    pub fn cast(self, dtype: DType) -> Term<'a> {
        let unchanged = match self.builder.0.borrow().nodes[self.id as usize].0 {
            Node::Input(_, known) | Node::Cast(known, _) if known == dtype => true,
            Node::Binary(Binary::Eq | Binary::Lt | Binary::Le, ..) => Class::of(dtype) == Class::Float,
            _ => matches!((self.class, dtype), (Class::Float, DType::F32) | (Class::Int, DType::I64)),
        };
        if unchanged { self } else { self.builder.push(Node::Cast(dtype, self.id), Class::of(dtype)) }
    }

    /// With this term as the seed: the random number in (0, 1] at `position` of its sequence.
    #[doc(hidden)]
    pub fn uniform_at(self, position: impl IntoTerm<'a>) -> Term<'a> {
        let position = position.into_term(self.builder).cast(DType::I64);
        self.builder.push(Node::Uniform(self.cast(DType::I64).id, position.id), Class::Float)
    }

    /// Whether both are the same arithmetic, in one builder.
    pub(crate) fn is(self, other: Term<'a>) -> bool {
        self.id == other.id
    }

    /// The term in the class that `dtype` is stored from.
    #[inline]
    pub(super) fn storable_as(self, dtype: DType) -> Term<'a> {
        if self.class == Class::of(dtype) { self } else { self.cast(dtype) }
    }

    #[inline]
    fn float(self) -> Term<'a> {
        self.storable_as(DType::F32)
    }

    #[inline]
    fn alike(self, other: Term<'a>) -> (Term<'a>, Term<'a>) {
        if self.class == other.class { (self, other) } else { (self.float(), other.float()) }
    }

    #[inline]
    fn binary(self, function: Binary, other: Term<'a>) -> Term<'a> {
        let (a, b) = match function {
            Binary::Div | Binary::Pow => (self.float(), other.float()),
            Binary::Quotient => (self.cast(DType::I64), other.cast(DType::I64)),
            _ => self.alike(other),
        };
        let class =
            if matches!(function, Binary::Eq | Binary::Lt | Binary::Le) { Class::Float } else { a.class };
        self.builder.push(Node::Binary(function, a.id, b.id), class)
    }
}

macro_rules! operators {
    ($($operator:ident $method:ident),+) => {$(
        impl<'a, T: IntoTerm<'a>> ops::$operator<T> for Term<'a> {
            type Output = Term<'a>;

            #[inline]
            fn $method(self, other: T) -> Term<'a> {
                self.binary(Binary::$operator, other.into_term(self.builder))
            }
        }

        impl<'a> ops::$operator<Term<'a>> for f64 {
            type Output = Term<'a>;

            fn $method(self, other: Term<'a>) -> Term<'a> {
                self.into_term(other.builder).binary(Binary::$operator, other)
            }
        }
    )+};
}

operators!(Add add, Sub sub, Mul mul, Div div);

impl<'a> ops::Neg for Term<'a> {
    type Output = Term<'a>;

    fn neg(self) -> Term<'a> {
        if self.class == Class::Int { self * -1 } else { self * -1.0 }
    }
}
