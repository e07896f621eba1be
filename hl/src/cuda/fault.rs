//! How a GPU kernel reports bad data without stopping the device.

use std::collections::HashMap;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicI64, Ordering};

use parking_lot::Mutex;

use super::Launcher;
use crate::{Error, Result, error};

/// CUDA source of the `Fault` structure, for kernels that take one.
pub const FAULT_SOURCE: &str = include_str!("fault.cu");

/// The addresses of a stream's error record. They are valid while the stream lives.
#[derive(Clone, Copy, Debug)]
pub struct FaultRecord {
    flag: usize,
    report: usize,
}

impl FaultRecord {
    /// The words of a kernel's `Fault` argument that raises `code`.
    pub fn argument(self, code: FaultCode) -> [u64; 3] {
        [self.flag as u64, self.report as u64, code.0]
    }
}

/// Stands for one error message in a kernel.
#[derive(Clone, Copy, Debug)]
pub struct FaultCode(u64);

#[derive(Default)]
struct Messages {
    codes: HashMap<String, FaultCode>,
    errors: Vec<Error>,
}

static MESSAGES: LazyLock<Mutex<Messages>> = LazyLock::new(Mutex::default);

impl FaultCode {
    /// For a kernel that raises none.
    pub const NONE: FaultCode = FaultCode(0);

    pub(crate) fn word(self) -> u64 {
        self.0
    }

    /// The code for `error`, in whose message `{0}`, `{1}` and `{2}` stand for the kernel's values.
    /// Messages are kept for good, so sizes belong among those values and not in the text.
    pub fn of(error: Error) -> FaultCode {
        let Messages { codes, errors } = &mut *MESSAGES.lock();
        *codes.entry(error.to_string()).or_insert_with(|| {
            errors.push(error);
            FaultCode(errors.len() as u64)
        })
    }
}

type Report = [AtomicI64; 4];

/// Reports that no stream uses. Pinning is slow, so they are pinned a page at a time and kept.
static SPARE_REPORTS: Mutex<Vec<&'static Report>> = Mutex::new(Vec::new());

pub(super) struct OwnedRecord {
    flag: usize,
    report: &'static Report,
    taking: Mutex<()>,
}

impl OwnedRecord {
    /// `must_fail` is asked once, so that tests can fail this allocation as they do the others.
    pub fn new(stream: &Launcher, must_fail: impl FnOnce() -> bool) -> Result<Self> {
        const PAGE: usize = 4096;
        let exhausted = || error!(OutOfMemory, "no memory is left for a stream's error record");
        let _current = stream.gpu().enter()?;
        if must_fail() {
            return Err(exhausted());
        }
        let mut spare = SPARE_REPORTS.lock();
        if spare.is_empty() {
            let page = stream.gpu().allocate_pinned(PAGE)?.ok_or_else(exhausted)? as *mut Report;
            let count = PAGE / size_of::<Report>();
            // SAFETY: the page is aligned, is never freed, and holds valid integers once zeroed.
            spare.extend(unsafe {
                page.write_bytes(0, count);
                std::slice::from_raw_parts(page, count)
            });
        }
        let flag = stream.allocate(size_of::<u32>())?.ok_or_else(exhausted)?;
        let record = Self { flag, report: spare.pop().ok_or_else(exhausted)?, taking: Mutex::new(()) };
        record.clear(stream)?;
        Ok(record)
    }

    pub fn addresses(&self) -> FaultRecord {
        FaultRecord { flag: self.flag, report: std::ptr::from_ref(self.report).expose_provenance() }
    }

    /// The error of a kernel that has already run. Taking it lets updates go on.
    pub fn take(&self, stream: &Launcher) -> Result<Option<Error>> {
        let _one_at_a_time = self.taking.lock();
        let Some(error) = self.peek() else { return Ok(None) };
        let _current = stream.gpu().enter()?;
        self.clear(stream)?;
        Ok(Some(error))
    }

    pub fn peek(&self) -> Option<Error> {
        let index = (self.report[0].load(Ordering::Acquire) as usize).checked_sub(1)?;
        let values = [1, 2, 3].map(|index| self.report[index].load(Ordering::Relaxed));
        let known = MESSAGES.lock().errors.get(index).cloned();
        Some(known.unwrap_or_else(|| error!(Device, "a kernel raised an unknown fault")).filled(&values))
    }

    /// The report first: no kernel writes it until the flag is clear.
    fn clear(&self, stream: &Launcher) -> Result<()> {
        self.report[0].store(0, Ordering::SeqCst);
        // SAFETY: the flag is this record's own allocation on this stream.
        unsafe { stream.fill_bytes(self.flag, size_of::<u32>(), 0) }
    }

    pub fn free(self, stream: &Launcher) {
        let gpu = stream.gpu();
        // SAFETY: only work on this stream uses the flag.
        unsafe { stream.free(self.flag) };
        gpu.release(|| {
            // A queued kernel may still write the report, so it can be handed on only after them all.
            // SAFETY: the stream is alive.
            unsafe { gpu.driver.cuStreamSynchronize(stream.raw()) }?;
            if let Some(error) = self.peek() {
                log::warn!("a stream ended with an error that nothing had waited for: {error}");
            }
            SPARE_REPORTS.lock().push(self.report);
            Ok(())
        });
    }
}
