//! Copying many pieces in one launch, as a stack of time steps or of many tables' rows needs.

use hotloop_hl::Result;

use super::Piece;
use crate::cuda::launches::{Job, Launches, Place, Structure};
use crate::cuda::{Compiler, Source, THREADS, row_vector};
use crate::{CudaPlan, View};

/// A piece's source and target as matrices whose rows have no gaps.
fn matrices(Piece { from, to, .. }: &Piece) -> Option<[View; 2]> {
    (from.dtype() == to.dtype() && to.distinct_bytes() < 1 << 31).then_some(())?;
    let (from, to) = (from.permute(&to.order()).ok()?, to.permute(&to.order()).ok()?);
    (0..=to.rank()).find_map(|outer| {
        let (rows, width) = to.shape().split_at(outer);
        let shape: [usize; 2] = [rows, width].map(|sizes| sizes.iter().product());
        let matrix =
            |view: &View| view.reshape(&shape).ok()?.filter(|own| shape[1] == 1 || own.strides()[1] == 1);
        Some([matrix(&from)?, matrix(&to)?])
    })
}

/// The plan that copies `pieces`, none of which is empty, into the output; none unless all are such matrices.
pub(super) fn plan(pieces: &[Piece], compiler: &Compiler) -> Result<Option<CudaPlan>> {
    let Some(all) = pieces.iter().map(matrices).collect::<Option<Vec<_>>>() else { return Ok(None) };
    let vector = all.iter().map(|[from, to]| row_vector(to.shape()[1], &[from, to])).min().unwrap_or(1);
    let job = |(piece, [from, to]): (&Piece, &[View; 2])| {
        let fields = Structure::default()
            .address(Place::Input(piece.input))
            .address(Place::Output(0, to.byte_offset()));
        let fields = fields.words(&[from.strides()[0] / vector, to.strides()[0] / vector]);
        Job {
            blocks: (to.len() / vector).div_ceil(THREADS),
            fields: fields.halves(&[to.shape()[0], to.shape()[1] / vector]),
        }
    };
    let (mut launches, source) =
        (Launches::new(compiler), Source::new().constant("BYTES", vector * pieces[0].to.dtype().size()));
    let jobs = pieces.iter().zip(&all).map(job).collect();
    launches.push_jobs((&source, include_str!("rows.cu")), "copy_rows", THREADS, jobs)?;
    // SAFETY: the fields mirror the kernel's `Job`, and describe an input and its slice of the output.
    Ok(Some(unsafe { launches.into_plan() }))
}
