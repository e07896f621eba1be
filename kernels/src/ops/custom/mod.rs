//! An operation made from a user's shape rule, CPU closure and CUDA source.

use std::fmt;
use std::sync::Arc;

use hotloop_hl::cuda::Grid;
use hotloop_hl::{Result, ensure, error};

use crate::cpu::{slice, slice_mut};
use crate::cuda::{Compiler, Source, THREADS, one_kernel};
use crate::{Call, CpuPlan, CudaPlan, DType, Element, Op, View, Views};

type ShapeRule = dyn Fn(&[View]) -> Result<Vec<(DType, Vec<usize>)>> + Send + Sync;
type CpuKernel = dyn Fn(&mut Operands) -> Result<()> + Send + Sync;
type LaunchRule = dyn Fn(&[View]) -> Launch + Send + Sync;

/// An operation of your own. Its inputs and outputs are in row-major order with no gaps.
///
/// It runs eagerly and inside a recorded step as the built-in ones do. It needs a form for each kind of
/// device that it is run on.
#[derive(Clone)]
#[must_use]
pub struct CustomOp {
    name: Arc<str>,
    outputs: Arc<ShapeRule>,
    cpu: Option<Arc<CpuKernel>>,
    cuda: Option<(Arc<str>, Arc<LaunchRule>)>,
}

/// The memory of one call on the CPU. The outputs start as zeros.
pub struct Operands<'a> {
    inputs: Vec<(&'a View, usize)>,
    /// Each is handed out once.
    outputs: Vec<Option<(&'a View, usize)>>,
}

/// The size of a CUDA launch, and the arguments that follow the pointers.
#[derive(Clone, Debug)]
#[must_use]
pub struct Launch {
    blocks: usize,
    threads: u32,
    arguments: Vec<u64>,
}

impl CustomOp {
    /// An operation whose `outputs` rule checks the inputs, and gives each output's type and shape.
    pub fn new(
        name: &str,
        outputs: impl Fn(&[View]) -> Result<Vec<(DType, Vec<usize>)>> + Send + Sync + 'static,
    ) -> Self {
        CustomOp { name: name.into(), outputs: Arc::new(outputs), cpu: None, cuda: None }
    }

    /// Sets the CPU form. Its error is returned by the next wait, and skips the update.
    pub fn cpu(self, kernel: impl Fn(&mut Operands) -> Result<()> + Send + Sync + 'static) -> Self {
        CustomOp { cpu: Some(Arc::new(kernel)), ..self }
    }

    /// Sets the CUDA form: `source` defines an `extern "C" __global__` kernel with the operation's name.
    ///
    /// The kernel takes a pointer to each input, then to each output, then the arguments of the [`Launch`].
    /// The source can include no header. It may use the types `Input0`, `Input1`, `Output0` and so on, which
    /// are those of the operands; `bf16` and `f16` among them convert to and from `float`.
    ///
    /// # Safety
    /// The kernel's parameters are those; for all inputs that the shape rule accepts, it writes every
    /// element of the outputs, and touches nothing but them and, for reading, the inputs.
    pub unsafe fn cuda(
        self,
        source: &str,
        launch: impl Fn(&[View]) -> Launch + Send + Sync + 'static,
    ) -> Self {
        CustomOp { cuda: Some((source.into(), Arc::new(launch))), ..self }
    }
}

impl Launch {
    /// At least `count` threads, in blocks of 256.
    pub fn threads(count: usize) -> Launch {
        Self::blocks(count.div_ceil(THREADS), THREADS as u32)
    }

    /// `blocks` blocks of `threads` threads each.
    pub fn blocks(blocks: usize, threads: u32) -> Launch {
        Launch { blocks, threads, arguments: Vec::new() }
    }

    /// Appends an integer argument, for a parameter of any width that holds it.
    pub fn int(mut self, value: i64) -> Launch {
        self.arguments.push(value as u64);
        self
    }

    /// Appends a `float` argument.
    pub fn float(self, value: f32) -> Launch {
        self.int(value.to_bits().into())
    }
}

fn typed<T: Element>(operand: Option<(&View, usize)>, kind: &str, index: usize) -> Result<(usize, usize)> {
    let (view, address) =
        operand.ok_or_else(|| error!(Invalid, "there is no {kind} {index}, or it was taken already"))?;
    ensure!(view.dtype() == T::DTYPE, "{kind} {index} is {}, not {}", view.dtype(), T::DTYPE);
    Ok((address, view.len()))
}

impl<'a> Operands<'a> {
    /// The shape of the input at `index`.
    pub fn shape(&self, index: usize) -> Result<&'a [usize]> {
        self.inputs
            .get(index)
            .map(|(view, _)| view.shape())
            .ok_or_else(|| error!(Invalid, "there is no input {index}"))
    }

    /// The elements of the input at `index`, whose type is `T`.
    pub fn input<T: Element<Bits = T>>(&self, index: usize) -> Result<&'a [T]> {
        let (address, len) = typed::<T>(self.inputs.get(index).copied(), "input", index)?;
        // SAFETY: the input is dense and of this type, every bit pattern of which is valid.
        Ok(unsafe { slice(address, len) })
    }

    /// The elements of the output at `index`, whose type is `T`. Each output can be taken once.
    pub fn output<T: Element<Bits = T>>(&mut self, index: usize) -> Result<&'a mut [T]> {
        let (address, len) = typed::<T>(self.outputs.get_mut(index).and_then(Option::take), "output", index)?;
        // SAFETY: as for an input; it has been zeroed, and no other reference to it exists.
        Ok(unsafe { slice_mut(address, len) })
    }
}

// Closures cannot be compared, and one may well give other results each time.
impl PartialEq for CustomOp {
    fn eq(&self, _: &CustomOp) -> bool {
        false
    }
}

impl fmt::Debug for CustomOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

#[doc(hidden)]
// SAFETY: the CPU form gets only checked slices of zeroed outputs; the CUDA form is its author's promise.
unsafe impl Op for CustomOp {
    fn name(&self) -> &str {
        &self.name
    }

    fn outputs(&self, inputs: &[View]) -> Result<Views> {
        ensure!(inputs.iter().all(View::is_dense), "the inputs have gaps");
        (self.outputs)(inputs)?.iter().map(|(dtype, shape)| View::dense(*dtype, shape)).collect()
    }

    fn can_fault(&self) -> bool {
        true
    }

    fn prepare_cpu(&self, call: &Call) -> Result<CpuPlan> {
        let kernel = self.cpu.clone().ok_or_else(|| error!(Unavailable, "this operation has no CPU form"))?;
        let (inputs, outputs) = (call.inputs().to_vec(), call.outputs().to_vec());
        Ok(CpuPlan::new(0, move |frame| {
            let outputs = outputs.iter().zip(frame.outputs.iter().copied());
            for (view, address) in outputs.clone() {
                // SAFETY: each output has these bytes.
                unsafe { (address as *mut u8).write_bytes(0, view.byte_end()) };
            }
            kernel(&mut Operands {
                inputs: inputs.iter().zip(frame.inputs.iter().copied()).collect(),
                outputs: outputs.map(Some).collect(),
            })
        }))
    }

    fn prepare_cuda(&self, call: &Call, compiler: &Compiler) -> Result<CudaPlan> {
        let (text, launch) =
            self.cuda.as_ref().ok_or_else(|| error!(Unavailable, "this operation has no CUDA form"))?;
        let mut source = Source::new();
        for (kind, views) in [("Input", call.inputs()), ("Output", call.outputs())] {
            source = views.iter().enumerate().fold(source, |source, (index, view)| {
                source.element(&format!("{kind}{index}"), view.dtype())
            });
        }
        // So that the compiler's messages count the user's own lines.
        let kernel = compiler.kernel(&source.text("#line 1").text(text), &self.name)?;
        let Launch { blocks, threads, arguments } = launch(call.inputs());
        let grid = Grid::linear(blocks, threads)?;
        // SAFETY: the promise of whoever called `cuda`.
        Ok(unsafe {
            one_kernel(kernel, grid, move |args| {
                arguments.iter().fold(args, |args, &word| args.words([word]))
            })
        })
    }
}
