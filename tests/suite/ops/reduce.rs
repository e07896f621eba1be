//! Sums, means and extremes.

use hotloop::{Axes, Axis, DType, Result, Tensor};

use crate::support::assert_fails;
use crate::support::check::{assert_close, assert_values, both_ways};
use crate::support::reference::Array;

impl Array {
    pub fn sum_over(&self, axes: impl Axes + Copy) -> Result<Array> {
        self.sum_keepdim(axes)?.squeeze(axes)
    }

    pub fn mean_keepdim(&self, axes: impl Axes + Copy) -> Result<Array> {
        self.sum_keepdim(axes)?.div(self.fold(axes, 0.0, |count, _| count + 1.0)?)
    }

    pub fn mean(&self) -> Result<Array> {
        self.mean_keepdim(..)?.reshape([])
    }

    pub fn max_keepdim(&self, axes: impl Axes) -> Result<Array> {
        self.fold(axes, f64::NEG_INFINITY, f64::max)
    }

    pub fn variance_keepdim(&self, axes: impl Axes + Copy) -> Result<Array> {
        self.square()?.mean_keepdim(axes)?.sub(&self.mean_keepdim(axes)?.square()?)
    }

    fn log_sum_exp_over(&self, axes: impl Axes + Copy) -> Result<Array> {
        self.exp()?.sum_over(axes)?.ln()
    }

    fn min_over(&self, axes: impl Axes + Copy) -> Result<Array> {
        self.fold(axes, f64::INFINITY, f64::min)?.squeeze(axes)
    }

    fn argmax(&self, axis: impl Axis + Axes) -> Result<Array> {
        let len = self.size(axis)?;
        let first_largest = |_, at: &dyn Fn(usize) -> f64| {
            (0..len).fold(0, |best, own| if at(own) > at(best) { own } else { best }) as f64
        };
        self.along(axis, 1, first_largest)?.squeeze(axis)
    }

    fn argmin(&self, axis: impl Axis + Axes) -> Result<Array> {
        self.neg()?.argmax(axis)
    }
}

check_op!(sum, [[3, 7], [], [0, 8], [300, 1000]], |x| x.sum());
check_op!(sum_of_rows, [[3, 7], [65_537, 2], [3, 40_000], [3, 0]], |x| x.sum_over(1));
check_op!(sum_of_columns, [[3, 7], [20_000, 8], [40, 2500], [0, 8]], |x| x.sum_over(0));
check_op!(mean_over_two_axes, [[5, 3, 4, 8], [90, 3, 100, 4]], |x| x.mean_keepdim([0, 2]));
check_op!(mean, [[3, 7]], |x| x.mean());
check_op!(max, [[3, 7], [6, 16]], |x| x.max_keepdim(-1));
check_op!(min, [[7, 8]], |x| x.min_over(0));
check_op!(argmax, [[3, 7], [2, 40_000]], |x| x.argmax(1));
check_op!(argmin, [[300, 8]], |x| x.argmin(0));
check_op!(variance, [[3, 5, 8]], |x| x.variance_keepdim([0, -1]));
check_op!(log_sum_exp, [[3, 5, 8]], |x| x.log_sum_exp_over(1));

on_each_device! {
    fn variance_and_log_sum_exp_stand_large_values(_) {
        assert_values(&Tensor::from_slice(&[100_001.0f32, 100_003.0], [2])?.variance()?, &[1.0]);
        let none = f32::NEG_INFINITY;
        let x = Tensor::from_slice(&[200.0, 200.0, none, 1.0, none, none], [3, 2])?.tracked()?;
        let sums = x.log_sum_exp_over(1)?;
        assert_values(&sums, &[200.0 + 2f64.ln(), 1.0, f64::NEG_INFINITY]);
        let slopes = sums.sum()?.backward()?.of(&x)?.clone();
        assert_close(&Array::of(&slopes)?.values, &[0.5, 0.5, 0.0, 1.0, 0.0, 0.0], 1e-4, "slopes");
    }

    fn half_precision_floats_are_summed_in_f32(_) {
        for [sum, mean, softmax] in both_ways([&Tensor::ones([4096], DType::Bf16)?], |[x]| Ok([x.sum()?, x.mean()?, x.softmax(0)?]))? {
            assert_eq!((sum.item::<f32>()?, mean.item::<f32>()?), (4096.0, 1.0));
            assert_eq!(softmax.to_vec::<f32>()?, [1.0 / 4096.0; 4096]);
        }
    }

    fn a_sum_of_two_billion_halves_cancels_exactly(_) {
        let signs = Tensor::from_slice(&[1.0f32, -1.0], [2, 1])?.cast(DType::F16)?;
        assert_eq!(signs.broadcast_to([2, 1 << 30])?.sum()?.item::<f32>()?, 0.0);
        assert_eq!(signs.index(0, 0)?.broadcast_to([1 << 28])?.sum()?.item::<f32>()?, 2f32.powi(28));
    }

    fn extremes_see_nan_and_refuse_empty_axes(_) {
        let x = Tensor::from_slice(&[1.0, f32::NAN, 3.0, f32::NAN], [4])?;
        assert!(x.max()?.item::<f32>()?.is_nan() && x.min()?.item::<f32>()?.is_nan());
        assert_eq!(x.argmax(0)?.item::<i64>()?, 1);
        assert_fails(Tensor::zeros([2, 0], DType::F32)?.max_over(1), &["max: axis 1 of shape [2, 0] is empty"]);
        assert_fails(x.sum_over(1), &["shape [4] has no axis 1"]);
        assert_eq!(Tensor::from_slice(&[200u8, 100], [2])?.sum()?.item::<i64>()?, 300);
    }

    fn rows_that_are_not_aligned_reduce_correctly(_) {
        for start in [0, 1] {
            let norms = |[x]: [&Tensor; 1]| x.slice(0, start..)?.reshape([3, 9])?.square()?.sum_over(1)?.sqrt();
            for norms in both_ways([&Tensor::ones([27 + start], DType::F32)?], norms)? {
                assert_values(&norms, &[3.0; 3]);
            }
        }
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU with 32 GiB"]
fn shapes_past_32_bits_work_on_cuda_alone() {
    crate::support::on_gpu(true, |_| {
        for rows in [65_537, 131_073] {
            let last_row = Tensor::arange(32_768, DType::I64)?.eq(32_767)?.unsqueeze(0)?;
            let x =
                Tensor::zeros([rows, 32_768], DType::Bf16)?.with_slice(0, rows - 1, &last_row)?.add(1.0)?;
            assert_values(&x.index(0, rows - 1)?.slice(0, 32_766..)?, &[1.0, 2.0]);
            assert_values(&x.index(0, 0)?.index(0, 0)?, &[1.0]);
            assert_eq!(x.argmax(1)?.to_vec::<i64>()?, [vec![0; rows - 1], vec![32_767]].concat());
            assert_eq!(x.sum_over(1)?.to_vec::<f32>()?, [vec![32_768.0; rows - 1], vec![32_769.0]].concat());
            assert_eq!(x.softmax(1)?.slice(0, rows - 2..)?.argmax(1)?.to_vec::<i64>()?, [0, 32_767]);
        }
        Ok(())
    });
}
