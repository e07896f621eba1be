//! `trace.json`: Chrome's trace format, with the host, each device and each rank of another process as a process.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::io::{self, Write};

use serde_json::{Value, json};

use super::{details, summary};
use crate::Device;
use crate::profile::Profile;
use crate::profile::merge::Remote;
use crate::profile::timeline::{Piece, Timeline};
use crate::trace::records::{Launch, SpanKind, WorkKind};

const HOST: usize = 1;
/// The track of steps: a number that no thread has.
const STEPS: u64 = u32::MAX as u64 >> 1;

struct Events<'a> {
    out: &'a mut dyn Write,
    timeline: &'a Timeline,
    separator: &'static str,
}

/// A process and a thread.
type Track = (usize, u64);

/// A kernel may begin as its predecessor ends, but a viewer drops slices that cross on one track.
fn uncrossed(free_from: &mut u64, start: u64, end: u64) -> u64 {
    let start = if end > *free_from { start.max(*free_from) } else { start };
    *free_from = end.max(*free_from);
    start
}

impl Events<'_> {
    fn add(&mut self, event: Value) -> io::Result<()> {
        write!(self.out, "{}{event}", std::mem::replace(&mut self.separator, ",\n"))
    }

    fn microseconds(&self, time: u64) -> f64 {
        time.saturating_sub(self.timeline.records.start) as f64 / 1e3
    }

    fn title(&mut self, kind: &str, (pid, tid): Track, name: &str) -> io::Result<()> {
        self.add(json!({"ph": "M", "name": kind, "pid": pid, "tid": tid, "args": {"name": name}}))
    }

    fn slice(
        &mut self,
        (pid, tid): Track,
        names: [&str; 2],
        [start, end]: [u64; 2],
        args: Value,
    ) -> io::Result<()> {
        let (ts, dur, [name, cat]) = (self.microseconds(start), (end - start) as f64 / 1e3, names);
        self.add(json!({"ph": "X", "name": name, "cat": cat, "pid": pid, "tid": tid, "ts": ts, "dur": dur, "args": args}))
    }

    fn counter(&mut self, pid: usize, name: &str, time: u64, bytes: usize) -> io::Result<()> {
        let ts = self.microseconds(time);
        self.add(json!({"ph": "C", "name": name, "pid": pid, "ts": ts, "args": {"bytes": bytes}}))
    }

    /// The launch's own slice, and an arrow from it to the work that begins on `track` at `start`.
    fn arrow(&mut self, launch: Launch, track: Track, start: u64) -> io::Result<()> {
        let from = (HOST, launch.thread.into());
        self.slice(from, [launch.name, "launch"], [launch.start, launch.end], json!({}))?;
        // The two clocks agree only to microseconds, and an arrow cannot point back in time.
        for (ph, (pid, tid), time) in [("s", from, launch.start), ("f", track, start.max(launch.start))] {
            let (id, ts) = (launch.id, self.microseconds(time));
            self.add(json!({"ph": ph, "name": "launch", "cat": "launch", "id": id, "bp": "e", "pid": pid, "tid": tid, "ts": ts}))?;
        }
        Ok(())
    }

    fn host(&mut self) -> io::Result<()> {
        let timeline = self.timeline;
        self.title("process_name", (HOST, 0), "host")?;
        self.title("thread_name", (HOST, STEPS), "steps")?;
        for (&thread, name) in &timeline.records.threads {
            self.title("thread_name", (HOST, thread.into()), name)?;
        }
        for (index, (start, end)) in timeline.steps().into_iter().enumerate() {
            self.slice((HOST, STEPS), [&format!("step {}", index + 1), "step"], [start, end], json!({}))?;
        }
        for span in &timeline.records.spans {
            let operation = match span.kind {
                SpanKind::Operation(label) => timeline.records.operation(label),
                _ => None,
            };
            let ((name, category), args) = (timeline.describe(span), operation.map_or(json!({}), details));
            self.slice((HOST, span.thread.into()), [&name, category], [span.start, span.end], args)?;
        }
        Ok(())
    }

    /// Names a process, and gives each of its streams a track.
    fn process(&mut self, pid: usize, name: &str, streams: BTreeSet<u64>) -> io::Result<HashMap<u64, Track>> {
        self.title("process_name", (pid, 0), name)?;
        // A viewer takes a thread's number for the whole system's, so the streams' lie above those.
        let track = |stream: u64| (pid, ((pid as u64) << 22) + streams.range(..stream).count() as u64);
        let tracks: HashMap<u64, Track> = streams.iter().map(|&stream| (stream, track(stream))).collect();
        for stream in &streams {
            self.title("thread_name", tracks[stream], &format!("stream {stream}"))?;
        }
        Ok(tracks)
    }

    fn remote(&mut self, pid: usize, Remote { name, slices }: &Remote) -> io::Result<()> {
        let tracks = self.process(pid, name, slices.iter().map(|slice| slice.0).collect())?;
        let mut free_from = HashMap::new();
        for (stream, (start, end), name, phase, layer) in slices {
            let start = uncrossed(free_from.entry(stream).or_insert(0), *start, *end);
            self.slice(
                tracks[stream],
                [name, "rank"],
                [start, *end],
                json!({"phase": phase, "layer": layer}),
            )?;
        }
        Ok(())
    }

    fn device(&mut self, pid: usize, device: Device, pieces: &[Piece]) -> io::Result<()> {
        let timeline = self.timeline;
        let tracks =
            self.process(pid, &device.to_string(), pieces.iter().map(|piece| piece.work.stream).collect())?;
        let plans = timeline.records.plans.iter();
        let in_use: HashMap<_, _> = plans.flat_map(|plan| plan.in_use.iter().copied()).collect();
        let (mut launches, mut level, mut free_from) = (HashSet::new(), None, HashMap::new());
        for Piece { work, launch, .. } in pieces {
            let mut args = timeline.records.operation(work.label).map_or(json!({}), details);
            if let Some(name) = &work.name {
                args["kernel"] = json!(**name);
            }
            if work.kind != WorkKind::Kernel {
                args["bytes"] = json!(work.bytes);
            }
            let category = if work.kind == WorkKind::Kernel { "kernel" } else { "copy" };
            let start = uncrossed(free_from.entry(work.stream).or_insert(0), work.start, work.end);
            self.slice(tracks[&work.stream], [timeline.name(work), category], [start, work.end], args)?;
            if let Some(launch) = launch.filter(|launch| launches.insert(launch.id)) {
                self.arrow(launch, tracks[&work.stream], start)?;
            }
            if let Some(&bytes) =
                in_use.get(&work.label).filter(|&&bytes| level.replace(bytes) != Some(bytes))
            {
                self.counter(pid, "arena in use", work.start, bytes)?;
            }
        }
        let mut changes = timeline.records.allocations.iter().filter(|change| change.device == device);
        changes.try_for_each(|change| self.counter(pid, "live memory", change.time, change.live))
    }
}

pub(super) fn write(profile: &Profile, out: &mut dyn Write) -> io::Result<()> {
    writeln!(out, "{{\"traceEvents\": [")?;
    let mut events = Events { out, timeline: &profile.timeline, separator: "" };
    events.host()?;
    for (index, (&device, pieces)) in profile.timeline.devices.iter().enumerate() {
        events.device(HOST + 1 + index, device, pieces)?;
    }
    for (index, remote) in profile.remotes.iter().enumerate() {
        events.remote(HOST + 1 + profile.timeline.devices.len() + index, remote)?;
    }
    writeln!(out, "\n],\n\"displayTimeUnit\": \"ns\",\n\"hotloop\": {}}}", summary(profile))
}
