//! A list of prepared calls at fixed addresses, replayed as a whole: as one CUDA graph on a GPU, and as
//! one task on a CPU. Collectives between threads need the host, and cut it into segments of that kind.

mod order;
mod run;
mod transfer;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use hotloop_hl::collective::Communicator;
use hotloop_hl::cuda::{CaptureStreams, Graph, KernelNode, Launcher};
use hotloop_hl::profile::{self, Cause};
use hotloop_hl::trace::Label;
use hotloop_hl::{ALIGNMENT, Buffer, Result, Stream, ensure};
use order::{Span, Uses};
use smallvec::SmallVec;
use transfer::Transfers;

use crate::call::Plan;
use crate::ops::collective::Communicate;
use crate::{Call, Cost, Prepared};

/// Where the buffer that a view counts from begins.
#[derive(Clone, Copy, Debug)]
pub enum Place {
    /// At this offset in the arena that the program is run with.
    Arena(usize),
    /// The one at this position among the program's buffers.
    Buffer(usize),
}

/// One call of a program.
pub struct Instruction {
    /// The call and its plan.
    pub prepared: Prepared,
    /// A place for each input, and then for each output.
    pub places: Vec<Place>,
    /// The offset of the workspace in the arena.
    pub workspace: usize,
    /// On a GPU, calls on different streams overlap where the memory that they use allows. Streams count from 0.
    pub stream: usize,
}

/// What is copied into the arena before a run.
#[derive(Clone, Copy, Debug)]
pub enum Feed<'a> {
    /// `len` bytes of a buffer from `offset` on.
    Bytes {
        /// The source.
        buffer: &'a Buffer,
        /// Where the bytes begin in it.
        offset: usize,
        /// How many there are.
        len: usize,
    },
    /// One word from the host.
    Word(u64),
}

/// An instruction with its addresses worked out.
struct Bound {
    addresses: SmallVec<[usize; 6]>,
    workspace: usize,
}

/// The program at one address of the arena.
struct Binding {
    arena: usize,
    bound: Arc<[Bound]>,
    /// One for each segment; none on a CPU.
    graphs: Vec<Segment>,
}

/// The graph of a segment, with its launches for the feeds and for the results.
struct Segment {
    graph: Graph,
    transfers: [Vec<KernelNode>; 2],
}

/// Calls that give the results of running in order on one stream.
pub struct Program {
    stream: Stream,
    instructions: Arc<[Instruction]>,
    /// For each instruction, and then for the copies of the results, the earlier ones on other streams that it waits for.
    waits: Vec<Vec<usize>>,
    /// The runs of instructions around those that the host carries out: one more than there are of those.
    segments: Vec<Range<usize>>,
    /// The ranks whose collectives are part of a graph.
    ranks: Option<Communicator>,
    /// The instructions that are such collectives.
    collectives: Vec<usize>,
    /// The addresses of each buffer.
    buffers: Vec<Range<usize>>,
    reads: Vec<Arc<Buffer>>,
    writes: Vec<Arc<Buffer>>,
    arena_len: usize,
    cost: Cost,
    transfers: Transfers,
    /// How many feeds each run has.
    feeds: usize,
    /// The offset and size in the arena of each result, and the stream that copies them out.
    results: Vec<(usize, usize)>,
    result_stream: usize,
    binding: Option<Binding>,
    labels: Arc<[Label]>,
}

/// The label at `index`, if the program has any.
fn label(labels: &[Label], index: usize) -> Label {
    labels.get(index).copied().unwrap_or(Label::NONE)
}

impl Instruction {
    fn views(&self) -> impl Iterator<Item = &crate::View> {
        self.prepared.call.inputs().iter().chain(self.prepared.call.outputs())
    }

    /// Checks the places, and returns the memory that they stand for.
    fn check(&self, stream: &Stream, buffers: &[Range<usize>]) -> Result<Uses> {
        ensure!(self.prepared.is_for(stream), "the call was prepared for another stream");
        ensure!(self.places.len() == self.views().count(), "the places do not match the operands");
        let mut spans = SmallVec::with_capacity(self.places.len() + 1);
        let workspace = (&Place::Arena(self.workspace), self.prepared.workspace());
        for (place, len) in
            self.places.iter().zip(self.views().map(|view| view.byte_end())).chain([workspace])
        {
            spans.push(match place {
                Place::Arena(offset) => {
                    ensure!(offset.is_multiple_of(ALIGNMENT), "offset {offset} in the arena is not aligned");
                    Span { buffer: 0, start: *offset, end: offset.saturating_add(len) }
                }
                Place::Buffer(buffer) => {
                    let buffer = &buffers[*buffer];
                    ensure!(len <= buffer.len(), "{len} bytes do not fit in a buffer of {}", buffer.len());
                    Span { buffer: buffer.start, start: 0, end: len }
                }
            });
        }
        let (reads, keeps_order) = (self.prepared.call.first_updated(), self.prepared.keeps_order());
        let is_apart = order::are_apart(&spans[..reads], &spans[reads..]);
        ensure!(is_apart, "what a call writes overlaps another of its operands");
        Ok(Uses { stream: self.stream, keeps_order, spans, reads })
    }

    fn bind(&self, arena: usize, buffers: &[Range<usize>]) -> Bound {
        let start = |place: &Place| match place {
            Place::Arena(offset) => arena + offset,
            Place::Buffer(buffer) => buffers[*buffer].start,
        };
        let addresses =
            self.places.iter().zip(self.views()).map(|(place, view)| start(place) + view.byte_offset());
        Bound { addresses: addresses.collect(), workspace: arena + self.workspace }
    }

    /// # Safety
    /// `bound` came from `bind` with a large enough arena, and the stream's work has use of all places.
    unsafe fn launch(&self, stream: &Launcher, bound: &Bound, label: Label) -> Result<()> {
        let Prepared { call, plan: Plan::Cuda(plan), .. } = &self.prepared else { return Ok(()) };
        let frame = call.frame(&bound.addresses, bound.workspace);
        // SAFETY: the caller's promise, and `check`.
        label.launch(stream, || unsafe { plan.run(stream, &frame) }).map_err(|error| call.blame(error))
    }
}

impl Program {
    /// Checks that every operand lies within its place, and that no call overwrites its own operands.
    /// Each run will have that many `feeds`, and copy the `(offset, len)` ranges in `results` out of the arena.
    pub fn new(
        stream: &Stream,
        buffers: &[&Arc<Buffer>],
        instructions: Vec<Instruction>,
        feeds: usize,
        results: Vec<(usize, usize)>,
    ) -> Result<Program> {
        let range = |buffer: &&Arc<Buffer>| {
            ensure!(buffer.device() == stream.device(), "an operand is on {}", buffer.device());
            Ok(buffer.address()..buffer.address() + buffer.len())
        };
        let ranges = buffers.iter().map(range).collect::<Result<Vec<_>>>()?;
        // For each buffer that is used, whether it is written.
        let (mut is_written, mut uses, mut cost) = (vec![None; buffers.len()], Vec::new(), Cost::default());
        for instruction in &instructions {
            let call = &instruction.prepared.call;
            uses.push(instruction.check(stream, &ranges).map_err(|error| call.blame(error))?);
            let own = call.cost();
            cost = Cost { flops: cost.flops.saturating_add(own.flops), bytes: cost.bytes + own.bytes };
            for (index, place) in instruction.places.iter().enumerate() {
                if let &Place::Buffer(buffer) = place {
                    is_written[buffer] = is_written[buffer].max(Some(index >= call.first_updated()));
                }
            }
        }
        // Where there are side streams, the results leave on one more, beside the work that does not touch them.
        let last_stream = instructions.iter().map(|own| own.stream).max().unwrap_or(0);
        let result_stream = last_stream + usize::from(last_stream > 0);
        let spans =
            results.iter().map(|&(start, len)| Span { buffer: 0, start, end: start.saturating_add(len) });
        uses.push(Uses {
            stream: result_stream,
            keeps_order: false,
            spans: spans.collect(),
            reads: results.len(),
        });
        let [reads, writes] = [false, true].map(|wanted| {
            let chosen = buffers.iter().zip(&is_written).filter(|(_, own)| **own == Some(wanted));
            let mut chosen = Vec::from_iter(chosen.map(|(buffer, _)| Arc::clone(buffer)));
            // As each run needs them.
            chosen.sort_unstable_by_key(Arc::as_ptr);
            chosen
        });
        let is_exchange = |index: &usize| matches!(instructions[*index].prepared.plan, Plan::Exchange(_));
        let mut segments: Vec<Range<usize>> = Vec::new();
        for end in (0..instructions.len()).filter(is_exchange).chain([instructions.len()]) {
            segments.push(segments.last().map_or(0, |before| before.end + 1)..end);
        }
        let captured = |index: usize| {
            let Prepared { call, plan, .. } = &instructions[index].prepared;
            call.op_as::<Communicate>().filter(|_| matches!(plan, Plan::Cuda(_)))
        };
        let collectives = Vec::from_iter((0..instructions.len()).filter(|&index| captured(index).is_some()));
        let ranks = collectives.first().and_then(|&index| captured(index)).map(|op| op.ranks.clone());
        let (transfers, instructions) = (Transfers::new(stream)?, instructions.into());
        Ok(Program {
            segments,
            ranks,
            collectives,
            stream: stream.clone(),
            instructions,
            waits: order::waits(&uses),
            buffers: ranges,
            reads,
            writes,
            arena_len: uses.iter().map(Uses::arena_len).max().unwrap_or(0),
            cost,
            transfers,
            feeds,
            results,
            result_stream,
            binding: None,
            labels: Arc::default(),
        })
    }

    /// The calls, in order.
    pub fn calls(&self) -> impl Iterator<Item = &Call> {
        self.instructions.iter().map(|own| &own.prepared.call)
    }

    /// For each call, its stream and the earlier calls on other streams that it waits for.
    pub fn order(&self) -> impl Iterator<Item = (usize, &[usize])> {
        self.instructions.iter().zip(&self.waits).map(|(own, waits)| (own.stream, &waits[..]))
    }

    /// Gives the profiler's labels: one for each call and one for the feeds and results, or none at all.
    /// The graph is captured again, since that is when its nodes get their labels.
    pub fn set_labels(&mut self, labels: Arc<[Label]>) {
        (self.labels, self.binding) = (labels, None);
    }

    /// Compiles the kernel that moves a program's inputs and outputs, for a GPU that need not be present.
    pub fn compile_for(target: hotloop_hl::cuda::Target) -> Result<()> {
        transfer::kernel(&crate::cuda::Compiler::ahead_of_time(target)).map(drop)
    }

    /// Does now what the first run with `arena` would: works out the addresses, and captures the graph.
    pub fn bind(&mut self, arena: &Buffer) -> Result<()> {
        ensure!(arena.device() == self.stream.device(), "the arena is on {}", arena.device());
        let address = arena.address_of(0, self.arena_len)?;
        if self.binding.as_ref().is_some_and(|binding| binding.arena == address) {
            return Ok(());
        }
        let _wait = profile::wait(Cause::Recording);
        self.binding = None;
        let bound: Arc<[Bound]> =
            self.instructions.iter().map(|instruction| instruction.bind(address, &self.buffers)).collect();
        let count = self.instructions.iter().map(|own| own.stream).fold(self.result_stream, usize::max) + 1;
        let mut graphs = Vec::new();
        if let Some(gpu) = self.stream.gpu() {
            for segment in &self.segments {
                let mut transfers = Default::default();
                let capture = |streams: &CaptureStreams| {
                    self.capture(streams, &bound, segment).map(|nodes| transfers = nodes)
                };
                graphs.push(Segment { graph: Graph::capture_streams(gpu, count, capture)?, transfers });
            }
        }
        self.binding = Some(Binding { arena: address, bound, graphs });
        Ok(())
    }

    fn capture(
        &self,
        streams: &CaptureStreams,
        bound: &[Bound],
        segment: &Range<usize>,
    ) -> Result<[Vec<KernelNode>; 2]> {
        // Outside the graph, each of these launches would add some microseconds of its own to a run.
        let transfers = |is_here: bool, stream: usize, count: usize| {
            let (mut nodes, count) = (Vec::new(), if is_here { count } else { 0 });
            let capture = || self.transfers.capture(streams, stream, count).map(|found| nodes = found);
            let label = label(&self.labels, self.instructions.len());
            label.launch(streams.launcher(stream), capture).map(|()| nodes)
        };
        let feeds = transfers(segment.start == 0, 0, self.feeds)?;
        streams.meet()?;
        let mut marks: HashMap<usize, _> = self.waits.iter().flatten().map(|&index| (index, None)).collect();
        // A wait for an earlier segment finds no mark, and needs none.
        for (index, own) in segment.clone().zip(&self.instructions[segment.clone()]) {
            for mark in self.waits[index].iter().flat_map(|earlier| &marks[earlier]) {
                streams.wait(own.stream, mark)?;
            }
            // SAFETY: nothing runs during a capture, and `run` takes care of each replay.
            unsafe { own.launch(streams.launcher(own.stream), &bound[index], label(&self.labels, index)) }?;
            if let Some(mark) = marks.get_mut(&index) {
                *mark = Some(streams.mark(own.stream)?);
            }
        }
        for mark in self.waits[self.instructions.len()].iter().flat_map(|earlier| &marks[earlier]) {
            streams.wait(self.result_stream, mark)?;
        }
        let is_last = segment.end == self.instructions.len();
        Ok([feeds, transfers(is_last, self.result_stream, self.results.len())?])
    }
}
