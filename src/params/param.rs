//! One parameter: its master weights, their bf16 copy, and where its gradient goes.

use std::fmt;
use std::sync::{Arc, OnceLock};

use hotloop_hl::{Result, ensure};
use hotloop_math::{Gradients, Leaf, Modes, State, Switch, Tensor};

use super::{Params, Precision};
use crate::nn::sparsity::{Pruner, Sparsity};

/// One trainable tensor: f32 master weights and, in bf16, a bf16 copy. Clones refer to the same one.
#[derive(Clone)]
pub struct Param(Arc<Inner>);

struct Inner {
    name: String,
    master: State,
    bf16_copy: Option<State>,
    leaf: Leaf,
    frozen: Switch,
    pruner: OnceLock<Pruner>,
    /// Has steps recorded again when the pruner comes.
    has_pruner: Switch,
}

impl Param {
    #[track_caller]
    pub(super) fn new(name: String, master: State, precision: Precision) -> Result<Param> {
        let bf16_copy = || State::init(|| master.get()?.cast(precision.dtype()));
        let bf16_copy = (precision != Precision::F32).then(bf16_copy).transpose()?;
        let (frozen, has_pruner) = (Switch::new(false), Switch::new(false));
        Ok(Param(Arc::new(Inner {
            name,
            master,
            bf16_copy,
            leaf: Leaf::new(),
            frozen,
            pruner: OnceLock::new(),
            has_pruner,
        })))
    }

    /// The same for clones, and for no other parameter that is alive.
    pub(super) fn id(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    /// The full name that it was first given.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        self.0.master.shape()
    }

    /// The value to compute with, in the set's precision, and pruned if it is sparse. It is tracked unless the
    /// parameter is frozen.
    #[track_caller]
    pub fn value(&self) -> Result<Tensor> {
        let value = self.unpruned()?;
        match self.pruner() {
            Some(pruner) => pruner.masked(&value, &pruner.mask(&value)?),
            None => Ok(value),
        }
    }

    #[track_caller]
    pub(crate) fn unpruned(&self) -> Result<Tensor> {
        Ok(self.tracked(self.bf16_state().unwrap_or(self.master_state()).get()?))
    }

    /// The f32 value. It is tracked unless the parameter is frozen.
    #[track_caller]
    pub fn master(&self) -> Result<Tensor> {
        Ok(self.tracked(self.master_state().get()?))
    }

    /// Replaces the value, and refreshes the bf16 copy.
    #[track_caller]
    pub fn assign(&self, value: &Tensor) -> Result<()> {
        self.master_state().assign(value)?;
        match self.bf16_state() {
            Some(bf16_copy) => bf16_copy.assign(value),
            None => Ok(()),
        }
    }

    /// This parameter's gradient, if the loss depends on it and it is not frozen.
    pub fn gradient<'a>(&self, gradients: &'a Gradients) -> Option<&'a Tensor> {
        gradients.of_leaf(&self.0.leaf)
    }

    /// A frozen parameter gets no gradient and no update. Steps that use it are recorded again.
    pub fn set_frozen(&self, frozen: bool) {
        self.0.frozen.set(frozen);
    }

    /// Whether the parameter is frozen.
    pub fn is_frozen(&self) -> bool {
        self.0.frozen.is_on()
    }

    /// The mask's states go into `params`.
    pub(crate) fn sparsify(&self, sparsity: &Sparsity, params: &Params) -> Result<()> {
        ensure!(self.shape().len() == 2, "{self:?} is not a matrix");
        ensure!(self.0.pruner.get().is_none(), "{self:?} is sparse already");
        let pruner = Pruner::new(sparsity, params, self.master_state())?;
        self.0.pruner.get_or_init(|| pruner);
        self.0.has_pruner.set(true);
        Ok(())
    }

    /// None while the parameter is dense.
    pub(crate) fn pruner(&self) -> Option<&Pruner> {
        self.0.has_pruner.is_on().then(|| self.0.pruner.get()).flatten().filter(|pruner| pruner.is_on())
    }

    /// What a file of weights holds: the f32 value, pruned as the next pass would.
    pub(crate) fn saved(&self) -> Result<Tensor> {
        let master = self.master_state().get()?;
        match self.pruner() {
            Some(pruner) => pruner.mask(&self.unpruned()?)?.select(&master, 0),
            None => Ok(master),
        }
    }

    fn tracked(&self, value: Tensor) -> Tensor {
        if Modes::current().gradients && !self.is_frozen() { self.0.leaf.track(&value) } else { value }
    }

    pub(crate) fn master_state(&self) -> &State {
        &self.0.master
    }

    pub(crate) fn bf16_state(&self) -> Option<&State> {
        self.0.bf16_copy.as_ref()
    }
}

impl fmt::Debug for Param {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}", self.name(), self.shape())
    }
}
