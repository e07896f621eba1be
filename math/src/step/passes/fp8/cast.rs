//! Casts an operand into the layouts that its matmuls need, with one scale from its present largest magnitude. That is found as
//! a reduction along rows, which later passes fuse into the kernel that makes the operand.
//!
//! Codes that only the backward pass reads are made there, if what they come from lasts until then anyway.

use hotloop_hl::Result;
use hotloop_kernels::ops::elementwise::fused::FusedReduction;
use hotloop_kernels::ops::elementwise::{Builder, Combine, Elementwise, Term, place};
use hotloop_kernels::ops::fp8::{Fp8, Quantize, QuantizeExpression, Recode};
use hotloop_kernels::{DType, View};
use rustc_hash::FxHashSet;

use super::Stored;
use crate::region::Phase;
use crate::step::list::{Node, Operand, Origin, ValueId};
use crate::step::passes::decompose::outer_values;
use crate::step::rewrite::Rewriter;

/// A fused kernel holds a row in registers, so longer rows are cut for their maxima.
const LONGEST_ROW: usize = 7168;
/// An activation is computed again from at most so many matrices, through so many operations in a row.
const MOST_MATRICES: usize = 2;
const LONGEST_CHAIN: usize = 4;

pub(super) struct Cast {
    /// As the matrix lies and transposed, as far as they have been made.
    codes: [Option<Operand>; 2],
    pub scale: Operand,
    pub format: Fp8,
    /// The inputs of a cast that makes further codes, and its expression.
    source: (Vec<Operand>, Option<Elementwise>),
}

impl Cast {
    /// Emits the cast of a matrix that `matmul` is the first to read. `all` matmuls need some layouts, and those of the
    /// `forward` pass some of these. The backward pass reads the `saved` values in any case.
    pub fn new(
        graph: &mut Rewriter,
        matmul: &Node,
        stored: &Stored,
        [all, forward]: [[bool; 2]; 2],
        saved: &FxHashSet<ValueId>,
    ) -> Result<Cast> {
        let matrix =
            master(graph, stored).unwrap_or_else(|| Operand { value: stored.0, view: stored.1.clone() });
        let (writer, view) = (graph.writer(matrix.value).cloned(), &matrix.view);
        // A matrix that is stored in fp8 needs none.
        if let Some(writer) = &writer
            && let (Some(&Recode(format)), [codes, scale]) = (writer.call.op_as(), &writer.operands()[..])
            && view.is_dense()
            && view.offset() == 0
        {
            let codes = Operand { value: codes.value, view: View::dense(DType::U8, view.shape())? };
            return Ok(Cast {
                codes: [Some(codes.clone()), None],
                scale: scale.clone(),
                format,
                source: (vec![codes], None),
            });
        }
        let lasting = match is_state(graph, matrix.value) || saved.contains(&matrix.value) {
            true => Some((vec![matrix.clone()], None)),
            false => activation(graph, &matrix, saved),
        };
        let layouts = if lasting.is_some() && matmul.region.phase != Phase::Backward { forward } else { all };
        let is_gradient = writer.as_ref().is_some_and(|own| own.region.phase == Phase::Backward);
        let format = if is_gradient { Fp8::E5M2 } else { Fp8::E4M3 };
        // In its writer's checkpoint, so that the two can be one kernel.
        let like = writer.filter(|own| own.region.phase == matmul.region.phase);
        let maxima = maxima(graph, like.as_ref().unwrap_or(matmul), &matrix)?;
        let mut outputs =
            graph.emit(matmul).push(Quantize { format, layouts }, vec![matrix, maxima])?.into_iter();
        let codes = layouts.map(|is_needed| is_needed.then(|| outputs.next()).flatten());
        let (scale, mut source) = (outputs.next().expect("the scale is last"), lasting.unwrap_or_default());
        source.0.push(scale.clone());
        Ok(Cast { codes, scale, format, source })
    }

    /// The codes in `layout`, which `matmul` is about to read.
    pub fn codes(&mut self, graph: &mut Rewriter, matmul: &Node, layout: usize) -> Result<Operand> {
        if let Some(codes) = &self.codes[layout] {
            return Ok(codes.clone());
        }
        let (cast, mut to) =
            (Quantize { format: self.format, layouts: [layout == 0, layout == 1] }, graph.emit(matmul));
        let mut codes = match self.source.clone() {
            (inputs, Some(expression)) => to.push(QuantizeExpression { cast, expression }, inputs),
            (inputs, None) => to.push(cast, inputs),
        }?;
        Ok(self.codes[layout].insert(codes.remove(0)).clone())
    }
}

fn maxima(graph: &mut Rewriter, like: &Node, Operand { value, view }: &Operand) -> Result<Operand> {
    let [rows, columns] = view.dims()?;
    let cuts =
        (1..=columns / 8).find(|cuts| columns.is_multiple_of(8 * cuts) && columns / cuts <= LONGEST_ROW);
    let cut = cuts.map(|cuts| view.reshape(&[rows * cuts, columns / cuts])).transpose()?.flatten();
    let (builder, view) = (Builder::new(), cut.unwrap_or_else(|| view.clone()));
    let sizes = Elementwise::new(
        "amax",
        view.shape(),
        &builder,
        &[(builder.input(0, view.dtype()).abs(), DType::F32)],
    );
    Ok(graph
        .emit(like)
        .push(sizes.reduced(Combine::Max, &[1]), vec![Operand { value: *value, view }])?
        .remove(0))
}

fn is_state(graph: &mut Rewriter, value: ValueId) -> bool {
    matches!(graph.list().values[value].origin, Origin::State(_))
}

/// The f32 state that a matrix only rounds, if there is one. The codes then need no bf16 matrix in between.
fn master(graph: &mut Rewriter, (value, view): &Stored) -> Option<Operand> {
    let is_cast = |own: &&Node| own.call.op_as::<Elementwise>().is_some_and(Elementwise::is_cast);
    let writer = graph.writer(*value).filter(is_cast)?;
    let (value, from) = (writer.inputs[0], &writer.call.inputs()[0]);
    let fits =
        from.dtype() == DType::F32 && from.offset() == 0 && from.has_layout_of(&writer.call.outputs()[0]);
    let view = view.with_dtype(DType::F32).ok()?;
    (fits && is_state(graph, value)).then_some(Operand { value, view })
}

/// The expression that gives `matrix` from `saved` ones and from vectors, as for SwiGLU or a norm; and those inputs.
fn activation(
    graph: &Rewriter,
    matrix: &Operand,
    saved: &FxHashSet<ValueId>,
) -> Option<(Vec<Operand>, Option<Elementwise>)> {
    let (builder, shape) = (Builder::new(), matrix.view.shape());
    let mut chain = Chain { graph, builder: &builder, shape, saved, inputs: Vec::new() };
    let result = chain.term(matrix, LONGEST_CHAIN)?;
    let matrices = Vec::from_iter(chain.inputs.iter().filter(|(_, view)| view.is_dense()));
    let lasts = |(value, view): &&Stored| view.dtype() == DType::Bf16 && saved.contains(value);
    ((1..=MOST_MATRICES).contains(&matrices.len()) && matrices.iter().all(lasts)).then_some(())?;
    let expression = Elementwise::new("activation", shape, &builder, &[(result, DType::Bf16)]);
    Some((chain.inputs.into_iter().map(|(value, view)| Operand { value, view }).collect(), Some(expression)))
}

/// Elementwise operations on matrices of one `shape`, as one expression of the inputs that they start from.
struct Chain<'a> {
    graph: &'a Rewriter,
    builder: &'a Builder,
    shape: &'a [usize],
    saved: &'a FxHashSet<ValueId>,
    inputs: Vec<Stored>,
}

impl<'a> Chain<'a> {
    fn term(&mut self, operand: &Operand, depth: usize) -> Option<Term<'a>> {
        let view = self.as_matrix(&operand.view)?;
        // A gate's activation is saved only until the pass `activations`, so that is passed through too.
        let is_gate = |node: &Node| matches!(node.inputs[..], [input] if self.saved.contains(&input));
        let goes_on = |node: &Node| {
            view.is_dense() && depth > 0 && (!self.saved.contains(&operand.value) || is_gate(node))
        };
        let Some(node) = self.map(operand.value).filter(goes_on) else {
            return Some(
                self.builder.input(place(&mut self.inputs, (operand.value, view)), operand.view.dtype()),
            );
        };
        let inputs =
            node.operands().iter().map(|own| self.term(own, depth - 1)).collect::<Option<Vec<_>>>()?;
        Some(node.call.op_as::<Elementwise>()?.emit(self.builder, &inputs, &[])[0].cast(view.dtype()))
    }

    fn as_matrix(&self, view: &View) -> Option<View> {
        view.reshape(self.shape).ok()?.filter(QuantizeExpression::accepts)
    }

    /// The operation that gives `value` element by element. It may be the last stage of a norm.
    fn map(&self, value: ValueId) -> Option<Node> {
        let writer = self.graph.writer(value)?;
        let node = match writer.call.op_as::<FusedReduction>() {
            Some(op) => last_stage(writer, op)?,
            None => writer.clone(),
        };
        let op = node.call.op_as::<Elementwise>()?;
        let is_whole = self.as_matrix(&node.call.outputs()[0]).is_some_and(|own| own.is_dense());
        (node.results[..] == [value] && is_whole && !op.reduces() && op.ramps().is_empty()).then_some(node)
    }
}

/// As a node, if all that it reads exists outside `op`, which is that of `node`.
fn last_stage(node: &Node, op: &FusedReduction) -> Option<Node> {
    let known = outer_values(node, op);
    let outer = |inner| known.get(&inner).copied();
    let (call, inputs, results) = op.stages().last()?;
    let (inputs, results) =
        (inputs.map(outer).collect::<Option<_>>()?, results.map(outer).collect::<Option<_>>()?);
    Some(Node { call: call.clone(), inputs, results, ..node.clone() })
}
