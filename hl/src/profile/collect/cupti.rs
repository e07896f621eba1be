//! Our subscription to CUPTI, whose callbacks tie each launch and each node of a graph to its operation.
//!
//! They run on the launching thread, which knows its current operation. The order of kernels, their number
//! and their streams therefore play no part.

use std::ffi::{c_char, c_void};
use std::ptr::{null, null_mut};
use std::sync::atomic::Ordering::Relaxed;

use super::activity;
use super::sys::{Cupti, Handle, static_text};
use crate::hooks::current_in;
use crate::library::CallError;
use crate::trace::records::{self, Launch, Node, now, thread_id};
use crate::trace::{self, Cause, Label, epoch};
use crate::{Result, error};

const DRIVER_CALLS: u32 = 1;
const RUNTIME_CALLS: u32 = 2;
const RESOURCES: u32 = 3;
const NODE_CREATED: u32 = 13;
const DEPENDENCY_CREATED: u32 = 15;
const NODE_CLONED: u32 = 20;
const ANOTHER_SUBSCRIBER: i32 = 39;
const FORCED_FLUSH: u32 = 1;
/// Above the number of any function. Each release adds some, so they are chosen by name.
const FUNCTION_IDS: u32 = 2048;
/// An operation is a few nodes, and each has a clone.
const MOST_NODES: usize = 8 * records::MOST_OPERATIONS;
const WATCHED: [&str; 4] = ["Launch", "Memcpy", "Memset", "Synchronize"];

/// `CUpti_CallbackData`.
#[repr(C)]
struct ApiCall {
    is_exit: u32,
    function: *const c_char,
    _parameters_result_and_symbol: [usize; 3],
    context: usize,
    _context_id: usize,
    /// A word of ours that lasts from the entry to the exit.
    kept: *mut u64,
    correlation: u32,
}

/// `CUpti_ResourceData`, as it is for a graph's node.
#[repr(C)]
struct Resource {
    context: usize,
    _stream: usize,
    node: *const GraphNode,
}

/// The start of `CUpti_GraphData`.
#[repr(C)]
struct GraphNode {
    _graphs: [usize; 2],
    node: Handle,
    original: Handle,
    _kind: u32,
    dependency: Handle,
}

/// # Safety
/// CUPTI calls this, with the data of that domain.
unsafe extern "C" fn on_callback(_: *mut c_void, domain: u32, id: u32, data: *const c_void) {
    let epoch = epoch();
    if epoch == 0 || data.is_null() {
        return;
    }
    // SAFETY: the caller's promise; of the resources, only nodes are enabled.
    unsafe {
        match domain {
            DRIVER_CALLS | RUNTIME_CALLS => on_call(epoch, &*data.cast()),
            RESOURCES => _ = on_node(epoch, id, &*data.cast()),
            _ => {}
        }
    }
}

/// # Safety
/// `call` is CUPTI's, in its callback.
unsafe fn on_call(epoch: u32, call: &ApiCall) {
    // SAFETY: the caller's promise; the names of functions are constants.
    let (Some(kept), Some(name)) = (unsafe { (call.kept.as_mut(), static_text(call.function)) }) else {
        return;
    };
    if call.is_exit == 0 {
        *kept = now();
        return;
    }
    let (current, end) = (current_in(call.context), now());
    // A call that began before the session has no start.
    let start = if (1..end).contains(kept) { *kept } else { end };
    if name.contains("Synchronize") {
        return trace::waited(epoch, Cause::Synchronize, start);
    }
    let (id, thread) = (call.correlation.into(), thread_id());
    let launch = Launch { id, call: current.call, label: current.label, name, thread, start, end };
    records::with(epoch, |records| records.add_launch(launch));
}

/// Instantiating a graph clones its nodes, and it is the clones that the kernels' records name.
///
/// # Safety
/// `resource` is CUPTI's, in its callback.
unsafe fn on_node(epoch: u32, event: u32, resource: &Resource) -> Option<()> {
    // SAFETY: the caller's promise.
    let (node, current) = (unsafe { resource.node.as_ref() }?, current_in(resource.context));
    let id_of = |node: Handle| {
        let mut id = 0;
        // SAFETY: the node is alive during the callback, and the result has a valid place.
        unsafe { Cupti::get().ok()?.cuptiGetGraphNodeId(node, &mut id) }.ok().map(|()| id)
    };
    let id = id_of(node.node)?;
    if event == DEPENDENCY_CREATED {
        let other = id_of(node.dependency)?;
        // Numbers count up, and a captured node waits only for earlier ones.
        return records::with(epoch, |records| {
            if current.label != Label::NONE && records.dependencies.len() < MOST_NODES {
                records.dependencies.entry(id.max(other)).or_default().push(id.min(other));
            }
        });
    }
    let original = if event == NODE_CLONED { Some(id_of(node.original)?) } else { None };
    records::with(epoch, |records| {
        let inherited = original.and_then(|original| records.nodes.get(&original).copied());
        let node = inherited.unwrap_or(Node { label: current.label, captured: id });
        if node.label != Label::NONE && records.nodes.len() < MOST_NODES {
            records.nodes.insert(id, node);
        }
    })
}

/// Tracing goes on until this is dropped. CUPTI is never finalised, as that can hang a later replay.
pub(super) struct Subscription {
    cupti: &'static Cupti,
    handle: Handle,
}

// SAFETY: CUPTI's handles may be used from any thread.
unsafe impl Send for Subscription {}

impl Subscription {
    pub fn start(epoch: u32) -> Result<Subscription> {
        let (cupti, mut handle) = (Cupti::get()?, null_mut());
        // SAFETY: the callback has the signature that CUPTI calls, and the result has a valid place.
        match unsafe { cupti.cuptiSubscribe(&mut handle, on_callback, null_mut()) } {
            Err(CallError { status: Some(ANOTHER_SUBSCRIBER), .. }) => {
                return Err(error!(Unavailable, "another tool holds CUPTI"));
            }
            other => other?,
        }
        let subscription = Subscription { cupti, handle };
        subscription.enable(epoch)?;
        Ok(subscription)
    }

    fn enable(&self, epoch: u32) -> Result<(), CallError> {
        let Subscription { cupti, handle } = *self;
        // SAFETY: the subscriber is ours, each result has a valid place, and the names are constants.
        unsafe {
            for (domain, id) in (1..FUNCTION_IDS).flat_map(|id| [(DRIVER_CALLS, id), (RUNTIME_CALLS, id)]) {
                let mut name = null();
                let name = cupti.cuptiGetCallbackName(domain, id, &mut name).ok().and(static_text(name));
                // Editing a graph's nodes launches nothing.
                if name.is_some_and(|name| WATCHED.iter().any(|w| name.contains(w)) && !name.contains("Node"))
                {
                    // Some old numbers have a name but no callback.
                    let _ = cupti.cuptiEnableCallback(1, handle, domain, id);
                }
            }
            for event in [NODE_CREATED, DEPENDENCY_CREATED, NODE_CLONED] {
                cupti.cuptiEnableCallback(1, handle, RESOURCES, event)?;
            }
            cupti.cuptiActivityRegisterCallbacks(activity::lend, activity::take_back)?;
            activity::KINDS.iter().try_for_each(|&kind| cupti.cuptiActivityEnable(kind))?;
            let mut theirs = 0;
            cupti.cuptiGetTimestamp(&mut theirs)?;
            activity::CLOCK_OFFSET.store(theirs.wrapping_sub(now()), Relaxed);
        }
        activity::SESSION.store(epoch, Relaxed);
        Ok(())
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        // SAFETY: this is the last use of the subscriber. A failure leaves nothing else to do.
        unsafe {
            activity::KINDS.iter().for_each(|&kind| _ = self.cupti.cuptiActivityDisable(kind));
            let _ = self.cupti.cuptiActivityFlushAll(FORCED_FLUSH);
            let _ = self.cupti.cuptiUnsubscribe(self.handle);
        }
    }
}
