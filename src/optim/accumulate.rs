//! Gradients that wait for the next update.
//!
//! All of it lives on the device, since a replayed step runs no host code: each sum is of weight times
//! gradient in f32, and the update divides once by the sum of the weights. A loss with several groups of terms has
//! sums for each.
//!
//! The sums of bf16 weights are bf16. They change in place and are the update's gradients, since there is no room for a
//! second set.
//!
//! A sharded parameter's sums are shards too. They hold the parts of all ranks, and not those of this one.

use std::collections::BTreeMap;

use hotloop_hl::Result;
use hotloop_hl::collective::Communicator;
use hotloop_math::update::Noise;
use hotloop_math::{DType, Gradients, MOST_WEIGHTS, State, Switch, Tensor, update};

use super::buckets::{any_sharded, over_ranks, scatter};
use super::tally::{MARKS_LEN, Tally, Total, WEIGHTS_LEN};
use super::zeros::zero_state;
use crate::{Device, Param};

pub(super) struct Pending {
    /// By the group of terms and the parameter's position.
    pub sums: BTreeMap<(usize, usize), State>,
    /// How many sums exist. Steps that update are recorded again when it grows.
    count: Switch,
    /// The parts of the [`Tally`].
    pub totals: Option<[State; 4]>,
}

/// The stochastic roundings of one parameter, outside the built-in rules.
pub(super) enum Rounding {
    /// Of a group's sum, when a part is added.
    Part(usize),
    /// Of the first group's, when this one joins it; or with 0, the last part.
    Join(usize),
    Weights,
}

impl Rounding {
    /// For `param`, which is at `position` among all.
    pub fn of<'a>(self, param: &Param, position: usize, [step, progress]: [&'a Tensor; 2]) -> Noise<'a> {
        let own = match self {
            Rounding::Part(group) => group,
            Rounding::Join(group) => MOST_WEIGHTS + group,
            Rounding::Weights => 2 * MOST_WEIGHTS,
        };
        Noise { tensor: position * (2 * MOST_WEIGHTS + 1) + own, start: param.start(), step, progress }
    }
}

fn is_narrow(sum: &&State) -> bool {
    sum.dtype() != DType::F32
}

fn each(params: &[Param], gradients: &Gradients) -> Vec<Option<Tensor>> {
    params.iter().map(|param| param.gradient(gradients).map(Tensor::detach)).collect()
}

fn used_flags(params: &[Param], gradients: &Gradients) -> Result<Tensor> {
    let flags = Vec::from_iter(params.iter().map(|param| u8::from(param.gradient(gradients).is_some())));
    Tensor::from_bytes(&flags, DType::Bool, [flags.len()], gradients.loss().device())
}

/// With a weight of 0, the gradient may well be NaN.
fn add_weighted(sum: Option<&Tensor>, weight: &Tensor, gradient: &Tensor) -> Result<Tensor> {
    let Some(sum) = sum else {
        return Tensor::map([gradient, weight], DType::F32, |[gradient, weight]| {
            weight.gt(0.0).select(weight * gradient, 0.0)
        });
    };
    Tensor::map([sum, weight, gradient], DType::F32, |[sum, weight, gradient]| {
        weight.gt(0.0).select(sum + weight * gradient, sum)
    })
}

/// The gradients of the last part, and the factor that makes each group of its terms count as `shares` say.
fn weighted(gradients: &Gradients, weights: &[Tensor], shares: &[Tensor]) -> Result<(Gradients, Tensor)> {
    if let [weight] = weights {
        return Ok((gradients.clone(), weight.clone()));
    }
    let factors = weights.iter().zip(shares).map(|(weight, share)| weight.mul(share));
    let factors = Tensor::stack(&factors.collect::<Result<Vec<_>>>()?, 0)?;
    // The backward pass gets factors of at most 1, which no 16-bit gradient overflows from.
    let all = factors.sum()?;
    let factors =
        (0..weights.len()).map(|group| factors.index(0, group)?.div(&all)).collect::<Result<Vec<_>>>()?;
    Ok((gradients.rescaled(&Vec::from_iter(factors.iter().map(Some)))?, all))
}

impl Pending {
    pub fn new() -> Pending {
        Pending { sums: BTreeMap::new(), count: Switch::new(0u64), totals: None }
    }

    /// The sum of a group of terms for the parameter at `position`, made if there is none yet.
    pub fn sum(&mut self, group: usize, position: usize, param: &Param) -> Result<State> {
        if let Some(sum) = self.sums.get(&(group, position)) {
            return Ok(sum.clone());
        }
        let sum = param.master_state().zeros_like(param.master_state().dtype())?;
        self.sums.insert((group, position), sum.clone());
        self.count.set(self.sums.len() as u64);
        Ok(sum)
    }

    /// The states of the tally for so many `params`, made if there are none yet.
    pub fn totals(&mut self, params: usize, device: Device) -> Result<&[State; 4]> {
        let float = |shape: &[usize]| zero_state(DType::F32, shape, device);
        let totals = match self.totals.take() {
            Some(totals) => totals,
            None => [
                float(&[WEIGHTS_LEN])?,
                float(&[MARKS_LEN])?,
                float(&[])?,
                zero_state(DType::Bool, &[params], device)?,
            ],
        };
        Ok(self.totals.insert(totals))
    }

    /// A part that has met bad data, or whose loss is not finite, adds nothing. `step` updates have been made.
    pub fn add(&mut self, params: &[Param], gradients: &Gradients, step: &Tensor) -> Result<()> {
        let (weights, tally) = Tally::of(gradients, used_flags(params, gradients)?)?;
        let admitted = update::admit(&tally.loss, step)?;
        let counted = |part: &Tensor| admitted.select(part, part.full_like(0)?);
        let weights = weights.iter().map(counted).collect::<Result<Vec<_>>>()?;
        let [sum_of_weights, marks, loss, used] = tally.parts().map(counted);
        let tally = Tally { weights: sum_of_weights?, marks: marks?, loss: loss?, used: used? };
        let totals = self.totals(params.len(), tally.loss.device())?.clone();
        let mut tally = Tally::read(&totals)?.join(&tally)?;
        let (is_sharded, mut progress) = (any_sharded(params), tally.weights.clone());
        if is_sharded {
            (progress, tally.used) = tally.weights_and_used_of_all_ranks()?;
        }
        // Bad data later in the step cannot take back what changes in place or has left for other ranks, so then it takes
        // back none of the part.
        let is_in_place = is_sharded || params.iter().any(|param| is_narrow(&param.master_state()));
        let store = if is_in_place { State::overwrite } else { State::assign };
        for (group, weight) in weights.iter().enumerate() {
            let (progress, one) =
                (&progress.index(0, group)?, is_sharded.then(|| weight.full_like(1)).transpose()?);
            let mut own = if weights.len() == 1 {
                each(params, gradients)
            } else {
                let one = weight.gt(0.0)?;
                let factors =
                    Vec::from_iter((0..weights.len()).map(|other| (other == group).then_some(&one)));
                each(params, &gradients.rescaled(&factors)?)
            };
            let mut add = |position: usize, weight: &Tensor, gradient: &Tensor| {
                let (param, sum) = (&params[position], self.sum(group, position, &params[position])?);
                if is_narrow(&&sum) {
                    let noise = Rounding::Part(group).of(param, position, [step, progress]);
                    update::accumulate(&sum, weight, gradient, noise)
                } else {
                    store(&sum, &add_weighted(Some(&sum.get()?), weight, gradient)?)
                }
            };
            if let Some(one) = &one {
                scatter(params, &mut own, weight, |position, shard| add(position, one, &shard))?;
            }
            for (position, gradient) in own.iter().enumerate() {
                gradient.iter().try_for_each(|gradient| add(position, weight, gradient))?;
            }
        }
        totals.iter().zip(tally.parts()).try_for_each(|(total, part)| store(total, part))
    }

    /// Clears the sums that [`take`](Self::take) gave away as gradients.
    pub fn clear_narrow(&self) -> Result<()> {
        self.sums.values().filter(is_narrow).try_for_each(update::clear)
    }

    /// `gradients` together with what is pending, which is then cleared, and with those of the other ranks.
    pub fn take(&self, params: &[Param], gradients: &Gradients, step: &Tensor) -> Result<Total> {
        let (used, ranks) = (used_flags(params, gradients)?, Communicator::current());
        let (has_sums, totals) = (self.count.is_on(), self.totals.as_ref());
        let totals = totals.filter(|_| has_sums);
        if totals.is_none() && ranks.is_none() {
            let (scale, loss) = (gradients.loss().full_like(1)?, gradients.loss().clone());
            return Ok(Total { gradients: each(params, gradients), used, loss, scale, verdict: None });
        }
        let (weights, mut tally) = Tally::of(gradients, used)?;
        if let Some(totals) = totals {
            tally = Tally::read(totals)?.join(&tally)?;
        }
        let own_progress = tally.weights.index(0, 0)?;
        if ranks.is_some() {
            tally = tally.with_weights_of_all_ranks()?;
        }
        let progress = [own_progress, tally.weights.index(0, 0)?];
        let groups = self.sums.last_key_value().map_or(0, |((group, _), _)| group + 1).max(weights.len());
        let shares = (0..groups).map(|group| tally.share(group)).collect::<Result<Vec<_>>>()?;
        let (last, mut factor) = weighted(gradients, &weights, &shares)?;
        let (mut own, mut shards, one) = (each(params, &last), Vec::new(), factor.full_like(1)?);
        let narrow = |position: usize| self.sums.get(&(0, position)).filter(is_narrow);
        let noise = |group, position: usize| {
            let progress = &progress[usize::from(params[position].layout().is_some())];
            Rounding::Join(group).of(&params[position], position, [step, progress])
        };
        // A shard that joins a sum does so where it arrives, which frees its bucket.
        scatter(params, &mut own, &factor, |position, shard| match self.sums.get(&(0, position)) {
            Some(first) if is_narrow(&first) => update::accumulate(first, &one, &shard, noise(0, position)),
            Some(first) => first.overwrite(&first.get()?.add(shard)?),
            None => {
                shards.push((position, shard));
                Ok(())
            }
        })?;
        shards.into_iter().for_each(|(position, shard)| own[position] = Some(shard));

        if let Some(totals) = totals {
            let mut sums = vec![None; params.len()];
            for (&(group, position), sum) in &self.sums {
                match (group, narrow(position)) {
                    (0, Some(_)) => {}
                    (0, None) => sums[position] = Some(sum.get()?),
                    (_, Some(first)) => {
                        update::accumulate(first, &shares[group], &sum.get()?, noise(group, position))?
                    }
                    (_, None) => {
                        sums[position] =
                            Some(add_weighted(sums[position].as_ref(), &shares[group], &sum.get()?)?)
                    }
                }
            }
            for (position, (own, sum)) in own.iter_mut().zip(sums).enumerate() {
                let factor = if params[position].layout().is_some() { &one } else { &factor };
                *own = if let Some(first) = narrow(position) {
                    own.iter()
                        .try_for_each(|own| update::accumulate(first, factor, own, noise(0, position)))?;
                    Some(first.get()?)
                } else {
                    own.as_ref().map(|own| add_weighted(sum.as_ref(), factor, own)).transpose()?.or(sum)
                };
            }
            factor = one;
            self.sums.values().filter(|sum| !is_narrow(sum)).chain(totals).try_for_each(State::clear)?;
        }
        let (scale, verdict) = (tally.scale()?, Some(tally.verdict()?));
        let total = Total { gradients: own, used: tally.used, loss: tally.loss, scale, verdict };
        match ranks {
            Some(ranks) => over_ranks(&ranks, params, total, &factor),
            None => Ok(total),
        }
    }
}
