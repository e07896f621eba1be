//! The folders in which NVIDIA's libraries are looked for.

use std::env;
use std::ffi::{CStr, CString, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::ptr::NonNull;

/// A list of folders. When it is set, no other folder is searched.
const ONLY: &str = "HOTLOOP_CUDA_PATH";

/// The folders that exist, in the order of searching, for a library whose files have these `names`.
///
/// A copy that the process has open comes first. The loader finds a library's parts by name alone, so those of a second
/// copy would serve the first one too, and break the code that opened it.
pub(super) fn folders(names: &[&str]) -> Vec<PathBuf> {
    if env::var_os(ONLY).is_some() {
        return listed(ONLY);
    }
    let mut folders = Vec::from_iter(names.iter().filter_map(|name| folder_of_open(name)));
    folders.extend(listed("LD_LIBRARY_PATH"));
    for toolkit in [listed("CUDA_HOME"), listed("CUDA_PATH")].concat() {
        folders.extend(toolkit_folders(&toolkit));
    }
    folders.extend(loader_folders());
    folders.extend(toolkit_folders(Path::new("/usr/local/cuda")));
    folders.extend(listed("CONDA_PREFIX").iter().map(|prefix| prefix.join("lib")));
    for prefix in python_prefixes() {
        folders.extend(matching(&prefix, "lib/python3*/*-packages/nvidia/*/lib"));
    }
    let mut seen = std::collections::HashSet::new();
    folders.retain(|folder| folder.canonicalize().is_ok_and(|real| seen.insert(real)));
    folders
}

/// The files called one of `names` in `folders`, folder by folder.
pub(super) fn files(folders: &[PathBuf], names: &[&str]) -> impl Iterator<Item = PathBuf> {
    let paths = folders.iter().flat_map(|folder| names.iter().map(|name| folder.join(name)));
    paths.filter(|path| path.is_file())
}

/// The files beside `library` that match `patterns`, with `{}` standing for its version.
pub(super) fn siblings(library: &Path, patterns: &[&str]) -> Vec<PathBuf> {
    let version = library.extension().unwrap_or_default().to_string_lossy();
    let folder = library.parent().unwrap_or(Path::new(""));
    patterns.iter().filter_map(|pattern| matching(folder, &pattern.replace("{}", &version)).pop()).collect()
}

/// Where the library called `name` lies, if the process has it open.
fn folder_of_open(name: &str) -> Option<PathBuf> {
    let (name, mut origin) = (CString::new(name).ok()?, [0u8; libc::PATH_MAX as usize]);
    // SAFETY: nothing is loaded, the handle is closed once, and `origin` has room for any path.
    let is_known = unsafe {
        let handle = NonNull::new(libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD))?.as_ptr();
        let status = libc::dlinfo(handle, libc::RTLD_DI_ORIGIN, origin.as_mut_ptr().cast());
        libc::dlclose(handle);
        status == 0
    };
    let origin = CStr::from_bytes_until_nul(&origin).ok().filter(|_| is_known)?;
    Path::new(OsStr::from_bytes(origin.to_bytes())).canonicalize().ok()
}

fn listed(variable: &str) -> Vec<PathBuf> {
    let list = env::var_os(variable).unwrap_or_default();
    env::split_paths(&list).filter(|path| !path.as_os_str().is_empty()).collect()
}

fn toolkit_folders(root: &Path) -> [PathBuf; 3] {
    ["lib64", "lib", "extras/CUPTI/lib64"].map(|folder| root.join(folder))
}

/// The folders that the system's loader searches.
fn loader_folders() -> Vec<PathBuf> {
    let files = matching(Path::new("/etc"), "ld.so.conf.d/*.conf");
    let text: Vec<String> = files.iter().filter_map(|file| std::fs::read_to_string(file).ok()).collect();
    let configured =
        text.iter().flat_map(|text| text.lines()).map(str::trim).filter(|line| line.starts_with('/'));
    configured.chain(["/usr/lib64", "/usr/lib"]).map(PathBuf::from).collect()
}

/// The roots of the active Python environments, where pip puts NVIDIA's wheels.
fn python_prefixes() -> Vec<PathBuf> {
    let mut prefixes = [listed("VIRTUAL_ENV"), listed("CONDA_PREFIX")].concat();
    let with_python = listed("PATH").into_iter().filter(|folder| folder.join("python3").is_file());
    prefixes.extend(with_python.filter_map(|folder| Some(folder.parent()?.to_owned())));
    prefixes.extend(env::home_dir().map(|home| home.join(".local")));
    prefixes.push("/usr/local".into());
    prefixes
}

pub(super) fn matching(folder: &Path, pattern: &str) -> Vec<PathBuf> {
    let pattern = format!("{}/{pattern}", glob::Pattern::escape(&folder.to_string_lossy()));
    glob::glob(&pattern).map(|paths| paths.flatten().collect()).unwrap_or_default()
}
