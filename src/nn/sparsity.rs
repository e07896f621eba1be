//! Training with 2:4 sparse weights: the settings, and what a sparse parameter keeps between steps.

use hotloop_hl::ensure;
use hotloop_math::sparse::training;

use crate::params::form::Form;
use crate::{DType, Modes, Param, Params, Result, State, Switch, Tensor};

/// Sparse matmuls repay their pruning and packing from this many rows of input, and this width of each side of
/// the weight. `docs/sparse.md` has the measurements. A timing would choose differently from run to run.
const LEAST_ROWS: usize = 24576;
const LEAST_WIDTH: usize = 2048;

const SPARSE: &str = "sparse";

/// How layers train with 2:4 sparse weights. [`Linear::sparsify`](crate::Linear::sparsify) applies it.
///
/// The master weights stay dense, and all get a gradient, so a pruned one can come back. Clones share
/// [`set_dense`](Self::set_dense).
///
/// ```
/// use hotloop::sparse::Sparsity;
/// use hotloop::{Linear, Params, Precision};
///
/// let layer = Linear::new(Params::new(Precision::Bf16), 8, 4)?;
/// layer.sparsify(&Sparsity::new().renew_every(40))?;
/// assert_eq!(layer.weight().value()?.eq(0)?.sum()?.item::<i64>()?, 16);
/// # Ok::<(), hotloop::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Sparsity {
    /// None for a mask that is never renewed.
    every: Option<u32>,
    decay: f64,
    is_forced: bool,
    dense: Switch,
}

impl Sparsity {
    /// Prunes anew in each training pass.
    pub fn new() -> Sparsity {
        Sparsity { every: Some(1), decay: 0.0, is_forced: false, dense: Switch::new(false) }
    }

    /// Keeps each mask for this many training passes of the layer.
    pub fn renew_every(self, passes: u32) -> Sparsity {
        Sparsity { every: Some(passes), ..self }
    }

    /// Keeps the mask of the first training pass, to fine-tune a trained model. Pruned weights get no gradient.
    pub fn fixed(self) -> Sparsity {
        Sparsity { every: None, ..self }
    }

    /// Adds `decay` times each pruned weight to its gradient, so that masks change less often. 0 at first.
    pub fn decay(self, decay: f64) -> Sparsity {
        Sparsity { decay, ..self }
    }

    /// Uses sparse matmuls even at sizes where dense ones of the masked weights are faster.
    pub fn forced(self, is_forced: bool) -> Sparsity {
        Sparsity { is_forced, ..self }
    }

    /// Turns the layers dense, as for the end of a run, or sparse again. A checkpoint does not hold this, so set it
    /// from the step's number.
    pub fn set_dense(&self, dense: bool) {
        self.dense.set(dense);
    }

    /// Gives `weight` its sparse form. The mask's states go into `params`.
    pub(super) fn apply(&self, weight: &Param, params: &Params) -> Result<()> {
        ensure!(weight.shape().len() == 2, "{weight:?} is not a matrix");
        ensure!(!weight.is_base(), "{weight:?} belongs to a base model, which never changes");
        ensure!(!weight.has_form(SPARSE), "{weight:?} is sparse already");
        weight.add_form(Pruner::new(self, params, weight)?);
        Ok(())
    }
}

impl Default for Sparsity {
    fn default() -> Self {
        Self::new()
    }
}

/// A parameter's 2:4 form.
struct Pruner {
    settings: Sparsity,
    /// The mask, and the passes since it was renewed. At 0 it is due. None if it always is.
    kept: Option<[State; 2]>,
}

impl Pruner {
    fn new(settings: &Sparsity, params: &Params, weight: &Param) -> Result<Pruner> {
        let Sparsity { every, decay, .. } = *settings;
        ensure!(every != Some(0), "a mask cannot be renewed every 0 passes");
        ensure!(
            decay >= 0.0 && decay.is_finite(),
            "the decay is {decay}; it must be finite and not negative"
        );
        let zeros = |name, shape: &[usize], dtype| {
            params.state(name, || Tensor::zeros(shape, dtype)?.to_device(weight.master_state().device()))
        };
        let kept = match every {
            Some(1) => None,
            _ => Some([zeros("mask", weight.shape(), DType::Bool)?, zeros("mask_age", &[], DType::I64)?]),
        };
        Ok(Pruner { settings: settings.clone(), kept })
    }

    /// The mask that the next pass uses.
    #[track_caller]
    fn mask(&self, weight: &Tensor) -> Result<Tensor> {
        match &self.kept {
            Some([mask, age]) => training::mask(weight, Some([&mask.get()?, &age.get()?.eq(0)?])),
            None => training::mask(weight, None),
        }
    }

    /// `weight`, with zeros outside `mask`.
    #[track_caller]
    fn masked(&self, weight: &Tensor, mask: &Tensor) -> Result<Tensor> {
        let (masked, decay, mask) = (mask.select(weight, 0)?, self.settings.decay, mask.clone());
        if self.settings.every.is_none() {
            return Ok(masked);
        }
        Ok(masked.with_gradient(&[weight], move |back, _| {
            if decay == 0.0 {
                return Ok(back.gradient.clone());
            }
            let inputs = [back.gradient, &back.inputs[0], &mask];
            Tensor::map(inputs, back.gradient.dtype(), |[own, weight, kept]| {
                kept.select(own, own + weight * decay)
            })
        }))
    }
}

impl Form for Pruner {
    fn name(&self) -> &'static str {
        SPARSE
    }

    fn is_on(&self) -> bool {
        !self.settings.dense.is_on()
    }

    #[track_caller]
    fn derive(&self, weight: &Tensor) -> Result<Tensor> {
        self.masked(weight, &self.mask(weight)?)
    }

    fn export(&self, weights: Tensor, source: &Tensor) -> Result<Tensor> {
        self.mask(source)?.select(&weights, 0)
    }

    /// The mask's age. A mask that was chosen for the old weights would zero some of the new ones.
    fn reset_by_load(&self) -> Option<&State> {
        self.settings.every.and(self.kept.as_ref()).map(|[_, age]| age)
    }

    #[track_caller]
    fn linear(&self, input: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
        let (mask, modes, [outputs, inputs]) = (self.mask(weight)?, Modes::current(), weight.dims()?);
        let masked = self.masked(weight, &mask)?;
        let pays = outputs.min(inputs) >= LEAST_WIDTH && input.len() / inputs >= LEAST_ROWS;
        let output = if pays || self.settings.is_forced {
            training::linear(input, &masked, bias)?
        } else {
            input.linear(&masked, bias)?
        };
        if let Some([kept, age]) = self.kept.as_ref().filter(|_| modes.training && modes.gradients) {
            let older = age.get()?.add(1)?;
            kept.assign(&mask)?;
            age.assign(&older.eq(self.settings.every.map_or(0, i64::from))?.select(0, &older)?)?;
        }
        Ok(output)
    }
}
