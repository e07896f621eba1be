//! Queues one run of a program: its feeds, its segments and what the host does between them, and its results.

use std::mem::take;
use std::ops::Range;
use std::sync::Arc;

use hotloop_hl::collective::Communicator;
use hotloop_hl::hooks::{self, Launched};
use hotloop_hl::trace::Label;
use hotloop_hl::{ALIGNMENT, Access, Buffer, Result, Stream, ensure};

use super::transfer::{Source, Transfer, Transfers};
use super::{Binding, Bound, Feed, Instruction, Program, Segment, label};
use crate::Prepared;
use crate::call::{Plan, is_small, on_threads};

impl Program {
    /// Queues the feeds, each to its offset in `arena`; then the calls; then copies of the results, which it
    /// returns.
    ///
    /// With `stepwise`, each call is launched and waited for by itself, so that a fault has a name.
    pub fn run(
        &mut self,
        arena: &Buffer,
        feeds: &[(Feed<'_>, usize)],
        stepwise: bool,
    ) -> Result<Vec<Buffer>> {
        ensure!(feeds.len() == self.feeds, "the program has other feeds");
        self.bind(arena)?;
        self.ranks
            .iter()
            .try_for_each(|ranks| ranks.pace(&self.stream).map_err(|error| error.during("step")))?;
        let (_scope, timed) = (!self.labels.is_empty())
            .then(|| hooks::Scope::replay(self.stream.device(), self.stream.id()))
            .unzip();
        let mut reads: Vec<&Buffer> = self.reads.iter().map(|buffer| &**buffer).collect();
        let (mut before, mut after, mut outputs) = (Vec::new(), Vec::new(), Vec::new());
        for &(feed, offset) in feeds {
            let (from, len) = match feed {
                Feed::Word(word) => (Source::Word(word), size_of::<u64>()),
                Feed::Bytes { buffer, offset, len } => {
                    ensure!(buffer.device() == arena.device(), "an input is on {}", buffer.device());
                    ensure!(!std::ptr::eq(buffer, arena), "the arena cannot be its own input");
                    reads.push(buffer);
                    (Source::Address(buffer.address_of(offset, len)?), len)
                }
            };
            ensure!(offset.is_multiple_of(ALIGNMENT), "offset {offset} in the arena is not aligned");
            before.push(Transfer { from, to: arena.address_of(offset, len)?, len });
        }
        for &(offset, len) in &self.results {
            // SAFETY: the transfer fills it.
            let output = unsafe { Buffer::uninit(&self.stream, len) }?;
            after.push(Transfer {
                from: Source::Address(arena.address_of(offset, len)?),
                to: output.address(),
                len,
            });
            outputs.push(output);
        }
        let writes: Vec<&Buffer> =
            self.writes.iter().map(|buffer| &**buffer).chain([arena]).chain(&outputs).collect();
        let access = Access { reads: &reads, writes: &writes };

        let Some(binding) = &mut self.binding else { unreachable!("bound above") };
        let run = Run {
            stream: &self.stream,
            instructions: &self.instructions,
            transfers: self.transfers,
            ranks: self.ranks.as_ref(),
            collectives: &self.collectives,
            access,
            labels: &self.labels,
            timed,
        };
        // SAFETY: every range was checked against its buffer, and the access names them all.
        unsafe {
            if !stepwise {
                for (index, segment) in self.segments.iter().enumerate() {
                    let is_last = index + 1 == self.segments.len();
                    let (before, after) =
                        (take(&mut before), if is_last { take(&mut after) } else { Vec::new() });
                    run.queue(
                        binding,
                        before,
                        Part::Segment(index, segment.clone()),
                        after,
                        is_small(self.cost),
                    )?;
                    if !is_last {
                        run.one(binding, segment.end)?;
                    }
                }
                return Ok(outputs);
            }
            run.queue(binding, before, Part::Calls(0..0), Vec::new(), true)?;
            self.stream.synchronize()?;
            for (index, instruction) in self.instructions.iter().enumerate() {
                let done = run.one(binding, index);
                done.and_then(|()| self.stream.synchronize())
                    .map_err(|error| instruction.prepared.call.blame(error))?;
            }
            run.queue(binding, Vec::new(), Part::Calls(0..0), after, true)?;
        }
        Ok(outputs)
    }
}

/// What the parts of one run share.
struct Run<'a> {
    stream: &'a Stream,
    instructions: &'a Arc<[Instruction]>,
    transfers: Transfers,
    ranks: Option<&'a Communicator>,
    collectives: &'a [usize],
    access: Access<'a>,
    labels: &'a Arc<[Label]>,
    /// Some while a profiler collects.
    timed: Option<Launched>,
}

/// The calls between the transfers.
enum Part {
    /// The segment of this number, as a whole.
    Segment(usize, Range<usize>),
    Calls(Range<usize>),
}

impl Run<'_> {
    /// Queues the instruction at `index` by itself.
    ///
    /// # Safety
    /// As for `queue`.
    unsafe fn one(&self, binding: &mut Binding, index: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            let Prepared { call, plan: Plan::Exchange(op), .. } = &self.instructions[index].prepared else {
                return self.queue(binding, Vec::new(), Part::Calls(index..index + 1), Vec::new(), false);
            };
            let frame = call.frame(&binding.bound[index].addresses, 0);
            label(self.labels, index).apart(|| op.exchange(call, self.stream, self.access, &frame))
        }
    }

    /// # Safety
    /// The access names every buffer that the transfers and the bound instructions use.
    unsafe fn queue(
        &self,
        binding: &mut Binding,
        before: Vec<Transfer>,
        part: Part,
        after: Vec<Transfer>,
        small: bool,
    ) -> Result<()> {
        let (Part::Segment(_, range) | Part::Calls(range)) = &part;
        let range = range.clone();
        let moving = label(self.labels, self.instructions.len());
        if self.stream.gpu().is_some() {
            let one_by_one = self.timed.is_some() && hooks::times_by_events();
            // SAFETY: the caller's promise.
            return self.stream.launch_cuda(self.access, |stream| unsafe {
                if let (Part::Segment(index, _), false) = (&part, one_by_one) {
                    let Segment { graph, transfers: [feeds, results] } = &mut binding.graphs[*index];
                    self.transfers.aim(graph, feeds, &before)?;
                    self.transfers.aim(graph, results, &after)?;
                    let collectives = self.collectives.iter().filter(|index| range.contains(index));
                    let labels = Vec::from_iter(collectives.map(|&index| label(self.labels, index)));
                    return match self.ranks.filter(|_| !labels.is_empty()) {
                        Some(ranks) => ranks.replay(&labels, || graph.launch(stream)),
                        None => graph.launch(stream),
                    };
                }
                moving.launch(stream, || self.transfers.launch(stream, &before))?;
                for index in range {
                    let label = label(self.labels, index);
                    self.instructions[index].launch(stream, &binding.bound[index], label)?;
                }
                moving.launch(stream, || self.transfers.launch(stream, &after))
            });
        }
        let (instructions, bound) = (self.instructions.clone(), binding.bound.clone());
        let (labels, timed) = (self.labels.clone(), self.timed);
        let run = move |label, work: &dyn Fn()| timed.map_or_else(work, |timed| timed.run(label, work));
        self.stream.launch_cpu(self.access, small, move |status| {
            // SAFETY: the caller's promise.
            on_threads(small, status, |in_pool| unsafe {
                run(moving, &|| before.iter().for_each(|transfer| transfer.run_on_cpu()));
                for index in range.clone() {
                    let (Prepared { call, plan, .. }, Bound { addresses, workspace }) =
                        (&instructions[index].prepared, &bound[index]);
                    if let Plan::Cpu(plan) = plan {
                        run(label(&labels, index), &|| {
                            call.run_on_cpu(plan, addresses, *workspace, in_pool, status)
                        });
                    }
                }
                run(moving, &|| after.iter().for_each(|transfer| transfer.run_on_cpu()));
            });
        })
    }
}
