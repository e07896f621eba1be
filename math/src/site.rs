//! Labels for people: an operation's layer, and the line of user code behind it. They reach errors and profiles, and
//! decide no result.

use std::cell::{Cell, RefCell};
use std::marker::PhantomData;
use std::panic::Location;
use std::sync::Arc;

use hotloop_hl::{Device, Error};

pub(crate) type Caller = &'static Location<'static>;

/// The path of an operation's layer. It can only be shown.
#[derive(Clone, Default)]
pub(crate) struct Label(Option<Arc<str>>);

thread_local! {
    static LABEL: RefCell<Label> = const { RefCell::new(Label(None)) };
    /// Set while the library works for a line of user code that is not the direct caller.
    static ON_BEHALF_OF: Cell<Option<Caller>> = const { Cell::new(None) };
}

impl Label {
    pub fn current() -> Label {
        LABEL.try_with(|label| label.borrow().clone()).unwrap_or_default()
    }
}

impl std::fmt::Display for Label {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.0.as_deref().unwrap_or_default())
    }
}

/// The line of user code behind the running call.
#[track_caller]
#[inline]
pub(crate) fn caller() -> Caller {
    ON_BEHALF_OF.get().unwrap_or(Location::caller())
}

/// Makes an error name `operation`, `device` and the caller.
#[track_caller]
#[inline]
pub(crate) fn blame(operation: &str, device: Device) -> impl Fn(Error) -> Error + Copy + use<'_> {
    let caller = caller();
    move |error| error.during(operation).on(device).at(caller)
}

/// Labels the operations of the calling thread until it is dropped. Their gradients inherit the labels.
#[must_use = "the label ends when the scope is dropped"]
pub struct Scope {
    label: Label,
    caller: Option<Caller>,
    not_send: PhantomData<*const ()>,
}

impl Scope {
    /// Labels operations with the path of a layer, such as `blocks.3.attention`.
    pub fn layer(path: impl Into<Arc<str>>) -> Scope {
        Self::enter(Label(Some(path.into())), ON_BEHALF_OF.get())
    }

    /// Makes the errors of operations name the caller of this function.
    #[track_caller]
    #[doc(hidden)]
    pub fn on_behalf_of_caller() -> Scope {
        Self::enter(Label::current(), Some(caller()))
    }

    pub(crate) fn enter(label: Label, caller: Option<Caller>) -> Scope {
        let label = LABEL.try_with(|current| current.replace(label)).unwrap_or_default();
        Scope { label, caller: ON_BEHALF_OF.replace(caller), not_send: PhantomData }
    }
}

impl Drop for Scope {
    fn drop(&mut self) {
        let _ = LABEL.try_with(|current| current.replace(std::mem::take(&mut self.label)));
        ON_BEHALF_OF.set(self.caller);
    }
}
