//! Several elementwise operations as one: a GPU walks them together, row by row, and keeps what lies
//! between them in registers.
//!
//! All stages are seen as one matrix. A stage covers that matrix or only its rows; it may reduce each row,
//! for later stages to read, or sum the columns, which [`SumParts`] finishes.

mod cpu;
mod cuda;
mod parts;
mod tiling;
mod walk;

use hotloop_hl::cuda::Target;
use hotloop_hl::{Result, ensure};
pub use parts::SumParts;
use smallvec::SmallVec;
use tiling::{Needs, Tiling};
pub(crate) use walk::{Divisors, Runs, Walk};
use walk::{Kind, Matrix};

use super::Elementwise;
use crate::cuda::Compiler;
use crate::{Call, CpuPlan, CudaPlan, DType, Op, View, Views};

/// Limits that keep a kernel's registers and compile time small.
const MOST_INPUTS: usize = 28;
const MOST_SUMS: usize = 4;
const HEAVIEST: usize = 384;

/// A call that a fused operation takes in. Values are named by numbers of the caller's choice.
#[derive(Clone, Copy)]
pub struct Member<'a> {
    /// For a [`FusedReduction`], of an [`Elementwise`].
    pub call: &'a Call,
    /// The value behind each input.
    pub inputs: &'a [usize],
    /// The value behind each output.
    pub results: &'a [usize],
}

/// Where a stage finds an input.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Origin {
    Input(usize),
    Result(usize),
}

#[derive(Clone, Debug, PartialEq)]
struct Stage {
    /// Of an [`Elementwise`].
    call: Call,
    kind: Kind,
    origins: SmallVec<[Origin; 6]>,
    ramps: Vec<Walk>,
    /// Its positions among the results of all stages.
    results: std::ops::Range<usize>,
}

impl Stage {
    fn op(&self) -> &Elementwise {
        self.call.op_as().expect("only elementwise calls become stages")
    }
}

#[derive(Clone, Debug, PartialEq)]
struct Operand {
    value: usize,
    view: View,
    walk: Walk,
}

/// The outputs are the [stored](Self::stored) results, and then, if any stage sums columns, the input of
/// [`sum_parts`](Self::sum_parts).
#[derive(Clone, Debug, PartialEq)]
pub struct FusedReduction {
    name: String,
    matrix: Matrix,
    stages: Vec<Stage>,
    inputs: Vec<Operand>,
    results: Vec<Operand>,
    /// Positions among the results.
    stored: Vec<usize>,
    sums: Vec<usize>,
    tiling: Tiling,
}

impl FusedReduction {
    /// `members`, in order, as one operation that stores the values for which `is_needed` holds; none if they
    /// cannot be walked together. Column sums are cut into enough parts for `target`. As some of the members of a
    /// `whole`, they keep the order of its sums.
    pub fn new(
        members: &[Member],
        is_needed: impl Fn(usize) -> bool,
        target: Option<Target>,
        whole: Option<&FusedReduction>,
    ) -> Option<FusedReduction> {
        let matrix = whole.map(|whole| whole.matrix).or_else(|| Matrix::of(members))?;
        let (mut stages, mut sums) = (Vec::<Stage>::with_capacity(members.len()), Vec::new());
        let (mut inputs, mut results) = (Vec::<Operand>::new(), Vec::<Operand>::with_capacity(members.len()));
        for member in members {
            let op = member.call.op_as::<Elementwise>()?;
            let (kind, order) = matrix.place(op, member.call)?;
            let walk = |view: &View| matrix.walk(kind, &order, &view.broadcast_to(op.shape()).ok()?);
            let mut origins = SmallVec::new();
            for (&value, view) in member.inputs.iter().zip(member.call.inputs()) {
                let operand = Operand { value, view: view.clone(), walk: walk(view)? };
                let origin = match results.iter().position(|result| result.value == value) {
                    Some(at) if results[at].is(&operand) && !sums.contains(&at) => Origin::Result(at),
                    Some(_) => return None,
                    None => {
                        let known = inputs.iter().position(|known| known.is(&operand));
                        inputs.extend(known.is_none().then_some(operand));
                        Origin::Input(known.unwrap_or(inputs.len() - 1))
                    }
                };
                origins.push(origin);
            }
            let first = results.len();
            for (&value, view) in member.results.iter().zip(member.call.outputs()) {
                results.push(Operand { value, view: view.clone(), walk: walk(view)? });
            }
            if kind == Kind::SumColumns {
                (results[first].walk.columns[..] == [(matrix.width, 1)]).then(|| sums.push(first))?;
            }
            let ramps = op.ramps.iter().map(walk).collect::<Option<_>>()?;
            let (call, results) = (member.call.clone(), first..results.len());
            stages.push(Stage { call, kind, origins, ramps, results });
        }
        let weight: usize = stages.iter().map(|stage| stage.op().weight()).sum();
        if whole.is_none() && (inputs.len() > MOST_INPUTS || sums.len() > MOST_SUMS || weight > HEAVIEST) {
            return None;
        }

        let operands = inputs.iter().chain(&results).map(|own| &own.walk);
        let walks = operands.chain(stages.iter().flat_map(|own| &own.ramps));
        let runs = walks.fold(0, |bits, walk| bits | walk.inner().0);
        let reduces = stages.iter().any(|stage| stage.kind == Kind::ReduceRows);
        let fetched = (0..inputs.len())
            .filter(|&at| is_fetched(&inputs, at))
            .map(|at| inputs[at].view.dtype().size())
            .sum();
        let needs = Needs { runs, fetched, reduces, sums: sums.len() };
        let tiling = whole.map(|whole| whole.tiling).or_else(|| Tiling::new(matrix, needs, target))?;
        let stored =
            (0..results.len()).filter(|at| !sums.contains(at) && is_needed(results[*at].value)).collect();
        let mut names = Vec::from_iter(stages.iter().map(|stage| stage.op().name));
        let mut seen = rustc_hash::FxHashSet::default();
        names.retain(|&name| seen.insert(name));
        Some(FusedReduction { name: names.join("+"), matrix, stages, inputs, results, stored, sums, tiling })
    }

    /// With its values numbered from 0, so that it equals the same work on other values.
    pub fn renumbered(mut self) -> FusedReduction {
        self.inputs.iter_mut().chain(&mut self.results).zip(0..).for_each(|(own, value)| own.value = value);
        self
    }

    /// The calls that it stands for, in order, with the values of their inputs and of their outputs.
    pub fn stages(
        &self,
    ) -> impl Iterator<Item = (&Call, impl Iterator<Item = usize>, impl Iterator<Item = usize>)> {
        let value = |origin: &Origin| match *origin {
            Origin::Input(position) => self.inputs[position].value,
            Origin::Result(position) => self.results[position].value,
        };
        self.stages.iter().map(move |stage| {
            let results = self.results[stage.results.clone()].iter().map(|own| own.value);
            (&stage.call, stage.origins.iter().map(value), results)
        })
    }

    /// The value and the view of each input.
    pub fn inputs(&self) -> impl Iterator<Item = (usize, &View)> {
        self.inputs.iter().map(|input| (input.value, &input.view))
    }

    /// The values of the outputs, but for the parts of the sums.
    pub fn stored(&self) -> impl Iterator<Item = usize> {
        self.stored.iter().map(|&at| self.results[at].value)
    }

    /// The operation that finishes the column sums, the view of its input, and the values of its outputs.
    pub fn sum_parts(&self) -> Option<(SumParts, View, Vec<usize>)> {
        let sums = self.sums.iter().map(|&at| &self.results[at]);
        let (types, values) = sums.map(|sum| (sum.view.dtype(), sum.value)).unzip();
        let parts = View::dense(DType::F32, &[self.tiling.parts, self.sums.len(), self.matrix.width]).ok()?;
        (!self.sums.is_empty()).then_some((SumParts { types }, parts, values))
    }
}

/// Whether a row of the input at `position` is loaded ahead of time. The others are in a cache already: tables that rows
/// share, and other columns of a row that is fetched, as rotary pairs are.
fn is_fetched(inputs: &[Operand], position: usize) -> bool {
    let Operand { value, walk, .. } = &inputs[position];
    let is_shared = walk.is_per_row() || walk.is_per_column() || walk.rows[0].1 == 0;
    let covers =
        |own: &Operand| own.value == *value && own.walk.rows == walk.rows && own.walk.offset <= walk.offset;
    let is_part =
        walk.columns.len() > 1 && inputs.iter().any(|own| covers(own) && own.walk.columns.len() == 1);
    !is_shared && !is_part
}

impl Operand {
    /// Whether both are the same element at each place of the matrix.
    fn is(&self, other: &Operand) -> bool {
        self.value == other.value && self.view.dtype() == other.view.dtype() && self.walk == other.walk
    }
}

// SAFETY: the inputs are the views that the walks were made from, and each walk covers just its view.
unsafe impl Op for FusedReduction {
    fn name(&self) -> &str {
        &self.name
    }

    fn outputs(&self, inputs: &[View]) -> Result<Views> {
        ensure!(self.inputs().map(|(_, view)| view).eq(inputs), "these are not the inputs that were fused");
        let stored = self.stored.iter().map(|&at| self.results[at].view.clone());
        Ok(stored.chain(self.sum_parts().map(|(_, parts, _)| parts)).collect())
    }

    fn flops(&self, _: &Call) -> u64 {
        self.stages.iter().fold(0, |flops, stage| flops.saturating_add(stage.op().total_weight()))
    }

    fn prepare_cpu(&self, _: &Call) -> Result<CpuPlan> {
        cpu::plan(self)
    }

    fn prepare_cuda(&self, _: &Call, compiler: &Compiler) -> Result<CudaPlan> {
        cuda::plan(self, compiler)
    }
}
