//! Matmuls and their epilogues.

use hotloop::{DType, Modes, Result, Step, Tensor};

use crate::support::assert_fails;
use crate::support::check::{assert_values, both_ways};
use crate::support::reference::{Array, broadcast};

impl Array {
    pub fn matmul(&self, other: &Array) -> Result<Array> {
        match (self.shape(), other.shape()) {
            (_, &[k]) => self.matmul(&other.reshape([k, 1])?)?.squeeze(-1),
            (&[k], _) => self.reshape([1, k])?.matmul(other)?.squeeze(-2),
            ([left @ .., m, k], [right @ .., _, n]) => {
                Ok(Array::from_fn(&[&broadcast(left, right)[..], &[*m, *n]].concat(), |index| {
                    let (mut a, mut b, last) = (index.to_vec(), index.to_vec(), index.len() - 1);
                    let term = |inner| {
                        (a[last], b[last - 1]) = (inner, inner);
                        self.at(&a) * other.at(&b)
                    };
                    (0..*k).map(term).sum()
                }))
            }
            _ => panic!("a scalar has no product"),
        }
    }

    pub fn linear(&self, weight: &Array, bias: Option<&Array>) -> Result<Array> {
        self.matmul(&weight.t()?)?.add(bias.cloned().unwrap_or(0.0.into()))
    }
}

check_op!(
    matmul,
    [([3, 7], [7, 5]), ([64, 96], [96, 128]), ([1, 9], [9, 1]), ([2, 0], [0, 3]), ([0, 4], [4, 3])],
    |a, b| a.matmul(b)
);
check_op!(batched, [([4, 3, 8], [4, 8, 5]), ([2, 1, 8, 16], [3, 16, 8]), ([5, 7], [3, 7, 2])], |a, b| a
    .matmul(b));
check_op!(with_vectors, [([3, 7], [7]), ([7], [2, 7, 3]), ([7], [7])], |a, b| a.matmul(b));
check_op!(
    linear,
    [
        ([2, 3, 7], [5, 7], [5]),
        ([19, 21], [17, 21], [17]),
        ([64, 256], [10, 256], [10]),
        ([3, 0], [2, 0], [2])
    ],
    |x, w, b| x.linear(w, Some(b))
);
// A GPU sums each output with a warp or with a block, and each with a ragged end too.
check_op!(
    one_row,
    [
        ([1, 256], [5, 256], [5]),
        ([1, 1160], [3, 1160], [3]),
        ([1, 4096], [2, 4096], [2]),
        ([1, 5000], [1, 5000], [1])
    ],
    |x, w, b| x.linear(w, Some(b))
);
check_op!(one_row_residual, [([1, 264], [264, 264], [264])], |x, w, b| x.add(x.linear(w, Some(b))?));
check_op!(linear_relu, [([3, 7], [5, 7], [5]), ([32, 24], [16, 24], [16])], |x, w, b| x
    .linear(w, Some(b))?
    .relu());
check_op!(linear_residual, [([2, 8, 16], [16, 16], [16]), ([3, 5], [5, 5], [5])], |x, w, b| x
    .add(x.linear(w, Some(b))?));

on_each_device! {
    // Each size passes a block of the CPU's matmul and ends inside a tile. Sums of small integers are exact.
    fn products_of_many_blocks_are_exact_in_each_layout(_) {
        for [m, n, k] in [[13, 531, 263], [1027, 17, 30], [201, 70, 517], [16, 32, 1]] {
            let (a, b) = (|row: usize, inner: usize| (row * 7 + inner * inner) % 11, |inner: usize, column: usize| (inner * 3 + column * column) % 13);
            let entry = |index: usize| (0..k).map(|inner| a(index / n, inner) * b(inner, index % n)).sum::<usize>() as f32;
            let expected = Vec::from_iter((0..m * n).map(entry));
            let layouts = |shape: [usize; 2], value: fn(usize, usize) -> usize| -> Result<[Tensor; 2]> {
                let array = Array::from_fn(&shape, |at| value(at[0], at[1]) as f64);
                Ok([array.tensor(DType::F32)?, array.t()?.tensor(DType::F32)?.t()?])
            };
            let rights = layouts([k, n], b)?;
            for left in layouts([m, k], a)? {
                for right in &rights {
                    assert!(left.matmul(right)?.to_vec::<f32>()? == expected, "{left:?} by {right:?}");
                }
            }
        }
    }

    fn any_legal_strides_can_be_multiplied(_) {
        let (x, ones) = (Tensor::arange(12, DType::F32)?.reshape([1, 3, 4])?, Tensor::ones([4, 2], DType::F32)?);
        for product in both_ways([&x, &ones], |[x, ones]| x.index(1, 2)?.matmul(ones))? {
            assert_values(&product, &[38.0, 38.0]);
        }
        let (one, matrix) = (Tensor::ones([], DType::F32)?, Tensor::from_slice(&[1.0f32, 2.0, 3.0, 4.0], [2, 2])?);
        for product in both_ways([&one, &matrix], |[one, matrix]| one.broadcast_to([1, 2])?.matmul(matrix))? {
            assert_values(&product, &[4.0, 6.0]);
        }
    }

    fn an_epilogue_does_not_hide_nan(_) {
        for (dtype, size) in [(DType::F32, 5), (DType::F32, 256), (DType::Bf16, 5), (DType::Bf16, 256)] {
            let (x, bias) = (Tensor::full([size, size], f64::NAN, dtype)?, Tensor::ones([size], dtype)?);
            let output = Step::new(|[x, bias]| x.linear(x, Some(bias))?.relu()).run([x, bias])?;
            assert!(output.to_vec::<f32>()?.iter().all(|value| value.is_nan()), "{dtype}, {size}");
        }
    }

    fn a_batch_can_pass_65535(_) {
        let product = Tensor::ones([65_537, 2, 4], DType::F32)?.matmul(&Tensor::ones([65_537, 4, 1], DType::F32)?)?;
        assert_eq!(product.to_vec::<f32>()?, vec![4.0; 2 * 65_537]);
    }

    fn an_empty_inner_size_adds_nothing_and_is_still_checked(_) {
        let ones = |shape: [usize; 2]| Tensor::ones(shape, DType::F32);
        let product = |[a, b]: [&Tensor; 2]| {
            let (a, b) = (a.tracked()?, b.tracked()?);
            let product = a.matmul(&b)?;
            let gradients = product.sum()?.backward()?;
            Ok([product, gradients.of(&a)?.clone(), gradients.of(&b)?.clone()])
        };
        for [m, k, n] in [[2, 0, 3], [0, 4, 3]] {
            for results in both_ways([&ones([m, k])?, &ones([k, n])?], product)? {
                for (result, shape) in results.iter().zip([[m, n], [m, k], [k, n]]) {
                    assert_eq!((result.shape(), result.to_vec::<f32>()?), (&shape[..], vec![0.0; shape[0] * shape[1]]));
                }
            }
        }
        let mut added = Step::new(|[a, b, c]| a.matmul(b)?.add(c));
        assert_values(&added.run([ones([2, 0])?, ones([0, 3])?, ones([2, 3])?])?, &[1.0; 6]);
        assert_fails(ones([0, 4])?.matmul(&ones([5, 3])?), &["matmul: cannot multiply [0, 4] by [5, 3]: 4 != 5"]);
    }

    fn f32_matmuls_keep_all_their_bits_unless_asked(device) {
        let x = Tensor::full([128, 128], 1.0 + 2f64.powi(-14), DType::F32)?;
        let ones = Tensor::ones([128, 128], DType::F32)?;
        let exact = 128.0 + 2f32.powi(-7);
        assert_eq!(x.matmul(&ones)?.max()?.item::<f32>()?, exact);
        let _rounding = Modes::current().with_tf32(true).enter();
        assert_eq!(x.matmul(&ones)?.max()?.item::<f32>()?, if device.has_fast_bf16()? { 128.0 } else { exact });
    }
}
