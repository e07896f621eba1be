//! The optimizer's operations: clipping, the check that an update leaves all weights finite, the decision, and the
//! update of all parameters in one pass.
//!
//! An update in place cannot be taken back, so it is checked first, and that must not cost a second pass over the
//! weights and moments. It need not: a change of under half a unit in the last place of the largest float leaves
//! any finite weight finite. That holds while the gradient and the first moment are not `LARGE`, and the rate is
//! tame (see `tame_rate`). Only where one of those fails is the update worked out twice.

mod accumulate;
mod begin;
mod clip;
mod commit;
mod cpu;
mod cuda;
mod rounding;
pub(crate) mod table;

pub use accumulate::Accumulate;
pub use begin::{BeginUpdate, Refusal};
pub use clip::Clip;
pub use commit::CopyIf;
use hotloop_hl::{Result, ensure};
use rounding::check_start;

use crate::cuda::Compiler;
use crate::op::expect_dense;
use crate::{Call, CpuPlan, CudaPlan, DType, Op, View, Views};

/// 2^40. Its square is finite too.
const LARGE: f32 = 1_099_511_627_776.0;
/// 2^60. Times `LARGE` it is an eighth of the change that can make a weight infinite.
const LARGEST_GAIN: f64 = 1_152_921_504_606_846_976.0;

/// The arithmetic of an update, as in PyTorch.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Rule {
    /// Gradient descent, with one moment unless `momentum` is 0. Decay is added to the gradient.
    Sgd {
        /// The share of the last velocity that is kept.
        momentum: f64,
        /// Steps along the next velocity instead of the present one.
        nesterov: bool,
    },
    /// Adam, with two moments. Decay shrinks the weight before the step.
    AdamW {
        /// The share of each moment that is kept.
        betas: [f64; 2],
        /// Added to the divisor.
        epsilon: f64,
    },
}

impl Rule {
    /// How many tensors of state each parameter has.
    pub fn moments(self) -> usize {
        match self {
            Rule::Sgd { momentum, .. } => usize::from(momentum != 0.0),
            Rule::AdamW { .. } => 2,
        }
    }
}

/// Updates many parameters by one rule.
///
/// The inputs are the flags and counts of [`BeginUpdate`], the f32 learning rate, an f32 factor for all
/// gradients, and each parameter's gradient. Then, changed in place, each parameter's weights, its
/// moments, and its bf16 copy if there are copies; and last `[n]` i64 stamps, where a parameter whose first moment
/// has become large gets its count.
#[derive(Clone, Debug, PartialEq)]
pub struct Update {
    /// The arithmetic.
    pub rule: Rule,
    /// The weight decay.
    pub decay: f64,
    /// Each parameter's position among the flags and counts; and for a shard, the element of the whole at which it
    /// starts, so that it is rounded as the whole would be.
    pub positions: Vec<(usize, usize)>,
    /// Whether each parameter has a bf16 copy to refresh.
    pub bf16_copy: bool,
    /// The type of the weights and moments: f32, or bf16, to which they are rounded stochastically.
    pub stored: DType,
}

/// Raises the [verdict](Refusal::verdict) if an update would meet a gradient, or leave a weight or moment, that is
/// not finite.
///
/// The inputs are those of the update, with the used flags and the counts from before [`BeginUpdate`]; then the
/// bound, if there is one; then, changed in place, the i64 verdict.
#[derive(Clone, Debug, PartialEq)]
pub struct CheckUpdate {
    /// What is checked.
    pub update: Update,
    /// Whether an f32 bound on all gradients times their factor is given. It spares reading them.
    pub is_bounded: bool,
}

/// The inputs of [`Update`] before the gradients.
const HEAD: usize = 4;

/// Where one parameter is among the inputs of [`Update`].
#[derive(Clone, Copy)]
struct Slot {
    position: usize,
    start: usize,
    len: usize,
    gradient: usize,
    gradient_type: DType,
    /// The moments and the copy follow.
    weights: usize,
}

impl Update {
    fn states_each(&self) -> usize {
        1 + self.rule.moments() + usize::from(self.bf16_copy)
    }

    /// The position of the stamps among the inputs.
    fn tail(&self) -> usize {
        HEAD + self.positions.len() * (1 + self.states_each())
    }

    /// The largest rate at which decay makes no weight larger, and the rest of the change is at most `LARGEST_GAIN`
    /// times a gradient or moment. Negative if there is none.
    fn tame_rate(&self) -> f32 {
        (match self.rule {
            Rule::AdamW { betas, epsilon } if epsilon >= f64::from(f32::MIN_POSITIVE) => {
                (LARGEST_GAIN * (1.0 - betas[0]) * epsilon.min(1.0)).min(1.0 / self.decay)
            }
            Rule::Sgd { momentum, .. } if momentum <= 1.0 && self.decay <= 0.25 => {
                (LARGEST_GAIN / 4.0).min(0.25 / self.decay)
            }
            _ => -1.0,
        }) as f32
    }

    fn slots(&self, inputs: &[View]) -> Vec<Slot> {
        let slot = |(index, &(position, start)): (usize, &(usize, usize))| {
            let (gradient, weights) =
                (HEAD + index, HEAD + self.positions.len() + index * self.states_each());
            Slot {
                position,
                start,
                len: inputs[weights].len(),
                gradient,
                gradient_type: inputs[gradient].dtype(),
                weights,
            }
        };
        self.positions.iter().enumerate().map(slot).collect()
    }
}

// SAFETY: each parameter's tensors are runs of one length and layout, and its position is in range.
unsafe impl Op for Update {
    fn name(&self) -> &str {
        match self.rule {
            Rule::Sgd { .. } => "sgd",
            Rule::AdamW { .. } => "adamw",
        }
    }

    fn outputs(&self, inputs: &[View]) -> Result<Views> {
        let expected = self.tail() + 1;
        ensure!(inputs.len() == expected, "expected {expected} inputs, found {}", inputs.len());
        ensure!(matches!(self.stored, DType::F32 | DType::Bf16), "weights cannot be kept in {}", self.stored);
        ensure!(!self.bf16_copy || self.stored == DType::F32, "weights in bf16 have no bf16 copy");
        let count = inputs[0].len();
        expect_dense(&inputs[0], DType::Bool, &[count])?;
        expect_dense(&inputs[1], DType::I64, &[count])?;
        expect_dense(&inputs[2], DType::F32, &[])?;
        expect_dense(&inputs[3], DType::F32, &[])?;
        expect_dense(&inputs[self.tail()], DType::I64, &[count])?;
        for slot in self.slots(inputs) {
            ensure!(slot.position < count, "there is no flag {} among {count}", slot.position);
            check_start(slot.start)?;
            let (gradient, states) = (&inputs[slot.gradient], &inputs[slot.weights..][..self.states_each()]);
            ensure!(
                gradient.dtype().is_float() && gradient.is_one_run() && gradient.has_layout_of(&states[0]),
                "the gradient {gradient:?} is not laid out as the weights {:?}",
                states[0]
            );
            for (index, state) in states.iter().enumerate() {
                let dtype = if index > self.rule.moments() { DType::Bf16 } else { self.stored };
                ensure!(
                    state.dtype() == dtype && state.has_layout_of(gradient),
                    "{state:?} is not {dtype} like {gradient:?}"
                );
            }
        }
        Ok(Views::new())
    }

    fn updates(&self) -> usize {
        self.positions.len() * self.states_each() + 1
    }

    fn flops(&self, call: &Call) -> u64 {
        self.slots(call.inputs())
            .iter()
            .map(|slot| (4 + 4 * self.rule.moments() as u64) * slot.len as u64)
            .sum()
    }

    fn prepare_cpu(&self, call: &Call) -> Result<CpuPlan> {
        Ok(cpu::update(self.clone(), self.slots(call.inputs())))
    }

    fn prepare_cuda(&self, call: &Call, compiler: &Compiler) -> Result<CudaPlan> {
        cuda::update(self, self.slots(call.inputs()), compiler)
    }
}

// SAFETY: the plans read what those of the update do, and a scalar, and write another.
unsafe impl Op for CheckUpdate {
    fn name(&self) -> &str {
        "check_update"
    }

    fn outputs(&self, inputs: &[View]) -> Result<Views> {
        let expected = self.update.tail() + 2 + usize::from(self.is_bounded);
        ensure!(inputs.len() == expected, "expected {expected} inputs, found {}", inputs.len());
        if self.is_bounded {
            expect_dense(&inputs[expected - 2], DType::F32, &[])?;
        }
        expect_dense(&inputs[expected - 1], DType::I64, &[])?;
        self.update.outputs(&inputs[..=self.update.tail()])
    }

    fn updates(&self) -> usize {
        1
    }

    fn flops(&self, call: &Call) -> u64 {
        self.bytes(call) / 4
    }

    fn bytes(&self, call: &Call) -> u64 {
        let read = if self.is_bounded { 0 } else { self.update.positions.len() };
        call.inputs()[..HEAD + read].iter().map(|view| view.distinct_bytes() as u64).sum()
    }

    fn prepare_cpu(&self, call: &Call) -> Result<CpuPlan> {
        Ok(cpu::check(self.clone(), self.update.slots(call.inputs())))
    }

    fn prepare_cuda(&self, call: &Call, compiler: &Compiler) -> Result<CudaPlan> {
        cuda::check(&self.update, self.is_bounded, self.update.slots(call.inputs()), compiler)
    }
}
