//! Softmax and cross-entropy.

use hotloop::{Axes, CrossEntropy, DType, Result, Tensor};

use crate::support::assert_fails;
use crate::support::check::assert_values;
use crate::support::reference::Array;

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

on_each_device! {
    fn a_batch_with_every_label_ignored_has_no_loss(_) {
        let logits = Tensor::zeros([2, 4], DType::F32)?.tracked()?;
        let loss = logits.mean_loss(&labels(&[-100, -100])?, -100, 0.0)?;
        assert_values(&loss, &[0.0]);
        assert_values(loss.backward()?.of(&logits)?, &[0.0; 8]);

        let loss = logits.mean_loss(&labels(&[1, -100])?, -100, 0.0)?;
        assert_values(&loss, &[4f64.ln()]);
        assert_values(&loss.backward()?.weight()?, &[1.0]);
    }

    fn a_bad_label_is_named_and_the_device_stays_usable(_) {
        let logits = Tensor::zeros([3, 3], DType::F32)?;
        assert_fails(logits.losses(&labels(&[0, 3, 9])?, 255, 0.0), &["cross_entropy: label 3 in row 1 is outside 0..3", file!()]);
        assert_fails(logits.mean_loss(&labels(&[0, -4, 2])?, 255, 0.0), &["label -4 in row 1"]);
        assert_values(&logits.losses(&labels(&[0, 255, 2])?, 255, 0.0)?, &[3f64.ln(), 0.0, 3f64.ln()]);
    }

    fn large_logits_keep_their_loss(_) {
        for (logits, loss, gradient) in [([1e8f32, 1e8], 2f64.ln(), [0.5, -0.5]), ([1000.0, 0.0], 1000.0, [1.0, -1.0])] {
            let logits = Tensor::from_slice(&logits, [1, 2])?.tracked()?;
            let found = logits.cross_entropy(&labels(&[1])?)?;
            assert_values(&found, &[loss]);
            assert_values(found.backward()?.of(&logits)?, &gradient);
        }
    }

    fn a_fully_masked_row_gives_zeros_and_no_nan(_) {
        let scores = Tensor::from_slice(&[0.0, 0.0, f32::NEG_INFINITY, f32::NEG_INFINITY], [2, 2])?.tracked()?;
        let values = Tensor::from_slice(&[2.0f32, 4.0], [2, 1])?.tracked()?;
        let output = scores.softmax(-1)?.matmul(&values)?;
        assert_values(&output, &[3.0, 0.0]);
        let gradients = output.index(0, 0)?.sum()?.backward()?;
        assert_values(gradients.of(&values)?, &[0.5, 0.5]);
        assert_values(gradients.of(&scores)?, &[-0.5, 0.5, 0.0, 0.0]);
    }
}
