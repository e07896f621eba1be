//! Running sums, ranking and sampling.

use hotloop::{DType, Result, Tensor};

use crate::support::assert_fails;
use crate::support::reference::Array;

impl Array {
    fn cumsum(&self, axis: usize) -> Result<Array> {
        self.along(axis, self.size(axis)?, |position, at| (0..=position).map(at).sum())
    }

    fn top_k(&self, axis: usize, k: usize) -> Result<(Array, Array)> {
        let positions = self.along(axis, k, |rank, at| {
            let mut positions = Vec::from_iter(0..self.shape()[axis]);
            positions.sort_by(|&a, &b| at(b).total_cmp(&at(a)));
            positions[rank] as f64
        })?;
        Ok((self.gather(axis, &positions)?, positions))
    }
}

check_op!(cumsum, [[3, 7], [2, 700], [70, 1], [2, 0]], |x| x.cumsum(1));
check_op!(cumsum_of_columns, [[40, 3]], |x| x.cumsum(0));
check_op!(top_k_values, [[3, 7], [6, 4]], |x| Ok(x.top_k(0, 2)?.0));
check_op!(top_k_positions, [[3, 7], [3, 5000], [900, 5], [0, 5]], |x| Ok(x.top_k(1, 5)?.1));

on_each_device! {
    fn running_sums_of_integers_are_exact(_) {
        assert_eq!(Tensor::from_slice(&[1i64 << 60, 1, -3], [3])?.cumsum(0)?.to_vec::<i64>()?, [1 << 60, (1 << 60) + 1, (1 << 60) - 2]);
    }

    fn nan_ranks_first_and_ties_keep_their_order(_) {
        let x = Tensor::from_slice(&[-0.0, f32::NEG_INFINITY, -f32::NAN, 0.0, f32::INFINITY, -1.0], [6])?;
        assert_eq!(x.top_k(0, 6)?.1.to_vec::<i64>()?, [2, 4, 0, 3, 5, 1]);
        assert_fails(x.top_k(0, 7), &["top_k: cannot take 7 of 6 elements"]);
    }

    fn the_classification_error_looks_at_the_k_best(_) {
        let scores = Tensor::from_slice(&[0.1f32, 0.7, 0.2], [3])?.broadcast_to([3, 3])?;
        let labels = Tensor::arange(3, DType::I64)?;
        assert_eq!(scores.classification_error(&labels, 1)?.to_vec::<bool>()?, [true, false, true]);
        assert_eq!(scores.classification_error(&labels, 2)?.to_vec::<bool>()?, [true, false, false]);
        assert_fails(scores.classification_error(&labels.add(1)?, 1), &["index 3 at position 2"]);
    }

    fn samples_follow_the_softmax(_) {
        let probabilities = [0.1f32, 0.0, 0.6, 0.3];
        let samples = Tensor::from_slice(&probabilities, [4])?.ln()?.add(5.0)?.broadcast_to([100_000, 4])?.sample_categorical(-1)?;
        let shares = samples.unsqueeze(1)?.eq(Tensor::arange(4, DType::I64)?)?.mean_over(0)?.to_vec::<f32>()?;
        assert!(shares[1] == 0.0 && shares.iter().zip(probabilities).all(|(share, p)| (share - p).abs() < 0.006), "{shares:?}");
    }
}
