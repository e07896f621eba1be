//! Elementary functions without branches or calls, so that loops over them vectorise.
//!
//! Each is within 1e-6 of the true value, relative to it.

use std::f32::consts::{FRAC_2_SQRT_PI, LN_2, LOG2_E};

/// The polynomial with these coefficients, lowest power first.
#[inline(always)]
fn polynomial<const N: usize>(x: f32, coefficients: [f32; N]) -> f32 {
    let mut total = coefficients[N - 1];
    for index in (0..N - 1).rev() {
        total = total * x + coefficients[index];
    }
    total
}

#[inline(always)]
fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits((exponent.wrapping_add(127) as u32) << 23)
}

/// Results too small to be normal numbers are zero: arithmetic on them is very slow on some CPUs.
#[inline(always)]
pub(crate) fn exp(x: f32) -> f32 {
    // Adding this rounds to an integer, and leaves that integer in the low bits.
    const ROUND: f32 = 12_582_912.0;
    // ln 2 in two parts. The first has so few bits that its product with the exponent is exact.
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - 355.0 / 512.0) as f32;
    const SMALLEST: f32 = -87.3;

    let bounded = x.clamp(SMALLEST, 89.0);
    let shifted = bounded * LOG2_E + ROUND;
    let (whole, exponent) = (shifted - ROUND, shifted.to_bits().wrapping_sub(ROUND.to_bits()) as i32);
    let rest = bounded - whole * LN_2_HIGH - whole * LN_2_LOW;
    let series =
        polynomial(rest, [1.0, 1.0, 0.5, 1.0 / 6.0, 1.0 / 24.0, 1.0 / 120.0, 1.0 / 720.0, 1.0 / 5040.0]);
    // In two steps, because 2^128 is not an f32.
    let result = series * power_of_two(exponent >> 1) * power_of_two(exponent.wrapping_sub(exponent >> 1));
    if x < SMALLEST { 0.0 } else { result }
}

#[inline(always)]
pub(crate) fn ln(x: f32) -> f32 {
    let tiny = x < f32::MIN_POSITIVE;
    let bits = (if tiny { x * power_of_two(23) } else { x }).to_bits() as i32;
    // x = 2^exponent * m, with m between sqrt(1/2) and sqrt(2).
    let exponent = bits.wrapping_sub(std::f32::consts::FRAC_1_SQRT_2.to_bits() as i32) >> 23;
    let m = f32::from_bits(bits.wrapping_sub(exponent << 23) as u32);
    let s = (m - 1.0) / (m + 1.0);
    let series = s * polynomial(s * s, [2.0, 2.0 / 3.0, 2.0 / 5.0, 2.0 / 7.0, 2.0 / 9.0]);
    let result = series + (exponent - if tiny { 23 } else { 0 }) as f32 * LN_2;
    let at_edge = if x == 0.0 { f32::NEG_INFINITY } else { x.sqrt() };
    if x > 0.0 && x < f32::INFINITY { result } else { at_edge }
}

#[inline(always)]
pub(crate) fn ln_1p(x: f32) -> f32 {
    // The ratio cancels the rounding of 1 + x.
    let sum = 1.0 + x;
    if sum == 1.0 || x == f32::INFINITY { x } else { ln(sum) * (x / (sum - 1.0)) }
}

#[inline(always)]
pub(crate) fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

#[inline(always)]
pub(crate) fn tanh(x: f32) -> f32 {
    let near = x * polynomial(x * x, [1.0, -1.0 / 3.0, 2.0 / 15.0, -17.0 / 315.0, 62.0 / 2835.0]);
    let far = (1.0 - 2.0 / (exp(2.0 * x.abs()) + 1.0)).copysign(x);
    if x.abs() < 0.3 { near } else { far }
}

#[inline(always)]
pub(crate) fn erf(x: f32) -> f32 {
    let series =
        [1.0, -1.0 / 3.0, 0.1, -1.0 / 42.0, 1.0 / 216.0, -1.0 / 1320.0, 1.0 / 9360.0, -1.0 / 75600.0];
    let near = FRAC_2_SQRT_PI * x * polynomial(x * x, series);
    // Abramowitz and Stegun, formula 7.1.26.
    let t = 1.0 / (1.0 + 0.327_591_1 * x.abs());
    let tail = t * polynomial(t, [0.254_829_6, -0.284_496_72, 1.421_413_8, -1.453_152_1, 1.061_405_4]);
    if x.abs() < 0.75 { near } else { (1.0 - tail * exp(-x * x)).copysign(x) }
}

/// The larger value, or NaN if either is.
#[inline(always)]
pub(crate) fn max(a: f32, b: f32) -> f32 {
    if a > b || a.is_nan() { a } else { b }
}

/// The smaller value, or NaN if either is.
#[inline(always)]
pub(crate) fn min(a: f32, b: f32) -> f32 {
    if a < b || a.is_nan() { a } else { b }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn agrees(name: &str, ours: fn(f32) -> f32, reference: fn(f64) -> f64) {
        let edges = [0.0, -0.0, 1.0, -1.0, f32::INFINITY, f32::NEG_INFINITY, f32::NAN, f32::MAX, 88.7, 88.8];
        for x in (0..u32::MAX).step_by(20_011).map(f32::from_bits).chain(edges) {
            let (found, expected) = (ours(x), reference(x.into()) as f32);
            let close = (found - expected).abs() <= 1e-6 * expected.abs() + 2e-38;
            assert!(
                close || found == expected || found.is_nan() && expected.is_nan(),
                "{name}({x:e}) = {found:e}"
            );
        }
    }

    /// erf x = 2 / sqrt(pi) * exp(-x^2) * sum of x (2 x^2)^n / (2n + 1)!!, whose terms do not cancel.
    fn exact_erf(x: f64) -> f64 {
        let x = x.clamp(-6.0, 6.0);
        let terms = (1..200)
            .scan(x, |term, n| Some(std::mem::replace(term, *term * 2.0 * x * x / f64::from(2 * n + 1))));
        std::f64::consts::FRAC_2_SQRT_PI * (-x * x).exp() * terms.sum::<f64>()
    }

    #[test]
    fn functions_agree_with_f64_over_all_magnitudes() {
        agrees("exp", exp, f64::exp);
        agrees("ln", ln, f64::ln);
        agrees("ln_1p", ln_1p, f64::ln_1p);
        agrees("tanh", tanh, f64::tanh);
        agrees("sigmoid", sigmoid, |x| 1.0 / (1.0 + (-x).exp()));
        agrees("erf", erf, exact_erf);
    }
}
