//! One parameter: its master weights, the forms derived from them, and where its gradient goes.

use std::fmt;
use std::sync::Arc;

use hotloop_hl::{Result, ensure};
use hotloop_math::{DType, Gradients, Leaf, Modes, State, Switch, Tensor, fp8};

use super::copy::RoundedCopy;
use super::form::{Form, Forms};
use super::shards::{Shards, Whole};
use super::{BaseStorage, Precision};
use crate::parallel::{Sharded, Sharding};

/// One trainable tensor: f32 master weights and, in mixed precision, a bf16 copy; or with
/// [bf16 state](crate::Params::with_state) the bf16 weights alone. Clones refer to the same one.
#[derive(Clone)]
pub struct Param(Arc<Inner>);

struct Inner {
    name: String,
    shape: Vec<usize>,
    precision: Precision,
    /// For a base's matrix, this is whatever is stored. With shards, it is this rank's.
    master: State,
    copy: RoundedCopy,
    shards: Option<Shards>,
    is_base: bool,
    leaf: Leaf,
    frozen: Switch,
    forms: Forms,
    /// Has steps recorded again when a form is added.
    form_count: Switch,
}

impl Inner {
    fn new(name: String, (master, shards): (State, Option<Shards>), precision: Precision) -> Inner {
        let whole = shards.as_ref().map_or(master.view(), |own| own.sharded.layout().whole());
        Inner {
            name,
            shape: whole.shape().to_vec(),
            precision,
            master,
            copy: RoundedCopy::new(None),
            shards,
            is_base: false,
            leaf: Leaf::new(),
            frozen: Switch::new(false),
            forms: Forms::default(),
            form_count: Switch::new(0u8),
        }
    }

    #[track_caller]
    fn with_rounded_copy(self) -> Result<Inner> {
        let dtype = self.precision.dtype();
        if dtype == DType::F32 || self.master.dtype() != DType::F32 {
            return Ok(self);
        }
        let copy = State::init(|| self.master.get()?.cast(dtype))?;
        let copy = self.shards.iter().fold(copy, |copy, own| own.sharded.with(copy));
        Ok(Inner { copy: RoundedCopy::new(Some(copy)), ..self })
    }
}

impl Param {
    #[track_caller]
    pub(super) fn trainable(
        name: String,
        master: State,
        precision: Precision,
        sharding: Sharding,
    ) -> Result<Param> {
        let stored = Shards::split(master, sharding, precision.dtype())?;
        Ok(Param(Arc::new(Inner::new(name, stored, precision).with_rounded_copy()?)))
    }

    /// With no rounded copy, which would miss other code's writes to `master`. That stays whole.
    #[track_caller]
    pub(super) fn adopted(
        name: String,
        master: State,
        precision: Precision,
        sharding: Sharding,
    ) -> Result<Param> {
        let (shard, mut shards) = Shards::split(master.clone(), sharding, DType::F32)?;
        shards.iter_mut().for_each(|own| own.whole = Whole::Adopted(master.clone()));
        Ok(Param(Arc::new(Inner::new(name, (shard, shards), precision))))
    }

    /// Likewise, where other code holds only the `shard`.
    pub(super) fn of_shard(name: String, shard: State, sharded: Sharded, precision: Precision) -> Param {
        let stored = (sharded.with(shard), Some(Shards { sharded, whole: Whole::Gathered }));
        Param(Arc::new(Inner::new(name, stored, precision)))
    }

    #[track_caller]
    pub(super) fn of_base(
        name: String,
        value: &Tensor,
        precision: Precision,
        storage: BaseStorage,
        sharding: Sharding,
    ) -> Result<Param> {
        let (value, shape) = (value.detach(), value.shape().to_vec());
        let with = |stored| Inner { shape, is_base: true, ..Inner::new(name, stored, precision) };
        // Vectors take no room to speak of, and norms use theirs in f32.
        if value.rank() < 2 {
            return Ok(Param(Arc::new(
                with((State::new(&value.cast(DType::F32)?)?, None)).with_rounded_copy()?,
            )));
        }
        // A base has nothing but the weights that layers compute with.
        let sharding = if sharding == Sharding::All { sharding } else { Sharding::None };
        let (stored, form) = storage.store(&value, precision.dtype(), sharding)?;
        let param = Param(Arc::new(with(Shards::split(stored, sharding, precision.dtype())?)));
        form.into_iter().for_each(|form| param.add_form(form));
        Ok(param)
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
        &self.0.shape
    }

    /// The type that layers compute in.
    pub(crate) fn dtype(&self) -> DType {
        self.0.precision.dtype()
    }

    /// The value to compute with, in the set's precision, and pruned if it is sparse. It is tracked unless the
    /// parameter is frozen.
    #[track_caller]
    pub fn value(&self) -> Result<Tensor> {
        self.value_for(true)
    }

    /// The rows of the value at `indices`.
    #[track_caller]
    pub(crate) fn rows(&self, indices: &Tensor) -> Result<Tensor> {
        self.value_for(false)?.gather_rows(indices)
    }

    /// The value, for an operation whose gradient does or does not read it again.
    #[track_caller]
    fn value_for(&self, is_read_again: bool) -> Result<Tensor> {
        match self.last_form(is_read_again)? {
            (source, Some(form)) => form.derive(&source),
            (value, None) => Ok(value),
        }
    }

    /// One pass of a linear layer with this weight.
    #[track_caller]
    pub(crate) fn linear(&self, input: &Tensor, bias: Option<&Param>) -> Result<Tensor> {
        let is_fp8 = self.0.precision == Precision::Fp8;
        // An fp8 matmul makes its codes from the master weights.
        if is_fp8
            && self.shards().is_none()
            && self.0.forms.iter().next().is_none()
            && fp8::takes(input, self.shape())
        {
            self.0.copy.drop_unread();
        }
        let ((source, form), bias) = (self.last_form(true)?, bias.map(Param::value).transpose()?);
        let input = input.cast(self.dtype())?;
        let _modes = is_fp8.then(|| Modes::current().with_fp8(true).enter());
        match form {
            Some(form) => form.linear(&input, &source, bias.as_ref()),
            None => input.linear(&source, bias.as_ref()),
        }
    }

    /// The last form that a pass derives, if any, after its source.
    #[track_caller]
    fn last_form(&self, is_read_again: bool) -> Result<(Tensor, Option<&dyn Form>)> {
        let (mut source, mut last) = (self.last_stored(is_read_again)?, None);
        for form in self.derived_forms() {
            if let Some(earlier) = last.replace(form) {
                source = earlier.derive(&source)?;
            }
        }
        Ok((source, last))
    }

    #[track_caller]
    fn last_stored(&self, is_read_again: bool) -> Result<Tensor> {
        let stored = self.last_state();
        let dtype = if self.is_base() { stored.dtype() } else { self.dtype() };
        // A parameter with no copy is rounded here, before it is tracked, so that its gradient is not widened.
        Ok(self.tracked(self.read(&stored, dtype, is_read_again)?))
    }

    /// The f32 value. It is tracked unless the parameter is frozen.
    #[track_caller]
    pub fn master(&self) -> Result<Tensor> {
        if self.is_base() && self.shape().len() >= 2 {
            return self.value()?.cast(DType::F32);
        }
        Ok(self.tracked(self.read(self.master_state(), DType::F32, true)?))
    }

    /// Replaces the value, and refreshes the bf16 copy. If it is sharded, all ranks call this, and rank 0's value counts.
    #[track_caller]
    pub fn assign(&self, value: &Tensor) -> Result<()> {
        ensure!(!self.is_base(), "cannot assign to {self:?}, which belongs to a base model");
        match self.shards() {
            Some(shards) => self.assign_shards(shards, value),
            None => self.assign_own(value),
        }
    }

    /// Replaces what this rank holds.
    #[track_caller]
    pub(crate) fn assign_own(&self, value: &Tensor) -> Result<()> {
        for state in self.states() {
            state.assign(value)?;
        }
        Ok(())
    }

    /// This parameter's gradient, if the loss depends on it and it is not frozen.
    pub fn gradient<'a>(&self, gradients: &'a Gradients) -> Option<&'a Tensor> {
        gradients.of_leaf(&self.0.leaf)
    }

    /// A frozen parameter gets no gradient and no update. Steps that use it are recorded again. A base stays frozen.
    pub fn set_frozen(&self, frozen: bool) {
        self.0.frozen.set(frozen);
    }

    /// Whether the parameter is frozen.
    pub fn is_frozen(&self) -> bool {
        self.is_base() || self.0.frozen.is_on()
    }

    /// Whether the parameter belongs to a [base model](crate::Params::as_base), and so never changes.
    pub fn is_base(&self) -> bool {
        self.0.is_base
    }

    pub(crate) fn has_form(&self, name: &str) -> bool {
        self.0.forms.iter().any(|form| form.name() == name)
    }

    pub(crate) fn add_form(&self, form: impl Form + 'static) {
        self.0.forms.push(Box::new(form));
        self.0.form_count.set(self.0.forms.iter().count() as u64);
    }

    /// The forms that each pass derives, in order.
    pub(crate) fn derived_forms(&self) -> impl Iterator<Item = &dyn Form> {
        let forms = self.0.forms.iter().take(self.0.form_count.get() as usize);
        forms.filter(|form| form.is_on())
    }

    /// What a file of weights holds for the f32 value `master`, as the next pass would use it.
    pub(crate) fn export(&self, mut master: Tensor) -> Result<Tensor> {
        let mut earlier: Option<(Tensor, &dyn Form)> = None;
        for form in self.derived_forms() {
            let source =
                earlier.map_or_else(|| self.last_stored(false), |(source, form)| form.derive(&source))?;
            master = form.export(master, &source)?;
            earlier = Some((source, form));
        }
        Ok(master)
    }

    fn tracked(&self, value: Tensor) -> Tensor {
        if Modes::current().gradients && !self.is_frozen() { self.0.leaf.track(&value) } else { value }
    }

    pub(crate) fn master_state(&self) -> &State {
        &self.0.master
    }

    pub(super) fn shards(&self) -> Option<&Shards> {
        self.0.shards.as_ref()
    }

    /// The one that passes read.
    pub(super) fn last_state(&self) -> State {
        self.0.copy.read().unwrap_or_else(|| self.master_state().clone())
    }

    pub(crate) fn rounded_copy(&self) -> Option<State> {
        self.0.copy.state()
    }

    /// All that a new value is written to.
    pub(crate) fn states(&self) -> impl Iterator<Item = State> {
        std::iter::once(self.master_state().clone()).chain(self.rounded_copy())
    }
}

impl fmt::Debug for Param {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}", self.name(), self.shape())
    }
}
