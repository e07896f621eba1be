//! Functions of one element or two.

use std::f64::consts::{FRAC_2_SQRT_PI, SQRT_2, TAU};

use super::*;

type Unary = fn(&Tensor) -> Result<Tensor>;
type Reference = fn(f64) -> [f64; 2];
type Binary = fn(&Tensor, &Tensor) -> Result<Tensor>;

impl Sweep {
    /// `reference` gives the value and the slope.
    fn unary(
        self,
        name: &str,
        operation: impl Fn(&Tensor) -> Result<Tensor> + Sync,
        reference: impl Fn(f64) -> [f64; 2],
    ) -> Outcome {
        let cases = Vec::from_iter(self.specials().into_iter().map(|x| [x]));
        self.each(name, &cases, |[x]| operation(x), |[x]| reference(x).into())
    }

    /// `reference` gives the value and both slopes.
    fn binary(self, name: &str, operation: Binary, reference: impl Fn(f64, f64) -> [f64; 3]) -> Outcome {
        self.each(name, &self.pairs(), |[a, b]| operation(a, b), |[a, b]| reference(a, b).into())
    }

    fn pairs(self) -> Vec<[f64; 2]> {
        self.specials().into_iter().flat_map(|a| self.specials().into_iter().map(move |b| [a, b])).collect()
    }

    fn each<const N: usize>(
        self,
        name: &str,
        cases: &[[f64; N]],
        operation: impl Fn([&Tensor; N]) -> Result<Tensor> + Sync,
        reference: impl Fn([f64; N]) -> Vec<f64>,
    ) -> Outcome {
        let inputs: [Array; N] =
            std::array::from_fn(|side| Array::from_fn(&[cases.len()], |at| cases[at[0]][side]));
        let mut expected = vec![Vec::new(); N + 1];
        for (position, &case) in cases.iter().enumerate() {
            let own = reference(case);
            expected[0].push(own[0]);
            // Where the function has no value it has no slope.
            let factor = if own[0].is_nan() { NAN } else { upstream(position) };
            (1..=N).for_each(|side| expected[side].push(own[side] * factor));
        }
        self.check(name, inputs.each_ref(), operation, cases.len(), &expected)
    }
}

/// By a series whose terms do not cancel.
fn normal_cdf(x: f64) -> f64 {
    if x.abs() > 8.0 {
        return f64::from(x > 0.0);
    }
    let terms =
        (1..200).scan(x, |term, n| Some(std::mem::replace(term, *term * x * x / f64::from(2 * n + 1))));
    0.5 + (-x * x / 2.0).exp() / TAU.sqrt() * terms.sum::<f64>()
}

/// x times the sigmoid of `argument`, which has the slope `steepness`.
fn gated(x: f64, argument: f64, steepness: f64) -> [f64; 2] {
    let gate = sigmoid(argument);
    [weighted(gate, x), gate + weighted(gate * sigmoid(-argument), x * steepness)]
}

/// The share of the gradient that `a` gets as the larger of the two.
fn share(a: f64, b: f64) -> f64 {
    if a == b { 0.5 } else { f64::from(a > b) }
}

/// A slope that is found from `factor` is lost if that overflows f32.
fn by_way_of(factor: f64, slope: f64) -> f64 {
    if factor.is_finite() && (factor as f32).is_infinite() { NAN } else { slope }
}

fn power(a: f64, b: f64) -> [f64; 3] {
    // Even in f64, one less than a huge exponent is rounded to an even number.
    let (value, lower) = (a.powf(b), a.powf(b - 1.0) * if a < 0.0 && b.abs() > 1e16 { -1.0 } else { 1.0 });
    let of_base = match b {
        0.0 => 0.0,
        ..0.0 if a == 0.0 => NAN,
        _ => by_way_of(lower, weighted(lower, b)),
    };
    [value, of_base, if a == 0.0 { 0.0 } else { by_way_of(value, weighted(value, a.ln())) }]
}

sweeps! {
    fn powers_and_roots(sweep) {
        sweep.unary("neg", Tensor::neg, |x| [-x, -1.0])?;
        sweep.unary("abs", Tensor::abs, |x| [x.abs(), f64::from(x > 0.0) - f64::from(x < 0.0)])?;
        sweep.unary("square", Tensor::square, |x| [x * x, 2.0 * x])?;
        sweep.unary("sqrt", Tensor::sqrt, |x| [x.sqrt(), 0.5 / x.sqrt()])?;
        sweep.unary("rsqrt", Tensor::rsqrt, |x| [1.0 / x.sqrt(), -0.5 / x.sqrt().powi(3)])?;
        sweep.unary("recip", Tensor::recip, |x| [1.0 / x, -1.0 / (x * x)])?;
        sweep.unary("floor", Tensor::floor, |x| [x.floor(), 0.0])?;
    }

    fn elementary_functions(sweep) {
        sweep.unary("exp", Tensor::exp, |x| [x.exp(), x.exp()])?;
        sweep.unary("ln", Tensor::ln, |x| [x.ln(), 1.0 / x])?;
        sweep.unary("ln_1p", Tensor::ln_1p, |x| [x.ln_1p(), 1.0 / (1.0 + x)])?;
        sweep.unary("sin", Tensor::sin, |x| [x.sin(), x.cos()])?;
        sweep.unary("cos", Tensor::cos, |x| [x.cos(), -x.sin()])?;
        sweep.unary("tanh", Tensor::tanh, |x| [x.tanh(), x.cosh().powi(-2)])?;
        sweep.unary("sigmoid", Tensor::sigmoid, |x| [sigmoid(x), sigmoid(x) * sigmoid(-x)])?;
    }

    fn activations(sweep) {
        sweep.unary("softplus", Tensor::softplus, |x| [softplus(x), sigmoid(x)])?;
        sweep.unary("silu", Tensor::silu, |x| gated(x, x, 1.0))?;
        sweep.noisy().unary("gelu", Tensor::gelu, |x| {
            [weighted(normal_cdf(x), x), normal_cdf(x) + weighted((-x * x / 2.0).exp(), x) / TAU.sqrt()]
        })?;
        let (scale, cubic) = (SQRT_2 * FRAC_2_SQRT_PI, 0.044715);
        sweep.noisy().unary("gelu_tanh", Tensor::gelu_tanh, |x| {
            gated(x, scale * (x + cubic * x.powi(3)), scale * (1.0 + 3.0 * cubic * x * x))
        })?;
        sweep.unary("relu", Tensor::relu, |x| [larger(x, 0.0), f64::from(x > 0.0)])?;
        for slope in [0.0, 0.1] {
            sweep.unary("leaky_relu", |x| x.leaky_relu(slope), |x| {
                if x > 0.0 || x.is_nan() { [x, 1.0] } else { [weighted(slope, x), slope] }
            })?;
        }
    }

    fn arithmetic(sweep) {
        sweep.binary("add", |a, b| a.add(b), |a, b| [a + b, 1.0, 1.0])?;
        sweep.binary("sub", |a, b| a.sub(b), |a, b| [a - b, 1.0, -1.0])?;
        sweep.binary("mul", |a, b| a.mul(b), |a, b| [a * b, b, a])?;
        sweep.binary("div", |a, b| a.div(b), |a, b| [a / b, 1.0 / b, by_way_of(a / b, -a / b / b)])?;
        sweep.binary("pow", |a, b| a.pow(b), power)?;
        sweep.binary("scaled_add", |a, b| a.scaled_add(0.25, b, -0.5), |a, b| [a / 4.0 - b / 2.0, 0.25, -0.5])?;
    }

    fn products_and_rotations(sweep) {
        let product: Binary = |a, b| a.reshape([a.len(), 1, 1])?.matmul(&b.reshape([b.len(), 1, 1])?);
        sweep.binary("matmul", product, |a, b| [a * b, b, a])?;
        let turn: Binary = |a, b| Tensor::stack(&[a, b], 1)?.rotary(&Tensor::ones([], DType::I64)?, 1e4)?.index(1, 0);
        let (sin, cos) = 1f64.sin_cos();
        sweep.binary("rotary", turn, |a, b| [a * cos - b * sin, cos, -sin])?;
    }

    fn choices(sweep) {
        sweep.binary("maximum", |a, b| a.maximum(b), |a, b| [larger(a, b), share(a, b), share(b, a)])?;
        sweep.binary("minimum", |a, b| a.minimum(b), |a, b| [smaller(a, b), share(b, a), share(a, b)])?;
        sweep.binary("prelu", Tensor::prelu, |x, slope| if x > 0.0 { [x, 1.0, 0.0] } else { [x * slope, slope, x] })?;
        sweep.binary("select", |a, b| a.select(a, b), |a, b| if a != 0.0 { [a, 1.0, 0.0] } else { [b, 0.0, 1.0] })?;
    }

    fn comparisons_round_a_plain_number_to_the_tensors_type(sweep) {
        macro_rules! compare {
            ($($name:ident)+) => {$(
                let truth = |a: f64, b: f64| f64::from(a.$name(&b));
                sweep.binary(stringify!($name), |a, b| a.$name(b), |a, b| [truth(a, b), NAN, NAN])?;
                for number in [0.1, -1e-6, -0.0, 1e9, INF, NAN] {
                    sweep.unary(stringify!($name), |x| x.$name(number), |x| [truth(x, rounded(number, sweep.dtype)), NAN])?;
                }
                sweep.unary(stringify!($name), |x| x.$name(301), |x| [truth(x, rounded(301.0, sweep.dtype)), NAN])?;
            )+};
        }
        compare!(eq ne lt le gt ge);
    }

    fn a_plain_bound_ties_with_the_element_that_it_rounds_to(sweep) {
        for number in [0.0, 0.1, -1e-6, 301.0, 1e9, -INF] {
            let bound = rounded(number, sweep.dtype);
            sweep.unary("maximum", |x| x.maximum(number), |x| [larger(x, bound), share(x, bound)])?;
            sweep.unary("minimum", |x| x.minimum(number), |x| [smaller(x, bound), share(bound, x)])?;
            sweep.unary("clamp", |x| x.clamp(-number.abs(), number.abs()), |x| {
                [x.clamp(-bound.abs(), bound.abs()), f64::from(x.abs() <= bound.abs())]
            })?;
        }
    }

    fn arithmetic_keeps_a_plain_number_in_f32(sweep) {
        for number in [0.1, -3.0, 1e-9, 1e9] {
            let wide = rounded(number, DType::F32);
            sweep.unary("add", |x| x.add(number), |x| [x + wide, 1.0])?;
            sweep.unary("mul", |x| x.mul(number), |x| [x * wide, wide])?;
            sweep.unary("div", |x| x.div(number), |x| [x / wide, 1.0 / wide])?;
        }
        for exponent in [0.0, 0.5, 1.0, 2.0, -1.0, 3.0] {
            sweep.unary("pow", |x| x.pow(exponent), |x| [x.powf(exponent), power(x, exponent)[1]])?;
        }
    }

    fn the_binary_loss_has_its_limits(sweep) {
        let cases = Vec::from_iter(sweep.specials().into_iter().flat_map(|x| [0.0, 0.25, 1.0].map(|t| [x, t])));
        sweep.each("binary_cross_entropy", &cases, |[x, t]| x.binary_cross_entropy_each(t), |[x, t]| {
            let loss = weighted(t, softplus(-x)) + weighted(1.0 - t, softplus(x));
            vec![loss, (1.0 - t) * sigmoid(x) - t * sigmoid(-x), -x]
        })?;
    }

    fn losses_of_differences(sweep) {
        let losses: [(&str, Unary, Reference); 3] = [
            ("mean_squared_error", |x| x.mean_squared_error(&x.full_like(1)?), |d| [d * d, 2.0 * d]),
            ("mean_absolute_error", |x| x.mean_absolute_error(&x.full_like(1)?), |d| [d.abs(), 2.0 * share(d, 0.0) - 1.0]),
            ("huber_loss", |x| x.huber_loss(&x.full_like(1)?, 0.5), |d| {
                if d.abs() < 0.5 { [d * d / 2.0, d] } else { [0.5 * (d.abs() - 0.25), 0.5 * d.signum()] }
            }),
        ];
        for ((name, loss, reference), x) in losses.into_iter().flat_map(|own| sweep.specials().into_iter().map(move |x| (own, x))) {
            sweep.each(name, &[[x]], |[x]| loss(x), |[x]| reference(x - 1.0).into())?;
        }
    }

    fn a_small_gradient_survives_a_result_that_overflows(sweep) {
        let small = 2f64.powi(-14);
        let damped = |[x]: [&Tensor; 1]| {
            let result = x.exp()?;
            Ok(result.detach().with_gradient(&[&result], move |back, _| back.gradient.mul(small)))
        };
        sweep.each("exp", &[[12.0]], damped, |[x]| vec![x.exp(), small * x.exp()])?;
    }
}

on_each_device! {
    fn integers_are_exact_at_the_ends_of_their_types(_) {
        use DType::*;
        for (dtype, least, most) in [(U8, 0, 255), (I8, -128, 127), (U16, 0, 65_535), (I32, -1 << 31, (1 << 31) - 1), (I64, i64::MIN, i64::MAX)] {
            let x = Tensor::from_slice(&[most - 1, least, most, most], [4])?.cast(dtype)?;
            let results = |[x]: [&Tensor; 1]| {
                let ends = [x.max()?, x.min()?, x.argmax(0)?, x.argmin(0)?, x.eq(most)?.sum()?, x.gt(most - 1)?.sum()?, x.sum()?];
                let ends = Tensor::stack(&ends.iter().map(|end| end.cast(I64)).collect::<Result<Vec<_>>>()?, 0)?;
                Ok([ends, x.add(1)?, x.clamp(i64::MIN, u64::MAX)?, x.minimum(most - 1)?])
            };
            for [ends, next, clamped, bounded] in both_ways([&x], results)? {
                let sum = most.wrapping_mul(3).wrapping_add(least).wrapping_sub(1);
                assert_eq!(ends.to_vec::<i64>()?, [most, least, 2, 1, 2, 2, sum], "{dtype}");
                assert_eq!(next.to_vec::<i64>()?, [most, least + 1, least, least], "{dtype}");
                assert_eq!(clamped.to_vec::<i64>()?, x.to_vec::<i64>()?, "{dtype}");
                assert_eq!(bounded.to_vec::<i64>()?, [most - 1, least, most - 1, most - 1], "{dtype}");
            }
        }
    }

    fn a_whole_number_keeps_its_digits_beside_integers(_) {
        let odd = Tensor::full([1], 16_777_217.0, DType::I32)?;
        assert_eq!(odd.to_vec::<i64>()?, [16_777_217]);
        assert_eq!([odd.eq(16_777_216.0)?.item::<bool>()?, odd.gt(16_777_216.0)?.item()?], [false, true]);
        assert_eq!(values(&Tensor::ones([1], DType::F32)?.mul(u64::MAX)?)?, [2f64.powi(64)]);
    }
}
