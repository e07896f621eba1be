//! Norms, gated activations and rotary positions.

use std::f64::consts::{FRAC_2_SQRT_PI, PI, SQRT_2};

use hotloop::{DType, Result, Rotary, Tensor};

use crate::support::check::{
    assert_close, assert_near, assert_values, both_ways, with_all_passes, with_slope,
};
use crate::support::reference::{Array, Inputs};
use crate::support::{Outcome, assert_fails, is_brief};

impl Array {
    fn rms_norm(&self, weight: Option<&Array>, epsilon: f64) -> Result<Array> {
        self.div(self.square()?.mean_keepdim(-1)?.add(epsilon)?.sqrt()?)?
            .mul(weight.cloned().unwrap_or(1.0.into()))
    }

    fn layer_norm(&self, weight: Option<&Array>, bias: Option<&Array>, epsilon: f64) -> Result<Array> {
        self.sub(self.mean_keepdim(-1)?)?.rms_norm(weight, epsilon)?.add(bias.cloned().unwrap_or(0.0.into()))
    }

    fn group_norm(
        &self,
        groups: usize,
        weight: Option<&Array>,
        bias: Option<&Array>,
        epsilon: f64,
    ) -> Result<Array> {
        let batch = self.shape()[0];
        let rows = self.reshape([batch * groups, self.shape()[1..].iter().product::<usize>() / groups])?;
        let normed = rows.layer_norm(None, None, epsilon)?.reshape(self.shape())?;
        let of = |vector: Option<&Array>, index: &[usize]| vector.unwrap().values[index[1]];
        Ok(Array::from_fn(self.shape(), |index| normed.at(index) * of(weight, index) + of(bias, index)))
    }

    fn silu(&self) -> Result<Array> {
        self.mul(self.sigmoid()?)
    }

    fn gelu(&self) -> Result<Array> {
        // The Maclaurin series of erf, which f64 holds well for inputs this small.
        let term = |x: f64, n: i32| {
            (-x * x).powi(n) * x / (1..=n).map(f64::from).product::<f64>() / f64::from(2 * n + 1)
        };
        self.each(|x| x * 0.5 * (1.0 + FRAC_2_SQRT_PI * (0..40).map(|n| term(x / SQRT_2, n)).sum::<f64>()))
    }

    fn gelu_tanh(&self) -> Result<Array> {
        self.each(|x| x * 0.5 * (1.0 + ((2.0 / PI).sqrt() * (x + 0.044715 * x.powi(3))).tanh()))
    }

    fn rotary(&self, positions: &Array, base: f64) -> Result<Array> {
        let (last, half) = (self.rank() - 1, self.size(-1)? / 2);
        Ok(Array::from_fn(self.shape(), |index| {
            let (row, pair) = (&index[..last], index[last] % half);
            let (sin, cos) = (positions.at(row) * base.powf(-(pair as f64) / half as f64)).sin_cos();
            let [first, second] = [pair, pair + half].map(|column| self.at(&[row, &[column]].concat()));
            if index[last] < half { first * cos - second * sin } else { second * cos + first * sin }
        }))
    }
}

check_op!(
    layer_norm,
    [([3, 7], [7], [7]), ([2, 5, 768], [768], [768]), ([2, 5000], [5000], [5000]), ([0, 8], [8], [8])],
    |x, w, b| { x.layer_norm(Some(w), Some(b), 1e-5) }
);
check_op!(layer_norm_of_many_rows, [[65_537, 4]], |x| x.layer_norm(None, None, 1e-2));
check_op!(rms_norm, [([3, 7], [7]), ([9, 64], [64])], |x, w| x.rms_norm(Some(w), 1e-5));
check_op!(silu, [[3, 8]], |x| x.silu());
check_op!(gelu, [[5, 8]], |x| x.gelu());
check_op!(gelu_tanh, [[5, 8]], |x| x.gelu_tanh());
check_op!(rotary, [[2, 3, 5, 16], [5, 6], [0, 5, 4]], |x| x.rotary(&x.integers(&[5], 20)?, 10_000.0));
/// Turns the first six elements of `[2, heads, 5, size]`, by position ids and given frequencies.
trait Turn: Sized {
    fn turn(&self, interleaved: bool) -> Result<Self>;
}

const FREQUENCIES: [f32; 3] = [1.0, 0.375, -0.03125];

impl Turn for Tensor {
    fn turn(&self, interleaved: bool) -> Result<Tensor> {
        let rotary = Rotary::with_frequencies(&Tensor::from_slice(&FREQUENCIES, [3])?);
        rotary.interleaved(interleaved).forward(self, &self.integers(&[2, 1, 5], 50)?)
    }
}

impl Turn for Array {
    fn turn(&self, interleaved: bool) -> Result<Array> {
        let (ids, mut turned) = (self.integers(&[2, 1, 5], 50)?, self.clone());
        for (row, values) in turned.values.chunks_mut(self.shape()[3]).enumerate() {
            for (pair, frequency) in FREQUENCIES.into_iter().enumerate() {
                let (sin, cos) =
                    (ids.at(&[row / 5 / self.shape()[1], 0, row % 5]) * f64::from(frequency)).sin_cos();
                let [a, b] = if interleaved { [2 * pair, 2 * pair + 1] } else { [pair, pair + 3] };
                (values[a], values[b]) =
                    (values[a] * cos - values[b] * sin, values[b] * cos + values[a] * sin);
            }
        }
        Ok(turned)
    }
}

check_op!(rotary_by_halves, [[2, 2, 5, 6], [2, 3, 5, 9]], |x| x.turn(false));
check_op!(rotary_interleaved, [[2, 2, 5, 6], [2, 3, 5, 12]], |x| x.turn(true));

/// Three samples, alone and so many times over in one batch.
fn check_repeated_samples(repeats: usize, pixels: usize, channels: usize) -> Outcome {
    let draw = || Tensor::normal([3, pixels, channels], 1.0, 2.0)?.cast(DType::Bf16);
    let (x, gradient, weight) = (draw()?, draw()?, Tensor::uniform([channels], 0.5, 1.5)?.tracked()?);
    let both_passes = |repeats: usize, dtype: DType| -> Result<[Tensor; 3]> {
        let batch = |three: &Tensor| Tensor::concat(&vec![three.cast(dtype)?; repeats], 0)?.transpose(1, 2);
        let x = batch(&x)?.tracked()?;
        let normed = x.group_norm(4, Some(&weight), None, 1e-5)?;
        let gradients = normed.mul(batch(&gradient)?)?.sum()?.backward()?;
        Ok([normed.detach(), gradients.of(&x)?.clone(), gradients.of(&weight)?.div(repeats as f64)?])
    };
    let (few, many) = (both_passes(1, DType::Bf16)?, both_passes(repeats, DType::Bf16)?);
    for (few, many) in few.iter().zip(&many).take(2) {
        assert_eq!(many.unflatten(0, [repeats, 3])?.sub(few)?.abs()?.max()?.item::<f32>()?, 0.0);
    }
    assert_close(&Array::of(&many[2])?.values, &Array::of(&few[2])?.values, 1e-4, "the weight's gradient");
    // In f32, the expressions of layer norm serve.
    assert_near(&few, &both_passes(1, DType::F32)?, 3e-3)?;
    Ok(())
}

on_each_device! {
    fn a_partial_rotation_has_the_frequencies_of_its_width_and_misfits_are_errors(_) {
        let (x, ids) = (Tensor::normal([2, 2, 5, 8], 0.0, 1.0)?, Tensor::arange(5, DType::I64)?);
        let expected = Tensor::concat(&[x.slice(3, ..4)?.rotary(&ids, 100.0)?, x.slice(3, 4..)?], 3)?;
        assert_values(&Rotary::new(100.0).width(4).forward(&x, &ids)?, &Array::of(&expected)?.values);
        assert_fails(Rotary::new(100.0).forward(&x, &ids.broadcast_to([2, 5])?), &["shape [2, 5] are ambiguous"]);
        assert_fails(Rotary::new(100.0).width(10).forward(&x, &ids), &["a width of 10 does not fit"]);
        assert_fails(Rotary::new(100.0).width(3).forward(&x, &ids), &["an even last axis or width"]);
        let given = Rotary::with_frequencies(&Tensor::ones([3], DType::F32)?);
        assert_fails(given.width(8).forward(&x, &ids), &["needs 4 floats as its frequencies"]);
    }
}

check_op!(group_norm, [([2, 6, 3, 5], [6], [6]), ([0, 4, 3], [4], [4])], |x, w, b| x.group_norm(
    2,
    Some(w),
    Some(b),
    1e-5
));

// Groups of 1, 3, 10 and 40 channels; one block for a sample, a cluster, and more pixels than a cluster holds.
check_op!(
    group_norm_with_channels_last,
    [
        ([3, 2, 5, 4], [4], [4]),
        ([2, 7, 3, 12], [12], [12]),
        ([2, 9, 11, 40], [40], [40]),
        ([1, 19, 21, 160], [160], [160]),
        ([1, 131, 127, 32], [32], [32]),
        ([0, 2, 2, 8], [8], [8])
    ],
    |x, w, b| x.permute([0, 3, 1, 2])?.group_norm(4, Some(w), Some(b), 1e-5)
);

on_each_device! {
    fn channels_last_group_norm_stands_large_means_and_squares(_) {
        // The first pixel, around which a thread may sum, is far from the others. A cluster cannot hold 60,000.
        for (dtype, pixels, mean, spread, first) in [
            (DType::F16, 3000, 2000.0, 2.0, 2.0),
            (DType::Bf16, 3000, 0.0, 1e24, 1.0),
            (DType::Bf16, 3000, 5.0, 0.0, 0.0),
            (DType::Bf16, 60_000, 1.0, 1.0, 1e4),
        ] {
            let value = |at: &[usize]| mean + spread * if at[1] == 0 { first } else { ((at[1] * 7 + at[2]) % 5) as f64 };
            let x = Array::from_fn(&[1, pixels, 16], value).tensor(dtype)?.transpose(1, 2)?;
            let [ones, zeros] = [1.0, 0.0].map(|value| Array::from_fn(&[16], |_| value));
            let expected = Array::of(&x)?.group_norm(2, Some(&ones), Some(&zeros), 1e-5)?;
            let normed = x.group_norm(2, None, None, 1e-5)?;
            assert_eq!(normed.strides()[1..], x.strides()[1..]);
            assert_close(&Array::of(&normed)?.values, &expected.values, 4e-3, &format!("{mean} and {spread}"));
        }
    }

    fn a_sample_has_one_group_norm_wherever_it_lies_in_a_large_batch(device) {
        // On a GPU each block or cluster then takes several slabs.
        for [repeats, pixels, channels] in [[300, 9, 40], [100, 190, 96], [45, 783, 96], [45, 1500, 96]] {
            check_repeated_samples(if device.is_cuda() { repeats } else { 2 }, pixels, channels)?;
        }
    }

    fn a_sample_that_overflows_shared_memory_has_one_group_norm_too(device) {
        // An H100 runs 7 such clusters, so with 3 repeats some still take a second slab.
        let on_gpu = if is_brief() { 3 } else { 15 };
        check_repeated_samples(if device.is_cuda() { on_gpu } else { 2 }, 20_001, 96)?;
    }

    fn groups_that_do_not_fit_are_errors(_) {
        let x = Tensor::ones([2, 6, 3], DType::F32)?;
        assert_fails(x.group_norm(4, None, None, 1e-5), &["group_norm", "4 groups", "[2, 6, 3]"]);
        assert_fails(x.group_norm(0, None, None, 1e-5), &["0 groups"]);
        assert_fails(x.group_norm(2, Some(&x), None, 1e-5), &["weight or bias"]);
    }

    fn a_large_mean_does_not_cancel_the_variance(_) {
        let x = Tensor::arange(4, DType::F32)?.add(30_000)?;
        for normed in both_ways([&x], |[x]| x.layer_norm(None, None, 1e-5))? {
            assert_close(&Array::of(&normed)?.values, &[-1.341635, -0.447212, 0.447212, 1.341635], 1e-5, "layer norm");
        }
        assert_fails(x.rms_norm(Some(&x.slice(0, 1..)?), 0.0), &["rms_norm: shape [4] does not fit a weight or bias of shape [3]"]);
    }

    fn many_rows_of_zeros_have_a_softmax_and_a_norm(_) {
        let zeros = Tensor::zeros([65_536, 4], DType::F32)?;
        let first_column = |y: Result<Tensor>| y?.index(1, 0);
        for [column, gradient] in both_ways([&zeros], |[x]| with_slope(x, |x| first_column(x.softmax(1))))? {
            assert_values(&column, &[0.25; 65_536]);
            assert_values(&gradient, &[0.1875, -0.0625, -0.0625, -0.0625].repeat(65_536));
        }
        for [column, gradient] in both_ways([&zeros], |[x]| with_slope(x, |x| first_column(x.layer_norm(None, None, 0.25))))? {
            assert_values(&column, &[0.0; 65_536]);
            assert_values(&gradient, &[1.5, -0.5, -0.5, -0.5].repeat(65_536));
        }
    }

    fn rms_norm_has_its_gradient_in_any_layout(_) {
        let strided = Tensor::from_slice(&[3.0f32, 0.0, 4.0], [3])?.slice_by(0, .., 2)?;
        for x in [strided.contiguous()?.tracked()?, strided.tracked()?] {
            assert_values(x.rms_norm(None, 0.0)?.index(0, 0)?.backward()?.of(&x)?, &[0.181_019_34, -0.135_764_5]);
        }
    }

    fn a_recorded_norm_is_one_kernel(_) {
        for (dtype, centred) in [(DType::F32, true), (DType::Bf16, true), (DType::Bf16, false)] {
            let inputs = [Tensor::ones([64, 768], dtype)?, Tensor::ones([64, 768], dtype)?, Tensor::ones([768], DType::F32)?];
            let step = hotloop::Step::new(|[x, branch, weight]| {
                let sum = x.add(branch)?;
                Ok([if centred { sum.layer_norm(Some(weight), Some(weight), 1e-5)? } else { sum.rms_norm(Some(weight), 1e-5)? }, sum])
            });
            let listing = with_all_passes(step).listing(inputs.each_ref())?;
            assert_eq!(listing.matches(" = ").count(), 1, "{listing}");
        }
    }

    fn a_matmul_applies_gelu_as_its_epilogue(_) {
        let (x, w) = (Tensor::normal([32, 16], 0.0, 1.0)?, Tensor::normal([24, 16], 0.0, 0.5)?);
        let mut step = hotloop::Step::new(|[x, w]| x.linear(w, None)?.gelu_tanh());
        assert!(!step.listing([&x, &w])?.contains("gelu"));
        let expected = Array::of(&x)?.linear(&Array::of(&w)?, None)?.gelu_tanh()?;
        assert_close(&Array::of(&step.run([&x, &w])?)?.values, &expected.values, 1e-5, "gelu");
    }
}
