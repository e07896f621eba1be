//! A whole matmul on the CPU: sharing it out, and cutting it into blocks that stay in a core's caches.
//!
//! Only the cut of the depth changes a sum, and that depends on the depth alone. So results are the same for any
//! number of threads.

use std::cell::RefCell;

use rayon::prelude::*;

use super::Matrix;
use super::panels::{Panels, ROWS, Rows, WIDEST};
use crate::cpu::{LINE, prefetch, slice, slice_mut};

/// The most rows and columns of the result that a task has.
const TASK: [usize; 2] = [1024, 512];
/// The most of the depth that is packed at a time.
const DEPTH: usize = 256;
/// The rows of a transposed left operand that are packed at a time.
const BAND: usize = 16 * ROWS;
/// A task with fewer multiplications than this is not worth handing to another thread.
const LEAST_WORK: usize = 1 << 19;

/// Whether a matmul is large enough each way to pay for packing, and has layouts that can be packed quickly.
pub(super) fn suits([m, n, k]: [usize; 3], out: Matrix, a: Matrix, b: Matrix) -> bool {
    m >= 2 * ROWS
        && n >= 16
        && k > 0
        && out.across == 1
        && [a, b].iter().all(|side| side.across == 1 || side.down == 1)
}

/// As [`multiply`](super::cpu::multiply).
///
/// # Safety
/// As there, and the matmul [`suits`].
pub(super) unsafe fn multiply(
    [m, n, k]: [usize; 3],
    out: Matrix,
    add: bool,
    a: Matrix,
    b: Matrix,
    parallel: bool,
) {
    let mut parts = [m.div_ceil(TASK[0]), n.div_ceil(TASK[1])];
    let threads = if parallel { hotloop_hl::cpu_threads() } else { 1 };
    // Several tasks for each thread, so that a slow one holds little up.
    while threads > 1 && parts[0] * parts[1] < 4 * threads {
        let (tall, wide) = (m / parts[0], n / parts[1]);
        if (tall * wide).saturating_mul(k) < 2 * LEAST_WORK || tall.max(wide) < 2 * WIDEST {
            break;
        }
        parts[usize::from(wide >= tall)] *= 2;
    }
    let (tall, wide) =
        (m.div_ceil(parts[0]).next_multiple_of(ROWS), n.div_ceil(parts[1]).next_multiple_of(WIDEST));
    let across = n.div_ceil(wide);
    let task = |index: usize| {
        let (top, left) = (index / across * tall, index % across * wide);
        let sizes = [tall.min(m - top), wide.min(n - left), k];
        // SAFETY: the caller's promise, and each task has its own part of the result.
        unsafe { on_this_thread(sizes, out.corner(top, left), add, a.corner(top, 0), b.corner(0, left)) }
    };
    let tasks = 0..m.div_ceil(tall) * across;
    if threads > 1 { tasks.into_par_iter().for_each(task) } else { tasks.for_each(task) }
}

/// # Safety
/// As for [`multiply`].
unsafe fn on_this_thread([m, n, k]: [usize; 3], out: Matrix, add: bool, a: Matrix, b: Matrix) {
    thread_local! {
        static ROOM: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
    }
    let piece = k.div_ceil(k.div_ceil(DEPTH));
    let (panel_bytes, band) = (Panels::bytes([piece, n]), if a.across == 1 { m } else { BAND });
    ROOM.with_borrow_mut(|room| {
        room.reserve(LINE + panel_bytes + 4 * BAND * piece);
        let address = room.as_mut_ptr().expose_provenance().next_multiple_of(LINE);
        for start in (0..k).step_by(piece) {
            let depth = piece.min(k - start);
            // SAFETY: the caller's promise, and the room has a part for each operand.
            unsafe {
                let panels = Panels::pack(None, b.corner(start, 0), [depth, n], address);
                for top in (0..m).step_by(band) {
                    let (a, count) = (a.corner(top, start), band.min(m - top));
                    let rows = match a.across {
                        1 => Rows::Dense { address: a.address, down: a.down },
                        _ => tiled(a, [count, depth], address + panel_bytes),
                    };
                    panels.multiply(rows, count, out.corner(top, 0), add || start > 0);
                }
            }
        }
    });
}

/// Copies a matrix whose columns have no gaps into tiles at `address`.
///
/// # Safety
/// The matrix is valid for these sizes, and there is room for them with the rows rounded up to whole tiles.
unsafe fn tiled(matrix: Matrix, [count, depth]: [usize; 2], address: usize) -> Rows<'static> {
    /// How many columns ahead the matrix is fetched.
    const AHEAD: usize = 8;
    for column in 0..depth {
        (0..4 * count)
            .step_by(LINE)
            .for_each(|byte| prefetch(matrix.corner(0, column + AHEAD).address + byte));
        // SAFETY: the caller's promise.
        unsafe {
            let to = |tile: usize| {
                &mut slice_mut::<[f32; ROWS]>(address + 4 * ROWS * (tile * depth + column), 1)[0]
            };
            let (whole, rest) = slice::<f32>(matrix.corner(0, column).address, count).as_chunks();
            whole.iter().enumerate().for_each(|(tile, values)| *to(tile) = *values);
            if !rest.is_empty() {
                *to(whole.len()) = std::array::from_fn(|row| rest.get(row).copied().unwrap_or(0.0));
            }
        }
    }
    Rows::Tiled(address)
}
