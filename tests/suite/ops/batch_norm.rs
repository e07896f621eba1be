//! Batch normalisation.

use hotloop::{BatchNorm2d, DType, Modes, Params, Precision, Result, State, Step, Tensor};
use hotloop_math::BatchNorm;

use crate::support::assert_fails;
use crate::support::check::{assert_close, assert_values, both_ways};
use crate::support::reference::{Array, Numbers};

/// The running mean is 0.5 and the running variance 3.
trait Normalised: Sized {
    fn normalised(&self, weight: &Self, bias: &Self, training: bool) -> Result<Self>;
}

impl Normalised for Tensor {
    fn normalised(&self, weight: &Tensor, bias: &Tensor, training: bool) -> Result<Tensor> {
        let _modes = Modes::current().with_training(training).enter();
        let state = |value: f64| State::init(|| Tensor::ones(weight.shape(), DType::F32)?.mul(value));
        let norm = BatchNorm::new(state(0.5)?, state(3.0)?);
        norm.forward(self, weight, bias)
    }
}

impl Normalised for Array {
    fn normalised(&self, weight: &Array, bias: &Array, training: bool) -> Result<Array> {
        let centred = self.sub(if training { self.mean_keepdim([0, 2, 3])? } else { 0.5.into() })?;
        let variance = if training { centred.square()?.mean_keepdim([0, 2, 3])? } else { 3.0.into() };
        let shape = [weight.len(), 1, 1];
        centred
            .div(variance.each(|v| (v + 1e-5).sqrt())?)?
            .mul(weight.reshape(shape)?)?
            .add(bias.reshape(shape)?)
    }
}

check_op!(
    training,
    [([3, 19, 2, 3], [19], [19]), ([5, 16, 23, 21], [16], [16]), ([0, 2, 3, 3], [2], [2])],
    |x, w, b| x.normalised(w, b, true)
);
check_op!(evaluating, [([3, 4, 2, 3], [4], [4])], |x, w, b| x.normalised(w, b, false));

fn layer(channels: usize) -> Result<(BatchNorm2d, [State; 2])> {
    let params = Params::new(Precision::F32);
    let layer = BatchNorm2d::new(params.clone(), channels)?;
    Ok((layer, [0, 1].map(|index| params.buffers()[index].1.clone())))
}

on_each_device! {
    fn values_whose_squares_overflow_or_vanish_are_normalised(_) {
        let (ramp, upstream) = (Array::new([4, 1, 1, 1], vec![-1.0, 0.0, 1.0, 4.0]), Numbers(1).array(&[4, 1, 1, 1]));
        for (size, dtype) in [(1e9, DType::F32), (1e20, DType::F32), (-1e20, DType::Bf16), (1e36, DType::F32), (1e-40, DType::F32)] {
            let (x, one) = (ramp.mul(size)?.tensor(dtype)?, Array::new([1], vec![1.0]));
            let (exact, weights) = (Array::of(&x)?, upstream.tensor(DType::F32)?);
            let reference = |x: &Array| x.normalised(&one, &one, true);
            let step = 1e-6 * f64::max(size.abs(), 1e-3);
            let slope = |at: usize| {
                let moved = |by: f64| reference(&exact.add(Array::from_fn(&[4, 1, 1, 1], |index| if index[0] == at { by } else { 0.0 }))?);
                Ok(moved(step)?.sub(&moved(-step)?)?.mul(&upstream)?.sum()?.values[0] / (2.0 * step))
            };
            let (slopes, ones) = ((0..4).map(slope).collect::<Result<Vec<_>>>()?, one.tensor(DType::F32)?);
            for [y, gradient] in both_ways([&x], |[x]| {
                let x = x.tracked()?;
                let y = x.normalised(&ones, &ones, true)?;
                Ok([y.clone(), y.mul(&weights)?.sum()?.backward()?.of(&x)?.clone()])
            })? {
                let (tolerance, context) = (if dtype == DType::F32 { 1e-5 } else { 1e-2 }, format!("{size:e} as {dtype}"));
                assert_close(&Array::of(&y)?.values, &reference(&exact)?.values, tolerance, &context);
                assert_close(&Array::of(&gradient)?.values, &slopes, tolerance, &context);
            }
        }
    }

    fn a_large_mean_does_not_cancel_the_variance(_) {
        let x = Tensor::from_slice(&[30000f32, 30001.0, 30002.0, 30003.0], [4, 1, 1, 1])?;
        let y = layer(1)?.0.forward(&x.broadcast_to([4, 1, 300, 300])?)?;
        assert_values(&y.index(3, 7)?.index(2, 299)?, &[-1.341635, -0.447212, 0.447212, 1.341635]);
    }

    fn an_outlier_in_the_first_pixel_does_not_cancel_the_variance(_) {
        let mut x = Numbers(1).array(&[4, 2, 200, 200]);
        x.values[0] = 300.0;
        let expected = x.normalised(&Array::new([2], vec![1.0; 2]), &Array::new([2], vec![0.0; 2]), true)?;
        let found = layer(2)?.0.forward(&x.tensor(DType::F32)?)?;
        assert_close(&Array::of(&found)?.values, &expected.values, 1e-4, "normalised");
    }

    fn running_statistics_move_once_a_replay_and_only_in_training(_) {
        let (layer, [mean, variance]) = layer(1)?;
        let layer = layer.momentum(0.5).epsilon(0.5);
        let mut step = Step::new(|[x]| layer.forward(x));
        let x = Tensor::from_slice(&[1f32, 3.0, 5.0], [3, 1, 1, 1])?;
        step.prepare([&x])?;
        for expected in [[1.5, 2.5], [2.25, 3.25]] {
            step.run([&x])?;
            assert_values(&Tensor::concat(&[mean.get()?, variance.get()?], 0)?, &expected);
        }
        step.run([&x.div(0.0)?])?;
        step.run([&x.slice(0, ..0)?])?;
        let _evaluating = hotloop::eval_mode();
        assert_values(&step.run([&x])?, &[1.0, 3.0, 5.0].map(|x| (x - 2.25) / 3.75f64.sqrt()));
        assert_values(&Tensor::concat(&[mean.get()?, variance.get()?], 0)?, &[2.25, 3.25]);
    }

    fn inputs_that_cannot_be_normalised_are_errors(_) {
        let (layer, x) = (layer(2)?.0, Tensor::ones([3, 2, 1, 1], DType::F32)?);
        assert_fails(layer.forward(&x.slice(0, ..1)?), &["batch_norm", "more than one value", "ops/batch_norm.rs"]);
        assert_fails(layer.forward(&x.transpose(0, 1)?), &["[batch, 2, height, width]", "[2, 3, 1, 1]"]);
        assert_fails(layer.clone().momentum(2.0).forward(&x), &["momentum is 2"]);
        assert_fails(layer.epsilon(f64::NAN).forward(&x), &["epsilon is NaN"]);
    }
}
