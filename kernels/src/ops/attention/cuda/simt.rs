//! The launches of the kernels that use no tensor cores.

use hotloop_hl::Result;

use super::planner::{Gradients, Planner};
use crate::cuda::launches::{Shape, Structure};
use crate::cuda::{Source, c_type};
use crate::ops::attention::problem::steps;

const TILE: usize = 64;

/// The source, and how many blocks share the columns of a head.
fn source(planner: &Planner, text: &str) -> (Source, usize) {
    let columns = if planner.sizes.size <= 64 { 64 } else { 128 };
    let [q, k, v] =
        planner.qkv.each_ref().map(|own| steps(&own.view)[3].max(usize::from(planner.sizes.size == 1)));
    let defines = [("COLUMNS", columns), ("Q_STEP", q), ("K_STEP", k), ("V_STEP", v)];
    let source = planner.source(c_type(planner.sizes.dtype), &defines).text(hotloop_hl::random::SOURCE);
    (source.text(include_str!("simt.cuh")).text(text), planner.sizes.size.div_ceil(columns))
}

fn launch(
    planner: &mut Planner,
    source: &Source,
    name: &str,
    blocks: usize,
    argument: &Structure,
) -> Result<()> {
    planner.launches.push(source, name, Shape { blocks, threads: 256, shared_bytes: 0 }, argument.clone())
}

pub(super) fn forward(planner: &mut Planner) -> Result<()> {
    let (sizes, (source, slices)) = (planner.sizes, source(planner, include_str!("simt_forward.cu")));
    planner.prepare(false)?;
    let blocks = sizes.batch * sizes.heads * sizes.queries.div_ceil(TILE) * slices;
    launch(planner, &source, "simt_forward", blocks, &planner.problem(None))
}

pub(super) fn backward(planner: &mut Planner, gradients: &Gradients) -> Result<()> {
    let (sizes, (source, slices)) = (planner.sizes, source(planner, include_str!("simt_backward.cu")));
    let (problem, key_tiles) = (planner.problem(Some(gradients)), sizes.keys.div_ceil(TILE));
    let query_tiles = sizes.batch * sizes.heads * sizes.queries.div_ceil(TILE);
    planner.prepare(false)?;
    launch(planner, &source, "simt_terms", query_tiles, &problem)?;
    launch(planner, &source, "simt_dkv", sizes.batch * sizes.key_heads * key_tiles * slices, &problem)?;
    launch(planner, &source, "simt_dq", query_tiles * slices, &problem)?;
    let Some(bias) = &gradients.bias else { return Ok(()) };
    let shape = &bias.view.shape()[..3];
    let blocks = shape[0] * shape[1] * shape[2].div_ceil(TILE) * key_tiles;
    launch(planner, &source, "simt_bias", blocks, &problem.address(bias.place).halves(shape))
}
