//! Every operation and its gradient at special values: infinities, huge and subnormal numbers, -0, ties and empty
//! axes, in each type, eagerly and with all passes.
//!
//! Differences cannot find a slope at such values, so each reference states its own, in f64. Where the plain formula
//! gives NaN and the function has a limit, the reference is that limit.

use hotloop::{DType, Result, Step, Tensor, bf16, f16};

use crate::support::check::{ARCHITECTURES, Mode, both_ways, with_all_passes};
use crate::support::reference::Array;
use crate::support::{Outcome, assert_fails};

/// As `on_each_device!`, for bodies that are run with a [`Sweep`] of each float type. A third test compiles their
/// CUDA kernels.
macro_rules! sweeps {
    ($(fn $name:ident($sweep:ident) $body:block)+) => {$(
        mod $name {
            use super::*;

            fn body(mode: Mode) -> Outcome {
                for $sweep in FLOATS.map(|dtype| Sweep { mode, dtype, noise: 0.0 }) $body
                Ok(())
            }

            #[test]
            fn cpu() {
                $crate::support::on_cpu(|_| body(Mode::Run));
            }

            #[test]
            #[ignore = "needs an NVIDIA GPU"]
            fn cuda() {
                $crate::support::on_gpu(false, |_| body(Mode::Run));
            }

            #[test]
            #[ignore = "needs NVRTC"]
            fn nvrtc() {
                $crate::support::on_cpu(|_| body(Mode::Compile));
            }
        }
    )+};
}

mod arguments;
mod elements;
mod rows;
mod shapes;

const FLOATS: [DType; 3] = [DType::F32, DType::Bf16, DType::F16];
const INF: f64 = f64::INFINITY;
const NAN: f64 = f64::NAN;

/// Among them are a subnormal of each type, and values at which each type's sigmoid and exponential saturate.
const SIZES: [f64; 16] =
    [0.0, 1e-40, 1e-20, 1e-6, 0.1, 0.5, 1.0, 2.0, 7.0, 12.0, 20.0, 300.0, 1e9, 1e20, 3e38, INF];

/// The gradients that reach a result's elements, in turn. Every type holds them.
const UPSTREAM: [f64; 5] = [1.0, -2.0, 0.5, 3.0, -0.25];

fn upstream(position: usize) -> f64 {
    UPSTREAM[position % UPSTREAM.len()]
}

fn rounded(value: f64, dtype: DType) -> f64 {
    match dtype {
        DType::Bf16 => bf16::from_f32(value as f32).into(),
        DType::F16 => f16::from_f32(value as f32).into(),
        _ => f64::from(value as f32),
    }
}

fn vector(values: &[f64], dtype: DType) -> Result<Tensor> {
    Array::new([values.len()], values.to_vec()).tensor(dtype)
}

fn values(tensor: &Tensor) -> Result<Vec<f64>> {
    Ok(Array::of(tensor)?.values)
}

#[derive(Clone, Copy)]
struct Sweep {
    mode: Mode,
    dtype: DType,
    /// An absolute error that is allowed too, for a formula that subtracts numbers near 1.
    noise: f64,
}

impl Sweep {
    fn noisy(self) -> Sweep {
        Sweep { noise: 2e-6, ..self }
    }

    /// NaN and both signs of each size, as the type holds them.
    fn specials(self) -> Vec<f64> {
        SIZES
            .iter()
            .flat_map(|&size| [size, -size])
            .chain([NAN])
            .map(|value| rounded(value, self.dtype))
            .collect()
    }

    /// Checks the result of `operation`, and then each input's gradient, against `expected`.
    ///
    /// An expected slope of NaN means that there is none. Each array is cut into `rows`, and an error is measured
    /// against the largest finite value of its row.
    fn check<const N: usize>(
        self,
        name: &str,
        inputs: [&Array; N],
        operation: impl Fn([&Tensor; N]) -> Result<Tensor> + Sync,
        rows: usize,
        expected: &[Vec<f64>],
    ) -> Outcome {
        let weights = vector(&Vec::from_iter((0..expected[0].len()).map(upstream)), DType::F32)?;
        let body = |inputs: [&Tensor; N]| {
            let inputs = inputs.into_iter().map(Tensor::tracked).collect::<Result<Vec<_>>>()?;
            let mut results = vec![operation(std::array::from_fn(|position| &inputs[position]))?];
            if results[0].dtype().is_float() {
                let gradients = results[0].mul(weights.reshape(results[0].shape())?)?.sum()?.backward()?;
                for input in &inputs {
                    results.push(gradients.of(input)?.clone());
                }
            }
            Ok(results)
        };
        let tensors = inputs.iter().map(|input| input.tensor(self.dtype)).collect::<Result<Vec<_>>>()?;
        let tensors = std::array::from_fn(|position| &tensors[position]);
        if self.mode == Mode::Compile {
            return Ok(with_all_passes(Step::new(body)).compile_for(tensors, ARCHITECTURES[1])?);
        }
        let mut faults = Vec::new();
        for (way, results) in ["eager", "recorded"].into_iter().zip(both_ways(tensors, body)?) {
            for (which, (found, expected)) in results.iter().map(values).zip(expected).enumerate() {
                let (found, len) = (found?, (expected.len() / rows).max(1));
                assert_eq!(found.len(), expected.len(), "{name}");
                for (row, (found, expected)) in found.chunks(len).zip(expected.chunks(len)).enumerate() {
                    let Some(at) = self.first_fault(found, expected, results[which].dtype(), which > 0)
                    else {
                        continue;
                    };
                    let given = inputs.map(|input| {
                        Vec::from_iter(
                            input.values[row * input.len() / rows..]
                                .iter()
                                .take(len.max(input.len() / rows).min(7)),
                        )
                    });
                    faults.push(format!(
                        "{way}, result {which}[{at}] of {given:?} is {:?}, not {:?}",
                        found[at], expected[at]
                    ));
                }
            }
        }
        assert!(faults.is_empty(), "{name} of {}:\n{}", self.dtype, faults.join("\n"));
        Ok(())
    }

    fn first_fault(self, found: &[f64], expected: &[f64], dtype: DType, is_slope: bool) -> Option<usize> {
        // A few roundings; and what underflows, which exponentials do a little early.
        let (tolerance, least) = match dtype {
            DType::Bf16 => (8e-3, 1e-37),
            DType::F16 => (1e-3, 1.2e-7),
            _ => (2e-5, 1e-37),
        };
        let sizes =
            expected.iter().filter(|&&value| rounded(value, dtype).is_finite()).map(|value| value.abs());
        let allowed = tolerance * sizes.fold(0.0, f64::max) + least + self.noise;
        found.iter().zip(expected).position(|(&found, &expected)| match expected.is_nan() {
            true => !(is_slope || found.is_nan()),
            false => !(found == rounded(expected, dtype) || (found - expected).abs() <= allowed),
        })
    }
}

/// `weight` times `value`, where 0 wins over an infinity.
fn weighted(weight: f64, value: f64) -> f64 {
    if weight == 0.0 { 0.0 } else { weight * value }
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

fn softplus(x: f64) -> f64 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}

/// The larger of the two, or NaN if either is.
fn larger(a: f64, b: f64) -> f64 {
    if a > b || a.is_nan() { a } else { b }
}

fn smaller(a: f64, b: f64) -> f64 {
    -larger(-a, -b)
}
