//! The CPU plan of a fused reduction: its stages one after another, with the unstored results in the workspace.

use hotloop_hl::Result;

use super::{FusedReduction, Origin};
use crate::cpu::slice_mut;
use crate::op::Scratch;
use crate::ops::elementwise;
use crate::{CpuPlan, DType};

/// An output's position or the workspace, and an offset in it.
type Home = (Option<usize>, usize);

pub(super) fn plan(op: &FusedReduction) -> Result<CpuPlan> {
    let (mut scratch, mut homes, mut views) = (Scratch::default(), Vec::<Home>::new(), Vec::new());
    for (at, result) in op.results.iter().enumerate() {
        let [stored, sum] = [&op.stored, &op.sums].map(|list| list.iter().position(|&own| own == at));
        homes.push(match (stored, sum) {
            (_, Some(sum)) => (Some(op.stored.len()), 4 * sum * op.matrix.width),
            (Some(_), _) => (stored, 0),
            _ => (None, scratch.take(result.view.byte_end())),
        });
        views.push(result.view.packed_as(if sum.is_some() { DType::F32 } else { result.view.dtype() })?);
    }
    let mut stages = Vec::new();
    for stage in &op.stages {
        let (mut own, outputs) = (stage.op().clone(), &views[stage.results.clone()]);
        own.results.iter_mut().zip(outputs).for_each(|(result, view)| result.1 = view.dtype());
        let plan = elementwise::cpu::plan(&own, stage.call.inputs(), outputs);
        stages.push((stage.origins.clone(), stage.results.clone(), plan));
    }
    let workspace = scratch.take(stages.iter().map(|stage| stage.2.workspace).max().unwrap_or(0));
    let (parts, last) = (op.tiling.parts * op.sums.len() * op.matrix.width, op.stored.len());

    Ok(CpuPlan::new(scratch.len, move |frame| {
        let address =
            |&(output, offset): &Home| output.map_or(frame.workspace, |at| frame.outputs[at]) + offset;
        if parts > 0 {
            // SAFETY: this is the last output. The stages write whole sums over its first part.
            unsafe { slice_mut(frame.outputs[last], parts) }.fill(0f32);
        }
        stages.iter().try_for_each(|(origins, results, plan)| {
            let input = |origin: &Origin| match *origin {
                Origin::Input(position) => frame.inputs[position],
                Origin::Result(position) => address(&homes[position]),
            };
            let inputs = Vec::from_iter(origins.iter().map(input));
            let outputs = Vec::from_iter(homes[results.clone()].iter().map(address));
            // SAFETY: each of a stage's views has the elements of the operand that stands for it.
            unsafe { plan.run(&frame.part(&inputs, &outputs, frame.workspace + workspace)) }
        })
    }))
}
