//! The update and its check on a GPU.

use hotloop_hl::Result;
use hotloop_hl::cuda::{Args, Grid};

use super::rounding::with_rounding;
use super::table::{Table, tables};
use super::{HEAD, LARGE, Refusal, Rule, Slot, Update};
use crate::cuda::{Compiler, Source, THREADS};
use crate::{CudaPlan, Frame};

/// The elements that a block takes in each turn, and the blocks that a multiprocessor has room for.
const TURN: usize = THREADS * 4;
const RESIDENT: usize = 6;

/// The launches of one kernel over all parameters.
struct Launches {
    op: Update,
    slots: Vec<Slot>,
    tables: Vec<Table>,
    capacity: usize,
}

/// How many turns each block must take for the GPU to hold all blocks at once, which is fastest for a small model.
fn turns_at_once(slots: &[Slot], compiler: &Compiler) -> usize {
    let at_once = TURN * RESIDENT * compiler.target().multiprocessors as usize;
    slots.iter().map(|slot| slot.len).sum::<usize>().div_ceil(at_once)
}

impl Launches {
    fn new(op: &Update, slots: Vec<Slot>, turns: usize) -> Result<(Launches, Source)> {
        let tensors: Vec<_> = slots.iter().map(|slot| (slot.len, slot.gradient_type)).collect();
        let (tables, capacity, source) = tables(&tensors, TURN * turns)?;
        let source = with_rounding(source, 0)
            .element("Stored", op.stored)
            .constant("MOMENTS", op.rule.moments())
            .constant("BF16_COPY", op.bf16_copy)
            .constant("LARGE", format!("{LARGE:e}f"))
            .constant("OVERFLOW", Refusal::Overflow as i32)
            .constant("GRADIENT", Refusal::Gradient as i32)
            .text(include_str!("update.cu"));
        Ok((Launches { op: op.clone(), slots, tables, capacity }, source))
    }

    /// The arguments that both kernels begin with.
    fn args(&self, table: &Table, frame: &Frame) -> Args {
        let (op, moments) = (&self.op, self.op.rule.moments());
        let entry = |index: usize| {
            let Slot { position, start, gradient, weights, .. } = self.slots[index];
            let state = |present: bool, index: usize| if present { frame.inputs[weights + index] } else { 0 };
            let [first, second] = [1, 2].map(|index| state(index <= moments, index));
            let last = if op.bf16_copy { frame.inputs[weights + moments + 1] } else { start };
            [position, frame.inputs[gradient], frame.inputs[weights], first, second, last]
        };
        let [a, b, log_a, log_b, epsilon] = match op.rule {
            Rule::Sgd { momentum, nesterov } => [momentum, nesterov.into(), 0.0, 0.0, 0.0],
            Rule::AdamW { betas: [first, second], epsilon } => {
                [1.0 - first, 1.0 - second, first.ln(), second.ln(), epsilon]
            }
        };
        let word = |low: f64, high: f64| {
            u64::from((low as f32).to_bits()) | u64::from((high as f32).to_bits()) << 32
        };
        let mut args = Args::new();
        args.words(table.words(self.capacity, entry));
        frame.inputs[..HEAD].iter().for_each(|&address| _ = args.address(address));
        args.address(frame.inputs[op.tail()]);
        args.words([
            word(op.decay, a),
            word(b, log_a),
            word(log_b, epsilon),
            word(op.tame_rate().into(), 0.0),
        ]);
        args
    }
}

pub(super) fn update(op: &Update, slots: Vec<Slot>, compiler: &Compiler) -> Result<CudaPlan> {
    let turns = Some(turns_at_once(&slots, compiler)).filter(|turns| (1..=3).contains(turns));
    let (launches, source) = Launches::new(op, slots, turns.unwrap_or(2))?;
    let kernel = compiler.pdl_kernel(&source, "update")?;
    Ok(CudaPlan::new(0, move |stream, frame| {
        // SAFETY: the arguments match the kernel, and describe the frame's views.
        let launch =
            |table: &Table| unsafe { stream.launch(kernel, table.grid, &launches.args(table, frame)) };
        launches.tables.iter().try_for_each(launch)
    }))
}

pub(super) fn check(
    op: &Update,
    is_bounded: bool,
    slots: Vec<Slot>,
    compiler: &Compiler,
) -> Result<CudaPlan> {
    let turns = turns_at_once(&slots, compiler).clamp(1, 16);
    let (launches, source) = Launches::new(op, slots, turns)?;
    let kernel = compiler.pdl_kernel(&source, "check_update")?;
    // With a bound there is nearly always nothing to do, so only as many blocks start as run at once.
    let most_blocks = if is_bounded { compiler.target().multiprocessors as usize } else { usize::MAX };
    Ok(CudaPlan::new(0, move |stream, frame| {
        launches.tables.iter().try_for_each(|table| {
            let (mut args, pieces) = (launches.args(table, frame), table.grid.blocks[0] as usize);
            let after = &frame.inputs[launches.op.tail() + 1..];
            args.address(if is_bounded { after[0] } else { 0 }).address(after[after.len() - 1]).size(pieces);
            // SAFETY: the arguments match the kernel, and describe the frame's views.
            unsafe { stream.launch(kernel, Grid::linear(pieces.min(most_blocks), THREADS as u32)?, &args) }
        })
    }))
}
