//! A device's memory over a step, and what held it at the peak.

use std::collections::{HashMap, HashSet};

use super::timeline::{Piece, Timeline};
use crate::Device;
use crate::trace::Label;
use crate::trace::records::Allocation;

const LARGEST_SHOWN: usize = 12;

pub(super) struct MemoryUse {
    /// Whether this follows the plan of a recorded step, and not the buffers that were made and dropped.
    pub recorded: bool,
    /// The bytes in use at each operation.
    pub levels: Vec<(Label, usize)>,
    /// The largest first: the operation that made it, what it is, and its bytes.
    pub at_peak: Vec<(Label, String, usize)>,
}

impl MemoryUse {
    /// That of the largest recorded step that ran, or else of the eager step with the highest peak.
    pub fn new(timeline: &Timeline, device: Device, pieces: &[Piece]) -> MemoryUse {
        let ran: HashSet<Label> = pieces.iter().map(|piece| piece.work.label).collect();
        let plans = timeline.records.plans.iter();
        let plans =
            plans.filter(|plan| plan.device == device && plan.in_use.iter().any(|at| ran.contains(&at.0)));
        let mut memory = match plans.max_by_key(|plan| plan.in_use.iter().map(|at| at.1).max()) {
            Some(plan) => {
                let outside = (Label::NONE, "parameters, moments and data".to_owned(), plan.outside);
                MemoryUse {
                    recorded: true,
                    levels: plan.in_use.iter().map(|&(label, bytes)| (label, plan.outside + bytes)).collect(),
                    at_peak: plan.at_peak.iter().cloned().chain([outside]).collect(),
                }
            }
            None => Self::eager(timeline, device),
        };
        memory.at_peak.retain(|held| held.2 > 0);
        memory.at_peak.sort_by_key(|held| std::cmp::Reverse(held.2));
        memory.at_peak.truncate(LARGEST_SHOWN);
        memory
    }

    fn eager(timeline: &Timeline, device: Device) -> MemoryUse {
        let changes: Vec<&Allocation> =
            timeline.records.allocations.iter().filter(|change| change.device == device).collect();
        let Some((at, peak)) = changes.iter().enumerate().max_by_key(|(_, change)| change.live) else {
            return MemoryUse { recorded: false, levels: Vec::new(), at_peak: Vec::new() };
        };
        let held: HashMap<usize, &Allocation> =
            changes[..=at].iter().map(|own| (own.address, *own)).collect();
        let older = peak.live.saturating_sub(held.values().map(|own| own.len).sum());
        let mut held: Vec<_> = held.into_values().collect();
        held.sort_by_key(|own| own.time);
        let at_peak = held.iter().map(|own| (own.label, "buffer".to_owned(), own.len));
        let at_peak = at_peak.chain([(Label::NONE, "made before the profile".to_owned(), older)]).collect();
        let marks = &timeline.records.steps;
        let step_of = |own: &Allocation| marks.partition_point(|mark| mark.0 < own.time);
        let in_step = changes.iter().filter(|own| step_of(own) == step_of(peak));
        MemoryUse { recorded: false, levels: in_step.map(|own| (own.label, own.live)).collect(), at_peak }
    }
}
