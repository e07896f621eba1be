//! Where an operation comes from: its layer, its phase of the step, and the line of user code.

use std::cell::{Cell, RefCell};
use std::marker::PhantomData;
use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use hotloop_hl::{Device, Error};

pub(crate) type Caller = &'static Location<'static>;

/// The part of a training step that an operation belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Phase {
    /// Computing the loss, and all that is in no other phase.
    Forward,
    /// Computing the gradients.
    Backward,
    /// Updating the parameters.
    Optimizer,
    /// Exchanging values with other workers. On a GPU this runs beside the other phases.
    Collective,
}

/// The layer and phase of an operation.
#[derive(Clone, Debug)]
pub(crate) struct Site {
    pub layer: Option<Arc<str>>,
    pub phase: Phase,
    /// The outermost call of [`checkpoint`] around the operation.
    pub checkpoint: Option<u64>,
}

thread_local! {
    static SITE: RefCell<Site> = const { RefCell::new(Site::NONE) };
    /// Set while the library works for a line of user code that is not the direct caller.
    static ON_BEHALF_OF: Cell<Option<Caller>> = const { Cell::new(None) };
}

impl Site {
    pub const NONE: Site = Site { layer: None, phase: Phase::Forward, checkpoint: None };

    pub fn current() -> Site {
        SITE.try_with(|site| site.borrow().clone()).unwrap_or(Site::NONE)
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
    site: Site,
    caller: Option<Caller>,
    not_send: PhantomData<*const ()>,
}

impl Scope {
    /// Labels operations with the path of a layer, such as `blocks.3.attention`.
    pub fn layer(path: impl Into<Arc<str>>) -> Scope {
        Self::enter(Site { layer: Some(path.into()), ..Site::current() }, ON_BEHALF_OF.get())
    }

    /// Labels operations with a phase, and makes their errors name the caller of this function.
    #[track_caller]
    #[doc(hidden)]
    pub fn phase(phase: Phase) -> Scope {
        Self::enter(Site { phase, ..Site::current() }, Some(caller()))
    }

    /// Makes the errors of operations name the caller of this function.
    #[track_caller]
    #[doc(hidden)]
    pub fn on_behalf_of_caller() -> Scope {
        Self::enter(Site::current(), Some(caller()))
    }

    pub(crate) fn enter(site: Site, caller: Option<Caller>) -> Scope {
        let site = SITE.try_with(|current| current.replace(site)).unwrap_or_else(|_| Site::current());
        Scope { site, caller: ON_BEHALF_OF.replace(caller), not_send: PhantomData }
    }
}

/// Runs `body`, and makes a recorded step compute its activations again in the backward pass instead of
/// keeping them: less memory for more time.
///
/// The results are the same, dropout masks included, and assignments to states happen once. What `body`
/// returns is kept. Outside a recording it is only called, and nothing is saved.
pub fn checkpoint<R>(body: impl FnOnce() -> R) -> R {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    let mut site = Site::current();
    site.checkpoint.get_or_insert_with(|| NEXT.fetch_add(1, Ordering::Relaxed));
    let _scope = Scope::enter(site, ON_BEHALF_OF.get());
    body()
}

impl Drop for Scope {
    fn drop(&mut self) {
        let _ = SITE.try_with(|current| current.replace(self.site.clone()));
        ON_BEHALF_OF.set(self.caller);
    }
}
