//! Puts a graph's work on as few tracks as its overlaps need.
//!
//! The driver runs a graph with side streams on inner streams of its own, and may take a new one at every fork.

use std::collections::{BTreeSet, HashMap};

use crate::trace::records::Work;

/// With PDL, a kernel may start this many nanoseconds before its predecessor ends.
const EARLY_START: u64 = 2000;

/// Moves each piece of a launch to the first free one of that launch's streams. `work` is in order of its starts.
pub(super) fn fold<'a>(work: impl Iterator<Item = &'a mut Work>) {
    let mut work: Vec<_> = work.filter(|own| own.launch != 0).collect();
    // For each launch, the stream that it began on, and the others.
    let mut streams = HashMap::<u64, (u64, BTreeSet<u64>)>::new();
    for own in &work {
        let (home, others) = streams.entry(own.launch).or_insert_with(|| (own.stream, BTreeSet::new()));
        others.extend(Some(own.stream).filter(|stream| stream != home));
    }
    let mut busy_until = HashMap::new();
    for own in &mut work {
        let (home, others) = &streams[&own.launch];
        let is_free = |stream: &&u64| {
            busy_until.get(*stream).is_none_or(|&until| until <= own.end.min(own.start + EARLY_START))
        };
        own.stream = *[home].into_iter().chain(others).find(is_free).unwrap_or(&own.stream);
        let until = busy_until.entry(own.stream).or_insert(0);
        *until = own.end.max(*until);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Device;
    use crate::trace::Label;
    use crate::trace::records::WorkKind;

    #[test]
    fn a_chain_keeps_one_track_and_what_runs_beside_it_gets_a_second() {
        let pieces = [(1, 7, 0, 10), (1, 90, 9, 30), (1, 92, 12, 14), (1, 91, 30, 40), (2, 8, 50, 60)];
        let mut work = pieces.map(|(launch, stream, start, end)| Work {
            kind: WorkKind::Kernel,
            name: None,
            label: Label::NONE,
            launch,
            device: Device::Cuda(0),
            stream,
            bytes: 0,
            start: 1000 * start,
            end: 1000 * end,
        });
        fold(work.iter_mut());
        assert_eq!(work.map(|own| own.stream), [7, 7, 90, 7, 8]);
    }
}
