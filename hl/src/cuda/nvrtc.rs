//! Compiling CUDA source with NVRTC.

use std::ffi::{CString, c_char, c_int};

use self::sys::nvrtcProgram;
use super::cache::Cache;
use crate::library::Loaded;
use crate::{Result, entry_points, error};

mod sys {
    crate::bindings! {
        like cudarc::nvrtc::sys;
        handles { nvrtcProgram, } aliases {} constants {} enums {} structs {}
    }
}

entry_points! {
    struct Nvrtc for Nvrtc like sys, describe describe;
    fn nvrtcVersion(major: *mut c_int, minor: *mut c_int);
    fn nvrtcCreateProgram(
        program: *mut nvrtcProgram, source: *const c_char, name: *const c_char,
        header_count: c_int, headers: *const *const c_char, header_names: *const *const c_char,
    );
    fn nvrtcDestroyProgram(program: *mut nvrtcProgram);
    fn nvrtcCompileProgram(program: nvrtcProgram, option_count: c_int, options: *const *const c_char);
    fn nvrtcGetProgramLogSize(program: nvrtcProgram, size: *mut usize);
    fn nvrtcGetProgramLog(program: nvrtcProgram, log: *mut c_char);
    fn nvrtcGetCUBINSize(program: nvrtcProgram, size: *mut usize);
    fn nvrtcGetCUBIN(program: nvrtcProgram, cubin: *mut c_char);
}

fn describe(library: &Loaded, status: i32) -> Option<String> {
    // SAFETY: the function maps a status to a static string.
    unsafe { library.status_text("nvrtcGetErrorString", status) }
}

/// Compiles `source` for `architecture` (90 for sm_90), or finds the result in the disk cache.
///
/// The result is a CUBIN, because a driver refuses PTX from a compiler newer than itself. No GPU is
/// needed. The source can include no header.
pub fn compile(source: &str, architecture: u32) -> Result<Vec<u8>> {
    let nvrtc = Nvrtc::get()?;
    let (mut major, mut minor) = (0, 0);
    // SAFETY: valid places for the results.
    unsafe { nvrtc.nvrtcVersion(&mut major, &mut minor) }?;
    // The version leaves out the patch level, which the file's size stands in for.
    let size = std::fs::metadata(nvrtc.library.path()).map_or(0, |file| file.len());
    let compiler = format!("NVRTC {major}.{minor} of {size} bytes");
    // Only with the suffix does a Hopper have wgmma.
    let suffix = if architecture == 90 { "a" } else { "" };
    // Without the last option, NVRTC takes a generic lambda for a host function.
    let options =
        [&format!("--gpu-architecture=sm_{architecture}{suffix}"), "--std=c++17", "-default-device"]
            .map(String::from);

    let cache = Cache::of_user();
    let key = [compiler.as_str(), &options.join(" "), source];
    if let Some(image) = cache.get(&key) {
        return Ok(image);
    }
    let image = Program::new(nvrtc, source)?.compile(&options).map_err(|cause| {
        error!(Device, "NVRTC {major}.{minor} cannot compile a kernel for sm_{architecture}: {cause}")
    })?;
    cache.put(&key, &image);
    Ok(image)
}

struct Program {
    nvrtc: &'static Nvrtc,
    raw: nvrtcProgram,
}

fn c_string(text: &str) -> Result<CString> {
    CString::new(text).map_err(|_| error!(Invalid, "CUDA source cannot hold a zero byte"))
}

impl Program {
    fn new(nvrtc: &'static Nvrtc, source: &str) -> Result<Self> {
        let (source, none) = (c_string(source)?, std::ptr::null());
        let mut raw = std::ptr::null_mut();
        // SAFETY: C strings that NVRTC copies, no headers, and a valid place for the result.
        unsafe { nvrtc.nvrtcCreateProgram(&mut raw, source.as_ptr(), c"kernel.cu".as_ptr(), 0, none, none) }?;
        Ok(Self { nvrtc, raw })
    }

    fn compile(&self, options: &[String]) -> Result<Vec<u8>> {
        let options = options.iter().map(|option| c_string(option)).collect::<Result<Vec<_>>>()?;
        let pointers: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        let Self { nvrtc, raw } = *self;
        let mut size = 0;
        // SAFETY: the program is alive, the options are C strings, and each buffer has the size asked for.
        unsafe {
            if let Err(failure) = nvrtc.nvrtcCompileProgram(raw, pointers.len() as c_int, pointers.as_ptr()) {
                nvrtc.nvrtcGetProgramLogSize(raw, &mut size)?;
                let mut log = vec![0u8; size];
                nvrtc.nvrtcGetProgramLog(raw, log.as_mut_ptr().cast())?;
                let log = String::from_utf8_lossy(&log);
                return Err(error!(
                    Device,
                    "{}\n{}",
                    crate::Error::from(failure),
                    log.trim_end_matches(['\0', '\n'])
                ));
            }
            nvrtc.nvrtcGetCUBINSize(raw, &mut size)?;
            let mut image = vec![0u8; size];
            nvrtc.nvrtcGetCUBIN(raw, image.as_mut_ptr().cast())?;
            Ok(image)
        }
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: this is the last use of the handle.
        let _ = unsafe { self.nvrtc.nvrtcDestroyProgram(&mut self.raw) };
    }
}
