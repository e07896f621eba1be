//! A step that meets bad data changes no state.
//!
//! While a step's closure runs, each state's value is noted at its first assignment. A recording then ends in one
//! operation that commits all new values unless the stream holds an error, and eager code puts the old ones back if
//! it does. An optimizer's own writes are not noted, since they are skipped by themselves and too large to copy.

use std::cell::RefCell;
use std::sync::{Arc, Weak};

use hotloop_hl::Result;
use hotloop_kernels::ops::update::CopyIf;
use rustc_hash::FxHashSet;

use crate::dispatch::apply_to_states;
use crate::region::Phase;
use crate::step::recorder;
use crate::{State, Tensor, no_grad};

/// States, with the values that they had.
pub(crate) type Journal = Vec<(State, Tensor)>;

#[derive(Default)]
struct Transaction {
    journal: Journal,
    noted: FxHashSet<usize>,
    can_fault: bool,
}

thread_local! {
    static OPEN: RefCell<Option<Transaction>> = const { RefCell::new(None) };
    /// What layers have assigned outside any step, since the last update.
    static PROVISIONAL: RefCell<Vec<Weak<Journal>>> = const { RefCell::new(Vec::new()) };
}

/// Puts back the transaction, or none, that the thread had.
pub(crate) struct Restore(Option<Transaction>);

impl Drop for Restore {
    fn drop(&mut self) {
        swap(self.0.take());
    }
}

fn swap(transaction: Option<Transaction>) -> Option<Transaction> {
    OPEN.try_with(|open| open.replace(transaction)).ok().flatten()
}

fn with_open<R>(action: impl FnOnce(&mut Transaction) -> R) -> Option<R> {
    OPEN.try_with(|open| open.borrow_mut().as_mut().map(action)).ok().flatten()
}

/// Keeps assignments out of the thread's transaction until the guard is dropped.
pub(crate) fn suspend() -> Restore {
    Restore(swap(None))
}

/// For a state that is about to be assigned.
pub(crate) fn note(state: &State) -> Result<()> {
    if with_open(|open| open.noted.insert(state.id())) == Some(true) {
        let value = state.get()?;
        with_open(|open| open.journal.push((state.clone(), value)));
    }
    Ok(())
}

/// Lets the assignments to `state` so far stand, whatever happens later.
pub(crate) fn forget(state: &State) {
    with_open(|open| {
        if open.noted.remove(&state.id()) {
            open.journal.retain(|(noted, _)| !noted.is(state));
        }
    });
}

/// Runs `body` as a transaction, or as a part of the one that is open.
#[track_caller]
pub(crate) fn run<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    if with_open(|_| ()).is_some() {
        return body();
    }
    let _restore = Restore(swap(Some(Transaction::default())));
    let result = body();
    let Transaction { journal, can_fault, .. } = swap(None).unwrap_or_default();
    match (&result, recorder::is_recording()) {
        (Ok(_), true) if can_fault => commit(journal)?,
        (Ok(_), false) if can_fault => roll_back_if_faulted(&journal)?,
        (Err(_), false) => roll_back(&journal),
        _ => {}
    }
    result
}

#[track_caller]
fn commit(journal: Journal) -> Result<()> {
    let _phase = Phase::Optimizer.enter();
    let swap_back = |(state, old): (State, Tensor)| {
        let new = state.get()?;
        state.overwrite(&old).map(|()| (state, new))
    };
    copy_if(false, &journal.into_iter().map(swap_back).collect::<Result<Journal>>()?)
}

#[track_caller]
fn roll_back_if_faulted(journal: &Journal) -> Result<()> {
    // With the sync flag on, this may be what returns the error.
    copy_if(true, journal).inspect_err(|_| roll_back(journal))
}

/// For work that has failed, whose own error is the one to return.
fn roll_back(journal: &Journal) {
    journal.iter().for_each(|(state, old)| _ = state.overwrite(old));
}

#[track_caller]
fn copy_if(faulted: bool, pairs: &Journal) -> Result<()> {
    let _untracked = no_grad();
    for pairs in pairs.chunk_by(|a, b| a.0.device() == b.0.device()) {
        let (states, values): (Vec<&State>, Vec<&Tensor>) =
            pairs.iter().map(|(state, value)| (state, value)).unzip();
        apply_to_states(CopyIf { count: pairs.len(), faulted }, &values, &states)?;
    }
    Ok(())
}

/// For `states` that a layer is about to assign. Outside any step they get their values back if bad data is met
/// while the result is held, and before the next update.
pub(crate) fn provisional(states: &[&State]) -> Result<Option<Arc<Journal>>> {
    if with_open(|_| ()).is_some() || !crate::Modes::current().gradients {
        return Ok(None);
    }
    let journal = states.iter().map(|&state| Ok((state.clone(), state.get()?)));
    let journal = Arc::new(journal.collect::<Result<Journal>>()?);
    PROVISIONAL.with_borrow_mut(|all| {
        all.retain(|earlier| earlier.strong_count() > 0);
        all.push(Arc::downgrade(&journal));
    });
    Ok(Some(journal))
}

/// The provisional assignments so far. They stay so while these are held.
pub(crate) fn unsettled() -> Vec<Arc<Journal>> {
    PROVISIONAL.try_with(|all| all.borrow().iter().filter_map(Weak::upgrade).collect()).unwrap_or_default()
}

/// Lets the provisional assignments stand.
pub(crate) fn settle() {
    if !recorder::is_recording() {
        let _ = PROVISIONAL.try_with(RefCell::take);
    }
}

/// For an operation that can meet bad data, once it has been recorded or launched, or has `failed`.
#[track_caller]
pub(crate) fn after_risk(failed: bool) -> Result<()> {
    if with_open(|open| open.can_fault = true).is_some() {
        return Ok(());
    }
    let (all, mut seen) = (unsettled(), FxHashSet::default());
    let earliest = all.iter().flat_map(|journal| journal.iter()).filter(|(state, _)| seen.insert(state.id()));
    let journal = Journal::from_iter(earliest.cloned());
    if failed {
        roll_back(&journal);
        return Ok(());
    }
    roll_back_if_faulted(&journal)
}
