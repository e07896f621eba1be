//! A finished profile, and its sums for each device.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use super::ceiling::Ceilings;
use super::idle::{self, IdleTime};
use super::merge::{self, Remote};
use super::ranks::{self, RankSummary};
use super::timeline::{Piece, Timeline};
use crate::Device;
use crate::trace::Operation;
use crate::trace::records::Records;

/// What a session found. Printing it gives the table; `{:#}` gives every row of it.
#[derive(derive_more::Debug)]
#[debug("{self}")]
pub struct Profile {
    pub(super) timeline: Timeline,
    /// The work of the job's other processes.
    pub(super) remotes: Vec<Remote>,
    devices: Vec<DeviceSummary>,
    ranks: Vec<RankSummary>,
}

/// Where one device's time went. Times are sums over the whole profile.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceSummary {
    /// The device.
    pub device: Device,
    /// The time in which it ran anything. Work that overlaps counts once.
    pub busy_ms: f64,
    /// The part of that which belongs to Hotloop's operations, and not to other code's kernels.
    pub named_ms: f64,
    /// What it ran, with the most to be won first. The times add up to `busy_ms`.
    pub operations: Vec<OperationTime>,
    /// Why it ran nothing, the largest cause first.
    pub idle: Vec<IdleTime>,
    pub(super) ceilings: Ceilings,
}

/// The calls of one operation on operands of one shape, in layers that differ at most by a number.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct OperationTime {
    /// The operation's name, or that of another code's kernel.
    pub name: String,
    /// The types and shapes of the operands.
    pub shapes: String,
    /// `forward`, `backward`, `optimizer` or `collective`; empty for what is no tensor operation.
    pub phase: &'static str,
    /// The layer's path, with `*` for each number if there are several: `blocks.*.attention`.
    pub layer: String,
    /// How many calls there were. One call may be several kernels.
    pub calls: u64,
    /// Their time. Each moment is divided among all that the device ran then.
    pub time_ms: f64,
    /// The least arithmetic that they take.
    pub flops: f64,
    /// The least bytes that they move.
    pub bytes: f64,
    /// Their time at the device's measured ceiling; none where that does not apply.
    pub floor_ms: Option<f64>,
    /// The type of the arithmetic, if that sets the floor and not the bytes.
    pub(super) bound_by: Option<&'static str>,
}

impl OperationTime {
    /// The time that reaching the ceiling would save; 0 where there is no ceiling.
    pub fn to_win_ms(&self) -> f64 {
        self.floor_ms.map_or(0.0, |floor| (self.time_ms - floor).max(0.0))
    }
}

/// `path` with `*` for each part that is a number.
fn pattern(path: &str) -> String {
    let parts = path.split('.').map(|part| if part.parse::<u64>().is_ok() { "*" } else { part });
    parts.collect::<Vec<_>>().join(".")
}

fn operation_times(timeline: &Timeline, pieces: &[Piece], ceilings: &Ceilings) -> Vec<OperationTime> {
    let (mut rows, mut calls, blank) = (BTreeMap::new(), HashSet::new(), Operation::default());
    for Piece { work, launch, own } in pieces {
        let operation = timeline.records.operation(work.label);
        let Operation { shapes, phase, layer, flops, bytes, arithmetic, .. } = operation.unwrap_or(&blank);
        let name = timeline.name(work);
        let row = rows.entry((name, shapes, *phase, pattern(layer))).or_insert_with(|| OperationTime {
            name: name.to_owned(),
            shapes: shapes.clone(),
            phase,
            layer: layer.clone(),
            ..OperationTime::default()
        });
        row.time_ms += own / 1e6;
        let call = launch.map(|launch| launch.call).filter(|&call| call != 0).unwrap_or(work.launch);
        if operation.is_some() && !calls.insert((call, work.label)) {
            continue;
        }
        row.calls += 1;
        row.flops += *flops as f64;
        row.bytes += operation.map_or(work.bytes, |_| *bytes) as f64;
        if row.layer != *layer {
            row.layer = pattern(layer);
        }
        if let Some([computing, moving]) = operation.and_then(|operation| ceilings.floors_ms(operation)) {
            *row.floor_ms.get_or_insert(0.0) += computing.max(moving);
            row.bound_by = arithmetic.map(|kind| kind.name).filter(|_| computing > moving);
        }
    }
    let mut rows: Vec<_> = rows.into_values().collect();
    // Where there is no ceiling, all of the time is in question.
    let at_stake = |row: &OperationTime| row.floor_ms.map_or(row.time_ms, |_| row.to_win_ms());
    rows.sort_by(|a, b| at_stake(b).total_cmp(&at_stake(a)).then(b.time_ms.total_cmp(&a.time_ms)));
    rows
}

impl Profile {
    /// The processes of a job exchange their timelines through `folder`.
    pub(super) fn new(records: Records, may_measure: bool, folder: Option<&Path>) -> Profile {
        let (mut timeline, mut notes, mut devices) = (Timeline::new(records), Vec::new(), Vec::new());
        let (own, parts) = ranks::parts(&timeline).unzip();
        let (mut parts, mut remotes) = (parts.unwrap_or_default(), Vec::new());
        match folder.zip(own.filter(|own| !own.are_threads)) {
            Some((folder, own)) if own.rank > 0 => {
                let failure = merge::hand_in(folder, own, &parts[0], &timeline).err();
                notes.extend(failure.map(|cause| format!("rank 0 lacks this timeline: {cause}")));
            }
            Some((folder, own)) => {
                let others = merge::collect(folder, own, &parts[0], timeline.records.start);
                let missing = own.ranks - 1 - others.len();
                notes.extend((missing > 0).then(|| {
                    format!(
                        "{missing} rank(s) left no timeline in {}; all need that folder and one schedule",
                        folder.display()
                    )
                }));
                for (part, remote) in others {
                    parts.push(part);
                    remotes.push(remote);
                }
            }
            None => {}
        }
        for (&device, pieces) in &timeline.devices {
            let operation = |piece: &Piece| timeline.records.operation(piece.work.label);
            let ceilings = if may_measure || !device.is_cuda() {
                Ceilings::measure(device, pieces.iter().filter_map(operation), &mut notes)
            } else {
                notes.push(format!("the process was exiting, so the ceilings of {device} were not measured"));
                Ceilings::default()
            };
            let named = pieces.iter().filter(|piece| operation(piece).is_some());
            devices.push(DeviceSummary {
                device,
                busy_ms: pieces.iter().map(|piece| piece.own / 1e6).sum(),
                named_ms: named.fold(0.0, |sum, piece| sum + piece.own / 1e6),
                operations: operation_times(&timeline, pieces, &ceilings),
                idle: idle::by_cause(&timeline, pieces),
                ceilings,
            });
        }
        let Records { dropped, limit, full_at, .. } = timeline.records;
        if full_at.is_some() {
            notes.push(format!(
                "the profile ends at its limit of {limit} records; {dropped} more were dropped"
            ));
        } else if dropped > 0 {
            notes.push(format!("{dropped} records were dropped, so some work is missing or has no name"));
        }
        timeline.records.notes.append(&mut notes);
        Profile { timeline, remotes, devices, ranks: ranks::summaries(&parts) }
    }

    /// How many steps it holds.
    pub fn steps(&self) -> u64 {
        self.timeline.records.steps.len() as u64
    }

    /// The time from its start to the end of its last step or work. Each device's busy and idle times add up to it.
    pub fn elapsed_ms(&self) -> f64 {
        (self.timeline.end - self.timeline.records.start) as f64 / 1e6
    }

    /// The devices that ran anything.
    pub fn devices(&self) -> &[DeviceSummary] {
        &self.devices
    }

    /// The ranks that ran collectives: this process's, and on a launcher's rank 0 with an
    /// [`output`](super::Profiler::output), those of the other processes too.
    pub fn ranks(&self) -> &[RankSummary] {
        &self.ranks
    }

    /// The rank that the others waited for the longest, if any waited.
    pub fn straggler(&self) -> Option<&RankSummary> {
        let waited_for = self.ranks.iter().filter(|own| own.waited_for_ms > 0.0);
        waited_for.max_by(|a, b| a.waited_for_ms.total_cmp(&b.waited_for_ms))
    }

    /// How many records there was no room for.
    pub fn dropped(&self) -> u64 {
        self.timeline.records.dropped
    }

    /// What its reader should know, such as that CUPTI was not to be had.
    pub fn notes(&self) -> &[String] {
        &self.timeline.records.notes
    }
}
