//! Operations along an axis: reductions, softmaxes, norms and pooling.

use hotloop::{Attention, CrossEntropy};

use super::*;
use crate::support::check::{assert_close, assert_values, with_slope};

const PATTERN: [f64; 7] = [0.5, -1.0, 0.25, 1.0, 0.0, 1.0, -0.75];

impl Sweep {
    /// Rows of 7, as the type holds them.
    fn rows(self) -> Vec<[f64; 7]> {
        let mut rows = vec![
            // Spreads that are small beside the mean.
            PATTERN.map(|x| 1e9 + 256.0 * x),
            PATTERN.map(|x| 1000.1 + x / 1000.0),
            PATTERN.map(|x| 256.0 + 8.0 * x),
            // One weight that rounds to 1, and logarithms that 16 bits hold badly.
            [9.0, 0.0, -1.0, -2.0, -3.0, -4.0, -5.0],
            [0.0, -0.0, 0.0, -0.0, -0.0, 0.0, -0.0],
        ];
        for special in self.specials() {
            rows.push([special; 7]);
            rows.push(PATTERN.map(|x| weighted(x, special)));
            rows.push(PATTERN.map(|x| if x == 1.0 { special } else { x }));
        }
        rows.iter().map(|row| row.map(|x| rounded(x, self.dtype))).collect()
    }

    /// Checks an operation on the last axis of a matrix, for the rows whose elements it `takes`, both as they are
    /// and repeated until a block of threads shares each. From a row and the gradients that reach its `results` (by
    /// default one for each element), `reference` gives those results and the row's gradient.
    fn along(
        self,
        name: &str,
        takes: impl Fn(&[f64]) -> bool,
        results: Option<usize>,
        operation: impl Fn(&Tensor) -> Result<Tensor> + Sync,
        reference: impl Fn(&[f64], &[f64]) -> [Vec<f64>; 2],
    ) -> Outcome {
        let rows = Vec::from_iter(self.rows().into_iter().filter(|row| takes(row)));
        for width in [7, 7 * 74] {
            let (input, mut expected) =
                (Array::from_fn(&[rows.len(), width], |at| rows[at[0]][at[1] % 7]), [vec![], vec![]]);
            for row in input.values.chunks(width) {
                let reaching =
                    Vec::from_iter((expected[0].len()..).take(results.unwrap_or(width)).map(upstream));
                let [own, slopes] = reference(row, &reaching);
                let has_slopes = !own.iter().any(|value| value.is_nan());
                expected[0].extend(own);
                expected[1].extend(slopes.iter().map(|&slope| if has_slopes { slope } else { NAN }));
            }
            self.check(&format!("{name} over {width}"), [&input], |[x]| operation(x), rows.len(), &expected)?;
        }
        Ok(())
    }

    /// `reference` gives a row's one result, and its slopes.
    fn reduction(
        self,
        name: &str,
        takes: impl Fn(&[f64]) -> bool,
        operation: impl Fn(&Tensor) -> Result<Tensor> + Sync,
        reference: impl Fn(&[f64]) -> (f64, Vec<f64>),
    ) -> Outcome {
        self.along(name, takes, Some(1), operation, |row, g| {
            let (value, slopes) = reference(row);
            [vec![value], each(&slopes, |slope| slope * g[0])]
        })
    }
}

fn any(_: &[f64]) -> bool {
    true
}

fn below(limit: f64) -> impl Fn(&[f64]) -> bool + Copy {
    move |row| row.iter().all(|x| x.abs() < limit)
}

/// Whether the row lacks huge values of both signs, whose differences and partial sums f32 cannot hold.
fn one_signed_or_small(row: &[f64]) -> bool {
    !row.iter().any(|&x| x.is_finite() && x < -1e30) || !row.iter().any(|&x| x.is_finite() && x > 1e30)
}

fn each(row: &[f64], function: impl Fn(f64) -> f64) -> Vec<f64> {
    row.iter().copied().map(function).collect()
}

fn zip(a: &[f64], b: &[f64], function: impl Fn(f64, f64) -> f64) -> Vec<f64> {
    a.iter().zip(b).map(|(&a, &b)| function(a, b)).collect()
}

fn sum(row: &[f64]) -> f64 {
    row.iter().sum()
}

fn mean(row: &[f64]) -> f64 {
    sum(row) / row.len() as f64
}

fn max(row: &[f64]) -> f64 {
    row.iter().copied().fold(-INF, larger)
}

fn deviations(row: &[f64]) -> Vec<f64> {
    let moved = each(row, |x| x - row[0]);
    let mean = mean(&moved);
    each(&moved, |x| x - mean)
}

fn mean_with_slopes(row: &[f64]) -> (f64, Vec<f64>) {
    (mean(row), each(row, |_| 1.0 / row.len() as f64))
}

fn max_with_slopes(row: &[f64]) -> (f64, Vec<f64>) {
    let max = max(row);
    let wins = each(row, |x| f64::from(x == max));
    let ties = sum(&wins);
    (max, each(&wins, |wins| wins / ties))
}

fn argmax(row: &[f64]) -> usize {
    let max = max(row);
    row.iter().position(|&x| x.is_nan() || x == max).unwrap()
}

fn first_max_with_slopes(row: &[f64]) -> (f64, Vec<f64>) {
    let first = argmax(row);
    (row[first], (0..row.len()).map(|at| f64::from(at == first)).collect())
}

/// Elements of +inf share the weight, and a row of -inf has none.
fn log_softmax(row: &[f64]) -> Vec<f64> {
    let max = max(row);
    if max == -INF {
        return row.to_vec();
    }
    let shifted = each(row, |x| if x == max { 0.0 } else { x - max });
    let log_total = sum(&each(&shifted, f64::exp)).ln();
    each(&shifted, |x| x - log_total)
}

fn softmax(row: &[f64]) -> Vec<f64> {
    each(&log_softmax(row), f64::exp)
}

fn norm(deviations: &[f64], g: &[f64], centred: bool, epsilon: f64) -> [Vec<f64>; 2] {
    let scale = 1.0 / (mean(&each(deviations, |x| x * x)) + epsilon).sqrt();
    let normed = each(deviations, |x| x * scale);
    let (slope, product) = (if centred { mean(g) } else { 0.0 }, mean(&zip(g, &normed, |g, y| g * y)));
    let slopes = zip(g, &normed, |g, y| (g - slope - y * product) * scale);
    [normed, slopes]
}

/// Rows that a norm with no epsilon has an f32 factor for.
fn varied(row: &[f64]) -> bool {
    below(1e30)(row) && max(&deviations(row)) > 1e-30
}

fn as_image(x: &Tensor) -> Result<Tensor> {
    x.unsqueeze(0)?.unsqueeze(2)
}

fn lengths(x: &Tensor, len: usize) -> Result<Tensor> {
    Tensor::full(&x.shape()[..1], len, DType::I64)
}

sweeps! {
    fn a_mean_does_not_overflow_in_its_sum(sweep) {
        sweep.reduction("mean", any, |x| x.mean_over(1), mean_with_slopes)?;
        sweep.reduction("mean of columns", any, |x| x.t()?.contiguous()?.mean_over(0), mean_with_slopes)?;
    }

    fn means_of_pixels_and_steps_do_not_overflow(sweep) {
        sweep.reduction("avg_pool2d", any, |x| as_image(x)?.avg_pool2d([1, x.size(1)?]), mean_with_slopes)?;
        sweep.reduction("global_avg_pool2d", any, |x| as_image(x)?.global_avg_pool2d(), mean_with_slopes)?;
        sweep.reduction("sequence_mean", any, |x| x.pad(1, [0, 2], NAN)?.sequence_mean(&lengths(x, x.size(1)?)?), mean_with_slopes)?;
    }

    fn sums_and_variances(sweep) {
        sweep.reduction("sum", one_signed_or_small, |x| x.sum_over(1), |row| (sum(row), each(row, |_| 1.0)))?;
        sweep.along("cumsum", below(1e30), None, |x| x.cumsum(1), |row, g| {
            [(1..=row.len()).map(|end| sum(&row[..end])).collect(), (0..row.len()).map(|start| sum(&g[start..])).collect()]
        })?;
        sweep.reduction("variance", below(1e30), |x| x.variance_over(1), |row| {
            let deviations = deviations(row);
            (mean(&each(&deviations, |x| x * x)), each(&deviations, |x| 2.0 * x / row.len() as f64))
        })?;
    }

    fn ties_share_the_gradient_of_an_extreme(sweep) {
        sweep.reduction("max", any, |x| x.max_over(1), max_with_slopes)?;
        sweep.reduction("min", any, |x| x.neg()?.min_over(1)?.neg(), max_with_slopes)?;
        sweep.reduction("global_max_pool2d", any, |x| as_image(x)?.global_max_pool2d(), max_with_slopes)?;
        sweep.reduction("sequence_max", any, |x| x.pad(1, [0, 2], NAN)?.sequence_max(&lengths(x, x.size(1)?)?), max_with_slopes)?;
    }

    fn the_first_of_tied_elements_is_picked(sweep) {
        sweep.reduction("argmax", any, |x| x.argmax(1), |row| (argmax(row) as f64, vec![]))?;
        sweep.reduction("argmin", any, |x| x.neg()?.argmin(1), |row| (argmax(row) as f64, vec![]))?;
        sweep.reduction("top_k", any, |x| Ok(x.top_k(1, 1)?.0), first_max_with_slopes)?;
    }

    fn pooling_picks_the_first_of_tied_pixels(sweep) {
        sweep.reduction("max_pool2d", any, |x| as_image(x)?.max_pool2d([1, x.size(1)?]), first_max_with_slopes)?;
        // A small window is written as an expression.
        sweep.reduction("max_pool2d of four", any, |x| as_image(&x.slice(1, ..4)?)?.max_pool2d([1, 4]), |row| {
            let (max, mut slopes) = first_max_with_slopes(&row[..4]);
            slopes.resize(row.len(), 0.0);
            (max, slopes)
        })?;
    }

    fn softmaxes_have_their_limits(sweep) {
        sweep.noisy().along("softmax", any, None, |x| x.softmax(1), |row, g| {
            let weights = softmax(row);
            let total = sum(&zip(&weights, g, |y, g| y * g));
            let slopes = zip(&weights, g, |y, g| y * (g - total));
            [weights, slopes]
        })?;
        sweep.noisy().along("log_softmax", any, None, |x| x.log_softmax(1), |row, g| {
            let total = sum(g);
            [log_softmax(row), zip(&softmax(row), g, |y, own| own - y * total)]
        })?;
    }

    fn log_sum_exp_has_its_gradient_at_any_size(sweep) {
        sweep.reduction("log_sum_exp", any, |x| x.log_sum_exp_over(1), |row| {
            (max(row) - weighted(f64::from(max(row) != -INF), max(&log_softmax(row))), softmax(row))
        })?;
    }

    fn cross_entropy_has_its_limits(sweep) {
        for (label, smoothing) in [(0, 0.0), (3, 0.0), (3, 0.25), (3, 1.0)] {
            let losses = |x: &Tensor| CrossEntropy::new().smoothing(smoothing).each(x, &lengths(x, label)?);
            sweep.noisy().reduction(&format!("cross_entropy of {label}, smoothed by {smoothing},"), one_signed_or_small, losses, |row| {
                let target = |at| f64::from(at == label) * (1.0 - smoothing) + smoothing / row.len() as f64;
                let targets = Vec::from_iter((0..row.len()).map(target));
                (-sum(&zip(&targets, &log_softmax(row), weighted)), zip(&softmax(row), &targets, |y, t| y - t))
            })?;
        }
    }

    fn norms_stand_huge_squares_and_huge_means(sweep) {
        let centred = |row: &[f64], g: &[f64]| norm(&deviations(row), g, true, 1e-5);
        sweep.along("layer_norm", below(1e30), None, |x| x.layer_norm(None, None, 1e-5), centred)?;
        sweep.along("rms_norm", below(1e30), None, |x| x.rms_norm(None, 1e-5), |row, g| norm(row, g, false, 1e-5))?;
    }

    fn group_norm_stands_huge_and_tiny_squares(sweep) {
        for epsilon in [1e-5, 0.0] {
            let takes = |row: &[f64]| if epsilon > 0.0 { below(1e30)(row) } else { varied(row) };
            let normed = |x: &Tensor| x.group_norm(1, None, None, epsilon);
            sweep.along("group_norm", takes, None, normed, |row, g| norm(&deviations(row), g, true, epsilon))?;
        }
    }

    fn norms_with_no_epsilon_stand_tiny_squares(sweep) {
        let centred = |row: &[f64], g: &[f64]| norm(&deviations(row), g, true, 0.0);
        sweep.along("layer_norm", varied, None, |x| x.layer_norm(None, None, 0.0), centred)?;
        sweep.along("rms_norm", varied, None, |x| x.rms_norm(None, 0.0), |row, g| norm(row, g, false, 0.0))?;
    }
}

on_each_device! {
    fn a_long_mean_does_not_overflow_in_its_parts(_) {
        let x = Tensor::full([3, 300_000], 2f64.powi(127), DType::F32)?;
        for [all, of_rows] in both_ways([&x], |[x]| Ok([x.mean()?, x.mean_over(1)?]))? {
            assert_eq!([values(&all)?, values(&of_rows)?].concat(), [2f64.powi(127); 4]);
        }
    }

    fn a_norm_is_right_or_nan_near_the_largest_float(_) {
        let x = vector(&[3e38, -3e38], DType::F32)?.unsqueeze(0)?;
        let norms = |[x]: [&Tensor; 1]| Ok([x.layer_norm(None, None, 1e-5)?, x.rms_norm(None, 1e-5)?, x.group_norm(1, None, None, 1e-5)?]);
        for normed in both_ways([&x], norms)?.iter().flatten() {
            let found = values(normed)?;
            assert!(found.iter().all(|y| y.is_nan() || (y.abs() - 1.0).abs() < 1e-5), "{found:?}");
        }
    }

    fn a_norms_weight_has_its_gradient_beside_a_huge_mean(_) {
        let inputs = [&vector(&[1e9, 1e9 + 64.0], DType::F32)?, &Tensor::ones([2], DType::F32)?];
        let slopes = |[x, weight]: [&Tensor; 2]| with_slope(weight, |weight| x.layer_norm(Some(weight), None, 1e-5));
        for found in both_ways(inputs, slopes)?.iter().flatten() {
            assert_values(found, &[-1.0, 1.0]);
        }
    }

    fn attention_has_its_gradient_at_huge_scores(_) {
        // The keys tie in pairs, over several tiles, and every other one is far behind.
        let keys = 300;
        let k = Array::from_fn(&[1, 1, keys, 2], |at| [1.0 - (at[2] % 2) as f64 / 2.0, 0.0][at[3]]).tensor(DType::F32)?;
        for score in [1e4, 1e9, -1e9, 1e20] {
            let inputs = [&vector(&[score, 0.0], DType::F32)?.reshape([1, 1, 1, 2])?, &k, &k.full_like(1)?];
            let attend = |[q, k, v]: [&Tensor; 3]| with_slope(v, |v| Attention::new().scale(1.0).forward(q, k, v));
            let weights = Vec::from_iter((0..2 * keys).map(|at| f64::from((at / 2 % 2 == 0) == (score > 0.0)) / 150.0));
            for [mixed, of_values] in both_ways(inputs, attend)? {
                assert_close(&values(&mixed)?, &[1.0; 2], 1e-5, "result");
                assert_close(&values(&of_values)?, &weights, 1e-5, &format!("gradient at {score}"));
            }
        }
    }

    fn huge_logits_that_tie_are_drawn_equally_often(_) {
        for (dtype, logit) in [(DType::F32, 1e9), (DType::F32, -1e20), (DType::Bf16, 1e20), (DType::F16, INF)] {
            let logits = vector(&[logit, -INF, logit], dtype)?.broadcast_to([10_000, 3])?;
            for shares in both_ways([&logits], |[x]| x.sample_categorical(1)?.one_hot(3, DType::F32)?.mean_over(0))? {
                let shares = values(&shares)?;
                assert!(shares[1] == 0.0 && (shares[0] - 0.5).abs() < 0.025, "{logit}: {shares:?}");
            }
        }
    }
}

/// On the CPU only: a GPU's backward pass reads the rounded result.
#[test]
fn attentions_gradient_does_not_depend_on_its_rounded_result() {
    crate::support::on_cpu(|_| {
        for (dtype, size) in [(DType::Bf16, 256.0), (DType::F16, 2048.0)] {
            let heads = |values: &[f64]| vector(values, dtype)?.reshape([1, 1, values.len(), 1]);
            // The result lies halfway between two numbers of the type.
            let inputs = [&heads(&[0.0])?, &heads(&[0.0, 1.0])?, &heads(&[size, size + 2.0])?];
            let attend = |[q, k, v]: [&Tensor; 3]| with_slope(q, |q| Attention::new().forward(q, k, v));
            for [_, of_query] in both_ways(inputs, attend)? {
                assert_values(&of_query, &[0.5]);
            }
        }
        Ok(())
    });
}
