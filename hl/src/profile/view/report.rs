//! `report.html`: one page that holds its own style, script and data.

use std::collections::BTreeMap;
use std::io::{self, Write};

use serde_json::{Value, json};

use super::{details, summary};
use crate::profile::Profile;
use crate::profile::memory::MemoryUse;
use crate::profile::timeline::{Piece, Timeline};
use crate::trace::Label;
use crate::trace::records::SpanKind;

/// The page's timeline stops after this many slices, so that it opens at once. The trace has them all.
const MOST_SLICES: usize = 40_000;
const MOST_LEVELS: usize = 2_000;

/// The operations that the page refers to, by their places in a list.
struct Used<'a> {
    timeline: &'a Timeline,
    places: BTreeMap<u32, usize>,
    list: Vec<Value>,
}

impl Used<'_> {
    fn place(&mut self, label: Label) -> Option<usize> {
        let operation = self.timeline.records.operation(label)?;
        Some(*self.places.entry(label.index).or_insert_with(|| {
            self.list.push(details(operation));
            self.list.len() - 1
        }))
    }
}

/// When the page's timeline ends early.
fn cut(Profile { timeline, remotes, .. }: &Profile) -> Option<u64> {
    let work = timeline.devices.values().flatten().map(|piece| piece.work.start);
    let work = work.chain(remotes.iter().flat_map(|remote| &remote.slices).map(|(_, (start, _), ..)| *start));
    let mut starts: Vec<u64> = work.chain(timeline.records.spans.iter().map(|span| span.start)).collect();
    (starts.len() > MOST_SLICES).then(|| *starts.select_nth_unstable(MOST_SLICES).1)
}

/// Each slice is its start and length in microseconds, its kind, its name and its operation.
fn tracks(Profile { timeline, remotes, .. }: &Profile, until: u64, used: &mut Used) -> Value {
    let mut slice = |start: u64, end: u64, kind: &str, name: &str, label: Label| {
        let origin = timeline.records.start;
        json!([(start - origin) as f64 / 1e3, (end - start) as f64 / 1e3, kind, name, used.place(label)])
    };
    let steps = timeline.steps().into_iter().enumerate().filter(|(_, step)| step.0 < until);
    let steps =
        steps.map(|(at, (start, end))| slice(start, end, "step", &format!("step {}", at + 1), Label::NONE));
    let mut tracks = vec![("steps".to_owned(), steps.collect::<Vec<_>>())];

    let mut threads = BTreeMap::<u32, Vec<Value>>::new();
    for span in timeline.records.spans.iter().filter(|span| span.start < until) {
        let label = if let SpanKind::Operation(label) = span.kind { label } else { Label::NONE };
        let (name, kind) = timeline.describe(span);
        threads.entry(span.thread).or_default().push(slice(span.start, span.end, kind, &name, label));
    }
    let name = |thread| timeline.records.threads.get(&thread).cloned().unwrap_or_default();
    tracks.extend(threads.into_iter().map(|(thread, slices)| (name(thread), slices)));

    let mut streams = BTreeMap::<_, Vec<Value>>::new();
    for Piece { work, .. } in timeline.devices.values().flatten().filter(|piece| piece.work.start < until) {
        let name = work.name.as_deref().unwrap_or(timeline.name(work));
        streams
            .entry((work.device, work.stream))
            .or_default()
            .push(slice(work.start, work.end, "work", name, work.label));
    }
    tracks.extend(
        streams.into_iter().map(|((device, stream), slices)| (format!("{device} stream {stream}"), slices)),
    );
    for remote in remotes {
        let mut streams = BTreeMap::<u64, Vec<Value>>::new();
        for (stream, (start, end), name, phase, _) in
            remote.slices.iter().filter(|(_, own, ..)| own.0 < until)
        {
            streams.entry(*stream).or_default().push(slice(*start, *end, phase, name, Label::NONE));
        }
        tracks.extend(
            streams.into_iter().map(|(stream, slices)| (format!("{} stream {stream}", remote.name), slices)),
        );
    }
    tracks.retain(|track| !track.1.is_empty());
    Value::from_iter(tracks.into_iter().map(|(name, slices)| json!({"name": name, "slices": slices})))
}

/// The milliseconds of each layer and phase.
fn layers(timeline: &Timeline, pieces: &[Piece]) -> Value {
    let mut times = BTreeMap::<(&str, &str), f64>::new();
    for piece in pieces {
        let operation = timeline.records.operation(piece.work.label);
        *times.entry(operation.map_or(("", ""), |own| (&own.layer, own.phase))).or_default() +=
            piece.own / 1e6;
    }
    Value::from_iter(times.into_iter().map(|((layer, phase), time)| json!([layer, phase, time])))
}

fn memory(MemoryUse { recorded, levels, at_peak }: MemoryUse, used: &mut Used) -> Value {
    let groups = levels.chunks(levels.len().div_ceil(MOST_LEVELS).max(1));
    let highest = groups.filter_map(|group| group.iter().max_by_key(|level| level.1));
    let levels = Value::from_iter(highest.map(|&(label, bytes)| json!([used.place(label), bytes])));
    let at_peak = at_peak.into_iter().map(|(label, what, bytes)| json!([used.place(label), what, bytes]));
    json!({"recorded": recorded, "levels": levels, "at_peak": Value::from_iter(at_peak)})
}

pub(super) fn write(profile: &Profile, out: &mut dyn Write) -> io::Result<()> {
    let (timeline, mut data) = (&profile.timeline, summary(profile));
    let (mut used, cut) = (Used { timeline, places: BTreeMap::new(), list: Vec::new() }, cut(profile));
    for (index, (&device, pieces)) in timeline.devices.iter().enumerate() {
        data["devices"][index]["layers"] = layers(timeline, pieces);
        data["devices"][index]["memory"] = memory(MemoryUse::new(timeline, device, pieces), &mut used);
    }
    data["tracks"] = tracks(profile, cut.unwrap_or(u64::MAX), &mut used);
    data["cut"] = cut.is_some().into();
    data["operations"] = used.list.into();
    write!(
        out,
        include_str!("report.html"),
        style = include_str!("report.css"),
        // With no `<` in it, no name can end the element or begin a comment.
        data = data.to_string().replace('<', "\\u003c"),
        script = include_str!("report.js"),
    )
}
