//! The casts before an fp8 matmul, whose operands must both lie along the inner axis.

use hotloop_hl::cuda::{Args, Grid};
use hotloop_hl::{Result, ensure, error};

use super::{Fp8, check_architecture};
use crate::cpu::convert::{Floats, round_bf16};
use crate::cpu::{slice, slice_mut};
use crate::cuda::{Compiler, Source, launch};
use crate::{Call, CpuPlan, CudaPlan, DType, Op, View, Views};

/// The side of a GPU's tile, and the rows of a CPU's task.
const TILE: usize = 128;

/// A matrix as codes, in one or both layouts.
///
/// The inputs are a bf16 or f32 matrix and a tensor of f32 whose largest is its largest magnitude. Both are rounded to bf16
/// first. The outputs are the codes, and last their f32 scale. If the second input is a scalar, it is that scale, and no output.
/// Or the one input is codes already.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Quantize {
    /// The codes' format.
    pub format: Fp8,
    /// Whether there is an output with the input's rows, and whether there is one with its columns as rows.
    pub layouts: [bool; 2],
}

impl Quantize {
    /// Whether it takes `matrix`, and a matmul takes the results.
    pub fn accepts(matrix: &View) -> bool {
        let (&[rows, columns], &[leading, 1]) = (matrix.shape(), matrix.strides()) else { return false };
        !matrix.is_empty()
            && (rows | columns).is_multiple_of(16)
            && (leading | matrix.offset()).is_multiple_of(8)
    }

    /// Of a call's `inputs`, the maxima from which it finds a scale.
    pub fn maxima(inputs: &[View]) -> Option<&View> {
        inputs.get(1).filter(|own| own.rank() > 0)
    }

    /// The addresses of the codes in each layout, or 0.
    fn targets(self, outputs: &[usize]) -> [usize; 2] {
        [0, 1].map(
            |layout| if self.layouts[layout] { outputs[layout * usize::from(self.layouts[0])] } else { 0 },
        )
    }
}

// SAFETY: the plans read whole runs of 8 within the matrix's rows, and write each code and the scale.
unsafe impl Op for Quantize {
    fn name(&self) -> &str {
        "to_fp8"
    }

    fn outputs(&self, inputs: &[View]) -> Result<Views> {
        let (matrix, scale) = match inputs {
            [codes] if codes.dtype() == DType::U8 => (codes, None),
            [matrix, maxima]
                if matches!((matrix.dtype(), maxima.dtype()), (DType::Bf16 | DType::F32, DType::F32))
                    && maxima.is_dense() =>
            {
                (matrix, Self::maxima(inputs).map(|_| View::dense(DType::F32, &[])))
            }
            _ => {
                return Err(error!(Invalid, "expected codes, or a matrix and its maxima, found {inputs:?}"));
            }
        };
        ensure!(Self::accepts(matrix), "{matrix:?} is not aligned to 16 rows and columns");
        let [rows, columns] = matrix.dims()?;
        let shapes = [[rows, columns], [columns, rows]].into_iter().zip(self.layouts).filter(|own| own.1);
        shapes.map(|(shape, _)| View::dense(DType::U8, &shape)).chain(scale).collect()
    }

    fn prepare_cpu(&self, call: &Call) -> Result<CpuPlan> {
        self.cpu_plan(call.inputs())
    }

    fn prepare_cuda(&self, call: &Call, compiler: &Compiler) -> Result<CudaPlan> {
        self.cuda_plan(Source::new(), call.inputs(), 1, Vec::new(), compiler)
    }
}

impl Quantize {
    pub(super) fn cpu_plan(&self, inputs: &[View]) -> Result<CpuPlan> {
        let (op, matrix, count) = (*self, &inputs[0], Self::maxima(inputs).map(View::len));
        let ([rows, columns], leading, dtype) = (matrix.dims()?, matrix.strides()[0], matrix.dtype());
        // SAFETY: the shape rule has checked each type and size, and no other task has these rows.
        Ok(CpuPlan::new(0, move |frame| unsafe {
            let scale = count.map(|count| {
                let bits = slice::<f32>(frame.inputs[1], count).iter().map(|own| own.abs().to_bits());
                let scale = op.format.scale_for(round_bf16(f32::from_bits(bits.max().unwrap_or(0))));
                slice_mut::<f32>(frame.outputs[frame.outputs.len() - 1], 1)[0] = scale;
                scale
            });
            let scale = scale.or_else(|| frame.inputs.get(1).map(|&given| slice::<f32>(given, 1)[0]));
            let [plain, transposed] = op.targets(frame.outputs);
            frame.for_ranges(rows, TILE, |range| {
                let (mut spare, mut codes) = (vec![0.0; columns], Vec::with_capacity(range.len() * columns));
                for start in range.clone().map(|row| row * leading) {
                    let Some(scale) = scale else {
                        codes.extend_from_slice(slice::<u8>(frame.inputs[0] + start, columns));
                        continue;
                    };
                    let values = Floats::new(dtype, frame.inputs[0]).read(start, &mut spare);
                    codes.extend(values.iter().map(|&value| op.format.encode(round_bf16(value) / scale)));
                }
                if op.layouts[0] {
                    slice_mut(plain + range.start * columns, codes.len()).copy_from_slice(&codes);
                }
                for column in (0..columns).filter(|_| op.layouts[1]) {
                    let line = slice_mut::<u8>(transposed + column * rows + range.start, range.len());
                    line.iter_mut()
                        .zip(codes[column..].iter().step_by(columns))
                        .for_each(|(to, &code)| *to = code);
                }
            });
            Ok(())
        }))
    }

    /// If `source` defines an `EXPRESSION` with these `constants`, the frame has so many `matrices` in place of the first input.
    pub(super) fn cuda_plan(
        &self,
        source: Source,
        inputs: &[View],
        matrices: usize,
        constants: Vec<u64>,
        compiler: &Compiler,
    ) -> Result<CudaPlan> {
        check_architecture(compiler.target().architecture)?;
        let (op, matrix, count) = (*self, &inputs[0], Self::maxima(inputs).map(View::len));
        let ([rows, columns], leading) = (matrix.dims()?, matrix.strides()[0]);
        let source = source
            .element("T", matrix.dtype())
            .constant("MATRICES", matrices)
            .constant("CONSTANTS", constants.len())
            .constant("TOP", self.format.top())
            .constant("PLAIN", self.layouts[0])
            .constant("TRANSPOSED", self.layouts[1])
            .text(include_str!("quantize.cu"));
        let (find, cast) =
            (compiler.pdl_kernel(&source, "find_scale")?, compiler.pdl_kernel(&source, "quantize")?);
        let grids =
            [Grid::linear(1, 1024)?, Grid::linear(rows.div_ceil(TILE) * columns.div_ceil(TILE), 256)?];
        // SAFETY: the arguments match the kernels, and describe the frame's views.
        Ok(CudaPlan::new(0, move |stream, frame| unsafe {
            let mut scale = frame.inputs.get(matrices).copied().unwrap_or(0);
            if let Some(count) = count {
                let maxima = std::mem::replace(&mut scale, frame.outputs[frame.outputs.len() - 1]);
                launch(stream, find, grids[0], &[&[maxima, scale, count]])?;
            }
            let ([plain, transposed], mut args) = (op.targets(frame.outputs), Args::new());
            let from = frame.inputs[..matrices].iter().map(|&address| address as u64);
            args.words(Vec::from_iter(from.chain(constants.iter().copied()).chain([leading as u64])));
            args.address(scale).address(plain).address(transposed).size(rows).size(columns);
            stream.launch(cast, grids[1], &args)
        }))
    }
}
