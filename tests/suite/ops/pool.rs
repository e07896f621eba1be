//! Pooling.

use hotloop::{DType, PoolOptions, Result, Tensor};

use crate::support::assert_fails;
use crate::support::check::assert_values;
use crate::support::reference::Array;

/// Size, stride and padding.
type Window = [[usize; 2]; 3];

const HALVING: Window = [[2, 2], [2, 2], [0, 0]];
const OVERLAPPING: Window = [[3, 3], [2, 2], [1, 1]];
/// Leaves gaps across, and has too many taps to unroll.
const UNEVEN: Window = [[5, 2], [1, 3], [2, 0]];

trait Pooled: Sized {
    fn pooled(&self, max: bool, window: Window) -> Result<Self>;
}

impl Pooled for Tensor {
    fn pooled(&self, max: bool, [size, stride, padding]: Window) -> Result<Tensor> {
        let window = PoolOptions::new(size).stride(stride).padding(padding);
        if max { self.max_pool2d(window) } else { self.avg_pool2d(window) }
    }
}

impl Pooled for Array {
    fn pooled(&self, max: bool, [size, stride, padding]: Window) -> Result<Array> {
        let x = self.shape();
        let places = |a: usize| (x[2 + a] + 2 * padding[a] - size[a]) / stride[a] + 1;
        Ok(Array::from_fn(&[x[0], x[1], places(0), places(1)], |out| {
            let span = |a: usize| {
                let start = out[2 + a] * stride[a];
                start.saturating_sub(padding[a])..x[2 + a].min(start + size[a] - padding[a])
            };
            let values =
                span(0).flat_map(|row| span(1).map(move |column| self.at(&[out[0], out[1], row, column])));
            if !max {
                return values.sum::<f64>() / (size[0] * size[1]) as f64;
            }
            // The small steps that measure slopes must not decide a tie.
            values.reduce(|best, value| if value > best + 1e-4 { value } else { best }).unwrap()
        }))
    }
}

impl Array {
    fn global_avg_pool2d(&self) -> Result<Array> {
        self.mean_keepdim([2, 3])?.squeeze([2, 3])
    }

    fn global_max_pool2d(&self) -> Result<Array> {
        self.max_keepdim([2, 3])?.squeeze([2, 3])
    }
}

check_op!(max_halving, [[3, 16, 7, 6], [0, 3, 4, 4]], |x| x.pooled(true, HALVING));
check_op!(max_overlapping, [[2, 6, 19, 8]], |x| x.pooled(true, OVERLAPPING));
check_op!(max_uneven, [[2, 3, 18, 9]], |x| x.pooled(true, UNEVEN));
check_op!(mean_overlapping, [[2, 8, 19, 8], [2, 0, 4, 4]], |x| x.pooled(false, OVERLAPPING));
check_op!(mean_uneven, [[2, 3, 18, 9]], |x| x.pooled(false, UNEVEN));
check_op!(global_mean, [[3, 8, 5, 4], [0, 2, 1, 1]], |x| x.global_avg_pool2d());
check_op!(global_max, [[2, 3, 3, 2]], |x| x.global_max_pool2d());

on_each_device! {
    fn the_first_maximum_gets_the_gradient_and_padding_never_wins(_) {
        for value in [-1.0, f32::NEG_INFINITY] {
            let x = Tensor::from_slice(&[value; 4], [1, 1, 2, 2])?.tracked()?;
            let y = x.max_pool2d(PoolOptions::new(3).padding(1))?;
            assert_eq!(y.to_vec::<f32>()?, [value]);
            assert_values(y.sum()?.backward()?.of(&x)?, &[1.0, 0.0, 0.0, 0.0]);
        }
    }

    fn a_nan_wins_the_maximum(_) {
        let x = Tensor::from_slice(&[1.0, f32::NAN, 3.0, 2.0], [1, 1, 2, 2])?;
        assert!(x.max_pool2d(2)?.item::<f32>()?.is_nan());
    }

    fn windows_that_do_not_fit_are_errors(_) {
        let x = Tensor::ones([1, 2, 3, 3], DType::F32)?;
        assert_fails(x.max_pool2d(4), &["max_pool2d", "spans [4, 4]", "pool.rs"]);
        assert_fails(x.avg_pool2d(0), &["avg_pool2d", "kernel size is [0, 0]"]);
        assert_fails(x.max_pool2d(PoolOptions::new(2).padding(2)), &["more than half"]);
        assert_fails(x.max_pool2d(PoolOptions::new(300).padding(150)), &["65536"]);
        assert_fails(x.slice(2, ..0)?.max_pool2d(PoolOptions::new(2).padding(1)), &["no pixels"]);
        assert_fails(x.flatten(2)?.global_avg_pool2d(), &["global_avg_pool2d", "[1, 2, 9]"]);
        assert_fails(x.cast(DType::U8)?.max_pool2d(2), &["needs floats"]);
    }
}
