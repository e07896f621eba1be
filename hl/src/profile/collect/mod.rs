//! Where a GPU's times come from: CUPTI, or else events around each launch.

mod activity;
mod cupti;
mod sys;

use parking_lot::Mutex;

use crate::hooks::events;
use crate::trace::{epoch, records};

enum Collector {
    Cupti(cupti::Subscription),
    Events,
}

static COLLECTOR: Mutex<Option<Collector>> = Mutex::new(None);

/// Called when a session and an open GPU first meet, so that CUPTI is loaded no earlier.
pub(super) fn attach() {
    let mut collector = COLLECTOR.lock();
    let epoch = epoch();
    if epoch == 0 || collector.is_some() {
        return;
    }
    *collector = Some(match cupti::Subscription::start(epoch) {
        Ok(subscription) => Collector::Cupti(subscription),
        Err(cause) => {
            records::note(format!(
                "GPU times come from events, so steps ran without their graphs, short operations look \
                 longer than they are, and other code's kernels are missing: {cause}"
            ));
            events::start();
            Collector::Events
        }
    });
}

/// Brings in the work that has finished, and stops. The session's hooks are off by now.
pub(super) fn detach() {
    match COLLECTOR.lock().take() {
        Some(Collector::Cupti(subscription)) => drop(subscription),
        Some(Collector::Events) => events::stop(),
        None => {}
    }
}
