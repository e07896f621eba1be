//! Arrays, names and settings that C code passes, and texts that it is given.

use std::ffi::{CStr, CString, OsStr, c_char};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use hotloop_hl::{Result, ensure, error};

/// A named number. A function that takes a list of them says which names it knows; any other is an error.
/// A switch is 0 or 1.
#[repr(C)]
pub struct Setting {
    /// The setting's name.
    pub name: *const c_char,
    /// Its value.
    pub value: f64,
}

/// # Safety
/// Unless `first` is null, it points to `count` values that last for `'a`.
pub unsafe fn array<'a, T>(first: *const T, count: usize, what: &str) -> Result<&'a [T]> {
    if count == 0 {
        return Ok(&[]);
    }
    ensure!(!first.is_null(), "the pointer to {what} is null");
    ensure!(count <= isize::MAX as usize / size_of::<T>(), "{count} is too many for {what}");
    // SAFETY: the caller's promise.
    Ok(unsafe { std::slice::from_raw_parts(first, count) })
}

/// # Safety
/// Unless `text` is null, it is a C string that lasts for `'a`.
pub unsafe fn path<'a>(text: *const c_char, what: &str) -> Result<&'a Path> {
    ensure!(!text.is_null(), "{what} is null");
    // SAFETY: the caller's promise.
    Ok(Path::new(OsStr::from_bytes(unsafe { CStr::from_ptr(text) }.to_bytes())))
}

/// # Safety
/// As for [`path`].
pub unsafe fn text<'a>(text: *const c_char, what: &str) -> Result<&'a str> {
    // SAFETY: the caller's promise.
    unsafe { path(text, what) }?.to_str().ok_or_else(|| error!(Invalid, "{what} is not UTF-8"))
}

pub fn c_text(text: &str) -> CString {
    CString::new(text.replace('\0', "\\0")).unwrap_or_default()
}

/// `value` as an integer, if it is one that a double holds exactly.
pub fn whole<T: TryFrom<i64>>(value: f64) -> Result<T> {
    let exact = (value.fract() == 0.0 && value.abs() <= 2f64.powi(53)).then_some(value as i64);
    exact
        .and_then(|exact| T::try_from(exact).ok())
        .ok_or_else(|| error!(Invalid, "{value} is not a whole number in the range that is needed"))
}

/// The settings of one call.
pub struct Settings<'a>(Vec<(&'a str, f64)>);

impl<'a> Settings<'a> {
    /// # Safety
    /// As for [`array`], and each name is null or a C string.
    pub unsafe fn read(first: *const Setting, count: usize) -> Result<Settings<'a>> {
        // SAFETY: the caller's promise.
        let read =
            |setting: &Setting| Ok((unsafe { text(setting.name, "a setting's name") }?, setting.value));
        // SAFETY: the caller's promise.
        unsafe { array(first, count, "the settings") }?.iter().map(read).collect::<Result<_>>().map(Settings)
    }

    /// Fails unless each name is one of `known`, and is given once.
    pub fn allow(&self, known: &[&str]) -> Result<()> {
        for (index, (name, _)) in self.0.iter().enumerate() {
            ensure!(known.contains(name), "{name:?} is no setting here; those are {known:?}");
            ensure!(self.0[..index].iter().all(|(other, _)| other != name), "{name:?} is set twice");
        }
        Ok(())
    }

    pub fn number(&self, name: &str) -> Option<f64> {
        self.0.iter().find(|(own, _)| *own == name).map(|(_, value)| *value)
    }

    pub fn whole<T: TryFrom<i64>>(&self, name: &str) -> Result<Option<T>> {
        self.number(name).map(whole).transpose().map_err(|error| error.during(name))
    }

    pub fn size(&self, name: &str) -> Result<usize> {
        self.whole(name)?.ok_or_else(|| error!(Invalid, "the setting {name:?} is missing"))
    }

    pub fn switch(&self, name: &str) -> Result<Option<bool>> {
        let value = self.number(name);
        ensure!(matches!(value, None | Some(0.0 | 1.0)), "the setting {name:?} is 0 or 1");
        Ok(value.map(|value| value == 1.0))
    }
}

/// Applies a builder's method if its setting is given.
pub fn with<B, T>(builder: B, value: Option<T>, set: impl FnOnce(B, T) -> B) -> B {
    match value {
        Some(value) => set(builder, value),
        None => builder,
    }
}
