//! Brings the timelines of a job's processes together on rank 0.
//!
//! They travel through the profile's folder. A collective would be simpler, but it would wreck a job of which only
//! some ranks are profiled.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::{Duration, Instant};

use super::ranks::{Interval, Part};
use super::timeline::Timeline;
use super::view::write_whole;
use crate::Result;
use crate::trace::records::Participant;

const FILE: &str = "timeline.json";
/// How long rank 0 waits for the files, if its job's time limit allows.
const PATIENCE: Duration = Duration::from_secs(10);

/// A piece of another rank's work: its stream, its time, its name, its phase and its layer.
pub(super) type Slice = (u64, Interval, String, String, String);
/// What the file holds: the job, the device, the exposed time, the collectives and the work. It is read only by
/// that job's rank 0, so it has no version.
type Contents = (u64, String, u64, BTreeMap<u64, Interval>, Vec<Slice>);

/// Another process's work, on this one's clock.
pub(super) struct Remote {
    /// Such as `rank 1 cuda:0`.
    pub name: String,
    /// In order of their starts.
    pub slices: Vec<Slice>,
}

/// For a rank other than 0: leaves its part in its own `folder`. All ranks' work together keeps to the session's limit.
pub(super) fn hand_in(folder: &Path, own: Participant, part: &Part, timeline: &Timeline) -> Result<()> {
    let pieces =
        timeline.devices.get(&part.device).into_iter().flatten().take(timeline.records.limit / own.ranks);
    let slices = pieces.map(|piece| {
        let (work, operation) = (&piece.work, timeline.records.operation(piece.work.label));
        let (phase, layer) = operation.map_or(("", ""), |own| (own.phase, &own.layer));
        (work.stream, (work.start, work.end), timeline.name(work), phase, layer)
    });
    let contents =
        (own.job, part.device.to_string(), part.exposed, &part.collectives, Vec::from_iter(slices));
    write_whole(&folder.join(FILE), |out| Ok(serde_json::to_writer(out, &contents)?))
}

/// For rank 0, whose part is `first`: takes those of the others that come in time. The profile begins at `start`.
pub(super) fn collect(folder: &Path, own: Participant, first: &Part, start: u64) -> Vec<(Part, Remote)> {
    let (began, patience) = (Instant::now(), PATIENCE.min(own.limit / 4));
    let take = |rank: usize| loop {
        let path = folder.join(format!("rank{rank}")).join(FILE);
        let contents =
            std::fs::read(&path).ok().and_then(|bytes| serde_json::from_slice::<Contents>(&bytes).ok());
        if let Some(found) =
            contents.filter(|found| found.0 == own.job).and_then(|found| aligned(rank, found, first, start))
        {
            let _ = std::fs::remove_file(path);
            return Some(found);
        }
        if began.elapsed() > patience {
            return None;
        }
        std::thread::sleep(Duration::from_millis(20));
    };
    (1..own.ranks).filter_map(take).collect()
}

/// Ranks leave a collective at nearly the same moment, which sets one clock against another. None if the two have no
/// collective in common.
fn aligned(rank: usize, contents: Contents, first: &Part, start: u64) -> Option<(Part, Remote)> {
    let (_, device, exposed, mut collectives, mut slices) = contents;
    let gap =
        |(number, own): (&u64, &Interval)| Some(first.collectives.get(number)?.1.wrapping_sub(own.1) as i64);
    let mut gaps = Vec::from_iter(collectives.iter().filter_map(gap));
    gaps.sort_unstable();
    let offset = *gaps.get(gaps.len() / 2)?;
    collectives
        .values_mut()
        .for_each(|own| *own = (own.0.saturating_add_signed(offset), own.1.saturating_add_signed(offset)));
    let shown = |time: u64| time.saturating_add_signed(offset).max(start);
    slices.iter_mut().for_each(|(_, own, ..)| *own = (shown(own.0), shown(own.1)));
    slices.retain(|(_, own, ..)| own.1 > start);
    let part = Part { rank, device: device.parse().ok()?, collectives, exposed };
    Some((part, Remote { name: format!("rank {rank} {device}"), slices }))
}
