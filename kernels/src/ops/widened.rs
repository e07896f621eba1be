//! Running an f32 kernel on operands of any float type.

use hotloop_hl::Result;

use crate::op::Scratch;
use crate::ops::elementwise::{self, Elementwise};
use crate::{Call, CpuPlan, DType, View};

/// The plan that runs `wide`, which takes every float as f32, on a call whose operands are all packed.
/// Narrow ones pass through the workspace.
pub(crate) fn in_f32(call: &Call, wide: CpuPlan) -> Result<CpuPlan> {
    let mut scratch = Scratch { len: wide.workspace };
    let mut casts = Vec::new();
    let inputs = call.inputs().len();
    for (operand, view) in call.inputs().iter().chain(call.outputs()).enumerate() {
        if view.dtype().is_float() && view.dtype() != DType::F32 {
            let [narrow, wide] = [view.dtype(), DType::F32].map(|dtype| View::dense(dtype, &[view.len()]));
            let (from, to) = if operand < inputs { (narrow?, wide?) } else { (wide?, narrow?) };
            let cast = Elementwise::cast("cast", from.shape(), from.dtype(), to.dtype());
            casts.push((
                operand,
                scratch.take(4 * view.len()),
                elementwise::cpu::plan(&cast, &[from], &[to]),
            ));
        }
    }
    Ok(CpuPlan::new(scratch.len, move |frame| {
        let narrow = [frame.inputs, frame.outputs].concat();
        let mut addresses = narrow.clone();
        casts.iter().for_each(|(operand, offset, _)| addresses[*operand] = frame.workspace + offset);
        // SAFETY: each cast joins an operand and its own part of the workspace, which stands in for it.
        unsafe {
            for (operand, _, cast) in casts.iter().filter(|cast| cast.0 < inputs) {
                cast.run(&frame.part(&[narrow[*operand]], &[addresses[*operand]], 0))?;
            }
            wide.run(&frame.part(&addresses[..inputs], &addresses[inputs..], frame.workspace))?;
            for (operand, _, cast) in casts.iter().filter(|cast| cast.0 >= inputs) {
                cast.run(&frame.part(&[addresses[*operand]], &[narrow[*operand]], 0))?;
            }
        }
        Ok(())
    }))
}
