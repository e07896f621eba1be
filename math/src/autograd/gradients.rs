//! What `backward` returns.

use std::cell::RefCell;
use std::fmt;
use std::sync::Arc;

use hotloop_hl::{Device, Result, error};
use hotloop_kernels::DType;
use rustc_hash::FxHashMap;

use super::Leaf;
use super::backward::{self, Leaves};
use super::deferred::Deferred;
use super::role::Divisor;
use super::weights::{MARKS, Weight, Weights};
use crate::formula::map;
use crate::region::Phase;
use crate::tensor::require;
use crate::transaction::{self, Journal};
use crate::{Modes, Operand, Tensor, no_grad};

thread_local!(static RUNNING: RefCell<Option<Weight>> = const { RefCell::new(None) });

/// Inside a gradient rule: the f32 weight of the loss, unless the gradients are weighted already.
pub(crate) fn loss_weight(device: Device) -> Result<Option<Tensor>> {
    let Some(weight) = RUNNING.with_borrow(Clone::clone) else { return Ok(None) };
    weight.tensor(&Tensor::full_on(device, &[], 0.into(), DType::F32)?).map(Some)
}

/// The gradients of one loss, and how many things that loss averaged over.
///
/// The count lets gradients of batches of different sizes be averaged correctly.
#[derive(Clone)]
pub struct Gradients {
    values: Leaves,
    loss: Tensor,
    weights: Weights,
    /// So that an update that is refused can take back the statistics of the pass, even if its graph is gone.
    _unsettled: Vec<Arc<Journal>>,
}

impl Gradients {
    /// The gradient of a tensor that [`Tensor::tracked`] returned. It is an error if the loss does not depend on it.
    ///
    /// It has the tensor's type, unless the tensor was used more than once: that sum is f32. It has no gradient
    /// itself, so another loss can use it only after [`detach`](Tensor::detach).
    #[track_caller]
    pub fn of(&self, tensor: &Tensor) -> Result<&Tensor> {
        let leaf = tensor.edge.as_ref().filter(|edge| edge.node.rule.is_none());
        let reason =
            if leaf.is_some() { "the loss does not depend on it" } else { "it is not a result of `tracked`" };
        let found = leaf.and_then(|edge| self.values.get(&edge.node.id));
        found
            .ok_or_else(|| error!(Invalid, "{tensor:?} has no gradient: {reason}"))
            .map_err(tensor.blame("gradient"))
    }

    /// The gradient of `leaf`, if the loss depends on it.
    #[doc(hidden)]
    pub fn of_leaf(&self, leaf: &Leaf) -> Option<&Tensor> {
        self.values.get(&leaf.0.id)
    }

    /// The loss, as an f32 scalar.
    pub fn loss(&self) -> &Tensor {
        &self.loss
    }

    /// How many things the loss averaged over, as an f32 scalar: the labels that a cross-entropy counted, the
    /// elements of a mean, or the count that a sum was divided by. Of several such terms, this is the leftmost that
    /// depends on data. It is 1 for a loss that is no average.
    #[track_caller]
    pub fn weight(&self) -> Result<Tensor> {
        self.weights.groups[0].tensor(&self.loss)
    }

    /// These gradients, with one [`weight`](Gradients::weight) for the whole loss: a number or a one-element tensor
    /// that is not negative. A loss that does not show what it averaged over needs this before batches of different
    /// sizes are accumulated, or averaged over ranks.
    ///
    /// ```
    /// # use hotloop_math::Tensor;
    /// let errors = Tensor::from_slice(&[1.0f32, 2.0, 9.0], [3])?.tracked()?;
    /// let loss = errors.sum()?.div(3.0)?;
    /// let gradients = loss.backward()?.with_weight(3)?;
    /// assert_eq!(gradients.weight()?.item::<f32>()?, 3.0);
    /// # Ok::<(), hotloop_hl::Error>(())
    /// ```
    #[track_caller]
    pub fn with_weight(self, weight: impl Operand) -> Result<Gradients> {
        let weight = self.loss.full_like(1)?.mul(weight)?.bare();
        require!(
            weight,
            "with_weight",
            weight.len() == 1,
            "a weight is one number, not shape {:?}",
            weight.shape()
        );
        let weight = Weight::given(Divisor::of(&weight));
        Ok(Gradients { weights: Weights::given(weight), ..self })
    }

    /// The f32 weight of each group of the loss's terms, and the marks that all parts of a batch must agree on.
    /// A mark of 0 agrees with any.
    #[doc(hidden)]
    pub fn weights(&self) -> Result<(Vec<Tensor>, [f32; MARKS])> {
        self.weights.check()?;
        let each = self.weights.groups.iter().map(|weight| weight.tensor(&self.loss));
        Ok((each.collect::<Result<_>>()?, self.weights.marks))
    }

    /// For a loss of several groups: the gradients with each group times its f32 factor, by another backward pass.
    /// A group with no factor, or one of 0, is left out even if it is NaN.
    #[doc(hidden)]
    pub fn rescaled(&self, factors: &[Option<&Tensor>]) -> Result<Gradients> {
        let (_untracked, _phase) = (no_grad(), Phase::Backward.enter());
        let (visits, mut starts) = (&self.weights.visits, Vec::new());
        let mut reached = FxHashMap::default();
        for (index, visit) in visits.iter().enumerate() {
            let whole = || {
                Tensor::full_on(self.loss.device(), visit.edge.node.outputs[0].shape(), 1.into(), DType::F32)
            };
            let Some(gradient) = (if index == 0 { Some(whole()?) } else { reached.remove(&visit.from) })
            else {
                continue;
            };
            let Some(group) = visit.group else {
                let keep = |input, _: &_, gradient| {
                    reached.insert((index, input), gradient);
                    Ok(())
                };
                visit.edge.node.pass_back(vec![Some(gradient)], &mut Deferred::default(), keep)?;
                continue;
            };
            if let Some(factor) = factors[group] {
                let factor = factor.to_device(gradient.device())?;
                let scaled = map("weight", [&gradient, &factor], gradient.dtype(), |[gradient, factor]| {
                    factor.gt(0.0).select(gradient * factor, 0.0)
                });
                starts.push((&visit.edge, scaled?));
            }
        }
        Ok(Gradients { values: backward::run(starts)?, ..self.clone() })
    }
}

impl fmt::Debug for Gradients {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} gradients on {}", self.values.len(), self.loss.device())
    }
}

impl Tensor {
    /// The gradients of this one-element loss, for every tracked tensor and parameter that it depends on.
    ///
    /// The graph stays valid, and holds its tensors, until the loss is dropped or [detached](Tensor::detach).
    ///
    /// ```
    /// # use hotloop_math::Tensor;
    /// let x = Tensor::from_slice(&[1.0f32, 3.0], [2])?.tracked()?;
    /// let gradients = x.square()?.sum()?.backward()?;
    /// assert_eq!(gradients.of(&x)?.to_vec::<f32>()?, [2.0, 6.0]);
    /// # Ok::<(), hotloop_hl::Error>(())
    /// ```
    #[track_caller]
    pub fn backward(&self) -> Result<Gradients> {
        require!(self, "backward", self.len() == 1, "a loss has one element, not shape {:?}", self.shape());
        let Some(edge) = &self.edge else {
            let reason = match (Modes::current().gradients, self.is_gradient()) {
                (false, _) => "; gradients are off on this thread",
                (_, true) => "; it uses a gradient, which has no gradient itself",
                _ => "",
            };
            let error = error!(Invalid, "the loss depends on no tracked tensor or parameter{reason}");
            return Err(self.blame("backward")(error));
        };
        let (_untracked, _phase) = (no_grad(), Phase::Backward.enter());
        let (weights, start) = (Weights::of(edge), self.full_like(1.0)?);
        let outer = RUNNING.replace(Some(weights.groups[0].clone()));
        let values = backward::run(vec![(edge, start)]);
        RUNNING.set(outer);
        Ok(Gradients {
            values: values?,
            loss: self.bare().cast(DType::F32)?.reshape([])?,
            weights,
            _unsettled: transaction::unsettled(),
        })
    }
}
