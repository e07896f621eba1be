//! Convolution.

use hotloop::{ConvOptions, DType, Device, Result, Tensor};

use crate::support::assert_fails;
use crate::support::check::{assert_close, assert_same_bits, assert_values};
use crate::support::reference::{Array, Numbers};

/// Stride, padding and dilation.
type Moves = [[usize; 2]; 3];

const PLAIN: Moves = [[1, 1], [0, 0], [1, 1]];
const PADDED: Moves = [[1, 1], [1, 1], [1, 1]];
const HALVING: Moves = [[2, 2], [1, 1], [1, 1]];
const UNEVEN: Moves = [[2, 3], [3, 1], [2, 1]];

/// The number of groups follows from the shapes.
trait Convolve: Sized {
    fn convolve(&self, weight: &Self, bias: Option<&Self>, moves: Moves) -> Result<Self>;

    /// The transpose, in two groups and with one more row.
    fn spread(&self, weight: &Self, bias: &Self, moves: Moves) -> Result<Self>;
}

impl Convolve for Tensor {
    fn spread(&self, weight: &Tensor, bias: &Tensor, [stride, padding, dilation]: Moves) -> Result<Tensor> {
        let options = ConvOptions::new().stride(stride).padding(padding).dilation(dilation);
        self.conv_transpose2d(weight, Some(bias), options.groups(2).output_padding([1, 0]))
    }

    fn convolve(
        &self,
        weight: &Tensor,
        bias: Option<&Tensor>,
        [stride, padding, dilation]: Moves,
    ) -> Result<Tensor> {
        let groups = self.shape()[1].checked_div(weight.shape()[1]).unwrap_or(1);
        self.conv2d(
            weight,
            bias,
            ConvOptions::new().stride(stride).padding(padding).dilation(dilation).groups(groups),
        )
    }
}

impl Convolve for Array {
    fn spread(&self, weight: &Array, bias: &Array, [stride, padding, dilation]: Moves) -> Result<Array> {
        let (x, w) = (self.shape(), weight.shape());
        let size = |a: usize| (x[2 + a] - 1) * stride[a] + (w[2 + a] - 1) * dilation[a] + 1 - 2 * padding[a];
        Ok(Array::from_fn(&[x[0], 2 * w[1], size(0) + 1, size(1)], |out| {
            let terms = Array::from_fn(&[x[1] / 2, x[2], x[3], w[2], w[3]], |at| {
                let lands =
                    |a: usize| at[1 + a] * stride[a] + at[3 + a] * dilation[a] == out[2 + a] + padding[a];
                let channel = out[1] / w[1] * (x[1] / 2) + at[0];
                let factor = if lands(0) && lands(1) {
                    weight.at(&[channel, out[1] % w[1], at[3], at[4]])
                } else {
                    0.0
                };
                self.at(&[out[0], channel, at[1], at[2]]) * factor
            });
            bias.values[out[1]] + terms.values.iter().sum::<f64>()
        }))
    }

    fn convolve(
        &self,
        weight: &Array,
        bias: Option<&Array>,
        [stride, padding, dilation]: Moves,
    ) -> Result<Array> {
        let (x, w) = (self.shape(), weight.shape());
        let size = |a: usize| (x[2 + a] + 2 * padding[a] - (w[2 + a] - 1) * dilation[a] - 1) / stride[a] + 1;
        Ok(Array::from_fn(&[x[0], w[0], size(0), size(1)], |out| {
            let source = |a: usize, tap: usize| {
                (out[2 + a] * stride[a] + tap * dilation[a])
                    .checked_sub(padding[a])
                    .filter(|&at| at < x[2 + a])
            };
            let mut sum = bias.map_or(0.0, |bias| bias.values[out[1]]);
            for (row, column) in (0..w[2] * w[3]).map(|tap| (tap / w[3], tap % w[3])) {
                let Some((down, across)) = source(0, row).zip(source(1, column)) else { continue };
                for channel in 0..w[1] {
                    let group = out[1] / (w[0] / (x[1] / w[1]));
                    sum += self.at(&[out[0], group * w[1] + channel, down, across])
                        * weight.at(&[out[1], channel, row, column]);
                }
            }
            sum
        }))
    }
}

check_op!(
    padded,
    [
        ([3, 8, 6, 5], [16, 8, 3, 3]),
        ([2, 1, 19, 7], [24, 1, 3, 3]),
        ([0, 3, 4, 4], [2, 3, 3, 3]),
        ([2, 0, 3, 3], [2, 0, 2, 2])
    ],
    |x, w| x.convolve(w, None, PADDED)
);
check_op!(pointwise, [([2, 6, 3, 5], [10, 3, 1, 1])], |x, w| x.convolve(w, None, PLAIN));
check_op!(patches, [([2, 3, 9, 7], [5, 3, 4, 2], [5]), ([1, 1, 4, 2], [8, 1, 4, 2], [8])], |x, w, b| x
    .convolve(w, Some(b), [[4, 2], [0, 0], [1, 1]]));
check_op!(patches_with_channels_last, [([2, 4, 7, 3], [5, 3, 2, 2])], |x, w| x
    .permute([0, 3, 1, 2])?
    .convolve(w, None, [[2, 2], [0, 0], [1, 1]]));
check_op!(
    depthwise_halving,
    [([2, 5, 18, 5], [5, 1, 3, 3]), ([3, 12, 9, 22], [12, 1, 5, 5]), ([1, 70, 7, 8], [70, 1, 7, 2])],
    |x, w| x.convolve(w, None, HALVING)
);
check_op!(depthwise_3x3, [([2, 36, 11, 13], [36, 1, 3, 3]), ([5, 2, 1, 1], [2, 1, 3, 3])], |x, w| x
    .convolve(w, None, PADDED));
check_op!(
    depthwise_7x7,
    [([1, 67, 23, 16], [67, 1, 7, 7]), ([3, 8, 7, 7], [8, 1, 7, 7]), ([2, 3, 2, 3], [3, 1, 7, 7])],
    |x, w| x.convolve(w, None, [[1, 1], [3, 3], [1, 1]])
);
check_op!(depthwise_unpadded, [([2, 6, 9, 17], [6, 1, 5, 5]), ([2, 4, 3, 40], [4, 1, 1, 9])], |x, w| x
    .convolve(w, None, PLAIN));
check_op!(depthwise_dilated, [([2, 4, 17, 11], [4, 1, 3, 2]), ([1, 6, 8, 7], [6, 1, 4, 5])], |x, w| x
    .convolve(w, None, UNEVEN));
// The stride leaves out pixels between the windows and after the last.
check_op!(depthwise_with_gaps, [([2, 4, 13, 12], [4, 1, 2, 2])], |x, w| x.convolve(
    w,
    None,
    [[4, 3], [0, 1], [1, 1]]
));
check_op!(
    stem_halving,
    [([2, 3, 21, 18], [64, 3, 7, 7]), ([3, 3, 9, 11], [24, 3, 3, 3]), ([1, 7, 5, 6], [88, 7, 5, 5])],
    |x, w| x.convolve(w, None, HALVING)
);
check_op!(stem_dilated, [([2, 2, 17, 9], [16, 2, 3, 2]), ([1, 1, 9, 30], [96, 1, 2, 15])], |x, w| x
    .convolve(w, None, UNEVEN));
check_op!(whole_panels, [([1, 64, 15, 7], [64, 64, 3, 3])], |x, w| x.convolve(w, None, PADDED));
check_op!(
    strided_dilated_and_grouped,
    [([2, 3, 17, 9], [5, 3, 3, 2], [5]), ([1, 8, 4, 7], [12, 4, 2, 5], [12])],
    |x, w, b| x.convolve(w, Some(b), UNEVEN)
);
check_op!(transposed, [([2, 4, 4, 3], [4, 3, 3, 2], [6]), ([0, 2, 3, 3], [2, 1, 3, 2], [2])], |x, w, b| x
    .spread(w, b, UNEVEN));

/// Sums of small integers are exact in any order, so each element must be the CPU's, which is checked above. The sizes
/// give a GPU's threads several turns each.
mod exactly_as_on_a_cpu {
    use super::*;
    use crate::support::{Outcome, on_gpu};

    fn check(gpu: Device, images: [usize; 4], filters: [usize; 4], moves: Moves) -> Outcome {
        let integers = |shape: &[usize]| Tensor::normal(shape, 0.0, 1.5)?.cast(DType::I32);
        let (x, w) = (integers(&images)?, integers(&filters)?);
        let slope = integers(x.convolve(&w.cast(DType::Bf16)?, None, moves)?.shape())?;
        let run = |device, dtype| -> Result<Vec<Tensor>> {
            let [x, w, slope] = [&x, &w, &slope].map(|own| own.to_device(device)?.cast(dtype));
            let (x, w) = (x?.tracked()?, w?.tracked()?);
            let y = x.convolve(&w, None, moves)?;
            let gradients = y.cast(DType::F32)?.mul(slope?)?.sum()?.backward()?;
            // Adding zero gives a zero one sign.
            [&y, gradients.of(&x)?, gradients.of(&w)?]
                .iter()
                .map(|own| own.cast(DType::Bf16)?.add(0.0))
                .collect()
        };
        assert_same_bits(&run(gpu, DType::Bf16)?, &run(Device::Cpu(0), DType::F32)?, "y, dx and dw");
        Ok(())
    }

    macro_rules! cases {
        ($($name:ident: $images:expr, $filters:expr, $stride:expr, $padding:expr;)+) => {$(
            #[test]
            #[ignore = "needs an NVIDIA GPU"]
            fn $name() {
                on_gpu(false, |gpu| check(gpu, $images, $filters, [[$stride; 2], $padding, [1; 2]]));
            }
        )+};
    }

    cases! {
        cuda_depthwise_on_many_images: [900, 128, 2, 9], [128, 1, 2, 3], 1, [1, 1];
        cuda_depthwise_in_bands: [3, 96, 56, 56], [96, 1, 7, 7], 1, [3, 3];
        cuda_depthwise_halving: [3, 144, 57, 55], [144, 1, 5, 5], 2, [2, 2];
        cuda_stem_3x3: [40, 3, 47, 45], [72, 3, 3, 3], 1, [1, 1];
        cuda_stem_7x7: [20, 3, 129, 131], [64, 3, 7, 7], 2, [3, 3];
        cuda_one_panel: [120, 64, 31, 30], [64, 64, 3, 3], 1, [1, 1];
        cuda_two_panels: [67, 128, 32, 15], [128, 128, 3, 3], 1, [1, 1];
        cuda_panels_padded_across: [9, 64, 32, 22], [128, 64, 3, 3], 1, [0, 2];
        cuda_panels_padded_down: [9, 128, 28, 25], [64, 128, 3, 3], 1, [2, 0];
        cuda_panels_of_small_images: [150, 192, 8, 7], [128, 192, 3, 3], 1, [1, 1];
    }
}

on_each_device! {
    // Large enough for many tasks on a CPU and many blocks on a GPU. A convolution is linear in each operand,
    // so each gradient's product with its operand is the loss.
    fn large_convolutions_are_right_and_repeat(_) {
        for (images, filters, moves) in [
            ([9, 1, 28, 28], [32, 1, 3, 3], PADDED),
            ([33, 16, 10, 9], [24, 16, 3, 3], PADDED),
            ([2, 3, 45, 41], [8, 3, 7, 7], HALVING),
            ([3, 40, 33, 29], [40, 1, 3, 3], PADDED),
            ([3, 18, 11, 9], [34, 9, 3, 2], [[1, 1], [1, 2], [2, 3]]),
            ([2, 9, 14, 12], [10, 9, 2, 3], UNEVEN),
            ([2, 8, 5, 4], [8, 8, 1, 2], [[1, 1], [2, 1], [1, 1]]),
        ] {
            let mut numbers = Numbers(1);
            let (x, w) = (numbers.array(&images), numbers.array(&filters));
            let expected = x.convolve(&w, None, moves)?;
            let loss = expected.square()?.sum()?.values;
            for (dtype, tolerance) in [(DType::F32, 1e-5), (DType::Bf16, 1e-2)] {
                let run = || -> Result<[Array; 3]> {
                    let (x, w) = (x.tensor(dtype)?.tracked()?, w.tensor(dtype)?.tracked()?);
                    let y = x.convolve(&w, None, moves)?;
                    let gradients = y.mul(expected.tensor(DType::F32)?)?.sum()?.backward()?;
                    Ok([Array::of(&y)?, Array::of(gradients.of(&x)?)?, Array::of(gradients.of(&w)?)?])
                };
                let ([y, dx, dw], again) = (run()?, run()?);
                let context = format!("{images:?} as {dtype}");
                assert_close(&y.values, &expected.values, tolerance, &context);
                assert_close(&dx.mul(&x)?.sum()?.values, &loss, tolerance / 5.0, &context);
                assert_close(&dw.mul(&w)?.sum()?.values, &loss, tolerance / 5.0, &context);
                assert!([y, dx, dw].iter().zip(again).all(|(a, b)| a.values == b.values), "{context}");
            }
        }
    }

    fn f32_keeps_the_bits_that_tf32_drops(_) {
        let value = 1.0 + 2f64.powi(-12);
        let x = Tensor::ones([8, 64, 16, 16], DType::F32)?.mul(value)?;
        let y = x.conv2d(&Tensor::ones([64, 64, 3, 3], DType::F32)?, None, ConvOptions::new())?;
        assert_values(&Tensor::stack(&[y.min()?, y.max()?], 0)?, &[576.0 * value; 2]);
    }

    fn operands_that_do_not_fit_are_errors(_) {
        let (x, w) = (Tensor::ones([1, 4, 5, 5], DType::F32)?, Tensor::ones([6, 4, 3, 3], DType::F32)?);
        let plain = ConvOptions::new();
        assert_fails(x.conv2d(&w, None, plain.groups(2)), &["conv2d", "[1, 4, 5, 5]", "[6, 4, 3, 3]", "conv.rs"]);
        assert_fails(x.conv2d(&w, None, plain.groups(4)), &["6 output channels", "4 groups"]);
        assert_fails(x.conv2d(&w, None, plain.groups(0)), &["0 groups"]);
        assert_fails(x.conv2d(&w, None, plain.stride([1, 0])), &["stride is [1, 0]"]);
        assert_fails(x.conv2d(&w, None, plain.padding(usize::MAX)), &["padding"]);
        assert_fails(x.conv2d(&w, None, plain.padding(i32::MAX as usize)), &["too large"]);
        assert_fails(x.conv2d(&w, None, plain.dilation(3)), &["spans [7, 7]", "[5, 5]"]);
        assert_fails(x.conv2d(&w, Some(&x), plain), &["bias"]);
        assert_fails(x.squeeze(0)?.conv2d(&w, None, plain), &["[batch, channels, height, width]"]);
        assert_fails(x.conv2d(&w, None, plain.output_padding(1)), &["only a transposed"]);
        assert_fails(x.conv_transpose2d(&w, None, plain), &["conv_transpose2d", "[1, 4, 5, 5]", "[6, 4, 3, 3]"]);
        let turned = w.transpose(0, 1)?;
        assert_fails(x.conv_transpose2d(&turned, None, plain.output_padding(1)), &["not below the stride"]);
        assert_fails(x.conv_transpose2d(&turned, None, plain.padding(4)), &["leaves no pixel"]);
        assert_fails(x.conv_transpose2d(&turned, None, plain.stride(usize::MAX)), &["stride"]);
        assert_fails(x.conv_transpose2d(&turned, None, plain.groups(3)), &["3 groups"]);
        assert_fails(x.conv2d(&w.flatten(1)?, None, plain), &["4 axes"]);
        assert_fails(x.cast(DType::I32)?.conv2d(&w.cast(DType::I32)?, None, plain), &["needs floats"]);
    }
}
