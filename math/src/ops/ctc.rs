//! The loss of connectionist temporal classification (CTC).

use hotloop_hl::Result;
use hotloop_kernels::DType;
use hotloop_kernels::ops::ctc::Ctc;
use hotloop_kernels::ops::indices::CheckIndices;

use crate::Tensor;
use crate::dispatch::apply_n;
use crate::formula::map;
use crate::tensor::require;

const NAME: &str = "ctc_loss";

impl Tensor {
    /// With this tensor as `[batch, steps, classes]` log-probabilities: each sample's f32 CTC loss, which is minus the logarithm of
    /// the probability of all the paths that give its `[batch, labels]` integer `labels`, once repeats are merged and the
    /// class `blank` is dropped.
    ///
    /// `lengths` are the `[batch]` numbers of steps and of labels that count. With too few steps for its labels, a sample has an
    /// infinite loss and no gradient. A length or a label that is out of range, or a label that is the blank, is an error at the
    /// next host read or wait.
    ///
    /// ```
    /// # use hotloop_math::{DType, Tensor};
    /// let even = Tensor::zeros([1, 2, 2], DType::F32)?.log_softmax(-1)?;
    /// let (labels, steps) = (Tensor::ones([1, 1], DType::I64)?, Tensor::from_slice(&[2i64], [1])?);
    /// let loss = even.ctc_loss(&labels, [&steps, &Tensor::ones([1], DType::I64)?], 0)?;
    /// // Three of the four paths give the one label.
    /// assert!((loss.item::<f32>()? + 0.75f32.ln()).abs() < 1e-6);
    /// # Ok::<(), hotloop_hl::Error>(())
    /// ```
    #[track_caller]
    pub fn ctc_loss(&self, labels: &Tensor, lengths: [&Tensor; 2], blank: usize) -> Result<Tensor> {
        let (own, found) = (self.shape(), labels.shape());
        let fits = own.len() == 3 && found.len() == 2 && own[0] == found[0];
        require!(
            self,
            NAME,
            fits,
            "expected [batch, steps, classes] and [batch, labels], found {own:?} and {found:?}"
        );
        require!(self, NAME, labels.dtype().is_integer(), "labels are integers, not {}", labels.dtype());
        let ([batch, steps, classes], most) = (self.dims()?, found[1]);
        require!(self, NAME, blank < classes, "the blank is {blank}, outside 0..{classes}");
        let step_counts = self.check_lengths(NAME, lengths[0])?.0;
        let (label_counts, counts) = labels.cast(DType::F32)?.check_lengths(NAME, lengths[1])?;

        let is_blank = labels.eq(blank)?.minimum(&counts)?;
        let verdict =
            is_blank.verdict(NAME, "the label at position {1} is the blank", |is_blank| is_blank.eq(0))?;
        let message = "label {1} at position {0} is outside 0..{2}";
        let check = CheckIndices { name: NAME, message, bound: classes, inclusive: false, ignore: None };
        let [labels, _] = apply_n(check, &[&counts.select(labels.cast(DType::I64)?, blank)?.as_indices()?])?;
        let apart = labels.maximum(0)?.reshape([batch, most, 1])?.pad(2, [1, 0], blank)?;
        let states = apart.flatten(1)?.pad(1, [0, 1], blank)?.contiguous()?;

        // A row for each class of each sample, so that the gradient sorts the states and not all their steps.
        let firsts = Tensor::arange_on(self.device(), batch, DType::I64)?.mul(classes)?.unsqueeze(1)?;
        let rows =
            self.transpose(1, 2)?.reshape([batch * classes, steps])?.gather_rows(&states.add(firsts)?)?;
        let emissions = rows.transpose(1, 2)?.cast(DType::F32)?.contiguous()?;
        let operands = [&emissions, &states, &step_counts.as_indices()?, &label_counts.as_indices()?];
        let [losses, posteriors] = apply_n(Ctc, &operands)?;
        let losses = losses.with_gradient(&[&emissions], move |back, _| {
            let gradient = back.gradient.reshape([batch, 1, 1])?;
            map(NAME, [&posteriors, &gradient], DType::F32, |[posterior, g]| {
                posterior.select(-posterior * g, 0.0)
            })
        });
        losses.reading_data().add(verdict)
    }
}
