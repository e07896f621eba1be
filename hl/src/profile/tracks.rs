//! Tells which of a graph's work ran side by side, and puts it on as few tracks as that needs.
//!
//! The driver runs a graph with side streams on inner streams of its own, and may take a new one at every fork.

use std::collections::{BTreeSet, HashMap};

use crate::trace::records::Work;

/// With PDL, a kernel starts while its predecessor runs, and then only waits. This moves its start to the end of that wait.
pub(super) fn skip_waits(work: &mut [Work], dependencies: &HashMap<u64, Vec<u64>>) {
    let ends: HashMap<_, _> = work.iter().map(|own| ((own.launch, own.node), own.end)).collect();
    for own in work {
        let awaited = dependencies.get(&own.node).into_iter().flatten();
        let ready = awaited.filter_map(|&node| ends.get(&(own.launch, node))).max();
        own.start = ready.map_or(own.start, |&ready| ready.clamp(own.start, own.end));
    }
}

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
        let is_free = |stream: &&u64| busy_until.get(*stream).is_none_or(|&until| until <= own.start);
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

    fn kernel((launch, node, stream, start, end): (u64, u64, u64, u64, u64)) -> Work {
        let (kind, label, device) = (WorkKind::Kernel, Label::NONE, Device::Cuda(0));
        Work { kind, name: None, label, launch, node, device, stream, bytes: 0, start, end }
    }

    #[test]
    fn a_chain_keeps_one_track_and_what_runs_beside_it_gets_a_second() {
        let pieces =
            [(1, 1, 7, 0, 10), (1, 2, 90, 10, 30), (1, 3, 92, 12, 14), (1, 4, 91, 30, 40), (2, 0, 8, 50, 60)];
        let mut work = pieces.map(kernel);
        fold(work.iter_mut());
        assert_eq!(work.map(|own| own.stream), [7, 7, 90, 7, 8]);
    }

    #[test]
    fn a_kernel_starts_when_those_that_it_waits_for_in_its_own_launch_have_ended() {
        let first = [(1, 1, 7, 0, 10), (1, 2, 7, 4, 30), (1, 3, 8, 5, 35), (1, 4, 7, 20, 40)];
        let mut work =
            Vec::from_iter(first.into_iter().chain([(2, 1, 7, 50, 60), (2, 2, 7, 61, 70)]).map(kernel));
        skip_waits(&mut work, &HashMap::from([(2, vec![1]), (4, vec![2, 3])]));
        assert_eq!(Vec::from_iter(work.iter().map(|own| own.start)), [0, 10, 5, 35, 50, 61]);
    }
}
