//! Matrices with at most two nonzero elements in each four of a row.
//!
//! Choosing a mask and the portable compressed form are Hotloop's own, and give the same bits on every device.
//! A GPU multiplies with cuSPARSELt, from a second compressed form that only that library can read.

mod compress;
mod library;
mod matmul;
mod packing;
mod plan;
mod prune;
mod search;
mod shortcut;

pub use compress::{Compress, Expand};
use hotloop_hl::{Result, ensure};
pub use matmul::{Activation, Algorithm, SparseMatmul, SplitK};
pub use packing::Packing;
pub use prune::{Mask, Pruning};

pub use super::fp8::{Fp8, Recode};
use crate::View;

/// Fails unless each view is dense and starts its buffer, so that kernels may read it in wide words.
pub(super) fn ensure_plain(views: &[View]) -> Result<()> {
    for view in views {
        ensure!(view.is_dense() && view.offset() == 0, "{view:?} is not dense from the start of its buffer");
    }
    Ok(())
}
