//! What the parts of a batch add up to, beside their gradients.

use hotloop_hl::Result;
use hotloop_math::update::Refusal;
use hotloop_math::{DType, Gradients, MARKS, MOST_WEIGHTS, Phase, State, Tensor, collective};

/// What an update works from.
pub(super) struct Total {
    /// For each parameter, up to the factor `scale`.
    pub gradients: Vec<Option<Tensor>>,
    pub used: Tensor,
    /// Finite if every part's loss was.
    pub loss: Tensor,
    pub scale: Tensor,
    /// The i64 verdict on the parts' weights, if there are parts.
    pub verdict: Option<Tensor>,
}

/// The lengths of a tally's vectors.
pub(super) const WEIGHTS_LEN: usize = 2 * MOST_WEIGHTS;
pub(super) const MARKS_LEN: usize = 2 * MARKS + 1;

/// It is all zeros for no parts.
pub(super) struct Tally {
    /// The weight of each group of the loss's terms; then for each, the first group's weight in the parts that have it.
    pub weights: Tensor,
    /// The largest of each of the losses' marks, then of their reciprocals; last, 1 if a weight was bad.
    pub marks: Tensor,
    /// Finite if every part's loss was, but for means of nothing, which may well be NaN.
    pub loss: Tensor,
    /// Which parameters have had a gradient.
    pub used: Tensor,
}

fn constant(values: impl Iterator<Item = f32>, beside: &Tensor) -> Result<Tensor> {
    let bytes = Vec::from_iter(values.flat_map(f32::to_le_bytes));
    Tensor::from_bytes(&bytes, DType::F32, [bytes.len() / 4], beside.device())
}

impl Tally {
    /// The weight of each group of one part's terms, and its tally.
    pub fn of(gradients: &Gradients, used: Tensor) -> Result<(Vec<Tensor>, Tally)> {
        let ((each, marks), mut loss) = (gradients.weights()?, gradients.loss().clone());
        let inverse = marks.map(|mark| if mark > 0.0 { 1.0 / mark } else { 0.0 });
        // The last is -1 until a bad weight turns it to 1.
        let mut marks = constant(marks.into_iter().chain(inverse).chain([-1.0]), &loss)?;
        let mut weights = constant([0.0; WEIGHTS_LEN].into_iter(), &loss)?;
        for (group, weight) in each.iter().enumerate() {
            let is_had =
                |place: usize| group == 0 && (MOST_WEIGHTS..MOST_WEIGHTS + each.len()).contains(&place);
            let places =
                constant((0..WEIGHTS_LEN).map(|place| f32::from(place == group || is_had(place))), &loss)?;
            weights = places.select(weight, &weights)?;
            marks = Tensor::map([&marks, weight], DType::F32, |[mark, weight]| {
                (weight.ge(0.0) * weight.lt(f64::INFINITY)).select(mark, mark.abs())
            })?;
            loss =
                Tensor::map([&loss, weight], DType::F32, |[loss, weight]| weight.gt(0.0).select(loss, 0.0))?;
        }
        Ok((each, Tally { weights, marks, loss, used }))
    }

    pub fn read([weights, marks, loss, used]: &[State; 4]) -> Result<Tally> {
        Ok(Tally { weights: weights.get()?, marks: marks.get()?, loss: loss.get()?, used: used.get()? })
    }

    /// In the order that `read` takes.
    pub fn parts(&self) -> [&Tensor; 4] {
        [&self.weights, &self.marks, &self.loss, &self.used]
    }

    pub fn join(&self, other: &Tally) -> Result<Tally> {
        Ok(Tally {
            weights: self.weights.add(&other.weights)?,
            marks: self.marks.maximum(&other.marks)?,
            loss: self.loss.add(&other.loss)?,
            used: self.used.maximum(&other.used)?,
        })
    }

    /// The weights summed over all ranks, and the largest of each of their f32 `others`.
    fn over_ranks(&self, others: &Tensor) -> Result<(Tensor, Tensor)> {
        let own = Tensor::concat(&[&self.weights, others], 0)?;
        let all = {
            let _phase = Phase::Collective.enter();
            collective::all_gather(&own)?
        };
        Ok((all.slice(1, ..WEIGHTS_LEN)?.sum_over(0)?, all.slice(1, WEIGHTS_LEN..)?.max_over(0)?))
    }

    /// These travel apart from the loss, since the backward pass of a loss with several groups needs them first.
    pub fn with_weights_of_all_ranks(self) -> Result<Tally> {
        let (weights, marks) = self.over_ranks(&self.marks)?;
        Ok(Tally { weights, marks, ..self })
    }

    /// The weights summed over all ranks, and which parameters any of them has used.
    pub fn weights_and_used_of_all_ranks(&self) -> Result<(Tensor, Tensor)> {
        let (weights, used) = self.over_ranks(&self.used.cast(DType::F32)?)?;
        Ok((weights, used.gt(0)?))
    }

    /// What the sums are multiplied by in the end: one over the first group's weight.
    pub fn scale(&self) -> Result<Tensor> {
        Tensor::map([&self.weights.index(0, 0)?], DType::F32, |[weight]| {
            1.0 / weight.gt(0.0).select(weight, 1.0)
        })
    }

    /// What a group's sums are multiplied by before that. A part that lacks the group counts as a gradient of zeros.
    pub fn share(&self, group: usize) -> Result<Tensor> {
        let [first, own, had] = [0, group, MOST_WEIGHTS + group].map(|place| self.weights.index(0, place));
        Tensor::map([&first?, &own?, &had?], DType::F32, |[first, own, had]| {
            own.gt(0.0).select(first.gt(0.0).select(had, 1.0) / own, 0.0)
        })
    }

    /// The i64 verdict: whether the parts can be weighted.
    pub fn verdict(&self) -> Result<Tensor> {
        let [largest, inverse, bad] =
            [0..MARKS, MARKS..2 * MARKS, 2 * MARKS..MARKS_LEN].map(|own| self.marks.slice(0, own));
        let each = Tensor::map([&largest?, &inverse?, &bad?], DType::I64, |[largest, inverse, bad]| {
            let uneven = (largest * inverse).gt(1.0 + 1e-6).select(Refusal::UnevenParts.verdict(0), 0i64);
            bad.gt(0.0).select(Refusal::Weight.verdict(0), uneven)
        });
        each?.max()
    }
}
