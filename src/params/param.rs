//! One parameter: its master weights, the forms derived from them, and where its gradient goes.

use std::fmt;
use std::sync::Arc;

use hotloop_hl::{Result, ensure};
use hotloop_math::{DType, Gradients, Leaf, Modes, State, Switch, Tensor};

use super::form::{Form, Forms, Rounded};
use super::{BaseStorage, Precision};

/// One trainable tensor: f32 master weights and, in mixed precision, a bf16 copy; or with
/// [bf16 state](crate::Params::with_state) the bf16 weights alone. Clones refer to the same one.
#[derive(Clone)]
pub struct Param(Arc<Inner>);

struct Inner {
    name: String,
    shape: Vec<usize>,
    precision: Precision,
    /// For a base's matrix, this is whatever is stored.
    master: State,
    is_base: bool,
    leaf: Leaf,
    frozen: Switch,
    forms: Forms,
    /// Has steps recorded again when a form is added.
    form_count: Switch,
}

impl Inner {
    fn new(name: String, master: State, precision: Precision) -> Inner {
        Inner {
            name,
            shape: master.shape().to_vec(),
            precision,
            master,
            is_base: false,
            leaf: Leaf::new(),
            frozen: Switch::new(false),
            forms: Forms::default(),
            form_count: Switch::new(0u8),
        }
    }
}

impl Param {
    #[track_caller]
    pub(super) fn trainable(name: String, master: State, precision: Precision) -> Result<Param> {
        Param(Arc::new(Inner::new(name, master, precision))).with_rounded_copy()
    }

    /// With no rounded copy, which would miss other code's writes to `master`.
    pub(super) fn adopted(name: String, master: State, precision: Precision) -> Param {
        Param(Arc::new(Inner::new(name, master, precision)))
    }

    #[track_caller]
    pub(super) fn of_base(
        name: String,
        value: &Tensor,
        precision: Precision,
        storage: BaseStorage,
    ) -> Result<Param> {
        let (value, shape) = (value.detach(), value.shape().to_vec());
        let with =
            |stored| Param(Arc::new(Inner { shape, is_base: true, ..Inner::new(name, stored, precision) }));
        // Vectors take no room to speak of, and norms use theirs in f32.
        if value.rank() < 2 {
            return with(State::new(&value.cast(DType::F32)?)?).with_rounded_copy();
        }
        let (stored, form) = storage.store(&value, precision.dtype())?;
        let param = with(stored);
        form.into_iter().for_each(|form| param.add_form(form));
        Ok(param)
    }

    #[track_caller]
    fn with_rounded_copy(self) -> Result<Param> {
        if self.dtype() != DType::F32 && self.master_state().dtype() == DType::F32 {
            self.add_form(Rounded(State::init(|| self.master_state().get()?.cast(self.dtype()))?));
        }
        Ok(self)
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
        match self.last_form()? {
            (source, Some(form)) => form.derive(&source),
            (value, None) => Ok(value),
        }
    }

    /// One pass of a linear layer with this weight.
    #[track_caller]
    pub(crate) fn linear(&self, input: &Tensor, bias: Option<&Param>) -> Result<Tensor> {
        let ((source, form), bias) = (self.last_form()?, bias.map(Param::value).transpose()?);
        let input = input.cast(self.dtype())?;
        let _modes = (self.0.precision == Precision::Fp8).then(|| Modes::current().with_fp8(true).enter());
        match form {
            Some(form) => form.linear(&input, &source, bias.as_ref()),
            None => input.linear(&source, bias.as_ref()),
        }
    }

    /// The last form that a pass derives, if any, after its source.
    #[track_caller]
    fn last_form(&self) -> Result<(Tensor, Option<&dyn Form>)> {
        let (mut source, mut last) = (self.last_stored()?, None);
        for form in self.derived_forms() {
            if let Some(earlier) = last.replace(form) {
                source = earlier.derive(&source)?;
            }
        }
        Ok((source, last))
    }

    #[track_caller]
    fn last_stored(&self) -> Result<Tensor> {
        let stored = self.stored_forms().last().unwrap_or(self.master_state()).get()?;
        // An adopted parameter is rounded here, before it is tracked, so that its gradient is not widened.
        Ok(self.tracked(if self.is_base() { stored } else { stored.cast(self.dtype())? }))
    }

    /// The f32 value. It is tracked unless the parameter is frozen.
    #[track_caller]
    pub fn master(&self) -> Result<Tensor> {
        if self.is_base() && self.shape().len() >= 2 {
            return self.value()?.cast(DType::F32);
        }
        Ok(self.tracked(self.master_state().get()?.cast(DType::F32)?))
    }

    /// Replaces the value, and refreshes the bf16 copy.
    #[track_caller]
    pub fn assign(&self, value: &Tensor) -> Result<()> {
        ensure!(!self.is_base(), "cannot assign to {self:?}, which belongs to a base model");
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

    /// Forms that are stored come before those that are not.
    pub(crate) fn add_form(&self, form: impl Form + 'static) {
        self.0.forms.push(Box::new(form));
        self.0.form_count.set(self.0.forms.iter().count() as u64);
    }

    /// The forms that each pass derives, in order.
    pub(crate) fn derived_forms(&self) -> impl Iterator<Item = &dyn Form> {
        let forms = self.0.forms.iter().take(self.0.form_count.get() as usize);
        forms.filter(|form| form.stored().is_none() && form.is_on())
    }

    /// What a file of weights holds for the f32 value `master`, as the next pass would use it.
    pub(crate) fn export(&self, mut master: Tensor) -> Result<Tensor> {
        let mut earlier: Option<(Tensor, &dyn Form)> = None;
        for form in self.derived_forms() {
            let source = earlier.map_or_else(|| self.last_stored(), |(source, form)| form.derive(&source))?;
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

    pub(crate) fn stored_forms(&self) -> impl Iterator<Item = &State> {
        self.0.forms.iter().filter_map(Form::stored)
    }

    /// All that a new value is written to.
    pub(crate) fn states(&self) -> impl Iterator<Item = &State> {
        std::iter::once(self.master_state()).chain(self.stored_forms())
    }
}

impl fmt::Debug for Param {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}", self.name(), self.shape())
    }
}
