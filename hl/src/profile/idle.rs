//! Puts each stretch in which a device did nothing down to a cause.
//!
//! If the next work was queued already, the host is not to blame. Otherwise the thread that launched it was
//! late. The part of the gap that it spent in a wait belongs to that wait. A wait while the device was still
//! busy also costs the thread its lead, so up to that much of the idle time afterwards belongs to it too.

use std::collections::{BTreeMap, HashMap, VecDeque};

use super::timeline::{Piece, Timeline};
use crate::trace::Cause;
use crate::trace::records::SpanKind;

/// The time in which a device did nothing for one reason.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct IdleTime {
    /// The reason.
    pub cause: Cause,
    /// How long the device stood idle for it.
    pub idle_ms: f64,
    /// How often the threads that feed the device waited for it.
    pub waits: u64,
    /// How long they waited, whether or not the device had work meanwhile.
    pub waited_ms: f64,
}

struct Gap {
    start: u64,
    end: u64,
    /// The thread that was late; none if the next work was queued.
    late: Option<u32>,
    /// The idle time before this gap.
    before: u64,
}

/// One thread's waits, as the gaps are walked in order.
#[derive(Default)]
struct Waits {
    ahead: VecDeque<(Cause, u64, u64)>,
    /// The lead that each cause has cost and that has not been charged yet; the most recent last.
    debts: Vec<(Cause, u64)>,
}

/// The thread that marks the steps if it feeds this device, and else the one that gives it the most work.
fn main_thread(timeline: &Timeline, pieces: &[Piece]) -> Option<u32> {
    let mut work = BTreeMap::<u32, f64>::new();
    for piece in pieces {
        piece.launch.into_iter().for_each(|launch| *work.entry(launch.thread).or_default() += piece.own);
    }
    let marking = timeline.records.steps.first().map(|step| step.1).filter(|own| work.contains_key(own));
    marking.or_else(|| work.into_iter().max_by(|a, b| a.1.total_cmp(&b.1)).map(|most| most.0))
}

fn gaps(timeline: &Timeline, pieces: &[Piece], main: Option<u32>) -> Vec<Gap> {
    let (mut gaps, mut free_from, mut before) = (Vec::new(), timeline.records.start, 0);
    let mut add = |start: u64, end: u64, late| {
        if end > start {
            gaps.push(Gap { start, end, late, before });
            before += end - start;
        }
    };
    for piece in pieces {
        let late = piece.launch.filter(|launch| launch.end > free_from);
        add(free_from, piece.work.start, late.map(|launch| launch.thread));
        free_from = free_from.max(piece.work.end);
    }
    add(free_from, timeline.end, main);
    gaps
}

fn idle_until(gaps: &[Gap], time: u64) -> u64 {
    let last = gaps[..gaps.partition_point(|gap| gap.start < time)].last();
    last.map_or(0, |gap| gap.before + gap.end.min(time) - gap.start)
}

impl Waits {
    /// Charges what is `left` of `gap` to waits as far as they explain it, and returns the rest.
    fn charge(&mut self, gap: &Gap, mut left: u64, gaps: &[Gap], mut add: impl FnMut(Cause, u64)) -> u64 {
        while let Some(&(cause, start, end)) = self.ahead.front().filter(|wait| wait.1 < gap.end) {
            let overlap = end.min(gap.end).saturating_sub(start.max(gap.start)).min(left);
            add(cause, overlap);
            left -= overlap;
            if end > gap.end {
                break;
            }
            self.ahead.pop_front();
            let lost = end - start - (idle_until(gaps, end) - idle_until(gaps, start));
            let earlier =
                self.debts.iter().position(|debt| debt.0 == cause).map(|at| self.debts.remove(at).1);
            self.debts.push((cause, lost.max(earlier.unwrap_or(0))));
        }
        for (cause, debt) in self.debts.iter_mut().rev() {
            let paid = left.min(*debt);
            add(*cause, paid);
            (left, *debt) = (left - paid, *debt - paid);
        }
        left
    }
}

/// The idle time of the device that ran `pieces`, the largest cause first.
pub(super) fn by_cause(timeline: &Timeline, pieces: &[Piece]) -> Vec<IdleTime> {
    let main = main_thread(timeline, pieces);
    let gaps = gaps(timeline, pieces, main);
    let mut threads: HashMap<u32, Waits> =
        gaps.iter().filter_map(|gap| gap.late).chain(main).map(|thread| (thread, Waits::default())).collect();
    let mut causes = BTreeMap::new();
    let blank = |cause| IdleTime { cause, idle_ms: 0.0, waits: 0, waited_ms: 0.0 };
    for span in &timeline.records.spans {
        if let (SpanKind::Wait(cause), Some(waits)) = (&span.kind, threads.get_mut(&span.thread)) {
            waits.ahead.push_back((*cause, span.start, span.end));
            let total = causes.entry(*cause).or_insert(blank(*cause));
            total.waits += 1;
            total.waited_ms += (span.end - span.start) as f64 / 1e6;
        }
    }
    let mut add = |cause, time: u64| causes.entry(cause).or_insert(blank(cause)).idle_ms += time as f64 / 1e6;
    for gap in &gaps {
        let mut left = gap.end - gap.start;
        // A loader's upload may end a gap, but it is the main thread that knows what it was waiting for.
        for thread in
            main.filter(|&main| gap.late.is_some_and(|late| late != main)).into_iter().chain(gap.late)
        {
            left = threads.entry(thread).or_default().charge(gap, left, &gaps, &mut add);
        }
        add(if gap.late.is_some() { Cause::Host } else { Cause::Queued }, left);
    }
    let mut causes: Vec<_> = causes.into_values().filter(|cause| cause.idle_ms > 0.0).collect();
    causes.sort_by(|a, b| b.idle_ms.total_cmp(&a.idle_ms));
    causes
}
