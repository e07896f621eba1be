//! All elementwise work, as one operation: a scalar expression over inputs of one shape, with an
//! optional closing reduction. Broadcasting is an input's stride of zero.

mod activation;
pub(crate) mod cpu;
mod cpu_reduce;
pub(crate) mod cuda;
mod expr;
pub mod fused;
mod machine;
mod nest;
pub(crate) mod printer;
mod prune;
mod variant;

pub use activation::Activation;
pub use expr::{Builder, IntoTerm, Term};
use expr::{Class, Expr, Id, Node};
use hotloop_hl::{Result, ensure};
use nest::Nest;
use smallvec::SmallVec;
pub(crate) use variant::Access;

use crate::cuda::Compiler;
use crate::{Call, CpuPlan, CudaPlan, DType, Dims, Op, View, Views};

/// The position of `item`, which is added if it is new. That numbers an expression's operands so that equal ones are read once.
pub fn place<T: PartialEq>(known: &mut Vec<T>, item: T) -> usize {
    known.iter().position(|other| *other == item).unwrap_or_else(|| {
        known.push(item);
        known.len() - 1
    })
}

/// How a reduction combines values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Combine {
    /// Their sum; 0 for none.
    Sum,
    /// Their sum divided by their number. Floats only.
    Mean,
    /// The largest, or NaN if there is one.
    Max,
    /// The smallest, or NaN if there is one.
    Min,
}

/// A scalar expression, evaluated at each position of a shape.
#[derive(Clone, Debug)]
pub struct Elementwise {
    name: &'static str,
    expr: Expr,
    shape: Dims,
    ramps: Vec<View>,
    results: SmallVec<[(Id, DType); 2]>,
    /// The outputs' axes in memory, outermost first. Empty for row-major.
    order: Dims,
    reduce: Option<(Combine, Dims)>,
    /// None while the reduction follows its inputs' layouts.
    pinned: Option<Traversal>,
}

/// What decides the order in which a reduction combines its values, besides the sizes.
#[derive(Clone, Debug, PartialEq)]
struct Traversal {
    /// The axes, outermost first.
    order: Dims,
    /// The elements that a GPU's thread takes along the inner axis.
    vector: usize,
}

impl Elementwise {
    /// The operation that writes each of `results`, as its type, at each position of `shape`.
    #[inline]
    pub fn new<'a>(
        name: &'static str,
        shape: &[usize],
        builder: &'a Builder,
        results: &[(Term<'a>, DType)],
    ) -> Self {
        let mut stored = SmallVec::new();
        for &(term, dtype) in results {
            stored.push((term.into_term(builder).storable_as(dtype).id, dtype));
        }
        let expr = builder.0.borrow();
        let expr = Expr {
            nodes: SmallVec::from_slice(&expr.nodes),
            constants: SmallVec::from_slice(&expr.constants),
        };
        let shape = Dims::from_slice(shape);
        Elementwise {
            name,
            expr,
            shape,
            ramps: Vec::new(),
            results: stored,
            order: Dims::new(),
            reduce: None,
            pinned: None,
        }
    }

    /// The operation that converts one input to `to`, or only copies it.
    pub fn cast(name: &'static str, shape: &[usize], from: DType, to: DType) -> Self {
        let builder = Builder::new();
        Self::new(name, shape, &builder, &[(builder.input(0, from), to)])
    }

    /// Sets the views, of the operation's shape and with no memory, that [`Builder::ramp`] refers to.
    pub fn with_ramps(mut self, ramps: Vec<View>) -> Self {
        self.ramps = ramps;
        self
    }

    /// Lays the outputs' axes out in `order`, outermost first.
    #[inline]
    pub fn in_order(mut self, order: Dims) -> Self {
        self.order = if order.is_sorted() { Dims::new() } else { order };
        self
    }

    /// Closes with a reduction of the one result over `axes`, which get size 1 in the output.
    pub fn reduced(mut self, combine: Combine, axes: &[usize]) -> Self {
        self.reduce = Some((combine, Dims::from_slice(axes)));
        self
    }

    /// This operation, bound to reduce in the order that it has in `call`, whatever inputs it is given later.
    pub fn pinned_to(&self, call: &Call) -> Self {
        let (inputs, outputs) = (call.inputs(), call.outputs());
        let traversal = || Traversal {
            order: nest::order(self, inputs, outputs),
            vector: cuda::vector_width(self, &Nest::new(self, inputs, outputs), inputs, outputs),
        };
        Self { pinned: self.pinned.clone().or_else(|| self.reduces().then(traversal)), ..self.clone() }
    }

    /// Whether a GPU can keep the [pinned](Self::pinned_to) order in `call`: its inputs may cut the inner axis into
    /// runs that are no whole number of vectors.
    pub fn keeps_order_on_gpu(&self, call: &Call) -> bool {
        let (inputs, outputs) = (call.inputs(), call.outputs());
        let vector = || cuda::vector_width(self, &Nest::new(self, inputs, outputs), inputs, outputs);
        self.pinned.as_ref().is_none_or(|pinned| pinned.vector == vector())
    }

    /// The shape that the expression is evaluated over.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The views that [`Builder::ramp`] refers to.
    pub fn ramps(&self) -> &[View] {
        &self.ramps
    }

    /// Whether the operation closes with a reduction.
    pub fn reduces(&self) -> bool {
        self.reduce.is_some()
    }

    /// How it combines values, and over which axes, if it closes with a reduction.
    pub(crate) fn reduction(&self) -> Option<(Combine, &[usize])> {
        self.reduce.as_ref().map(|(combine, axes)| (*combine, &axes[..]))
    }

    pub(crate) fn label(&self) -> &'static str {
        self.name
    }

    pub(crate) fn expr(&self) -> &Expr {
        &self.expr
    }

    /// The node of each result, and the type that it is stored as.
    pub(crate) fn results(&self) -> &[(Id, DType)] {
        &self.results
    }

    pub(crate) fn result_types(&self) -> impl Iterator<Item = DType> {
        self.results.iter().map(|result| result.1)
    }

    /// A rough count of the instructions for one element, for deciding whether to compute it twice.
    pub fn weight(&self) -> usize {
        let weight = |&(node, _): &(Node, Class)| match node {
            Node::Constant(_) => 0,
            Node::Uniform(..) => 24,
            Node::Unary(expr::Unary::Abs, _) => 1,
            Node::Unary(expr::Unary::Sin | expr::Unary::Cos, _) => 32,
            Node::Unary(..)
            | Node::Binary(expr::Binary::Pow | expr::Binary::Quotient | expr::Binary::Div, ..) => 8,
            _ => 1,
        };
        self.expr.nodes.iter().map(weight).sum()
    }

    /// Writes this expression into `builder`, with terms in place of its inputs and ramps, and returns
    /// its results before they are stored or reduced.
    ///
    /// # Panics
    /// If there are fewer terms than the expression has inputs or ramps.
    pub fn emit<'a>(&self, builder: &'a Builder, inputs: &[Term<'a>], ramps: &[Term<'a>]) -> Vec<Term<'a>> {
        let terms = builder.import(&self.expr, inputs, ramps);
        self.results.iter().map(|&(id, _)| terms[id as usize]).collect()
    }

    /// This operation with another expression, ramps and results; its shape, order and reduction stay.
    pub fn rewritten<'a>(&self, builder: &'a Builder, ramps: Vec<View>, results: &[Term<'a>]) -> Self {
        let results: Vec<_> = results.iter().zip(&self.results).map(|(&term, own)| (term, own.1)).collect();
        let (order, reduce, pinned) = (self.order.clone(), self.reduce.clone(), self.pinned.clone());
        Self { ramps, order, reduce, pinned, ..Self::new(self.name, &self.shape, builder, &results) }
    }

    /// The same expression at each position of `shape`. It has no ramps and no reduction.
    pub fn over(self, shape: &[usize]) -> Self {
        Self { shape: Dims::from_slice(shape), ..self }
    }

    /// The same operation on a float input at `position` that has the float type `dtype`.
    pub fn with_input_type(&self, position: usize, dtype: DType) -> Self {
        let mut op = self.clone();
        for (node, _) in &mut op.expr.nodes {
            if matches!(*node, Node::Input(own, _) if own as usize == position) {
                *node = Node::Input(position as u32, dtype);
            }
        }
        op
    }

    /// Whether this is what [`new`](Self::new) would make of one result, with no ramps or reduction.
    #[inline]
    pub fn is_plainly<'a>(&self, builder: &'a Builder, result: Term<'a>, dtype: DType) -> bool {
        let id = result.into_term(builder).storable_as(dtype).id;
        self.results[..] == [(id, dtype)]
            && self.ramps.is_empty()
            && self.reduce.is_none()
            && self.expr == *builder.0.borrow()
    }

    /// Whether the operation only stores its one input, in whatever type.
    pub fn is_cast(&self) -> bool {
        matches!(self.expr.nodes[..], [(Node::Input(0, _), _)]) && self.results.len() == 1 && !self.reduces()
    }

    /// Whether the operation only multiplies its one input by a number.
    pub fn is_scaling(&self) -> bool {
        use Node::{Binary, Constant, Input};
        let is_so = matches!(
            self.expr.nodes[..],
            [(Input(0, _), _), (Constant(_), _), (Binary(expr::Binary::Mul, 0, 1), _)]
        );
        is_so && matches!(self.results[..], [(2, _)]) && !self.reduces()
    }

    /// Whether the results are zero wherever the inputs for which `is_zero` holds are, and the others are finite.
    pub fn keeps_zeros(&self, is_zero: impl Fn(usize) -> bool) -> bool {
        let mut zeros = Vec::<bool>::new();
        for &(node, _) in &self.expr.nodes {
            let at = |id: Id| zeros[id as usize];
            zeros.push(match node {
                Node::Input(position, _) => is_zero(position as usize),
                Node::Binary(expr::Binary::Mul, a, b) => at(a) || at(b),
                Node::Binary(expr::Binary::Add | expr::Binary::Sub, a, b) | Node::Select(_, a, b) => {
                    at(a) && at(b)
                }
                Node::Binary(expr::Binary::Div, a, _) | Node::Cast(_, a) => at(a),
                _ => false,
            });
        }
        self.results.iter().all(|result| zeros[result.0 as usize])
    }

    /// Whether the operation only copies its one input.
    pub fn is_copy(&self) -> bool {
        self.is_cast() && self.expr.nodes[0].0 == Node::Input(0, self.results[0].1)
    }

    /// The same operation with `axis` cut in two, the inner one of size `inner`, which divides it. Its
    /// outputs lie in memory as before.
    pub fn with_split(&self, axis: usize, inner: usize) -> Result<Self> {
        let renumber = |axes: &Dims| -> Dims {
            axes.iter()
                .flat_map(|&own| own + usize::from(own > axis)..=own + usize::from(own >= axis))
                .collect()
        };
        let mut shape = self.shape.clone();
        shape[axis] /= inner;
        shape.insert(axis + 1, inner);
        Ok(Self {
            shape,
            ramps: self.ramps.iter().map(|ramp| ramp.split(axis, inner)).collect::<Result<_>>()?,
            order: renumber(&self.order),
            reduce: self.reduce.as_ref().map(|(combine, axes)| (*combine, renumber(axes))),
            pinned: self.pinned.as_ref().map(|own| Traversal { order: renumber(&own.order), ..*own }),
            ..self.clone()
        })
    }

    /// The axes that the operation sums over, if that is all that it does with its one input.
    pub fn summed_axes(&self) -> Option<&[usize]> {
        let is_plain = matches!(self.expr.nodes[..], [(Node::Input(..), _)]);
        self.reduce
            .as_ref()
            .filter(|(combine, _)| is_plain && *combine == Combine::Sum)
            .map(|(_, axes)| &axes[..])
    }

    /// The number of positions in its shape.
    pub fn positions(&self) -> usize {
        self.shape.iter().product()
    }

    fn total_weight(&self) -> u64 {
        (self.weight() as u64).saturating_mul(self.positions() as u64)
    }

    fn is_reduced(&self, axis: usize) -> bool {
        self.reduce.as_ref().is_some_and(|(_, axes)| axes.contains(&axis))
    }
}

// The name is only a label.
impl PartialEq for Elementwise {
    fn eq(&self, other: &Elementwise) -> bool {
        let Elementwise { name: _, expr, shape, ramps, results, order, reduce, pinned } = self;
        (expr, shape, ramps, results) == (&other.expr, &other.shape, &other.ramps, &other.results)
            && (order, reduce, pinned) == (&other.order, &other.reduce, &other.pinned)
    }
}

// SAFETY: every node's input, ramp and type is checked below, and the plans walk exactly these views.
unsafe impl Op for Elementwise {
    fn name(&self) -> &str {
        self.name
    }

    fn outputs(&self, inputs: &[View]) -> Result<Views> {
        for view in inputs.iter().chain(&self.ramps) {
            ensure!(
                view.shape() == self.shape(),
                "expected shape {:?}, found {:?}",
                self.shape(),
                view.shape()
            );
        }
        for &(node, _) in &self.expr.nodes {
            match node {
                Node::Input(position, dtype) => {
                    let found = inputs.get(position as usize).map(View::dtype);
                    ensure!(found == Some(dtype), "input {position} is not of type {dtype}");
                }
                Node::Ramp(position) => {
                    ensure!((position as usize) < self.ramps.len(), "there is no ramp {position}");
                }
                _ => {}
            }
        }
        let mut shape = Dims::from_slice(&self.shape);
        if let Some((combine, axes)) = &self.reduce {
            let [(_, dtype)] = self.results[..] else {
                return Err(hotloop_hl::error!(Invalid, "a reduction has exactly one result"));
            };
            ensure!(*combine != Combine::Mean || dtype.is_float(), "a mean is a float, not {dtype}");
            for &axis in axes {
                ensure!(axis < shape.len(), "shape {:?} has no axis {axis}", self.shape());
                let has_value = shape[axis] > 0 || matches!(combine, Combine::Sum | Combine::Mean);
                ensure!(has_value, "axis {axis} of shape {:?} is empty", self.shape());
                shape[axis] = 1;
            }
        }
        let mut outputs = Views::new();
        for &(_, dtype) in &self.results {
            let row_major = self.order.is_empty();
            outputs.push(if row_major {
                View::dense(dtype, &shape)
            } else {
                View::in_order(dtype, &shape, &self.order)
            }?);
        }
        Ok(outputs)
    }

    fn flops(&self, _: &Call) -> u64 {
        self.total_weight()
    }

    fn prepare_cpu(&self, call: &Call) -> Result<CpuPlan> {
        Ok(cpu::plan(self, call.inputs(), call.outputs()))
    }

    fn prepare_cuda(&self, call: &Call, compiler: &Compiler) -> Result<CudaPlan> {
        cuda::plan(self, call.inputs(), call.outputs(), compiler)
    }
}
