//! The one function that releases the handles of tensors, models and training.

use std::ffi::c_void;

use hotloop_hl::{Event, ensure};

use crate::handle::{self, Object};
use crate::status::{Status, call};
use crate::stream::StreamEntry;

/// Releases a tensor, gradients, a read, parameters, a snapshot, a layer, a matrix, an optimizer, a step or a
/// run. They may go in any order: what another object or queued work still needs lives on. Null is harmless.
#[unsafe(no_mangle)]
pub extern "C" fn hotloop_release(handle: *mut c_void) -> Status {
    // Streams and events have functions of their own.
    let is_releasable = |object: &Object| !object.is::<StreamEntry>() && !object.is::<Event>();
    call(|| {
        let is_released = handle.is_null() || handle::take(handle.addr(), is_releasable).is_some();
        ensure!(is_released, "{handle:p} cannot be released: it has been, or is something else");
        Ok(())
    })
}
