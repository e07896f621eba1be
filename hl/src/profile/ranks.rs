//! How much of each rank's communication was not hidden, and which rank the others waited for.
//!
//! A collective has the same number on all ranks. On each, it lasts from the start of its first work to the end of its
//! last. No rank can finish it before all have started it, so until the last one does, the others wait for that rank.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::timeline::{Piece, Timeline};
use crate::Device;
use crate::trace::records::{CollectiveCall, Participant};

/// One rank's time in collectives. Times are sums over the whole profile.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RankSummary {
    /// Its number.
    pub rank: usize,
    /// Its device, by the number that this has in its own process.
    pub device: Device,
    /// How many collectives it ran.
    pub collectives: u64,
    /// The time in which it was in one.
    pub communication_ms: f64,
    /// The part of that in which it computed nothing.
    pub exposed_ms: f64,
    /// The part of `communication_ms` in which another rank had not reached the collective yet.
    pub waiting_ms: f64,
    /// How long each other rank waited, on average, in the collectives that this one reached last.
    pub waited_for_ms: f64,
}

/// A start and an end.
pub(super) type Interval = (u64, u64);

/// What one rank saw.
pub(super) struct Part {
    pub rank: usize,
    pub device: Device,
    /// By their numbers.
    pub collectives: BTreeMap<u64, Interval>,
    /// The nanoseconds of those in which the rank computed nothing.
    pub exposed: u64,
}

/// The time that any of `intervals` covers.
fn covered(intervals: impl Iterator<Item = Interval>) -> u64 {
    let (mut sorted, mut until) = (Vec::from_iter(intervals), 0);
    sorted.sort_unstable();
    let fresh = |(start, end): Interval| {
        let from = start.max(until);
        until = until.max(end);
        end.saturating_sub(from)
    };
    sorted.into_iter().map(fresh).sum()
}

/// The parts of this process's ranks, in the job that made the most collectives, and one of those ranks.
pub(super) fn parts(timeline: &Timeline) -> Option<(Participant, Vec<Part>)> {
    let mut jobs = BTreeMap::<u64, Vec<&CollectiveCall>>::new();
    timeline.records.collectives.iter().for_each(|call| jobs.entry(call.by.job).or_default().push(call));
    let calls = jobs.into_values().max_by_key(Vec::len)?;
    let devices: BTreeMap<_, _> = calls.iter().map(|call| (call.by.rank, call.by.device)).collect();
    let by_work: HashMap<_, _> = calls.iter().map(|&call| ((call.call, call.label), call)).collect();
    let part = |(rank, device)| {
        // Ranks may share a device.
        let others: HashSet<u32> =
            calls.iter().filter(|call| call.by.rank != rank).map(|call| call.thread).collect();
        let (mut collectives, mut computing) = (BTreeMap::new(), Vec::new());
        for Piece { work, launch, .. } in timeline.devices.get(&device).into_iter().flatten() {
            let is_packing =
                timeline.records.operation(work.label).is_some_and(|own| own.phase == "collective");
            match launch.and_then(|launch| by_work.get(&(launch.call, work.label))) {
                Some(call) if call.by.rank == rank => {
                    let (_, end) = collectives.entry(call.number).or_insert((work.start, work.end));
                    *end = work.end.max(*end);
                }
                None if !is_packing && launch.is_none_or(|launch| !others.contains(&launch.thread)) => {
                    computing.push((work.start, work.end));
                }
                _ => {}
            }
        }
        let either = covered(collectives.values().chain(&computing).copied());
        Part { rank, device, exposed: either - covered(computing.into_iter()), collectives }
    };
    Some((calls[0].by, devices.into_iter().map(part).collect()))
}

/// `parts` are on one clock. Only the collectives that all of them hold say who waited.
pub(super) fn summaries(parts: &[Part]) -> Vec<RankSummary> {
    let ms = |nanoseconds: u64| nanoseconds as f64 / 1e6;
    let mut ranks = Vec::from_iter(parts.iter().map(|part| RankSummary {
        rank: part.rank,
        device: part.device,
        collectives: part.collectives.len() as u64,
        communication_ms: ms(covered(part.collectives.values().copied())),
        exposed_ms: ms(part.exposed),
        waiting_ms: 0.0,
        waited_for_ms: 0.0,
    }));
    let [first, others @ ..] = parts else { return ranks };
    for number in first.collectives.keys().filter(|_| !others.is_empty()) {
        let all: Option<Vec<Interval>> =
            parts.iter().map(|part| part.collectives.get(number).copied()).collect();
        let Some(all) = all else { continue };
        let last = (0..all.len()).max_by_key(|&at| all[at].0).unwrap_or(0);
        for (at, &(start, end)) in all.iter().enumerate() {
            let waited = ms(all[last].0.min(end) - start);
            ranks[at].waiting_ms += waited;
            ranks[last].waited_for_ms += waited / others.len() as f64;
        }
    }
    ranks
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn time_that_several_intervals_cover_counts_once() {
        assert_eq!(covered([(20, 25), (0, 10), (2, 4), (8, 12), (25, 25)].into_iter()), 17);
    }

    #[test]
    fn each_wait_is_put_down_to_the_rank_that_came_last() {
        let starts_ms = [[0, 20, 40], [6, 21, 45], [2, 24, 0]];
        let parts = [0, 1, 2].map(|rank| {
            // Rank 2 has no record of the last one.
            let all = (0..3).zip(starts_ms[rank]).zip([10, 30, 50]).take(if rank == 2 { 2 } else { 3 });
            let collectives =
                all.map(|((number, start), end)| (number, (start * 1_000_000, end * 1_000_000)));
            Part { rank, device: Device::CPU, collectives: collectives.collect(), exposed: 0 }
        });
        let found = summaries(&parts)
            .into_iter()
            .map(|own| [own.communication_ms, own.waiting_ms, own.waited_for_ms]);
        assert_eq!(Vec::from_iter(found), [[30.0, 10.0, 0.0], [18.0, 3.0, 5.0], [14.0, 4.0, 3.5]]);
    }
}
