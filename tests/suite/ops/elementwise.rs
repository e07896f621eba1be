//! Arithmetic, functions of one element, casts and comparisons.

use hotloop::{DType, Result, Tensor, bf16};

use crate::support::assert_fails;
use crate::support::check::assert_values;
use crate::support::reference::Array;

macro_rules! references {
    ($($name:ident($($other:ident)?) = $function:expr;)+) => {
        impl Array {$(
            pub fn $name(&self $(, $other: impl Into<Array>)?) -> Result<Array> {
                references!(@apply self $($other)?, $function)
            }
        )+}
    };
    (@apply $this:ident, $function:expr) => { $this.each($function) };
    (@apply $this:ident $other:ident, $function:expr) => { $this.zip($other, $function) };
}

references! {
    neg() = |x| -x;
    abs() = f64::abs;
    sqrt() = f64::sqrt;
    rsqrt() = |x| 1.0 / x.sqrt();
    recip() = f64::recip;
    exp() = f64::exp;
    ln() = f64::ln;
    ln_1p() = f64::ln_1p;
    floor() = f64::floor;
    softplus() = |x| (1.0 + x.exp()).ln();
    sin() = f64::sin;
    cos() = f64::cos;
    tanh() = f64::tanh;
    sigmoid() = |x| 1.0 / (1.0 + (-x).exp());
    relu() = |x| x.max(0.0);
    pow(other) = f64::powf;
    maximum(other) = f64::max;
    minimum(other) = f64::min;
    eq(other) = |a, b| (a == b).into();
    ne(other) = |a, b| (a != b).into();
    lt(other) = |a, b| (a < b).into();
    le(other) = |a, b| (a <= b).into();
    gt(other) = |a, b| (a > b).into();
    ge(other) = |a, b| (a >= b).into();
}

impl Array {
    pub fn cast(&self, _: DType) -> Result<Array> {
        Ok(self.clone())
    }

    fn prelu(&self, slope: &Array) -> Result<Array> {
        self.relu()?.add(self.minimum(0.0)?.mul(slope)?)
    }

    fn leaky_relu(&self, slope: f64) -> Result<Array> {
        self.prelu(&slope.into())
    }

    fn scaled_add(&self, scale: f64, other: &Array, other_scale: f64) -> Result<Array> {
        self.mul(scale)?.add(other.mul(other_scale)?)
    }

    pub fn clamp(&self, low: f64, high: f64) -> Result<Array> {
        self.each(|x| x.clamp(low, high))
    }

    pub fn select(&self, then: impl Into<Array>, otherwise: impl Into<Array>) -> Result<Array> {
        let chosen = self.zip(then, |test, value| if test != 0.0 { value } else { 0.0 })?;
        chosen.add(self.zip(otherwise, |test, value| if test != 0.0 { 0.0 } else { value })?)
    }
}

check_op!(
    add,
    [([3, 7], [3, 7]), ([5, 1, 8], [6, 8]), ([], [4]), ([0, 8], [8]), ([70, 1000], [1000])],
    |a, b| a.add(b)
);
check_op!(softplus_of_leaky_relu, [[3, 7]], |x| x.leaky_relu(0.25)?.softplus());
check_op!(ln_1p_and_floor, [[3, 7]], |x| x.abs()?.ln_1p()?.add(&x.floor()?));
check_op!(sub, [([4, 8], [4, 1])], |a, b| a.sub(b));
check_op!(mul, [([3, 7], [3, 7]), ([2, 1, 3, 1, 4], [2, 1, 3, 1])], |a, b| a.mul(b));
check_op!(div, [([4, 8], [8])], |a, b| a.div(b));
check_op!(pow, [([3, 7], [7])], |a, b| a.abs()?.pow(b));
check_op!(maximum_and_minimum, [([3, 7], [7])], |a, b| a.maximum(b)?.mul(2.0)?.add(a.minimum(b)?));
check_op!(with_numbers, [[3, 8]], |x| x.mul(3.0)?.sub(0.5)?.div(4.0)?.add(2.0)?.pow(2.0)?.maximum(0.1));
check_op!(neg, [[3, 8]], |x| x.neg());
check_op!(square, [[3, 8]], |x| x.square());
check_op!(sqrt, [[3, 8]], |x| x.abs()?.sqrt());
check_op!(rsqrt, [[3, 8]], |x| x.abs()?.rsqrt());
check_op!(recip, [[3, 8]], |x| x.recip());
check_op!(exp, [[3, 8]], |x| x.exp());
check_op!(ln, [[3, 8]], |x| x.abs()?.ln());
check_op!(sin, [[3, 8]], |x| x.sin());
check_op!(cos, [[3, 8]], |x| x.cos());
check_op!(tanh, [[3, 8]], |x| x.tanh());
check_op!(sigmoid, [[3, 8]], |x| x.sigmoid());
check_op!(relu, [[3, 8], [], [37, 1001]], |x| x.relu());
check_op!(prelu, [([5, 3, 4], [3, 1])], |x, slope| x.prelu(slope));
check_op!(scaled_add, [([3, 8], [8])], |a, b| a.scaled_add(0.5, b, -3.0));
check_op!(clamp, [[3, 8]], |x| x.clamp(-0.7, 1.1));
check_op!(cast, [[3, 8]], |x| x.cast(DType::Bf16)?.cast(DType::F16)?.cast(DType::F32));
check_op!(select, [([3, 8], [8])], |a, b| a.gt(0.1)?.select(a, b)?.add(a.lt(0.1)?.select(1.0, b)?));
check_op!(compare, [([9, 8], [8])], |a, b| a.le(b)?.ne(a.ge(0.5)?)?.eq(a.gt(b)?));

on_each_device! {
    fn softplus_never_overflows_and_sizes_are_numbers(_) {
        let x = Tensor::from_slice(&[-200.0f32, 0.0, 200.0], [3])?;
        assert_eq!(x.softplus()?.slice_by(0, .., 2)?.to_vec::<f32>()?, [0.0, 200.0]);
        assert_values(&x.add(x.len())?.mul(2u64)?, &[-394.0, 6.0, 406.0]);
    }

    fn a_repeated_operand_stays_in_step_over_many_blocks(_) {
        for [rows, tall, wide] in [[5000, 1, 7], [100, 31, 12], [70, 1, 512], [70, 1, 513]] {
            let pattern = Tensor::arange(tall * wide, DType::F32)?.reshape([wide, tall])?.t()?;
            let sum = Tensor::zeros([rows, tall, wide], DType::F32)?.add(&pattern)?;
            let expected = (0..sum.len()).map(|index| (index % wide * tall + index / wide % tall) as f32);
            assert!(sum.to_vec::<f32>()? == Vec::from_iter(expected), "{:?}", sum.shape());
        }
    }

    fn types_promote_by_the_table(_) {
        use DType::*;
        let of = |dtype| Tensor::ones([2], dtype);
        for (a, b, expected) in [(Bf16, F32, F32), (Bf16, F16, F32), (I64, Bf16, Bf16), (U8, I8, I32), (I32, I64, I64), (Bool, U8, U8)] {
            assert_eq!(of(a)?.add(of(b)?)?.dtype(), expected);
            assert_values(&of(b)?.add(of(a)?)?, &[2.0, 2.0]);
        }
        assert_eq!((of(Bf16)?.mul(2.0)?.dtype(), of(U8)?.mul(2)?.dtype()), (Bf16, U8));
        assert_eq!((of(U8)?.mul(2.0)?.dtype(), of(I64)?.div(2)?.dtype()), (F32, F32));
    }

    fn two_bf16_parts_keep_sixteen_bits(_) {
        let x = Tensor::normal([40, 33], 0.0, 1e3)?.t()?.tracked()?;
        let [high, low] = x.high_and_low(DType::Bf16)?;
        assert_eq!(high.to_vec::<f32>()?, x.cast(DType::Bf16)?.to_vec::<f32>()?);
        let sum = high.cast(DType::F32)?.add(low)?;
        for (found, expected) in sum.to_vec::<f32>()?.into_iter().zip(x.to_vec::<f32>()?) {
            assert!((found - expected).abs() <= expected.abs() / 65536.0, "{found} is not {expected}");
        }
        assert_eq!(sum.sum()?.backward()?.of(&x)?.to_vec::<f32>()?, [1.0; 40 * 33]);
        let [high, low] = Tensor::from_slice(&[f32::MIN, f32::INFINITY, 257.0], [3])?.high_and_low(DType::Bf16)?;
        assert_eq!([high.to_vec::<f32>()?, low.to_vec()?], [[-f32::INFINITY, f32::INFINITY, 256.0], [0.0, 0.0, 1.0]]);
    }

    fn integers_are_exact_and_casts_are_defined(_) {
        let large = Tensor::from_slice(&[(1i64 << 53) + 1, -5], [2])?;
        assert_eq!(large.add(2)?.mul(3)?.abs()?.to_vec::<i64>()?, [3 * ((1 << 53) + 3), 9]);
        let floats = Tensor::from_slice(&[2.9f32, -2.9, f32::NAN, 300.0, 0.0], [5])?;
        assert_eq!(floats.to_vec::<i64>()?, [2, -2, 0, 300, 0]);
        assert_eq!(floats.to_vec::<u8>()?, [2, 254, 0, 44, 0]);
        assert_eq!(floats.to_vec::<i8>()?, [2, -2, 0, 44, 0]);
        assert_eq!(floats.to_vec::<bool>()?, [true, true, true, true, false]);
        // Both lie halfway between two bf16 values, and go to the even one.
        let ties = Tensor::from_slice(&[257i32, 259], [2])?;
        assert_eq!(ties.to_vec::<bf16>()?, [256.0, 260.0].map(bf16::from_f32));
        assert!(floats.relu()?.to_vec::<f32>()?[2].is_nan());
    }

    fn one_line_can_run_with_other_constants_shapes_and_layouts(device) {
        let mut host = hotloop::hl::HostBuffer::from_bytes(device, &[1, 2, 3, 4])?;
        let x = Tensor::from_host(&mut host, DType::U8, [2, 2])?;
        let cases = [(x.clone(), 2), (x.clone(), 3), (x.t()?, 3), (x.slice(0, 1..)?, 3), (x.slice(0, ..1)?, 3), (x, 2)];
        let products = cases.iter().map(|(x, factor)| x.mul(*factor)?.to_vec::<u8>()).collect::<Result<Vec<_>>>()?;
        assert_eq!(products, [&[2, 4, 6, 8][..], &[3, 6, 9, 12], &[3, 9, 6, 12], &[9, 12], &[3, 6], &[2, 4, 6, 8]]);
    }

    fn display_shows_the_elements_or_their_ends(_) {
        let matrix = Tensor::from_slice(&[1.0f32, -2.5, 3e-7, 40.0], [2, 2])?;
        assert_eq!(format!("{matrix:.1}"), "[[   1.0,   -2.5],\n [3.0e-7,   40.0]]");
        assert_eq!(Tensor::arange(2000, DType::I32)?.to_string(), "[   0,    1,    2, ..., 1997, 1998, 1999]");
        assert_eq!(format!("{} {}", matrix.max()?.gt(0)?, Tensor::zeros([0, 2], DType::F32)?), "true []");
    }

    fn errors_name_the_operation_the_shapes_the_device_and_the_line(device) {
        let (a, b) = (Tensor::zeros([2, 3], DType::F32)?, Tensor::zeros([4], DType::F32)?);
        let (result, line) = (a.add(&b), line!());
        assert_fails(result, &[&format!("add: cannot broadcast [2, 3] with [4] ({device}, {}:{line})", file!())]);
        assert_fails(a.add(a.to_device(crate::support::fresh_cpu())?), &["different devices"]);
        assert_fails(Tensor::zeros([1 << 40, 1 << 40], DType::F32), &["too large"]);
        assert_fails(Tensor::from_slice(&[1.0f32], [2]), &["shape [2] has 2 elements, not 1"]);
    }
}
