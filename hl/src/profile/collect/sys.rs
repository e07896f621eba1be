//! CUPTI's entry points.

use std::ffi::{CStr, c_char, c_void};
use std::ptr::null;

use crate::entry_points;
use crate::library::Loaded;

pub(super) type Handle = *mut c_void;
type Callback = unsafe extern "C" fn(*mut c_void, u32, u32, *const c_void);
type Lend = unsafe extern "C" fn(*mut *mut u8, *mut usize, *mut usize);
type TakeBack = unsafe extern "C" fn(*mut c_void, u32, *mut u8, usize, usize);

entry_points! {
    pub(super) struct Cupti for Cupti, describe describe;
    fn cuptiSubscribe(subscriber: *mut Handle, callback: Callback, data: *mut c_void);
    fn cuptiUnsubscribe(subscriber: Handle);
    fn cuptiEnableCallback(enable: u32, subscriber: Handle, domain: u32, id: u32);
    fn cuptiGetCallbackName(domain: u32, id: u32, name: *mut *const c_char);
    fn cuptiGetGraphNodeId(node: Handle, id: *mut u64);
    fn cuptiGetTimestamp(nanoseconds: *mut u64);
    fn cuptiActivityRegisterCallbacks(lend: Lend, take_back: TakeBack);
    fn cuptiActivityEnable(kind: u32);
    fn cuptiActivityDisable(kind: u32);
    fn cuptiActivityFlushAll(flags: u32);
    fn cuptiActivityGetNextRecord(buffer: *mut u8, len: usize, record: *mut *const u8);
    fn cuptiActivityGetNumDroppedRecords(context: Handle, stream: u32, dropped: *mut usize);
}

fn describe(library: &Loaded, status: i32) -> Option<String> {
    type Ask = unsafe extern "C" fn(i32, *mut *const c_char) -> i32;
    let mut text = null();
    // SAFETY: the function has this signature, and gives null or a static string.
    unsafe {
        library.symbol::<Ask>("cuptiGetResultString")?(status, &mut text);
        Some(static_text(text)?.to_owned())
    }
}

/// # Safety
/// `text` is null or a string that lasts as long as the process.
pub(super) unsafe fn static_text(text: *const c_char) -> Option<&'static str> {
    // SAFETY: the caller's promise.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_str().ok())?
}
