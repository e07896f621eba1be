//! A workload's calls as JSON, from which `bench/scaling.py` predicts its time on many GPUs.

use hotloop::{Result, Step, Switch, Tensor, Worker};
use serde_json::json;

use crate::output::print;

/// Prints the calls of each kind of step among an update's `parts`.
pub fn show(step: &mut Step<'_, 2>, batch: &[Tensor; 2], is_last: &Switch, parts: usize) -> Result<()> {
    let (mut steps, mut arena) = (Vec::new(), 0);
    for (updates, count) in [(false, parts - 1), (true, 1)].into_iter().filter(|own| own.1 > 0) {
        is_last.set(updates);
        let (calls, bytes) = step.schedule(batch.each_ref())?;
        let calls = calls.into_iter().map(|own| {
            json!({
                "name": own.name,
                "flops": own.flops,
                "bytes": own.bytes,
                "message": own.message,
                "stream": own.stream,
                "waits": own.waits,
            })
        });
        steps.push(json!({"count": count, "calls": Vec::from_iter(calls)}));
        arena = bytes.max(arena);
    }
    let held = Worker::device().memory()?.live;
    print(json!({"tokens": parts * batch[0].len(), "held": held, "arena": arena, "steps": steps}))
}
