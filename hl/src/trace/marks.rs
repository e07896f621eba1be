//! What a program says about its own time: named ranges, and waits with their causes.

use std::cell::Cell;
use std::marker::PhantomData;

use super::records::{self, SpanKind, epoch, now};
use super::{Cause, nvtx};

/// A named stretch of a thread's time, which ends when this is dropped. See [`range`].
#[must_use = "the range ends when it is dropped"]
pub struct Range {
    /// The session, the name and the start.
    open: Option<(u32, String, u64)>,
    in_nvtx: bool,
    not_send: PhantomData<*const ()>,
}

/// Begins a named range on the calling thread. Ranges nest, and also go to a tool that listens to NVTX.
///
/// With no session and no such tool, it costs two loads.
#[inline]
pub fn range(name: &str) -> Range {
    let (epoch, in_nvtx) = (epoch(), nvtx::push(name));
    Range { open: (epoch != 0).then(|| (epoch, name.to_owned(), now())), in_nvtx, not_send: PhantomData }
}

impl Drop for Range {
    #[inline]
    fn drop(&mut self) {
        if let Some((epoch, name, start)) = &self.open {
            records::with(*epoch, |records| {
                records.add_span(|records| SpanKind::Range(records.name(name, str::to_owned)), *start);
            });
        }
        if self.in_nvtx {
            nvtx::pop();
        }
    }
}

thread_local!(static WAITING: Cell<bool> = const { Cell::new(false) });

/// A wait of the calling thread, which ends when this is dropped. See [`wait`].
#[must_use = "the wait ends when it is dropped"]
pub struct Wait {
    /// The session, the cause and the start.
    open: Option<(u32, Cause, u64)>,
    not_send: PhantomData<*const ()>,
}

/// Says that the calling thread now waits for `cause`, so that a device's idle time is put down to it.
///
/// Of nested waits, the outermost counts. Hotloop marks its own; mark those of a loader that you wrote.
#[inline]
pub fn wait(cause: Cause) -> Wait {
    let epoch = epoch();
    let outermost = epoch != 0 && !WAITING.replace(true);
    Wait { open: outermost.then(|| (epoch, cause, now())), not_send: PhantomData }
}

/// Adds a wait that began at `start` and ends now, unless it lies within another.
pub(crate) fn waited(epoch: u32, cause: Cause, start: u64) {
    if !WAITING.get() {
        records::with(epoch, |records| records.add_span(|_| SpanKind::Wait(cause), start));
    }
}

impl Drop for Wait {
    #[inline]
    fn drop(&mut self) {
        if let Some((epoch, cause, start)) = self.open {
            WAITING.set(false);
            waited(epoch, cause, start);
        }
    }
}
