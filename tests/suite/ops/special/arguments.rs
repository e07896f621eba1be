//! Arguments outside their ranges are errors.

use hotloop::{Attention, CrossEntropy, Params, Precision, Sgd, Worker};

use super::*;

type Call = fn(&Tensor, f64) -> Result<Tensor>;

/// Each takes an f32 `[2, 2]` tensor and a number, and refuses NaN and the numbers listed.
const RANGES: &[(&str, Call, &[f64])] = &[
    ("clamp", |x, low| x.clamp(low, 1.0), &[1.5, INF]),
    ("clamp", |x, high| x.clamp(0, high), &[-1e-9]),
    ("leaky_relu", |x, slope| x.leaky_relu(slope), &[INF, -1e40]),
    ("dropout", |x, probability| x.dropout(probability), &[-0.1, 1.1]),
    ("layer_norm", |x, epsilon| x.layer_norm(None, None, epsilon), &[-1e-5, INF, 1e40]),
    ("rms_norm", |x, epsilon| x.rms_norm(None, epsilon), &[-1e-5, INF]),
    ("group_norm", |x, epsilon| x.group_norm(1, None, None, epsilon), &[-1e-5, INF]),
    ("rotary", |x, base| x.rotary(&Tensor::arange(2, DType::I64)?, base), &[0.0, -1.0, 1e-50, 1e40]),
    ("huber_loss", |x, delta| x.huber_loss(x, delta), &[0.0, -1.0]),
    ("cross_entropy", |x, share| CrossEntropy::new().smoothing(share).mean(x, &x.argmax(1)?), &[-0.1, 1.1]),
    (
        "attention",
        |x, scale| {
            Attention::new()
                .scale(scale)
                .forward_packed(&x.reshape([1, 1, 1, 2, 2])?.broadcast_to([1, 1, 3, 2, 2])?)
        },
        &[INF, 1e40],
    ),
    ("uniform", |_, low| Tensor::uniform([2], low, 3e38), &[-INF, 4e38, -3e38]),
    ("uniform", |_, both| Tensor::uniform([2], both, both), &[INF, 1e40]),
    ("normal", |_, mean| Tensor::normal([2], mean, 1.0), &[INF, -1e40]),
    ("normal", |_, deviation| Tensor::normal([2], 0.0, deviation), &[-1.0, 1e40]),
    ("full", |_, value| Tensor::full([2], value, DType::I32), &[INF, 1e20, 2147483648.0]),
    ("full", |_, value| Tensor::full([2], value, DType::U8), &[-1.0, 256.0]),
];

on_each_device! {
    fn a_number_outside_its_range_is_refused(_) {
        let x = Tensor::ones([2, 2], DType::F32)?;
        for (name, call, refused) in RANGES {
            for &number in refused.iter().chain(&[NAN]) {
                let found = call(&x, number).map_err(|error| error.to_string());
                assert!(found.as_ref().is_err_and(|text| text.starts_with(name)), "{name} of {number}: {found:?}");
            }
        }
    }

    fn a_number_that_would_be_stored_must_fit_an_integer_type(_) {
        let bytes = Tensor::from_slice(&[0u8, 200], [2])?;
        assert_fails(bytes.full_like(300), &["full: 300 does not fit u8"]);
        assert_fails(bytes.maximum(300), &["maximum: 300 does not fit u8"]);
        assert_fails(bytes.minimum(-1), &["minimum: -1 does not fit u8"]);
        assert_fails(bytes.clamp(300, 400), &["clamp: 300 does not fit u8"]);
        assert_fails(bytes.select(&bytes, -100), &["select: -100 does not fit u8"]);
        assert_fails(bytes.pad(0, [1, 1], -100), &["pad: -100 does not fit u8"]);
        assert_fails(bytes.add(u64::MAX), &["add: 18446744073709551615 does not fit u8"]);
        assert_fails(Tensor::arange(257, DType::U8), &["arange: 256 does not fit u8"]);
        // These store no such number.
        assert_eq!(bytes.clamp(-5, 300)?.maximum(-1)?.minimum(256)?.to_vec::<u8>()?, [0, 200]);
        assert_eq!(bytes.eq(256)?.to_vec::<bool>()?, [false, false]);
    }

    fn a_uniform_number_never_passes_its_upper_end(_) {
        // In f32, the lower end and the width add up to the next number after the upper end.
        let (low, high) = (16_777_219.5, 16_777_224.9);
        assert_eq!(values(&Tensor::uniform([1000], low, high)?.max()?)?, [rounded(high, DType::F32)]);
    }

    fn a_binary_target_outside_0_to_1_is_named_and_skips_the_update(_) {
        let params = Params::new(Precision::F32);
        let logits = params.param("logits", || Tensor::zeros([2, 2], DType::F32))?;
        let sgd = Sgd::new(&params).lr(1.0);
        let mut step = Step::new(|[targets]| sgd.update(logits.value()?.binary_cross_entropy(targets)?.backward()?));
        for (dtype, bad) in [(DType::F32, -1e-9), (DType::F32, NAN), (DType::Bf16, 1.01), (DType::F16, INF), (DType::I64, 2.0), (DType::U8, 255.0)] {
            let targets = vector(&[0.0, 1.0, bad, bad], dtype)?.reshape([2, 2])?;
            let message = ["binary_cross_entropy: the target at position 2 is outside 0 to 1", file!()];
            assert_fails(logits.value()?.binary_cross_entropy_each(&targets).and_then(|losses| values(&losses)), &message);
            assert_fails(step.run([&targets]).and_then(|_| Worker::synchronize()), &message);
            assert_eq!(values(&logits.value()?)?, [0.0; 4]);
        }
        step.run([Tensor::ones([2, 2], DType::Bool)?])?;
        assert_eq!(values(&logits.value()?)?, [0.125; 4]);
    }

    fn logits_with_no_distribution_cannot_be_sampled(_) {
        for bad in [[0.0, NAN], [-INF, -INF]] {
            let logits = vector(&[[0.0, -INF], bad].concat(), DType::F32)?.reshape([2, 2])?;
            let message = ["sample_categorical: the logits of draw 1 hold NaN, or are all -inf"];
            assert_fails(logits.sample_categorical(1).and_then(|draws| values(&draws)), &message);
            assert_fails(Step::new(|[x]| x.sample_categorical(1)).run([&logits]).and_then(|draws| values(&draws)), &message);
        }
    }
}
