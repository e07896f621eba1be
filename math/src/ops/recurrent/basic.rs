//! A sweep in basic operations: what the fused forms mean, and the path where a device has none.

use hotloop_hl::Result;
use hotloop_kernels::DType;

use super::{Cell, Sweep, cast_all};
use crate::Tensor;

impl Sweep<'_> {
    /// In f32 whatever the type is, as the fused forms keep their cell states.
    pub(super) fn basic(&self) -> Result<[Tensor; 3]> {
        let [w_ih, w_hh, b_ih, b_hh] = cast_all(self.weights.each_ref(), DType::F32)?;
        let mut state = cast_all(self.state, DType::F32)?;
        let projected = self.input.cast(DType::F32)?.linear(&w_ih, Some(&b_ih))?;
        let mut steps = projected.unstack(0)?;
        for turn in 0..steps.len() {
            let time = if self.is_reversed { steps.len() - 1 - turn } else { turn };
            let next = step(self.cell, &steps[time], &state[0].linear(&w_hh, Some(&b_hh))?, &state[1])?;
            for (part, next) in state.iter_mut().zip(next) {
                *part = match self.lengths {
                    Some(lengths) => lengths.within.index(0, time)?.select(&next, &*part)?,
                    None => next,
                };
            }
            steps[time] = state[0].clone();
        }
        let output =
            if steps.is_empty() { projected.slice(2, ..w_hh.size(1)?)? } else { Tensor::stack(&steps, 0)? };
        cast_all([&output, &state[0], &state[1]], self.input.dtype())
    }
}

/// The next hidden and cell states, from both sides of the gates and the cell state before.
fn step(cell: Cell, input: &Tensor, recurrent: &Tensor, before: &Tensor) -> Result<[Tensor; 2]> {
    if cell == Cell::Lstm {
        let [i, f, g, o] = input.add(recurrent)?.chunk(1)?;
        let next = f.sigmoid()?.mul(before)?.add(i.sigmoid()?.mul(g.tanh()?)?)?;
        return Ok([o.sigmoid()?.mul(next.tanh()?)?, next]);
    }
    let ([ir, iz, input], [hr, hz, recurrent]) = (input.chunk(1)?, recurrent.chunk(1)?);
    let new = input.add(ir.add(hr)?.sigmoid()?.mul(recurrent)?)?.tanh()?;
    let next = before.sub(&new)?.mul(iz.add(hz)?.sigmoid()?)?.add(new)?;
    Ok([next.clone(), next])
}
