//! Which calls must wait for which, so that streams give the results of one stream.
//!
//! This follows from the memory that the calls use and from nothing else, so any choice of streams is right.

use std::collections::BTreeMap;

use smallvec::SmallVec;

/// A range of bytes in a buffer, which is named by its address; 0 stands for the arena.
pub(super) struct Span {
    pub buffer: usize,
    pub start: usize,
    pub end: usize,
}

/// Whether each of `writes` is clear of the others, and of all `reads`.
pub(super) fn are_apart(reads: &[Span], writes: &[Span]) -> bool {
    let spans = reads.iter().map(|span| (span, false)).chain(writes.iter().map(|span| (span, true)));
    let mut spans = SmallVec::<[_; 8]>::from_iter(spans.filter(|(span, _)| span.start < span.end));
    spans.sort_unstable_by_key(|(span, _)| (span.buffer, span.start));
    // The furthest end so far of any span, and of one that is written.
    let mut ends = [(0, 0); 2];
    spans.into_iter().all(|(span, is_written)| {
        let is_clear = ends[usize::from(!is_written)] <= (span.buffer, span.start);
        ends[..=usize::from(is_written)].iter_mut().for_each(|end| *end = (span.buffer, span.end).max(*end));
        is_clear
    })
}

/// What one call uses.
pub(super) struct Uses {
    pub stream: usize,
    pub keeps_order: bool,
    /// It reads the first `reads` of these, and writes the others.
    pub spans: SmallVec<[Span; 6]>,
    pub reads: usize,
}

impl Uses {
    /// How much of the arena it reaches.
    pub fn arena_len(&self) -> usize {
        self.spans.iter().filter(|span| span.buffer == 0).map(|span| span.end).max().unwrap_or(0)
    }
}

/// For memory that has had the same uses throughout: its last writer, and its latest reader on each stream since.
#[derive(Clone, Default)]
struct Users {
    writer: Option<usize>,
    readers: SmallVec<[usize; 2]>,
}

/// The users from each place, a buffer and an offset, up to the next.
#[derive(Default)]
struct Memory(BTreeMap<(usize, usize), Users>);

impl Memory {
    /// Notes a use of `span` by the call at `index`, and gives `follow` the earlier calls that it conflicts with.
    fn touch(
        &mut self,
        span: &Span,
        is_write: bool,
        index: usize,
        calls: &[Uses],
        mut follow: impl FnMut(usize),
    ) {
        if span.start >= span.end {
            return;
        }
        let [start, end] = [span.start, span.end].map(|offset| (span.buffer, offset));
        for place in [start, end] {
            let users = self.0.range(..=place).next_back().map(|(_, users)| users.clone());
            self.0.insert(place, users.unwrap_or_default());
        }
        if is_write {
            let all = self.0.extract_if(start..end, |_, _| true);
            all.flat_map(|(_, users)| users.readers.into_iter().chain(users.writer)).for_each(follow);
            self.0.insert(start, Users { writer: Some(index), readers: SmallVec::new() });
            return;
        }
        for (_, users) in self.0.range_mut(start..end) {
            users.writer.into_iter().for_each(&mut follow);
            users.readers.retain(|reader| calls[*reader].stream != calls[index].stream);
            users.readers.push(index);
        }
    }
}

/// For each call, the earlier ones on other streams that it waits for; none that another wait implies.
pub(super) fn waits(calls: &[Uses]) -> Vec<Vec<usize>> {
    let count = calls.iter().map(|call| call.stream + 1).max().unwrap_or(0);
    if count <= 1 {
        return vec![Vec::new(); calls.len()];
    }
    let (mut memory, mut last_ordered, mut last_on) = (Memory::default(), None, vec![None::<usize>; count]);
    // For each call and stream: all of that stream's calls before this position are done when the call is.
    let mut done: Vec<SmallVec<[usize; 5]>> = Vec::new();
    let mut all = Vec::new();
    for (index, call) in calls.iter().enumerate() {
        let before = last_on[call.stream].replace(index);
        let mut known = before.map_or(SmallVec::from_elem(0, count), |before| done[before].clone());
        let mut latest = SmallVec::<[Option<usize>; 5]>::from_elem(None, count);
        let mut follow =
            |earlier: usize| latest[calls[earlier].stream] = latest[calls[earlier].stream].max(Some(earlier));
        for (place, span) in call.spans.iter().enumerate() {
            memory.touch(span, place >= call.reads, index, calls, &mut follow);
        }
        call.keeps_order.then(|| last_ordered.replace(index)).flatten().into_iter().for_each(follow);
        latest[call.stream] = None;
        let mut waits = Vec::from_iter(latest.into_iter().flatten());
        waits.sort_by(|a, b| b.cmp(a));
        waits.retain(|&earlier| {
            let is_news = known[calls[earlier].stream] <= earlier;
            known.iter_mut().zip(&done[earlier]).for_each(|(own, &other)| *own = other.max(*own));
            is_news
        });
        known[call.stream] = index + 1;
        done.push(known);
        all.push(waits);
    }
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    fn overlaps(a: &Span, b: &Span) -> bool {
        a.buffer == b.buffer && a.start.max(b.start) < a.end.min(b.end)
    }

    impl Uses {
        fn conflicts_with(&self, other: &Uses) -> bool {
            let disturbs = |a: &Uses, b: &Uses| {
                a.spans[a.reads..].iter().any(|written| b.spans.iter().any(|span| overlaps(span, written)))
            };
            self.keeps_order && other.keeps_order || disturbs(self, other) || disturbs(other, self)
        }
    }

    #[test]
    fn calls_that_conflict_are_ordered_and_no_others_wait() {
        let mut state = 1u64;
        let mut below = |end: usize| {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1);
            (state >> 33) as usize % end
        };
        for _ in 0..300 {
            let call = |_| {
                let spans = [(); 2].map(|()| {
                    let start = below(24);
                    Span { buffer: below(2), start, end: start + below(4) }
                });
                Uses {
                    stream: below(4),
                    keeps_order: below(8) == 0,
                    spans: spans.into_iter().collect(),
                    reads: 1,
                }
            };
            let calls: Vec<Uses> = (0..40).map(call).collect();
            for Uses { spans, .. } in &calls {
                assert_eq!(are_apart(&spans[..1], &spans[1..]), !overlaps(&spans[0], &spans[1]));
            }
            // For each call, the set of those that are done before it starts.
            let mut before: Vec<u64> = Vec::new();
            for (index, waits) in waits(&calls).into_iter().enumerate() {
                assert!(waits.iter().all(|&earlier| calls[earlier].conflicts_with(&calls[index])));
                let same_stream = (0..index).filter(|&earlier| calls[earlier].stream == calls[index].stream);
                let set =
                    same_stream.chain(waits).fold(0, |set, earlier| set | before[earlier] | 1 << earlier);
                let is_loose = |earlier: &usize| set >> earlier & 1 == 0;
                assert!(!(0..index).filter(is_loose).any(|loose| calls[loose].conflicts_with(&calls[index])));
                before.push(set);
            }
        }
    }
}
