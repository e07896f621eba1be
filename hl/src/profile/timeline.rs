//! A session's records put in order: each piece of work tied to its launch, and cut to whole steps.

use std::collections::{BTreeMap, HashMap};

use super::tracks;
use crate::Device;
use crate::trace::records::{Launch, Records, Span, SpanKind, Work, WorkKind};
use crate::trace::{Cause, Label};

/// A piece of work with what is known of it.
pub(super) struct Piece {
    pub work: Work,
    pub launch: Option<Launch>,
    /// Its nanoseconds, with each moment divided among all that the device ran then.
    pub own: f64,
}

pub(super) struct Timeline {
    /// Without the work and the launches. Spans are in order of their starts.
    pub records: Records,
    /// The last step's mark or the end of the last work, whichever is later.
    pub end: u64,
    /// In order of their starts.
    pub devices: BTreeMap<Device, Vec<Piece>>,
}

impl Timeline {
    pub fn new(mut records: Records) -> Timeline {
        let start = records.start;
        let last_mark = records.steps.last().map(|step| step.0);
        // Past the limit, only the steps that were whole by then are kept.
        let cut = records.full_at.map_or(u64::MAX, |full_at| last_mark.unwrap_or(full_at));
        // A call of the runtime and the driver's call within it share a number. The outer one ends last.
        let launches: HashMap<u64, Launch> =
            std::mem::take(&mut records.launches).into_iter().map(|launch| (launch.id, launch)).collect();

        tracks::skip_waits(&mut records.work, &records.dependencies);
        let mut devices = BTreeMap::<Device, Vec<Piece>>::new();
        for mut work in std::mem::take(&mut records.work) {
            let launch = launches.get(&work.launch).copied();
            if launch.map_or(work.start, |launch| launch.start) > cut {
                records.dropped += 1;
                continue;
            }
            work.start = work.start.max(start);
            if let Some(Launch { label, thread, start, end, .. }) = launch {
                work.label = if work.label == Label::NONE { label } else { work.label };
                if work.kind == WorkKind::PageableCopy {
                    records.spans.push(Span {
                        kind: SpanKind::Wait(Cause::PageableCopy),
                        thread,
                        start,
                        end,
                    });
                }
            }
            devices.entry(work.device).or_default().push(Piece { work, launch, own: 0.0 });
        }
        for pieces in devices.values_mut() {
            pieces.sort_by_key(|piece| piece.work.start);
            share_overlaps(pieces);
            tracks::fold(pieces.iter_mut().map(|piece| &mut piece.work));
        }

        records.spans.retain(|span| span.end >= start && span.start <= cut);
        records.spans.iter_mut().for_each(|span| span.start = span.start.max(start));
        records.spans.sort_by_key(|span| (span.start, std::cmp::Reverse(span.end)));
        let mut waits_until = HashMap::new();
        records.spans.retain(|span| {
            let until = waits_until.entry(span.thread).or_insert(0);
            let is_wait = matches!(span.kind, SpanKind::Wait(_));
            let nested = is_wait && span.start < *until;
            *until = if is_wait && !nested { span.end } else { *until };
            !nested
        });
        records.allocations.retain(|allocation| allocation.time <= cut);

        let end = devices.values().flatten().map(|piece| piece.work.end).chain(last_mark).max();
        Timeline { end: end.unwrap_or(start), records, devices }
    }

    /// The name of its operation, or else its own.
    pub fn name<'a>(&'a self, work: &'a Work) -> &'a str {
        let operation = self.records.operation(work.label).map(|operation| operation.name.as_str());
        operation.or(work.name.as_deref()).unwrap_or("task")
    }

    /// The name and the category of a span.
    pub fn describe(&self, span: &Span) -> (String, &'static str) {
        match &span.kind {
            SpanKind::Range(name) => (name.to_string(), "range"),
            SpanKind::Wait(cause) => (cause.to_string(), "wait"),
            SpanKind::Replay => ("replay".to_owned(), "replay"),
            SpanKind::Operation(label) => {
                (self.records.operation(*label).map_or("operation", |own| &own.name).to_owned(), "operation")
            }
        }
    }

    /// The start and the end of each step. The host runs ahead, so a step lasts until its work is done.
    pub fn steps(&self) -> Vec<(u64, u64)> {
        let marks = &self.records.steps;
        let mut ends: Vec<u64> = marks.iter().map(|mark| mark.0).collect();
        for Piece { work, launch, .. } in self.devices.values().flatten() {
            let Some(launch) = launch else { continue };
            let step = marks.partition_point(|mark| mark.0 < launch.start);
            if marks.get(step).is_some_and(|mark| mark.1 == launch.thread) {
                ends[step] = ends[step].max(work.end);
            }
        }
        let mut last = self.records.start;
        let step = |end: u64| {
            let end = end.max(last);
            (std::mem::replace(&mut last, end), end)
        };
        ends.into_iter().map(step).collect()
    }
}

/// Sets each piece's `own`, so that they add up to the time in which the device was busy.
fn share_overlaps(pieces: &mut [Piece]) {
    let edges = pieces.iter().enumerate();
    let edges = edges.flat_map(|(index, own)| [(own.work.start, false, index), (own.work.end, true, index)]);
    let mut edges: Vec<_> = edges.collect();
    edges.sort_unstable();
    // `each` is what a piece that had been running all along would have by now.
    let (mut each, mut running, mut last) = (0.0, 0u32, 0);
    for (time, is_end, index) in edges {
        if running > 0 {
            each += (time - last) as f64 / f64::from(running);
        }
        last = time;
        (pieces[index].own, running) =
            if is_end { (each - pieces[index].own, running - 1) } else { (each, running + 1) };
    }
}
