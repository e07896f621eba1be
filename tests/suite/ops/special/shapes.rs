//! Empty axes, operations that only move elements, and long sums of 16-bit floats.

use hotloop::ConvOptions;

use super::*;
use crate::support::check::with_slope;

type Operation = fn(&Tensor) -> Result<Tensor>;

fn indices(values: &[i64]) -> Result<Tensor> {
    Tensor::from_slice(values, [values.len()])
}

fn zero_indices(shape: &[usize]) -> Result<Tensor> {
    Tensor::zeros(shape, DType::I64)
}

/// Each takes a `[rows, columns]` matrix, where either size may be 0. Its results, if there are any, are the number.
const ON_EMPTY: &[(&str, Operation, f64)] = &[
    ("functions", |x| x.gelu()?.tanh()?.clamp(0, 1)?.dropout(0.5)?.pow(x), 0.0),
    ("sum", |x| x.sum_over(1), 0.0),
    ("mean", |x| x.mean_over(1), NAN),
    ("variance", |x| x.variance_over(1), NAN),
    ("log_sum_exp", |x| x.log_sum_exp_over(1), -INF),
    ("cumsum", |x| x.cumsum(1), 0.0),
    ("top_k", |x| Ok(x.top_k(1, 0)?.0), 0.0),
    ("softmax", |x| x.softmax(1)?.log_softmax(1), 0.0),
    ("layer_norm", |x| x.layer_norm(None, None, 1e-5)?.rms_norm(None, 1e-5), 0.0),
    ("group_norm", |x| x.group_norm(1, None, None, 1e-5), 0.0),
    ("rotary", |x| x.rotary(&zero_indices(&x.shape()[..1])?, 100.0), 0.0),
    ("matmul", |x| x.matmul(&x.t()?), 0.0),
    ("linear", |x| x.linear(x, Some(&Tensor::ones(&x.shape()[..1], x.dtype())?)), 1.0),
    ("joins", |x| Tensor::concat(&[x, &x.flip(1)?], 1)?.pad(1, [1, 0], 7), 7.0),
    ("gather", |x| x.gather(1, &zero_indices(x.shape())?), 0.0),
    (
        "scatter",
        |x| x.scatter(1, &zero_indices(x.shape())?, x)?.scatter_add(1, &zero_indices(x.shape())?, x),
        0.0,
    ),
    ("rows", |x| x.gather_rows(&zero_indices(&[0])?)?.scatter_add_rows(&zero_indices(&[0])?, 2), 0.0),
    ("sequence_max", |x| x.sequence_max(&zero_indices(&x.shape()[..1])?), 0.0),
    ("sequence_mean", |x| x.sequence_mean(&zero_indices(&x.shape()[..1])?), 0.0),
    ("binary_cross_entropy", |x| x.binary_cross_entropy(x), 0.0),
    ("huber_loss", |x| x.huber_loss(x, 1.0)?.add(x.mean_absolute_error(x)?), 0.0),
    ("images", |x| images(x)?.upsample_nearest2d(4)?.max_pool2d(2)?.avg_pool2d(2)?.global_max_pool2d(), 0.0),
    ("conv2d", |x| images(x)?.conv2d(&images(x)?, None, ConvOptions::new()), 0.0),
];

fn images(x: &Tensor) -> Result<Tensor> {
    x.unsqueeze(2)?.unsqueeze(3)
}

/// Each takes 4096 ones, and adds them all up.
const LONG_SUMS: &[(&str, Operation)] = &[
    ("cumsum", |x| x.cumsum(0)?.index(0, 4095)),
    ("matmul", |x| x.matmul(x)),
    ("matmul of matrices", |x| {
        x.broadcast_to([32, 4096])?.contiguous()?.linear(&x.broadcast_to([32, 4096])?.contiguous()?, None)
    }),
    ("scatter_add_rows", |x| x.scatter_add_rows(&zero_indices(&[4096])?, 1)),
    ("avg_pool2d", |x| x.reshape([1, 1, 64, 64])?.avg_pool2d(64)?.mul(4096)),
    ("conv2d", |x| x.reshape([1, 256, 4, 4])?.conv2d(&x.reshape([1, 256, 4, 4])?, None, ConvOptions::new())),
    ("gradient of a broadcast", |x| gradient_of_one(x, |one| one.mul(x))),
    ("gradient of gather_rows", |x| gradient_of_one(x, |one| one.gather_rows(&zero_indices(&[4096])?))),
    ("gradient of upsampling", |x| gradient_of_one(x, |one| one.reshape([1; 4])?.upsample_nearest2d(64))),
    ("gradient of a kernel", |x| {
        gradient_of_one(x, |one| {
            x.reshape([4, 1, 32, 32])?.conv2d(&one.reshape([1; 4])?, None, ConvOptions::new())
        })
    }),
];

fn gradient_of_one(ones: &Tensor, body: impl Fn(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
    with_slope(&ones.slice(0, ..1)?, body).map(|[_, gradient]| gradient)
}

fn bits(values: &[f64]) -> Vec<u64> {
    values.iter().map(|&value| if value.is_nan() { NAN } else { value }.to_bits()).collect()
}

on_each_device! {
    fn an_empty_axis_gives_the_empty_sum_and_an_empty_gradient(_) {
        for (name, operation, expected) in ON_EMPTY {
            for (shape, dtype) in [([2, 0], DType::F32), ([2, 0], DType::Bf16), ([0, 2], DType::F16)] {
                let results = both_ways([&Tensor::ones(shape, dtype)?], |[x]| with_slope(x, operation));
                for [result, gradient] in results.map_err(|error| format!("{name}: {error}"))? {
                    let found = values(&result)?;
                    assert_eq!(bits(&found), bits(&vec![*expected; found.len()]), "{name} of {shape:?}: {found:?}");
                    assert_eq!(gradient.shape(), shape, "{name}");
                }
            }
        }
    }

    fn moving_an_element_changes_no_bit(_) {
        let moves: [(&str, Operation); 6] = [
            ("flip", |x| x.flip(0)?.flip(0)),
            ("stack", |x| Tensor::stack(&[&x.full_like(NAN)?, x], 1)?.index(1, 1)),
            ("pad", |x| x.pad(0, [x.len(), 0], INF)?.slice(0, x.len()..)),
            ("gather", |x| x.gather(0, &Tensor::arange(x.len(), DType::I64)?)),
            ("cast", |x| x.cast(DType::F32)?.cast(x.dtype())),
            ("upsample_nearest2d", |x| x.reshape([1, x.len(), 1, 1])?.upsample_nearest2d(2)?.max_pool2d(2)),
        ];
        for ((name, operation), dtype) in moves.into_iter().flat_map(|own| FLOATS.map(|dtype| (own, dtype))) {
            let specials = Sweep { mode: Mode::Run, dtype, noise: 0.0 }.specials();
            for moved in both_ways([&vector(&specials, dtype)?], |[x]| operation(x))? {
                assert_eq!(bits(&values(&moved)?), bits(&specials), "{name} of {dtype}");
            }
        }
    }

    fn an_infinity_that_is_dropped_or_overwritten_leaves_no_nan(_) {
        for dtype in FLOATS {
            let inputs = [&vector(&[INF, -INF, NAN], dtype)?, &indices(&[2, 0])?];
            let results = |[x, at]: [&Tensor; 2]| Ok([x.dropout(1.0)?, x.scatter(0, at, &Tensor::ones([2], dtype)?)?]);
            for [dropped, overwritten] in both_ways(inputs, results)? {
                assert_eq!([values(&dropped)?, values(&overwritten)?], [[0.0; 3], [1.0, -INF, 1.0]]);
            }
        }
    }

    fn sums_of_16_bit_floats_are_kept_in_f32(_) {
        for ((name, operation), dtype) in LONG_SUMS.iter().flat_map(|own| [(own, DType::Bf16), (own, DType::F16)]) {
            for sums in both_ways([&Tensor::ones([4096], dtype)?], |[x]| operation(x))? {
                assert_eq!(values(&sums)?, vec![4096.0; sums.len()], "{name} of {dtype}");
            }
        }
    }

    fn scatter_add_rounds_once(_) {
        for (dtype, start, added, sum) in [(DType::F16, -60_000.0, [60_000.0; 2], 60_000.0), (DType::Bf16, -256.0, [256.0, 1.0], 1.0)] {
            let inputs = [&vector(&[start], dtype)?, &indices(&[0, 0])?, &vector(&added, dtype)?];
            for found in both_ways(inputs, |[x, at, added]| x.scatter_add(0, at, added))? {
                assert_eq!((found.dtype(), values(&found)?), (dtype, vec![sum]));
            }
        }
    }
}
