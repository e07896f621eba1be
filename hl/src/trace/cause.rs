//! The causes that idle time is put down to.

use std::fmt;

/// Why a thread waited, or why a device had nothing to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Cause {
    /// The next batch was not ready.
    Data,
    /// The sync flag made the thread wait for an operation.
    SyncFlag,
    /// The thread read a result on the host.
    HostRead,
    /// A copy to or from host memory that is not pinned.
    PageableCopy,
    /// A step was recorded and compiled, for the first time or again.
    Recording,
    /// An eager operation's kernel was compiled.
    Compiling,
    /// Other workers had not reached a collective.
    Collective,
    /// A checkpoint or the weights were being saved.
    Saving,
    /// Any other wait for a stream, an event or a device.
    Synchronize,
    /// The profiler captured a graph again, or waited for the device at an end of the schedule.
    Profiler,
    /// The thread was in no wait, but had not launched the next work yet.
    Host,
    /// The next work was queued already: the gap between two kernels, or a wait for another device.
    Queued,
}

impl Cause {
    /// The name in `trace.json`.
    pub(crate) fn key(self) -> &'static str {
        self.texts().0
    }

    fn texts(self) -> (&'static str, &'static str) {
        match self {
            Cause::Data => ("data", "waiting for data"),
            Cause::SyncFlag => ("sync_flag", "the sync flag"),
            Cause::HostRead => ("host_read", "host reads"),
            Cause::PageableCopy => ("pageable_copy", "pageable copies"),
            Cause::Recording => ("recording", "recording a step"),
            Cause::Compiling => ("compiling", "compiling kernels"),
            Cause::Collective => ("collective", "waiting for other workers"),
            Cause::Saving => ("saving", "saving"),
            Cause::Synchronize => ("synchronize", "explicit waits"),
            Cause::Profiler => ("profiler", "the profiler's own waits"),
            Cause::Host => ("host", "other work on the host"),
            Cause::Queued => ("queued", "gaps in queued work"),
        }
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.texts().1)
    }
}
