//! Reading CUPTI's records of what a GPU did.
//!
//! Their structures grow from release to release. The offsets here are the same from CUDA 12.1 to 13.0.

use std::ffi::{CStr, c_char, c_void};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use super::sys::Cupti;
use crate::Device;
use crate::trace::records::{self, Records, Work, WorkKind};

const COPY: u32 = 1;
const FILL: u32 = 2;
/// Tracing this kind leaves kernels free to overlap.
const CONCURRENT_KERNEL: u32 = 10;
const PEER_COPY: u32 = 22;
pub(super) const KINDS: [u32; 4] = [CONCURRENT_KERNEL, COPY, FILL, PEER_COPY];

const PAGEABLE_MEMORY: u8 = 1;
const BUFFER_BYTES: usize = 1 << 20;

/// The session that the records go to, also while it is ending.
pub(super) static SESSION: AtomicU32 = AtomicU32::new(0);
/// CUPTI's clock less ours.
pub(super) static CLOCK_OFFSET: AtomicU64 = AtomicU64::new(0);

/// Gives CUPTI a buffer to fill. If there is no memory, it counts the records as dropped.
///
/// # Safety
/// The three places are valid.
pub(super) unsafe extern "C" fn lend(buffer: *mut *mut u8, len: *mut usize, most_records: *mut usize) {
    // SAFETY: the caller's promise.
    unsafe {
        *buffer = libc::calloc(BUFFER_BYTES, 1).cast();
        *len = if (*buffer).is_null() { 0 } else { BUFFER_BYTES };
        *most_records = 0;
    }
}

/// # Safety
/// `buffer` came from `lend`, and holds `filled` bytes of records.
pub(super) unsafe extern "C" fn take_back(
    context: *mut c_void,
    stream: u32,
    buffer: *mut u8,
    _: usize,
    filled: usize,
) {
    let (mut found, mut record, mut dropped) = (Vec::new(), std::ptr::null(), 0);
    // SAFETY: the caller's promise; the records stay in the buffer until it is freed.
    unsafe {
        if let Ok(cupti) = Cupti::get() {
            while filled > 0 && cupti.cuptiActivityGetNextRecord(buffer, filled, &mut record).is_ok() {
                found.push(record);
            }
            let _ = cupti.cuptiActivityGetNumDroppedRecords(context, stream, &mut dropped);
        }
        records::with(SESSION.load(Relaxed), |records| {
            records.dropped += dropped as u64;
            found.into_iter().for_each(|record| add(records, record));
        });
        libc::free(buffer.cast());
    }
}

fn demangled(name: &str) -> String {
    let options = cpp_demangle::DemangleOptions::new().no_params().no_return_type();
    let symbol = name.starts_with("_Z").then(|| cpp_demangle::Symbol::new(name).ok()).flatten();
    symbol.and_then(|symbol| symbol.demangle_with_options(&options).ok()).unwrap_or_else(|| name.to_owned())
}

/// # Safety
/// `record` points at a whole record.
unsafe fn add(records: &mut Records, record: *const u8) {
    // SAFETY: the caller's promise; each offset below lies within a record of its kind.
    let byte = |offset| unsafe { record.add(offset).read() };
    // SAFETY: as above.
    let half = |offset| unsafe { record.add(offset).cast::<u32>().read_unaligned() };
    // SAFETY: as above.
    let word = |offset| unsafe { record.add(offset).cast::<u64>().read_unaligned() };

    let [device, stream, correlation, node] = match half(0) {
        CONCURRENT_KERNEL => [40, 48, 92, 144],
        COPY | FILL => [32, 40, 44, 64],
        PEER_COPY => [32, 40, 60, 72],
        _ => return,
    };
    // Work that had not finished when the session ended has no times.
    if word(16) == 0 || word(24) < word(16) {
        return;
    }
    let (kind, name, bytes) = match half(0) {
        CONCURRENT_KERNEL => {
            let name = word(104) as *const c_char;
            // SAFETY: a kernel's record holds null or its name.
            let name = (!name.is_null()).then(|| unsafe { CStr::from_ptr(name) }.to_string_lossy());
            (WorkKind::Kernel, records.name(name.as_deref().unwrap_or("kernel"), demangled), 0)
        }
        FILL => (WorkKind::Copy, records.name("memset", str::to_owned), word(8)),
        _ => {
            let name = match byte(4) {
                1 => "copy to the device",
                2 => "copy to the host",
                10 => "copy between devices",
                _ => "copy on the device",
            };
            let pageable = byte(5) == PAGEABLE_MEMORY || byte(6) == PAGEABLE_MEMORY;
            let kind = if pageable { WorkKind::PageableCopy } else { WorkKind::Copy };
            (kind, records.name(name, str::to_owned), word(8))
        }
    };
    let time = |offset| (word(offset).wrapping_sub(CLOCK_OFFSET.load(Relaxed)) as i64).max(0) as u64;
    let node = records.nodes.get(&word(node)).copied().unwrap_or_default();
    records.add_work(Work {
        kind,
        name: Some(name),
        label: node.label,
        launch: half(correlation).into(),
        node: node.captured,
        device: Device::Cuda(half(device)),
        stream: half(stream).into(),
        bytes,
        start: time(16),
        end: time(24),
    });
}

#[cfg(test)]
mod tests {
    #[test]
    fn cpp_names_are_made_readable_and_others_are_kept() {
        assert_eq!(super::demangled("_ZN2ns5scaleIfEEvPT_i"), "ns::scale<float>");
        assert_eq!(super::demangled("i"), "i");
    }
}
