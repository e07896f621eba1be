//! Operations that are made of other ones. The Python package also checks most of them on PyTorch's samples.

use hotloop::{
    BatchNorm1d, BatchNorm3d, ConvNdOptions, CrossEntropy, DType, Params, PoolOptions, Precision, Resize,
    Result, Tensor,
};

use crate::support::assert_fails;
use crate::support::check::{assert_close, assert_values, with_slope};
use crate::support::reference::{Array, Numbers};

impl Array {
    fn atan(&self) -> Result<Array> {
        self.each(f64::atan)
    }

    fn exp_m1(&self) -> Result<Array> {
        self.each(f64::exp_m1)
    }

    fn prod_keepdim(&self, axis: usize) -> Result<Array> {
        self.fold(axis, 1.0, |product, x| product * x)
    }

    fn vector_norm_keepdim(&self, order: f64, axis: usize) -> Result<Array> {
        self.fold(axis, 0.0, |sum, x| sum + x.abs().powf(order))?.each(|sum| sum.powf(1.0 / order))
    }

    fn windowed(&self, axis: usize, len: usize, combine: fn(Vec<f64>) -> f64) -> Result<Array> {
        let old = self.size(axis)?;
        self.along(axis, len, |new, at| {
            combine((new * old / len..((new + 1) * old).div_ceil(len)).map(at).collect())
        })
    }

    fn adaptive_avg_pool(&self, axis: usize, len: usize) -> Result<Array> {
        self.windowed(axis, len, |window| window.iter().sum::<f64>() / window.len() as f64)
    }

    fn adaptive_max_pool(&self, axis: usize, len: usize) -> Result<Array> {
        self.windowed(axis, len, |window| window.into_iter().fold(f64::NEG_INFINITY, f64::max))
    }

    fn pad_reflect(&self, axis: usize, [before, after]: [usize; 2]) -> Result<Array> {
        let last = self.size(axis)? - 1;
        self.along(axis, before + last + 1 + after, |new, at| at(last - last.abs_diff(new.abs_diff(before))))
    }

    fn pad_replicate(&self, axis: usize, [before, after]: [usize; 2]) -> Result<Array> {
        let last = self.size(axis)? - 1;
        self.along(axis, before + last + 1 + after, |new, at| at(new.saturating_sub(before).min(last)))
    }

    fn split(&self, axis: usize, sizes: &[usize]) -> Result<Vec<Array>> {
        let start = |part: usize| sizes[..part].iter().sum::<usize>();
        (0..sizes.len()).map(|part| self.along(axis, sizes[part], |new, at| at(start(part) + new))).collect()
    }
}

check_op!(atan, [[3, 70]], |x| x.mul(3.0)?.atan());
check_op!(exp_m1, [[3, 70]], |x| x.exp_m1());
check_op!(prod, [[3, 5], [2, 1], [2, 0]], |x| x.prod_keepdim(1));
check_op!(length, [[3, 7]], |x| x.vector_norm_keepdim(2.0, 1));
check_op!(cubic_norm, [[3, 7]], |x| x.vector_norm_keepdim(3.0, 0));
check_op!(adaptive_avg_pool, [[2, 7, 3], [2, 6, 3], [1, 2, 1]], |x| x.adaptive_avg_pool(1, 3));
check_op!(adaptive_max_pool, [[2, 7, 3], [2, 6, 3], [1, 2, 1]], |x| x.adaptive_max_pool(1, 3));
check_op!(pad_reflect, [[2, 4, 3]], |x| x.pad_reflect(1, [3, 2]));
check_op!(pad_replicate, [[2, 4, 3]], |x| x.pad_replicate(1, [0, 5]));
check_op!(split, [[2, 6]], |x| Ok(x.split(1, &[1, 0, 3, 2])?.remove(2)));

fn floats(values: &[f32], shape: &[usize]) -> Result<Tensor> {
    Tensor::from_slice(values, shape)
}

on_each_device! {
    fn inverse_functions_keep_their_digits(_) {
        let points = [-1.0, -0.9999999, -0.7, -1e-20, 0.0, 1e-4, 0.3, 0.99999, 1.0f32];
        let (x, wide) = (floats(&points, &[9])?, floats(&[f32::NEG_INFINITY, -1e30, -1.0001, 1e-30, 0.41, 70.0], &[6])?);
        let cases =
            [(x.asin()?, &x, f64::asin as fn(_) -> _), (x.acos()?, &x, f64::acos), (wide.atan()?, &wide, f64::atan), (x.exp_m1()?, &x, f64::exp_m1)];
        for (found, input, exact) in cases {
            for (found, expected) in Array::of(&found)?.values.iter().zip(Array::of(input)?.each(exact)?.values) {
                assert!((found - expected).abs() <= 1e-6 * expected.abs(), "{found} is not {expected}");
            }
        }
        assert!(floats(&[1.5], &[])?.asin()?.item::<f32>()?.is_nan());
    }

    fn zeros_have_the_right_gradients(_) {
        assert_values(&with_slope(&floats(&[2.0, 0.0, 3.0], &[3])?, Tensor::prod)?[1], &[0.0, 6.0, 0.0]);
        let rows = floats(&[0.0, 0.0, 3.0, -4.0], &[2, 2])?;
        assert_values(&with_slope(&rows, |x| x.vector_norm_keepdim(2.0, 1))?[1], &[0.0, 0.0, 0.6, -0.8]);
    }

    fn the_paddings_row_gets_no_gradient(_) {
        let (table, ids) = (floats(&[1.0, 2.0, 3.0], &[3, 1])?, Tensor::from_slice(&[2i64, 1, 2], [3])?);
        let [rows, gradient] = with_slope(&table, |table| table.embedding(&ids, Some(1)))?;
        assert_values(&rows, &[3.0, 2.0, 3.0]);
        assert_values(&gradient, &[0.0, 0.0, 2.0]);
    }

    fn class_weights_weigh_the_mean_and_the_part(_) {
        let (logits, weights) = (floats(&[1.0, 3.0], &[2])?.ln()?.broadcast_to([3, 2])?.tracked()?, floats(&[0.5, 2.0], &[2])?);
        let loss = CrossEntropy::new().ignore(-1).weighted_mean(&logits, &Tensor::from_slice(&[0i64, -1, 1], [3])?, &weights)?;
        assert_values(&loss, &[-(0.5 * 0.25f64.ln() + 2.0 * 0.75f64.ln()) / 2.5]);
        assert_values(&loss.backward()?.weight()?, &[2.5]);
    }

    fn ceil_mode_keeps_the_last_pixels(_) {
        let (x, window) = (floats(&[-1.0, -2.0, -3.0, -4.0], &[1, 1, 1, 4])?, PoolOptions::new([1, 3]).stride([1, 2]).ceil_mode(true));
        assert_values(&x.max_pool2d(window)?, &[-1.0, -3.0]);
        assert_values(&x.avg_pool2d(window)?, &[-2.0, -3.5]);
        assert_values(&x.avg_pool2d(window.padding([0, 1]))?, &[-1.0, -3.0, -2.0]);
        assert_values(&x.avg_pool2d(window.padding([0, 1]).count_padding(false))?, &[-1.5, -3.0, -4.0]);
    }

    fn convolutions_over_one_and_three_axes(_) {
        let (x, weight) = (floats(&[1.0, 2.0, 3.0, 4.0], &[1, 1, 4])?, floats(&[10.0, 1.0], &[1, 1, 2])?);
        assert_values(&x.conv1d(&weight, None, ConvNdOptions::new().padding([1]).dilation([2]))?, &[2.0, 13.0, 24.0, 30.0]);
        let options = ConvNdOptions::new().padding([1, 0, 0]).stride([2, 1, 1]);
        assert_values(&x.reshape([1, 1, 4, 1, 1])?.conv3d(&weight.reshape([1, 1, 2, 1, 1])?, None, options)?, &[1.0, 23.0, 40.0]);
    }

    fn batch_norm_over_one_and_three_axes(_) {
        let (params, x) = (Params::new(Precision::F32), floats(&[1.0, 3.0, 10.0, 30.0], &[1, 2, 2])?);
        let line = BatchNorm1d::new(params.at("line"), 2)?.epsilon(0.0).momentum(1.0);
        assert_values(&line.forward(&x)?, &[-1.0, 1.0, -1.0, 1.0]);
        assert_values(&params.buffers()[1].1.get()?, &[2.0, 200.0]);
        assert_values(&line.forward(&x.squeeze(0)?)?, &[-1.0, -1.0, 1.0, 1.0]);
        let volume = BatchNorm3d::new(params.at("volume"), 2)?.epsilon(0.0);
        assert_values(&volume.forward(&x.reshape([1, 2, 2, 1, 1])?)?, &[-1.0, 1.0, -1.0, 1.0]);
        assert_fails(volume.forward(&x), &["3 more axes, found shape [1, 2, 2]"]);
    }

    fn einsum_is_the_sum_that_it_spells(_) {
        let mut numbers = Numbers(7);
        let [a, b, c] = [&[2, 3, 4, 2][..], &[5, 2, 4], &[5, 3]].map(|shape| numbers.array(shape));
        let terms = Array::from_fn(&[3, 2, 4, 2, 5], |index| {
            let &[i, n, k, s, j] = index else { unreachable!() };
            a.at(&[n, i, k, s]) * b.at(&[j, n, k]) * c.at(&[j, i])
        });
        let [a, b, c] = [a.tensor(DType::F32)?, b.tensor(DType::F32)?, c.tensor(DType::F32)?];
        let found = Tensor::einsum("niks, jnk, ji -> in", &[&a, &b, &c])?;
        assert_eq!(found.shape(), [3, 2]);
        assert_close(&Array::of(&found)?.values, &terms.sum_keepdim([2, 3, 4])?.values, 1e-5, "einsum");
    }

    fn bad_arguments_are_named(_) {
        let x = Tensor::ones([1, 1, 2, 3], DType::F32)?;
        for (equation, cause) in [("abcd", "no \"->\""), ("abc->a", "does not fit"), ("aacd->c", "different"), ("abcd->e", "new letter")] {
            assert_fails(Tensor::einsum(equation, &[&x]), &["einsum", cause]);
        }
        assert_fails(x.resize(2, 0, Resize::CUBIC), &["resize", "0 positions"]);
        assert_fails(x.resize(2, 4, Resize::LINEAR.scale(f64::NAN)), &["the scale is NaN"]);
        assert_fails(x.pad_reflect(2, [2, 0]), &["2 positions cannot mirror 2"]);
        assert_fails(x.split(3, &[1, 1]), &["cannot be cut into [1, 1]"]);
        assert_fails(x.conv1d(&x, None, ConvNdOptions::new()), &["conv1d", "3 axes"]);
        assert_fails(x.max_pool2d(PoolOptions::new(2).stride(0).ceil_mode(true)), &["stride [0, 0]"]);
    }
}
