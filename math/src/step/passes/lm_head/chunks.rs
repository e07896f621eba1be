//! Writes an LM head's nodes, once for each chunk of rows.

use hotloop_hl::{Result, error};
use hotloop_kernels::ops::copy::Concat;
use hotloop_kernels::ops::elementwise::{Builder, Combine, Elementwise};
use hotloop_kernels::ops::matmul::Matmul;
use hotloop_kernels::ops::matmul::fused::{Axis, Pair, Segment};
use hotloop_kernels::{DType, View};
use rustc_hash::FxHashMap;

use super::super::gemm::Hopper;
use super::ignored::Sorting;
use super::{Device, LmHead, Role};
use crate::step::list::{Emitter, List, Node, Operand, ValueId};
use crate::step::rewrite::Rewriter;

/// For each operand, the axis along which it has the rows, if it has them.
fn row_axes(node: &Node, role: Option<Role>) -> Vec<Option<usize>> {
    let axes: &[usize] = match role {
        None | Some(Role::Keeps | Role::Sums) => &[1],
        Some(Role::Contracts) => &[2, 1],
        Some(Role::Loss | Role::Maps) => return vec![Some(0); node.inputs.len()],
    };
    (0..node.inputs.len()).map(|position| axes.get(position).copied()).collect()
}

/// One of the head's nodes, with the results of its chunks so far.
struct Stage<'a> {
    node: &'a Node,
    /// None for the last layer.
    role: Option<Role>,
    operands: Vec<(Operand, Option<usize>)>,
    /// The chunks' results, or their running total.
    parts: Vec<Operand>,
    /// The operands of the chunks that a contraction has not yet summed.
    pairs: Vec<Operand>,
}

impl LmHead {
    pub(super) fn write(&self, graph: &mut Rewriter) -> Result<()> {
        let ([rows, classes], mut stages) = (self.loss().call.inputs()[0].dims()?, Vec::new());
        for (node, role) in
            [(&self.matmul, None)].into_iter().chain(self.nodes.iter().map(|own| (&own.0, Some(own.1))))
        {
            let mut operands = Vec::from_iter(node.operands().into_iter().zip(row_axes(node, role)));
            for (operand, _) in operands.iter_mut().filter(|_| role == Some(Role::Maps)) {
                operand.view = operand
                    .view
                    .reshape(&[rows, classes])?
                    .ok_or_else(|| error!(Invalid, "it has no rows"))?;
            }
            stages.push(Stage { node, role, operands, parts: Vec::new(), pairs: Vec::new() });
        }
        let is_small = |(operand, axis): &(Operand, Option<usize>)| {
            axis.is_some() && !self.large.contains(&operand.value)
        };
        let small = stages.iter_mut().flat_map(|stage| &mut stage.operands).filter(|own| is_small(own));
        let small = small.map(|(operand, axis)| (operand, axis.unwrap_or(0))).collect();
        let gradients = self.gradients().filter(|_| !matches!(self.device, Device::OtherGpu));
        let sorting = if gradients.is_some() { Sorting::new(graph, self.loss(), small)? } else { None };

        let list = graph.list();
        for start in (0..rows).step_by(self.chunk) {
            let (len, mut chunks) = (self.chunk.min(rows - start), FxHashMap::default());
            for stage in &mut stages {
                let has_zeros = stage.role.is_none() || self.large.contains(&stage.node.inputs[0]);
                let live = sorting.as_ref().map(|own| &own.live).filter(|_| has_zeros);
                self.write_chunk(list, stage, [start, len, rows], &mut chunks, live)?;
                // The ignored rows' logits are not the real ones, and a slope at them need not be finite.
                let is_slope = |own: &Vec<ValueId>| own.contains(&stage.node.results[0]);
                if let Some(sorting) = sorting.as_ref().filter(|_| gradients.as_ref().is_some_and(is_slope)) {
                    let chunk = stage.parts.pop().expect("the stage has just given one");
                    let masked = sorting.masked(&mut Emitter { list, like: stage.node }, chunk, start)?;
                    chunks.insert(stage.node.results[0], masked.value);
                }
            }
        }
        stages.into_iter().try_for_each(|stage| stage.finish(list, sorting.as_ref()))
    }

    /// The loss's gradient and what expressions make of it that keep its rows of zeros, if nothing else leaves the head.
    fn gradients(&self) -> Option<Vec<ValueId>> {
        let mut zeros = vec![self.loss().results[1]];
        let is_all = self.nodes.iter().all(|(node, role)| {
            let is_zero = |position: usize| zeros.contains(&node.inputs[position]);
            match (role, node.call.op_as::<Elementwise>()) {
                (Role::Maps, Some(op)) if op.keeps_zeros(is_zero) => zeros.push(node.results[0]),
                (Role::Maps | Role::Loss, _) => {}
                _ => return (0..node.inputs.len()).any(is_zero),
            }
            true
        });
        is_all.then_some(zeros)
    }

    /// `chunks` has this chunk's value for each large one.
    fn write_chunk(
        &self,
        list: &mut List,
        stage: &mut Stage,
        [start, len, rows]: [usize; 3],
        chunks: &mut FxHashMap<ValueId, ValueId>,
        live: Option<&Operand>,
    ) -> Result<()> {
        let cut = |(operand, axis): &(Operand, Option<usize>)| {
            let (Some(axis), own) = (*axis, chunks.get(&operand.value)) else { return Ok(operand.clone()) };
            let view = operand.view.slice(axis, if own.is_some() { 0 } else { start }, len, 1)?;
            Ok(Operand { value: own.copied().unwrap_or(operand.value), view })
        };
        let (operands, node) = (stage.operands.iter().map(cut).collect::<Result<Vec<_>>>()?, stage.node);
        let mut to = Emitter { list, like: node };
        let results = match stage.role {
            None | Some(Role::Keeps) => {
                let results = to.repeat(operands)?;
                self.fuse(&mut to, &[], live.map(|live| (Axis::Rows, live, start)))?;
                results
            }
            Some(Role::Loss) => to.repeat(operands)?,
            Some(Role::Maps) => {
                let op = node.call.op_as::<Elementwise>().expect("it is an expression").clone();
                to.push(op.over(operands[0].view.shape()).in_order([].as_slice().into()), operands)?
            }
            Some(Role::Sums) => {
                let sum =
                    Elementwise::cast("sum", operands[0].view.shape(), operands[0].view.dtype(), DType::F32);
                let own = to.push(sum.reduced(Combine::Sum, &[0, 1]), operands)?;
                add(&mut to, [own, std::mem::take(&mut stage.parts)].concat())?
            }
            Some(Role::Contracts) => {
                stage.pairs.extend(operands);
                let is_last = start + len == rows;
                if self.keeps_gradients && !is_last {
                    return Ok(());
                }
                let (pairs, total) = (std::mem::take(&mut stage.pairs), std::mem::take(&mut stage.parts));
                let zeros =
                    live.map(|live| (Axis::Inner, live, if self.keeps_gradients { 0 } else { start }));
                self.contract(&mut to, &pairs, total, zeros, is_last)?
            }
        };
        if matches!(stage.role, None | Some(Role::Maps | Role::Loss)) {
            chunks.extend(node.results.last().copied().zip(results.last().map(|own| own.value)));
        }
        stage.parts.extend(results.into_iter().take(1));
        Ok(())
    }

    /// The running `total`, if there is one, plus the products of these `pairs` of operands.
    fn contract(
        &self,
        to: &mut Emitter,
        pairs: &[Operand],
        mut total: Vec<Operand>,
        zeros: Option<(Axis, &Operand, usize)>,
        is_last: bool,
    ) -> Result<Vec<Operand>> {
        let tf32 = to.like.call.op_as::<Matmul>().is_some_and(|op| op.tf32);
        // cuBLASLt cannot add to an f32 and store another type.
        if !matches!(self.device, Device::OtherGpu) {
            let dtype = if is_last { to.like.call.outputs()[0].dtype() } else { DType::F32 };
            let op = Matmul::summing(total.iter().map(|_| DType::F32), dtype, tf32);
            let results = to.push(op, [&pairs[..2], &total].concat())?;
            if self.fuse(to, &pairs[2..], zeros)? {
                return Ok(results);
            }
            to.list.nodes.pop();
        }
        for pair in pairs.chunks(2) {
            total = to.push(Matmul::adding(DType::F32, total.len(), tf32), [pair, &total].concat())?;
        }
        Ok(total)
    }

    /// Gives the matmul that was emitted last more `pairs` of operands and the promise of `zeros`, if the device can run that.
    fn fuse(
        &self,
        to: &mut Emitter,
        pairs: &[Operand],
        zeros: Option<(Axis, &Operand, usize)>,
    ) -> Result<bool> {
        if pairs.is_empty() && zeros.is_none() {
            return Ok(true);
        }
        let read = |own: &Operand| (own.value, own.view.clone());
        let segment = to.list.nodes.last().and_then(|node| Segment::of(node.member()));
        let segment = segment.and_then(|own| {
            own.plus(pairs.chunks(2).map(|pair| Pair::new([read(&pair[0]), read(&pair[1])])))
        });
        let segment = segment.and_then(|own| {
            zeros.iter().try_fold(own, |own, (axis, live, passed)| own.with_zeros(*axis, read(live), *passed))
        });
        let segments = Vec::from_iter(segment);
        let hopper = match self.device {
            Device::Cpu if !segments.is_empty() => {
                Hopper { multiprocessors: 1, is_forced: true, tiles: None }
            }
            Device::Hopper(hopper) if hopper.time(&segments).is_some() => hopper,
            _ => return Ok(false),
        };
        to.list.nodes.pop();
        hopper.emit(to, &segments).map(|_| true)
    }
}

impl Stage<'_> {
    /// Writes the node's own result.
    fn finish(self, list: &mut List, sorting: Option<&Sorting>) -> Result<()> {
        let (mut to, result) = (Emitter { list, like: self.node }, &self.node.results[..1]);
        let axis = match self.role {
            None | Some(Role::Maps) => return Ok(()),
            Some(Role::Loss) => 0,
            Some(Role::Keeps) => 1,
            Some(Role::Contracts | Role::Sums) => {
                let (from, output): (_, &View) = (self.parts[0].view.dtype(), &self.node.call.outputs()[0]);
                return to.push_into(
                    Elementwise::cast("cast", output.shape(), from, output.dtype()),
                    self.parts,
                    result,
                );
            }
        };
        let Some(sorting) = sorting else { return to.push_into(Concat { axis }, self.parts, result) };
        let sorted = to.push(Concat { axis }, self.parts)?.remove(0);
        sorting.restore(&mut to, &sorted, result)
    }
}

/// The f32 sum of one or two operands.
fn add(to: &mut Emitter, operands: Vec<Operand>) -> Result<Vec<Operand>> {
    if operands.len() == 1 {
        return Ok(operands);
    }
    let builder = Builder::new();
    let sum = builder.input(0, DType::F32) + builder.input(1, DType::F32);
    to.push(Elementwise::new("add", operands[0].view.shape(), &builder, &[(sum, DType::F32)]), operands)
}
