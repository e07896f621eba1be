//! Gives the shared library the name under which the CMake package installs it.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libhotloop.so.0");
}
