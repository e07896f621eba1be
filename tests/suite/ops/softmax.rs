//! Softmax and cross-entropy.

use hotloop::{Axes, CrossEntropy, DType, Result, Step, Tensor};

use crate::support::check::{assert_close, assert_same_bits, assert_values, both_ways, with_slope};
use crate::support::reference::Array;
use crate::support::{assert_fails, on_cpu};

impl Array {
    pub fn log_softmax(&self, axis: impl Axes) -> Result<Array> {
        self.sub(self.exp()?.sum_keepdim(axis)?.ln()?)
    }

    pub fn softmax(&self, axis: impl Axes) -> Result<Array> {
        self.log_softmax(axis)?.exp()
    }

    fn cross_entropy(&self, labels: &Array) -> Result<Array> {
        self.losses(labels, -1, 0.0)?.mean()
    }
}

trait Losses: Sized {
    fn losses(&self, labels: &Self, ignored: i64, smoothing: f64) -> Result<Self>;
    fn mean_loss(&self, labels: &Self, ignored: i64, smoothing: f64) -> Result<Self>;
}

impl Losses for Tensor {
    fn losses(&self, labels: &Tensor, ignored: i64, smoothing: f64) -> Result<Tensor> {
        CrossEntropy::new().ignore(ignored).smoothing(smoothing).each(self, labels)
    }

    fn mean_loss(&self, labels: &Tensor, ignored: i64, smoothing: f64) -> Result<Tensor> {
        CrossEntropy::new().ignore(ignored).smoothing(smoothing).mean(self, labels)
    }
}

impl Losses for Array {
    fn losses(&self, labels: &Array, ignored: i64, smoothing: f64) -> Result<Array> {
        let targets = Array::from_fn(self.shape(), |index| {
            let (label, class) = (labels.at(&index[..index.len() - 1]), index[index.len() - 1] as f64);
            let target = f64::from(label == class) * (1.0 - smoothing)
                + smoothing / self.shape()[index.len() - 1] as f64;
            if label == ignored as f64 { 0.0 } else { target }
        });
        self.log_softmax(-1)?.mul(targets)?.sum_over(-1)?.neg()
    }

    fn mean_loss(&self, labels: &Array, ignored: i64, smoothing: f64) -> Result<Array> {
        self.losses(labels, ignored, smoothing)?.sum()?.div(labels.ne(ignored as f64)?.sum()?.maximum(1.0)?)
    }
}

check_op!(softmax, [[3, 7], [65_537, 4], [2, 5000], [0, 8], [2, 0]], |x| x.softmax(-1));
check_op!(softmax_of_columns, [[5, 3, 2]], |x| x.softmax(0));
check_op!(log_softmax, [[3, 7], [5, 200]], |x| x.log_softmax(1));
check_op!(cross_entropy, [[3, 7], [1500, 10], [3, 4096], [2, 3, 5]], |x| {
    x.cross_entropy(&x.integers(&x.shape()[..x.rank() - 1], x.size(-1)?)?)
});
check_op!(smoothed_losses, [[9, 4], [3, 1000]], |x| x.losses(&x.integers(&x.shape()[..1], 3)?, 1, 0.1));
check_op!(mean_with_ignored_labels, [[9, 4], [0, 4]], |x| x.mean_loss(
    &x.integers(&x.shape()[..1], 3)?,
    1,
    0.0
));

fn labels(values: &[i64]) -> Result<Tensor> {
    Tensor::from_slice(values, [values.len()])
}

/// Rows that a Hopper gives to one block, to a cluster, and to one that cannot keep it all, in 16 bits.
const VOCABULARIES: [usize; 3] = [131_080, 151_944, 400_008];

fn smoothed_with_slope([logits, labels]: [&Tensor; 2]) -> Result<[Tensor; 2]> {
    with_slope(logits, |x| x.losses(labels, -100, 0.1))
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_clusters_for_long_rows() {
    on_cpu(|_| {
        let inputs = [Tensor::zeros([1, VOCABULARIES[1]], DType::Bf16)?, labels(&[0])?];
        Ok(Step::new(smoothed_with_slope).compile_for(inputs.each_ref(), 90)?)
    });
}

on_each_device! {
    fn a_large_vocabulary_has_each_label_in_its_place(_) {
        for classes in VOCABULARIES {
            let targets = [0, classes as i64 / 2 + 3, -100, classes as i64 - 1];
            let (logits, labels) = (Tensor::normal([4, classes], 0.0, 4.0)?.cast(DType::Bf16)?, labels(&targets)?);
            let (mut losses, mut gradient) = (Vec::new(), Vec::new());
            for (row, target) in Array::of(&logits)?.values.chunks(classes).zip(targets) {
                let (log_sum, counts) = (row.iter().map(|x| x.exp()).sum::<f64>().ln(), f64::from(target >= 0));
                let wanted = |class: usize| 0.1 / classes as f64 + if class as i64 == target { 0.9 } else { 0.0 };
                losses.push(counts * (0..classes).map(|class| wanted(class) * (log_sum - row[class])).sum::<f64>());
                gradient.extend((0..classes).map(|class| counts * ((row[class] - log_sum).exp() - wanted(class))));
            }
            let [eager, recorded] = both_ways([&logits, &labels], smoothed_with_slope)?;
            assert_same_bits(&recorded, &eager, "recorded");
            assert_close(&Array::of(&eager[0])?.values, &losses, 1e-5, "losses");
            let is_near = |(found, own): (&f64, &f64)| (found - own).abs() <= own.abs() / 128.0 + 1e-11;
            assert!(Array::of(&eager[1])?.values.iter().zip(&gradient).all(is_near), "the gradient of {classes}");
        }
    }

    fn a_batch_with_every_label_ignored_has_no_loss(_) {
        let logits = Tensor::zeros([2, 4], DType::F32)?;
        let loss = |[logits, labels]: [&Tensor; 2]| with_slope(logits, |x| x.mean_loss(labels, -100, 0.0));
        for [loss, gradient] in both_ways([&logits, &labels(&[-100, -100])?], loss)? {
            assert_values(&loss, &[0.0]);
            assert_values(&gradient, &[0.0; 8]);
        }
        let half = labels(&[1, -100])?;
        for [loss, gradient] in both_ways([&logits, &half], loss)? {
            assert_values(&loss, &[4f64.ln()]);
            assert_values(&gradient, &[0.25, -0.75, 0.25, 0.25, 0.0, 0.0, 0.0, 0.0]);
        }
        assert_values(&logits.tracked()?.mean_loss(&half, -100, 0.0)?.backward()?.weight()?, &[1.0]);
    }

    fn a_bad_label_is_named_and_the_device_stays_usable(_) {
        let logits = Tensor::zeros([3, 3], DType::F32)?;
        for (bad, reduced) in [[0, 3, 2], [0, -4, 2], [0, 3, 9]].into_iter().flat_map(|bad| [(bad, false), (bad, true)]) {
            let loss = |[x, labels]: [&Tensor; 2]| if reduced { x.mean_loss(labels, 255, 0.0) } else { x.losses(labels, 255, 0.0) };
            let (message, inputs) = (format!("cross_entropy: label {} in row 1 is outside 0..3", bad[1]), [&logits, &labels(&bad)?]);
            assert_fails(loss(inputs), &[&message, file!()]);
            assert_fails(Step::new(loss).run(inputs).and_then(|loss| loss.to_vec::<f32>()), &[&message, file!()]);
        }
        for losses in both_ways([&logits, &labels(&[0, 255, 2])?], |[x, labels]| x.losses(labels, 255, 0.0))? {
            assert_values(&losses, &[3f64.ln(), 0.0, 3f64.ln()]);
        }
    }

    fn large_logits_keep_their_loss(_) {
        for (logits, loss, gradient) in [([1e8f32, 1e8], 2f64.ln(), [0.5, -0.5]), ([1000.0, 0.0], 1000.0, [1.0, -1.0])] {
            let inputs = [&Tensor::from_slice(&logits, [1, 2])?, &labels(&[1])?];
            for found in both_ways(inputs, |[logits, labels]| with_slope(logits, |x| x.cross_entropy(labels)))? {
                assert_values(&found[0], &[loss]);
                assert_values(&found[1], &gradient);
            }
        }
    }

    fn a_fully_masked_row_gives_zeros_and_no_nan(_) {
        let scores = Tensor::from_slice(&[0.0, 0.0, f32::NEG_INFINITY, f32::NEG_INFINITY], [2, 2])?;
        let attend = |[scores, values]: [&Tensor; 2]| {
            let (scores, values) = (scores.tracked()?, values.tracked()?);
            let output = scores.softmax(-1)?.matmul(&values)?;
            let gradients = output.index(0, 0)?.sum()?.backward()?;
            Ok([output, gradients.of(&values)?.clone(), gradients.of(&scores)?.clone()])
        };
        for [output, of_values, of_scores] in both_ways([&scores, &Tensor::from_slice(&[2.0f32, 4.0], [2, 1])?], attend)? {
            assert_values(&output, &[3.0, 0.0]);
            assert_values(&of_values, &[0.5, 0.5]);
            assert_values(&of_scores, &[-0.5, 0.5, 0.0, 0.0]);
        }
    }
}
