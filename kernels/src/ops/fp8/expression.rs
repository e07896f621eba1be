//! A cast to fp8 that computes its matrix as it goes, so that the matrix need not be stored.

use hotloop_hl::{Result, ensure, error};

use super::Quantize;
use crate::cuda::{Compiler, Source, c_type};
use crate::ops::elementwise::printer::{Operands, Printed, Value, print, with_functions};
use crate::ops::elementwise::{self, Elementwise};
use crate::ops::matmul::fused::SHORT_FUNCTIONS;
use crate::{Call, CpuPlan, CudaPlan, DType, Op, View, Views};

/// The codes of an expression's result, whose functions are those of a GEMM's epilogue. The inputs are the expression's, which
/// it must [accept](Self::accepts), and then the scale.
#[derive(Clone, Debug, PartialEq)]
pub struct QuantizeExpression {
    /// The format and the layouts.
    pub cast: Quantize,
    /// With one bf16 result, and no ramps.
    pub expression: Elementwise,
}

impl QuantizeExpression {
    /// Whether it reads `input`: a dense matrix of floats, or a vector that is broadcast to one.
    pub fn accepts(input: &View) -> bool {
        let is_vector = matches!(input.strides(), [0, 1] | [1, 0]);
        input.dtype().is_float()
            && input.rank() == 2
            && input.offset() == 0
            && (input.is_dense() || is_vector)
    }

    fn matrix(&self) -> Result<View> {
        View::dense(DType::Bf16, self.expression.shape())
    }
}

/// Reads eight elements of each of these inputs.
struct Runs<'a>(&'a [View]);

impl Operands for Runs<'_> {
    fn input(&mut self, (position, dtype): (usize, DType), name: &str, _: &Printed) -> Value {
        let from = format!("(const {} *)matrix.from[{position}]", c_type(dtype));
        match self.0[position].strides() {
            [1, 0] => Value::Scalar(format!("({from})[row]")),
            [0, 1] => Value::Filled(format!("load({from} + column, {name});")),
            _ => Value::Filled(format!("load({from} + at, {name});")),
        }
    }

    fn ramp(&mut self, _: usize) -> Value {
        unreachable!("the shape rule allows none")
    }

    fn constant(&mut self, slot: usize) -> String {
        format!("matrix.constants[{slot}]")
    }
}

// SAFETY: each input is laid out as the matrix that `Quantize` has accepted, or as one of its rows or columns.
unsafe impl Op for QuantizeExpression {
    fn name(&self) -> &str {
        self.cast.name()
    }

    fn outputs(&self, inputs: &[View]) -> Result<Views> {
        let [read @ .., scale] = inputs else { return Err(error!(Invalid, "expected matrices and a scale")) };
        let is_plain =
            self.expression.ramps().is_empty() && self.expression.outputs(read)?[..] == [self.matrix()?];
        ensure!(
            is_plain && !read.is_empty() && read.iter().all(Self::accepts) && scale.rank() == 0,
            "{self:?} cannot take {inputs:?}"
        );
        self.cast.outputs(&[self.matrix()?, scale.clone()])
    }

    fn prepare_cpu(&self, call: &Call) -> Result<CpuPlan> {
        let last = call.inputs().len() - 1;
        let cast_inputs = [self.matrix()?, call.inputs()[last].clone()];
        let evaluate = elementwise::cpu::plan(&self.expression, &call.inputs()[..last], &cast_inputs[..1]);
        let cast = self.cast.cpu_plan(&cast_inputs)?;
        // SAFETY: the workspace holds the expression's result.
        Ok(CpuPlan::new(cast_inputs[0].byte_end(), move |frame| unsafe {
            evaluate.run(&frame.part(&frame.inputs[..last], &[frame.workspace], 0))?;
            cast.run(&frame.part(&[frame.workspace, frame.inputs[last]], frame.outputs, 0))
        }))
    }

    fn prepare_cuda(&self, call: &Call, compiler: &Compiler) -> Result<CudaPlan> {
        let (expr, result, last) =
            (self.expression.expr(), self.expression.results()[0].0, call.inputs().len() - 1);
        let printed = print(&expr.nodes, &mut Runs(call.inputs()));
        let body = format!("{} EACH values[i] = {};", printed.text, printed.value(result)).replace('\n', " ");
        let source = with_functions(Source::new(), &expr.nodes, 1, 8).text(SHORT_FUNCTIONS);
        let source = source.text(&format!("#define EXPRESSION {body}"));
        let cast_inputs = [self.matrix()?, call.inputs()[last].clone()];
        self.cast.cuda_plan(source, &cast_inputs, last, expr.constants.to_vec(), compiler)
    }
}
