//! The matrix product, with what can be added and applied to it before it is stored.

mod blocked;
pub(crate) mod cpu;
mod cublas;
mod cuda;
pub(crate) mod panels;
mod thin;

use hotloop_hl::{Result, ensure};

use crate::cuda::Compiler;
use crate::elementwise::{Builder, Elementwise, Term};
use crate::{Call, CpuPlan, CudaPlan, DType, Op, View, Views};

/// A function that a product can apply to its result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Activation {
    /// max(x, 0).
    Relu,
    /// GELU in its tanh form.
    GeluTanh,
}

impl Activation {
    /// The function as an expression.
    pub fn of(self, x: Term<'_>) -> Term<'_> {
        match self {
            Activation::Relu => x.max(0.0),
            Activation::GeluTanh => Self::gated(x, Self::gelu_gate(x)),
        }
    }

    /// `x` times a `gate` that falls to 0 with it. That is 0 at -inf, where the plain product is NaN.
    pub fn gated<'a>(x: Term<'a>, gate: Term<'a>) -> Term<'a> {
        x.max(f64::from(f32::MIN)) * gate
    }

    /// (1 + tanh(sqrt(2 / pi) (x + 0.044715 x^3))) / 2, written as the equal and cheaper sigmoid.
    pub fn gelu_gate(x: Term<'_>) -> Term<'_> {
        (x * (x * x * (Self::GELU_SCALE * Self::GELU_CUBIC) + Self::GELU_SCALE)).sigmoid()
    }

    /// 2 sqrt(2 / pi).
    pub const GELU_SCALE: f64 = std::f64::consts::SQRT_2 * std::f64::consts::FRAC_2_SQRT_PI;
    /// The weight of x^3 in GELU's tanh form.
    pub const GELU_CUBIC: f64 = 0.044715;
}

/// `activation(a b + bias + addend)`, from `[batch, m, k]` and `[batch, k, n]` floats of one type.
///
/// The inputs are `a`, `b`, then the `[n]` bias and the `[batch, m, n]` addend where asked for. Sums are f32.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Matmul {
    /// Whether there is a bias.
    pub bias: bool,
    /// Whether there is an addend.
    pub addend: bool,
    /// What is applied last.
    pub activation: Option<Activation>,
    /// Lets a GPU round f32 operands to TF32.
    pub tf32: bool,
    /// Makes the result and the addend f32, whatever the operands are. There is then no bias.
    pub wide: bool,
    /// Adds a second output: the sum before the activation, which its gradient needs. Only for 16-bit results.
    pub keeps_sum: bool,
}

/// How one matrix of a batch lies in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Storage {
    /// Whether neighbours in memory lie down a column.
    transposed: bool,
    /// The distance between rows; between columns if transposed.
    leading: usize,
}

impl Storage {
    fn of(view: &View) -> Option<Storage> {
        let (&[_, rows, columns], &[_, down, across]) = (view.shape(), view.strides()) else { return None };
        // The stride of an axis of size 1 means nothing, so it may be anything.
        let lines = |count, len, between, within| {
            let leading = if count <= 1 { len } else { between };
            ((len <= 1 || within == 1) && leading >= len).then_some(leading)
        };
        let plain = lines(rows, columns, down, across).map(|leading| Storage { transposed: false, leading });
        plain.or_else(|| {
            lines(columns, rows, across, down).map(|leading| Storage { transposed: true, leading })
        })
    }
}

impl Matmul {
    /// Whether a `[batch, rows, columns]` view can be an operand without a copy.
    pub fn accepts(view: &View) -> bool {
        view.is_empty() || Storage::of(view).is_some()
    }

    /// Whether a view can be the bias or the addend without a copy.
    pub fn accepts_extra(view: &View) -> bool {
        view.is_dense() && view.byte_offset().is_multiple_of(hotloop_hl::ALIGNMENT)
    }

    fn results(&self) -> usize {
        1 + usize::from(self.keeps_sum)
    }

    fn has_epilogue(&self) -> bool {
        self.bias || self.addend || self.activation.is_some()
    }

    /// The epilogue as an operation of its own, with its inputs: the bare `product`, and the call's extras.
    fn epilogue(&self, call: &Call, product: DType) -> Result<(Elementwise, Vec<View>)> {
        let output = &call.outputs()[0];
        let mut inputs = vec![output.packed_as(product)?];
        let builder = Builder::new();
        let mut value = builder.input(0, product);
        for extra in &call.inputs()[2..] {
            value = value + builder.input(inputs.len(), extra.dtype());
            inputs.push(extra.broadcast_to(output.shape())?);
        }
        let activated = self.activation.map_or(value, |activation| activation.of(value));
        let results = [activated, value].map(|result| (result, output.dtype()));
        Ok((Elementwise::new("matmul", output.shape(), &builder, &results[..self.results()]), inputs))
    }
}

// SAFETY: the sizes and layouts that the libraries are given are those checked here.
unsafe impl Op for Matmul {
    fn name(&self) -> &str {
        "matmul"
    }

    fn outputs(&self, inputs: &[View]) -> Result<Views> {
        let expected = 2 + usize::from(self.bias) + usize::from(self.addend);
        ensure!(inputs.len() == expected, "expected {expected} inputs, found {}", inputs.len());
        let (a, b, dtype) = (&inputs[0], &inputs[1], inputs[0].dtype());
        let ([batch, m, k], [other_batch, other_k, n]) = (a.dims()?, b.dims()?);
        ensure!((batch, k) == (other_batch, other_k), "cannot multiply {:?} by {:?}", a.shape(), b.shape());
        ensure!(k > 0, "the inner size is 0");
        ensure!(dtype.is_float(), "needs floats, not {dtype}");
        let result = if self.wide { DType::F32 } else { dtype };
        let alike = b.dtype() == dtype && inputs[2..].iter().all(|view| view.dtype() == result);
        ensure!(alike && !(self.wide && self.bias), "the operands' types differ");
        ensure!(!self.keeps_sum || result != DType::F32, "an f32 product cannot keep its sum");
        ensure!(
            Self::accepts(a) && Self::accepts(b),
            "neither rows nor columns are without gaps in {a:?} or {b:?}"
        );

        let output = View::dense(result, &[batch, m, n])?;
        let shapes = [(self.bias, &[n][..]), (self.addend, output.shape())];
        for (extra, (_, shape)) in inputs[2..].iter().zip(shapes.iter().filter(|(present, _)| *present)) {
            ensure!(
                extra.shape() == *shape && Self::accepts_extra(extra),
                "cannot add {extra:?} to {output:?}"
            );
        }
        Ok(Views::from_elem(output, self.results()))
    }

    fn flops(&self, call: &Call) -> u64 {
        (2 * call.outputs()[0].len() as u64).saturating_mul(call.inputs()[0].shape()[2] as u64)
    }

    fn prepare_cpu(&self, call: &Call) -> Result<CpuPlan> {
        cpu::plan(self, call)
    }

    fn prepare_cuda(&self, call: &Call, compiler: &Compiler) -> Result<CudaPlan> {
        thin::plan(self, call, compiler)?.map_or_else(|| cuda::plan(self, call, compiler), Ok)
    }
}
