//! Sorting.

pub(crate) mod cuda;
