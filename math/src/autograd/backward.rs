//! The backward pass.

use std::collections::BTreeMap;
use std::sync::Arc;

use hotloop_hl::{Result, ensure, error};
use hotloop_kernels::DType;
use indexmap::IndexMap;
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use super::deferred::Deferred;
use super::role::Note;
use super::{Edge, JointBackward, Node};
use crate::Tensor;
use crate::formula::map;
use crate::region::{Phase, Region};
use crate::site::Scope;

/// The gradient of each leaf, by its id. In this map they lie in the layers' order, in which an optimizer asks for them.
pub(super) type Leaves = IndexMap<u64, Tensor, FxBuildHasher>;

/// The gradients that have reached each output of each node so far.
struct Frontier {
    reached: BTreeMap<u64, (Arc<Node>, Vec<Option<Tensor>>)>,
    /// Apart, so that the others stay few.
    leaves: Leaves,
    /// For each output of each node, how many gradients are still to come. Most nodes have one owner, so one gradient,
    /// and are left out.
    awaited: FxHashMap<(u64, usize), usize>,
}

impl Frontier {
    fn new<'a>(starts: impl Iterator<Item = &'a Edge>, deferred: &mut Deferred) -> Frontier {
        let (mut awaited, mut seen, mut edges) =
            (FxHashMap::default(), FxHashSet::default(), Vec::from_iter(starts));
        while let Some(Edge { node, output, .. }) = edges.pop() {
            let is_shared = Arc::strong_count(node) > 1;
            if is_shared {
                *awaited.entry((node.id, *output)).or_default() += 1;
            }
            if !is_shared || seen.insert(node.id) {
                deferred.count(node);
                edges.extend(node.parents.iter().flatten());
            }
        }
        Frontier { reached: BTreeMap::new(), leaves: Leaves::default(), awaited }
    }

    fn add(&mut self, edge: &Edge, gradient: Tensor) -> Result<()> {
        let only = &mut 1;
        let awaited = self.awaited.get_mut(&(edge.node.id, edge.output)).unwrap_or(only);
        *awaited -= 1;
        let is_last = *awaited == 0;
        self.accumulate(edge, gradient, is_last)
    }

    fn accumulate(&mut self, edge: &Edge, gradient: Tensor, is_last: bool) -> Result<()> {
        let (node, add) = (&edge.node, |a: &Tensor, dtype| map("add", [a, &gradient], dtype, |[a, b]| a + b));
        // A sum is rounded once, at its end, and that of a tied parameter not at all.
        if node.rule.is_none() {
            let sum = self.leaves.get(&node.id).map(|earlier| add(earlier, DType::F32)).transpose()?;
            self.leaves.insert(node.id, sum.unwrap_or(gradient));
            return Ok(());
        }
        let blank = || (node.clone(), vec![None; node.outputs.len().max(1)]);
        let sum = &mut self.reached.entry(node.id).or_insert_with(blank).1[edge.output];
        *sum = Some(match sum.take() {
            None => gradient,
            Some(earlier) => add(&earlier, if is_last { gradient.dtype() } else { DType::F32 })?,
        });
        Ok(())
    }
}

impl Node {
    /// Runs `work` with this node's label, and blames its errors on this node's line.
    pub(super) fn on_its_behalf<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let _scope = Scope::enter(self.label.clone(), Some(self.caller));
        work().map_err(|error| error.during("backward").on(self.outputs[0].device()).at(self.caller))
    }

    /// From the gradients of the outputs, those of the inputs, which wait in `deferred` or go to `sink` with their positions.
    pub(super) fn pass_back(
        self: &Arc<Node>,
        mut gradients: Vec<Option<Tensor>>,
        deferred: &mut Deferred,
        mut sink: impl FnMut(usize, &Edge, Tensor) -> Result<()>,
    ) -> Result<()> {
        let Some(rule) = &self.rule else { return Ok(()) };
        let _region = Region { phase: Phase::Backward, ..self.region }.enter();
        self.on_its_behalf(|| {
            if self.uses_gradient {
                let advice = "`detach` that gradient to use it as a constant";
                return Err(error!(
                    Invalid,
                    "the loss uses a gradient, which has no gradient itself; {advice}"
                ));
            }
            for (gradient, output) in gradients.iter_mut().zip(&self.outputs) {
                *gradient = gradient.take().map(|sum| sum.cast(output.dtype())).transpose()?;
            }
            let mut needed = Vec::with_capacity(self.parents.len());
            for (position, parent) in self.parents.iter().enumerate() {
                needed.push(parent.is_some() && !deferred.takes(self, position, &gradients)?);
            }
            if !needed.contains(&true) {
                return Ok(());
            }
            let (inputs, outputs) = (&self.inputs[..], &self.outputs[..]);
            let found = rule(&JointBackward { gradients: &gradients, inputs, outputs, needed: &needed })?;
            for (position, (parent, gradient)) in self.parents.iter().zip(found).enumerate() {
                if let (Some(parent), Some(gradient)) = (parent, gradient)
                    && !deferred.takes_sum(self, position, &gradient)?
                {
                    sink(position, parent, fit(gradient, &inputs[position])?)?;
                }
            }
            Ok(())
        })
    }
}

/// `gradient`, summed over the axes along which `input` was broadcast, in its type.
fn fit(gradient: Tensor, input: &Tensor) -> Result<Tensor> {
    if gradient.shape() == input.shape() {
        return gradient.bare().cast(input.dtype());
    }
    let fits = input.view.broadcast_to(gradient.shape());
    ensure!(
        fits.is_ok(),
        "a gradient of shape {:?} does not fit an input of shape {:?}",
        gradient.shape(),
        input.shape()
    );
    let added = gradient.rank() - input.rank();
    let axes: Vec<usize> =
        (0..gradient.rank()).filter(|&axis| axis < added || input.shape()[axis - added] == 1).collect();
    gradient.sum_as(&axes, input.dtype())?.reshape(input.shape())
}

/// Carries the gradients of `starts` down to the leaves. Gradients are off on this thread.
pub(super) fn run(starts: Vec<(&Edge, Tensor)>) -> Result<Leaves> {
    let mut deferred = Deferred::default();
    let mut frontier = Frontier::new(starts.iter().map(|start| start.0), &mut deferred);
    starts.into_iter().try_for_each(|(edge, gradient)| frontier.add(edge, gradient))?;
    loop {
        while let Some((edge, sum)) = deferred.due(frontier.reached.last_key_value().map(|last| *last.0))? {
            frontier.accumulate(&edge, sum, false)?;
        }
        let Some((_, (node, gradients))) = frontier.reached.pop_last() else { break };
        node.pass_back(gradients, &mut deferred, |_, parent, gradient| frontier.add(parent, gradient))?;
    }
    let note = Arc::new(Note::Gradient);
    frontier.leaves.values_mut().for_each(|gradient| gradient.note = Some(note.clone()));
    Ok(frontier.leaves)
}
