//! The matmul (GEMM), with an epilogue: a scalar expression that is applied before the result is stored.

mod blocked;
pub(crate) mod cpu;
mod cublas;
mod cuda;
mod fp8;
pub mod fused;
mod gemv;
mod matrix;
pub(crate) mod panels;
mod thin;

pub use fp8::Fp8Matmul;
use hotloop_hl::{Result, ensure};
pub(crate) use matrix::Matrix;
pub use thin::Thin;

use crate::cuda::Compiler;
use crate::ops::elementwise::{Builder, Elementwise, Term};
use crate::{Call, CpuPlan, CudaPlan, DType, Op, View, Views};

/// An expression of the product of `[batch, m, k]` and `[batch, k, n]` floats of one type, which is summed in f32.
///
/// The inputs are those two, and then the expression's others, which broadcast to `[batch, m, n]`. A back end takes
/// as much of the expression into its matmul as it can, and runs the rest after it.
#[derive(Clone, Debug, PartialEq)]
pub struct Matmul {
    /// Lets a GPU round f32 operands to TF32.
    pub tf32: bool,
    /// Lets the step compiler make an [`Fp8Matmul`] of it. The operation's own plans do not.
    pub fp8: bool,
    /// Its first input is the f32 sum. It has no shape, so that it serves any number of rows.
    epilogue: Elementwise,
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

    /// With `results` as its epilogue, in which input 0 of `builder` is the f32 sum. The first result is a float.
    pub fn new<'a>(builder: &'a Builder, results: &[(Term<'a>, DType)], tf32: bool) -> Matmul {
        Matmul { tf32, fp8: false, epilogue: Elementwise::new("matmul", &[], builder, results) }
    }

    /// The product plus so many `extras`, such as a bias or a residual. Those and the result have `dtype`.
    pub fn adding(dtype: DType, extras: usize, tf32: bool) -> Matmul {
        Matmul::summing(std::iter::repeat_n(dtype, extras), dtype, tf32)
    }

    /// As [`adding`](Self::adding), with each extra's type and the result's.
    pub fn summing(extras: impl Iterator<Item = DType>, result: DType, tf32: bool) -> Matmul {
        let builder = Builder::new();
        let extras = extras.zip(1..).map(|(dtype, position)| builder.input(position, dtype));
        let sum = extras.fold(builder.input(0, DType::F32), |sum, extra| sum + extra);
        Matmul::new(&builder, &[(sum, result)], tf32)
    }

    /// With [`fp8`](Self::fp8) set.
    pub fn allowing_fp8(self, fp8: bool) -> Matmul {
        Matmul { fp8, ..self }
    }

    /// Whether `call` is this matmul, and only adds its extras in their own type.
    pub fn only_adds(&self, call: &Call) -> bool {
        self.epilogue == Matmul::adding(call.inputs()[0].dtype(), call.inputs().len() - 2, false).epilogue
    }

    /// Whether the epilogue only stores the sum.
    pub fn is_bare(&self) -> bool {
        self.epilogue.is_cast()
    }

    /// This matmul, as `call` has it, followed by `next` with these inputs, which gets the unrounded result at
    /// `position`. Its other inputs follow the matmul's. With `both`, the old result follows the new one.
    pub fn then(&self, call: &Call, next: (&Elementwise, &[View]), position: usize, both: bool) -> Matmul {
        let (builder, dtype) = (Builder::new(), call.outputs()[0].dtype());
        let others = next.1.iter().enumerate().filter(|(index, _)| *index != position).map(|(_, view)| view);
        let types = [DType::F32].into_iter().chain(call.inputs()[2..].iter().chain(others).map(View::dtype));
        let mut own = Vec::from_iter(types.enumerate().map(|(index, dtype)| builder.input(index, dtype)));
        let mut inputs = own.split_off(call.inputs().len() - 1);
        let old = self.epilogue.emit(&builder, &own, &[])[0];
        inputs.insert(position, old);
        let new = next.0.with_input_type(position, DType::F32).emit(&builder, &inputs, &[])[0];
        Matmul::new(&builder, &[(new, dtype), (old, dtype)][..=usize::from(both)], self.tf32)
    }

    /// Whether `call` is a matmul whose whole epilogue is one that cuBLASLt has.
    pub fn is_one_launch(call: &Call) -> bool {
        call.op_as().and_then(|op| cublas::Form::of(op, call)).is_some()
    }

    /// The epilogue as an operation of its own, with its inputs: the sum stored as `dtype`, and the extras.
    fn epilogue(&self, inputs: &[View], dtype: DType) -> Result<(Elementwise, Vec<View>)> {
        let shape = [inputs[0].shape()[0], inputs[0].shape()[1], inputs[1].shape()[2]];
        let extras = inputs[2..].iter().map(|extra| extra.broadcast_to(&shape));
        let views = [View::dense(dtype, &shape)].into_iter().chain(extras).collect::<Result<_>>()?;
        Ok((self.epilogue.with_input_type(0, dtype).over(&shape), views))
    }
}

// SAFETY: the sizes and layouts that the libraries are given are those checked here.
unsafe impl Op for Matmul {
    fn name(&self) -> &str {
        "matmul"
    }

    fn outputs(&self, inputs: &[View]) -> Result<Views> {
        ensure!(inputs.len() >= 2, "expected at least 2 inputs, found {}", inputs.len());
        let (a, b, dtype) = (&inputs[0], &inputs[1], inputs[0].dtype());
        let ([batch, _, k], [other_batch, other_k, _]) = (a.dims()?, b.dims()?);
        ensure!((batch, k) == (other_batch, other_k), "cannot multiply {:?} by {:?}", a.shape(), b.shape());
        ensure!(k > 0, "the inner size is 0");
        ensure!(dtype.is_float(), "needs floats, not {dtype}");
        ensure!(b.dtype() == dtype, "the operands' types differ");
        ensure!(
            Self::accepts(a) && Self::accepts(b),
            "neither rows nor columns are without gaps in {a:?} or {b:?}"
        );

        let (epilogue, views) = self.epilogue(inputs, DType::F32)?;
        let outputs = epilogue.outputs(&views)?;
        ensure!(
            outputs.first().is_some_and(|first| first.dtype().is_float()),
            "the first result must be a float"
        );
        Ok(outputs)
    }

    fn flops(&self, call: &Call) -> u64 {
        (2 * call.outputs()[0].len() as u64).saturating_mul(call.inputs()[0].shape()[2] as u64)
    }

    fn prepare_cpu(&self, call: &Call) -> Result<CpuPlan> {
        cpu::plan(self, call)
    }

    fn prepare_cuda(&self, call: &Call, compiler: &Compiler) -> Result<CudaPlan> {
        let form = cublas::Form::of(self, call);
        if let Some(thin) = Thin::of(call)? {
            return thin.plan(call, compiler);
        }
        gemv::plan(form, call, compiler)?.map_or_else(|| cuda::plan(self, form, call, compiler), Ok)
    }
}
