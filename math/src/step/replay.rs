//! One recording made ready to run: its kernels prepared, and its values given places.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use hotloop_hl::trace::{self, Cause};
use hotloop_hl::{Buffer, ErrorKind, Result, Stream, Worker};
use hotloop_kernels::program::{Feed, Instruction, Place, Program};
use hotloop_kernels::{Call, Prepared, Tuning, View};
use rustc_hash::{FxHashMap, FxHashSet};

use super::arena::{Block, lay_out};
use super::labels::Labels;
use super::list::{Node, Origin};
use super::lower::{Lowered, lower};
use super::passes::{Pass, Passes};
use super::recorder::Recording;
use super::streams::{self, Slot};
use crate::dispatch::with_buffers;
use crate::tensor::Data;
use crate::{Modes, State, Tensor};

pub(super) struct Replay {
    /// As it was before the passes.
    pub recording: Recording,
    pub arena_len: usize,
    program: Program,
    labels: Labels,
    is_bound: bool,
    /// The values that come from the host or the caller, with their offsets.
    feeds: Vec<(Origin, usize)>,
    /// The view of each output's copy.
    result_views: Vec<View>,
}

/// Prepares each node. For a GPU that means compiling, which several threads do at once.
fn prepare_all<'a>(nodes: &'a [Node], stream: &Stream, tuning: Tuning) -> Result<Vec<Prepared>> {
    let (next, mut order) = (AtomicUsize::new(0), Vec::from_iter(0..nodes.len()));
    if stream.gpu().is_some() {
        // The first of each kind go first. Otherwise all threads would wait for one layer's slow kernel, and the next
        // slow one would start only after it.
        let mut seen = FxHashSet::default();
        let kind = |call: &'a Call| (call.op().name(), Vec::from_iter(call.inputs().iter().map(View::shape)));
        order.sort_by_cached_key(|&index| !seen.insert(kind(&nodes[index].call)));
    }
    let slots = Vec::from_iter(nodes.iter().map(|_| OnceLock::<Result<Prepared>>::new()));
    let work = || {
        // The first node with each interned call, which is known by the address of its views.
        let mut firsts = FxHashMap::default();
        while let Some(&index) = order.get(next.fetch_add(1, Ordering::Relaxed)) {
            let call = &nodes[index].call;
            let first = &slots[*firsts.entry(call.inputs().as_ptr()).or_insert(index)];
            let shared = first.get().and_then(|first| first.as_ref().ok()?.shared());
            slots[index].get_or_init(|| shared.map_or_else(|| call.clone().prepare(stream, tuning), Ok));
        }
    };
    let threads = stream.gpu().map_or(1, |_| hotloop_hl::cpu_threads().min(nodes.len() / 2));
    std::thread::scope(|scope| {
        (1..threads).for_each(|_| drop(std::thread::Builder::new().spawn_scoped(scope, work)));
        work();
    });
    slots.into_iter().filter_map(OnceLock::into_inner).collect()
}

/// A block for each value, empty unless it is the first in a place of the arena; then one for each workspace.
fn blocks(lowered @ Lowered { list, homes }: &Lowered, prepared: &[Prepared], slots: &[Slot]) -> Vec<Block> {
    let mut blocks = vec![Block { len: 0, first: 0, last: 0 }; list.values.len()];
    let until = |index: usize| slots.get(index).map_or(index, |slot| slot.until);
    for (index, node) in list.nodes.iter().enumerate() {
        for &value in node.results.iter().filter(|&&value| homes[value] == value) {
            let len = list.values[value].len;
            blocks[value] = Block { len, first: slots[index].needs_from(index, len), last: until(index) };
        }
    }
    for (value, index) in list.readings().filter(|&(value, _)| lowered.buffer(value).is_none()) {
        let block = &mut blocks[homes[value]];
        (block.len, block.last) = (list.values[homes[value]].len, block.last.max(until(index)));
    }
    for (index, len) in prepared.iter().map(Prepared::workspace).enumerate() {
        blocks.push(Block { len, first: slots[index].needs_from(index, len), last: until(index) });
    }
    blocks
}

impl Replay {
    pub fn new(recording: Recording, stream: &Stream, passes: Passes) -> Result<Replay> {
        let mut lowered = lower(passes.run(recording.list.clone(), |_, _| {})?)?;
        let tuning = match (passes.has(Pass::Tuning), Modes::current().deterministic) {
            (false, _) => Tuning::Off,
            (true, true) => Tuning::BitEqual,
            (true, false) => Tuning::Any,
        };
        let mut prepared = prepare_all(&lowered.list.nodes, stream, tuning)?;
        let side_streams =
            if passes.has(Pass::Streams) && passes.target.is_some() { streams::SIDE_STREAMS } else { 0 };
        let slots = streams::arrange(&mut lowered, &mut prepared, side_streams);
        let Lowered { list, homes } = &lowered;
        let blocks = blocks(&lowered, &prepared, &slots);
        let (offsets, arena_len) = lay_out(&blocks)?;

        let mut buffers = Vec::new();
        let own_place = |value: usize| match lowered.buffer(value).filter(|_| homes[value] == value) {
            Some(buffer) => {
                buffers.push(buffer);
                Place::Buffer(buffers.len() - 1)
            }
            None => Place::Arena(offsets[value]),
        };
        let own_places = Vec::from_iter((0..list.values.len()).map(own_place));
        let place = |&value: &usize| own_places[homes[value]];
        let instruction = |(index, (node, prepared)): (usize, (&Node, Prepared))| {
            let outputs = &node.results[node.call.op().updates()..];
            let places = node.inputs.iter().chain(outputs).map(place).collect();
            let (workspace, stream) = (offsets[list.values.len() + index], slots[index].stream);
            Instruction { prepared, places, workspace, stream }
        };
        let instructions = list.nodes.iter().zip(prepared).enumerate().map(instruction).collect();

        let is_fed =
            |&value: &usize| blocks[value].len > 0 && !matches!(list.values[value].origin, Origin::Node);
        let feeds: Vec<_> = (0..list.values.len())
            .filter(is_fed)
            .map(|value| (list.values[value].origin.clone(), offsets[value]))
            .collect();
        let (mut results, mut result_views) = (Vec::new(), Vec::new());
        for (value, view) in &list.outputs {
            let own = View::dense(view.dtype(), view.shape())?;
            results.push(match place(value) {
                Place::Arena(offset) if !own.is_empty() => (offset + view.byte_offset(), own.byte_end()),
                _ => (0, 0),
            });
            result_views.push(own);
        }
        let program = Program::new(stream, &buffers, instructions, feeds.len(), results)?;
        let labels = Labels::new(list, &blocks);
        Ok(Replay { recording, arena_len, program, labels, is_bound: false, feeds, result_views })
    }

    pub fn bind(&mut self, arena: &Buffer) -> Result<()> {
        let epoch = trace::epoch();
        let was_bound = std::mem::replace(&mut self.is_bound, true);
        if epoch == self.labels.epoch {
            return self.program.bind(arena);
        }
        let _wait = trace::wait(if was_bound { Cause::Profiler } else { Cause::Recording });
        self.labels.apply(epoch, &mut self.program, arena)?;
        self.program.bind(arena)
    }

    pub fn run(
        &mut self,
        inputs: &[&Tensor],
        arena: &Buffer,
        stream: &Stream,
        stepwise: bool,
    ) -> Result<Vec<Tensor>> {
        self.bind(arena)?;
        let inputs = inputs.iter().map(|input| input.detach().contiguous()).collect::<Result<Vec<_>>>()?;
        let written: Vec<&State> = self.recording.list.written().map(|(state, _)| state).collect();
        let _writing = State::begin_writing(&written, stream)?;
        let undrawn = (self.recording.draws > 0).then(Worker::generator);
        let generator = undrawn.map(|_| Worker::draw(self.recording.draws));

        let buffers = with_buffers(&Vec::from_iter(inputs.iter().map(|input| &input.data)), |buffers| {
            let feed = |(origin, offset): &(Origin, usize)| {
                let feed = match *origin {
                    Origin::Input(position) => {
                        let view = &inputs[position].view;
                        let (offset, len) = (view.byte_offset(), view.len() * view.dtype().size());
                        Feed::Bytes { buffer: buffers[position], offset, len }
                    }
                    Origin::Seed => Feed::Word(generator.map_or(0, |generator| generator.seed)),
                    _ => Feed::Word(generator.map_or(0, |generator| generator.offset)),
                };
                (feed, *offset)
            };
            self.program.run(arena, &Vec::from_iter(self.feeds.iter().map(feed)), stepwise)
        });
        // Memory runs out before anything is queued, so the same run can be tried again.
        if buffers.as_ref().is_err_and(|error| error.kind() == ErrorKind::OutOfMemory) {
            undrawn.into_iter().for_each(Worker::set_generator);
        }
        let tensor =
            |(buffer, view): (Buffer, &View)| Tensor::from_parts(view.clone(), Data::Owned(Arc::new(buffer)));
        Ok(buffers?.into_iter().zip(&self.result_views).map(tensor).collect())
    }
}
