//! Operations that go by the order of elements along an axis: running sums, ranking and sampling.

use hotloop_hl::Result;
use hotloop_kernels::DType;
use hotloop_kernels::ops::elementwise::Combine;
use hotloop_kernels::ops::scan::CumulativeSum;
use hotloop_kernels::ops::sort::TopK;

use super::reduce::shifted;
use crate::dispatch::apply_n;
use crate::formula::map;
use crate::tensor::require;
use crate::{Axis, Tensor};

impl Tensor {
    /// The running sums along `axis`: f32 for floats, and i64 otherwise.
    #[track_caller]
    pub fn cumsum(&self, axis: impl Axis) -> Result<Tensor> {
        let axis = axis.resolve(self.shape()).map_err(self.blame("cumsum"))?;
        let wide = self.detach().cast(if self.dtype().is_float() { DType::F32 } else { DType::I64 })?;
        let sums = wide.running_sums(axis, false)?;
        Ok(sums.with_gradient(&[self], move |back, _| back.gradient.running_sums(axis, true)))
    }

    /// The `k` largest floats along `axis`, largest first, and their i64 positions.
    ///
    /// NaN counts as the largest, and of equal elements the first comes first.
    #[track_caller]
    pub fn top_k(&self, axis: impl Axis, k: usize) -> Result<(Tensor, Tensor)> {
        let axis = axis.resolve(self.shape()).map_err(self.blame("top_k"))?;
        let moved = self.detach().transpose(axis, -1)?;
        let [positions] = apply_n(TopK { k }, &[&moved.as_rows()?])?;
        let positions =
            positions.reshape([&moved.shape()[..self.rank() - 1], &[k]].concat())?.transpose(axis, -1)?;
        Ok((self.gather(axis, &positions)?, positions))
    }

    /// With this tensor as scores over its last axis: whether each of `labels` is missing from the `k` best.
    /// The mean of that is the top-k error.
    #[track_caller]
    pub fn classification_error(&self, labels: &Tensor, k: usize) -> Result<Tensor> {
        self.check_labels("classification_error", labels)?;
        // Through a gather, which reports a label out of range.
        let labels = labels.unsqueeze(-1)?;
        let checked = self.detach().gather(-1, &labels)?;
        let best = self.detach().top_k(-1, k)?.1;
        map("classification_error", [&best, &labels, &checked], DType::Bool, |[best, label, score]| {
            best.eq(label) * score.eq(score)
        })?
        .sum_over(-1)?
        .eq(0)
    }

    #[track_caller]
    fn running_sums(&self, axis: usize, reverse: bool) -> Result<Tensor> {
        let moved = self.detach().transpose(axis, -1)?;
        let [result] = apply_n(CumulativeSum { reverse }, &[&moved.as_rows()?])?;
        result.reshape(moved.shape())?.transpose(axis, -1)
    }

    /// With this tensor as logits: one i64 position along `axis`, drawn with the probabilities of their
    /// softmax by the worker's generator. The axis is removed.
    ///
    /// Logits that hold NaN, or are all -inf, are an error at the next host read or wait.
    #[track_caller]
    pub fn sample_categorical(&self, axis: impl Axis) -> Result<Tensor> {
        const NAME: &str = "sample_categorical";
        require!(self, NAME, self.dtype().is_float(), "logits are floats, not {}", self.dtype());
        let axis = axis.resolve(self.shape()).map_err(self.blame(NAME))?;
        let largest = self.reduced(NAME, Combine::Max, &[axis], self.dtype())?;
        let verdict = largest
            .verdict(NAME, "the logits of draw {1} hold NaN, or are all -inf", |x| x.gt(f64::NEG_INFINITY))?;
        // The largest logit after adding Gumbel noise. A draw of exactly 1 would make that infinite, and large
        // logits would round it away unless they were shifted first.
        let below_one = 1.0 - f64::from(f32::EPSILON) / 2.0;
        let noise = Tensor::uniform_on(self.device(), self.shape(), 0.0, 1.0)?;
        map(NAME, [self, &largest, &noise, &verdict], DType::F32, |[logit, largest, noise, verdict]| {
            shifted(logit, largest) - (-noise.min(below_one).ln()).ln() + verdict
        })?
        .argmax(axis)
    }
}
