//! Clipping by the norm of all gradients.
//!
//! In a job, each rank takes the norm of its shards of the large gradients, whether or not it holds the rest of them. So
//! the sums have one order, and one set of bits, with any sharding.

use hotloop_hl::Result;
use hotloop_math::collective::{ShardLayout, all_gather};
use hotloop_math::{Tensor, update};

use crate::Param;
use crate::parallel::{is_shardable, rank, ranks};

/// Ranks send their norms times this power of two, which keeps that of finite gradients finite.
const SHRINK: f64 = 1.0 / (1 << 24) as f64;

/// The f32 factor that is `scale` and also clips `gradients` at the norm `limit`, and their norm with it.
#[track_caller]
pub(super) fn clip(
    params: &[Param],
    gradients: &[Option<Tensor>],
    scale: &Tensor,
    limit: f64,
) -> Result<[Tensor; 2]> {
    let present = || params.iter().zip(gradients).filter_map(|(param, own)| Some((param, own.as_ref()?)));
    if ranks() == 1 || !present().any(|(param, _)| is_shardable(param.shape())) {
        return update::clip(&Vec::from_iter(present().map(|own| own.1)), scale, limit);
    }
    let mut own = Vec::new();
    for (param, gradient) in present() {
        if param.layout().is_none() && is_shardable(param.shape()) {
            own.push(ShardLayout::new(param.master_state().view(), 0)?.own(gradient)?);
        } else if param.layout().is_some() || rank() == 0 {
            own.push(gradient.clone());
        }
    }
    let [_, norm] = update::clip(&Vec::from_iter(&own), &scale.full_like(SHRINK)?, f64::INFINITY)?;
    let [factor, norm] = update::clip(&[&all_gather(&norm)?], &scale.div(SHRINK)?, limit)?;
    Ok([factor.mul(SHRINK)?, norm])
}
