//! Versions of NVIDIA's libraries. Each packs its number in its own way, so they are decoded before
//! they are compared.

use std::ffi::c_int;
use std::fmt;

use super::{CallError, Loaded};
use crate::Result;

/// A library's version. Later versions compare greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Version {
    /// The first number.
    pub major: u32,
    /// The second number.
    pub minor: u32,
    /// The third number; 0 where the library does not tell.
    pub patch: u32,
}

impl Version {
    /// The version `major.minor.patch`.
    pub const fn new(major: u32, minor: u32, patch: u32) -> Self {
        Self { major, minor, patch }
    }

    pub(crate) fn of_cuda(raw: u32) -> Self {
        Self::new(raw / 1000, raw % 1000 / 10, 0)
    }

    /// The major number's unit grew from 1000 to 10000 in 2.9.
    pub(super) fn of_nccl(raw: u32) -> Self {
        let unit = if raw < 10_000 { 1000 } else { 10_000 };
        Self::new(raw / unit, raw % unit / 100, raw % 100)
    }

    /// Before CUDA 13 the number is a serial one, which stands for the first toolkit that had it.
    pub(super) fn of_cupti(raw: u32) -> Self {
        match raw {
            0..=12 => Self::new(10, 0, 0),
            13..=15 => Self::new(11, raw - 13, 0),
            16..=17 => Self::new(11, raw - 11, 0),
            18 => Self::new(11, 8, 0),
            19 => Self::new(12, 0, 0),
            20..=27 => Self::new(12, raw - 18, 0),
            28..=99 => Self::new(12, 9, raw - 27),
            _ => Self::new(raw / 10_000, raw % 10_000 / 100, raw % 100),
        }
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{}.{}.{}", self.major, self.minor, self.patch))
    }
}

/// The function that tells a library's version. Each kind returns 0 for success.
#[derive(Clone, Copy)]
pub(super) enum Query {
    /// `f(int which, int *part)`, where 0, 1 and 2 ask for the three parts.
    Property(&'static str),
    /// `f(int *major, int *minor)`.
    Pair(&'static str),
    /// `f(int *number)`, and how to decode the number.
    Packed(&'static str, fn(u32) -> Version),
}

impl Query {
    pub fn symbol(self) -> &'static str {
        let (Query::Property(symbol) | Query::Pair(symbol) | Query::Packed(symbol, _)) = self;
        symbol
    }

    /// The version, or the status of the failed call: none if the function is missing.
    pub fn ask(self, library: &Loaded) -> Result<Version, Option<i32>> {
        let mut parts = [0; 3];
        let [first, second, third] = parts.each_mut().map(std::ptr::from_mut);
        // SAFETY: the catalog gives each function's true kind, and the results have valid places.
        let status = unsafe {
            match self {
                Query::Property(symbol) => {
                    library.symbol::<unsafe extern "C" fn(c_int, *mut u32) -> c_int>(symbol).map(|get| {
                        let statuses = [get(0, first), get(1, second), get(2, third)];
                        statuses.into_iter().find(|&status| status != 0).unwrap_or(0)
                    })
                }
                Query::Pair(symbol) => library
                    .symbol::<unsafe extern "C" fn(*mut u32, *mut u32) -> c_int>(symbol)
                    .map(|get| get(first, second)),
                Query::Packed(symbol, _) => {
                    library.symbol::<unsafe extern "C" fn(*mut u32) -> c_int>(symbol).map(|get| get(first))
                }
            }
        };
        match (status, self) {
            (Some(0), Query::Packed(_, decode)) => Ok(decode(parts[0])),
            (Some(0), _) => Ok(Version::new(parts[0], parts[1], parts[2])),
            _ => Err(status),
        }
    }
}

impl Loaded {
    /// The version that the library reports.
    pub fn version(&'static self) -> Result<Version> {
        let symbol = self.library.entry().version.symbol();
        Ok(self.version.map_err(|status| CallError {
            library: self,
            symbol,
            status,
            describe: |_, _| None,
        })?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn packed_numbers_are_decoded_before_they_are_compared() {
        assert_eq!(Version::of_cuda(12_040), Version::new(12, 4, 0));
        assert_eq!(Version::of_nccl(2_804), Version::new(2, 8, 4));
        assert_eq!(Version::of_nccl(22_809), Version::new(2, 28, 9));
        let cupti = [18, 19, 22, 26, 28, 130_001].map(|raw| Version::of_cupti(raw).to_string());
        assert_eq!(cupti, ["11.8.0", "12.0.0", "12.4.0", "12.8.0", "12.9.1", "13.0.1"]);
        assert!(Version::new(0, 10, 0) > Version::new(0, 7, 1));
    }
}
