//! A step's recordings: which one fits a run, when it is checked, and which go when there are too many.

use std::hash::BuildHasher;

use hotloop_hl::collective::Communicator;
use hotloop_hl::{Result, Stream};
use hotloop_kernels::View;
use rustc_hash::{FxBuildHasher, FxHashSet};

use super::Switch;
use super::replay::Replay;
use crate::{Modes, Tensor};

/// Unless the user sets a number, this many always stay, and further ones while all take no more than `BUDGET`.
const ALWAYS_KEPT: usize = 32;
const BUDGET: usize = 512 << 20;
/// How many of those that have gone are remembered, to notice that one comes back.
const REMEMBERED: usize = 1 << 16;
/// Unless the user sets a number, a recording is checked at its runs 2, 4, 8 and so on, and in any run that comes
/// this many of the step's runs after its last check.
const LONGEST_UNCHECKED: u64 = 1024;

#[derive(Hash)]
pub(super) struct Key {
    stream: u64,
    modes: Modes,
    /// Whether the thread is a rank of a job, whose collectives are then in the recording.
    is_rank: bool,
    pub inputs: Vec<View>,
}

struct Entry {
    key: Key,
    replay: Replay,
    bytes: usize,
    /// Its own runs, and the step's when it was recorded or last checked.
    runs: u64,
    checked: u64,
}

#[derive(Default)]
pub(super) struct Recordings {
    pub capacity: Option<usize>,
    pub check_every: Option<u64>,
    /// The most recently used last. They are boxed so that moving one to the end is cheap.
    #[expect(clippy::vec_box)]
    entries: Vec<Box<Entry>>,
    runs: u64,
    evicted: FxHashSet<u64>,
    has_warned: bool,
}

pub(super) fn dense_views(inputs: &[&Tensor]) -> Result<Vec<View>> {
    inputs.iter().map(|input| View::dense(input.dtype(), input.shape())).collect()
}

impl Key {
    pub fn new(inputs: &[&Tensor], stream: &Stream) -> Result<Key> {
        let is_rank = Communicator::current().is_some();
        Ok(Key { stream: stream.id(), modes: Modes::current(), is_rank, inputs: dense_views(inputs)? })
    }
}

impl Entry {
    fn fingerprint(&self) -> u64 {
        let switches = Vec::from_iter(self.replay.recording.switches.iter().map(|(_, value)| value));
        FxBuildHasher.hash_one((&self.key, switches))
    }
}

impl Recordings {
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn clear(&mut self) {
        self.entries.clear();
    }

    pub fn retain(&mut self, switch: &Switch, keeps: impl Fn(u64) -> bool) {
        let allows = |(own, value): &(Switch, u64)| own.id() != switch.id() || keeps(*value);
        self.entries.retain(|entry| entry.replay.recording.switches.iter().all(allows));
    }

    /// Makes the recording for these inputs the latest, and says whether there is one.
    pub fn select(&mut self, inputs: &[&Tensor], stream: &Stream) -> bool {
        let context = (stream.id(), Modes::current(), Communicator::current().is_some());
        let alike =
            |(view, input): (&View, &&Tensor)| view.dtype() == input.dtype() && view.shape() == input.shape();
        let found = self.entries.iter().rposition(|entry| {
            (entry.key.stream, entry.key.modes, entry.key.is_rank) == context
                && entry.key.inputs.len() == inputs.len()
                && entry.key.inputs.iter().zip(inputs).all(alike)
                && entry.replay.recording.switches.iter().all(|(switch, value)| switch.peek() == *value)
        });
        found.inspect(|&position| self.entries[position..].rotate_left(1)).is_some()
    }

    /// Adds a recording as the latest.
    pub fn insert(&mut self, key: Key, replay: Replay) {
        let entry = Entry { key, bytes: replay.recording.bytes(), replay, runs: 0, checked: self.runs };
        if self.evicted.remove(&entry.fingerprint()) && !std::mem::replace(&mut self.has_warned, true) {
            log::warn!(
                "a step has more shapes in use than the {} recordings that it keeps, so it records them again and \
                 again; pad its inputs to fewer shapes, or raise `Step::capacity`",
                self.len()
            );
        }
        self.entries.push(Box::new(entry));
        let mut bytes: usize = self.entries.iter().map(|entry| entry.bytes).sum();
        while self.capacity.map_or(self.len() > ALWAYS_KEPT && bytes > BUDGET, |most| self.len() > most) {
            let oldest = self.entries.remove(0);
            bytes -= oldest.bytes;
            if self.evicted.len() < REMEMBERED {
                self.evicted.insert(oldest.fingerprint());
            }
        }
    }

    fn last(&mut self) -> &mut Entry {
        self.entries.last_mut().expect("a recording was selected or inserted")
    }

    pub fn latest(&mut self) -> &mut Replay {
        &mut self.last().replay
    }

    /// Whether the latest is to be checked before its next run. Counts decide that, so that runs repeat.
    pub fn is_check_due(&mut self) -> bool {
        let (every, run) = (self.check_every, self.runs + 1);
        let Entry { runs, checked, .. } = *self.last();
        match every {
            None => (runs > 0 && (runs + 1).is_power_of_two()) || run - checked >= LONGEST_UNCHECKED,
            Some(every) => every > 0 && run / every > checked / every,
        }
    }

    /// Counts a run of the latest, for which its closure has or has not just been recorded.
    pub fn count_run(&mut self, was_recorded: bool) {
        self.runs += 1;
        let (run, entry) = (self.runs, self.last());
        entry.runs += 1;
        if was_recorded {
            entry.checked = run;
        }
    }
}
