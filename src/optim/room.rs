//! Whether an optimizer's state fits on the device, which is known before any of it is made.

use hotloop_hl::{Result, error, readable, readable_limit};

use crate::{DType, Param};

/// Fails unless there is room for so many more tensors of state beside each parameter that trains.
pub(super) fn check(params: &[Param], missing: &[(&Param, usize)]) -> Result<()> {
    let len = |param: &Param| param.master_state().view().len();
    let state: usize =
        missing.iter().map(|(param, count)| count * param.master_state().dtype().size() * len(param)).sum();
    let device = params[0].master_state().device();
    if state == 0 || device.can_allocate(state)? {
        return Ok(());
    }
    let stored = |param: &Param| {
        let whole = param.layout().and(param.replica());
        param.states().chain(whole.cloned()).map(|own| own.view().byte_end()).sum::<usize>()
    };
    let weights: usize = params.iter().map(stored).sum();
    let gradients: usize = missing.iter().map(|(param, _)| param.dtype().size() * len(param)).sum();
    let memory = device.memory()?;
    let needed = memory.live + state + gradients;
    let narrow: usize = missing.iter().map(|(param, count)| 2 * (2 + count.min(&2)) * len(param)).sum();
    let advice = match missing.iter().all(|(param, _)| param.master_state().dtype() == DType::F32) {
        true => format!(". With bf16 state, weights, state and gradients take about {}", readable(narrow)),
        false => String::new(),
    };
    Err(error!(
        OutOfMemory,
        "{device} is out of memory: before any activations, training needs {} and has {}: {} of weights, {} of the \
         optimizer's state, {} of gradients, {} of other tensors. It needs a memory limit above {}{advice}",
        readable(needed),
        readable(memory.live + device.memory_room()?),
        readable(weights),
        readable(state),
        readable(gradients),
        readable(memory.live.saturating_sub(weights)),
        readable_limit(needed + memory.allowance)
    ))
}
