//! One recording made ready to run: its kernels prepared, and its values given places.

use std::sync::Arc;

use hotloop_hl::trace::{self, Cause};
use hotloop_hl::{Buffer, ErrorKind, Result, Stream, Worker};
use hotloop_kernels::ops::collective::Communicate;
use hotloop_kernels::program::{Feed, Instruction, Place, Program};
use hotloop_kernels::{Call, Prepared, View};

use super::fit::{StepMemory, fit, fits};
use super::labels::Labels;
use super::list::{Node, Origin};
use super::lower::Lowered;
use super::passes::{Pass, Passes};
use super::placement::{Placement, Placer};
use super::recorder::Recording;
use crate::dispatch::with_buffers;
use crate::tensor::Data;
use crate::{State, Tensor};

pub(super) struct Replay {
    /// As it was before the passes.
    pub recording: Recording,
    pub memory: StepMemory,
    program: Program,
    labels: Labels,
    is_bound: bool,
    /// The values that come from the host or the caller, with their offsets.
    feeds: Vec<(Origin, usize)>,
    /// The view of each output's copy.
    result_views: Vec<View>,
}

/// One call of a step, for a program that predicts the step's time.
#[doc(hidden)]
#[derive(Debug)]
pub struct Scheduled {
    pub name: String,
    pub flops: u64,
    pub bytes: u64,
    /// For a collective, the bytes of the larger of its operand and its result.
    pub message: Option<usize>,
    pub stream: usize,
    /// The earlier calls on other streams that it waits for.
    pub waits: Vec<usize>,
}

impl Replay {
    pub fn schedule(&self) -> Vec<Scheduled> {
        let scheduled = |(call, (stream, waits)): (&Call, (usize, &[usize]))| {
            let (cost, sizes) = (call.cost(), call.inputs().iter().chain(call.outputs()).map(View::byte_end));
            let message = call.op_as::<Communicate>().and(sizes.max());
            let name = call.op().name().to_owned();
            Scheduled { name, flops: cost.flops, bytes: cost.bytes, message, stream, waits: waits.to_vec() }
        };
        self.program.calls().zip(self.program.order()).map(scheduled).collect()
    }

    /// `arena` is the step's, which goes if memory is short.
    pub fn new(
        recording: Recording,
        stream: &Stream,
        passes: Passes,
        arena: &mut Option<Buffer>,
    ) -> Result<Replay> {
        let (placer, device) = (Placer::new(stream, passes), stream.device());
        let compile = || passes.run(recording.list.clone(), |_, _| {});
        let mut placement = placer.place(compile()?)?;
        let mut memory = StepMemory::unfitted(placement.len);
        let held = arena.as_ref().filter(|own| own.device() == device).map_or(0, Buffer::len);
        if passes.has(Pass::Fit)
            && placement.len > held
            && !fits(&recording.list, placement.len, device.memory_room()?.saturating_add(held))
        {
            *arena = None;
            device.release_cached_memory()?;
            (placement, memory) =
                fit(&compile()?, placement, placer, device).map_err(|error| error.during("step"))?;
            if !memory.recomputed.is_empty() {
                log::info!("to fit on {device}, {memory}");
            }
        }
        let Placement { lowered, prepared, slots, blocks, offsets, .. } = placement;
        let Lowered { list, homes } = &lowered;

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
        Ok(Replay { recording, memory, program, labels, is_bound: false, feeds, result_views })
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
