//! The collectives that optimizers and runs make: buckets of gradients, the loss with the faults, and checksums.

use hotloop_hl::Result;
use hotloop_hl::collective::{Collective, Communicator, Number, Reduction};
use hotloop_kernels::ops::collective::{OwnFault, Pack, Payload};
use hotloop_kernels::ops::elementwise::{Builder, Combine};
use hotloop_kernels::ops::indices::CheckIndices;
use hotloop_kernels::{DType, View};

use super::{ShardLayout, add_in_order, all_gather_shards, all_reduce, place, run_with};
use crate::dispatch::apply_n;
use crate::formula::Formula;
use crate::region::Phase;
use crate::{State, Tensor};

/// Sums each rank's gradients times that rank's factor, in f32. A recorded step starts a bucket's collective as soon as its
/// gradients exist. An absent gradient counts as zeros, and so does any whose factor is 0.
pub struct GradientSum {
    /// What the gradients are multiplied by before they travel.
    before: Tensor,
    /// All ranks' factors, if gradients travel as bf16. Multiplying on arrival spares a bf16 gradient a rounding and a copy.
    after: Option<Tensor>,
}

impl GradientSum {
    /// For this rank's f32 `factor`. All ranks call it together.
    #[track_caller]
    pub fn new(factor: &Tensor) -> Result<GradientSum> {
        if !Communicator::current().is_some_and(|own| own.sends_bf16_gradients()) {
            return Ok(GradientSum { before: factor.detach(), after: None });
        }
        let (before, _phase) = (factor.full_like(1)?, Phase::Collective.enter());
        let after = run_with(Payload::Factors, Collective::AllGather, factor, DType::F32)?;
        Ok(GradientSum { before, after: Some(after) })
    }

    /// The sums of a bucket of gradients. Each is laid out as the weights beside it.
    #[track_caller]
    pub fn whole(&self, parts: &[(&State, Option<&Tensor>)]) -> Result<Vec<Tensor>> {
        let present = parts.iter().filter_map(|(weights, own)| own.map(|own| own.as_gradient_of(weights)));
        let present = present.collect::<Result<Vec<_>>>()?;
        let op =
            self.pack(parts.iter().map(|(weights, own)| (weights.view().len(), own.is_some())).collect());
        let (starts, _phase) = (op.starts(), Phase::Collective.enter());
        let bucket = match &present[..] {
            [only] if parts.len() == 1 && self.sends_as_it_is(only, Pack::SLOT_UNIT) => only.as_vector()?,
            _ => self.bucket(op, &present)?,
        };
        let (payload, sum) = (Payload::WholeGradients, Collective::AllReduce(Number::F32, Reduction::Sum));
        let bucket = match &self.after {
            Some(factors) => {
                all_gather_shards(&add_in_order(payload, &bucket, Some(factors))?, bucket.len())?
            }
            None => run_with(payload, sum, &bucket, DType::F32)?,
        };
        let view = |((weights, _), start): (&(&State, _), usize)| {
            Ok(bucket.with_view(View::strided(DType::F32, weights.shape(), weights.view().strides(), start)?))
        };
        parts.iter().zip(starts).map(view).collect()
    }

    /// This rank's shards of what [`whole`](Self::whole) would give.
    #[track_caller]
    pub fn scattered(&self, parts: &[(&ShardLayout, Option<&Tensor>)]) -> Result<Vec<Tensor>> {
        let flat = parts.iter().map(|(layout, own)| own.map(|own| layout.flatten(own)).transpose());
        let (flat, ranks) = (flat.collect::<Result<Vec<_>>>()?, place().1);
        // Each rank's part of the bucket has its shard of each gradient, and then zeros up to the longest shard.
        let (mut shards, mut slots) = (Vec::new(), Vec::new());
        for rank in 0..ranks {
            for ((layout, _), flat) in parts.iter().zip(&flat) {
                let shard = flat.as_ref().map(|flat| flat.slice(0, layout.range_of(rank))).transpose()?;
                let shard = shard.filter(|own| !own.is_empty());
                let given = shard.as_ref().map_or(0, Tensor::len);
                let zeros = layout.longest() - given.next_multiple_of(Pack::SLOT_UNIT);
                slots.extend([(given, true), (zeros, false)].into_iter().filter(|part| part.0 > 0));
                shards.extend(shard);
            }
        }
        let _phase = Phase::Collective.enter();
        let bucket = match &flat[..] {
            [Some(only)] if self.sends_as_it_is(only, ranks * Pack::SLOT_UNIT) => only.clone(),
            _ => self.bucket(self.pack(slots), &shards)?,
        };
        let payload = Payload::ShardedGradients(parts.iter().map(|(layout, _)| layout.id()).collect());
        let sums = match &self.after {
            Some(factors) => add_in_order(payload, &bucket, Some(factors))?,
            None => run_with(
                payload,
                Collective::ReduceScatter(Number::F32, Reduction::Sum),
                &bucket,
                DType::F32,
            )?,
        };
        let mut end = 0;
        let own = |(layout, _): &(&ShardLayout, _)| {
            let start = end;
            end += layout.longest();
            sums.slice(0, start..start + layout.range().len())
        };
        parts.iter().map(own).collect()
    }

    /// Whether `gradient` equals the bucket that holds it alone, whose length is a multiple of `unit`.
    fn sends_as_it_is(&self, gradient: &Tensor, unit: usize) -> bool {
        self.after.is_some() && gradient.dtype() == DType::Bf16 && gradient.len().is_multiple_of(unit)
    }

    fn pack(&self, parts: Vec<(usize, bool)>) -> Pack {
        Pack { parts, dtype: if self.after.is_some() { DType::Bf16 } else { DType::F32 } }
    }

    #[track_caller]
    fn bucket(&self, op: Pack, gradients: &[Tensor]) -> Result<Tensor> {
        apply_n(op, &Vec::from_iter([&self.before].into_iter().chain(gradients))).map(|[bucket]| bucket)
    }
}

/// The sums over all ranks of the f32 `loss` and of the f32 vector `others`. If any rank's stream holds an error,
/// all of them do before that loss is ready.
#[track_caller]
pub fn sum_with_faults(ranks: &Communicator, loss: &Tensor, others: &Tensor) -> Result<(Tensor, Tensor)> {
    let (rank, ranks) = (ranks.rank(), ranks.ranks());
    let [flags] = apply_n(OwnFault { rank, ranks }, &[loss])?;
    let sums = all_reduce(&Tensor::concat(&[&flags, &loss.reshape([1])?, others], 0)?, Reduction::Sum)?;
    let message = "rank {0} met bad data, so all ranks skipped the update";
    let check = CheckIndices { name: "update", message, bound: 1, inclusive: false, ignore: None };
    let [_, count] = apply_n(check, &[&sums.slice(0, ..ranks)?.cast(DType::I64)?])?;
    // Adding a zero that comes from the check puts the update after it.
    let loss = sums.index(0, ranks)?.add(count.mul(0)?)?;
    Ok((loss, sums.slice(0, ranks + 1..)?))
}

/// An i64 scalar that depends on every bit of `state`, and on where each element lies.
#[track_caller]
pub fn checksum(state: &State) -> Result<Tensor> {
    let (bytes, builder) = (state.view().byte_end(), Builder::new());
    let word = if bytes.is_multiple_of(4) { DType::I32 } else { DType::U8 };
    let shape = [bytes / word.size()];
    let bits = state.get()?.with_view(View::dense(word, &shape)?);
    let mut formula = Formula::new("checksum", &builder, &shape, state.device());
    // An odd factor loses no bit in arithmetic that wraps round.
    let term = formula.input(&bits)? * (formula.position(0)? * 2i64 + 1i64);
    formula.reduce(term, DType::I64, Combine::Sum, &[0])?.reshape([])
}
