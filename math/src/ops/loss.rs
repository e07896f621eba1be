//! Losses. Each mean tells the gradients how many things it averaged over.

use std::sync::Arc;

use hotloop_hl::Result;
use hotloop_kernels::DType;
use hotloop_kernels::ops::cross_entropy;
use hotloop_kernels::ops::elementwise::{Builder, Combine};
use hotloop_kernels::ops::indices::CheckIndices;

use super::arithmetic::weighted;
use crate::Tensor;
use crate::autograd::{Divisor, Role};
use crate::dispatch::apply_n;
use crate::formula::{Formula, map};
use crate::tensor::require;

const NAME: &str = "cross_entropy";

/// Cross-entropy with options. [`Tensor::cross_entropy`] is its plain mean.
///
/// Logits have the classes on their last axis, and integer labels have the shape before it. A label
/// out of range is an error at the next host read or wait, and the update is skipped.
///
/// ```
/// # use hotloop_math::{CrossEntropy, DType, Tensor};
/// let logits = Tensor::zeros([2, 4], DType::F32)?;
/// let labels = Tensor::from_slice(&[1i64, -100], [2])?;
/// let loss = CrossEntropy::new().ignore(-100).mean(&logits, &labels)?;
/// assert!((loss.item::<f32>()? - 4f32.ln()).abs() < 1e-6);
/// # Ok::<(), hotloop_hl::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct CrossEntropy {
    ignore: Option<i64>,
    smoothing: f32,
}

impl CrossEntropy {
    /// With no ignored label and no smoothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Gives rows with this label no loss and no gradient, and leaves them out of the mean.
    pub fn ignore(mut self, label: i64) -> Self {
        self.ignore = Some(label);
        self
    }

    /// Spreads this share of each target, from 0 to 1, evenly over all classes.
    pub fn smoothing(mut self, share: f64) -> Self {
        self.smoothing = share as f32;
        self
    }

    /// The f32 mean over the labels that are not ignored; 0 if all are.
    #[track_caller]
    pub fn mean(self, logits: &Tensor, labels: &Tensor) -> Result<Tensor> {
        let (rows, targets, count) = self.operands(logits, labels)?;
        let (losses, builder) = (self.losses(&rows, &targets)?, Builder::new());
        let mut formula = Formula::new(NAME, &builder, losses.shape(), losses.device());
        let part = formula.input(&losses)? / formula.input(&count)?.max(1.0);
        let mean = formula.reduce(part, DType::F32, Combine::Sum, &[0])?.reshape([])?;
        let counted = |_| Arc::new(Divisor { source: (labels.bare(), self.ignore), ..Divisor::of(&count) });
        let role = Role::MeanLoss { rows: labels.len(), counted: self.ignore.map(counted) };
        let mean = mean.with_gradient(&[&rows], move |back, _| {
            let share = map(NAME, [back.gradient, &count], DType::F32, |[g, count]| g / count.max(1.0))?;
            self.gradient(&back.inputs[0], &targets, &share.broadcast_to(targets.shape())?)
        });
        Ok(mean.in_role(role).reading_data())
    }

    /// The f32 loss of each label.
    #[track_caller]
    pub fn each(self, logits: &Tensor, labels: &Tensor) -> Result<Tensor> {
        let (rows, targets, _) = self.operands(logits, labels)?;
        let losses = self.losses(&rows, &targets)?;
        let losses = losses
            .with_gradient(&[&rows], move |back, _| self.gradient(&back.inputs[0], &targets, back.gradient));
        losses.reading_data().reshape(labels.shape())
    }

    /// The f32 mean in which each label counts by its class's element of `weights`; 0 if none counts. It takes no smoothing.
    #[track_caller]
    pub fn weighted_mean(self, logits: &Tensor, labels: &Tensor, weights: &Tensor) -> Result<Tensor> {
        let shares = self.shares(logits, labels, weights)?;
        // The floor keeps a divisor of 0 from the loss, and still gives such a part no weight.
        let (total, losses) = (shares.sum()?, self.each(logits, labels)?.mul(&shares)?.sum()?);
        losses.mul(total.lt(0.0)?.select(-1.0, 1.0)?)?.div(total.abs()?.maximum(f32::MIN_POSITIVE)?)
    }

    /// The f32 loss of each label, times its class's element of `weights`. It takes no smoothing.
    #[track_caller]
    pub fn weighted_each(self, logits: &Tensor, labels: &Tensor, weights: &Tensor) -> Result<Tensor> {
        let shares = self.shares(logits, labels, weights)?;
        self.each(logits, labels)?.mul(shares)
    }

    /// The weight of each label.
    #[track_caller]
    fn shares(self, logits: &Tensor, labels: &Tensor, weights: &Tensor) -> Result<Tensor> {
        logits.check_labels(NAME, labels)?;
        let (classes, found) = (logits.size(-1)?, weights.shape());
        require!(logits, NAME, found == [classes], "weights of shape {found:?} do not fit {classes} classes");
        require!(logits, NAME, self.smoothing == 0.0, "class weights cannot be combined with smoothing");
        // The loss reports a label out of range, with its row.
        let own = labels.clamp(0, classes.saturating_sub(1))?;
        let shares = weights.detach().cast(DType::F32)?.gather_rows(&own)?;
        self.ignore.map_or(Ok(shares.clone()), |ignored| labels.eq(ignored)?.select(0.0, &shares))
    }

    /// The logits as a matrix, the checked labels, and how many of those count.
    #[track_caller]
    fn operands(self, logits: &Tensor, labels: &Tensor) -> Result<(Tensor, Tensor, Tensor)> {
        logits.check_labels(NAME, labels)?;
        let (bound, message) = (logits.size(-1)?, "label {1} in row {0} is outside 0..{2}");
        let check = CheckIndices { name: NAME, message, bound, inclusive: false, ignore: self.ignore };
        require!(logits, NAME, bound > 0, "there are no classes");
        let [targets, count] = apply_n(check, &[&labels.as_indices()?])?;
        Ok((logits.as_rows()?, targets, count))
    }

    #[track_caller]
    fn losses(self, rows: &Tensor, targets: &Tensor) -> Result<Tensor> {
        let op = cross_entropy::CrossEntropy { smoothing: self.smoothing, gradient: false };
        apply_n(op, &[rows, targets]).map(|[losses]| losses)
    }

    /// This finds the losses again, and a recorded step keeps only that one pass.
    fn gradient(self, rows: &Tensor, targets: &Tensor, shares: &Tensor) -> Result<Tensor> {
        let op = cross_entropy::CrossEntropy { smoothing: self.smoothing, gradient: true };
        apply_n(op, &[rows, targets, shares]).map(|[_, gradient]| gradient)
    }
}

impl Tensor {
    /// With this tensor as logits over its last axis: the mean cross-entropy of integer `labels`, as an f32
    /// scalar. [`CrossEntropy`] has the options.
    #[track_caller]
    pub fn cross_entropy(&self, labels: &Tensor) -> Result<Tensor> {
        CrossEntropy::new().mean(self, labels)
    }

    /// With this tensor as logits: the mean binary cross-entropy of `targets`, which have its shape and lie
    /// from 0 to 1, as an f32 scalar. Any other target is an error at the next host read or wait, and the update is
    /// skipped.
    #[track_caller]
    pub fn binary_cross_entropy(&self, targets: &Tensor) -> Result<Tensor> {
        self.binary_cross_entropy_each(targets)?.mean_or_zero()
    }

    /// The f32 terms of [`binary_cross_entropy`](Tensor::binary_cross_entropy), one for each element.
    #[track_caller]
    pub fn binary_cross_entropy_each(&self, targets: &Tensor) -> Result<Tensor> {
        const NAME: &str = "binary_cross_entropy";
        self.check_targets(NAME, targets)?;
        let verdict = targets
            .verdict(NAME, "the target at position {1} is outside 0 to 1", |t| t.ge(0.0) * t.le(1.0))?;
        // In this form no exponential overflows and nothing cancels, however large the logit.
        let losses = map(NAME, [self, targets, &verdict], DType::F32, |[x, t, verdict]| {
            weighted(x.gt(0.0).select(1.0 - t, t), x.abs()) + (-x.abs()).exp().ln_1p() + verdict
        })?;
        Ok(losses.with_gradient(&[self, targets], move |back, index| {
            let operands = [back.gradient, &back.inputs[0], &back.inputs[1], &verdict];
            map(NAME, operands, DType::F32, |[g, x, t, verdict]| {
                if index == 1 {
                    return -((g + verdict) * x);
                }
                // sigmoid(x) - t, from the side on which the sigmoid does not round to 1.
                let small = (-x.abs()).sigmoid();
                (g + verdict) * x.gt(0.0).select(1.0 - t - small, small - t)
            })
        }))
    }

    /// The mean of the squared differences from `targets`, which have this shape, as an f32 scalar.
    #[track_caller]
    pub fn mean_squared_error(&self, targets: &Tensor) -> Result<Tensor> {
        self.check_targets("mean_squared_error", targets)?;
        self.cast(DType::F32)?.sub(targets)?.square()?.mean_or_zero()
    }

    /// The mean of the absolute differences from `targets`, which have this shape, as an f32 scalar.
    #[track_caller]
    pub fn mean_absolute_error(&self, targets: &Tensor) -> Result<Tensor> {
        self.check_targets("mean_absolute_error", targets)?;
        self.cast(DType::F32)?.sub(targets)?.abs()?.mean_or_zero()
    }

    /// Huber's loss of `targets`, which have this shape, as an f32 scalar: the mean of half the squared differences,
    /// each of which goes on as a straight line beyond `delta`.
    #[track_caller]
    pub fn huber_loss(&self, targets: &Tensor, delta: f64) -> Result<Tensor> {
        self.check_targets("huber_loss", targets)?;
        require!(self, "huber_loss", delta > 0.0, "delta is {delta}; it must be above 0");
        let distance = self.cast(DType::F32)?.sub(targets)?.abs()?;
        let near = distance.minimum(delta)?;
        distance.scaled_add(1.0, &near, -0.5)?.mul(near)?.mean_or_zero()
    }

    /// The loss of an empty batch is 0, and counts for nothing.
    #[track_caller]
    fn mean_or_zero(&self) -> Result<Tensor> {
        if !self.is_empty() {
            return self.mean();
        }
        Ok(self.sum()?.with_gradient(&[self], |back, _| Ok(back.inputs[0].clone())).in_role(Role::Mean(0)))
    }

    /// Broadcasting here would silently compare every sample with every other.
    #[track_caller]
    fn check_targets(&self, name: &str, targets: &Tensor) -> Result<()> {
        require!(
            self,
            name,
            self.shape() == targets.shape(),
            "shape {:?} does not match the targets' {:?}",
            self.shape(),
            targets.shape()
        );
        Ok(())
    }

    #[track_caller]
    pub(crate) fn check_labels(&self, name: &str, labels: &Tensor) -> Result<()> {
        let fits = self.shape().split_last().is_some_and(|(_, rows)| rows == labels.shape());
        require!(
            self,
            name,
            fits,
            "logits of shape {:?} do not fit labels of shape {:?}",
            self.shape(),
            labels.shape()
        );
        require!(self, name, labels.dtype().is_integer(), "labels are integers, not {}", labels.dtype());
        Ok(())
    }
}
