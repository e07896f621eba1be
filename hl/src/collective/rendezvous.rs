//! What the ranks of one process share: the first failure among them, and where they wait for each other on the host.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::{Collective, OTHER_CONTENTS};
use crate::trace::{self, Cause};
use crate::{Buffer, Device, Error, Result, error};

pub(super) fn closed() -> Error {
    error!(Invalid, "this rank has left its job")
}

/// The error for `ranks` that have not come within `limit`.
pub(super) fn absence(mut ranks: impl Iterator<Item = usize>, limit: Duration) -> Error {
    const MOST_NAMED: usize = 8;
    let mut names = Vec::from_iter(ranks.by_ref().take(MOST_NAMED).map(|rank| format!("rank {rank}")));
    names.extend(Some(ranks.count()).filter(|&more| more > 0).map(|more| format!("{more} more")));
    error!(Peer, "{} did not take part within {} s", names.join(" and "), limit.as_secs_f64())
}

/// One rank's place in its job.
pub(super) struct Member {
    /// The same on all ranks once they have joined, and different in each job.
    pub job: u64,
    pub rank: usize,
    pub ranks: usize,
    pub device: Device,
    pub rendezvous: Arc<Rendezvous>,
    /// How long it waits for the others.
    pub limit: Duration,
    /// Whether all ranks are threads of this process.
    pub are_threads: bool,
}

/// How far a rank has come with a launch through NCCL.
#[derive(Clone, Copy)]
pub(super) enum Stage {
    Ready,
    Launched,
}

/// What a rank gives to one collective.
pub(super) struct Contribution {
    pub collective: Collective,
    pub bytes: Buffer,
    pub tag: u64,
}

struct State {
    failure: Option<Error>,
    /// Those of the round that is filling up.
    contributions: Vec<Option<Contribution>>,
    /// For each rank, a complete round that it has yet to pick up.
    inboxes: Vec<Option<Arc<[Contribution]>>>,
    rounds: u64,
    /// For each stage, how many collectives each rank has brought that far.
    reached: [Vec<u64>; 2],
    has_left: Vec<bool>,
}

pub(super) struct Rendezvous {
    state: Mutex<State>,
    changed: Condvar,
}

impl Rendezvous {
    pub fn new(ranks: usize) -> Arc<Rendezvous> {
        let state = State {
            failure: None,
            contributions: (0..ranks).map(|_| None).collect(),
            inboxes: vec![None; ranks],
            rounds: 0,
            reached: [vec![0; ranks], vec![0; ranks]],
            has_left: vec![false; ranks],
        };
        Arc::new(Rendezvous { state: Mutex::new(state), changed: Condvar::new() })
    }

    /// Keeps `error` unless there is an earlier failure, and returns the one that is kept.
    pub fn fail(&self, error: Error) -> Error {
        let kept = self.state.lock().failure.get_or_insert(error).clone();
        self.changed.notify_all();
        kept
    }

    pub fn check(&self) -> Result<()> {
        self.state.lock().failure.clone().map_or(Ok(()), Err)
    }

    pub fn leave(&self, rank: usize) {
        self.state.lock().has_left[rank] = true;
        self.changed.notify_all();
    }

    /// Waits until every rank has arrived, and returns their contributions in the order of the ranks.
    pub fn arrive_and_wait(
        &self,
        rank: usize,
        contribution: Contribution,
        limit: Duration,
    ) -> Result<Arc<[Contribution]>> {
        let _wait = trace::wait(Cause::Collective);
        let (mut state, began) = (self.state.lock(), Instant::now());
        state.contributions[rank] = Some(contribution);
        if state.failure.is_none() && state.contributions.iter().all(Option::is_some) {
            let contributions: Arc<[Contribution]> =
                state.contributions.iter_mut().filter_map(Option::take).collect();
            state.failure = mismatch(&contributions);
            if state.failure.is_none() {
                state.inboxes.fill(Some(contributions));
                state.rounds += 1;
            }
            self.changed.notify_all();
        }
        loop {
            if let Some(contributions) = state.inboxes[rank].take() {
                return Ok(contributions);
            }
            let missing = (0..state.contributions.len()).filter(|&rank| state.contributions[rank].is_none());
            let (missing, done) = (Vec::from_iter(missing), state.rounds);
            self.wait_for(&mut state, &missing, done, began, limit)?;
        }
    }

    /// Says that `rank` has brought the collectives with these `numbers` to `stage`, and waits until every rank has
    /// brought the first of them there. So ranks need not agree on which of them they launch together.
    pub fn barrier(
        &self,
        &Member { rank, limit, .. }: &Member,
        stage: Stage,
        numbers: Range<u64>,
    ) -> Result<()> {
        let _wait = trace::wait(Cause::Collective);
        let (mut state, began) = (self.state.lock(), Instant::now());
        state.reached[stage as usize][rank] = numbers.end;
        self.changed.notify_all();
        loop {
            let reached = &state.reached[stage as usize];
            let missing = Vec::from_iter((0..reached.len()).filter(|&rank| reached[rank] <= numbers.start));
            if missing.is_empty() {
                return Ok(());
            }
            self.wait_for(&mut state, &missing, numbers.start, began, limit)?;
        }
    }

    /// Waits for any change, unless the `missing` ranks will not come to the collective after `done` others.
    fn wait_for(
        &self,
        state: &mut MutexGuard<'_, State>,
        missing: &[usize],
        done: u64,
        began: Instant,
        limit: Duration,
    ) -> Result<()> {
        let (left, next) = (limit.saturating_sub(began.elapsed()), done + 1);
        let gone = missing.iter().find(|&&rank| state.has_left[rank]).map(|rank| {
            error!(
                Peer,
                "rank {rank} finished after {done} collectives, but another rank calls number {next}"
            )
        });
        let overdue = || left.is_zero().then(|| absence(missing.iter().copied(), limit));
        if let Some(failure) = state.failure.clone().or(gone).or_else(overdue) {
            state.failure = Some(failure.clone());
            self.changed.notify_all();
            return Err(failure);
        }
        self.changed.wait_for(state, left);
        Ok(())
    }
}

fn mismatch(contributions: &[Contribution]) -> Option<Error> {
    let call = |own: &Contribution| (own.collective, own.bytes.len(), own.tag);
    let rank = contributions.iter().position(|own| call(own) != call(&contributions[0]))?;
    let pair = [0, rank].map(|rank| &contributions[rank]);
    let [first, other] = pair.map(|own| format!("{:?} on {} bytes", own.collective, own.bytes.len()));
    let hint = if pair[0].tag == pair[1].tag {
        String::new()
    } else {
        format!(" for other parameters; {OTHER_CONTENTS}")
    };
    Some(error!(Invalid, "the ranks' calls differ: rank 0 has {first}, and rank {rank} has {other}{hint}"))
}
