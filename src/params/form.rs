//! The forms that a parameter derives from its weights in each pass, such as a 2:4 sparse matrix.

use std::sync::OnceLock;

use hotloop_hl::Result;
use hotloop_math::{State, Tensor};

/// One derived form. Its source is the form before it, or else the stored weights.
pub(crate) trait Form: Send + Sync {
    /// What tells this kind of form from the others.
    fn name(&self) -> &'static str;

    /// Whether passes use the form now.
    fn is_on(&self) -> bool {
        true
    }

    /// The form of `source`.
    #[track_caller]
    fn derive(&self, source: &Tensor) -> Result<Tensor>;

    /// One pass of a linear layer whose weight is the form of `source`.
    #[track_caller]
    fn linear(&self, input: &Tensor, source: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
        input.linear(&self.derive(source)?, bias)
    }

    /// What a file of weights holds in place of the f32 `weights`.
    fn export(&self, weights: Tensor, _source: &Tensor) -> Result<Tensor> {
        Ok(weights)
    }

    /// A state that describes the old weights, and that loading new ones sets to zero.
    fn reset_by_load(&self) -> Option<&State> {
        None
    }
}

/// A list that only grows, and so lends its forms out with no lock.
#[derive(Default)]
pub(super) struct Forms(OnceLock<(Box<dyn Form>, Box<Forms>)>);

impl Forms {
    pub fn push(&self, form: Box<dyn Form>) {
        let (mut list, mut link) = (self, (form, Box::default()));
        while let Err(back) = list.0.set(link) {
            (list, link) = (&list.0.wait().1, back);
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &dyn Form> {
        std::iter::successors(self.0.get(), |(_, rest)| rest.0.get()).map(|(form, _)| &**form)
    }
}
