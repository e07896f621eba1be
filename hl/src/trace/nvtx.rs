//! Ranges for tools that listen to NVTX, such as Nsight.
//!
//! NVTX 3 is no library. A tool names its own in `NVTX_INJECTION64_PATH`, and that library, once called,
//! asks for tables of places in which to put its functions.

use std::ffi::{CString, c_char, c_int, c_uint, c_void};
use std::ptr::{from_ref, null};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

const CALLBACKS_TABLE: u32 = 1;
const VERSION_TABLE: u32 = 3;
/// How many functions each module has, counting the unused first. Module 1 is the core.
const MODULE_SIZES: [usize; 7] = [0, 16, 9, 15, 7, 16, 7];
const RANGE_PUSH: usize = 9;
const RANGE_POP: usize = 11;

type Place = AtomicPtr<c_void>;

static PLACES: [[Place; 16]; 7] = [const { [const { Place::new(std::ptr::null_mut()) }; 16] }; 7];

#[repr(C)]
struct Callbacks {
    size: usize,
    module_table: unsafe extern "C" fn(c_uint, *mut *const Option<&'static Place>, *mut c_uint) -> c_int,
}

#[repr(C)]
struct VersionInfo {
    size: usize,
    version: u32,
    reserved: u32,
    set_tool_version: extern "C" fn(u32),
}

/// # Safety
/// Each result's place is null or valid.
unsafe extern "C" fn module_table(
    module: c_uint,
    table: *mut *const Option<&'static Place>,
    size: *mut c_uint,
) -> c_int {
    // Each begins and ends with null.
    static TABLES: LazyLock<[[Option<&'static Place>; 17]; 7]> = LazyLock::new(|| {
        std::array::from_fn(|module| {
            std::array::from_fn(|id| (1..MODULE_SIZES[module]).contains(&id).then(|| &PLACES[module][id]))
        })
    });
    let module = module as usize;
    if !(1..MODULE_SIZES.len()).contains(&module) {
        return 0;
    }
    // SAFETY: the caller's promise.
    unsafe {
        table.as_mut().into_iter().for_each(|table| *table = TABLES[module].as_ptr());
        size.as_mut().into_iter().for_each(|size| *size = MODULE_SIZES[module] as c_uint);
    }
    1
}

extern "C" fn export_table(id: u32) -> *const c_void {
    extern "C" fn set_tool_version(_: u32) {}
    static CALLBACKS: Callbacks = Callbacks { size: size_of::<Callbacks>(), module_table };
    static VERSION: VersionInfo =
        VersionInfo { size: size_of::<VersionInfo>(), version: 3, reserved: 0, set_tool_version };
    match id {
        CALLBACKS_TABLE => from_ref(&CALLBACKS).cast(),
        VERSION_TABLE => from_ref(&VERSION).cast(),
        _ => null(),
    }
}

struct Tool {
    push: unsafe extern "C" fn(*const c_char) -> c_int,
    pop: unsafe extern "C" fn() -> c_int,
}

static TOOL: LazyLock<Option<Tool>> = LazyLock::new(|| {
    type Initialize = unsafe extern "C" fn(extern "C" fn(u32) -> *const c_void) -> c_int;
    let path = std::env::var_os("NVTX_INJECTION64_PATH")?;
    // SAFETY: the user's tool named this library. It is never closed, and NVTX fixes these signatures.
    unsafe {
        let library = Box::leak(Box::new(libloading::Library::new(&path).ok()?));
        if library.get::<Initialize>("InitializeInjectionNvtx2").ok()?(export_table) == 0 {
            return None;
        }
        let function = |id: usize| Some(PLACES[1][id].load(Relaxed)).filter(|address| !address.is_null());
        Some(Tool {
            push: std::mem::transmute_copy(&function(RANGE_PUSH)?),
            pop: std::mem::transmute_copy(&function(RANGE_POP)?),
        })
    }
});

/// Begins a range, and says whether a tool took it.
#[inline]
pub(super) fn push(name: &str) -> bool {
    let Some(tool) = &*TOOL else { return false };
    let name = CString::new(name.replace('\0', " ")).unwrap_or_default();
    // SAFETY: the tool copies the text before it returns.
    unsafe { (tool.push)(name.as_ptr()) };
    true
}

pub(super) fn pop() {
    if let Some(tool) = &*TOOL {
        // SAFETY: it has no arguments.
        unsafe { (tool.pop)() };
    }
}
