//! Attention on the CPU, one square tile of scores at a time, in f32.

pub(super) mod backward;
pub(super) mod forward;
mod scores;
mod tile;
