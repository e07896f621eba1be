//! What the ranks of one process share: the first failure among them, and the rendezvous of each collective.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::Collective;
use crate::trace::{self, Cause};
use crate::{Buffer, Device, Error, Result, error};

pub(super) fn closed() -> Error {
    error!(Invalid, "this rank has left its job")
}

/// One rank's place in its job.
pub(super) struct Member {
    pub rank: usize,
    pub ranks: usize,
    pub device: Device,
    pub rendezvous: Arc<Rendezvous>,
    /// How long it waits for the others.
    pub limit: Duration,
}

/// What a rank gives to one collective.
pub(super) struct Contribution {
    pub collective: Collective,
    pub bytes: Buffer,
}

struct State {
    failure: Option<Error>,
    /// Those of the round that is filling up.
    contributions: Vec<Option<Contribution>>,
    /// For each rank, a complete round that it has yet to pick up.
    inboxes: Vec<Option<Arc<[Contribution]>>>,
    rounds: u64,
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
            let left = limit.saturating_sub(began.elapsed());
            let passed = left.is_zero().then_some(limit.as_secs_f64());
            if let Some(failure) = state.failure.clone().or_else(|| state.absence(passed)) {
                state.failure = Some(failure.clone());
                self.changed.notify_all();
                return Err(failure);
            }
            self.changed.wait_for(&mut state, left);
        }
    }
}

impl State {
    /// The error for a round that will not fill up: a rank has left, or the limit of `seconds` has passed.
    fn absence(&self, seconds: Option<f64>) -> Option<Error> {
        let missing = || (0..self.contributions.len()).filter(|&rank| self.contributions[rank].is_none());
        if let Some(rank) = missing().find(|&rank| self.has_left[rank]) {
            let (done, next) = (self.rounds, self.rounds + 1);
            return Some(error!(
                Peer,
                "rank {rank} finished after {done} collectives, but another rank calls number {next}"
            ));
        }
        let (seconds, names) = (seconds?, Vec::from_iter(missing().map(|rank| rank.to_string())));
        Some(error!(Peer, "rank {} did not take part within {seconds} s", names.join(" and rank ")))
    }
}

fn mismatch(contributions: &[Contribution]) -> Option<Error> {
    let call = |contribution: &Contribution| (contribution.collective, contribution.bytes.len());
    let rank = contributions.iter().position(|contribution| call(contribution) != call(&contributions[0]))?;
    let [first, other] = [0, rank].map(|rank| {
        format!("{:?} on {} bytes", contributions[rank].collective, contributions[rank].bytes.len())
    });
    Some(error!(Invalid, "the ranks' calls differ: rank 0 has {first}, and rank {rank} has {other}"))
}
