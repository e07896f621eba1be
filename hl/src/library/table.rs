//! Tables of a library's entry points, any of which may be missing.

use super::{Library, Loaded};
use crate::{Error, ErrorKind, error};

/// A library call that failed or could not be made. Cheap to make, since some statuses are routine.
#[derive(Clone, Copy, Debug)]
pub struct CallError {
    /// The library that was called.
    pub library: &'static Loaded,
    /// The function's name.
    pub symbol: &'static str,
    /// The status that it returned; none if this version of the library lacks the function.
    pub status: Option<i32>,
    /// Gives the library's own words for a status.
    pub describe: fn(&Loaded, i32) -> Option<String>,
}

#[doc(hidden)]
impl From<CallError> for Error {
    #[cold]
    fn from(CallError { library, symbol, status, describe }: CallError) -> Error {
        let Some(status) = status else {
            let (which, path) = (library.library, library.path.display());
            let version = library.version.map_or(String::new(), |version| format!(" {version}"));
            return error!(
                Unavailable,
                "{}{version} ({path}) has no function {symbol}; install a newer one with `{}`",
                which.name(),
                which.install_command()
            );
        };
        let text = describe(library, status).unwrap_or_else(|| "an unknown error".to_owned());
        Error::new(kind_of(library.library, status), format!("{symbol} failed with {text} (status {status})"))
    }
}

/// Tells a lack of memory, which may pass, and a refusal, which lasts, from other failures.
fn kind_of(library: Library, status: i32) -> ErrorKind {
    match (library, status) {
        // CUDA_ERROR_OUT_OF_MEMORY: streams, modules and graphs take device memory too.
        (Library::Driver, 2) => ErrorKind::OutOfMemory,
        // The statuses ALLOC_FAILED, and cuDNN's HOST_ and DEVICE_ALLOCATION_FAILED.
        (Library::Cublas | Library::CublasLt, 3)
        | (Library::CusparseLt, 2)
        | (Library::Cudnn, 4003 | 4004) => ErrorKind::OutOfMemory,
        // BAD_PARAM and INVALID_VALUE.
        (Library::Cudnn, 2000..3000) | (Library::CusparseLt, 3) => ErrorKind::Invalid,
        // NOT_SUPPORTED and ARCH_MISMATCH.
        (Library::Cudnn, 3000..4000) | (Library::CusparseLt, 4 | 10) => ErrorKind::Unavailable,
        _ => ErrorKind::Device,
    }
}

/// Declares a table of a library's functions that return 0 for success.
///
/// The table gets `get()`, which opens the library once, and an unsafe method for each function.
/// A build of the crate's unit tests checks each signature against the module after `like`, if there is one.
/// The status is read as an integer, since a newer library may return one that no bindings list.
#[macro_export]
macro_rules! entry_points {
    (
        $(#[$doc:meta])*
        $vis:vis struct $table:ident for $library:ident like $sys:path, describe $describe:expr;
        $(fn $name:ident($($arg:ident: $type:ty),* $(,)?);)+
    ) => {
        #[cfg(test)]
        const _: fn() = || {
            use $sys as theirs;
            $(let _: unsafe fn($($type),*) -> _ = theirs::$name;)+
        };

        $crate::entry_points! {
            $(#[$doc])*
            $vis struct $table for $library, describe $describe;
            $(fn $name($($arg: $type),*);)+
        }
    };
    (
        $(#[$doc:meta])*
        $vis:vis struct $table:ident for $library:ident, describe $describe:expr;
        $(fn $name:ident($($arg:ident: $type:ty),* $(,)?);)+
    ) => {
        $(#[$doc])*
        #[allow(non_snake_case)]
        $vis struct $table {
            library: &'static $crate::library::Loaded,
            $($name: Option<unsafe extern "C" fn($($type),*) -> i32>,)+
        }

        #[allow(non_snake_case, clippy::too_many_arguments, clippy::missing_safety_doc)]
        impl $table {
            /// The table, or the reason that the library cannot be opened.
            $vis fn get() -> $crate::Result<&'static $table> {
                static TABLE: ::std::sync::OnceLock<$table> = ::std::sync::OnceLock::new();
                if let Some(table) = TABLE.get() {
                    return Ok(table);
                }
                let library = $crate::library::Library::$library.load()?;
                // SAFETY: each type is the one that the library declares.
                Ok(TABLE.get_or_init(|| unsafe { $table { library, $($name: library.symbol(stringify!($name)),)+ } }))
            }

            $(
                #[doc = concat!("Calls `", stringify!($name), "`, whose rules the caller must keep.")]
                #[inline]
                $vis unsafe fn $name(&self, $($arg: $type),*) -> Result<(), $crate::library::CallError> {
                    // SAFETY: the caller keeps the function's rules.
                    match self.$name.map(|function| unsafe { function($($arg),*) }) {
                        Some(0) => Ok(()),
                        status => Err($crate::library::CallError {
                            library: self.library,
                            symbol: stringify!($name),
                            status,
                            describe: $describe,
                        }),
                    }
                }
            )+
        }
    };
}
