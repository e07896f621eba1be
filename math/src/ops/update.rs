//! The fused operations that the optimizers are made of.

use std::sync::Arc;

use hotloop_hl::{Result, Worker, error};
use hotloop_kernels::Views;
use hotloop_kernels::ops::update::{Accumulate, BeginUpdate, CheckUpdate, Clip, Update};
pub use hotloop_kernels::ops::update::{Refusal, Rule};

use crate::dispatch::{apply_n, apply_to_states, dispatch};
use crate::step::recorder;
use crate::tensor::require;
use crate::{DType, State, Tensor, View, transaction};

/// One parameter of a fused update.
pub struct Target<'a> {
    /// Its position among the optimizer's flags and counts.
    pub position: usize,
    /// For a shard, the element of the whole at which it starts.
    pub start: usize,
    /// Its gradient, in any float type and layout.
    pub gradient: Tensor,
    /// Its f32 or bf16 weights; as many moments of that type as the rule has; and any bf16 copy to refresh. All are laid
    /// out alike, and all targets of an update have the same types.
    pub states: Vec<&'a State>,
}

/// What all parameters of one update share.
#[derive(Clone, Copy)]
pub struct Shared<'a> {
    /// Which parameters take part: before [`begin`] the used flags, and then those that it gives.
    pub flags: &'a Tensor,
    /// The counts, from the same side of [`begin`].
    pub counts: &'a Tensor,
    /// The f32 learning rate.
    pub rate: &'a Tensor,
    /// An f32 factor for every gradient.
    pub scale: &'a Tensor,
}

/// The update of some parameters by one rule, in one pass.
pub struct Fused<'a> {
    op: Update,
    gradients: Vec<Tensor>,
    /// The targets', and then the stamps.
    states: Vec<&'a State>,
}

impl Tensor {
    /// The same values with no gaps, and the axes in the order of `like`. A part of a bucket stays where it is.
    #[track_caller]
    pub(crate) fn as_one_run(&self, like: &View) -> Result<Tensor> {
        let packed = like.packed_as(self.dtype())?;
        let is_fit = self.view.is_one_run() && self.view.has_layout_of(&packed);
        if is_fit { Ok(self.detach()) } else { self.detach().laid_out_as(&packed) }
    }

    /// The elements of a tensor that is one run, in the order in which they lie.
    pub(crate) fn as_vector(&self) -> Result<Tensor> {
        Ok(self.with_view(View::strided(self.dtype(), &[self.len()], &[1], self.view.offset())?))
    }

    /// This gradient, laid out as `weights`.
    #[track_caller]
    pub(crate) fn as_gradient_of(&self, weights: &State) -> Result<Tensor> {
        require!(
            self,
            "update",
            self.shape() == weights.shape(),
            "the gradient {self:?} does not fit {weights:?}"
        );
        self.as_one_run(weights.view())
    }
}

impl Shared<'_> {
    fn inputs<'a>(&'a self, others: impl Iterator<Item = &'a Tensor>) -> Vec<&'a Tensor> {
        [self.flags, self.counts, self.rate, self.scale].into_iter().chain(others).collect()
    }
}

impl<'a> Fused<'a> {
    /// With weight `decay`. `stamps` has an i64 for each count, which starts at that count or above.
    #[track_caller]
    pub fn new(rule: Rule, decay: f64, targets: Vec<Target<'a>>, stamps: &'a State) -> Result<Fused<'a>> {
        let bf16_copy = targets.iter().any(|target| target.states.len() > 1 + rule.moments());
        let stored = targets.first().map_or(DType::F32, |target| target.states[0].dtype());
        let positions = targets.iter().map(|target| (target.position, target.start)).collect();
        let gradients = targets.iter().map(|target| target.gradient.as_gradient_of(target.states[0]));
        let gradients = gradients.collect::<Result<_>>()?;
        let states = targets.into_iter().flat_map(|target| target.states).chain([stamps]).collect();
        Ok(Fused { op: Update { rule, decay, positions, bf16_copy, stored }, gradients, states })
    }

    /// Raises the i64 `verdict` if the update would not be finite. `bound` is from [`clip`].
    ///
    /// An eager update takes its memory here, so that a lack of it changes nothing.
    #[track_caller]
    pub fn check(&self, shared: Shared<'_>, bound: Option<&Tensor>, verdict: &State) -> Result<()> {
        if !recorder::is_recording() {
            // Tensors that were read from them get their copies.
            State::begin_writing(&self.states, &Worker::stream_on(verdict.device())?)?;
        }
        let inputs = shared.inputs(self.gradients.iter());
        let count = inputs.len() + self.states.len() + 2;
        let (mut views, mut data) = (Views::with_capacity(count), Vec::with_capacity(count));
        let states = self.states.iter().map(|state| state.get());
        for input in inputs.into_iter().cloned().map(Ok).chain(states).chain(bound.cloned().map(Ok)) {
            let input = input?;
            views.push(input.view);
            data.push(input.data);
        }
        views.push(verdict.view().clone());
        let op = CheckUpdate { update: self.op.clone(), is_bounded: bound.is_some() };
        dispatch(Arc::new(op), views, &Vec::from_iter(&data), &[verdict], verdict.device()).map(drop)
    }

    /// Updates the targets whose flags are set.
    #[track_caller]
    pub fn apply(self, shared: Shared<'_>) -> Result<()> {
        apply_to_states(self.op, &shared.inputs(self.gradients.iter()), &self.states).map(drop)
    }
}

/// Decides which parameters an update changes, and counts it. The states are i64: the step, each parameter's count,
/// and the verdict. `names` is from `Error::name_list`.
///
/// Returns one flag for each of `used`. None is set if the f32 `loss` is not finite, after a verdict, or while an
/// error on the stream waits to be returned.
#[track_caller]
pub fn begin(loss: &Tensor, used: &Tensor, states: [&State; 3], names: Arc<str>) -> Result<Tensor> {
    let active = apply_to_states(BeginUpdate { names }, &[loss, used], &states);
    // The eager passes so far have been used, so later bad data takes back none of their statistics.
    transaction::settle();
    active?.pop().ok_or_else(|| error!(Invalid, "beginning an update gave no flags"))
}

/// Whether a part with this f32 `loss` may wait for the update after the i64 `step`, as a bool scalar. If the loss is
/// not finite, that is an error as it is in [`begin`].
#[track_caller]
pub fn admit(loss: &Tensor, step: &Tensor) -> Result<Tensor> {
    let (used, zeros) = (Tensor::full_on(loss.device(), &[1], true.into(), DType::Bool)?, step.full_like(0)?);
    let results = apply_n(
        BeginUpdate { names: "".into() },
        &[loss, &used, step, &step.full_like(0)?.reshape([1])?, &zeros],
    );
    transaction::settle();
    results.and_then(|[_, _, _, admitted]| admitted.reshape([]))
}

/// What decides the random bits of a stochastic rounding. No two roundings in a run may have all three the same.
#[derive(Clone, Copy)]
pub struct Noise<'a> {
    /// What is rounded.
    pub tensor: usize,
    /// For a shard of that, the element at which it starts.
    pub start: usize,
    /// An i64 count of the updates.
    pub step: &'a Tensor,
    /// An f32 that tells the parts of one update apart.
    pub progress: &'a Tensor,
}

/// Adds the f32 `weight` times `gradient` to the bf16 `sum` with stochastic rounding, unless the weight is 0. That happens
/// in place, and bad data later in the step does not take it back.
#[track_caller]
pub fn accumulate(sum: &State, weight: &Tensor, gradient: &Tensor, noise: Noise<'_>) -> Result<()> {
    let gradient = gradient.detach().laid_out_as(&sum.view().packed_as(gradient.dtype())?)?;
    let inputs = [&gradient, weight, noise.step, noise.progress];
    apply_to_states(Accumulate { tensor: noise.tensor, start: noise.start }, &inputs, &[sum]).map(drop)
}

/// Sets a sum to 0 in place, once all that reads it has run.
#[track_caller]
pub fn clear(sum: &State) -> Result<()> {
    sum.paste(&Tensor::full_on(sum.device(), &[], 0.into(), sum.dtype())?.broadcast_to(sum.shape())?)
}

/// `value` in bf16, with stochastic rounding.
#[track_caller]
pub fn round(value: &Tensor, noise: Noise<'_>) -> Result<Tensor> {
    let zeros = Tensor::full_on(value.device(), value.shape(), 0.into(), DType::Bf16)?;
    let (value, one) =
        (value.detach().laid_out_as(&zeros.view.packed_as(value.dtype())?)?, noise.progress.full_like(1)?);
    let inputs = [&value, &one, noise.step, noise.progress, &zeros];
    apply_n(Accumulate { tensor: noise.tensor, start: noise.start }, &inputs).map(|[rounded]| rounded)
}

/// The f32 factor that is `scale` and also clips `gradients` at the norm `limit`, and their norm with it.
#[track_caller]
pub fn clip(gradients: &[&Tensor], scale: &Tensor, limit: f64) -> Result<[Tensor; 2]> {
    let packed =
        gradients.iter().map(|tensor| tensor.as_one_run(&tensor.view)).collect::<Result<Vec<_>>>()?;
    apply_n(Clip { limit }, &Vec::from_iter([scale].into_iter().chain(&packed)))
}
