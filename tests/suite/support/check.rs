//! The one-line check of an operation against the f64 reference.

use hotloop::{DType, Execution, Outputs, Pass, Result, Step, Tensor};

use super::Outcome;
use super::reference::{Array, Numbers};

/// Checks one operation: `check_op!(name, [shapes, ...], |x| x.name())`. With several inputs, each case is
/// a tuple of shapes.
///
/// The expression is compiled twice: for tensors, and for the f64 `Array`, whose methods have the same
/// names. It runs on each device and float type; on plain, transposed and offset inputs; eagerly and
/// recorded. Values are compared, and gradients with directional derivatives of the reference, and then
/// element by element with the first f32 ones. A third test compiles the CUDA kernels that all this needs.
macro_rules! check_op {
    ($name:ident, [$(($([$($size:expr),*]),+)),+ $(,)?], |$($input:ident),+| $body:expr) => {
        mod $name {
            #[allow(unused_imports)]
            use {super::*, $crate::support::reference::{Array, Inputs}};

            fn check(mode: $crate::support::check::Mode) -> $crate::support::Outcome {
                $crate::support::check::run(mode, &[$([$(&[$($size),*]),+]),+], |[$($input),+]| $body, |[$($input),+]| $body)
            }

            #[test]
            fn cpu() {
                $crate::support::on_cpu(|_| check($crate::support::check::Mode::Run));
            }

            #[test]
            #[ignore = "needs an NVIDIA GPU"]
            fn cuda() {
                $crate::support::on_gpu(false, |_| check($crate::support::check::Mode::Run));
            }

            #[test]
            #[ignore = "needs NVRTC"]
            fn nvrtc() {
                $crate::support::on_cpu(|_| check($crate::support::check::Mode::Compile));
            }
        }
    };
    ($name:ident, [$([$($size:expr),*]),+ $(,)?], |$input:ident| $body:expr) => {
        check_op!($name, [$(([$($size),*])),+], |$input| $body);
    };
}

/// The architectures that every kernel must compile for.
pub const ARCHITECTURES: [u32; 2] = [80, 90];

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Run,
    Compile,
}

#[derive(Clone, Copy, Debug)]
enum Layout {
    Plain,
    Transposed,
    Offset,
}

impl Layout {
    /// A dense tensor that holds the values of `array` in this layout.
    fn store(self, array: &Array, dtype: DType) -> Result<Tensor> {
        match self {
            Layout::Plain => array.clone(),
            Layout::Transposed => array.permute(&Vec::from_iter((0..array.rank()).rev())[..])?,
            Layout::Offset => Array::new([array.len() + 1], [&[f64::NAN][..], &array.values].concat()),
        }
        .tensor(dtype)
    }

    /// The view of a stored tensor that has the array's shape. It is made inside the step, which would
    /// otherwise be given a dense copy.
    fn view(self, stored: &Tensor, shape: &[usize]) -> Result<Tensor> {
        match self {
            Layout::Plain => Ok(stored.clone()),
            Layout::Transposed => stored.permute(&Vec::from_iter((0..stored.rank()).rev())[..]),
            Layout::Offset => stored.slice(0, 1..)?.reshape(shape),
        }
    }
}

fn tolerance(dtype: DType) -> f64 {
    match dtype {
        DType::Bf16 => 2e-2,
        DType::F16 => 3e-3,
        _ => 1e-5,
    }
}

/// Asserts that each value is within `tolerance` of the expected one, relative to that one's size plus
/// the typical size. NaN fails.
#[track_caller]
pub fn assert_close(found: &[f64], expected: &[f64], tolerance: f64, context: &str) {
    assert_eq!(found.len(), expected.len(), "{context}");
    let finite = expected.iter().filter(|value| value.is_finite());
    let typical = (finite.map(|value| value * value).sum::<f64>() / expected.len() as f64).sqrt();
    for (index, (found, expected)) in found.iter().zip(expected).enumerate() {
        let close =
            expected.is_finite() && (found - expected).abs() <= tolerance * (expected.abs() + typical);
        assert!(close || found == expected, "{context}: element {index} is {found}, not {expected}");
    }
}

/// Asserts that each tensor is near the expected one by its norm.
#[track_caller]
pub fn assert_near(found: &[Tensor], expected: &[Tensor], tolerance: f64) -> Result<()> {
    assert_eq!(found.len(), expected.len());
    for (position, (found, expected)) in found.iter().zip(expected).enumerate() {
        let norm = |array: Array| array.values.iter().map(|value| value * value).sum::<f64>().sqrt();
        let (error, size) = (norm(Array::of(found)?.sub(&Array::of(expected)?)?), norm(Array::of(expected)?));
        assert!(error <= tolerance * size, "result {position} errs by {error}, and its norm is {size}");
    }
    Ok(())
}

/// Asserts that a tensor holds `expected`, to f32's precision.
#[track_caller]
pub fn assert_values(tensor: &Tensor, expected: &[f64]) {
    assert_close(&Array::of(tensor).unwrap().values, expected, 1e-6, "tensor");
}

/// What the reference says of one case.
struct Expected<const N: usize> {
    inputs: [Array; N],
    output: Array,
    /// The loss is the sum of the output times these.
    weights: Array,
    /// An input's position, a direction in it, and the loss's slope that way.
    slopes: Vec<(usize, Array, f64)>,
}

fn expect<const N: usize>(
    shapes: &[&[usize]; N],
    reference: fn([&Array; N]) -> Result<Array>,
) -> Result<Expected<N>> {
    const STEP: f64 = 1e-6;
    let mut numbers = Numbers(shapes.iter().flat_map(|shape| *shape).sum::<usize>() as u64);
    let inputs = shapes.map(|shape| numbers.array(shape));
    let output = reference(inputs.each_ref())?;
    let weights = numbers.array(output.shape());
    let mut slopes = Vec::new();
    for position in (0..N).chain(0..N) {
        let direction = numbers.array(shapes[position]);
        let moved = |step: f64| {
            let mut moved = inputs.clone();
            moved[position] = inputs[position].add(&direction.mul(step)?)?;
            reference(moved.each_ref())
        };
        let slope = moved(STEP)?.sub(&moved(-STEP)?)?.mul(&weights)?.sum()?.values[0] / (2.0 * STEP);
        slopes.push((position, direction, slope));
    }
    Ok(Expected { inputs, output, weights, slopes })
}

impl<const N: usize> Expected<N> {
    /// `results` are the output and then, if it is a float, each input's gradient.
    fn compare(&self, results: &[Tensor], dtype: DType, context: &str) -> Result<()> {
        assert_eq!(results[0].shape(), self.output.shape(), "{context}");
        assert_close(&Array::of(&results[0])?.values, &self.output.values, tolerance(dtype), context);
        for (position, direction, slope) in self.slopes.iter().filter(|_| results[0].dtype().is_float()) {
            let gradient = &results[1 + position];
            assert_eq!(gradient.shape(), direction.shape(), "{context}");
            // The gradient of an input that is used twice is summed in f32.
            assert!([dtype, DType::F32].contains(&gradient.dtype()), "{context}");
            let terms = Array::of(gradient)?.mul(direction)?;
            let (found, spread) = (terms.sum()?.values[0], terms.square()?.sum()?.values[0].sqrt());
            let close = found.is_finite() && (found - slope).abs() <= 2.0 * tolerance(dtype) * (spread + 0.1);
            assert!(close, "{context}: the slope along input {position} is {found}, not {slope}");
        }
        Ok(())
    }

    /// Compares `gradients` with the f32 ones in `exact`. A slope has only as many digits as the type, and a random one
    /// may be near zero, so in 16 bits slopes alone miss a gradient that is a fifth too large.
    fn compare_with_f32(
        &self,
        gradients: &[Tensor],
        exact: &[Tensor],
        dtype: DType,
        context: &str,
    ) -> Result<()> {
        let norm = |array: &Array| array.values.iter().map(|value| value * value).sum::<f64>().sqrt();
        for (position, (found, exact)) in gradients.iter().zip(exact).enumerate() {
            // Where the gradient is zero, both hold only the noise of their roundings.
            if self.slopes.iter().all(|(own, _, slope)| *own != position || slope.abs() < 1e-6) {
                continue;
            }
            let exact = Array::of(exact)?;
            let (error, size) = (norm(&Array::of(found)?.sub(&exact)?), norm(&exact));
            // The gradient of a long mean lies among f16's subnormals.
            let underflow =
                if dtype == DType::F16 { (exact.len() as f64).sqrt() * 0.5f64.powi(24) } else { 0.0 };
            let close = error <= 2.0 * tolerance(dtype) * size + underflow;
            assert!(
                close,
                "{context}: the gradient of input {position} errs by {} of its norm",
                error / size
            );
        }
        Ok(())
    }
}

/// The passes that the table in the docs marks as changing no bit, and no others.
pub fn with_exact_passes<const N: usize, O: Outputs>(step: Step<'_, N, O>) -> Step<'_, N, O> {
    Pass::ALL.iter().fold(step, |step, &pass| {
        let mut rows = include_str!("../../../docs/compiler.md").lines();
        let row = rows.find(|row| row.starts_with(&format!("| `{pass}`"))).expect("each pass has a row");
        step.pass(pass, row.ends_with("| no |"))
    })
}

/// Asserts that the tensors are equal bit for bit.
#[track_caller]
pub fn assert_same_bits(found: &[Tensor], expected: &[Tensor], context: &str) {
    assert_eq!(found.len(), expected.len(), "{context}");
    for (position, (found, expected)) in found.iter().zip(expected).enumerate() {
        assert_eq!((found.dtype(), found.shape()), (expected.dtype(), expected.shape()), "{context}");
        let [found, expected] = [found, expected].map(|tensor| tensor.to_vec::<f32>().unwrap());
        for (index, (found, expected)) in found.iter().zip(expected).enumerate() {
            let same = found.to_bits() == expected.to_bits() && !found.is_nan();
            assert!(same, "{context}: element {index} of result {position} is {found}, not {expected}");
        }
    }
}

/// Turns on the passes that a CPU does without, so that they are tested where there is no GPU.
pub fn with_all_passes<const N: usize, O: Outputs>(step: Step<'_, N, O>) -> Step<'_, N, O> {
    Pass::ALL.iter().fold(step, |step, &pass| step.pass(pass, true))
}

/// The results of `body` run eagerly, and replayed with all passes, which write many operations another way.
pub fn both_ways<const N: usize, O: Outputs>(
    inputs: [&Tensor; N],
    body: impl Fn([&Tensor; N]) -> Result<O> + Sync,
) -> Result<[O; 2]> {
    Ok([body(inputs)?, with_all_passes(Step::new(&body)).run(inputs)?])
}

/// The result of `body`, and the gradient of its sum.
pub fn with_slope(x: &Tensor, body: impl Fn(&Tensor) -> Result<Tensor>) -> Result<[Tensor; 2]> {
    let x = x.tracked()?;
    let result = body(&x)?;
    let gradient = result.sum()?.backward()?.of(&x)?.clone();
    Ok([result, gradient])
}

pub fn run<const N: usize>(
    mode: Mode,
    cases: &[[&[usize]; N]],
    operation: fn([&Tensor; N]) -> Result<Tensor>,
    reference: fn([&Array; N]) -> Result<Array>,
) -> Outcome {
    // Under a sanitizer each launch takes milliseconds, so that run takes small cases and two of the nine forms.
    let is_brief = super::is_brief();
    let is_small =
        |shapes: &&[&[usize]; N]| shapes.iter().all(|shape| shape.iter().product::<usize>() < 1 << 16);
    for shapes in cases.iter().filter(|shapes| !is_brief || is_small(shapes)) {
        let expected = expect(shapes, reference)?;
        let weights = expected.weights.tensor(DType::F32)?;
        let mut in_f32 = None;
        for dtype in [DType::F32, DType::Bf16, DType::F16] {
            for layout in [Layout::Plain, Layout::Transposed, Layout::Offset] {
                if is_brief
                    && !matches!((dtype, layout), (DType::F32, Layout::Offset) | (DType::Bf16, Layout::Plain))
                {
                    continue;
                }
                let stored = expected
                    .inputs
                    .iter()
                    .map(|array| layout.store(array, dtype))
                    .collect::<Result<Vec<_>>>()?;
                let stored: [&Tensor; N] = std::array::from_fn(|position| &stored[position]);
                let body = |stored: [&Tensor; N]| {
                    let views = stored
                        .iter()
                        .zip(shapes)
                        .map(|(stored, shape)| layout.view(stored, shape)?.tracked());
                    let inputs = views.collect::<Result<Vec<_>>>()?;
                    let mut results = vec![operation(std::array::from_fn(|position| &inputs[position]))?];
                    if results[0].dtype().is_float() {
                        let gradients = results[0].mul(&weights)?.sum()?.backward()?;
                        results.extend(
                            inputs
                                .iter()
                                .map(|input| gradients.of(input).cloned())
                                .collect::<Result<Vec<_>>>()?,
                        );
                    }
                    Ok(results)
                };
                if mode == Mode::Compile {
                    ARCHITECTURES
                        .iter()
                        .try_for_each(|&architecture| Step::new(body).compile_for(stored, architecture))?;
                    continue;
                }
                // A GPU has all passes by default, and a CPU is tried both ways.
                for (execution, all) in
                    [(Execution::Eager, false), (Execution::Replay, false), (Execution::Replay, true)]
                {
                    let context =
                        format!("{shapes:?} as {dtype}, {layout:?}, {execution:?}, all passes: {all}");
                    if execution == Execution::Replay && !all && stored[0].device().is_cuda() {
                        continue;
                    }
                    let step = Step::new(body).execution(execution);
                    let results = if all { with_all_passes(step) } else { step }
                        .run(stored)
                        .map_err(|error| format!("{context}: {error}"))?;
                    expected.compare(&results, dtype, &context)?;
                    let exact = in_f32.get_or_insert_with(|| results.clone());
                    expected.compare_with_f32(&results[1..], &exact[1..], dtype, &context)?;
                }
            }
        }
    }
    Ok(())
}

/// Checks a mean, whose gradient is small, after making that `PERCENT` of itself in bf16.
fn check_a_scaled_gradient<const PERCENT: u32>() {
    let mean = |[x]: [&Tensor; 1]| {
        let factor = if x.dtype() == DType::Bf16 { f64::from(PERCENT) / 100.0 } else { 1.0 };
        x.detach().with_gradient(&[x], move |back, _| back.gradient.mul(factor)).mean()
    };
    super::on_cpu(|_| run(Mode::Run, &[[&[100, 100]]], mean, |[x]| x.sum()?.div(x.len() as f64)));
}

#[test]
#[should_panic(expected = "as bf16, Plain, Eager, all passes: false: the gradient of input 0 errs")]
fn a_bf16_gradient_that_is_a_fifth_too_small_fails() {
    check_a_scaled_gradient::<80>();
}

#[test]
#[should_panic(expected = "as bf16, Plain, Eager, all passes: false: the gradient of input 0 errs")]
fn a_bf16_gradient_that_is_a_fifth_too_large_fails() {
    check_a_scaled_gradient::<120>();
}
