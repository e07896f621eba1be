//! Whether a model's weights fit on the device, which is known before any is loaded.

use hotloop::parallel::{Sharding, ranks};
use hotloop::{BaseStorage, DType, Params, Result, StatePrecision, Worker};

use crate::Config;

/// Fails if the weights alone are too many, and says what each way of storing them takes. With no `base`, they train.
pub fn check(config: &Config, params: &Params, base: Option<BaseStorage>) -> Result<()> {
    let table = config.vocabulary as f64 * config.width as f64;
    let (blocks, tables) =
        (config.matmul_weights() as f64 - table, if config.is_tied { table } else { 2.0 * table });
    let (size, is_mixed) =
        (params.precision().dtype().size() as f64, params.precision().dtype() != DType::F32);
    let stored = |base: Option<BaseStorage>| match base {
        None if params.state_precision() == StatePrecision::Bf16 => 2.0 * (blocks + tables),
        None => (if is_mixed { 6.0 } else { 4.0 }) * (blocks + tables),
        Some(BaseStorage::Nf4) => 0.5625 * blocks + size * tables,
        Some(BaseStorage::Fp8) => blocks + size * tables,
        Some(BaseStorage::Bf16) => 2.0 * (blocks + tables),
        Some(_) => size * (blocks + tables),
    };
    let own = match (params.sharding(), base) {
        (Sharding::All, _) => stored(base) / ranks() as f64,
        (Sharding::State, None) => stored(base) / ranks() as f64 + size * (blocks + tables),
        _ => stored(base),
    };
    let (device, gib) = (Worker::device(), |bytes: f64| format!("{:.2} GiB", bytes / f64::from(1 << 30)));
    if device.can_allocate(own as usize)? {
        return Ok(());
    }
    Err(error!(
        OutOfMemory,
        "{device} is out of memory: the model's weights alone take {}, and there is room for {}. Before any activations, \
         training all of them takes {}, or {} with bf16 state; under LoRA they take {} in bf16, or {} as a 4-bit base{}",
        gib(own),
        gib(device.memory_room()? as f64),
        gib(16.0 * (blocks + tables)),
        gib(8.0 * (blocks + tables)),
        gib(stored(Some(BaseStorage::Bf16))),
        gib(stored(Some(BaseStorage::Nf4))),
        if ranks() > 1 && params.sharding() != Sharding::All {
            ". Sharding all divides that among the ranks"
        } else {
            ""
        }
    ))
}
