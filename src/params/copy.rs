//! The bf16 copy of a parameter's master weights, which all that writes those writes too.

use hotloop_math::{State, Switch};
use parking_lot::Mutex;

pub(super) struct RoundedCopy {
    /// The copy, and whether a pass has read it.
    held: Mutex<(Option<State>, bool)>,
    /// Has the steps that write it recorded again when it goes.
    is_dropped: Switch,
}

impl RoundedCopy {
    pub fn new(state: Option<State>) -> RoundedCopy {
        RoundedCopy { held: Mutex::new((state, false)), is_dropped: Switch::new(false) }
    }

    /// For writing.
    pub fn state(&self) -> Option<State> {
        self.held.lock().0.clone().filter(|_| !self.is_dropped.is_on())
    }

    /// For a pass. From then on, it stays.
    pub fn read(&self) -> Option<State> {
        let mut held = self.held.lock();
        held.1 = true;
        held.0.clone()
    }

    /// Frees it, unless a pass has read it.
    pub fn drop_unread(&self) {
        let mut held = self.held.lock();
        if !held.1 {
            held.0 = None;
            self.is_dropped.set(true);
        }
    }
}
