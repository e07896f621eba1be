//! Attention.

mod features;

use hotloop::{Attention, AttentionKernel, DType, Execution, Result, Step, Tensor};

use crate::support::check::{assert_close, assert_values};
use crate::support::reference::{Array, Inputs, Numbers};
use crate::support::warnings::with_warnings;
use crate::support::{Outcome, assert_fails, on_cpu, on_gpu, with_fallbacks};

#[derive(Clone, Copy)]
struct Options {
    causal: bool,
    padded: bool,
    scale: Option<f64>,
    kernel: AttentionKernel,
}

const FULL: Options = Options { causal: false, padded: false, scale: None, kernel: AttentionKernel::Hopper };
const CAUSAL: Options = Options { causal: true, ..FULL };
const PADDED: Options = Options { padded: true, ..FULL };
const BOTH: Options = Options { causal: true, padded: true, scale: Some(0.2), ..FULL };

/// The first sequence has holes, the second is padded on the left, and the third is all padding.
fn real_keys(batch: usize, keys: usize) -> Result<Array> {
    let draws = Array::from(0.0).integers(&[batch, keys], 3)?;
    Ok(Array::from_fn(&[batch, keys], |index| match index[0] % 3 {
        0 => f64::from(draws.at(index) > 0.0),
        1 => f64::from(3 * index[1] >= 2 * keys),
        _ => 0.0,
    }))
}

impl Options {
    fn build(self, batch: usize, keys: usize) -> Result<Attention> {
        let mut attention = Attention::new().kernel(self.kernel).causal(self.causal);
        if self.padded {
            attention = attention.padding(&real_keys(batch, keys)?.tensor(DType::Bool)?);
        }
        Ok(self.scale.into_iter().fold(attention, Attention::scale))
    }
}

trait Attend: Sized {
    fn attend(&self, k: &Self, v: &Self, options: Options) -> Result<Self>;
    fn attend_packed(&self, options: Options) -> Result<Self>;
}

impl Attend for Tensor {
    fn attend(&self, k: &Tensor, v: &Tensor, options: Options) -> Result<Tensor> {
        options.build(k.size(0)?, k.size(2)?)?.forward(self, k, v)
    }

    fn attend_packed(&self, options: Options) -> Result<Tensor> {
        options.build(self.size(0)?, self.size(1)?)?.forward_packed(self)
    }
}

impl Attend for Array {
    fn attend(&self, k: &Array, v: &Array, options: Options) -> Result<Array> {
        let [batch, heads, queries, size] = [0, 1, 2, 3].map(|axis| self.shape()[axis]);
        let (key_heads, keys) = (k.shape()[1], k.shape()[2]);
        let (real, scale) = (real_keys(batch, keys)?, options.scale.unwrap_or((size as f64).powf(-0.5)));
        let mut output = vec![0.0; self.len()];
        for row in 0..batch * heads * queries {
            let (item, head, query) = (row / queries / heads, row / queries % heads, row % queries);
            let start = |key: usize| ((item * key_heads + head * key_heads / heads) * keys + key) * size;
            let weight = |key: usize| {
                let products = (0..size).map(|at| self.values[row * size + at] * k.values[start(key) + at]);
                (key, (products.sum::<f64>() * scale).exp())
            };
            let weights: Vec<_> = (0..keys)
                .filter(|&key| !options.causal || key <= query)
                .filter(|&key| !options.padded || real.values[item * keys + key] == 1.0)
                .map(weight)
                .collect();
            let total: f64 = weights.iter().map(|(_, weight)| weight).sum();
            for (key, weight) in weights {
                (0..size)
                    .for_each(|at| output[row * size + at] += weight / total * v.values[start(key) + at]);
            }
        }
        Ok(Array::new(self.shape(), output))
    }

    fn attend_packed(&self, options: Options) -> Result<Array> {
        let shape = [0, 3, 1, 4].map(|axis| self.shape()[axis]);
        let [q, k, v] =
            [0, 1, 2].map(|part| Array::from_fn(&shape, |at| self.at(&[at[0], at[2], part, at[1], at[3]])));
        q.attend(&k, &v, options)?.permute([0, 2, 1, 3])
    }
}

check_op!(
    full,
    [
        ([2, 2, 100, 32], [2, 2, 100, 32], [2, 2, 100, 32]),
        ([1, 2, 37, 64], [1, 2, 300, 64], [1, 2, 300, 64]),
        ([2, 4, 1, 16], [2, 2, 9, 16], [2, 2, 9, 16]),
        ([2, 3, 5, 7], [2, 3, 1, 7], [2, 3, 1, 7]),
        ([0, 2, 4, 8], [0, 2, 4, 8], [0, 2, 4, 8]),
        ([1, 2, 0, 8], [1, 2, 4, 8], [1, 2, 4, 8]),
        ([1, 2, 4, 8], [1, 2, 0, 8], [1, 2, 0, 8]),
        ([1, 2, 4, 0], [1, 2, 4, 0], [1, 2, 4, 0]),
    ],
    |q, k, v| q.attend(k, v, FULL)
);
check_op!(
    causal,
    [
        ([2, 2, 100, 64], [2, 2, 100, 64], [2, 2, 100, 64]),
        ([1, 1, 300, 16], [1, 1, 140, 16], [1, 1, 140, 16]),
        ([1, 2, 70, 8], [1, 2, 300, 8], [1, 2, 300, 8]),
    ],
    |q, k, v| q.attend(k, v, CAUSAL)
);
check_op!(
    grouped,
    [
        ([2, 6, 100, 32], [2, 2, 100, 32], [2, 2, 100, 32]),
        ([1, 4, 33, 128], [1, 1, 33, 128], [1, 1, 33, 128])
    ],
    |q, k, v| q.attend(k, v, CAUSAL)
);
check_op!(
    padded,
    [([3, 2, 100, 32], [3, 2, 100, 32], [3, 2, 100, 32]), ([3, 2, 9, 16], [3, 1, 417, 16], [3, 1, 417, 16])],
    |q, k, v| q.attend(k, v, PADDED)
);
check_op!(padded_and_causal, [([3, 4, 70, 16], [3, 2, 70, 16], [3, 2, 70, 16])], |q, k, v| q
    .attend(k, v, BOTH));
check_op!(packed, [[2, 100, 3, 2, 64], [1, 300, 3, 1, 8], [2, 5, 3, 2, 3], [2, 0, 3, 2, 8]], |x| x
    .attend_packed(CAUSAL));
check_op!(packed_and_padded, [[3, 64, 3, 2, 16]], |x| x.attend_packed(BOTH));
check_op!(many_heads, [([2, 8, 130, 8], [2, 8, 130, 8], [2, 8, 130, 8])], |q, k, v| q.attend(k, v, CAUSAL));

/// A step from queries, keys, values and the result's gradient to the result and the three gradients.
fn training(options: Options) -> Step<'static, 4, [Tensor; 4]> {
    Step::new(move |[q, k, v, weights]| {
        let (q, k, v) = (q.tracked()?, k.tracked()?, v.tracked()?);
        let output = q.attend(&k, &v, options)?;
        let gradients = output.mul(weights)?.sum()?.backward()?;
        Ok([output, gradients.of(&q)?.clone(), gradients.of(&k)?.clone(), gradients.of(&v)?.clone()])
    })
}

/// The batch, heads, key heads, queries, keys and size.
type Case = [usize; 6];

fn operands([batch, heads, key_heads, queries, keys, size]: Case, dtype: DType) -> Result<[Tensor; 4]> {
    let (mut numbers, own, other) =
        (Numbers(1), [batch, heads, queries, size], [batch, key_heads, keys, size]);
    let [q, k, v, weights] = [own, other, other, own].map(|shape| numbers.array(&shape).tensor(dtype));
    Ok([q?, k?, v?, weights?])
}

/// As [`operands`], but the first elements of the queries and keys add `shift` to every score at the usual scale.
fn shifted_operands(case: Case, dtype: DType, shift: f64) -> Result<[Tensor; 4]> {
    let [q, k, v, weights] = operands(case, dtype)?;
    let with_first =
        |heads: Tensor, value: f64| heads.with_slice(3, 0, &heads.slice(3, ..1)?.full_like(value)?);
    Ok([with_first(q, shift * (case[5] as f64).sqrt().round())?, with_first(k, 1.0)?, v, weights])
}

#[track_caller]
fn assert_fused(listing: &str) {
    let has = |name: &str| listing.split(|c: char| !c.is_alphanumeric() && c != '_').any(|word| word == name);
    assert!(has("attention") && has("attention_backward") && !has("softmax"), "{listing}");
}

/// Checks each element of the fused result and gradients on the GPU against those of the CPU in f32.
fn compare_with_the_cpu(case: Case, options: Options, dtype: DType, shift: Option<f64>) {
    let operands =
        |dtype| shift.map_or_else(|| operands(case, dtype), |shift| shifted_operands(case, dtype, shift));
    let mut expected = Vec::new();
    on_cpu(|_| {
        let results = training(options).run(operands(DType::F32)?)?;
        expected = results.iter().map(Array::of).collect::<Result<_>>()?;
        Ok(())
    });
    let compare = |kernel: AttentionKernel| -> Outcome {
        let (mut step, inputs) = (training(Options { kernel, ..options }), operands(dtype)?);
        assert_fused(&step.listing(inputs.each_ref())?);
        let results = step.run(inputs.each_ref())?;
        for ((found, expected), name) in results.iter().zip(&expected).zip(["output", "dq", "dk", "dv"]) {
            // Rounding follows the size of a row's terms, which varies with the position.
            let (found, context) =
                (Array::of(found)?, format!("{name} of {case:?}, shift {shift:?}, {kernel:?}"));
            let largest = expected.values.iter().fold(0.0f64, |largest, value| largest.max(value.abs()));
            let errors = found.sub(expected)?;
            assert!(errors.values.iter().all(|error| error.abs() <= 2e-2 * largest), "{context}");
            let error = (errors.square()?.sum()?.values[0] / expected.square()?.sum()?.values[0]).sqrt();
            println!("{context}: relative error {error:.5}");
            assert!(error < 6e-3, "{context}: the relative error is {error}");
        }
        let again = step.run(inputs.each_ref())?;
        for (first, second) in results.iter().zip(&again) {
            assert!(bits(first)? == bits(second)?, "{case:?} does not repeat");
        }
        Ok(())
    };
    on_gpu(false, |_| [AttentionKernel::Hopper, AttentionKernel::Ampere].into_iter().try_for_each(compare));
}

fn bits(tensor: &Tensor) -> Result<Vec<u32>> {
    Ok(tensor.to_vec::<f32>()?.into_iter().map(f32::to_bits).collect())
}

macro_rules! fused_on_the_gpu {
    ($group:ident, $shifts:expr; $($name:ident: $case:expr, $options:expr, $dtype:ident;)+) => {
        mod $group {
            use super::*;
            $(
                #[test]
                #[ignore = "needs an NVIDIA GPU"]
                fn $name() {
                    for shift in $shifts {
                        compare_with_the_cpu($case, $options, DType::$dtype, shift);
                    }
                }
            )+
        }
    };
}

fused_on_the_gpu! {
    fused, [None];
    causal_cuda: [2, 2, 2, 100, 100, 64], CAUSAL, Bf16;
    full_cuda: [1, 2, 2, 37, 300, 64], FULL, F16;
    more_queries_than_keys_cuda: [1, 1, 1, 300, 140, 16], CAUSAL, Bf16;
    grouped_cuda: [2, 6, 2, 100, 100, 128], CAUSAL, Bf16;
    ragged_heads_cuda: [2, 3, 3, 50, 50, 60], CAUSAL, Bf16;
    padded_cuda: [3, 2, 1, 9, 417, 16], PADDED, F16;
    padded_and_causal_cuda: [3, 2, 2, 512, 512, 64], BOTH, Bf16;
    long_and_padded_cuda: [5, 2, 2, 2049, 2049, 16], BOTH, Bf16;
    more_tiles_than_blocks_cuda: [2, 12, 6, 2049, 2049, 16], CAUSAL, Bf16;
    a_group_in_parts_cuda: [2, 18, 2, 2049, 2049, 16], CAUSAL, Bf16;
}

// The places past the end of a ragged tile score 0. Beside real scores of -100 their weights overflow f32, and beside
// scores of -20 they overflow f16.
fused_on_the_gpu! {
    far_scores, [-100.0, -20.0, 100.0].map(Some);
    ragged_tile_cuda: [1, 2, 2, 197, 197, 64], FULL, Bf16;
    ragged_tile_in_f16_cuda: [1, 2, 2, 197, 197, 64], FULL, F16;
    half_a_tile_cuda: [1, 2, 2, 192, 192, 64], FULL, Bf16;
    whole_tiles_cuda: [1, 2, 2, 100, 256, 64], FULL, Bf16;
    one_query_cuda: [2, 2, 2, 1, 128, 64], FULL, Bf16;
    grouped_cuda: [2, 4, 2, 37, 50, 128], FULL, F16;
    causal_cuda: [1, 2, 2, 300, 300, 72], CAUSAL, Bf16;
    causal_half_a_tile_cuda: [1, 2, 2, 192, 192, 64], CAUSAL, F16;
    causal_with_more_queries_cuda: [1, 2, 2, 300, 140, 64], CAUSAL, Bf16;
    causal_with_more_keys_cuda: [1, 2, 2, 70, 300, 64], CAUSAL, Bf16;
    padded_cuda: [3, 2, 2, 197, 197, 64], PADDED, Bf16;
    padded_half_a_tile_cuda: [3, 2, 2, 192, 192, 64], PADDED, F16;
    padded_and_causal_cuda: [3, 2, 2, 197, 197, 64], BOTH, Bf16;
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn heads_too_large_for_tensor_cores_run_after_one_warning_cuda() {
    on_gpu(false, |_| {
        let inputs = operands([1, 2, 1, 70, 70, 300], DType::Bf16)?;
        let run = |inputs: &[Tensor; 4]| training(CAUSAL).execution(Execution::Eager).run(inputs.each_ref());
        assert_fails(run(&inputs), &["a strict worker", "heads of up to 256"]);
        let _lenient = with_fallbacks()?;
        let (results, warnings) = with_warnings(|| run(&inputs))?;
        assert!(warnings.lines().count() == 1 && warnings.contains("many times slower"), "{warnings}");
        let [q, k, v, _] = inputs.each_ref().map(|input| Array::of(input).unwrap());
        assert_close(&Array::of(&results[0])?.values, &q.attend(&k, &v, CAUSAL)?.values, 1e-2, "the result");
        for (found, wide) in results.iter().zip(run(&operands([1, 2, 1, 70, 70, 300], DType::F32)?)?) {
            assert_close(&Array::of(found)?.values, &Array::of(&wide)?.values, 3e-2, "a gradient");
        }
        Ok(())
    });
}

on_each_device! {
    fn a_packed_input_is_read_and_its_gradient_written_in_place(_) {
        let mut step = Step::new(|[projected, weights]| {
            let projected = projected.tracked()?;
            let mixed = projected.reshape([2, 100, 3, 2, 64])?.attend_packed(CAUSAL)?.reshape([2, 100, 128])?;
            Ok(mixed.mul(weights)?.sum()?.backward()?.of(&projected)?.clone())
        });
        let listing = step.listing([Tensor::zeros([2, 100, 384], DType::Bf16)?, Tensor::zeros([2, 100, 128], DType::Bf16)?])?;
        assert_fused(&listing);
        // The third operation makes the result's gradient.
        assert_eq!(listing.lines().filter(|line| line.contains('#')).count(), 3, "{listing}");
    }

    fn results_repeat_and_lie_by_position(_) {
        let inputs = operands([2, 4, 2, 520, 520, 32], DType::Bf16)?;
        let first = training(CAUSAL).execution(Execution::Eager).run(inputs.each_ref())?;
        for result in &first {
            assert_eq!(result.strides()[1..], [32, result.shape()[1] * 32, 1]);
        }
        let mut step = training(CAUSAL);
        for _ in 0..3 {
            for (first, again) in first.iter().zip(&step.run(inputs.each_ref())?) {
                assert!(bits(first)? == bits(again)?);
            }
        }
    }

    fn a_fully_masked_row_gives_zeros_and_no_nan(_) {
        for dtype in [DType::F32, DType::Bf16, DType::F16] {
            let results = training(BOTH).run(operands([3, 4, 2, 70, 70, 16], dtype)?)?;
            for result in &results {
                assert!(result.to_vec::<f32>()?.iter().all(|value| value.is_finite()));
                // The first 47 positions of the second sequence are padding, and all of the third.
                assert_values(&result.index(0, 1)?.slice(1, ..47)?.abs()?.sum()?, &[0.0]);
                assert_values(&result.index(0, 2)?.abs()?.sum()?, &[0.0]);
            }
        }
    }

    fn large_scores_do_not_overflow(_) {
        let k = Tensor::from_slice(&[1000.0f32, 1000.0, -1000.0], [1, 1, 3, 1])?;
        let v = Tensor::from_slice(&[2.0f32, 4.0, 100.0], [1, 1, 3, 1])?;
        let q = Tensor::from_slice(&[1000.0f32, -1000.0], [1, 1, 2, 1])?;
        assert_close(&Array::of(&Attention::new().forward(&q, &k, &v)?)?.values, &[3.0, 100.0], 1e-6, "output");
    }

    fn bad_operands_are_named(_) {
        let zeros = |shape: &[usize]| Tensor::zeros(shape, DType::F32);
        let (q, plain) = (zeros(&[2, 4, 5, 8])?, Attention::new());
        let with_keys = |shape: &[usize]| plain.forward(&q, &zeros(shape)?, &zeros(shape)?);
        assert_fails(with_keys(&[2, 3, 5, 8]), &["attention: 4 query heads cannot share 3 key heads", file!()]);
        assert_fails(with_keys(&[2, 0, 5, 8]), &["cannot share 0 key heads"]);
        assert_fails(with_keys(&[2, 4, 5, 7]), &["differ in batch or size"]);
        assert_fails(with_keys(&[2, 5, 8]), &["expected [batch, heads, positions, size]"]);
        assert_fails(plain.forward(&q, &q, &zeros(&[2, 4, 6, 8])?), &["differ in shape"]);
        assert_fails(plain.forward(&q, &q, &q.cast(DType::Bf16)?), &["one float type"]);
        assert_fails(plain.forward_packed(&q), &["expected [batch, position, 3, head, size]"]);
        assert_fails(plain.clone().scale(f64::NAN).forward(&q, &q, &q), &["the scale is NaN"]);
        assert_fails(plain.padding(&zeros(&[2, 5])?).forward(&q, &q, &q), &["must be bool[2, 5], not f32[2, 5]"]);
    }
}

on_each_device! {
    alone

    fn memory_grows_in_line_with_the_length(device) {
        let (heads, size) = if device.is_cuda() { (12, 64) } else { (1, 8) };
        let mut peaks = Vec::new();
        for (dtype, length) in [DType::F32, DType::Bf16].into_iter().flat_map(|dtype| [2048, 4096, 8192].map(|length| (dtype, length))) {
            let qkv = Tensor::normal([1, length, 3, heads, size], 0.0, 1.0)?.cast(dtype)?;
            let mut step = Step::new(|[qkv]| {
                let qkv = qkv.tracked()?;
                Ok(qkv.attend_packed(CAUSAL)?.square()?.sum()?.backward()?.of(&qkv)?.clone())
            });
            device.synchronize()?;
            let before = device.memory()?.live;
            device.reset_peak_memory()?;
            let gradient = step.run([&qkv])?;
            peaks.push((device.memory()?.peak - before) as f64 / f64::from(1 << 20));
            assert!(gradient.to_vec::<f32>()?.iter().all(|value| value.is_finite()));
        }
        println!("peaks in MiB on {device}: {peaks:?}");
        assert!(peaks.is_sorted_by(|shorter, longer| *longer < 2.1 * shorter), "{peaks:?}");
    }
}

on_each_device! {
    fn a_hidden_key_counts_for_nothing_however_large_its_score(_) {
        for (dtype, large) in [(DType::Bf16, 1e9), (DType::F16, 6e4)] {
            // The first 130 keys are hidden, so a whole tile is.
            let mask = Tensor::arange(140, DType::I64)?.ge(130)?.reshape([1, 140])?;
            let (q, real) = (Tensor::ones([1, 2, 3, 64], dtype)?, Tensor::uniform([1, 2, 140, 64], -1.0, 1.0)?.cast(dtype)?);
            let results = |hidden: f64| -> Result<Vec<f32>> {
                let (q, k) = (q.tracked()?, mask.reshape([1, 1, 140, 1])?.select(&real, hidden)?);
                let output = Attention::new().padding(&mask).forward(&q, &k, &real)?;
                Ok([output.to_vec()?, output.square()?.sum()?.backward()?.of(&q)?.to_vec()?].concat())
            };
            let expected = results(0.0)?;
            assert!(expected.iter().all(|value| value.is_finite()));
            assert_eq!(results(large)?, expected, "{dtype}");
        }
    }
}
