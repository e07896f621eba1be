//! Puts independent work on side streams, which a GPU runs beside the longest chain of the step.
//!
//! The choices rest on rough times, and decide only the speed: a program finds its own waits.

use hotloop_kernels::ops::collective::Payload;
use hotloop_kernels::ops::update::Accumulate;
use hotloop_kernels::{Cost, Prepared};

use super::list::{Node, reorder};
use super::lower::Lowered;
use crate::region::Phase;

/// More gain nothing, and each makes a graph slower to launch.
pub(super) const SIDE_STREAMS: usize = 2;
/// What a recent GPU does in a microsecond, and what the smallest kernel takes. Only the ratios matter.
const FLOPS: f64 = 5e8;
const BYTES: f64 = 2.5e6;
const LAUNCH: f64 = 2.0;
/// Longer work fills the GPU by itself, and on a side stream would only hold its memory longer.
const LONGEST_ASIDE: f64 = 45.0;
/// Shorter work gains less from running beside a matmul than the waits between their streams cost.
const SHORTEST_HOST: f64 = 300.0;
const SHORTEST_GUEST: f64 = 15.0;
/// The share of its host's time that a guest may take. A longer one would gain little, and hold much memory.
const GUEST_SHARE: f64 = 0.2;
/// In nodes. A matmul that is delayed keeps its operands alive.
const LONGEST_DELAY: usize = 12;
/// A result this small may as well be made early and kept; in a step that is there to save memory, only the latter.
const SMALL: usize = 1 << 20;
const TINY: usize = 1 << 14;
/// A bucket of sharded gradients is taken to have left when so many more are ready. If not, the step waits for it.
const BUCKETS_IN_FLIGHT: usize = 2;

type Nodes = smallvec::SmallVec<[usize; 4]>;

/// Where and when a node runs.
pub(super) struct Slot {
    pub stream: usize,
    /// The first and the last node in the list that it may overlap with.
    since: usize,
    pub until: usize,
}

impl Slot {
    /// From which node on the one at `index` needs a block of `len` bytes to itself. A large block is not
    /// worth holding early: the node waits for it instead.
    pub fn needs_from(&self, index: usize, len: usize) -> usize {
        if len <= SMALL { self.since } else { index }
    }
}

/// For each node, the earlier ones that it must follow.
fn dependencies(Lowered { list, homes }: &Lowered, prepared: &[Prepared]) -> Vec<Nodes> {
    // Each use of a home: its node, and the use before it, in a chain that ends at a write. Use 0 stands for none.
    let mut uses = vec![(0, 0)];
    // For each home, its last write and its last use. The calls that keep their order share one more.
    let mut latest = vec![[0; 2]; homes.len() + 1];
    let mut all = Vec::new();
    for (index, node) in list.nodes.iter().enumerate() {
        let mut earlier = Nodes::new();
        for &read in &node.inputs[..node.call.first_updated()] {
            let [write, last] = &mut latest[homes[read]];
            earlier.extend((*write > 0).then(|| uses[*write].0));
            uses.push((index, std::mem::replace(last, uses.len())));
        }
        let results = node.results.iter().map(|&value| homes[value]);
        for written in results.chain(prepared[index].keeps_order().then_some(homes.len())) {
            let [_, last] = std::mem::replace(&mut latest[written], [uses.len(); 2]);
            let since = std::iter::successors(Some(last), |&at| Some(uses[at].1));
            earlier.extend(since.take_while(|&at| at > 0).map(|at| uses[at].0));
            uses.push((index, 0));
        }
        earlier.sort_unstable();
        earlier.dedup();
        earlier.retain(|other| *other != index);
        all.push(earlier);
    }
    all
}

/// In microseconds.
pub(super) fn duration(cost: &Cost) -> f64 {
    LAUNCH + (cost.flops as f64 / FLOPS).max(cost.bytes as f64 / BYTES)
}

/// Moves each node that needs little new memory up to the last one that it follows, since a stream runs in order.
fn hoist(lowered: &mut Lowered, prepared: &mut [Prepared], small: usize) {
    // The node that stays in place before this one, counted from 1, and the steps from there.
    let mut places: Vec<(usize, usize)> = Vec::new();
    for (index, (earlier, own)) in dependencies(lowered, prepared).iter().zip(&*prepared).enumerate() {
        let is_small = own.call().outputs().iter().map(|view| view.byte_end()).sum::<usize>() <= small;
        let (anchor, steps) = earlier.iter().map(|&other| places[other]).max().unwrap_or((0, 0));
        let region = lowered.list.nodes[index].region;
        let is_light = own.call().cost().bytes <= small as u64 && region.checkpoint.is_none();
        let moves = is_small && (region.phase == Phase::Optimizer || is_light);
        places.push(if moves { (anchor, steps + 1) } else { (index + 1, 0) });
    }
    reorder(&mut lowered.list.nodes, &places);
    reorder(prepared, &places);
}

/// Whether each node is on the chain that takes longest.
fn longest_chain(dependencies: &[Nodes], durations: &[f64]) -> Vec<bool> {
    let mut ends: Vec<f64> = Vec::new();
    for (earlier, duration) in dependencies.iter().zip(durations) {
        ends.push(earlier.iter().map(|&other| ends[other]).fold(0.0, f64::max) + duration);
    }
    let by_end = |a: &usize, b: &usize| ends[*a].total_cmp(&ends[*b]);
    let mut on_chain = vec![false; ends.len()];
    let last = (0..ends.len()).max_by(by_end);
    std::iter::successors(last, |&index| dependencies[index].iter().copied().max_by(by_end))
        .for_each(|index| on_chain[index] = true);
    on_chain
}

/// Delays a long matmul that nothing waits for until after the next memory-bound nodes. Those are its guests: they run on
/// the multiprocessors that its last wave leaves idle. Returns each node's place, and whether it is a guest.
fn interleave(dependencies: &[Nodes], costs: &[Cost]) -> (Vec<(usize, usize)>, Vec<bool>) {
    let durations = Vec::from_iter(costs.iter().map(duration));
    let on_chain = longest_chain(dependencies, &durations);
    let (mut places, mut is_guest) =
        (Vec::from_iter((0..costs.len()).map(|index| (index, 0))), vec![false; costs.len()]);
    // The matmuls that could be delayed further, shortest first, and the one that follows the latest guests.
    let (mut waiting, mut host) = (Vec::<usize>::new(), None);
    for (index, (earlier, cost)) in dependencies.iter().zip(costs).enumerate() {
        waiting.retain(|other| index - other <= LONGEST_DELAY && !earlier.contains(other));
        let is_memory_bound = cost.bytes as f64 / BYTES > cost.flops as f64 / FLOPS;
        let fits = |host: &usize| is_memory_bound && durations[index] <= GUEST_SHARE * durations[*host];
        host = host.filter(|host| fits(host) && !earlier.contains(host));
        if host.is_none() && on_chain[index] && durations[index] >= SHORTEST_GUEST {
            host = waiting.pop_if(|longest| fits(longest));
        }
        if let Some(host) = host {
            (places[host], is_guest[index]) = ((index, 1), true);
        } else if !is_memory_bound && !on_chain[index] && durations[index] >= SHORTEST_HOST {
            waiting.insert(waiting.partition_point(|&other| durations[other] <= durations[index]), index);
        }
    }
    (places, is_guest)
}

fn is_scatter(node: &Node) -> bool {
    matches!(node.payload(), Some(Payload::ShardedGradients(_)))
}

/// Reorders the nodes, and gives each a slot: on stream 0, on one of `side_streams`, or on the collectives' stream.
pub(super) fn arrange(lowered: &mut Lowered, prepared: &mut [Prepared], side_streams: usize) -> Vec<Slot> {
    // Work that runs ahead, or queues on a side stream, holds its memory meanwhile. That would undo what these save.
    let saves =
        |node: &Node| is_scatter(node) || node.gathers_weights() || node.call.op_as::<Accumulate>().is_some();
    let (is_frugal, mut is_guest) = (lowered.list.nodes.iter().any(saves), vec![false; prepared.len()]);
    if side_streams > 0 {
        hoist(lowered, prepared, if is_frugal { TINY } else { SMALL });
        let costs = Vec::from_iter(prepared.iter().map(|own| own.call().cost()));
        let places;
        (places, is_guest) = interleave(&dependencies(lowered, prepared), &costs);
        reorder(&mut lowered.list.nodes, &places);
        reorder(prepared, &places);
        reorder(&mut is_guest, &places);
    }
    let dependencies = dependencies(lowered, prepared);
    let durations = Vec::from_iter(prepared.iter().map(|own| duration(&own.call().cost())));
    let on_chain = longest_chain(&dependencies, &durations);
    // When each stream is free, and each node's stream, start and end.
    let (mut free, mut runs) = (vec![0.0f64; side_streams + 2], Vec::<(usize, f64, f64)>::new());
    for (index, node) in lowered.list.nodes.iter().enumerate() {
        let ready = dependencies[index].iter().map(|&other| runs[other].2).fold(0.0, f64::max);
        let stream = if node.region.phase == Phase::Collective {
            side_streams + 1
        } else if !is_guest[index] && (on_chain[index] || durations[index] > LONGEST_ASIDE) {
            0
        } else {
            // Of the streams that are free in time, the one that idles least; so a chain stays on its stream.
            let delay = |stream: &usize| ((free[*stream] - ready).max(0.0), ready - free[*stream]);
            let by_delay = |a: &usize, b: &usize| delay(a).partial_cmp(&delay(b)).unwrap_or(a.cmp(b));
            (1..=side_streams).filter(|&own| !is_frugal || free[own] <= free[0]).min_by(by_delay).unwrap_or(0)
        };
        let start = ready.max(free[stream]);
        free[stream] = start + durations[index];
        runs.push((stream, start, free[stream]));
    }

    let main: Vec<usize> = (0..runs.len()).filter(|&index| runs[index].0 == 0).collect();
    let scatters = Vec::from_iter((0..runs.len()).filter(|&index| is_scatter(&lowered.list.nodes[index])));
    let slot = |(index, &(stream, start, end)): (usize, &(usize, f64, f64))| {
        // A gather's readers wait for it, and it has been placed to start early enough.
        if stream == 0 || lowered.list.nodes[index].gathers_weights() {
            return Slot { stream, since: index, until: index };
        }
        let first_beside = main.partition_point(|&other| runs[other].2 <= start);
        let since = first_beside.checked_sub(1).map_or(0, |before| main[before] + 1);
        // A collective's time depends on the links, so it holds its memory to the end, unless that is sharded.
        let first_after = match stream <= side_streams {
            true => main.get(main.partition_point(|&other| runs[other].1 < end)),
            false => scatters.get(scatters.partition_point(|&other| other < index) + BUCKETS_IN_FLIGHT),
        };
        let until = first_after.map_or(runs.len(), |&other| other);
        Slot { stream, since: if is_frugal { index } else { since.min(index) }, until: until.max(index) }
    };
    runs.iter().enumerate().map(slot).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn matmul_and_norm() -> [Cost; 2] {
        let [mut matmul, mut norm] = [Cost::default(); 2];
        (matmul.flops, norm.bytes) = (1 << 38, 1 << 27);
        [matmul, norm]
    }

    #[test]
    fn a_weights_gradient_waits_for_the_norm_after_the_inputs() {
        // A norm's gradient, then the weight's and the input's, another norm's and another input's.
        let dependencies = [&[][..], &[0], &[0], &[2], &[3]].map(Nodes::from_slice);
        let (places, is_guest) =
            interleave(&dependencies, &[1, 0, 0, 1, 0].map(|kind| matmul_and_norm()[kind]));
        assert_eq!((places[1], is_guest), ((3, 1), vec![false, false, false, true, false]));
    }

    #[test]
    fn no_matmul_is_delayed_past_a_node_that_needs_it() {
        let (mut state, mut guests) = (1u64, 0);
        let mut below = |end: usize| {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1);
            (state >> 33) as usize % end
        };
        for _ in 0..300 {
            let costs = Vec::from_iter((0..40).map(|_| matmul_and_norm()[below(2)]));
            let earlier = |index: usize| (0..index.min(2)).map(|_| index - 1 - below(index.min(6))).collect();
            let dependencies: Vec<Nodes> = (0..40).map(earlier).collect();
            let (places, is_guest) = interleave(&dependencies, &costs);
            for (earlier, place) in dependencies.iter().zip(&places) {
                assert!(earlier.iter().all(|&other| places[other] < *place));
            }
            guests += is_guest.iter().filter(|own| **own).count();
        }
        assert!(guests > 100);
    }
}
